//! Tokenizes and parses T-SQL scripts.
//!
//! Invariant: no error quotes the SQL, which may hold a password.

use std::ops::ControlFlow;

use sqlparser::ast::{ObjectName, SetExpr, Statement, visit_statements};
use sqlparser::dialect::MsSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserOptions};
use sqlparser::tokenizer::{Token, Tokenizer};

use super::flow::eq_ignore_case;

const CLOCK_FUNCTIONS: [&str; 6] =
    ["GETDATE", "GETUTCDATE", "SYSDATETIME", "SYSUTCDATETIME", "SYSDATETIMEOFFSET", "CURRENT_TIMESTAMP"];

/// The statements that do something, taken out of their blocks and conditions.
pub fn parse_statements(text: &str) -> Result<Vec<Statement>, &'static str> {
    const UNREADABLE: &str = "its SQL could not be parsed";
    let lines =
        text.lines().map(|line| if eq_ignore_case(line.trim().trim_end_matches(';'), "GO") { ";" } else { line });
    let text = lines.collect::<Vec<_>>().join("\n");
    let tokens = Tokenizer::new(&MsSqlDialect {}, &text).tokenize().map_err(|_| UNREADABLE)?;
    let options = ParserOptions { require_semicolon_stmt_delimiter: false, ..ParserOptions::new() };
    let parsed =
        Parser::new(&MsSqlDialect {}).with_options(options).with_tokens(normalize_tokens(tokens)).parse_statements();
    let mut statements = Vec::new();
    let ControlFlow::Continue(()) = visit_statements(&parsed.map_err(|_| UNREADABLE)?, |statement| {
        use Statement::{Commit, Declare, If, Print, Set, StartTransaction};
        if !matches!(statement, If(_) | StartTransaction { .. } | Commit { .. } | Declare { .. } | Set(_) | Print(_)) {
            statements.push(statement.clone());
        }
        ControlFlow::<std::convert::Infallible>::Continue(())
    });
    Ok(statements)
}

/// Numbers the `?` parameters, and spells DELETE in the two ways that the parser knows.
fn normalize_tokens(tokens: Vec<Token>) -> Vec<Token> {
    let mut tokens: Vec<_> = tokens.into_iter().filter(|token| !matches!(token, Token::Whitespace(_))).collect();
    let parameters = tokens.iter_mut().filter(|token| matches!(token, Token::Placeholder(mark) if mark == "?"));
    parameters.enumerate().for_each(|(number, token)| *token = Token::Placeholder(format!("?{number}")));
    for index in (0..tokens.len()).rev() {
        let is =
            |index: usize, keyword| matches!(tokens.get(index), Some(Token::Word(word)) if word.keyword == keyword);
        if !is(index, Keyword::DELETE) || is(index.wrapping_sub(1), Keyword::THEN) {
            continue;
        }
        let mut end = index + 2 + usize::from(is(index + 1, Keyword::FROM));
        while tokens.get(end) == Some(&Token::Period) {
            end += 2;
        }
        match (is(index + 1, Keyword::FROM), is(end, Keyword::FROM)) {
            (true, true) => drop(tokens.remove(index + 1)),
            (false, false) => tokens.insert(index + 1, Token::make_keyword("FROM")),
            _ => {}
        }
    }
    tokens
}

pub fn get_last_part(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(|ident| ident.value.clone()).unwrap_or_default()
}

pub fn is_clock_function(name: &ObjectName) -> bool {
    CLOCK_FUNCTIONS.iter().any(|function| eq_ignore_case(function, &get_last_part(name)))
}

pub fn is_read_only(statement: &Statement) -> bool {
    let Statement::Query(query) = statement else { return false };
    matches!(&*query.body, SetExpr::Select(select) if select.into.is_none())
}

/// The tokens of `text`, up to the first that is invalid.
fn list_tokens(text: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    if let Err(error) = Tokenizer::new(&MsSqlDialect {}, text).tokenize_with_location_into_buf(&mut tokens) {
        log::debug!("SQL could not be tokenized past line {}", error.location.line);
    }
    tokens.into_iter().map(|token| token.token).filter(|token| !matches!(token, Token::Whitespace(_))).collect()
}

/// The names and keywords in `text`, without quotes and in lower case.
pub fn list_words(text: &str) -> Vec<String> {
    let get_word = |token| if let Token::Word(word) = token { Some(word.value.to_lowercase()) } else { None };
    list_tokens(text).into_iter().filter_map(get_word).collect()
}

/// The stored procedures that `text` calls, whether or not it can be parsed.
pub fn list_procedure_calls(text: &str) -> Vec<String> {
    let tokens = list_tokens(text);
    let mut procedures = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        if !matches!(token, Token::Word(word) if matches!(word.keyword, Keyword::EXEC | Keyword::EXECUTE)) {
            continue;
        }
        // The name may follow a variable for the return code.
        let mut rest = &tokens[index + if tokens.get(index + 2) == Some(&Token::Eq) { 3 } else { 1 }..];
        let mut parts = Vec::new();
        while let [Token::Word(part), after @ ..] = rest {
            parts.push(part.value.as_str());
            rest = after.strip_prefix(&[Token::Period]).unwrap_or_default();
        }
        procedures.push(if parts.is_empty() { "dynamic SQL".to_owned() } else { parts.join(".") });
    }
    procedures
}
