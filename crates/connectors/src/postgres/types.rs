//! Maps PostgreSQL's types to logical types and back, and parses their text form.
//!
//! Invariant: a type with no logical counterpart is `Type::Other`, and is carried as text.

use lazy_regex::regex_replace_all;
use nightload_core::model::{Column, ConversionError, Type, Value, WireFormat};

const BYTEA: u32 = 17;
const FLOAT4: u32 = 700;
pub const BPCHAR: u32 = 1042;
/// Types below this are the same in every database.
pub const FIRST_USER_OID: u32 = 10_000;

pub fn to_logical_type(oid: u32, modifier: i32) -> Type {
    let size = u32::try_from(modifier - 4).ok();
    let digits = u8::try_from(modifier).unwrap_or(6);
    match oid {
        16 => Type::Bool,
        BYTEA => Type::Bytes(None),
        20 => Type::Int64,
        21 => Type::Int16,
        23 => Type::Int32,
        25 => Type::TEXT,
        FLOAT4 => Type::Float32,
        701 => Type::Float64,
        BPCHAR | 1043 => Type::Text(size),
        1082 => Type::Date,
        1083 => Type::Time(digits),
        1114 => Type::Timestamp(digits),
        1184 => Type::Instant(digits),
        // The scale is a signed number of 11 bits.
        1700 => Type::Decimal(size.map(|size| ((size >> 16) as u16, ((size & 0x7FF) as i16 ^ 0x400) - 0x400))),
        2950 => Type::Uuid,
        _ => Type::Other,
    }
}

/// The type that holds every value of `ty`, and its name.
pub fn find_closest_type(ty: Type) -> (Type, String) {
    let format_time_type = |name: &str, digits: u8, zone: &str| match digits {
        6 => format!("{name} {zone} time zone"),
        _ => format!("{name}({digits}) {zone} time zone"),
    };
    let name = match ty {
        Type::Bool => "boolean".into(),
        Type::Int16 => "smallint".into(),
        Type::Int32 => "integer".into(),
        Type::Int64 => "bigint".into(),
        Type::Float32 => "real".into(),
        Type::Float64 => "double precision".into(),
        Type::Decimal(Some((precision, scale))) if (0..=precision as i16).contains(&scale) => {
            format!("numeric({precision},{scale})")
        }
        Type::Decimal(_) => return (Type::Decimal(None), "numeric".into()),
        Type::Text(Some(length)) => format!("character varying({length})"),
        Type::Bytes(_) => return (Type::Bytes(None), "bytea".into()),
        Type::Date => "date".into(),
        Type::Time(digits @ ..=6) => format_time_type("time", digits, "without"),
        Type::Timestamp(digits @ ..=6) => format_time_type("timestamp", digits, "without"),
        Type::Instant(digits @ ..=6) => format_time_type("timestamp", digits, "with"),
        Type::Uuid => "uuid".into(),
        Type::Text(None) | Type::Other | Type::Time(_) | Type::Timestamp(_) | Type::Instant(_) => {
            return (Type::TEXT, "text".into());
        }
    };
    (ty, name)
}

/// Appends the cell for a value in the server's text form.
pub fn parse_text(text: &[u8], column: &Column, out: &mut Vec<u8>) -> Result<(), ConversionError> {
    let build_error = || ConversionError::new(Value::Bytes(text), column);
    let decoded = column.wire_format.decode_text(text);
    let text = match std::str::from_utf8(&decoded) {
        Ok(text) => text,
        // The conversion of this cell fails, and knows the row's key.
        Err(_) if column.wire_format.may_be_invalid_utf8() => {
            out.extend_from_slice(&decoded);
            return Ok(());
        }
        Err(_) => return Err(build_error()),
    };
    if let WireFormat::ScaledMoney(scale) = column.wire_format {
        return Value::Text(&rescale_money(text, scale)).encode(column, out);
    }
    let value = match column.ty {
        Type::Bool => Some(Value::Bool(text == "t")),
        Type::Int16 | Type::Int32 | Type::Int64 => text.parse().ok().map(Value::Int),
        Type::Float32 => text.parse::<f32>().ok().map(|number| Value::Float(number.into())),
        Type::Float64 => text.parse().ok().map(Value::Float),
        Type::Bytes(_) => {
            let digits = text.strip_prefix("\\x").ok_or_else(build_error)?;
            let start = out.len();
            out.resize(start + digits.len() / 2, 0);
            return hex::decode_to_slice(digits, &mut out[start..]).map_err(|_| build_error());
        }
        _ => Some(Value::Text(text)),
    };
    value.ok_or_else(build_error)?.encode(column, out)
}

/// Rewrites each amount in `text`, such as `-$1,234.56`, as a number with `scale` fractional digits.
fn rescale_money(text: &str, scale: i16) -> String {
    let rescaled = regex_replace_all!(r#""?(-?)\$([\d,]+\.\d\d)"?"#, text, |_, sign, amount: &str| {
        let scale = usize::from(scale.unsigned_abs());
        let units = amount.replace([',', '.'], "");
        let digits = format!("{:0>1$}", units.trim_start_matches('0'), scale + 1);
        let (integer_part, fraction) = digits.split_at(digits.len() - scale);
        let point = if fraction.is_empty() { "" } else { "." };
        format!("{sign}{integer_part}{point}{fraction}")
    });
    rescaled.into_owned()
}
