//! String constants, such as 'today 00:00', that make a warehouse read its clock or its time zone.

use std::ops::ControlFlow;

use lazy_regex::{Lazy, Regex, lazy_regex, regex_is_match};
use nightload_core::sql::syntax;
use nightload_core::sql::syntax::{build_string_literal, get_string_literal};
use sqlparser::ast::{BinaryOperator, Expr, visit_expressions_mut};

static CLOCK_WORD: Lazy<Regex> = lazy_regex!(r"(?i)(^|[^a-z])(now|today|tomorrow|yesterday)($|[^a-z])");

const SQLITE_TIME_FUNCTIONS: &[&str] = &["date", "datetime", "julianday", "strftime", "time", "timediff", "unixepoch"];

/// Whether `node` converts such a constant to a time when it is evaluated.
pub fn converts_clock_literal(node: &Expr) -> bool {
    match node {
        Expr::Cast { expr, data_type, .. } => {
            regex_is_match!("(?i)date|time|range", &data_type.to_string()) && returns_clock_word(expr)
        }
        Expr::TypedString(typed) => typed.value.clone().into_string().is_some_and(|text| CLOCK_WORD.is_match(&text)),
        _ => {
            let name = syntax::get_function_name(node).unwrap_or_default();
            if !SQLITE_TIME_FUNCTIONS.contains(&name.as_str()) {
                return false;
            }
            // The first argument of `strftime` is a format.
            let arguments = syntax::get_arguments(node).into_iter().skip(usize::from(name == "strftime"));
            arguments.enumerate().any(|(index, argument)| {
                let modifier = get_string_literal(argument).unwrap_or_default().to_lowercase();
                let reads_zone = modifier == "localtime" || modifier == "utc";
                reads_zone || index == 0 && modifier.starts_with("subsec") || returns_clock_word(argument)
            })
        }
    }
}

fn returns_clock_word(node: &Expr) -> bool {
    syntax::list_results(node).into_iter().any(|result| match result {
        Expr::Cast { expr, .. } => returns_clock_word(expr),
        Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } => {
            returns_clock_word(left) || returns_clock_word(right)
        }
        _ => get_string_literal(result).is_some_and(|text| CLOCK_WORD.is_match(&text)),
    })
}

/// Replaces each such word in the constants of `tree` by one that is no time, and returns the first such constant.
/// If the warehouse then refuses the expression, it has read that constant as a time.
pub fn mask_clock_literals(tree: &mut Expr) -> Option<String> {
    let mut first = None;
    let ControlFlow::<std::convert::Infallible>::Continue(()) = visit_expressions_mut(tree, |node| {
        if let Some(text) = get_string_literal(node).filter(|text| CLOCK_WORD.is_match(text)) {
            *node = build_string_literal(CLOCK_WORD.replace_all(&text, "${1}masked${3}"));
            first.get_or_insert(text);
        }
        ControlFlow::Continue(())
    });
    first
}
