//! Joins and groups by text under the source's collation.
//!
//! Invariant: a group is formed by the comparison keys of its texts, and shows the least of their spellings. So it does
//! not depend on the order in which its rows arrived.

use sqlparser::ast::Expr;

use super::{Lowered, Lowerer};
use crate::plan::select::expr::{Substitutions, build_equality, get_identity, list_columns};
use crate::plan::select::graph::Join;
use crate::plan::select::source_type::ColumnTypes;

/// The keys of a GROUP BY, as the warehouse has to group by them.
#[derive(Default)]
pub struct GroupKeys {
    pub compared: Vec<Expr>,
    /// The collated keys that can differ within a group.
    pub spellings: Vec<Expr>,
    /// Each collated key with its comparison key, and whether that is a digest.
    links: Vec<(Expr, Expr, bool)>,
}

impl Lowerer<'_> {
    /// The condition that `left` equals `right` in the source.
    pub(super) fn equate_values(&self, left: &Expr, right: &Expr) -> Lowered<Expr> {
        let mut equality = build_equality(left.clone(), right.clone(), false);
        self.locate_failure(self.get_collator().rewrite_comparisons(&mut equality))?;
        Ok(equality)
    }

    pub(super) fn convert_to_comparison_key(&self, value: &Expr) -> Lowered<Expr> {
        self.locate_failure(self.get_collator().convert_to_key(value))
    }

    fn build_digests(&self, values: &[&Expr]) -> Lowered<Option<Vec<Expr>>> {
        self.locate_failure(self.get_collator().build_digests(values))
    }

    /// The digest of each of `values`, where it has one.
    pub(super) fn find_digests<'e>(&self, values: impl IntoIterator<Item = &'e Expr>) -> Lowered<Vec<Option<Expr>>> {
        let find_digest = |value| Ok(self.build_digests(&[value])?.and_then(|mut digests| digests.pop()));
        values.into_iter().map(find_digest).collect()
    }

    pub(super) fn split_group_keys(&self, join: &Join, keys: &[Expr]) -> Lowered<GroupKeys> {
        let has_spellings = |key: &&Expr| {
            self.graph.find_collation(&[key]).is_some() || self.get_collator().build_decimal_keys(&[key]).is_some()
        };
        let (collated, plain): (Vec<_>, Vec<_>) = keys.iter().partition(has_spellings);
        let digests = self.find_digests(collated.iter().copied())?;
        let closure = self.graph.find_closure(join, plain.iter().copied().chain(digests.iter().flatten()));
        let mut group_keys = GroupKeys { compared: plain.into_iter().cloned().collect(), ..GroupKeys::default() };
        for (text, digest) in collated.into_iter().zip(&digests) {
            let has_one_spelling = list_columns([text]).into_iter().all(|column| closure.has_column(column));
            let comparison_key = if has_one_spelling {
                group_keys.compared.push(text.clone());
                digest.clone()
            } else {
                group_keys.spellings.push(text.clone());
                Some(self.convert_to_comparison_key(text)?)
            };
            group_keys.compared.extend(comparison_key.clone());
            group_keys.links.extend(comparison_key.map(|key| (text.clone(), key, digest.is_some())));
        }
        Ok(group_keys)
    }

    /// Lets the readers of the groups find the comparison key of each spelling. `stored` has the columns of both.
    pub(super) fn link_group_keys(&mut self, keys: &GroupKeys, stored: &Substitutions) {
        for (text, key, is_digest) in &keys.links {
            if let Some((text, key)) = stored.get(&get_identity(text)).zip(stored.get(&get_identity(key))) {
                self.graph.set_comparison_key(text, key, *is_digest);
            }
        }
    }

    /// Appends to `branches` the digests of those of their values that have one. Returns the index of each such value,
    /// and that of its digest.
    pub(super) fn append_digests(&self, branches: &mut [Join]) -> Lowered<Vec<(usize, usize)>> {
        let value_count = branches.first().map_or(0, |join| join.values.len());
        let mut links = Vec::new();
        for index in 0..value_count {
            let values: Vec<_> = branches.iter().map(|join| &join.values[index]).collect();
            let Some(digests) = self.build_digests(&values)? else { continue };
            links.push((index, value_count + links.len()));
            branches.iter_mut().zip(digests).for_each(|(join, digest)| join.values.push(digest));
        }
        Ok(links)
    }

    /// Like `count_rows`, where rows are equal as the source compares them.
    pub(super) fn count_equal_rows(&mut self, mut inputs: Vec<Join>, group_count: usize) -> Lowered<Join> {
        // The index of each collated value, and whether its key is a digest.
        let mut collated = Vec::new();
        for index in 0..group_count {
            let values: Vec<_> = inputs.iter().map(|join| &join.values[index]).collect();
            let Some(keys) = self.locate_failure(self.get_collator().build_keys(&values))? else { continue };
            let spelling_index = group_count + collated.len();
            collated.push((index, self.build_digests(&values)?.is_some()));
            for (join, key) in inputs.iter_mut().zip(keys) {
                let spelling = std::mem::replace(&mut join.values[index], key);
                join.values.insert(spelling_index, spelling);
            }
        }
        let mut counts = self.count_rows(inputs, group_count, collated.len())?;
        let spellings: Vec<_> = counts.values.drain(group_count..group_count + collated.len()).collect();
        for ((index, is_digest), spelling) in collated.into_iter().zip(spellings) {
            self.graph.set_comparison_key(&spelling, &counts.values[index], is_digest);
            counts.values[index] = spelling;
        }
        Ok(counts)
    }
}
