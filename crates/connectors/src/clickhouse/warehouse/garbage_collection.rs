//! Deletes the rows that no query can see any more. The server does the work in the background.
//!
//! A collection has three phases, each at least the grace period after the previous one: a snapshot is recorded; the
//! rows that are dead in it are deleted; and then their tombstones are.
//!
//! Invariant: a tombstone is deleted only after its row is gone from every replica.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::layout::{BACKING_TABLE_PREFIX, DELETED_BY, ROW_ID, Visibility, get_backing_name, render_inserting_batch};
use super::lease::Lease;
use super::state::{DatabaseState, GcHorizon, RowCounters, Snapshot};
use crate::clickhouse::dialect::quote_text;

/// Every query reads a table's tombstones, and every collection its row ids. A table is collected when its tombstones
/// reach a tenth of its live rows, within these bounds.
const MIN_TOMBSTONES: u64 = 1000;
const MAX_TOMBSTONES: u64 = 1_000_000;

/// The partitions of a backing table, with their ids.
#[derive(Clone, Copy)]
enum Partition {
    Rows = 0,
    Tombstones = 1,
}

#[derive(Clone, Copy, PartialEq)]
enum DeleteMode {
    /// Only masks the rows, which is fast.
    Lightweight,
    /// Rewrites their parts, which frees the disk space.
    Mutation,
}

impl RowCounters {
    fn is_collection_due(&self) -> bool {
        let threshold = (self.count_live_rows() / 10).clamp(MIN_TOMBSTONES, MAX_TOMBSTONES);
        self.deleted.saturating_sub(self.collected) >= threshold
    }
}

impl DatabaseState {
    pub fn has_garbage(&self) -> bool {
        let has_work = |counters: &RowCounters| counters.is_collection_due() || counters.pending_collection.is_some();
        !self.uncollected_batches.is_empty() || self.counters.values().any(has_work)
    }

    fn render_tombstone_filter(&self, snapshot: &Snapshot) -> String {
        Visibility::new(snapshot.sequence, &self.list_invisible_batches(snapshot)).render_tombstone_filter()
    }
}

impl ClickHouseWarehouse {
    /// Runs the next phase, if the grace period has elapsed and no reader pins an older snapshot.
    pub(super) fn collect_garbage(&self) -> Result<()> {
        if self.next_collection_at.get().is_some_and(|time| Instant::now() < time) {
            return Ok(());
        }
        let (state, now) = self.read_state_and_time()?;
        let previous = state.gc_horizon.as_ref();
        let elapsed = previous.map(|horizon| Duration::from_millis(now.saturating_sub(horizon.taken_at)));
        if let Some(elapsed) = elapsed.filter(|elapsed| *elapsed < self.options.grace_period) {
            self.next_collection_at.set(Instant::now().checked_add(self.options.grace_period - elapsed));
            return Ok(());
        }
        let oldest_readable = previous.map_or(0, |horizon| horizon.snapshot.sequence);
        if Lease::is_any_active(&self.client, &self.layout, &format!("reads < {oldest_readable}"))? {
            return Ok(());
        }
        let due_counters = state.counters.iter().filter(|(_, counters)| counters.is_collection_due());
        let due_tables = due_counters.map(|(name, counters)| (name.clone(), counters.deleted)).collect();
        let next = GcHorizon { snapshot: state.take_snapshot(), taken_at: now, oldest_readable, due_tables };
        self.update_state(|latest| {
            if latest.gc_horizon.as_ref() != previous {
                return Err(Error::transient("another loader is sweeping"));
            }
            latest.gc_horizon = Some(next.clone());
            Ok(())
        })?;
        self.collect_aborted_batches(&state)?;
        state.tables.iter().try_for_each(|table| self.collect_table(&state, &table.backing_table))
    }

