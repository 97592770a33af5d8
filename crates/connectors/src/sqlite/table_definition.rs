//! Finds the parts of a stored CREATE TABLE statement that no pragma reports.
//!
//! Invariant: results are slices of the original text. A SQL parser would reject some statements that SQLite accepts,
//! and would print others differently.

use std::ops::Range;

use nightload_core::model::TableName;
use nightload_core::{Error, Result};

use super::client::Sqlite;

/// Each of these ends a column's type name.
const CONSTRAINT_KEYWORDS: [&str; 11] =
    ["AS", "CHECK", "COLLATE", "CONSTRAINT", "DEFAULT", "GENERATED", "NOT", "NULL", "PRIMARY", "REFERENCES", "UNIQUE"];

pub struct TableDefinition {
    sql: String,
    /// The byte ranges of the tokens of each column definition and table constraint. A parenthesized group is one token.
    elements: Vec<Vec<Range<usize>>>,
}

impl TableDefinition {
    pub fn read(sqlite: &Sqlite, table: &TableName) -> Result<Self> {
        let query = "SELECT sql FROM sqlite_schema WHERE type = 'table' AND name = ?1 COLLATE NOCASE";
        let rows = sqlite.query(query, [&table.name])?;
        let row = rows.first().ok_or_else(|| Error::failed(format!("{table} is not a table")))?;
        Ok(Self::parse(row.get_text(0).to_owned()))
    }

    fn parse(sql: String) -> Self {
        let lexer = lazy_regex::regex!(
            r#"--[^\n]*|/\*(?s:.*?)\*/|(?:'[^']*')+|(?:"[^"]*")+|(?:`[^`]*`)+|\[[^\]]*\]|[0-9A-Za-z_$[:^ascii:]]+|\S"#
        );
        let mut elements = Vec::new();
        let mut element = Vec::new();
        let mut depth = 0;
        let mut group_start = 0;
        for token in lexer.find_iter(&sql) {
            let text = token.as_str();
            match (depth, text) {
                _ if text.starts_with("--") || text.starts_with("/*") => {}
                (1, "," | ")") => elements.push(std::mem::take(&mut element)),
                (1, "(") => group_start = token.start(),
                (1, _) => element.push(token.range()),
                (2, ")") => element.push(group_start..token.end()),
                _ => {}
            }
            depth += i32::from(text == "(") - i32::from(text == ")");
        }
        Self { sql, elements }
    }

    fn is_keyword(&self, token: &Range<usize>, keyword: &str) -> bool {
        self.sql[token.clone()].eq_ignore_ascii_case(keyword)
    }

    /// The parenthesized condition of each CHECK constraint, in the order in which SQLite evaluates them.
    pub fn list_checks(&self) -> Vec<&str> {
        let pairs = self.elements.iter().flat_map(|tokens| tokens.windows(2));
        pairs.filter(|pair| self.is_keyword(&pair[0], "CHECK")).map(|pair| &self.sql[pair[1].clone()]).collect()
    }

    /// The statement with `type_name` as the type of the column at `column_index`, and with `collation` if there is one.
    pub fn replace_type(&self, column_index: usize, type_name: &str, collation: Option<&str>) -> Option<String> {
        let tokens = self.elements.get(column_index)?;
        let (name, rest) = tokens.split_first()?;
        let is_type_part = |token: &&Range<usize>| !CONSTRAINT_KEYWORDS.iter().any(|word| self.is_keyword(token, word));
        let type_end = rest.iter().take_while(is_type_part).last().unwrap_or(name).end;
        let column_end = tokens.last()?.end;
        // The last COLLATE clause of a column overrides any earlier one.
        let collate_clause = collation.map(|collation| format!(" COLLATE {collation}")).unwrap_or_default();
        let before = &self.sql[..name.end];
        let constraints = &self.sql[type_end..column_end];
        let after = &self.sql[column_end..];
        Some(format!("{before} {type_name} {}{collate_clause}{after}", constraints.trim_start()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SQL: &str = "CREATE TABLE \"a(b\" ([x,y] /* a, b */, 'it''s' DECIMAL(9, 2)NOT NULL CHECK (x <> ')') -- c, d\n, \
        \"check\" int, CONSTRAINT k CHECK (f(x, 0x1F)))";

    #[test]
    fn checks_are_listed_verbatim() {
        assert_eq!(TableDefinition::parse(SQL.to_owned()).list_checks(), ["(x <> ')')", "(f(x, 0x1F))"]);
    }

    #[test]
    fn only_the_type_and_collation_of_one_column_change() {
        let definition = TableDefinition::parse(SQL.to_owned());
        let expected = SQL.replace("DECIMAL(9, 2)", "TEXT ").replace(" --", " COLLATE NOCASE --");
        assert_eq!(definition.replace_type(1, "TEXT", Some("NOCASE")), Some(expected));
        assert_eq!(definition.replace_type(0, "TEXT", None), Some(SQL.replace("[x,y]", "[x,y] TEXT ")));
    }
}
