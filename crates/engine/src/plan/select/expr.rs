//! Builds and inspects expressions whose names are resolved.
//!
//! Invariant: a resolved column and a SQL template are each a placeholder node, which a user's query cannot contain.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use lazy_regex::regex_replace_all;
use nightload_core::sql::syntax::build_raw_sql;
use sqlparser::ast::helpers::attached_token::AttachedToken;
use sqlparser::ast::{
    BinaryOperator, CaseWhen, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArgumentList, FunctionArguments, Ident, Value, VisitMut, VisitorMut, WindowSpec, WindowType,
    visit_expressions, visit_expressions_mut,
};

/// The index of the constant column that every hidden block has.
pub const MARKER_INDEX: usize = usize::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ColumnId {
    /// Identifies a scan.
    pub alias: usize,
    /// Among the columns of the scanned node.
    pub index: usize,
}

/// Expressions by the `get_identity` of those that they replace.
pub type Substitutions = HashMap<String, Expr>;

pub fn build_column(alias: usize, index: usize) -> Expr {
    Expr::value(Value::Placeholder(format!("#{alias}.{index}")))
}

impl From<ColumnId> for Expr {
    fn from(column: ColumnId) -> Self {
        build_column(column.alias, column.index)
    }
}

/// `sql` in the warehouse's dialect, in which `{0}`, `{1}` and so on stand for `arguments`. It is not parenthesised.
pub fn build_template(sql: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    Expr::Tuple([Expr::value(Value::Placeholder(format!("!{sql}")))].into_iter().chain(arguments).collect())
}

pub fn build_integer(number: i64) -> Expr {
    Expr::value(Value::Number(number.to_string(), false))
}

pub fn build_call(name: &str, arguments: impl IntoIterator<Item = Expr>, window: Option<WindowSpec>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(Function {
        name: Ident::new(name).into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        within_group: Vec::new(),
        filter: None,
        null_treatment: None,
        over: window.map(WindowType::WindowSpec),
    })
}

pub fn build_if_else(condition: Expr, result: Expr, otherwise: Expr) -> Expr {
    Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: vec![CaseWhen { condition, result }],
        else_result: Some(Box::new(otherwise)),
    }
}

pub fn build_is_null(value: &Expr) -> Expr {
    Expr::IsNull(Box::new(parenthesize(value.clone())))
}

pub fn build_binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(parenthesize(left)), op, right: Box::new(parenthesize(right)) }
}

pub fn build_equality(left: Expr, right: Expr, is_null_safe: bool) -> Expr {
    if is_null_safe {
        return Expr::IsNotDistinctFrom(Box::new(parenthesize(left)), Box::new(parenthesize(right)));
    }
    build_binary(left, BinaryOperator::Eq, right)
}

pub fn parenthesize(expr: Expr) -> Expr {
    match expr {
        Expr::Value(_) | Expr::Nested(_) | Expr::Function(_) | Expr::Case { .. } => expr,
        _ => Expr::Nested(Box::new(expr)),
    }
}

pub fn strip_parentheses(expr: &Expr) -> &Expr {
    if let Expr::Nested(inner) = expr { strip_parentheses(inner) } else { expr }
}

fn get_placeholder(expr: &Expr) -> Option<&str> {
    let Expr::Value(literal) = expr else { return None };
    if let Value::Placeholder(text) = &literal.value { Some(text) } else { None }
}

fn decode_column(expr: &Expr) -> Option<ColumnId> {
    let (alias, index) = get_placeholder(expr)?.strip_prefix('#')?.split_once('.')?;
    Some(ColumnId { alias: alias.parse().ok()?, index: index.parse().ok()? })
}

/// `None` unless `expr` is nothing but a column.
pub fn get_column(expr: &Expr) -> Option<ColumnId> {
    decode_column(strip_parentheses(expr))
}

