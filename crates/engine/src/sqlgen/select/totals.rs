//! Adds the spans of its input to the totals that a block stores.
//!
//! Invariant: a group has a row exactly while its row count is above zero. Its other rows are never read.

use nightload_core::model::{Column, Type};
use nightload_core::sql::{BinaryOperator, Expr, Function, JoinHint, Select, Window};

use super::SPAN_END;
use super::full::add_named_values;
use crate::plan::select::{Block, MARKER_COLUMN, Operation, SPAN_START};
use crate::sqlgen::stage::{COMMIT_TIME, DELETE, UPDATE};
use crate::sqlgen::{PlannedStatement, S, StatementBuilder, T};

/// A sum that is 0, and not NULL, without values.
pub(super) fn sum_term(term: &str) -> Expr {
    Function::Coalesce.call([Function::Sum.call([Expr::Native(term.to_owned())]), 0.into()])
}

/// Each of `terms` as the difference that it makes to its total.
fn list_differences(terms: &[String], operator: BinaryOperator) -> impl Iterator<Item = Expr> {
    terms.iter().map(move |term| Expr::Integer(0).apply_operator(operator, sum_term(term)))
}

impl StatementBuilder<'_> {
    /// The columns of the temporary table `sums`.
    pub(super) fn list_sum_columns(&self, block: &Block) -> Vec<Column> {
        let mut columns = self.get_nullable_fields();
        columns.truncate(block.value_count);
        columns.push(self.build_internal_column(COMMIT_TIME, Type::INSTANT));
        columns
    }

    /// Adds up `rows`, which all start or all end at `time`, without storing their spans. `rows` has no columns yet.
    /// `None` unless `block` has totals.
    pub(super) fn add_sums(
        &self,
        block: &Block,
        rows: Select,
        values: Vec<Expr>,
        operator: BinaryOperator,
        time: Expr,
    ) -> Option<PlannedStatement> {
        let Operation::Totals { input_columns, group_count, terms, .. } = &block.operation else { return None };
        let inputs = add_named_values(rows, input_columns.iter().map(|column| &column.name), values);
        let groups = S.columns(&input_columns[..*group_count]);
        let sums = Select::scan(Select { prevents_inlining: true, ..inputs }, S)
            .group_by(groups.clone())
            .set_having(Function::Count.call([]).gt(0))
            .add_columns(groups)
            .add_columns(list_differences(terms, operator))
            .add_columns([time]);
        Some(self.fill_temporary_table("sums", self.list_sum_columns(block), sums, JoinHint::SeekAndAggregate))
    }

    pub(super) fn stage_totals(&self, block: &Block, group_count: usize, terms: &[String]) -> Vec<PlannedStatement> {
        let mut columns = self.get_nullable_fields();
        columns.truncate(block.value_count);
        let (group_columns, total_columns) = columns.split_at(group_count);
        let groups = S.columns(group_columns);
        let mut statements = Vec::new();
        for (time, operator) in [(SPAN_START, BinaryOperator::Plus), (SPAN_END, BinaryOperator::Minus)] {
            let sums = self
                .scan_temporary_table("spans", S)
                .add_filter(S.named(time).is_not_null())
                .group_by(groups.iter().cloned().chain([S.named(time)]))
                .add_columns(groups.clone())
                .add_columns(list_differences(terms, operator))
                .add_columns([S.named(time)]);
            statements.push(self.fill_temporary_table("sums", self.list_sum_columns(block), sums, JoinHint::Scan));
        }

        let time = S.named(COMMIT_TIME);
        let running = Window { is_running: true, ..Window::new(groups.clone(), [time.clone()]) };
        let mut deltas = self.scan_temporary_table("sums", S).group_by(groups.iter().cloned().chain([time.clone()]));
        deltas = deltas.add_columns(groups.clone()).add_columns([time.clone()]).add_named_column(MARKER_COLUMN, 1);
        let mut totals = Vec::new();
        for column in total_columns {
            deltas = deltas.add_named_column(&column.name, Function::Sum.call([S.column(column)]));
            let delta = if block.is_per_commit {
                Function::Sum.call([S.column(column)]).over(&running)
            } else {
                S.column(column)
            };
            totals.push(
                Function::Coalesce.call([T.column(column), 0.into()]).apply_operator(BinaryOperator::Plus, delta),
            );
        }
        let operation = Expr::if_else(totals[0].clone().eq(0), DELETE, UPDATE);
        let changes = self
            .join_current_row(Select::scan(deltas, S))
            .add_columns(groups)
            .add_columns(totals)
            .add_columns([1.into(), operation, time, 1.into()]);
        statements.push(self.fill_temporary_table("stage", self.list_change_columns(), changes, JoinHint::Seek));
        statements
    }
}
