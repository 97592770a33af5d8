//! Copies the link tables, from which `replay` resolves the cascades that happen during a copy.
//!
//! Invariant: the link tables are read as of one moment, which precedes every chunk of their children. All those tables
//! have one start position, so they are resumed together or not at all.

use nightload_core::connector::{Connection, Transaction, TransactionMode};
use nightload_core::model::Position;
use nightload_core::sql::{Select, Statement, TableKind};
use nightload_core::{Error, ErrorKind, Result};

use super::prepare::prepare_work_tables;
use super::work_table::SnapshotTable;
use crate::apply::{LinkState, PendingCascades, ProbeRange};
use crate::pipeline::context::LoadContext;
use crate::pipeline::inspect::CaptureAssessment;
use crate::plan::Model;
use crate::planner::Plan;
use crate::state::{Session, SnapshotHeader, StateStore, execute_in_transaction};

const MAX_ATTEMPT_COUNT: usize = 200;

pub(super) fn is_link_table(model: &Model, index: usize) -> bool {
    model.cascades.find_link_node(&model.targets[index]).is_some()
}

/// Whether `table` is a link table, or a foreign key can change its rows.
fn is_linked(model: &Model, table: &SnapshotTable) -> bool {
    is_link_table(model, table.target_index)
        || model.cascades.find_child_node(&model.targets[table.target_index]).is_some()
}

/// Makes a later attempt replay the linked ones among `tables` from `end`, up to which cascades have changed the link
/// tables. It copies them again if they are screened, since their bad rows are in memory only.
pub fn build_start_updates(
    store: &StateStore,
    model: &Model,
    tables: &[&SnapshotTable],
    end: &Position,
    is_screened: bool,
) -> Result<Vec<Statement>> {
    let build_update = |table: &&SnapshotTable| {
        if is_screened || table.reader.screen.is_some() {
            return Ok(store.build_header_removal(table.get_name()));
        }
        store.build_header_update(&SnapshotHeader { base: Some(end.clone()), ..table.header.clone() })
    };
    // A partial copy is never resumed.
    tables.iter().filter(|table| is_linked(model, table) && table.partial_copy.is_none()).map(build_update).collect()
}

/// Like `prepare_work_tables`, and also copies the link tables among `targets`. Moves `start` up to their moment.
pub fn prepare_linked_tables(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    targets: &[usize],
    start: Option<&mut Position>,
    assessment: &CaptureAssessment,
) -> Result<Vec<SnapshotTable>> {
    let model = &plan.model;
    let link_targets: Vec<_> = targets.iter().copied().filter(|index| is_link_table(model, *index)).collect();
    let start = match start {
        Some(start) if !link_targets.is_empty() => start,
        start => return prepare_work_tables(context, plan, targets, start.as_deref(), assessment),
    };
    let mut reader = open_link_reader(&mut context.session, model, &link_targets, start)?;
    let start = Some(&*start);
    let mut tables = prepare_work_tables(context, plan, targets, start, assessment)?;

    let linked_tables: Vec<_> = tables.iter().filter(|table| is_linked(model, table)).collect();
    let can_resume = |table: &&SnapshotTable| {
        let is_pending_link = is_link_table(model, table.target_index) && !table.pending_chunks.is_empty();
        table.is_resumed && !is_pending_link && table.header.base == linked_tables[0].header.base
    };
    if linked_tables.iter().any(|table| table.is_resumed) && !linked_tables.iter().all(can_resume) {
        let session = &mut context.session.warehouse_session;
        let removals = linked_tables.iter().map(|table| session.store.build_header_removal(table.get_name()));
        execute_in_transaction(&mut *session.warehouse, &Vec::from_iter(removals))?;
        tables = prepare_work_tables(context, plan, targets, start, assessment)?;
    }
    let link_tables = tables.iter_mut().filter(|table| is_link_table(model, table.target_index));
    copy_link_tables(context, link_tables.collect(), &mut *reader).map_err(|error| plan.add_target_context(error))?;
    Ok(tables)
}

/// Moves `start` so close to the reader's moment that every cascade since `start` can be resolved from its rows.
fn open_link_reader(
    session: &mut Session<'_>,
    model: &Model,
    link_targets: &[usize],
    start: &mut Position,
) -> Result<Box<dyn Connection>> {
    let tables: Vec<_> =
        link_targets.iter().filter_map(|index| Some(&model.targets[*index].get_input()?.table)).collect();
    let memory = session.warehouse_session.package.memory.0;
    for _ in 0..MAX_ATTEMPT_COUNT {
        let reader = session.source.open_consistent_reader(&tables, start)?;
        *start = reader.earliest;
        let range = ProbeRange { from: start, to: &reader.latest, until: None, memory };
        let pending =
            PendingCascades::read(&mut *session.source, model, LinkState::from_copy(model, link_targets), &range)?;
        if !pending.map_or(Ok(false), PendingCascades::has_indirect_cascade)? {
            return Ok(reader.connection);
        }
    }
    let cause = format!("foreign keys cascaded through several tables at each of {MAX_ATTEMPT_COUNT} starts of a copy");
    Err(Error::transient(cause).remedy("run again when the source deletes or changes fewer parent rows"))
}

fn copy_link_tables(
    context: &mut LoadContext<'_, '_>,
    tables: Vec<&mut SnapshotTable>,
    reader: &mut dyn Connection,
) -> Result<()> {
    let session = &mut context.session.warehouse_session;
    let mut transaction = Transaction::begin(&mut *session.warehouse, TransactionMode::Write)?;
    for table in tables {
        for (chunk_number, relation) in std::mem::take(&mut table.pending_chunks) {
            let (name, query) = (table.get_name(), Select::scan_native(relation));
            table.reader.copy_rows(reader, &query, transaction.get_warehouse()?, name, TableKind::Work, &mut drop)?;
            table.complete_chunk(&mut transaction, &session.store, chunk_number, &context.run_log.fencing_token)?;
        }
    }
    transaction.commit()
}

/// Fails if a cascade may have reached one of `tables` that has no key, whose copy cannot be replayed.
pub fn require_no_keyless_cascades(session: &mut Session<'_>, plan: &Plan, tables: &[SnapshotTable]) -> Result<()> {
    let model = &plan.model;
    for table in tables {
        let target = &model.targets[table.target_index];
        let node = model
            .cascades
            .find_child_node(target)
            .filter(|_| target.is_keyless() && is_link_table(model, table.target_index));
        let Some((node, start)) = node.zip(table.header.base.as_ref()) else { continue };
        let ancestors = model.cascades.add_ancestors(vec![node]);
        let link_targets = model.list_link_targets().filter(|(_, node)| ancestors.contains(node));
        let state = LinkState::from_copy(model, &Vec::from_iter(link_targets.map(|(index, _)| index)));
        let end = session.source.require_change_log()?.get_end_position(&model.captured_tables, true)?.position;
        let range =
            ProbeRange { from: start, to: &end, until: None, memory: session.warehouse_session.package.memory.0 };
        if PendingCascades::read(&mut *session.source, model, state, &range)?.is_some() {
            let cause = format!(
                "{} has no key, and a foreign key may have changed it while it was being copied",
                target.source
            );
            let error =
                Error::new(ErrorKind::Rewritten, cause).remedy("give it a primary key, or set capture = \"full\"");
            return Err(Error { lost_tables: vec![target.source.clone()], ..error });
        }
    }
    Ok(())
}
