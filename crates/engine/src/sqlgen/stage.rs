//! The layout of a target's stage and of its other temporary tables.
//!
//! Invariant: a staged row has the target's fields, then `OPERATION`, `COMMIT_TIME` and `RANK`, then its lookups.

use nightload_core::model::{Column, TableName, Type};
use nightload_core::sql::{Expr, JoinHint, Relation, Select, Statement, TableAlias};

use super::{PlannedStatement, S, StatementBuilder, strip_constraints};
use crate::compaction::Operation;

pub const OPERATION: &str = "nightload_op";
pub const COMMIT_TIME: &str = "nightload_at";
/// A `Rank`: above zero in a key's last row.
pub const RANK: &str = "nightload_last";

pub const INSERT: i64 = Operation::Insert as i64;
pub const UPDATE: i64 = Operation::Update as i64;
/// This operation and those above it are deletes.
pub const DELETE: i64 = Operation::Delete as i64;
pub const INSERT_THEN_DELETE: i64 = Operation::InsertThenDelete as i64;
pub const KEY_ONLY_DELETE: i64 = Operation::KeyOnlyDelete as i64;

/// A relation with the stage's columns.
#[derive(Debug, Clone)]
pub struct StagedRows {
    pub relation: Relation,
    pub joins: JoinHint,
}

impl StagedRows {
    pub(super) fn scan(&self) -> Select {
        Select::scan(&self.relation, S)
    }
}

pub fn is_delete(row: TableAlias<'_>) -> Expr {
    row.named(OPERATION).ge(DELETE)
}

pub fn is_upsert(row: TableAlias<'_>) -> Expr {
    row.named(OPERATION).lt(DELETE)
}

pub fn is_key_only_delete(row: TableAlias<'_>) -> Expr {
    row.named(OPERATION).eq(KEY_ONLY_DELETE)
}

pub fn is_last_change(row: TableAlias<'_>) -> Expr {
    row.named(RANK).gt(0)
}

impl StatementBuilder<'_> {
    /// The index of the target that a temporary table belongs to.
    pub fn find_owner_index(table: &TableName) -> Option<usize> {
        table.name.rsplit_once('_').filter(|_| table.schema.is_none())?.1.parse().ok()
    }

    pub fn get_temporary_table(&self, purpose: &str) -> TableName {
        TableName::new_temporary(format!("nightload_{purpose}_{}", self.target_index))
    }

    pub fn get_stage(&self) -> StagedRows {
        StagedRows { relation: self.get_temporary_table("stage").into(), joins: JoinHint::Seek }
    }

    pub fn create_stage(&self) -> PlannedStatement {
        self.create_temporary_table("stage", self.list_stage_columns())
    }

    /// A stage that later batches are merged into needs an index.
    pub fn create_indexed_stage(&self) -> PlannedStatement {
        let table = self.get_temporary_table("stage");
        Statement::CreateTemporaryTable { table, columns: self.list_stage_columns(), index: self.list_index_parts() }
            .into()
    }

    /// The fields as a temporary or work table has them.
    pub fn get_nullable_fields(&self) -> Vec<Column> {
        strip_constraints(self.target.fields.iter().map(|field| &field.column))
    }

    /// A column of nightload's own, in the warehouse's type for `ty`.
    pub(super) fn build_internal_column(&self, name: &str, ty: Type) -> Column {
        self.dialect.map_column(&Column::new(name, ty), true)
    }

    /// The stage's columns without the lookups.
    pub(super) fn list_change_columns(&self) -> Vec<Column> {
        let mut columns = self.get_nullable_fields();
        columns
            .push(Column { default: Some(INSERT.to_string()), ..self.build_internal_column(OPERATION, Type::Int16) });
        columns.push(self.build_internal_column(COMMIT_TIME, Type::INSTANT));
        columns.push(self.build_internal_column(RANK, Type::Int16));
        columns
    }

    /// Lookup columns are NULL in a stage, except in rows that were taken from the target or compared with it.
    pub(super) fn list_stage_columns(&self) -> Vec<Column> {
        let mut columns = self.list_change_columns();
        columns.extend(strip_constraints(self.target.lookups.iter().map(|lookup| &lookup.column)));
        columns
    }

    pub(super) fn list_fields(&self, row: TableAlias<'_>) -> Vec<Expr> {
        row.columns(self.target.fields.iter().map(|field| &field.column))
    }

    pub(super) fn list_lookups(&self, row: TableAlias<'_>) -> Vec<Expr> {
        row.columns(self.target.lookups.iter().map(|lookup| &lookup.column))
    }

    /// Adds the stage's lookup columns, yet to be resolved.
    pub(super) fn add_unresolved_lookups(&self, mut select: Select) -> Select {
        for lookup in &self.target.lookups {
            select = select.add_named_column(&lookup.column.name, self.build_null(&lookup.column));
        }
        select
    }

    pub(super) fn scan_temporary_table(&self, purpose: &str, alias: TableAlias<'_>) -> Select {
        Select::scan(self.get_temporary_table(purpose), alias)
    }

    pub(super) fn create_temporary_table(&self, purpose: &str, columns: Vec<Column>) -> PlannedStatement {
        Statement::CreateTemporaryTable { table: self.get_temporary_table(purpose), columns, index: Vec::new() }.into()
    }

    pub(super) fn fill_temporary_table(
        &self,
        purpose: &str,
        columns: Vec<Column>,
        select: Select,
        joins: JoinHint,
    ) -> PlannedStatement {
        Statement::Insert { table: self.get_temporary_table(purpose), columns, query: select.into(), joins }.into()
    }

    /// Creates a temporary table with the result of `select`.
    pub(super) fn materialize(
        &self,
        purpose: &str,
        columns: Vec<Column>,
        select: Select,
        joins: JoinHint,
    ) -> [PlannedStatement; 2] {
        [
            self.create_temporary_table(purpose, columns.clone()),
            self.fill_temporary_table(purpose, columns, select, joins),
        ]
    }
}
