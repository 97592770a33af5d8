//! Users' SQL expressions: parsed, held to construct can be kept incrementally, and with every column name resolved.

use std::ops::ControlFlow;

use lazy_regex::regex_is_match;
use nightload_core::sql::{Dialect, syntax};
use nightload_core::{Error, Result};
use sqlparser::ast::{
    BinaryOperator, Expr, FunctionArguments, Ident, Query, Spanned, Visit, Visitor, visit_expressions_mut,
};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::{ColumnReference, clock_literals};

const MAX_EXPRESSION_BYTES: usize = 20_000;
const MAX_EXPRESSION_DEPTH: usize = 200;

/// Functions that read a clock or the session, which not every catalog marks as such.
const VOLATILE_FUNCTIONS: &[&str] = &[
    "current_date",
    "current_setting",
    "current_time",
    "current_timestamp",
    "current_user",
    "localtime",
    "localtimestamp",
    "now",
    "session_user",
    "user",
];
/// Functions that read a clock if they are given fewer arguments than this.
const CLOCK_DEFAULT_FUNCTIONS: &[(&str, usize)] = &[
    ("age", 2),
    ("date", 1),
    ("datetime", 1),
    ("julianday", 1),
    ("strftime", 2),
    ("time", 1),
    ("timediff", 2),
    ("unixepoch", 1),
];
/// Functions whose first argument may be a bare word that names a unit or a type.
pub(super) const KEYWORD_ARGUMENT_FUNCTIONS: &[&str] =
    &["dateadd", "datediff", "datediff_big", "datename", "datepart", "datetrunc", "try_convert"];

#[derive(Debug, Clone)]
pub struct Expression {
    /// With each column written as `alias.column`.
    pub sql: String,
    /// What `sql` is printed from, before the dialect's guards are added.
    pub tree: Box<Expr>,
    pub reads: Vec<ColumnReference>,
    /// The columns that it multiplies, divides or casts to a number.
    pub numeric_reads: Vec<ColumnReference>,
    /// Nothing but one column.
    pub is_column: bool,
    /// In lower case.
    pub functions: Vec<String>,
}

/// Finds the column for a name with an optional alias, and returns it with the alias's own name.
pub type Resolve<'a> = dyn Fn(Option<&str>, &str) -> Result<(String, ColumnReference)> + 'a;

impl Expression {
    pub fn from_column(dialect: &dyn Dialect, alias: &str, reference: ColumnReference) -> Self {
        let sql = format!("{}.{}", dialect.quote_identifier(alias), dialect.quote_identifier(&reference.column.name));
        let tree = Box::new(syntax::build_raw_sql(&sql));
        Self { sql, tree, reads: vec![reference], numeric_reads: Vec::new(), is_column: true, functions: Vec::new() }
    }

    /// SQL that has been checked and guarded already.
    pub fn from_sql(sql: String, reads: Vec<ColumnReference>) -> Self {
        let tree = Box::new(syntax::build_raw_sql(&sql));
        Self { sql, tree, reads, numeric_reads: Vec::new(), is_column: false, functions: Vec::new() }
    }

    pub fn set_tree(&mut self, dialect: &dyn Dialect, tree: Expr) {
        let mut guarded = tree.clone();
        dialect.guard_expression(&mut guarded);
        self.sql = guarded.to_string();
        *self.tree = tree;
    }

    /// The first constant with a word such as 'today', and the expression without such words.
    pub fn mask_clock_literals(&self, dialect: &dyn Dialect) -> Option<(String, Self)> {
        let mut tree = Expr::clone(&self.tree);
        let constant = clock_literals::mask_clock_literals(&mut tree)?;
        let mut masked = self.clone();
        masked.set_tree(dialect, tree);
        Some((constant, masked))
    }

    pub fn parse(dialect: &dyn Dialect, text: &str, resolve: &Resolve<'_>) -> Result<Self> {
        let build_syntax_error = |cause: &dyn std::fmt::Display| {
            Error::setup(format!("this is not one {} expression: {cause}", dialect.engine()), "correct the SQL")
        };
        if text.len() > MAX_EXPRESSION_BYTES {
            return Err(build_syntax_error(&format!("it is longer than {MAX_EXPRESSION_BYTES} bytes")));
        }
        let syntax = dialect.parser();
        let mut parser = Parser::new(&*syntax)
            .with_recursion_limit(MAX_EXPRESSION_DEPTH)
            .try_with_sql(text)
            .map_err(|e| build_syntax_error(&e))?;
        let mut tree = parser.parse_expr().map_err(|error| build_syntax_error(&error))?;
        parser.expect_token(&Token::EOF).map_err(|error| build_syntax_error(&error))?;

        let mut analysis = ExpressionAnalysis::default();
        if let ControlFlow::Break(construct) = tree.visit(&mut analysis) {
            return Err(build_not_incremental_error(&construct));
        }
        let is_column = matches!(tree, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
        let mut reads = Vec::new();
        let mut numeric_reads = Vec::new();
        let resolved = visit_expressions_mut(&mut tree, |node| {
            let found = match &*node {
                Expr::Identifier(word) if analysis.words.contains(&word.span) => return ControlFlow::Continue(()),
                Expr::Identifier(column) => resolve(None, &column.value),
                Expr::CompoundIdentifier(parts) => match parts.as_slice() {
                    [alias, column] => resolve(Some(&alias.value), &column.value),
                    _ => Err(build_syntax_error(&format!("`{node}` is not a column"))),
                },
                Expr::Wildcard(_) | Expr::QualifiedWildcard(..) => {
                    Err(build_syntax_error(&format!("`{node}` is not a column")))
                }
                _ if compares_time_with_clock_literal(dialect, node, &reads) => {
                    Err(build_not_incremental_error(&format!("`{node}`")))
                }
                _ => return ControlFlow::Continue(()),
            };
            let (alias, reference) = match found {
                Ok(found) => found,
                Err(error) => return ControlFlow::Break(error),
            };
            if analysis.numbers.contains(&node.span()) {
                numeric_reads.push(reference.clone());
            }
            let column = Self::from_column(dialect, &alias, reference);
            *node = Expr::Identifier(Ident::new(column.sql));
            reads.extend(column.reads);
            ControlFlow::Continue(())
        });
        match resolved {
            ControlFlow::Break(error) => Err(error),
            ControlFlow::Continue(()) => {
                let mut guarded = tree.clone();
                dialect.guard_expression(&mut guarded);
                Ok(Self {
                    sql: guarded.to_string(),
                    tree: Box::new(tree),
                    reads,
                    numeric_reads,
                    is_column,
                    functions: analysis.functions,
                })
            }
        }
    }
}

pub fn build_not_incremental_error(construct: &str) -> Error {
    Error::setup(
        format!(
            "{construct} cannot be kept up to date from changes, since its result does not follow from one row alone"
        ),
        "use `join` for other tables and an `after` step for totals, or load a view with capture = \"full\"",
    )
}

#[derive(Default)]
struct ExpressionAnalysis {
    functions: Vec<String>,
    words: Vec<sqlparser::tokenizer::Span>,
    /// The columns that are used as numbers.
    numbers: Vec<sqlparser::tokenizer::Span>,
}

impl Visitor for ExpressionAnalysis {
    type Break = String;

