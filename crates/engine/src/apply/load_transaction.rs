//! The transaction through which the checkpoint advances.
//!
//! Invariant: rows, checkpoint, table metadata and run record commit together, and only while the stored fencing token
//! is this loader's. The session's checkpoint changes only after that commit is durable.

use nightload_core::Result;
use nightload_core::connector::{Transaction, build_fenced_error};
use nightload_core::model::{DateTimeValue, Position, RowCounts, TableName};

use super::change_applier::ChangeApplier;
use super::group_clocks::GroupClocks;
use super::quarantine::Quarantine;
use crate::config::Package;
use crate::planner::Plan;
use crate::state::{Checkpoint, QuarantineMap, RunLog, StateStore, TableMetadataMap, WarehouseSession};

/// The time to assign to a commit at `source_time`, if the previous commit was assigned `clock`.
///
/// The result has whole microseconds and is later than `clock`, so that versions stay ordered when two commits share a
/// tick or the source's clock steps back.
#[inline]
pub fn advance_commit_clock(clock: DateTimeValue, source_time: DateTimeValue) -> DateTimeValue {
    source_time.floor(6).max(clock.plus_micros(1))
}

/// Begins at its first statement, and rolls back when it is dropped.
pub struct LoadTransaction<'a> {
    pub applier: ChangeApplier<'a>,
    pub package: &'a Package,
    pub store: &'a StateStore,
    /// The warehouse's tables, as the session has listed them.
    pub tables: &'a [TableName],
    run_log: &'a mut RunLog,
    /// `open_run` has started a run that is not stored yet.
    has_new_run: bool,
    /// The commit stores the run as successful.
    closes_run: bool,
    /// The checkpoint to commit.
    checkpoint: Checkpoint,
    committed_checkpoint: &'a mut Checkpoint,
    committed_metadata: &'a mut TableMetadataMap,
    committed_quarantine: &'a mut QuarantineMap,
}

impl<'a> LoadTransaction<'a> {
    pub fn new(session: &'a mut WarehouseSession<'_>, run_log: &'a mut RunLog, plan: &'a Plan) -> Self {
        let group_clocks = GroupClocks::read(session, &plan.model);
        let transaction = Transaction::begin_deferred(&mut *session.warehouse);
        let mut applier = ChangeApplier::new(transaction, plan, run_log.run.run_id);
        applier.quarantine = Quarantine::new(session.package, &session.quarantine);
        applier.applied_clock = session.checkpoint.clock;
        applier.applied_group_clocks = group_clocks.clone();
        applier.group_clocks = group_clocks;
        applier.batch_id = session.checkpoint.last_batch + 1;
        Self {
            applier,
            package: session.package,
            store: &session.store,
            tables: &session.tables,
            run_log,
            has_new_run: false,
            closes_run: false,
            checkpoint: session.checkpoint.clone(),
            committed_checkpoint: &mut session.checkpoint,
            committed_metadata: &mut session.table_metadata,
            committed_quarantine: &mut session.quarantine,
        }
    }

    /// The checkpoint that a commit would store.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The table metadata as of the last commit.
    pub fn table_metadata(&self) -> &TableMetadataMap {
        self.committed_metadata
    }

    /// Starts a run if the last one is closed. Must precede the writing of rows, which carry the run's id.
    pub fn open_run(&mut self) {
        self.has_new_run |= self.run_log.reopen_run(&mut self.checkpoint);
        self.applier.run_id = self.run_log.run.run_id;
    }

    /// Makes the next commit close the run, unless that has loaded rows. It saves an empty run one transaction.
    pub fn close_empty_run(&mut self) {
        self.closes_run = self.run_log.run.sum_counts() == RowCounts::default();
    }

    /// Records that the log is applied up to `position`, whose last commit was assigned `clock`.
    pub fn advance_position(&mut self, position: Position, clock: DateTimeValue) {
        self.checkpoint.position = Some(position);
        self.checkpoint.clock = clock;
    }

    /// Records that the run found changes of this age, unless it has found older ones.
    pub fn record_lag(&mut self, seconds: f64) {
        let lag_seconds = self.run_log.run.lag_seconds.get_or_insert_default();
        *lag_seconds = lag_seconds.max(seconds);
    }

    /// Records that the warehouse has every commit up to `source_time`, unless a later time is recorded.
    pub fn advance_complete_until(&mut self, source_time: DateTimeValue) {
        self.checkpoint.complete_until = self.checkpoint.complete_until.max(Some(source_time));
    }

    /// Returns the commit time for rows that were read at `source_time`, and moves the clock to it.
    pub fn advance_clock(&mut self, source_time: DateTimeValue) -> DateTimeValue {
        self.checkpoint.clock = advance_commit_clock(self.checkpoint.clock, source_time);
        self.checkpoint.clock
    }

