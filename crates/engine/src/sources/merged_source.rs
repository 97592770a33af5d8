//! The catalogs and tables of several sources, as one `Source`.
//!
//! Invariant: each call goes to the source that its table's name has. A question about one source that names no table
//! fails here, and is asked through `Sources`.

use jiff::tz::TimeZone;
use nightload_core::connector::{
    CaptureAdmin, CapturedTable, ChangeLog, Connection, ConsistentReader, CursorWatermark, RowSink, Snapshot, Source,
};
use nightload_core::model::{Column, DateTimeValue, Diagnostic, Position, Table, TableName};
use nightload_core::sql::{Dialect, Select};
use nightload_core::{Error, Result};

use super::build_unknown_source_error;
use super::member::{Member, rename_table, select_captured_tables, select_tables};
use super::position::SourcePositions;
use super::snapshot::{SourceDialects, route_scan, scan_source};

pub struct MergedSource {
    /// In the order of their names, which decides between commits that have the same time.
    pub(super) members: Vec<Member>,
    pub(super) dialects: SourceDialects,
}

pub(super) fn build_ambiguous_source_error(subject: &str) -> Error {
    Error::failed(format!("several sources have no common {subject}"))
}

impl MergedSource {
    pub(super) fn new(mut members: Vec<Member>) -> Result<Self> {
        members.sort_by(|left, right| left.name.cmp(&right.name));
        if let Some(outage) =
            members.iter().filter(|member| member.stored_tables.is_empty()).find_map(Member::get_outage)
        {
            return Err(outage.clone());
        }
        let dialects = SourceDialects::new(&mut members)?;
        Ok(Self { members, dialects })
    }

    pub(super) fn get_member(&mut self, name: &str) -> Result<&mut Member> {
        self.members.iter_mut().find(|member| member.name == name).ok_or_else(|| build_unknown_source_error(name))
    }

    pub(super) fn list_available_members(&mut self) -> impl Iterator<Item = &mut Member> {
        self.members.iter_mut().filter(|member| member.get_outage().is_none())
    }
}

impl Connection for MergedSource {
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
        Ok(self.members.iter_mut().map(Member::list_tables).collect::<Result<Vec<_>>>()?.concat())
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        let mut tables = vec![None; names.len()];
        for member in &mut self.members {
            let own_entries = names.iter().cloned().enumerate().filter(|(_, name)| name.source_name == member.name);
            let (indexes, own_names): (Vec<_>, Vec<_>) = own_entries.unzip();
            if own_names.is_empty() {
                continue;
            }
            for (index, table) in indexes.into_iter().zip(member.describe_tables(&own_names)?) {
                tables[index] = table;
            }
        }
        Ok(tables)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        let (source_name, from) = route_scan(from)?;
        scan_source(&source_name, self.get_member(&source_name)?.get_source()?.connection(), columns, &from, sink)
    }
}

impl Source for MergedSource {
    fn connection(&mut self) -> &mut dyn Connection {
        self
    }

    fn get_identity(&mut self) -> Result<String> {
        Err(build_ambiguous_source_error("identity"))
    }

    /// The earliest of the sources' clocks.
    fn get_current_time(&mut self) -> Result<DateTimeValue> {
        let times = self.list_available_members().map(|member| member.call_source(|source| source.get_current_time()));
        let earliest_time = times.collect::<Result<Vec<_>>>()?.into_iter().min();
        Ok(earliest_time.unwrap_or_else(DateTimeValue::now))
    }

    fn get_time_zone(&mut self) -> Result<Option<TimeZone>> {
        Err(build_ambiguous_source_error("time zone"))
    }

    fn check_prerequisites(&mut self, captured_tables: &[CapturedTable], tables: &[&Table]) -> Result<Vec<Diagnostic>> {
        let mut diagnostics = Vec::new();
        for member in self.list_available_members() {
            let own_captured = select_captured_tables(&member.name, captured_tables);
            let own_tables = select_tables(&member.name, tables);
            let found =
                member.call_source(|source| source.check_prerequisites(&own_captured, &Vec::from_iter(&own_tables)))?;
            diagnostics.extend(found.into_iter().map(|diagnostic| Diagnostic {
                text: format!("source {}: {}", member.name, diagnostic.text),
                table: diagnostic.table.as_ref().map(|table| table.with_source_name(&member.name)),
                ..diagnostic
            }));
        }
        Ok(diagnostics)
    }

    fn read_table_tokens(&mut self, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
        let mut tokens = Vec::new();
        for run in tables.chunk_by(|left, right| left.name.source_name == right.name.source_name) {
            let member = self.get_member(&run[0].name.source_name)?;
            let own_tables = select_tables(&member.name, run);
            tokens.extend(member.call_source(|source| source.read_table_tokens(&Vec::from_iter(&own_tables)))?);
        }
        Ok(tokens)
    }

    fn set_lock_timeout(&mut self, timeout: std::time::Duration) -> Result<()> {
        for member in self.list_available_members() {
            member.call_source(|source| source.set_lock_timeout(timeout))?;
        }
        Ok(())
    }

    fn open_snapshot(&mut self, tables: &[&Table], reader_count: usize) -> Result<Snapshot> {
        let snapshots = self.open_member_snapshots(tables, reader_count)?;
        self.merge_snapshots(snapshots)
    }

    /// Each source has its own moment, which suffices since no foreign key leaves its source.
    fn open_consistent_reader(&mut self, tables: &[&Table], start: &Position) -> Result<ConsistentReader> {
        let mut earliest = SourcePositions::parse(start)?;
        let (mut snapshots, mut latest) = (Vec::new(), Vec::new());
        for (name, own_start) in &mut earliest.sources {
            let own_tables = select_tables(name, tables);
            if !own_tables.is_empty() {
                let reader = self.get_member(name)?.call_source(|source| {
                    source.open_consistent_reader(&Vec::from_iter(&own_tables), &own_start.position)
                })?;
                own_start.position = reader.earliest;
                latest.push((name.clone(), reader.latest));
                snapshots.push((name.clone(), Snapshot { readers: vec![reader.connection], exact: None }));
            }
        }
        Ok(ConsistentReader {
            connection: self.merge_snapshots(snapshots)?.readers.remove(0),
            earliest: earliest.to_position()?,
            latest: SourcePositions::from_iter(latest).to_position()?,
        })
    }

    /// Each chunk starts with its source's name, for `route_scan`.
    fn split_table(&mut self, table: &Table, key: &[Column]) -> Result<Vec<String>> {
        let member = self.get_member(&table.name.source_name)?;
        let chunks = member.call_source(|source| source.split_table(&rename_table(table, ""), key))?;
        Ok(chunks.iter().map(|chunk| format!("{}:{chunk}", member.name)).collect())
    }

    fn get_cursor_watermark(&mut self, _cursor: &Column) -> Result<Option<CursorWatermark>> {
        Err(build_ambiguous_source_error("open transactions"))
    }

    fn change_log(&mut self) -> Option<&mut dyn ChangeLog> {
        Some(self)
    }

    /// Capture is administered for each source, through `Sources::call_source`.
    fn capture_admin(&mut self) -> Option<&mut dyn CaptureAdmin> {
        None
    }
}
