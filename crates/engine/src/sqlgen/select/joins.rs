//! The SQL of a `JoinPlan`, and the spans of a join that has only inner scans.
//!
//! Invariant: a changed row of an inner join is listed once, for the first scan in which it has a changed version.

use nightload_core::sql::{BinaryOperator, Expr, Function, JoinKind, Select, TableAlias};

use super::shared_copies::ChangedRows;
use super::{BlockBatch, SPAN_END, list_native};
use crate::plan::select::{Block, Condition, Equality, JoinPlan, JoinStep, SPAN_START, get_scan_alias};
use crate::sqlgen::{PlannedStatement, StatementBuilder};

/// Given a scan and its equalities, the condition of its join and a further one for its versions.
pub(super) type MatchScan<'a> = dyn Fn(usize, &[&Equality]) -> (Expr, Expr) + 'a;

pub(super) fn match_equalities(equalities: &[&Equality]) -> Expr {
    Expr::all(equalities.iter().map(|equality| equality.to_sql()))
}

impl StatementBuilder<'_> {
    pub(super) fn for_scan(&self, join: &JoinPlan, scan: usize) -> Self {
        self.for_target(join.scans[scan].input)
    }

    pub(super) fn add_steps(
        &self,
        mut rows: Select,
        join: &JoinPlan,
        steps: &[JoinStep<'_>],
        match_scan: &MatchScan<'_>,
    ) -> Select {
        for step in steps {
            let (condition, is_visible) = match_scan(step.scan, &step.equalities);
            let table = self.for_scan(join, step.scan).get_table();
            let alias = TableAlias(&get_scan_alias(step.scan));
            rows = match step.equalities.is_empty() {
                true => rows.add_join(JoinKind::Cross, table, alias, Expr::TRUE).add_filter(condition),
                false => rows.add_driving_join(table, alias, condition),
            };
            rows = rows.add_filter(is_visible);
        }
        rows
    }

    /// Adds the other scans and the filters of `join` to `rows`, which has the inner scan `start`.
    pub(super) fn complete_join(
        &self,
        rows: Select,
        join: &JoinPlan,
        start: usize,
        match_scan: &MatchScan<'_>,
    ) -> Select {
        let mut rows = self.add_steps(rows, join, &join.order_inner_scans(start), match_scan);
        for (scan, plan) in join.scans.iter().enumerate() {
            let Some(conditions) = &plan.on else { continue };
            let mut equalities = Vec::new();
            let mut others = Vec::new();
            for condition in conditions {
                match condition {
                    Condition::Equal(equality) => equalities.push(equality),
                    Condition::Other(_) => others.push(condition.to_sql()),
                }
            }
            let (condition, is_visible) = match_scan(scan, &equalities);
            let condition = Expr::all([condition, is_visible].into_iter().chain(others));
            rows =
                rows.add_left_join(self.for_scan(join, scan).get_table(), TableAlias(&get_scan_alias(scan)), condition);
        }
        let is_applied =
            |filter: &&Condition| matches!(filter, Condition::Equal(equality) if join.is_inner_equality(equality));
        rows.add_filter(Expr::all(join.filters.iter().filter(|filter| !is_applied(filter)).map(Condition::to_sql)))
    }

    /// The rows of `join` as its inputs are now, with no columns yet.
    pub(super) fn scan_join(&self, join: &JoinPlan) -> Select {
        if join.scans.is_empty() {
            return Select::default();
        }
        let is_live = |scan| self.for_scan(join, scan).is_live(TableAlias(&get_scan_alias(scan)));
        let anchor = join.find_anchor();
        let rows = Select::scan(self.for_scan(join, anchor).get_table(), TableAlias(&get_scan_alias(anchor)));
        self.complete_join(rows.add_filter(is_live(anchor)), join, anchor, &|scan, equalities| {
            (match_equalities(equalities), is_live(scan))
        })
    }

    /// The spans of the replica that `scan` reads, under the scan's alias.
    pub(super) fn scan_delta(&self, join: &JoinPlan, scan: usize) -> Select {
        self.for_scan(join, scan).scan_temporary_table("delta", TableAlias(&get_scan_alias(scan)))
    }

    /// When the replica's `version` was committed, and when it ends.
    fn get_version_times(&self, version: TableAlias<'_>) -> [Expr; 2] {
        let metadata = &self.target.metadata_columns;
        [&metadata.changed_at, &metadata.valid_to]
            .map(|column| column.as_ref().map_or(Expr::Null, |column| version.column(column)))
    }

    /// The replica's `version` was live at some time from `start` to `end`.
    pub(super) fn was_live_between(&self, version: TableAlias<'_>, start: &Expr, end: &Expr) -> Expr {
        let [changed_at, valid_to] = self.get_version_times(version);
        let ends_later = valid_to.clone().is_null().or(valid_to.gt(start.clone()));
        Expr::all([changed_at.le(end.clone()), ends_later, !self.is_soft_deleted(version)])
    }

    pub(super) fn add_join_spans(
        &self,
        block: &Block,
        join: &JoinPlan,
        batch: BlockBatch<'_>,
    ) -> Vec<PlannedStatement> {
        let is_changed_replica =
            |scan: &usize| batch.changed[join.scans[*scan].input] && !self.scans_shared_copy(join, *scan);
        let changed_scans: Vec<_> = (0..join.scans.len()).filter(is_changed_replica).collect();
        if join.has_left_scan() && !changed_scans.is_empty() {
            return self.add_anchor_spans(block, join, &changed_scans, batch);
        }
        let add_term = |position: usize| {
            self.add_inner_spans(block, join, changed_scans[position], &changed_scans[position + 1..], batch)
        };
        let mut statements = self.add_copy_spans(block, join, ChangedRows::Added, batch);
        statements.extend((0..changed_scans.len()).map(add_term));
        statements
    }

    /// Joins the changed versions of `driver` to any version of the `later` changed scans, and to unchanged rows of all
    /// the others.
    fn add_inner_spans(
        &self,
        block: &Block,
        join: &JoinPlan,
        driver: usize,
        later: &[usize],
        batch: BlockBatch<'_>,
    ) -> PlannedStatement {
        let [batch_start, batch_end] = [batch.start, batch.end].map(|time| self.build_instant(time));
        let delta = TableAlias(&get_scan_alias(driver));
        let [start, end] = [SPAN_START, SPAN_END].map(|name| delta.named(name));
        let is_visible = |scan: usize| {
            let replica = self.for_scan(join, scan);
            let row = TableAlias(&get_scan_alias(scan));
            if !batch.changed[replica.target_index] {
                replica.is_live(row)
            } else if self.scans_shared_copy(join, scan) {
                replica.is_live(row).and(replica.is_not_among(row, ChangedRows::Added, batch))
            } else if !later.contains(&scan) {
                replica.is_live(row).and(replica.was_live_between(row, &batch_start, &batch_start))
            } else if block.is_per_commit {
                replica.was_live_between(row, &batch_start, &batch_end)
            } else {
                let time = Expr::if_else(start.clone().is_null(), batch_start.clone(), batch_end.clone());
                replica.was_live_between(row, &time, &time)
            }
        };
        let rows = self.complete_join(self.scan_delta(join, driver), join, driver, &|scan, equalities| {
            (match_equalities(equalities), is_visible(scan))
        });
        if !block.is_per_commit {
            let rows = rows.add_filter(start.clone().is_null().or(end.clone().is_null()));
            let times = [start, end].map(|time| Expr::when(time.is_not_null(), batch_end.clone()));
            return self.add_spans(block, rows, list_native(&join.values), times);
        }
        if later.is_empty() {
            return self.add_spans(block, rows, list_native(&join.values), [start, end]);
        }

        let never = self.build_instant(batch.end.plus_micros(1));
        let mut starts = vec![Function::Coalesce.call([start, batch_start.clone()])];
        let mut ends = vec![Function::Coalesce.call([end, never.clone()])];
        for scan in later {
            let [changed_at, valid_to] =
                self.for_scan(join, *scan).get_version_times(TableAlias(&get_scan_alias(*scan)));
            starts.push(changed_at);
            ends.push(Function::Coalesce.call([valid_to, never.clone()]));
        }
        let (start, end) = (
            select_extreme(&starts, BinaryOperator::GreaterOrEqual),
            select_extreme(&ends, BinaryOperator::LessOrEqual),
        );
        let rows = rows.add_filter(start.clone().lt(end.clone()));
        let times = [Expr::when(start.clone().gt(batch_start), start), Expr::when(end.clone().lt(never), end)];
        self.add_spans(block, rows, list_native(&join.values), times)
    }
}

/// The one of `values` that has `operator` to all the others. Not every warehouse has GREATEST and LEAST.
fn select_extreme(values: &[Expr], operator: BinaryOperator) -> Expr {
    let build_branch = |index: usize| {
        let comparisons =
            values[index + 1..].iter().map(|other| values[index].clone().apply_operator(operator, other.clone()));
        (Expr::all(comparisons), values[index].clone())
    };
    Expr::case((0..values.len() - 1).map(build_branch), values[values.len() - 1].clone())
}
