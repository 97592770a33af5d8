//! Finds the keys of a derived table that a batch affects.
//!
//! Invariant: while a batch is applied, a replica has a version for each commit that changed a column that is read. An
//! event is a key of the table and a commit that changed the row with that key, or a row that it joins.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, TextComparison, Type};
use nightload_core::sql::{Expr, Function, JoinHint, Select, TableAlias};

use super::history::{VERSION_END, VERSION_START};
use super::keys::pick_key_spelling;
use super::stage::{COMMIT_TIME, is_key_only_delete};
use super::value_updates::IS_VALUE_UPDATE;
use super::{PlannedStatement, S, StatementBuilder};
use crate::plan::{KeyJoin, QueryPlan, ScanId, Target};

/// Which of a batch's events to list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventScope {
    EveryVersion,
    /// Of a joined table, only each row's last version is followed to the rows that reference it.
    LastVersions(VersionKinds),
    /// Every event of the keys that are staged as key-only deletes.
    DeletedKeys,
}

/// Which of a replica's new versions cause events. See `value_updates`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VersionKinds {
    All,
    ValueUpdates,
    Others,
}

impl VersionKinds {
    fn includes(self, version: TableAlias<'_>) -> Expr {
        let flag = version.named(IS_VALUE_UPDATE);
        match self {
            Self::All => Expr::TRUE,
            Self::ValueUpdates => flag.is_not_null(),
            Self::Others => flag.is_null(),
        }
    }
}

/// One join on the path from a changed table to the table that has the key.
struct JoinStep {
    referenced: ScanId,
    referencing: ScanId,
    condition: Expr,
}

pub(super) fn get_replica_alias(scan: ScanId) -> String {
    format!("m{scan}")
}

