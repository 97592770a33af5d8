//! The names that the text of a query has, whatever they resolve to.
//!
//! Invariant: a column that the query can read is among them, or else the query has a wildcard.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::ControlFlow;

use nightload_core::sql::syntax;
use sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, JoinConstraint, JoinOperator, Query, Select,
    SelectItem, Visit, Visitor,
};

/// All names are in lower case.
#[derive(Default)]
pub struct Mentions {
    identifiers: HashSet<String>,
    /// The identifiers that are a whole expression.
    values: HashSet<String>,
    /// Each `table` of a `count(table.*)`.
    counted_tables: HashSet<String>,
    has_wildcard: bool,
}

impl Mentions {
    pub fn collect(query: &Query) -> Self {
        let mut mentions = Self::default();
        let ControlFlow::Continue(()) = query.visit(&mut mentions);
        mentions
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.has_wildcard || self.identifiers.contains(&name.to_lowercase())
    }

    /// An alias alone stands for a whole row.
    pub fn reads_row_of(&self, alias: &str) -> bool {
        self.values.contains(&alias.to_lowercase())
    }

    pub fn counts_rows_of(&self, alias: &str) -> bool {
        self.counted_tables.contains(&alias.to_lowercase())
    }
}

impl Visitor for Mentions {
    type Break = Infallible;

    fn pre_visit_ident(&mut self, ident: &Ident) -> ControlFlow<Infallible> {
        self.identifiers.insert(ident.value.to_lowercase());
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, node: &Expr) -> ControlFlow<Infallible> {
        match node {
            Expr::Identifier(name) => {
                self.values.insert(name.value.to_lowercase());
            }
            Expr::QualifiedWildcard(..) => self.has_wildcard = true,
            _ if let Some(table) = get_counted_table(node) => {
                self.counted_tables.insert(table.value.to_lowercase());
            }
            Expr::Function(call) if let FunctionArguments::List(list) = &call.args => {
                let is_row =
                    |item: &FunctionArg| matches!(item, FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(_)));
                self.has_wildcard |= list.args.iter().any(is_row);
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Infallible> {
        self.has_wildcard |= select.projection.iter().any(is_wildcard)
            || list_constraints(select).any(|constraint| *constraint == JoinConstraint::Natural);
        ControlFlow::Continue(())
    }
}

/// The table of `count(table.*)`.
pub fn get_counted_table(node: &Expr) -> Option<&Ident> {
    let Expr::Function(call) = node else { return None };
    let FunctionArguments::List(list) = &call.args else { return None };
    let [FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(table))] = list.args.as_slice() else { return None };
    let is_plain_count = syntax::get_function_name(node)? == "count" && list.duplicate_treatment.is_none();
    table.0.last()?.as_ident().filter(|_| is_plain_count)
}

pub fn is_wildcard(item: &SelectItem) -> bool {
    matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..))
}

pub fn list_constraints(select: &Select) -> impl Iterator<Item = &JoinConstraint> {
    select.from.iter().flat_map(|table| &table.joins).filter_map(|join| get_constraint(&join.join_operator))
}

pub fn get_constraint(operator: &JoinOperator) -> Option<&JoinConstraint> {
    use JoinOperator::{CrossJoin, FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
    match operator {
        Join(constraint) | Inner(constraint) | CrossJoin(constraint) | FullOuter(constraint) => Some(constraint),
        Left(constraint) | LeftOuter(constraint) | Right(constraint) | RightOuter(constraint) => Some(constraint),
        _ => None,
    }
}
