//! Type 1 columns in a table with history: those that `overwrite` names.
//!
//! Invariant: every version of a key has its open version's values in these columns, unless `keep` protects it.

use nightload_core::model::Column;
use nightload_core::sql::{Expr, JoinHint, RowMatch, Select};

use super::history::VERSION_END;
use super::{PlannedStatement, S, StatementBuilder, T, assign_staged, differ_in};

impl StatementBuilder<'_> {
    /// Gives all versions of each key in the temporary table `versions` the values of its last one.
    pub(super) fn overwrite_changed_keys(&self) -> Option<PlannedStatement> {
        let versions = self.get_temporary_table("versions");
        self.overwrite_versions(self.match_by_key(versions, S.named(VERSION_END).is_null(), JoinHint::Seek))
    }

    /// Gives all versions of every key the values of its open one.
    pub fn overwrite_all_keys(&self) -> Option<PlannedStatement> {
        self.overwrite_versions(self.match_by_key(self.select_open_versions(), Expr::TRUE, JoinHint::Scan))
    }

    /// As `T`: the closed versions that differ from their key's open one.
    pub(super) fn find_stale_versions(&self) -> Option<Select> {
        let versions = self.scan_target().add_inner_join(self.select_open_versions(), S, self.have_same_key(S, T));
        Some(versions.add_filter(self.is_stale_version()?))
    }

    fn list_overwritten_columns(&self) -> Vec<&Column> {
        self.target
            .list_data_columns()
            .filter(|column| self.target.overwritten_columns.contains(&column.name))
            .collect()
    }

    fn select_open_versions(&self) -> Select {
        self.scan_target()
            .add_filter(self.is_open(T).and(self.is_maintained()))
            .add_columns(self.list_key_values(T))
            .add_columns(T.columns(self.list_overwritten_columns()))
    }

    /// `T` is a closed version that differs from `S`; `None` if the table overwrites no column.
    fn is_stale_version(&self) -> Option<Expr> {
        let columns = self.list_overwritten_columns();
        (!columns.is_empty()).then(|| Expr::all([!self.is_open(T), !self.is_kept(), differ_in(S, T, columns)]))
    }

    fn overwrite_versions(&self, current_values: RowMatch) -> Option<PlannedStatement> {
        let filter = self.is_stale_version()?;
        let assignments = self.add_run_id(assign_staged(self.list_overwritten_columns()));
        Some(self.build_update(Some(current_values), assignments, filter))
    }
}
