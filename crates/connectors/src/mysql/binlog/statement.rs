//! Decides what a logged statement has done to the rows of tables. The log has DDL and `TRUNCATE` only as text.
//!
//! Invariant: a statement or clause has no effect only if it is on a list of those that change no row.

use std::borrow::Cow;

use nightload_core::model::TableName;

use super::cursor::Cursor;
use super::event_type;
use super::tokens::{Syntax, Token, Tokens};

const ANSI_QUOTES_MODE: u64 = 1 << 2;
const NO_BACKSLASH_ESCAPES_MODE: u64 = 1 << 20;
/// Statements that start with one of these change no row, unless they name a table or a database.
const DEFINITION_KEYWORDS: &str =
    "ALTER ANALYZE CREATE DROP FLUSH GRANT INSTALL OPTIMIZE RELEASE RENAME REPAIR REVOKE SET UNINSTALL";
/// Clauses of `ALTER TABLE` that start with one of these keep every value.
const VALUE_PRESERVING_KEYWORDS: &str = "ALGORITHM ALTER ANALYZE AUTO_INCREMENT CHARACTER CHARSET CHECK COALESCE \
    COLLATE COMMENT DEFAULT DISABLE ENABLE ENCRYPTION FORCE KEY_BLOCK_SIZE LOCK OPTIMIZE PARTITION REBUILD REMOVE \
    REORGANIZE ROW_FORMAT STATS_AUTO_RECALC STATS_PERSISTENT STATS_SAMPLE_PAGES";

/// A statement that delimits a transaction. An XA id is in the text form that the server writes.
#[derive(Debug, PartialEq)]
pub enum Control {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    XaStart,
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    None,
    Truncate(TableName),
    DropTables(Vec<TableName>),
    DropDatabase(String),
    /// The tables may have other rows or values, and their later changes are logged as usual.
    Rewrite(Vec<TableName>),
    /// A write that was logged as a statement. Through triggers and views, it may have changed any table.
    Unknown,
}

pub struct QueryEvent<'a> {
    default_schema: Cow<'a, str>,
    text: Cow<'a, str>,
    syntax: Syntax,
}

impl<'a> QueryEvent<'a> {
    pub fn parse(event_type: u8, body: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor(body);
        let _thread_and_duration = cursor.read_bytes(8)?;
        let schema_length = cursor.read_byte()?;
        let _error_code = cursor.read_bytes(2)?;
        // Both servers write the session's flags first, and then its `sql_mode`.
        let sql_mode = match cursor.read_prefixed_bytes(2)? {
            [0, _, _, _, _, 1, rest @ ..] | [1, rest @ ..] => Cursor(rest).read_number(8)?,
            _ => 0,
        };
        let default_schema = String::from_utf8_lossy(cursor.read_bytes(schema_length.into())?);
        let _terminator = cursor.read_byte()?;
        let text = if event_type == event_type::COMPRESSED_QUERY {
            let mut bytes = Vec::new();
            cursor.decompress(&mut bytes)?;
            String::from_utf8_lossy(&bytes).into_owned().into()
        } else {
            String::from_utf8_lossy(cursor.0)
        };
        let syntax = Syntax {
            has_ansi_quotes: sql_mode & ANSI_QUOTES_MODE != 0,
            has_literal_backslashes: sql_mode & NO_BACKSLASH_ESCAPES_MODE != 0,
        };
        Some(Self { default_schema, text, syntax })
    }

    /// The server writes these statements itself, always in one spelling.
    pub fn parse_control(&self) -> Option<Control> {
        let parse_name = |text: &str| {
            let syntax = Syntax { has_ansi_quotes: true, ..self.syntax };
            Some(Tokens::new(text, syntax).next()?.get_name()?.to_lowercase())
        };
        Some(match &*self.text {
            "BEGIN" => Control::Begin,
            "COMMIT" => Control::Commit,
            "ROLLBACK" => Control::Rollback,
            text if let Some(name) = text.strip_prefix("SAVEPOINT ") => Control::Savepoint(parse_name(name)?),
            text if let Some(name) = text.strip_prefix("ROLLBACK TO ") => Control::RollbackTo(parse_name(name)?),
            text if text.starts_with("XA START ") => Control::XaStart,
            text if let Some(id) = text.strip_prefix("XA END ") => Control::XaEnd(id.to_owned()),
            text if let Some(id) = text.strip_prefix("XA COMMIT ") => Control::XaCommit(id.to_owned()),
            text if let Some(id) = text.strip_prefix("XA ROLLBACK ") => Control::XaRollback(id.to_owned()),
            _ => return None,
        })
    }

