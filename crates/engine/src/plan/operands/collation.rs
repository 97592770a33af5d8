//! Expressions over text that the source compares by a collation or a type that the warehouse's column lacks.
//!
//! Invariant: an operation that depends on the collation is rewritten or refused.

use std::ops::ControlFlow;

use nightload_core::model::{Column, Equality, TextComparison, Type, is_blank_padded};
use nightload_core::sql::syntax::{self, Comparison, build_raw_sql};
use nightload_core::{Error, Result};
use sqlparser::ast::{BinaryOperator, Expr, VisitMut, VisitorMut};

use super::windows_collation::{Folding, find_lost_collation};
use super::{Operand, Rewriter, Storage, select_strictest};

/// Functions that neither compare nor search their arguments.
const COLLATION_FREE_FUNCTIONS: &[&str] = &[
    "ascii",
    "btrim",
    "char_length",
    "character_length",
    "concat",
    "concat_ws",
    "format",
    "initcap",
    "left",
    "len",
    "length",
    "lower",
    "lpad",
    "ltrim",
    "md5",
    "octet_length",
    "repeat",
    "reverse",
    "right",
    "rpad",
    "rtrim",
    "substr",
    "substring",
    "trim",
    "upper",
];
/// Functions that get a `char(n)` with its padding. Others take `text`, and the conversion removes it.
const PADDED_FUNCTIONS: &[&str] = &["concat", "concat_ws", "format", "octet_length"];

/// Functions whose result is part of their arguments' text, and has its collation. `lower` and `upper` are left out,
/// since with them a user states the comparison.
const COLLATION_PRESERVING_FUNCTIONS: &[&str] = &[
    "btrim",
    "concat",
    "concat_ws",
    "left",
    "lpad",
    "ltrim",
    "replace",
    "reverse",
    "right",
    "rpad",
    "rtrim",
    "split_part",
    "substr",
    "substring",
    "trim",
];
/// Collations that sort by code point.
const CODE_POINT_COLLATIONS: &[&str] = &["C", "C.utf8", "POSIX", "pg_c_utf8", "pg_unicode_fast", "ucs_basic"];

fn get_linguistic_collation(column: &Column) -> Option<&str> {
    column.sort_collation.as_deref().filter(|name| !CODE_POINT_COLLATIONS.contains(name))
}

/// Whether `stored` sorts differently than `source` does.
pub(super) fn has_other_order(source: &Column, stored: &Column) -> bool {
    find_lost_collation(source, stored).is_some()
        || get_linguistic_collation(source) != get_linguistic_collation(stored)
}

impl Operand {
    fn is_citext(&self) -> bool {
        matches!(self.source.equality, Equality::Lowercase(_))
    }

    fn has_windows_collation(&self) -> bool {
        find_lost_collation(&self.source, &self.stored).is_some()
    }

    fn sorts_by_code_point(&self) -> bool {
        !self.has_windows_collation() && get_linguistic_collation(&self.source).is_none()
    }
}

