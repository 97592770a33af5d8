//! Parses the text of a `query`, and lists the tables and functions that it names.
//!
//! Invariant: a parsed query is one read-only SELECT within the limits below, so later passes can recurse on its tree.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::ControlFlow;

use lazy_regex::regex_captures;
use nightload_core::sql::{Dialect, FunctionKind, syntax};
use nightload_core::{Error, Result};
use sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, Query, Select, SetExpr, Spanned,
    Statement, TableFactor, Value, ValueWithSpan, Visit, Visitor,
};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::clock_literals::converts_clock_literal;
use super::expression::reads_clock_or_session;
use super::source_calls::replace_source_calls;
use crate::config::{ConfigLocation, Package};

const MAX_QUERY_BYTES: usize = 200_000;
const MAX_TOKEN_COUNT: usize = 20_000;
const MAX_EXPRESSION_DEPTH: usize = 200;
const MAX_QUERY_DEPTH: usize = 32;
/// Of SELECTs, and also of the tables in FROM clauses.
const MAX_RELATION_COUNT: usize = 200;
const SPLIT_REMEDY: &str = "split the query into several tables, and read them with ref('TARGET')";
const VOLATILE_REMEDY: &str = "compute it in a view over the table, or join a source table that holds the value";

#[derive(Debug)]
pub struct QueryText {
    pub query: Box<Query>,
    /// Each function that is called, table functions included, in lower case and with its line.
    pub functions: Vec<(String, u64)>,
    /// Each table in a FROM clause that is not a common table expression, as it is written and with its line.
    pub source_tables: TableReferences,
}

type TableReferences = Vec<(String, u64)>;

/// An error, and its line in the query or 0.
type LineError = Box<(u64, Error)>;

fn build_error(line: u64, cause: impl Display, remedy: &str) -> LineError {
    Box::new((line, Error::setup(cause, remedy)))
}

fn build_limit_error(line: u64, limit: usize, unit: &str) -> LineError {
    build_error(line, format!("the query has more than {limit} {unit}"), SPLIT_REMEDY)
}

fn build_volatile_error(line: u64, construct: impl Display) -> LineError {
    let cause = format!("`{construct}` is volatile: its result can change without a change in the source");
    build_error(line, cause, VOLATILE_REMEDY)
}

impl QueryText {
    pub fn parse(dialect: &dyn Dialect, location: ConfigLocation<'_>, text: &str) -> Result<Self> {
        let locate = |error: LineError| location.add_query_location(error.0, error.1);
        let query = parse_select(dialect, text).map_err(locate)?;
        let mut analysis = QueryAnalysis { infers_recursion: dialect.infers_recursion(), ..QueryAnalysis::default() };
        if let ControlFlow::Break(error) = query.visit(&mut analysis) {
            // Dropping recurses, which a tree past the limits could overflow the stack with.
            std::mem::forget(query);
            return Err(locate(error));
        }
        Ok(Self { query, functions: analysis.functions, source_tables: analysis.source_tables })
    }

    /// `kinds` is the warehouse's classification of `functions`.
    pub fn require_deterministic(
        &self,
        kinds: &HashMap<String, FunctionKind>,
        location: ConfigLocation<'_>,
    ) -> Result<()> {
        match self.functions.iter().find(|(name, _)| kinds.get(name) == Some(&FunctionKind::Volatile)) {
            Some((name, line)) => Err(location.add_query_location(*line, build_volatile_error(*line, name).1)),
            None => Ok(()),
        }
    }
}

/// For each `[[table]]` with a query, its index and `QueryText::source_tables`.
pub fn list_query_sources(package: &Package, dialect: &dyn Dialect) -> Vec<(usize, Result<TableReferences>)> {
    let tables = package.tables.iter().enumerate();
    let queries = tables.filter_map(|(index, table)| Some((index, table.get_ref().query.as_ref()?)));
    let list_sources = |index, text| Ok(QueryText::parse(dialect, package.locate_table(index), text)?.source_tables);
    queries.map(|(index, text)| (index, list_sources(index, text.as_str()))).collect()
}

