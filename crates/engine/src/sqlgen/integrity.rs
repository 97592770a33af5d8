//! Queries that find violations of a target's own invariants.
//!
//! These cover what a comparison with the source cannot see: old versions, soft-deleted rows and metadata columns.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue};
use nightload_core::sql::{Expr, Function, Select, TableAlias, Window};

use super::literals::to_comparable_time;
use super::row_state::is_flag_set;
use super::{S, StatementBuilder, T, strip_constraints};
use crate::plan::Lookup;

pub const VIOLATION_COLUMN: &str = "nightload_violation";

/// The columns of `scan_chains`, beside the key. Times are comparable unless their name says that they are stored.
pub mod chain {
    pub const STORED_START: &str = "nightload_raw_start";
    pub const STORED_NEXT_START: &str = "nightload_raw_next";
    pub const START: &str = "nightload_start";
    pub const END: &str = "nightload_end";
    pub const NEXT_START: &str = "nightload_next";
    pub const IS_OPEN: &str = "nightload_is_open";
    pub const IS_DELETED: &str = "nightload_is_flagged";
    pub const POSITION: &str = "nightload_position";
    pub const LENGTH: &str = "nightload_count";
    pub const OPEN_COUNT: &str = "nightload_open_count";
    pub const HAS_KEPT: &str = "nightload_has_kept";
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Violation {
    NoCurrentVersion = 1,
    SeveralCurrentVersions,
    Overlap,
    Hole,
    WrongIsCurrent,
    WrongDeletedAt,
    WrongLookup,
    DuplicateSurrogateKey,
    MissingNullMember,
    StaleOverwrite,
}

impl Violation {
    const NAMES: [(Self, &str); 10] = [
        (Self::NoCurrentVersion, "no current version"),
        (Self::SeveralCurrentVersions, "several current versions"),
        (Self::Overlap, "overlapping versions"),
        (Self::Hole, "hole in the versions"),
        (Self::WrongIsCurrent, "is_current contradicts valid_to"),
        (Self::WrongDeletedAt, "deleted_at on a live row"),
        (Self::WrongLookup, "lookup points to no row of its key"),
        (Self::DuplicateSurrogateKey, "duplicate surrogate key"),
        (Self::MissingNullMember, "no member for if_null"),
        (Self::StaleOverwrite, "old version differs in an overwritten column"),
    ];

    /// The name of the violation that `VIOLATION_COLUMN` has as `code`.
    pub fn get_name(code: i64) -> Option<&'static str> {
        Self::NAMES.iter().find(|(violation, _)| *violation as i64 == code).map(|(_, name)| *name)
    }
}

impl From<Violation> for Expr {
    fn from(violation: Violation) -> Self {
        Self::Integer(violation as i64)
    }
}

pub fn is_last_version() -> Expr {
    S.named(chain::POSITION).eq(S.named(chain::LENGTH))
}

pub fn overlaps_next_version() -> Expr {
    let ends_late = S.named(chain::IS_OPEN).eq(1).or(S.named(chain::END).gt(S.named(chain::NEXT_START)));
    S.named(chain::POSITION).lt(S.named(chain::LENGTH)).and(ends_late)
}

