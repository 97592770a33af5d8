//! Implements `CaptureAdmin`. The binary log needs no objects, only settings.
//!
//! Invariant: those settings affect every application and replica of the server, so only an administrator changes them.

use nightload_core::Result;
use nightload_core::connector::{CaptureAdmin, CapturedTable};
use nightload_core::model::{CaptureMethod, Position};

use super::check::{Requirement, check_server};
use super::state::MysqlSource;

impl CaptureAdmin for MysqlSource {
    fn list_capture_methods(&self) -> &'static [CaptureMethod] {
        &[CaptureMethod::Cdc]
    }

    fn plan_setup(&mut self, captured_tables: &[CapturedTable]) -> Result<String> {
        let mut script = String::new();
        if captured_tables.is_empty() {
            return Ok(script);
        }
        for Requirement { text, fix, .. } in check_server(&mut self.mysql, captured_tables)? {
            // A name with a line break must not end the comment.
            script.extend(fix.map(|fix| format!("-- {}\n{fix}\n", text.replace(['\r', '\n'], " "))));
        }
        Ok(script)
    }

    fn set_up_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<()> {
        if captured_tables.is_empty() {
            return Ok(());
        }
        Requirement::require_all(check_server(&mut self.mysql, captured_tables)?)
    }

    fn list_ddl_restrictions(&self) -> &'static [&'static str] {
        &[
            "A write in a session whose binlog_format is not ROW, or whose binlog_row_image is not FULL, needs a reload.",
            "A write in a session with sql_log_bin = 0 is not logged; only `nightload verify` finds it.",
            "Dropping a captured table and creating it again needs a reload.",
        ]
    }

    fn tear_down_capture(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn clean_up_changes(&mut self, _captured_tables: &[CapturedTable], _loaded: &Position) -> Result<Vec<String>> {
        Ok(vec!["the server purges its binary log by binlog_expire_logs_seconds, so nothing was freed".to_owned()])
    }
}
