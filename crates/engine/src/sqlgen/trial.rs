//! The statements that find the rows for which a derived table's `select` or `where` fails.
//!
//! An error ends a warehouse transaction. So the expressions' inputs are read without evaluating anything, and the
//! expressions are then tried on copies of them, in temporary tables of another connection.

use std::sync::Arc;

use nightload_core::model::{Column, Rows, Type};
use nightload_core::sql::{Expr, JoinHint, Select, Statement, TableAlias, TableKind};
use nightload_core::{Error, Result};

use super::operators::{AsOf, EVENT, RowScope, build_user_expression, read_reference};
use super::stage::COMMIT_TIME;
use super::{PlannedStatement, S, StatementBuilder, T, build_delete};
use crate::plan::{QueryPlan, ScanId};

pub const ROW_NUMBER: &str = "nightload_row";
const IS_SELECTED: &str = "nightload_is_selected";

/// Which rows of a derived table to read the inputs of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InputScope {
    /// Each event of the batch, as of its commit.
    Events,
    /// The rows whose events `load_rejected_events` has listed, as they are now.
    RejectedKeys,
    /// Every row, as it is now.
    AllRows,
}

/// Arguments for `Connection::scan_rows`. The columns are the key, the commit time, and then `list_inputs`.
pub struct InputQuery {
    pub columns: Vec<Column>,
    pub from: Select,
}

/// Whether a row passes every filter of `query`.
fn build_predicate(query: &QueryPlan) -> Expr {
    Expr::all(query.list_predicates().map(build_user_expression))
}