impl StatementBuilder<'_> {
    /// Queries that return the reported key and `VIOLATION_COLUMN` for each violation.
    pub fn find_violations(&self) -> Result<Vec<Select>> {
        if self.target.is_keyless() {
            return Ok(Vec::new());
        }
        let mut queries = self.find_ambiguous_keys();
        let flag_checks = [
            (Violation::WrongIsCurrent, self.has_wrong_is_current()),
            (Violation::WrongDeletedAt, self.has_wrong_deleted_at()),
        ];
        for (violation, condition) in flag_checks {
            queries.extend(
                condition.map(|condition| self.select_violation(violation, self.scan_target().add_filter(condition))),
            );
        }
        for lookup in &self.target.lookups {
            queries.extend(
                self.find_wrong_lookups(lookup)?.map(|rows| self.select_violation(Violation::WrongLookup, rows)),
            );
        }
        queries.extend(self.target.null_members.iter().map(|member| self.find_missing_null_member(*member)));
        queries.extend(self.find_stale_versions().map(|rows| self.select_violation(Violation::StaleOverwrite, rows)));
        Ok(queries)
    }

    /// Those of the queries whose violations leave a lookup or join without exactly one row.
    pub fn find_ambiguous_keys(&self) -> Vec<Select> {
        let version_check = match self.get_validity_columns() {
            Some((valid_from, valid_to)) => Some(self.find_broken_chains(valid_from, valid_to)),
            None => self.find_duplicate_keys(),
        };
        let surrogate_key = self.target.metadata_columns.surrogate_key.as_ref();
        version_check
            .into_iter()
            .chain(surrogate_key.map(|column| self.find_duplicate_surrogate_keys(column)))
            .collect()
    }

    /// The columns by which a report names a row.
    pub fn get_reported_key(&self) -> Vec<Column> {
        strip_constraints(self.target.get_natural_key().into_iter().map(|index| &self.target.fields[index].column))
    }

    fn find_missing_null_member(&self, member: i64) -> Select {
        let mut rows = self.scan_missing_member(member);
        for column in self.get_reported_key() {
            rows = rows.add_named_column(&column.name, self.build_null(&column));
        }
        rows.add_named_column(VIOLATION_COLUMN, Violation::MissingNullMember)
    }

    fn select_violation(&self, violation: Violation, rows: Select) -> Select {
        rows.add_columns(T.columns(&self.get_reported_key())).add_named_column(VIOLATION_COLUMN, violation)
    }

    /// The row `T` has a whole key, and `keep` does not protect it.
    pub(super) fn is_maintained(&self) -> Expr {
        let further_parts = self.target.list_key_fields().skip(1).filter(|field| field.column.nullable);
        let has_further_parts = Expr::all(further_parts.map(|field| T.column(&field.column).is_not_null()));
        Expr::all([!self.is_unmatched(T), has_further_parts, !self.is_kept()])
    }

    /// Whether each key's versions must cover all time. An adopted table may have holes, and a replica may be pruned.
    pub(super) fn has_complete_chains(&self) -> bool {
        self.target.is_owned && self.target.replica.is_none_or(|replica| replica.is_dated)
    }

    /// As `T`: the rows that share the first key column with one of `suspects`, which has no columns yet. Sorting all
    /// rows for a window would cost several times as much.
    fn scan_suspected_keys(&self, suspects: Select) -> Select {
        const D: TableAlias<'_> = TableAlias("d");
        const KEY_PART: &str = "nightload_part";
        let first_part = self.list_key_parts(T).swap_remove(0);
        let key_parts = Select::scan(suspects.add_named_column(KEY_PART, first_part.clone()), D)
            .group_by([D.named(KEY_PART)])
            .add_columns([D.named(KEY_PART)]);
        self.scan_target().add_inner_join(key_parts, D, first_part.eq(D.named(KEY_PART)))
    }

    /// As `T`: at least the versions of each key that has anything but one open version since the earliest time.
    fn scan_versioned_keys(&self, valid_from: &Column) -> Select {
        let is_irregular =
            !self.is_open(T).and(!self.starts_late(to_comparable_time(T.column(valid_from)), valid_from));
        let has_versions = Function::Count.call([]).gt(1).or(Function::Max.call([is_irregular.to_bit()]).eq(1));
        self.scan_suspected_keys(self.scan_target().group_by(self.list_key_parts(T)).set_having(has_versions))
    }

    /// Whether a key's first version, which starts at `start`, leaves a hole before it.
    fn starts_late(&self, start: Expr, valid_from: &Column) -> Expr {
        let min_start = self.build_time(DateTimeValue::MIN_VALID_FROM, valid_from);
        Expr::any(self.has_complete_chains().then(|| start.gt(min_start)))
    }

    /// As `S`: every version with its position in its key's chain, except the chains that `keep` protects a part of.
    /// It may omit the keys whose only version is in order.
    pub(super) fn scan_chains(&self, valid_from: &Column, valid_to: &Column) -> Select {
        let key_columns = self.target.list_key_indexes().into_iter().map(|index| &self.target.fields[index].column);
        let start = to_comparable_time(T.column(valid_from));
        let in_order = self.build_version_window(valid_from, valid_to);
        let whole_chain = Window::new(self.list_key_parts(T), []);
        let versions = self
            .scan_versioned_keys(valid_from)
            .add_filter(!self.is_unmatched(T))
            .add_columns(T.columns(key_columns))
            .add_named_column(chain::STORED_START, T.column(valid_from))
            .add_named_column(chain::START, start.clone())
            .add_named_column(chain::END, to_comparable_time(T.column(valid_to)))
            .add_named_column(chain::IS_OPEN, self.is_open(T).to_bit())
            .add_named_column(chain::IS_DELETED, self.is_soft_deleted(T).to_bit())
            .add_named_column(chain::STORED_NEXT_START, Function::Lead.call([T.column(valid_from)]).over(&in_order))
            .add_named_column(chain::NEXT_START, Function::Lead.call([start]).over(&in_order))
            .add_named_column(chain::POSITION, Function::RowNumber.call([]).over(&in_order))
            .add_named_column(chain::LENGTH, Function::Count.call([]).over(&whole_chain))
            .add_named_column(chain::OPEN_COUNT, Function::Sum.call([self.is_open(T).to_bit()]).over(&whole_chain))
            .add_named_column(chain::HAS_KEPT, Function::Max.call([self.is_kept().to_bit()]).over(&whole_chain));
        Select::scan(versions, S).add_filter(S.named(chain::HAS_KEPT).eq(0))
    }

    fn find_broken_chains(&self, valid_from: &Column, valid_to: &Column) -> Select {
        let open_count = || S.named(chain::OPEN_COUNT);
        let mut branches = vec![
            (is_last_version().and(open_count().gt(1)), Violation::SeveralCurrentVersions.into()),
            (open_count().le(1).and(overlaps_next_version()), Violation::Overlap.into()),
        ];
        if self.has_complete_chains() {
            let ends_early = Expr::all([
                !is_last_version(),
                S.named(chain::IS_OPEN).eq(0),
                S.named(chain::END).lt(S.named(chain::NEXT_START)),
            ]);
            let starts_late = S.named(chain::POSITION).eq(1).and(self.starts_late(S.named(chain::START), valid_from));
            branches.push((ends_early.or(starts_late), Violation::Hole.into()));
            branches.push((is_last_version().and(open_count().eq(0)), Violation::NoCurrentVersion.into()));
        }
        let code = Expr::case(branches, 0);
        self.scan_chains(valid_from, valid_to)
            .add_filter(code.clone().gt(0))
            .add_columns(S.columns(&self.get_reported_key()))
            .add_named_column(VIOLATION_COLUMN, code)
    }

    /// Without history, a key has one row. The comparison with the source counts only the live ones.
    fn find_duplicate_keys(&self) -> Option<Select> {
        const ROW_COUNT: &str = "nightload_count";
        const IS_LIVE: &str = "nightload_is_live";
        if !self.has_soft_deletes() && self.target.metadata_columns.is_inferred.is_none() {
            return None;
        }
        let counted = self
            .scan_suspected_keys(self.scan_target().add_filter(!self.is_live(T)))
            .add_filter(self.is_maintained())
            .add_columns(T.columns(&self.get_reported_key()))
            .add_named_column(ROW_COUNT, Function::Count.call([]).over(&Window::new(self.list_key_parts(T), [])))
            .add_named_column(IS_LIVE, self.is_live(T).to_bit());
        let duplicates = Select::scan(counted, T).add_filter(T.named(ROW_COUNT).gt(1).and(T.named(IS_LIVE).eq(0)));
        Some(self.select_violation(Violation::SeveralCurrentVersions, duplicates))
    }

    fn find_duplicate_surrogate_keys(&self, surrogate_key: &Column) -> Select {
        const G: TableAlias<'_> = TableAlias("g");
        const D: TableAlias<'_> = TableAlias("d");
        const SHARED_KEY: &str = "nightload_shared";
        let shared_keys = Select::scan(self.get_table(), G)
            .add_named_column(SHARED_KEY, G.column(surrogate_key))
            .group_by([G.column(surrogate_key)])
            .set_having(Function::Count.call([]).gt(1));
        let rows = self.scan_target().add_inner_join(shared_keys, D, T.column(surrogate_key).eq(D.named(SHARED_KEY)));
        self.select_violation(Violation::DuplicateSurrogateKey, rows)
    }

    pub(super) fn has_wrong_is_current(&self) -> Option<Expr> {
        let is_current = is_flag_set(T, Some(self.target.metadata_columns.is_current.as_ref()?));
        // Another loader may have cleared the flag of deleted rows.
        let is_required = if self.target.is_owned { Expr::TRUE } else { !self.is_soft_deleted(T) };
        let is_wrongly_set = (!self.is_open(T)).and(is_current.clone());
        let is_wrongly_clear = Expr::all([self.is_open(T), !is_current, is_required]);
        Some(self.is_maintained().and(is_wrongly_set.or(is_wrongly_clear)))
    }

    pub(super) fn has_wrong_deleted_at(&self) -> Option<Expr> {
        let metadata = &self.target.metadata_columns;
        let deleted_at = metadata.deleted_at.as_ref().filter(|_| metadata.is_deleted.is_some())?;
        Some(Expr::all([self.is_maintained(), T.column(deleted_at).is_not_null(), !self.is_soft_deleted(T)]))
    }

    /// As `T`: the soft-deleted rows and old versions whose `lookup` is wrong.
    pub fn find_wrong_lookups(&self, lookup: &Lookup) -> Result<Option<Select>> {
        const D: TableAlias<'_> = TableAlias("d");
        if !self.target.history && !self.has_soft_deletes() {
            return Ok(None);
        }
        let dimension = self.for_target(lookup.dimension);
        let surrogate_key = dimension.get_surrogate_key(D);
        let value = T.column(&lookup.column);
        let is_not_null_member = Expr::all(lookup.if_null.map(|null_member| value.clone().ne(null_member)));
        let mut is_wrong =
            Expr::all([value.clone().is_not_null(), is_not_null_member, surrogate_key.clone().is_null()]);
        // Rows from before an adoption may follow another loader's conventions.
        if self.target.is_owned && self.stores_lookup_inputs(lookup) {
            let mut is_right_member = dimension.has_key(D, self.list_referenced_key(lookup, T));
            if dimension.has_complete_chains() {
                is_right_member = is_right_member.and(self.is_right_version(lookup, T, D)?);
            }
            is_wrong = is_wrong.or(self.has_reference(lookup, T).and(is_right_member.to_bit().eq(0)));
        }
        let rows = self.scan_target().add_left_join(dimension.get_table(), D, surrogate_key.eq(value));
        Ok(Some(rows.add_filter(Expr::all([self.is_maintained(), !self.is_live(T), !self.is_inferred(T), is_wrong]))))
    }
}
