//! A loader's exclusive claim on a package, and the record of its current run.
//!
//! Invariant: `claim` stores a new fencing token, after which no earlier loader can commit, even one that has lost
//! its lock without noticing.

use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use jiff::Timestamp;
use nightload_core::connector::{Transaction, TransactionMode, Warehouse, build_fenced_error};
use nightload_core::sql::Statement;
use nightload_core::{Error, ErrorKind, Result};

use super::layout::{CHUNKS, PACKAGES, REJECTS, RUNS, TABLES};
use super::records::{Checkpoint, Run, RunOutcome};
use super::session::WarehouseSession;
use super::store::{StateStore, execute_in_transaction};

/// The server takes a moment to release the lock of a loader that has crashed.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LOCK_RETRIES: u32 = 100;

/// Which of the steps under `[run]` the current run has executed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepProgress {
    NotStarted,
    BeforeCommitted,
    AfterCommitted,
}

pub struct RunLog {
    /// Stored with the checkpoint while this loader holds the package. Empty until `claim` has succeeded.
    pub fencing_token: String,
    pub run: Run,
    pub step_progress: StepProgress,
    started: Instant,
}

impl RunLog {
    pub fn new(package: &str, command: &str) -> Self {
        let run = Run {
            package: package.to_owned(),
            run_id: 0,
            command: command.to_owned(),
            status: RunOutcome::Running,
            started_at: Timestamp::now(),
            finished_at: None,
            seconds: 0.0,
            lag_seconds: None,
            from: None,
            to: None,
            tables: Vec::new(),
            error: None,
            remedy: None,
        };
        Self { fencing_token: String::new(), run, step_progress: StepProgress::NotStarted, started: Instant::now() }
    }

    /// Takes the package's lock until the session's connection ends.
    pub fn acquire_lock(session: &mut WarehouseSession<'_>) -> Result<()> {
        let package_name = &session.package.name;
        let lock_name = session.build_lock_name();
        let try_lock = || {
            if session.warehouse.try_acquire_lock(&lock_name)? {
                return Ok(());
            }
            let cause = format!("another process is loading `{package_name}`");
            Err(Error::new(ErrorKind::Busy, cause).remedy("let it finish, or stop it"))
        };
        let backoff = ConstantBuilder::new()
            .with_delay(LOCK_TIMEOUT / MAX_LOCK_RETRIES)
            .with_max_times(MAX_LOCK_RETRIES as usize);
        try_lock.retry(backoff).when(|error| matches!(error.kind, ErrorKind::Busy | ErrorKind::Fenced)).call()
    }

    /// Locks the package, stores a new fencing token and records the run. After a reconnection, the run continues.
    pub fn claim_package(&mut self, session: &mut WarehouseSession<'_>) -> Result<()> {
        Self::acquire_lock(session)?;
        session.tables = session.warehouse.list_tables()?;
        let layouts = [&PACKAGES, &TABLES, &RUNS, &CHUNKS, &REJECTS];
        session.store.create_tables(&mut *session.warehouse, &layouts, &session.tables)?;
        session.tables.push(session.store.get_table_name(&PACKAGES));
        let binding = session.read_binding()?;
        if self.run.command != "reload" {
            session.require_not_copied(&binding)?;
        }
        let fencing_token = format!("{:016x}", fastrand::u64(..));

        // Updating the row before reading it waits for a commit that an earlier loader still has in progress.
        let store = &session.store;
        let mut transaction = Transaction::begin(&mut *session.warehouse, TransactionMode::Write)?;
        transaction.execute_statements(&store.build_token_updates(&fencing_token))?;
        let warehouse = transaction.get_warehouse()?;
        session.checkpoint = Checkpoint { binding: Some(binding), ..store.read_checkpoint(warehouse)? };
        session.table_metadata = store.read_table_metadata(warehouse)?;
        session.quarantine = store.read_quarantine(warehouse, &session.checkpoint)?;

        let checkpoint = &mut session.checkpoint;
        let last_run = store.read_runs(warehouse, checkpoint.last_run - 1)?.pop();
        let mut statements = self.resume_or_start_run(store, last_run, checkpoint)?;
        statements.extend(store.build_checkpoint_replacement(store.match_package(), checkpoint, &fencing_token)?);
        statements.extend(store.build_run_replacement(&self.run)?);
        transaction.execute_statements(&statements)?;
        transaction.commit()?;
        self.fencing_token = fencing_token;
        // Only now, so that a mistake in the file's sources that stops the run has changed nothing.
        session.follow_source_edits()?;
        session.warn_of_removed_sources();
        session.restrict_internal_tables()
    }

