//! Reads the changes after the checkpoint, for `changes`, `status`, `verify` and `run --dry-run`.
//!
//! Invariant: nothing is written to the warehouse, and no position is acknowledged to the source.

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{CaptureHealth, CapturedTable, ChangeSink, count_rows};
use nightload_core::model::{Change, DateTimeValue, Position, Row, RowCounts, Watermark};
use nightload_core::sql::Select;
use nightload_core::{Error, ErrorKind, Result};
use serde::Serialize;

use crate::apply::{ProbeRange, ResolvedCascades, TableRouting, read_with_cascades, resolve_pending_cascades};
use crate::compaction::{ChangeCompactor, CompactionOptions, Operation};
use crate::config::{DeletePolicy, OnGap, Package};
use crate::pipeline::{GapScope, LogRange, Plan, PlannedAction, Session, list_planned_actions, read_log};
use crate::plan::Target;
use crate::state::{Run, RunLog, RunOutcome};

pub struct PendingChange<'a> {
    pub target: &'a Target,
    pub options: &'a CompactionOptions,
    /// `insert`, `update`, `delete` or `truncate`.
    pub operation: &'static str,
    pub time: DateTimeValue,
    pub row: Option<Row<'a>>,
}

pub type PendingChangeHandler<'v> = dyn FnMut(PendingChange<'_>) -> Result<()> + 'v;

/// The result of `run --dry-run`.
#[derive(Serialize)]
pub struct DryRun {
    #[serde(flatten)]
    pub run: Run,
    pub actions: Vec<PlannedAction>,
}

pub struct Backlog<'p> {
    pub session: Session<'p>,
    pub plan: Plan,
    /// The loaded targets that have a log, and are not held back.
    pub targets: Vec<usize>,
}

impl<'p> Backlog<'p> {
    /// With `pins_rows`, the warehouse's rows stay as of the checkpoint that was read.
    pub fn open(package: &'p Package, pins_rows: bool) -> Result<Self> {
        Self::from_session(Session::open(package)?, pins_rows)
    }

    /// Like `open`, but one of several sources that has a gap is suspended, and does not fail `check_health`.
    pub fn open_available(package: &'p Package, pins_rows: bool) -> Result<Self> {
        let mut session = Session::open(package)?;
        session.suspend_failed_sources()?;
        Self::from_session(session, pins_rows)
    }

    pub fn from_session(mut session: Session<'p>, pins_rows: bool) -> Result<Self> {
        let plan = session.build_plan(None)?;
        session.pin_checkpoint(pins_rows)?;
        let has_log = |index: &usize| {
            let target = &plan.model.targets[*index];
            let is_captured = target.get_captured_table_index().is_some() && !plan.model.is_held(target);
            is_captured && plan.tables[*index].metadata.capture_fingerprint.is_some()
        };
        let targets = (0..plan.tables.len()).filter(has_log).collect();
        Ok(Self { session, plan, targets })
    }

    /// Fails if there is a gap.
    pub fn check_health(&mut self) -> Result<CaptureHealth> {
        Ok(self.session.assess_capture(&self.plan, &GapScope::default())?.health)
    }

    pub fn list_captured_tables(&self) -> Vec<CapturedTable> {
        TableRouting::new(&self.plan.model, &self.targets).captured_tables
    }

    pub fn require_loaded(&self) -> Result<()> {
        if self.session.warehouse_session.is_loaded() {
            Ok(())
        } else {
            Err(Error::setup("the package has not been loaded yet", "run `nightload run`"))
        }
    }

    /// `None` if no loaded table has a log. With `wait_for_commits`, the end includes every commit so far.
    pub fn get_end_position(&mut self, wait_for_commits: bool) -> Result<Option<Watermark>> {
        let captured_tables = self.list_captured_tables();
        if captured_tables.is_empty() {
            return Ok(None);
        }
        self.session.source.require_change_log()?.get_end_position(&captured_tables, wait_for_commits).map(Some)
    }

