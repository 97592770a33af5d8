//! Implements `CaptureAdmin` with one publication and one replication slot for each package.
//!
//! Invariant: the stream is closed before the slot is changed, since an active slot cannot be dropped.

use nightload_core::Result;
use nightload_core::connector::{CaptureAdmin, CapturedTable, ChangeLog};
use nightload_core::model::{CaptureMethod, Position};

use super::publication;
use super::state::PostgresSource;

impl CaptureAdmin for PostgresSource {
    fn list_capture_methods(&self) -> &'static [CaptureMethod] {
        &[CaptureMethod::Cdc]
    }

    fn plan_setup(&mut self, captured_tables: &[CapturedTable]) -> Result<String> {
        Ok(publication::plan_setup(&mut self.postgres, &self.settings.capture, captured_tables)?
            .render_sql(&self.settings.capture))
    }

    fn set_up_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<()> {
        self.stream = None;
        publication::plan_setup(&mut self.postgres, &self.settings.capture, captured_tables)?
            .execute(&mut self.postgres, &self.settings.capture)
    }

    fn list_ddl_restrictions(&self) -> &'static [&'static str] {
        &[
            "Dropping a captured table's primary key or identity index makes its UPDATE and DELETE fail; set REPLICA IDENTITY FULL first.",
            "From PostgreSQL 18 on, a virtual generated column in a captured table with REPLICA IDENTITY FULL makes its UPDATE and DELETE fail; make the column STORED.",
            "A captured table cannot be made UNLOGGED, and loading stops while a partition of it is.",
            "Detaching, dropping or truncating one partition is not logged row by row, and needs a reload.",
        ]
    }

    fn tear_down_capture(&mut self) -> Result<Vec<String>> {
        self.stream = None;
        publication::tear_down_capture(&mut self.postgres, &self.settings.capture)
    }

    fn clean_up_changes(&mut self, _captured_tables: &[CapturedTable], loaded: &Position) -> Result<Vec<String>> {
        let name = self.settings.capture.clone();
        let active_slot = format!("SELECT FROM pg_replication_slots WHERE slot_name = '{name}' AND active");
        if !self.postgres.query(&active_slot)?.is_empty() {
            return Ok(vec![format!("a loader is reading the slot {name}, and frees its log as it goes")]);
        }
        self.acknowledge_position(loaded)?;
        Ok(vec![format!("the slot {name} keeps no log that is loaded")])
    }
}
