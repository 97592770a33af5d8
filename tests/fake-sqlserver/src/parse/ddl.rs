//! Reads CREATE, ALTER, DROP and TRUNCATE.

use sqlparser::tokenizer::Token;

use super::ast::{
    Alteration, ColumnAttributes, ColumnDefinition, Columnstore, Ddl, Element, IndexDefinition, IndexKind, PeriodBound,
    ScalarFunction,
};
use super::{Reader, is_one_of};
use crate::error::{Error, Result};

impl Reader {
    pub(super) fn ddl(&mut self) -> Result<Option<Ddl>> {
        if !is_one_of(self.peek(0), "CREATE ALTER DROP TRUNCATE") {
            return Ok(None);
        }
        // CREATE OR ALTER and DROP IF EXISTS came with SQL Server 2016.
        if is_one_of(self.peek(1), "OR") || is_one_of(self.peek(2), "IF") {
            return Err(Error::syntax(if self.sees("DROP") { "IF" } else { "OR" }));
        }
        Ok(Some(if self.eat("CREATE TABLE") {
            self.parse_create_table()?
        } else if self.eat("CREATE FUNCTION") {
            self.parse_create_function()?
        } else if self.eat("CREATE VIEW") {
            let (name, columns) = (self.name()?, self.maybe_bracketed(Self::identifier)?);
            let is_schema_bound = self.eat("WITH SCHEMABINDING");
            self.expect("AS")?;
            Ddl::CreateView { name, columns, is_schema_bound, query: self.parser.parse_query()? }
        } else if self.eat("ALTER AUTHORIZATION ON OBJECT") {
            self.parser.expect_token(&Token::DoubleColon)?;
            let table = self.name()?;
            self.expect("TO")?;
            Ddl::SetOwner(table, if self.eat("SCHEMA OWNER") { None } else { Some(self.identifier()?) })
        } else if self.eat("CREATE SCHEMA") {
            Ddl::CreateSchema(self.identifier()?)
        } else if self.eat("CREATE DATABASE") {
            Ddl::CreateDatabase { name: self.identifier()?, collation: self.collation()? }
        } else if self.sees("CREATE") && is_one_of(self.peek(1), "UNIQUE CLUSTERED NONCLUSTERED COLUMNSTORE INDEX") {
            self.create_index()?
        } else if self.eat("ALTER TABLE") {
            Ddl::AlterTable(self.name()?, self.alteration()?)
        } else if self.eat("ALTER DATABASE") {
            let name = self.identifier()?;
            self.expect("SET")?;
            let mut words = Vec::new();
            while !matches!(self.peek(0), Token::SemiColon | Token::EOF) && !is_one_of(self.peek(0), "ALTER END") {
                words.push(self.parser.next_token().to_string().to_uppercase());
            }
            Ddl::AlterDatabase { name, words }
        } else if self.eat("DROP TABLE") || self.eat("DROP VIEW") {
            Ddl::Drop(self.list(Self::name)?)
        } else if self.eat("DROP INDEX") {
            let index = self.identifier()?;
            self.expect("ON")?;
            Ddl::AlterTable(self.name()?, Alteration::DropNamed(index))
        } else if self.eat("DROP SCHEMA") {
            Ddl::DropSchema(self.identifier()?)
        } else if self.eat("DROP DATABASE") {
            Ddl::DropDatabase(self.identifier()?)
        } else if self.eat("TRUNCATE TABLE") {
            Ddl::Truncate(self.name()?)
        } else {
            return Err(Error::not_modelled(format!("{} {}", self.peek(0), self.peek(1))));
        }))
    }

    fn parse_create_table(&mut self) -> Result<Ddl> {
        let name = self.name()?;
        let mut elements: Vec<_> = self.bracketed(Self::element)?.into_iter().flatten().collect();
        if is_one_of(self.peek(2), "SYSTEM_VERSIONING") && self.eat("WITH") {
            self.bracketed(|reader| {
                reader.expect("SYSTEM_VERSIONING")?;
                reader.parser.expect_token(&Token::Eq)?;
                reader.expect("ON")?;
                reader.bracketed(|reader| {
                    reader.expect("HISTORY_TABLE")?;
                    reader.parser.expect_token(&Token::Eq)?;
                    elements.push(Element::HistoryTable(reader.name()?));
                    Ok(())
                })
            })?;
        }
        self.storage_options()?;
        Ok(Ddl::CreateTable(name, elements))
    }