impl Rewriter<'_> {
    /// The column whose collation the text `node` has, if the source passes that on through functions and concatenation.
    pub(super) fn find_collation_source(&self, node: &Expr) -> Option<&Operand> {
        let find_in_result = |result: &Expr| match self.get_operand(result) {
            Some(operand) => {
                (operand.has_windows_collation() || operand.storage == Storage::UnorderedText).then_some(operand)
            }
            None => select_strictest(
                list_text_inputs(result).into_iter().filter_map(|input| self.find_collation_source(input)),
            ),
        };
        select_strictest(syntax::list_results(node).into_iter().filter_map(find_in_result))
    }

    /// Makes `comparison` ignore what the collation of `operand` ignores, and sort as that does.
    pub(super) fn compare_collated_text(&self, mut comparison: Comparison<'_>, operand: &Operand) -> Result<()> {
        if comparison.operands.iter().any(|side| matches!(side, Expr::Collate { .. })) {
            return Ok(());
        }
        let needs_order = comparison.is_ordered && has_other_order(&operand.source, &operand.stored);
        let is_refused = match operand.storage {
            _ if needs_order && !operand.sorts_by_code_point() => true,
            Storage::UnorderedText => false,
            Storage::UnfoldedText => comparison.is_ordered && comparison.returns_operand,
            _ => true,
        };
        if is_refused {
            return Err(self.build_collation_refusal(operand));
        }
        if operand.storage == Storage::UnfoldedText && self.uses_collation(&comparison, operand) {
            self.fold_sides(&mut comparison, operand);
        }
        if needs_order {
            for side in comparison.operands {
                *side = build_raw_sql(self.dialect.render_code_point_order(&side.to_string()));
            }
        }
        Ok(())
    }

    fn fold_sides(&self, comparison: &mut Comparison<'_>, operand: &Operand) {
        let folding = Folding::new(operand, &comparison.operands.iter().map(|side| &**side).collect::<Vec<_>>());
        let normalize = |side: &Expr| self.render_folded(side, &folding);
        match comparison.operands.as_mut_slice() {
            // `nullif` returns its first argument as it is.
            [value, other] if comparison.returns_operand => {
                **other =
                    build_raw_sql(format!("CASE WHEN {} = {} THEN {value} END", normalize(value), normalize(other)));
            }
            sides => {
                for side in sides {
                    **side = build_raw_sql(normalize(side));
                }
            }
        }
    }

    /// Whether the source evaluates `comparison` by the collation of `operand`, and not by that of another side.
    fn uses_collation(&self, comparison: &Comparison<'_>, operand: &Operand) -> bool {
        let mut sides = comparison.operands.iter();
        if operand.source.is_dynamically_typed {
            // In SQLite the leftmost column decides, and the result of a function has no collation.
            let leftmost = sides.find_map(|side| self.get_operand(side));
            return leftmost.is_some_and(|column| column.storage == Storage::UnfoldedText);
        }
        // PostgreSQL compares `citext` with `text` as `text`.
        let is_text = |side: &Expr| {
            let is_typed = match self.get_operand(side) {
                Some(column) => matches!(column.source.ty, Type::Text(_)),
                None => matches!(side, Expr::Function(_) | Expr::BinaryOp { .. }),
            };
            is_typed && !self.find_operand(side).is_some_and(Operand::is_citext)
        };
        !operand.is_citext() || !sides.any(|side| is_text(side))
    }

    /// Adapts the text columns that `node`, which is no comparison, takes as arguments.
    pub(super) fn adapt_text_arguments(&self, node: &mut Expr) -> Result<()> {
        // The parent of a node that returns the column is checked instead.
        let returns_argument = !syntax::list_results(node).first().is_some_and(|result| std::ptr::eq(*result, node));
        if returns_argument {
            return Ok(());
        }
        self.adapt_search(node)?;
        let is_allowed = is_collation_free(node);
        let is_ilike = matches!(node, Expr::ILike { .. });
        let is_trimmed = removes_padding(node);
        visit_children(node, |child| {
            let Some(operand) = self.find_operand(child) else { return Ok(()) };
            let is_collated = operand.storage == Storage::UncollatedText || operand.is_citext() && !is_ilike;
            if is_collated && !is_allowed {
                return Err(self.build_collation_refusal(operand));
            }
            if is_trimmed && operand.storage == Storage::UnfoldedText && is_blank_padded(&operand.source) {
                let padding = TextComparison { trailing_spaces: true, ..TextComparison::default() };
                *child = build_raw_sql(self.dialect.render_normalized_text(&child.to_string(), padding));
            }
            Ok(())
        })
    }

    pub(super) fn build_collation_refusal(&self, operand: &Operand) -> Error {
        let (name, engine) = (&operand.source.name, self.dialect.engine());
        Error::setup(
            format!("`{name}` does not have the source's collation in {engine}, so this would give another result"),
            format!(
                "state the comparison with `lower` or COLLATE, or CAST `{name}` to a text type to use {engine}'s own"
            ),
        )
    }
}

/// The arguments whose collation the result of `node` has.
pub fn list_text_inputs(node: &Expr) -> Vec<&Expr> {
    match (node, syntax::get_function_name(node)) {
        (Expr::Substring { expr, .. } | Expr::Trim { expr, .. }, _) => vec![expr],
        (Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right }, _) => vec![left, right],
        (_, Some(name)) if COLLATION_PRESERVING_FUNCTIONS.contains(&name.as_str()) => syntax::get_arguments(node),
        _ => Vec::new(),
    }
}

/// Whether the result of `node` is the same however its arguments compare.
fn is_collation_free(node: &Expr) -> bool {
    match syntax::get_function_name(node) {
        Some(name) => COLLATION_FREE_FUNCTIONS.contains(&name.as_str()),
        None => matches!(
            node,
            Expr::IsNull(_)
                | Expr::IsNotNull(_)
                | Expr::Cast { .. }
                | Expr::Convert { .. }
                | Expr::Collate { .. }
                | Expr::Substring { .. }
                | Expr::Trim { .. }
                | Expr::BinaryOp { op: BinaryOperator::StringConcat | BinaryOperator::Plus, .. }
        ),
    }
}

/// Whether PostgreSQL converts a `char(n)` argument of `node` to `text`.
fn removes_padding(node: &Expr) -> bool {
    match syntax::get_function_name(node) {
        Some(name) => !PADDED_FUNCTIONS.contains(&name.as_str()),
        None => matches!(
            node,
            Expr::Cast { .. }
                | Expr::Substring { .. }
                | Expr::Trim { .. }
                | Expr::Position { .. }
                | Expr::Overlay { .. }
                | Expr::BinaryOp { op: BinaryOperator::StringConcat | BinaryOperator::Plus, .. }
        ),
    }
}

/// Calls `visit` for each expression directly below `node`.
fn visit_children(node: &mut Expr, visit: impl FnMut(&mut Expr) -> Result<()>) -> Result<()> {
    VisitMut::visit(node, &mut ChildVisitor { depth: 0, visit }).break_value().map_or(Ok(()), Err)
}

struct ChildVisitor<F> {
    depth: usize,
    visit: F,
}

impl<F: FnMut(&mut Expr) -> Result<()>> VisitorMut for ChildVisitor<F> {
    type Break = Error;

    fn pre_visit_expr(&mut self, _node: &mut Expr) -> ControlFlow<Error> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        if self.depth == 1
            && let Err(error) = (self.visit)(node)
        {
            return ControlFlow::Break(error);
        }
        ControlFlow::Continue(())
    }
}
