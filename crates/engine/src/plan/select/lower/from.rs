//! Lowers FROM to inner and left joins.
//!
//! Invariant: the right side of a left join is one scan whose values are plain columns, so padding makes them all NULL.

use sqlparser::ast::{self, Expr, Ident, JoinConstraint, JoinOperator, Query, TableAlias, TableFactor, TableWithJoins};

use super::mentions::get_constraint;
use super::names::{ColumnName, Scope, TableScope};
use super::{Ctes, Lowered, Lowerer, Relation, unsupported};
use crate::plan::select::expr::{
    MARKER_INDEX, build_call, build_column, build_integer, get_column, is_constant, split_conjuncts,
};
use crate::plan::select::graph::Join;
use crate::plan::select::layout::MARKER_COLUMN;

/// A subquery with more scans is stored before it is joined, since a join has statements for each of its scans.
const MAX_MERGED_SCANS: usize = 4;
/// A longer value is stored, since each use of a merged subquery's column repeats its expression.
const MAX_MERGED_VALUE_BYTES: usize = 2000;

#[derive(Clone, Copy, PartialEq)]
enum JoinSide {
    Inner,
    Left,
    Right,
    Full,
}

/// What the tables of one FROM clause can refer to.
#[derive(Clone, Copy)]
struct FromContext<'a> {
    ctes: &'a Ctes,
    outer: Option<&'a Scope<'a>>,
    has_one_table: bool,
}

