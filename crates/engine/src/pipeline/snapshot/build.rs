//! Fills and indexes the shadow table of each new target whose rows the warehouse computes: lookups, joins and
//! metadata columns. Dimensions come first, and are read from their own shadow or work tables.
//!
//! Invariant: a step commits together with the record that it is done, so each row is inserted once.

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Transaction, TransactionMode, Warehouse, build_fenced_error, count_rows};
use nightload_core::model::{DateTimeValue, Table, TableName};
use nightload_core::sql::{JoinHint, Relation, Select, Statement};
use nightload_core::{Error, Result};

use super::fill_method::{FillMethod, get_driving_index, get_rows_per_range};
use super::ranges::{BuildStep, read_range_summary, read_storage_id, schedule_build};
use super::seal::{Seal, discard_seal, get_seal_name};
use super::work_table::{SnapshotTable, SourceCopy, count_parallel_writers, list_writers};
use crate::apply::{ChangeApplier, GroupClocks, Screen, advance_commit_clock};
use crate::pipeline::context::LoadContext;
use crate::pipeline::threads::run_in_parallel;
use crate::planner::Plan;
use crate::sqlgen::{DrivingRange, StagedRows, StatementBuilder};
use crate::state::{PendingCopy, SnapshotHeader, StateStore, WarehouseSession, execute_in_transaction};

/// A target whose shadow table is complete.
pub struct BuiltTable {
    pub target_index: usize,
    /// Without the inferred members that later targets have added.
    pub row_count: u64,
    /// The shadow table, and those of its future-dated fact tables.
    pub work_tables: Vec<TableName>,
}

/// What the connections of one build share.
struct ShadowBuild<'a> {
    /// Its model has `shadow_tables`.
    plan: Plan,
    store: StateStore,
    fencing_token: String,
    /// Matches one row unless another loader has taken over.
    fence: Statement,
    run_id: i64,
    /// That of the commit that publishes the tables, or the one that `reserve_batch_id` has stored.
    batch_id: i64,
    /// The commit time of every row. The snapshot is published with this time or a later one.
    clock: DateTimeValue,
    group_clocks: GroupClocks,
    rows_per_range: u64,
    on_indexing: &'a (dyn Fn() + Sync),
}

/// Stores `seal`, and builds each target whose method is `FillMethod::Build`. Calls `on_indexing` when a large one starts
/// to build its indexes.
pub fn build_shadow_tables(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    copy: &SourceCopy,
    methods: &[FillMethod],
    seal: &Seal,
    on_indexing: &(dyn Fn() + Sync),
) -> Result<Vec<BuiltTable>> {
    let targets: Vec<_> = (0..methods.len()).filter(|index| methods[*index] == FillMethod::Build).collect();
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let mut build = ShadowBuild::new(context, plan, copy, methods, on_indexing)?;
    let session = &mut context.session.warehouse_session;
    let mut screen = Screen::open(session.package, context.recovery.screening)?;
    let mut earlier_builds = build.store.read_pending_copies(&mut *session.warehouse)?;
    let mut row_counts = Vec::new();
    for index in &targets {
        row_counts.push(build.count_driving_rows(&mut *session.warehouse, copy, *index)?);
    }
    if !earlier_builds.contains_key(&get_seal_name(&build.store).name) {
        let mut seal = seal.clone();
        seal.is_resumable = row_counts.iter().sum::<u64>() > build.rows_per_range;
        let mut applier = build.begin_transaction(&mut *session.warehouse)?;
        applier.add_statements(seal.build_inserts(&build.store, &build.fencing_token)?);
        commit_fenced(applier, build.fence.clone())?;
    }

    let mut built_tables = Vec::new();
    for (target_index, driving_row_count) in targets.into_iter().zip(row_counts) {
        if copy.is_caught_up {
            build.reserve_batch_id(session)?;
        }
        let builder = build.get_builder(target_index);
        let earlier_build = earlier_builds.remove(&builder.target.get_shadow_table().name);
        if let Some(screen) = screen.as_mut().filter(|_| builder.target.get_query().is_some()) {
            screen.screen_all_rows(builder, &mut *session.warehouse)?;
        }
        let row_count = match earlier_build {
            Some(earlier_build) => build.resume_build(session, builder, earlier_build)?,
            None if driving_row_count > build.rows_per_range => {
                build.start_build(session, builder, driving_row_count)?
            }
            None => build.build_small_table(&mut *session.warehouse, target_index)?,
        };
        let work_tables = builder.create_shadow_tables().into_iter().map(|(table, _)| table).collect();
        built_tables.push(BuiltTable { target_index, row_count, work_tables });
    }
    Ok(built_tables)
}

