//! The references that can be longer or larger than the key of their dimension.
//!
//! Invariant: such a value refers to no row, as NULL does. It gets no inferred member, whose key could not be stored.

use nightload_core::model::{Cell, Column, Type, Value, decimal};
use nightload_core::sql::Expr;

use super::model::Field;
use super::{Lookup, Model, Target};

/// The longest text that one column of a lookup can refer to.
#[derive(Debug, Clone, Copy)]
pub struct ReferenceLimit {
    /// The index of the referencing field that is not normalized.
    pub field_index: usize,
    /// In characters.
    pub max_length: u32,
    pub ignores_trailing_spaces: bool,
}

/// The numbers that one column of a lookup can refer to.
#[derive(Debug, Clone)]
pub struct ReferenceRange {
    /// The index of the field that is compared with the key.
    pub field_index: usize,
    /// Exclusive.
    pub bounds: [Expr; 2],
}

/// The integers just outside the range of `key`; `None` if it has no limit.
fn format_bounds(key: &Column) -> Option<[String; 2]> {
    let format_integer_bounds = |max: i64| [-i128::from(max) - 2, i128::from(max) + 1].map(|bound| bound.to_string());
    match key.ty {
        _ if key.is_dynamically_typed => None,
        Type::Int16 => Some(format_integer_bounds(i16::MAX.into())),
        Type::Int32 => Some(format_integer_bounds(i32::MAX.into())),
        Type::Int64 => Some(format_integer_bounds(i64::MAX)),
        Type::Decimal(Some((precision, scale))) => {
            let zeros = "0".repeat(precision.checked_sub_signed(scale)?.into());
            Some([format!("-1{zeros}"), format!("1{zeros}")])
        }
        _ => None,
    }
}

impl Model {
    /// One for each column of `lookup` that can hold a larger number than the dimension's key column.
    pub fn list_reference_ranges(&self, target: &Target, lookup: &Lookup) -> Vec<ReferenceRange> {
        let find_range = |(&field_index, key): (&usize, &Field)| {
            let reference = &target.fields[field_index].column;
            let [lower, upper] = format_bounds(&key.column).filter(|_| reference.ty.is_number())?;
            // A column that cannot hold a bound has no value beyond it.
            let encode = |bound: &str| {
                let (mut digits, mut cell) = (Vec::new(), Vec::new());
                decimal::parse(bound, &mut digits)?;
                Value::Decimal(decimal::Decimal::new(&digits)?).encode(reference, &mut cell).ok()?;
                Some(Expr::literal(Value::decode(Cell::Value(&cell), reference).ok()?, reference))
            };
            let bounds = [encode(&lower)?, encode(&upper)?];
            Some(ReferenceRange { field_index, bounds })
        };
        lookup.on.iter().zip(self.targets[lookup.dimension].list_key_fields()).filter_map(find_range).collect()
    }

    /// One for each column of `lookup` that can hold a longer text than the dimension's key column.
    pub fn list_reference_limits(&self, target: &Target, lookup: &Lookup) -> Vec<ReferenceLimit> {
        let dimension = &self.targets[lookup.dimension];
        let mut limits = Vec::new();
        for (on_index, key_index) in lookup.on.iter().zip(dimension.get_natural_key()) {
            let field_index = target.get_original_index(*on_index);
            let reference = &target.fields[field_index].column;
            let key = &dimension.fields[key_index];
            if let (Type::Text(_), Type::Text(Some(max_length))) = (reference.ty, key.column.ty)
                && !key.column.ty.can_hold(reference.ty)
                && !key.column.is_dynamically_typed
            {
                let ignores_trailing_spaces = key.source_column.text_comparison.trailing_spaces;
                limits.push(ReferenceLimit { field_index, max_length, ignores_trailing_spaces });
            }
        }
        limits
    }
}
