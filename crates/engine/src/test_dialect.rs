//! A dialect of standard SQL, for tests that need no database.

use nightload_core::model::{Column, TableName, Type, Value};
use nightload_core::sql::{
    Capabilities, DeclaredType, DescribeValue, Dialect, Statement, TypeRules, render_standard_statement,
};
use nightload_core::{Error, Result};

pub struct TestDialect;

impl Dialect for TestDialect {
    fn engine(&self) -> &'static str {
        "standard"
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn parser(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::PostgreSqlDialect {})
    }

    fn map_column(&self, source: &Column, _indexed: bool) -> Column {
        Column { engine: self.engine(), native: format!("{:?}", source.ty), ..Column::new(&source.name, source.ty) }
    }

    fn render_literal(&self, value: Value<'_>, _column: &Column) -> Result<String> {
        Ok(if value == Value::Null { value.to_string() } else { format!("'{value}'") })
    }

    fn render_is_distinct(&self, left: &str, right: &str, _column: &Column) -> String {
        format!("{left} IS DISTINCT FROM {right}")
    }

    fn render_row_hash(&self, values: &[(String, &Column)]) -> String {
        format!("row_hash({})", nightload_core::sql::join_list(values, |(value, _)| value.clone()))
    }

    fn render_to_utc(&self, local: &str, seconds: &str) -> String {
        format!("TO_UTC({local}, {seconds})")
    }

    fn render_statement(&self, statement: &Statement) -> Result<String> {
        match statement {
            Statement::AlterColumn { table, column } => {
                Ok(format!("ALTER TABLE {table} ALTER COLUMN {}", self.render_column_definition(column)))
            }
            _ => render_standard_statement(self, statement),
        }
    }

    fn select_index_drops(&self, _table: &TableName, _column: &str) -> Option<String> {
        None
    }

    fn validate_identifier(&self, _name: &str) -> Result<()> {
        Ok(())
    }
}

impl TypeRules for TestDialect {
    fn resolve_declared_type(&self, type_name: &str, _describe_value: &mut DescribeValue<'_>) -> Result<DeclaredType> {
        Err(Error::setup(format!("there is no type `{type_name}`"), "remove it from `types`"))
    }

    fn cast_to_declared(&self, value: &str, _from: Type, declared: &DeclaredType) -> String {
        format!("CAST({value} AS {})", declared.column.native)
    }
}
