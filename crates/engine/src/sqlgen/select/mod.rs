//! The statements that maintain a block of a query.
//!
//! A *span* is a row with the commit from which it exists and the one at which it ends. Its start is NULL if it existed
//! before the batch, and its end if it still exists.
//!
//! | Module          | Job                                                                  |
//! |-----------------|----------------------------------------------------------------------|
//! | `inputs`        | Lists the spans that a batch has started or ended in a block's input |
//! | `joins`         | Derives the spans of a join from those of its inputs                 |
//! | `shared_copies` | Does both for inputs that keep no versions                           |
//! | `regrouping`    | Moves totals when such an input changes only grouping columns        |
//! | `scopes`        | Evaluates the affected rows or partitions as of each commit          |
//! | `changes`       | Turns spans into the stage                                           |
//! | `totals`        | Adds spans to stored totals                                          |
//! | `full`          | Evaluates a whole block                                              |
//!
//! Invariant: each span is a row that the block really had during that time, so no user's expression sees values that
//! never existed together. A block that is not evaluated per commit has all its changes at the batch's last commit.

mod changes;
mod full;
mod indexes;
mod inputs;
mod joins;
mod regrouping;
mod scopes;
mod shared_copies;
mod totals;

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, Type};
use nightload_core::sql::{DeclaredType, Expr, JoinHint, Select, TableAlias};

pub use self::shared_copies::{CopyChanges, has_changed_copy};
use super::{PlannedStatement, StatementBuilder};
use crate::plan::select::{Block, KeyForm, MARKER_COLUMN, Operation, SPAN_START, SortKey, compare_null_safely};

const SPAN_END: &str = "nightload_end";

/// The part of the log that one `apply_staged` covers.
#[derive(Clone, Copy)]
pub struct BlockBatch<'a> {
    /// For each target, whether it has rows in its temporary tables `delta`, or `removed` and `added`.
    pub changed: &'a [bool],
    /// For each target, what has changed if it is a shared copy.
    pub copies: &'a [CopyChanges],
    /// The last commit before the batch.
    pub start: DateTimeValue,
    pub end: DateTimeValue,
    /// The stored rows may be those of an earlier query, and are reconciled afterwards.
    pub is_table_stale: bool,
}

