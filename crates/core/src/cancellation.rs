//! The request to stop, from Ctrl-C or SIGTERM. Work ends at its next safe point.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{Error, ErrorKind, Result};

static REQUESTED: AtomicBool = AtomicBool::new(false);
static SLEEPERS: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

/// Returns whether it had been requested before.
pub fn request_cancellation() -> bool {
    let _no_sleeper_misses_it = SLEEPERS.0.lock();
    SLEEPERS.1.notify_all();
    REQUESTED.swap(true, Ordering::Relaxed)
}

pub fn is_cancelled() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

pub fn check_cancellation() -> Result<()> {
    if is_cancelled() { Err(Error::new(ErrorKind::Interrupted, "stopped on request")) } else { Ok(()) }
}

/// Sleeps, and fails as soon as a stop is requested.
pub fn sleep_unless_cancelled(time: Duration) -> Result<()> {
    let guard = SLEEPERS.0.lock().unwrap_or_else(PoisonError::into_inner);
    drop(SLEEPERS.1.wait_timeout_while(guard, time, |()| !is_cancelled()));
    check_cancellation()
}
