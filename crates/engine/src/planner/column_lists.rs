//! Binds `overwrite` and `indexes`, which name columns as the warehouse table has them, and plans their edits.
//!
//! Invariant: an index is created only in a table that exists, so a first load has committed before it is built.

use nightload_core::model::{Column, Conversion, Index, StableEncode, TableName, Type, Value, name};
use nightload_core::sql::{Expr, IndexKind, Renderer, Select, Statement, TableAlias};
use nightload_core::{Error, Result};

use super::{Planner, TablePlan, is_sql_error};
use crate::config::{Diagnostics, HistorySetting, TableConfig};
use crate::plan::{Lookup, Target};

/// SQL Server 2012 allows no more.
const MAX_INDEX_COLUMNS: usize = 16;

impl Planner<'_> {
    /// The columns of `target` must have their names and types in its existing table by now.
    pub(super) fn plan_column_lists(&mut self, target: &mut Target, table: &mut TablePlan, diagnostics: &Diagnostics) {
        let config_index = target.config_index;
        if target.replica.is_some() || target.fields.is_empty() {
            return;
        }
        let config = self.package.tables[config_index].get_ref();
        let location = self.package.locate_table(config_index);
        let bound = bind_overwrite(config, target).map_err(|error| location.add_location("overwrite", error));
        diagnostics.collect_error(config_index, bound);
        table.metadata.overwritten_columns.clone_from(&target.overwritten_columns);

        for (entry_index, names) in config.indexes.iter().enumerate() {
            let bound = self.bind_index(target, names);
            let bound = bound.map_err(|error| location.add_location(&format!("indexes.{entry_index}"), error));
            table.metadata.indexes.extend(diagnostics.collect_error(config_index, bound));
        }
        let stored = self.table_metadata.get(&target.name);
        if let Some(stored) = stored.filter(|_| target.existing.is_some()) {
            table.migration.needs_reconcile |=
                target.overwritten_columns.iter().any(|name| !stored.overwritten_columns.contains(name));
        }
        plan_indexes(target, table, stored.map_or(&[], |stored| &stored.indexes));
    }

    /// Returns the warehouse's spelling of `names`.
    fn bind_index(&mut self, target: &Target, names: &[String]) -> Result<Vec<String>> {
        if names.is_empty() || names.len() > MAX_INDEX_COLUMNS {
            let cause = format!("an index must have 1 to {MAX_INDEX_COLUMNS} columns");
            return Err(Error::setup(cause, "write, for example, indexes = [[\"region\", \"sold_at\"]]"));
        }
        let mut columns = target.list_columns();
        let existing_columns = target.existing.iter().flat_map(|table| &table.columns);
        let unloaded_columns: Vec<_> =
            existing_columns.filter(|existing| columns.iter().all(|column| column.name != existing.name)).collect();
        columns.extend(unloaded_columns.into_iter().cloned());

        let mut bound_names = Vec::new();
        for requested in names {
            let column = find_column(target, &columns, requested)?;
            if bound_names.contains(&column.name) {
                return Err(Error::setup(format!("an index names `{}` twice", column.name), "name it once"));
            }
            self.require_indexable(column)?;
            bound_names.push(column.name.clone());
        }
        Ok(bound_names)
    }

    fn require_indexable(&mut self, column: &Column) -> Result<()> {
        let dialect = self.store.dialect;
        let error = Error::setup(
            format!("`{}` is {}, which {} cannot index", column.name, column.native, dialect.engine()),
            "declare a type that it can in `types`, or take the column out of `indexes`",
        );
        if dialect.map_column(column, true).native != dialect.map_column(column, false).native {
            return Err(error);
        }
        if column.ty != Type::Other || column.is_dynamically_typed {
            return Ok(());
        }
        // A type that can be grouped has the comparisons that an index needs.
        let null_row = Select::default().add_named_column("v0", Expr::literal(Value::Null, column));
        let probe = Select::scan(null_row, TableAlias::TARGET).set_distinct().add_all_columns();
        match self.warehouse.describe_query(&Renderer(dialect).render_select(&probe)?) {
            Err(rejection) if is_sql_error(&rejection) => Err(error),
            result => result.map(drop),
        }
    }
}

/// `requested` is the name of one of `columns`, or of the source column that is loaded into one.
fn find_column<'c>(target: &Target, columns: &'c [Column], requested: &str) -> Result<&'c Column> {
    let unknown = match name::require_name("column", requested, columns.iter().map(|column| column.name.as_str())) {
        Ok(index) => return Ok(&columns[index]),
        Err(error) => error.add_context(&target.name),
    };
    let source_names = target.fields.iter().map(|field| field.source_column.name.as_str());
    let field_index = name::find_name(&name::unquote_identifier(requested), source_names)?;
    let loaded_name = field_index.map(|index| &target.fields[index].column.name);
    columns.iter().find(|column| Some(&column.name) == loaded_name).ok_or(unknown)
}