    /// Visits each key's net change, within the memory budget, and returns the counts and the position reached.
    pub fn visit_net_changes(
        &mut self,
        to: &Position,
        until: Option<DateTimeValue>,
        visit: &mut PendingChangeHandler<'_>,
    ) -> Result<(Vec<RowCounts>, Option<Position>)> {
        let cascades = self.resolve_cascades(to, until)?;
        let model = &self.plan.model;
        let checkpoint = &self.session.warehouse_session.checkpoint;
        let mut counts = vec![RowCounts::default(); model.targets.len()];
        let Some(from) = &checkpoint.position else { return Ok((counts, None)) };
        let mut range = LogRange::new(from, to, checkpoint.clock, self.session.warehouse_session.package);
        range.until = until;
        range.is_one_batch = true;
        range.is_applied = false;
        range.cascades = cascades.as_ref();
        range.reconciled_targets = &self.targets;
        // No batch is being encoded or applied, so the compactors get the shares of those too.
        range.memory_bytes *= 3;
        let create_compactor = |index: usize| {
            let options = model.build_compaction_options(&model.targets[index])?;
            let options =
                CompactionOptions { keeps_versions: false, has_weak_key: false, guards: Vec::new(), ..options };
            Some(ChangeCompactor::new(options))
        };
        let mut end_position = None;
        let source = &mut *self.session.source;
        read_log(source, model, &self.targets, create_compactor, &range, &mut [], &mut |buffers, boundary| {
            end_position = boundary.map(|boundary| boundary.position);
            for buffer in buffers {
                let target = &model.targets[buffer.target_index];
                counts[buffer.target_index] +=
                    visit_buffer(target, &mut buffer.compactor, buffer.truncated_at.take(), visit)?;
            }
            Ok(())
        })?;
        Ok((counts, end_position))
    }

    /// Visits every change, in commit order.
    pub fn visit_all_changes(&mut self, to: &Position, visit: &mut PendingChangeHandler<'_>) -> Result<()> {
        let cascades = self.resolve_cascades(to, None)?;
        let Some(from) = &self.session.warehouse_session.checkpoint.position else { return Ok(()) };
        let model = &self.plan.model;
        let TableRouting { captured_tables, routes } = TableRouting::new(model, &self.targets);
        let resolve_target = |index: &usize| {
            let target = &model.targets[self.targets[*index]];
            Some((target, model.build_compaction_options(target)?))
        };
        let routes = routes.iter().map(|indexes| indexes.iter().filter_map(resolve_target).collect()).collect();
        let mut sink = ForwardingSink { routes, time: DateTimeValue::default(), visit, buffers: Default::default() };
        let change_log = self.session.source.require_change_log()?;
        read_with_cascades(change_log, &captured_tables, [from, to], cascades.as_ref(), &mut sink).map(drop)
    }

    fn resolve_cascades(&mut self, to: &Position, until: Option<DateTimeValue>) -> Result<Option<ResolvedCascades>> {
        let Session { source, warehouse_session } = &mut self.session;
        let Some(from) = &warehouse_session.checkpoint.position else { return Ok(None) };
        let is_loaded = |index: &usize| self.plan.tables[*index].metadata.capture_fingerprint.is_some();
        let link_targets: Vec<_> =
            self.plan.model.list_link_targets().map(|(index, _)| index).filter(is_loaded).collect();
        let range = ProbeRange { from, to, until, memory: warehouse_session.package.memory.0 };
        resolve_pending_cascades(
            &mut **source,
            &mut *warehouse_session.warehouse,
            &self.plan.model,
            &link_targets,
            &range,
        )
    }

    /// The run that would happen now.
    pub fn dry_run(mut self, until: Option<DateTimeValue>) -> Result<DryRun> {
        self.session.source.require_all_available()?;
        let gaps = self.find_reloaded_gaps()?;
        self.targets.retain(|index| !gaps.contains(&self.plan.model.targets[*index].source));
        let run = self.count_pending_rows(until)?;
        Ok(DryRun { run, actions: list_planned_actions(self.session, &self.plan, gaps)? })
    }

    /// The tables that a run would read in full because of a gap. Fails if `on_gap` would stop the run instead.
    fn find_reloaded_gaps(&mut self) -> Result<GapScope> {
        let mut gaps = GapScope::default();
        while let Err(error) = self.session.assess_capture(&self.plan, &gaps) {
            let is_new_gap = error.kind == ErrorKind::Gap && !gaps.covers(&error.lost_tables);
            if !is_new_gap || self.session.warehouse_session.package.on_gap != OnGap::Reload {
                return Err(error);
            }
            gaps.add_tables(&error.lost_tables);
        }
        Ok(gaps)
    }

