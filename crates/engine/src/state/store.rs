//! Reads the state tables of a warehouse or a control database, and builds the statements that write them.
//!
//! Invariant: every statement that writes is restricted to the rows of one package.

use std::collections::BTreeMap;

use nightload_core::connector::{Record, Transaction, TransactionMode, Warehouse, query_records};
use nightload_core::model::{Cell, Column, RowCounts, Rows, TableName, Type, Value};
use nightload_core::sql::{Dialect, Expr, IndexKind, JoinHint, Query, Select, Statement, TableAlias, TableKind};
use nightload_core::{Error, Result};
use serde::de::DeserializeOwned;

use super::layout::{CHUNKS, PACKAGES, RUNS, StateTableLayout, TABLES};
use super::records::{Checkpoint, FORMAT_VERSION, Run};
use crate::plan::TableMetadata;

/// The stored metadata of each loaded table, by its name in the warehouse.
pub type TableMetadataMap = BTreeMap<TableName, TableMetadata>;

/// One package's rows in the state tables of one schema.
#[derive(Clone)]
pub struct StateStore {
    pub dialect: &'static dyn Dialect,
    pub schema: String,
    pub package: String,
    pub capture: String,
}

/// Any state table.
impl StateStore {
    pub fn get_table_name(&self, layout: &StateTableLayout) -> TableName {
        TableName::new(&self.schema, layout.name)
    }

    fn list_columns(&self, layout: &StateTableLayout) -> Vec<Column> {
        let mut columns = Vec::new();
        for (index, (name, ty)) in layout.columns.iter().enumerate() {
            let is_key = index < layout.key_length;
            columns.push(Column { nullable: !is_key, ..self.dialect.map_column(&Column::new(*name, *ty), is_key) });
        }
        columns
    }

    /// Creates those of `layouts` that are not among `existing_tables`.
    pub(super) fn create_tables(
        &self,
        warehouse: &mut dyn Warehouse,
        layouts: &[&StateTableLayout],
        existing_tables: &[TableName],
    ) -> Result<()> {
        let missing: Vec<_> =
            layouts.iter().filter(|layout| !existing_tables.contains(&self.get_table_name(layout))).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let mut statements = vec![Statement::CreateSchema(self.schema.clone())];
        statements.extend(missing.into_iter().flat_map(|layout| self.build_table_creation(layout)));
        let mut transaction = Transaction::begin_deferred(warehouse);
        let created = transaction.execute_statements(&statements).and_then(|_| transaction.commit_and_chain());
        transaction.roll_back()?;
        let Err(error) = created else { return Ok(()) };
        // Another package may have created them concurrently.
        let tables = warehouse.list_tables()?;
        if layouts.iter().all(|layout| tables.contains(&self.get_table_name(layout))) { Ok(()) } else { Err(error) }
    }

    fn build_table_creation(&self, layout: &StateTableLayout) -> [Statement; 2] {
        let table = self.get_table_name(layout);
        let columns = self.list_columns(layout);
        let key: Vec<_> = columns[..layout.key_length].iter().map(|column| column.name.clone()).collect();
        let parts = key.iter().map(|name| Expr::unqualified_column(name)).collect();
        let name = format!("{}_key", layout.name);
        [
            Statement::CreateTable { table: table.clone(), kind: TableKind::State, columns, key },
            // Packages share these tables. In a heap each would scan, and so wait for, the rows of the others.
            Statement::CreateIndex { table, name, parts, kind: IndexKind::Clustered },
        ]
    }

    pub(super) fn build_text_literal(&self, text: &str) -> Expr {
        Expr::literal(Value::Text(text), &self.dialect.map_column(&Column::new("", Type::TEXT), false))
    }

    pub(super) fn match_text(&self, column_name: &str, text: &str) -> Expr {
        TableAlias::TARGET.named(column_name).eq(self.build_text_literal(text))
    }

    pub(super) fn match_package(&self) -> Expr {
        self.match_text("package", &self.package)
    }

    /// A control database may hold several packages with the same name.
    pub(super) fn match_capture(&self) -> Expr {
        self.match_package().and(self.match_text("capture", &self.capture))
    }

    pub(super) fn match_holder(&self, fencing_token: &str) -> Expr {
        self.match_package().and(self.match_text("holder", fencing_token))
    }