impl Lowerer<'_> {
    pub(super) fn lower_from(
        &mut self,
        from: &[TableWithJoins],
        ctes: &Ctes,
        outer: Option<&Scope<'_>>,
    ) -> Lowered<TableScope> {
        let context = FromContext { ctes, outer, has_one_table: matches!(from, [table] if table.joins.is_empty()) };
        let mut all_tables = TableScope::default();
        for table in from {
            let joined = self.lower_joins(table, &all_tables, context)?;
            all_tables.append(joined);
        }
        Ok(all_tables)
    }

    fn lower_joins(
        &mut self,
        table: &TableWithJoins,
        earlier: &TableScope,
        context: FromContext<'_>,
    ) -> Lowered<TableScope> {
        let mut left = self.lower_factor(&table.relation, earlier, false, context)?;
        for join in &table.joins {
            let mut visible = earlier.clone();
            visible.append(left.clone());
            let is_apply = matches!(join.join_operator, JoinOperator::CrossApply | JoinOperator::OuterApply);
            let right = self.lower_factor(&join.relation, &visible, is_apply, context)?;
            left = self.join_tables(left, right, join, &visible.join, context)?;
        }
        Ok(left)
    }

    /// A lateral subquery can refer to the `earlier` tables.
    fn lower_factor(
        &mut self,
        factor: &TableFactor,
        earlier: &TableScope,
        is_apply: bool,
        context: FromContext<'_>,
    ) -> Lowered<TableScope> {
        let (relation, alias, default_name) = match factor {
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.lower_joins(table_with_joins, earlier, FromContext { has_one_table: false, ..context });
            }
            TableFactor::Derived { lateral, subquery, alias, .. } if *lateral || is_apply => {
                let scope = Scope { table: earlier, parent: context.outer };
                (self.lower_subquery(subquery, context.ctes, &scope)?, alias, None)
            }
            TableFactor::Derived { subquery, alias, .. } if is_values(subquery) => {
                return self.lower_constant_table(factor, alias.as_ref(), context.ctes);
            }
            TableFactor::Derived { subquery, alias, .. } => {
                (self.lower_query(subquery, context.ctes, None)?, alias, None)
            }
            TableFactor::Table { alias, args, .. } => match self.find_table(factor, context.ctes)? {
                Some((relation, name)) => (relation, alias, Some(name)),
                None if args.is_some() => return self.lower_constant_table(factor, alias.as_ref(), context.ctes),
                None => return unsupported("a recursive CTE"),
            },
            _ => return unsupported("a table function, PIVOT or named join in FROM"),
        };
        let relation = match alias {
            Some(alias) => self.rename_columns(relation, alias)?,
            None => relation,
        };
        let qualifier = alias.as_ref().map(|alias| &alias.name).or(default_name.as_ref());
        let names = relation.names.clone();
        let join = self.merge_or_store(relation, context.has_one_table)?;
        Ok(self.create_table_scope(join, &names, qualifier))
    }

    /// If the query has `count(qualifier.*)`, the table also gets a marker, which is NULL only in a padded row.
    fn create_table_scope(&self, join: Join, names: &[String], qualifier: Option<&Ident>) -> TableScope {
        let qualifier = qualifier.map(|name| name.value.as_str());
        let mut table = TableScope::new(join, names, qualifier);
        if qualifier.is_some_and(|name| self.get_mentions().counts_rows_of(name)) {
            let required = table.join.values.iter().find(|value| !self.graph.is_nullable(&table.join, value));
            table.join.values.push(required.cloned().unwrap_or_else(|| build_integer(1)));
            let qualifier = qualifier.map(str::to_owned);
            table.names.push(ColumnName { qualifier, name: MARKER_COLUMN.to_owned(), needs_qualifier: true });
        }
        table
    }

    /// VALUES or a table function. The warehouse rejects it here if it refers to another table.
    fn lower_constant_table(
        &mut self,
        factor: &TableFactor,
        alias: Option<&TableAlias>,
        ctes: &Ctes,
    ) -> Lowered<TableScope> {
        let query = self.parse_generated(&format!("SELECT * FROM {factor}"))?;
        let reason = "a table function has no incremental form";
        let Ok(relation) = self.lower_native(query, ctes, reason.to_owned()) else {
            return unsupported("a table function");
        };
        let names = relation.names.clone();
        let join = self.merge_branches(relation)?;
        Ok(self.create_table_scope(join, &names, alias.map(|alias| &alias.name)))
    }

    fn merge_or_store(&mut self, relation: Relation, is_only_table: bool) -> Lowered<Join> {
        let join = self.merge_branches(relation)?;
        let is_short = join.values.iter().all(|value| value.to_string().len() <= MAX_MERGED_VALUE_BYTES);
        // A constant, or a value over several scans, could not get the index that a join on it needs.
        let is_simple = match join.scans.len() {
            0 => true,
            1 => !join.values.iter().any(is_constant),
            scan_count => scan_count <= MAX_MERGED_SCANS && join.values.iter().all(|value| get_column(value).is_some()),
        };
        let is_merged = is_short && (is_only_table || is_simple) || !join.list_foreign_columns().is_empty();
        if is_merged { Ok(join) } else { self.store_rows(vec![join]) }
    }

    /// `visible` has the tables that a lateral `right` can refer to.
    fn join_tables(
        &mut self,
        mut left: TableScope,
        mut right: TableScope,
        join: &ast::Join,
        visible: &Join,
        context: FromContext<'_>,
    ) -> Lowered<TableScope> {
        let constraint = get_constraint(&join.join_operator).unwrap_or(&JoinConstraint::None);
        let has_condition = !matches!(constraint, JoinConstraint::On(on) if split_conjuncts(on).is_empty())
            && *constraint != JoinConstraint::None;
        let side = match get_join_side(&join.join_operator)? {
            JoinSide::Left if !has_condition && self.has_one_row(&right.join) => JoinSide::Inner,
            side => side,
        };
        match side {
            JoinSide::Inner => {}
            JoinSide::Left => right.join = self.convert_to_left_scan(right.join, Some(visible))?,
            JoinSide::Right => left.join = self.convert_to_left_scan(left.join, None)?,
            JoinSide::Full => {
                left.join = self.store_rows(vec![left.join])?;
                right.join = self.convert_to_left_scan(right.join, None)?;
            }
        }
        let (left_count, left_scan_count) = (left.names.len(), left.join.scans.len());
        let mut table = left;
        table.append(right);
        let pairs = self.find_shared_columns(&table, left_count, constraint)?;
        let equate =
            |(left, right): &(usize, usize)| self.equate_values(&table.join.values[*left], &table.join.values[*right]);
        let mut conditions = pairs.iter().map(equate).collect::<Lowered<Vec<_>>>()?;
        if let JoinConstraint::On(on) = constraint {
            let mut resolver = self.create_resolver(Scope { table: &table, parent: context.outer }, context.ctes);
            conditions = resolver.resolve_conjuncts(on)?;
            let subquery_scans = resolver.into_scans();
            if side != JoinSide::Inner && !subquery_scans.is_empty() {
                return unsupported("a subquery in the condition of an outer join");
            }
            table.join.scans.extend(subquery_scans);
        }
        match side {
            JoinSide::Inner => table.join.filters.extend(conditions),
            JoinSide::Left => table.join.scans[left_scan_count].on.get_or_insert_default().extend(conditions),
            JoinSide::Right => {
                table.join.scans[0].on.get_or_insert_default().extend(conditions);
                table.join.scans.rotate_left(1);
            }
            JoinSide::Full => table.join = self.join_fully(table.join, conditions)?,
        }
        merge_shared_columns(&mut table, &pairs, side);
        Ok(table)
    }

    /// `join` has a stored left scan and a padded right one. Adds the right rows that match no left row.
    fn join_fully(&mut self, mut join: Join, conditions: Vec<Expr>) -> Lowered<Join> {
        let mut unmatched = join.clone();
        unmatched.filters = unmatched.scans[1].on.take().unwrap_or_default();
        unmatched.filters.push(Expr::IsNull(Box::new(build_column(join.scans[0].alias, MARKER_INDEX))));
        unmatched.scans[0].on = Some(conditions.clone());
        unmatched.scans.reverse();
        join.scans[1].on.get_or_insert_default().extend(conditions);
        self.store_rows(vec![join, unmatched])
    }

    /// The indexes in `table` of the two columns for each name of USING or NATURAL.
    fn find_shared_columns(
        &self,
        table: &TableScope,
        left_count: usize,
        constraint: &JoinConstraint,
    ) -> Lowered<Vec<(usize, usize)>> {
        let find_pair = |name: &str| {
            let is_match = |index: &usize| {
                let column = &table.names[*index];
                !column.needs_qualifier && column.name.to_lowercase() == name.to_lowercase()
            };
            let matches: Vec<_> = (0..table.names.len()).filter(is_match).collect();
            matches!(matches[..], [left, right] if left < left_count && right >= left_count)
                .then(|| (matches[0], matches[1]))
        };
        let mut pairs = Vec::new();
        match constraint {
            JoinConstraint::On(_) | JoinConstraint::None => {}
            JoinConstraint::Natural => {
                let left_names = table.names[..left_count].iter().filter(|column| !column.needs_qualifier);
                pairs.extend(left_names.filter_map(|column| find_pair(&column.name)));
            }
            JoinConstraint::Using(names) => {
                for name in names.iter().filter_map(|name| name.0.last()?.as_ident()) {
                    let cause = format!("`{name}` in USING is not one column of each side");
                    let found = find_pair(&name.value).map(Ok);
                    pairs.push(
                        found.unwrap_or_else(|| self.reject(name.span.start.line, cause, "join with ON instead"))?,
                    );
                }
            }
            JoinConstraint::UsingAlias(..) => return unsupported("USING with an alias"),
        }
        Ok(pairs)
    }
}

