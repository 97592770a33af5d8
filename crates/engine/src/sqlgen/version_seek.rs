//! Finds the version of a key that was valid at a time, without reading the key's other versions.
//!
//! Invariant: versions have no overlap, so the one that is valid at a time is the first to end after it, or else the
//! one with no end. The key index, which has `valid_to` after the key, finds either in logarithmic time.

use nightload_core::model::Column;
use nightload_core::sql::{Expr, Function, Select, TableAlias};

use super::StatementBuilder;

const LATER: TableAlias<'_> = TableAlias("nightload_later");

impl StatementBuilder<'_> {
    /// `valid_from` and `valid_to`, if versions can be found through the key index. An adopted table may have neither
    /// that index nor the invariant.
    pub(super) fn get_seekable_validity(&self) -> Option<(&Column, &Column)> {
        self.get_validity_columns().filter(|_| self.target.is_owned && self.dialect.seeks_versions())
    }

    pub fn seeks_versions(&self) -> bool {
        self.get_seekable_validity().is_some()
    }

    /// The first `valid_to` after `time` among the versions of `key`, or NULL.
    fn select_version_end(&self, key: &[Expr], time: &Expr, valid_to: &Column) -> Expr {
        let mut lower_bound = time.clone();
        if let Some(open_until) = self.target.open_until {
            // The open version is also valid after its nominal end.
            let max_bound = self.build_instant(open_until.floor_to_day().plus_micros(-1));
            lower_bound = Expr::if_else(time.clone().lt(max_bound.clone()), lower_bound, max_bound);
        }
        let later_versions = Select::scan(self.get_table(), LATER)
            .add_filter(self.has_key(LATER, key.to_vec()).and(LATER.column(valid_to).gt(lower_bound)))
            .add_columns([Function::Min.call([LATER.column(valid_to)])]);
        Expr::Subquery(Box::new(later_versions.into()))
    }

    /// A join condition: `version` has `key`, and was valid at `time`.
    pub(super) fn match_version(&self, version: TableAlias<'_>, key: Vec<Expr>, time: &Expr) -> Expr {
        let Some((valid_from, valid_to)) = self.get_seekable_validity() else {
            return self.has_key(version, key).and(self.is_valid_at(version, time));
        };
        let has_started = version.column(valid_from).le(time.clone());
        let next_end = self.select_version_end(&key, time, valid_to);
        if self.dialect.indexes_null_safe_equality() {
            let has_end = Expr::NullSafe(Box::new(version.column(valid_to))).eq(Expr::NullSafe(Box::new(next_end)));
            return Expr::all([self.has_key(version, key), has_end, has_started]);
        }
        let is_next_to_end = self.has_key(version, key.clone()).and(version.column(valid_to).eq(next_end));
        // With the operands in the same order, a planner would factor the key out and then filter all its versions.
        let key_pairs = self.normalize_key(key).into_iter().zip(self.list_key_parts(version));
        let has_no_end =
            Expr::all(key_pairs.map(|(value, part)| value.eq(part))).and(version.column(valid_to).is_null());
        is_next_to_end.or(has_no_end).and(has_started)
    }

    /// Like `match_version`, for the surrogate key alone. Returns a join condition for the version with no end, which
    /// most rows match, and a subquery for the surrogate key that only the remaining rows have to evaluate.
    pub(super) fn match_surrogate_key(
        &self,
        version: TableAlias<'_>,
        key: Vec<Expr>,
        time: &Expr,
    ) -> (Expr, Option<Expr>) {
        const CLOSED: TableAlias<'_> = TableAlias("nightload_closed");
        let Some((valid_from, valid_to)) = self.get_seekable_validity() else {
            return (self.match_version(version, key, time), None);
        };
        let has_started = |row: TableAlias<'_>| row.column(valid_from).le(time.clone());
        let ends_next = CLOSED.column(valid_to).eq(self.select_version_end(&key, time, valid_to));
        // The aggregate keeps a damaged table from failing the statement, so that `verify` can report it.
        let surrogate_key = Function::Min.call([Expr::when(has_started(CLOSED), self.get_surrogate_key(CLOSED))]);
        let closed_version = Select::scan(self.get_table(), CLOSED)
            .add_filter(self.has_key(CLOSED, key.clone()).and(ends_next))
            .add_columns([surrogate_key]);
        let condition =
            Expr::all([self.has_key(version, key), version.column(valid_to).is_null(), has_started(version)]);
        (condition, Some(Expr::Subquery(Box::new(closed_version.into()))))
    }
}
