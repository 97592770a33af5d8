//! Rows as byte slices in shared buffers.
//!
//! A row is a 16-bit cell count, then a 32-bit length and the bytes of each cell, big-endian. Two negative lengths
//! stand for NULL and unchanged. Without unchanged cells this is a tuple of PostgreSQL's binary COPY.

const NULL: i32 = -1;
const UNCHANGED: i32 = -2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// The log left the value out because the write did not touch it.
    Unchanged,
    Value(&'a [u8]),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Row<'a>(&'a [u8]);

impl<'a> Row<'a> {
    /// `bytes` must be exactly one row.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn cells(self) -> Cells<'a> {
        Cells(self.0.get(2..).unwrap_or_default())
    }

    /// NULL past the end of the row.
    #[inline]
    pub fn cell(self, index: usize) -> Cell<'a> {
        self.cells().nth(index).unwrap_or(Cell::Null)
    }

    pub fn has_unchanged(self) -> bool {
        self.cells().any(|cell| cell == Cell::Unchanged)
    }
}

#[derive(Clone)]
pub struct Cells<'a>(&'a [u8]);

impl<'a> Iterator for Cells<'a> {
    type Item = Cell<'a>;

    #[inline]
    fn next(&mut self) -> Option<Cell<'a>> {
        let (length, rest) = self.0.split_first_chunk()?;
        let (cell, rest) = match i32::from_be_bytes(*length) {
            NULL => (Cell::Null, rest),
            UNCHANGED => (Cell::Unchanged, rest),
            length => rest.split_at_checked(length as usize).map(|(bytes, rest)| (Cell::Value(bytes), rest))?,
        };
        self.0 = rest;
        Some(cell)
    }
}

/// Appends one row to a buffer.
pub struct RowWriter<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
}

impl<'a> RowWriter<'a> {
    /// The caller then writes exactly `cells` cells.
    #[inline]
    pub fn append(out: &'a mut Vec<u8>, cells: usize) -> Self {
        let start = out.len();
        out.extend_from_slice(&(cells as u16).to_be_bytes());
        Self { out, start }
    }

    /// Like `append`, for a buffer that holds one row at a time.
    #[inline]
    pub fn reuse(out: &'a mut Vec<u8>, cells: usize) -> Self {
        out.clear();
        Self::append(out, cells)
    }

    #[inline]
    pub fn write_cell(&mut self, cell: Cell<'_>) {
        match cell {
            Cell::Null => self.out.extend_from_slice(&NULL.to_be_bytes()),
            Cell::Unchanged => self.out.extend_from_slice(&UNCHANGED.to_be_bytes()),
            Cell::Value(bytes) => {
                self.out.extend_from_slice(&(bytes.len() as i32).to_be_bytes());
                self.out.extend_from_slice(bytes);
            }
        }
    }

    /// Adds a cell whose bytes `write` appends.
    #[inline]
    pub fn write_cell_with<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.out.len();
        self.out.extend_from_slice(&[0; 4]);
        let result = write(self.out);
        let length = (self.out.len() - start - 4) as i32;
        self.out[start..start + 4].copy_from_slice(&length.to_be_bytes());
        result
    }

    /// Adds every cell of `row`.
    #[inline]
    pub fn write_cells(&mut self, row: Row<'_>) {
        self.out.extend_from_slice(row.cells().0);
    }

    pub fn finish(self) -> Row<'a> {
        Row(&self.out[self.start..])
    }
}

#[derive(Debug, Clone, Default)]
pub struct Rows {
    bytes: Vec<u8>,
    count: usize,
}

impl Rows {
    pub fn push(&mut self, row: Row<'_>) {
        self.bytes.extend_from_slice(row.0);
        self.count += 1;
    }

    /// Pushes each row that it is called with.
    pub fn collector<E>(&mut self) -> impl FnMut(Row<'_>) -> Result<(), E> {
        |row| {
            self.push(row);
            Ok(())
        }
    }

    pub fn start_row(&mut self, cells: usize) -> RowWriter<'_> {
        self.count += 1;
        RowWriter::append(&mut self.bytes, cells)
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.count = 0;
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = Row<'_>> + Send {
        let mut rest = self.bytes.as_slice();
        std::iter::from_fn(move || {
            let (count, body) = rest.split_first_chunk()?;
            let mut cells = Cells(body);
            cells.by_ref().take(u16::from_be_bytes(*count).into()).for_each(drop);
            let (row, after) = rest.split_at(rest.len() - cells.0.len());
            rest = after;
            Some(Row(row))
        })
    }
}
