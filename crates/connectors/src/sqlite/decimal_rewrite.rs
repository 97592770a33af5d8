//! Rewrites users' expressions to compute with the functions of `decimal` and `decimal_sum`.
//!
//! Invariant: inside a rewritten expression a decimal is text, and only those functions compute with or compare it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use lazy_regex::regex_captures;
use nightload_core::model::Type;
use nightload_core::sql::syntax::build_raw_sql;
use nightload_core::sql::{DecimalColumn, syntax};
use sqlparser::ast::{
    BinaryOperator, CeilFloorKind, Expr, Ident, UnaryOperator, Value as Literal, visit_expressions,
    visit_expressions_mut,
};

use super::decimal::{DECIMAL, TO_NUMBER};
use super::decimal_sum::{AVERAGE, SUM};

/// SQL for the number `{0}` as a narrow decimal column stores it, or else as text without trailing zeros.
pub fn format_comparison_key() -> String {
    format!("{TO_NUMBER}({DECIMAL}('normalize', {{0}}, 0), 0)")
}

/// How far the value of a rewritten node is from the source's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precision {
    Exact,
    /// It is a computed column's value, and keeps all of its digits so that it still equals that column.
    RoundedInput,
    /// It is a quotient, or was computed from a rounded value, so its digits beyond a float's have no meaning.
    RoundedResult,
}

/// The precision of each rewritten node, by its SQL.
#[derive(Default)]
struct Precisions(HashMap<String, Precision>);

impl Precisions {
    /// The worst precision among the rewritten nodes in `tree`.
    fn find_worst(&self, tree: &Expr) -> Precision {
        let mut worst = Precision::Exact;
        let ControlFlow::<Infallible>::Continue(()) = visit_expressions(tree, |node| {
            if let Expr::Identifier(sql) = node {
                worst = self.0.get(&sql.value).map_or(worst, |precision| worst.max(*precision));
            }
            ControlFlow::Continue(())
        });
        worst
    }

    /// The precision of `node`, whose operands are rewritten already.
    fn infer_result(&self, node: &Expr, columns: &HashMap<&str, DecimalColumn>) -> Precision {
        let operand_precision = self.find_worst(node);
        match (node, syntax::get_function_name(node).as_deref()) {
            (Expr::Identifier(sql), _) if columns.get(sql.value.as_str()) == Some(&DecimalColumn::Computed) => {
                Precision::RoundedInput
            }
            (Expr::BinaryOp { op: BinaryOperator::Divide, .. }, _) | (_, Some("avg")) => Precision::RoundedResult,
            (Expr::BinaryOp { .. }, _) | (_, Some("sum")) if operand_precision != Precision::Exact => {
                Precision::RoundedResult
            }
            _ => operand_precision,
        }
    }

    fn wrap_as_number(&self, node: &mut Expr) {
        if is_decimal(node) {
            let is_rounded = self.find_worst(node) == Precision::RoundedResult;
            *node = build_raw_sql(format!("{TO_NUMBER}({node}, {})", u8::from(is_rounded)));
        }
    }
}

/// Makes `tree` compute exactly with the `columns` that are decimals in the source, which are given by their SQL.
pub fn rewrite_decimals(tree: &mut Expr, columns: &HashMap<&str, DecimalColumn>) {
    if columns.is_empty() {
        return;
    }
    let mut precisions = Precisions::default();
    let ControlFlow::<Infallible>::Continue(()) = visit_expressions_mut(tree, |node| {
        if let Some(call) = format_operation(node, columns) {
            precisions.0.insert(call.clone(), precisions.infer_result(node, columns));
            *node = build_raw_sql(call);
        } else if let Some(comparison) = syntax::find_comparison(node) {
            if comparison.operands.iter().any(|side| is_decimal(side)) {
                for side in comparison.operands {
                    *side = build_raw_sql(format!("{} COLLATE {DECIMAL}", format_call("read", side, "0")));
                }
            }
        } else if !is_decimal(node) && syntax::get_function_name(node).is_some_and(|name| !name.starts_with("concat")) {
            syntax::get_arguments_mut(node).into_iter().for_each(|argument| precisions.wrap_as_number(argument));
        }
        ControlFlow::Continue(())
    });
    precisions.wrap_as_number(tree);
}

