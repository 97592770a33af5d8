//! Builds the indexes that a large table lacks before the transaction that adopts it, which would
//! otherwise keep the table locked from the end of the build until its commit.

use nightload_core::Result;
use nightload_core::model::{Index, Table};
use nightload_core::sql::{Expr, IndexKind, Statement};

use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::WarehouseSession;

/// A smaller table is indexed in a moment, and in the transaction, so that a load that fails leaves it unchanged.
const MIN_ROW_COUNT: u64 = 1000;

/// Adds each index that it builds to the table's description in `plan`.
pub fn build_indexes_online(session: &mut WarehouseSession<'_>, plan: &mut Plan) -> Result<()> {
    for target_index in 0..plan.tables.len() {
        let builder = StatementBuilder::new(session.store.dialect, &plan.model, target_index, 0);
        let is_large = |table: &&Table| table.estimated_rows >= MIN_ROW_COUNT;
        let Some(table) = builder.target.existing.as_ref().filter(is_large) else { continue };
        if session.table_metadata.contains_key(&table.name) || !plan.tables[target_index].migration.normalize.is_empty()
        {
            continue;
        }
        let mut built_indexes = Vec::new();
        for planned in builder.create_indexes(table, "", false) {
            let Some(index) = describe_index(&planned.statement, table) else { continue };
            if session
                .warehouse
                .create_index_online(&planned.statement)
                .map_err(|error| error.add_context(&table.name))?
            {
                built_indexes.push(index);
            }
        }
        if let Some(table) = &mut plan.model.targets[target_index].existing {
            table.indexes.extend(built_indexes);
        }
    }
    Ok(())
}

/// `None` unless `statement` creates a secondary index on columns that `table` has already.
fn describe_index(statement: &Statement, table: &Table) -> Option<Index> {
    let Statement::CreateIndex { parts, kind: kind @ (IndexKind::Plain | IndexKind::Unique), .. } = statement else {
        return None;
    };
    let find_column = |part: &Expr| match part {
        Expr::Column { name, .. } if table.columns.iter().any(|column| column.name == *name) => Some(name.clone()),
        _ => None,
    };
    let columns = parts.iter().map(find_column).collect::<Option<_>>()?;
    Some(Index { columns, primary: false, unique: *kind == IndexKind::Unique })
}
