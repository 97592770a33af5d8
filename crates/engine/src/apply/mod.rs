//! Applies changes to the warehouse, and commits them with the checkpoint.
//!
//! [`ChangeApplier`] stages change batches and writes them to the targets. [`LoadTransaction`] adds the checkpoint.
//!
//! Invariant: the warehouse reflects exactly the source transactions up to its checkpoint, because rows and checkpoint
//! commit together.

mod appended_keys;
mod appended_versions;
mod bad_rows;
mod blocks;
mod calendar;
mod cascades;
mod change_applier;
mod group_clocks;
mod load_transaction;
mod normalize;
mod quarantine;
mod refill;
mod routing;
mod shared_copies;
mod side_connection;
mod staging;
mod statement_batch;
mod write;

pub use bad_rows::{ProbeRange, Screen, Screening, create_filters, diagnose_load};
pub use calendar::{encode_days, read_days};
pub use cascades::{
    LinkState, PendingCascades, ResolvedCascades, add_descendant_gaps, read_with_cascades, resolve_pending_cascades,
};
pub use change_applier::{ChangeApplier, Refill, TargetProgress};
pub use group_clocks::{GroupClocks, GroupDater};
pub use load_transaction::{LoadTransaction, advance_commit_clock};
pub use normalize::{drop_key_indexes, prepare_normalized_fields, request_reconcile};
pub use quarantine::{CopyScreen, list_quarantined_keys};
pub use routing::{TableRouting, add_gap_context, build_rewritten_error};
pub use side_connection::SideConnection;
pub use statement_batch::{StatementHandle, StatementResults};
