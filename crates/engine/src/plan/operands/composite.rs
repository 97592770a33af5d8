//! Comparisons of rows, and with `ANY` or `ALL`, whose elements cannot be rewritten one by one.
//!
//! Invariant: such a comparison is accepted only if the warehouse compares each element as the source does.

use std::ops::ControlFlow;

use nightload_core::sql::syntax;
use nightload_core::{Error, Result};
use sqlparser::ast::{BinaryOperator, Expr, visit_expressions};

use super::{Operand, Rewriter, Storage, is_decimal};

impl Rewriter<'_> {
    pub(super) fn require_comparable_elements(&self, node: &mut Expr) -> Result<()> {
        if let Expr::AnyOp { left, compare_op, right, .. } | Expr::AllOp { left, compare_op, right } = &*node {
            let is_ordered = !matches!(compare_op, BinaryOperator::Eq | BinaryOperator::NotEq);
            let mut elements = list_elements(right).into_iter().chain([&**left]);
            return elements.try_for_each(|element| self.require_comparable(element, is_ordered));
        }
        let Some(comparison) = syntax::find_comparison(node) else { return Ok(()) };
        let mut elements = comparison.operands.iter().flat_map(|side| list_elements(side));
        elements.try_for_each(|element| self.require_comparable(element, comparison.is_ordered))
    }

    fn require_comparable(&self, element: &Expr, is_ordered: bool) -> Result<()> {
        let compares_differently =
            |operand: &&Operand| is_ordered || !matches!(operand.storage, Storage::Enum | Storage::UnorderedText);
        let operand = self.find_operand(element).filter(compares_differently);
        let Some(operand) = operand.or_else(|| self.find_emulated_decimal(element)) else { return Ok(()) };
        let (name, native, engine) = (&operand.source.name, &operand.source.native, self.dialect.engine());
        Err(Error::setup(
            format!("`{name}` is {native} in the source, which {engine} cannot compare in a row, or with ANY or ALL"),
            format!("compare `{name}` by itself, with an operator or IN"),
        ))
    }

    /// A decimal that `element` reads, if the warehouse has no decimal type.
    fn find_emulated_decimal(&self, element: &Expr) -> Option<&Operand> {
        let found = visit_expressions(element, |node| match self.get_operand(node) {
            Some(operand) if is_decimal(&operand.source) && operand.stored.is_dynamically_typed => {
                ControlFlow::Break(operand)
            }
            _ => ControlFlow::Continue(()),
        });
        found.break_value()
    }
}

/// The elements of a row or an array, at any depth; none for any other `node`.
fn list_elements(node: &Expr) -> Vec<&Expr> {
    let children = match node {
        Expr::Nested(inner) => return list_elements(inner),
        Expr::Tuple(elements) => elements.iter().collect(),
        Expr::Array(array) => array.elem.iter().collect(),
        _ if matches!(syntax::get_function_name(node).as_deref(), Some("row" | "tuple")) => syntax::get_arguments(node),
        _ => Vec::new(),
    };
    children.into_iter().flat_map(|child| list_elements(child).into_iter().chain([child])).collect()
}
