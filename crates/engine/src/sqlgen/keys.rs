//! Comparisons of a target's key.
//!
//! Invariant: every join, group and index on a key goes through `normalize_key_part`, so all agree on equality.

use nightload_core::model::{Column, TextComparison};
use nightload_core::sql::{Expr, Function, JoinHint, Relation, RowMatch, Select, TableAlias};

use super::select::compare_as_key;
use super::{S, StatementBuilder, T, strip_constraints};
use crate::plan::model::Field;

pub fn normalize_text(text: Expr, comparison: TextComparison) -> Expr {
    if comparison.is_exact() { text } else { Expr::NormalizedText { text: Box::new(text), comparison } }
}

/// A value of a key field as it is compared.
pub fn normalize_key_part(field: &Field, value: Expr) -> Expr {
    normalize_text(value, field.get_key_normalization())
}

/// One of the equal spellings that a key field has in a group of rows.
pub fn pick_key_spelling(field: &Field, value: Expr) -> Expr {
    if field.get_key_normalization().is_exact() { value } else { Function::Min.call([value]) }
}

impl StatementBuilder<'_> {
    /// The key of `row` as it is stored.
    pub(super) fn list_key_values(&self, row: TableAlias<'_>) -> Vec<Expr> {
        row.columns(self.target.list_key_fields().map(|field| &field.column))
    }

    /// The key of `row` as it is compared.
    pub(super) fn list_key_parts(&self, row: TableAlias<'_>) -> Vec<Expr> {
        self.normalize_key(self.list_key_values(row))
    }

    /// The key as an index has it.
    pub(super) fn list_index_parts(&self) -> Vec<Expr> {
        self.normalize_key(self.target.list_key_fields().map(|field| Expr::unqualified_column(&field.column.name)))
    }

    pub(super) fn normalize_key(&self, values: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
        let normalize = |(field, value): (&Field, Expr)| {
            compare_as_key(normalize_key_part(field, value), &field.column, self.is_null_safe(field))
        };
        self.target.list_key_fields().zip(values).map(normalize).collect()
    }

    pub(super) fn list_key_columns(&self) -> Vec<Column> {
        strip_constraints(self.target.list_key_fields().map(|field| &field.column))
    }

    pub(super) fn has_key(&self, row: TableAlias<'_>, values: impl IntoIterator<Item = Expr>) -> Expr {
        let pairs = self.list_key_parts(row).into_iter().zip(self.normalize_key(values));
        Expr::all(pairs.map(|(part, value)| part.eq(value)))
    }

    pub(super) fn have_same_key(&self, left: TableAlias<'_>, right: TableAlias<'_>) -> Expr {
        self.has_key(left, self.list_key_values(right))
    }

    /// Values of other columns, each with its column, in a form that can be compared with the key.
    pub(super) fn collate_as_key(&self, values: impl IntoIterator<Item = (Expr, Column)>) -> Vec<Expr> {
        let collate = |((value, column), key): ((Expr, Column), &Field)| Expr::Collated {
            value: Box::new(value),
            column: Box::new(column),
            key: Box::new(key.column.clone()),
        };
        values.into_iter().zip(self.target.list_key_fields()).map(collate).collect()
    }

    /// Whether one key can be spelled in several ways.
    pub(super) fn has_key_spellings(&self) -> bool {
        self.target.list_key_fields().any(|field| !field.source_column.has_unique_representation())
    }

    /// Matches `T` by key with the rows of `relation` that meet `condition`.
    pub(super) fn match_by_key(&self, relation: impl Into<Relation>, condition: Expr, joins: JoinHint) -> RowMatch {
        let relation = Select::scan(relation, S).add_all_columns().add_filter(condition).into();
        let on = self.list_key_parts(T).into_iter().zip(self.list_key_parts(S)).collect();
        RowMatch { relation, on, joins }
    }

    /// Joins as `T` the target's row, or its open version, for each row `S`.
    pub(super) fn join_current_row(&self, rows: Select) -> Select {
        rows.add_left_join(self.get_table(), T, self.have_same_key(T, S).and(self.is_open(T)))
    }

    /// An outer join found no row, or the row has no key.
    pub(super) fn is_unmatched(&self, row: TableAlias<'_>) -> Expr {
        row.column(&self.target.fields[self.target.key[0]].column).is_null()
    }
}
