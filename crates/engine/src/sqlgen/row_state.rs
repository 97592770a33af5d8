//! Conditions on the metadata columns of a target's row.
//!
//! Invariant: none of them is ever unknown for a stored row, so each can be negated.

use nightload_core::model::{Column, Type};
use nightload_core::sql::{Expr, Function, Select, TableAlias};

use super::literals::to_comparable_time;
use super::{StatementBuilder, T};

/// A value for a flag column, which an adopted table may have as a number.
pub fn build_flag(value: bool, column: &Column) -> Expr {
    let is_boolean = column.ty == Type::Bool && !column.is_dynamically_typed;
    if is_boolean { Expr::Boolean(value) } else { Expr::Integer(value.into()) }
}

pub fn build_flag_if(condition: Expr, column: &Column) -> Expr {
    Expr::if_else(condition, build_flag(true, column), build_flag(false, column))
}

/// An adopted table may have NULL for false.
pub fn is_flag_set(row: TableAlias<'_>, column: Option<&Column>) -> Expr {
    let Some(column) = column else { return Expr::FALSE };
    Function::Coalesce.call([row.column(column), build_flag(false, column)]).ne(build_flag(false, column))
}

impl StatementBuilder<'_> {
    pub(super) fn is_soft_deleted(&self, row: TableAlias<'_>) -> Expr {
        let metadata = &self.target.metadata_columns;
        match (&metadata.is_deleted, &metadata.deleted_at) {
            (None, Some(deleted_at)) => row.column(deleted_at).is_not_null(),
            (is_deleted, _) => is_flag_set(row, is_deleted.as_ref()),
        }
    }

    pub(super) fn is_inferred(&self, row: TableAlias<'_>) -> Expr {
        is_flag_set(row, self.target.metadata_columns.is_inferred.as_ref())
    }

    /// The row is its key's current version. Without history, every row is.
    pub(super) fn is_open(&self, row: TableAlias<'_>) -> Expr {
        let Some(valid_to) = &self.target.metadata_columns.valid_to else { return Expr::TRUE };
        let has_no_end = row.column(valid_to).is_null();
        let Some(open_until) = self.target.open_until else { return has_no_end };
        // An earlier loader may have written another time of that day.
        let open_day = self.build_time(open_until.floor_to_day(), valid_to);
        has_no_end.or(to_comparable_time(row.column(valid_to)).ge(open_day))
    }

    /// The row stands for a row that the source has now.
    pub(super) fn is_live(&self, row: TableAlias<'_>) -> Expr {
        Expr::all([self.is_open(row), !self.is_soft_deleted(row), !self.is_inferred(row), !self.is_null_member(row)])
    }

    /// An outer join found no live row as `T`.
    pub(super) fn is_missing(&self) -> Expr {
        self.is_unmatched(T).or(!self.is_live(T))
    }

    /// `keep` protects `T`.
    pub(super) fn is_kept(&self) -> Expr {
        self.target.keep.as_ref().map_or(Expr::FALSE, |keep| Expr::Native(keep.sql.clone()).is_true())
    }

    /// The current rows that `keep` protects, as `T`.
    pub fn scan_kept_rows(&self) -> Select {
        self.scan_target().add_filter(Expr::all([self.is_open(T), self.is_kept(), !self.is_unmatched(T)]))
    }

    /// The live rows that `keep` does not protect, as `T`.
    pub fn scan_live_rows(&self) -> Select {
        self.scan_target().add_filter(self.is_live(T).and(!self.is_kept()))
    }
}
