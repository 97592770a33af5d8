//! Tries the statements of a run on the warehouse for `check`, so that a missing right shows before the load.
//!
//! Invariant: no statement affects a row of an existing table, and the transaction is rolled back.

use nightload_core::connector::{Transaction, TransactionMode};
use nightload_core::model::{DateTimeValue, Diagnostic, Severity, TableName, name};
use nightload_core::sql::{Statement, TableKind};
use nightload_core::{ErrorKind, Result};

use crate::apply::ChangeApplier;
use crate::compaction::ChangeBatch;
use crate::planner::Plan;
use crate::state::WarehouseSession;

/// `None` if the warehouse allows no trial.
pub fn try_statements(session: &mut WarehouseSession<'_>, plan: &Plan) -> Result<Option<Diagnostic>> {
    if !session.warehouse.prepare_trial()? {
        return Ok(None);
    }
    let plan = build_trial_plan(plan);
    let transaction = Transaction::begin(&mut *session.warehouse, TransactionMode::Write)?;
    let mut applier = ChangeApplier::new(transaction, &plan, 0);
    let result = run_without_rows(&mut applier, &session.tables);
    applier.roll_back()?;
    Ok(Some(match result {
        Ok(()) => Diagnostic::ok("the warehouse accepts the statements of a run from this login"),
        Err(error) if error.kind == ErrorKind::Interrupted => return Err(error),
        Err(error) if error.kind == ErrorKind::Transient => Diagnostic::new(
            Severity::Warning,
            format!("the statements of a run were not tried: {}", error.cause),
            "check again while no load is running",
        ),
        Err(error) if error.is_permission_denied => Diagnostic::new(
            Severity::Blocker,
            format!("the warehouse refuses a statement of a run: {}", error.cause),
            "grant the warehouse login the right that the message names",
        ),
        Err(error) => error.add_context("the warehouse refuses a statement of a run").into(),
    }))
}

/// Has no hooks. A table that the run would create or alter is replaced by an empty one, with all columns that it
/// will have.
fn build_trial_plan(plan: &Plan) -> Plan {
    let mut plan = plan.clone();
    for (index, target) in plan.model.targets.iter_mut().enumerate() {
        target.before_hooks.clear();
        target.after_hooks.clear();
        if target.existing.is_none() || !plan.tables[index].migration.alterations.is_empty() {
            let slug = name::build_slug(&target.name.name);
            plan.model.shadow_tables.insert(index, target.name.with_name(format!("nightload_trial_{slug}_t{index}")));
        }
    }
    plan
}

/// Runs the statements of a first load and of a batch. `existing_tables` are those that the warehouse has.
fn run_without_rows(applier: &mut ChangeApplier<'_>, existing_tables: &[TableName]) -> Result<()> {
    let model = &applier.plan.model;
    for (index, target) in model.targets.iter().enumerate() {
        let builder = applier.get_builder(index);
        if model.shadow_tables.contains_key(&index) {
            applier.add_statements(builder.create_trial_tables()?);
        } else {
            applier.add_statements(builder.create_future_dated_tables(existing_tables));
        }
        // A query may be computed in full whenever one of its inputs is written.
        applier.targets[index].is_idle = target.get_query().is_none();
    }
    for index in (0..model.targets.len()).filter(|index| model.targets[*index].get_input().is_some()) {
        stage_empty_batch(applier, index)?;
    }
    // No future-dated fact is settled at that time.
    applier.apply_staged(DateTimeValue::MIN_VALID_FROM)?;

    for (index, table) in &model.shadow_tables {
        let new_kind = model.targets[*index].get_table_kind();
        let renamed = table.with_name(format!("{}_p", table.name));
        applier.add_statements([
            Statement::RenameTable { table: table.clone(), kind: TableKind::Work, to: renamed.name.clone(), new_kind },
            Statement::DropTable { table: renamed, kind: TableKind::Work },
        ]);
    }
    applier.execute_pending().map(drop)
}

fn stage_empty_batch(applier: &mut ChangeApplier<'_>, index: usize) -> Result<()> {
    let builder = applier.get_builder(index);
    if builder.target.is_keyless() || builder.target.needs_whole_batch() {
        let unchanged_fields = vec![false; builder.target.fields.len()];
        let batch = ChangeBatch { has_deletes: true, unchanged_fields, ..ChangeBatch::default() };
        return applier.stage_batch(index, batch, false);
    }
    // The applier would skip such a table.
    let stage = builder.get_stage();
    applier.add_statement(builder.create_stage());
    applier.add_statements(builder.delete_rows());
    applier.add_statements([builder.update_existing_rows(&stage, None), builder.insert_missing_rows(&stage, None)]);
    Ok(())
}
