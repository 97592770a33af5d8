//! The `before` and `after` steps under `[run]`.
//!
//! Invariant: each list runs in one transaction of its own, and a retry within a run does not repeat one that committed.

use nightload_core::sql::{Dialect, Statement};
use nightload_core::{Error, ErrorKind, Result};

use super::context::LoadContext;
use crate::config::Package;
use crate::plan::check_hook;
use crate::state::{StepProgress, execute_in_transaction};

/// Returns an error, with its line, for each step that the warehouse cannot run inside a transaction.
pub fn check_run_steps(package: &Package, dialect: &dyn Dialect) -> Vec<Error> {
    let mut errors = Vec::new();
    for (key, index, sql) in package.run.list_steps() {
        if let Err(error) = check_hook(dialect, sql) {
            errors.push(package.add_location(&["run", key, &index.to_string()], error));
        }
    }
    errors
}

/// Opens a run if the package has steps, since those follow a run without rows too, and executes `before`.
pub fn execute_before_steps(context: &mut LoadContext<'_, '_>) -> Result<()> {
    let warehouse_session = &mut context.session.warehouse_session;
    let package = warehouse_session.package;
    if package.run.list_steps().next().is_none() {
        return Ok(());
    }
    context.run_log.reopen_run(&mut warehouse_session.checkpoint);
    if context.run_log.step_progress == StepProgress::NotStarted {
        execute_steps(context, "before", &package.run.before)?;
        context.run_log.step_progress = StepProgress::BeforeCommitted;
    }
    Ok(())
}

pub fn execute_after_steps(context: &mut LoadContext<'_, '_>) -> Result<()> {
    if context.run_log.step_progress == StepProgress::BeforeCommitted {
        execute_steps(context, "after", &context.session.warehouse_session.package.run.after)?;
        context.run_log.step_progress = StepProgress::AfterCommitted;
    }
    Ok(())
}

fn execute_steps(context: &mut LoadContext<'_, '_>, key: &str, steps: &[String]) -> Result<()> {
    if steps.is_empty() {
        return Ok(());
    }
    let warehouse_session = &mut context.session.warehouse_session;
    let statements: Vec<_> = steps.iter().cloned().map(Statement::Hook).collect();
    let Err(error) = execute_in_transaction(&mut *warehouse_session.warehouse, &statements) else { return Ok(()) };
    // No source row is at fault, so screening the rows cannot help.
    let error = match error.kind {
        ErrorKind::InvalidData => Error::setup(error.cause, "correct the step, or the rows that it reads"),
        _ => Error { is_constraint_violation: false, ..error },
    };
    Err(warehouse_session.package.add_location(&["run", key], error))
}
