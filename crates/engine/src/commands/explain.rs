//! `explain`: how each table of a package is maintained.
//!
//! Invariant: it changes neither database.

use nightload_core::Result;
use nightload_core::model::{CaptureMethod, DateTimeValue};
use nightload_core::sql::{Dialect, Statement, TableKind, render_standard_statement};
use serde::Serialize;

use crate::config::Package;
use crate::pipeline::Session;
use crate::plan::{Model, Target};
use crate::sqlgen::{PlannedStatement, StatementBuilder, VersionKinds};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Maintenance {
    Incremental,
    Recompute,
}

#[derive(Debug, Serialize)]
pub struct TableExplanation {
    pub target: String,
    pub maintenance: Maintenance,
    pub reason: String,
    /// Empty for a multiset.
    pub key: Vec<String>,
    /// The source tables and the targets that it reads.
    pub inputs: Vec<String>,
    /// The statements of a batch in which every input has changed, if they were requested.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sql: Option<Vec<String>>,
}

/// Explains the tables that `names` select, or all if it is empty, in the order in which they are loaded.
pub fn explain_tables(package: &Package, names: &[String], includes_sql: bool) -> Result<Vec<TableExplanation>> {
    let mut session = Session::open(package)?;
    let plan = session.build_plan(None)?;
    let model = &plan.model;
    let dialect = session.warehouse_session.store.dialect;
    let mut explanations = Vec::new();
    for index in plan.list_named_targets(names)? {
        let (mut explanation, written_indexes) = explain_target(model, index);
        let target = &model.targets[index];
        for lookup in &target.lookups {
            explanation.inputs.push(model.targets[lookup.dimension].get_label(model));
        }
        explanation.inputs.sort();
        explanation.inputs.dedup();
        if includes_sql {
            let mut statements = Vec::new();
            for written_index in written_indexes {
                statements.extend(list_batch_statements(StatementBuilder::new(dialect, model, written_index, 0))?);
            }
            let rendered = statements.iter().map(|planned| render_statement(dialect, &planned.statement));
            explanation.sql =
                Some(rendered.filter(|sql| !sql.as_ref().is_ok_and(String::is_empty)).collect::<Result<_>>()?);
        }
        explanations.push(explanation);
    }
    Ok(explanations)
}

/// Also returns the indexes of the targets that exist only for this one, and then `index`.
fn explain_target(model: &Model, index: usize) -> (TableExplanation, Vec<usize>) {
    let target = &model.targets[index];
    let label = target.get_label(model);
    if target.get_block().is_some() {
        let query = model.explain_query(index);
        let maintenance = if query.is_incremental { Maintenance::Incremental } else { Maintenance::Recompute };
        let (reason, key, inputs) = (query.reason, query.key, query.inputs);
        return (TableExplanation { target: label, maintenance, reason, key, inputs, sql: None }, query.blocks);
    }
    let (maintenance, reason) = describe_maintenance(target);
    let key_indexes = if target.is_keyless() { Vec::new() } else { target.get_natural_key() };
    let replicas = target.list_replicas().map(|replica| &model.targets[replica]);
    let read_targets = replicas.chain([target]).filter_map(Target::get_input);
    let explanation = TableExplanation {
        target: label,
        maintenance,
        reason: reason.to_owned(),
        key: key_indexes.into_iter().map(|index| target.fields[index].column.name.clone()).collect(),
        inputs: read_targets.map(|input| input.table.name.to_string()).collect(),
        sql: None,
    };
    (explanation, vec![index])
}

/// For a target without a `query`.
fn describe_maintenance(target: &Target) -> (Maintenance, &'static str) {
    use Maintenance::{Incremental, Recompute};
    match (target.get_input().map(|input| input.capture), target.get_query()) {
        (Some(CaptureMethod::Full), _) => {
            (Recompute, "the source table is read whole, and rows that differ are written")
        }
        (Some(CaptureMethod::Timestamp), _) => (Incremental, "rows whose cursor has moved are read"),
        (Some(_), _) => (Incremental, "changes are applied from the log"),
        (None, Some(_)) if target.needs_commit_results() => {
            (Incremental, "the rows that a change affects are evaluated, as of each commit that matters")
        }
        (None, Some(_)) => (Incremental, "the rows that a change affects are evaluated once for each batch"),
        (None, None) => (Incremental, "missing rows are generated"),
    }
}

/// The statements that fill the target's stage in the warehouse, if any, and those that apply the stage.
fn list_batch_statements(builder: StatementBuilder<'_>) -> Result<Vec<PlannedStatement>> {
    let target = builder.target;
    let clock = DateTimeValue::now();
    let mut statements = match (target.get_block(), target.get_query()) {
        (Some(_), _) => builder.explain_block()?,
        (None, Some(query)) => {
            let changed = vec![true; builder.model.targets.len()];
            let mut statements = builder.collect_events(query, &changed, false, VersionKinds::All)?;
            statements.extend(builder.evaluate_events(query, &changed, clock, false)?);
            statements
        }
        (None, None) if target.is_keyless() => return Ok(builder.explain_keyless()),
        (None, None) => vec![builder.create_stage()],
    };
    let stage = builder.get_stage();
    statements.extend(builder.build_stage_filters());
    statements.extend(builder.insert_inferred_members(&stage));
    let rows = builder.resolve_lookups(&stage)?;
    if target.has_hooks() {
        statements.extend(builder.fill_changes_table(&rows));
    }
    statements.extend(builder.build_hooks(&target.before_hooks));
    statements.extend(builder.flag_key_only_deletes());
    statements.extend(builder.delete_rows());
    if target.history {
        statements.extend(builder.write_versions(&rows, false));
    } else {
        statements.extend([builder.update_existing_rows(&rows, None), builder.insert_missing_rows(&rows, None)]);
    }
    statements.extend(builder.record_future_dated_rows(&stage, clock)?);
    statements.extend(builder.build_hooks(&target.after_hooks));
    Ok(statements)
}

/// A warehouse that translates statements only inside a transaction has them shown in standard form.
fn render_statement(dialect: &dyn Dialect, statement: &Statement) -> Result<String> {
    dialect.render_statement(statement).or_else(|_| match statement {
        Statement::CreateTemporaryTable { table, columns, .. } => {
            let (table, columns) = (table.clone(), columns.clone());
            let create = Statement::CreateTable { table, kind: TableKind::Temporary, columns, key: Vec::new() };
            render_standard_statement(dialect, &create)
        }
        _ => render_standard_statement(dialect, statement),
    })
}
