//! The logs of several sources, as one `ChangeLog`.
//!
//! Invariant: a source is acknowledged only up to its oldest position, so it keeps the log that held groups need.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::connector::{
    CaptureHealth, CaptureStatus, CapturedTable, ChangeLog, ChangeSink, FormerColumn, FormerRange, LoadedTable, Source,
};
use nightload_core::model::{DateTimeValue, Position, SourceGroup, Watermark};
use nightload_core::{Error, Result};

use super::feed::{FeedRange, FeedSettings};
use super::member::{Member, TableSelection, select_captured_tables};
use super::merge::merge_logs;
use super::merged_source::MergedSource;
use super::position::{SourcePosition, SourcePositions};

impl MergedSource {
    /// Each available member that has some of `captured_tables`, with those.
    fn select_members<'m>(&'m mut self, captured_tables: &[CapturedTable]) -> Vec<(&'m mut Member, TableSelection)> {
        let select_tables = |member: &'m mut Member| {
            let selection = TableSelection::new(&member.name, captured_tables, |_| true);
            (!selection.tables.is_empty()).then_some((member, selection))
        };
        self.list_available_members().filter_map(select_tables).collect()
    }

    /// Calls `action` for each available source that `position` has an entry for.
    fn visit_positions(
        &mut self,
        position: &Position,
        action: impl Fn(&mut dyn ChangeLog, &SourcePosition) -> Result<()>,
    ) -> Result<()> {
        let positions = SourcePositions::parse(position)?;
        for member in self.list_available_members() {
            if let Some(position) = positions.sources.get(&member.name) {
                member.call_source(|source| action(source.require_change_log()?, position))?;
            }
        }
        Ok(())
    }

    /// The sources whose logs are joined to another's, each with the time up to which they are all complete.
    fn find_aligned_times(&self, settings: &FeedSettings<'_>) -> BTreeMap<String, DateTimeValue> {
        let mut logged_sources = BTreeMap::<&SourceGroup, BTreeSet<&String>>::new();
        for captured in settings.captured_tables.iter().filter(|captured| !settings.is_held(&captured.source_group)) {
            logged_sources.entry(&captured.source_group).or_default().insert(&captured.table.name.source_name);
        }
        let names: BTreeSet<_> = logged_sources.into_values().filter(|names| names.len() > 1).flatten().collect();
        let end_times = self.members.iter().filter(|member| names.contains(&member.name)).map(|member| member.end_time);
        let aligned_time = end_times.flatten().min();
        names.into_iter().filter_map(|name| Some((name.clone(), aligned_time?))).collect()
    }

    fn read_end_positions(
        &mut self,
        captured_tables: &[CapturedTable],
        wait_for_commits: bool,
    ) -> Result<Vec<(String, Watermark)>> {
        let mut ends = Vec::new();
        for (member, TableSelection { tables, .. }) in self.select_members(captured_tables) {
            let end =
                member.call_change_log(&tables, |change_log| change_log.get_end_position(&tables, wait_for_commits))?;
            member.end_time = Some(end.time);
            ends.push((member.name.clone(), end));
        }
        Ok(ends)
    }

    /// The `ends` of several sources as one. It is complete up to the earliest of their times.
    pub(super) fn merge_watermarks(&mut self, ends: Vec<(String, Watermark)>) -> Result<Watermark> {
        let time = match ends.iter().map(|(_, end)| end.time).min() {
            Some(time) => time,
            None => self.get_current_time()?,
        };
        let positions: SourcePositions = ends.into_iter().map(|(name, end)| (name, end.position)).collect();
        Ok(Watermark { position: positions.to_position()?, time })
    }
}

impl Member {
    /// Fails with a gap in `tables` if `positions` lacks this source.
    fn require_position<'p>(
        &self,
        positions: &'p SourcePositions,
        tables: &[CapturedTable],
    ) -> Result<&'p SourcePosition> {
        positions.sources.get(&self.name).ok_or_else(|| {
            let lost_tables = tables.iter().map(|captured| captured.table.name.with_source_name(&self.name));
            Error::gap(lost_tables, format!("source {}: the warehouse has no position in its log", self.name))
        })
    }

    /// Checks each of `captured_tables` from the position of its group, and keeps the health at the oldest position.
    fn check_health(&mut self, captured_tables: &[CapturedTable], from: &SourcePosition) -> Result<()> {
        let lagging_positions = from.lagging.iter().map(|lagging| &lagging.position);
        for position in lagging_positions.chain([&from.position]).rev() {
            let is_there = |group: &SourceGroup| from.get_group_position(group) == position;
            let tables = TableSelection::new(&self.name, captured_tables, is_there).tables;
            if !tables.is_empty() {
                self.health = self.call_change_log(&tables, |change_log| change_log.check_health(&tables, position))?;
            }
        }
        Ok(())
    }
}

