//! Gives a replica the rows and values that the pending log starts from, after an edit of the package file.
//!
//! Invariant: these statements open no version.

use nightload_core::Result;
use nightload_core::model::{Cell, InitialValue, Table, Value};
use nightload_core::sql::{Dialect, Expr, JoinHint, Relation, Select, Statement};

use super::{PlannedStatement, S, StatementBuilder, T, assign_staged, strip_constraints};
use crate::plan::model::Field;

impl StatementBuilder<'_> {
    /// Reads the live rows of the target `copy_index` into a temporary table with the replica's columns, and returns
    /// that. `columns` pairs each field to read, besides the key, with the name of its column in that target.
    pub fn read_copy_rows(&self, copy_index: usize, columns: &[(usize, &str)]) -> (Relation, [PlannedStatement; 2]) {
        let copy = self.for_target(copy_index);
        let copy_key = copy.target.list_key_indexes().into_iter().map(|index| &*copy.target.fields[index].column.name);
        let key = self.target.list_key_indexes().into_iter().zip(copy_key);
        let (indexes, names): (Vec<_>, Vec<_>) = key.chain(columns.iter().copied()).unzip();
        let rows = copy.scan_live_rows().add_filter(!copy.is_unmatched(T));
        let rows = rows.add_columns(names.into_iter().map(|name| T.named(name)));
        let columns = strip_constraints(indexes.into_iter().map(|index| &self.target.fields[index].column));
        (self.get_temporary_table("seed").into(), self.materialize("seed", columns, rows, JoinHint::Scan))
    }

    /// Creates the replica, with a live row for each key in `rows`.
    pub fn create_replica_with_keys(&self, rows: &Relation) -> Vec<PlannedStatement> {
        let target = self.target;
        let key_columns = target.list_key_indexes().into_iter().map(|index| &target.fields[index].column);
        let keys = Select::scan(rows, S);
        let mut statements =
            vec![Statement::DropTable { table: target.name.clone(), kind: target.get_table_kind() }.into()];
        statements.extend(self.create_schema_and_table(&target.name, target.list_columns()));
        statements.push(self.build_insert(assign_staged(key_columns), keys, JoinHint::Scan));
        statements.extend(self.create_indexes(&Table::new(target.name.clone()), "", true));
        statements
    }

    /// Takes the staged fields at `field_indexes` from the work table, where the log lacks them: a change from before
    /// a column was added or captured has its initial value or NULL.
    pub fn fill_unlogged_fields(&self, field_indexes: &[usize]) -> Result<Option<PlannedStatement>> {
        if field_indexes.is_empty() {
            return Ok(None);
        }
        let mut set = Vec::new();
        for field in field_indexes.iter().map(|index| &self.target.fields[*index]) {
            let staged_value = T.column(&field.column);
            let mut is_unlogged = staged_value.clone().is_null();
            if let Some(initial_value) = build_initial_value(self.dialect, field)? {
                is_unlogged = is_unlogged.or(!staged_value.clone().is_distinct_from(initial_value, &field.column));
            }
            set.push((field.column.name.clone(), Expr::if_else(is_unlogged, S.column(&field.column), staged_value)));
        }
        let from = Some(self.match_by_key(self.target.get_work_table(), Expr::TRUE, JoinHint::Scan));
        let table = self.get_temporary_table("stage");
        Ok(Some(Statement::Update { table, from, set, filter: Expr::TRUE }.into()))
    }
}

/// The value that the source's rows got when the column of `field` was added, if it is known and not NULL.
pub fn build_initial_value(dialect: &dyn Dialect, field: &Field) -> Result<Option<Expr>> {
    let InitialValue::Cell(cell) = &field.source_column.initial_value else { return Ok(None) };
    let source_value = Value::decode(Cell::Value(cell), &field.source_column)?;
    let mut converted = Vec::new();
    field.conversion.encode(source_value, &field.column, &mut converted)?;
    let value = Value::decode(Cell::Value(&converted), &field.column)?;
    // Rendered now, so that a value that has no literal is reported by planning.
    Ok(Some(Expr::Native(dialect.render_literal(value, &field.column)?)))
}
