//! Records that a snapshot's work tables are complete, so that a later run goes on with its build.
//!
//! Invariant: a sealed snapshot is resumed as of its own end, and only if neither the checkpoint nor the definition of
//! any of its targets has changed. The changes since that end are streamed after it is published.

use std::collections::{BTreeMap, HashMap};

use nightload_core::model::{DateTimeValue, Position, StableEncode, TableName, Watermark, name};
use nightload_core::sql::Statement;
use nightload_core::{ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::fill_method::FillMethod;
use super::prepare::define_work_table;
use super::work_table::{CopyContents, SnapshotTable, SourceCopy};
use crate::apply::TableRouting;
use crate::pipeline::action::TargetState;
use crate::pipeline::context::LoadContext;
use crate::pipeline::inspect::CaptureAssessment;
use crate::pipeline::poll::NextCursor;
use crate::planner::Plan;
use crate::state::{Checkpoint, PendingCopy, SnapshotHeader, StateStore, WarehouseSession, execute_in_transaction};

/// The seal is stored as the only chunk of a work table with this name, which does not exist.
const SEAL_NAME: &str = "nightload_work_seal";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Seal {
    /// False if the build is so short that a later run should rather bring the copy up to date.
    pub is_resumable: bool,
    is_caught_up: bool,
    checkpoint_position: Option<Position>,
    checkpoint_clock: DateTimeValue,
    start: Option<Position>,
    end_position: Position,
    end_time: DateTimeValue,
    /// By the target's name.
    targets: BTreeMap<String, SealedTarget>,
    /// The work tables that the build may add inferred members to. They are no copies of their source tables then.
    dimension_tables: Vec<TableName>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct SealedTarget {
    fingerprint: String,
    /// `None` for a derived target.
    contents: Option<CopyContents>,
    /// The value and the tokens.
    cursor: Option<(Option<String>, Vec<String>)>,
}

/// What a snapshot is taken for.
#[derive(Clone, Copy)]
pub struct SnapshotScope<'a> {
    pub plan: &'a Plan,
    /// One for each target.
    pub states: &'a [TargetState],
    pub assessment: &'a CaptureAssessment,
}

impl SnapshotScope<'_> {
    pub fn list_targets(self) -> impl Iterator<Item = usize> {
        (0..self.states.len()).filter(move |index| self.states[*index].needs_snapshot())
    }

    /// Differs if the rows of the target at `index` could.
    fn compute_fingerprint(self, store: &StateStore, copy: &SourceCopy, index: usize) -> Result<String> {
        let target = &self.plan.model.targets[index];
        let metadata = &self.plan.tables[index].metadata;
        let parts = (
            (&metadata.logic_hash, &metadata.structure, &metadata.lookups),
            target.list_columns().encode_stable(),
            copy.find_table(index).map(|table| &table.header.fingerprint),
            self.assessment.get_fingerprint(target),
            self.plan.model.find_time_zone(target).map(|zone| zone.iana_name()),
            &self.plan.model.sources.suspended_names,
            (target.existing.is_some(), &store.capture),
        );
        Ok(name::build_short_hash(&serde_json::to_string(&parts)?))
    }
}

impl Seal {
    /// Describes `copy` for the targets of `scope`. It is valid while the warehouse has the session's checkpoint.
    pub fn new(
        session: &WarehouseSession<'_>,
        scope: SnapshotScope<'_>,
        copy: &SourceCopy,
        methods: &[FillMethod],
    ) -> Result<Self> {
        let mut targets = BTreeMap::new();
        let mut dimension_tables = Vec::new();
        for index in scope.list_targets() {
            let target = &scope.plan.model.targets[index];
            let cursor = copy.cursors.iter().find(|cursor| cursor.target_index == index);
            let sealed = SealedTarget {
                fingerprint: scope.compute_fingerprint(&session.store, copy, index)?,
                contents: copy.find_table(index).map(|table| table.contents),
                cursor: cursor.map(|cursor| (cursor.value.clone(), cursor.tokens.clone())),
            };
            targets.insert(target.name.to_string(), sealed);
            for lookup in target.lookups.iter().filter(|_| methods[index] == FillMethod::Build) {
                let dimension = copy.find_table(lookup.dimension).filter(|table| table.becomes_target);
                dimension_tables.extend(dimension.map(|table| table.get_name().clone()));
            }
        }
        dimension_tables.sort();
        dimension_tables.dedup();
        Ok(Self {
            is_resumable: true,
            is_caught_up: copy.is_caught_up,
            checkpoint_position: session.checkpoint.position.clone(),
            checkpoint_clock: session.checkpoint.clock,
            start: copy.start.clone(),
            end_position: copy.end.position.clone(),
            end_time: copy.end.time,
            targets,
            dimension_tables,
        })
    }

    /// The seal for the `deferred_targets`, once all others are published with `checkpoint`.
    pub fn defer_targets(&self, deferred_targets: &[String], checkpoint: &Checkpoint) -> Self {
        let mut targets = self.targets.clone();
        targets.retain(|name, _| deferred_targets.contains(name));
        Self {
            is_resumable: true,
            is_caught_up: true,
            checkpoint_position: checkpoint.position.clone(),
            checkpoint_clock: checkpoint.clock,
            targets,
            dimension_tables: Vec::new(),
            ..self.clone()
        }
    }

    /// Stores the seal, where none is stored.
    pub fn build_inserts(&self, store: &StateStore, fencing_token: &str) -> Result<Vec<Statement>> {
        let header = SnapshotHeader { table: get_seal_name(store), fingerprint: String::new(), base: None };
        store.build_chunk_inserts(&header, &[(0, serde_json::to_string(self)?)], fencing_token)
    }
}