    /// Whether the client's character set is not UTF-8, so that names outside ASCII are garbled.
    pub fn has_undecoded_text(&self) -> bool {
        self.text.contains(char::REPLACEMENT_CHARACTER)
    }

    pub fn parse_effect(&self) -> Effect {
        let tokens: Vec<_> = Tokens::new(&self.text, self.syntax).collect();
        Parser { tokens: &tokens, default_schema: &self.default_schema }.parse_effect().unwrap_or(Effect::Unknown)
    }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    tokens: &'a [Token<'a>],
    default_schema: &'a str,
}

impl Parser<'_> {
    /// Consumes `keywords`, which are separated by spaces, if they are next.
    fn accept_keywords(&mut self, keywords: &str) -> bool {
        let mut rest = self.tokens;
        let is_next =
            keywords.split(' ').all(|keyword| rest.split_off_first().is_some_and(|token| token.is_keyword(keyword)));
        if is_next {
            self.tokens = rest;
        }
        is_next
    }

    fn skip_any_keywords(&mut self, keywords: &str) {
        while self.tokens.first().is_some_and(|token| token.is_any_keyword(keywords)) {
            self.tokens = &self.tokens[1..];
        }
    }

    fn parse_table_name(&mut self) -> Option<TableName> {
        let (name, rest) = match self.tokens {
            [schema, Token::Symbol('.'), table, rest @ ..] => {
                (TableName::new(schema.get_name()?, table.get_name()?), rest)
            }
            [table, rest @ ..] => (TableName::new(self.default_schema, table.get_name()?), rest),
            [] => return None,
        };
        self.tokens = rest;
        Some(name)
    }

    /// A parser for each part between the commas that are outside parentheses.
    fn split_list(self) -> impl Iterator<Item = Self> {
        let mut depth = 0;
        let is_separator = move |token: &Token<'_>| {
            depth += i32::from(*token == Token::Symbol('(')) - i32::from(*token == Token::Symbol(')'));
            depth == 0 && *token == Token::Symbol(',')
        };
        self.tokens.split(is_separator).map(move |tokens| Self { tokens, ..self })
    }

    /// The table name after the first `keyword`.
    fn find_table_after(self, keyword: &str) -> Option<TableName> {
        let index = self.tokens.iter().position(|token| token.is_keyword(keyword))?;
        Self { tokens: &self.tokens[index + 1..], ..self }.parse_table_name()
    }

    /// `None` if the statement is not understood.
    fn parse_effect(mut self) -> Option<Effect> {
        if self.accept_keywords("SET STATEMENT") {
            self.tokens = &self.tokens[self.tokens.iter().position(|token| token.is_keyword("FOR"))? + 1..];
        }
        let Some(first) = self.tokens.first() else { return Some(Effect::None) };
        if self.accept_keywords("TRUNCATE") {
            self.accept_keywords("TABLE");
            return self.parse_table_name().map(Effect::Truncate);
        }
        if ["DROP TABLE", "DROP TABLES"].iter().any(|keywords| self.accept_keywords(keywords)) {
            self.accept_keywords("IF EXISTS");
            return self
                .split_list()
                .map(|mut item| item.parse_table_name())
                .collect::<Option<_>>()
                .map(Effect::DropTables);
        }
        if self.accept_keywords("CREATE OR REPLACE TABLE") {
            return Some(Effect::DropTables(vec![self.parse_table_name()?]));
        }
        let database_drops = ["DROP DATABASE", "DROP SCHEMA", "CREATE OR REPLACE DATABASE", "CREATE OR REPLACE SCHEMA"];
        if database_drops.iter().any(|keywords| self.accept_keywords(keywords)) {
            self.accept_keywords("IF EXISTS");
            return Some(Effect::DropDatabase(self.tokens.first()?.get_name()?.to_owned()));
        }
        if ["RENAME TABLE", "RENAME TABLES"].iter().any(|keywords| self.accept_keywords(keywords)) {
            self.accept_keywords("IF EXISTS");
            let names = self.split_list().flat_map(|mut item| [item.parse_table_name(), item.find_table_after("TO")]);
            return names.collect::<Option<_>>().map(Effect::Rewrite);
        }
        if self.accept_keywords("ALTER") {
            return self.parse_alter();
        }
        if first.is_any_keyword(DEFINITION_KEYWORDS) {
            return Some(Effect::None);
        }
        // Managed services write their heartbeats to this schema, which can have no triggers, as statements.
        self.skip_any_keywords("INSERT REPLACE UPDATE DELETE IGNORE INTO FROM");
        let is_system_table = self.parse_table_name()?.schema.as_deref() == Some("mysql");
        let has_one_table = match self.tokens.first() {
            Some(next) => *next == Token::Symbol('(') || next.is_any_keyword("SET VALUES WHERE"),
            None => true,
        };
        (is_system_table && has_one_table).then_some(Effect::None)
    }

    fn parse_alter(mut self) -> Option<Effect> {
        self.accept_keywords("ONLINE");
        // MariaDB then deletes the rows that break a new unique key.
        let ignores_duplicates = self.accept_keywords("IGNORE");
        if !self.accept_keywords("TABLE") {
            return Some(Effect::None);
        }
        self.accept_keywords("IF EXISTS");
        let mut names = vec![self.parse_table_name()?];
        if !ignores_duplicates && self.split_list().all(Self::preserves_values) {
            return Some(Effect::None);
        }
        for mut clause in self.split_list() {
            names.extend(clause.find_table_after("TABLE"));
            if clause.accept_keywords("RENAME") && !clause.accept_keywords("COLUMN") {
                clause.skip_any_keywords("TO AS");
                names.extend(clause.parse_table_name());
            }
        }
        Some(Effect::Rewrite(names))
    }

    /// For one clause of `ALTER TABLE`. A new column is left to the catalog, which shows it.
    fn preserves_values(self) -> bool {
        match self.tokens {
            [] => true,
            // A primary key replaces NULL, and a foreign key may change rows that are loaded before it is known.
            [first, rest @ ..] if first.is_keyword("ADD") => {
                !rest.iter().any(|token| token.is_any_keyword("PRIMARY REFERENCES VERSIONING"))
            }
            [first, second, ..] if first.is_any_keyword("DROP RENAME") => second.is_any_keyword("INDEX KEY CHECK"),
            [first, rest @ ..] if first.is_keyword("ENGINE") => rest.iter().any(|token| token.is_keyword("InnoDB")),
            [first, ..] => first.is_any_keyword(VALUE_PRESERVING_KEYWORDS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe_effect(sql: &str) -> String {
        let syntax = Syntax { has_ansi_quotes: true, ..Syntax::default() };
        let join_names = |names: Vec<TableName>| names.iter().map(TableName::to_string).collect::<Vec<_>>().join(" ");
        match (QueryEvent { default_schema: "shop".into(), text: sql.into(), syntax }).parse_effect() {
            Effect::None => "none".to_owned(),
            Effect::Truncate(name) => format!("truncate {name}"),
            Effect::DropTables(names) => format!("drop {}", join_names(names)),
            Effect::DropDatabase(name) => format!("drop database {name}"),
            Effect::Rewrite(names) => format!("rewrite {}", join_names(names)),
            Effect::Unknown => "unknown".to_owned(),
        }
    }

    #[test]
    fn each_statement_has_its_effect() {
        for (sql, expected) in [
            ("/* TRUNCATE b */ truncate\n-- c\n`a``b`", "truncate shop.a`b"),
            ("SET STATEMENT max_statement_time = 1 FOR TRUNCATE TABLE \"crm\" . t", "truncate crm.t"),
            ("DROP TABLE IF EXISTS `a`,crm.b /* generated by server */", "drop shop.a crm.b"),
            ("DROP /*!40005 TEMPORARY */ TABLE IF EXISTS `a`", "none"),
            ("CREATE OR REPLACE TABLE a (id int)", "drop shop.a"),
            ("/*!40000 DROP DATABASE IF EXISTS `shop`*/", "drop database shop"),
            ("rename /* gh-ost */ table a to _a_del, _a_gho to a", "rewrite shop.a shop._a_del shop._a_gho shop.a"),
            ("ALTER TABLE a ADD b decimal(5,2) COMMENT 'x, \\' DROP b', DROP INDEX i, ENGINE=InnoDB", "none"),
            ("ALTER TABLE a ADD INDEX (b), MODIFY b int", "rewrite shop.a"),
            ("ALTER IGNORE TABLE a ADD UNIQUE (b)", "rewrite shop.a"),
            ("ALTER TABLE a DROP PARTITION p0, p1", "rewrite shop.a"),
            ("ALTER TABLE a EXCHANGE PARTITION p WITH TABLE crm.b", "rewrite shop.a crm.b"),
            ("ALTER TABLE a RENAME TO b", "rewrite shop.a shop.b"),
            ("CREATE TRIGGER t AFTER INSERT ON a FOR EACH ROW DELETE FROM b", "none"),
            ("INSERT INTO mysql.rds_heartbeat2(id, value) values (1, 2)", "none"),
            ("UPDATE mysql.t JOIN a SET a.n = 1", "unknown"),
            ("SELECT `shop`.`f`(1)", "unknown"),
            ("DELETE FROM other", "unknown"),
        ] {
            assert_eq!(describe_effect(sql), expected, "{sql}");
        }
    }
}
