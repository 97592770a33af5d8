//! Turns subqueries into left joins to nodes that are unique in their correlation.
//!
//! Invariant: a node is never correlated. A subquery whose outer columns appear only in equalities is grouped by their
//! inner sides; any other is evaluated for each distinct value of its outer columns.

use sqlparser::ast::{BinaryOperator, Expr, Query};

use super::names::Scope;
use super::{Ctes, Lowered, Lowerer, Relation, unsupported};
use crate::plan::select::expr::{
    MARKER_INDEX, add_implied_equalities, build_binary, build_column, build_equality, build_is_null,
    build_substitutions, build_template, get_equality, list_columns, substitute,
};
use crate::plan::select::graph::{Join, Scan};

/// The equalities between a subquery and its enclosing query.
#[derive(Default)]
pub struct Correlation {
    /// Each outer value, with whether NULL equals NULL.
    outer_values: Vec<(Expr, bool)>,
    pub inner_values: Vec<Expr>,
}

impl Correlation {
    /// The equalities, with `inner_values` as they are called after a stage.
    pub fn build_conditions(&self, inner_values: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
        let pairs = self.outer_values.iter().zip(inner_values);
        pairs.map(|((outer, is_null_safe), inner)| build_equality(outer.clone(), inner, *is_null_safe)).collect()
    }
}

