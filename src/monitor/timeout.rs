//! Database queries with a timeout. A query that times out is left to finish on its own thread.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use nightload_core::{Error, Result};

/// A refused or unanswered connection fails sooner than this, with its own error.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(12);

pub fn build_timeout_error(database: &str) -> Error {
    Error::transient(format!("{database} did not answer in time")).remedy("`nightload check` tries each connection")
}

/// A query that runs on another thread.
pub struct BackgroundQuery<T> {
    /// How the timeout error names the database.
    database: &'static str,
    deadline: Instant,
    receiver: mpsc::Receiver<Result<T>>,
}

impl<T: Send + 'static> BackgroundQuery<T> {
    /// `timeout` counts from this call.
    pub fn spawn(
        database: &'static str,
        timeout: Duration,
        query: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        let deadline = Instant::now() + timeout;
        let (sender, receiver) = mpsc::channel();
        // Sending fails only after the timeout, when the result is no longer needed.
        std::thread::spawn(move || drop(sender.send(query())));
        Self { database, deadline, receiver }
    }

    pub fn wait_for_result(self) -> Result<T> {
        let remaining_time = self.deadline.saturating_duration_since(Instant::now());
        self.receiver.recv_timeout(remaining_time).map_err(|_| build_timeout_error(self.database))?
    }
}
