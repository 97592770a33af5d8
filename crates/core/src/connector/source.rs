//! The traits of a source: `Source` for its tables, `ChangeLog` for its changes, and `CaptureAdmin` for the objects
//! that record them.
//!
//! Invariant: a source never skips a change silently. If it cannot deliver one, it fails with `ErrorKind::Gap`.

use std::time::Duration;

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::Connection;
use crate::model::{
    CaptureMethod, Change, Column, DateTimeValue, Diagnostic, Position, SourceGroup, StableEncode, Table, Watermark,
    encode_record,
};
use crate::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct SourceSettings {
    /// How errors name the source, in a package with several. Otherwise empty.
    pub name: String,
    /// Names this package's capture objects. It starts with `nightload_`, is a safe identifier of under 50
    /// characters, and differs between packages of one name that load different warehouses.
    pub capture: String,
    pub timezone: Option<TimeZone>,
    pub retention: Option<Duration>,
    /// How long a job that fills the log may be silent before it counts as stopped.
    pub capture_timeout: Option<Duration>,
    /// Whether reads follow each other closely, so that resources that speed up the next one should stay open.
    pub following: bool,
}

/// A table whose changes are read from a log.
#[derive(Debug, Clone)]
pub struct CapturedTable {
    pub table: Table,
    /// The cells of each changed row, in this order.
    pub columns: Vec<Column>,
    /// Indexes into `columns`; empty if the table has no key.
    pub key: Vec<usize>,
    /// `Cdc` or `Tracking`.
    pub capture: CaptureMethod,
    /// The group of the targets that read it. Connectors ignore it.
    pub source_group: SourceGroup,
}

impl CapturedTable {
    /// The indexes of the columns that the log must have for an old row: the key's, or else all.
    pub fn list_identity(&self) -> Vec<usize> {
        if self.key.is_empty() { (0..self.columns.len()).collect() } else { self.key.clone() }
    }
}

/// The state of a table's capture. It is stored with the position, and compared before each read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureFingerprint {
    /// Pairs of a cause and a token. A pair that is missing later is a gap with that cause.
    pub unbroken: Vec<(String, String)>,
    pub rewritten: Vec<Rewrite>,
    /// Tokens of the table's parts. A new one means that rows or values were added unlogged, and the table is
    /// reconciled.
    pub attached: Vec<String>,
    /// If this differs later, [`ChangeLog::find_unlogged_changes`] decides whether the table is reconciled, even if
    /// the token is also in `attached`.
    #[serde(default)]
    pub storage: Option<String>,
}

/// A captured table, and the number of its rows that are loaded. That is unknown for a target that ignores deletes.
pub struct LoadedTable<'a> {
    pub captured_table: &'a CapturedTable,
    pub row_count: Option<i64>,
}

/// A column as it was loaded, before it was dropped or retyped.
#[derive(Debug, Clone)]
pub struct FormerColumn {
    /// The index of its table's captured table.
    pub table_index: usize,
    pub name: String,
    pub id: i64,
    pub native: String,
}

/// A range of the log in which every change to the tables of `columns` has them.
pub struct FormerRange {
    pub end: Position,
    /// Each with the index of its captured table.
    pub columns: Vec<(usize, Column)>,
}

/// If both the storage and the definition of one part of a table differ later, values may have changed unlogged,
/// and the table is reconciled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewrite {
    pub of: String,
    pub storage: String,
    pub definition: String,
}

impl StableEncode for CaptureFingerprint {
    fn encode_stable(&self) -> String {
        encode_record(
            "Lineage",
            &[("unbroken", &self.unbroken), ("rewritten", &self.rewritten), ("attached", &self.attached)],
        )
    }
}

impl StableEncode for Rewrite {
    fn encode_stable(&self) -> String {
        encode_record("Rewrite", &[("of", &self.of), ("storage", &self.storage), ("definition", &self.definition)])
    }
}

