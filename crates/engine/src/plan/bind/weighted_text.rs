//! Makes `select` and `where` test text for equality under a collation of weights, which SQL cannot reproduce.
//!
//! Invariant: a comparison is rewritten whole or not at all, and `operands` refuses those that are left.

use std::ops::ControlFlow;

use nightload_core::Result;
use nightload_core::model::{Cell, Column, Equality, NormalForm, Normalization, Value};
use nightload_core::sql::syntax::{build_raw_sql, find_comparison, get_string_literal};
use sqlparser::ast::{Expr, visit_expressions_mut};

use super::Binder;
use super::normalized::find_field;
use crate::plan::model::{Origin, Target};
use crate::plan::operands::compute_constant_digest;
use crate::plan::{ColumnReference, Expression, QueryPlan};

/// One operand of a comparison.
enum Side {
    Column(Box<ColumnReference>),
    Constant(String),
}

impl Binder<'_> {
    /// Has each `=`, `<>`, `IN` and `CASE` of such columns and constants compare their digests.
    pub(super) fn normalize_comparisons(&self, targets: &mut [Target], index: usize) -> Result<()> {
        let Some(original) = targets[index].get_query().cloned() else { return Ok(()) };
        let mut derivation = original.clone();
        for (_, value) in derivation.list_expressions_mut() {
            let mut tree = Expr::clone(&value.tree);
            let read_count = value.reads.len();
            let visited = visit_expressions_mut(&mut tree, |node| {
                match self.compare_digests(targets, &original, &mut value.reads, node) {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(error) => ControlFlow::Break(error),
                }
            });
            visited.break_value().map_or(Ok(()), Err)?;
            if value.reads.len() > read_count {
                value.set_tree(self.dialect, tree);
            }
        }
        targets[index].origin = Origin::Derived(derivation);
        Ok(())
    }

    /// Appends the digest columns that `node` now reads to `reads`.
    fn compare_digests(
        &self,
        targets: &mut [Target],
        query: &QueryPlan,
        reads: &mut Vec<ColumnReference>,
        node: &mut Expr,
    ) -> Result<()> {
        let comparison = find_comparison(node).filter(|found| !found.is_ordered && !found.returns_operand);
        let Some(operands) = comparison.map(|found| found.operands) else { return Ok(()) };
        let sides: Option<Vec<_>> = operands.iter().map(|operand| self.classify_side(query, reads, operand)).collect();
        let Some((key, sides)) = sides.and_then(|sides| Some((find_shared_key(&sides)?, sides))) else { return Ok(()) };
        for (operand, side) in operands.into_iter().zip(sides) {
            *operand = match side {
                Side::Constant(text) => self.render_constant_digest(&text, &key)?,
                Side::Column(reference) => {
                    let ColumnReference { scan, column } = *reference;
                    let replica_index = query.get_scan(scan).replica;
                    let rule = build_digest_rule(&column);
                    let digest = ColumnReference { scan, column: rule.clone().into_column() };
                    if let Some(field_index) = find_field(&targets[replica_index], &column) {
                        self.add_field(targets, replica_index, field_index, rule);
                    }
                    reads.push(digest.clone());
                    self.build_column_node(query, &digest)
                }
            };
        }
        Ok(())
    }

    fn classify_side(&self, query: &QueryPlan, reads: &[ColumnReference], operand: &Expr) -> Option<Side> {
        if let Expr::Nested(inner) = operand {
            return self.classify_side(query, reads, inner);
        }
        let is_operand = |reference: &&ColumnReference| self.build_column_node(query, reference) == *operand;
        let find_column = || reads.iter().filter(|read| is_weighted(&read.column)).find(is_operand).cloned();
        get_string_literal(operand).map(Side::Constant).or_else(|| find_column().map(Box::new).map(Side::Column))
    }

    fn build_column_node(&self, query: &QueryPlan, reference: &ColumnReference) -> Expr {
        let value = Expression::from_column(self.dialect, &query.get_scan(reference.scan).alias, reference.clone());
        Expr::clone(&value.tree)
    }

    fn render_constant_digest(&self, text: &str, key: &Column) -> Result<Expr> {
        let digest = compute_constant_digest(key, text)?;
        let column = build_digest_rule(key).into_column();
        let value = Value::decode(Cell::Value(&digest), &column)?;
        Ok(build_raw_sql(self.dialect.render_literal(value, &self.dialect.map_column(&column, true))?))
    }
}

fn is_weighted(column: &Column) -> bool {
    matches!(column.equality, Equality::Weighted(_)) && column.mask.is_none()
}

fn build_digest_rule(column: &Column) -> Normalization {
    Normalization { source: column.clone(), key: column.clone(), form: NormalForm::ReferenceDigest }
}

/// The first column among `sides`, if all of them have its collation.
fn find_shared_key(sides: &[Side]) -> Option<Column> {
    let mut columns = sides.iter().filter_map(|side| match side {
        Side::Column(reference) => Some(&reference.column),
        Side::Constant(_) => None,
    });
    let key = columns.next()?;
    columns.all(|column| column.equality == key.equality).then(|| key.clone())
}
