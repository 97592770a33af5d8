//! Turns the spans of a block into staged changes, one for each key and commit.
//!
//! Invariant: a row that ends and starts again with the same values is no change. In a multiset, the copies of a row
//! are numbered from 1 without a hole.

use nightload_core::model::Type;
use nightload_core::sql::{BinaryOperator, Expr, Function, JoinHint, Select, TableAlias, Window};

use super::{BlockBatch, SPAN_END};
use crate::config::DeletePolicy;
use crate::plan::select::{Block, SPAN_START};
use crate::sqlgen::stage::{COMMIT_TIME, DELETE, OPERATION, UPDATE, is_upsert};
use crate::sqlgen::{PlannedStatement, S, StatementBuilder, T, differ_in, require_no_rows};

/// The span of the same key that adjoins `S`.
const A: TableAlias<'_> = TableAlias("a");
/// The number of a key's spans that existed before the batch.
const STORED_COUNT: &str = "nightload_stored";

impl StatementBuilder<'_> {
    pub(super) fn stage_spans(&self, block: &Block, batch: BlockBatch<'_>) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        let changes = if block.is_multiset {
            statements.extend(self.collect_copies(block));
            vec![self.select_numbered_copies(block)]
        } else {
            statements.push(self.require_unique_spans(block, batch));
            let may_overlap = block.is_per_commit && !block.has_derived_key;
            statements.extend(may_overlap.then(|| self.clip_spans(block, batch)).into_iter().flatten());
            self.select_keyed_changes(block, if may_overlap { "clipped" } else { "spans" })
        };
        // The history writer classifies the changes of a hidden block itself.
        let purpose = if self.target.replica.is_some() { "stage" } else { "derived" };
        if self.target.replica.is_none() {
            statements.push(self.create_temporary_table(purpose, self.list_stage_columns()));
        }
        for rows in changes {
            statements.push(self.fill_temporary_table(purpose, self.list_change_columns(), rows, JoinHint::Scan));
        }
        statements.extend(self.target.replica.is_none().then(|| self.stage_changes()));
        statements
    }

    /// `spans` names a temporary table in which the spans of a key do not overlap.
    fn select_keyed_changes(&self, block: &Block, spans: &str) -> Vec<Select> {
        let select_changes = |own_time: &str, adjoining_time: &str, operation: i64, is_change: Expr| {
            let is_adjoining = self.have_same_key(A, S).and(A.named(adjoining_time).eq(S.named(own_time)));
            self.scan_temporary_table(spans, S)
                .add_left_join(self.get_temporary_table(spans), A, is_adjoining)
                .add_filter(S.named(own_time).is_not_null().and(A.named(adjoining_time).is_null().or(is_change)))
                .add_columns(self.list_fields(S))
                .add_columns([operation.into(), S.named(own_time), 1.into()])
        };
        let mut changes =
            vec![select_changes(SPAN_START, SPAN_END, UPDATE, differ_in(S, A, &self.list_row_columns(block)))];
        if self.target.deletes != DeletePolicy::Ignore {
            changes.push(select_changes(SPAN_END, SPAN_START, DELETE, Expr::FALSE));
        }
        changes
    }

    /// `T`, which `join_current_row` has joined, is a row of the query that no span of its key stands for.
    fn is_unchanged_row(&self, block: &Block, batch: BlockBatch<'_>, stored_span_count: Expr) -> Expr {
        // Under `deletes = "ignore"`, the table also has rows that the query no longer has.
        if block.has_derived_key || batch.is_table_stale || self.target.deletes == DeletePolicy::Ignore {
            return Expr::FALSE;
        }
        Expr::all([stored_span_count.eq(0), !self.is_missing(), !self.is_kept()])
    }

    /// Fails if a key has two rows at the end of the batch.
    fn require_unique_spans(&self, block: &Block, batch: BlockBatch<'_>) -> PlannedStatement {
        const OPEN_COUNT: &str = "nightload_open";
        let error = block.duplicate_key_error.clone();
        if self.target.deletes == DeletePolicy::Ignore && !block.has_derived_key {
            return self.require_unique_keys(Select::scan(self.build_block_rows(block), T), error);
        }
        let count_nulls = |time: &str| Function::Sum.call([S.named(time).is_null().to_bit()]);
        let keys = self
            .scan_temporary_table("spans", S)
            .group_by(self.list_key_values(S))
            .add_columns(self.list_key_values(S))
            .add_named_column(OPEN_COUNT, count_nulls(SPAN_END))
            .add_named_column(STORED_COUNT, count_nulls(SPAN_START));
        let mut keys = Select::scan(keys, S);
        if !block.has_derived_key {
            keys = self.join_current_row(keys);
        }
        let has_other_row = self.has_null_key(S).or(self.is_unchanged_row(block, batch, S.named(STORED_COUNT)));
        let is_invalid = S.named(OPEN_COUNT).gt(1).or(S.named(OPEN_COUNT).eq(1).and(has_other_row));
        require_no_rows(keys.add_filter(is_invalid), JoinHint::Seek, error)
    }

    /// Fills `clipped` with spans that do not overlap. Where a later commit has corrected a duplicate key, the row that
    /// had the key first keeps it until that row ends.
    fn clip_spans(&self, block: &Block, batch: BlockBatch<'_>) -> [PlannedStatement; 2] {
        const LAST_END: &str = "nightload_last_end";
        const TAKEN_UNTIL: &str = "nightload_taken";
        let start = Function::Coalesce.call([S.named(SPAN_START), self.build_instant(batch.start)]);
        let end = Function::Coalesce.call([S.named(SPAN_END), self.build_instant(batch.end.plus_micros(1))]);
        let window = Window::new(self.list_key_parts(S), [start.clone(), end.clone()]);
        let stored_count = Function::Sum.call([S.named(SPAN_START).is_null().to_bit()]);
        let with_ends = self
            .scan_temporary_table("spans", S)
            .add_wildcard(S)
            .add_named_column(STORED_COUNT, stored_count.over(&Window::new(self.list_key_parts(S), [])))
            .add_named_column(
                LAST_END,
                Function::Max.call([end.clone()]).over(&Window { is_running: true, ..window.clone() }),
            );
        let window = Window::new(self.list_key_parts(S), [start.clone(), end.clone(), S.named(LAST_END)]);
        let taken_until = Function::Lag.call([S.named(LAST_END)]).over(&window);
        let ordered = Select::scan(with_ends, S).add_wildcard(S).add_named_column(TAKEN_UNTIL, taken_until);
        let is_taken = S.named(TAKEN_UNTIL).gt(start);
        let clipped = self
            .join_current_row(Select::scan(ordered, S))
            .add_filter(S.named(TAKEN_UNTIL).is_null().or(S.named(TAKEN_UNTIL).lt(end)))
            .add_filter(!self.has_null_key(S).or(self.is_unchanged_row(block, batch, S.named(STORED_COUNT))))
            .add_columns(S.columns(&self.list_row_columns(block)))
            .add_columns([Expr::if_else(is_taken, S.named(TAKEN_UNTIL), S.named(SPAN_START)), S.named(SPAN_END)]);
        self.materialize("clipped", self.list_span_columns(block), clipped, JoinHint::Seek)
    }

    /// `row` has NULL in a part of its key that is not compared null-safely.
    pub(super) fn has_null_key(&self, row: TableAlias<'_>) -> Expr {
        let required = self.target.list_key_fields().filter(|field| !self.is_null_safe(field));
        Expr::any(required.map(|field| row.column(&field.column).is_null()))
    }

    /// Fills `copies` with a change for each start and end of a span, and `counts` with the stored copies of those rows.
    fn collect_copies(&self, block: &Block) -> Vec<PlannedStatement> {
        let row_columns = self.list_row_columns(block);
        let key_columns = self.list_key_columns();
        let (hash, copy) = (&key_columns[0], &key_columns[1]);
        let mut columns = row_columns.clone();
        columns.push(hash.clone());
        columns.extend(
            [(OPERATION, Type::Int16), (COMMIT_TIME, Type::INSTANT)]
                .map(|(name, ty)| self.build_internal_column(name, ty)),
        );
        let mut statements = vec![self.create_temporary_table("copies", columns.clone())];
        for (time, operation) in [(SPAN_START, UPDATE), (SPAN_END, DELETE)] {
            let changes = self
                .scan_temporary_table("spans", S)
                .add_filter(S.named(time).is_not_null())
                .add_columns(S.columns(&row_columns));
            let changes = changes.add_columns([self.hash_row(block, S), operation.into(), S.named(time)]);
            statements.push(self.fill_temporary_table("copies", columns.clone(), changes, JoinHint::Scan));
        }

        let hashes =
            Select::scan(self.scan_temporary_table("copies", S).add_columns([S.column(hash)]).set_distinct(), S);
        let is_copy = T.column(hash).eq(S.column(hash));
        let last_copy = Function::Max.call([T.column(copy)]);
        let counts = if self.dialect.seeks_versions() {
            let stored = self.scan_target().add_filter(is_copy).add_columns([last_copy]);
            hashes.add_columns([S.column(hash), Expr::Subquery(Box::new(stored.into()))])
        } else {
            hashes
                .add_driving_join(self.get_table(), T, is_copy)
                .group_by([S.column(hash)])
                .add_columns([S.column(hash), last_copy])
        };
        statements.extend(self.materialize("counts", key_columns.clone(), counts, JoinHint::Seek));
        statements
    }

    /// Cancels the starts and ends of equal rows within a commit. Each other one adds or removes the last copy.
    fn select_numbered_copies(&self, block: &Block) -> Select {
        const NET_COUNT: &str = "nightload_net";
        const POSITION: &str = "nightload_position";
        let key_columns = self.list_key_columns();
        let (hash, copy) = (S.column(&key_columns[0]), &key_columns[1]);
        let (time, operation) = (S.named(COMMIT_TIME), S.named(OPERATION));
        let weight = Expr::if_else(is_upsert(S), 1, -1);
        let netted = self
            .scan_temporary_table("copies", S)
            .add_wildcard(S)
            .add_named_column(
                NET_COUNT,
                Function::Sum.call([weight.clone()]).over(&Window::new([hash.clone(), time.clone()], [])),
            )
            .add_named_column(
                POSITION,
                Function::RowNumber
                    .call([])
                    .over(&Window::new([hash.clone(), time.clone(), operation.clone()], [time.clone()])),
            );
        let removed_count = Expr::Integer(0).apply_operator(BinaryOperator::Minus, S.named(NET_COUNT));
        let is_net_change = S.named(POSITION).le(Expr::if_else(is_upsert(S), S.named(NET_COUNT), removed_count));

        let running = Window { is_running: true, ..Window::new([hash.clone()], [time.clone(), S.named(POSITION)]) };
        let number = Function::Coalesce
            .call([A.column(copy), 0.into()])
            .apply_operator(BinaryOperator::Plus, Function::Sum.call([weight]).over(&running))
            .apply_operator(BinaryOperator::Plus, Expr::if_else(is_upsert(S), 0, 1));
        Select::scan(netted, S)
            .add_left_join(self.get_temporary_table("counts"), A, A.column(&key_columns[0]).eq(hash.clone()))
            .add_filter(is_net_change)
            .add_columns(S.columns(&self.list_row_columns(block)))
            .add_columns([hash, number, operation, time, 1.into()])
    }
}
