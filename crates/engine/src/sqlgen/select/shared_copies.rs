//! The spans of a join that reads shared copies, which keep no versions.
//!
//! Before a copy is written, its temporary table `removed` gets the rows that the batch replaces or deletes, and `added`
//! gets the new rows outside a range of inserted keys. The spans that those end are derived while all inputs are as
//! they were before the batch, and the spans that they start once all inputs are written.
//!
//! Invariant: a changed row of a join is listed once, for the first scan of `order_scans` in which it has changed.

use nightload_core::model::{Column, DateTimeValue};
use nightload_core::sql::{BinaryOperator, Expr, JoinHint, Query, Select, Statement, TableAlias};

use super::joins::match_equalities;
use super::{BlockBatch, list_native};
use crate::plan::Target;
use crate::plan::select::{Block, Condition, JoinPlan, Operation, get_scan_alias};
use crate::sqlgen::stage::{is_delete, is_upsert};
use crate::sqlgen::{IntegerRange, PlannedStatement, S, StatementBuilder, T, differ_in};

#[derive(Clone, Copy)]
pub(super) enum ChangedRows {
    Removed,
    Added,
}

impl ChangedRows {
    pub const BOTH: [Self; 2] = [Self::Removed, Self::Added];

    pub fn get_purpose(self) -> &'static str {
        match self {
            Self::Removed => "removed",
            Self::Added => "added",
        }
    }
}

/// What a batch changes in the columns that blocks read of a shared copy.
#[derive(Clone, Copy, Default)]
pub struct CopyChanges {
    /// The temporary table `removed` has rows.
    pub has_removed_rows: bool,
    /// The temporary table `added` has rows.
    pub has_added_rows: bool,
    /// Keys whose rows are all new. `added` omits them.
    pub inserted_range: Option<IntegerRange>,
    /// The temporary table `regrouped` has rows.
    pub has_regrouped_rows: bool,
}

impl CopyChanges {
    pub fn has_changes(self) -> bool {
        self.has_regrouped_rows || ChangedRows::BOTH.into_iter().any(|rows| self.has_rows(rows))
    }

    fn has_rows(self, rows: ChangedRows) -> bool {
        self.has_listed_rows(rows) || self.find_range(rows).is_some()
    }

    fn has_listed_rows(self, rows: ChangedRows) -> bool {
        match rows {
            ChangedRows::Removed => self.has_removed_rows,
            ChangedRows::Added => self.has_added_rows,
        }
    }

    /// The keys whose rows are among `rows`, and not in its temporary table.
    fn find_range(self, rows: ChangedRows) -> Option<IntegerRange> {
        self.inserted_range.filter(|_| matches!(rows, ChangedRows::Added))
    }
}

/// Whether `block` derives spans from one of `copies` that has changed. They then start before any input is written.
pub fn has_changed_copy(block: &Block, copies: &[CopyChanges]) -> bool {
    list_incremental_joins(block).iter().flat_map(|join| &join.scans).any(|scan| copies[scan.input].has_changes())
}

/// The joins whose spans `block` derives from the changes of each scan.
pub(super) fn list_incremental_joins(block: &Block) -> &[JoinPlan] {
    match &block.operation {
        Operation::Rows(joins) | Operation::Totals { inputs: joins, .. } if !block.is_evaluated_whole() => joins,
        _ => &[],
    }
}

impl<'a> StatementBuilder<'a> {
    pub(super) fn list_blocks(&self) -> impl Iterator<Item = &'a Block> + use<'a> {
        self.model.targets.iter().filter_map(Target::get_block)
    }

    /// Whether the target is a plain copy that blocks read in place of a replica.
    pub fn is_shared_copy(&self) -> bool {
        let mut scans = self.list_blocks().flat_map(|block| block.operation.list_joins()).flat_map(|join| &join.scans);
        self.target.replica.is_none() && scans.any(|scan| scan.input == self.target_index)
    }

    pub(super) fn scans_shared_copy(&self, join: &JoinPlan, scan: usize) -> bool {
        self.for_scan(join, scan).target.replica.is_none()
    }

    /// The scans of shared copies, each parent before its children, and then the others. The changed rows of the last
    /// scan, which usually has the most, are never looked up by key.
    pub(super) fn order_scans(&self, join: &JoinPlan) -> Vec<usize> {
        let is_copy = |scan: &usize| self.scans_shared_copy(join, *scan);
        let (mut scans, replica_scans): (Vec<_>, Vec<_>) = (0..join.scans.len()).partition(is_copy);
        if scans.len() > 1 {
            let anchor = join.find_anchor();
            let parents = join.order_inner_scans(anchor).into_iter().rev().map(|step| step.scan);
            scans = parents.chain([anchor]).filter(is_copy).collect();
        }
        scans.extend(replica_scans);
        scans
    }

