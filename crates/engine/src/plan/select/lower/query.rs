//! Lowers CTEs and set operations.
//!
//! Invariant: a query that is not correlated always lowers if the warehouse accepts it, at worst as the user wrote it.

use std::rc::Rc;

use sqlparser::ast::{
    BinaryOperator, Cte, OrderByExpr, OrderByKind, Query, SetExpr, SetOperator, SetQuantifier, TableAlias, With,
};

use super::limit::{Limit, read_limit, read_top};
use super::names::{Scope, TableScope};
use super::{Ctes, Failure, Lowered, Lowerer, Relation, unsupported};
use crate::plan::select::expr::{build_binary, build_integer};
use crate::plan::select::graph::Join;

impl Lowerer<'_> {
    /// With `outer`, the result may have foreign columns.
    pub(super) fn lower_query(&mut self, query: &Query, ctes: &Ctes, outer: Option<&Scope<'_>>) -> Lowered<Relation> {
        let mut ctes = ctes.clone();
        if let Some(with) = &query.with {
            for cte in &with.cte_tables {
                let relation = self.lower_cte(with, cte, &ctes)?;
                ctes.push((cte.alias.name.value.clone(), Some(Rc::new(relation))));
            }
        }
        let lowered = self.lower_body(query, &ctes, outer);
        self.recover(lowered, || Query { with: None, ..query.clone() }, &ctes)
    }

    fn lower_cte(&mut self, with: &With, cte: &Cte, ctes: &Ctes) -> Lowered<Relation> {
        let mut visible = ctes.clone();
        let is_union = matches!(*cte.query.body, SetExpr::SetOperation { .. });
        if with.recursive || is_union && self.catalog.dialect.infers_recursion() {
            visible.push((cte.alias.name.value.clone(), None));
        }
        let lowered = self.lower_query(&cte.query, &visible, None);
        let lowered = lowered.and_then(|relation| self.rename_columns(relation, &cte.alias));
        let Err(Failure::Unsupported(_) | Failure::Unresolved(_)) = lowered else { return lowered };
        // Only a CTE that reads itself is valid with its WITH and invalid without.
        let mut query = self.parse_generated(&format!("SELECT * FROM {}", cte.alias.name))?;
        query.with = Some(With { cte_tables: vec![cte.clone()], ..with.clone() });
        match self.lower_native(query, ctes, "a recursive CTE has no incremental form".to_owned()) {
            Err(Failure::Unsupported(_)) => lowered,
            recursive => recursive,
        }
    }

    pub(super) fn rename_columns(&self, mut relation: Relation, alias: &TableAlias) -> Lowered<Relation> {
        if alias.columns.len() > relation.names.len() {
            let cause =
                format!("`{}` has {} columns, but {} names", alias.name, relation.names.len(), alias.columns.len());
            return self.reject(alias.name.span.start.line, cause, "give it one name for each column");
        }
        for (name, column) in relation.names.iter_mut().zip(&alias.columns) {
            *name = self.fold_name(&column.name);
        }
        Ok(relation)
    }

    fn lower_body(&mut self, query: &Query, ctes: &Ctes, outer: Option<&Scope<'_>>) -> Lowered<Relation> {
        if query.for_clause.is_some() || query.settings.is_some() || !query.pipe_operators.is_empty() {
            return unsupported("a FOR or SETTINGS clause");
        }
        let top = if let SetExpr::Select(select) = &*query.body { select.top.as_ref() } else { None };
        let limit = read_limit(query, top)?;
        let order_by = match query.order_by.as_ref().map(|order| (&order.kind, &order.interpolate)) {
            None => &[][..],
            Some((OrderByKind::Expressions(keys), None)) if keys.iter().all(|key| key.with_fill.is_none()) => keys,
            Some(_) => return unsupported("this ORDER BY"),
        };
        if let SetExpr::Select(select) = &*query.body {
            return self.lower_select(select, order_by, limit, ctes, outer);
        }
        let relation = self.lower_set(&query.body, ctes, outer)?;
        match limit {
            Some(limit) => self.limit_relation(relation, order_by, limit, ctes),
            None => Ok(relation),
        }
    }

    fn limit_relation(
        &mut self,
        relation: Relation,
        order_by: &[OrderByExpr],
        limit: Limit,
        ctes: &Ctes,
    ) -> Lowered<Relation> {
        let names = relation.names.clone();
        let table = TableScope::new(self.merge_branches(relation)?, &names, None);
        let mut resolver = self.create_resolver(Scope { table: &table, parent: None }, ctes);
        let mut keys = Vec::new();
        for key in order_by {
            keys.push(resolver.resolve_sort_key(&key.expr, &table.join.values, &names)?);
        }
        let mut join = table.join.clone();
        join.values.extend(keys);
        let join = self.lower_limit(join, order_by, limit, None)?;
        Ok(Relation { branches: vec![join], names })
    }

    /// One join that has the rows of `relation`.
    pub(super) fn merge_branches(&mut self, mut relation: Relation) -> Lowered<Join> {
        if relation.branches.len() == 1 { Ok(relation.branches.remove(0)) } else { self.store_rows(relation.branches) }
    }

    fn lower_set(&mut self, body: &SetExpr, ctes: &Ctes, outer: Option<&Scope<'_>>) -> Lowered<Relation> {
        let (left, operator, quantifier, right) = match body {
            SetExpr::Query(query) => return self.lower_query(query, ctes, outer),
            SetExpr::Select(select) => {
                let limit = select.top.as_ref().map(read_top).transpose()?;
                return self.lower_select(select, &[], limit, ctes, outer);
            }
            SetExpr::SetOperation { left, op, set_quantifier, right } => (left, op, set_quantifier, right),
            _ => return unsupported("VALUES"),
        };
        let keeps_duplicates = match quantifier {
            SetQuantifier::All => true,
            SetQuantifier::Distinct | SetQuantifier::None => false,
            _ => return unsupported(format!("{operator} {quantifier}")),
        };
        // The parser gives INTERSECT precedence, which not every warehouse does.
        let is_ambiguous = matches!(**right, SetExpr::SetOperation { .. }) && self.is_dynamically_typed();
        if is_ambiguous {
            return unsupported("INTERSECT after another set operation, without parentheses,");
        }
        let mut left = self.lower_set(left, ctes, outer)?;
        let right = self.lower_set(right, ctes, outer)?;
        if left.names.len() != right.names.len() {
            let cause =
                format!("the two sides of {operator} have {} and {} columns", left.names.len(), right.names.len());
            return self.reject(0, cause, "give both the same columns");
        }
        if *operator != SetOperator::Union {
            return self.subtract_or_intersect([left, right], *operator == SetOperator::Intersect, keeps_duplicates);
        }
        left.branches.extend(right.branches);
        if !keeps_duplicates {
            let mut distinct = self.count_equal_rows(left.branches, left.names.len())?;
            distinct.values.truncate(left.names.len());
            left.branches = vec![distinct];
        }
        Ok(left)
    }

    /// Counts each row on both sides. Numbering equal rows turns the ALL forms into the others.
    fn subtract_or_intersect(
        &mut self,
        sides: [Relation; 2],
        is_intersection: bool,
        keeps_duplicates: bool,
    ) -> Lowered<Relation> {
        let names = sides[0].names.clone();
        let group_count = names.len() + usize::from(keeps_duplicates);
        let mut inputs = Vec::new();
        for (is_in_sides, side) in [[1, 0], [0, 1]].into_iter().zip(sides) {
            let branches = if keeps_duplicates {
                let join = self.merge_branches(side)?;
                vec![self.number_equal_rows(join)?]
            } else {
                side.branches
            };
            for mut join in branches {
                join.values.extend(is_in_sides.map(build_integer));
                inputs.push(join);
            }
        }
        let mut counts = self.count_equal_rows(inputs, group_count)?;
        let right_test = if is_intersection { BinaryOperator::Gt } else { BinaryOperator::Eq };
        let compare = |index: usize, operator| build_binary(counts.values[index].clone(), operator, build_integer(0));
        counts.filters = vec![compare(group_count + 1, BinaryOperator::Gt), compare(group_count + 2, right_test)];
        counts.values.truncate(names.len());
        Ok(Relation { branches: vec![counts], names })
    }
}
