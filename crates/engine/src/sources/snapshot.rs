//! The snapshots of several sources as one, whose readers send each scan to the source of its table.
//!
//! Invariant: the merged snapshot is exact only if that of each source is.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use nightload_core::connector::{CapturedTable, ChangeSink, Connection, RowSink, Snapshot};
use nightload_core::model::{Change, Column, DateTimeValue, Position, Table, TableName};
use nightload_core::sql::{Dialect, Query, Relation, Select};
use nightload_core::{Error, Result};

use super::build_unknown_source_error;
use super::member::{Member, attribute_error, select_captured_tables, select_tables};
use super::merged_source::{MergedSource, build_ambiguous_source_error};
use super::position::SourcePositions;

/// The dialects of the available sources.
#[derive(Clone)]
pub(super) struct SourceDialects {
    pub first: &'static dyn Dialect,
    by_source: BTreeMap<String, &'static dyn Dialect>,
}

impl SourceDialects {
    /// Fails with the first outage if no member is available.
    pub fn new(members: &mut [Member]) -> Result<Self> {
        let mut by_source = BTreeMap::new();
        let mut first_outage = None;
        for member in members {
            match member.get_source().map(|source| source.connection().dialect()) {
                Ok(dialect) => drop(by_source.insert(member.name.clone(), dialect)),
                Err(outage) => first_outage = first_outage.or(Some(outage)),
            }
        }
        match by_source.values().next().copied() {
            Some(first) => Ok(Self { first, by_source }),
            None => Err(first_outage.unwrap_or_else(|| build_unknown_source_error(""))),
        }
    }

    pub fn get_dialect(&self, table: &TableName) -> &'static dyn Dialect {
        self.by_source.get(&table.source_name).copied().unwrap_or(self.first)
    }
}

/// The source that `query` reads, and the query for its connector.
pub(super) fn route_scan(query: &Select) -> Result<(String, Select)> {
    let mut query = query.clone();
    let source_name = take_source_name(&mut query).ok_or_else(|| Error::failed("a scan names no source table"))?;
    Ok((source_name, query))
}

fn take_source_name(query: &mut Select) -> Option<String> {
    match &mut query.from.as_mut()?.relation {
        Relation::Table(table) => Some(std::mem::take(&mut table.source_name)),
        Relation::Subquery(subquery) => match &mut **subquery {
            Query::Select(select) => take_source_name(select),
            _ => None,
        },
        Relation::Native(chunk) => {
            let (source_name, own_chunk) =
                chunk.split_once(':').map(|(name, rest)| (name.to_owned(), rest.to_owned()))?;
            *chunk = own_chunk;
            Some(source_name)
        }
    }
}

/// An error of `sink` is none of the source's.
pub(super) fn scan_source(
    source_name: &str,
    connection: &mut dyn Connection,
    columns: &[Column],
    query: &Select,
    sink: &mut RowSink<'_>,
) -> Result<()> {
    let mut has_sink_failed = false;
    let result = connection.scan_rows(columns, query, &mut |row| sink(row).inspect_err(|_| has_sink_failed = true));
    result.map_err(|error| if has_sink_failed { error } else { attribute_error(source_name, error) })
}

impl MergedSource {
    /// One for each available source that has some of `tables`, with its name.
    pub(super) fn open_member_snapshots(
        &mut self,
        tables: &[&Table],
        reader_count: usize,
    ) -> Result<Vec<(String, Snapshot)>> {
        let mut snapshots = Vec::new();
        for member in self.list_available_members() {
            let own_tables = select_tables(&member.name, tables);
            if !own_tables.is_empty() {
                let snapshot =
                    member.call_source(|source| source.open_snapshot(&Vec::from_iter(&own_tables), reader_count))?;
                member.snapshot_position = snapshot.exact.as_ref().map(|end| end.position.clone());
                snapshots.push((member.name.clone(), snapshot));
            }
        }
        Ok(snapshots)
    }

    /// Moves `start` on to the last snapshot of each source where that was exact. An earlier change must not be replayed
    /// over its rows, since DDL or a gap may have changed them since without a trace in the log.
    pub(super) fn skip_to_snapshots(&mut self, start: &Position) -> Result<Position> {
        let mut starts = SourcePositions::parse(start)?;
        for (name, start) in &mut starts.sources {
            let member = self.get_member(name)?;
            if let Some(end) = member.snapshot_position.clone() {
                let reached = member
                    .call_change_log(&[], |log| log.read_changes(&[], &start.position, &end, &mut NoTableSink))?;
                start.position = reached;
            }
        }
        starts.to_position()
    }

