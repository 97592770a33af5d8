//! Stages compacted changes, and fills in the values that the log left out as unchanged.
//!
//! Invariant: once a batch is staged, each row of the stage is complete, or is a key-only delete.

use std::sync::Arc;

use nightload_core::model::{Column, DateTimeValue, RowConverter, Rows, TableName, Type};
use nightload_core::sql::{Expr, Function, JoinHint, Select, Statement, TableAlias};
use nightload_core::{Error, ErrorKind};

use super::stage::{
    COMMIT_TIME, DELETE, INSERT, INSERT_THEN_DELETE, KEY_ONLY_DELETE, OPERATION, RANK, UPDATE, is_key_only_delete,
    is_last_change, is_upsert,
};
use super::{PlannedStatement, S, StatementBuilder, T, build_delete, require_no_rows};
use crate::compaction::{BatchEncoder, ChangeBatch, Operation};
use crate::config::DeletePolicy;

/// A text with a 1 for each field that the log left out, and a 0 for each other; NULL in a complete row.
pub(super) const UNCHANGED_MASK: &str = "nightload_unchanged";
/// The row that an earlier batch has staged for a key.
const P: TableAlias<'_> = TableAlias("p");

/// Where the values that the log left out are found.
#[derive(Clone, Copy, PartialEq)]
enum EarlierRows {
    Target,
    StageThenTarget,
}