    /// `row` has a value for each column of `layout`.
    pub(super) fn build_insert(&self, layout: &StateTableLayout, row: &[Value<'_>]) -> Statement {
        let columns = self.list_columns(layout);
        let literals = row.iter().zip(&columns).map(|(value, column)| Expr::literal(*value, column)).collect();
        let query = Query::Values(vec![literals]);
        Statement::Insert { table: self.get_table_name(layout), columns, query, joins: JoinHint::Seek }
    }

    /// Inserts any number of `rows` in one statement.
    pub fn build_bulk_load(&self, layout: &StateTableLayout, rows: &[Vec<Value<'_>>]) -> Result<Statement> {
        let columns = self.list_columns(layout);
        let mut encoded = Rows::default();
        for row in rows {
            let mut writer = encoded.start_row(columns.len());
            for (value, column) in row.iter().zip(&columns) {
                match value {
                    Value::Null => writer.write_cell(Cell::Null),
                    _ => writer.write_cell_with(|bytes| value.encode(column, bytes))?,
                }
            }
        }
        let key = (0..layout.key_length).collect();
        Ok(Statement::BulkLoad {
            table: self.get_table_name(layout),
            kind: TableKind::State,
            columns,
            key,
            rows: encoded.into(),
        })
    }

    pub(super) fn build_update(&self, layout: &StateTableLayout, set: Vec<(String, Expr)>, filter: Expr) -> Statement {
        Statement::Update { table: self.get_table_name(layout), from: None, set, filter }
    }

    pub(super) fn build_delete(&self, layout: &StateTableLayout, filter: Expr) -> Statement {
        Statement::Delete { table: self.get_table_name(layout), from: None, filter }
    }

    pub(super) fn read_rows(
        &self,
        warehouse: &mut dyn Warehouse,
        layout: &StateTableLayout,
        column_names: &[&str],
        filter: Expr,
    ) -> Result<Vec<Record>> {
        let find_column = |name: &&str| layout.columns.iter().find(|(candidate, _)| candidate == name).copied();
        let columns: Vec<_> = column_names.iter().filter_map(find_column).collect();
        query_records(
            warehouse,
            &columns,
            &Select::scan(self.get_table_name(layout), TableAlias::TARGET).add_filter(filter),
        )
    }

    /// Parses the column `state` of the rows that match `filter`.
    fn read_records<T: DeserializeOwned>(
        &self,
        warehouse: &mut dyn Warehouse,
        layout: &StateTableLayout,
        filter: Expr,
    ) -> Result<Vec<T>> {
        let rows = self.read_rows(warehouse, layout, &["state"], filter)?;
        rows.iter().map(|row| Ok(serde_json::from_str(row.get_text(0))?)).collect()
    }
}

/// Checkpoints.
impl StateStore {
    /// The checkpoints of all packages.
    pub fn read_all_checkpoints(&self, warehouse: &mut dyn Warehouse) -> Result<Vec<Checkpoint>> {
        self.read_checkpoints(warehouse, Expr::TRUE)
    }

    pub(super) fn read_checkpoints(&self, warehouse: &mut dyn Warehouse, filter: Expr) -> Result<Vec<Checkpoint>> {
        let mut checkpoints = Vec::new();
        for row in self.read_rows(warehouse, &PACKAGES, &["format_version", "state"], filter)? {
            let format: i64 = row.parse(0)?;
            if format != FORMAT_VERSION {
                let table = self.get_table_name(&PACKAGES);
                let cause = format!("{table} is in format {format}, and this nightload knows format {FORMAT_VERSION}");
                return Err(Error::setup(cause, "use a newer nightload"));
            }
            checkpoints.push(serde_json::from_str(row.get_text(1))?);
        }
        Ok(checkpoints)
    }

    /// The package's checkpoint, or the initial one if none is stored.
    pub(super) fn read_checkpoint(&self, warehouse: &mut dyn Warehouse) -> Result<Checkpoint> {
        let stored = self.read_checkpoints(warehouse, self.match_package())?.pop();
        Ok(stored.unwrap_or_else(|| self.build_initial_checkpoint()))
    }

    pub(super) fn build_initial_checkpoint(&self) -> Checkpoint {
        Checkpoint { package: self.package.clone(), capture: self.capture.clone(), ..Checkpoint::default() }
    }

    /// `state` is `checkpoint` as JSON.
    fn build_checkpoint_row<'a>(
        &'a self,
        checkpoint: &'a Checkpoint,
        fencing_token: &'a str,
        state: &'a str,
    ) -> [Value<'a>; 7] {
        [
            Value::Text(&self.package),
            Value::Text(&checkpoint.capture),
            Value::Int(FORMAT_VERSION),
            checkpoint.position.as_ref().map_or(Value::Null, |position| Value::Text(&position.label)),
            checkpoint.loaded_at.map_or(Value::Null, Value::Instant),
            Value::Text(fencing_token),
            Value::Text(state),
        ]
    }

    /// Replaces the rows that match `filter` with `checkpoint`, whichever loader holds them.
    pub(super) fn build_checkpoint_replacement(
        &self,
        filter: Expr,
        checkpoint: &Checkpoint,
        fencing_token: &str,
    ) -> Result<[Statement; 2]> {
        let state = serde_json::to_string(checkpoint)?;
        let row = self.build_checkpoint_row(checkpoint, fencing_token, &state);
        Ok([self.build_delete(&PACKAGES, filter), self.build_insert(&PACKAGES, &row)])
    }

    /// The update matches no row if another loader has replaced `fencing_token`.
    pub fn build_checkpoint_update(&self, checkpoint: &Checkpoint, fencing_token: &str) -> Result<Statement> {
        let state = serde_json::to_string(checkpoint)?;
        let row = self.build_checkpoint_row(checkpoint, fencing_token, &state);
        let mut assignments = Vec::new();
        for (column, value) in self.list_columns(&PACKAGES).iter().zip(row) {
            if column.name != "package" {
                assignments.push((column.name.clone(), Expr::literal(value, column)));
            }
        }
        Ok(self.build_update(&PACKAGES, assignments, self.match_holder(fencing_token)))
    }

    /// Stores `checkpoint` with its position unchanged, for a command that holds the package's lock and has no token.
    pub fn build_state_update(&self, checkpoint: &Checkpoint) -> Result<Statement> {
        let state = self.build_text_literal(&serde_json::to_string(checkpoint)?);
        Ok(self.build_update(&PACKAGES, vec![("state".to_owned(), state)], self.match_package()))
    }

    /// Stores `fencing_token` with the checkpoint and the chunks, which fences every earlier loader.
    pub(super) fn build_token_updates(&self, fencing_token: &str) -> [Statement; 2] {
        [&PACKAGES, &CHUNKS].map(|layout| {
            let assignment = ("holder".to_owned(), self.build_text_literal(fencing_token));
            self.build_update(layout, vec![assignment], self.match_package())
        })
    }
}

/// Table metadata.
impl StateStore {
    pub(super) fn read_table_metadata(&self, warehouse: &mut dyn Warehouse) -> Result<TableMetadataMap> {
        Ok(self.read_records(warehouse, &TABLES, self.match_package())?.into_iter().collect())
    }

