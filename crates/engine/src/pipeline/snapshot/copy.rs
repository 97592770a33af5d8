//! Copies the pending chunks of work tables in parallel.
//!
//! Invariant: a chunk's rows commit together with the record that it is done, so a crash loses only open chunks.

use std::cmp::Reverse;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use nightload_core::connector::{LocalCopy, Snapshot, Transaction, TransactionMode, Warehouse};
use nightload_core::sql::{Select, Statement, TableKind};
use nightload_core::{Error, Result};

use super::index::build_early_index_script;
use super::local_source::plan_local_copies;
use super::work_table::{CopyContents, MANY_TABLES, SnapshotTable, count_parallel_writers, list_writers};
use crate::pipeline::context::LoadContext;
use crate::pipeline::threads::{JobOffer, run_in_parallel};
use crate::planner::Plan;

/// Without a terminal, progress is logged at this interval.
const PROGRESS_LOG_INTERVAL: Duration = Duration::from_secs(30);

/// The number of chunks to copy at once.
pub fn choose_parallelism(tables: &[SnapshotTable], max_writers: usize) -> usize {
    let chunk_count: usize = tables.iter().map(|table| table.pending_chunks.len()).sum();
    let preferred = if tables.len() > MANY_TABLES {
        usize::MAX
    } else if tables.iter().any(|table| table.pending_chunks.len() > 1) {
        count_parallel_writers()
    } else {
        1
    };
    preferred.min(max_writers).min(chunk_count.max(1))
}

/// Copies every pending chunk, the largest table first, and sets the `contents` of each table. When a large table is
/// complete, the statements that index it go to `offer_script`.
pub fn copy_chunks(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    tables: &mut [SnapshotTable],
    snapshot: &mut Snapshot,
    extra_writers: &mut [Box<dyn Warehouse>],
    offer_script: &JobOffer<'_, Vec<Statement>>,
) -> Result<()> {
    let mut jobs = Vec::new();
    for (index, table) in tables.iter().enumerate() {
        jobs.extend(table.pending_chunks.iter().map(|chunk| (index, table, chunk)));
    }
    jobs.sort_by_key(|(_, table, _)| Reverse(table.estimated_rows));
    if !jobs.is_empty() {
        let table_count = tables.iter().filter(|table| table.partial_copy.is_none()).count();
        log::info!("copying {table_count} tables in full");
    }

    // The warehouse cannot read as of the source's snapshot.
    let local_copies = if snapshot.exact.is_none() { plan_local_copies(context, plan, tables)? } else { None };
    let warehouse_session = &mut context.session.warehouse_session;
    let store = &warehouse_session.store;
    let fencing_token = &context.run_log.fencing_token;
    let is_snapshot_exact = snapshot.exact.is_some();
    let needs_replay = |table: &SnapshotTable| table.header.base.is_some() && (table.is_resumed || !is_snapshot_exact);
    let workers =
        snapshot.readers.iter_mut().zip(list_writers(&mut warehouse_session.warehouse, extra_writers)).collect();
    let progress = Mutex::new(CopyProgress::new(tables)?);
    let lock_progress = || progress.lock().unwrap_or_else(PoisonError::into_inner);
    let result = run_in_parallel(workers, jobs, |(reader, writer), (index, table, (chunk_number, relation))| {
        let mut transaction = Transaction::begin(&mut **writer, TransactionMode::Write)?;
        let mut on_block = |row_count| lock_progress().add_rows(index, row_count);
        let warehouse = transaction.get_warehouse()?;
        if let Some(local) = &local_copies
            && let Some([source_columns, columns]) = &local.columns[index]
        {
            let copy = LocalCopy { chunk: relation, source_columns, table: table.get_name(), columns };
            on_block(warehouse.copy_local_rows(&local.source, &copy)?);
        } else {
            let query = Select::scan_native(relation);
            table.reader.copy_rows(
                &mut ***reader,
                &query,
                warehouse,
                table.get_name(),
                TableKind::Work,
                &mut on_block,
            )?;
        }
        table.complete_chunk(&mut transaction, store, *chunk_number, fencing_token)?;
        transaction.commit()?;

        let copied = &mut lock_progress().tables[index];
        copied.chunk_count += 1;
        if copied.chunk_count == table.pending_chunks.len() && !needs_replay(table) {
            let script = build_early_index_script(store.dialect, plan, table, fencing_token);
            copied.is_indexed_early = script.is_some_and(offer_script);
        }
        Ok(())
    });
    let progress = progress.into_inner().unwrap_or_else(PoisonError::into_inner);
    progress.bar.finish_and_clear();
    result?;

    for (table, TableProgress { row_count, is_indexed_early, .. }) in tables.iter_mut().zip(progress.tables) {
        table.is_indexed_early = is_indexed_early;
        table.contents =
            if needs_replay(table) { CopyContents::NeedsReplay } else { CopyContents::Exact { row_count } };
    }
    Ok(())
}

#[derive(Clone, Default)]
struct TableProgress {
    row_count: u64,
    chunk_count: usize,
    is_indexed_early: bool,
}

struct CopyProgress {
    bar: ProgressBar,
    /// One for each work table.
    tables: Vec<TableProgress>,
    logged_at: Instant,
}

impl CopyProgress {
    fn new(tables: &[SnapshotTable]) -> Result<Self> {
        let style = ProgressStyle::with_template("copying {bar:30} {human_pos} of about {human_len} rows, {eta} left")
            .map_err(Error::failed)?;
        let bar = ProgressBar::new(tables.iter().map(|table| table.estimated_rows).sum()).with_style(style);
        Ok(Self { bar, tables: vec![TableProgress::default(); tables.len()], logged_at: Instant::now() })
    }

    fn add_rows(&mut self, table_index: usize, row_count: u64) {
        self.tables[table_index].row_count += row_count;
        let bar = &self.bar;
        bar.update(|state| {
            let copied_rows = state.pos() + row_count;
            state.set_len(state.len().unwrap_or(0).max(copied_rows));
            state.set_pos(copied_rows);
        });
        if bar.is_hidden() && self.logged_at.elapsed() > PROGRESS_LOG_INTERVAL {
            let total_rows = bar.length().unwrap_or(0);
            log::info!("copied {} of about {total_rows} rows, {} left", bar.position(), HumanDuration(bar.eta()));
            self.logged_at = Instant::now();
        }
    }
}