impl ChangeLog for MergedSource {
    fn inspect_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<Vec<CaptureStatus>> {
        let mut statuses = vec![CaptureStatus::Off; captured_tables.len()];
        for (member, TableSelection { tables, routes }) in self.select_members(captured_tables) {
            let own_statuses = member.call_change_log(&tables, |change_log| change_log.inspect_capture(&tables))?;
            for (status, indexes) in own_statuses.into_iter().zip(routes) {
                indexes.into_iter().for_each(|index| statuses[index] = status.clone());
            }
        }
        for (status, captured) in statuses.iter_mut().zip(captured_tables) {
            let member = self.get_member(&captured.table.name.source_name)?;
            if let Some(outage) = member.get_outage() {
                let stored = member.find_stored_table(&captured.table.name);
                let fingerprint = stored.and_then(|stored| stored.capture_fingerprint.clone());
                *status = CaptureStatus::On(fingerprint.ok_or_else(|| outage.clone())?);
            }
        }
        Ok(statuses)
    }

    fn get_start_position(&mut self, captured_tables: &[CapturedTable]) -> Result<Position> {
        let mut starts = Vec::new();
        for (member, TableSelection { tables, .. }) in self.select_members(captured_tables) {
            let start = member.call_change_log(&tables, |change_log| change_log.get_start_position(&tables))?;
            starts.push((member.name.clone(), start));
        }
        SourcePositions::from_iter(starts).to_position()
    }

    fn parse_position(&mut self, _captured_tables: &[CapturedTable], _text: &str) -> Result<Position> {
        Err(Error::setup(
            "`start_at` needs a package with one source",
            "run once with only the source that has `start_at`, and then add the others",
        ))
    }

    fn get_end_position(&mut self, captured_tables: &[CapturedTable], wait_for_commits: bool) -> Result<Watermark> {
        let mut ends = self.read_end_positions(captured_tables, wait_for_commits)?;
        let has_joins = captured_tables.iter().any(|captured| captured.source_group.list_source_names().count() > 1);
        // A log that has whole seconds would end the others, when they are aligned, before their last commits.
        if wait_for_commits && has_joins && ends.iter().any(|(_, end)| end.time == end.time.floor(0)) {
            sleep_unless_cancelled(Duration::from_secs(1))?;
            ends = self.read_end_positions(captured_tables, wait_for_commits)?;
        }
        self.merge_watermarks(ends)
    }

    fn pin_position(&mut self) -> Result<()> {
        let mut members = self.list_available_members().filter(|member| member.has_position);
        members.try_for_each(|member| member.call_source(|source| source.require_change_log()?.pin_position()))
    }

    fn check_health(&mut self, captured_tables: &[CapturedTable], from: &Position) -> Result<CaptureHealth> {
        let positions = SourcePositions::parse(from)?;
        let mut health = CaptureHealth::default();
        for (member, selection) in self.select_members(captured_tables) {
            member.check_health(captured_tables, member.require_position(&positions, &selection.tables)?)?;
            add_health(&mut health, &member.name, &member.health);
        }
        Ok(health)
    }