    fn parse_create_function(&mut self) -> Result<Ddl> {
        let name = self.name()?;
        let parameters = self.bracketed(|reader| Ok(reader.declaration()?.name))?;
        self.expect("RETURNS")?;
        let return_type = self.data_type()?;
        self.expect("AS")?;
        self.skip_semicolons();
        self.expect("BEGIN RETURN")?;
        let body = self.expression()?;
        self.skip_semicolons();
        self.expect("END")?;
        Ok(Ddl::CreateFunction(Box::new(ScalarFunction { name, parameters, return_type, body })))
    }

    /// Returns whether an attribute came next.
    fn parse_column_attribute(&mut self, attributes: &mut ColumnAttributes) -> Result<bool> {
        if self.eat("GENERATED ALWAYS AS ROW START") {
            attributes.period_bound = Some(PeriodBound::Start);
        } else if self.eat("GENERATED ALWAYS AS ROW END") {
            attributes.period_bound = Some(PeriodBound::End);
        } else if self.eat("HIDDEN") {
            attributes.is_hidden = true;
        } else if self.eat("SPARSE") {
            attributes.is_sparse = true;
        } else if self.eat("COLUMN_SET FOR ALL_SPARSE_COLUMNS") {
            attributes.is_column_set = true;
        } else if self.eat("MASKED") {
            self.storage_options()?;
            attributes.is_masked = true;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    pub(super) fn collation(&mut self) -> Result<Option<String>> {
        self.eat("COLLATE").then(|| self.identifier()).transpose()
    }

    /// Skips `WITH (name = value, ...)` and `ON filegroup`.
    fn storage_options(&mut self) -> Result<()> {
        if *self.peek(1) == Token::LParen && self.eat("WITH") {
            self.bracketed(Self::expression)?;
        }
        if self.eat("ON") {
            self.identifier()?;
        }
        Ok(())
    }

    fn clustering(&mut self) -> Option<bool> {
        if self.eat("CLUSTERED") { Some(true) } else { self.eat("NONCLUSTERED").then_some(false) }
    }

    fn key_columns(&mut self) -> Result<Vec<String>> {
        self.bracketed(|reader| {
            let name = reader.identifier()?;
            if !reader.eat("ASC") {
                reader.eat("DESC");
            }
            Ok(name)
        })
    }

    fn create_index(&mut self) -> Result<Ddl> {
        self.expect("CREATE")?;
        let kind = if self.eat("UNIQUE") { IndexKind::Unique } else { IndexKind::Plain };
        let clustered = self.clustering();
        if self.eat("COLUMNSTORE INDEX") {
            let index = Columnstore { name: self.identifier()?, is_clustered: clustered == Some(true) };
            self.expect("ON")?;
            let table = self.name()?;
            self.maybe_bracketed(Self::identifier)?;
            return Ok(Ddl::AlterTable(table, Alteration::AddColumnstore(index)));
        }
        self.expect("INDEX")?;
        let name = Some(self.identifier()?);
        self.expect("ON")?;
        let (table, columns) = (self.name()?, self.key_columns()?);
        let included = if self.eat("INCLUDE") { self.key_columns()? } else { Vec::new() };
        let filter = self.eat("WHERE").then(|| self.expression().map(Box::new)).transpose()?;
        self.storage_options()?;
        let index = IndexDefinition { name, kind, clustered, columns, included, filter };
        Ok(Ddl::AlterTable(table, Alteration::Add(vec![Element::Index(index)])))
    }

    fn alteration(&mut self) -> Result<Alteration> {
        self.eat("WITH CHECK");
        Ok(if self.eat("ADD") {
            Alteration::Add(self.list(Self::element)?.into_iter().flatten().collect())
        } else if self.eat("ALTER COLUMN") {
            Alteration::AlterColumn(self.column(&mut Vec::new())?)
        } else if self.eat("DROP COLUMN") {
            Alteration::DropColumns(self.list(Self::identifier)?)
        } else if self.eat("DROP CONSTRAINT") {
            Alteration::DropNamed(self.identifier()?)
        } else if self.eat("ENABLE CHANGE_TRACKING") {
            self.storage_options()?;
            Alteration::Tracking(true)
        } else if self.eat("DISABLE CHANGE_TRACKING") {
            Alteration::Tracking(false)
        } else if self.eat("REBUILD") {
            Alteration::Rebuild
        } else if self.eat("SWITCH TO") {
            Alteration::SwitchTo(self.name()?)
        } else {
            return Err(self.unexpected());
        })
    }

    /// A table constraint, or a column followed by its own constraints.
    fn element(&mut self) -> Result<Vec<Element>> {
        if self.eat("PERIOD FOR SYSTEM_TIME") {
            // The columns' own attributes say the same.
            self.key_columns()?;
            return Ok(Vec::new());
        }
        let name = self.constraint_name()?;
        if let Some(constraint) = self.constraint(name, None)? {
            return Ok(vec![constraint]);
        }
        let mut elements = Vec::new();
        let column = self.column(&mut elements)?;
        elements.insert(0, Element::Column(column));
        Ok(elements)
    }

    fn constraint_name(&mut self) -> Result<Option<String>> {
        self.eat("CONSTRAINT").then(|| self.identifier()).transpose()
    }

    fn constraint(&mut self, name: Option<String>, column: Option<&str>) -> Result<Option<Element>> {
        let columns = |reader: &mut Self| match column {
            Some(column) if *reader.peek(0) != Token::LParen => Ok(vec![column.to_string()]),
            _ => reader.key_columns(),
        };
        let primary = self.eat("PRIMARY KEY");
        Ok(Some(if primary || self.eat("UNIQUE") {
            let kind = if primary { IndexKind::PrimaryKey } else { IndexKind::UniqueConstraint };
            let (clustered, columns) = (self.clustering(), columns(self)?);
            self.storage_options()?;
            Element::Index(IndexDefinition { name, kind, clustered, columns, included: Vec::new(), filter: None })
        } else if self.eat("FOREIGN KEY") || self.sees("REFERENCES") {
            let columns = columns(self)?;
            self.expect("REFERENCES")?;
            let (parent, keys) = (self.name()?, self.maybe_bracketed(Self::identifier)?);
            Element::ForeignKey { name, columns, parent, keys, cascade: self.eat("ON DELETE CASCADE") }
        } else if self.eat("CHECK") {
            Element::Check(name, Box::new(self.bracketed(Self::expression)?.remove(0)))
        } else {
            return Ok(None);
        }))
    }

    fn column(&mut self, constraints: &mut Vec<Element>) -> Result<Box<ColumnDefinition>> {
        let mut column = Box::new(ColumnDefinition { name: self.identifier()?, ..Default::default() });
        if self.eat("AS") {
            column.computed = Some(self.expression()?);
            self.eat("PERSISTED");
        } else {
            column.ty = Some(self.data_type()?);
        }
        loop {
            let name = self.constraint_name()?;
            if self.sees("COLLATE") {
                column.collation = self.collation()?;
            } else if self.sees("NULL") || self.sees("NOT NULL") {
                column.nullable = Some(!self.eat("NOT"));
                self.expect("NULL")?;
            } else if self.eat("IDENTITY") {
                let given = self.maybe_bracketed(Self::integer)?;
                column.identity = Some(if let [seed, step] = given[..] { (seed, step) } else { (1, 1) });
            } else if self.eat("DEFAULT") {
                // A whole expression would swallow a NOT NULL that follows.
                column.default = Some(self.parser.parse_prefix()?);
                column.default_name = name;
            } else if self.eat("WITH VALUES") {
                column.with_values = true;
            } else if let Some(constraint) = self.constraint(name, Some(&column.name))? {
                constraints.push(constraint);
            } else if !self.parse_column_attribute(&mut column.attributes)? {
                return Ok(column);
            }
        }
    }
}
