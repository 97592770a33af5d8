//! Copies the rows of one polled table that may have changed into temporary tables.
//!
//! Invariant: where keys are scanned, a read from a cursor is used only if the scan shows that it missed no row.

use nightload_core::Result;
use nightload_core::connector::Connection;
use nightload_core::model::{Column, RowConverter, TableName};
use nightload_core::sql::{Expr, Relation, Select, Statement, TableAlias, TableKind};

use crate::apply::{ChangeApplier, Refill};
use crate::config::{DeletePolicy, Package};
use crate::pipeline::comparison::{TableComparison, can_compare_rows};
use crate::pipeline::row_reader::RowReader;
use crate::plan::Input;
use crate::sqlgen::PartialCopy;

pub struct PolledTable<'t, 'a> {
    pub package: &'t Package,
    pub applier: &'t mut ChangeApplier<'a>,
    pub reader: &'t mut dyn Connection,
    pub target_index: usize,
    pub input: &'t Input,
}

/// A temporary table of source rows.
struct CopiedRows {
    relation: Relation,
    /// Includes the rows that a comparison has left out.
    row_count: u64,
}

impl PolledTable<'_, '_> {
    /// Reads with the first of `conditions` that misses no row, or else in full, and has the applier reconcile the rows.
    pub fn stage_rows(mut self, conditions: Vec<Expr>) -> Result<()> {
        let (rows, keys) = self.read_changed_rows(conditions)?;
        let builder = self.applier.get_builder(self.target_index);
        self.applier.add_statements(builder.require_unique_snapshot(keys.as_ref().unwrap_or(&rows.relation)));
        self.applier.execute_pending()?;
        let progress = &mut self.applier.targets[self.target_index];
        progress.counts.changes_read += rows.row_count;
        progress.refill = Some(Refill::Copy { rows: rows.relation, keys });
        Ok(())
    }

    /// Returns the rows, and every key of the source table if those were read.
    fn read_changed_rows(&mut self, conditions: Vec<Expr>) -> Result<(CopiedRows, Option<Relation>)> {
        let input = self.input;
        let builder = self.applier.get_builder(self.target_index);
        let all_rows = Select::scan_unaliased(&input.table.name);
        let is_serial = input.cursor.as_ref().is_some_and(Column::is_whole_number);
        let needs_keys = is_serial || builder.target.deletes != DeletePolicy::Ignore;
        for condition in conditions {
            let query = all_rows.clone().add_filter(condition.clone());
            let rows = self.copy_to_temporary_table("copy", input, builder.build_row_converter(), &query)?;
            if !needs_keys {
                return Ok((rows, None));
            }
            if let Some(keys) = self.scan_keys(condition, &rows.relation)? {
                return Ok((rows, Some(keys)));
            }
            log::info!("{} has changes behind its cursor, so it is read from further back", input.table.name);
        }
        let rows = match self.copy_differences()? {
            Some(rows) => rows,
            None => self.copy_to_temporary_table("copy", input, builder.build_row_converter(), &all_rows)?,
        };
        let keys = rows.relation.clone();
        Ok((rows, Some(keys)))
    }

    /// Reads every row, and copies those that differ from the target's. `None` if the table cannot be compared.
    fn copy_differences(&mut self) -> Result<Option<CopiedRows>> {
        let plan = self.applier.plan;
        if !can_compare_rows(plan, self.target_index) {
            return Ok(None);
        }
        let builder = self.applier.get_builder(self.target_index);
        let Some(comparison) = TableComparison::plan(self.applier.get_warehouse()?, builder, self.package)? else {
            return Ok(None);
        };
        let converter = builder.build_row_converter();
        let keys = builder.get_temporary_table("unmatched");
        let copy = PartialCopy { rows: self.create_temporary_table("copy", &converter), keys };
        self.applier.add_statement(builder.create_unmatched_keys(&copy));
        self.applier.execute_pending()?;

        let screen = self.applier.targets[self.target_index].copy_screen.clone();
        let row_reader = RowReader::new(self.input, converter).with_screen(screen);
        let row_count = comparison
            .copy_differences(&row_reader, self.reader, self.applier.get_warehouse()?, &copy)
            .map_err(|error| plan.add_target_context(error))?;
        let relation = Relation::from(&copy.rows);
        self.applier.targets[self.target_index].partial_copy = Some(copy);
        Ok(Some(CopiedRows { relation, row_count }))
    }

    /// Copies every key, each with its cursor if `condition` excludes the row. Returns `None` if that reveals a change
    /// that `rows` lacks, such as a changed key, a late commit or a restored row.
    fn scan_keys(&mut self, condition: Expr, rows: &Relation) -> Result<Option<Relation>> {
        let input = self.input;
        let builder = self.applier.get_builder(self.target_index);
        let key_indexes = builder.target.list_key_indexes();
        let cursor_index = input.columns.iter().position(|column| Some(column) == input.cursor.as_ref());
        let cursor_index = cursor_index.filter(|index| !key_indexes.contains(index));
        let (scanned_input, converter) = builder.plan_key_scan(input, cursor_index);

        let mut query = Select::scan_unaliased(&input.table.name);
        if let Some(index) = cursor_index {
            let cursor_name = &input.columns[index].name;
            let key_columns = scanned_input.list_key_columns();
            let keys_and_cursors = query
                .add_columns(key_columns.iter().map(|column| Expr::unqualified_column(&column.name)))
                .add_named_column(cursor_name, Expr::when(!condition, Expr::unqualified_column(cursor_name)));
            query = Select::scan(keys_and_cursors, TableAlias("k"));
        }
        let keys = self.copy_to_temporary_table("keys", &scanned_input, converter, &query)?.relation;
        let cursor_column = cursor_index.map(|index| &builder.target.fields[index].column);
        let missed_row_count = self.applier.query_row_count(builder.count_unread(&keys, rows, cursor_column))?;
        Ok((missed_row_count == 0).then_some(keys))
    }

    /// Adds the statement that creates a table for the rows of `converter`.
    fn create_temporary_table(&mut self, purpose: &str, converter: &RowConverter) -> TableName {
        let table = self.applier.get_builder(self.target_index).get_temporary_table(purpose);
        let columns = converter.columns().iter().map(|column| column.copy_without_constraints(&column.name)).collect();
        self.applier.add_statement(Statement::CreateTemporaryTable {
            table: table.clone(),
            columns,
            index: Vec::new(),
        });
        table
    }

    fn copy_to_temporary_table(
        &mut self,
        purpose: &str,
        input: &Input,
        converter: RowConverter,
        query: &Select,
    ) -> Result<CopiedRows> {
        let table = self.create_temporary_table(purpose, &converter);
        self.applier.execute_pending()?;

        let plan = self.applier.plan;
        let screen = self.applier.targets[self.target_index].copy_screen.clone();
        let warehouse = self.applier.get_warehouse()?;
        let mut row_count = 0;
        RowReader::new(input, converter)
            .with_screen(screen)
            .copy_rows(self.reader, query, warehouse, &table, TableKind::Temporary, &mut |count| row_count += count)
            .map_err(|error| plan.add_target_context(error))?;
        Ok(CopiedRows { relation: table.into(), row_count })
    }
}
