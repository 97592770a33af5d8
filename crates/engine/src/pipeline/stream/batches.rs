//! Applies a range of the log in batches. One thread reads and compacts the next batch while the caller's applies one.
//!
//! Invariant: at `LogEvent::Boundary`, the applier has every change before the boundary and none after it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nightload_core::Result;
use nightload_core::connector::{BatchPreference, Source};

use super::batch_policy::BatchPolicy;
use super::collector::{CommitBoundary, LogRange, TableBuffer, read_log};
use crate::apply::{LinkState, LoadTransaction, PendingCascades};
use crate::compaction::{BatchEncoder, ChangeBatch, ChangeCompactor};
use crate::pipeline::threads::run_overlapped;

/// Batches that are already waiting join the open transaction until it is this old.
const MAX_TRANSACTION_AGE: Duration = Duration::from_secs(1);

pub enum LogEvent {
    /// The first rows since the last boundary are about to be staged.
    FirstRows,
    /// The transaction may commit. `has_rows` says whether rows were staged since the last such event.
    Boundary { boundary: CommitBoundary, has_rows: bool },
}

type EventHandler<'h, 'a> = dyn FnMut(&mut LoadTransaction<'a>, LogEvent) -> Result<()> + 'h;

/// What the reading thread sends.
struct LogBatch {
    /// Each with its target's index.
    changes: Vec<(usize, ChangeBatch)>,
    /// `None` if the source transaction continues in the next batch.
    boundary: Option<CommitBoundary>,
}

/// Empties `buffers` into batches, each with its target's index. `encoders` has one for each buffer.
pub fn encode_buffers(buffers: &mut [TableBuffer], encoders: &[BatchEncoder]) -> Result<Vec<(usize, ChangeBatch)>> {
    let mut batches = Vec::new();
    for (buffer, encoder) in buffers.iter_mut().zip(encoders) {
        if !buffer.is_empty() {
            let batch = encoder.encode(&mut buffer.compactor)?;
            batches.push((buffer.target_index, ChangeBatch { truncated_at: buffer.truncated_at.take(), ..batch }));
        }
    }
    Ok(batches)
}

/// Applies `range` to `targets`. Whether to commit is left to `on_event`.
pub fn apply_log<'a>(
    source: &mut dyn Source,
    transaction: &mut LoadTransaction<'a>,
    targets: &[usize],
    range: &LogRange<'_>,
    on_event: &mut EventHandler<'_, 'a>,
) -> Result<()> {
    let applier = &mut transaction.applier;
    let model = &applier.plan.model;
    let encoders: Vec<_> = targets.iter().map(|index| applier.get_builder(*index).build_batch_encoder()).collect();
    let mut filters = applier.create_filters(source, targets, &range.to_probe_range())?;
    let is_filtered = applier.screen.is_some() || filters.iter().any(Option::is_some);
    let is_screened = applier.screen.is_some();
    let fallible_replicas = applier.list_fallible_replicas();
    let is_busy = AtomicBool::new(false);
    let policy = BatchPolicy::for_applier(applier, range.is_one_batch);
    let link_state = LinkState::from_checkpoint(model, targets);
    let cascades = match PendingCascades::read(source, model, link_state, &range.to_probe_range())? {
        Some(pending) => {
            applier.execute_pending()?;
            Some(pending.resolve(applier.get_warehouse()?)?)
        }
        None => None,
    };
    let group_clocks = applier.group_clocks.clone();
    let range = &LogRange {
        group_clocks,
        is_applier_busy: Some(&is_busy),
        is_one_batch: policy.preference == BatchPreference::Single,
        policy: Some(&policy),
        cascades: cascades.as_ref(),
        ..*range
    };
    let read_batches = |send: &mut dyn FnMut(LogBatch) -> Result<()>| {
        let create_compactor = |index: usize| {
            let mut options = model.build_compaction_options(&model.targets[index])?;
            // A bad row keeps its last good state, which may be that of any commit.
            options.keeps_versions &= is_screened || fallible_replicas.contains(&index) || !model.is_net_replica(index);
            Some(ChangeCompactor::new(options))
        };
        read_log(source, model, targets, create_compactor, range, &mut filters, &mut |buffers, boundary| {
            send(LogBatch { changes: encode_buffers(buffers, &encoders)?, boundary })
        })
    };
    if !is_filtered {
        return run_overlapped(read_batches, |batches| apply_batches(batches, transaction, &is_busy, on_event));
    }

    // Only the end of the range shows whether each bad row has been replaced, so earlier boundaries are withheld.
    let mut has_rows = false;
    let mut last_boundary = None;
    let mut withhold_boundaries = |transaction: &mut LoadTransaction<'a>, event| match event {
        LogEvent::FirstRows if has_rows => Ok(()),
        LogEvent::FirstRows => {
            has_rows = true;
            on_event(transaction, event)
        }
        LogEvent::Boundary { boundary, .. } => {
            last_boundary = Some(boundary);
            Ok(())
        }
    };
    run_overlapped(read_batches, |batches| apply_batches(batches, transaction, &is_busy, &mut withhold_boundaries))?;
    transaction.applier.collect_rejects(targets, filters)?;
    last_boundary.map_or(Ok(()), |boundary| on_event(transaction, LogEvent::Boundary { boundary, has_rows }))
}

/// `is_busy` is cleared before each commit, during which the next batch is encoded.
fn apply_batches<'a>(
    batches: mpsc::Receiver<LogBatch>,
    transaction: &mut LoadTransaction<'a>,
    is_busy: &AtomicBool,
    on_event: &mut EventHandler<'_, 'a>,
) -> Result<()> {
    let mut first_rows_at = None;
    let mut next_batch = None;
    while let Some(LogBatch { changes, boundary }) = next_batch.take().or_else(|| batches.recv().ok()) {
        is_busy.store(true, Ordering::Relaxed);
        if !changes.is_empty() && first_rows_at.is_none() {
            on_event(transaction, LogEvent::FirstRows)?;
            first_rows_at = Some(Instant::now());
        }
        let applier = &mut transaction.applier;
        for (target_index, batch) in changes {
            applier.stage_batch(target_index, batch, boundary.is_some())?;
        }
        let Some(boundary) = boundary else {
            applier.execute_pending()?;
            continue;
        };
        applier.group_clocks.clone_from(&boundary.group_clocks);
        applier.apply_staged(boundary.clock)?;
        if !boundary.has_position {
            applier.execute_pending()?;
            continue;
        }
        // When the warehouse is the slower side, a commit for each batch would only add to its work.
        if !boundary.is_end
            && !boundary.has_hot_key
            && let Some(started_at) = first_rows_at
        {
            applier.execute_pending()?;
            if started_at.elapsed() < MAX_TRANSACTION_AGE {
                next_batch = batches.try_recv().ok();
            }
        }
        if next_batch.is_none() {
            is_busy.store(false, Ordering::Relaxed);
            let has_rows = first_rows_at.take().is_some();
            on_event(transaction, LogEvent::Boundary { boundary, has_rows })?;
        }
    }
    Ok(())
}