/// The target that `factor` names, if it is a well-formed `ref('TARGET')`.
pub fn get_ref_name(factor: &TableFactor) -> Option<String> {
    let TableFactor::Table { name, args: Some(call), .. } = factor else { return None };
    match call.args.as_slice() {
        _ if !is_ref(name) => None,
        [FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Identifier(target)))] => {
            target.quote_style.map(|_| target.value.clone())
        }
        [FunctionArg::Unnamed(FunctionArgExpr::Expr(target))] => syntax::get_string_literal(target),
        _ => None,
    }
}

fn is_ref(name: &ObjectName) -> bool {
    name.to_string().eq_ignore_ascii_case("ref")
}

fn parse_select(dialect: &dyn Dialect, text: &str) -> Result<Box<Query>, LineError> {
    let build_syntax_error = |line, cause: &str| {
        let remedy = match text.chars().find(|c| c.is_whitespace() && !c.is_ascii()) {
            Some(space) => {
                format!("correct the SQL, and replace the character U+{:04X} with a space", u32::from(space))
            }
            None => "correct the SQL; if the warehouse accepts it, write that part in another way".to_owned(),
        };
        build_error(line, format!("this is not one {} SELECT: {cause}", dialect.engine()), &remedy)
    };
    if text.len() > MAX_QUERY_BYTES {
        return Err(build_limit_error(0, MAX_QUERY_BYTES, "bytes"));
    }
    if text.contains('\0') {
        return Err(build_syntax_error(0, "it has a NUL character"));
    }
    let syntax = dialect.parser();
    let tokenized = Tokenizer::new(&*syntax, text.trim_start_matches('\u{feff}')).tokenize_with_location();
    let mut tokens = tokenized.map_err(|error| build_syntax_error(error.location.line, &error.message))?;
    let mut word_indexes: Vec<_> = (0..tokens.len()).collect();
    word_indexes.retain(|index| !matches!(tokens[*index].token, Token::Whitespace(_)));
    if word_indexes.len() > MAX_TOKEN_COUNT {
        return Err(build_limit_error(0, MAX_TOKEN_COUNT, "tokens"));
    }
    remove_ref_braces(&mut tokens, &word_indexes);
    replace_source_calls(&mut tokens);

    let mut parser =
        Parser::new(&*syntax).with_recursion_limit(MAX_EXPRESSION_DEPTH).with_tokens_with_locations(tokens);
    let parsed = parser.parse_query().and_then(|query| {
        while parser.consume_token(&Token::SemiColon) {}
        parser.expect_token(&Token::EOF).map(|_| query)
    });
    parsed.map_err(|error| match error {
        ParserError::RecursionLimitExceeded => build_limit_error(0, MAX_EXPRESSION_DEPTH, "levels of nesting"),
        // The library gives the position only as part of its message.
        ParserError::ParserError(message) | ParserError::TokenizerError(message) => {
            match regex_captures!(r"(?s)^(.*) at Line: (\d+), Column: \d+$", &message) {
                Some((_, cause, line)) => build_syntax_error(line.parse().unwrap_or(0), cause),
                None => build_syntax_error(0, &message),
            }
        }
    })
}

/// Turns dbt's `{{ ref('x') }}` into `ref('x')`. `word_indexes` are those of the tokens that are not whitespace.
fn remove_ref_braces(tokens: &mut Vec<TokenWithSpan>, word_indexes: &[usize]) {
    use Token::{LBrace, LParen, RBrace, RParen, Word};
    let mut brace_indexes = Vec::new();
    for indexes in word_indexes.array_windows::<8>() {
        if let [LBrace, LBrace, Word(name), LParen, _, RParen, RBrace, RBrace] =
            indexes.map(|index| &tokens[index].token)
            && name.value == "ref"
        {
            brace_indexes.extend([indexes[0], indexes[1], indexes[6], indexes[7]]);
        }
    }
    for index in brace_indexes.into_iter().rev() {
        tokens.remove(index);
    }
}

/// The common table expressions of one query, which are visited in order and before its body.
struct CommonTables {
    /// Each one's name, and whether it can refer to itself.
    names: Vec<(String, bool)>,
    visited_count: usize,
    is_recursive: bool,
}

impl CommonTables {
    fn has_visible_name(&self, name: &str) -> bool {
        self.names.iter().enumerate().any(|(index, (known, is_self_visible))| {
            let is_own = index == self.visited_count && *is_self_visible;
            (self.is_recursive || index < self.visited_count || is_own) && known == name
        })
    }
}

