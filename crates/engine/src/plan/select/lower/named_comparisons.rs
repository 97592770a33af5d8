//! The enums and collated text in a query that is kept as the user wrote it.
//!
//! Invariant: a comparison of such a value is rewritten to give the source's result, or is refused.

use std::ops::ControlFlow;

use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};
use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, InTarget, JoinConstraint, NamedWindowExpr, OrderBy, OrderByKind, Query, Select,
    SetExpr, SetOperator, SetQuantifier, Visit, Visitor,
};

use super::aliases::{Aliases, get_output, get_output_at, list_selects};
use super::mentions::{is_wildcard, list_constraints};
use super::named_types::{InputColumn, NamedTypes, TypeFamily};
use crate::plan::select::collation::Collator;
use crate::plan::select::enums::{order_enums_by_rank, require_rankable_operands};
use crate::plan::select::expr::{edit_nodes, expand_template, get_integer};
use crate::plan::select::source_type::ColumnTypes;

const COMPARED_TYPES: TypeFamily = TypeFamily {
    description: "an enum or collated text",
    remedy: "qualify it with its table, or give the values different names",
    convert_input_type: |source_type| source_type.is_inherited().then(|| source_type.clone()),
    infer_type: NamedTypes::find_inherited_type,
};

pub fn infer_compared_types(query: &Query, inputs: &[InputColumn]) -> NamedTypes {
    NamedTypes::infer(COMPARED_TYPES, Aliases::collect(query), inputs)
}

/// `query` with the comparisons that give the source's results.
pub fn rewrite_comparisons(types: &NamedTypes, dialect: &dyn Dialect, query: &Query) -> Result<Query> {
    types.rewrite_query(query, |types, query| {
        let collator = Collator { dialect, types };
        if let ControlFlow::Break(error) = query.visit(&mut ClauseChecker { types, collator }) {
            return Err(error);
        }
        order_enums_by_rank(types, query);
        collator.rewrite_comparisons(query)?;
        edit_nodes(query, |node| expand_template(node, Expr::to_string));
        Ok(())
    })
}

/// Refuses the comparisons that a clause makes implicitly, since those cannot be rewritten.
struct ClauseChecker<'a> {
    types: &'a NamedTypes,
    collator: Collator<'a>,
}

impl ClauseChecker<'_> {
    /// The outputs of `selects`, or a superset of those that have a type.
    fn list_outputs(&self, selects: &[&Select]) -> Vec<Expr> {
        let items = || selects.iter().flat_map(|select| &select.projection);
        let mut outputs: Vec<_> = items().filter_map(get_output).cloned().collect();
        if items().any(is_wildcard) {
            outputs.extend(self.types.list_typed_names());
        }
        outputs
    }

    /// What `key` of a GROUP BY or ORDER BY over `selects` can be.
    fn resolve_key(&self, key: &Expr, selects: &[&Select]) -> Vec<Expr> {
        let index = get_integer(key).and_then(|position| usize::try_from(position - 1).ok());
        match (key, index) {
            (_, Some(index)) => match selects.iter().map(|select| get_output_at(select, index).cloned()).collect() {
                Some(outputs) => outputs,
                None => self.list_outputs(selects),
            },
            (Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets), _) => sets.concat(),
            _ => vec![key.clone()],
        }
    }

    fn require_no_collation(&self, values: &[Expr]) -> ControlFlow<Error> {
        let Some(value) = values.iter().find(|value| self.collator.require_no_collation(value).is_err()) else {
            return ControlFlow::Continue(());
        };
        ControlFlow::Break(Error::setup(
            format!("a recomputed part of the query would group or join `{value}` without the source's collation"),
            "do that in a CTE of its own, or write `lower` or a CAST around it",
        ))
    }
}

fn compares_rows(body: &SetExpr) -> bool {
    let SetExpr::SetOperation { left, op, set_quantifier, right } = body else { return false };
    (*op, *set_quantifier) != (SetOperator::Union, SetQuantifier::All) || compares_rows(left) || compares_rows(right)
}

impl Visitor for ClauseChecker<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        let selects = list_selects(&query.body);
        if compares_rows(&query.body) {
            self.require_no_collation(&self.list_outputs(&selects))?;
        }
        let Some(OrderBy { kind: OrderByKind::Expressions(keys), .. }) = &query.order_by else {
            return ControlFlow::Continue(());
        };
        let mut values = keys.iter().flat_map(|key| self.resolve_key(&key.expr, &selects));
        match values.find(|value| self.types.find_enum_labels(&[value]).is_some()) {
            Some(value) => ControlFlow::Break(Error::setup(
                format!("a recomputed part of the query would order the enum `{value}` by its text"),
                "order it in a CTE of its own, or CAST it to a text type",
            )),
            None => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Error> {
        let mut compared = match &select.distinct {
            Some(Distinct::On(keys)) => keys.iter().flat_map(|key| self.resolve_key(key, &[select])).collect(),
            Some(Distinct::Distinct) => self.list_outputs(&[select]),
            _ => Vec::new(),
        };
        match &select.group_by {
            GroupByExpr::Expressions(keys, _) => {
                compared.extend(keys.iter().flat_map(|key| self.resolve_key(key, &[select])));
            }
            GroupByExpr::All(_) => compared.extend(self.list_outputs(&[select])),
        }
        for window in &select.named_window {
            if let NamedWindowExpr::WindowSpec(spec) = &window.1 {
                compared.extend(spec.partition_by.iter().cloned());
                let mut sort_keys = spec.order_by.iter().map(|key| &key.expr);
                if let Some(key) = sort_keys.find(|key| self.types.find_enum_labels(&[key]).is_some()) {
                    let cause =
                        format!("in a recomputed part, a named window would order the enum `{key}` by its text");
                    return ControlFlow::Break(Error::setup(cause, "write the window after OVER"));
                }
            }
        }
        for constraint in list_constraints(select) {
            match constraint {
                JoinConstraint::Using(names) => {
                    let columns = names.iter().filter_map(|name| name.0.last()?.as_ident());
                    compared.extend(columns.cloned().map(Expr::Identifier));
                }
                JoinConstraint::Natural => compared.extend(self.types.list_typed_names()),
                _ => {}
            }
        }
        self.require_no_collation(&compared)
    }

    fn pre_visit_expr(&mut self, node: &Expr) -> ControlFlow<Error> {
        if let Expr::In { target: InTarget::Subquery(query), .. } = node {
            self.require_no_collation(&self.list_outputs(&list_selects(&query.body)))?;
        }
        require_rankable_operands(self.types, node).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}
