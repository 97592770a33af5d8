//! Prints MySQL's binary JSON.
//!
//! Invariant: the text equals what `SELECT` returns for the document, byte for byte, so that the copy and the log agree.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::cursor::{Cursor, parse_little_endian};
use super::numbers::BinaryDecimal;
use crate::mysql::temporal::{CivilTime, Clock};

/// The server refuses documents that are nested more than 100 levels deep.
const MAX_DEPTH: usize = 128;
/// The bytes whose Base64 fills one line.
const BASE64_LINE_BYTES: usize = 57;

const SMALL_OBJECT: u8 = 0;
const LARGE_OBJECT: u8 = 1;
const SMALL_ARRAY: u8 = 2;
const LARGE_ARRAY: u8 = 3;
const LITERAL: u8 = 4;
const INT16: u8 = 5;
const UINT16: u8 = 6;
const INT32: u8 = 7;
const UINT32: u8 = 8;
const INT64: u8 = 9;
const UINT64: u8 = 10;
const DOUBLE: u8 = 11;
const STRING: u8 = 12;
const OPAQUE: u8 = 15;

/// `None` if `document` is malformed.
pub fn write_json(document: &[u8], out: &mut Vec<u8>) -> Option<()> {
    match document.split_first() {
        Some((value_type, value)) => write_value(*value_type, value, 0, out),
        // What a `NOT NULL` column gets in place of NULL.
        None => out.write_all(b"null").ok(),
    }
}

fn write_value(value_type: u8, bytes: &[u8], depth: usize, out: &mut Vec<u8>) -> Option<()> {
    let mut cursor = Cursor(bytes);
    match value_type {
        SMALL_OBJECT | LARGE_OBJECT | SMALL_ARRAY | LARGE_ARRAY if depth < MAX_DEPTH => {
            write_container(value_type, bytes, depth, out)
        }
        LITERAL => out.write_all(["null", "true", "false"].get(usize::from(cursor.read_byte()?))?.as_bytes()).ok(),
        INT16 => write!(out, "{}", cursor.read_number(2)? as i16).ok(),
        UINT16 => write!(out, "{}", cursor.read_number(2)?).ok(),
        INT32 => write!(out, "{}", cursor.read_number(4)? as i32).ok(),
        UINT32 => write!(out, "{}", cursor.read_number(4)?).ok(),
        INT64 => write!(out, "{}", cursor.read_number(8)? as i64).ok(),
        UINT64 => write!(out, "{}", cursor.read_number(8)?).ok(),
        DOUBLE => write_double(f64::from_bits(cursor.read_number(8)?), out),
        STRING => write_string(read_sized_bytes(&mut cursor)?, out),
        OPAQUE => write_opaque(cursor.read_byte()?, read_sized_bytes(&mut cursor)?, out),
        _ => None,
    }
}

/// A container has its count and size, an entry for each key, an entry for each value, and then keys and values.
fn write_container(value_type: u8, bytes: &[u8], depth: usize, out: &mut Vec<u8>) -> Option<()> {
    let is_object = matches!(value_type, SMALL_OBJECT | LARGE_OBJECT);
    let offset_bytes = if matches!(value_type, LARGE_OBJECT | LARGE_ARRAY) { 4 } else { 2 };
    let mut entries = Cursor(bytes);
    let count = entries.read_number(offset_bytes)? as usize;
    let container = bytes.get(..entries.read_number(offset_bytes)? as usize)?;
    let key_entry_bytes = if is_object { count.checked_mul(offset_bytes + 2)? } else { 0 };
    let mut key_entries = Cursor(entries.read_bytes(key_entry_bytes)?);
    let mut value_entries = Cursor(entries.read_bytes(count.checked_mul(1 + offset_bytes)?)?);
    let header_bytes = bytes.len() - entries.0.len();

    out.push(if is_object { b'{' } else { b'[' });
    for index in 0..count {
        if index > 0 {
            out.extend_from_slice(b", ");
        }
        if is_object {
            let key = container.get(key_entries.read_number(offset_bytes)? as usize..)?;
            write_string(key.get(..key_entries.read_number(2)? as usize)?, out)?;
            out.extend_from_slice(b": ");
        }
        let member_type = value_entries.read_byte()?;
        let entry = value_entries.read_bytes(offset_bytes)?;
        let member = match (member_type, parse_little_endian(entry) as usize) {
            (LITERAL | INT16 | UINT16, _) => entry,
            (INT32 | UINT32, _) if offset_bytes == 4 => entry,
            (_, offset) if offset >= header_bytes => container.get(offset..)?,
            _ => return None,
        };
        write_value(member_type, member, depth + 1, out)?;
    }
    out.push(if is_object { b'}' } else { b']' });
    Some(())
}

