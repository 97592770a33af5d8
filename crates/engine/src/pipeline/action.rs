//! The transitions of the load state machine. Nothing here touches a database.
//!
//! Invariant: `select_action` depends on its arguments alone, and `ProgressGuard` bounds every cycle of actions.

use nightload_core::model::Watermark;
use nightload_core::{Error, Result};

use super::options::RunOptions;
use crate::state::TableMetadataMap;

/// How often one pass may run the same action on the same stored metadata.
const MAX_REPETITIONS: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TargetState {
    /// It is kept up to date from the log, or from its replicas.
    Streaming,
    /// Its source table has no log, and is queried.
    Polling,
    /// It must be copied in full, or recomputed from its replicas.
    NeedsSnapshot(SnapshotReason),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotReason {
    /// The user named it in `reload`.
    Requested,
    /// The warehouse lacks the table or its metadata.
    NewTarget,
    /// Its log has lost changes.
    Gap,
    /// It was not loaded from a log before.
    NewCapture,
    /// A dimension that it looks up does not exist yet.
    NewDimension,
    /// Its columns or expressions have changed.
    DefinitionChanged,
    /// DDL may have changed its source values without logging them.
    SourceRewritten,
    /// Its source table may have gained or lost rows that the log lacks.
    UnloggedChanges,
    /// It ignores deletes, and its log inserts a key that it has.
    ReusedKey,
    /// It is polled, and joined to logged rows that are being screened.
    ScreenedJoin,
    /// One of its replicas needs a snapshot.
    ReplicaSnapshot,
}

impl TargetState {
    pub fn needs_snapshot(self) -> bool {
        matches!(self, Self::NeedsSnapshot(_))
    }
}

/// How far inspection went.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SourceState {
    /// The log ends where it did in the previous pass, and no poll or idle commit is due. No target was inspected.
    Idle,
    /// A source table differs from the plan. No target was inspected.
    Altered,
    /// A wildcard matches other tables, or a suspended source answers again. No target was inspected.
    Outdated,
    #[default]
    Inspected,
}

/// What inspection found.
#[derive(Debug, Clone, Default)]
pub struct Observations {
    pub source: SourceState,
    /// The end of the log; `None` if there is no log, or it cannot be streamed before a snapshot.
    pub end: Option<Watermark>,
    /// One for each target of the plan.
    pub targets: Vec<TargetState>,
    pub is_capture_incomplete: bool,
    /// The warehouse has metadata of tables that have left the package.
    pub has_removed_targets: bool,
    /// A warehouse table or its stored metadata differs from the plan.
    pub needs_migration: bool,
    /// The package's `start_at`, until the first load has committed.
    pub adoption_position: Option<String>,
}

impl Observations {
    pub fn needs_snapshot(&self) -> bool {
        self.targets.iter().any(|state| state.needs_snapshot())
    }

    /// Capture is set up before each snapshot, and whenever the set of captured tables changes.
    pub fn needs_capture_setup(&self) -> bool {
        self.needs_snapshot() || self.is_capture_incomplete || self.has_removed_targets
    }
}

/// The state of one pass, which ends with `Action::Wait`.
#[derive(Debug, Clone, Copy, Default)]
pub struct PassState {
    /// Another pass follows at once, so this one need not wait for capture or commit an idle position.
    pub is_following: bool,
    pub is_poll_due: bool,
    /// See `SourceState::Outdated`.
    pub is_session_outdated: bool,
    /// `Action::SetUpCapture` has run for the current plan.
    pub is_capture_set_up: bool,
    pub has_streamed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// Open a new session, which expands the wildcards and connects to every source again.
    Reconnect,
    Replan,
    SetUpCapture,
    /// Set up capture, and take over tables that another tool has loaded up to `position`.
    AdoptTables {
        position: String,
    },
    /// Snapshot each target that is `TargetState::NeedsSnapshot`.
    Snapshot,
    MigrateSchema,
    Stream {
        end: Watermark,
    },
    Poll,
    /// End the pass.
    Wait,
}

pub fn select_action(observations: &Observations, pass: &PassState, options: &RunOptions) -> Result<Action> {
    match observations.source {
        SourceState::Idle => return Ok(Action::Wait),
        SourceState::Altered => return Ok(Action::Replan),
        SourceState::Outdated => return Ok(Action::Reconnect),
        SourceState::Inspected => {}
    }
    if pass.is_capture_set_up {
        return Ok(if observations.needs_snapshot() { Action::Snapshot } else { Action::MigrateSchema });
    }
    if observations.needs_capture_setup() {
        if options.until.is_some() {
            let cause = "a table has to be read in full, which cannot stop at an earlier time";
            return Err(Error::setup(cause, "run once without --until"));
        }
        return Ok(match &observations.adoption_position {
            Some(position) => Action::AdoptTables { position: position.clone() },
            None => Action::SetUpCapture,
        });
    }
    if observations.needs_migration {
        return Ok(Action::MigrateSchema);
    }
    if let Some(end) = &observations.end
        && !pass.has_streamed
    {
        return Ok(Action::Stream { end: end.clone() });
    }
    if pass.is_poll_due && observations.targets.contains(&TargetState::Polling) {
        return Ok(Action::Poll);
    }
    Ok(Action::Wait)
}

/// Detects a pass that would never end.
#[derive(Default)]
pub struct ProgressGuard {
    history: Vec<(Action, TableMetadataMap)>,
}