/// Where a read ends, and how it is split. The threads of several sources cannot call
/// `ChangeSink::accepts_transaction`.
#[derive(Debug, Clone, Copy, Default)]
pub struct ReadLimit {
    /// Each log ends before its first commit after this time.
    pub until: Option<DateTimeValue>,
    /// The logs of sources that are joined to each other end at one time, up to which they are all complete.
    pub is_aligned: bool,
    pub batch_preference: BatchPreference,
}

/// How a source that delivers a backlog in parts should size them. The sink applies one while the next is read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BatchPreference {
    /// The sink is about as fast as the source.
    #[default]
    Balanced,
    /// The sink is slower, so it is busy with the first part until the source has read the rest.
    Large,
    /// The sink starts only when it has the whole range.
    Single,
}

/// Receives changes in commit order.
pub trait ChangeSink {
    /// Called before each `begin_transaction`. If it returns false, the read ends before that transaction.
    fn accepts_transaction(&self, time: DateTimeValue) -> bool;

    /// A sink that stores the position reached must refuse no transaction within this limit.
    fn get_read_limit(&self) -> ReadLimit {
        ReadLimit::default()
    }

    /// Whether the first transactions are needed soon, and later ones perhaps not at all.
    fn prefers_low_latency(&self) -> bool {
        false
    }

    /// Starts a transaction that committed at `time`, UTC. Transactions that changed no captured table are not
    /// announced.
    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()>;

    /// Receives one change to the table at `table_index` in the `captured_tables` of the read.
    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()>;

    /// Like `write_change`, for a change that has its old row and omits no cell.
    fn add_complete_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        self.write_change(table_index, change)
    }

    /// Says whether the changes that follow have caused the actions in `Table::unlogged_cascades`.
    fn set_cascading(&mut self, _is_cascading: bool) {}

    /// Receives DDL that may have changed rows of the table at `table_index` without logging them.
    fn mark_rewritten(&mut self, _table_index: usize) -> Result<()> {
        Ok(())
    }

    /// Marks a boundary between transactions, at which the warehouse may commit under `position`. Everything sent so
    /// far must have been validated. `is_pausing` means that nothing will follow for a while.
    fn end_transaction(&mut self, position: &dyn Fn() -> Result<Position>, is_pausing: bool) -> Result<()>;
}

/// Connections for copying tables.
pub struct Snapshot {
    /// At least one.
    pub readers: Vec<Box<dyn Connection>>,
    /// Set if every reader sees the source exactly as of this watermark. Otherwise readers see rows as of any time, and
    /// the log is replayed over their copy.
    pub exact: Option<Watermark>,
}

/// A connection that sees several tables as of one moment.
pub struct ConsistentReader {
    pub connection: Box<dyn Connection>,
    /// It sees every commit up to here. The log can be replayed from here.
    pub earliest: Position,
    /// It sees no commit after this.
    pub latest: Position,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct CaptureHealth {
    /// Why commits no longer reach the log that we read.
    pub stopped: Option<String>,
    /// How far that log is behind the source's commits.
    pub capture_lag_seconds: Option<f64>,
    /// How long until the source forgets unloaded changes, where it does so by age.
    pub retention_left_seconds: Option<f64>,
    /// How much more it may write until then, where it does so by size.
    pub retention_left_bytes: Option<i64>,
    /// The size of the log that the source retains for this package.
    pub retained_bytes: Option<i64>,
    pub warnings: Vec<String>,
}

/// Reads a database's tables.
pub trait Source: Send {
    /// The main connection, for the catalog and for polling. It has no open transaction between calls.
    fn connection(&mut self) -> &mut dyn Connection;

    /// Equals `Warehouse::get_identity` if and only if both are the same database.
    fn get_identity(&mut self) -> Result<String>;

    /// Returns the source's clock in UTC, which is comparable with the commit times in its log.
    fn get_current_time(&mut self) -> Result<DateTimeValue>;

    /// Returns the time zone of values that are stored without one, if it is configured or can be detected.
    fn get_time_zone(&mut self) -> Result<Option<TimeZone>>;

