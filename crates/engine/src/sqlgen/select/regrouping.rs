//! Moves totals between groups, for the updates of a shared copy that change only columns by which they are grouped.
//!
//! Such an update leaves the join with the same rows and the same arguments. So those are read once, where its removed
//! and its added row would read them twice. The update is then written and unstaged, before the rest of the batch.
//!
//! Invariant: no expression or condition reads a grouping column, so none can tell that the update came first.

use nightload_core::model::name::build_short_hash;
use nightload_core::model::{Column, DateTimeValue, TableName};
use nightload_core::sql::{BinaryOperator, Expr, Function, JoinHint, Select, TableAlias};

use super::full::add_named_values;
use super::joins::match_equalities;
use super::shared_copies::list_incremental_joins;
use super::totals::sum_term;
use super::{BlockBatch, list_native};
use crate::plan::select::{Block, JoinPlan, Operation, get_scan_alias};
use crate::sqlgen::stage::is_upsert;
use crate::sqlgen::{PlannedStatement, S, StagedRows, StatementBuilder, T, build_delete, differ_in};

/// The totals that move from one group to another.
struct Moves {
    /// Has the columns of `list_columns`.
    rows: Select,
    new_groups: Vec<Column>,
    /// Those that cannot change are the same columns as in `new_groups`.
    old_groups: Vec<Column>,
    totals: Vec<Column>,
}

impl Moves {
    fn list_columns(&self) -> Vec<Column> {
        let old_groups = self.old_groups.iter().filter(|column| !self.new_groups.contains(column));
        self.new_groups.iter().chain(old_groups).chain(&self.totals).cloned().collect()
    }
}

fn get_old_name(name: &str) -> String {
    format!("nightload_old_{}", build_short_hash(name))
}

fn list_old_columns(grouping_columns: &[Column]) -> impl Iterator<Item = Column> {
    grouping_columns.iter().map(|column| column.copy_without_constraints(get_old_name(&column.name)))
}

/// Whether `join`, a join of `block`, can move its totals when only the column `name` of the target `input` changes.
fn groups_by_column(block: &Block, join: &JoinPlan, input: usize, name: &str) -> bool {
    let Operation::Totals { group_count, .. } = block.operation else { return false };
    let scan_count = join.scans.iter().filter(|scan| scan.input == input).count();
    let indexes = join.bare_columns.iter().enumerate().filter_map(|(index, column)| {
        column.as_ref().filter(|column| join.scans[column.scan].input == input && column.name == name).map(|_| index)
    });
    let is_incremental = !block.is_evaluated_whole() && !join.has_left_scan();
    is_incremental && scan_count == 1 && indexes.max().is_some_and(|index| index < group_count)
}

