//! Comparisons of enums, which the warehouse stores as text.
//!
//! Invariant: an enum is ordered by the rank of its label, as in the source.

use std::convert::Infallible;
use std::ops::ControlFlow;

use nightload_core::sql::syntax::{build_string_literal, find_comparison, get_string_literal};
use nightload_core::{Error, Result};
use sqlparser::ast::{BinaryOperator, Expr, VisitMut, VisitorMut};

use super::expr::{build_template, get_row_elements, list_sort_keys};
use super::source_type::{ColumnTypes, EnumLabels, is_ordered_set_call};

/// Rewrites the expressions in `root` so that they order each enum by rank.
pub fn order_enums_by_rank(types: &dyn ColumnTypes, root: &mut impl VisitMut) {
    let ControlFlow::Continue(()) = root.visit(&mut EnumRanker { types });
}

/// `key`, or its rank if it is an enum.
pub fn convert_sort_key(types: &dyn ColumnTypes, key: Expr) -> Expr {
    match types.find_enum_labels(&[&key]) {
        Some(labels) => convert_to_rank(key, &labels),
        None => key,
    }
}

/// Fails if `node` orders an enum in a way that `order_enums_by_rank` cannot rewrite.
pub fn require_rankable_operands(types: &dyn ColumnTypes, node: &Expr) -> Result<()> {
    if let Expr::AnyOp { left, compare_op, .. } | Expr::AllOp { left, compare_op, .. } = node
        && !matches!(compare_op, BinaryOperator::Eq | BinaryOperator::NotEq)
        && types.find_enum_labels(&[left]).is_some()
    {
        let cause = format!("`{compare_op}` with ANY or ALL would order an enum by its text");
        return Err(Error::setup(cause, "compare it with the `min` or `max` of those values"));
    }
    let mut node = node.clone();
    let Some(comparison) = find_comparison(&mut node).filter(|comparison| comparison.is_ordered) else { return Ok(()) };
    for operand in &comparison.operands {
        if let Some(elements) = get_row_elements(operand)
            && elements.iter().any(|element| types.find_enum_labels(&[element]).is_some())
        {
            return Err(Error::setup("a comparison of rows would order an enum by its text", "compare it by itself"));
        }
    }
    let Some(labels) = find_compared_labels(types, &comparison.operands) else { return Ok(()) };
    let mut constants = comparison.operands.iter().filter_map(|operand| get_string_literal(operand));
    match constants.find(|text| !labels.contains(text)) {
        Some(text) => Err(Error::setup(
            format!("'{text}' is not a label of the enum that it is compared with"),
            format!("compare with one of: {}", labels.join(", ")),
        )),
        None => Ok(()),
    }
}

fn find_compared_labels(types: &dyn ColumnTypes, operands: &[&mut Expr]) -> Option<EnumLabels> {
    operands.iter().find_map(|operand| types.find_enum_labels(&[operand]))
}

struct EnumRanker<'a> {
    types: &'a dyn ColumnTypes,
}

impl VisitorMut for EnumRanker<'_> {
    type Break = Infallible;

    fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Infallible> {
        let mut result_labels = if is_ordered_set_call(node) { self.types.find_enum_labels(&[node]) } else { None };
        if let Some(comparison) = find_comparison(node).filter(|comparison| comparison.is_ordered)
            && let Some(labels) = find_compared_labels(self.types, &comparison.operands)
        {
            for operand in comparison.operands {
                *operand = convert_to_rank(operand.clone(), &labels);
            }
            result_labels = comparison.returns_operand.then_some(labels);
        }
        if let Expr::Function(call) = node {
            for key in list_sort_keys(call) {
                *key = convert_sort_key(self.types, key.clone());
            }
        }
        if let Some(labels) = result_labels {
            *node = convert_to_label(node.clone(), &labels);
        }
        ControlFlow::Continue(())
    }
}

fn convert_to_rank(label: Expr, labels: &[String]) -> Expr {
    build_label_case(label, labels, |rank| format!("WHEN {{{rank}}} THEN {rank}"))
}

fn convert_to_label(rank: Expr, labels: &[String]) -> Expr {
    build_label_case(rank, labels, |rank| format!("WHEN {rank} THEN {{{rank}}}"))
}

/// Ranks start at 1, so each is also the index of its label among the template's arguments.
fn build_label_case(operand: Expr, labels: &[String], format_branch: impl Fn(usize) -> String) -> Expr {
    let branches: Vec<_> = (1..=labels.len()).map(format_branch).collect();
    let arguments = [operand].into_iter().chain(labels.iter().map(build_string_literal));
    build_template(&format!("CASE {{0}} {} END", branches.join(" ")), arguments)
}
