//! `check`: reports every precondition of a load, met or not.
//!
//! Invariant: it changes neither database.

use nightload_core::Result;
use nightload_core::model::{Diagnostic, Severity};

use super::coverage::{describe_uncovered_tables, list_uncovered_tables};
use super::hook_validation::validate_hooks;
use super::load_size::check_load_size;
use super::table_usage::{list_source_usage, list_warehouse_usage};
use super::trial::try_statements;
use super::write_check::list_written_tables;
use crate::config::{Diagnostics, Package};
use crate::pipeline::{GapScope, Plan, Session};
use crate::state::open_control_database;

/// `errors` has those that parsing `package` has found.
pub fn check_package(package: &Package, errors: &Diagnostics) -> Vec<Diagnostic> {
    let mut report = Vec::new();
    if let Err(error) = check_databases(package, errors, &mut report) {
        errors.add_error(error);
    }
    report.extend(errors.take_errors().into_iter().map(Diagnostic::from));
    match open_control_database(package, "") {
        Ok(None) => {}
        Ok(Some(_)) => report.push(Diagnostic::ok("the control database answers")),
        Err(error) => {
            report.push(Diagnostic { severity: Severity::Risk, ..error.add_context("control database").into() });
        }
    }
    report
}

fn check_databases(package: &Package, errors: &Diagnostics, report: &mut Vec<Diagnostic>) -> Result<()> {
    let mut session = Session::open(package)?;
    report.extend(session.source.list_outages().into_values().map(Diagnostic::from));
    let source_names = session.source.list_available_names();
    report.extend(source_names.iter().map(|name| match name.as_str() {
        "" => Diagnostic::ok("both databases answer"),
        _ => Diagnostic::ok(format!("source {name} and the warehouse answer")),
    }));
    let plan = session.plan_leniently(None, &[], errors)?;
    let is_plan_complete = !errors.has_errors();
    validate_hooks(&mut session.warehouse_session, &plan.model, &plan.tables, errors)?;
    if !is_plan_complete {
        return Ok(());
    }
    report.push(Diagnostic::ok("every table and column is there and fits"));
    report.extend(plan.notices.iter().map(Diagnostic::warning));
    let planned_tables: Vec<_> = plan.model.list_source_tables().into_iter().map(|table| &table.name).collect();
    if let Some(names) = describe_uncovered_tables(&list_uncovered_tables(&mut session, &planned_tables)?) {
        report.push(Diagnostic::warning(format!("the package does not load these source tables: {names}")));
    }
    for name in &source_names {
        let (role, usage) = (format!("source {name}"), list_source_usage(&plan.model, name));
        report.extend(
            session
                .source
                .call_source(name, |source| source.connection().check_lock_capacity(role.trim_end(), &usage))?,
        );
    }
    report.extend(
        session.warehouse_session.warehouse.check_lock_capacity("warehouse", &list_warehouse_usage(&plan.model))?,
    );
    report.extend(
        session
            .warehouse_session
            .warehouse
            .check_writes(&list_written_tables(&plan.model, &session.warehouse_session.store))?,
    );
    report.extend(session.check_prerequisites(&plan)?);
    if report.iter().all(|diagnostic| diagnostic.severity != Severity::Blocker) {
        report.extend(check_load_size(&mut *session.warehouse_session.warehouse, &plan.model)?);
        check_capture(&mut session, &plan, report)?;
        report.extend(try_statements(&mut session.warehouse_session, &plan)?);
    }
    Ok(())
}

fn check_capture(session: &mut Session<'_>, plan: &Plan, report: &mut Vec<Diagnostic>) -> Result<()> {
    session.pin_checkpoint(false)?;
    let assessment = session.assess_capture(plan, &GapScope::default())?;
    report.push(if assessment.needs_setup {
        Diagnostic::new(Severity::Risk, "capture is not set up for every table", "run `nightload setup`")
    } else if let Some(cause) = &assessment.health.stopped {
        Diagnostic::new(Severity::Risk, cause, "start capture again")
    } else {
        Diagnostic::ok("capture is on, and nothing that is needed has been lost")
    });
    report.extend(assessment.health.warnings.into_iter().chain(plan.collect_warnings()).map(Diagnostic::warning));
    Ok(())
}
