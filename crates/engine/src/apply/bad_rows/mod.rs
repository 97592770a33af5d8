//! Bad rows: values that the warehouse cannot store, and rows for which an expression fails.
//!
//! A pass assumes that there is none. After an `ErrorKind::InvalidData` error it is repeated with a `Screen`, which tries
//! values and expressions on a second connection first, and leaves out the versions that fail.
//!
//! Invariant: a screened range of the log is one warehouse transaction. It commits only if a later source commit has
//! replaced every version that was left out, and it lists those versions in `nightload_rejects`. Tables with
//! `on_error = "quarantine"` are exempt: see `quarantine`.

mod bisect;
mod expressions;
mod values;

use std::collections::BTreeMap;

pub use bisect::Search;
use expressions::find_failing_rows;
pub use expressions::{Failures, describe_visible_key, find_failing_inputs};
use indexmap::IndexSet;
use nightload_core::connector::{Source, Warehouse};
use nightload_core::error::RowLocation;
use nightload_core::model::{DateTimeValue, Position, Rows};
use nightload_core::sql::{Dialect, Statement};
use nightload_core::{Error, Result};
use values::LogProber;
pub use values::{build_column_rules, diagnose_load, probe_table};

use super::routing::{TableRouting, add_gap_context};
use crate::compaction::{ChangeFilter, Reject, UnstorableRow};
use crate::config::Package;
use crate::plan::Model;
use crate::sqlgen::{InputScope, PlannedStatement, StatementBuilder};
use crate::state::{REJECTS, StateStore, WarehouseSession};

/// How much a pass tries before it loads.
#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Screening {
    #[default]
    Off,
    /// For a quarantine: the values that the loader can judge by itself, without reading them twice.
    Local,
    /// Every version in the log, and the changed rows of polled tables.
    Changes,
    /// Also every row of a derived table that is computed in full and, for a quarantine, every value of a copy.
    AllRows,
}

/// The part of the log to screen.
pub struct ProbeRange<'a> {
    pub from: &'a Position,
    pub to: &'a Position,
    /// Commits after this time are not read.
    pub until: Option<DateTimeValue>,
    /// The package's memory budget, in bytes.
    pub memory: usize,
}

/// The bad rows of one warehouse transaction. Each is paired with its target's index in the model.
pub struct Screen {
    pub screening: Screening,
    trial_connection: Box<dyn Warehouse>,
    rejects: Vec<(usize, Reject)>,
    /// Bad values that no commit in the log has replaced.
    current_rejects: Vec<(usize, Reject)>,
    /// The key and time of each event that was left out of a derived target.
    rejected_events: BTreeMap<usize, Rows>,
}

impl Screen {
    pub fn open(package: &Package, screening: Screening) -> Result<Option<Self>> {
        if screening == Screening::Off {
            return Ok(None);
        }
        Ok(Some(Self {
            screening,
            trial_connection: WarehouseSession::connect(package)?,
            rejects: Vec::new(),
            current_rejects: Vec::new(),
            rejected_events: BTreeMap::new(),
        }))
    }

    /// Records what a filter has withheld: versions that were `replaced`, and rows that the source still has.
    pub fn add_rejects(&mut self, target_index: usize, replaced: Vec<Reject>, current: Vec<UnstorableRow>) {
        self.rejects.extend(replaced.into_iter().map(|reject| (target_index, reject)));
        self.current_rejects.extend(current.into_iter().map(|row| (target_index, row.reject)));
    }

    /// A full copy of the target has loaded, so the source has replaced its bad values without logging that.
    pub fn mark_replaced(&mut self, target_index: usize) {
        self.rejects.extend(self.current_rejects.extract_if(.., |(index, _)| *index == target_index));
    }

    /// Tries the events that `StatementBuilder::collect_events` has listed, and returns the statements that list the failing ones.
    pub fn screen_events(
        &mut self,
        builder: StatementBuilder<'_>,
        warehouse: &mut dyn Warehouse,
    ) -> Result<Option<Vec<PlannedStatement>>> {
        let failures = find_failing_rows(
            builder,
            InputScope::Events,
            Search::ALL_FAILURES,
            warehouse,
            &mut *self.trial_connection,
        )?;
        if failures.rejects.is_empty() {
            return Ok(None);
        }
        self.rejects.extend(failures.rejects.into_iter().map(|reject| (builder.target_index, reject)));
        let all_events = self.rejected_events.entry(builder.target_index).or_default();
        failures.events.iter().for_each(|event| all_events.push(event));
        Ok(Some(builder.load_rejected_events(failures.events)))
    }

    /// Fails if a row of a derived target that is about to be computed in full is bad.
    pub fn screen_all_rows(&mut self, builder: StatementBuilder<'_>, warehouse: &mut dyn Warehouse) -> Result<()> {
        if self.screening == Screening::AllRows {
            self.require_good_rows(builder, InputScope::AllRows, warehouse)
        } else {
            Ok(())
        }
    }