    /// Creates the shared copy's temporary tables `removed` and `added`.
    pub fn create_changed_rows(&self) -> [PlannedStatement; 2] {
        let looks_up_keys = |join: &JoinPlan| {
            let mut leading_scans = self.order_scans(join).into_iter().rev().skip(1);
            leading_scans.any(|scan| join.scans[scan].input == self.target_index)
        };
        let is_indexed = self.list_blocks().flat_map(list_incremental_joins).any(looks_up_keys);
        ChangedRows::BOTH.map(|rows| {
            let table = self.get_temporary_table(rows.get_purpose());
            let index = if is_indexed { self.list_index_parts() } else { Vec::new() };
            Statement::CreateTemporaryTable { table, columns: self.get_nullable_fields(), index }.into()
        })
    }

    /// The shared copy's key, and the columns that blocks read.
    pub(super) fn list_read_columns(&self) -> Vec<Column> {
        let scans = self.list_blocks().flat_map(|block| block.operation.list_joins()).flat_map(|join| &join.scans);
        let read_names: Vec<_> =
            scans.filter(|scan| scan.input == self.target_index).flat_map(|scan| &scan.columns).collect();
        let key_columns = self.list_key_columns();
        let is_read = |column: &Column| read_names.contains(&&column.name) || key_columns.contains(column);
        self.get_nullable_fields().into_iter().filter(is_read).collect()
    }

    /// Fills `removed` and `added` from the stage. A row counts as changed only if a column that blocks read has.
    pub fn collect_changed_rows(&self, inserted_range: Option<IntegerRange>) -> [PlannedStatement; 2] {
        let (columns, key_columns) = (self.list_read_columns(), self.list_key_columns());
        let differs = differ_in(S, T, columns.iter().filter(|column| !key_columns.contains(column)));

        let removed = (self.get_stage().scan())
            .add_driving_join(self.get_table(), T, self.have_same_key(T, S))
            .add_filter(self.is_live(T).and(is_delete(S).or(differs.clone())))
            .add_columns(T.columns(&columns));
        let added = self
            .join_current_row(self.get_stage().scan())
            .add_filter(is_upsert(S).and(self.is_missing().or(differs)))
            .add_filter(Expr::all(inserted_range.map(|range| !self.is_in_range(S, range))))
            .add_columns(S.columns(&columns));
        [(ChangedRows::Removed, removed), (ChangedRows::Added, added)].map(|(rows, select)| {
            self.fill_temporary_table(rows.get_purpose(), columns.clone(), select, JoinHint::Seek)
        })
    }

    pub fn analyze_changed_rows(&self) -> [Statement; 2] {
        ChangedRows::BOTH.map(|rows| Statement::Analyze(self.get_temporary_table(rows.get_purpose())))
    }

    /// The shared copy's `row` is not among `rows`.
    pub(super) fn is_not_among(&self, row: TableAlias<'_>, rows: ChangedRows, batch: BlockBatch<'_>) -> Expr {
        const CHANGED: TableAlias<'_> = TableAlias("c");
        let changes = batch.copies[self.target_index];
        // A planner would postpone NOT EXISTS until after the other joins.
        let matches =
            self.scan_temporary_table(rows.get_purpose(), CHANGED).add_filter(self.have_same_key(CHANGED, row));
        let is_unlisted = Expr::Subquery(Box::new(matches.add_columns([1.into()]).into())).is_null();
        let is_outside_range = changes.find_range(rows).map(|range| !self.is_in_range(row, range));
        Expr::all(is_outside_range.into_iter().chain(changes.has_listed_rows(rows).then_some(is_unlisted)))
    }

    /// A row of `driver` does not refer to `range` of `parent`. The join would discard it only after a seek.
    fn skips_range(&self, join: &JoinPlan, driver: usize, parent: usize, range: IntegerRange) -> Expr {
        let (child_copy, parent_copy) = (self.for_scan(join, driver), self.for_scan(join, parent));
        let find_reference = |condition: &Condition| {
            let Condition::Equal(equality) = condition else { return None };
            let (key, reference) = equality.orient(parent).filter(|_| !equality.is_null_safe)?;
            let column = child_copy.list_read_columns().into_iter().find(|column| column.name == reference.name)?;
            let is_reference = reference.scan == driver && key.name == parent_copy.get_first_key_column().name;
            (is_reference && column.ty.is_integer()).then(|| TableAlias(&get_scan_alias(driver)).column(&column))
        };
        Expr::all(join.filters.iter().find_map(find_reference).map(|reference| !range.build_condition(reference)))
    }

