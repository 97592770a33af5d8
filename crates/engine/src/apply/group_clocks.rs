//! The commit clocks of a package with several sources: one for each `SourceGroup`, so that the commits of a source
//! that is read late keep their own times. A package with one source has no group, and only the checkpoint's clock.
//!
//! Invariant: every version that a group's tables get later is dated after the group's clock.

use std::collections::BTreeMap;

use nightload_core::connector::CapturedTable;
use nightload_core::model::{DateTimeValue, SourceGroup};

use super::load_transaction::advance_commit_clock;
use crate::plan::{Model, Target};
use crate::state::WarehouseSession;

/// A commit that becomes visible this long after its own time is dated later than that.
const MAX_COMMIT_DELAY_MICROS: i64 = 60_000_000;

#[derive(Debug, Clone, Default)]
pub struct GroupClocks {
    times: BTreeMap<SourceGroup, DateTimeValue>,
}

impl GroupClocks {
    /// The stored clock of each group of `model`. A table that has changed groups takes its clock along.
    pub fn read(session: &WarehouseSession<'_>, model: &Model) -> Self {
        let checkpoint = &session.checkpoint;
        let mut times = BTreeMap::new();
        for target in model.targets.iter().filter(|target| !target.source_group.is_empty()) {
            let own_time = checkpoint.group_clocks.get(&target.source_group).copied();
            let previous_time = session
                .table_metadata
                .get(&target.name)
                .map(|stored| checkpoint.group_clocks.get(&stored.source_group).copied().unwrap_or(checkpoint.clock));
            let time: &mut DateTimeValue = times.entry(target.source_group.clone()).or_default();
            *time = own_time.max(previous_time).unwrap_or_default().max(*time);
        }
        Self { times }
    }

    pub fn to_stored(&self) -> BTreeMap<SourceGroup, DateTimeValue> {
        self.times.clone()
    }

    pub fn get_time(&self, group: &SourceGroup) -> Option<DateTimeValue> {
        self.times.get(group).copied()
    }

    /// Dates a commit at `source_time` in `group`.
    pub fn advance_group(&mut self, group: &SourceGroup, source_time: DateTimeValue) {
        if let Some(time) = self.times.get_mut(group) {
            *time = advance_commit_clock(*time, source_time);
        }
    }

    /// Records that each group that is not held has every commit up to `source_time`. Without this, the facts that
    /// look up a dimension that never changes would stay listed as future-dated.
    pub fn advance_idle_groups(&mut self, model: &Model, source_time: DateTimeValue) {
        let settled_time = source_time.floor(6).plus_micros(-MAX_COMMIT_DELAY_MICROS);
        for (_, time) in self.times.iter_mut().filter(|(group, _)| !model.sources.is_held(group)) {
            *time = settled_time.max(*time);
        }
    }

    /// Another group's batch can change the lookups of a mirrored table, which needs a time after `previous`.
    pub fn advance_mirrored_groups(&mut self, model: &Model, previous: &Self) {
        for group in model.targets.iter().filter(|target| target.is_mirrored).map(|target| &target.source_group) {
            if let Some(time) = self.get_time(group).filter(|time| previous.get_time(group) == Some(*time)) {
                self.advance_group(group, time);
            }
        }
    }

    /// The earliest clock among the other groups that have a dimension with history for `target`.
    pub fn find_lookup_horizon(&self, model: &Model, target: &Target) -> Option<DateTimeValue> {
        let dated_lookups = target.lookups.iter().filter(|lookup| lookup.as_of.is_some());
        let groups = dated_lookups.map(|lookup| &model.targets[lookup.dimension].source_group);
        groups.filter(|group| **group != target.source_group).filter_map(|group| self.get_time(group)).min()
    }
}

/// Dates the changes of one read of the log. A commit advances the clocks of the groups that it changes.
pub struct GroupDater<'a> {
    model: &'a Model,
    captured_tables: &'a [CapturedTable],
    clocks: GroupClocks,
    /// `clocks` at the end of the last batch.
    batch_clocks: GroupClocks,
    source_time: DateTimeValue,
    /// The groups that the current transaction has changed.
    changed_groups: Vec<&'a SourceGroup>,
}

impl<'a> GroupDater<'a> {
    pub fn new(model: &'a Model, captured_tables: &'a [CapturedTable], clocks: &GroupClocks) -> Self {
        Self {
            model,
            captured_tables,
            clocks: clocks.clone(),
            batch_clocks: clocks.clone(),
            source_time: DateTimeValue::default(),
            changed_groups: Vec::new(),
        }
    }

    pub fn begin_transaction(&mut self, source_time: DateTimeValue) {
        self.source_time = source_time;
        self.changed_groups.clear();
    }

    /// The time of a change in the current transaction; `None` if its table has no group clock.
    #[inline]
    pub fn date_change(&mut self, table_index: usize) -> Option<DateTimeValue> {
        if self.clocks.times.is_empty() {
            return None;
        }
        let group = &self.captured_tables[table_index].source_group;
        if !self.changed_groups.contains(&group) {
            self.changed_groups.push(group);
            self.clocks.advance_group(group, self.source_time);
        }
        self.clocks.get_time(group)
    }

    /// Returns the clocks for a batch that ends here. The log has been read up to `complete_until`, if that is known.
    pub fn end_batch(&mut self, complete_until: Option<DateTimeValue>) -> GroupClocks {
        if let Some(source_time) = complete_until {
            self.clocks.advance_idle_groups(self.model, source_time);
        }
        self.clocks.advance_mirrored_groups(self.model, &self.batch_clocks);
        self.batch_clocks = self.clocks.clone();
        self.clocks.clone()
    }
}

impl super::ChangeApplier<'_> {
    /// The time of the last commit among the staged rows of the target at `index`. `clock` is the checkpoint's.
    pub fn get_clock(&self, index: usize, clock: DateTimeValue) -> DateTimeValue {
        self.group_clocks.get_time(&self.plan.model.targets[index].source_group).unwrap_or(clock)
    }

    /// The time of the last commit that the target at `index` has.
    pub(super) fn get_applied_clock(&self, index: usize) -> DateTimeValue {
        let group = &self.plan.model.targets[index].source_group;
        self.applied_group_clocks.get_time(group).unwrap_or(self.applied_clock)
    }

    /// Advances the clock of each group that has a refill, whose rows were read at `source_time`.
    pub fn date_refills(&mut self, source_time: DateTimeValue) {
        let model = &self.plan.model;
        let refilled_targets =
            model.targets.iter().zip(&self.targets).filter(|(_, progress)| progress.refill.is_some());
        let mut groups: Vec<_> = refilled_targets.map(|(target, _)| &target.source_group).collect();
        groups.sort_unstable();
        groups.dedup();
        self.group_clocks.advance_idle_groups(model, source_time);
        groups.into_iter().for_each(|group| self.group_clocks.advance_group(group, source_time));
        self.group_clocks.advance_mirrored_groups(model, &self.applied_group_clocks);
    }
}