/// Commits if `fenced_update` matches one row.
fn commit_fenced(mut applier: ChangeApplier<'_>, fenced_update: Statement) -> Result<()> {
    if applier.query_row_count(fenced_update)? != 1 {
        return Err(build_fenced_error());
    }
    applier.commit()
}

/// Gives the dimensions every key that `rows` refer to, inserts those rows, and returns their number.
fn insert_with_members(
    applier: &mut ChangeApplier<'_>,
    builder: StatementBuilder<'_>,
    rows: &StagedRows,
) -> Result<u64> {
    applier.add_statements(builder.insert_inferred_members(rows));
    applier.query_row_count(builder.fill_new_table(rows, Some(JoinHint::Scan))?)
}

impl<'b> ShadowBuild<'b> {
    fn new(
        context: &LoadContext<'_, '_>,
        plan: &Plan,
        copy: &SourceCopy,
        methods: &[FillMethod],
        on_indexing: &'b (dyn Fn() + Sync),
    ) -> Result<Self> {
        let mut shadow_plan = plan.clone();
        for (index, target) in plan.model.targets.iter().enumerate() {
            match methods[index] {
                FillMethod::BulkLoad => shadow_plan.model.shadow_tables.insert(index, target.get_work_table()),
                FillMethod::Build => shadow_plan.model.shadow_tables.insert(index, target.get_shadow_table()),
                _ => None,
            };
            // A new replica has one live version of each key, so its rows need no filter.
            if target.replica.is_some() && methods[index] == FillMethod::BulkLoad {
                let metadata = &mut shadow_plan.model.targets[index].metadata_columns;
                metadata.valid_to = None;
                metadata.is_deleted = None;
            }
        }
        let session = &context.session.warehouse_session;
        let run_log = &context.run_log;
        let mut group_clocks = GroupClocks::read(session, &plan.model);
        group_clocks.advance_idle_groups(&plan.model, copy.end.time);
        Ok(Self {
            plan: shadow_plan,
            store: session.store.clone(),
            fencing_token: run_log.fencing_token.clone(),
            fence: session.store.build_checkpoint_update(&session.checkpoint, &run_log.fencing_token)?,
            // Between the runs of `--follow`, publishing starts the next one.
            run_id: if run_log.is_running() { run_log.run.run_id } else { session.checkpoint.last_run + 1 },
            batch_id: session.checkpoint.last_batch + 1,
            clock: advance_commit_clock(session.checkpoint.clock, copy.end.time),
            group_clocks,
            rows_per_range: get_rows_per_range(session.package),
            on_indexing,
        })
    }

    /// Takes a `batch_id` that no other commit gets, for inferred members that readers see before their target.
    fn reserve_batch_id(&mut self, session: &mut WarehouseSession<'_>) -> Result<()> {
        let mut checkpoint = session.checkpoint.clone();
        checkpoint.last_batch += 1;
        self.batch_id = checkpoint.last_batch;
        self.fence = self.store.build_checkpoint_update(&checkpoint, &self.fencing_token)?;
        commit_fenced(self.begin_transaction(&mut *session.warehouse)?, self.fence.clone())?;
        session.checkpoint = checkpoint;
        Ok(())
    }

