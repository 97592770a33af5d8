//! How one target's rows are projected from logged rows, and identified.
//!
//! Invariant: two keys have the same encoding exactly if the source considers them equal.

use nightload_core::Result;
use nightload_core::model::{Cell, Column, KeyGuard, Normalizer, Row, RowWriter, TableName, Value};
use xxhash_rust::xxh3::xxh3_128;

#[derive(Debug, Clone)]
pub struct CompactionOptions {
    pub source: TableName,
    pub columns: Vec<Column>,
    /// The index of each column in a logged row; `None` if a logged row has exactly `columns`.
    pub projection: Option<Vec<usize>>,
    pub normalizer: Normalizer,
    pub guards: Vec<KeyGuard>,
    /// Indexes in `columns`.
    pub key: Vec<usize>,
    /// Like `key`, with the original of each normalized column.
    pub natural_key: Vec<usize>,
    /// The last column is a hash of the others, and is the key.
    pub is_keyless: bool,
    /// There is a net change for each key and source transaction, not only for each key.
    pub keeps_versions: bool,
    /// For each column, whether a change to it opens a version.
    pub tracked_columns: Vec<bool>,
    pub ignores_deletes: bool,
    /// The source does not keep the key unique after every write, so the compactor checks for duplicates.
    pub has_weak_key: bool,
}

impl CompactionOptions {
    /// Projects a logged row to `columns`, using `buffer` if they differ.
    #[inline]
    pub fn project_row<'r>(&self, row: Row<'r>, buffer: &'r mut Vec<u8>) -> Row<'r> {
        let Some(picks) = &self.projection else { return row };
        let mut writer = RowWriter::reuse(buffer, picks.len() + self.normalizer.count_columns());
        // Cells can only be read in order, so the iterator restarts only for an index that lies behind it.
        let mut cells = row.cells();
        let mut next_index = 0;
        for index in picks {
            if *index < next_index {
                cells = row.cells();
                next_index = 0;
            }
            writer.write_cell(cells.nth(index - next_index).unwrap_or(Cell::Null));
            next_index = index + 1;
        }
        self.normalizer.write_cells(|index| row.cell(picks[index]), &mut writer);
        if self.is_keyless { append_row_hash(buffer, picks.len()) } else { Row::new(buffer) }
    }

    /// Replaces `output` with the encoded key of the projected `row`.
    #[inline]
    pub fn encode_key(&self, row: Row<'_>, output: &mut Vec<u8>) -> Result<()> {
        write_key(row, &self.columns, &self.key, output).map_err(|error| error.add_context(&self.source))
    }
}

/// Replaces `output` with bytes that are the same for equal keys. `key` has indexes in `columns`.
#[inline]
pub fn write_key(row: Row<'_>, columns: &[Column], key: &[usize], output: &mut Vec<u8>) -> Result<()> {
    output.clear();
    for index in key {
        let column = &columns[*index];
        column.write_key(Value::decode(row.cell(*index), column)?, output);
    }
    Ok(())
}

/// The hash of a row in the source's types, which is its key in a table that has none.
pub fn compute_row_hash(row: Row<'_>) -> [u8; 16] {
    xxh3_128(row.bytes()).to_be_bytes()
}

/// Appends to the row that `buffer` holds a hash of its first `source_count` cells. The others are normalized.
fn append_row_hash(buffer: &mut Vec<u8>, source_count: usize) -> Row<'_> {
    let bytes = std::mem::take(buffer);
    let row = Row::new(&bytes);
    let mut source_writer = RowWriter::reuse(buffer, source_count);
    row.cells().take(source_count).for_each(|cell| source_writer.write_cell(cell));
    let hash = compute_row_hash(source_writer.finish());
    let mut writer = RowWriter::reuse(buffer, row.cells().count() + 1);
    writer.write_cells(row);
    writer.write_cell(Cell::Value(&hash));
    writer.finish()
}