pub fn get_seal_name(store: &StateStore) -> TableName {
    TableName::new(&store.schema, SEAL_NAME)
}

fn parse_seal(copies: &HashMap<String, PendingCopy>) -> Result<Option<Seal>> {
    let state = copies.get(SEAL_NAME).and_then(|copy| copy.chunks.first());
    Ok(state.map(|(_, state)| serde_json::from_str(state)).transpose()?)
}

/// Removes the stored seal, if there is one. The next snapshot brings the work tables up to date, and builds again.
pub fn discard_seal(session: &mut WarehouseSession<'_>) -> Result<()> {
    let copies = session.store.read_pending_copies(&mut *session.warehouse)?;
    let Some(seal) = parse_seal(&copies)? else { return Ok(()) };
    let tables = seal.dimension_tables.into_iter().chain([get_seal_name(&session.store)]);
    let statements: Vec<_> = tables.flat_map(|table| session.store.build_work_table_removal(&table)).collect();
    execute_in_transaction(&mut *session.warehouse, &statements).map(drop)
}

/// Returns the copy that an earlier attempt has sealed for exactly `scope`. Any other seal is discarded.
pub fn resume_sealed_copy(context: &mut LoadContext<'_, '_>, scope: SnapshotScope<'_>) -> Result<Option<SourceCopy>> {
    let session = &mut context.session.warehouse_session;
    let copies = session.store.read_pending_copies(&mut *session.warehouse)?;
    let Some(seal) = parse_seal(&copies)? else { return Ok(None) };
    let copy = restore_copy(session, scope, &seal);
    let is_valid = seal.is_resumable
        && context.recovery.gaps.is_empty()
        && context.recovery.rewritten_tables.is_empty()
        && has_same_definitions(session, scope, &seal, &copy)?
        && has_all_tables(session, scope.plan, &copy, &copies)
        && has_complete_log(context, scope, &seal)?;
    if is_valid {
        return Ok(Some(copy));
    }
    discard_seal(&mut context.session.warehouse_session)?;
    Ok(None)
}

fn restore_copy(session: &WarehouseSession<'_>, scope: SnapshotScope<'_>, seal: &Seal) -> SourceCopy {
    let mut tables = Vec::new();
    let mut cursors = Vec::new();
    for index in scope.list_targets() {
        let target = &scope.plan.model.targets[index];
        let Some(sealed) = seal.targets.get(&target.name.to_string()) else { continue };
        if let Some((input, contents)) = target.get_input().zip(sealed.contents) {
            let (table, _) = define_work_table(session, scope.plan, index, input, None, scope.assessment);
            tables.push(SnapshotTable { contents, ..table });
        }
        cursors.extend(sealed.cursor.clone().map(|(value, tokens)| NextCursor { target_index: index, value, tokens }));
    }
    let end = Watermark { position: seal.end_position.clone(), time: seal.end_time };
    SourceCopy { tables, start: seal.start.clone(), end, cursors, is_caught_up: seal.is_caught_up }
}

fn has_same_definitions(
    session: &WarehouseSession<'_>,
    scope: SnapshotScope<'_>,
    seal: &Seal,
    copy: &SourceCopy,
) -> Result<bool> {
    for index in scope.list_targets() {
        let sealed = seal.targets.get(&scope.plan.model.targets[index].name.to_string());
        let fingerprint = scope.compute_fingerprint(&session.store, copy, index)?;
        if sealed.is_none_or(|sealed| sealed.fingerprint != fingerprint) {
            return Ok(false);
        }
    }
    let has_alterations = scope.plan.tables.iter().any(|table| !table.migration.alterations.is_empty());
    Ok(scope.list_targets().count() == seal.targets.len()
        && seal.checkpoint_position == session.checkpoint.position
        && seal.checkpoint_clock == session.checkpoint.clock
        && !(seal.is_caught_up && has_alterations))
}

/// A work table may be missing only because its rows are in a shadow table.
fn has_all_tables(
    session: &WarehouseSession<'_>,
    plan: &Plan,
    copy: &SourceCopy,
    copies: &HashMap<String, PendingCopy>,
) -> bool {
    let is_recorded = |table: &SnapshotTable| {
        let shadow_table = plan.model.targets[table.target_index].get_shadow_table();
        copies.contains_key(&table.get_name().name) || copies.contains_key(&shadow_table.name)
    };
    let mut recorded_tables = copies.values().filter_map(|copy| copy.header.as_ref()).map(|header| &header.table);
    recorded_tables.all(|table| table.name == SEAL_NAME || session.tables.contains(table))
        && copy.tables.iter().all(is_recorded)
}

fn has_complete_log(context: &mut LoadContext<'_, '_>, scope: SnapshotScope<'_>, seal: &Seal) -> Result<bool> {
    let targets: Vec<_> = scope.list_targets().collect();
    let captured_tables = TableRouting::new(&scope.plan.model, &targets).captured_tables;
    let Some(start) = seal.start.as_ref().filter(|_| !captured_tables.is_empty()) else { return Ok(true) };
    let change_log = context.session.source.require_change_log()?;
    let result = change_log.check_health(&captured_tables, start).and_then(|_| change_log.require_not_restored(start));
    match result {
        Ok(()) => Ok(true),
        Err(gap) if gap.kind == ErrorKind::Gap => {
            log::info!("the unfinished load starts over: {}", gap.cause);
            Ok(false)
        }
        Err(error) => Err(error),
    }
}
