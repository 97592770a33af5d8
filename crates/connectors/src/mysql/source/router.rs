//! Turns the committed events of a transaction into calls of a `ChangeSink`.
//!
//! Invariant: an event that may have changed a captured table is either decoded in full or reported, never skipped.

use hashbrown::HashMap;
use nightload_core::connector::{CapturedTable, ChangeSink};
use nightload_core::model::{Change, DateTimeValue, TableName};
use nightload_core::{Error, Result};

use crate::mysql::binlog::event_type;
use crate::mysql::binlog::rows::{RowBuffers, RowLayout, RowsEvent, build_table_gap};
use crate::mysql::binlog::statement::{Effect, QueryEvent};
use crate::mysql::binlog::table_map::TableMap;
use crate::mysql::client::Mysql;

/// A table gets a new id whenever the server reopens it, so the cache of ids is emptied at this size.
const MAX_MAPPED_TABLES: usize = 10_000;

struct MappedTable<'a> {
    /// The event's body, which every transaction repeats.
    definition: Vec<u8>,
    /// With the index of the captured table; `None` if the table is not captured.
    layout: Option<(usize, RowLayout<'a>)>,
}

pub struct EventRouter<'a> {
    pub mysql: &'a mut Mysql,
    pub sink: &'a mut dyn ChangeSink,
    captured_tables: &'a [CapturedTable],
    /// By name, as `fold_name` returns it.
    table_indexes: HashMap<TableName, usize>,
    /// By table id.
    mapped_tables: HashMap<u64, MappedTable<'a>>,
    buffers: RowBuffers,
    /// The commit time of the current transaction, until the sink has been told of it.
    unannounced_time: Option<DateTimeValue>,
}

fn fold_name(mysql: &Mysql, name: &TableName) -> TableName {
    if !mysql.ignores_table_name_case {
        return name.clone();
    }
    TableName::new(name.schema.as_deref().unwrap_or_default().to_lowercase(), name.name.to_lowercase())
}

impl<'a> EventRouter<'a> {
    pub fn new(mysql: &'a mut Mysql, captured_tables: &'a [CapturedTable], sink: &'a mut dyn ChangeSink) -> Self {
        let names = captured_tables.iter().map(|captured| fold_name(mysql, &captured.table.name));
        Self {
            table_indexes: names.zip(0..).collect(),
            mysql,
            sink,
            captured_tables,
            mapped_tables: HashMap::new(),
            buffers: RowBuffers::default(),
            unannounced_time: None,
        }
    }

    pub fn has_no_tables(&self) -> bool {
        self.captured_tables.is_empty()
    }

    /// Returns whether the sink accepts a transaction that was committed at `time`.
    pub fn start_transaction(&mut self, time: DateTimeValue) -> bool {
        if self.mapped_tables.len() > MAX_MAPPED_TABLES {
            self.mapped_tables.clear();
        }
        self.unannounced_time = Some(time);
        self.sink.accepts_transaction(time)
    }

    fn announce_transaction(&mut self) -> Result<()> {
        self.unannounced_time.take().map_or(Ok(()), |time| self.sink.begin_transaction(time))
    }

    /// Fails with a gap for each captured table. The position stays usable, so a read of no table passes the cause.
    pub fn report_gap(&self, cause: &str) -> Result<()> {
        if self.has_no_tables() {
            return Ok(());
        }
        Err(Error::gap(self.captured_tables.iter().map(|captured| captured.table.name.clone()), cause))
    }

    pub fn reject_event(&self, event_type: u8) -> Result<()> {
        self.report_gap(&format!(
            "the binary log has an event of type {event_type} that cannot be read, and may change rows"
        ))
    }

    pub fn route_event(&mut self, event_type: u8, body: &[u8]) -> Result<()> {
        match event_type {
            _ if self.has_no_tables() => Ok(()),
            event_type::TABLE_MAP if let Some(map) = TableMap::parse(body) => self.map_table(&map, body),
            event_type::QUERY | event_type::COMPRESSED_QUERY
                if let Some(query) = QueryEvent::parse(event_type, body) =>
            {
                self.apply_statement(&query)
            }
            _ if let Some(event) = RowsEvent::parse(event_type, body) => self.send_rows(&event),
            _ => self.reject_event(event_type),
        }
    }