    fn require_good_rows(
        &mut self,
        builder: StatementBuilder<'_>,
        scope: InputScope,
        warehouse: &mut dyn Warehouse,
    ) -> Result<()> {
        let failures =
            find_failing_rows(builder, scope, Search::FIRST_FAILURE, warehouse, &mut *self.trial_connection)?;
        match failures.rejects.first() {
            Some(reject) => Err(create_row_error(builder.model, builder.target_index, reject)),
            None => Ok(()),
        }
    }

    /// Fails if the source still has a value or a row that was left out.
    pub fn require_replaced(&mut self, model: &Model, warehouse: &mut dyn Warehouse) -> Result<()> {
        if let Some((target_index, reject)) = self.current_rejects.first() {
            return Err(create_row_error(model, *target_index, reject));
        }
        for (target_index, events) in std::mem::take(&mut self.rejected_events) {
            let builder = StatementBuilder::new(warehouse.dialect(), model, target_index, 0);
            let planned = builder.load_rejected_events(events);
            let statements: Vec<_> = planned.into_iter().map(|planned| planned.statement).collect();
            warehouse.execute_statements(&statements)?;
            self.require_good_rows(builder, InputScope::RejectedKeys, warehouse)?;
        }
        Ok(())
    }

    /// The statement that records the versions that were left out, if there are any.
    pub fn build_reject_insert(&self, model: &Model, store: &StateStore) -> Result<Option<Statement>> {
        let mut labelled_rejects = Vec::new();
        for (target_index, reject) in &self.rejects {
            labelled_rejects.extend(list_labels(model, *target_index).into_iter().map(|label| (label, reject)));
        }
        let Some((first_label, first)) = labelled_rejects.first() else { return Ok(None) };
        log::warn!(
            "leaving out {} replaced row versions, which {} lists; the first is {first_label}: key {}: {}",
            labelled_rejects.len(),
            store.get_table_name(&REJECTS),
            first.key,
            first.error
        );
        let rejects: Vec<_> = labelled_rejects.into_iter().map(|(label, reject)| (label, reject, None)).collect();
        store.build_reject_insert(&rejects).map(Some)
    }
}

/// Returns a filter for each of `targets` that is screened, or has rows that were withheld before. Each target has a
/// captured table. Beyond `Screening::Local`, `range` is read once to find its bad values.
pub fn create_filters(
    screen: Option<&mut Screen>,
    dialect: &'static dyn Dialect,
    source: &mut dyn Source,
    model: &Model,
    targets: Vec<(usize, Vec<UnstorableRow>)>,
    range: &ProbeRange<'_>,
) -> Result<Vec<Option<ChangeFilter>>> {
    let is_screened = screen.is_some();
    let Some(screen) = screen.filter(|screen| screen.screening != Screening::Local && !targets.is_empty()) else {
        let create_filter = |(index, earlier_rows): (usize, Vec<UnstorableRow>)| {
            let target = (is_screened || !earlier_rows.is_empty()).then(|| &model.targets[index])?;
            let options = model.build_compaction_options(target)?;
            Some(ChangeFilter::new(options, build_column_rules(target, Some(dialect)), earlier_rows))
        };
        return Ok(targets.into_iter().map(create_filter).collect());
    };
    let indexes: Vec<_> = targets.iter().map(|(index, _)| *index).collect();
    let TableRouting { captured_tables, routes } = TableRouting::new(model, &indexes);
    let targets = targets.into_iter().map(|(index, earlier_rows)| (&model.targets[index], earlier_rows));
    let targets = targets.filter_map(|(target, rows)| Some((target, model.build_compaction_options(target)?, rows)));
    let mut prober =
        LogProber::new(&mut *screen.trial_connection, targets.collect(), routes, range.until, range.memory / 4);
    source
        .require_change_log()?
        .read_changes(&captured_tables, range.from, range.to, &mut prober)
        .map_err(|error| add_gap_context(error, &captured_tables))?;
    prober.into_filters()
}

/// The user's tables that lack a version if the target does: for a replica, those that read it.
pub fn list_labels(model: &Model, target_index: usize) -> Vec<String> {
    let target = &model.targets[target_index];
    if target.replica.is_none() {
        return vec![target.get_label(model)];
    }
    let labels: IndexSet<_> = list_readers(model, target_index).flat_map(|reader| list_labels(model, reader)).collect();
    labels.into_iter().collect()
}

/// The indexes of the targets that are computed directly from the one at `target_index`.
pub fn list_readers(model: &Model, target_index: usize) -> impl Iterator<Item = usize> {
    let is_reader = move |index: &usize| model.targets[*index].list_replicas().any(|input| input == target_index);
    (0..model.targets.len()).filter(is_reader)
}

pub fn create_row_error(model: &Model, target_index: usize, reject: &Reject) -> Error {
    let target = &model.targets[target_index];
    let table = if target.replica.is_some() { &target.source } else { &target.name };
    // The key of a replica may itself be a value that no target shows.
    let key = target.replica.is_none().then(|| reject.key.clone());
    let row_location = Some(Box::new(RowLocation { table: table.clone(), key, column: reject.column.clone() }));
    let error = Error::invalid_data(format!("{table}: key {}: {}", reject.key, reject.error));
    Error { is_row_current: true, row_location, ..error }
}
