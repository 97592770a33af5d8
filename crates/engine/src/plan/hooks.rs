//! Users' `before` and `after` hooks. They share the load's transaction, so they must not end it.

use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};
use sqlparser::tokenizer::{Token, Tokenizer};

pub fn check_hook(dialect: &dyn Dialect, sql: &str) -> Result<()> {
    if let Some(error) = dialect.get_capabilities().hook_error {
        return Err(error);
    }
    let tokens = Tokenizer::new(&*dialect.parser(), sql)
        .tokenize()
        .map_err(|error| Error::setup(format!("this is not {} SQL: {error}", dialect.engine()), "correct the SQL"))?;
    let spellings = tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_)));
    let spellings: Vec<_> = spellings.map(|token| token.to_string().to_uppercase()).collect();
    let words: Vec<_> = [";"].into_iter().chain(spellings.iter().map(String::as_str)).chain([";"]).collect();
    // T-SQL needs no semicolon before a statement, and END closes a block if there is one.
    let has_block = words.contains(&"BEGIN");
    let ends_transaction = |words: &&[&str]| match words {
        ["ON" | "OR" | "." | "AS", ..] | [_, "ROLLBACK", "TO"] => false,
        [_, "COMMIT" | "ROLLBACK", _] | [";", "ABORT", _] | [";", "PREPARE", "TRANSACTION"] => true,
        [_, "BEGIN", ";" | "TRAN" | "TRANSACTION" | "WORK" | "ISOLATION"] | [";", "START", "TRANSACTION"] => true,
        [";", "END", _] => !has_block,
        _ => false,
    };
    words.windows(3).find(ends_transaction).map_or(Ok(()), |words| {
        Err(Error::setup(
            format!("a step runs inside the load's transaction, so it cannot have {}", words[1]),
            "take that out, or put it in quotes if it is a name",
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_dialect::TestDialect;

    #[test]
    fn rejects_only_statements_that_end_the_transaction() {
        for (sql, is_valid) in [
            ("DELETE FROM a; commit", false),
            ("DELETE FROM a\nROLLBACK", false),
            ("BEGIN; DELETE FROM a; END", false),
            ("DELETE FROM a; /* done */ END;", false),
            ("SELECT 'unclosed", false),
            ("SELECT 'commit', \"commit\", c.commit FROM {changes} c -- commit", true),
            ("CREATE TEMP TABLE a (n int) ON COMMIT DROP", true),
            ("SAVEPOINT a; ROLLBACK TO a", true),
            ("IF 1 = 1 BEGIN DELETE FROM a; END", true),
            ("DO $$ BEGIN NULL; END $$", true),
        ] {
            assert_eq!(check_hook(&TestDialect, sql).is_ok(), is_valid, "{sql}");
        }
    }
}
