//! A copy of a source table that leaves out the rows which the target has already.
//!
//! Invariant: `PartialCopy::rows`, with the target's live rows whose key is not in `PartialCopy::keys`, is the source
//! table. A key is therefore added to `keys` before the log changes its row in the target or in `rows`.

use std::sync::Arc;

use nightload_core::model::{DateTimeValue, Rows, TableName};
use nightload_core::sql::{JoinHint, Relation, Select, Statement, TableAlias, TableKind};

use super::keys::pick_key_spelling;
use super::{PlannedStatement, S, StatementBuilder, T};
use crate::compaction::ChangeBatch;
use crate::config::DeletePolicy;

const K: TableAlias<'_> = TableAlias("k");

/// Two work tables, or two temporary tables.
#[derive(Debug, Clone)]
pub struct PartialCopy {
    /// The source rows that the target lacks, or has with other values.
    pub rows: TableName,
    /// The keys whose rows in the target may differ from the source's. They may repeat.
    pub keys: TableName,
}

impl StatementBuilder<'_> {
    /// Creates `copy.keys`.
    pub fn create_unmatched_keys(&self, copy: &PartialCopy) -> Statement {
        let columns = self.list_key_columns();
        match self.classify_table(&copy.keys) {
            TableKind::Temporary => {
                Statement::CreateTemporaryTable { table: copy.keys.clone(), columns, index: Vec::new() }
            }
            kind => self.create_table(&copy.keys, kind, columns),
        }
    }

    pub fn load_unmatched_keys(&self, copy: &PartialCopy, keys: Arc<Rows>) -> Statement {
        Statement::BulkLoad {
            table: copy.keys.clone(),
            kind: self.classify_table(&copy.keys),
            columns: self.list_key_columns(),
            key: (0..self.target.key.len()).collect(),
            rows: keys,
        }
    }

    /// Adds the key of each of the rows `T` to `copy.keys`.
    pub fn insert_unmatched_keys(&self, copy: &PartialCopy, rows: Select) -> PlannedStatement {
        let query = rows.add_columns(self.list_key_values(T)).into();
        Statement::Insert { table: copy.keys.clone(), columns: self.list_key_columns(), query, joins: JoinHint::Scan }
            .into()
    }

    /// Follows `replay_batch` over `copy.rows`, which has then the source's rows for the keys of `batch`.
    pub fn record_replayed_keys(&self, copy: &PartialCopy, batch: &ChangeBatch) -> Vec<PlannedStatement> {
        let truncated_rows = batch.truncated_at.map(|_| self.scan_live_rows());
        let changed_rows = truncated_rows.into_iter().chain([self.scan_temporary_table("incoming", T)]);
        changed_rows.map(|rows| self.insert_unmatched_keys(copy, rows)).collect()
    }

    /// Moves the target's rows that `batch` is about to change into `copy`, if it had left them out. The log alone may
    /// not lead back to them, since the source may have had changes that it did not log.
    pub fn preserve_matched_rows(&self, copy: &PartialCopy, batch: &ChangeBatch) -> Vec<PlannedStatement> {
        let mut statements = self.load_incoming_rows(batch);
        let truncated_keys = batch.truncated_at.map(|_| self.scan_live_rows().add_columns(self.list_key_values(T)));
        let incoming_keys = Relation::from(self.get_temporary_table("incoming"));
        for changed_keys in truncated_keys.map(Relation::from).into_iter().chain([incoming_keys]) {
            statements.extend(self.subtract_keys(&changed_keys, &Relation::from(&copy.keys)));
            let query = self.join_remaining_keys().add_columns(self.list_fields(T)).into();
            let columns = self.get_nullable_fields();
            statements
                .push(Statement::Insert { table: copy.rows.clone(), columns, query, joins: JoinHint::Seek }.into());
            statements.push(self.insert_unmatched_keys(copy, self.scan_temporary_table("remaining", T)));
        }
        statements
    }

    /// Stages a delete of each live row whose key is in `copy.keys`, and not among `source_keys`.
    pub fn stage_unmatched_rows(
        &self,
        copy: &PartialCopy,
        source_keys: &Relation,
        time: DateTimeValue,
    ) -> Vec<PlannedStatement> {
        if self.target.deletes == DeletePolicy::Ignore {
            return Vec::new();
        }
        let mut statements = Vec::from(self.subtract_keys(&Relation::from(&copy.keys), source_keys));
        let deletes = self.select_as_deletes(self.join_remaining_keys(), self.build_instant(time));
        statements.push(self.fill_temporary_table("stage", self.list_stage_columns(), deletes, JoinHint::Seek));
        statements
    }

    /// Fills the temporary table `remaining` with the distinct `keys` that are not among `excluded_keys`.
    fn subtract_keys(&self, keys: &Relation, excluded_keys: &Relation) -> [PlannedStatement; 2] {
        let spellings = self.target.list_key_fields().map(|field| pick_key_spelling(field, S.column(&field.column)));
        let remaining_keys = Select::scan(keys, S)
            .add_left_join(excluded_keys, K, self.have_same_key(K, S))
            .add_filter(self.is_unmatched(K))
            .group_by(self.list_key_parts(S))
            .add_columns(spellings);
        self.materialize("remaining", self.list_key_columns(), remaining_keys, JoinHint::Scan)
    }

    /// As `T`: the live rows whose key is in the temporary table `remaining`.
    fn join_remaining_keys(&self) -> Select {
        self.scan_temporary_table("remaining", S)
            .add_driving_join(self.get_table(), T, self.have_same_key(T, S))
            .add_filter(self.is_live(T).and(!self.is_kept()))
    }
}