/// Replaces `node`, if it is a template, by its SQL. `print` gives that of an argument.
pub fn expand_template(node: &mut Expr, print: impl Fn(&Expr) -> String) {
    let Some((sql, arguments)) = get_template(node) else { return };
    let arguments: Vec<_> = arguments.iter().map(|argument| print(&parenthesize(argument.clone()))).collect();
    let filled = regex_replace_all!(r"\{(\d+)\}", sql, |whole: &str, index: &str| {
        let argument = index.parse().ok().and_then(|index: usize| arguments.get(index));
        argument.map_or(whole, String::as_str).to_owned()
    });
    *node = build_raw_sql(filled.into_owned());
}

/// `None` unless `expr` is a row such as `(a, b)`.
pub fn get_row_elements(expr: &Expr) -> Option<&[Expr]> {
    match strip_parentheses(expr) {
        row @ Expr::Tuple(elements) if get_template(row).is_none() => Some(elements),
        _ => None,
    }
}

fn get_template(expr: &Expr) -> Option<(&str, &[Expr])> {
    let Expr::Tuple(items) = expr else { return None };
    let (first, arguments) = items.split_first()?;
    Some((get_placeholder(first)?.strip_prefix('!')?, arguments))
}

/// `None` unless `expr` is a constant other than NULL.
pub fn get_literal(expr: &Expr) -> Option<&Value> {
    let Expr::Value(literal) = strip_parentheses(expr) else { return None };
    Some(&literal.value).filter(|value| !matches!(value, Value::Null | Value::Placeholder(_)))
}

/// `sql` is a NULL of some type.
pub fn build_typed_null(sql: &str) -> Expr {
    build_template(sql, [Expr::value(Value::Null)])
}

/// Also true for a result of `build_typed_null`.
pub fn is_null_literal(expr: &Expr) -> bool {
    match strip_parentheses(expr) {
        Expr::Value(literal) => literal.value == Value::Null,
        other => {
            matches!(get_template(other), Some((sql, [argument])) if !sql.contains("{0}") && is_null_literal(argument))
        }
    }
}

pub fn get_integer(expr: &Expr) -> Option<i64> {
    if let Value::Number(digits, _) = get_literal(expr)? { digits.parse().ok() } else { None }
}

/// The two sides, and whether NULL equals NULL.
pub fn get_equality(expr: &Expr) -> Option<([&Expr; 2], bool)> {
    match strip_parentheses(expr) {
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => Some(([left, right], false)),
        Expr::IsNotDistinctFrom(left, right) => Some(([left, right], true)),
        _ => None,
    }
}

/// The nodes of `roots` that meet `predicate`, each once.
pub fn find_nodes<'e>(roots: impl IntoIterator<Item = &'e Expr>, predicate: impl Fn(&Expr) -> bool) -> Vec<Expr> {
    let mut nodes = Vec::new();
    for root in roots {
        let ControlFlow::<Infallible>::Continue(()) = visit_expressions(root, |node| {
            if predicate(node) {
                nodes.push(node.clone());
            }
            ControlFlow::Continue(())
        });
    }
    remove_duplicates(nodes)
}

pub fn list_columns<'e>(roots: impl IntoIterator<Item = &'e Expr>) -> Vec<ColumnId> {
    find_nodes(roots, |node| decode_column(node).is_some()).iter().filter_map(decode_column).collect()
}

pub fn get_window(node: &Expr) -> Option<&WindowSpec> {
    let Expr::Function(call) = node else { return None };
    if let Some(WindowType::WindowSpec(window)) = &call.over { Some(window) } else { None }
}

pub fn get_window_mut(node: &mut Expr) -> Option<&mut WindowSpec> {
    let Expr::Function(call) = node else { return None };
    if let Some(WindowType::WindowSpec(window)) = &mut call.over { Some(window) } else { None }
}

pub fn list_sort_keys(call: &mut Function) -> Vec<&mut Expr> {
    let mut keys: Vec<_> = call.within_group.iter_mut().collect();
    if let Some(WindowType::WindowSpec(window)) = &mut call.over {
        keys.extend(&mut window.order_by);
    }
    if let FunctionArguments::List(list) = &mut call.args {
        for clause in &mut list.clauses {
            if let FunctionArgumentClause::OrderBy(order) = clause {
                keys.extend(order);
            }
        }
    }
    keys.into_iter().map(|key| &mut key.expr).collect()
}