#[derive(Default)]
struct QueryAnalysis {
    infers_recursion: bool,
    functions: Vec<(String, u64)>,
    source_tables: Vec<(String, u64)>,
    /// One for each enclosing query.
    scopes: Vec<CommonTables>,
    expression_depth: usize,
    select_count: usize,
    table_count: usize,
    /// The line of the last identifier or keyword seen. The span of a whole node would take a recursion to find.
    line: u64,
}

impl QueryAnalysis {
    fn refuse(&self, construct: &str) -> ControlFlow<LineError> {
        let cause = format!("a query cannot have {construct}");
        ControlFlow::Break(build_error(self.line, cause, "write one SELECT that only reads tables"))
    }

    fn require_within(&self, count: usize, limit: usize, unit: &str) -> ControlFlow<LineError> {
        if count > limit {
            ControlFlow::Break(build_limit_error(self.line, limit, unit))
        } else {
            ControlFlow::Continue(())
        }
    }

    /// Records a call of the function `name`, and returns its last part in lower case.
    fn add_function(&mut self, name: &ObjectName) -> String {
        self.line = name.span().start.line;
        let function = name.0.last().and_then(|part| part.as_ident()).map(|name| name.value.to_lowercase());
        let function = function.unwrap_or_default();
        self.functions.push((function.clone(), self.line));
        function
    }

    fn add_table(&mut self, name: &ObjectName) {
        let sole_part = name.0.first().filter(|_| name.0.len() == 1).and_then(|part| part.as_ident());
        let is_in_scope =
            |part: &Ident| self.scopes.iter().any(|scope| scope.has_visible_name(&part.value.to_lowercase()));
        if !sole_part.is_some_and(is_in_scope) {
            self.source_tables.push((name.to_string(), self.line));
        }
    }
}