    fn find_table(&self, name: &TableName) -> Option<usize> {
        self.table_indexes.get(&fold_name(self.mysql, name)).copied()
    }

    fn map_table(&mut self, map: &TableMap<'_>, body: &[u8]) -> Result<()> {
        if self.mapped_tables.get(&map.table_id).is_some_and(|mapped| mapped.definition == body) {
            return Ok(());
        }
        let name = TableName::new(String::from_utf8_lossy(map.schema), String::from_utf8_lossy(map.table));
        let mut layout = None;
        if let Some(index) = self.find_table(&name) {
            let captured_table = &self.captured_tables[index];
            let columns = map.parse_columns(self.mysql.flavor).ok_or_else(|| {
                build_table_gap(captured_table, "a change was logged with a column type that cannot be read")
            })?;
            layout = Some((index, RowLayout::new(captured_table, &columns, |id| self.mysql.get_charset(id))?));
        }
        self.mapped_tables.insert(map.table_id, MappedTable { definition: body.to_vec(), layout });
        Ok(())
    }

    fn send_rows(&mut self, event: &RowsEvent<'_>) -> Result<()> {
        let (table_index, layout) = match self.mapped_tables.get(&event.table_id) {
            Some(MappedTable { layout: Some((table_index, layout)), .. }) => (*table_index, layout),
            Some(_) => return Ok(()),
            // The server ends some statements with such an event.
            None if event.is_empty() => return Ok(()),
            None => return self.report_gap("the binary log has rows of a table that it has not described"),
        };
        if let Some(time) = self.unannounced_time.take() {
            self.sink.begin_transaction(time)?;
        }
        self.sink.set_cascading(event.has_unlogged_cascades);
        layout.decode_changes(event, &mut self.buffers, |change| self.sink.add_complete_change(table_index, change))
    }

    fn apply_statement(&mut self, query: &QueryEvent<'_>) -> Result<()> {
        let effect = query.parse_effect();
        if effect != Effect::None && query.has_undecoded_text() {
            let has_wide_name = |index: &usize| !self.captured_tables[*index].table.name.to_string().is_ascii();
            self.mark_rewritten((0..self.captured_tables.len()).filter(has_wide_name).collect())?;
        }
        match effect {
            Effect::None => Ok(()),
            Effect::Truncate(name) => {
                let Some(index) = self.find_table(&name) else { return Ok(()) };
                self.announce_transaction()?;
                self.sink.write_change(index, Change::Truncate)
            }
            Effect::Rewrite(names) => self.mark_rewritten(names.iter().filter_map(|name| self.find_table(name)).collect()),
            Effect::DropTables(names) => self.report_drop(names.iter().filter_map(|name| self.find_table(name)).collect()),
            Effect::DropDatabase(schema) => {
                let schema = fold_name(self.mysql, &TableName::new(schema, "")).schema;
                let tables = self.table_indexes.iter().filter(|(name, _)| name.schema == schema);
                self.report_drop(tables.map(|(_, index)| *index).collect())
            }
            Effect::Unknown => self.report_gap(
                "a write was logged as a statement, since a session's binlog_format was not ROW, so its rows are unknown",
            ),
        }
    }

    fn mark_rewritten(&mut self, table_indexes: Vec<usize>) -> Result<()> {
        for index in table_indexes {
            self.announce_transaction()?;
            self.sink.mark_rewritten(index)?;
        }
        Ok(())
    }

    fn report_drop(&self, table_indexes: Vec<usize>) -> Result<()> {
        let names: Vec<_> = table_indexes.iter().map(|index| self.captured_tables[*index].table.name.clone()).collect();
        let causes: Vec<_> =
            names.iter().map(|name| format!("changes to {name} were lost: it was dropped and made again")).collect();
        if names.is_empty() { Ok(()) } else { Err(Error::gap(names, causes.join("\n"))) }
    }
}
