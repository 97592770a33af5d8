//! Adopts a fact table that has no column for the source's key, so that its rows can only be replaced or kept.
//!
//! Invariant: the column is added only if the package file says what becomes of the rows, with both `deletes` and
//! `keep`. A misspelt key column is therefore an error, and replaces no rows.

use nightload_core::model::{Table, name};
use nightload_core::sql::{Dialect, Statement, TableKind};
use nightload_core::{Error, Result};

use super::{SchemaMigration, diff_schemas};
use crate::config::{DeletePolicy, Package, TableCategory};
use crate::plan::Target;
use crate::plan::select::is_generated_column;

/// Like `diff_schemas`, for a `table` that the package has not loaded.
pub fn plan_adoption(
    dialect: &'static dyn Dialect,
    package: &Package,
    target: &mut Target,
    table: &Table,
) -> Result<SchemaMigration> {
    let mut added_key = Vec::new();
    if !target.is_keyless() && target.replica.is_none() && !table.is_view {
        for index in target.get_natural_key() {
            let name = &target.fields[index].column.name;
            if table.find_column(name)?.is_none() && !is_generated_column(name) {
                added_key.push(index);
            }
        }
    }
    let Some(first_index) = added_key.first() else { return diff_schemas(dialect, target, table, None) };
    require_replaceable_rows(package, target, table, &target.fields[*first_index].column.name)?;

    let normalized_fields = target.normalized_fields.iter().filter(|(_, original)| added_key.contains(original));
    let added_fields: Vec<_> = added_key.iter().chain(normalized_fields.map(|(index, _)| index)).copied().collect();
    let mut extended_table = table.clone();
    let mut additions = Vec::new();
    for field in added_fields.iter().map(|index| &target.fields[*index]) {
        let column = field.column.copy_without_constraints(&field.column.name);
        extended_table.columns.push(column.clone());
        additions.push(Statement::AddColumn { table: table.name.clone(), kind: TableKind::Target, column });
    }
    let mut migration = diff_schemas(dialect, target, &extended_table, None)?;
    migration.alterations.splice(..0, additions);
    migration.normalize.retain(|index| !added_fields.contains(index));
    Ok(SchemaMigration { added_key, ..migration })
}

/// Fails unless the package file allows the rows of `table`, which lacks `key_name`, to be replaced.
fn require_replaceable_rows(package: &Package, target: &Target, table: &Table, key_name: &str) -> Result<()> {
    let config = package.tables[target.config_index].get_ref();
    let is_decided = config.kind == Some(TableCategory::Fact)
        && config.deletes.is_some_and(|deletes| deletes != DeletePolicy::Ignore)
        && config.keep.is_some();
    let remedy = if !is_decided {
        let nearest = name::find_nearest_name(key_name, table.columns.iter().map(|column| column.name.as_str()));
        let hint = nearest.map(|nearest| format!(" (`{nearest}`?)")).unwrap_or_default();
        format!(
            "if the table has the key under another name{hint}, load it under that one with `rename` or `select`\n\
             or else have the column added and the rows replaced by the source's: write kind = \"fact\", \
             deletes = \"hard\" or \"soft\", and in `keep` the rows that must stay (\"1 = 0\" for none); \
             leave the source rows that those stand for out with `where`"
        )
    } else if package.get_start_at().is_some() {
        "remove `start_at`, so that the rows can be replaced".to_owned()
    } else if target.has_hooks() || target.history {
        "remove `before`, `after` and `history` for the first run, so that the rows can be replaced".to_owned()
    } else {
        return Ok(());
    };
    let cause = format!("the table has no column `{key_name}` for the key, so its rows match no source row");
    Err(Error::setup(cause, remedy))
}
