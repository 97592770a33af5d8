//! Compacts a table's changes into net changes, and encodes those for staging. It uses no database.
//!
//! Invariant: applying the net changes to a table gives the same rows as applying each change in order.

mod batch;
mod compactor;
mod deferred;
mod entry;
mod filter;
mod multiset;
mod net_change;
mod options;
mod rules;
mod spill;

#[cfg(test)]
mod property_tests;

pub use batch::{BatchEncoder, ChangeBatch};
pub use compactor::ChangeCompactor;
pub use deferred::DeferredRows;
pub use filter::ChangeFilter;
pub use multiset::Multiset;
pub use net_change::{NetChange, Operation, Rank};
pub use options::{CompactionOptions, compute_row_hash, write_key};
pub use rules::{
    CellBuffers, ColumnRule, OwnedRow, Reject, UnstorableRow, describe_failure, describe_null, find_bad_cell,
};
