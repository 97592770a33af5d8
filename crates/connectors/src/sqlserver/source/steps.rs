//! Executes the steps of a script that changes capture.
//!
//! CDC's procedures create jobs and cannot share a transaction, so each step has its own statement to undo it.
//!
//! Invariant: a table's capture is complete or absent after a failure, unless undoing it failed too.

use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use nightload_core::cancellation::is_cancelled;
use nightload_core::{Error, ErrorKind, Result};

use crate::sqlserver::client::SqlServer;

/// The delay doubles with each retry. The application's writes go on meanwhile.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_COUNT: usize = 4;

#[derive(Default)]
pub struct Step {
    pub sql: String,
    pub undo: Option<String>,
    /// `sql` can leave objects behind when it fails. `undo` removes them, and does nothing if there are none.
    pub can_fail_partially: bool,
    /// The steps up to this one leave a table captured.
    pub completes_table: bool,
    /// The line to report to the user, if anything.
    pub report: Option<String>,
    /// What the step forbids the application from now on.
    pub warning: Option<String>,
}

impl Step {
    fn get_cleanup(&self) -> Option<&String> {
        self.undo.as_ref().filter(|_| self.can_fail_partially)
    }
}

pub fn execute_steps(server: &mut SqlServer, steps: &[Step]) -> Result<()> {
    for (index, step) in steps.iter().enumerate().filter(|(_, step)| !step.sql.is_empty()) {
        let statements: Vec<_> = step.get_cleanup().into_iter().chain([&step.sql]).collect();
        if let Err(error) = execute_with_retries(server, &statements) {
            return Err(undo_steps(server, &steps[..index], step, error));
        }
        if let Some(warning) = &step.warning {
            log::warn!("{warning}");
        }
    }
    Ok(())
}

/// Returns the error to report. After a transient error the completed tables stay, and the next attempt does the rest.
fn undo_steps(server: &mut SqlServer, executed: &[Step], failed: &Step, error: Error) -> Error {
    let is_kept = |step: &Step| step.completes_table && error.kind == ErrorKind::Transient;
    let undone = executed.iter().rev().take_while(|step| !is_kept(step));
    for undo in failed.get_cleanup().into_iter().chain(undone.filter_map(|step| step.undo.as_ref())) {
        if let Err(undo_error) = execute_with_retries(server, &[undo]) {
            let remedy = format!("run `nightload setup` again; undoing its steps failed: {}", undo_error.cause);
            return error.clone().remedy(remedy);
        }
    }
    error
}

fn execute_with_retries(server: &mut SqlServer, statements: &[&String]) -> Result<()> {
    (|| statements.iter().try_for_each(|sql| server.client.execute(sql)))
        .retry(ExponentialBuilder::new().with_min_delay(FIRST_RETRY_DELAY).with_max_times(MAX_RETRY_COUNT))
        .when(|error| error.kind == ErrorKind::Transient && !is_cancelled())
        .notify(|error, delay| log::info!("{}; trying again in {delay:.1?}", error.cause))
        .call()
}
