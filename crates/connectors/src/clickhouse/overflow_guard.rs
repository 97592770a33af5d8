//! ClickHouse lets numbers wrap around, and casts unreadable text to NULL. Users' expressions fail instead.
//!
//! Invariant: a guard never changes the value of an expression; it can only raise an error.

use std::ops::ControlFlow;

use lazy_regex::regex_is_match;
use sqlparser::ast::{
    BinaryOperator, CastKind, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, VisitMut,
    VisitorMut,
};

pub fn add_guards(expression: &mut Expr) {
    let ControlFlow::Continue(()) = expression.visit(&mut GuardInserter(Vec::new()));
}

/// For each node on the way down, the condition that it has failed. That is rendered before the node's operands get
/// their own guards, or else the text would double at each level.
struct GuardInserter(Vec<Option<String>>);

impl VisitorMut for GuardInserter {
    type Break = std::convert::Infallible;

    fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Self::Break> {
        // Some functions take only constants, and a guard is none. Columns are quoted by now.
        self.0.push(render_failure_condition(node).filter(|condition| condition.contains('`')));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Self::Break> {
        if let Some(condition) = self.0.pop().flatten() {
            let cause = "a value in select or where overflows its type, or cannot be cast; CAST it to a type that fits";
            let guarded = format!("if(throwIf(ifNull({condition}, 0), '{cause}'), NULL, {node})");
            *node = Expr::Identifier(Ident::new(guarded));
        }
        ControlFlow::Continue(())
    }
}

fn render_failure_condition(node: &Expr) -> Option<String> {
    // NULL for any value that is not a number, such as a date.
    let approximate = |value: &Expr| format!("toFloat64OrNull(toString({value}))");
    // Rounding stays below this margin, and wrapping around exceeds it.
    let render_deviates = |estimate: String, magnitude: String| {
        format!("abs({} - {estimate}) > 1 + 1e-6 * ({magnitude})", approximate(node))
    };
    let render_conversion_failure = |input: &Expr| {
        let wraps = render_deviates(approximate(input), format!("abs({})", approximate(input)));
        format!("isNotNull({input}) AND isNull({node}) OR {wraps}")
    };
    match node {
        // Each of these gives the same result as its operator, and so fails exactly when that does.
        Expr::Function(function) if let Some(operation) = convert_to_operator(function) => {
            render_failure_condition(&operation)
        }
        Expr::BinaryOp { left, op: op @ (BinaryOperator::Plus | BinaryOperator::Minus), right } => {
            let (left, right) = (approximate(left), approximate(right));
            Some(render_deviates(format!("({left} {op} {right})"), format!("abs({left}) + abs({right})")))
        }
        Expr::BinaryOp { left, op: op @ (BinaryOperator::Multiply | BinaryOperator::Divide), right } => {
            let estimate = format!("({} {op} {})", approximate(left), approximate(right));
            Some(render_deviates(estimate.clone(), format!("abs{estimate}")))
        }
        Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr, .. } => Some(render_conversion_failure(expr)),
        Expr::Function(function) if is_numeric_conversion(function) => {
            list_arguments(function).first().map(|argument| render_conversion_failure(argument))
        }
        _ => None,
    }
}

fn is_numeric_conversion(function: &Function) -> bool {
    regex_is_match!(r"^to(U?Int|Float|Decimal)\d+$", &function.name.to_string())
}

fn convert_to_operator(function: &Function) -> Option<Expr> {
    let op = match function.name.to_string().as_str() {
        "plus" => BinaryOperator::Plus,
        "minus" => BinaryOperator::Minus,
        "multiply" => BinaryOperator::Multiply,
        "divide" => BinaryOperator::Divide,
        _ => return None,
    };
    let [left, right] = list_arguments(function)[..] else { return None };
    let parenthesize = |operand: &Expr| Box::new(Expr::Nested(Box::new(operand.clone())));
    Some(Expr::BinaryOp { left: parenthesize(left), op, right: parenthesize(right) })
}

fn list_arguments(function: &Function) -> Vec<&Expr> {
    let FunctionArguments::List(list) = &function.args else { return Vec::new() };
    let expressions = list.args.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => Some(expression),
        _ => None,
    });
    expressions.collect()
}
