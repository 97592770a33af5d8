//! Quarantines the rows of a derived target for which `select` or `where` fails.
//!
//! Invariant: the replicas have every source row, so a quarantined key is evaluated again at its next event.

use std::collections::HashSet;

use indexmap::IndexMap;
use nightload_core::connector::SavepointSupport;
use nightload_core::model::{DateTimeValue, Row, Value};
use nightload_core::sql::Relation;
use nightload_core::{Error, Result};

use super::savepoint::{INNER_SAVEPOINT, OnSuccess};
use super::{MAX_QUARANTINED_ROWS, require_within_limit};
use crate::apply::ChangeApplier;
use crate::apply::bad_rows::{Failures, Screening, Search, find_failing_inputs};
use crate::compaction::OwnedRow;
use crate::plan::{QueryPlan, Target};
use crate::sqlgen::{InputQuery, InputScope, StatementBuilder, VersionKinds};
use crate::state::{RefusedRow, WarehouseSession};

/// The search ends here. A key may fail in several versions, of which only its latest stays in quarantine.
const MAX_FAILING_VERSIONS: usize = 10 * MAX_QUARANTINED_ROWS;

impl ChangeApplier<'_> {
    pub(in crate::apply) fn quarantines_expressions(&self, builder: StatementBuilder<'_>) -> bool {
        builder.target.get_query().is_some() && self.quarantine.is_enabled(builder.model, builder.target_index)
    }

    /// The indexes of the replicas for whose versions an expression may fail and be quarantined.
    pub fn list_fallible_replicas(&self) -> HashSet<usize> {
        let model = &self.plan.model;
        let may_fail = |(index, target): &(usize, &Target)| {
            target.get_query().is_some_and(|query| query.list_expressions().any(|(_, value)| !value.is_column))
                && self.quarantine.is_enabled(model, *index)
        };
        model.targets.iter().enumerate().filter(may_fail).flat_map(|(_, target)| target.list_replicas()).collect()
    }

    /// Stages the changes to a derived target, without those that fail. `changed` marks the replicas with new versions.
    pub(in crate::apply) fn evaluate_with_quarantine(
        &mut self,
        builder: StatementBuilder<'_>,
        query: &QueryPlan,
        changed: &[bool],
        clock: DateTimeValue,
    ) -> Result<()> {
        let screening = self.screen.as_ref().map_or(Screening::Off, |screen| screen.screening);
        let can_recover = self.get_savepoint_support()? == SavepointSupport::AnyRowError;
        let expects_failure = screening != Screening::Off || self.quarantine.had_rows(builder.target);
        if screening <= Screening::Local && (can_recover || !expects_failure) {
            self.add_statements(builder.collect_events(query, changed, false, VersionKinds::All)?);
            self.clear_keys_with_events(builder)?;
            let evaluation = builder.evaluate_events(query, changed, clock, false)?;
            if !can_recover {
                self.add_statements(evaluation);
                return Ok(());
            }
            let evaluate = |applier: &mut Self| {
                applier.add_statements(evaluation);
                Ok(())
            };
            if self.try_in_savepoint(INNER_SAVEPOINT, OnSuccess::Keep, evaluate)?.is_ok() {
                return Ok(());
            }
        }
        self.add_statements(builder.collect_events(query, changed, true, VersionKinds::All)?);
        self.clear_keys_with_events(builder)?;
        let failures = self.try_inputs(builder, query, &builder.select_inputs(query, InputScope::Events)?)?;
        let has_rejects = !failures.rejects.is_empty();
        if has_rejects {
            self.add_statements(builder.load_rejected_events(failures.events));
            self.quarantine_rejected_keys(builder, query)?;
        }
        self.add_statements(builder.evaluate_events(query, changed, clock, has_rejects)?);
        Ok(())
    }

    /// The whole result of `query`, without the rows that fail if some are expected to.
    pub(in crate::apply) fn recompute_with_quarantine(
        &mut self,
        builder: StatementBuilder<'_>,
        query: &QueryPlan,
        clock: DateTimeValue,
    ) -> Result<Relation> {
        if self.screen.is_some() || self.quarantine.had_rows(builder.target) {
            self.add_statements(builder.list_all_keys_as_rejected(query, clock));
            self.quarantine_rejected_keys(builder, query)?;
        }
        let Some(table) = self.quarantine.get_rows(builder.target) else { return builder.build_full_query(query) };
        let key_load = builder.load_quarantined_keys(table.refused.iter().map(|row| row.key.as_row()))?;
        let (statements, rows) = builder.materialize_accepted_rows(query, clock)?;
        self.add_statements(key_load);
        self.add_statements(statements);
        Ok(rows)
    }

    /// Takes the keys that `collect_events` has listed out of the quarantine.
    pub(in crate::apply) fn clear_keys_with_events(&mut self, builder: StatementBuilder<'_>) -> Result<()> {
        let Some(table) = self.quarantine.get_rows(builder.target) else { return Ok(()) };
        self.add_statements(builder.load_quarantined_keys(table.refused.iter().map(|row| row.key.as_row()))?);
        self.execute_pending()?;
        let query = builder.select_quarantined_events();
        let mut cleared_indexes = HashSet::new();
        self.get_warehouse()?.scan_rows(&query.columns, &query.from, &mut |row| {
            cleared_indexes.extend(Value::decode(row.cell(0), &query.columns[0])?.as_int());
            Ok(())
        })?;
        let rows = &mut self.quarantine.get_rows_mut(builder.target).refused;
        let numbered_rows = (0..).zip(std::mem::take(rows));
        rows.extend(numbered_rows.filter(|(index, _)| !cleared_indexes.contains(index)).map(|(_, row)| row));
        Ok(())
    }

    /// Quarantines those keys in the temporary table `rejected` that fail as they are now.
    fn quarantine_rejected_keys(&mut self, builder: StatementBuilder<'_>, query: &QueryPlan) -> Result<()> {
        let failures = self.try_inputs(builder, query, &builder.select_inputs(query, InputScope::RejectedKeys)?)?;
        self.quarantine_failures(builder, failures);
        Ok(())
    }

    /// Quarantines each key of `failures`, with its latest error.
    pub(super) fn quarantine_failures(&mut self, builder: StatementBuilder<'_>, failures: Failures) {
        let mut events: Vec<_> = failures.events.iter().zip(failures.rejects).collect();
        events.sort_by_key(|(_, reject)| reject.committed_at);
        let get_key = |event: Row<'_>| OwnedRow::from_cells(event.cells().take(builder.target.key.len()));
        let latest_rejects: IndexMap<_, _> =
            events.into_iter().map(|(event, reject)| (get_key(event), reject)).collect();
        let rows = latest_rejects.into_iter().map(|(key, reject)| RefusedRow { key, fields: None, reject });
        self.quarantine.get_rows_mut(builder.target).refused.extend(rows);
    }

    /// Returns those of `inputs` for which an expression of `query` fails.
    pub(super) fn try_inputs(
        &mut self,
        builder: StatementBuilder<'_>,
        query: &QueryPlan,
        inputs: &InputQuery,
    ) -> Result<Failures> {
        self.execute_pending()?;
        let mut trial_connection = match (self.quarantine.trial_connection.take(), self.quarantine.package) {
            (Some(connection), _) => connection,
            (None, Some(package)) => WarehouseSession::connect(package)?,
            (None, None) => return Err(Error::failed("this transaction has no quarantine")),
        };
        let search = Search { max_failure_count: MAX_FAILING_VERSIONS };
        let failures =
            find_failing_inputs(builder, query, inputs, search, self.get_warehouse()?, &mut *trial_connection)?;
        self.quarantine.trial_connection = Some(trial_connection);
        if failures.rejects.len() >= MAX_FAILING_VERSIONS {
            require_within_limit(failures.rejects.len(), &builder.target.name)?;
        }
        Ok(failures)
    }
}