/// Makes `node`, an operator or a `sum` or `avg` whose operands are numbers, return the number nearest to its exact result.
pub fn rewrite_operation(node: &mut Expr) {
    let call = match &*node {
        Expr::BinaryOp { left, op, right } => Some(format_call(&op.to_string(), left, &format_operand(right))),
        total => format_total(total),
    };
    if let Some(call) = call {
        *node = build_raw_sql(format!("({TO_NUMBER}({call}, 1) + 0)"));
    }
}

/// The exact counterpart of `node`, with its filter and window; `None` unless it calls `sum` or `avg`.
fn format_total(node: &Expr) -> Option<String> {
    let function = match syntax::get_function_name(node)?.as_str() {
        "sum" => SUM,
        "avg" => AVERAGE,
        _ => return None,
    };
    let mut total = node.clone();
    if syntax::has_distinct_arguments(node) {
        for argument in syntax::get_arguments_mut(&mut total) {
            *argument = build_raw_sql(format_call("normalize", argument, "0"));
        }
    }
    let Expr::Function(call) = &mut total else { return None };
    call.name = Ident::new(function).into();
    Some(total.to_string())
}

fn is_decimal(node: &Expr) -> bool {
    let is_call = |result: &Expr| matches!(result, Expr::Identifier(sql) if sql.value.starts_with(DECIMAL));
    syntax::list_results(node).into_iter().any(is_call)
}

/// A numeric constant is passed as text, since SQLite would read it as a float.
fn format_operand(node: &Expr) -> String {
    let is_number = |node: &Expr| matches!(node, Expr::Value(literal) if matches!(literal.value, Literal::Number(..)));
    match node {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if is_number(expr) => format!("'-{expr}'"),
        _ if is_number(node) => format!("'{node}'"),
        _ => node.to_string(),
    }
}

fn format_call(operation: &str, left: &Expr, right: &str) -> String {
    format!("{DECIMAL}('{operation}', {}, {right})", format_operand(left))
}

/// The call that replaces `node`, if that reads or computes a decimal.
fn format_operation(node: &Expr, columns: &HashMap<&str, DecimalColumn>) -> Option<String> {
    Some(match node {
        // The scale restores the zeros that a stored number has lost.
        Expr::Identifier(column) => match columns.get(column.value.as_str())? {
            DecimalColumn::Copied(Type::Decimal(Some((_, scale)))) => format_call("round", node, &scale.to_string()),
            DecimalColumn::Computed => format_call("read_rounded", node, "0"),
            DecimalColumn::Copied(_) => format_call("read", node, "0"),
        },
        Expr::BinaryOp { left, op, right } if syntax::is_arithmetic(op) && (is_decimal(left) || is_decimal(right)) => {
            format_call(&op.to_string(), left, &format_operand(right))
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if is_decimal(expr) => format_call("*", expr, "-1"),
        Expr::UnaryOp { op: UnaryOperator::Plus, expr } if is_decimal(expr) => format_call("read", expr, "0"),
        Expr::Floor { expr, field: CeilFloorKind::DateTimeField(_) } if is_decimal(expr) => {
            format_call("floor", expr, "0")
        }
        Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(_) } if is_decimal(expr) => {
            format_call("ceil", expr, "0")
        }
        Expr::Cast { expr, data_type, .. } if is_decimal(expr) => {
            let type_name = data_type.to_string();
            let (_, precision, scale) =
                regex_captures!(r"(?i)^(?:numeric|decimal)(?:\((\d+)(?:, ?(\d+))?\))?$", &type_name)?;
            let operation = if precision.is_empty() { "read" } else { "round" };
            format_call(operation, expr, if scale.is_empty() { "0" } else { scale })
        }
        _ => match (syntax::get_function_name(node)?.as_str(), syntax::get_arguments(node).as_slice()) {
            (name @ ("abs" | "ceil" | "ceiling" | "floor" | "round" | "sign" | "trunc"), [value])
                if is_decimal(value) =>
            {
                format_call(name, value, "0")
            }
            ("avg" | "sum", [value]) if is_decimal(value) => format_total(node)?,
            ("round", [value, scale]) if is_decimal(value) => format_call("round", value, &format_operand(scale)),
            ("mod", [left, right]) if is_decimal(left) || is_decimal(right) => {
                format_call("%", left, &format_operand(right))
            }
            _ => return None,
        },
    })
}
