//! One of several sources. Translates between the engine's table names and the connector's, and names its errors.
//!
//! Invariant: a connector sees no `source_name`, and every name and error that it returns gets one.

use std::fmt;
use std::sync::Arc;

use jiff::tz::TimeZone;
use nightload_core::connector::{CaptureHealth, CapturedTable, ChangeLog, Source};
use nightload_core::model::{DateTimeValue, Position, SourceGroup, Table, TableName};
use nightload_core::{Error, ErrorKind, Result};

use super::stored_table::StoredTable;

pub struct Member {
    pub name: String,
    /// Its outage while it is suspended.
    source: Result<Box<dyn Source>>,
    pub(super) stored_tables: Vec<StoredTable>,
    /// The checkpoint has a position in its log.
    pub(super) has_position: bool,
    /// The time of the last end of its log that was read.
    pub(super) end_time: Option<DateTimeValue>,
    /// The position of its last snapshot, if that was exact.
    pub(super) snapshot_position: Option<Position>,
    pub(super) health: CaptureHealth,
}

/// The `Error::source` of an error that one of several sources has returned.
#[derive(Debug)]
struct SourceFailure {
    source_name: String,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl fmt::Display for SourceFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the source {} has failed", self.source_name)
    }
}

impl std::error::Error for SourceFailure {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

/// The one of several sources that is down, refuses a request or has a gap, if that is what `error` says.
pub fn find_failed_source(error: &Error) -> Option<&str> {
    let failure = error.source.as_deref().and_then(|source| source.downcast_ref::<SourceFailure>());
    let name = match error.kind {
        ErrorKind::Gap => &error.lost_tables.first()?.source_name,
        ErrorKind::Transient | ErrorKind::Failed | ErrorKind::Setup => &failure?.source_name,
        _ => return None,
    };
    Some(name.as_str()).filter(|name| !name.is_empty())
}

fn mark_failure(source_name: &str, mut error: Error) -> Error {
    let cause = error.source.take();
    error.with_source(SourceFailure { source_name: source_name.to_owned(), cause })
}

/// Gives an error of the connector of `source_name` that name.
pub(super) fn attribute_error(source_name: &str, mut error: Error) -> Error {
    if error.kind == ErrorKind::Interrupted {
        return error;
    }
    let located_table = error.row_location.as_deref_mut().map(|location| &mut location.table);
    for table in error.lost_tables.iter_mut().chain(located_table) {
        source_name.clone_into(&mut table.source_name);
    }
    mark_failure(source_name, error).add_context(format!("source {source_name}"))
}

/// `table` with `source_name` in each table name that it has.
pub(super) fn rename_table(table: &Table, source_name: &str) -> Table {
    let mut table = table.clone();
    let cascading_keys = table.unlogged_cascades.iter_mut().map(|cascade| &mut cascade.foreign_key);
    let parents = table.foreign_keys.iter_mut().chain(cascading_keys).map(|key| &mut key.parent);
    let history_table = table.system_versioning.as_mut().map(|versioning| &mut versioning.history_table);
    for name in parents.chain(history_table).chain([&mut table.name]) {
        source_name.clone_into(&mut name.source_name);
    }
    table
}

/// Those of `tables` that `source_name` has, as its connector names them.
pub fn select_tables(source_name: &str, tables: &[&Table]) -> Vec<Table> {
    tables.iter().filter(|table| table.name.source_name == source_name).map(|table| rename_table(table, "")).collect()
}

/// Like `select_tables`. A table that is captured for several groups is listed once.
pub fn select_captured_tables(source_name: &str, captured_tables: &[CapturedTable]) -> Vec<CapturedTable> {
    TableSelection::new(source_name, captured_tables, |_| true).tables
}

/// Some of the engine's captured tables, as one connector gets them.
pub(super) struct TableSelection {
    pub tables: Vec<CapturedTable>,
    /// For each of `tables`, its indexes among the engine's.
    pub routes: Vec<Vec<usize>>,
}

impl TableSelection {
    pub fn new(source_name: &str, captured_tables: &[CapturedTable], has_group: impl Fn(&SourceGroup) -> bool) -> Self {
        let mut routes = indexmap::IndexMap::<&TableName, Vec<usize>>::new();
        for (index, captured) in captured_tables.iter().enumerate() {
            if captured.table.name.source_name == source_name && has_group(&captured.source_group) {
                routes.entry(&captured.table.name).or_default().push(index);
            }
        }
        let routes: Vec<_> = routes.into_values().collect();
        let first_tables = routes.iter().map(|indexes| &captured_tables[indexes[0]]);
        let tables = first_tables.map(|first| CapturedTable { table: rename_table(&first.table, ""), ..first.clone() });
        Self { tables: tables.collect(), routes }
    }
}

impl Member {
    /// `source` is the result of connecting.
    pub fn new(
        name: &str,
        source: Result<Box<dyn Source>>,
        stored_tables: Vec<StoredTable>,
        has_position: bool,
    ) -> Self {
        Self {
            name: name.to_owned(),
            source: source.map_err(|error| mark_failure(name, error)),
            stored_tables,
            has_position,
            end_time: None,
            snapshot_position: None,
            health: CaptureHealth::default(),
        }
    }