impl ProgressGuard {
    /// Fails if `action` has run `MAX_REPETITIONS` times with `stored` as the tables' metadata.
    pub fn record_action(&mut self, action: &Action, stored: &TableMetadataMap) -> Result<()> {
        // These lead to the end of the pass, and each runs at most once.
        if matches!(action, Action::Stream { .. } | Action::Poll | Action::Wait) {
            return Ok(());
        }
        let repetitions = self.history.iter().filter(|(earlier, metadata)| earlier == action && metadata == stored);
        if repetitions.count() < MAX_REPETITIONS {
            self.history.push((action.clone(), stored.clone()));
            return Ok(());
        }
        Err(match action {
            Action::Replan => Error::transient("the source tables were altered each time the load was planned"),
            _ => Error::failed(format!("the action {action:?} ran {MAX_REPETITIONS} times without progress")),
        })
    }
}

#[cfg(test)]
mod tests {
    use nightload_core::ErrorKind;
    use nightload_core::model::{DateTimeValue, Position};

    use super::TargetState::{NeedsSnapshot, Polling, Streaming};
    use super::*;

    const NEW: TargetState = NeedsSnapshot(SnapshotReason::NewTarget);

    fn build_end() -> Watermark {
        Watermark { position: Position::new("0/10", &16).unwrap(), time: DateTimeValue::default() }
    }

    fn observe_targets(targets: &[TargetState]) -> Observations {
        Observations { end: Some(build_end()), targets: targets.to_vec(), ..Observations::default() }
    }

    #[test]
    fn observations_and_pass_state_select_the_action() {
        let start = PassState { is_poll_due: true, ..PassState::default() };
        let set_up = PassState { is_capture_set_up: true, ..start };
        let streamed = PassState { has_streamed: true, ..start };
        let polled = PassState { is_poll_due: false, ..streamed };

        let loaded = observe_targets(&[Streaming, Polling]);
        let new = observe_targets(&[Streaming, NEW]);
        let idle = Observations { source: SourceState::Idle, ..observe_targets(&[]) };
        let altered = Observations { source: SourceState::Altered, ..observe_targets(&[]) };
        let rematched = Observations { source: SourceState::Outdated, ..observe_targets(&[]) };
        let uncaptured = Observations { is_capture_incomplete: true, ..loaded.clone() };
        let removed = Observations { has_removed_targets: true, ..loaded.clone() };
        let outdated = Observations { needs_migration: true, ..loaded.clone() };
        let new_and_outdated = Observations { needs_migration: true, ..new.clone() };
        let adoptable = Observations { adoption_position: Some("0/8".to_owned()), ..new.clone() };
        let without_log = Observations { end: None, ..observe_targets(&[Polling]) };
        let without_polling = observe_targets(&[Streaming]);

        let cases = [
            ("idle source", &idle, start, Action::Wait),
            ("altered source", &altered, start, Action::Replan),
            ("outdated session", &rematched, start, Action::Reconnect),
            ("new target", &new, start, Action::SetUpCapture),
            ("new target, after setup", &new, set_up, Action::Snapshot),
            ("a snapshot includes the migration", &new_and_outdated, start, Action::SetUpCapture),
            ("a snapshot includes the migration, after setup", &new_and_outdated, set_up, Action::Snapshot),
            ("start_at", &adoptable, start, Action::AdoptTables { position: "0/8".to_owned() }),
            ("incomplete capture", &uncaptured, start, Action::SetUpCapture),
            ("incomplete capture, after setup", &loaded, set_up, Action::MigrateSchema),
            ("removed target", &removed, start, Action::SetUpCapture),
            ("removed target, after setup", &removed, set_up, Action::MigrateSchema),
            ("migration precedes streaming", &outdated, start, Action::MigrateSchema),
            ("streaming precedes polling", &loaded, start, Action::Stream { end: build_end() }),
            ("poll is due", &loaded, streamed, Action::Poll),
            ("poll is not due", &loaded, polled, Action::Wait),
            ("no log", &without_log, start, Action::Poll),
            ("no polled target", &without_polling, streamed, Action::Wait),
        ];
        for (name, observations, pass, expected) in cases {
            assert_eq!(select_action(observations, &pass, &RunOptions::default()).unwrap(), expected, "{name}");
        }
    }

    #[test]
    fn until_allows_streaming_and_refuses_a_snapshot() {
        let options = RunOptions { until: Some(DateTimeValue::default()), ..RunOptions::default() };
        let select = |state| select_action(&observe_targets(&[state]), &PassState::default(), &options);
        assert_eq!(select(Streaming).unwrap(), Action::Stream { end: build_end() });
        assert_eq!(select(NEW).unwrap_err().kind, ErrorKind::Setup);
    }

    #[test]
    fn repeating_an_action_without_progress_fails() {
        let stored = TableMetadataMap::new();
        let mut guard = ProgressGuard::default();
        for _ in 0..MAX_REPETITIONS {
            guard.record_action(&Action::Snapshot, &stored).unwrap();
            guard.record_action(&Action::Replan, &stored).unwrap();
        }
        assert_eq!(guard.record_action(&Action::Snapshot, &stored).unwrap_err().kind, ErrorKind::Failed);
        assert_eq!(guard.record_action(&Action::Replan, &stored).unwrap_err().kind, ErrorKind::Transient);
        guard.record_action(&Action::MigrateSchema, &stored).unwrap();
    }
}