    /// A snapshot whose `exact` is the end of each log in `captured_tables`. A source without exact snapshots is read
    /// as of any later time.
    pub(super) fn open_final_snapshot(
        &mut self,
        tables: &[&Table],
        captured_tables: &[CapturedTable],
    ) -> Result<Snapshot> {
        let mut snapshots = self.open_member_snapshots(tables, 1)?;
        let mut ends = Vec::new();
        for (name, snapshot) in &mut snapshots {
            let own_tables = select_captured_tables(name, captured_tables);
            let end = match snapshot.exact.take() {
                _ if own_tables.is_empty() => continue,
                Some(end) => end,
                None => self
                    .get_member(name)?
                    .call_change_log(&own_tables, |log| log.get_end_position(&own_tables, true))?,
            };
            ends.push((name.clone(), end));
        }
        Ok(Snapshot { exact: Some(self.merge_watermarks(ends)?), ..self.merge_snapshots(snapshots)? })
    }

    /// A source that has fewer readers than another shares them.
    pub(super) fn merge_snapshots(&mut self, snapshots: Vec<(String, Snapshot)>) -> Result<Snapshot> {
        let ends: Option<Vec<_>> =
            snapshots.iter().map(|(name, snapshot)| Some((name.clone(), snapshot.exact.clone()?))).collect();
        let reader_count = snapshots.iter().map(|(_, snapshot)| snapshot.readers.len()).max().unwrap_or(1);
        let mut readers =
            vec![MergedReader { connections: BTreeMap::new(), dialects: self.dialects.clone() }; reader_count];
        for (name, snapshot) in snapshots {
            let connections: Vec<_> = snapshot.readers.into_iter().map(|reader| Arc::new(Mutex::new(reader))).collect();
            for (reader, connection) in readers.iter_mut().zip(connections.iter().cycle()) {
                reader.connections.insert(name.clone(), connection.clone());
            }
        }
        Ok(Snapshot {
            readers: readers.into_iter().map(|reader| Box::new(reader) as Box<dyn Connection>).collect(),
            exact: ends.map(|ends| self.merge_watermarks(ends)).transpose()?,
        })
    }
}

/// The sink of a read of no tables, which only yields a position.
struct NoTableSink;

impl ChangeSink for NoTableSink {
    fn accepts_transaction(&self, _time: DateTimeValue) -> bool {
        true
    }

    fn begin_transaction(&mut self, _time: DateTimeValue) -> Result<()> {
        Ok(())
    }

    fn write_change(&mut self, table_index: usize, _change: Change<'_>) -> Result<()> {
        Err(Error::failed(format!("a read of no tables has a change to table {table_index}")))
    }

    fn end_transaction(&mut self, _get_position: &dyn Fn() -> Result<Position>, _is_pausing: bool) -> Result<()> {
        Ok(())
    }
}

/// It only scans. Catalogs are read through `Source::connection`.
#[derive(Clone)]
struct MergedReader {
    /// By the source's name.
    connections: BTreeMap<String, Arc<Mutex<Box<dyn Connection>>>>,
    dialects: SourceDialects,
}

impl Connection for MergedReader {
    fn dialect(&self) -> &'static dyn Dialect {
        self.dialects.first
    }

    fn get_table_dialect(&self, table: &TableName) -> &'static dyn Dialect {
        self.dialects.get_dialect(table)
    }

    fn get_default_schema(&mut self) -> Result<String> {
        Err(build_ambiguous_source_error("default schema"))
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        Err(build_ambiguous_source_error("catalog in a snapshot"))
    }

    fn describe_tables(&mut self, _names: &[TableName]) -> Result<Vec<Option<Table>>> {
        Err(build_ambiguous_source_error("catalog in a snapshot"))
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        let (source_name, from) = route_scan(from)?;
        let connection = self.connections.get(&source_name).ok_or_else(|| build_unknown_source_error(&source_name))?;
        let mut connection = connection.lock().unwrap_or_else(PoisonError::into_inner);
        scan_source(&source_name, &mut **connection, columns, &from, sink)
    }
}