    /// Returns the statements that mark `last_run` as interrupted, if another loader left it running.
    fn resume_or_start_run(
        &mut self,
        store: &StateStore,
        last_run: Option<Run>,
        checkpoint: &mut Checkpoint,
    ) -> Result<Vec<Statement>> {
        if !self.is_running() {
            self.reset_run();
        }
        let mut statements = Vec::new();
        match last_run {
            Some(stored) if stored.run_id == self.run.run_id && stored.started_at == self.run.started_at => {
                self.run.tables = stored.tables;
                return Ok(statements);
            }
            Some(mut stored) if stored.status == RunOutcome::Running => {
                stored.mark_abandoned();
                statements.extend(store.build_run_replacement(&stored)?);
            }
            _ => {}
        }
        self.assign_run_id(checkpoint);
        Ok(statements)
    }

    pub fn is_running(&self) -> bool {
        self.run.status == RunOutcome::Running
    }

    fn reset_run(&mut self) {
        let fencing_token = std::mem::take(&mut self.fencing_token);
        *self = Self { fencing_token, ..Self::new(&self.run.package, &self.run.command) };
    }

    fn assign_run_id(&mut self, checkpoint: &mut Checkpoint) {
        checkpoint.last_run += 1;
        self.run.run_id = checkpoint.last_run;
        self.run.from = checkpoint.get_position_label();
        self.run.to = checkpoint.get_position_label();
    }

    /// Starts another run if the last one is closed, and returns whether it did. Its first commit stores it.
    pub fn reopen_run(&mut self, checkpoint: &mut Checkpoint) -> bool {
        if self.is_running() {
            return false;
        }
        self.reset_run();
        self.assign_run_id(checkpoint);
        true
    }

    /// Discards a run that `reopen` has just started, and that had nothing to load.
    pub fn discard_run(&mut self, checkpoint: &mut Checkpoint) {
        checkpoint.last_run -= 1;
        self.run.status = RunOutcome::Ok;
    }

    /// The time since the run started.
    pub fn get_run_duration(&self) -> Duration {
        self.started.elapsed()
    }

    /// The run, as it ends now: with success, or with `error`.
    pub fn build_closed_run(&self, error: Option<&Error>) -> Run {
        Run {
            status: classify_outcome(error),
            finished_at: Some(Timestamp::now()),
            seconds: self.get_run_duration().as_secs_f64(),
            error: error.map(|error| error.get_public_cause().replace('\0', " ")),
            remedy: error.and_then(|error| error.remedy.clone()),
            ..self.run.clone()
        }
    }

    /// Stores the run's outcome: success, or `error`.
    pub fn close_run(
        &mut self,
        warehouse: &mut dyn Warehouse,
        store: &StateStore,
        checkpoint: &Checkpoint,
        error: Option<&Error>,
    ) -> Result<()> {
        let run = self.build_closed_run(error);
        // After an error, a commit may have succeeded without an acknowledgement, so `checkpoint` may be stale.
        let mut checkpoint = match error {
            Some(_) => {
                let mut stored = store.read_checkpoints(warehouse, store.match_holder(&self.fencing_token))?;
                stored.pop().ok_or_else(build_fenced_error)?
            }
            None => checkpoint.clone(),
        };
        checkpoint.last_run = run.run_id;
        checkpoint.has_bad_row |= error.is_some_and(|error| error.is_row_current);
        let mut statements = Vec::from(store.build_run_replacement(&run)?);
        statements.push(store.build_checkpoint_update(&checkpoint, &self.fencing_token)?);
        execute_in_transaction(warehouse, &statements)?;
        self.run = run;
        Ok(())
    }
}

fn classify_outcome(error: Option<&Error>) -> RunOutcome {
    match error.map(|error| error.kind) {
        None => RunOutcome::Ok,
        Some(ErrorKind::Gap) => RunOutcome::Gap,
        Some(ErrorKind::Interrupted) => RunOutcome::Interrupted,
        Some(_) => RunOutcome::Failed,
    }
}
