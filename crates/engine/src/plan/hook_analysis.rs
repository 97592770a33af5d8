//! Splits a user's hook into statements, and decides how far each can be compiled without running any of them.
//!
//! Invariant: a statement has its names resolved only if none of them can refer to an object that a load creates first.

use std::collections::HashSet;

use nightload_core::sql::{Dialect, HookStatement};
use nightload_core::{Error, Result};
use sqlparser::tokenizer::{Location, Token, Tokenizer};

const QUERY_KEYWORDS: [&str; 7] = ["SELECT", "INSERT", "UPDATE", "DELETE", "MERGE", "WITH", "VALUES"];
/// In DDL, the name of an object follows these.
const OBJECT_KEYWORDS: [&str; 9] =
    ["TABLE", "VIEW", "FUNCTION", "PROCEDURE", "SEQUENCE", "TYPE", "SCHEMA", "INDEX", "TO"];

#[derive(Default)]
pub struct HookAnalyzer {
    /// Upper-case names of objects that a load creates or alters before the hook runs.
    unresolved_names: HashSet<String>,
    /// An earlier statement ran procedural code, which may create any object.
    pub follows_procedure: bool,
}

impl HookAnalyzer {
    pub fn add_unresolved_name(&mut self, name: &str) {
        self.unresolved_names.insert(name.to_uppercase());
    }

    pub fn analyze_hook(&mut self, dialect: &dyn Dialect, sql: &str) -> Result<Vec<HookStatement>> {
        let mut statements = Vec::new();
        for (text, words) in split_statements(dialect, sql)? {
            let words: Vec<_> = words.iter().map(String::as_str).collect();
            let Some(first_word) = words.first() else { continue };
            self.unresolved_names.extend(find_defined_names(&words).into_iter().map(str::to_owned));
            let has_unresolved_name = words.iter().any(|word| self.unresolved_names.contains(*word));
            statements.push(HookStatement {
                sql: text.to_owned(),
                is_query: QUERY_KEYWORDS.contains(first_word) && !words.contains(&";"),
                resolves_names: !has_unresolved_name && !self.follows_procedure,
            });
            self.follows_procedure |= ["DO", "CALL", "SET"].contains(first_word);
        }
        Ok(statements)
    }
}

/// The names of the objects that a statement creates, alters or drops.
fn find_defined_names<'a>(words: &[&'a str]) -> Vec<&'a str> {
    let is_ddl = words.iter().any(|word| ["CREATE", "ALTER", "DROP"].contains(word));
    let mut names = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let is_select_into = *word == "INTO" && words[0] == "SELECT";
        let is_indexed_table = *word == "ON" && words.contains(&"INDEX");
        if !(is_select_into || is_indexed_table || is_ddl && OBJECT_KEYWORDS.contains(word)) {
            continue;
        }
        let is_modifier = |word: &&&str| ["IF", "NOT", "EXISTS", "ONLY", "TEMP", "TEMPORARY", "TABLE"].contains(*word);
        let following = &words[index + 1..];
        let mut name_parts = &following[following.iter().take_while(is_modifier).count()..];
        while let [_, ".", rest @ ..] = name_parts {
            name_parts = rest;
        }
        names.extend(name_parts.first());
    }
    names
}

/// Each statement's text and its tokens in upper case. A semicolon inside parentheses or a block ends no statement.
fn split_statements<'a>(dialect: &dyn Dialect, sql: &'a str) -> Result<Vec<(&'a str, Vec<String>)>> {
    let tokens = Tokenizer::new(&*dialect.parser(), sql)
        .tokenize_with_location()
        .map_err(|error| Error::setup(format!("this is not {} SQL: {error}", dialect.engine()), "correct the SQL"))?;
    let mut statements = Vec::new();
    let mut words = Vec::new();
    let mut start = 0;
    let mut depth = 0_usize;
    for token in tokens {
        match &token.token {
            Token::Whitespace(_) => {}
            Token::SemiColon if depth == 0 => {
                let end = get_offset(sql, token.span.start);
                statements.push((&sql[start..end], std::mem::take(&mut words)));
                start = end + 1;
            }
            other => {
                let spelling = other.to_string().to_uppercase();
                match spelling.as_str() {
                    "(" | "BEGIN" | "CASE" => depth += 1,
                    ")" | "END" => depth = depth.saturating_sub(1),
                    _ => {}
                }
                words.push(if let Token::Word(word) = other { word.value.to_uppercase() } else { spelling });
            }
        }
    }
    statements.push((&sql[start..], words));
    Ok(statements)
}

/// The byte offset of `location`, whose line and column count from 1.
fn get_offset(text: &str, location: Location) -> usize {
    let line_start: usize = text.split_inclusive('\n').take(location.line as usize - 1).map(str::len).sum();
    let column: usize = text[line_start..].chars().take(location.column as usize - 1).map(char::len_utf8).sum();
    line_start + column
}
