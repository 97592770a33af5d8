//! Reads SELECT, INSERT, UPDATE and DELETE.

use sqlparser::ast::{Cte, SelectItem};
use sqlparser::tokenizer::Token;

use super::Reader;
use super::ast::{BulkTarget, Command, Insert, InsertSource, Modify};
use crate::error::{Error, Result, fail};

impl Reader {
    pub(super) fn dml(&mut self) -> Result<Option<Command>> {
        let ctes = if self.eat("WITH") { self.list(|reader| Ok(reader.parser.parse_cte()?))? } else { Vec::new() };
        Ok(Some(if self.sees("SELECT") || *self.peek(0) == Token::LParen {
            Command::Select(ctes, self.parser.parse_query()?)
        } else if self.eat("INSERT BULK") {
            Command::InsertBulk(self.bulk_target()?)
        } else if self.eat("INSERT") {
            Command::Insert(self.insert(ctes)?)
        } else if self.sees("UPDATE") || self.sees("DELETE") {
            Command::Modify(Box::new(self.modify(ctes)?))
        } else {
            return Ok(None);
        }))
    }

    fn output(&mut self) -> Result<Vec<SelectItem>> {
        if !self.eat("OUTPUT") {
            return Ok(Vec::new());
        }
        let items = self.list(|reader| {
            let expr = reader.expression()?;
            Ok(match reader.eat("AS") {
                true => SelectItem::ExprWithAlias { expr, alias: reader.parser.parse_identifier()? },
                false => SelectItem::UnnamedExpr(expr),
            })
        })?;
        if self.sees("INTO") { Err(Error::not_modelled("OUTPUT INTO")) } else { Ok(items) }
    }

    fn insert(&mut self, ctes: Vec<Cte>) -> Result<Insert> {
        self.eat("INTO");
        let table = self.name()?;
        if *self.peek(1) == Token::LParen && self.eat("WITH") {
            self.bracketed(|reader| reader.expect("TABLOCK"))?;
        }
        let mut columns = Some(self.maybe_bracketed(Self::identifier)?).filter(|columns| !columns.is_empty());
        let output = self.output()?;
        let source = if self.eat("DEFAULT VALUES") {
            columns = Some(Vec::new());
            InsertSource::Values(vec![Vec::new()])
        } else if self.eat("VALUES") {
            let value = |reader: &mut Self| (!reader.eat("DEFAULT")).then(|| reader.expression()).transpose();
            let rows = self.list(|reader| reader.bracketed(value))?;
            if rows.len() > 1000 {
                fail!(10738, "The number of row value expressions in the INSERT statement exceeds 1000 row values.");
            }
            InsertSource::Values(rows)
        } else if self.sees("WITH") {
            return Err(self.unexpected());
        } else {
            InsertSource::Query(self.parser.parse_query()?)
        };
        Ok(Insert { ctes, table, columns, output, source })
    }

    fn modify(&mut self, ctes: Vec<Cte>) -> Result<Modify> {
        let update = self.identifier()?.eq_ignore_ascii_case("UPDATE");
        let top = if self.eat("TOP") { self.bracketed(Self::expression)?.pop() } else { None };
        if !update {
            self.eat("FROM");
        }
        let target = self.name()?;
        let mut assignments = Vec::new();
        if update {
            self.expect("SET")?;
            assignments = self.list(|reader| {
                let column = reader.name()?.name;
                reader.parser.expect_token(&Token::Eq)?;
                Ok((column, reader.expression()?))
            })?;
        }
        let output = self.output()?;
        let from = match self.eat("FROM") {
            true => self.list(|reader| Ok(reader.parser.parse_table_and_joins()?))?,
            false => Vec::new(),
        };
        let filter = self.eat("WHERE").then(|| self.expression()).transpose()?;
        Ok(Modify { ctes, top, target, assignments, output, from, filter })
    }

    fn bulk_target(&mut self) -> Result<BulkTarget> {
        let table = self.name()?;
        let columns = self.bracketed(|reader| {
            let name = reader.identifier()?;
            reader.data_type()?;
            reader.collation()?;
            Ok(name)
        })?;
        let options = if self.eat("WITH") { self.bracketed(Self::identifier)? } else { Vec::new() };
        let has = |option: &str| options.iter().any(|given| given.eq_ignore_ascii_case(option));
        Ok(BulkTarget { table, columns, keep_nulls: has("KEEP_NULLS"), check_constraints: has("CHECK_CONSTRAINTS") })
    }
}