    fn collect_table(&self, state: &DatabaseState, backing_table: &str) -> Result<()> {
        let Some(counters) = state.counters.get(backing_table) else { return Ok(()) };
        let due = state.gc_horizon.as_ref().and_then(|horizon| {
            let deleted_count = *horizon.due_tables.get(backing_table)?;
            (deleted_count > counters.collected).then_some((&horizon.snapshot, deleted_count))
        });
        let has_work = counters.pending_collection.is_some() || due.is_some();
        if !has_work || self.has_running_mutation(backing_table)? {
            return Ok(());
        }
        if let Some(snapshot) = &counters.pending_collection {
            self.delete_tombstones(backing_table, &state.render_tombstone_filter(snapshot))?;
        }
        let mut mode = DeleteMode::Lightweight;
        if let Some((snapshot, deleted_count)) = due {
            if deleted_count.saturating_sub(counters.rewritten) >= counters.count_live_rows() {
                mode = DeleteMode::Mutation;
            }
            let local_table = self.layout.render_local_table(backing_table);
            let tombstones = state.render_tombstone_filter(snapshot);
            let is_dead = format!("{ROW_ID} IN (SELECT {ROW_ID} FROM {local_table} WHERE {tombstones})");
            self.purge_rows(backing_table, Partition::Rows, &is_dead, mode)?;
        }
        self.update_state(|latest| {
            let counters = latest.get_counters_mut(backing_table);
            counters.pending_collection = due.map(|(snapshot, _)| snapshot.clone());
            if let Some((_, deleted_count)) = due {
                counters.collected = deleted_count;
            }
            if mode == DeleteMode::Mutation {
                counters.rewritten = counters.collected;
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Does nothing while a replica still has one of their rows, which would become visible again.
    fn delete_tombstones(&self, backing_table: &str, condition: &str) -> Result<()> {
        let replicas = self.layout.render_all_replicas(&self.layout.render_local_table(backing_table));
        let is_dead =
            format!("{DELETED_BY} = 0 AND {ROW_ID} GLOBAL IN (SELECT {ROW_ID} FROM {replicas} WHERE {condition})");
        if self.client.query_value::<u64>(&format!("SELECT count() FROM {replicas} WHERE {is_dead}"))? > 0 {
            return Ok(());
        }
        self.purge_rows(backing_table, Partition::Tombstones, condition, DeleteMode::Mutation)
    }

    fn purge_rows(&self, backing_table: &str, partition: Partition, condition: &str, mode: DeleteMode) -> Result<()> {
        let table = format!("{}{}", self.layout.render_local_table(backing_table), self.layout.render_on_cluster());
        let command = match mode {
            DeleteMode::Lightweight => format!("DELETE FROM {table}"),
            DeleteMode::Mutation => format!("ALTER TABLE {table} DELETE"),
        };
        self.client.execute(&format!(
            "{command} IN PARTITION {} WHERE {condition} \
             SETTINGS mutations_sync = 0, lightweight_deletes_sync = 0, allow_nondeterministic_mutations = 1",
            partition as u8
        ))
    }

    fn has_running_mutation(&self, backing_table: &str) -> Result<bool> {
        let sql = format!(
            "SELECT count() FROM {} WHERE database = {} AND table = {} AND NOT is_done",
            self.layout.render_all_replicas("system.mutations"),
            quote_text(&self.layout.get_database(backing_table)),
            quote_text(&self.layout.get_local_name(backing_table))
        );
        Ok(self.client.query_value::<u64>(&sql)? > 0)
    }

    /// Drops the backing tables that aborted batches created, and deletes what they wrote to others.
    fn collect_aborted_batches(&self, state: &DatabaseState) -> Result<()> {
        let batches = &state.uncollected_batches;
        if batches.is_empty() {
            return Ok(());
        }
        let existing = self.read_comments(&self.layout.render_database_filter())?;
        let is_orphaned = |name: &&str| parse_creating_batch(name).is_some_and(|batch| batches.contains(&batch));
        let orphaned_tables: BTreeSet<_> =
            existing.keys().map(|table| get_backing_name(&table.name)).filter(is_orphaned).collect();
        for backing_table in &orphaned_tables {
            self.drop_backing_table(backing_table)?;
        }
        let batch_list = join_list(batches, u64::to_string);
        let is_aborted = format!("({DELETED_BY} IN ({batch_list}) OR {} IN ({batch_list}))", render_inserting_batch());
        for backing_table in state.tables.iter().map(|table| &table.backing_table) {
            if existing.keys().all(|table| table.name != *backing_table) {
                continue;
            }
            let table = self.layout.render_table(backing_table);
            let sql = format!("SELECT DISTINCT {DELETED_BY} != 0 FROM {table} WHERE {is_aborted}");
            for row in self.client.query(&sql)? {
                let partition = if row.is_true(0) { Partition::Tombstones } else { Partition::Rows };
                self.purge_rows(backing_table, partition, &is_aborted, DeleteMode::Lightweight)?;
            }
        }
        self.update_state(|latest| {
            latest.uncollected_batches.retain(|batch| !batches.contains(batch));
            latest.counters.retain(|name, _| !orphaned_tables.contains(name.as_str()));
            Ok(())
        })?;
        Ok(())
    }
}

fn parse_creating_batch(backing_table: &str) -> Option<u64> {
    backing_table.strip_prefix(BACKING_TABLE_PREFIX)?.split('_').next()?.parse().ok()
}
