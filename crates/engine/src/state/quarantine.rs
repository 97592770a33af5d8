//! The rows of `nightload_rejects`: versions that were left out, and the rows that are in quarantine.
//!
//! Invariant: a row is in quarantine for as long as its latest source version is not loaded. Only such a row has a
//! `state`, which has what a later change needs to complete it.

use std::collections::BTreeMap;

use nightload_core::Result;
use nightload_core::connector::{Warehouse, query_records};
use nightload_core::model::{StableEncode, TableName, Type, Value, name};
use nightload_core::sql::{Expr, Function, Select, Statement, TableAlias, join_list};
use serde::{Deserialize, Serialize};

use super::layout::REJECTS;
use super::records::Checkpoint;
use super::session::WarehouseSession;
use super::store::StateStore;
use crate::compaction::{OwnedRow, Reject, UnstorableRow};
use crate::plan::Target;

const T: TableAlias<'_> = TableAlias::TARGET;

/// By the name of the target, which may be a replica.
pub type QuarantineMap = BTreeMap<TableName, TableQuarantine>;

/// The field names are those of the stored JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableQuarantine {
    /// A hash of the columns that the rows are encoded for.
    pub layout: String,
    pub unstorable: Vec<UnstorableRow>,
    pub refused: Vec<RefusedRow>,
}

/// A row for which an expression or a constraint of the warehouse has failed. Its cells have the warehouse's types.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RefusedRow {
    pub key: OwnedRow,
    /// `None` for a derived target, whose replicas have the values.
    pub fields: Option<OwnedRow>,
    pub reject: Reject,
}

/// A row of `nightload_rejects` that has a `state`.
pub struct QuarantineEntry {
    /// The user's table that lacks the row.
    pub label: String,
    pub reject: Reject,
    /// Its `state`: quarantined rows, each with the name of its target.
    pub parts: Vec<(TableName, TableQuarantine)>,
}

/// A row of `nightload_rejects`. Commands print it with these JSON names.
#[derive(Debug, Clone, Serialize)]
pub struct ListedReject {
    pub target: String,
    pub key: String,
    pub column: String,
    pub error: String,
    pub committed_at: jiff::Timestamp,
    /// False for a version that the source has replaced since.
    pub quarantined: bool,
}

impl TableQuarantine {
    pub fn hash_layout(target: &Target) -> String {
        let fields = join_list(&target.fields, |field| {
            let source = &field.source_column;
            let mask = source.mask.as_ref().map(|mask| mask.describe()).encode_stable();
            format!("{} {} {mask} {}", source.name, source.ty.encode_stable(), field.column.ty.encode_stable())
        });
        name::build_short_hash(&fields)
    }

    /// Whether its rows cannot be read for `target`, which must therefore be reconciled.
    pub fn is_outdated(&self, target: &Target) -> bool {
        self.layout != Self::hash_layout(target)
    }

    pub fn count_rows(&self) -> usize {
        self.unstorable.len() + self.refused.len()
    }

    pub fn list_rejects_mut(&mut self) -> impl Iterator<Item = &mut Reject> {
        let of_unstorable = self.unstorable.iter_mut().map(|row| &mut row.reject);
        of_unstorable.chain(self.refused.iter_mut().map(|row| &mut row.reject))
    }

    /// Each row's reject, and a quarantine with that row alone.
    pub fn split_rows(&self) -> impl Iterator<Item = (&Reject, Self)> {
        let build_empty = || Self { layout: self.layout.clone(), ..Self::default() };
        let unstorable = self
            .unstorable
            .iter()
            .map(move |row| (&row.reject, Self { unstorable: vec![row.clone()], ..build_empty() }));
        unstorable.chain(
            self.refused.iter().map(move |row| (&row.reject, Self { refused: vec![row.clone()], ..build_empty() })),
        )
    }
}

impl StateStore {
    fn match_quarantined(&self) -> Expr {
        self.match_package().and(T.named("state").is_not_null())
    }