/// Drops the `stored` indexes that are no longer declared, and creates the declared ones that the table lacks.
fn plan_indexes(target: &mut Target, table: &mut TablePlan, stored: &[Vec<String>]) {
    let Some(existing) = &mut target.existing else { return };
    let declared = &table.metadata.indexes;
    for columns in stored.iter().filter(|columns| !declared.contains(columns)) {
        let name = build_index_name(&target.name, columns);
        // An index cannot stay on a column that gets a type that no index can have.
        table.migration.alterations.insert(0, Statement::DropIndex { table: target.name.clone(), name });
        if let Some(position) = existing.indexes.iter().rposition(|index| index.columns == *columns && !index.unique) {
            existing.indexes.remove(position);
        }
    }
    for columns in declared {
        if existing.indexes.iter().any(|index| index.columns.starts_with(columns)) {
            continue;
        }
        table.migration.alterations.push(Statement::CreateIndex {
            table: target.name.clone(),
            name: build_index_name(&target.name, columns),
            parts: columns.iter().map(|name| Expr::unqualified_column(name)).collect(),
            kind: IndexKind::Declared,
        });
        existing.indexes.push(Index { columns: columns.clone(), primary: false, unique: false });
    }
}

/// It has the form of every index name of nightload's, and is computed again to drop the index.
fn build_index_name(table: &TableName, columns: &[String]) -> String {
    let hash = name::build_short_hash(&format!("{table}/declared/{}", columns.to_vec().encode_stable()));
    format!("{}_{hash}_key", name::build_slug(&table.name))
}

/// Sets `Target::overwritten_columns`, and keeps their fields from opening versions.
fn bind_overwrite(config: &TableConfig, target: &mut Target) -> Result<()> {
    if config.overwrite.is_empty() {
        return Ok(());
    }
    if !target.history {
        return Err(Error::setup("`overwrite` has no meaning without `history`", "remove it"));
    }
    let data_columns: Vec<_> = target.list_data_columns().cloned().collect();
    let mut names = Vec::new();
    for requested in config.overwrite.iter() {
        names.push(find_column(target, &data_columns, requested)?.name.clone());
    }
    let field_indexes = find_overwritten_fields(target, &names);
    for index in field_indexes.iter().copied() {
        let is_key = target.list_key_indexes().contains(&index);
        let field = &mut target.fields[index];
        let column_name = &field.column.name;
        if is_key {
            return Err(Error::setup(format!("`{column_name}` is part of the key"), "take it out of `overwrite`"));
        }
        if field.is_tracked && matches!(config.history, HistorySetting::Of(_)) {
            let cause = format!("`{column_name}` is in both `history` and `overwrite`");
            return Err(Error::setup(cause, "take it out of one of them"));
        }
        field.is_tracked = false;
        target.overwritten_columns.push(column_name.clone());
    }
    for lookup in &target.lookups {
        let reads_overwritten = lookup.on.iter().chain(&lookup.as_of).any(|index| field_indexes.contains(index));
        if reads_overwritten || names.contains(&lookup.column.name) {
            require_overwritten_inputs(target, lookup, &field_indexes)?;
            target.overwritten_columns.push(lookup.column.name.clone());
        }
    }
    Ok(())
}

/// The indexes of the stored fields in `names`, and of those that hold another part or form of their values.
fn find_overwritten_fields(target: &Target, names: &[String]) -> Vec<usize> {
    let is_named = |index: usize| names.contains(&target.fields[index].column.name);
    let is_renamed = |index: usize| target.renamed.contains(&target.fields[index].column.name);
    let has_named_copy = |index: usize| {
        (0..target.fields.len()).any(|other| {
            (is_renamed(index) || is_renamed(other))
                && is_named(other)
                && target.fields[other].source_column == target.fields[index].source_column
        })
    };
    let is_overwritten = |index: &usize| {
        let field = &target.fields[*index];
        let is_digit = field.conversion == Conversion::SeventhDigit;
        let original_index = if is_digit { index - 1 } else { target.get_original_index(*index) };
        field.is_stored && (is_named(original_index) || has_named_copy(original_index))
    };
    (0..target.fields.len()).filter(is_overwritten).collect()
}

/// Old versions get the current value of `lookup`, which is right only if they get that of each input too.
fn require_overwritten_inputs(target: &Target, lookup: &Lookup, overwritten_indexes: &[usize]) -> Result<()> {
    let key = target.list_key_indexes();
    let mut inputs = lookup.on.iter().chain(&lookup.as_of).map(|index| target.get_original_index(*index));
    let is_versioned =
        |index: &usize| target.fields[*index].is_stored && !overwritten_indexes.contains(index) && !key.contains(index);
    let Some(index) = inputs.find(is_versioned) else { return Ok(()) };
    let input_name = &target.fields[index].column.name;
    Err(Error::setup(
        format!("the lookup `{}` would be overwritten, but reads `{input_name}`, which is not", lookup.column.name),
        format!("add `{input_name}` to `overwrite`"),
    ))
}
