//! Streams the rows of a query as cells.
//!
//! Invariant: a value gets the same bytes here as from the binary log. That needs a prepared statement, since the text
//! protocol rounds `float` to six digits.

use std::net::IpAddr;

use mysql::consts::ColumnType;
use mysql::prelude::Queryable;
use nightload_core::connector::RowSink;
use nightload_core::model::{Cell, Column, ConversionError, RowWriter, Type, Value, decimal};
use nightload_core::sql::{Renderer, Select, render_column_list};
use nightload_core::{Error, Result};

use super::connection::Mysql;
use super::errors::convert_error;
use crate::mysql::charset::Charset;
use crate::mysql::dialect::MysqlDialect;
use crate::mysql::temporal::{CivilTime, Clock};
use crate::mysql::types;

/// How to read a value that arrives as a string of bytes.
enum StringFormat {
    Bytes,
    Text(Charset),
    /// A big-endian number.
    Bits,
    /// The text of an `inet4` or `inet6`, which is printed again as the log's bytes are.
    Address,
    /// The text of a number, a date or a UUID.
    Literal,
}

pub fn scan_rows(mysql: &mut Mysql, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
    let column_list = render_column_list(&MysqlDialect, columns);
    let sql = format!("SELECT {column_list} FROM {}", Renderer(&MysqlDialect).render_from(from)?);
    let statement = mysql.get_connection()?.prep(sql).map_err(convert_error)?;
    let mut formats = Vec::new();
    for (column, metadata) in columns.iter().zip(statement.columns().iter()) {
        formats.push(match column.ty {
            _ if metadata.column_type() == ColumnType::MYSQL_TYPE_BIT => StringFormat::Bits,
            Type::Other if column.native.starts_with("inet") => StringFormat::Address,
            Type::Bytes(_) => StringFormat::Bytes,
            Type::Text(_) | Type::Other => StringFormat::Text(mysql.get_charset(metadata.character_set().into())?),
            _ => StringFormat::Literal,
        });
    }

    let connection = mysql.get_connection()?;
    let mut rows = connection.exec_iter(&statement, ()).map_err(convert_error)?;
    let mut buffer = Vec::new();
    let result = rows.try_for_each(|row| {
        let row = row.map_err(convert_error)?;
        let mut writer = RowWriter::reuse(&mut buffer, columns.len());
        for (index, (column, format)) in columns.iter().zip(&formats).enumerate() {
            let value = row.as_ref(index).ok_or_else(|| Error::failed("MySQL returned a row with too few values"))?;
            write_value(value, format, column, &mut writer)?;
        }
        sink(writer.finish())
    });
    if result.is_err() {
        // Dropping the result would read all of its remaining rows.
        std::mem::forget(rows);
        mysql.close_connection();
        return result;
    }
    drop(rows);
    connection.close(statement).map_err(convert_error)
}

fn write_value(value: &mysql::Value, format: &StringFormat, column: &Column, out: &mut RowWriter<'_>) -> Result<()> {
    match *value {
        mysql::Value::NULL => out.write_cell(Cell::Null),
        mysql::Value::Int(number) => out.write_cell_with(|out| Value::Int(number).encode(column, out))?,
        mysql::Value::UInt(number) => out.write_cell_with(|out| write_unsigned(number, column, out))?,
        mysql::Value::Float(number) => out.write_cell_with(|out| Value::Float(number.into()).encode(column, out))?,
        mysql::Value::Double(number) => out.write_cell_with(|out| Value::Float(number).encode(column, out))?,
        mysql::Value::Date(..) if !column.ty.is_date_or_timestamp() => return Err(build_retyped_error(column)),
        mysql::Value::Date(year, month, day, hours, minutes, seconds, micros) => {
            let clock = Clock { hours: hours.into(), minutes, seconds, micros };
            CivilTime { year, month, day, clock }.write_cell(column, out);
        }
        mysql::Value::Time(..) if column.ty != Type::Other => return Err(build_retyped_error(column)),
        mysql::Value::Time(is_negative, days, hours, minutes, seconds, micros) => {
            let clock = Clock { hours: days * 24 + u32::from(hours), minutes, seconds, micros };
            let digits = types::parse_arguments(&column.native).0.unwrap_or(0) as u8;
            out.write_cell_with(|out| clock.write_text(is_negative, digits, out))?;
        }
        mysql::Value::Bytes(ref bytes) => out.write_cell_with(|out| write_string(bytes, format, column, out))?,
    }
    Ok(())
}

fn write_string(
    bytes: &[u8],
    format: &StringFormat,
    column: &Column,
    out: &mut Vec<u8>,
) -> Result<(), ConversionError> {
    let build_error = || ConversionError::new(Value::Bytes(bytes), column);
    let get_text = || str::from_utf8(bytes).map_err(|_| build_error());
    match format {
        StringFormat::Bytes => out.extend_from_slice(bytes),
        StringFormat::Text(charset) => charset.write_text(bytes, out),
        StringFormat::Bits => {
            write_unsigned(bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)), column, out)?;
        }
        StringFormat::Address => {
            let address: IpAddr = get_text()?.parse().map_err(|_| build_error())?;
            out.extend_from_slice(address.to_string().as_bytes());
        }
        StringFormat::Literal if column.ty.is_integer() => {
            Value::Int(get_text()?.parse().map_err(|_| build_error())?).encode(column, out)?;
        }
        StringFormat::Literal => Value::Text(get_text()?).encode(column, out)?,
    }
    Ok(())
}

fn write_unsigned(number: u64, column: &Column, out: &mut Vec<u8>) -> Result<(), ConversionError> {
    match i64::try_from(number) {
        Ok(number) => Value::Int(number).encode(column, out),
        Err(_) if matches!(column.ty, Type::Decimal(_)) => {
            decimal::from_scaled(number.into(), 0, out);
            Ok(())
        }
        Err(_) => Err(ConversionError::new(Value::Text(&number.to_string()), column)),
    }
}

fn build_retyped_error(column: &Column) -> Error {
    Error::transient(format!("the type of `{}` changed while it was being read", column.name))
}
