//! The load state machine.
//!
//! ```text
//! Connect -> Plan -> Inspect -> select_action
//!   Replan | AdoptTables | MigrateSchema                       -> Plan
//!   SetUpCapture                                               -> Inspect, then Snapshot or MigrateSchema
//!   Snapshot: prepare -> copy -> replay -> index -> publish    -> Plan
//!   Reconnect                                                  -> Connect
//!   Stream -> Poll -> Wait                                     -> Inspect, or done
//! Error -> select_retry_policy                                 -> Connect, or done
//! ```
//!
//! `driver` connects and retries, and `loader` runs one pass. The decisions are pure: `action`, `retry` and `scheduler`.
//! `inspect` gathers what they need, and `setup`, `migrate`, `snapshot`, `stream` and `poll` carry out the actions.
//!
//! Invariant: the warehouse reflects exactly the source's transactions up to its checkpoint. Rows and checkpoint
//! commit together, and only then is the position acknowledged to the source. A crash before the commit changes
//! nothing; a crash after it only delays the acknowledgement, since every run resumes from the warehouse's checkpoint.

mod action;
mod comparison;
mod context;
mod driver;
mod gap;
mod inspect;
mod loader;
mod migrate;
mod online_indexes;
mod options;
mod outages;
mod planning;
mod poll;
mod prerequisites;
mod preview;
mod retry;
mod row_reader;
mod run_steps;
mod scheduler;
mod setup;
mod snapshot;
mod stream;
pub(crate) mod threads;

pub(crate) use self::comparison::{KeyHasher, RowHasher};
pub use self::driver::load;
pub use self::gap::GapScope;
pub use self::inspect::CaptureAssessment;
pub use self::options::{RunOptions, Schedule};
pub(crate) use self::poll::build_cursor_condition;
pub use self::preview::PlannedAction;
pub(crate) use self::preview::list_planned_actions;
pub(crate) use self::row_reader::RowReader;
pub(crate) use self::run_steps::check_run_steps;
pub(crate) use self::setup::add_owner_remedy;
pub(crate) use self::stream::collector::{LogRange, read_log};
pub use crate::planner::Plan;
pub use crate::state::{Session, WarehouseSession};
