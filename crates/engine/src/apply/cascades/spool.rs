//! A sequence of changes to link rows, which moves to a temporary file when it outgrows a fixed amount of memory.

use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};

use nightload_core::Result;
use nightload_core::model::Row;
use tempfile::SpooledTempFile;

const MAX_MEMORY_BYTES: usize = 1 << 20;

/// An insert has no `old`, a delete has no `new`, and a truncate has neither. An absent row is empty.
#[derive(Default)]
pub struct SpooledChange {
    pub table_index: usize,
    /// Counts from 1 the updates and deletes of the table that has caused it. 0 if it causes no cascade.
    pub trigger_number: u64,
    old: Vec<u8>,
    new: Vec<u8>,
}

impl SpooledChange {
    pub fn get_rows(&self) -> [Option<Row<'_>>; 2] {
        [&self.old, &self.new].map(|bytes| (!bytes.is_empty()).then(|| Row::new(bytes)))
    }
}

pub struct SpoolWriter(BufWriter<SpooledTempFile>);

pub struct SpoolReader(BufReader<SpooledTempFile>);

impl Default for SpoolWriter {
    fn default() -> Self {
        Self(BufWriter::new(SpooledTempFile::new(MAX_MEMORY_BYTES)))
    }
}

impl SpoolWriter {
    pub fn write_change(&mut self, table_index: usize, trigger_number: u64, rows: [Option<Row<'_>>; 2]) -> Result<()> {
        let [old, new] = rows.map(|row| row.map(Row::bytes).unwrap_or_default());
        let header = [table_index as u64, trigger_number, old.len() as u64, new.len() as u64].map(u64::to_le_bytes);
        [header.as_flattened(), old, new].iter().try_for_each(|bytes| Ok(self.0.write_all(bytes)?))
    }

    pub fn into_reader(self) -> Result<SpoolReader> {
        let mut reader = SpoolReader(BufReader::new(self.0.into_inner().map_err(|error| error.into_error())?));
        reader.rewind()?;
        Ok(reader)
    }
}

impl SpoolReader {
    pub fn rewind(&mut self) -> Result<()> {
        Ok(self.0.rewind()?)
    }

    /// Returns false at the end, and otherwise overwrites `change`.
    pub fn read_change(&mut self, change: &mut SpooledChange) -> Result<bool> {
        if self.0.fill_buf()?.is_empty() {
            return Ok(false);
        }
        let mut header = [[0; 8]; 4];
        self.0.read_exact(header.as_flattened_mut())?;
        let [table_index, trigger_number, old_length, new_length] = header.map(u64::from_le_bytes);
        (change.table_index, change.trigger_number) = (table_index as usize, trigger_number);
        for (bytes, length) in [(&mut change.old, old_length), (&mut change.new, new_length)] {
            bytes.resize(length as usize, 0);
            self.0.read_exact(bytes)?;
        }
        Ok(true)
    }

    /// Visits every change from the start.
    pub fn visit_changes(&mut self, mut visit: impl FnMut(&SpooledChange) -> Result<()>) -> Result<()> {
        self.rewind()?;
        let mut change = SpooledChange::default();
        while self.read_change(&mut change)? {
            nightload_core::cancellation::check_cancellation()?;
            visit(&change)?;
        }
        Ok(())
    }
}
