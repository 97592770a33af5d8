//! Implements `CaptureAdmin` with the scripts of `setup`.
//!
//! Invariant: a script that changes capture is planned and executed under the setup lock.

use nightload_core::Result;
use nightload_core::connector::{CaptureAdmin, CapturedTable, ChangeLog};
use nightload_core::model::CaptureMethod::{Cdc, Tracking};
use nightload_core::model::{CaptureMethod, Position};

use super::metadata::CaptureMetadata;
use super::setup::{self, CaptureScript};
use super::state::SqlServerSource;

impl CaptureAdmin for SqlServerSource {
    fn list_capture_methods(&self) -> &'static [CaptureMethod] {
        &[Cdc, Tracking]
    }

    fn plan_setup(&mut self, captured_tables: &[CapturedTable]) -> Result<String> {
        let server = &mut self.reader.server;
        Ok(CaptureScript::plan_setup(server, &self.settings, captured_tables)?.render_sql(server))
    }

    fn set_up_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<()> {
        let server = &mut self.reader.server;
        let settings = &self.settings;
        if CaptureScript::plan_setup(server, settings, captured_tables)?.is_empty() {
            return Ok(());
        }
        setup::run_with_setup_lock(server, |server| {
            CaptureScript::plan_setup(server, settings, captured_tables)?.execute(server)
        })
        .map(drop)
    }

    fn list_ddl_restrictions(&self) -> &'static [&'static str] {
        &[
            "With CDC, SQL Server refuses TRUNCATE TABLE, renaming a column, and dropping the primary key.",
            "With CDC, a partitioned table refuses ALTER TABLE SWITCH; a switch out of a table without partitions needs a reload.",
            "With CDC, narrowing a column's type can halt the capture job.",
            "With CDC, run `nightload check` before making a column (max): `max text repl size` may then limit its writes.",
            "With CDC, WRITETEXT and UPDATETEXT can fail on a captured text, ntext or image column.",
            "With Change Tracking, the primary key cannot be changed, and TRUNCATE TABLE needs a reload.",
        ]
    }

    fn tear_down_capture(&mut self) -> Result<Vec<String>> {
        let settings = &self.settings;
        setup::run_with_setup_lock(&mut self.reader.server, |server| {
            CaptureScript::plan_teardown(server, settings)?.execute(server)
        })
    }

    fn clean_up_changes(&mut self, captured_tables: &[CapturedTable], loaded: &Position) -> Result<Vec<String>> {
        CaptureMetadata::read_for_tables(self.server(), captured_tables)?
            .require_changes_after(captured_tables, &loaded.state()?)?;
        self.acknowledged_at = None;
        self.acknowledge_position(loaded)?;
        let settings = &self.settings;
        setup::run_with_setup_lock(&mut self.reader.server, |server| {
            CaptureScript::plan_cleanup(server, settings, captured_tables)?.execute(server)
        })
    }
}