    /// Returns a diagnostic for each prerequisite, met or not, for capturing `captured_tables` and reading `tables`.
    /// Changes nothing.
    fn check_prerequisites(&mut self, captured_tables: &[CapturedTable], tables: &[&Table]) -> Result<Vec<Diagnostic>>;

    /// For each table that is read by cursor, tokens of its identity and storage. If one of them is missing later,
    /// values may have changed without their cursor.
    fn read_table_tokens(&mut self, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
        Ok(vec![Vec::new(); tables.len()])
    }

    /// Makes a read of the main connection fail with a transient error once it has waited this long for a lock.
    /// A source whose log is read without locks has no need of it.
    fn set_lock_timeout(&mut self, _timeout: Duration) -> Result<()> {
        Ok(())
    }

    /// Opens up to `reader_count` connections that can read `tables` without blocking writers.
    fn open_snapshot(&mut self, tables: &[&Table], reader_count: usize) -> Result<Snapshot>;

    /// Opens a connection that sees all of `tables` as of one moment within this call, which follows `start`, a result
    /// of `get_start_position`. A source needs it only if it reports `Table::unlogged_cascades`.
    fn open_consistent_reader(&mut self, _tables: &[&Table], _start: &Position) -> Result<ConsistentReader> {
        Err(Error::failed("this source cannot read several tables as of one moment"))
    }

    /// Splits `table` into native `FROM` clauses for copying. Together they cover every row, now and later; a row that
    /// is written meanwhile may be in none or several.
    fn split_table(&mut self, table: &Table, key: &[Column]) -> Result<Vec<String>>;

    /// Returns the least value of `cursor` that a transaction that is still open may commit. `None` if open
    /// transactions are not visible.
    fn get_cursor_watermark(&mut self, cursor: &Column) -> Result<Option<CursorWatermark>>;

    /// `None` if its tables can only be polled.
    fn change_log(&mut self) -> Option<&mut dyn ChangeLog>;

    /// `None` if it needs no capture objects.
    fn capture_admin(&mut self) -> Option<&mut dyn CaptureAdmin>;
}

/// Reads the changes that a source has logged, in commit order.
pub trait ChangeLog: Send {
    /// Returns one status for each of `captured_tables`, in order. `CaptureStatus::Off` means that its changes are not
    /// being recorded.
    fn inspect_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<Vec<CaptureStatus>>;

    /// Returns a position after which the log is complete, and that precedes any copy that starts after this call.
    fn get_start_position(&mut self, captured_tables: &[CapturedTable]) -> Result<Position>;

    /// Parses `start_at`, the position that another tool has loaded. Fails if later changes are not available.
    fn parse_position(&mut self, _captured_tables: &[CapturedTable], _text: &str) -> Result<Position> {
        Err(Error::setup("this source cannot start at another tool's position", "remove `start_at`"))
    }

    /// Returns the end of the log. With `wait_for_commits`, it includes every commit made before this call, even if
    /// that takes a wait.
    fn get_end_position(&mut self, captured_tables: &[CapturedTable], wait_for_commits: bool) -> Result<Watermark>;

    /// Keeps a concurrent loader from releasing the log that the next `check_health` and `read_changes` need. Call it
    /// before reading the checkpoint.
    fn pin_position(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fails with a gap unless the log can still be read from `from`, and otherwise reports the state of capture. It is
    /// called before each read, so it must be quick.
    fn check_health(&mut self, captured_tables: &[CapturedTable], from: &Position) -> Result<CaptureHealth>;

    /// Sends every transaction after `from` and up to `to`, and returns the position reached, which is to be stored
    /// instead of `to`. Consumes nothing, and may run beside a loader. Fails with a gap rather than skip a change.
    /// `captured_tables` may be some of those that were set up.
    fn read_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &Position,
        to: &Position,
        sink: &mut dyn ChangeSink,
    ) -> Result<Position>;