impl StatementBuilder<'_> {
    /// Stages what the changes to its inputs mean for `block`, which is not evaluated whole. Follows `start_spans`.
    pub fn stage_block_changes(&self, block: &Block, batch: BlockBatch<'_>) -> Vec<PlannedStatement> {
        let mut statements = if has_changed_copy(block, batch.copies) { Vec::new() } else { self.create_spans(block) };
        match &block.operation {
            Operation::Rows(joins) | Operation::Totals { inputs: joins, .. } => {
                statements.extend(joins.iter().flat_map(|join| self.add_join_spans(block, join, batch)));
            }
            Operation::Groups { input, .. } | Operation::Windows { input, .. } => {
                statements.extend(self.add_partition_spans(block, input, batch));
            }
            Operation::Mirror { input, columns } => {
                statements.extend(self.add_mirror_spans(block, *input, columns, batch))
            }
            // These are evaluated whole, unless they have no input that could change.
            Operation::Limit { .. } | Operation::Native { .. } => {}
        }
        statements.push(self.create_stage());
        match &block.operation {
            Operation::Totals { group_count, terms, .. } => {
                statements.extend(self.stage_totals(block, *group_count, terms))
            }
            _ => statements.extend(self.stage_spans(block, batch)),
        }
        statements
    }

    /// The statements that stage the changes of a batch in which every input has changed.
    pub fn explain_block(&self) -> Result<Vec<PlannedStatement>> {
        let Some(block) = self.target.get_block() else { return Ok(Vec::new()) };
        let now = DateTimeValue::now().floor(6);
        if !block.is_evaluated_whole() {
            let changed = vec![true; self.model.targets.len()];
            let describe_copy = |index| {
                let is_copy = self.for_target(index).is_shared_copy();
                CopyChanges { has_removed_rows: is_copy, has_added_rows: is_copy, ..CopyChanges::default() }
            };
            let copies: Vec<_> = (0..changed.len()).map(describe_copy).collect();
            let batch = BlockBatch {
                changed: &changed,
                copies: &copies,
                start: now.plus_micros(-1),
                end: now,
                is_table_stale: false,
            };
            let creation = if has_changed_copy(block, &copies) { self.create_spans(block) } else { Vec::new() };
            return Ok([creation, self.start_spans(block, batch), self.stage_block_changes(block, batch)].concat());
        }
        let (mut statements, rows) = self.materialize_block(block);
        statements.push(self.create_stage());
        statements.push(self.stage_differing_rows(&self.select_as_staged(&rows, now, JoinHint::Scan), now)?);
        statements.extend(self.stage_extra_rows(&rows, now, JoinHint::Scan));
        Ok(statements)
    }

    /// `column` of `row` in a form that can be compared null-safely with `other`. An existing table may have a wider
    /// type than was planned, and a warehouse that indexes an expression for this comparison needs one type.
    fn convert_key_part(&self, row: TableAlias<'_>, column: &Column, other: &Column) -> Expr {
        if self.dialect.indexes_null_safe_equality() {
            return row.column(column);
        }
        let value = format!("{}.{}", row.0, self.dialect.quote_identifier(&column.name));
        Expr::Native(self.dialect.cast_to_declared(&value, other.ty, &DeclaredType::new(other.clone())))
    }

    /// The values, and the marker if the table has one.
    fn list_row_columns(&self, block: &Block) -> Vec<Column> {
        let mut columns = self.get_nullable_fields();
        columns.truncate(block.value_count + usize::from(self.has_marker(block)));
        columns
    }

    fn has_marker(&self, block: &Block) -> bool {
        self.target.fields.get(block.value_count).is_some_and(|field| field.column.name == MARKER_COLUMN)
    }

    fn add_span_times(&self, mut columns: Vec<Column>) -> Vec<Column> {
        columns.extend([SPAN_START, SPAN_END].map(|name| self.build_internal_column(name, Type::INSTANT)));
        columns
    }

    /// The spans of totals are those of their input.
    fn list_span_columns(&self, block: &Block) -> Vec<Column> {
        self.add_span_times(match &block.operation {
            Operation::Totals { input_columns, .. } => super::strip_constraints(input_columns),
            _ => self.list_row_columns(block),
        })
    }

    /// For totals, it also creates the temporary table `sums`.
    pub fn create_spans(&self, block: &Block) -> Vec<PlannedStatement> {
        let mut statements = vec![self.create_temporary_table("spans", self.list_span_columns(block))];
        if matches!(block.operation, Operation::Totals { .. }) {
            statements.push(self.create_temporary_table("sums", self.list_sum_columns(block)));
        }
        statements
    }

    /// Adds a span for each of `rows`, which has no columns yet.
    fn add_spans(&self, block: &Block, rows: Select, values: Vec<Expr>, times: [Expr; 2]) -> PlannedStatement {
        let needs_marker = self.has_marker(block) && !matches!(block.operation, Operation::Totals { .. });
        let spans = rows.add_columns(values).add_columns(needs_marker.then_some(1.into())).add_columns(times);
        self.fill_temporary_table("spans", self.list_span_columns(block), spans, JoinHint::Seek)
    }
}

fn list_native(values: &[String]) -> Vec<Expr> {
    values.iter().cloned().map(Expr::Native).collect()
}

/// `value`, which is of `column`, in the form in which a block's key or partition is compared and indexed.
pub(super) fn compare_as_key(value: Expr, column: &Column, is_nullable: bool) -> Expr {
    compare_null_safely(value, is_nullable, KeyForm::classify(column))
}

/// `key`, a column of `row` or else of the only table, as a part of an ORDER BY or of an index.
fn build_sort_part(key: &SortKey, row: Option<TableAlias<'_>>) -> Expr {
    let column = row.map_or_else(|| Expr::unqualified_column(&key.name), |row| row.named(&key.name));
    if key.is_descending { Expr::Descending(Box::new(column)) } else { column }
}
