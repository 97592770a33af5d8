//! Reads the log into one compactor for each target, and splits it into batches that fit the memory budget.
//!
//! Invariant: a batch that ends within a source transaction has no `CommitBoundary`, and one follows at that
//! transaction's end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{CapturedTable, ChangeSink, ReadLimit, Source};
use nightload_core::model::{Change, DateTimeValue, Position};

use super::batch_policy::BatchPolicy;
use crate::apply::{
    GroupClocks, GroupDater, ProbeRange, ResolvedCascades, TableRouting, add_descendant_gaps, add_gap_context,
    advance_commit_clock, build_rewritten_error, read_with_cascades,
};
use crate::compaction::{ChangeCompactor, ChangeFilter, DeferredRows};
use crate::config::Package;
use crate::plan::Model;

/// Larger batches compact little more, and make the warehouse wait longer for the first one.
const PREFERRED_BATCH_BYTES: usize = 64 << 20;
/// A smaller batch is not worth a commit of its own, even while the source pauses.
const MIN_BATCH_BYTES: usize = 256 << 10;
/// Applying this much takes about as long as receiving the rest of a batch.
const EARLY_PART_BYTES: usize = 4 << 20;
const MAX_BATCH_BYTES: usize = 1 << 30;

/// One target's changes since the last batch.
pub struct TableBuffer {
    pub target_index: usize,
    pub compactor: ChangeCompactor,
    /// When the table was truncated, if that preceded these changes.
    pub truncated_at: Option<DateTimeValue>,
}

impl TableBuffer {
    pub fn is_empty(&self) -> bool {
        self.compactor.is_empty() && self.truncated_at.is_none()
    }
}

/// A position between source transactions.
#[derive(Debug, Clone)]
pub struct CommitBoundary {
    pub position: Position,
    /// The time assigned to the last commit before it.
    pub clock: DateTimeValue,
    pub group_clocks: GroupClocks,
    /// The time assigned to the first commit in the `LogRange` that had a change.
    pub first_change_at: Option<DateTimeValue>,
    /// It is the end of the `LogRange`.
    pub is_end: bool,
    /// A key has many versions before it. Until the commit, a warehouse may go on reading those that it has pruned.
    pub has_hot_key: bool,
    /// False if the source has reported no position for it, so that the rows before it are applied and not committed.
    /// `position` is then the start of the `LogRange`.
    pub has_position: bool,
}

/// The source transactions after `from` and up to `to`, and how to read them.
pub struct LogRange<'a> {
    pub from: &'a Position,
    pub to: &'a Position,
    /// The commit clock at `from`.
    pub clock: DateTimeValue,
    /// The clocks of the source groups at `from`; empty if the dates of changes do not matter.
    pub group_clocks: GroupClocks,
    /// The log has every commit up to this time at the end of the range, if that is known.
    pub complete_until: Option<DateTimeValue>,
    /// Stop before the first commit after this time.
    pub until: Option<DateTimeValue>,
    /// The memory budget in bytes.
    pub memory_bytes: usize,
    /// Split only where the memory budget requires it.
    pub is_one_batch: bool,
    /// Set if the batches are applied to the targets as they are read.
    pub policy: Option<&'a BatchPolicy>,
    /// The batches are applied to the targets, so those of `Model::list_batch_ending_targets` split them in any case.
    pub is_applied: bool,
    /// The end will be acknowledged to the source once it is committed.
    pub is_acknowledged: bool,
    /// While it is set, a pause of the source ends no batch, so that later changes are compacted into the same one.
    pub is_applier_busy: Option<&'a AtomicBool>,
    /// What foreign keys have changed in the range without a record in the log.
    pub cascades: Option<&'a ResolvedCascades>,
    /// The targets for which DDL may change rows unlogged. For any other, that is an `ErrorKind::Rewritten`.
    pub reconciled_targets: &'a [usize],
}

impl<'a> LogRange<'a> {
    pub fn new(from: &'a Position, to: &'a Position, clock: DateTimeValue, package: &Package) -> Self {
        Self {
            from,
            to,
            clock,
            group_clocks: GroupClocks::default(),
            complete_until: None,
            until: None,
            memory_bytes: package.memory.0,
            is_one_batch: false,
            policy: None,
            is_applied: true,
            is_acknowledged: false,
            is_applier_busy: None,
            cascades: None,
            reconciled_targets: &[],
        }
    }

    pub fn to_probe_range(&self) -> ProbeRange<'a> {
        ProbeRange { from: self.from, to: self.to, until: self.until, memory: self.memory_bytes }
    }
}

/// Empties the buffers. Without a boundary, the source transaction continues in the next call.
pub type BatchHandler<'a> = dyn FnMut(&mut [TableBuffer], Option<CommitBoundary>) -> Result<()> + 'a;

