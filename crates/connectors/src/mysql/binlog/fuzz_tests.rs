//! Feeds the decoders mutated and random events. They may refuse one, but must not panic or emit a malformed row.

use nightload_core::connector::CapturedTable;
use nightload_core::model::{CaptureMethod, Change, Column, Row, SourceGroup, Table, TableName, Value, WireFormat};

use super::event_type;
use super::rows::{RowBuffers, RowLayout, RowsEvent};
use super::statement::QueryEvent;
use super::table_map::TableMap;
use crate::mysql::charset::Charset;
use crate::mysql::client::Flavor;
use crate::mysql::types::to_logical_type;

const ROUND_COUNT: usize = 20_000;
/// For each column: its native type, its type code and parameters, a value's bytes, and that value.
const COLUMNS: [(&str, &str, &str, &str); 16] = [
    ("mediumint", "09", "ffffff", "-1"),
    ("bigint unsigned", "08", "ffffffffffffffff", "18446744073709551615"),
    ("year", "0d", "00", "0"),
    ("float", "0404", "0000c03f", "1.5"),
    ("decimal(14,4)", "f60e04", "7ef204c72dfb2d", "-1234567890.1234"),
    ("decimal(40,1)", "f62801", "80000000000000000000000000000000000105", "1.5"),
    ("bit(10)", "100201", "0201", "513"),
    ("date", "0a", "5dc80f", "2020-02-29"),
    ("time(1)", "1301", "7ffffece", "-00:00:01.5"),
    ("datetime(2)", "1202", "99a5ba000032", "2020-02-29 00:00:00.5"),
    ("timestamp", "1100", "00000001", "1970-01-01 00:00:01+00:00"),
    ("enum", "fef701", "02", "b"),
    ("set", "fef801", "03", "a,b"),
    ("binary(3)", "fefe03", "0161", "\\x610000"),
    ("varchar(5)", "0f0a00", "0200e9", "é"),
    ("json", "f504", "1400000000010013000b000100020c006101000700040100", r#"{"a": [true]}"#),
];

fn add_sized(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(bytes.len().try_into().unwrap());
    out.extend_from_slice(bytes);
}

fn build_table_map() -> Vec<u8> {
    let types: Vec<_> = COLUMNS.iter().map(|(_, code, ..)| hex::decode(code).unwrap()).collect();
    let mut body = b"\x01\0\0\0\0\0\0\0\x01s\0\x01t\0".to_vec();
    add_sized(&types.iter().map(|bytes| bytes[0]).collect::<Vec<_>>(), &mut body);
    add_sized(&types.iter().flat_map(|bytes| bytes[1..].to_vec()).collect::<Vec<_>>(), &mut body);
    body.extend([0xFF, 0xFF]);
    let names: Vec<_> = (b'a'..).take(COLUMNS.len()).flat_map(|letter| [1, letter]).collect();
    let labels = b"\x02\x01a\x01b";
    for (field_type, field) in [(1, &[0x60][..]), (3, &[63, 54]), (4, &names), (5, labels), (6, labels), (10, &[45])] {
        body.push(field_type);
        add_sized(field, &mut body);
    }
    body
}

fn build_rows_event() -> Vec<u8> {
    let mut body = b"\x01\0\0\0\0\0\0\0\x02\0\x10\xFF\xFF\0\0".to_vec();
    body.extend(COLUMNS.iter().flat_map(|(_, _, value, _)| hex::decode(value).unwrap()));
    body
}

fn build_captured_table() -> CapturedTable {
    let build_column = |(letter, (native, ..)): (char, (&str, &str, &str, &str))| Column {
        native: native.to_owned(),
        wire_format: WireFormat::Unchecked,
        ..Column::new(letter, to_logical_type(native))
    };
    let columns: Vec<_> = ('a'..).zip(COLUMNS).map(build_column).collect();
    let table = Table { columns: columns.clone(), ..Table::new(TableName::new("s", "t")) };
    CapturedTable { table, columns, key: vec![0], capture: CaptureMethod::Cdc, source_group: SourceGroup::default() }
}

/// Returns the values of each row that is decoded, or `None` if the events are refused.
fn decode_rows(table: &CapturedTable, table_map: &[u8], event_type: u8, rows: &[u8]) -> Option<Vec<String>> {
    let columns = TableMap::parse(table_map)?.parse_columns(Flavor::Mysql)?;
    let get_charset = |id| match id {
        45 => Ok(Charset::Utf8),
        54 => Ok(Charset::Utf16BigEndian),
        63 => Ok(Charset::Binary),
        _ => Ok(Charset::Utf32),
    };
    let layout = RowLayout::new(table, &columns, get_charset).ok()?;
    let mut values = Vec::new();
    let mut add_row = |row: Row<'_>| {
        assert_eq!(row.cells().count(), COLUMNS.len());
        let decoded = row.cells().zip(&table.columns).map(|(cell, column)| Value::decode(cell, column));
        values.extend(decoded.map(|value| value.map_or_else(|error| error.0, |value| value.to_string())));
    };
    let result = layout.decode_changes(&RowsEvent::parse(event_type, rows)?, &mut RowBuffers::default(), |change| {
        match change {
            Change::Insert(row) | Change::Delete(row) | Change::Update { new: row, .. } => add_row(row),
            Change::Truncate => panic!("a row event is no TRUNCATE"),
        }
        Ok(())
    });
    result.ok().map(|()| values)
}

