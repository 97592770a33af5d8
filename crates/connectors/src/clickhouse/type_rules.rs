//! Declared types in a ClickHouse warehouse.
//!
//! Invariant: a value that does not fit its declared type raises an error.

use nightload_core::model::Type;
use nightload_core::sql::{DeclaredType, DescribeValue, Dialect, TypeRules};
use nightload_core::{Error, Result};
use sqlparser::parser::Parser;

use super::dialect::ClickHouseDialect;

impl TypeRules for ClickHouseDialect {
    fn resolve_declared_type(&self, type_name: &str, describe_value: &mut DescribeValue<'_>) -> Result<DeclaredType> {
        // ClickHouse's type names are case-sensitive. The parser normalizes those that it knows.
        let syntax = self.parser();
        let parsed = Parser::new(&*syntax).try_with_sql(type_name).and_then(|mut parser| parser.parse_data_type());
        let normalized_name = parsed.map_or_else(|_| type_name.to_owned(), |data_type| data_type.to_string());
        let described = describe_value(&format!("CAST(NULL AS Nullable({normalized_name}))"))?;
        let column = self.map_column(&described, false);
        // The codec writes one ClickHouse type for each logical type, and times in UTC.
        if column.native.replace(", 'UTC'", "") != described.native.replace(", 'UTC'", "") {
            return Err(Error::setup(
                format!("`{type_name}` is not a type that nightload writes to ClickHouse"),
                "use Bool, Int16, Int32, Int64, Float32, Float64, Decimal(p, s), String, Date32, DateTime64(n) or UUID",
            ));
        }
        Ok(DeclaredType { is_zone_neutral: true, ..DeclaredType::new(column) })
    }

    fn render_unicode_lowercase(&self, text: &str) -> String {
        format!("lowerUTF8({text})")
    }

    fn cast_to_declared(&self, value: &str, from: Type, declared: &DeclaredType) -> String {
        let (scale, bounds) = match declared.ty {
            Type::Bool => (0, Some((0.0, 2.0))),
            Type::Int16 => (0, Some((-(2_f64.powi(15)), 2_f64.powi(15)))),
            Type::Int32 => (0, Some((-(2_f64.powi(31)), 2_f64.powi(31)))),
            Type::Int64 if !from.is_integer() => (0, Some((-(2_f64.powi(63)), 2_f64.powi(63)))),
            Type::Float32 if from == Type::Float64 => (0, Some((f32::MIN.into(), f64::from(f32::MAX).next_up()))),
            Type::Decimal(Some((precision, scale))) => {
                let limit = 10_f64.powi(i32::from(precision) - i32::from(scale));
                (scale, Some(((-limit).next_up(), limit)))
            }
            _ => (0, None),
        };
        // A CAST truncates, wraps around, and gives NULL for text that it cannot read.
        let rounded = match (from, declared.ty) {
            (Type::Decimal(_) | Type::Float32 | Type::Float64, Type::Decimal(_)) => format!("round({value}, {scale})"),
            (Type::Decimal(_) | Type::Float32 | Type::Float64, to) if to.is_integer() => format!("round({value})"),
            (Type::Timestamp(_) | Type::Instant(_), Type::Instant(digits @ ..6)) => {
                format!("addMicroseconds({value}, {})", 10_i64.pow(u32::from(6 - digits)) / 2)
            }
            _ => value.to_owned(),
        };
        let cast = format!("CAST({rounded} AS Nullable({}))", declared.column.native);
        let mut is_invalid = format!("isNotNull({value}) AND isNull({cast})");
        if let Some((min, end)) = bounds {
            let number = format!("toFloat64OrNull(toString({rounded}))");
            is_invalid += &format!(" OR isFinite({number}) AND ({number} < {min:e} OR {number} >= {end:e})");
        }
        format!("if(throwIf(ifNull({is_invalid}, 0), 'a value does not fit its type in types'), NULL, {cast})")
    }
}
