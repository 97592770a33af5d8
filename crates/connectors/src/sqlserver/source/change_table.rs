//! Builds the query for one CDC change table, and converts its rows to changes.
//!
//! Invariant: the changes of one transaction reach the sink in an order that gives the table's final state.

use std::collections::HashMap;

use nightload_core::connector::{CapturedTable, ChangeSink};
use nightload_core::model::{Cell, Change, Column, Row, RowWriter, Type};
use nightload_core::sql::{Dialect, join_and, join_or};
use nightload_core::{Error, Result};

use super::instance::Instance;
use super::metadata::CaptureMetadata;
use super::position::Lsn;
use crate::sqlserver::client::types::NativeType;
use crate::sqlserver::client::{SqlServerDialect, quote_text, render_encoded_value};

const DELETE: u8 = 1;
const INSERT: u8 = 2;
const BEFORE: u8 = 3;
const AFTER: u8 = 4;
/// The commit, the operation, the sequence value and the update mask come before the captured table's columns.
const METADATA_COLUMN_COUNT: usize = 4;
const MAX_DEFERRED_BYTES: usize = 32 << 20;

pub struct ChangeTable<'a> {
    pub captured_table: &'a CapturedTable,
    pub instance: &'a Instance,
    /// The query's columns, and the indexes of the key among them.
    pub columns: Vec<Column>,
    pub key: Vec<usize>,
    table_index: usize,
    query: String,
    column_captures: Vec<ColumnCapture>,
    sends_complete_rows: bool,
    row: Vec<u8>,
    /// The row that the previous change deleted or was about to update, its operation and its sequence value.
    old: Vec<u8>,
    previous: (u8, Option<Lsn>),
    deferred_inserts: DeferredInserts,
}

#[derive(Clone, Copy, PartialEq)]
enum ColumnCapture {
    Plain,
    /// May be NULL in an update that does not touch it. With its ordinal in the mask.
    Omissible(usize),
    /// The instance is older than the column, which is filled in by a reload of the table.
    Missing,
}

impl<'a> ChangeTable<'a> {
    /// `table_index` identifies `captured_table` to the sink.
    pub fn new(
        metadata: &CaptureMetadata,
        instance: &'a Instance,
        captured_table: &'a CapturedTable,
        table_index: usize,
    ) -> Result<Self> {
        let (column_captures, values) = plan_columns(metadata, instance, captured_table)?;
        let identity = captured_table.list_identity();

        let (sequence, order) = if instance.has_command_id {
            ("CASE WHEN c.[__$command_id] IS NULL THEN c.[__$seqval] END", "c.[__$command_id], ")
        } else {
            ("c.[__$seqval]", "")
        };
        let mask = if column_captures.iter().any(|capture| matches!(capture, ColumnCapture::Omissible(_))) {
            format!("CASE WHEN c.[__$operation] = {AFTER} THEN c.[__$update_mask] END")
        } else {
            "NULL".to_owned()
        };
        // The row before an update matters only if the key changed. The mask may miss a change between values that
        // compare as equal.
        let key_columns = || identity.iter().map(|index| &captured_table.columns[*index]);
        let key_names: Vec<_> = key_columns().map(|column| column.name.as_str()).collect();
        // Rows may share a key that no index enforces, and then only their old values tell them apart.
        let sends_complete_rows = !captured_table.table.enforces_unique(&key_names)
            && !column_captures.contains(&ColumnCapture::Missing)
            && captured_table
                .columns
                .iter()
                .all(|column| !column.computed && !NativeType::from_column(column).is_legacy());
        let key_changed = join_or(key_columns().map(|column| match instance.get_ordinal(column) {
            Some(ordinal) if !column.computed && column.has_unique_representation() && !sends_complete_rows => {
                render_is_changed(ordinal)
            }
            _ => "1 = 1".to_owned(),
        }));
        let query = format!(
            "{}\nSELECT TOP (@rows) c.[__$start_lsn], c.[__$operation], {sequence}, {mask}, {}\n{}\n\
             ORDER BY c.[__$start_lsn], {order}c.[__$seqval], c.[__$operation]",
            metadata.isolation_statement,
            values.join(", "),
            render_page_rows(instance, &key_changed),
        );
        let leading =
            [Type::Bytes(None), Type::Int16, Type::Bytes(None), Type::Bytes(None)].map(|ty| Column::new("", ty));
        Ok(Self {
            captured_table,
            instance,
            columns: [&leading, captured_table.columns.as_slice()].concat(),
            key: captured_table.key.iter().map(|index| index + METADATA_COLUMN_COUNT).collect(),
            table_index,
            query: quote_text(&query),
            column_captures,
            sends_complete_rows,
            row: Vec::new(),
            old: Vec::new(),
            previous: (0, None),
            deferred_inserts: DeferredInserts::default(),
        })
    }