    /// A table that is yet to be loaded counts as all inserts.
    fn count_pending_rows(&mut self, until: Option<DateTimeValue>) -> Result<Run> {
        let mut run_log = RunLog::new(&self.session.warehouse_session.package.name, "dry run");
        let (mut counts, end_position) = match self.get_end_position(true)? {
            Some(end) => self.visit_net_changes(&end.position, until, &mut |_| Ok(()))?,
            None => (vec![RowCounts::default(); self.plan.tables.len()], None),
        };
        for (index, target) in self.plan.model.targets.iter().enumerate() {
            let replica_changes = target.list_replicas().map(|replica| counts[replica].changes_read).max();
            counts[index].changes_read += replica_changes.unwrap_or(0);
            if !self.session.warehouse_session.table_metadata.contains_key(&target.name) && target.get_block().is_none()
            {
                let row_count = match target.get_calendar() {
                    Some(calendar) => calendar.list_days(&Default::default()).len() as u64,
                    None => {
                        count_rows(self.session.source.connection(), Select::scan_unaliased(target.source.clone()))?
                    }
                };
                counts[index] = RowCounts { changes_read: row_count, inserted: row_count, ..RowCounts::default() };
            }
        }
        run_log.run.add_counts(&self.plan.model, &counts);
        Ok(Run {
            status: RunOutcome::Ok,
            from: self.session.warehouse_session.checkpoint.get_position_label(),
            to: end_position.map(|position| position.label),
            seconds: run_log.get_run_duration().as_secs_f64(),
            ..run_log.run
        })
    }
}

/// Empties `compactor` into `visit`.
fn visit_buffer(
    target: &Target,
    compactor: &mut ChangeCompactor,
    truncated_at: Option<DateTimeValue>,
    visit: &mut PendingChangeHandler<'_>,
) -> Result<RowCounts> {
    let options = &compactor.options().clone();
    if let Some(time) = truncated_at {
        visit(PendingChange { target, options, operation: "truncate", time, row: None })?;
    }
    let has_soft_deletes = target.deletes == DeletePolicy::Soft;
    compactor.drain(has_soft_deletes, |change| {
        let operation = match change.operation {
            Operation::Insert => "insert",
            Operation::Update => "update",
            Operation::InsertThenDelete if !has_soft_deletes => return Ok(()),
            _ => "delete",
        };
        visit(PendingChange { target, options, operation, time: change.time, row: Some(change.row) })
    })
}

/// Passes each change on without compaction. An update of a key becomes a delete and an insert.
struct ForwardingSink<'a, 'v> {
    routes: Vec<Vec<(&'a Target, CompactionOptions)>>,
    time: DateTimeValue,
    visit: &'a mut PendingChangeHandler<'v>,
    buffers: [Vec<u8>; 4],
}

impl ChangeSink for ForwardingSink<'_, '_> {
    fn accepts_transaction(&self, _time: DateTimeValue) -> bool {
        true
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        self.time = time;
        check_cancellation()
    }

    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let [old_row, new_row, old_key, new_key] = &mut self.buffers;
        for (target, options) in &self.routes[table_index] {
            let mut emit = |operation, row: Option<Row<'_>>| {
                (self.visit)(PendingChange { target, options, operation, time: self.time, row })
            };
            match change {
                Change::Insert(new) => emit("insert", Some(options.project_row(new, new_row)))?,
                Change::Delete(old) => emit("delete", Some(options.project_row(old, old_row)))?,
                Change::Truncate => emit("truncate", None)?,
                Change::Update { old, new } => {
                    let new = options.project_row(new, new_row);
                    let old = old.map_or(new, |old| options.project_row(old, old_row));
                    options.encode_key(old, old_key)?;
                    options.encode_key(new, new_key)?;
                    if old_key != new_key {
                        emit("delete", Some(old))?;
                    }
                    emit(if old_key == new_key { "update" } else { "insert" }, Some(new))?;
                }
            }
        }
        Ok(())
    }

    fn end_transaction(&mut self, _position: &dyn Fn() -> Result<Position>, _pausing: bool) -> Result<()> {
        Ok(())
    }
}