    /// Adds the spans that the removed rows of shared copies end. It must run before any input is written.
    pub fn start_spans(&self, block: &Block, batch: BlockBatch<'_>) -> Vec<PlannedStatement> {
        let add_spans = |join| self.add_copy_spans(block, join, ChangedRows::Removed, batch);
        list_incremental_joins(block).iter().flat_map(add_spans).collect()
    }

    /// The row of `scan` was live at `batch_start`, provided that no input has been written.
    pub(super) fn was_live_before(&self, join: &JoinPlan, scan: usize, batch_start: DateTimeValue) -> Expr {
        let (input, row) = (self.for_scan(join, scan), TableAlias(&get_scan_alias(scan)));
        let start = self.build_instant(batch_start);
        // A replica gets the versions of appended keys while they are staged.
        let is_earlier = (!self.scans_shared_copy(join, scan)).then(|| input.was_live_between(row, &start, &start));
        input.is_live(row).and(Expr::all(is_earlier))
    }

    /// Joins `rows` of each changed copy to the unchanged rows of the copies before it, and to the live rows of the rest.
    pub(super) fn add_copy_spans(
        &self,
        block: &Block,
        join: &JoinPlan,
        rows: ChangedRows,
        batch: BlockBatch<'_>,
    ) -> Vec<PlannedStatement> {
        let batch_end = self.build_instant(batch.end);
        let (times, operator) = match rows {
            ChangedRows::Removed => ([self.build_null_instant(), batch_end.clone()], BinaryOperator::Minus),
            ChangedRows::Added => ([batch_end.clone(), self.build_null_instant()], BinaryOperator::Plus),
        };
        let get_changes = |scan: usize| batch.copies[join.scans[scan].input];
        let mut changed_scans = self.order_scans(join);
        changed_scans.retain(|scan| get_changes(*scan).has_rows(rows));
        let is_visible = |scan: usize, earlier_scans: &[usize]| {
            let (input, row) = (self.for_scan(join, scan), TableAlias(&get_scan_alias(scan)));
            match rows {
                _ if earlier_scans.contains(&scan) => input.is_live(row).and(input.is_not_among(row, rows, batch)),
                ChangedRows::Removed => self.was_live_before(join, scan, batch.start),
                ChangedRows::Added => input.is_live(row),
            }
        };
        let add_term = |(position, driver): (usize, &usize)| {
            let earlier_scans = &changed_scans[..position];
            let skips_range = |parent: &usize| {
                get_changes(*parent).find_range(rows).map(|range| self.skips_range(join, *driver, *parent, range))
            };
            let changes = self
                .scan_changed_rows(join, *driver, rows, batch)
                .add_filter(Expr::all(earlier_scans.iter().filter_map(skips_range)));
            let joined = self.complete_join(changes, join, *driver, &|scan, equalities| {
                (match_equalities(equalities), is_visible(scan, earlier_scans))
            });
            self.add_sums(block, joined.clone(), list_native(&join.values), operator, batch_end.clone())
                .unwrap_or_else(|| self.add_spans(block, joined, list_native(&join.values), times.clone()))
        };
        changed_scans.iter().enumerate().map(add_term).collect()
    }

    /// `rows` of the shared copy that `scan` reads, under the scan's alias.
    pub(super) fn scan_changed_rows(
        &self,
        join: &JoinPlan,
        scan: usize,
        rows: ChangedRows,
        batch: BlockBatch<'_>,
    ) -> Select {
        let (copy, alias) = (self.for_scan(join, scan), TableAlias(&get_scan_alias(scan)));
        let Some(range) = batch.copies[copy.target_index].find_range(rows) else {
            return copy.scan_temporary_table(rows.get_purpose(), alias);
        };
        let listed_rows = copy.scan_temporary_table(rows.get_purpose(), T);
        let inserted_rows = copy.scan_target().add_filter(copy.is_in_range(T, range).and(copy.is_live(T)));
        let columns = T.columns(&copy.list_read_columns());
        let branches = [listed_rows, inserted_rows].map(|rows| rows.add_columns(columns.clone()));
        Select::scan(Query::UnionAll(branches.into()), alias)
    }
}