impl StatementBuilder<'_> {
    /// The columns of the shared copy that blocks read only to group totals by them.
    pub fn list_grouping_columns(&self) -> Vec<Column> {
        let input = self.target_index;
        let is_grouping = |column: &Column| {
            let reads_column = |join: &&JoinPlan| {
                join.scans.iter().any(|scan| scan.input == input && scan.columns.contains(&column.name))
            };
            self.list_blocks().all(|block| {
                let mut joins = block.operation.list_joins().into_iter().filter(reads_column);
                joins.all(|join| groups_by_column(block, join, input, &column.name))
            })
        };
        let key_columns = self.list_key_columns();
        self.list_read_columns()
            .into_iter()
            .filter(|column| !key_columns.contains(column) && is_grouping(column))
            .collect()
    }

    /// Fills the temporary table `regrouped` with the staged updates that change no read column but `grouping_columns`.
    /// Each row also has the old values of those.
    pub fn collect_regrouped_rows(&self, grouping_columns: &[Column]) -> [PlannedStatement; 2] {
        let (read_columns, key_columns) = (self.list_read_columns(), self.list_key_columns());
        let other_columns =
            read_columns.iter().filter(|column| !grouping_columns.contains(column) && !key_columns.contains(column));
        let mut columns = self.list_change_columns();
        let updates = (self.get_stage().scan())
            .add_driving_join(self.get_table(), T, self.have_same_key(T, S))
            .add_filter(Expr::all([is_upsert(S), self.is_live(T), !differ_in(S, T, other_columns)]))
            .add_columns(S.columns(&columns))
            .add_columns(T.columns(grouping_columns));
        columns.extend(list_old_columns(grouping_columns));
        self.materialize("regrouped", columns, updates, JoinHint::Seek)
    }

    /// The temporary table `regrouped`, and those of its columns that `regroup_totals` reads.
    pub fn describe_regrouped_rows(&self, grouping_columns: &[Column]) -> (TableName, Vec<Column>) {
        let columns = self.list_read_columns().into_iter().chain(list_old_columns(grouping_columns));
        (self.get_temporary_table("regrouped"), columns.collect())
    }

    /// The temporary table to which `regroup_totals` adds, and its columns.
    pub fn describe_sums(&self, block: &Block) -> (TableName, Vec<Column>) {
        (self.get_temporary_table("sums"), self.list_sum_columns(block))
    }

    /// Writes the rows of `regrouped` to the shared copy, and removes them from its stage.
    pub fn write_regrouped_rows(&self) -> [PlannedStatement; 2] {
        let table = self.get_temporary_table("regrouped");
        let written_rows = self.match_by_key(&table, Expr::TRUE, JoinHint::Scan);
        [
            self.update_existing_rows(&StagedRows { relation: table.into(), joins: JoinHint::Seek }, None),
            build_delete(&self.get_temporary_table("stage"), Some(written_rows), Expr::TRUE),
        ]
    }

    /// Adds to the sums of `block` what the rows in `regrouped` of `copy` move.
    pub fn regroup_totals(
        &self,
        block: &Block,
        copy: Self,
        grouping_columns: &[Column],
        batch: BlockBatch<'_>,
    ) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        for (join_index, join) in list_incremental_joins(block).iter().enumerate() {
            let Some(moves) = self.select_moves(block, join, copy, grouping_columns, batch.start) else { continue };
            let purpose = &format!("moves_{join_index}_{}", copy.target_index);
            statements.extend(self.materialize(purpose, moves.list_columns(), moves.rows, JoinHint::SeekAndAggregate));
            for (groups, operator) in
                [(moves.old_groups, BinaryOperator::Minus), (moves.new_groups, BinaryOperator::Plus)]
            {
                let build_difference =
                    |total| Expr::Integer(0).apply_operator(operator, Function::Sum.call([S.column(total)]));
                let sums = (self.scan_temporary_table(purpose, S).group_by(S.columns(&groups)))
                    .add_columns(S.columns(&groups))
                    .add_columns(moves.totals.iter().map(build_difference))
                    .add_columns([self.build_instant(batch.end)]);
                statements.push(self.fill_temporary_table("sums", self.list_sum_columns(block), sums, JoinHint::Scan));
            }
        }
        statements
    }

    /// `None` if `join` reads none of the `grouping_columns` of `copy`.
    fn select_moves(
        &self,
        block: &Block,
        join: &JoinPlan,
        copy: Self,
        grouping_columns: &[Column],
        batch_start: DateTimeValue,
    ) -> Option<Moves> {
        let Operation::Totals { input_columns, group_count, terms, .. } = &block.operation else { return None };
        let driver = join.scans.iter().position(|scan| scan.input == copy.target_index)?;
        let row = TableAlias(&get_scan_alias(driver));
        let find_grouping_column = |index: usize| {
            let bare_column = join.bare_columns[index].as_ref().filter(|column| column.scan == driver)?;
            Some((index, grouping_columns.iter().find(|column| column.name == bare_column.name)?))
        };
        let moved_groups: Vec<_> = (0..*group_count).filter_map(find_grouping_column).collect();
        if moved_groups.is_empty() {
            return None;
        }

        let get_old_value = |column: &Column| row.named(&get_old_name(&column.name));
        let differences =
            moved_groups.iter().map(|(_, column)| row.column(column).is_distinct_from(get_old_value(column), column));
        let updates = copy.scan_temporary_table("regrouped", row).add_filter(Expr::any(differences));
        let joined = self.complete_join(updates, join, driver, &|scan, equalities| {
            (match_equalities(equalities), self.was_live_before(join, scan, batch_start))
        });
        let input_names = input_columns.iter().map(|column| &column.name);
        let mut inputs = add_named_values(joined, input_names, list_native(&join.values));

        let mut new_groups = self.get_nullable_fields();
        new_groups.truncate(block.value_count);
        let totals = new_groups.split_off(*group_count);
        let mut old_groups = new_groups.clone();
        let mut groups = S.columns(&input_columns[..*group_count]);
        for (index, column) in moved_groups {
            old_groups[index].name = get_old_name(&new_groups[index].name);
            inputs = inputs.add_named_column(&old_groups[index].name, get_old_value(column));
            groups.push(S.column(&old_groups[index]));
        }
        let rows = Select::scan(Select { prevents_inlining: true, ..inputs }, S)
            .group_by(groups.clone())
            .add_columns(groups)
            .add_columns(terms.iter().map(|term| sum_term(term)));
        Some(Moves { rows, new_groups, old_groups, totals })
    }
}