fn mutate(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let index = random.usize(..bytes.len());
        match random.u8(..12) {
            0 => bytes.truncate(index + 1),
            1 => bytes.insert(index, random.u8(..)),
            2 => bytes.extend_from_within(index..),
            3..6 => bytes[index] = [0, 0x7F, 0x80, 0xFE, 0xFF][random.usize(..5)],
            _ => bytes[index] = random.u8(..),
        }
    }
    bytes
}

#[test]
fn values_that_the_driver_misreads_are_exact() {
    let values = decode_rows(&build_captured_table(), &build_table_map(), event_type::WRITE_ROWS, &build_rows_event());
    assert_eq!(values.unwrap(), COLUMNS.map(|(.., expected)| expected));
}

#[test]
fn mutated_row_events_never_panic() {
    let mut random = fastrand::Rng::with_seed(19);
    let (table, table_map, rows) = (build_captured_table(), build_table_map(), build_rows_event());
    let mut decoded_count = 0;
    for round in 0..ROUND_COUNT {
        let table_map = if round % 4 == 0 { mutate(&table_map, &mut random) } else { table_map.clone() };
        let rows = if round % 8 == 0 { rows.clone() } else { mutate(&rows, &mut random) };
        let event_type =
            if round % 5 == 0 { [23, 24, 31, 32, 39, 166][random.usize(..6)] } else { event_type::WRITE_ROWS };
        decoded_count += usize::from(decode_rows(&table, &table_map, event_type, &rows).is_some());
    }
    assert!((ROUND_COUNT / 10..ROUND_COUNT * 9 / 10).contains(&decoded_count), "{decoded_count} were decoded");
}

#[test]
fn mutated_statements_never_panic() {
    let mut random = fastrand::Rng::with_seed(19);
    let header = b"\0\0\0\0\0\0\0\0\x01\0\0\0\0s\0";
    let statement = "ALTER /*!50100 TABLE */ `é`.\"t\" ADD (a int, b char(1) DEFAULT '\\''), RENAME TO u -- \n# c";
    let body = [header, statement.as_bytes()].concat();
    let mut parsed_count = 0;
    for _ in 0..ROUND_COUNT / 4 {
        if let Some(query) = QueryEvent::parse(event_type::QUERY, &mutate(&body, &mut random)) {
            parsed_count += usize::from(query.parse_control().is_none());
            query.parse_effect();
        }
    }
    assert!(parsed_count > ROUND_COUNT / 8);
}
