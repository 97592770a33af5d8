//! Exact `sum` and `avg` of decimals, as aggregate and window functions. Their results are text.

use bigdecimal::BigDecimal;
use rusqlite::functions::{Aggregate, Context, FunctionFlags, WindowAggregate};

use super::decimal::{divide_decimals, format_argument, parse_decimal};

/// Both names start with `decimal::DECIMAL`, which marks a call as a decimal.
pub const SUM: &str = "nightload_decimal_sum";
pub const AVERAGE: &str = "nightload_decimal_avg";

pub fn register_functions(db: &rusqlite::Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    db.create_window_function(SUM, 1, flags, TotalFunction::Sum)?;
    db.create_window_function(AVERAGE, 1, flags, TotalFunction::Average)
}

enum TotalFunction {
    Sum,
    Average,
}

#[derive(Default)]
struct Total {
    finite_sum: BigDecimal,
    value_count: i64,
    nan_count: i64,
    infinity_count: i64,
    negative_infinity_count: i64,
}

impl Total {
    /// `weight` is 1 to add the argument of `call`, and -1 to remove it.
    fn add_argument(&mut self, call: &Context<'_>, weight: i64) -> rusqlite::Result<()> {
        let Some(text) = format_argument(call.get_raw(0)) else { return Ok(()) };
        self.value_count += weight;
        match (parse_decimal(&text), text.as_str()) {
            (Some(number), _) if weight > 0 => self.finite_sum += number,
            (Some(number), _) => self.finite_sum -= number,
            (None, "NaN") => self.nan_count += weight,
            (None, "Infinity") => self.infinity_count += weight,
            (None, "-Infinity") => self.negative_infinity_count += weight,
            (None, _) => {
                return Err(rusqlite::Error::UserFunctionError(format!("cannot add '{text}' to a decimal").into()));
            }
        }
        Ok(())
    }
}

impl Aggregate<Total, Option<String>> for TotalFunction {
    fn init(&self, _call: &mut Context<'_>) -> rusqlite::Result<Total> {
        Ok(Total::default())
    }

    fn step(&self, call: &mut Context<'_>, total: &mut Total) -> rusqlite::Result<()> {
        total.add_argument(call, 1)
    }

    fn finalize(&self, _call: &mut Context<'_>, mut total: Option<Total>) -> rusqlite::Result<Option<String>> {
        self.value(total.as_mut())
    }
}

impl WindowAggregate<Total, Option<String>> for TotalFunction {
    fn value(&self, total: Option<&mut Total>) -> rusqlite::Result<Option<String>> {
        let Some(total) = total.filter(|total| total.value_count > 0) else { return Ok(None) };
        Ok(Some(match (total.nan_count, total.infinity_count, total.negative_infinity_count, self) {
            (0, 0, 0, Self::Sum) => total.finite_sum.to_plain_string(),
            (0, 0, 0, Self::Average) => divide_decimals(&total.finite_sum, &total.value_count.into()).to_plain_string(),
            (0, _, 0, _) => "Infinity".to_owned(),
            (0, 0, _, _) => "-Infinity".to_owned(),
            _ => "NaN".to_owned(),
        }))
    }

    fn inverse(&self, call: &mut Context<'_>, total: &mut Total) -> rusqlite::Result<()> {
        total.add_argument(call, -1)
    }
}