    /// Does the slow part of `acknowledge_position` while the warehouse has yet to commit `position`. It must release
    /// no log, since that commit may fail.
    fn prepare_acknowledgement(&mut self, _position: &Position) -> Result<()> {
        Ok(())
    }

    /// Lets the source release its log up to `position`, which the warehouse has committed. The source may defer that,
    /// and a repeated call is harmless.
    fn acknowledge_position(&mut self, position: &Position) -> Result<()>;

    /// Returns, for each table, whether rows may have been added or removed since `from` without a logged change.
    fn find_unlogged_changes(&mut self, captured_tables: &[LoadedTable<'_>], _from: &Position) -> Result<Vec<bool>> {
        Ok(vec![true; captured_tables.len()])
    }

    /// The first range after `from` in which changes were logged with some of `columns`, if there is one.
    fn find_former_range(
        &mut self,
        _captured_tables: &[CapturedTable],
        _columns: &[FormerColumn],
        _from: &Position,
    ) -> Result<Option<FormerRange>> {
        Ok(None)
    }

    /// Fails with a gap if a restore may have undone rows that were copied since `get_start_position` returned `start`.
    fn require_not_restored(&mut self, _start: &Position) -> Result<()> {
        Ok(())
    }
}

/// Creates and removes the objects through which a source logs changes.
pub trait CaptureAdmin: Send {
    /// The log-based methods that this kind of database has.
    fn list_capture_methods(&self) -> &'static [CaptureMethod];

    /// Returns the statements that `set_up_capture` would run now, for a DBA. Changes nothing.
    fn plan_setup(&mut self, captured_tables: &[CapturedTable]) -> Result<String>;

    /// Enables capture for exactly `captured_tables`, and replaces capture that is unusable. It waits only briefly for
    /// locks, leaves nothing half created, and needs no privileges if there is nothing to do.
    fn set_up_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<()>;

    /// The DDL that capture forbids or cannot see, one line each.
    fn list_ddl_restrictions(&self) -> &'static [&'static str];

    /// Removes the objects that `set_up_capture` created and no other package needs, and returns a description of each.
    fn tear_down_capture(&mut self) -> Result<Vec<String>>;

    /// Deletes the changes up to `loaded` that no other package needs, and returns a description of each action.
    fn clean_up_changes(&mut self, captured_tables: &[CapturedTable], loaded: &Position) -> Result<Vec<String>>;
}

impl dyn Source + '_ {
    pub fn require_change_log(&mut self) -> Result<&mut dyn ChangeLog> {
        self.change_log().ok_or_else(build_no_log_error)
    }

    pub fn require_capture_admin(&mut self) -> Result<&mut dyn CaptureAdmin> {
        self.capture_admin().ok_or_else(build_no_log_error)
    }
}

fn build_no_log_error() -> Error {
    Error::setup("this source has no change log", "set capture = \"timestamp\" or \"full\"")
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CaptureStatus {
    Off,
    /// Changes are recorded, but `setup` must catch up with the table's definition.
    Outdated(CaptureFingerprint),
    On(CaptureFingerprint),
}

#[derive(Debug, Clone)]
pub enum CursorWatermark {
    Time(DateTimeValue),
    /// A counter's cell, and a token that changes when a restore sets the counter back.
    Cell(Vec<u8>, String),
}

/// Splits `table` at the sorted constants `bounds` of `column`. The first and last ranges are unbounded.
pub fn build_range_chunks(table: &str, column: &str, bounds: &[String]) -> Vec<String> {
    let (Some(first), Some(last)) = (bounds.first(), bounds.last()) else { return vec![table.to_owned()] };
    let mut chunks = vec![format!("{table} WHERE {column} < {first}")];
    for [lower, upper] in bounds.array_windows() {
        chunks.push(format!("{table} WHERE {column} >= {lower} AND {column} < {upper}"));
    }
    chunks.push(format!("{table} WHERE {column} >= {last}"));
    chunks
}