    /// A source that `to` lacks is not read.
    fn read_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &Position,
        to: &Position,
        sink: &mut dyn ChangeSink,
    ) -> Result<Position> {
        let (mut positions, mut ends) = (SourcePositions::parse(from)?, SourcePositions::parse(to)?);
        let suspended_members = self.members.iter().filter(|member| member.get_outage().is_some());
        let settings = FeedSettings {
            captured_tables,
            suspended_names: suspended_members.map(|member| member.name.clone()).collect(),
            prefers_low_latency: sink.prefers_low_latency(),
            is_stopped: false.into(),
        };
        let read_names: BTreeSet<_> = captured_tables.iter().map(|captured| &captured.table.name.source_name).collect();
        positions.sources.retain(|name, _| {
            ends.sources.contains_key(name) || read_names.contains(name) || settings.suspended_names.contains(name)
        });
        let limit = sink.get_read_limit();
        let aligned_times = if limit.is_aligned { self.find_aligned_times(&settings) } else { BTreeMap::new() };
        let mut ranges = Vec::new();
        for member in self.list_available_members() {
            let Some(end) = ends.sources.remove(&member.name) else { continue };
            if read_names.contains(&member.name) || positions.sources.contains_key(&member.name) {
                let tables = select_captured_tables(&member.name, captured_tables);
                let from = member.require_position(&positions, &tables)?.clone();
                let aligned_time = aligned_times.get(&member.name).copied();
                ranges.push((member, FeedRange { from, to: end.position, until: limit.until, aligned_time }));
            }
        }
        merge_logs(ranges, &settings, positions, sink)?.to_position()
    }

    fn prepare_acknowledgement(&mut self, position: &Position) -> Result<()> {
        self.visit_positions(position, |change_log, reached| match reached.lagging.is_empty() {
            true => change_log.prepare_acknowledgement(&reached.position),
            false => Ok(()),
        })
    }

    fn acknowledge_position(&mut self, position: &Position) -> Result<()> {
        self.visit_positions(position, |change_log, loaded| {
            change_log.acknowledge_position(loaded.get_oldest_position())
        })
    }

    fn find_unlogged_changes(&mut self, loaded_tables: &[LoadedTable<'_>], from: &Position) -> Result<Vec<bool>> {
        let positions = SourcePositions::parse(from)?;
        let mut results = Vec::new();
        for loaded in loaded_tables {
            let member = self.get_member(&loaded.captured_table.table.name.source_name)?;
            let tables = select_captured_tables(&member.name, std::slice::from_ref(loaded.captured_table));
            let from =
                member.require_position(&positions, &tables)?.get_group_position(&loaded.captured_table.source_group);
            let own_tables = [LoadedTable { captured_table: &tables[0], ..*loaded }];
            results.extend(
                member.call_change_log(&tables, |change_log| change_log.find_unlogged_changes(&own_tables, from))?,
            );
        }
        Ok(results)
    }

    /// The range is in the log of one source.
    fn find_former_range(
        &mut self,
        captured_tables: &[CapturedTable],
        columns: &[FormerColumn],
        from: &Position,
    ) -> Result<Option<FormerRange>> {
        let positions = SourcePositions::parse(from)?;
        for (member, TableSelection { tables, routes }) in self.select_members(captured_tables) {
            let select_column = |column: &FormerColumn| {
                let table_index = routes.iter().position(|indexes| indexes.contains(&column.table_index))?;
                Some(FormerColumn { table_index, ..column.clone() })
            };
            let own_columns: Vec<_> = columns.iter().filter_map(select_column).collect();
            let from = &member.require_position(&positions, &tables)?.position;
            let range = member
                .call_change_log(&tables, |change_log| change_log.find_former_range(&tables, &own_columns, from))?;
            if let Some(FormerRange { end, columns }) = range {
                let end = SourcePositions::from_iter([(member.name.clone(), end)]).to_position()?;
                let columns =
                    columns.into_iter().map(|(table_index, column)| (routes[table_index][0], column)).collect();
                return Ok(Some(FormerRange { end, columns }));
            }
        }
        Ok(None)
    }

    fn require_not_restored(&mut self, start: &Position) -> Result<()> {
        self.visit_positions(start, |change_log, start| change_log.require_not_restored(&start.position))
    }
}

/// Makes `total` as bad as the `health` of the source `source_name`.
fn add_health(total: &mut CaptureHealth, source_name: &str, health: &CaptureHealth) {
    fn combine<T>(left: Option<T>, right: Option<T>, operation: fn(T, T) -> T) -> Option<T> {
        left.into_iter().chain(right).reduce(operation)
    }
    let add_name = |text: &String| format!("source {source_name}: {text}");
    total.stopped = total.stopped.take().or_else(|| health.stopped.as_ref().map(add_name));
    total.capture_lag_seconds = combine(total.capture_lag_seconds, health.capture_lag_seconds, f64::max);
    total.retention_left_seconds = combine(total.retention_left_seconds, health.retention_left_seconds, f64::min);
    total.retention_left_bytes = combine(total.retention_left_bytes, health.retention_left_bytes, i64::min);
    total.retained_bytes = combine(total.retained_bytes, health.retained_bytes, i64::saturating_add);
    total.warnings.extend(health.warnings.iter().map(add_name));
}
