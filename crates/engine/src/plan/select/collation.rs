//! Makes the warehouse compare text under the source's collation.
//!
//! A text is compared by its *comparison key*. For a column, that is the digest which the loader computes, as for a
//! table's key. For other text, it is SQL that removes the differences which the collation ignores.
//!
//! Invariant: a test for equality gives the source's result, or is refused. A comparison key has no collation itself,
//! so rewriting an expression twice changes nothing.

use std::ops::ControlFlow;

use nightload_core::model::{Cell, Column, Type, Value};
use nightload_core::sql::Dialect;
use nightload_core::sql::syntax::{self, find_comparison, get_string_literal};
use nightload_core::{Error, Result};
use sqlparser::ast::{BinaryOperator, Expr, InTarget, VisitMut, visit_expressions_mut};

use super::expr::{
    build_equality, build_if_else, build_template, build_typed_null, get_column, get_row_elements, get_window_mut,
    is_null_literal, strip_parentheses,
};
use super::source_type::{Collation, ColumnTypes};
use crate::plan::operands::{FoldedOperation, build_folding_template, compute_constant_digest};

#[derive(Clone, Copy)]
pub struct Collator<'a> {
    pub dialect: &'a dyn Dialect,
    pub types: &'a dyn ColumnTypes,
}

impl Collator<'_> {
    /// The comparison key of each of `sides`; `None` if the warehouse compares them correctly as they are.
    pub fn build_keys(self, sides: &[&Expr]) -> Result<Option<Vec<Expr>>> {
        let Some(collation) = self.types.find_collation(sides) else { return Ok(self.build_decimal_keys(sides)) };
        let keys =
            self.build_digests(sides)?.or_else(|| self.fold_sides(sides, &collation, FoldedOperation::Comparison));
        let is_other_column = |side: &&Expr| {
            get_column(side).is_some() && self.types.find_collation(&[side]).is_none_or(|own| own != collation)
        };
        match keys {
            Some(keys) => Ok(Some(keys)),
            None if sides.iter().any(is_other_column) => Err(Error::setup(
                format!("`{}` is compared with a column that has another collation", collation.source.name),
                "state the comparison: write `lower` around both, or CAST both to a text type to compare exactly",
            )),
            None => Err(self.build_refusal(&collation)),
        }
    }

    /// The comparison key of `value`, or else `value` itself.
    pub fn convert_to_key(self, value: &Expr) -> Result<Expr> {
        Ok(self.build_keys(&[value])?.and_then(|mut keys| keys.pop()).unwrap_or_else(|| value.clone()))
    }

    /// `None` unless `sides` have a collation, and each has a digest under it.
    pub fn build_digests(self, sides: &[&Expr]) -> Result<Option<Vec<Expr>>> {
        let Some(collation) = self.types.find_collation(sides) else { return Ok(None) };
        sides.iter().map(|side| self.build_digest(side, &collation)).collect()
    }

    fn build_digest(self, value: &Expr, collation: &Collation) -> Result<Option<Expr>> {
        if let Some(text) = get_string_literal(value) {
            let digest = compute_constant_digest(&collation.source, &text)?;
            return Ok(self.render_digest(Cell::Value(&digest)).map(|sql| build_template(&sql, [])));
        }
        if is_null_literal(value) {
            return Ok(self.render_digest(Cell::Null).map(|sql| build_typed_null(&sql)));
        }
        if let Some(column) = self.types.find_digest_column(value) {
            return Ok((self.types.find_collation(&[value]).as_deref() == Some(collation)).then(|| column.into()));
        }
        let mut digest = strip_parentheses(value).clone();
        let is_coalesce = syntax::get_function_name(&digest).is_some_and(|name| name == "coalesce" || name == "ifnull");
        let results = match &mut digest {
            Expr::Case { conditions, else_result, .. } => {
                conditions.iter_mut().map(|case| &mut case.result).chain(else_result.as_deref_mut()).collect()
            }
            call if is_coalesce => syntax::get_arguments_mut(call),
            _ => return Ok(None),
        };
        for result in results {
            let Some(result_digest) = self.build_digest(result, collation)? else { return Ok(None) };
            *result = result_digest;
        }
        Ok(Some(digest))
    }

    fn render_digest(self, digest: Cell<'_>) -> Option<String> {
        let column = Column::new("", Type::Uuid);
        let value = Value::decode(digest, &column).ok()?;
        self.dialect.render_literal(value, &self.dialect.map_column(&column, true)).ok()
    }

    /// `None` if SQL cannot remove the differences that `collation` ignores.
    fn fold_sides(self, sides: &[&Expr], collation: &Collation, operation: FoldedOperation) -> Option<Vec<Expr>> {
        // The values of a single side are compared with each other.
        let compared = if let [side] = sides { &[*side, *side] } else { sides };
        let sql = build_folding_template(self.dialect, &collation.source, &collation.stored, compared, operation)?;
        Some(sides.iter().map(|side| build_template(&sql, [Expr::clone(side)])).collect())
    }

    /// Rewrites each comparison, `LIKE`, `count(DISTINCT …)` and `PARTITION BY` in `root`.
    pub fn rewrite_comparisons(self, root: &mut impl VisitMut) -> Result<()> {
        let visited = visit_expressions_mut(root, |node| match self.rewrite_node(node) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => ControlFlow::Break(error),
        });
        visited.break_value().map_or(Ok(()), Err)
    }

    fn rewrite_node(self, node: &mut Expr) -> Result<()> {
        use BinaryOperator::{PGRegexMatch, PGRegexNotMatch};
        for key in get_window_mut(node).into_iter().flat_map(|window| &mut window.partition_by) {
            *key = self.convert_to_key(key)?;
        }
        match node {
            Expr::Like { expr, pattern, .. } => self.rewrite_pattern(expr, pattern),
            Expr::AnyOp { left, .. }
            | Expr::AllOp { left, .. }
            | Expr::In { expr: left, target: InTarget::Subquery(_), .. }
            | Expr::BinaryOp { left, op: PGRegexMatch | PGRegexNotMatch, .. } => self.require_no_collation(left),
            _ if syntax::has_distinct_arguments(node) => self.rewrite_distinct_arguments(node),
            _ if syntax::get_function_name(node).as_deref() == Some("nullif") => self.rewrite_nullif(node),
            _ => self.rewrite_operands(node),
        }
    }

    fn rewrite_operands(self, node: &mut Expr) -> Result<()> {
        let Some(comparison) = find_comparison(node).filter(|comparison| !comparison.returns_operand) else {
            return Ok(());
        };
        let sides: Vec<_> = comparison.operands.iter().map(|side| &**side).collect();
        for side in sides.iter().filter(|side| get_row_elements(side).is_some()) {
            self.require_no_collation(side)?;
        }
        let keys = if comparison.is_ordered {
            // A digest has no order.
            let collation = self.types.find_collation(&sides);
            collation.and_then(|collation| self.fold_sides(&sides, &collation, FoldedOperation::Comparison))
        } else {
            self.build_keys(&sides)?
        };
        for (side, key) in comparison.operands.into_iter().zip(keys.into_iter().flatten()) {
            *side = key;
        }
        Ok(())
    }

    fn rewrite_pattern(self, text: &mut Expr, pattern: &mut Expr) -> Result<()> {
        let is_letterless = get_string_literal(pattern).is_some_and(|pattern| !pattern.contains(char::is_alphabetic));
        let Some(collation) = self.types.find_collation(&[text, pattern]) else { return Ok(()) };
        // SQLite's LIKE does not depend on a collation.
        if is_letterless || collation.source.is_dynamically_typed {
            return Ok(());
        }
        let folded = self.fold_sides(&[text, pattern], &collation, FoldedOperation::Pattern);
        for (side, folded_side) in
            [text, pattern].into_iter().zip(folded.ok_or_else(|| self.build_refusal(&collation))?)
        {
            *side = folded_side;
        }
        Ok(())
    }

    fn rewrite_distinct_arguments(self, call: &mut Expr) -> Result<()> {
        let is_count = syntax::get_function_name(call).is_some_and(|name| name == "count" || name == "count_big");
        for argument in syntax::get_arguments_mut(call) {
            if is_count {
                *argument = self.convert_to_key(argument)?;
            }
            self.require_no_collation(argument)?;
        }
        Ok(())
    }

    fn rewrite_nullif(self, call: &mut Expr) -> Result<()> {
        let arguments = syntax::get_arguments(call);
        if let Some([left, right]) = self.build_keys(&arguments)?.as_deref() {
            let is_equal = build_equality(left.clone(), right.clone(), false);
            *call = build_if_else(is_equal, Expr::value(sqlparser::ast::Value::Null), arguments[0].clone());
        }
        Ok(())
    }

    /// Fails if `value`, or an element of that row, has a collation.
    pub fn require_no_collation(self, value: &Expr) -> Result<()> {
        if let Some(elements) = get_row_elements(value) {
            return elements.iter().try_for_each(|element| self.require_no_collation(element));
        }
        self.types.find_collation(&[value]).map_or(Ok(()), |collation| Err(self.build_refusal(&collation)))
    }

    fn build_refusal(self, collation: &Collation) -> Error {
        let (name, engine) = (&collation.source.name, self.dialect.engine());
        Error::setup(
            format!("{engine} lacks the source's collation of `{name}`, and cannot reproduce it for this comparison"),
            format!("compare the column itself with `=` or IN, write lower({name}), or CAST it to compare exactly"),
        )
    }
}
