//! Derives keys from functional dependencies.
//!
//! Invariant: a derived key is unique for any data. A column is determined if two rows that agree in the key agree in
//! it too; constants and foreign columns always are.

use std::collections::HashSet;

use sqlparser::ast::Expr;

use super::expr::{ColumnId, get_column, get_equality, get_literal, list_columns};
use super::graph::{Graph, Join, Scan};

/// What some columns of a join determine.
pub struct Closure<'a> {
    join: &'a Join,
    columns: HashSet<ColumnId>,
    /// The aliases of the scans whose whole row is determined.
    scans: HashSet<usize>,
}

impl Closure<'_> {
    pub fn has_column(&self, column: ColumnId) -> bool {
        self.columns.contains(&column) || self.scans.contains(&column.alias) || self.join.is_foreign(column)
    }

    fn has_value(&self, value: &Expr) -> bool {
        list_columns([value]).into_iter().all(|column| self.has_column(column))
    }

    /// The columns that one of `conditions` sets equal to a determined value.
    fn list_equated_columns(&self, conditions: &[Expr]) -> Vec<ColumnId> {
        let equalities = conditions.iter().filter_map(get_equality);
        let pairs = equalities.flat_map(|([left, right], _)| [(left, right), (right, left)]);
        pairs.filter_map(|(side, other)| get_column(side).filter(|_| self.has_value(other))).collect()
    }

    fn has_key(&self, scan: &Scan, key: &[usize]) -> bool {
        // Whether a left join finds a row depends on its whole condition.
        let is_decided = |conditions: &&[Expr]| {
            list_columns(*conditions).into_iter().all(|column| column.alias == scan.alias || self.has_column(column))
        };
        let equated = scan.on.as_deref().filter(is_decided).map(|conditions| self.list_equated_columns(conditions));
        let mut columns = key.iter().map(|index| ColumnId { alias: scan.alias, index: *index });
        columns.all(|column| self.has_column(column) || equated.iter().flatten().any(|other| *other == column))
    }
}

impl Graph {
    pub fn find_closure<'a, 'e>(&self, join: &'a Join, values: impl IntoIterator<Item = &'e Expr>) -> Closure<'a> {
        let mut columns: HashSet<_> = values.into_iter().filter_map(get_column).collect();
        columns.extend(Vec::from_iter(columns.iter().filter_map(|column| self.find_comparison_key(*column))));
        let mut closure = Closure { join, columns, scans: HashSet::new() };
        loop {
            let known_count = closure.columns.len() + closure.scans.len();
            closure.columns.extend(closure.list_equated_columns(&join.filters));
            for scan in &join.scans {
                if self.nodes[scan.node].key.as_ref().is_some_and(|key| closure.has_key(scan, key)) {
                    closure.scans.insert(scan.alias);
                }
            }
            if closure.columns.len() + closure.scans.len() == known_count {
                return closure;
            }
        }
    }

    /// Whether no two rows of `join` agree in the values at `indexes`.
    pub fn is_unique(&self, join: &Join, indexes: &[usize]) -> bool {
        self.find_closure(join, indexes.iter().map(|index| &join.values[*index])).scans.len() == join.scans.len()
    }

    /// The indexes of values that are a minimal key of all `branches` together.
    pub fn derive_key(&self, branches: &[Join]) -> Option<Vec<usize>> {
        let mut key = Vec::new();
        if branches.len() > 1 {
            key.push(find_discriminator(branches)?);
        }
        for join in branches {
            key.extend(self.derive_join_key(join)?);
        }
        key.sort_unstable();
        key.dedup();
        Some(key)
    }

    fn derive_join_key(&self, join: &Join) -> Option<Vec<usize>> {
        let is_key_column = |column: ColumnId| {
            let key = join.find_scan(column.alias).and_then(|scan| self.nodes[scan.node].key.as_ref());
            let compared = self.find_comparison_key(column).unwrap_or(column);
            key.is_some_and(|key| key.contains(&column.index) || key.contains(&compared.index))
        };
        let list_candidates = |keys_only: bool| -> Vec<usize> {
            let is_candidate = |column| !keys_only || is_key_column(column);
            (0..join.values.len()).filter(|index| get_column(&join.values[*index]).is_some_and(is_candidate)).collect()
        };
        let mut key = [true, false].into_iter().map(list_candidates).find(|key| self.is_unique(join, key))?;
        for position in (0..key.len()).rev() {
            let index = key.remove(position);
            if !self.is_unique(join, &key) {
                key.insert(position, index);
            }
        }
        Some(key)
    }
}

/// The index of a value that is another constant in each branch, under any collation.
fn find_discriminator(branches: &[Join]) -> Option<usize> {
    let encode = |value: &Expr| {
        let literal = get_literal(value)?;
        let text = literal.clone().into_string().unwrap_or_else(|| literal.to_string()).trim().to_lowercase();
        Some(text.parse::<f64>().map_or(text, |number| number.to_string()))
    };
    (0..branches.first()?.values.len()).find(|index| {
        let constants: Option<HashSet<_>> = branches.iter().map(|join| encode(&join.values[*index])).collect();
        constants.is_some_and(|constants| constants.len() == branches.len())
    })
}