/// Reads bytes that follow their length, of which each byte has seven bits.
fn read_sized_bytes<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let mut length = 0_u64;
    for shift in [0, 7, 14, 21, 28] {
        let byte = cursor.read_byte()?;
        length |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return cursor.read_bytes(length.try_into().ok()?);
        }
    }
    None
}

fn write_string(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    out.push(b'"');
    for byte in text {
        match byte {
            b'"' | b'\\' => out.extend_from_slice(&[b'\\', *byte]),
            b'\x08' => out.extend_from_slice(b"\\b"),
            b'\x0C' => out.extend_from_slice(b"\\f"),
            b'\n' => out.extend_from_slice(b"\\n"),
            b'\r' => out.extend_from_slice(b"\\r"),
            b'\t' => out.extend_from_slice(b"\\t"),
            ..b' ' => write!(out, "\\u{byte:04x}").ok()?,
            _ => out.push(*byte),
        }
    }
    out.push(b'"');
    Some(())
}

/// The server prints the shortest digits, with an exponent only where zeros would have to pad more than 15 places.
fn write_double(number: f64, out: &mut Vec<u8>) -> Option<()> {
    let magnitude = number.abs();
    let is_whole = magnitude.fract() == 0.0;
    match magnitude {
        _ if !number.is_finite() => return None,
        _ if is_whole && magnitude < 1e15 => write!(out, "{number}.0"),
        _ if is_whole || magnitude < 1e-15 => write!(out, "{number:e}"),
        _ => write!(out, "{number}"),
    }
    .ok()
}

/// A value of a SQL type that JSON lacks. `type_code` is one of `enum_field_types`.
fn write_opaque(type_code: u8, bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    match (type_code, bytes) {
        (246, [precision, scale, bytes @ ..]) => {
            BinaryDecimal { bytes, precision: *precision, scale: *scale }.write_text(out)
        }
        (7 | 10 | 11 | 12, _) => write_temporal(type_code, i64::from_le_bytes(bytes.try_into().ok()?), out).ok(),
        (253, _) => write_string(bytes, out),
        _ => {
            let lines: Vec<_> = bytes.chunks(BASE64_LINE_BYTES).map(|line| BASE64_STANDARD.encode(line)).collect();
            write!(out, "\"base64:type{type_code}:{}\"", lines.join("\\n")).ok()
        }
    }
}

fn write_temporal(type_code: u8, packed: i64, out: &mut Vec<u8>) -> std::io::Result<()> {
    let (whole, micros) = (packed.unsigned_abs() >> 24, (packed.unsigned_abs() & 0xFF_FFFF) as u32);
    let CivilTime { year, month, day, clock } = CivilTime::from_packed(whole, micros);
    out.push(b'"');
    match type_code {
        11 => Clock::from_packed(whole, micros).write_text(packed < 0, 6, out)?,
        10 => write!(out, "{year:04}-{month:02}-{day:02}")?,
        _ => {
            write!(out, "{year:04}-{month:02}-{day:02} ")?;
            clock.write_text(false, 6, out)?;
        }
    }
    out.push(b'"');
    Ok(())
}