    /// Parameters let the server keep one plan for each table.
    pub fn build_query(&self, rows: u64, after: Lsn, until: Lsn) -> String {
        let parameters = "@rows bigint, @after binary(10), @upto binary(10)";
        format!("EXEC sp_executesql {}, N'{parameters}', {rows}, {after}, {until};\n", self.query)
    }

    /// Takes the rows of one transaction, in the query's order.
    pub fn send_row(&mut self, logged: Row<'_>, sink: &mut dyn ChangeSink) -> Result<()> {
        let mut cells = logged.cells();
        let [_, Some(Cell::Value(&[_, operation])), Some(sequence), Some(mask)] =
            [(); METADATA_COLUMN_COUNT].map(|()| cells.next())
        else {
            return Err(self.build_order_error());
        };
        let sequence = if sequence == Cell::Null { None } else { Some(Lsn::from_cell(sequence)?) };
        let is_old = matches!(operation, DELETE | BEFORE);
        let mut out = RowWriter::reuse(if is_old { &mut self.old } else { &mut self.row }, self.column_captures.len());
        for (cell, capture) in cells.zip(&self.column_captures) {
            out.write_cell(match (capture, cell) {
                (ColumnCapture::Missing, _) if operation == AFTER => Cell::Unchanged,
                // A row with no key cannot be completed from the warehouse. Were a value missing, its hash would not
                // match.
                (ColumnCapture::Omissible(_), _) if self.captured_table.key.is_empty() => cell,
                (ColumnCapture::Omissible(ordinal), Cell::Null)
                    if operation == AFTER && !is_in_mask(mask, *ordinal) =>
                {
                    Cell::Unchanged
                }
                _ => cell,
            });
        }
        let previous = std::mem::replace(&mut self.previous, (operation, sequence));
        if (previous.0, operation) == (BEFORE, AFTER)
            && (self.sends_complete_rows || self.captured_table.key.is_empty())
        {
            self.complete_old_row(mask);
        }
        let (old, new) = (Row::new(&self.old), Row::new(&self.row));
        match (previous.0, operation) {
            (BEFORE, AFTER) if self.sends_complete_rows && !new.has_unchanged() => {
                sink.add_complete_change(self.table_index, Change::Update { old: Some(old), new })
            }
            (DELETE | INSERT | AFTER | 0, DELETE | INSERT) if self.sends_complete_rows => sink
                .add_complete_change(self.table_index, if is_old { Change::Delete(old) } else { Change::Insert(new) }),
            (BEFORE, DELETE | INSERT | BEFORE) => Err(self.build_order_error()),
            (_, BEFORE) => Ok(()),
            (_, DELETE) if self.deferred_inserts.cancel_insert(old, self.captured_table)? => Ok(()),
            (_, DELETE) => sink.write_change(self.table_index, Change::Delete(old)),
            (DELETE, INSERT)
                if sequence.is_some()
                    && previous.1 == sequence
                    && self.captured_table.key.iter().any(|index| old.cell(*index) != new.cell(*index)) =>
            {
                self.deferred_inserts.defer_insert(new, self.captured_table)
            }
            (_, INSERT) => sink.write_change(self.table_index, Change::Insert(new)),
            (before, AFTER) => {
                self.deferred_inserts.flush_inserts(self.table_index, sink)?;
                sink.write_change(self.table_index, Change::Update { old: (before == BEFORE).then_some(old), new })
            }
            _ => Err(self.build_order_error()),
        }
    }

    /// The row before an update lacks the large values that the update did not change.
    fn complete_old_row(&mut self, mask: Cell<'_>) {
        let partial = std::mem::take(&mut self.old);
        let mut out = RowWriter::append(&mut self.old, self.column_captures.len());
        let cells = Row::new(&partial).cells().zip(Row::new(&self.row).cells());
        for ((old, new), capture) in cells.zip(&self.column_captures) {
            let is_omitted = matches!(capture, ColumnCapture::Omissible(ordinal) if !is_in_mask(mask, *ordinal));
            out.write_cell(if is_omitted { new } else { old });
        }
    }

