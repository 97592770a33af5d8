//! The connections and temporary slots that a PostgreSQL source keeps between calls.
//!
//! Invariant: none of this is durable. Dropping it loses no change.

use std::time::Instant;

use nightload_core::connector::{ConnectionString, SourceSettings};

use super::position::Lsn;
use super::stream::Stream;
use crate::postgres::client::Postgres;

pub struct PostgresSource {
    pub postgres: Postgres,
    pub connection_string: ConnectionString,
    pub settings: SourceSettings,
    /// Open on the slot itself while following.
    pub stream: Option<Stream>,
    pub may_stream: bool,
    /// Evaluates generated columns while `postgres` is busy with the log.
    pub evaluation_connection: Option<Postgres>,
    /// The copy of the slot that `pin_position` created.
    pub pinned_copy: Option<SlotCopy>,
    /// The name of the copy that the last read consumed, which may still replace the slot.
    pub consumed_copy: Option<String>,
    pub pooled_session: Option<Postgres>,
    pub replication_failed_at: Option<Instant>,
}

/// A temporary copy of the replication slot.
pub struct SlotCopy {
    pub name: String,
    pub confirmed: Lsn,
    /// The replication connection that owns the copy, if it is to be streamed.
    pub replication: Option<Postgres>,
}