/// Puts one column for each pair in front. The two originals then need their table's name.
fn merge_shared_columns(table: &mut TableScope, pairs: &[(usize, usize)], side: JoinSide) {
    let mut merged = TableScope::default();
    for (left, right) in pairs.iter().copied() {
        let values = [left, right].map(|index| table.join.values[index].clone());
        merged.join.values.push(match side {
            JoinSide::Inner | JoinSide::Left => values[0].clone(),
            JoinSide::Right => values[1].clone(),
            JoinSide::Full => build_call("coalesce", values, None),
        });
        merged.names.push(ColumnName { qualifier: None, ..table.names[left].clone() });
        table.names[left].needs_qualifier = true;
        table.names[right].needs_qualifier = true;
    }
    merged.append(std::mem::take(table));
    *table = merged;
}

fn get_join_side(operator: &JoinOperator) -> Lowered<JoinSide> {
    use JoinOperator::{CrossApply, CrossJoin, FullOuter, Inner, Join, Left, LeftOuter, OuterApply, Right, RightOuter};
    Ok(match operator {
        Join(_) | Inner(_) | CrossJoin(_) | CrossApply => JoinSide::Inner,
        Left(_) | LeftOuter(_) | OuterApply => JoinSide::Left,
        Right(_) | RightOuter(_) => JoinSide::Right,
        FullOuter(_) => JoinSide::Full,
        _ => return unsupported("this kind of join"),
    })
}

fn is_values(query: &Query) -> bool {
    matches!(*query.body, ast::SetExpr::Values(_))
}
