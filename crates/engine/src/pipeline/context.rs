//! The state that the actions of one connection share.

use std::time::{Duration, Instant};

use nightload_core::model::Position;

use super::options::RunOptions;
use super::retry::RecoveryState;
use crate::state::{RunLog, Session};

/// While following, a position with no rows before it is committed at this interval, so that the source can free its log.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(5);

/// Both connections of a loader that holds the package's lock.
pub struct LoadContext<'p, 'd> {
    pub session: Session<'p>,
    pub run_log: &'d mut RunLog,
    pub options: &'d mut RunOptions,
    pub recovery: &'d mut RecoveryState,
    pub log_progress: LogProgress,
}

/// How far the log has been read on this connection.
pub struct LogProgress {
    /// A position after the checkpoint with no change in between. It is not committed yet.
    pub uncommitted_position: Option<Position>,
    /// The end of the log in the previous pass.
    pub previous_end: Option<Position>,
    committed_at: Instant,
}

impl Default for LogProgress {
    fn default() -> Self {
        Self { uncommitted_position: None, previous_end: None, committed_at: Instant::now() }
    }
}

impl LogProgress {
    pub fn is_idle_commit_due(&self) -> bool {
        self.committed_at.elapsed() >= IDLE_COMMIT_INTERVAL
    }

    /// Makes the next read start at the checkpoint, and restarts the interval of idle commits.
    pub fn reset_to_checkpoint(&mut self) {
        self.uncommitted_position = None;
        self.committed_at = Instant::now();
    }
}
