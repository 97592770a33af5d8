//! Decides which work tables the warehouse fills itself, from a source on its own server.
//!
//! Invariant: such a table gets the same values as the loader would give it, because none of them is converted,
//! checked or computed.

use nightload_core::Result;
use nightload_core::connector::{LocalSource, Warehouse};
use nightload_core::model::{Column, Conversion};

use super::work_table::SnapshotTable;
use crate::apply::Screening;
use crate::pipeline::context::LoadContext;
use crate::plan::Target;
use crate::planner::Plan;

pub struct LocalCopies {
    pub source: LocalSource,
    /// For each work table: its source columns and its own, or `None` if the loader copies it.
    pub columns: Vec<Option<[Vec<Column>; 2]>>,
}

/// `None` if the loader copies every one of `tables`.
pub fn plan_local_copies(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    tables: &[SnapshotTable],
) -> Result<Option<LocalCopies>> {
    // Only the loader can name a bad row.
    if context.recovery.screening != Screening::Off {
        return Ok(None);
    }
    let session = &mut context.session.warehouse_session;
    let mut columns = Vec::new();
    for table in tables {
        let target = &plan.model.targets[table.target_index];
        columns
            .push(list_unconverted_columns(&*session.warehouse, target).filter(|_| !table.pending_chunks.is_empty()));
    }
    let only_source = session.package.find_source("").filter(|_| columns.iter().any(Option::is_some));
    let Some(section) = only_source else { return Ok(None) };
    let address = session.package.parse_connection_string(&section.url)?;
    Ok(session.warehouse.find_local_source(&address)?.map(|source| LocalCopies { source, columns }))
}

fn list_unconverted_columns(warehouse: &dyn Warehouse, target: &Target) -> Option<[Vec<Column>; 2]> {
    let input = target.get_input().filter(|input| input.guards.is_empty() && !target.is_keyless())?;
    let is_unconverted = input.columns.iter().zip(&target.fields).all(|(source_column, field)| {
        field.conversion == Conversion::Exact
            && source_column.normalization.is_none()
            && source_column.mask.is_none()
            // A work table allows NULL even where its target does not.
            && (field.column.nullable || !source_column.nullable)
            && warehouse.can_copy_locally(source_column, &field.column)
    });
    is_unconverted.then(|| [input.columns.clone(), target.list_field_columns()])
}
