//! Declared types, and changes of type, in a PostgreSQL warehouse.

use lazy_regex::{regex_is_match, regex_replace_all};
use nightload_core::Result;
use nightload_core::model::{Column, Type};
use nightload_core::sql::{DeclaredType, DescribeValue, Dialect, TypeRules};

use super::dialect::PostgresDialect;

/// Types without a logical type, each of which holds every value of those before it in its list.
const WIDENINGS: &[&[&str]] = &[
    &["smallint[]", "integer[]", "bigint[]", "numeric[]"],
    &["real[]", "double precision[]"],
    &["character varying[]", "text[]"],
    &["text[]", "character varying[]"],
    &["date[]", "timestamp without time zone[]"],
    &["int4range", "int8range"],
    &["cidr", "inet"],
    &["jsonb", "json"],
];

/// `native` without its length, precision or interval fields.
fn remove_modifiers(native: &str) -> String {
    let plain = regex_replace_all!(r"\([-\d,]+\)", native, "");
    let (element, brackets) = plain.split_at(plain.find('[').unwrap_or(plain.len()));
    let element = match element {
        // Without a length, these two would have a length of 1.
        "character" => "bpchar",
        "bit" | "\"bit\"" => "bit varying",
        _ if element.starts_with("interval ") => "interval",
        _ => element,
    };
    format!("{element}{brackets}")
}

fn holds_every_value(wide: &str, narrow: &str) -> bool {
    let is_listed = |types: &&[&str]| types.iter().skip_while(|ty| **ty != narrow).any(|ty| *ty == wide);
    wide == narrow || WIDENINGS.iter().any(is_listed)
}

impl TypeRules for PostgresDialect {
    fn resolve_declared_type(&self, type_name: &str, describe_value: &mut DescribeValue<'_>) -> Result<DeclaredType> {
        let described = describe_value(&format!("CAST(NULL AS {type_name})"))?;
        // Even a type that only this database has is the warehouse's own.
        let column = self.map_column(&Column { engine: self.engine(), ..described }, false);
        let needs_sql_cast = column.ty == Type::Other || column.text_comparison.trailing_spaces;
        Ok(DeclaredType { needs_sql_cast, ..DeclaredType::new(column) })
    }

    fn cast_to_declared(&self, value: &str, from: Type, declared: &DeclaredType) -> String {
        let native = &declared.column.native;
        match declared.ty {
            // A CAST would truncate. This is the length check of an assignment, whose modifier is the length plus 4.
            Type::Text(Some(length)) => {
                let function = if declared.column.text_comparison.trailing_spaces { "bpchar" } else { "varchar" };
                format!("pg_catalog.\"{function}\"(CAST({value} AS {function}), {}, false)", length + 4)
            }
            // The assignment to the column checks the length.
            Type::Other if regex_is_match!("^(character|bit)", native) => {
                format!("CAST({value} AS {})", remove_modifiers(native))
            }
            // Only `integer` has casts from and to `boolean`, and it takes any number but 0 for true.
            ty if from == Type::Bool && ty.is_number() => format!("CAST(CAST({value} AS integer) AS {native})"),
            Type::Bool if from.is_number() => format!("CAST(CAST({value} AS text) AS boolean)"),
            _ => format!("CAST({value} AS {native})"),
        }
    }

    fn widen_column(&self, stored: &Column, closest: &Column, keeps_old_rows: bool) -> Option<Column> {
        if closest.ty != Type::Other || !keeps_old_rows {
            return closest.ty.can_hold(stored.ty).then(|| closest.clone());
        }
        let old = remove_modifiers(&stored.native);
        let new = remove_modifiers(&closest.native);
        let native = if holds_every_value(&new, &old) { new } else { holds_every_value(&old, &new).then_some(old)? };
        Some(Column { native, ..closest.clone() })
    }

    fn render_rounded_time(&self, time: &str, digit: &str, ty: Type) -> Option<String> {
        let max_time = if matches!(ty, Type::Time(_)) { "23:59:59.999999" } else { "9999-12-31 23:59:59.999999" };
        Some(format!(
            "CASE WHEN {digit} >= 5 AND {time} < '{max_time}' THEN {time} + interval '1 microsecond' ELSE {time} END"
        ))
    }

    fn render_time_as_text(&self, time: &str, digit: &str, ty: Type) -> Option<String> {
        let date_pattern = if matches!(ty, Type::Time(_)) { "" } else { "YYYY-MM-DD " };
        let offset = if matches!(ty, Type::Instant(_)) { "+00:00" } else { "" };
        let all_digits = format!("to_char({time}, '{date_pattern}HH24:MI:SS.US') || {digit}");
        Some(format!("(rtrim(rtrim({all_digits}, '0'), '.') || '{offset}')"))
    }

    fn render_unicode_lowercase(&self, text: &str) -> String {
        format!("LOWER(({text}) COLLATE \"und-x-icu\")")
    }

    fn render_code_point_order(&self, text: &str) -> String {
        format!("(({text}) COLLATE \"C\")")
    }

    fn has_hidden_limit(&self, column: &Column) -> bool {
        column.ty == Type::Other && (column.native == "money" || remove_modifiers(&column.native) != column.native)
    }
}
