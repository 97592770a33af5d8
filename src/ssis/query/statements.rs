//! Represents an `INSERT … SELECT` or a `MERGE` of an Execute SQL task as a data flow.
//!
//! Invariant: a statement that does more than make its table equal to a query is not represented.

use sqlparser::ast::{
    AssignmentTarget, BinaryOperator, Expr, Insert, Merge, MergeAction, MergeClauseKind, MergeInsertKind,
    MergeUpdateKind, Statement, TableFactor,
};

use super::graph::{DataAccess, DataFlow, Upsert};
use super::relation::quote_identifier;
use super::source_query::rename_columns;
use crate::ssis::connection::Database;
use crate::ssis::flow::{TableLocation, eq_ignore_case};
use crate::ssis::script::{get_last_part, is_clock_function};

/// Pairs of a target's column and the value that is inserted into it.
type InsertedValues<'a> = Vec<(String, &'a Expr)>;

/// `step` is the index of the statement in `Inventory::steps`.
pub fn build_statement_flow(statement: &Statement, database: &Database, step: usize) -> Option<DataFlow> {
    match statement {
        Statement::Insert(insert) => build_insert_flow(insert, database, step),
        Statement::Merge(merge) => build_merge_flow(merge, database, step),
        _ => None,
    }
}

/// `None` for a temporary table or a table variable.
fn parse_target(name: &str, database: &Database) -> Option<TableLocation> {
    TableLocation::parse(name, database).filter(|target| !target.table.name.starts_with(['#', '@']))
}

fn build_insert_flow(insert: &Insert, database: &Database, step: usize) -> Option<DataFlow> {
    let target = parse_target(&insert.table.to_string(), database)?;
    let column_names: Vec<_> = insert.columns.iter().map(get_last_part).collect();
    let query = rename_columns((**insert.source.as_ref()?).clone(), &column_names)?;
    let access = DataAccess::Sql { database: database.clone(), text: query.to_string() };
    Some(DataFlow::from_insert(step, access, target, &column_names))
}

fn build_merge_flow(merge: &Merge, database: &Database, step: usize) -> Option<DataFlow> {
    let TableFactor::Table { name, alias, .. } = &merge.table else { return None };
    let target = parse_target(&name.to_string(), database)?;
    let target_alias = alias.as_ref().map_or_else(|| get_last_part(name), |alias| alias.name.value.clone());
    let inserted = find_inserted_values(merge)?;
    let mut upsert = Upsert::default();
    read_key(&merge.on, &target_alias, &inserted, &mut upsert.key)?;
    for clause in &merge.clauses {
        match (clause.clause_kind, &clause.action) {
            (_, MergeAction::Insert(_)) => {}
            (MergeClauseKind::NotMatchedBySource, MergeAction::Delete { .. }) if clause.predicate.is_none() => {
                upsert.deletes_missing_rows = true;
            }
            (MergeClauseKind::Matched, MergeAction::Update(update)) => {
                let MergeUpdateKind::Set(assignments) = &update.kind else { return None };
                upsert.is_conditional |= clause.predicate.is_some();
                for assignment in assignments {
                    let AssignmentTarget::ColumnName(column) = &assignment.target else { return None };
                    let column_name = get_last_part(column);
                    let is_load_time =
                        matches!(&assignment.value, Expr::Function(call) if is_clock_function(&call.name));
                    if is_load_time && upsert.update_time_column.is_none() {
                        upsert.update_time_column = Some(column_name);
                    } else {
                        is_inserted(&inserted, &column_name, &assignment.value)
                            .then(|| upsert.updated_names.push(column_name))?;
                    }
                }
            }
            _ => return None,
        }
    }
    let items: Vec<_> = inserted.iter().map(|(name, value)| format!("{value} AS {}", quote_identifier(name))).collect();
    let text = format!("SELECT {} FROM {}", items.join(", "), merge.source);
    let column_names: Vec<_> = inserted.into_iter().map(|(name, _)| name).collect();
    let flow = DataFlow::from_insert(step, DataAccess::Sql { database: database.clone(), text }, target, &column_names);
    Some(DataFlow { upsert: Some(upsert), ..flow })
}

/// `None` unless `merge` inserts every row that has no match, and lists the columns.
fn find_inserted_values(merge: &Merge) -> Option<InsertedValues<'_>> {
    merge.clauses.iter().find_map(|clause| {
        let MergeAction::Insert(insert) = &clause.action else { return None };
        let MergeInsertKind::Values(values) = &insert.kind else { return None };
        let [row] = values.rows.as_slice() else { return None };
        let is_complete = clause.predicate.is_none() && insert.columns.len() == row.content.len();
        is_complete.then(|| insert.columns.iter().map(get_last_part).zip(&row.content).collect())
    })
}

fn is_inserted(inserted: &InsertedValues<'_>, column_name: &str, value: &Expr) -> bool {
    // Spellings of one expression differ in letter case and in brackets.
    let normalize = |expr: &Expr| match expr {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) => expr.to_string().to_lowercase().replace(['[', ']'], ""),
        _ => expr.to_string(),
    };
    inserted.iter().any(|(name, expr)| eq_ignore_case(name, column_name) && normalize(expr) == normalize(value))
}

/// Adds the target's columns in `condition` to `key`. `None` unless it only equates each with its inserted value.
fn read_key(condition: &Expr, target_alias: &str, inserted: &InsertedValues<'_>, key: &mut Vec<String>) -> Option<()> {
    match condition {
        Expr::Nested(inner) => read_key(inner, target_alias, inserted, key),
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            read_key(left, target_alias, inserted, key)?;
            read_key(right, target_alias, inserted, key)
        }
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
            let column_name = [(left, right), (right, left)].into_iter().find_map(|(own, other)| {
                let Expr::CompoundIdentifier(parts) = &**own else { return None };
                let [.., table, column] = parts.as_slice() else { return None };
                let is_key = eq_ignore_case(&table.value, target_alias) && is_inserted(inserted, &column.value, other);
                is_key.then(|| column.value.clone())
            })?;
            key.push(column_name);
            Some(())
        }
        _ => None,
    }
}