    pub(super) fn read_quarantine(
        &self,
        warehouse: &mut dyn Warehouse,
        checkpoint: &Checkpoint,
    ) -> Result<QuarantineMap> {
        let mut tables = QuarantineMap::new();
        if !checkpoint.has_quarantined_rows {
            return Ok(tables);
        }
        for record in self.read_rows(warehouse, &REJECTS, &["state"], self.match_quarantined())? {
            let parts: Vec<(TableName, TableQuarantine)> = serde_json::from_str(record.get_text(0))?;
            for (name, part) in parts {
                let table = tables.entry(name).or_default();
                table.layout = part.layout;
                table.unstorable.extend(part.unstorable);
                table.refused.extend(part.refused);
            }
        }
        Ok(tables)
    }

    /// Each of `rejects` has its target's label, and its `state` if it is in quarantine.
    pub fn build_reject_insert(&self, rejects: &[(String, &Reject, Option<String>)]) -> Result<Statement> {
        let mut rows = Vec::new();
        for (label, reject, state) in rejects {
            let texts = [&self.package, label, &reject.key, &reject.column, &reject.error];
            let mut row = Vec::from(texts.map(|text| Value::Text(text)));
            row.extend([Value::Instant(reject.committed_at), state.as_deref().map_or(Value::Null, Value::Text)]);
            rows.push(row);
        }
        self.build_bulk_load(&REJECTS, &rows)
    }

    pub fn build_quarantine_replacement(&self, entries: &[QuarantineEntry]) -> Result<Vec<Statement>> {
        let mut rejects = Vec::new();
        for entry in entries {
            rejects.push((entry.label.clone(), &entry.reject, Some(serde_json::to_string(&entry.parts)?)));
        }
        let mut statements = vec![self.build_delete(&REJECTS, self.match_quarantined())];
        if !rejects.is_empty() {
            statements.push(self.build_reject_insert(&rejects)?);
        }
        Ok(statements)
    }

    /// Deletes the versions that were left out and have been replaced.
    pub fn build_replaced_reject_removal(&self) -> Statement {
        self.build_delete(&REJECTS, self.match_package().and(T.named("state").is_null()))
    }
}

impl WarehouseSession<'_> {
    fn has_reject_table(&self) -> bool {
        self.tables.contains(&self.store.get_table_name(&REJECTS))
    }

    /// Oldest first.
    pub fn list_rejects(&mut self) -> Result<Vec<ListedReject>> {
        let mut rejects = Vec::new();
        if !self.has_reject_table() {
            return Ok(rejects);
        }
        for quarantined in [false, true] {
            let has_state = if quarantined { T.named("state").is_not_null() } else { T.named("state").is_null() };
            let columns = ["target", "key", "column", "error", "committed_at"];
            let filter = self.store.match_package().and(has_state);
            for record in self.store.read_rows(&mut *self.warehouse, &REJECTS, &columns, filter)? {
                let [target, key, column, error] = [0, 1, 2, 3].map(|index| record.get_text(index).to_owned());
                let committed_at = record.parse_instant(4)?.to_timestamp()?;
                rejects.push(ListedReject { target, key, column, error, committed_at, quarantined });
            }
        }
        rejects.sort_by_cached_key(|reject| {
            (reject.committed_at, reject.target.clone(), reject.key.len(), reject.key.clone())
        });
        Ok(rejects)
    }

    /// By the label of the target.
    pub fn count_rejects(&mut self) -> Result<BTreeMap<String, u64>> {
        if !self.has_reject_table() {
            return Ok(BTreeMap::new());
        }
        let counts = Select::scan(self.store.get_table_name(&REJECTS), T)
            .add_filter(self.store.match_package())
            .group_by([T.named("target")])
            .add_named_column("label", T.named("target"))
            .add_named_column("row_count", Function::Count.call([]));
        let columns = [("label", Type::TEXT), ("row_count", Type::Int64)];
        let records = query_records(&mut *self.warehouse, &columns, &Select::scan(counts, TableAlias("c")))?;
        records.iter().map(|record| Ok((record.get_text(0).to_owned(), record.parse(1)?))).collect()
    }
}