impl StatementBuilder<'_> {
    /// For a replica: the columns by which it references other tables, one list for each join.
    pub(super) fn list_join_columns(&self) -> Vec<Vec<(String, TextComparison)>> {
        let mut lists = Vec::new();
        for query in self.model.targets.iter().filter_map(Target::get_query) {
            for join in query.list_joins() {
                if query.get_scan(join.condition.get_referencing_scan()).replica == self.target_index {
                    let pairs =
                        join.condition.on.iter().zip(self.for_replica(query, join.right).target.list_key_fields());
                    lists.push(
                        pairs
                            .map(|(on, key_field)| (on.column.name.clone(), key_field.get_key_normalization()))
                            .collect(),
                    );
                }
            }
        }
        lists
    }

    /// The joins that lead from `referenced` to the table that has the key.
    fn list_join_path(&self, query: &QueryPlan, mut referenced: ScanId) -> Vec<JoinStep> {
        let mut path = Vec::new();
        while let Some(join) = query.find_join(referenced) {
            let referencing = join.condition.get_referencing_scan();
            let referenced_row = TableAlias(&get_replica_alias(referenced));
            let condition =
                self.for_replica(query, referenced).has_key(referenced_row, self.list_reference(query, join));
            path.push(JoinStep { referenced, referencing, condition });
            referenced = referencing;
        }
        path
    }

    fn join_replica(&self, rows: Select, query: &QueryPlan, scan: ScanId, condition: Expr) -> Select {
        let table = self.for_replica(query, scan).get_table();
        rows.add_driving_join(table, TableAlias(&get_replica_alias(scan)), condition)
    }

    fn was_row_live(&self, query: &QueryPlan, scan: ScanId, time: &Expr) -> Expr {
        let replica = self.for_replica(query, scan);
        let row = TableAlias(&get_replica_alias(scan));
        Expr::all([replica.was_committed(row, time), replica.is_valid_at(row, time), !replica.is_soft_deleted(row)])
    }

    /// Selects the key of the table `key`, and `time`.
    pub(super) fn add_event_columns(&self, rows: Select, query: &QueryPlan, key: ScanId, time: Expr) -> Select {
        let key_values = self.for_replica(query, key).list_key_values(TableAlias(&get_replica_alias(key)));
        rows.add_columns(key_values).add_columns([time])
    }

    /// The events that the new versions of the table `changed` cause for the keys of the table `key`.
    pub(super) fn select_events(
        &self,
        query: &QueryPlan,
        changed: ScanId,
        key: ScanId,
        scope: EventScope,
    ) -> Result<Vec<Select>> {
        let replica = self.for_replica(query, changed);
        // Pairing each version with each referencing row is quadratic if both are many.
        let seeks_versions = changed != key && replica.get_seekable_validity().is_some();
        let version = TableAlias(&get_replica_alias(changed));
        let select_for_versions = |condition| self.select_version_events(query, changed, key, condition);
        Ok(match scope {
            EventScope::DeletedKeys if seeks_versions => self.seek_events_of_deleted_keys(query, changed, key)?,
            EventScope::DeletedKeys => Vec::from_iter(self.select_events_of_deleted_keys(query, changed, key)),
            EventScope::LastVersions(kinds) => {
                let is_last = if changed == key { Expr::TRUE } else { version.named(VERSION_END).is_null() };
                let is_needed = Expr::all([is_last, kinds.includes(version), self.is_not_appended(query, key)]);
                let has_appended_events = changed != key && kinds != VersionKinds::ValueUpdates;
                let appended_events = self.select_appended_events(query, changed, key).filter(|_| has_appended_events);
                std::iter::once(select_for_versions(is_needed)).chain(appended_events).collect()
            }
            EventScope::EveryVersion if seeks_versions => {
                let min_start = self.build_instant(DateTimeValue::MIN_VALID_FROM);
                let first_events = select_for_versions(version.named(VERSION_START).eq(min_start.clone()));
                let later_versions = replica.group_events("versions").add_filter(S.named(VERSION_START).gt(min_start));
                let rows = self.join_referencing_rows(Select::scan(later_versions, version), query, changed);
                let later_events = self.select_closing_events(rows, query, changed, key)?;
                std::iter::once(first_events).chain(later_events).collect()
            }
            EventScope::EveryVersion => {
                vec![select_for_versions(self.is_not_appended(query, key))]
            }
        })
    }

    /// The events of those new versions of the table `changed` that meet `condition`.
    fn select_version_events(&self, query: &QueryPlan, changed: ScanId, key: ScanId, condition: Expr) -> Select {
        let version = TableAlias(&get_replica_alias(changed));
        let time = version.named(COMMIT_TIME);
        let mut rows = self.for_replica(query, changed).scan_temporary_table("versions", version);
        rows = rows.add_filter(version.named(VERSION_START).is_not_null());
        if changed != key {
            rows = rows.add_filter(self.was_row_live(query, key, &time));
        }
        let rows = self.join_referencing_rows(rows.add_filter(condition), query, changed);
        self.add_event_columns(rows, query, key, time)
    }

    /// Follows the join path from `rows`, which have the key of the table `referenced`.
    pub(super) fn join_referencing_rows(&self, mut rows: Select, query: &QueryPlan, referenced: ScanId) -> Select {
        for step in self.list_join_path(query, referenced) {
            rows = self.join_replica(rows, query, step.referencing, step.condition);
        }
        rows
    }

    /// Follows the join path in reverse, from the keys that are staged as deletes to the table `last`.
    pub(super) fn join_rows_of_deleted_keys(&self, query: &QueryPlan, last: ScanId, key: ScanId) -> Select {
        let has_staged_key =
            self.for_replica(query, key).has_key(TableAlias(&get_replica_alias(key)), self.list_key_values(S));
        let mut rows =
            self.join_replica(self.get_stage().scan(), query, key, has_staged_key).add_filter(is_key_only_delete(S));
        for step in self.list_join_path(query, last).into_iter().rev() {
            rows = self.join_replica(rows, query, step.referenced, step.condition);
        }
        rows
    }

    fn select_events_of_deleted_keys(&self, query: &QueryPlan, changed: ScanId, key: ScanId) -> Option<Select> {
        self.select_commit_events(self.join_rows_of_deleted_keys(query, changed, key), query, changed, key)
    }

    /// Like `select_events_of_deleted_keys`, reading only the versions of `changed` that each referencing row has met.
    fn seek_events_of_deleted_keys(&self, query: &QueryPlan, changed: ScanId, key: ScanId) -> Result<Vec<Select>> {
        let Some(join) = query.find_join(changed) else { return Ok(Vec::new()) };
        let referencing = join.condition.get_referencing_scan();
        let Some(referenced_since) = self.get_commit_time(query, referencing) else { return Ok(Vec::new()) };
        let rows = self.join_rows_of_deleted_keys(query, referencing, key);

        // A key's first version closes no other, and is valid from before its commit.
        let version = TableAlias(&get_replica_alias(changed));
        let is_first_match = self.for_replica(query, changed).match_version(
            version,
            self.list_reference(query, join),
            &referenced_since,
        );
        let first_versions = self.join_replica(rows.clone(), query, changed, is_first_match);
        let first_events = self.select_commit_events(first_versions, query, changed, key);
        Ok(first_events.into_iter().chain(self.select_closing_events(rows, query, changed, key)?).collect())
    }

    /// An event for each of `rows` whose version of the table `changed` was committed in this batch.
    fn select_commit_events(&self, rows: Select, query: &QueryPlan, changed: ScanId, key: ScanId) -> Option<Select> {
        let time = self.get_commit_time(query, changed)?;
        let was_live = if changed == key { Expr::TRUE } else { self.was_row_live(query, key, &time) };
        let batch_start = self.for_replica(query, changed).select_batch_time(Function::Min);
        let rows = rows.add_filter(was_live.and(time.clone().ge(batch_start)));
        Some(self.add_event_columns(rows, query, key, time))
    }

    /// An event for each commit of this batch that closed a version of `changed` while one of `rows` referenced it.
    /// `rows` have every other table of the join path. Each reads one range of the key index of `changed`.
    fn select_closing_events(
        &self,
        rows: Select,
        query: &QueryPlan,
        changed: ScanId,
        key: ScanId,
    ) -> Result<Option<Select>> {
        const CLOSED: TableAlias<'_> = TableAlias("c");
        let replica = self.for_replica(query, changed);
        let (Some(join), Some((_, valid_to))) = (query.find_join(changed), replica.get_validity_columns()) else {
            return Ok(None);
        };
        let time = CLOSED.column(valid_to);
        let path_scans: Vec<_> = self.list_join_path(query, changed).iter().map(|step| step.referencing).collect();
        let mut conditions = vec![replica.has_key(CLOSED, self.list_reference(query, join))];
        if let Some(as_of) = join.condition.as_of.as_ref().filter(|as_of| path_scans.contains(&as_of.scan)) {
            // A later version does not concern a row that is dated before it.
            let row_time = TableAlias(&get_replica_alias(as_of.scan)).column(&as_of.column);
            conditions.push(time.clone().le(self.convert_to_utc(row_time, &as_of.column)?));
        }
        for scan in path_scans {
            conditions.extend(self.get_commit_time(query, scan).map(|start| time.clone().ge(start)));
            // A join with `at` goes on reading a version after its end.
            let is_dated = query.find_join(scan).is_some_and(|join| join.condition.as_of.is_some());
            if let Some((_, row_end)) = self.for_replica(query, scan).get_validity_columns().filter(|_| !is_dated) {
                let row_end = TableAlias(&get_replica_alias(scan)).column(row_end);
                let batch_end = replica.select_batch_time(Function::Max);
                conditions.push(time.clone().le(Function::Coalesce.call([row_end, batch_end])));
            }
        }
        conditions.push(time.clone().ge(replica.select_batch_time(Function::Min)));
        // An outer join under an opaque filter cannot be moved before the joins that give its bounds.
        let rows = rows
            .add_left_join(replica.get_table(), CLOSED, Expr::all(conditions))
            .add_filter(self.was_row_live(query, key, &time).is_true());
        Ok(Some(self.add_event_columns(rows, query, key, time)))
    }

    /// The key that the referencing row of `join` holds.
    fn list_reference(&self, query: &QueryPlan, join: &KeyJoin) -> Vec<Expr> {
        let row = TableAlias(&get_replica_alias(join.condition.get_referencing_scan()));
        self.for_replica(query, join.right).list_join_key(&join.condition.on, |on| row.column(&on.column))
    }

    /// When the version of the table `scan` was committed.
    fn get_commit_time(&self, query: &QueryPlan, scan: ScanId) -> Option<Expr> {
        let changed_at = self.for_replica(query, scan).target.metadata_columns.changed_at.as_ref()?;
        Some(TableAlias(&get_replica_alias(scan)).column(changed_at))
    }

    /// For a replica: the first or last commit time of its new versions, as `aggregate` is `Min` or `Max`.
    fn select_batch_time(&self, aggregate: Function) -> Expr {
        const V: TableAlias<'_> = TableAlias("v");
        if let Some(keys) = self.get_appended_keys() {
            return self.build_instant(if aggregate == Function::Min { keys.first_commit } else { keys.last_commit });
        }
        let time = self
            .scan_temporary_table("versions", V)
            .add_filter(V.named(VERSION_START).is_not_null())
            .add_columns([aggregate.call([V.named(COMMIT_TIME)])]);
        Expr::Subquery(Box::new(time.into()))
    }

    pub(super) fn list_event_columns(&self) -> Vec<Column> {
        let mut columns = self.list_key_columns();
        columns.push(self.build_internal_column(COMMIT_TIME, Type::INSTANT));
        columns
    }

    /// Groups the events in the temporary table `purpose` by key, and selects the key.
    pub(super) fn group_events(&self, purpose: &str) -> Select {
        let mut groups = self.scan_temporary_table(purpose, S).group_by(self.list_key_parts(S));
        for field in self.target.list_key_fields() {
            groups = groups.add_named_column(&field.column.name, pick_key_spelling(field, S.column(&field.column)));
        }
        groups
    }

    pub(super) fn select_distinct_events(&self, purpose: &str) -> Select {
        self.group_events(purpose).group_by([S.named(COMMIT_TIME)]).add_columns([S.named(COMMIT_TIME)])
    }

    pub(super) fn select_last_events(&self, purpose: &str) -> Select {
        self.group_events(purpose).add_named_column(COMMIT_TIME, Function::Max.call([S.named(COMMIT_TIME)]))
    }

    /// Creates the temporary table `purpose`, with the events of `query` within `scope`.
    pub(super) fn materialize_events(
        &self,
        purpose: &str,
        query: &QueryPlan,
        changed: &[bool],
        scope: EventScope,
    ) -> Result<Vec<PlannedStatement>> {
        let mut statements = vec![self.create_temporary_table(purpose, self.list_event_columns())];
        for events in self.build_affected_keys(query, query.get_root(), changed, scope)? {
            statements.push(self.fill_temporary_table(purpose, self.list_event_columns(), events, JoinHint::Seek));
        }
        Ok(statements)
    }

    /// Lists the events of the `changed` replicas' new versions. With `is_screened`, all that could be evaluated,
    /// and otherwise those of `kinds`.
    pub fn collect_events(
        &self,
        query: &QueryPlan,
        changed: &[bool],
        is_screened: bool,
        kinds: VersionKinds,
    ) -> Result<Vec<PlannedStatement>> {
        let scope =
            if self.target.history || is_screened { EventScope::EveryVersion } else { EventScope::LastVersions(kinds) };
        self.materialize_events("events", query, changed, scope)
    }
}
