//! Exact decimal arithmetic for users' expressions, since SQLite has only integers and floats.

use bigdecimal::num_bigint::Sign;
use bigdecimal::{BigDecimal, RoundingMode, Signed, ToPrimitive, Zero};
use nightload_core::model::FLOAT_DIGITS;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::{Value as SqlValue, ValueRef};

use super::values::read_value;

/// The function `(operation, left, right)`, whose result is a decimal, and the collation that orders decimals.
pub const DECIMAL: &str = "nightload_decimal";
/// The function `(decimal, is_rounded)`, whose result is the decimal as SQLite can store it.
pub const TO_NUMBER: &str = "nightload_number";
/// The function `(value)`, which returns a result of `TO_NUMBER` unless that is text.
pub const REQUIRE_NUMBER: &str = "nightload_require_number";
/// The function `(decimal)`, whose result sorts as the number does.
pub const SORT_KEY: &str = "nightload_sort_key";
/// Gives every exponent in a sort key ten digits.
const EXPONENT_BIAS: i64 = 5_000_000_000;
/// The significant digits of a quotient.
const QUOTIENT_PRECISION: u64 = 38;
/// A quotient below this keeps at least six fractional digits as a float.
const MAX_FLOAT_QUOTIENT: f64 = 1e9;
/// Bounds the memory that an exponent or a scale can claim.
const MAX_SCALE: i64 = 200_000;

pub fn register_functions(db: &rusqlite::Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    db.create_scalar_function(DECIMAL, 3, flags, compute_decimal)?;
    db.create_scalar_function(TO_NUMBER, 2, flags, convert_to_number)?;
    db.create_scalar_function(REQUIRE_NUMBER, 1, flags, require_number)?;
    db.create_scalar_function(SORT_KEY, 1, flags, |call| {
        Ok(format_argument(call.get_raw(0)).as_deref().map(build_sort_key))
    })?;
    db.create_collation(DECIMAL, |left, right| build_sort_key(left).cmp(&build_sort_key(right)))
}

pub fn parse_decimal(text: &str) -> Option<BigDecimal> {
    let number: BigDecimal = text.trim().parse().ok()?;
    (number.fractional_digit_count().abs() <= MAX_SCALE).then_some(number)
}

pub fn format_argument(argument: ValueRef<'_>) -> Option<String> {
    match argument {
        ValueRef::Null => None,
        _ => read_value(argument).map(|value| value.to_string()),
    }
}

pub fn divide_decimals(dividend: &BigDecimal, divisor: &BigDecimal) -> BigDecimal {
    (dividend / divisor).with_prec(QUOTIENT_PRECISION).normalized()
}

fn compute_decimal(call: &mut Context<'_>) -> rusqlite::Result<Option<String>> {
    let operation = call.get_raw(0).as_str()?;
    let (Some(left_text), Some(right_text)) = (format_argument(call.get_raw(1)), format_argument(call.get_raw(2)))
    else {
        return Ok(None);
    };
    let (Some(left), Some(right)) = (parse_decimal(&left_text), parse_decimal(&right_text)) else {
        return match operation {
            "read" | "round" if ["Infinity", "-Infinity"].contains(&left_text.as_str()) => Ok(Some(left_text)),
            // A grouped expression may return other text too, which is its own key.
            "normalize" | "read_rounded" => Ok(Some(left_text)),
            _ if left_text == "NaN" || right_text == "NaN" => Ok(Some("NaN".to_owned())),
            _ => {
                let cause = format!("cannot compute `{operation}` of the decimals '{left_text}' and '{right_text}'");
                Err(rusqlite::Error::UserFunctionError(cause.into()))
            }
        };
    };
    let round = |mode| left.with_scale_round(right.to_i64().unwrap_or(0).clamp(-MAX_SCALE, MAX_SCALE), mode);
    let result = match operation {
        "+" => left + right,
        "-" => left - right,
        "*" => left * right,
        // As SQLite's own operators do.
        "/" | "%" if right.is_zero() => return Ok(None),
        "/" => divide_decimals(&left, &right),
        "%" => left % right,
        "round" => round(RoundingMode::HalfUp),
        "trunc" => round(RoundingMode::Down),
        "floor" => round(RoundingMode::Floor),
        "ceil" | "ceiling" => round(RoundingMode::Ceiling),
        "abs" => left.abs(),
        "sign" => left.signum(),
        "normalize" => left.normalized(),
        // Further digits of a float are its rounding error.
        "read_rounded" if matches!(call.get_raw(1), ValueRef::Real(_)) => {
            left.with_prec(FLOAT_DIGITS.into()).normalized()
        }
        _ => left,
    };
    Ok(Some(result.to_plain_string()))
}

/// An integer or a float where that loses nothing, and otherwise text.
/// A quotient, or a result of rounded values, is a float if it is small.
fn convert_to_number(call: &mut Context<'_>) -> rusqlite::Result<SqlValue> {
    let Some(text) = format_argument(call.get_raw(0)) else { return Ok(SqlValue::Null) };
    let Some(number) = parse_decimal(&text).map(|number| number.normalized()) else { return Ok(SqlValue::Text(text)) };
    if let Some(integer) = number.to_i64().filter(|_| number.is_integer()) {
        return Ok(SqlValue::Integer(integer));
    }
    let is_rounded: bool = call.get(1)?;
    let is_short = number.digits() <= u64::from(FLOAT_DIGITS);
    Ok(match text.parse::<f64>() {
        Ok(float) if float.is_normal() && (is_short || is_rounded && float.abs() < MAX_FLOAT_QUOTIENT) => {
            SqlValue::Real(float)
        }
        _ => SqlValue::Text(text),
    })
}

fn require_number(call: &mut Context<'_>) -> rusqlite::Result<SqlValue> {
    match call.get(0)? {
        SqlValue::Text(text) => {
            let cause = format!(
                "a recomputed part or a RANGE frame of the query reads the decimal {text}, but SQLite's numbers have \
                 at most {FLOAT_DIGITS} digits; round it, or CAST it to TEXT or REAL, in a table of its own that `ref` \
                 reads"
            );
            Err(rusqlite::Error::UserFunctionError(cause.into()))
        }
        number => Ok(number),
    }
}

/// Text that sorts as the decimal `text` does. As in PostgreSQL, NaN is greater than every number.
fn build_sort_key(text: &str) -> String {
    let Some(number) = parse_decimal(text) else {
        return match text {
            "-Infinity" => "0",
            "Infinity" => "4",
            _ => "5",
        }
        .to_owned();
    };
    let (significand, scale) = number.normalized().into_bigint_and_exponent();
    let digits = significand.magnitude().to_string();
    let exponent = digits.len() as i64 - scale;
    match significand.sign() {
        Sign::Minus => {
            let complement: String = digits.bytes().map(|digit| char::from(b'9' - digit + b'0')).collect();
            // The last character sorts after every digit, so that -0.1 follows -0.11.
            format!("1{}{complement}~", EXPONENT_BIAS - exponent)
        }
        Sign::NoSign => "2".to_owned(),
        Sign::Plus => format!("3{}{digits}", EXPONENT_BIAS + exponent),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sort_keys_have_the_order_of_the_numbers() {
        let ascending =
            "-Infinity -100 -99.5 -1 -0.11 -0.1 -0.09 0 0.009 0.1 0.11 9 10 10.000000000000000001 Infinity NaN";
        assert!(ascending.split(' ').map(build_sort_key).is_sorted_by(|left, right| left < right));
        assert_eq!(["-1.50", "0.0", "1e2"].map(build_sort_key), ["-1.5", "0", "100"].map(build_sort_key));
    }
}
