//! The SQL with which a source is read: names and constants.
//!
//! Invariant: a constant means the same under every `sql_mode`, and text takes the collation of the column that it is
//! compared with.

use nightload_core::model::{Column, TableName, Type, Value};
use nightload_core::sql::{Capabilities, DeclaredType, DescribeValue, Dialect, Statement, TypeRules, join_list};
use nightload_core::{Error, Result};

pub const ENGINE: &str = "MySQL";

pub struct MysqlDialect;

pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_text(text: &str) -> String {
    format!("_utf8mb4 X'{}'", hex::encode(text))
}

fn build_source_only_error() -> Error {
    Error::setup("MySQL can only be a source", "name another database as the warehouse")
}

impl Dialect for MysqlDialect {
    fn engine(&self) -> &'static str {
        ENGINE
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn parser(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::MySqlDialect {})
    }

    /// Only constants get such a column, and they need no native type.
    fn map_column(&self, source: &Column, _indexed: bool) -> Column {
        Column::new(&source.name, source.ty)
    }

    fn render_literal(&self, value: Value<'_>, _column: &Column) -> Result<String> {
        Ok(match value {
            Value::Null | Value::Bool(_) | Value::Int(_) | Value::Decimal(_) => value.to_string(),
            Value::Float(number) => format!("{number:e}"),
            Value::Text(text) => quote_text(text),
            Value::Bytes(bytes) => format!("X'{}'", hex::encode(bytes)),
            // Each session is in UTC.
            Value::Instant(time) => format!("'{time}'"),
            Value::Date(_) | Value::Time(_) | Value::Timestamp(_) | Value::Uuid(_) => format!("'{value}'"),
        })
    }

    fn render_is_distinct(&self, left: &str, right: &str, _column: &Column) -> String {
        format!("NOT (CAST({left} AS BINARY) <=> CAST({right} AS BINARY))")
    }

    fn render_row_hash(&self, values: &[(String, &Column)]) -> String {
        format!("LEFT(SHA2(JSON_ARRAY({}), 256), 32)", join_list(values, |(value, _)| value.clone()))
    }

    fn render_to_utc(&self, local: &str, seconds: &str) -> String {
        format!("TIMESTAMPADD(SECOND, {seconds}, {local})")
    }

    fn render_statement(&self, _statement: &Statement) -> Result<String> {
        Err(build_source_only_error())
    }

    fn quote_identifier(&self, name: &str) -> String {
        quote_identifier(name)
    }

    fn validate_identifier(&self, _name: &str) -> Result<()> {
        Err(build_source_only_error())
    }

    fn select_index_drops(&self, _table: &TableName, _column: &str) -> Option<String> {
        None
    }
}

impl TypeRules for MysqlDialect {
    fn resolve_declared_type(&self, _type_name: &str, _describe_value: &mut DescribeValue<'_>) -> Result<DeclaredType> {
        Err(build_source_only_error())
    }

    fn cast_to_declared(&self, value: &str, _from: Type, declared: &DeclaredType) -> String {
        format!("CAST({value} AS {})", declared.column.native)
    }
}
