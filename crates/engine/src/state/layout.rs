//! The columns of the state tables.
//!
//! Invariant: each row has plain columns for users to query. A record that nightload reads back is also stored whole,
//! as JSON in the column `state`.

use nightload_core::connector::RUNS_TABLE;
use nightload_core::model::Type;

pub struct StateTableLayout {
    pub name: &'static str,
    /// The number of leading columns that are indexed.
    pub(super) key_length: usize,
    pub(super) columns: &'static [(&'static str, Type)],
}

const NAME: Type = Type::Text(Some(100));

/// One row for each package: its checkpoint, and in `holder` the fencing token of its loader.
pub const PACKAGES: StateTableLayout = StateTableLayout {
    name: "nightload_packages",
    key_length: 2,
    columns: &[
        ("package", NAME),
        ("capture", NAME),
        ("format_version", Type::Int32),
        ("position", Type::TEXT),
        ("loaded_at", Type::INSTANT),
        ("holder", NAME),
        ("state", Type::TEXT),
    ],
};

/// One row for each loaded table.
pub const TABLES: StateTableLayout = StateTableLayout {
    name: "nightload_tables",
    key_length: 1,
    columns: &[("package", NAME), ("target", Type::TEXT), ("state", Type::TEXT)],
};

/// One row for each run.
pub const RUNS: StateTableLayout = StateTableLayout {
    name: RUNS_TABLE,
    key_length: 3,
    columns: &[
        ("package", NAME),
        ("capture", NAME),
        ("run_id", Type::Int64),
        ("command", NAME),
        ("status", NAME),
        ("started_at", Type::INSTANT),
        ("finished_at", Type::INSTANT),
        ("from_position", Type::TEXT),
        ("to_position", Type::TEXT),
        ("inserted", Type::Int64),
        ("updated", Type::Int64),
        ("deleted", Type::Int64),
        ("error", Type::TEXT),
        ("state", Type::TEXT),
    ],
};

/// One row for each work table of an unfinished snapshot, and one for each of its chunks.
pub const CHUNKS: StateTableLayout = StateTableLayout {
    name: "nightload_chunks",
    key_length: 3,
    columns: &[
        ("package", NAME),
        ("work_table", NAME),
        ("chunk", Type::Int32),
        ("done", Type::Int16),
        ("holder", NAME),
        ("state", Type::TEXT),
    ],
};

/// One row for each row version that could not be loaded. `state` is NULL unless the row is in quarantine.
pub const REJECTS: StateTableLayout = StateTableLayout {
    name: "nightload_rejects",
    key_length: 1,
    columns: &[
        ("package", NAME),
        ("target", Type::TEXT),
        ("key", Type::TEXT),
        ("column", Type::TEXT),
        ("error", Type::TEXT),
        ("committed_at", Type::INSTANT),
        ("state", Type::TEXT),
    ],
};
