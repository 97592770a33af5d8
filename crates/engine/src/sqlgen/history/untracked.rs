//! Updates of a table with history that change only untracked columns, written straight from the stage.
//!
//! Invariant: `overwrite_sole_updates` writes exactly the updates for which `write_versions` would open no version.

use nightload_core::sql::{Expr, JoinHint};

use super::OPENS_AT;
use crate::compaction::Rank;
use crate::sqlgen::stage::{OPERATION, RANK, UPDATE};
use crate::sqlgen::{PlannedStatement, S, StagedRows, StatementBuilder, T, build_count};

/// `S` is an update, and its key's only row in a single batch.
fn is_sole_update() -> Expr {
    S.named(RANK).eq(Rank::Sole as i64).and(S.named(OPERATION).eq(UPDATE))
}

impl StatementBuilder<'_> {
    pub fn count_sole_updates(&self) -> PlannedStatement {
        build_count(self.get_stage().scan().add_filter(is_sole_update()), JoinHint::Seek)
    }

    /// `None` if the table has no untracked column, or needs each staged row among its `versions`.
    pub fn overwrite_sole_updates(&self) -> Option<PlannedStatement> {
        let target = self.target;
        let mut fields = target.fields.iter().enumerate();
        let has_untracked_column = fields.any(|(index, field)| !field.is_tracked && !target.key.contains(&index));
        let needs_versions =
            !target.overwritten_columns.is_empty() || !target.lookups.is_empty() || self.has_key_spellings();
        if !has_untracked_column || needs_versions {
            return None;
        }
        let updates = self.match_by_key(self.get_stage().relation, is_sole_update(), JoinHint::Seek);
        self.overwrite_open_versions(updates, self.is_inferred(T).or(!self.differs_from_open_version()))
    }

    /// Follows `overwrite_sole_updates`. `is_complete` says that it has written every row that `count_sole_updates`
    /// counts.
    pub fn write_remaining_versions(&self, is_complete: bool) -> Vec<PlannedStatement> {
        let stage = self.get_stage();
        if is_complete {
            let relation = stage.scan().add_all_columns().add_filter(!is_sole_update()).into();
            return self.write_versions(&StagedRows { relation, ..stage }, true);
        }
        let is_unwritten = S.named(OPENS_AT).is_not_null().or(S.named(OPERATION).ne(UPDATE));
        self.write_filtered_versions(&stage, true, is_unwritten)
    }
}
