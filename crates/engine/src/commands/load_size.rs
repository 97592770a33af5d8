//! Estimates the room that the next run needs for its new tables, from the source's row counts and the column types.

use bytesize::ByteSize;
use nightload_core::Result;
use nightload_core::connector::{LoadSize, Warehouse};
use nightload_core::model::{Column, Diagnostic, Type};

use crate::plan::{Model, Target};

/// For a row's header and its slot in the page.
const ROW_OVERHEAD_BYTES: u64 = 24;
/// For text and bytes, which are assumed to fill half of their declared length, up to this.
const MAX_VARIABLE_BYTES: u64 = 100;

/// Reports the room that the next run needs, and what the warehouse has to say about it.
pub fn check_load_size(warehouse: &mut dyn Warehouse, model: &Model) -> Result<Vec<Diagnostic>> {
    let size = estimate_load_size(model);
    let mut diagnostics = Vec::new();
    if size.peak_bytes > 0 {
        let [final_size, peak_size] = [size.final_bytes, size.peak_bytes].map(ByteSize);
        let text = format!("the new tables will take about {final_size}, and up to {peak_size} while they are loaded");
        diagnostics.push(Diagnostic::ok(text));
    }
    diagnostics.extend(warehouse.check_capacity(size)?);
    Ok(diagnostics)
}

fn estimate_load_size(model: &Model) -> LoadSize {
    let mut size = LoadSize::default();
    let mut largest_bytes = 0;
    for target in model.targets.iter().filter(|target| target.existing.is_none()) {
        let driver = target.get_query().map_or(target, |query| &model.targets[query.get_key_replica()]);
        let row_count = driver.get_input().map_or(0, |input| input.table.estimated_rows);
        let table_bytes = row_count * estimate_row_bytes(&target.list_columns());
        size.final_bytes += table_bytes + row_count * estimate_key_bytes(target);
        // Building an index that orders the rows writes them again.
        size.written_bytes += 2 * table_bytes;
        if target.get_input().is_some() && !target.supports_direct_load() {
            let work_table_bytes = row_count * estimate_row_bytes(&target.list_field_columns());
            size.peak_bytes += work_table_bytes;
            size.written_bytes += 2 * work_table_bytes;
        }
        largest_bytes = largest_bytes.max(table_bytes);
    }
    // One table at a time is sorted, beside its unsorted rows.
    size.peak_bytes = size.final_bytes + size.peak_bytes.max(largest_bytes);
    size
}

fn estimate_key_bytes(target: &Target) -> u64 {
    estimate_row_bytes(target.list_key_fields().map(|field| &field.column))
}

fn estimate_row_bytes<'a>(columns: impl IntoIterator<Item = &'a Column>) -> u64 {
    let estimate_value_bytes = |column: &Column| match column.ty {
        Type::Bool => 1,
        Type::Int16 => 2,
        Type::Int32 | Type::Float32 | Type::Date => 4,
        Type::Uuid => 16,
        Type::Text(Some(length)) | Type::Bytes(Some(length)) => (u64::from(length) / 2 + 2).min(MAX_VARIABLE_BYTES),
        Type::Text(None) | Type::Bytes(None) | Type::Other => MAX_VARIABLE_BYTES,
        _ => 8,
    };
    ROW_OVERHEAD_BYTES + columns.into_iter().map(estimate_value_bytes).sum::<u64>()
}