    pub(super) fn get_outage(&self) -> Option<&Error> {
        self.source.as_ref().err()
    }

    /// Returns false if it is suspended already, or cannot be planned without its catalog.
    pub(super) fn suspend(&mut self, error: &Error) -> bool {
        let can_suspend = self.source.is_ok() && !self.stored_tables.is_empty();
        if can_suspend {
            self.source = Err(error.clone());
        }
        can_suspend
    }

    /// The connector, whose errors are yet to be attributed.
    pub(super) fn get_source(&mut self) -> Result<&mut dyn Source> {
        match &mut self.source {
            Ok(source) => Ok(&mut **source),
            Err(outage) => Err(outage.clone()),
        }
    }

    pub(super) fn call_source<T>(&mut self, action: impl FnOnce(&mut dyn Source) -> Result<T>) -> Result<T> {
        let result = action(self.get_source()?);
        result.map_err(|error| attribute_error(&self.name, error))
    }

    /// A gap in the whole log becomes one in `tables`, since the other sources have lost nothing.
    pub(super) fn call_change_log<T>(
        &mut self,
        tables: &[CapturedTable],
        action: impl FnOnce(&mut dyn ChangeLog) -> Result<T>,
    ) -> Result<T> {
        let name_lost_tables = |error: Error| match error.kind {
            ErrorKind::Gap if tables.is_empty() => Error { kind: ErrorKind::Transient, remedy: None, ..error },
            ErrorKind::Gap if error.lost_tables.is_empty() => {
                let lost_tables = tables.iter().map(|captured| captured.table.name.clone()).collect();
                Error { lost_tables, ..error }.add_context("changes were lost")
            }
            _ => error,
        };
        self.call_source(|source| action(source.require_change_log()?).map_err(name_lost_tables))
    }

    pub(super) fn find_stored_table(&self, name: &TableName) -> Option<&StoredTable> {
        let has_name = |stored: &TableName| stored.schema == name.schema && stored.name == name.name;
        self.stored_tables.iter().find(|stored| has_name(&stored.table.name))
    }

    /// While it is suspended, any of its stored tables, which all have the source's settings.
    fn get_stored_settings(&self) -> Option<&StoredTable> {
        self.get_outage().and(self.stored_tables.first())
    }

    pub(super) fn get_default_schema(&mut self) -> Result<String> {
        match self.get_stored_settings() {
            Some(stored) => Ok(stored.default_schema.clone()),
            None => self.call_source(|source| source.connection().get_default_schema()),
        }
    }

    pub(super) fn get_time_zone(&mut self) -> Result<Option<TimeZone>> {
        match self.get_stored_settings() {
            Some(stored) => stored.parse_time_zone(),
            None => self.call_source(|source| source.get_time_zone()),
        }
    }

    pub(super) fn list_tables(&mut self) -> Result<Vec<TableName>> {
        let names = match self.get_outage() {
            Some(_) => self.stored_tables.iter().map(|stored| stored.table.name.clone()).collect(),
            None => self.call_source(|source| source.connection().list_tables())?,
        };
        Ok(names.iter().map(|name| name.with_source_name(&self.name)).collect())
    }

    pub(super) fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        let names: Vec<_> = names.iter().map(|name| name.with_source_name("")).collect();
        let tables = match self.get_outage() {
            Some(_) => names.iter().map(|name| Some(self.find_stored_table(name)?.table.clone())).collect(),
            None => self.call_source(|source| source.connection().describe_tables(&names))?,
        };
        Ok(tables.iter().map(|table| Some(rename_table(table.as_ref()?, &self.name))).collect())
    }
}