/// Compacts the changes of `targets`, which all have a captured table. The last call of `on_batch` has the end of
/// `range` as its boundary. `filters` has an entry for each target, or is empty.
pub fn read_log(
    source: &mut dyn Source,
    model: &Model,
    targets: &[usize],
    create_compactor: impl Fn(usize) -> Option<ChangeCompactor>,
    range: &LogRange<'_>,
    filters: &mut [Option<ChangeFilter>],
    on_batch: &mut BatchHandler<'_>,
) -> Result<()> {
    let TableRouting { captured_tables, routes } = TableRouting::new(model, targets);
    let create_buffer = |index: &usize| {
        Some(TableBuffer { target_index: *index, compactor: create_compactor(*index)?, truncated_at: None })
    };
    let find_deferrable_key = |(table, buffer_indexes): (&CapturedTable, &Vec<usize>)| {
        let input = model.targets[targets[buffer_indexes[0]]].get_input()?;
        (!table.key.is_empty() && !input.enforces_key()).then(|| table.key.clone())
    };
    let ending_targets = if range.is_applied { model.list_batch_ending_targets() } else { BTreeSet::new() };
    let policy = range.policy.cloned().unwrap_or_default();
    let get_version_limit = |index: &usize| policy.version_limits.get(index).copied();
    let mut collector = Collector {
        version_limits: targets.iter().map(get_version_limit).collect(),
        has_hot_key: false,
        splits_transactions: policy.splits_transactions,
        earlier_bytes: 0,
        batch_ending_buffers: (0..targets.len()).filter(|index| ending_targets.contains(&targets[*index])).collect(),
        buffers: targets.iter().filter_map(create_buffer).collect(),
        deferrable_keys: captured_tables.iter().zip(&routes).map(find_deferrable_key).collect(),
        start_position: range.from,
        routes,
        deferred_rows: BTreeMap::new(),
        filters,
        clock: range.clock,
        first_change_at: None,
        dater: GroupDater::new(model, &captured_tables, &range.group_clocks),
        limit: ReadLimit { until: range.until, is_aligned: range.is_acknowledged, batch_preference: policy.preference },
        buffered_bytes: 0,
        // One batch is being compacted, one encoded and one applied, each with room to grow.
        max_bytes: (range.memory_bytes / 4).min(MAX_BATCH_BYTES),
        is_one_batch: range.is_one_batch,
        is_applier_busy: range.is_applier_busy,
        is_transaction_split: false,
        reconciled_targets: range.reconciled_targets,
        on_batch,
    };
    let change_log = source.require_change_log()?;
    let position =
        read_with_cascades(change_log, &captured_tables, [range.from, range.to], range.cascades, &mut collector)
            .map_err(|error| add_descendant_gaps(model, add_gap_context(error, &captured_tables)))?;
    collector.release_deferred_rows()?;
    let boundary = collector.build_boundary(position.clone(), range.complete_until);
    collector.emit_batch(Some(CommitBoundary { is_end: true, ..boundary }))?;
    if range.is_acknowledged { change_log.prepare_acknowledgement(&position) } else { Ok(()) }
}

struct Collector<'a, 'h> {
    buffers: Vec<TableBuffer>,
    /// The indexes of the buffers whose changes end a batch at their commit.
    batch_ending_buffers: Vec<usize>,
    /// For each buffer, its entry in `BatchPolicy::version_limits`.
    version_limits: Vec<Option<u16>>,
    /// A key has reached that limit.
    has_hot_key: bool,
    splits_transactions: bool,
    start_position: &'a Position,
    /// For each captured table, the indexes of its buffers.
    routes: Vec<Vec<usize>>,
    /// For each captured table, its key if the source may duplicate it within a transaction.
    deferrable_keys: Vec<Option<Vec<usize>>>,
    /// By the index of the captured table.
    deferred_rows: BTreeMap<usize, DeferredRows>,
    filters: &'a mut [Option<ChangeFilter>],
    clock: DateTimeValue,
    first_change_at: Option<DateTimeValue>,
    dater: GroupDater<'a>,
    limit: ReadLimit,
    buffered_bytes: usize,
    /// The part of `buffered_bytes` from before the current source transaction.
    earlier_bytes: usize,
    max_bytes: usize,
    is_one_batch: bool,
    is_applier_busy: Option<&'a AtomicBool>,
    /// The last batch ended within a source transaction.
    is_transaction_split: bool,
    reconciled_targets: &'a [usize],
    on_batch: &'a mut BatchHandler<'h>,
}

impl Collector<'_, '_> {
    fn build_boundary(&mut self, position: Position, complete_until: Option<DateTimeValue>) -> CommitBoundary {
        CommitBoundary {
            position,
            clock: self.clock,
            group_clocks: self.dater.end_batch(complete_until),
            first_change_at: self.first_change_at,
            is_end: false,
            has_hot_key: self.has_hot_key,
            has_position: true,
        }
    }

    /// Whether the last transaction has made a key hot, or may have changed one of `batch_ending_buffers`.
    fn must_end_batch(&self) -> bool {
        let may_have_changed = |index: &usize| self.is_transaction_split || !self.buffers[*index].is_empty();
        self.has_hot_key || self.batch_ending_buffers.iter().any(may_have_changed)
    }