    fn get_builder(&self, target_index: usize) -> StatementBuilder<'_> {
        StatementBuilder::new(self.store.dialect, &self.plan.model, target_index, self.run_id)
    }

    fn begin_transaction<'a>(&'a self, warehouse: &'a mut dyn Warehouse) -> Result<ChangeApplier<'a>> {
        check_cancellation()?;
        let mut applier =
            ChangeApplier::new(Transaction::begin(warehouse, TransactionMode::Write)?, &self.plan, self.run_id);
        applier.batch_id = self.batch_id;
        applier.group_clocks = self.group_clocks.clone();
        Ok(applier)
    }

    fn count_driving_rows(&self, warehouse: &mut dyn Warehouse, copy: &SourceCopy, index: usize) -> Result<u64> {
        match copy.find_table(get_driving_index(&self.plan, index)).and_then(SnapshotTable::get_row_count) {
            Some(row_count) => Ok(row_count),
            None => count_rows(warehouse, Select::scan_unaliased(self.get_builder(index).get_driving_table())),
        }
    }

    /// Creates the target's shadow tables, and records `steps` as pending.
    fn create_tables(
        &self,
        builder: StatementBuilder<'_>,
        storage_id: &str,
        steps: &[(i64, String)],
    ) -> Result<Vec<Statement>> {
        let mut statements = vec![Statement::CreateSchema(builder.target.name.schema.clone().unwrap_or_default())];
        for (table, creation) in builder.create_shadow_tables() {
            let chunks = if table == builder.target.get_shadow_table() { steps } else { &[] };
            statements.extend(self.replace_table(creation, table, storage_id, chunks)?);
        }
        Ok(statements)
    }

    /// Runs `creation` in place of an earlier `table`, and records the work table with its pending `chunks`.
    fn replace_table(
        &self,
        creation: Statement,
        table: TableName,
        storage_id: &str,
        chunks: &[(i64, String)],
    ) -> Result<Vec<Statement>> {
        let mut statements = Vec::from(self.store.build_work_table_removal(&table));
        statements.push(creation);
        let header = SnapshotHeader { table, fingerprint: storage_id.to_owned(), base: None };
        statements.extend(self.store.build_chunk_inserts(&header, chunks, &self.fencing_token)?);
        Ok(statements)
    }

    /// Takes one transaction, and returns the number of rows.
    fn build_small_table(&self, warehouse: &mut dyn Warehouse, target_index: usize) -> Result<u64> {
        let mut applier = self.begin_transaction(warehouse)?;
        let builder = applier.get_builder(target_index);
        let table = builder.target.get_shadow_table();
        applier.add_statements(self.create_tables(builder, "", &[(0, String::new())])?);
        let rows = builder.select_first_rows(None, self.clock)?;
        applier.extend_calendars(builder, &rows, self.clock)?;
        let row_count = insert_with_members(&mut applier, builder, &rows)?;
        applier.add_statements(builder.record_future_dated_rows(&rows, self.clock)?);
        applier.add_statements(builder.create_indexes(&Table::new(table.clone()), &self.fencing_token, true));
        applier.add_statement(Statement::Analyze(table.clone()));
        applier.add_statement(self.store.build_step_completion(&table, 0, row_count, &self.fencing_token));
        commit_fenced(applier, self.fence.clone())?;
        Ok(row_count)
    }

    fn start_build(
        &self,
        session: &mut WarehouseSession<'_>,
        builder: StatementBuilder<'_>,
        driving_row_count: u64,
    ) -> Result<u64> {
        let schedule = schedule_build(&mut *session.warehouse, builder, driving_row_count, self.rows_per_range)
            .map_err(|error| self.plan.add_target_context(error))?;
        let mut steps = Vec::new();
        for (number, step) in (0..).zip(&schedule.steps) {
            steps.push((number, serde_json::to_string(step)?));
        }
        let mut applier = self.begin_transaction(&mut *session.warehouse)?;
        applier.add_statements(self.create_tables(builder, &schedule.storage_id, &steps)?);
        if let Some(table) = builder.get_orphan_table() {
            applier.add_statements(self.replace_table(builder.create_orphan_table(&table), table, "", &[])?);
        }
        commit_fenced(applier, self.fence.clone())?;
        log::info!("building {} in {} steps", builder.target.name, steps.len());
        self.run_steps(session, builder, (0..).zip(schedule.steps).collect())
    }

    fn resume_build(
        &self,
        session: &mut WarehouseSession<'_>,
        builder: StatementBuilder<'_>,
        earlier_build: PendingCopy,
    ) -> Result<u64> {
        let mut steps = Vec::new();
        for (number, state) in &earlier_build.chunks {
            steps.push((*number, serde_json::from_str(state)?));
        }
        steps.sort_by_key(|(number, _)| *number);
        let storage_id = earlier_build.header.map(|header| header.fingerprint).unwrap_or_default();
        let has_ranges = steps.iter().any(|(_, step)| matches!(step, BuildStep::Fill { .. }));
        if has_ranges && !storage_id.is_empty() && read_storage_id(&mut *session.warehouse, builder)? != storage_id {
            discard_seal(session)?;
            let table = builder.get_driving_table();
            return Err(Error::transient(format!("{table} was rewritten, so the build from it starts over")));
        }
        log::info!("going on with the build of {}: {} steps are left", builder.target.name, steps.len());
        self.run_steps(session, builder, steps)
    }

    /// Runs the pending `steps`, and returns the number of rows that all steps have inserted.
    fn run_steps(
        &self,
        session: &mut WarehouseSession<'_>,
        builder: StatementBuilder<'_>,
        steps: Vec<(i64, BuildStep)>,
    ) -> Result<u64> {
        let is_fill = |(_, step): &(i64, BuildStep)| matches!(step, BuildStep::Fill { .. });
        // Only the ranges are independent of each other.
        for phase in steps.chunk_by(|left, right| is_fill(left) && is_fill(right)) {
            let mut extra_writers = Vec::new();
            // With the fewest writers that need no further round, the last round is as full as the others.
            let round_count = phase.len().div_ceil(count_parallel_writers().min(session.warehouse.get_max_writers()));
            for _ in 1..phase.len().div_ceil(round_count) {
                extra_writers.push(WarehouseSession::connect(session.package)?);
            }
            let writers = list_writers(&mut session.warehouse, &mut extra_writers);
            run_in_parallel(writers, phase.iter().collect(), |writer, (number, step)| {
                self.run_step(&mut **writer, builder.target_index, *number, step)
            })?;
        }
        self.store.sum_step_row_counts(&mut *session.warehouse, &builder.target.get_shadow_table())
    }

    fn run_step(&self, warehouse: &mut dyn Warehouse, index: usize, number: i64, step: &BuildStep) -> Result<()> {
        let table = self.plan.model.targets[index].get_shadow_table();
        if matches!(step, BuildStep::Index) {
            (self.on_indexing)();
            self.create_indexes(warehouse, index).map_err(|error| self.plan.add_target_context(error))?;
        }
        let mut applier = self.begin_transaction(warehouse)?;
        let builder = applier.get_builder(index);
        let mut row_count = 0;
        match step {
            BuildStep::ExtendCalendars => {
                applier.extend_calendars(builder, &builder.select_first_rows(None, self.clock)?, self.clock)?;
            }
            BuildStep::Fill { columns, range } => {
                row_count =
                    self.fill_range(&mut applier, builder, DrivingRange { columns, range, header_range: None })?;
            }
            BuildStep::InferMembers => row_count = self.insert_orphan_rows(&mut applier, builder)?,
            BuildStep::Index => applier.add_statements([Statement::Analyze(table.clone())]),
        }
        commit_fenced(applier, self.store.build_step_completion(&table, number, row_count, &self.fencing_token))
    }

    /// Returns the number of rows that it has inserted.
    fn fill_range(
        &self,
        applier: &mut ChangeApplier<'_>,
        builder: StatementBuilder<'_>,
        range: DrivingRange<'_>,
    ) -> Result<u64> {
        let summary = read_range_summary(applier.get_warehouse()?, builder, range)?;
        let rows = builder
            .select_first_rows(Some(DrivingRange { header_range: summary.header_range, ..range }), self.clock)?;
        // Reading a large joined table in full for each range would take quadratic time.
        let joins = (!self.joins_large_table(builder.target_index)).then_some(JoinHint::Scan);
        let entries = StagedRows { joins: joins.unwrap_or(JoinHint::Seek), ..rows.clone() };
        applier.add_statements(builder.record_future_dated_rows(&entries, self.clock)?);
        let Some(orphan_table) = builder.get_orphan_table() else {
            return applier.query_row_count(builder.fill_new_table(&rows, joins)?);
        };
        let row_count = applier.query_row_count(builder.fill_resolved_rows(&rows, joins)?)?;
        let mut found_count = row_count;
        for insert in builder.collect_orphan_rows(&orphan_table, &rows, joins)? {
            // Each driving row gives at most one row, so a full count ends the search.
            if found_count == summary.row_count {
                break;
            }
            found_count += applier.query_row_count(insert)?;
        }
        Ok(row_count)
    }

    /// Drops the orphan table, and returns the number of its rows.
    fn insert_orphan_rows(&self, applier: &mut ChangeApplier<'_>, builder: StatementBuilder<'_>) -> Result<u64> {
        let Some(table) = builder.get_orphan_table() else { return Ok(0) };
        let mut row_count = count_rows(applier.get_warehouse()?, Select::scan_unaliased(&table))?;
        if row_count > 0 {
            let rows = builder.select_as_staged(&Relation::from(&table), self.clock, JoinHint::Scan);
            row_count = insert_with_members(applier, builder, &rows)?;
        }
        applier.add_statements(self.store.build_work_table_removal(&table));
        Ok(row_count)
    }

    fn joins_large_table(&self, target_index: usize) -> bool {
        let targets = &self.plan.model.targets;
        // The first replica is the driving table.
        let driving_count = usize::from(targets[target_index].get_query().is_some());
        targets[target_index].list_dependencies().skip(driving_count).any(|dependency| {
            let input = targets[get_driving_index(&self.plan, dependency)].get_input();
            input.is_some_and(|input| input.table.estimated_rows > self.rows_per_range)
        })
    }

    /// Drops the work table to make room, and then builds each missing index in a transaction of its own.
    fn create_indexes(&self, warehouse: &mut dyn Warehouse, target_index: usize) -> Result<()> {
        let builder = self.get_builder(target_index);
        let target = builder.target;
        if target.get_input().is_some() {
            let mut applier = self.begin_transaction(warehouse)?;
            applier.add_statements(self.store.build_work_table_removal(&target.get_work_table()));
            commit_fenced(applier, self.fence.clone())?;
        }
        let table = target.get_shadow_table();
        let Some(definition) = warehouse.describe_tables(std::slice::from_ref(&table))?.pop().flatten() else {
            return Err(Error::transient(format!("the work table {table} was dropped")));
        };
        for index in builder.create_indexes(&definition, &self.fencing_token, true) {
            check_cancellation()?;
            execute_in_transaction(warehouse, &[index.statement])?;
        }
        Ok(())
    }
}
