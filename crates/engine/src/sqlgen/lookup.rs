//! Lookups: surrogate keys for facts, and inferred members for dimension rows that arrive late.
//!
//! Invariant: a fact whose `on` columns are not NULL and fit the key always gets the surrogate key of some dimension row.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, Type, Value};
use nightload_core::sql::{Expr, Function, JoinHint, Select, TableAlias};

use super::keys::pick_key_spelling;
use super::row_state::build_flag;
use super::stage::{COMMIT_TIME, OPERATION, RANK};
use super::{Assignment, PlannedStatement, S, StagedRows, StatementBuilder, T, assign, assign_staged};
use crate::plan::Lookup;

impl StatementBuilder<'_> {
    /// The dimension's key that `row` refers to.
    pub(super) fn list_referenced_key(&self, lookup: &Lookup, row: TableAlias<'_>) -> Vec<Expr> {
        if lookup.finds_day {
            return vec![self.build_day(lookup, row)];
        }
        self.collate_reference(lookup, row.columns(lookup.on.iter().map(|index| &self.target.fields[*index].column)))
    }

    /// Values of the `on` columns, in a form that can be compared with the dimension's key.
    pub(super) fn collate_reference(&self, lookup: &Lookup, values: Vec<Expr>) -> Vec<Expr> {
        let columns = lookup.on.iter().map(|index| self.target.fields[*index].column.clone());
        self.for_target(lookup.dimension).collate_as_key(values.into_iter().zip(columns))
    }

    pub(super) fn has_reference(&self, lookup: &Lookup, row: TableAlias<'_>) -> Expr {
        if lookup.finds_day {
            return self.has_day(lookup, row);
        }
        Expr::all(self.list_referenced_key(lookup, row).into_iter().map(Expr::is_not_null))
            .and(self.fits_dimension_key(lookup, row))
    }

    /// The time as of which `row` reads the dimension, in UTC; `None` if it reads the current version.
    pub(super) fn build_lookup_time(&self, lookup: &Lookup, row: TableAlias<'_>) -> Result<Option<Expr>> {
        let field = lookup.as_of.map(|index| &self.target.fields[index]);
        field.map(|field| self.convert_to_utc(row.column(&field.column), &field.source_column)).transpose()
    }

    pub(super) fn stores_lookup_inputs(&self, lookup: &Lookup) -> bool {
        lookup.on.iter().chain(&lookup.as_of).all(|index| self.target.fields[*index].is_stored)
    }

    pub(super) fn get_surrogate_key(&self, row: TableAlias<'_>) -> Expr {
        self.target.get_surrogate_column().map_or(Expr::Null, |column| row.column(column))
    }

    /// `member` is the version of its key that `row` has to point to.
    pub(super) fn is_right_version(
        &self,
        lookup: &Lookup,
        row: TableAlias<'_>,
        member: TableAlias<'_>,
    ) -> Result<Expr> {
        let dimension = self.for_target(lookup.dimension);
        Ok(match self.build_lookup_time(lookup, row)? {
            Some(time) => dimension.is_valid_at(member, &self.clamp_to_min_valid_from(time)),
            None => dimension.is_open(member),
        })
    }

    /// `rows` with each lookup column filled in.
    pub fn resolve_lookups(&self, rows: &StagedRows) -> Result<StagedRows> {
        if self.target.lookups.is_empty() {
            return Ok(rows.clone());
        }
        let mut resolved = rows.scan().add_columns(self.list_fields(S));
        resolved = resolved.add_columns([OPERATION, COMMIT_TIME, RANK].map(|name| S.named(name)));
        for (index, lookup) in self.target.lookups.iter().enumerate() {
            let dimension = self.for_target(lookup.dimension);
            let member = TableAlias(&format!("d{index}"));
            let key = self.list_referenced_key(lookup, S);
            let (is_match, closed_member) = match self.build_lookup_time(lookup, S)? {
                // A dimension that is being built has one version of each key, which is valid at every time.
                Some(time) if !dimension.has_shadow_table() => {
                    dimension.match_surrogate_key(member, key, &self.clamp_to_min_valid_from(time))
                }
                _ => (dimension.has_key(member, key).and(dimension.is_open(member)), None),
            };
            resolved = resolved
                .add_left_join(dimension.get_table(), member, is_match)
                .add_named_column(&lookup.column.name, self.choose_surrogate_key(lookup, member, closed_member));
        }
        Ok(StagedRows { relation: resolved.into(), joins: rows.joins })
    }

    /// The surrogate key of the joined `member`, or else `closed_member`, or else the best substitute for them.
    fn choose_surrogate_key(&self, lookup: &Lookup, member: TableAlias<'_>, closed_member: Option<Expr>) -> Expr {
        const F: TableAlias<'_> = TableAlias("f");
        let dimension = self.for_target(lookup.dimension);
        let mut choices = vec![dimension.get_surrogate_key(member)];
        choices.extend(closed_member);
        if dimension.target.history && !dimension.target.is_owned {
            // An earlier loader may have started a key's history after 1900, or left holes in it.
            let first_version = Select::scan(dimension.get_table(), F)
                .add_filter(dimension.has_key(F, self.list_referenced_key(lookup, S)))
                .add_columns([Function::Min.call([dimension.get_surrogate_key(F)])]);
            choices.push(Expr::Subquery(Box::new(first_version.into())));
        }
        choices.push(S.column(&lookup.column));
        choices.extend(lookup.if_null.map(|null_member| Expr::when(!self.has_reference(lookup, S), null_member)));
        Function::Coalesce.call(choices)
    }

    /// Those of the `resolved` rows whose dimensions all have the key that they refer to.
    pub fn filter_resolved_rows(&self, resolved: &StagedRows) -> StagedRows {
        let rows = resolved.scan().add_all_columns().add_filter(self.is_resolved(&self.target.lookups));
        StagedRows { relation: rows.into(), joins: resolved.joins }
    }

    /// The row `S` has a surrogate key for each of `lookups` for which it has a reference.
    pub(super) fn is_resolved(&self, lookups: &[Lookup]) -> Expr {
        let is_resolved = |lookup: &Lookup| S.column(&lookup.column).is_not_null().or(!self.has_reference(lookup, S));
        Expr::all(lookups.iter().map(is_resolved))
    }

    /// Gives each dimension a row for the keys that `rows` refer to and that it lacks. A calendar is extended instead.
    pub fn insert_inferred_members(&self, rows: &StagedRows) -> Vec<PlannedStatement> {
        let insert_members = |lookup: &Lookup| {
            let dimension = self.for_target(lookup.dimension);
            // A hash join discards rows faster than they can be grouped, whereas a seek is better made once for each key.
            let referencing_rows = match rows.joins {
                JoinHint::Scan | JoinHint::ParallelScan => self.select_orphan_rows(lookup, rows),
                JoinHint::Seek | JoinHint::SeekAndAggregate => self.select_referencing_rows(lookup, rows),
            };
            let referenced_keys = match dimension.target.key == dimension.target.get_natural_key() {
                true => self.select_references(lookup, referencing_rows),
                false => self.select_normalized_references(lookup, referencing_rows),
            };
            let missing_keys = Select::scan(referenced_keys, S)
                .add_left_join(dimension.get_table(), T, dimension.have_same_key(T, S))
                .add_filter(dimension.is_unmatched(T));
            dimension.build_insert(dimension.assign_inferred_member(), missing_keys, rows.joins)
        };
        self.target.lookups.iter().filter(|lookup| !lookup.finds_day).map(insert_members).collect()
    }

    fn select_referencing_rows(&self, lookup: &Lookup, rows: &StagedRows) -> Select {
        rows.scan().add_filter(self.is_written().and(self.has_reference(lookup, S)))
    }

    /// As `S`: those of `rows` that refer to a key that the dimension lacks.
    fn select_orphan_rows(&self, lookup: &Lookup, rows: &StagedRows) -> Select {
        let dimension = self.for_target(lookup.dimension);
        self.select_referencing_rows(lookup, rows)
            .add_left_join(dimension.get_table(), T, dimension.has_key(T, self.list_referenced_key(lookup, S)))
            .add_filter(dimension.is_unmatched(T))
    }

    /// Each key that `rows` refer to, once, under the dimension's column names.
    fn select_references(&self, lookup: &Lookup, rows: Select) -> Select {
        let dimension = self.for_target(lookup.dimension);
        let values = self.list_referenced_key(lookup, S);
        let mut keys = rows.group_by(dimension.normalize_key(values.clone()));
        for (field, value) in dimension.target.list_key_fields().zip(values) {
            keys = keys.add_named_column(&field.column.name, pick_key_spelling(field, value));
        }
        keys
    }

    /// An inferred member with the key of `S`.
    pub(super) fn assign_inferred_member(&self) -> Vec<Assignment> {
        let metadata = &self.target.metadata_columns;
        let key_columns = self.target.list_key_indexes().into_iter().map(|index| &self.target.fields[index].column);
        let mut assignments = self.add_run_id(assign_staged(key_columns));
        assignments.extend(assign(&metadata.is_deleted, |column| build_flag(false, column)));
        assignments.extend(assign(&metadata.is_inferred, |column| build_flag(true, column)));
        let min_start = self.build_instant(DateTimeValue::MIN_VALID_FROM);
        assignments.extend(self.assign_validity(min_start, self.build_null_instant()));
        assignments.extend(self.assign_surrogate_key(self.list_key_values(S)));
        for column in self.target.list_columns() {
            if column.needs_value() && assignments.iter().all(|(assigned, _)| assigned.name != column.name) {
                let value = self.build_blank_value(&column);
                assignments.push((column, value));
            }
        }
        assignments
    }

    fn build_blank_value(&self, column: &Column) -> Expr {
        match column.ty {
            Type::Bool => build_flag(false, column),
            Type::Text(_) | Type::Other => self.build_constant(Value::Text(""), column),
            Type::Bytes(_) => self.build_constant(Value::Bytes(&[]), column),
            Type::Uuid => self.build_constant(Value::Uuid(uuid::Uuid::nil()), column),
            Type::Time(_) => self.build_constant(Value::Time(DateTimeValue::default()), column),
            ty if ty.is_date_or_timestamp() => self.build_time(DateTimeValue::MIN_VALID_FROM, column),
            _ => 0.into(),
        }
    }
}