impl StatementBuilder<'_> {
    pub fn build_row_converter(&self) -> RowConverter {
        let source_columns = self.target.fields.iter().map(|field| field.source_column.clone()).collect();
        RowConverter::new(source_columns, self.target.list_field_columns(), self.target.get_natural_key())
            .with_conversions(self.target.fields.iter().map(|field| field.conversion))
    }

    pub fn build_batch_encoder(&self) -> BatchEncoder {
        let target = self.target;
        let source_key = target.list_key_fields().map(|field| field.source_column.clone()).collect();
        let extras =
            [(OPERATION, Type::Int16), (COMMIT_TIME, Type::INSTANT), (RANK, Type::Int16), (UNCHANGED_MASK, Type::TEXT)];
        let can_skip_stage = target.supports_direct_load() && !target.needs_whole_batch() && target.keep.is_none();
        BatchEncoder {
            fields: self.build_row_converter(),
            key: RowConverter::new(source_key, self.list_key_columns(), (0..target.key.len()).collect())
                .with_conversions(target.list_key_fields().map(|field| field.conversion)),
            change_columns: extras.map(|(name, ty)| self.dialect.map_column(&Column::new(name, ty), false)),
            keeps_source_keys: false,
            has_soft_deletes: self.has_soft_deletes(),
            fills_deletes: target.needs_whole_batch(),
            separates_inserts: can_skip_stage && !target.has_weak_key() && !self.can_replace_rows(),
        }
    }

    /// A change's columns, then `UNCHANGED_MASK` and the key under which the unchanged values are found.
    fn list_incoming_columns(&self) -> Vec<Column> {
        let mut columns = self.list_change_columns();
        columns.push(self.dialect.map_column(&Column::new(UNCHANGED_MASK, Type::TEXT), false));
        for (index, field) in self.target.list_key_fields().enumerate() {
            columns.push(field.column.copy_without_constraints(get_origin_name(index)));
        }
        columns
    }

    /// The key that the incoming row `S` had before the batch.
    fn list_origin_key(&self) -> Vec<Expr> {
        (0..self.target.key.len()).map(|index| S.named(&get_origin_name(index))).collect()
    }

    pub fn load_rows(&self, table: TableName, columns: Vec<Column>, rows: &Arc<Rows>) -> Option<PlannedStatement> {
        let key = self.target.get_natural_key();
        let kind = self.classify_table(&table);
        (!rows.is_empty()).then(|| Statement::BulkLoad { table, kind, columns, key, rows: rows.clone() }.into())
    }

    /// Stages a batch in an empty stage.
    pub fn stage_batch(&self, batch: &ChangeBatch) -> Vec<PlannedStatement> {
        let mut statements = self.load_complete_rows("stage", batch);
        if !batch.partial_rows.is_empty() {
            statements.push(self.create_incoming_table());
            statements.extend(self.load_partial_rows(batch));
            statements.extend(self.complete_incoming_rows("stage", &batch.unchanged_fields, EarlierRows::Target));
        }
        statements
    }

    fn create_incoming_table(&self) -> PlannedStatement {
        self.create_temporary_table("incoming", self.list_incoming_columns())
    }

    fn load_complete_rows(&self, purpose: &str, batch: &ChangeBatch) -> Vec<PlannedStatement> {
        let table = self.get_temporary_table(purpose);
        let inserts = self.load_rows(table.clone(), self.get_nullable_fields(), &batch.inserted_rows);
        let others = self.load_rows(table, self.list_change_columns(), &batch.complete_rows);
        inserts.into_iter().chain(others).collect()
    }

    fn load_partial_rows(&self, batch: &ChangeBatch) -> Option<PlannedStatement> {
        self.load_rows(self.get_temporary_table("incoming"), self.list_incoming_columns(), &batch.partial_rows)
    }

    /// The incoming row `S` need not be staged, since an update can leave its unchanged values where they are.
    fn is_updated_in_place(&self) -> Option<Expr> {
        let target = self.target;
        let needs_stage =
            target.needs_whole_batch() || target.keep.is_some() || target.merges_keys() || self.has_key_spellings();
        (!needs_stage).then(|| self.is_update_of_same_key())
    }

    /// The incoming row `S` had its key before the batch.
    pub(super) fn is_update_of_same_key(&self) -> Expr {
        S.named(OPERATION).eq(UPDATE).and(self.has_key(S, self.list_origin_key()))
    }

    /// Runs after `stage_batch`, which has to read the rows as they were.
    pub fn update_in_place(&self, batch: &ChangeBatch) -> Option<PlannedStatement> {
        let condition = self.is_updated_in_place().filter(|_| !batch.partial_rows.is_empty())?;
        let mut assignments = Vec::new();
        for (index, field) in self.target.fields.iter().enumerate() {
            if !self.target.key.contains(&index) {
                assignments.push((
                    field.column.clone(),
                    self.fill_unchanged(&batch.unchanged_fields, index, T.column(&field.column)),
                ));
            }
        }
        assignments.extend(self.assign_metadata());
        let incoming = self.match_by_key(self.get_temporary_table("incoming"), condition, JoinHint::Seek);
        (!assignments.is_empty()).then(|| self.build_update(Some(incoming), assignments, Expr::TRUE))
    }

    /// A field of the incoming row `S`, or `earlier_value` if the log left it out.
    pub(super) fn fill_unchanged(&self, unchanged: &[bool], field_index: usize, earlier_value: Expr) -> Expr {
        let logged_value = S.column(&self.target.fields[field_index].column);
        if !unchanged[field_index] {
            return logged_value;
        }
        let mark = Function::Substring.call([S.named(UNCHANGED_MASK), Expr::Integer(field_index as i64 + 1), 1.into()]);
        Expr::if_else(mark.eq(Expr::Code("1".to_owned())), earlier_value, logged_value)
    }

    /// Fills the temporary table `incoming` with every row of `batch`.
    pub fn load_incoming_rows(&self, batch: &ChangeBatch) -> Vec<PlannedStatement> {
        let mut statements = vec![self.create_incoming_table()];
        statements.extend(self.load_complete_rows("incoming", batch));
        statements.extend(self.load_partial_rows(batch));
        statements
    }

    /// Stages a batch on top of earlier ones, in a stage from `create_indexed_stage`.
    /// `has_checked_keys` says that a snapshot of the source table shows whether its key is unique.
    pub fn merge_batch(&self, batch: &ChangeBatch, has_checked_keys: bool) -> Vec<PlannedStatement> {
        let mut statements = self.load_incoming_rows(batch);
        if self.target.has_weak_key() && !(has_checked_keys && self.target.deletes == DeletePolicy::Ignore) {
            statements.push(self.require_new_keys());
        }
        statements.extend(self.merge_incoming_rows(&batch.unchanged_fields));
        statements
    }

    /// Fails if an incoming insert has the key of a live row, staged or stored.
    fn require_new_keys(&self) -> PlannedStatement {
        let is_stored =
            Expr::all([P.named(OPERATION).is_null(), !self.is_unmatched(T), self.is_live(T), !self.is_kept()]);
        let incoming = self.join_staged_row(self.scan_temporary_table("incoming", S), self.have_same_key(P, S));
        let collisions = self
            .join_current_row(incoming)
            .add_filter(S.named(OPERATION).is_in([INSERT, INSERT_THEN_DELETE]))
            .add_filter(is_upsert(P).or(is_stored));
        let source = &self.target.source;
        if self.target.deletes == DeletePolicy::Ignore {
            let cause = format!("{source}: {{n}} inserted keys are in the warehouse, and may belong to two rows");
            let error = Error::new(ErrorKind::ReusedKey, cause).remedy("run `nightload reload`");
            return require_no_rows(collisions, JoinHint::Seek, Error { lost_tables: vec![source.clone()], ..error });
        }
        let cause = format!("{source}: {{n}} keys belonged to two rows at once, so the log cannot be followed by key");
        require_no_rows(collisions, JoinHint::Seek, Error::gap([source.clone()], cause))
    }

    /// Stages a delete of every live row, in a stage from `create_indexed_stage`.
    pub fn stage_truncate(&self, time: DateTimeValue) -> Vec<PlannedStatement> {
        let field_count = self.target.fields.len();
        let mut columns = self.list_key_columns();
        columns.extend(self.list_incoming_columns().split_off(field_count));
        let unchanged: Vec<_> = (0..field_count).map(|index| !self.target.key.contains(&index)).collect();
        let mask: String = unchanged.iter().map(|is_unchanged| if *is_unchanged { '1' } else { '0' }).collect();
        let add_deletes = |rows: Select, row: TableAlias<'_>| {
            let deletes = rows
                .add_columns(self.list_key_values(row))
                .add_columns([KEY_ONLY_DELETE.into(), self.build_instant(time), 1.into(), Expr::Code(mask.clone())])
                .add_columns(self.list_key_values(row));
            self.report_as(
                Operation::Delete,
                self.fill_temporary_table("incoming", columns.clone(), deletes, JoinHint::Seek),
            )
        };
        let stored_rows = self
            .join_staged_row(self.scan_live_rows(), self.have_same_key(P, T))
            .add_filter(P.named(OPERATION).is_null());
        let staged_rows = self.scan_temporary_table("stage", P).add_filter(is_last_change(P).and(is_upsert(P)));
        let mut statements =
            vec![self.create_incoming_table(), add_deletes(stored_rows, T), add_deletes(staged_rows, P)];
        statements.extend(self.merge_incoming_rows(&unchanged));
        statements
    }

    fn join_staged_row(&self, rows: Select, has_key: Expr) -> Select {
        rows.add_left_join(self.get_temporary_table("stage"), P, has_key.and(is_last_change(P)))
    }

    fn merge_incoming_rows(&self, unchanged: &[bool]) -> Vec<PlannedStatement> {
        let filled = self.get_temporary_table("filled");
        let stage = self.get_temporary_table("stage");
        let mut statements = vec![self.create_temporary_table("filled", self.list_change_columns())];
        statements.extend(self.complete_incoming_rows("filled", unchanged, EarlierRows::StageThenTarget));
        let mut replaced = self.match_by_key(&filled, Expr::TRUE, JoinHint::Seek);
        if self.target.history {
            let from = Some(self.match_by_key(&filled, is_last_change(S), JoinHint::Seek));
            let set = vec![(RANK.to_owned(), 0.into())];
            statements.push(Statement::Update { table: stage.clone(), from, set, filter: is_last_change(T) }.into());
            // A transaction that came in several batches still makes one version.
            replaced.on.push((T.named(COMMIT_TIME), S.named(COMMIT_TIME)));
        }
        statements.push(build_delete(&stage, Some(replaced), Expr::TRUE));
        let rank = Function::Coalesce.call([S.named(RANK), 1.into()]);
        let rows = Select::scan(filled, S).add_columns(self.list_fields(S)).add_columns([
            S.named(OPERATION),
            S.named(COMMIT_TIME),
            rank,
        ]);
        statements.push(self.fill_temporary_table("stage", self.list_change_columns(), rows, JoinHint::Seek));
        statements
    }

    /// Copies the incoming rows into the temporary table `purpose`, with their unchanged values filled in.
    fn complete_incoming_rows(
        &self,
        purpose: &str,
        unchanged: &[bool],
        earlier_rows: EarlierRows,
    ) -> [PlannedStatement; 2] {
        let is_origin = self.has_key(T, self.list_origin_key()).and(self.is_live(T));
        let mut rows = self.scan_temporary_table("incoming", S).add_left_join(self.get_table(), T, is_origin);
        let mut has_origin = !self.is_unmatched(T);
        let mut is_updated_in_place = self.is_updated_in_place().unwrap_or(Expr::FALSE);
        if earlier_rows == EarlierRows::StageThenTarget {
            rows = self.join_staged_row(rows, self.has_key(P, self.list_origin_key()));
            has_origin = is_upsert(P).or(P.named(OPERATION).is_null().and(has_origin)).is_true();
            is_updated_in_place = Expr::FALSE;
        }
        let is_partial = S.named(UNCHANGED_MASK).is_not_null();

        let is_orphan = Expr::all([is_partial.clone(), S.named(OPERATION).ne(KEY_ONLY_DELETE), !has_origin.clone()]);
        let source = &self.target.source;
        let cause =
            format!("{source}: the warehouse lacks {{n}} rows whose large values the log left out as unchanged");
        let require_origins =
            require_no_rows(rows.clone().add_filter(is_orphan), JoinHint::Seek, Error::gap([source.clone()], cause));

        for (index, field) in self.target.fields.iter().enumerate() {
            let earlier_value = match earlier_rows {
                EarlierRows::Target => T.column(&field.column),
                EarlierRows::StageThenTarget => {
                    Expr::if_else(P.named(OPERATION).is_null(), T.column(&field.column), P.column(&field.column))
                }
            };
            rows = rows.add_columns([self.fill_unchanged(unchanged, index, earlier_value)]);
        }
        let operation = Expr::if_else(is_key_only_delete(S).and(is_partial.clone()), DELETE, S.named(OPERATION));
        let completed = rows
            .add_columns([operation, S.named(COMMIT_TIME), S.named(RANK)])
            .add_filter((!is_partial).or(has_origin.and(!is_updated_in_place)));
        [require_origins, self.fill_temporary_table(purpose, self.list_change_columns(), completed, JoinHint::Seek)]
    }
}

fn get_origin_name(index: usize) -> String {
    format!("nightload_origin_{index}")
}
