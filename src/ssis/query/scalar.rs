//! Scalar T-SQL expressions, and the T-SQL for the casts and functions of the SSIS expression language.
//!
//! Invariant: where the T-SQL can give another result than SSIS does, a caveat says so.

use super::data_type::{DataType, TypeFamily};

/// How a translation can differ from SSIS. Each completes a sentence that starts with a component's name.
pub type Caveats = Vec<&'static str>;

pub const TEXT_COMPARISON: &str =
    "compares text, which SSIS does case-sensitively and the warehouse by the column's collation";
const CONVERSION: &str = "converts values that SSIS and T-SQL may round, parse or format differently";

#[derive(Debug, Clone, PartialEq)]
pub struct Scalar {
    /// Valid as an operand without further parentheses.
    pub sql: String,
    pub family: TypeFamily,
    /// T-SQL distinguishes a condition from a `bit` value, and SSIS does not.
    pub is_predicate: bool,
    pub is_nullable: bool,
}

impl Scalar {
    pub fn new(sql: String, family: TypeFamily) -> Self {
        Self { sql, family, is_predicate: false, is_nullable: true }
    }

    pub fn from_predicate(sql: String, is_nullable: bool) -> Self {
        Self { sql, family: TypeFamily::Boolean, is_predicate: true, is_nullable }
    }

    pub fn from_boolean(value: bool) -> Self {
        Self::new(format!("CAST({} AS bit)", u8::from(value)), TypeFamily::Boolean)
    }

    /// The value of a constant that spells true or false.
    pub fn parse_boolean(&self) -> Option<bool> {
        match self.sql.to_lowercase().trim_start_matches('n').trim_matches('\'') {
            "0" | "false" | "cast(0 as bit)" => Some(false),
            "1" | "true" | "cast(1 as bit)" => Some(true),
            _ => None,
        }
    }

    pub fn to_predicate(&self) -> String {
        if self.is_predicate { self.sql.clone() } else { format!("({} <> 0)", self.sql) }
    }

    pub fn into_value(self) -> Self {
        if !self.is_predicate {
            return self;
        }
        Self::new(format!("CAST({} AS bit)", self.render_case("1", "0")), TypeFamily::Boolean)
    }

    /// `self ? if_true : if_false`, which is NULL if the condition is.
    pub fn render_case(&self, if_true: &str, if_false: &str) -> String {
        let condition = self.to_predicate();
        let otherwise = if self.is_nullable { format!("WHEN NOT {condition} THEN") } else { "ELSE".to_owned() };
        format!("CASE WHEN {condition} THEN {if_true} {otherwise} {if_false} END")
    }

    /// SSIS fails on a text that is too long unless `ignores_truncation`, whereas a T-SQL cast would truncate it.
    pub fn cast(self, target: &DataType, ignores_truncation: bool, caveats: &mut Caveats) -> Result<Self, String> {
        use TypeFamily::{Boolean, Decimal, Float, Integer, Text, Time};
        if target.sql.is_empty() {
            return Err("converts to a type that T-SQL lacks".to_owned());
        }
        if let Some(constant) = self.parse_boolean().filter(|_| target.family == Boolean) {
            return Ok(Self::from_boolean(constant));
        }
        let value = self.into_value();
        let sql = match (value.family, target.family) {
            (Text, Text) if !ignores_truncation => value.sql,
            (Integer, Integer) if target.sql == "int" => value.sql,
            (Boolean, Boolean) => value.sql,
            (Text, Text | Integer) | (Integer, _) | (Decimal | Float, Float) | (Time, Time) => {
                format!("CAST({} AS {})", value.sql, target.sql)
            }
            (source_family, target_family) => {
                caveats.push(CONVERSION);
                match (source_family, target_family) {
                    (Time, Text) => format!("CONVERT({}, {}, 121)", target.sql, value.sql),
                    (Decimal | Float, Integer) => format!("CAST(ROUND({}, 0) AS {})", value.sql, target.sql),
                    _ => format!("CAST({} AS {})", value.sql, target.sql),
                }
            }
        };
        Ok(Self::new(sql, target.family))
    }
}

