//! Binds `keep`, whose columns are those of the warehouse table and not of the source.

use nightload_core::Result;
use nightload_core::model::Table;
use nightload_core::sql::Dialect;

use super::Scope;
use crate::plan::Target;
use crate::plan::operands::adapt_keep;

/// The columns of `target` must have their names in its existing table by now.
pub fn bind_keep(dialect: &dyn Dialect, target: &mut Target, text: &str) -> Result<()> {
    let mut table = target.existing.clone().unwrap_or_else(|| Table::new(target.name.clone()));
    let mut added_columns = target.list_columns();
    added_columns.retain(|added| table.columns.iter().all(|column| column.name != added.name));
    table.columns.extend(added_columns);
    let mut keep = Scope::new(&table).parse_expression(dialect, text)?;
    adapt_keep(dialect, target, &mut keep);
    target.keep = Some(keep);
    Ok(())
}
