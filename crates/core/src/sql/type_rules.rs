//! The part of a dialect that resolves, converts and widens column types.

use std::collections::HashMap;

use sqlparser::ast::Expr;

use crate::Result;
use crate::model::{Column, Type, Value};

/// Asks the warehouse for the column that a SQL value would make.
pub type DescribeValue<'a> = dyn FnMut(&str) -> Result<Column> + 'a;

/// Where the decimals in a warehouse column come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DecimalColumn {
    /// From a source column of this type.
    Copied(Type),
    /// From a computation, whose results the warehouse may have rounded.
    Computed,
}

pub trait TypeRules {
    /// The type that `type_name` names in `types`.
    fn resolve_declared_type(&self, type_name: &str, describe_value: &mut DescribeValue<'_>) -> Result<DeclaredType>;

    /// SQL for `value`, of type `from`, as the `declared` type. It may round, and fails on an overflow.
    fn cast_to_declared(&self, value: &str, from: Type, declared: &DeclaredType) -> String;

    /// The column that `stored` becomes when its source changes type, given the `closest` column to the new type.
    /// It loses nothing of the source's values, nor of the stored ones if the table `keeps_old_rows`.
    fn widen_column(&self, stored: &Column, closest: &Column, _keeps_old_rows: bool) -> Option<Column> {
        closest.ty.can_hold(stored.ty).then(|| closest.clone())
    }

    /// Whether `column` has a limit that its logical type does not show, and rounds or truncates to it.
    fn has_hidden_limit(&self, _column: &Column) -> bool {
        false
    }

    /// Whether the dynamically typed column `stored` converts values that `closest` would store as they are.
    fn coerces_values(&self, _stored: &Column, _closest: &Column) -> bool {
        false
    }

    /// Whether the dynamically typed `column` converts `value` to one from which it cannot be recovered.
    fn coerces_irreversibly(&self, _value: Value<'_>, _column: &Column) -> bool {
        false
    }

    /// Whether `Statement::AlterColumn` has SQL that a user can run.
    fn has_alter_column_sql(&self) -> bool {
        true
    }

    /// SQL for `time` rounded by its seventh fractional `digit`, as `Conversion::Declared` rounds it.
    /// `None` if the warehouse never stores that digit in a column of its own.
    fn render_rounded_time(&self, _time: &str, _digit: &str, _ty: Type) -> Option<String> {
        None
    }

    /// Like `render_rounded_time`, for the text that the loader writes for `time` with its `digit`.
    fn render_time_as_text(&self, _time: &str, _digit: &str, _ty: Type) -> Option<String> {
        None
    }

    /// `text` in lower case by Unicode's rules, whatever the warehouse's locale is.
    fn render_unicode_lowercase(&self, text: &str) -> String {
        format!("LOWER({text})")
    }

    /// `text` in a form that sorts by code point.
    fn render_code_point_order(&self, text: &str) -> String {
        text.to_owned()
    }

    /// Makes `tree` compute exactly with the `columns` that are decimals in the source, given by their SQL.
    fn rewrite_decimals(&self, _tree: &mut Expr, _columns: &HashMap<&str, DecimalColumn>) {}

    /// Makes `node`, an arithmetic operator or a call whose operands are numbers, compute with them as decimals.
    fn rewrite_decimal_operation(&self, _node: &mut Expr) {}

    /// If the decimal type `ty` is stored as text: SQL over `{0}` that is equal for equal numbers of any type.
    fn format_decimal_key(&self, _ty: Type) -> Option<String> {
        None
    }

    /// If the decimal type `ty` is stored as text: SQL over `{0}` that sorts as the numbers do.
    fn format_decimal_sort_key(&self, _ty: Type) -> Option<String> {
        None
    }

    /// If the decimal type `ty` is stored as text: SQL for `{0}` as a number, which fails if that would lose digits.
    fn format_exact_number(&self, _ty: Type) -> Option<String> {
        None
    }
}

#[derive(Debug, Clone)]
pub struct DeclaredType {
    /// As the warehouse's catalog would describe a column of the type.
    pub column: Column,
    /// The logical type with its declared limits.
    pub ty: Type,
    /// Only the warehouse knows how it stores a value of this type, as with `jsonb`.
    pub needs_sql_cast: bool,
    /// The type stands for times both with and without a zone, so the source decides.
    pub is_zone_neutral: bool,
}

impl DeclaredType {
    pub fn new(column: Column) -> Self {
        Self { ty: column.ty, needs_sql_cast: false, is_zone_neutral: false, column }
    }

    /// The type that values of `from` get.
    pub fn adapt_to_source(&self, from: Type) -> Self {
        match (self.ty, from) {
            (Type::Instant(digits), Type::Date | Type::Timestamp(_)) if self.is_zone_neutral => {
                Self::new(Column { ty: Type::Timestamp(digits), ..self.column.clone() })
            }
            _ => self.clone(),
        }
    }
}