    /// Ends a transaction.
    pub fn end_transaction(&mut self, sink: &mut dyn ChangeSink) -> Result<()> {
        self.previous = (0, None);
        self.deferred_inserts.flush_inserts(self.table_index, sink)
    }

    fn build_order_error(&self) -> Error {
        Error::failed(format!("the change table of {} has operations in an order that cannot be", self.instance.name))
    }
}

/// The FROM and WHERE clauses of a page. `key_changed` selects the updates whose old row is needed.
fn render_page_rows(instance: &Instance, key_changed: &str) -> String {
    let rows = format!(
        "FROM {} AS c\nWHERE c.[__$start_lsn] > @after AND c.[__$start_lsn] <= @upto \
         AND (c.[__$operation] <> {BEFORE} OR {key_changed})",
        instance.render_change_table()
    );
    if instance.is_command_id_indexed || !instance.has_command_id {
        return rows;
    }
    // The index gives only the order of commits. Without this bound, each page would sort all remaining changes.
    let commits = format!("SELECT TOP (@rows) c.[__$start_lsn] AS lsn {rows} ORDER BY c.[__$start_lsn]");
    format!("{rows}\nAND c.[__$start_lsn] <= (SELECT MAX(lsn) FROM ({commits}) AS commits)")
}

/// Returns how `instance` captures each column of `captured_table`, and the SQL that selects it.
fn plan_columns(
    metadata: &CaptureMetadata,
    instance: &Instance,
    captured_table: &CapturedTable,
) -> Result<(Vec<ColumnCapture>, Vec<String>)> {
    let table_name = &captured_table.table.name;
    let identity = captured_table.list_identity();
    let mut captures = Vec::new();
    let mut values = Vec::new();
    for (column_index, column) in captured_table.columns.iter().enumerate() {
        let is_in_identity = identity.contains(&column_index);
        let (capture, value) = match (metadata.get_computed_definition(instance, column), instance.get_ordinal(column))
        {
            (Some(""), _) => {
                return Err(Error::setup(
                    format!("{table_name}: the login may not see how `{}` is computed", column.name),
                    format!("GRANT VIEW DEFINITION ON {} to it", SqlServerDialect.render_table_name(table_name)),
                ));
            }
            _ if !metadata.captures_column(instance, captured_table, column) => {
                (ColumnCapture::Missing, "NULL".to_owned())
            }
            (Some(definition), _) => {
                let inputs = metadata.list_input_columns(instance, captured_table, column);
                let mut value = render_computed_column(definition, &inputs, instance, captured_table);
                // Old rows lack their large values, and only their keys are needed.
                if !is_in_identity {
                    value = format!("CASE WHEN c.[__$operation] IN ({INSERT}, {AFTER}) THEN {value} END");
                }
                (ColumnCapture::Plain, render_encoded_value(&value, column))
            }
            // Rows that are older than a NOT NULL column do not store its default, and capture reads that as NULL.
            (None, Some(ordinal))
                if NativeType::from_column(column).is_large() || !column.nullable && !is_in_identity =>
            {
                (ColumnCapture::Omissible(ordinal), render_encoded_value(&render_change_column(column), column))
            }
            (None, _) => (ColumnCapture::Plain, render_encoded_value(&render_change_column(column), column)),
        };
        captures.push(capture);
        values.push(value);
    }
    Ok((captures, values))
}

/// Rows that an UPDATE moved to a new key, in a change table without `__$command_id`.
///
/// There each move is a delete and an insert, so `SET id = id + 1` shows key 2 being inserted before the row that had
/// it is deleted. Inserts therefore wait until the transaction ends or updates a row in place. A delete of the very
/// same values cancels one: either it undid that insert, or the key holds what it held before.
#[derive(Default)]
struct DeferredInserts {
    rows: HashMap<Vec<u8>, Vec<Vec<u8>>>,
    bytes: usize,
}

impl DeferredInserts {
    fn defer_insert(&mut self, row: Row<'_>, captured_table: &CapturedTable) -> Result<()> {
        self.rows.entry(build_match_key(row, captured_table)).or_default().push(row.bytes().to_vec());
        self.bytes += row.bytes().len() * 2 + 200;
        if self.bytes > MAX_DEFERRED_BYTES { Err(build_order_gap(captured_table)) } else { Ok(()) }
    }

