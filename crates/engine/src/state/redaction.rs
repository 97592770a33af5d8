//! Removes the errors of past runs, which may quote values that are masked from now on.

use nightload_core::Result;
use nightload_core::connector::Warehouse;
use nightload_core::sql::{Statement, TableAlias};

use super::layout::RUNS;
use super::records::{Run, RunOutcome};
use super::store::StateStore;

const REDACTED_ERROR: &str = "the error was removed when a mask was added";

impl StateStore {
    /// The statements that do that in `database`, which is the warehouse or the control database.
    pub fn build_error_redaction(&self, database: &mut dyn Warehouse) -> Result<Vec<Statement>> {
        let has_error = self.match_package().and(TableAlias::TARGET.named("error").is_not_null());
        let mut statements = Vec::new();
        for record in self.read_rows(database, &RUNS, &["capture", "state"], has_error)? {
            let run: Run = serde_json::from_str(record.get_text(1))?;
            if matches!(run.status, RunOutcome::Failed | RunOutcome::Gap) {
                // A copied warehouse has runs under the capture of its original too.
                let store = Self { capture: record.get_text(0).to_owned(), ..self.clone() };
                let redacted = Run { error: Some(REDACTED_ERROR.to_owned()), remedy: None, ..run };
                statements.extend(store.build_run_replacement(&redacted)?);
            }
        }
        Ok(statements)
    }
}
