//! The statements that maintain one target, written once for every warehouse.
//!
//! Invariant: rows reach a target only through its stage, a temporary table with the target's fields and each row's
//! operation and commit time. The log, a snapshot and a join each fill the stage in their own way; one apply empties it.
//! In every query here, `T` is the target and `S` the staged rows.

mod adoption;
mod appended;
mod apply;
mod batch_id;
mod calendar;
mod comparison;
mod create;
mod derive;
mod events;
mod future_dated;
mod headers;
mod history;
mod hooks;
mod intake;
mod integrity;
mod keyless;
mod keys;
mod labels;
mod literals;
mod lookup;
mod missing_key;
mod normalized;
mod null_keys;
mod operators;
mod overwrite;
mod partial_copy;
mod past_results;
mod past_versions;
mod quarantine;
mod reconcile;
mod reference_limits;
mod relink;
mod repair;
mod replay;
mod replica;
mod row_state;
mod seed;
mod select;
mod shadow;
mod split_query;
mod stage;
mod superseded;
mod trial;
mod value_updates;
mod version_seek;

pub use appended::{AppendedKeys, IntegerRange};
pub use batch_id::MAX_BATCH_ID;
pub use derive::build_type_probe;
pub use events::VersionKinds;
pub use integrity::{VIOLATION_COLUMN, Violation};
pub use labels::RenamedLabel;
use nightload_core::Error;
use nightload_core::model::{Column, DateTimeValue, TableName};
use nightload_core::sql::{Dialect, Expr, JoinHint, RowMatch, Select, Statement, TableAlias};
pub use partial_copy::PartialCopy;
pub use past_versions::PAST_TO;
pub use reconcile::MISSING_COLUMN;
pub use replay::UnchangedValues;
pub use seed::build_initial_value;
pub use select::{BlockBatch, CopyChanges, has_changed_copy};
pub use shadow::DrivingRange;
pub use split_query::SplitQuery;
pub use stage::StagedRows;
pub use trial::{InputQuery, InputScope};

use crate::compaction::Operation;
use crate::config::DeletePolicy;
use crate::plan::{Model, Target};

const T: TableAlias<'static> = TableAlias::TARGET;
const S: TableAlias<'static> = TableAlias::SOURCE;

/// A column, and the value to write to it.
type Assignment = (Column, Expr);

/// A statement, and what its row count means.
#[derive(Debug, Clone)]
pub struct PlannedStatement {
    pub statement: Statement,
    pub row_count_use: RowCountUse,
}

#[derive(Debug, Clone)]
pub enum RowCountUse {
    Ignored,
    /// Rows of the target with this index, for the run's report.
    Statistic(usize, Operation),
    /// The count must be zero, or else it replaces `{n}` in this error.
    Assertion(Error),
}

impl From<Statement> for PlannedStatement {
    fn from(statement: Statement) -> Self {
        Self { statement, row_count_use: RowCountUse::Ignored }
    }
}

/// Builds the statements for one target. Each submodule adds the methods of one concern.
#[derive(Clone, Copy)]
pub struct StatementBuilder<'a> {
    pub dialect: &'static dyn Dialect,
    pub model: &'a Model,
    pub target_index: usize,
    pub target: &'a Target,
    pub run_id: i64,
    /// The value for `batch_id` columns. A caller that writes rows must set it.
    pub batch_id: i64,
    /// For each target, its new versions that the temporary table `versions` may lack. Empty if there are none.
    pub appended_keys: &'a [Option<AppendedKeys>],
    /// No dimension in another `SourceGroup` opens a version before this time; `None` if no such time is known.
    pub lookup_horizon: Option<DateTimeValue>,
}

impl<'a> StatementBuilder<'a> {
    pub fn new(dialect: &'static dyn Dialect, model: &'a Model, target_index: usize, run_id: i64) -> Self {
        Self {
            dialect,
            model,
            target_index,
            target: &model.targets[target_index],
            run_id,
            batch_id: 0,
            appended_keys: &[],
            lookup_horizon: None,
        }
    }

    fn for_target(&self, target_index: usize) -> Self {
        Self { target_index, target: &self.model.targets[target_index], ..*self }
    }

    /// The table that has the target's rows.
    pub fn get_table(&self) -> &'a TableName {
        self.model.shadow_tables.get(&self.target_index).unwrap_or(&self.target.name)
    }

    fn has_shadow_table(&self) -> bool {
        self.model.shadow_tables.contains_key(&self.target_index)
    }

    fn scan_target(&self) -> Select {
        Select::scan(self.get_table(), T)
    }

    fn has_soft_deletes(&self) -> bool {
        self.target.deletes == DeletePolicy::Soft
    }

    /// Inserts into the target one row for each of `rows`, which has no columns yet.
    fn build_insert(&self, assignments: Vec<Assignment>, rows: Select, joins: JoinHint) -> PlannedStatement {
        let (columns, values): (Vec<_>, Vec<_>) = self.add_batch_id(assignments).into_iter().unzip();
        let query = rows.add_columns(values).into();
        Statement::Insert { table: self.get_table().clone(), columns, query, joins }.into()
    }

    fn build_update(&self, from: Option<RowMatch>, assignments: Vec<Assignment>, filter: Expr) -> PlannedStatement {
        let set = self.add_batch_id(assignments).into_iter().map(|(column, value)| (column.name, value)).collect();
        Statement::Update { table: self.get_table().clone(), from, set, filter }.into()
    }

    /// Adds the table's `run_id` to an update that is not a change of the source row.
    fn add_run_id(&self, mut assignments: Vec<Assignment>) -> Vec<Assignment> {
        assignments.extend(assign(&self.target.metadata_columns.run_id, |_| Expr::Variable(self.run_id)));
        assignments
    }

    /// Has the row count of `planned` reported as rows of this target.
    fn report_as(&self, operation: Operation, planned: PlannedStatement) -> PlannedStatement {
        PlannedStatement { row_count_use: RowCountUse::Statistic(self.target_index, operation), ..planned }
    }
}

fn build_delete(table: &TableName, from: Option<RowMatch>, filter: Expr) -> PlannedStatement {
    Statement::Delete { table: table.clone(), from, filter }.into()
}

fn build_count(rows: Select, joins: JoinHint) -> PlannedStatement {
    Statement::Count { rows, joins }.into()
}

/// Fails with `error` if there are any `rows`.
fn require_no_rows(rows: Select, joins: JoinHint, error: Error) -> PlannedStatement {
    PlannedStatement { statement: Statement::Count { rows, joins }, row_count_use: RowCountUse::Assertion(error) }
}

/// An assignment to a metadata column, if the table has it.
fn assign(column: &Option<Column>, build_value: impl FnOnce(&Column) -> Expr) -> Option<Assignment> {
    column.as_ref().map(|column| (column.clone(), build_value(column)))
}

/// Assigns each column its value in `S`.
fn assign_staged<'c>(columns: impl IntoIterator<Item = &'c Column>) -> Vec<Assignment> {
    columns.into_iter().map(|column| (column.clone(), S.column(column))).collect()
}

/// The columns as a temporary table has them.
fn strip_constraints<'c>(columns: impl IntoIterator<Item = &'c Column>) -> Vec<Column> {
    columns.into_iter().map(|column| column.copy_without_constraints(&column.name)).collect()
}

/// True if any of `columns` is not exactly the same in both rows; never unknown.
fn differ_in<'c>(left: TableAlias<'_>, right: TableAlias<'_>, columns: impl IntoIterator<Item = &'c Column>) -> Expr {
    Expr::any(columns.into_iter().map(|column| left.column(column).is_distinct_from(right.column(column), column)))
}
