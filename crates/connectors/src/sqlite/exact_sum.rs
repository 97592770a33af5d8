//! Sums of an INTEGER column that are kept by adding and subtracting, although the column can hold floats too.
//!
//! Invariant: a float is added as the integer limbs of its fixed-point form, so subtracting it leaves no remainder.

use bigdecimal::ToPrimitive;
use bigdecimal::num_bigint::BigInt;
use nightload_core::sql::{ExactSum, join_list};
use rusqlite::functions::{Context, FunctionFlags};

/// The function `(float, index)`, whose result is that limb.
const TO_LIMB: &str = "nightload_limb";
/// The function `(integer, limbs…)`, whose result is the float that is closest to their sum.
const FROM_LIMBS: &str = "nightload_from_limbs";
/// The total of a limb has room for 2^31 rows.
const LIMB_BITS: i32 = 32;
const LIMB_COUNT: i32 = 7;
const FRACTION_BITS: i32 = 128;

pub fn register_functions(db: &rusqlite::Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    db.create_scalar_function(TO_LIMB, 2, flags, extract_limb)?;
    db.create_scalar_function(FROM_LIMBS, 1 + LIMB_COUNT, flags, combine_limbs)
}

/// As with SQLite's own `sum`, the result is an integer if all values are, and text counts as the float that it starts with.
pub fn plan_integer_sum() -> ExactSum {
    let if_inexact = |term: &str| format!("CASE WHEN typeof({{value}}) NOT IN ('integer', 'null') THEN {term} END");
    let mut terms = vec!["CASE WHEN typeof({value}) = 'integer' THEN {value} END".to_owned(), if_inexact("1")];
    terms.extend((0..LIMB_COUNT).map(|index| if_inexact(&format!("{TO_LIMB}(CAST({{value}} AS REAL), {index})"))));
    let limbs = join_list(2..terms.len(), |index| format!("{{{index}}}"));
    let sum = format!("CASE WHEN {{1}} = 0 THEN {{0}} ELSE {FROM_LIMBS}({{0}}, {limbs}) END");
    ExactSum { terms, average: format!("CAST({sum} AS REAL) / {{count}}"), sum }
}

fn extract_limb(call: &mut Context<'_>) -> rusqlite::Result<i64> {
    let (value, index): (f64, i32) = (call.get(0)?, call.get(1)?);
    let units = value * 2_f64.powi(FRACTION_BITS);
    if units.fract() != 0.0 || units.abs() >= 2_f64.powi(LIMB_BITS * LIMB_COUNT) {
        let cause = format!("cannot keep an exact sum of {value:e} in an INTEGER column; sum CAST(… AS REAL) instead");
        return Err(rusqlite::Error::UserFunctionError(cause.into()));
    }
    Ok(((units / 2_f64.powi(LIMB_BITS * index)).trunc() % 2_f64.powi(LIMB_BITS)) as i64)
}

fn combine_limbs(call: &mut Context<'_>) -> rusqlite::Result<Option<f64>> {
    let mut units = BigInt::from(call.get::<i64>(0)?) << FRACTION_BITS;
    for index in 0..LIMB_COUNT {
        units += BigInt::from(call.get::<i64>(1 + index as usize)?) << (LIMB_BITS * index);
    }
    Ok(units.to_f64().map(|units| units / 2_f64.powi(FRACTION_BITS)))
}