impl Visitor for QueryAnalysis {
    type Break = LineError;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<LineError> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        let names = tables.map(|table| {
            let is_union = matches!(*table.query.body, SetExpr::SetOperation { .. });
            (table.alias.name.value.to_lowercase(), self.infers_recursion && is_union)
        });
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        self.scopes.push(CommonTables { names: names.collect(), visited_count: 0, is_recursive });
        self.require_within(self.scopes.len(), MAX_QUERY_DEPTH, "levels of subqueries")
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<LineError> {
        self.scopes.pop();
        if let Some(parent) = self.scopes.last_mut() {
            parent.visited_count += 1;
        }
        match query {
            _ if !query.locks.is_empty() => self.refuse("FOR UPDATE or FOR SHARE"),
            _ if query.settings.is_some() || query.format_clause.is_some() => self.refuse("SETTINGS or FORMAT"),
            _ if matches!(*query.body, SetExpr::Table(_)) => self.refuse("TABLE in place of SELECT * FROM"),
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<LineError> {
        self.line = select.select_token.0.span.start.line;
        self.select_count += 1;
        self.require_within(self.select_count, MAX_RELATION_COUNT, "SELECTs")?;
        if select.into.is_some() { self.refuse("INTO") } else { ControlFlow::Continue(()) }
    }

    fn pre_visit_statement(&mut self, _statement: &Statement) -> ControlFlow<LineError> {
        self.refuse("INSERT, UPDATE, DELETE or MERGE")
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<LineError> {
        if let TableFactor::Table { name, .. } = factor {
            self.line = name.span().start.line;
        }
        match factor {
            TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => {
                return self.refuse("TABLESAMPLE");
            }
            TableFactor::Table { version: Some(_), .. } => return self.refuse("FOR SYSTEM_TIME"),
            TableFactor::Table { name, args: None, .. } => self.add_table(name),
            TableFactor::Table { name, .. } if is_ref(name) => {
                if get_ref_name(factor).is_none() {
                    let cause = "`ref` takes the name of one target, in quotes";
                    return ControlFlow::Break(build_error(self.line, cause, "write ref('TARGET')"));
                }
            }
            TableFactor::Table { name, .. } | TableFactor::Function { name, .. } => drop(self.add_function(name)),
            _ => {}
        }
        self.table_count += 1;
        self.require_within(self.table_count, MAX_RELATION_COUNT, "tables")
    }

    fn pre_visit_expr(&mut self, node: &Expr) -> ControlFlow<LineError> {
        self.expression_depth += 1;
        self.require_within(self.expression_depth, MAX_EXPRESSION_DEPTH, "levels of operators in one expression")?;
        match node {
            Expr::Identifier(name) if name.quote_style.is_none() && name.value.starts_with('@') => {
                self.line = name.span.start.line;
                self.refuse(&format!("the variable `{name}`"))
            }
            Expr::Function(call) => {
                let name = self.add_function(&call.name);
                let argument_count = if let FunctionArguments::List(list) = &call.args { list.args.len() } else { 0 };
                if reads_clock_or_session(&name, argument_count) {
                    return ControlFlow::Break(build_volatile_error(self.line, name));
                }
                ControlFlow::Continue(())
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, node: &Expr) -> ControlFlow<LineError> {
        self.expression_depth -= 1;
        if converts_clock_literal(node) {
            return ControlFlow::Break(build_volatile_error(self.line, node));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_value(&mut self, value: &ValueWithSpan) -> ControlFlow<LineError> {
        self.line = self.line.max(value.span.start.line);
        match &value.value {
            Value::Placeholder(name) => self.refuse(&format!("the parameter `{name}`")),
            _ => ControlFlow::Continue(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::test_dialect::TestDialect;

    /// The first line of `sql` is line 7 of the package file.
    fn parse_query(sql: &str) -> Result<QueryText> {
        let text = format!(
            "name = 'shop'\nsource.url = 'a'\nwarehouse.url = 'b'\n[[table]]\ntarget = 't'\nquery = \"\"\"\n{sql}\"\"\""
        );
        let package = Package::parse(text, Path::new("f"), Default::default())?;
        QueryText::parse(&TestDialect, package.locate_table(0), package.tables[0].get_ref().query.as_ref().unwrap())
    }

    #[test]
    fn a_name_is_a_source_table_unless_a_common_table_is_in_scope() {
        for (sql, expected) in [
            ("WITH a AS (SELECT * FROM a, b), b AS (SELECT * FROM A) SELECT * FROM a, b, s.a; -- end", "a b s.a"),
            ("WITH RECURSIVE r AS (SELECT 1 FROM a UNION SELECT 1 FROM r) SELECT * FROM r", "a"),
            ("SELECT * FROM (WITH c AS (SELECT 1) SELECT * FROM c) x, c, REF('t'), {{ ref('u') }} u", "c"),
            ("SELECT * FROM source('crm', 'a'), {{ SOURCE( 'erp','s.b c' ) }} b", r#""crm:".a "erp:".s."b c""#),
        ] {
            let names: Vec<_> = parse_query(sql).unwrap().source_tables.into_iter().map(|(name, _)| name).collect();
            assert_eq!(names.join(" "), expected, "{sql}");
        }
    }

    #[test]
    fn an_invalid_query_gets_its_line_and_cause() {
        let nested = format!("SELECT * FROM {}a{}", "(SELECT * FROM ".repeat(40), ") x".repeat(40));
        for (sql, expected) in [
            ("SELECT a,\n  now()\nFROM t", "f:8: `now` is volatile"),
            ("SELECT a FROM t\nWHERE d > CAST('today' AS date)", "f:8: `CAST('today' AS DATE)` is volatile"),
            ("SELECT a\nFROM t\nWHERE a = = 1", "f:9: this is not one"),
            ("SELECT 1;\nSELECT 2", "f:8: this is not one"),
            ("", "f:6: this is not one"),
            ("SELECT a INTO b FROM t", "f:7: a query cannot have INTO"),
            ("WITH d AS (DELETE FROM t RETURNING a) SELECT * FROM d", "cannot have INSERT, UPDATE, DELETE"),
            ("SELECT a FROM t\nWHERE a = $1", "f:8: a query cannot have the parameter `$1`"),
            ("SELECT a\nFROM ref(t)", "f:8: `ref` takes the name"),
            (&format!("SELECT a{} FROM t", " + a".repeat(9000)), "more than 200 levels of operators"),
            (&format!("SELECT 1{}", " UNION SELECT 1".repeat(300)), "more than 200 SELECTs"),
            (&nested, "more than 32 levels of subqueries"),
        ] {
            let error = parse_query(sql).map(drop).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
