//! SQL for the values that a write will store, for use in a BEFORE trigger.
//!
//! There `NEW` is not final: a NULL has yet to be replaced by the column's default, an automatic rowid is -1, and a
//! generated column is computed from those, and from NULL for each unchanged column that no trigger names.
//!
//! Invariant: a prediction never makes a write fail that would succeed without the trigger.

use nightload_core::model::{Column, Table, Type, Value};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::sqlite::client::{Sqlite, SqliteDialect};

pub struct NewRow<'a> {
    table: &'a Table,
    sqlite: &'a Sqlite,
}

impl<'a> NewRow<'a> {
    pub fn new(sqlite: &'a Sqlite, table: &'a Table) -> Self {
        Self { table, sqlite }
    }

    /// The stored value of the column `name`, where an automatic rowid may stay -1 since it conflicts with no row.
    pub fn predict_column(&self, name: &str) -> Result<String> {
        match self.table.columns.iter().find(|column| column.name == name && !column.identity) {
            Some(column) => self.predict_value(column, &[]),
            None => Ok(format!("NEW.{}", SqliteDialect.quote_identifier(name))),
        }
    }

    /// `expression` over the stored row. It is not evaluated, and so cannot fail, unless that row meets `filter`.
    pub fn predict_expression(&self, expression: &str, filter: Option<&str>) -> Result<String> {
        let inputs = self.find_inputs(&format!("{expression} {}", filter.unwrap_or_default()), &[])?;
        self.build_subquery(expression, filter, &inputs, &[])
    }

    /// `ancestors` are the generated columns that are being expanded, which `column` cannot read.
    fn predict_value(&self, column: &Column, ancestors: &[&str]) -> Result<String> {
        let name = SqliteDialect.quote_identifier(&column.name);
        if column.computed {
            let expression = self.read_generation_expression(column)?;
            let ancestors = [ancestors, &[&column.name]].concat();
            let inputs = self.find_inputs(&expression, &ancestors)?;
            return self.build_subquery(&expression, None, &inputs, &ancestors);
        }
        if column.identity {
            return Ok(format!("CASE NEW.{name} WHEN -1 THEN {} ELSE NEW.{name} END", self.predict_rowid(&name)?));
        }
        match get_replacement(column) {
            Some(default) => Ok(format!("coalesce(NEW.{name}, {})", render_default(default)?)),
            None => Ok(format!("NEW.{name}")),
        }
    }

    fn predict_rowid(&self, column: &str) -> Result<String> {
        let max_rowid =
            format!("coalesce((SELECT max({column}) FROM {}), 0)", SqliteDialect.render_table_name(&self.table.name));
        if !self.read_definition()?.iter().any(|token| is_keyword(token, Keyword::AUTOINCREMENT)) {
            return Ok(format!("{max_rowid} + 1"));
        }
        let table = quote_text(&self.table.name.name)?;
        Ok(format!("max({max_rowid}, coalesce((SELECT seq FROM sqlite_sequence WHERE name = {table}), 0)) + 1"))
    }

    fn build_subquery(
        &self,
        expression: &str,
        filter: Option<&str>,
        inputs: &[&Column],
        ancestors: &[&str],
    ) -> Result<String> {
        let mut values = Vec::new();
        for input in inputs {
            values.push(format!(
                "{} AS {}",
                self.predict_value(input, ancestors)?,
                SqliteDialect.quote_identifier(&input.name)
            ));
        }
        let row = if values.is_empty() { "NULL".to_owned() } else { join_list(&values, String::clone) };
        let condition = filter.map(|filter| format!(" WHERE {filter}")).unwrap_or_default();
        Ok(format!("(SELECT {expression} FROM (SELECT {row}){condition})"))
    }

    fn find_inputs(&self, expression: &str, ancestors: &[&str]) -> Result<Vec<&'a Column>> {
        let tokens = tokenize_sql(expression)?;
        let is_input = |column: &&Column| {
            !ancestors.contains(&column.name.as_str())
                && tokens.iter().any(|token| matches!(token, Token::Word(_)) && is_name(token, &column.name))
        };
        Ok(self.table.columns.iter().filter(is_input).collect())
    }

    fn read_definition(&self) -> Result<Vec<Token>> {
        let sql = "SELECT sql FROM sqlite_schema WHERE type = 'table' AND name = ?1";
        let rows = self.sqlite.query(sql, [&self.table.name.name])?;
        tokenize_sql(rows.first().map_or("", |row| row.get_text(0)))
    }

    /// No pragma gives it, and the parser does not accept every CREATE TABLE that SQLite does.
    fn read_generation_expression(&self, column: &Column) -> Result<String> {
        let tokens = self.read_definition()?;
        let mut depth = 0;
        let mut starts_definition = false;
        let mut is_in_column = false;
        let mut expression: Option<String> = None;
        for token in &tokens {
            if let Token::Whitespace(_) = token {
                expression.iter_mut().for_each(|text| text.push(' '));
                continue;
            }
            if std::mem::take(&mut starts_definition) {
                is_in_column = is_name(token, &column.name);
            }
            depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
            if let Some(text) = &mut expression {
                text.push_str(&token.to_string());
                if depth == 1 {
                    return Ok(text.trim().to_owned());
                }
            } else if depth == 1 {
                starts_definition = matches!(token, Token::LParen | Token::Comma);
                expression = (is_in_column && is_keyword(token, Keyword::AS)).then(String::new);
            }
        }
        Err(Error::setup(
            format!("{}: the expression of the generated column `{}` cannot be parsed", self.table.name, column.name),
            "set capture = \"full\" for this table",
        ))
    }
}

/// The default that REPLACE stores in place of NULL.
fn get_replacement(column: &Column) -> Option<&str> {
    column.default.as_deref().filter(|_| !column.nullable)
}

/// In a DEFAULT clause, a lone identifier is a string constant.
fn render_default(default: &str) -> Result<String> {
    use Keyword::{CURRENT_DATE, CURRENT_TIME, CURRENT_TIMESTAMP, FALSE, NULL, TRUE};
    match tokenize_sql(default)?.as_slice() {
        [Token::Word(word)]
            if !matches!(word.keyword, CURRENT_DATE | CURRENT_TIME | CURRENT_TIMESTAMP | FALSE | NULL | TRUE) =>
        {
            quote_text(&word.value)
        }
        _ => Ok(format!("({default})")),
    }
}

fn quote_text(text: &str) -> Result<String> {
    SqliteDialect.render_literal(Value::Text(text), &Column::new("", Type::TEXT))
}

/// Quotes inside tokens stay escaped, so that each token displays as it was written.
fn tokenize_sql(sql: &str) -> Result<Vec<Token>> {
    Tokenizer::new(&*SqliteDialect.parser(), sql)
        .with_unescape(false)
        .tokenize()
        .map_err(|error| Error::setup(format!("cannot parse `{sql}`: {error}"), "set capture = \"full\" for its table"))
}

fn is_keyword(token: &Token, keyword: Keyword) -> bool {
    matches!(token, Token::Word(word) if word.keyword == keyword)
}

fn is_name(token: &Token, name: &str) -> bool {
    let (text, quote) = match token {
        Token::Word(word) => (&word.value, word.quote_style),
        Token::SingleQuotedString(text) => (text, Some('\'')),
        _ => return false,
    };
    match quote {
        Some(quote @ ('"' | '`' | '\'')) => text.eq_ignore_ascii_case(&name.replace(quote, &format!("{quote}{quote}"))),
        _ => text.eq_ignore_ascii_case(name),
    }
}