    fn pre_visit_query(&mut self, _query: &Query) -> ControlFlow<String> {
        ControlFlow::Break("a subquery".to_owned())
    }

    fn pre_visit_expr(&mut self, node: &Expr) -> ControlFlow<String> {
        if clock_literals::converts_clock_literal(node) {
            return ControlFlow::Break(format!("the volatile time `{node}`"));
        }
        let numbers = list_numeric_operands(node).into_iter().flat_map(syntax::list_results);
        let columns = numbers.filter(|number| matches!(number, Expr::Identifier(_) | Expr::CompoundIdentifier(_)));
        self.numbers.extend(columns.map(Spanned::span));
        if let Expr::Function(call) = node {
            let last = call.name.0.last().and_then(|part| part.as_ident());
            let name = last.map(|name| name.value.to_lowercase()).unwrap_or_default();
            if call.over.is_some() {
                return ControlFlow::Break(format!("the window function `{name}`"));
            }
            let arguments = if let FunctionArguments::List(list) = &call.args { &list.args[..] } else { &[] };
            // With more arguments, SQLite has plain functions of these names.
            let aggregates = ["min", "max"].contains(&name.as_str()) && arguments.len() == 1;
            if aggregates || reads_clock_or_session(&name, arguments.len()) {
                return ControlFlow::Break(format!("`{name}`"));
            }
            self.words.extend(
                arguments.first().filter(|_| KEYWORD_ARGUMENT_FUNCTIONS.contains(&name.as_str())).map(Spanned::span),
            );
            self.functions.push(name);
        }
        ControlFlow::Continue(())
    }
}

/// Whether a call of the function `name`, in lower case, is volatile whatever the warehouse's catalog says.
pub(super) fn reads_clock_or_session(name: &str, argument_count: usize) -> bool {
    let lacks_time = |(known, needed_count): &(&str, usize)| *known == name && argument_count < *needed_count;
    VOLATILE_FUNCTIONS.contains(&name) || CLOCK_DEFAULT_FUNCTIONS.iter().any(lacks_time)
}

/// The operands of `node` that only a number can be.
fn list_numeric_operands(node: &Expr) -> Vec<&Expr> {
    use BinaryOperator::{Divide, Modulo, Multiply};
    let is_numeric_type =
        |name: String| regex_is_match!(r"(?i)int(eger|\d*)\b|numeric|decimal|float|double|real", &name);
    let arguments = syntax::get_arguments(node);
    match node {
        Expr::BinaryOp { left, op: Multiply | Divide | Modulo, right } => vec![left.as_ref(), right.as_ref()],
        Expr::Cast { expr, data_type, .. } if is_numeric_type(data_type.to_string()) => vec![expr.as_ref()],
        _ if arguments.len() == 1 && syntax::get_function_name(node).as_deref() == Some("to_timestamp") => arguments,
        _ => Vec::new(),
    }
}

/// Whether `node` sets a word such as 'now' beside a time column, which makes the warehouse read its clock.
fn compares_time_with_clock_literal(dialect: &dyn Dialect, node: &Expr, reads: &[ColumnReference]) -> bool {
    let has_word = match node {
        Expr::BinaryOp { left, right, .. } | Expr::Between { low: left, high: right, .. } => {
            is_clock_literal(left) || is_clock_literal(right)
        }
        Expr::Function(call) => {
            matches!(&call.args, FunctionArguments::List(list) if list.args.iter().any(is_clock_literal))
        }
        _ => false,
    };
    let mut times = reads.iter().filter(|read| read.column.ty.is_date_or_timestamp());
    has_word && times.any(|read| node.to_string().contains(&dialect.quote_identifier(&read.column.name)))
}

fn is_clock_literal(node: &impl ToString) -> bool {
    ["'now'", "'today'", "'yesterday'", "'tomorrow'"].contains(&node.to_string().to_lowercase().as_str())
}