impl StatementBuilder<'_> {
    /// The columns of `list_inputs`, with the types that they have in their replicas.
    pub(super) fn list_input_columns(&self, query: &QueryPlan) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for (index, reference) in query.list_inputs().into_iter().enumerate() {
            let replica = self.for_replica(query, reference.scan).target;
            let name = &reference.column.name;
            // A seventh digit has no source column of its own.
            let Some(field) =
                replica.fields.iter().find(|field| field.source_column.name == *name || field.column.name == *name)
            else {
                return Err(Error::failed(format!("{} has no column `{}`", replica.name, reference.column.name)));
            };
            columns.push(field.column.copy_without_constraints(format!("nightload_input_{index}")));
        }
        Ok(columns)
    }

    pub fn select_inputs(&self, query: &QueryPlan, scope: InputScope) -> Result<InputQuery> {
        let base = self.for_replica(query, query.derive_key(query.get_root()));
        let build_rows = |scope: RowScope<'_>| self.build_query(query, query.find_expression_input(), scope);
        let input = match scope {
            InputScope::Events => {
                build_rows(RowScope::Events(&self.select_distinct_events("events"), AsOf::EventCommit))
            }
            InputScope::RejectedKeys => {
                build_rows(RowScope::Events(&self.select_distinct_events("rejected"), AsOf::Now))
            }
            InputScope::AllRows => build_rows(RowScope::AllRows),
        };
        let rows = input?.into_present_rows();
        let (mut columns, key, time) = match (scope, &base.target.metadata_columns.changed_at) {
            (InputScope::AllRows, Some(changed_at)) => {
                (base.list_key_columns(), base.list_key_values(T), T.column(changed_at))
            }
            _ => (self.list_key_columns(), self.list_key_values(EVENT), EVENT.named(COMMIT_TIME)),
        };
        let mut inputs = rows.add_columns(key).add_named_column(COMMIT_TIME, time);
        columns.push(self.build_internal_column(COMMIT_TIME, Type::INSTANT));
        for (reference, column) in query.list_inputs().into_iter().zip(self.list_input_columns(query)?) {
            inputs = inputs.add_named_column(&column.name, read_reference(query, reference));
            columns.push(column);
        }
        Ok(InputQuery { columns, from: Select::scan(inputs, TableAlias("nightload_inputs")) })
    }

    /// The first column of the rows that `build_expression_trial` takes.
    pub fn get_row_number_column(&self) -> Column {
        self.build_internal_column(ROW_NUMBER, Type::Int64)
    }

    /// The temporary table `inputs`, once under each alias of the query, with that table's column names.
    pub(super) fn scan_trial_inputs(&self, query: &QueryPlan, input_columns: &[Column]) -> Select {
        const I: TableAlias<'_> = TableAlias("i");
        let inputs = query.list_inputs();
        let base_row = TableAlias(&query.get_scan(ScanId::BASE).alias);
        let mut rows = Select::default();
        for (scan_id, scan) in query.list_scans() {
            let mut table = self.scan_temporary_table("inputs", I).add_columns([I.named(ROW_NUMBER)]);
            for (reference, column) in
                inputs.iter().zip(input_columns).filter(|(reference, _)| reference.scan == scan_id)
            {
                table = table.add_named_column(&reference.column.name, I.column(column));
            }
            let row = TableAlias(&scan.alias);
            rows = match scan_id {
                ScanId::BASE => Select::scan(table, row),
                _ => rows.add_inner_join(table, row, row.named(ROW_NUMBER).eq(base_row.named(ROW_NUMBER))),
            };
        }
        rows
    }

    /// Evaluates `where` and the fields `field_indexes` for `rows`, which have a unique number and then `list_inputs`.
    /// The last statement counts the rows that have NULL for a column that does not allow it.
    pub fn build_expression_trial(
        &self,
        query: &QueryPlan,
        field_indexes: &[usize],
        rows: Rows,
    ) -> Result<Vec<Statement>> {
        let input_columns = self.list_input_columns(query)?;
        let mut result_columns = vec![self.build_internal_column(IS_SELECTED, Type::Int16)];
        let mut results = self.scan_trial_inputs(query, &input_columns).add_columns([build_predicate(query).to_bit()]);
        let mut null_checks = Vec::new();
        for index in field_indexes {
            let field = &self.target.fields[*index];
            result_columns.push(field.column.copy_without_constraints(&field.column.name));
            results = results
                .add_columns([Expr::when(build_predicate(query), build_user_expression(&query.get_values()[*index]))]);
            if field.is_stored && !field.column.nullable {
                null_checks.push(S.column(&field.column).is_null());
            }
        }
        let null_rows =
            self.scan_temporary_table("results", S).add_filter(S.named(IS_SELECTED).eq(1).and(Expr::any(null_checks)));
        let columns = [vec![self.get_row_number_column()], input_columns].concat();
        let mut statements = vec![
            self.create_temporary_table("inputs", columns.clone()).statement,
            Statement::BulkLoad {
                table: self.get_temporary_table("inputs"),
                kind: TableKind::Temporary,
                columns,
                key: vec![0],
                rows: Arc::new(rows),
            },
        ];
        statements.extend(
            self.materialize("results", result_columns, results, JoinHint::Scan).map(|planned| planned.statement),
        );
        statements.push(Statement::Count { rows: null_rows, joins: JoinHint::Scan });
        Ok(statements)
    }

    /// Lists the events for `evaluate_events` to leave out. Each of `events` has the key and the commit time.
    pub fn load_rejected_events(&self, events: Rows) -> Vec<PlannedStatement> {
        let table = self.get_temporary_table("rejected");
        let key = (0..self.target.key.len()).collect();
        let load = Statement::BulkLoad {
            table,
            kind: TableKind::Temporary,
            columns: self.list_event_columns(),
            key,
            rows: Arc::new(events),
        };
        vec![self.create_temporary_table("rejected", self.list_event_columns()), load.into()]
    }

    pub(super) fn delete_rejected_events(&self, purpose: &str) -> PlannedStatement {
        let mut rejected = self.match_by_key(self.get_temporary_table("rejected"), Expr::TRUE, JoinHint::Scan);
        rejected.on.push((T.named(COMMIT_TIME), S.named(COMMIT_TIME)));
        build_delete(&self.get_temporary_table(purpose), Some(rejected), Expr::TRUE)
    }
}
