//! The points of the lag chart: from the run log up to the server's start, and from samples after it.
//!
//! Invariant: the points are in time order, and their number is bounded.

use jiff::Timestamp;
use nightload_engine::state::{Run, RunOutcome};
use serde::Serialize;

const MAX_POINTS: usize = 1000;
/// The chart covers at most this long.
const MAX_AGE_SECONDS: f64 = 7.0 * 86_400.0;

/// Each point is a Unix time and a lag, both in seconds.
#[derive(Debug, Clone, Default, Serialize)]
pub struct LagHistory(Vec<(f64, f64)>);

impl LagHistory {
    pub fn add_point(&mut self, time: Timestamp, lag_seconds: f64) {
        self.push_point(time.as_duration().as_secs_f64(), lag_seconds);
    }

    /// Before a run, the lag grew from its oldest change on. A run that succeeded brought it back to 0.
    pub fn add_past_runs(&mut self, runs: &[Run]) {
        for run in runs {
            if let Some(lag_seconds) = run.lag_seconds {
                self.push_point(run.started_at.as_duration().as_secs_f64() - lag_seconds, 0.0);
                self.add_point(run.started_at, lag_seconds);
            }
            if let Some(finished_at) = run.finished_at.filter(|_| run.status == RunOutcome::Ok) {
                self.add_point(finished_at, 0.0);
            }
        }
    }

    fn push_point(&mut self, time: f64, lag_seconds: f64) {
        if self.0.last().is_some_and(|(last_time, _)| time < *last_time) {
            return;
        }
        self.0.retain(|(point_time, _)| time - point_time <= MAX_AGE_SECONDS);
        self.0.push((time, lag_seconds));
        if self.0.len() > MAX_POINTS {
            self.remove_least_significant_point();
        }
    }

    /// Removes the point that spans the smallest area with its neighbours, so that last night's peak outlasts a day of
    /// frequent samples.
    fn remove_least_significant_point(&mut self) {
        let areas = self.0.array_windows().map(|[before, point, after]| {
            ((point.0 - before.0) * (after.1 - before.1) - (after.0 - before.0) * (point.1 - before.1)).abs()
        });
        if let Some((index, _)) = areas.enumerate().min_by(|left, right| left.1.total_cmp(&right.1)) {
            self.0.remove(index + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_outlasts_many_samples_but_not_the_maximum_age() {
        let mut history = LagHistory::default();
        for second in 0..1500 {
            history.push_point(f64::from(second), if second == 10 { 500.0 } else { 0.0 });
        }
        assert_eq!(history.0.len(), MAX_POINTS);
        assert!(history.0.contains(&(10.0, 500.0)));
        history.push_point(MAX_AGE_SECONDS + 100.0, 0.0);
        assert!(!history.0.contains(&(10.0, 500.0)));
    }
}