pub fn translate_operator(operator: &str, left: Scalar, right: Scalar, caveats: &mut Caveats) -> Scalar {
    use TypeFamily::{Decimal, Float, Integer, Text};
    if let Some((_, keyword)) = [("&&", "AND"), ("||", "OR")].into_iter().find(|(symbol, _)| *symbol == operator) {
        let sql = format!("({} {keyword} {})", left.to_predicate(), right.to_predicate());
        return Scalar::from_predicate(sql, left.is_nullable || right.is_nullable);
    }
    let (left, right) = (left.into_value(), right.into_value());
    let families = [left.family, right.family];
    let sql_operator = match operator {
        "==" => "=",
        "!=" => "<>",
        other => other,
    };
    let sql = format!("({} {sql_operator} {})", left.sql, right.sql);
    if ["==", "!=", "<", "<=", ">", ">="].contains(&operator) {
        caveats.extend(families.contains(&Text).then_some(TEXT_COMPARISON));
        return Scalar::from_predicate(sql, true);
    }
    let family = [Text, Float, Decimal, Integer].into_iter().find(|family| families.contains(family));
    if operator == "/" && family == Some(Decimal) {
        caveats.push("divides decimals, whose last digits SSIS and T-SQL may round differently");
    }
    Scalar::new(sql, family.unwrap_or_default())
}

/// `name` is in upper case.
pub fn translate_function(name: &str, arguments: Vec<Scalar>, caveats: &mut Caveats) -> Result<Scalar, String> {
    use TypeFamily::{Float, Integer, Text, Time};
    let arguments: Vec<_> = arguments.into_iter().map(Scalar::into_value).collect();
    let first_family = arguments.first().map(|argument| argument.family).unwrap_or_default();
    let arguments: Vec<_> = arguments.iter().map(|argument| argument.sql.as_str()).collect();
    let same_call = format!("{name}({})", arguments.join(", "));
    caveats.extend(matches!(name, "REPLACE" | "FINDSTRING").then_some(TEXT_COMPARISON));
    let (sql, family) = match (name, arguments.as_slice()) {
        ("ISNULL", [value]) => return Ok(Scalar::from_predicate(format!("({value} IS NULL)"), false)),
        ("REPLACENULL", [value, default]) => (format!("COALESCE({value}, {default})"), first_family),
        ("UPPER" | "LOWER" | "LTRIM" | "RTRIM" | "REVERSE", [_])
        | ("LEFT" | "RIGHT" | "REPLICATE", [_, _])
        | ("SUBSTRING" | "REPLACE", [_, _, _]) => (same_call, Text),
        ("TRIM", [text]) => (format!("LTRIM(RTRIM({text}))"), Text),
        // T-SQL's LEN ignores trailing spaces.
        ("LEN", [text]) => (format!("(LEN({text} + N'.') - 1)"), Integer),
        ("FINDSTRING", [text, pattern, "1"]) => (format!("CHARINDEX({pattern}, {text})"), Integer),
        ("YEAR" | "MONTH" | "DAY", [_]) => (same_call, Integer),
        ("ABS" | "CEILING" | "FLOOR" | "SIGN", [_]) | ("ROUND", [_, _]) => (same_call, first_family),
        ("SQRT" | "SQUARE" | "EXP", [_]) => (same_call, Float),
        ("POWER", [base, exponent]) => (format!("POWER(CAST({base} AS float), {exponent})"), Float),
        ("DATEPART", [part, time]) => (format!("DATEPART({}, {time})", translate_date_part(part, caveats)?), Integer),
        ("DATEADD", [part, count, time]) => {
            (format!("DATEADD({}, {count}, {time})", translate_date_part(part, caveats)?), Time)
        }
        ("DATEDIFF", [part, start, end]) => {
            caveats.push("uses DATEDIFF, for which SSIS and T-SQL may count partial periods differently");
            (format!("DATEDIFF({}, {start}, {end})", translate_date_part(part, caveats)?), Integer)
        }
        _ => return Err(format!("calls {name}, which has no translation")),
    };
    Ok(Scalar::new(sql, family))
}

/// `literal` is a T-SQL text constant, such as `N'dd'`.
fn translate_date_part(literal: &str, caveats: &mut Caveats) -> Result<&'static str, String> {
    let part = match literal.to_lowercase().trim_start_matches('n').trim_matches('\'') {
        "year" | "yy" | "yyyy" => "year",
        "quarter" | "qq" | "q" => "quarter",
        "month" | "mm" | "m" => "month",
        "dayofyear" | "dy" | "y" => "dayofyear",
        "day" | "dd" | "d" => "day",
        "week" | "wk" | "ww" => "week",
        "weekday" | "dw" | "w" => "weekday",
        "hour" | "hh" => "hour",
        "minute" | "mi" | "n" => "minute",
        "second" | "ss" | "s" => "second",
        "millisecond" | "ms" => "millisecond",
        _ => return Err("names an unknown date part".to_owned()),
    };
    caveats.extend(part.starts_with("week").then_some("uses weeks, which in T-SQL depend on the login's DATEFIRST"));
    Ok(part)
}
