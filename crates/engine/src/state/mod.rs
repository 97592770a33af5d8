//! What nightload stores about a package: its checkpoint, table metadata, runs and snapshot progress.
//!
//! Invariant: only the loader whose fencing token is stored with the checkpoint can advance it.

mod activity;
mod binding;
mod chunks;
mod control;
mod layout;
mod quarantine;
mod records;
mod redaction;
mod relocation;
mod run_log;
mod session;
mod source_edits;
mod sources;
mod store;
mod wildcards;

#[cfg(test)]
mod format_tests;

pub use activity::CopyProgress;
pub use chunks::PendingCopy;
pub use control::{ControlDatabase, open_control_database};
pub use layout::{CHUNKS, PACKAGES, REJECTS, RUNS, StateTableLayout, TABLES};
pub use quarantine::{ListedReject, QuarantineEntry, QuarantineMap, RefusedRow, TableQuarantine};
pub use records::{Checkpoint, Run, RunOutcome, SnapshotHeader, TableCounts};
pub use relocation::accept_move;
pub use run_log::{RunLog, StepProgress};
pub use session::{Session, WarehouseSession};
pub use store::{StateStore, TableMetadataMap, execute_in_transaction};
pub use wildcards::{describe_existing_tables, has_changed_matches, list_source_tables};
