//! The indexes that blocks need on the tables that they seek in.
//!
//! Invariant: each part of an index is spelled as the comparison that it serves, null-safe or not.

use nightload_core::model::{Column, Table, TextComparison, name};
use nightload_core::sql::{Expr, IndexKind, Statement, join_list};

use super::build_sort_part;
use crate::plan::Target;
use crate::plan::model::Field;
use crate::plan::select::{KeyForm, Operation, compare_null_safely};
use crate::sqlgen::keys::normalize_text;
use crate::sqlgen::{PlannedStatement, StatementBuilder};

/// The lowest limit among the warehouses.
const MAX_INDEX_PARTS: usize = 16;

#[derive(Clone, PartialEq)]
struct IndexPart {
    name: String,
    comparison: TextComparison,
    /// False where the warehouse has no other index for that.
    is_null_safe: bool,
    form: KeyForm,
}

impl StatementBuilder<'_> {
    /// Whether `field`, as a part of the key, can be NULL and then equals NULL.
    pub(in crate::sqlgen) fn is_null_safe(&self, field: &Field) -> bool {
        self.target.get_block().is_some() && field.source_column.nullable
    }

    /// Whether `create_query_indexes` creates the key index, because the key is null-safe or too wide for a unique one.
    pub(in crate::sqlgen) fn has_null_safe_key(&self) -> bool {
        let is_wide = self.target.get_block().is_some() && self.target.key.len() >= MAX_INDEX_PARTS;
        is_wide || self.target.list_key_fields().any(|field| self.is_null_safe(field))
    }

    fn build_part(&self, column: &Column, comparison: TextComparison, is_null_safe: bool) -> IndexPart {
        let is_null_safe = is_null_safe && !self.dialect.indexes_null_safe_equality();
        IndexPart {
            name: column.name.clone(),
            comparison,
            is_null_safe,
            form: if is_null_safe { KeyForm::classify(column) } else { KeyForm::Plain },
        }
    }

    fn list_index_key(&self) -> Vec<IndexPart> {
        let build =
            |field: &Field| self.build_part(&field.column, field.get_key_normalization(), self.is_null_safe(field));
        self.target.list_key_fields().map(build).collect()
    }

    /// The columns by which readers seek in the target, and by which it finds its own affected rows.
    fn list_seeks(&self) -> Vec<Vec<IndexPart>> {
        let build_exact = |name: &str, is_null_safe| {
            let field = self.target.fields.iter().find(|field| field.column.name == name)?;
            Some(self.build_part(&field.column, TextComparison::default(), is_null_safe))
        };
        let mut seeks = Vec::new();
        let readers =
            self.model.targets.iter().filter_map(Target::get_block).filter(|block| block.recompute_reason.is_none());
        for block in readers.filter(|block| block.operation.list_inputs().contains(&self.target_index)) {
            let own_seeks = block.operation.list_seeks().into_iter().filter(|(input, _)| *input == self.target_index);
            seeks.extend(own_seeks.map(|(_, columns)| {
                columns.into_iter().filter_map(|(name, is_null_safe)| build_exact(name, is_null_safe)).collect()
            }));
        }
        let names = self.target.fields.iter().map(|field| &field.column.name);
        match self.target.get_block().map(|block| &block.operation) {
            Some(Operation::Groups { partition, .. } | Operation::Windows { partition, .. }) => {
                seeks.push(
                    names.zip(partition).filter_map(|(name, part)| build_exact(name, part.is_nullable)).collect(),
                );
            }
            Some(Operation::Mirror { input, .. }) => {
                let parts = names.zip(self.for_target(*input).list_index_key());
                seeks.push(parts.map(|(name, part)| IndexPart { name: name.clone(), ..part }).collect());
            }
            _ => {}
        }
        seeks
    }

    /// The indexes for queries that `table` lacks, and the key index if that is null-safe. See `create_indexes`.
    pub(in crate::sqlgen) fn create_query_indexes(
        &self,
        table: &Table,
        salt: &str,
        is_first_time: bool,
    ) -> Vec<PlannedStatement> {
        let key = self.list_index_key();
        let is_prefix = |seek: &[IndexPart], index: &[IndexPart]| {
            index.get(..seek.len()).is_some_and(|prefix| prefix.iter().all(|part| seek.contains(part)))
        };
        let mut seeks = self.list_seeks();
        seeks.retain(|seek| !is_prefix(seek, &key) && !key.iter().all(|part| seek.contains(part)));
        seeks.sort_by_key(|seek| std::cmp::Reverse(seek.len()));
        let mut indexes: Vec<Vec<IndexPart>> = Vec::new();
        if self.has_null_safe_key() {
            let valid_to = self.target.metadata_columns.valid_to.iter();
            indexes.push(
                key.into_iter()
                    .chain(valid_to.map(|column| self.build_part(column, TextComparison::default(), false)))
                    .collect(),
            );
        }
        for seek in seeks {
            if !indexes.iter().any(|index| is_prefix(&seek, index)) {
                indexes.push(seek);
            }
        }
        indexes.iter_mut().for_each(|parts| parts.truncate(MAX_INDEX_PARTS));
        indexes.dedup();
        let statements = indexes.iter().filter_map(|parts| self.create_query_index(table, parts, salt, is_first_time));
        statements.chain(self.create_sort_index(table, salt)).collect()
    }

    /// A block's name depends on its sort index, so it has never had another one.
    fn create_sort_index(&self, table: &Table, salt: &str) -> Option<PlannedStatement> {
        let order = &self.target.get_block()?.sort_index;
        let order = &order[..order.len().min(MAX_INDEX_PARTS)];
        let exists = table.indexes.iter().any(|index| index.columns.iter().eq(order.iter().map(|key| &key.name)));
        let parts = order.iter().map(|key| build_sort_part(key, None)).collect();
        (!order.is_empty() && !exists).then(|| self.create_index(table, salt, "sort", parts))
    }

    /// `identity` tells the index from the table's others.
    fn create_index(&self, table: &Table, identity: &str, suffix: &str, parts: Vec<Expr>) -> PlannedStatement {
        let hash = name::build_short_hash(&format!("{}/{identity}", self.target.name));
        let name = format!("{}_{hash}_{suffix}", name::build_slug(&self.target.name.name));
        Statement::CreateIndex { table: table.name.clone(), name, parts, kind: IndexKind::Plain }.into()
    }

    fn create_query_index(
        &self,
        table: &Table,
        parts: &[IndexPart],
        salt: &str,
        is_first_time: bool,
    ) -> Option<PlannedStatement> {
        // The catalog does not show indexes on expressions. A null-safe one is created only if its name is new.
        let is_null_safe = parts.iter().any(|part| part.is_null_safe);
        let exists = if parts.iter().any(|part| !part.comparison.is_exact()) {
            !is_first_time
        } else {
            let is_part = |name: &String| parts.iter().any(|part| part.name == *name);
            let has_prefix =
                |columns: &[String]| columns.get(..parts.len()).is_some_and(|prefix| prefix.iter().all(is_part));
            !is_null_safe && table.indexes.iter().any(|index| has_prefix(&index.columns))
        };
        if exists {
            return None;
        }
        let encoded =
            join_list(parts, |part| format!("{} {} {}", part.name, part.is_null_safe, part.form != KeyForm::Plain));
        let identity = format!("{encoded}/{}", if is_null_safe { "" } else { salt });
        let build = |part: &IndexPart| {
            let value = normalize_text(Expr::unqualified_column(&part.name), part.comparison);
            compare_null_safely(value, part.is_null_safe, part.form)
        };
        Some(self.create_index(table, &identity, "seek", parts.iter().map(build).collect()))
    }
}
