//! Decides when the next pass starts, and whether it polls.

use std::time::{Duration, Instant};

use super::action::PassState;
use super::options::Schedule;

/// While following, the interval at which tables with no log are read.
const POLL_INTERVAL: Duration = Duration::from_secs(60);
/// While following, the time from the start of a pass that had changes to the start of the next.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);
const MIN_IDLE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(2);
/// The idle interval as a multiple of a pass's duration, which limits the load on the source.
const IDLE_INTERVAL_FACTOR: u32 = 5;

/// Whether the log had changes for the package.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PassOutcome {
    Changes,
    NoChanges,
}

/// Schedules the passes of one connection.
pub struct Scheduler {
    schedule: Schedule,
    interval: Duration,
    /// The start of the last pass that polled; `None` before the first pass.
    polled_at: Option<Instant>,
}

impl Scheduler {
    pub fn new(schedule: Schedule) -> Self {
        Self { schedule, interval: BUSY_INTERVAL, polled_at: None }
    }

    pub fn start_pass(&mut self) -> PassState {
        let is_following = self.schedule == Schedule::Follow && self.polled_at.is_some();
        let is_poll_due = !is_following || self.polled_at.is_some_and(|time| time.elapsed() >= POLL_INTERVAL);
        if is_poll_due {
            self.polled_at = Some(Instant::now());
        }
        PassState { is_following, is_poll_due, ..PassState::default() }
    }

    /// The time to sleep after a pass, or `None` if it was the last.
    pub fn compute_delay(&mut self, outcome: PassOutcome, pass_duration: Duration) -> Option<Duration> {
        self.interval = match self.schedule {
            Schedule::Once => return None,
            Schedule::Every(interval) => interval,
            Schedule::Follow if outcome == PassOutcome::Changes => BUSY_INTERVAL,
            Schedule::Follow if self.interval < MIN_IDLE_INTERVAL => (self.interval * 2).min(MIN_IDLE_INTERVAL),
            Schedule::Follow => (pass_duration * IDLE_INTERVAL_FACTOR).clamp(MIN_IDLE_INTERVAL, MAX_IDLE_INTERVAL),
        };
        Some(self.interval.saturating_sub(pass_duration))
    }
}

#[cfg(test)]
mod tests {
    use super::PassOutcome::{Changes, NoChanges};
    use super::*;

    #[test]
    fn following_slows_down_while_the_source_is_idle() {
        let mut scheduler = Scheduler::new(Schedule::Follow);
        let passes = [
            (Changes, 10, 40),
            (NoChanges, 10, 90),
            (NoChanges, 10, 190),
            (NoChanges, 100, 400),
            (NoChanges, 900, 1100),
            (Changes, 900, 0),
        ];
        for (outcome, pass_millis, expected_millis) in passes {
            let delay = scheduler.compute_delay(outcome, Duration::from_millis(pass_millis));
            assert_eq!(delay, Some(Duration::from_millis(expected_millis)));
        }
    }

    #[test]
    fn only_following_skips_polls() {
        for (schedule, is_following) in [(Schedule::Follow, true), (Schedule::Every(Duration::ZERO), false)] {
            let mut scheduler = Scheduler::new(schedule);
            let first = scheduler.start_pass();
            assert!(first.is_poll_due && !first.is_following);
            let second = scheduler.start_pass();
            assert_eq!((second.is_following, second.is_poll_due), (is_following, !is_following));
        }
    }
}
