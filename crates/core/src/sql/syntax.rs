//! Accessors for the syntax tree of a user's expression.

use sqlparser::ast::{
    BinaryOperator, DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, InTarget,
    Value as Literal,
};

/// Functions that return one of their arguments, in any of the warehouses.
const SELECTING_FUNCTIONS: &[&str] = &["coalesce", "greatest", "ifnull", "isnull", "least", "max", "min", "nullif"];

/// The operands that one node compares with each other.
pub struct Comparison<'a> {
    pub operands: Vec<&'a mut Expr>,
    /// It compares by order, and not only for equality.
    pub is_ordered: bool,
    /// It is a function that returns one of the operands.
    pub returns_operand: bool,
}

pub fn find_comparison(node: &mut Expr) -> Option<Comparison<'_>> {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let function = get_function_name(node);
    let (operands, is_ordered) = match node {
        Expr::BinaryOp { left, op: Eq | NotEq, right }
        | Expr::IsDistinctFrom(left, right)
        | Expr::IsNotDistinctFrom(left, right) => (vec![&mut **left, &mut **right], false),
        Expr::BinaryOp { left, op: Lt | LtEq | Gt | GtEq, right } => (vec![&mut **left, &mut **right], true),
        Expr::Between { expr, low, high, .. } => (vec![&mut **expr, &mut **low, &mut **high], true),
        Expr::In { expr, target: InTarget::List(list), .. } => {
            (std::iter::once(&mut **expr).chain(list).collect(), false)
        }
        Expr::Case { operand: Some(operand), conditions, .. } => {
            let cases = conditions.iter_mut().map(|case| &mut case.condition);
            (std::iter::once(&mut **operand).chain(cases).collect(), false)
        }
        Expr::Function(_) => match function.as_deref()? {
            "nullif" => (get_arguments_mut(node), false),
            "greatest" | "least" | "max" | "min" => (get_arguments_mut(node), true),
            _ => return None,
        },
        _ => return None,
    };
    Some(Comparison { operands, is_ordered, returns_operand: function.is_some() })
}

pub fn is_arithmetic(operator: &BinaryOperator) -> bool {
    use BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus};
    matches!(operator, Plus | Minus | Multiply | Divide | Modulo)
}

/// In lower case, without a schema.
pub fn get_function_name(node: &Expr) -> Option<String> {
    let Expr::Function(call) = node else { return None };
    Some(call.name.0.last()?.as_ident()?.value.to_lowercase())
}

pub fn get_arguments(node: &Expr) -> Vec<&Expr> {
    let Expr::Function(call) = node else { return Vec::new() };
    let FunctionArguments::List(list) = &call.args else { return Vec::new() };
    let arguments = list.args.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    });
    arguments.collect()
}

pub fn get_arguments_mut(node: &mut Expr) -> Vec<&mut Expr> {
    let Expr::Function(call) = node else { return Vec::new() };
    let FunctionArguments::List(list) = &mut call.args else { return Vec::new() };
    let arguments = list.args.iter_mut().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    });
    arguments.collect()
}

pub fn has_distinct_arguments(node: &Expr) -> bool {
    let Expr::Function(call) = node else { return false };
    matches!(&call.args, FunctionArguments::List(list) if list.duplicate_treatment == Some(DuplicateTreatment::Distinct))
}

/// The nodes whose value `node` can return unchanged: the branches of a `CASE` or `coalesce`, or else `node` itself.
pub fn list_results(node: &Expr) -> Vec<&Expr> {
    let branches = match (node, get_function_name(node).as_deref()) {
        (Expr::Nested(inner), _) => vec![&**inner],
        (Expr::Case { conditions, else_result, .. }, _) => {
            conditions.iter().map(|case| &case.result).chain(else_result.as_deref()).collect()
        }
        (_, Some("if" | "iif")) => get_arguments(node).into_iter().skip(1).collect(),
        (_, Some(name)) if SELECTING_FUNCTIONS.contains(&name) => get_arguments(node),
        _ => return vec![node],
    };
    branches.into_iter().flat_map(list_results).collect()
}

pub fn get_string_literal(node: &Expr) -> Option<String> {
    match node {
        Expr::Value(literal) => literal.clone().into_string(),
        Expr::Nested(inner) => get_string_literal(inner),
        _ => None,
    }
}

pub fn build_string_literal(text: impl Into<String>) -> Expr {
    Expr::value(Literal::SingleQuotedString(text.into()))
}

/// A node that prints as `sql`, which must need no parentheses around it.
pub fn build_raw_sql(sql: impl Into<String>) -> Expr {
    Expr::Identifier(Ident::new(sql))
}