pub fn is_constant(expr: &Expr) -> bool {
    list_columns([expr]).is_empty()
}

/// Calls `edit` on each node, after the nodes below it.
pub fn edit_nodes(root: &mut impl VisitMut, mut edit: impl FnMut(&mut Expr)) {
    let ControlFlow::<Infallible>::Continue(()) = visit_expressions_mut(root, |node| {
        edit(node);
        ControlFlow::Continue(())
    });
}

pub fn replace_columns(root: &mut Expr, mut replace: impl FnMut(ColumnId) -> Option<Expr>) {
    edit_nodes(root, |node| {
        if let Some(replacement) = decode_column(node).and_then(&mut replace) {
            *node = replacement;
        }
    });
}

/// A text that is the same for two spellings of one expression.
pub fn get_identity(expr: &Expr) -> String {
    let mut expr = strip_parentheses(expr).clone();
    edit_nodes(&mut expr, |node| match node {
        Expr::Function(call) => call.name = Ident::new(call.name.to_string().to_lowercase()).into(),
        Expr::Nested(inner) if matches!(**inner, Expr::Value(_) | Expr::Nested(_)) => *node = Expr::clone(inner),
        _ => {}
    });
    expr.to_string()
}

pub fn remove_duplicates(expressions: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
    let mut seen = std::collections::HashSet::new();
    expressions.into_iter().filter(|expr| seen.insert(get_identity(expr))).collect()
}

/// Maps each of `originals` that is not a constant to its element of `replacements`.
pub fn build_substitutions(originals: &[Expr], replacements: impl IntoIterator<Item = Expr>) -> Substitutions {
    let pairs = originals.iter().zip(replacements);
    let is_replaced = |original: &Expr| !is_constant(original) || matches!(original, Expr::Function(_));
    pairs.filter(|(original, _)| is_replaced(original)).map(|(original, new)| (get_identity(original), new)).collect()
}

/// Replaces the outermost nodes that `substitutions` has.
pub fn substitute<'e>(roots: impl IntoIterator<Item = &'e mut Expr>, substitutions: &Substitutions) {
    struct Substituter<'a>(&'a Substitutions);

    impl VisitorMut for Substituter<'_> {
        type Break = Infallible;

        fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Infallible> {
            if let Some(replacement) = self.0.get(&get_identity(node)) {
                *node = parenthesize(replacement.clone());
            }
            ControlFlow::Continue(())
        }
    }

    for root in roots {
        let ControlFlow::Continue(()) = root.visit(&mut Substituter(substitutions));
    }
}

fn flatten(expr: &Expr, operator: &BinaryOperator) -> Vec<Expr> {
    match strip_parentheses(expr) {
        Expr::BinaryOp { left, op, right } if op == operator => [flatten(left, op), flatten(right, op)].concat(),
        other => vec![other.clone()],
    }
}

/// The conditions that AND combines in `condition`.
pub fn split_conjuncts(condition: &Expr) -> Vec<Expr> {
    let mut conjuncts = flatten(condition, &BinaryOperator::And);
    conjuncts.retain(|conjunct| get_literal(conjunct) != Some(&Value::Boolean(true)));
    conjuncts
}

/// Adds each equality that all alternatives of an OR have, so that it can join two scans.
pub fn add_implied_equalities(conditions: &mut Vec<Expr>) {
    for condition in conditions.clone() {
        let alternatives: Vec<_> = flatten(&condition, &BinaryOperator::Or).iter().map(split_conjuncts).collect();
        let [first, others @ ..] = alternatives.as_slice() else { continue };
        let is_in_all = |candidate: &&Expr| {
            let identity = get_identity(candidate);
            others.iter().all(|conjuncts| conjuncts.iter().any(|conjunct| get_identity(conjunct) == identity))
        };
        conditions.extend(first.iter().filter(|conjunct| get_equality(conjunct).is_some()).filter(is_in_all).cloned());
    }
    *conditions = remove_duplicates(std::mem::take(conditions));
}