    /// Starts to publish a snapshot that was taken at `source_time` with the session's capture.
    /// Takes the position out of the checkpoint and returns it, because it may belong to another capture.
    pub fn start_snapshot(&mut self, source_time: DateTimeValue) -> Option<Position> {
        self.checkpoint.capture.clone_from(&self.store.capture);
        self.checkpoint.complete_until = Some(source_time);
        self.checkpoint.position.take()
    }

    /// Removes the errors of earlier runs, here and later in the control database.
    pub fn redact_past_errors(&mut self) -> Result<()> {
        let statements = self.store.build_error_redaction(self.applier.get_warehouse()?)?;
        self.applier.add_statements(statements);
        self.checkpoint.redacted_at_run = self.checkpoint.last_run;
        Ok(())
    }

    /// Records that every polled table was read at `source_time`.
    pub fn set_polled_at(&mut self, source_time: DateTimeValue) {
        self.checkpoint.polled_at = Some(source_time);
    }

    /// Applies the refills of a poll at `source_time`. If no row differs, the clock stays and no new run is recorded.
    pub fn apply_polled_rows(&mut self, source_time: DateTimeValue) -> Result<()> {
        self.set_polled_at(source_time);
        let clock = advance_commit_clock(self.checkpoint.clock, source_time);
        self.applier.group_clocks.advance_idle_groups(&self.applier.plan.model, source_time);
        let idle_clocks = self.applier.group_clocks.clone();
        self.applier.date_refills(source_time);
        self.applier.apply_staged(clock)?;
        self.applier.execute_pending()?;
        if self.applier.targets.iter().any(|target| target.counts.count_written() > 0) {
            self.checkpoint.clock = clock;
            return Ok(());
        }
        self.applier.group_clocks = idle_clocks;
        if std::mem::take(&mut self.has_new_run) {
            self.run_log.discard_run(&mut self.checkpoint);
        }
        Ok(())
    }

    /// Commits, and replaces the stored table metadata with `table_metadata` if that is given.
    pub fn commit(mut self, table_metadata: Option<TableMetadataMap>) -> Result<()> {
        self.commit_checkpoint(table_metadata)
    }

    /// Commits. The next statement begins another transaction, which starts from the committed checkpoint.
    pub fn commit_and_chain(&mut self) -> Result<()> {
        self.commit_checkpoint(None)
    }

    fn commit_checkpoint(&mut self, table_metadata: Option<TableMetadataMap>) -> Result<()> {
        let applier = &mut self.applier;
        applier.record_rejects(self.store)?;
        if applier.plan.model.sources.suspended_names.is_empty() {
            self.checkpoint.loaded_at = Some(DateTimeValue::now());
        } else {
            // These times hold for every table, also those that are held back.
            self.checkpoint.complete_until = self.committed_checkpoint.complete_until;
            self.checkpoint.polled_at = self.committed_checkpoint.polled_at;
        }
        self.checkpoint.group_clocks = applier.group_clocks.to_stored();
        self.checkpoint.has_bad_row = false;
        self.checkpoint.has_quarantined_rows = applier.quarantine.has_rows();
        self.checkpoint.last_batch = applier.batch_id;

        let mut run = self.run_log.run.clone();
        if self.run_log.is_running() {
            if self.closes_run {
                run = self.run_log.build_closed_run(None);
            }
            let counts = applier.take_counts()?;
            run.add_counts(&applier.plan.model, &counts);
            run.to = self.checkpoint.get_position_label();
            run.seconds = self.run_log.get_run_duration().as_secs_f64();
            applier.add_statements(self.store.build_run_replacement(&run)?);
        }
        if let Some(table_metadata) = &table_metadata {
            applier.add_statements(self.store.build_metadata_replacement(table_metadata)?);
            self.checkpoint.update_released_tables(self.committed_metadata, table_metadata, self.tables);
        }
        let fenced_update = self.store.build_checkpoint_update(&self.checkpoint, &self.run_log.fencing_token)?;
        if applier.query_row_count(fenced_update)? != 1 {
            return Err(build_fenced_error());
        }
        applier.commit_and_chain()?;
        applier.batch_id += 1;

        *self.committed_quarantine = applier.quarantine.complete_commit();
        self.run_log.run = run;
        self.has_new_run = false;
        self.committed_checkpoint.clone_from(&self.checkpoint);
        if let Some(table_metadata) = table_metadata {
            *self.committed_metadata = table_metadata;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commit_clock_follows_the_source_in_whole_microseconds() {
        let source_time = DateTimeValue { micros: 200, tenths: 9 };
        assert_eq!(advance_commit_clock(DateTimeValue::from_micros(100), source_time), DateTimeValue::from_micros(200));
    }

    #[test]
    fn commit_clock_advances_when_the_source_clock_does_not() {
        for source_micros in [50, 100] {
            let clock =
                advance_commit_clock(DateTimeValue::from_micros(100), DateTimeValue::from_micros(source_micros));
            assert_eq!(clock, DateTimeValue::from_micros(101));
        }
    }
}
