//! Merges all change tables into one log, in commit order.
//!
//! Each table is fetched in pages of whole transactions, the first pages of all tables in one round trip. A transaction
//! that exceeds a page is streamed when it is next in order.
//!
//! Invariant: rows are used only if the table's low-water mark is still before them after they were read. Cleanup
//! raises that mark before it deletes, so they are complete.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::ops::Range;

use nightload_core::connector::{CapturedTable, ChangeSink};
use nightload_core::model::{CaptureMethod, Row};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::change_table::ChangeTable;
use super::commit_times::{CommitTimes, ServerClock};
use super::metadata::CaptureMetadata;
use super::position::{Lsn, SqlServerPosition};
use crate::sqlserver::client::Client;
use crate::sqlserver::client::types::NativeType;

/// For the pages of all tables together, and for one.
const BUFFER_BYTES: usize = 32 << 20;
const PAGE_BYTES: usize = 16 << 20;
/// Of a table's first page, without and with large columns. Later pages follow the size of its rows.
const FIRST_PAGE_ROW_COUNTS: [u64; 2] = [1000, 16];

struct Cursor<'a> {
    table: ChangeTable<'a>,
    /// The commits that are still to be fetched.
    after: Lsn,
    until: Lsn,
    bytes: Vec<u8>,
    rows: VecDeque<(Lsn, Range<usize>)>,
    /// The next commit, if it did not fit a page.
    oversized: Option<Lsn>,
    page_rows: u64,
}

impl Cursor<'_> {
    fn peek_commit(&self) -> Option<Lsn> {
        self.rows.front().map(|(commit, _)| *commit).or(self.oversized)
    }

    fn next_row(&self, client: &mut Client, row: &mut Vec<u8>) -> Result<bool> {
        let table = &self.table;
        client
            .next_row(&table.columns, &table.key, row)
            .map_err(|error| error.add_context(&table.captured_table.table.name))
    }

    fn receive_page(&mut self, client: &mut Client, max_bytes: usize) -> Result<()> {
        let mut row = Vec::new();
        self.bytes.clear();
        while self.bytes.len() < max_bytes && self.next_row(client, &mut row)? {
            self.rows
                .push_back((Lsn::from_cell(Row::new(&row).cell(0))?, self.bytes.len()..self.bytes.len() + row.len()));
            self.bytes.extend_from_slice(&row);
        }
        let is_full = self.bytes.len() >= max_bytes || self.rows.len() as u64 >= self.page_rows;
        let Some(last) = self.rows.back().map(|(commit, _)| *commit).filter(|_| is_full) else {
            self.after = self.until;
            return Ok(());
        };
        let fitting_row_count = max_bytes * 7 / 8 * self.rows.len() / self.bytes.len();
        self.page_rows = (fitting_row_count as u64).clamp(2, self.page_rows * 128);
        // The last transaction may go on.
        self.rows.truncate(self.rows.partition_point(|(commit, _)| *commit < last));
        self.after = last.previous();
        self.oversized = self.rows.is_empty().then_some(last);
        if self.bytes.len() > 2 * max_bytes {
            self.bytes.truncate(self.rows.back().map_or(0, |(_, range)| range.end));
            self.bytes.shrink_to_fit();
        }
        Ok(())
    }

    fn send_transaction(&mut self, client: &mut Client, commit: Lsn, sink: &mut dyn ChangeSink) -> Result<()> {
        while let Some((_, range)) = self.rows.pop_front_if(|(next, _)| *next == commit) {
            self.table.send_row(Row::new(&self.bytes[range]), sink)?;
        }
        if self.oversized.take().is_some() {
            let mut row = Vec::new();
            let read_positions = [(self.table.instance.id, self.after)];
            client.send_batch(
                self.table.build_query(i64::MAX as u64, self.after, commit) + &build_low_water_query(&read_positions),
            )?;
            client.next_rows()?;
            while self.next_row(client, &mut row)? {
                self.table.send_row(Row::new(&row), sink)?;
            }
            require_low_water_marks(client, &read_positions)?;
            self.after = commit;
        }
        self.table.end_transaction(sink)
    }
}

