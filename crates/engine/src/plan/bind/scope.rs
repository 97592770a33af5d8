//! The tables whose columns a `[[table]]` can name: `t` and its joins.
//!
//! Invariant: a table's index in the scope is its `ScanId` in the query plan.

use nightload_core::Result;
use nightload_core::model::{Table, name};
use nightload_core::sql::Dialect;

use crate::plan::{ColumnReference, Expression, ScanId};

pub const BASE_ALIAS: &str = "t";

pub struct Scope<'a> {
    tables: Vec<(String, &'a Table)>,
}

impl<'a> Scope<'a> {
    pub fn new(base: &'a Table) -> Self {
        Self { tables: vec![(BASE_ALIAS.to_owned(), base)] }
    }

    pub fn add_table(&mut self, alias: &str, table: &'a Table) {
        self.tables.push((alias.to_owned(), table));
    }

    pub fn get_base_table(&self) -> &'a Table {
        self.tables[ScanId::BASE.0].1
    }

    pub fn has_alias(&self, alias: &str) -> bool {
        self.tables.iter().any(|(other, _)| other.eq_ignore_ascii_case(alias))
    }

    /// Returns the alias as it was declared, and the column. A column with no alias is one of `t`.
    fn resolve_column(&self, alias: Option<&str>, column_name: &str) -> Result<(String, ColumnReference)> {
        let aliases = self.tables.iter().map(|(alias, _)| alias.as_str());
        let index = name::require_name("join", alias.unwrap_or(BASE_ALIAS), aliases)?;
        let (alias, table) = &self.tables[index];
        let column = table.columns[table.require_column_index(column_name)?].clone();
        Ok((alias.clone(), ColumnReference { scan: ScanId(index), column }))
    }

    /// Resolves `column` or `alias.column`, as `on` and `at` have them.
    pub fn resolve_reference(&self, text: &str) -> Result<ColumnReference> {
        let (_, reference) = match name::split_qualified_name(text).as_slice() {
            [alias, column] if self.get_base_table().find_column(text)?.is_none() => {
                self.resolve_column(Some(alias), column)?
            }
            _ => self.resolve_column(None, text)?,
        };
        Ok(reference)
    }

    pub fn build_column_expression(&self, dialect: &dyn Dialect, reference: ColumnReference) -> Expression {
        Expression::from_column(dialect, &self.tables[reference.scan.0].0, reference)
    }

    pub fn parse_expression(&self, dialect: &dyn Dialect, text: &str) -> Result<Expression> {
        Expression::parse(dialect, text, &|alias, column| self.resolve_column(alias, column))
    }
}