impl Lowerer<'_> {
    pub(super) fn lower_subquery(&mut self, query: &Query, ctes: &Ctes, outer: &Scope<'_>) -> Lowered<Relation> {
        self.subquery_depth += 1;
        let relation = self.lower_query(query, ctes, Some(outer));
        self.subquery_depth -= 1;
        relation
    }

    /// Takes the foreign columns out of `join`. They are columns of `outer`.
    pub(super) fn decorrelate(&mut self, join: &mut Join, outer: Option<&Join>) -> Lowered<Correlation> {
        let foreign_columns = join.list_foreign_columns();
        if foreign_columns.is_empty() {
            return Ok(Correlation::default());
        }
        add_implied_equalities(&mut join.filters);
        let mut correlation = Correlation::default();
        let mut local = Join { filters: Vec::new(), ..join.clone() };
        for filter in &join.filters {
            let has_only = |side: &Expr, is_foreign: bool| {
                let columns = list_columns([side]);
                !columns.is_empty() && columns.into_iter().all(|column| join.is_foreign(column) == is_foreign)
            };
            let Some(([left, right], is_null_safe)) = get_equality(filter) else {
                local.filters.push(filter.clone());
                continue;
            };
            match [(left, right), (right, left)]
                .into_iter()
                .find(|(outer, inner)| has_only(outer, true) && has_only(inner, false))
            {
                Some((outer, inner)) => {
                    correlation.outer_values.push((outer.clone(), is_null_safe));
                    correlation.inner_values.push(inner.clone());
                }
                None => local.filters.push(filter.clone()),
            }
        }
        if local.list_foreign_columns().is_empty() {
            *join = local;
            return Ok(correlation);
        }

        let outer_values: Vec<_> = foreign_columns.into_iter().map(Expr::from).collect();
        let Some(outer) = outer else { return unsupported("this correlation") };
        let domain = self.store_domain(outer, outer_values.clone())?;
        substitute(join.list_expressions_mut(), &build_substitutions(&outer_values, domain.values.clone()));
        join.scans.splice(0..0, domain.scans);
        let describe = |value: Expr| (self.graph.is_nullable(outer, &value), value);
        let outer_values =
            outer_values.into_iter().map(describe).map(|(is_nullable, value)| (value, is_nullable)).collect();
        Ok(Correlation { outer_values, inner_values: domain.values })
    }

    /// The distinct combinations of `values` in `outer`, or a superset of them.
    fn store_domain(&mut self, outer: &Join, values: Vec<Expr>) -> Lowered<Join> {
        let mut rows = Join { values, ..outer.clone() };
        if let [first, others @ ..] = list_columns(&rows.values).as_slice()
            && others.iter().all(|column| column.alias == first.alias)
            && let Some(scan) = outer.find_scan(first.alias).filter(|scan| scan.on.is_none())
        {
            rows.scans = vec![scan.clone()];
        }
        let mut filters = std::mem::take(&mut rows.filters);
        filters.retain(|filter| list_columns([filter]).into_iter().all(|column| !rows.is_foreign(column)));
        self.remove_duplicate_rows(Join { filters, ..rows })
    }

    /// Whether `join` has exactly one row for each row of the enclosing query.
    pub(super) fn has_one_row(&self, join: &Join) -> bool {
        let cannot_be_empty =
            join.filters.is_empty() && join.scans.iter().all(|scan| scan.on.is_some() || self.is_unit(scan));
        cannot_be_empty && self.graph.is_unique(join, &[])
    }

    /// The rows of `join` as the right side of a left join. Its filters and correlation become the join's condition.
    pub(super) fn convert_to_left_scan(&mut self, mut join: Join, outer: Option<&Join>) -> Lowered<Join> {
        let value_count = join.values.len();
        let correlation = self.decorrelate(&mut join, outer)?;
        join.values.extend(correlation.inner_values.iter().cloned());
        let plain_count = join.values.len();
        let mut scan = self.reduce_to_scan(join, plain_count)?;
        let mut conditions = std::mem::take(&mut scan.filters);
        conditions.extend(correlation.build_conditions(scan.values.split_off(value_count)));
        scan.scans[0].on = Some(conditions);
        Ok(scan)
    }

    /// The scans that left-join the stored `scan` by `conditions`. Without any, it is joined to the unit row.
    pub(super) fn attach_scan(&mut self, mut scan: Scan, mut conditions: Vec<Expr>) -> Lowered<Vec<Scan>> {
        let mut scans = Vec::new();
        if conditions.is_empty() {
            let unit = self.scan_unit()?;
            conditions.push(build_equality(
                build_column(unit.alias, MARKER_INDEX),
                build_column(scan.alias, MARKER_INDEX),
                false,
            ));
            scans.push(unit);
        }
        scan.on = Some(conditions);
        scans.push(scan);
        Ok(scans)
    }

    /// Adds to `scans` what the value of the scalar subquery `relation` needs, and returns that value.
    pub(super) fn join_scalar(&mut self, relation: Relation, outer: &Join, scans: &mut Vec<Scan>) -> Lowered<Expr> {
        let mut join = self.merge_branches(relation)?;
        if join.values.len() != 1 {
            return unsupported("a subquery with several columns");
        }
        if !self.has_one_row(&join) {
            let is_correlated = !join.list_foreign_columns().is_empty();
            join = match (self.graph.is_unique(&join, &[]), is_correlated) {
                (true, true) => self.convert_to_left_scan(join, Some(outer))?,
                (false, true) => return unsupported("a correlated subquery that is not known to have at most one row"),
                (is_unique, false) => {
                    let mut stored =
                        if is_unique { self.store_rows(vec![join])? } else { self.lower_native_scalar(join)? };
                    stored.scans = self.attach_scan(stored.scans.remove(0), Vec::new())?;
                    stored
                }
            };
        }
        scans.extend(join.scans);
        Ok(join.values.remove(0))
    }

    /// Like `join_scalar`, for the condition that `join` has a row.
    pub(super) fn join_existence(&mut self, mut join: Join, outer: &Join, scans: &mut Vec<Scan>) -> Lowered<Expr> {
        join.values.clear();
        let correlation = self.decorrelate(&mut join, Some(outer))?;
        join.values.clone_from(&correlation.inner_values);
        let mut distinct = self.remove_duplicate_rows(join)?;
        let marker = build_column(distinct.scans[0].alias, MARKER_INDEX);
        scans.extend(self.attach_scan(distinct.scans.remove(0), correlation.build_conditions(distinct.values))?);
        Ok(Expr::IsNotNull(Box::new(marker)))
    }

    /// Like `join_scalar`, for `operands IN relation`. Unless it `keeps_unknown`, unknown becomes false.
    pub(super) fn join_membership(
        &mut self,
        operands: Vec<Expr>,
        relation: Relation,
        keeps_unknown: bool,
        outer: &Join,
        scans: &mut Vec<Scan>,
    ) -> Lowered<Expr> {
        let join = self.merge_branches(relation)?;
        if join.values.len() != operands.len() {
            return unsupported("IN with another number of columns");
        }
        let pairs: Vec<_> = operands.into_iter().zip(join.values.clone()).collect();
        let mut matches = join.clone();
        for (operand, value) in &pairs {
            matches.filters.push(self.equate_values(operand, value)?);
        }
        let has_match = self.join_existence(matches, outer, scans)?;

        let mut unknown_cases = Vec::new();
        for (operand, value) in pairs.iter().filter(|_| keeps_unknown) {
            if self.graph.is_nullable(&join, value) {
                let mut nulls = join.clone();
                nulls.filters.push(build_is_null(value));
                unknown_cases.push(self.join_existence(nulls, outer, scans)?);
            }
            if self.graph.is_nullable(outer, operand) {
                let has_rows = self.join_existence(join.clone(), outer, scans)?;
                unknown_cases.push(build_binary(build_is_null(operand), BinaryOperator::And, has_rows));
            }
        }
        let build_or = |left, right| build_binary(left, BinaryOperator::Or, right);
        match unknown_cases.into_iter().reduce(build_or) {
            None => Ok(has_match),
            Some(_) if pairs.len() > 1 => unsupported("IN over several nullable columns, outside a plain filter,"),
            Some(is_unknown) => {
                Ok(build_template("CASE WHEN {0} THEN 1 WHEN {1} THEN NULL ELSE 0 END = 1", [has_match, is_unknown]))
            }
        }
    }
}
