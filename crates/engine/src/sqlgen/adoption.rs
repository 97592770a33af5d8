//! The checks that an existing table must pass before it is adopted. None of them writes.

use nightload_core::Error;
use nightload_core::model::time::MICROS_PER_DAY;
use nightload_core::model::{Column, DateTimeValue};
use nightload_core::sql::{Expr, Function, JoinHint, Query, Relation, Select, TableAlias, Window};

use super::literals::to_comparable_time;
use super::{PlannedStatement, StatementBuilder, T, require_no_rows};
use crate::plan::Target;
use crate::plan::select::is_generated_column;

impl StatementBuilder<'_> {
    /// Fails if the table's rows cannot be told apart as loaded ones would be.
    pub fn require_adoptable(&self) -> Vec<PlannedStatement> {
        if self.target.key != self.target.get_natural_key() {
            // The table has no normalized columns yet. Filling them checks the keys again.
            let target = Target { key: self.target.get_natural_key(), ..self.target.clone() };
            return StatementBuilder { target: &target, ..*self }.require_adoptable();
        }
        if self.lacks_generated_key() {
            let mut target = self.target.clone();
            target.key.retain(|index| !is_generated_column(&self.target.fields[*index].column.name));
            // A multiset has all its rows written again.
            let builder = StatementBuilder { target: &target, ..*self };
            return if target.key.is_empty() { Vec::new() } else { builder.require_adoptable() };
        }
        // A table that is yet to be given these columns has only open versions.
        let metadata = &self.target.metadata_columns;
        let valid_from = metadata.valid_from.as_ref().filter(|column| self.has_existing_column(column));
        let valid_to = metadata.valid_to.as_ref().filter(|column| self.has_existing_column(column));
        let mut statements = Vec::new();
        if !self.target.is_keyless() {
            let is_current = valid_to.map_or(Expr::TRUE, |_| self.is_open(T));
            let error = Error::setup(
                format!("{} cannot be adopted: {{n}} keys have more than one current row", self.target.name),
                "remove the doubles, or describe its versions with `history`, `columns` and `open_until`",
            );
            statements.push(
                self.require_unique_keys(self.scan_target().add_filter(is_current.and(self.is_maintained())), error),
            );
        }
        statements.extend(self.require_null_members());
        statements.extend(valid_to.map(|valid_to| self.require_no_far_ends(valid_to)));
        statements.extend(
            valid_from.zip(valid_to).map(|(valid_from, valid_to)| self.require_no_overlaps(valid_from, valid_to)),
        );
        statements
    }

    /// Whether the existing table is yet to be given a column that nightload adds to the key of a query.
    pub fn lacks_generated_key(&self) -> bool {
        let mut columns = self.target.list_key_fields().map(|field| &field.column);
        columns.any(|column| is_generated_column(&column.name) && !self.has_existing_column(column))
    }

    pub(super) fn has_existing_column(&self, column: &Column) -> bool {
        self.target.existing.iter().flat_map(|table| &table.columns).any(|existing| existing.name == column.name)
    }

    fn require_no_far_ends(&self, valid_to: &Column) -> PlannedStatement {
        let next_year = DateTimeValue::now().plus_micros(366 * MICROS_PER_DAY).floor_to_day();
        let ends_far = to_comparable_time(T.column(valid_to)).gt(self.build_time(next_year, valid_to));
        let error = Error::setup(
            format!(
                "{} cannot be adopted: {{n}} versions end far in the future, but would not count as open",
                self.target.name
            ),
            format!("set `open_until` to the `{}` that its open versions have", valid_to.name),
        );
        require_no_rows(self.scan_target().add_filter(ends_far.and(!self.is_open(T))), JoinHint::Scan, error)
    }

    fn require_no_overlaps(&self, valid_from: &Column, valid_to: &Column) -> PlannedStatement {
        const V: TableAlias<'_> = TableAlias("v");
        const END: &str = "nightload_end";
        const NEXT_START: &str = "nightload_next";
        let next_start = Function::Lead.call([to_comparable_time(T.column(valid_from))]);
        let versions = self
            .scan_target()
            .add_filter(!self.is_unmatched(T))
            .add_named_column(END, to_comparable_time(T.column(valid_to)))
            .add_named_column(NEXT_START, next_start.over(&self.build_version_window(valid_from, valid_to)));
        let overlaps =
            V.named(NEXT_START).is_not_null().and(V.named(END).is_null().or(V.named(END).gt(V.named(NEXT_START))));
        let error = Error::setup(
            format!("{} cannot be adopted: {{n}} versions overlap the next one", self.target.name),
            "correct their dates, so that a fact finds one version",
        );
        require_no_rows(Select::scan(versions, V).add_filter(overlaps), JoinHint::Scan, error)
    }

    /// The stored versions `T` of one key, oldest first.
    pub(super) fn build_version_window(&self, valid_from: &Column, valid_to: &Column) -> Window {
        let start = to_comparable_time(T.column(valid_from));
        let end = to_comparable_time(T.column(valid_to));
        Window::new(self.list_key_parts(T), [start, self.is_open(T).to_bit(), end])
    }

    /// Fails if adopting would delete rows that the user may not know the source lacks.
    pub fn require_no_extra_rows(&self, keys: &Relation) -> PlannedStatement {
        let error = Error::setup(
            format!("{} has {{n}} rows that the source lacks", self.target.name),
            "write out `deletes` to say what becomes of them, or `keep` to protect them",
        );
        let rows =
            if self.target.is_keyless() { self.find_extra_keyless_rows(keys) } else { self.find_extra_rows(keys) };
        require_no_rows(rows, JoinHint::Scan, error)
    }

    fn find_extra_keyless_rows(&self, snapshot: &Relation) -> Select {
        let mut sides = [self.scan_target(), Select::scan(snapshot, T)];
        for field in &self.target.fields[..self.target.key[0]] {
            let column = Box::new(field.column.clone());
            let value = Expr::ComparableValue { value: Box::new(T.column(&column)), column };
            sides = sides.map(|rows| rows.add_named_column(&field.column.name, value.clone()));
        }
        Select::scan(Query::Except(Box::new(sides)), TableAlias("d"))
    }
}