    /// The name of every table that some package loads, with that package's name.
    pub fn list_table_owners(&self, warehouse: &mut dyn Warehouse) -> Result<Vec<(String, String)>> {
        let rows = self.read_rows(warehouse, &TABLES, &["target", "package"], Expr::TRUE)?;
        Ok(rows.iter().map(|row| (row.get_text(0).to_owned(), row.get_text(1).to_owned())).collect())
    }

    pub fn build_metadata_replacement(&self, tables: &TableMetadataMap) -> Result<Vec<Statement>> {
        let mut statements = vec![self.build_delete(&TABLES, self.match_package())];
        for (name, metadata) in tables {
            let target = name.to_string();
            let state = serde_json::to_string(&(name, metadata))?;
            let row = [Value::Text(&self.package), Value::Text(&target), Value::Text(&state)];
            statements.push(self.build_insert(&TABLES, &row));
        }
        Ok(statements)
    }
}

/// Runs.
impl StateStore {
    pub(super) fn match_runs_after(&self, run_id: i64) -> Expr {
        self.match_capture().and(TableAlias::TARGET.named("run_id").gt(Expr::Variable(run_id)))
    }

    /// The runs whose id is greater than `after_run_id`, oldest first.
    pub fn read_runs(&self, warehouse: &mut dyn Warehouse, after_run_id: i64) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = self.read_records(warehouse, &RUNS, self.match_runs_after(after_run_id))?;
        runs.sort_by_key(|run| run.run_id);
        Ok(runs)
    }

    /// Stores `run` without the tables that had no changes.
    pub fn build_run_replacement(&self, run: &Run) -> Result<[Statement; 2]> {
        let mut stored = run.clone();
        stored.tables.retain(|table| table.counts != RowCounts::default());
        let state = serde_json::to_string(&stored)?;
        let total = run.sum_counts();
        let row = [
            Value::Text(&self.package),
            Value::Text(&self.capture),
            Value::Int(run.run_id),
            Value::Text(&run.command),
            Value::Text(run.status.as_str()),
            Value::Instant(run.started_at.into()),
            run.finished_at.map_or(Value::Null, |time| Value::Instant(time.into())),
            run.from.as_deref().map_or(Value::Null, Value::Text),
            run.to.as_deref().map_or(Value::Null, Value::Text),
            Value::Int(total.inserted as i64),
            Value::Int(total.updated as i64),
            Value::Int(total.deleted as i64),
            run.error.as_deref().map_or(Value::Null, Value::Text),
            Value::Text(&state),
        ];
        let is_same_run = self.match_capture().and(TableAlias::TARGET.named("run_id").eq(Expr::Variable(run.run_id)));
        Ok([self.build_delete(&RUNS, is_same_run), self.build_insert(&RUNS, &row)])
    }
}

/// Returns one row count for each of `statements`, once they are committed.
pub fn execute_in_transaction(warehouse: &mut dyn Warehouse, statements: &[Statement]) -> Result<Vec<u64>> {
    let mut transaction = Transaction::begin(warehouse, TransactionMode::Write)?;
    let row_counts = transaction.execute_statements(statements)?;
    transaction.commit()?;
    Ok(row_counts)
}
