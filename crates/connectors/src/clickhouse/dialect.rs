//! Renders identifiers, literals and expressions for ClickHouse.
//!
//! Invariant: it renders no statement, because their SQL depends on the transaction. `warehouse` does that.

use nightload_core::model::{CaseSensitivity, Column, ConversionError, TableName, TextComparison, Type, Value};
use nightload_core::sql::{Capabilities, Dialect, ExactSum, Statement};
use nightload_core::{Error, Result};

use super::client::{codec, types};

pub struct ClickHouseDialect;

/// sqlparser prints some type names of a user's expression in upper case, which ClickHouse does not accept.
/// They cannot be corrected when the expression is parsed, because its text is part of a stored fingerprint.
pub fn respell_type_names(sql: &mut String) {
    // The first alternatives consume quoted text, which stays as it is.
    let respelled = lazy_regex::regex_replace_all!(
        r#"(?s)'[^']*'|"[^"]*"|`[^`]*`|\$\$.*?\$\$|\b(?:STRING|INT8|INT64|FLOAT64)\b"#,
        sql.as_str(),
        |token: &str| {
            let spelling = match token {
                "STRING" => "String",
                "INT8" => "Int8",
                "INT64" => "Int64",
                "FLOAT64" => "Float64",
                quoted => quoted,
            };
            spelling.to_owned()
        }
    );
    *sql = respelled.into_owned();
}

/// Escapes are numeric, so that no quote stands between the quotes and any parser finds the end.
fn quote_with(text: &str, delimiter: char) -> String {
    let mut quoted = String::from(delimiter);
    for c in text.chars() {
        match c {
            _ if c == delimiter || c == '\\' || c.is_ascii_control() => quoted += &format!("\\x{:02X}", c as u8),
            _ => quoted.push(c),
        }
    }
    quoted.push(delimiter);
    quoted
}

pub fn quote_identifier(name: &str) -> String {
    quote_with(name, '`')
}

pub fn quote_text(text: &str) -> String {
    quote_with(text, '\'')
}

fn build_hook_error() -> Error {
    Error::setup(
        "ClickHouse cannot take back what a step wrote, so a batch that is loaded again would count twice",
        "remove `before` and `after`; a refreshable materialized view can keep totals",
    )
}

impl Dialect for ClickHouseDialect {
    fn engine(&self) -> &'static str {
        types::ENGINE
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities { hook_error: Some(build_hook_error()), column_limits: None }
    }

    fn is_append_only(&self) -> bool {
        true
    }

    /// The parser's own ClickHouse dialect would undo backslash escapes and not write them back.
    fn parser(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::GenericDialect)
    }

    fn map_column(&self, source: &Column, _indexed: bool) -> Column {
        let (ty, native) = types::map_type(source.ty);
        Column { engine: self.engine(), native, ..Column::new(&source.name, ty) }
    }

    fn render_literal(&self, value: Value<'_>, column: &Column) -> Result<String> {
        let constant = match value {
            _ if !codec::is_representable(value) => return Err(ConversionError::new(value, column).into()),
            Value::Null | Value::Bool(_) | Value::Int(_) => value.to_string(),
            Value::Bytes(bytes) => format!("unhex('{}')", hex::encode(bytes)),
            Value::Instant(time) if column.ty.is_date_or_timestamp() => quote_text(&time.to_string()),
            _ => quote_text(&value.to_string()),
        };
        Ok(format!("CAST({constant} AS Nullable({}))", types::map_type(column.ty).1))
    }

    fn render_is_distinct(&self, left: &str, right: &str, column: &Column) -> String {
        match column.ty {
            // NaN is unequal to itself.
            Type::Float32 | Type::Float64 => format!("isDistinctFrom(toString({left}), toString({right}))"),
            _ => format!("isDistinctFrom({left}, {right})"),
        }
    }

    fn render_row_hash(&self, values: &[(String, &Column)]) -> String {
        let mut arguments = String::from("0");
        for (value, column) in values {
            let native = types::map_type(column.ty).1;
            let default = format!("defaultValueOfTypeName({})", quote_text(&native));
            arguments += &format!(", isNull({value}), ifNull(CAST({value} AS Nullable({native})), {default})");
        }
        format!("reinterpretAsUUID(sipHash128({arguments}))")
    }

    fn has_signed_zero(&self) -> bool {
        true
    }

    fn render_null_safe_equality(&self, left: &str, right: &str) -> String {
        format!("isNotDistinctFrom({left}, {right})")
    }

    fn render_user_sql(&self, sql: &str) -> String {
        let mut sql = sql.to_owned();
        respell_type_names(&mut sql);
        sql
    }

    fn plan_exact_sum(&self, value: &Column) -> Option<ExactSum> {
        let term = match value.ty {
            ty if ty.is_integer() => "toInt64({value})",
            Type::Decimal(Some(_)) => "{value}",
            _ => return None,
        };
        Some(ExactSum::from_term(term, "toFloat64({0}) / {count}"))
    }

    fn has_indexes(&self) -> bool {
        false
    }

    fn prefers_select_aliases(&self) -> bool {
        true
    }

    fn render_to_utc(&self, local: &str, seconds: &str) -> String {
        let time = format!("toDateTime64({local}, 6, 'UTC')");
        if seconds == "0" { time } else { format!("addSeconds({time}, {seconds})") }
    }

    fn render_utc_date(&self, instant: &str) -> String {
        format!("toDate32({instant})")
    }

    fn render_statement(&self, statement: &Statement) -> Result<String> {
        Err(match statement {
            Statement::AlterColumn { table, column } => Error::setup(
                format!("`{}` would have to become {}", column.name, types::render_type(column)),
                format!("change the column in the table behind the view, or run `nightload reload --replace {table}`"),
            ),
            Statement::Hook(_) => build_hook_error(),
            _ => Error::failed("ClickHouse has no SQL for this step outside a transaction"),
        })
    }

    fn guard_expression(&self, expression: &mut sqlparser::ast::Expr) {
        super::overflow_guard::add_guards(expression);
    }

    fn quote_identifier(&self, name: &str) -> String {
        quote_identifier(name)
    }

    fn ignores_case_in_names(&self) -> bool {
        false
    }

    fn render_boolean(&self, value: bool) -> &'static str {
        if value { "true" } else { "false" }
    }

    fn validate_identifier(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    fn render_normalized_text(&self, text: &str, comparison: TextComparison) -> String {
        let text = if comparison.trailing_spaces { format!("trimRight({text})") } else { text.to_owned() };
        match comparison.case {
            CaseSensitivity::Exact => text,
            CaseSensitivity::IgnoreAscii => format!("lower({text})"),
            CaseSensitivity::Ignore => format!("lowerUTF8({text})"),
        }
    }

    fn compares_floats_by_value(&self) -> bool {
        false
    }

    fn select_index_drops(&self, _table: &TableName, _column: &str) -> Option<String> {
        None
    }

    fn render_column_definition(&self, column: &Column) -> String {
        let mut sql = format!("{} {}", quote_identifier(&column.name), types::render_type(column));
        sql.extend(column.default.iter().map(|default| format!(" DEFAULT {default}")));
        sql.extend(types::get_comment(column).map(|comment| format!(" COMMENT '{comment}'")));
        sql
    }
}
