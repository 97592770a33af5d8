//! Computes generated columns, which the log omits. Their expressions are immutable, so the server can evaluate them
//! again over the logged values, many rows at a time.
//!
//! Invariant: buffered changes are flushed, in order, before a transaction boundary reaches the inner sink.

use std::collections::HashMap;

use nightload_core::connector::{CapturedTable, ChangeSink, ReadLimit};
use nightload_core::model::{Cell, Change, Column, DateTimeValue, Position, Row, RowWriter, Rows, Type, Value};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};

use crate::postgres::client::{Postgres, PostgresDialect, build_oid_relation, render_encoded_value};

const BUFFER_BYTES: usize = 4 << 20;

/// Returns `captured_table` with the inputs of its generated columns appended.
pub fn add_input_columns(captured_table: &CapturedTable) -> CapturedTable {
    let is_missing = |input: &&Column| {
        !captured_table.columns.contains(input)
            && captured_table.columns.iter().any(|column| column.computed && may_read(column, input))
    };
    let mut extended = captured_table.clone();
    extended.columns.extend(captured_table.table.columns.iter().filter(is_missing).cloned());
    extended
}

fn find_input_indexes(table: &CapturedTable, column: &Column) -> Vec<usize> {
    let is_input = |index: &usize| column.computed && may_read(column, &table.columns[*index]);
    (0..table.columns.len()).filter(is_input).collect()
}

fn may_read(generated: &Column, input: &Column) -> bool {
    // Constants, casts and calls are single tokens, so that they never match a column name.
    let tokens = lazy_regex::regex!(r#"'(?:[^']|'')*'|(?:::)?(?:"(?:[^"]|"")*"|\w+)\(?"#);
    let expression = generated.default.as_deref().unwrap_or_default();
    let quoted = PostgresDialect.quote_identifier(&input.name);
    !input.computed
        && tokens.find_iter(expression).any(|token| token.as_str() == input.name || token.as_str() == quoted)
}

/// Explains why a generated column cannot be computed if the log omits an unchanged TOAST value.
pub fn find_toast_dependency(captured_table: &CapturedTable) -> Option<String> {
    captured_table.columns.iter().filter(|column| column.computed).find_map(|column| {
        let inputs: Vec<_> = captured_table.table.columns.iter().filter(|input| may_read(column, input)).collect();
        let can_be_large = |input: &&&Column| matches!(input.ty, Type::Text(_) | Type::Bytes(_) | Type::Other);
        let large = inputs.iter().find(can_be_large).filter(|_| inputs.len() > 1)?;
        Some(format!(
            "computes `{}` from `{}`, whose large values the log leaves out of updates",
            column.name, large.name
        ))
    })
}

/// Buffers changes, and forwards them with their generated values.
pub struct GeneratedColumnSink<'a> {
    postgres: &'a mut Postgres,
    captured_tables: &'a [CapturedTable],
    extended_tables: &'a [CapturedTable],
    /// For each column of each extended table, the indexes of its input columns.
    inputs: Vec<Vec<Vec<usize>>>,
    /// By table index and column name, for columns with a non-default collation.
    collations: HashMap<(usize, String), String>,
    sink: &'a mut dyn ChangeSink,
    buffer: EventBuffer,
}

#[derive(Default)]
struct EventBuffer {
    events: Vec<Event>,
    bytes: usize,
}

enum Event {
    Begin(DateTimeValue),
    Change { table_index: usize, is_insert: bool, old: Option<Vec<u8>>, new: Option<Vec<u8>> },
}

impl<'a> GeneratedColumnSink<'a> {
    /// `extended_tables` is as made by [`add_input_columns`].
    pub fn new(
        postgres: &'a mut Postgres,
        captured_tables: &'a [CapturedTable],
        extended_tables: &'a [CapturedTable],
        sink: &'a mut dyn ChangeSink,
    ) -> Result<Self> {
        let mut inputs = Vec::new();
        for table in extended_tables {
            inputs.push(table.columns.iter().map(|column| find_input_indexes(table, column)).collect());
        }
        let collated = postgres.query(&format!(
            "SELECT ordinal - 1, attname, attcollation::regcollation FROM {} JOIN pg_attribute ON attrelid = requested.oid
             WHERE attcollation NOT IN (0, 'default'::regcollation)",
            build_oid_relation(captured_tables.iter().map(|captured_table| &captured_table.table.name))
        ))?;
        let mut collations = HashMap::new();
        for row in collated {
            collations.insert((row.parse(0)?, row.get_text(1).to_owned()), row.get_text(2).to_owned());
        }
        Ok(Self {
            postgres,
            captured_tables,
            extended_tables,
            inputs,
            collations,
            sink,
            buffer: EventBuffer::default(),
        })
    }

    pub fn flush(&mut self) -> Result<()> {
        let events = std::mem::take(&mut self.buffer).events;
        let mut computed_rows = Vec::new();
        for table_index in 0..self.captured_tables.len() {
            computed_rows.push(self.compute_values(table_index, &events)?);
        }
        let mut computed_rows: Vec<_> = computed_rows.iter().map(Rows::iter).collect();
        let mut row_buffer = Vec::new();
        for event in &events {
            match event {
                Event::Begin(time) => self.sink.begin_transaction(*time)?,
                Event::Change { table_index, is_insert, old, new } => {
                    let table = &self.captured_tables[*table_index];
                    let inputs = &self.inputs[*table_index];
                    let new = match new {
                        Some(new) => {
                            let computed = computed_rows[*table_index].next();
                            Some(merge_row(table, inputs, Row::new(new), computed, &mut row_buffer)?)
                        }
                        None => None,
                    };
                    let change = match (old.as_deref().map(Row::new), new) {
                        (_, Some(new)) if *is_insert => Change::Insert(new),
                        (old, Some(new)) => Change::Update { old, new },
                        (Some(old), None) => Change::Delete(old),
                        (None, None) => Change::Truncate,
                    };
                    self.sink.write_change(*table_index, change)?;
                }
            }
        }
        Ok(())
    }