    fn cancel_insert(&mut self, row: Row<'_>, captured_table: &CapturedTable) -> Result<bool> {
        let found = !self.rows.is_empty()
            && self.rows.get_mut(&build_match_key(row, captured_table)).and_then(Vec::pop).is_some();
        // A deleted row does not show these columns, so it may be another row after all.
        if found && captured_table.columns.iter().any(|column| NativeType::from_column(column).is_legacy()) {
            return Err(build_order_gap(captured_table));
        }
        Ok(found)
    }

    fn flush_inserts(&mut self, index: usize, sink: &mut dyn ChangeSink) -> Result<()> {
        if std::mem::take(&mut self.bytes) == 0 {
            return Ok(());
        }
        let mut rows: Vec<_> = std::mem::take(&mut self.rows).into_values().flatten().collect();
        rows.sort_unstable();
        rows.iter().try_for_each(|row| sink.write_change(index, Change::Insert(Row::new(row))))
    }
}

/// The cells that an inserted and a deleted row both have.
fn build_match_key(row: Row<'_>, captured_table: &CapturedTable) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut out = RowWriter::append(&mut bytes, captured_table.columns.len());
    for (index, (cell, column)) in row.cells().zip(&captured_table.columns).enumerate() {
        let is_absent = column.computed && NativeType::from_column(column) != NativeType::RowVersion
            || NativeType::from_column(column).is_legacy();
        out.write_cell(if cell == Cell::Unchanged || is_absent && !captured_table.key.contains(&index) {
            Cell::Null
        } else {
            cell
        });
    }
    bytes
}

fn build_order_gap(captured_table: &CapturedTable) -> Error {
    let table = &captured_table.table.name;
    let cause = "one transaction changed keys in an order that the change table cannot tell without KB3030352";
    Error::gap([table.clone()], format!("{table}: {cause}"))
}

fn render_change_column(column: &Column) -> String {
    format!("c.{}", SqlServerDialect.quote_identifier(&column.name))
}

/// A change table has NULL for a computed column, so its expression is evaluated over the change row. A large input
/// that an update left out is taken from the table.
fn render_computed_column(
    definition: &str,
    inputs: &[&Column],
    instance: &Instance,
    captured_table: &CapturedTable,
) -> String {
    let key = || captured_table.key.iter().map(|index| &captured_table.columns[*index]);
    let same_row = join_and(key().map(|column| {
        format!("live.{} = {}", SqlServerDialect.quote_identifier(&column.name), render_change_column(column))
    }));
    let may_lack =
        |input: &&&Column| NativeType::from_column(input).is_large() && !NativeType::from_column(input).is_legacy();
    let filled = inputs.iter().filter(may_lack).filter_map(|input| {
        let name = SqlServerDialect.quote_identifier(&input.name);
        let value = render_change_column(input);
        let table = SqlServerDialect.render_table_name(&captured_table.table.name);
        Some(format!(
            "CASE WHEN c.[__$operation] = {AFTER} AND {value} IS NULL AND NOT {} \
             THEN (SELECT live.{name} FROM {table} AS live WHERE {same_row}) ELSE {value} END AS {name}",
            render_is_changed(instance.get_ordinal(input)?)
        ))
    });
    match filled.collect::<Vec<_>>().join(", ") {
        filled if filled.is_empty() || captured_table.key.is_empty() || key().any(|column| column.computed) => {
            definition.to_owned()
        }
        filled => format!("(SELECT {definition} FROM (SELECT {filled}) AS filled)"),
    }
}

/// A column's byte in the update mask, counted from the end, and its bit.
fn locate_mask_bit(ordinal: usize) -> (usize, u8) {
    (ordinal.saturating_sub(1) / 8, 1 << (ordinal.saturating_sub(1) % 8))
}

fn is_in_mask(mask: Cell<'_>, ordinal: usize) -> bool {
    let (offset_from_end, bit) = locate_mask_bit(ordinal);
    matches!(mask, Cell::Value(mask) if mask.iter().nth_back(offset_from_end).is_some_and(|byte| byte & bit != 0))
}

fn render_is_changed(ordinal: usize) -> String {
    let (offset_from_end, bit) = locate_mask_bit(ordinal);
    format!(
        "(CAST(SUBSTRING(c.[__$update_mask], DATALENGTH(c.[__$update_mask]) - {offset_from_end}, 1) AS int) & {bit}) <> 0"
    )
}