/// Sends the commits after `reached` and up to `until`, and advances `reached`. Returns false if the sink ended the
/// read.
pub fn read_changes(
    client: &mut Client,
    metadata: &CaptureMetadata,
    captured_tables: &[CapturedTable],
    clock: ServerClock,
    reached: &mut SqlServerPosition,
    until: Lsn,
    sink: &mut dyn ChangeSink,
) -> Result<bool> {
    let mut cursors = Vec::new();
    for (index, captured_table) in
        captured_tables.iter().enumerate().filter(|(_, captured_table)| captured_table.capture == CaptureMethod::Cdc)
    {
        let has_large = captured_table.columns.iter().any(|column| NativeType::from_column(column).is_large());
        for range in metadata.plan_ranges(captured_table, reached.lsn).map_err(Error::failed)? {
            cursors.push(Cursor {
                table: ChangeTable::new(metadata, range.instance, captured_table, index)?,
                after: range.after,
                until: range.until.map_or(until, |end| end.min(until)),
                bytes: Vec::new(),
                rows: VecDeque::new(),
                oversized: None,
                page_rows: FIRST_PAGE_ROW_COUNTS[usize::from(has_large)],
            });
        }
    }
    cursors.retain(|cursor| cursor.after < cursor.until);
    let get_page_bytes = |tables: usize| (BUFFER_BYTES / tables.max(1)).min(PAGE_BYTES);
    let first_page_bytes = get_page_bytes(cursors.len());
    fetch_pages(client, &mut cursors, first_page_bytes)?;
    cursors.retain(|cursor| cursor.peek_commit().is_some());
    let page_bytes = get_page_bytes(cursors.len());

    let heads = cursors.iter().enumerate().filter_map(|(index, cursor)| Some(Reverse((cursor.peek_commit()?, index))));
    let mut heads: BinaryHeap<_> = heads.collect();
    let mut times = CommitTimes::new(clock, reached.lsn.unwrap_or_default(), metadata.isolation_statement);
    while let Some(&Reverse((commit, _))) = heads.peek() {
        let time = times.get_commit_time(client, commit)?;
        if !sink.accepts_transaction(time) {
            return Ok(false);
        }
        sink.begin_transaction(time)?;
        while let Some(&Reverse((_, index))) = heads.peek().filter(|head| head.0.0 == commit) {
            heads.pop();
            let cursor = &mut cursors[index];
            cursor.send_transaction(client, commit, sink)?;
            if cursor.peek_commit().is_none() && cursor.after < cursor.until {
                fetch_pages(client, std::slice::from_mut(cursor), page_bytes)?;
            }
            heads.extend(cursor.peek_commit().map(|commit| Reverse((commit, index))));
        }
        reached.lsn = Some(commit);
        reached.offset = times.clock.offset;
        sink.end_transaction(&|| reached.to_position(), false)?;
    }
    Ok(true)
}

fn fetch_pages(client: &mut Client, cursors: &mut [Cursor<'_>], page_bytes: usize) -> Result<()> {
    if cursors.is_empty() {
        return Ok(());
    }
    let read_positions: Vec<_> = cursors.iter().map(|cursor| (cursor.table.instance.id, cursor.after)).collect();
    let selects = cursors.iter().map(|cursor| cursor.table.build_query(cursor.page_rows, cursor.after, cursor.until));
    client.send_batch(selects.chain([build_low_water_query(&read_positions)]).collect())?;
    for cursor in cursors {
        client.next_rows()?;
        cursor.receive_page(client, page_bytes)?;
    }
    require_low_water_marks(client, &read_positions)
}

fn build_low_water_query(read_positions: &[(i32, Lsn)]) -> String {
    let ids = join_list(read_positions, |(id, _)| id.to_string());
    format!("SELECT object_id, start_lsn FROM cdc.change_tables WHERE object_id IN ({ids})")
}

/// Reads the result of `build_low_water_query`. The caller rereads the metadata to tell whether a failure is a gap.
fn require_low_water_marks(client: &mut Client, read_positions: &[(i32, Lsn)]) -> Result<()> {
    let mut starts = HashMap::new();
    while client.next_rows()? {
        for row in client.read_records()? {
            starts.insert(row.parse::<i32>(0)?, row.parse_optional::<Lsn>(1)?);
        }
    }
    let has_changes_after =
        |(id, after): &(i32, Lsn)| starts.get(id).copied().flatten().is_some_and(|start| start <= after.next());
    if read_positions.iter().all(has_changes_after) {
        return Ok(());
    }
    Err(Error::transient("a capture instance was cleaned up or removed while it was being read"))
}
