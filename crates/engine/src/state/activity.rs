//! What a package's loaders have done and are doing, as another process sees it.
//!
//! Invariant: a run is reported as running only while a loader holds the package's lock.

use nightload_core::Result;
use serde::Serialize;

use super::chunks::{DONE, HEADER_CHUNK};
use super::layout::CHUNKS;
use super::records::{Run, RunOutcome};
use super::session::WarehouseSession;

/// How far an unfinished snapshot has got.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct CopyProgress {
    pub copied_chunks: u64,
    pub total_chunks: u64,
}

impl WarehouseSession<'_> {
    /// The last `count` runs, oldest first.
    pub fn list_recent_runs(&mut self, count: u32) -> Result<Vec<Run>> {
        let runs = self.read_recent_runs(count)?;
        let Some(open_run) = runs.last().filter(|run| run.status == RunOutcome::Running) else { return Ok(runs) };
        if self.warehouse.is_lock_held(&self.build_lock_name())? {
            return Ok(runs);
        }
        // The run may have ended between the two queries.
        let mut runs_after_check = self.read_recent_runs(count)?;
        let is_abandoned = |run: &&mut Run| run.run_id == open_run.run_id && run.status == RunOutcome::Running;
        if let Some(run) = runs_after_check.iter_mut().find(is_abandoned) {
            run.mark_abandoned();
        }
        Ok(runs_after_check)
    }

    fn read_recent_runs(&mut self, count: u32) -> Result<Vec<Run>> {
        let mut runs = match self.checkpoint.last_run {
            0 => Vec::new(),
            last_run_id => self.store.read_runs(&mut *self.warehouse, last_run_id - i64::from(count))?,
        };
        // A loader may have begun another run since the checkpoint was read.
        runs.drain(..runs.len().saturating_sub(count as usize));
        Ok(runs)
    }

    /// `None` if no snapshot is unfinished.
    pub fn read_copy_progress(&mut self) -> Result<Option<CopyProgress>> {
        if !self.tables.contains(&self.store.get_table_name(&CHUNKS)) {
            return Ok(None);
        }
        let mut progress = CopyProgress::default();
        let filter = self.store.match_package();
        for row in self.store.read_rows(&mut *self.warehouse, &CHUNKS, &["chunk", "done"], filter)? {
            if row.parse::<i64>(0)? > HEADER_CHUNK {
                progress.total_chunks += 1;
                progress.copied_chunks += u64::from(row.parse::<i64>(1)? == DONE);
            }
        }
        Ok((progress.total_chunks > 0).then_some(progress))
    }
}

impl Run {
    /// Records that the run's loader is gone. `finished_at` stays unknown.
    pub(super) fn mark_abandoned(&mut self) {
        self.status = RunOutcome::Interrupted;
        self.error = Some("the loader was killed or lost its connection before the run ended".to_owned());
        self.remedy = Some("run `nightload run`, which goes on from the last commit".to_owned());
    }

    /// Whether the run's loader ended without recording an outcome.
    pub fn is_abandoned(&self) -> bool {
        self.status == RunOutcome::Interrupted && self.finished_at.is_none()
    }
}
