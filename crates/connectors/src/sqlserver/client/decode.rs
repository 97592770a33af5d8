//! Decodes TDS values into cells.
//!
//! Invariant: a value is never rounded or replaced silently. Text that is invalid in its encoding is marked as
//! undecoded.

use std::borrow::Cow;

use encoding_rs::DecoderResult;
use mssql_tds::datatypes::column_values::{
    SqlDate, SqlDateTime, SqlDateTime2, SqlDateTimeOffset, SqlMoney, SqlSmallDateTime, SqlSmallMoney, SqlTime, SqlXml,
};
use mssql_tds::datatypes::decoder::DecimalParts;
use mssql_tds::datatypes::sql_json::SqlJson;
use mssql_tds::datatypes::sql_string::EncodingType;
use mssql_tds::datatypes::sql_vector::SqlVector;
use nightload_core::model::decimal::Decimal;
use nightload_core::model::time::MICROS_PER_DAY;
use nightload_core::model::{Cell, Column, ConversionError, DateTimeValue, RowWriter, Type, Value, decimal};
use uuid::Uuid;

use crate::sqlserver::types::{DAYS_FROM_1900, DAYS_FROM_YEAR_1};

/// Writes one row. The driver's callbacks cannot fail, so the first value that does not fit is kept for afterwards.
pub struct Decoder<'a> {
    columns: &'a [Column],
    out: RowWriter<'a>,
    buffer: &'a mut Vec<u8>,
    pub conversion_error: Option<ConversionError>,
}

impl<'a> Decoder<'a> {
    pub fn new(columns: &'a [Column], out: RowWriter<'a>, buffer: &'a mut Vec<u8>) -> Self {
        Self { columns, out, buffer, conversion_error: None }
    }

    #[inline]
    fn write_cell_with_column(
        &mut self,
        index: usize,
        write: impl FnOnce(&Column, &mut Vec<u8>, &mut Vec<u8>) -> Result<(), ConversionError>,
    ) {
        let Some(column) = self.columns.get(index) else { return };
        if let Err(conversion_error) = self.out.write_cell_with(|out| write(column, self.buffer, out)) {
            self.conversion_error.get_or_insert(conversion_error);
        }
    }

    #[inline]
    fn write_value(&mut self, index: usize, value: Value<'_>) {
        self.write_cell_with_column(index, |column, _, out| value.encode(column, out));
    }

    fn write_scaled_decimal(&mut self, index: usize, units: i128, scale: u8) {
        self.write_cell_with_column(index, |column, buffer, out| {
            if matches!(column.ty, Type::Decimal(Some((_, declared))) if declared == i16::from(scale)) {
                decimal::from_scaled(units, scale, out);
                return Ok(());
            }
            buffer.clear();
            decimal::from_scaled(units, scale, buffer);
            Decimal::new(buffer).map_or(Value::Null, Value::Decimal).encode(column, out)
        });
    }

    fn write_timestamp(
        &mut self,
        index: usize,
        date_time: DateTimeValue,
        to_value: fn(DateTimeValue) -> Value<'static>,
    ) {
        self.write_cell_with_column(index, |column, _, out| match column.ty {
            // Our own times have six digits, whatever an adopted table or a cursor holds.
            Type::Instant(digits) | Type::Timestamp(digits) if column.engine.is_empty() => {
                to_value(date_time.floor(digits)).encode(column, out)
            }
            _ => to_value(date_time).encode(column, out),
        });
    }

    fn write_unsupported(&mut self, index: usize, name: &str) {
        self.write_cell_with_column(index, |column, _, _| {
            Err(ConversionError(format!("column `{}`: cast this {name} value to text", column.name)))
        });
    }
}

