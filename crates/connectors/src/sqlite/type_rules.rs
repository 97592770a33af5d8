//! The types that `types` can name for a SQLite warehouse. SQLite accepts any name and enforces no limit, so both
//! are checked here.

use std::collections::HashMap;

use lazy_regex::regex_captures;
use nightload_core::model::{Cell, Column, Conversion, Type, Value};
use nightload_core::sql::{DecimalColumn, DeclaredType, DescribeValue, Dialect, TypeRules};
use nightload_core::{Error, Result};
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::Value as SqlValue;
use sqlparser::ast::Expr;

use super::affinity::Affinity;
use super::dialect::{self, SqliteDialect};
use super::{decimal, decimal_rewrite, values};

/// Takes a value and the name of a type, and converts as the loader does.
const CONVERT_FUNCTION: &str = "nightload_convert";
/// SQLite's own `lower` changes only ASCII letters.
const LOWERCASE_FUNCTION: &str = "nightload_lower";

impl TypeRules for SqliteDialect {
    fn resolve_declared_type(&self, type_name: &str, _describe_value: &mut DescribeValue<'_>) -> Result<DeclaredType> {
        parse_declared_type(type_name)
    }

    fn cast_to_declared(&self, value: &str, _from: Type, declared: &DeclaredType) -> String {
        format!("{CONVERT_FUNCTION}({value}, '{}')", declared.column.native)
    }

    fn coerces_values(&self, stored: &Column, closest: &Column) -> bool {
        let affinity = Affinity::from_type_name(&stored.native);
        affinity != Affinity::Blob && affinity != Affinity::from_type_name(&closest.native)
    }

    fn coerces_irreversibly(&self, value: Value<'_>, column: &Column) -> bool {
        Affinity::from_type_name(&column.native).converts_irreversibly(value)
    }

    fn has_alter_column_sql(&self) -> bool {
        false
    }

    fn render_unicode_lowercase(&self, text: &str) -> String {
        format!("{LOWERCASE_FUNCTION}({text})")
    }

    fn rewrite_decimals(&self, tree: &mut Expr, columns: &HashMap<&str, DecimalColumn>) {
        decimal_rewrite::rewrite_decimals(tree, columns);
    }

    fn rewrite_decimal_operation(&self, node: &mut Expr) {
        decimal_rewrite::rewrite_operation(node);
    }

    fn format_decimal_key(&self, ty: Type) -> Option<String> {
        super::dialect::is_stored_as_decimal_text(ty).then(decimal_rewrite::format_comparison_key)
    }

    fn format_decimal_sort_key(&self, ty: Type) -> Option<String> {
        super::dialect::is_stored_as_decimal_text(ty).then(|| format!("{}({{0}})", decimal::SORT_KEY))
    }

    fn format_exact_number(&self, ty: Type) -> Option<String> {
        self.format_decimal_key(ty).map(|key| format!("{}({key})", decimal::REQUIRE_NUMBER))
    }
}

fn parse_declared_type(type_name: &str) -> Result<DeclaredType> {
    let native = type_name.trim().to_uppercase();
    let Some(ty) = parse_type(&native) else {
        return Err(Error::setup(
            format!("`{type_name}` is not a type for SQLite"),
            "use INTEGER, REAL, DECIMAL(p,s), DECIMAL_TEXT, TEXT, VARCHAR(n), BLOB, BOOLEAN, DATE, TIME(n), \
             TIMESTAMP(n), TIMESTAMPTZ(n) or UUID",
        ));
    };
    let stored = Column::new("declared", dialect::logical(&native));
    let column = Column { engine: SqliteDialect.engine(), is_dynamically_typed: true, native, ..stored };
    Ok(DeclaredType { ty, ..DeclaredType::new(column) })
}

fn parse_type(native: &str) -> Option<Type> {
    let (_, name, first, second) = regex_captures!(r"^([A-Z_ ]+?) *(?:\( *(\d+) *(?:, *(\d+) *)?\))?$", native)?;
    let parse_digits =
        || if first.is_empty() { Some(6) } else { first.parse::<u8>().ok().filter(|digits| *digits <= 7) };
    Some(match name {
        "DECIMAL" | "NUMERIC" | "DECIMAL_TEXT" if first.is_empty() => Type::Decimal(None),
        "DECIMAL" | "NUMERIC" | "DECIMAL_TEXT" => {
            let scale = if second.is_empty() { 0 } else { second.parse().ok()? };
            Type::Decimal(Some((first.parse().ok()?, scale)))
        }
        _ if !second.is_empty() => return None,
        "TEXT" | "VARCHAR" | "NVARCHAR" | "CHAR" | "NCHAR" | "CHARACTER VARYING" => Type::Text(first.parse().ok()),
        "TIME" => Type::Time(parse_digits()?),
        "DATETIME" | "TIMESTAMP" => Type::Timestamp(parse_digits()?),
        "TIMESTAMPTZ" => Type::Instant(parse_digits()?),
        _ if !first.is_empty() => return None,
        "SMALLINT" => Type::Int16,
        "INT" | "INTEGER" | "BIGINT" => Type::Int64,
        "REAL" | "FLOAT" | "DOUBLE" | "DOUBLE PRECISION" => Type::Float64,
        "BOOL" | "BOOLEAN" => Type::Bool,
        "BLOB" => Type::Bytes(None),
        "DATE" => Type::Date,
        "UUID" => Type::Uuid,
        _ => return None,
    })
}

pub fn register_functions(db: &rusqlite::Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    db.create_scalar_function(CONVERT_FUNCTION, 2, flags, convert_argument)?;
    db.create_scalar_function(LOWERCASE_FUNCTION, 1, flags, convert_to_lowercase)
}

fn convert_to_lowercase(call: &mut Context<'_>) -> rusqlite::Result<Option<String>> {
    Ok(values::format_value(call.get_raw(0)).map(|text| text.to_lowercase()))
}

fn convert_argument(call: &mut Context<'_>) -> rusqlite::Result<SqlValue> {
    let declared = call.get_or_create_aux(1, |name| parse_declared_type(name.as_str().unwrap_or_default()))?;
    let build_error = |cause: String| rusqlite::Error::UserFunctionError(cause.into());
    let value = values::read_value(call.get_raw(0)).ok_or_else(|| build_error("the text is not UTF-8".to_owned()))?;
    if value == Value::Null {
        return Ok(SqlValue::Null);
    }
    let mut cell = Vec::new();
    let encoded = Conversion::Declared { ty: declared.ty, may_round: true }.encode(value, &declared.column, &mut cell);
    match encoded.and_then(|()| Value::decode(Cell::Value(&cell), &declared.column)) {
        Ok(Value::Int(number)) => Ok(SqlValue::Integer(number)),
        Ok(Value::Float(number)) => Ok(SqlValue::Real(number)),
        Ok(Value::Bytes(bytes)) => Ok(SqlValue::Blob(bytes.to_vec())),
        Ok(text) => Ok(SqlValue::Text(text.to_string())),
        Err(_) => Err(build_error(format!("the value '{value}' does not fit {}", declared.column.native))),
    }
}
