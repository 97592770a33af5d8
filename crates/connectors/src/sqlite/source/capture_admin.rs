//! Implements `CaptureAdmin` with triggers and a change table for each package.
//!
//! Invariant: all triggers and tables change in one transaction.

use nightload_core::Result;
use nightload_core::connector::{CaptureAdmin, CapturedTable};
use nightload_core::model::{CaptureMethod, Position};

use super::capture_objects::CaptureObjects;
use super::position::SqlitePosition;
use super::retention;
use super::setup_script::SetupScript;
use super::state::SqliteSource;

impl CaptureAdmin for SqliteSource {
    fn list_capture_methods(&self) -> &'static [CaptureMethod] {
        &[CaptureMethod::Cdc]
    }

    fn plan_setup(&mut self, captured_tables: &[CapturedTable]) -> Result<String> {
        let wal = if self.is_in_wal_mode()? { "" } else { "PRAGMA journal_mode = WAL;\n" };
        let script = self.plan_script(captured_tables)?;
        let statements = script.list_statements();
        Ok(if statements.is_empty() {
            wal.to_owned()
        } else {
            format!("{wal}BEGIN IMMEDIATE;\n{};\nCOMMIT;\n", statements.join(";\n"))
        })
    }

    fn set_up_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<()> {
        let script = self.plan_script(captured_tables)?;
        if !self.is_in_wal_mode()? {
            self.sqlite.query("PRAGMA journal_mode = WAL", ())?;
        }
        script.execute(&self.sqlite, captured_tables)
    }

    fn list_ddl_restrictions(&self) -> &'static [&'static str] {
        &[
            "DROP COLUMN fails for a captured column; exclude it and run `nightload setup` first.",
            "Dropping a table drops its triggers, so a table that is rebuilt needs a reload.",
            "Incremental blob I/O fires no trigger, and is not captured.",
        ]
    }

    fn tear_down_capture(&mut self) -> Result<Vec<String>> {
        let removed = CaptureObjects::read(&self.sqlite, &self.names)?.drop_objects(&self.sqlite, &self.names)?;
        retention::remove_lock_file(&self.sqlite, &self.names)?;
        Ok(removed)
    }

    fn clean_up_changes(&mut self, _captured_tables: &[CapturedTable], loaded: &Position) -> Result<Vec<String>> {
        let loaded: SqlitePosition = loaded.state()?;
        self.require_position(loaded)?;
        let deleted_count = retention::delete_loaded(&self.sqlite, &self.names, loaded.id)?;
        Ok(vec![format!("freed {deleted_count} loaded changes")])
    }
}

impl SqliteSource {
    fn plan_script(&self, captured_tables: &[CapturedTable]) -> Result<SetupScript> {
        CaptureObjects::read(&self.sqlite, &self.names)?.plan_setup(&self.sqlite, &self.names, captured_tables)
    }
}