    /// Returns one row of generated values for each new row of the table `table_index` in `events`.
    fn compute_values(&mut self, table_index: usize, events: &[Event]) -> Result<Rows> {
        let table = &self.extended_tables[table_index];
        let mut rows = Rows::default();
        if !table.columns.iter().any(|column| column.computed) {
            return Ok(rows);
        }
        let is_input = |index: &usize| self.inputs[table_index].iter().flatten().any(|input| input == index);
        let input_indexes: Vec<_> = (0..table.columns.len()).filter(is_input).collect();
        let mut tuples = Vec::new();
        for event in events {
            let Event::Change { table_index: changed_index, new: Some(new), .. } = event else { continue };
            if *changed_index != table_index {
                continue;
            }
            let mut values = vec![tuples.len().to_string()];
            for &index in &input_indexes {
                let column = &table.columns[index];
                let value = Value::decode(Row::new(new).cell(index), column)?;
                values.push(PostgresDialect.render_literal(value, column)?);
            }
            tuples.push(format!("({})", values.join(", ")));
        }
        if !tuples.is_empty() {
            let query = self.build_query(table_index, &input_indexes, &tuples);
            let result = self.postgres.copy_out(&query, &mut rows.collector());
            result.map_err(|error| error.add_context(&table.table.name))?;
        }
        Ok(rows)
    }

    /// Each of `tuples` has a row number, and then the values of the columns `input_indexes`.
    fn build_query(&self, table_index: usize, input_indexes: &[usize], tuples: &[String]) -> String {
        let columns = &self.extended_tables[table_index].columns;
        let mut names = vec!["nightload_row"];
        names.extend(input_indexes.iter().map(|index| columns[*index].name.as_str()));
        let collated = join_list(&names, |name| match self.collations.get(&(table_index, name.to_string())) {
            Some(collation) => format!("{0} COLLATE {collation} AS {0}", PostgresDialect.quote_identifier(name)),
            None => PostgresDialect.quote_identifier(name),
        });
        let names = join_list(names, |name| PostgresDialect.quote_identifier(name));
        let values = join_list(columns.iter().filter(|column| column.computed), |column| {
            let expression = column.default.as_deref().unwrap_or("NULL");
            render_encoded_value(&format!("CAST({expression} AS {})", column.native), column)
        });
        format!(
            "SELECT {values} FROM (SELECT {collated} FROM (VALUES {}) AS logged ({names})) AS t ORDER BY nightload_row",
            tuples.join(", ")
        )
    }
}

fn merge_row<'r>(
    captured_table: &CapturedTable,
    inputs: &[Vec<usize>],
    logged: Row<'_>,
    computed: Option<Row<'_>>,
    buffer: &'r mut Vec<u8>,
) -> Result<Row<'r>> {
    let mut computed = computed.into_iter().flat_map(Row::cells);
    let mut out = RowWriter::reuse(buffer, captured_table.columns.len());
    for ((cell, column), inputs) in logged.cells().zip(&captured_table.columns).zip(inputs) {
        let cell = if column.computed { computed.next().unwrap_or(Cell::Null) } else { cell };
        out.write_cell(match inputs.iter().filter(|index| logged.cell(**index) == Cell::Unchanged).count() {
            0 => cell,
            unchanged if unchanged == inputs.len() => Cell::Unchanged,
            // The table has only the current value, which may differ from the one at this change.
            _ => {
                let name = &captured_table.table.name;
                let cause = format!("{name}: `{}` is computed from a large value that the log left out", column.name);
                let full = format!("ALTER TABLE {} REPLICA IDENTITY FULL;", PostgresDialect.render_table_name(name));
                return Err(Error::gap([name.clone()], cause).remedy(format!("{full} then run `nightload reload`")));
            }
        });
    }
    Ok(out.finish())
}

impl ChangeSink for GeneratedColumnSink<'_> {
    fn accepts_transaction(&self, time: DateTimeValue) -> bool {
        self.sink.accepts_transaction(time)
    }

    fn get_read_limit(&self) -> ReadLimit {
        self.sink.get_read_limit()
    }

    fn prefers_low_latency(&self) -> bool {
        self.sink.prefers_low_latency()
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        self.buffer.events.push(Event::Begin(time));
        Ok(())
    }

    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let (old, new) = match change {
            Change::Insert(new) => (None, Some(new)),
            Change::Update { old, new } => (old, Some(new)),
            Change::Delete(old) => (Some(old), None),
            Change::Truncate => (None, None),
        };
        let [old, new] = [old, new].map(|row| row.map(|row| row.bytes().to_vec()));
        self.buffer.bytes += size_of::<Event>() + old.iter().chain(&new).map(Vec::len).sum::<usize>();
        self.buffer.events.push(Event::Change {
            table_index,
            is_insert: matches!(change, Change::Insert(_)),
            old,
            new,
        });
        if self.buffer.bytes > 2 * BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn end_transaction(&mut self, position: &dyn Fn() -> Result<Position>, is_pausing: bool) -> Result<()> {
        if is_pausing || self.buffer.bytes > BUFFER_BYTES {
            self.flush()?;
            self.sink.end_transaction(position, is_pausing)?;
        }
        Ok(())
    }
}
