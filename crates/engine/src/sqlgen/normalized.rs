//! The statements that involve a target's normalized key columns together with their originals.

use nightload_core::Error;
use nightload_core::model::{Cell, Column, KeyGuard, RowConverter, TableName, Type, Value};
use nightload_core::sql::{Expr, Function, JoinHint, RowMatch, Select, TableAlias, Window};

use super::{PlannedStatement, S, StatementBuilder, T};
use crate::plan::{Input, Lookup};

const ORIGINAL: &str = "nightload_original";
const NORMALIZED: &str = "nightload_normalized";
/// A digest that no other value of the column has, and that no key is normalized to.
const DISTINCT_DIGEST: &str = "nightload_distinct";
const ROW_NUMBER: &str = "nightload_number";

impl StatementBuilder<'_> {
    /// Returns how to read only the key columns of `input`, with their normalized columns, and the cursor if its
    /// index is given.
    pub fn plan_key_scan(&self, input: &Input, cursor_index: Option<usize>) -> (Input, RowConverter) {
        let mut indexes = self.target.list_key_indexes();
        if let Some(cursor_index) = cursor_index {
            indexes.insert(self.target.key.len(), cursor_index);
        }
        let key: Vec<_> = (0..self.target.key.len()).collect();
        let columns: Vec<_> = indexes.iter().map(|index| input.columns[*index].clone()).collect();
        let stored = indexes.iter().map(|index| self.target.fields[*index].column.clone()).collect();
        let guards = input.guards.iter().filter_map(|guard| {
            let column_index = indexes.iter().position(|index| *index == guard.column_index)?;
            Some(KeyGuard { column_index, ..guard.clone() })
        });
        let converter = RowConverter::new(columns.clone(), stored, key.clone())
            .with_conversions(indexes.iter().map(|index| self.target.fields[*index].conversion));
        (Input { columns, key, guards: guards.collect(), ..input.clone() }, converter)
    }

    /// The column that the field at `index` is normalized from, or else its own.
    fn get_original_column(&self, index: usize) -> &Column {
        &self.target.fields[self.target.get_original_index(index)].column
    }

    /// Each key that `rows` refer to, once, for a dimension with a normalized key. It has the dimension's normalized
    /// columns, and its original ones as one of the rows spells them.
    pub(super) fn select_normalized_references(&self, lookup: &Lookup, rows: Select) -> Select {
        let dimension = self.for_target(lookup.dimension);
        let values = self.list_referenced_key(lookup, S);
        let window = Window::new(dimension.normalize_key(values.clone()), self.list_key_values(S));
        let mut parts = Vec::new();
        for ((key_index, reference_index), value) in dimension.target.key.iter().zip(&lookup.on).zip(values) {
            parts.push((&dimension.target.fields[*key_index].column, value));
            if dimension.target.normalized_fields.contains_key(key_index) {
                parts.push((
                    dimension.get_original_column(*key_index),
                    S.column(self.get_original_column(*reference_index)),
                ));
            }
        }
        let get_part_name = |index: usize| format!("nightload_part_{index}");
        let mut numbered = rows.add_named_column(ROW_NUMBER, Function::RowNumber.call([]).over(&window));
        for (index, (_, value)) in parts.iter().enumerate() {
            numbered = numbered.add_named_column(&get_part_name(index), value.clone());
        }
        let mut keys = Select::scan(numbered, S).add_filter(S.named(ROW_NUMBER).eq(1));
        for (index, (column, _)) in parts.iter().enumerate() {
            keys = keys.add_named_column(&column.name, S.named(&get_part_name(index)));
        }
        keys
    }

    /// Returns the temporary table that maps each stored original value to the normalized field at `index`.
    pub fn get_mapping_table(&self, index: usize) -> (TableName, Vec<Column>) {
        let columns = vec![
            self.get_original_column(index).copy_without_constraints(ORIGINAL),
            self.target.fields[index].column.copy_without_constraints(NORMALIZED),
            self.build_internal_column(DISTINCT_DIGEST, Type::Uuid),
        ];
        (self.get_temporary_table(&format!("mapping{index}")), columns)
    }

    /// Fills the normalized fields at `indexes` in every existing row, from their loaded mapping tables.
    pub fn fill_normalized_fields(&self, indexes: &[usize]) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        for index in indexes.iter().copied() {
            let on = vec![(T.column(self.get_original_column(index)), S.named(ORIGINAL))];
            let mapping = RowMatch { relation: self.get_mapping_table(index).0.into(), on, joins: JoinHint::Scan };
            let assignment = (self.target.fields[index].column.clone(), S.named(NORMALIZED));
            statements.push(self.build_update(Some(mapping), vec![assignment], Expr::TRUE));
            statements.extend(self.normalize_null_keys(index));
        }
        if let Some(index) = indexes.iter().find(|index| self.target.key.contains(index)) {
            statements.extend(self.separate_duplicates(*index));
        }
        statements
    }

    /// Only where the source has NULL keys: otherwise such a row of an adopted table is no row of the source's.
    fn normalize_null_keys(&self, index: usize) -> Option<PlannedStatement> {
        let field = &self.target.fields[index];
        let original = &self.target.fields[self.target.get_original_index(index)];
        let normalization = field.source_column.normalization.as_ref()?;
        if !self.target.has_irregular_keys || !original.source_column.nullable || !self.target.key.contains(&index) {
            return None;
        }
        let digest = Value::Uuid(uuid::Uuid::from_bytes(normalization.compute_digest(Cell::Null)));
        let assignment = (field.column.clone(), self.build_constant(digest, &field.column));
        Some(self.build_update(
            None,
            vec![assignment],
            Expr::all([T.column(&original.column).is_null(), !self.is_kept(), !self.is_null_member(T)]),
        ))
    }

    /// Where several members now have one key, the live one keeps it. The others are inferred or deleted members that
    /// facts may point to, so they stay, under digests that nothing matches.
    fn separate_duplicates(&self, index: usize) -> Vec<PlannedStatement> {
        const M: TableAlias<'_> = TableAlias("m");
        const PRIORITY: &str = "nightload_priority";
        let natural_key = self.get_reported_key();
        let priority = Expr::case([(self.is_live(T), 0.into()), (self.is_inferred(T), 2.into())], 1);
        let window = Window::new(self.list_key_parts(T), [priority.clone()]);
        let ranked = self
            .scan_target()
            .add_filter(self.is_open(T).and(self.is_maintained()))
            .add_columns(T.columns(&natural_key))
            .add_named_column(PRIORITY, priority)
            .add_named_column(ROW_NUMBER, Function::RowNumber.call([]).over(&window));
        let duplicates = Select::scan(ranked, S)
            .add_inner_join(
                self.get_mapping_table(index).0,
                M,
                S.column(self.get_original_column(index)).eq(M.named(ORIGINAL)),
            )
            .add_filter(S.named(ROW_NUMBER).gt(1).and(S.named(PRIORITY).gt(0)))
            .add_columns(S.columns(&natural_key))
            .add_columns([M.named(DISTINCT_DIGEST)]);
        let on = T.columns(&natural_key).into_iter().zip(S.columns(&natural_key)).collect();
        let mut columns = natural_key;
        columns.push(self.build_internal_column(DISTINCT_DIGEST, Type::Uuid));
        let mut statements = Vec::from(self.materialize("duplicates", columns, duplicates, JoinHint::Scan));

        let matches = RowMatch { relation: self.get_temporary_table("duplicates").into(), on, joins: JoinHint::Scan };
        let assignment = (self.target.fields[index].column.clone(), S.named(DISTINCT_DIGEST));
        statements.push(self.build_update(Some(matches), vec![assignment], Expr::TRUE));
        let error = Error::setup(
            format!("{}: {{n}} keys have several live rows that the source compares as equal", self.target.name),
            "delete all but one row of each such key in the warehouse",
        );
        statements.push(self.require_unique_keys(self.scan_live_rows().add_filter(!self.is_unmatched(T)), error));
        statements
    }
}