impl mssql_tds::datatypes::row_writer::RowWriter for Decoder<'_> {
    fn write_null(&mut self, _: usize) {
        self.out.write_cell(Cell::Null);
    }

    fn write_bool(&mut self, index: usize, bit: bool) {
        self.write_value(index, Value::Bool(bit));
    }

    fn write_u8(&mut self, index: usize, number: u8) {
        self.write_value(index, Value::Int(number.into()));
    }

    fn write_i16(&mut self, index: usize, number: i16) {
        self.write_value(index, Value::Int(number.into()));
    }

    fn write_i32(&mut self, index: usize, number: i32) {
        self.write_value(index, Value::Int(number.into()));
    }

    fn write_i64(&mut self, index: usize, number: i64) {
        self.write_value(index, Value::Int(number));
    }

    fn write_f32(&mut self, index: usize, number: f32) {
        self.write_value(index, Value::Float(number.into()));
    }

    fn write_f64(&mut self, index: usize, number: f64) {
        self.write_value(index, Value::Float(number));
    }

    fn write_string(&mut self, index: usize, bytes: Cow<'_, [u8]>, encoding: EncodingType) {
        self.write_cell_with_column(index, |column, buffer, out| {
            let build_error = || {
                let bytes = hex::encode(&bytes[..bytes.len().min(60)]);
                ConversionError(format!(
                    "column `{}`: the text that starts 0x{bytes} is not valid in its encoding",
                    column.name
                ))
            };
            if matches!(column.ty, Type::Text(_) | Type::Other) {
                let start = out.len();
                if to_utf8(&bytes, encoding, out).is_none() {
                    out.truncate(start);
                    out.push(ConversionError::UNDECODED_TEXT);
                    out.extend_from_slice(&bytes);
                }
                return Ok(());
            }
            buffer.clear();
            to_utf8(&bytes, encoding, buffer).ok_or_else(build_error)?;
            Value::Text(std::str::from_utf8(buffer).map_err(|_| build_error())?).encode(column, out)
        });
    }

    fn write_bytes(&mut self, index: usize, bytes: Cow<'_, [u8]>) {
        self.write_cell_with_column(index, |column, _, out| match column.ty {
            Type::Other => Value::Text(&format!("0x{}", hex::encode_upper(&bytes))).encode(column, out),
            _ => Value::Bytes(&bytes).encode(column, out),
        });
    }

    fn write_decimal(&mut self, index: usize, number: DecimalParts) {
        let magnitude = number.magnitude() as i128;
        self.write_scaled_decimal(
            index,
            if number.is_positive { magnitude } else { magnitude.wrapping_neg() },
            number.scale,
        );
    }

    fn write_numeric(&mut self, index: usize, number: DecimalParts) {
        self.write_decimal(index, number);
    }

    fn write_money(&mut self, index: usize, money: SqlMoney) {
        self.write_scaled_decimal(index, i128::from(money.msb_part) << 32 | i128::from(money.lsb_part as u32), 4);
    }

    fn write_smallmoney(&mut self, index: usize, money: SqlSmallMoney) {
        self.write_scaled_decimal(index, money.int_val.into(), 4);
    }

    fn write_date(&mut self, index: usize, date: SqlDate) {
        self.write_value(index, Value::Date((i64::from(date.get_days()) - DAYS_FROM_YEAR_1) as i32));
    }

    fn write_time(&mut self, index: usize, time: SqlTime) {
        self.write_value(index, Value::Time(convert_time(&time)));
    }

    fn write_datetime(&mut self, index: usize, time: SqlDateTime) {
        // Three-hundredths of a second, as the server shows them: .000, .003, .007.
        let millis = (i64::from(time.time) * 10 + 1) / 3;
        let micros = (i64::from(time.days) - DAYS_FROM_1900).saturating_mul(MICROS_PER_DAY);
        self.write_timestamp(index, DateTimeValue::from_micros(micros).plus_micros(millis * 1000), Value::Timestamp);
    }

    fn write_smalldatetime(&mut self, index: usize, time: SqlSmallDateTime) {
        let micros = (i64::from(time.days) - DAYS_FROM_1900) * MICROS_PER_DAY + i64::from(time.time) * 60_000_000;
        self.write_timestamp(index, DateTimeValue::from_micros(micros), Value::Timestamp);
    }

    fn write_datetime2(&mut self, index: usize, time: SqlDateTime2) {
        self.write_timestamp(index, convert_datetime2(&time), Value::Timestamp);
    }

    fn write_datetimeoffset(&mut self, index: usize, time: SqlDateTimeOffset) {
        let utc = convert_datetime2(&time.datetime2);
        let keeps_offset = |column: &Column| matches!(column.ty, Type::Instant(_)) && !column.engine.is_empty();
        if time.offset == 0 || !self.columns.get(index).is_some_and(keeps_offset) {
            return self.write_timestamp(index, utc, Value::Instant);
        }
        self.write_cell_with_column(index, |_, _, out| {
            out.extend_from_slice(&utc.micros.to_be_bytes());
            out.push(utc.tenths);
            out.extend_from_slice(&time.offset.to_be_bytes());
            Ok(())
        });
    }

    fn write_uuid(&mut self, index: usize, id: Uuid) {
        self.write_value(index, Value::Uuid(id));
    }

    fn write_xml(&mut self, index: usize, xml: SqlXml) {
        let text = xml.bytes.strip_prefix(b"\xFF\xFE").unwrap_or(&xml.bytes);
        self.write_string(index, text.into(), EncodingType::Utf16);
    }

    fn write_json(&mut self, index: usize, _: SqlJson) {
        self.write_unsupported(index, "json");
    }

    fn write_vector(&mut self, index: usize, _: SqlVector) {
        self.write_unsupported(index, "vector");
    }

    fn end_row(&mut self) {}
}

fn convert_time(time: &SqlTime) -> DateTimeValue {
    // Despite its name, the field counts tenths of a microsecond.
    DateTimeValue { micros: (time.time_nanoseconds / 10) as i64, tenths: (time.time_nanoseconds % 10) as u8 }
}

fn convert_datetime2(time: &SqlDateTime2) -> DateTimeValue {
    convert_time(&time.time).plus_micros((i64::from(time.days) - DAYS_FROM_YEAR_1) * MICROS_PER_DAY)
}

/// Appends the text, or returns `None` if it is malformed, as half a surrogate pair is.
#[inline]
fn to_utf8(bytes: &[u8], encoding: EncodingType, out: &mut Vec<u8>) -> Option<()> {
    if encoding == EncodingType::Utf16 {
        let (units, odd) = bytes.as_chunks::<2>();
        if odd.is_empty() && units.iter().fold(0, |all, unit| all | u16::from_le_bytes(*unit)) < 0x80 {
            out.extend(units.iter().map(|unit| unit[0]));
            return Some(());
        }
    } else if bytes.is_ascii() {
        out.extend_from_slice(bytes);
        return Some(());
    }
    let mut decoder = encoding.resolved_encoding()?.try_new_decoder_without_bom_handling()?;
    let start = out.len();
    out.resize(start + decoder.max_utf8_buffer_length(bytes.len())?, 0);
    let (result, _, written) = decoder.decode_to_utf8_without_replacement(bytes, &mut out[start..], true);
    out.truncate(start + written);
    (result == DecoderResult::InputEmpty).then_some(())
}
