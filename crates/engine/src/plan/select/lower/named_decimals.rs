//! The decimals in a query that a dynamically typed warehouse evaluates as written.
//!
//! Such a warehouse stores a decimal without a fraction as an integer, and would divide it as one. Any other is a
//! float, whose sums would have rounding errors.

use std::convert::Infallible;
use std::ops::ControlFlow;

use nightload_core::Result;
use nightload_core::sql::Dialect;
use sqlparser::ast::{BinaryOperator, DataType, Expr, Query, VisitMut, VisitorMut};

use super::aliases::Aliases;
use super::named_types::{InputColumn, NamedTypes, TypeFamily};
use crate::plan::select::expr::{get_literal, strip_parentheses};
use crate::plan::select::source_type::{ColumnTypes, SourceType};

const DECIMAL_TYPES: TypeFamily = TypeFamily {
    description: "a decimal",
    remedy: "qualify it with its table, give the values different names, or CAST the other value to REAL",
    convert_input_type: |source_type| source_type.get_decimal_type().map(|_| SourceType::ComputedDecimal),
    infer_type: NamedTypes::find_decimal_type,
};

pub fn infer_decimals(query: &Query, inputs: &[InputColumn]) -> NamedTypes {
    let mut aliases = Aliases::collect(query);
    // These leave a name unambiguous.
    aliases.definitions.retain(|(_, value)| !can_replace_decimal(value));
    NamedTypes::infer(DECIMAL_TYPES, aliases, inputs)
}

/// `query` with its arithmetic on decimals done as the source would do it.
pub fn rewrite_operations(decimals: &NamedTypes, dialect: &dyn Dialect, query: &Query) -> Result<Query> {
    decimals.rewrite_query(query, |division_decimals, query| {
        let ControlFlow::Continue(()) =
            query.visit(&mut OperationRewriter { dialect, decimals, division_decimals, marks: Vec::new() });
        Ok(())
    })
}

struct OperationRewriter<'a> {
    dialect: &'a dyn Dialect,
    decimals: &'a NamedTypes,
    /// Like `decimals`, for divisions. Only those have another result for integers, and so refuse an ambiguous name.
    division_decimals: &'a NamedTypes,
    /// For each enclosing node, whether it is rewritten. Once its operands are, they no longer show that.
    marks: Vec<bool>,
}

impl VisitorMut for OperationRewriter<'_> {
    type Break = Infallible;

    fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Infallible> {
        self.marks.push(match &*node {
            Expr::BinaryOp { op: BinaryOperator::Divide, .. } => self.division_decimals.is_decimal(node),
            Expr::BinaryOp { .. } | Expr::Function(_) => self.decimals.is_decimal(node),
            _ => false,
        });
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Infallible> {
        if self.marks.pop() == Some(true) {
            self.dialect.rewrite_decimal_operation(node);
        }
        ControlFlow::Continue(())
    }
}

/// Whether `value` is cast to a float, or is a constant that is cast to a decimal.
fn can_replace_decimal(value: &Expr) -> bool {
    let Expr::Cast { expr, data_type, .. } = strip_parentheses(value) else { return false };
    match data_type {
        DataType::Numeric(_) | DataType::Decimal(_) => get_literal(expr).is_some(),
        _ => matches!(data_type, DataType::Real | DataType::Float(_) | DataType::Double(_)),
    }
}
