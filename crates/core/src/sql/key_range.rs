//! Ranges of a key of any number of columns, by which a large table is read in parts.
//!
//! Invariant: each key without NULL is in exactly one of the ranges that `KeyRange::split_at` returns.

use serde::{Deserialize, Serialize};

use super::{BinaryOperator, Expr};

/// Each bound has one constant for each key column, in the database's own SQL. An empty bound is no limit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    /// Inclusive.
    pub lower: Vec<String>,
    /// Exclusive.
    pub upper: Vec<String>,
}

impl KeyRange {
    /// `bounds` are in ascending order, and may repeat.
    pub fn split_at(mut bounds: Vec<Vec<String>>) -> Vec<Self> {
        bounds.dedup();
        bounds.insert(0, Vec::new());
        bounds.push(Vec::new());
        bounds.array_windows().map(|[lower, upper]| Self { lower: lower.clone(), upper: upper.clone() }).collect()
    }

    /// `key` is in the range. The leading columns on which both bounds agree are compared with `=`, so that an index
    /// can seek on the column after them.
    pub fn build_condition(&self, key: &[Expr]) -> Expr {
        let shared_count = self.lower.iter().zip(&self.upper).take_while(|(lower, upper)| lower == upper).count();
        let (shared_key, other_key) = key.split_at(shared_count);
        let equalities = shared_key.iter().zip(&self.lower);
        let mut conditions: Vec<_> =
            equalities.map(|(part, value)| part.clone().eq(Expr::Native(value.clone()))).collect();
        conditions.push(compare_with_bound(other_key, &self.lower[shared_count..], Side::Lower));
        conditions.push(compare_with_bound(other_key, &self.upper[shared_count..], Side::Upper));
        Expr::all(conditions)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Lower,
    Upper,
}

/// Not every database compares rows, so the comparison is expanded column by column.
fn compare_with_bound(key: &[Expr], bound: &[String], side: Side) -> Expr {
    let ([part, other_parts @ ..], [value, other_values @ ..]) = (key, bound) else { return Expr::TRUE };
    let compare = |operator| part.clone().apply_operator(operator, Expr::Native(value.clone()));
    let (inclusive, exclusive) = match side {
        Side::Lower => (BinaryOperator::GreaterOrEqual, BinaryOperator::Greater),
        Side::Upper => (BinaryOperator::LessOrEqual, BinaryOperator::Less),
    };
    if other_values.is_empty() {
        return compare(if side == Side::Lower { inclusive } else { exclusive });
    }
    compare(inclusive).and(compare(exclusive).or(compare_with_bound(other_parts, other_values, side)))
}
