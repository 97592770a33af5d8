//! Compares a complete set of rows with the target's current rows.
//!
//! Invariant: both ways to compare a lookup agree, as long as the dimension's versions have no overlap. Resolving it
//! costs two index seeks for each row that refers to a closed version, whereas a stored key is checked in one hash join.

use nightload_core::Result;
use nightload_core::model::DateTimeValue;
use nightload_core::sql::{Expr, Select, TableAlias};

use super::{S, StagedRows, StatementBuilder, T, differ_in};
use crate::plan::Lookup;

/// Staged rows `S` beside the target's current rows `T`.
pub(super) struct Comparison {
    /// Has no columns yet.
    pub rows: Select,
    pub differs: Expr,
}

impl StatementBuilder<'_> {
    /// `S` has its lookups resolved.
    pub(super) fn compare_resolved_rows(&self, rows: &StagedRows) -> Result<Comparison> {
        let is_unresolved = |lookup: &Lookup| S.column(&lookup.column).is_null().and(self.has_reference(lookup, S));
        let has_unresolved_lookup = Expr::any(self.target.lookups.iter().map(is_unresolved));
        Ok(Comparison {
            rows: self.join_current_row(self.resolve_lookups(rows)?.scan()),
            differs: differ_in(S, T, self.target.list_data_columns()).or(has_unresolved_lookup),
        })
    }

    /// Whether the target has lookups, and `compare_stored_lookups` can check them. An adopted table may have a key
    /// twice, and a reference with NULL in it can match a row of a query.
    pub fn can_compare_stored_lookups(&self) -> bool {
        let is_checkable = |lookup: &Lookup| {
            let dimension = self.for_target(lookup.dimension);
            dimension.target.is_owned && !dimension.has_null_safe_key()
        };
        let lookups = &self.target.lookups;
        self.target.is_owned && !lookups.is_empty() && lookups.iter().all(is_checkable)
    }

    /// Checks the dimension rows that `T` points to, and leaves the lookups of `S` unresolved.
    pub(super) fn compare_stored_lookups(&self, rows: &StagedRows) -> Result<Comparison> {
        let mut rows = self.join_current_row(rows.scan());
        let stored_fields = self.target.fields.iter().filter(|field| field.is_stored);
        let mut differences = vec![differ_in(S, T, stored_fields.map(|field| &field.column))];
        for (index, lookup) in self.target.lookups.iter().enumerate() {
            let dimension = self.for_target(lookup.dimension);
            let member = TableAlias(&format!("d{index}"));
            let stored_key = T.column(&lookup.column);
            let is_stored_member = dimension.get_surrogate_key(member).eq(stored_key.clone());
            rows = rows.add_left_join(dimension.get_table(), member, is_stored_member);

            let is_right_member = dimension
                .has_key(member, self.list_referenced_key(lookup, S))
                .and(self.is_right_version(lookup, S, member)?);
            let is_null_member = match lookup.if_null {
                Some(null_member) => stored_key.eq(null_member),
                None => stored_key.is_null(),
            };
            differences.push(!is_right_member.or((!self.has_reference(lookup, S)).and(is_null_member)).is_true());
        }
        Ok(Comparison { rows, differs: Expr::any(differences) })
    }

    /// Makes a row count as different if a future-dated fact table lacks its entry as of `clock`, or has a wrong one.
    pub(super) fn compare_future_dated_entries(
        &self,
        comparison: Comparison,
        clock: DateTimeValue,
    ) -> Result<Comparison> {
        let mut rows = comparison.rows;
        let mut differences = vec![comparison.differs];
        for (index, lookup) in self.target.lookups.iter().enumerate() {
            let Some((table, time)) = self.get_future_dated_table(lookup).zip(self.build_lookup_time(lookup, S)?)
            else {
                continue;
            };
            let entry = TableAlias(&format!("a{index}"));
            let needs_entry = self.is_future_dated(lookup, time.clone(), clock);
            let references = lookup.on.iter().map(|field_index| S.column(&self.target.fields[*field_index].column));
            let values = self.list_key_values(S).into_iter().chain(references).chain([time]);
            let pairs = entry.columns(&self.list_future_dated_columns(lookup)).into_iter().zip(values);
            let is_right_entry = Expr::all(pairs.map(|(listed, value)| listed.eq(value)));
            if self.target.history {
                // Closed versions keep their entries, which may repeat.
                let entries = Select::scan(table, entry).set_distinct().add_all_columns();
                rows = rows.add_left_join(entries, entry, is_right_entry);
                differences.push(needs_entry.and(self.is_unmatched(entry)));
            } else {
                rows = rows.add_left_join(table, entry, self.have_same_key(entry, S));
                differences.push(needs_entry.or(!self.is_unmatched(entry)).and(!is_right_entry.is_true()));
            }
        }
        Ok(Comparison { rows, differs: Expr::any(differences) })
    }
}