    fn is_applier_idle(&self) -> bool {
        !self.is_applier_busy.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    #[inline]
    fn must_split_transaction(&self) -> bool {
        let is_large = self.buffered_bytes - self.earlier_bytes > EARLY_PART_BYTES;
        let starts_early = is_large && self.splits_transactions && !self.is_transaction_split && self.is_applier_idle();
        starts_early || self.buffered_bytes > self.max_bytes
    }

    fn emit_batch(&mut self, boundary: Option<CommitBoundary>) -> Result<()> {
        self.buffered_bytes = 0;
        self.earlier_bytes = 0;
        self.has_hot_key &= boundary.is_none();
        self.is_transaction_split = boundary.is_none();
        (self.on_batch)(&mut self.buffers, boundary)
    }

    /// Called at the end of a source transaction, when keys are unique again.
    #[inline]
    fn release_deferred_rows(&mut self) -> Result<()> {
        while let Some((table_index, rows)) = self.deferred_rows.pop_first() {
            rows.release_rows(|row| self.buffer_change(table_index, Change::Insert(row)))?;
        }
        Ok(())
    }

    #[inline]
    fn buffer_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let clock = self.dater.date_change(table_index).unwrap_or(self.clock);
        self.first_change_at.get_or_insert(clock);
        for route_index in 0..self.routes[table_index].len() {
            let buffer_index = self.routes[table_index][route_index];
            if matches!(change, Change::Truncate) && !self.buffers[buffer_index].compactor.options().ignores_deletes {
                if !self.buffers[buffer_index].is_empty() {
                    self.emit_batch(None)?;
                }
                self.buffers[buffer_index].truncated_at = Some(clock);
            }
            let compactor = &mut self.buffers[buffer_index].compactor;
            let previous_bytes = compactor.get_memory_usage();
            match self.filters.get_mut(buffer_index).and_then(Option::as_mut) {
                None => compactor.add_change(change, clock)?,
                Some(filter) => {
                    filter.filter_change(change, clock, &mut |change| compactor.add_change(change, clock))?
                }
            }
            self.buffered_bytes += compactor.get_memory_usage() - previous_bytes;
            let version_count = compactor.get_max_version_count();
            self.has_hot_key |= self.version_limits[buffer_index].is_some_and(|limit| version_count >= limit);
        }
        if self.must_split_transaction() {
            check_cancellation()?;
            self.emit_batch(None)?;
        }
        Ok(())
    }
}

impl ChangeSink for Collector<'_, '_> {
    fn accepts_transaction(&self, time: DateTimeValue) -> bool {
        self.limit.until.is_none_or(|until| time <= until)
    }

    fn get_read_limit(&self) -> ReadLimit {
        self.limit
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        self.release_deferred_rows()?;
        // A source need not report the end of each transaction.
        if self.must_end_batch() {
            let boundary = self.build_boundary(self.start_position.clone(), None);
            self.emit_batch(Some(CommitBoundary { has_position: false, ..boundary }))?;
        }
        self.earlier_bytes = self.buffered_bytes;
        self.clock = advance_commit_clock(self.clock, time);
        self.dater.begin_transaction(time);
        check_cancellation()
    }

    #[inline]
    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        // A change without its old row may refer to a deferred row.
        if let Some(rows) = self.deferred_rows.remove(&table_index) {
            rows.release_rows(|row| self.buffer_change(table_index, Change::Insert(row)))?;
        }
        self.buffer_change(table_index, change)
    }

    #[inline]
    fn add_complete_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let Some(key) = &self.deferrable_keys[table_index] else { return self.buffer_change(table_index, change) };
        let rows = self.deferred_rows.entry(table_index).or_insert_with(|| DeferredRows::new(key.clone()));
        rows.defer_change(change)?.map_or(Ok(()), |change| self.buffer_change(table_index, change))
    }

    fn mark_rewritten(&mut self, table_index: usize) -> Result<()> {
        let mut buffers = self.routes[table_index].iter().map(|index| &self.buffers[*index]);
        match buffers.find(|buffer| !self.reconciled_targets.contains(&buffer.target_index)) {
            Some(buffer) => Err(build_rewritten_error(&buffer.compactor.options().source)),
            None => Ok(()),
        }
    }

    #[inline]
    fn end_transaction(&mut self, get_position: &dyn Fn() -> Result<Position>, is_pausing: bool) -> Result<()> {
        self.release_deferred_rows()?;
        let is_required =
            self.must_end_batch() || self.is_transaction_split || self.buffered_bytes > self.max_bytes * 3 / 4;
        let are_both_idle = is_pausing && self.is_applier_idle();
        let threshold_bytes = if are_both_idle { MIN_BATCH_BYTES } else { PREFERRED_BATCH_BYTES };
        if is_required || !self.is_one_batch && self.buffered_bytes > threshold_bytes {
            let boundary = self.build_boundary(get_position()?, None);
            self.emit_batch(Some(boundary))?;
        }
        Ok(())
    }
}
