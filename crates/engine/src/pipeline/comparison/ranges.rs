//! Splits a table that is too large for one `RowIndex` into ranges of its key's first column.
//!
//! Invariant: on each side, every row is in exactly one range. If the two sides order keys differently, their rows do
//! not match and are all copied, which is slow but correct.

use nightload_core::Result;
use nightload_core::connector::Connection;
use nightload_core::model::{Column, Conversion, Rows, Type, Value};
use nightload_core::sql::{Expr, TableAlias};

use crate::plan::Input;
use crate::plan::model::Field;
use crate::sqlgen::StatementBuilder;

/// Beyond this, ranges grow instead.
const MAX_RANGE_COUNT: u64 = 2000;

/// The same range as a condition for each side.
pub struct ComparedRange {
    pub source_filter: Expr,
    /// Over the target as `TableAlias::TARGET`.
    pub target_filter: Expr,
}

/// Returns ranges of about `rows_per_range` of the target's `row_count` rows, or `None` if its key does not allow them.
pub fn split_into_ranges(
    warehouse: &mut dyn Connection,
    builder: StatementBuilder<'_>,
    row_count: u64,
    rows_per_range: u64,
) -> Result<Option<Vec<ComparedRange>>> {
    let range_count = row_count.div_ceil(rows_per_range.max(1)).min(MAX_RANGE_COUNT);
    if range_count <= 1 {
        return Ok(Some(vec![ComparedRange { source_filter: Expr::TRUE, target_filter: Expr::TRUE }]));
    }
    let target = builder.target;
    let field = &target.fields[target.key[0]];
    if !target.get_input().is_some_and(|input| can_seek_ranges(input, field)) {
        return Ok(None);
    }
    let row_numbers = (1..range_count).map(|index| (row_count / range_count * index + 1) as i64);
    let columns = std::slice::from_ref(&field.column);
    let mut bound_rows = Rows::default();
    let query = StatementBuilder::select_range_bounds(&target.name, columns, row_numbers);
    warehouse.scan_rows(columns, &query, &mut bound_rows.collector())?;
    let mut bounds = Vec::new();
    for row in bound_rows.iter() {
        bounds.push(Value::decode(row.cell(0), &field.column)?);
    }
    if !are_distinct(&bounds) {
        return Ok(None);
    }
    let source_key = Expr::unqualified_column(&field.source_column.name);
    let source_filters = build_filters(&source_key, &field.source_column, &bounds);
    let target_filters = build_filters(&TableAlias::TARGET.column(&field.column), &field.column, &bounds);
    let build_range = |(source_filter, target_filter)| ComparedRange { source_filter, target_filter };
    Ok(Some(source_filters.into_iter().zip(target_filters).map(build_range).collect()))
}

/// Whether the source has an index for ranges of `field`, and orders its values as the warehouse does.
fn can_seek_ranges(input: &Input, field: &Field) -> bool {
    let Field { column, source_column, .. } = field;
    let is_indexed = input.table.indexes.iter().any(|index| index.columns.first() == Some(&source_column.name));
    let is_unconverted =
        field.conversion == Conversion::Exact && source_column.mask.is_none() && source_column.normalization.is_none();
    let has_same_order = source_column.ty.is_integer() && column.ty.is_integer()
        || field.has_source_type()
            && matches!(column.ty, Type::Uuid | Type::Date | Type::Timestamp(_) | Type::Instant(_));
    is_indexed && is_unconverted && has_same_order
}

/// A bound that repeats has more rows than one range may. One that is NULL cannot be compared.
fn are_distinct(bounds: &[Value<'_>]) -> bool {
    !bounds.contains(&Value::Null) && bounds.array_windows().all(|[lower, upper]| lower != upper)
}

/// One filter for each range between `bounds`. The first also has the rows with NULL in `key`.
fn build_filters(key: &Expr, column: &Column, bounds: &[Value<'_>]) -> Vec<Expr> {
    let mut filters = Vec::new();
    let mut lower_bound = None;
    for bound in bounds {
        let is_below = key.clone().lt(Expr::literal(*bound, column));
        filters.push(match lower_bound.replace(key.clone().ge(Expr::literal(*bound, column))) {
            Some(is_above) => is_above.and(is_below),
            None if column.nullable => is_below.or(key.clone().is_null()),
            None => is_below,
        });
    }
    filters.push(Expr::all(lower_bound));
    filters
}
