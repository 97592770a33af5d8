//! Each type's extremes arrive exactly or are refused.

use std::sync::Arc;

use nightload_connectors::REGISTRY;
use nightload_core::Result;
use nightload_core::connector::{Warehouse, WarehouseSettings};
use nightload_core::model::{Cell, Column, RowConverter, Rows, TableName, Type, Value};
use nightload_core::sql::{Select, Statement, TableKind};
use test_support::sqlserver::extremes::EXTREMES;
use test_support::sqlserver::{Database, parse_url};

pub fn open_warehouse(database: &Database) -> Box<dyn Warehouse> {
    REGISTRY.open_warehouse(&parse_url(&database.url), &WarehouseSettings::default()).unwrap()
}

fn describe_columns(warehouse: &mut dyn Warehouse, table: &str) -> Vec<Column> {
    warehouse.describe_tables(&[TableName::new("dbo", table)]).unwrap().remove(0).unwrap().columns
}

fn read_rows(warehouse: &mut dyn Warehouse, table: &str) -> Result<Rows> {
    let (columns, mut rows) = (describe_columns(warehouse, table), Rows::default());
    warehouse.scan_rows(&columns, &Select::scan_native(format!("{table} ORDER BY id")), &mut |row| {
        rows.push(row);
        Ok(())
    })?;
    Ok(rows)
}

/// Loads `rows` so many times over; a few rows go as constants, and many as a bulk load.
fn load_rows(warehouse: &mut dyn Warehouse, table: &str, from: &[Column], rows: &Rows, times: usize) -> Result<()> {
    let (columns, mut all) = (describe_columns(warehouse, table), Rows::default());
    let recoder = RowConverter::new(from.to_vec(), columns.clone(), vec![0]);
    for row in rows.iter().flat_map(|row| std::iter::repeat_n(row, times)) {
        recoder.write(row, true, &mut all.start_row(columns.len()))?;
    }
    warehouse
        .execute_statements(&[Statement::BulkLoad {
            table: TableName::new("dbo", table),
            kind: TableKind::Target,
            columns,
            key: vec![0],
            rows: Arc::new(all),
        }])
        .map(drop)
}

fn format_values(rows: &Rows, column: &Column) -> Vec<String> {
    rows.iter().map(|row| Value::decode(row.cell(1), column).unwrap().to_string()).collect()
}

fn check_round_trip(database: &Database, index: usize, native: &str, values: &[(&str, &str)]) -> Result<(), String> {
    let (mut warehouse, table) = (open_warehouse(database), format!("t{index}"));
    let warehouse = warehouse.as_mut();
    database.execute(&format!("CREATE TABLE {table} (id int, v {native}); INSERT {table} VALUES (99, NULL)"));
    for (id, (constant, _)) in values.iter().enumerate() {
        database.execute(&format!("INSERT {table} VALUES ({id}, {constant})"));
    }
    let (from, rows) =
        (describe_columns(warehouse, &table), read_rows(warehouse, &table).map_err(|error| error.cause)?);
    let expected = values.iter().map(|&(constant, shown)| match shown {
        "=" => constant.trim_start_matches('N').trim_matches('\''),
        _ => shown,
    });
    if !format_values(&rows, &from[1]).iter().eq(expected.chain(["NULL"])) {
        return Err(format!("read {:?}", format_values(&rows, &from[1])));
    }
    // Into a table that we make and into one that we adopt.
    let made: Vec<_> = from.iter().map(|column| warehouse.dialect().map_column(column, false)).collect();
    for (variant, (to, times)) in [(&made, 1), (&made, 300), (&from, 1), (&from, 300)].into_iter().enumerate() {
        let copy = format!("{table}_{variant}");
        warehouse
            .execute_statements(&[Statement::CreateTable {
                table: TableName::new("dbo", &copy),
                kind: TableKind::Target,
                columns: to.clone(),
                key: Vec::new(),
            }])
            .unwrap();
        let described: Vec<_> =
            describe_columns(warehouse, &copy).into_iter().map(|column| Column { id: 0, ..column }).collect();
        if to == &made && described != made {
            return Err(format!("made {made:?}, but found {described:?}"));
        }
        load_rows(warehouse, &copy, &from, &rows, times).map_err(|error| format!("{copy}: {}", error.cause))?;
        let back = read_rows(warehouse, &copy).map_err(|error| error.cause)?;
        if !back.iter().step_by(times).eq(rows.iter()) {
            return Err(format!(
                "{copy} has {:?}",
                format_values(&back, &to[1]).iter().step_by(times).collect::<Vec<_>>()
            ));
        }
    }
    Ok(())
}

#[test]
fn every_type_round_trips_at_its_extremes() {
    let database = Database::new();
    let outcomes = EXTREMES
        .iter()
        .enumerate()
        .map(|(index, (native, values))| (native, check_round_trip(&database, index, native, values)));
    let failures: Vec<_> =
        outcomes.filter_map(|(native, outcome)| Some(format!("{native}: {}", outcome.err()?))).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn large_values_cross_many_packets() {
    let database = Database::new();
    database.execute(
        "CREATE TABLE a (id int, v nvarchar(max), b varbinary(max)); CREATE TABLE b (id int, v nvarchar(max), b varbinary(max));
         INSERT a VALUES (1, REPLICATE(CAST(N'é😀' AS nvarchar(max)), 100000),
                          CAST(REPLICATE(CAST('ab' AS varchar(max)), 100000) AS varbinary(max)))",
    );
    let mut warehouse = open_warehouse(&database);
    let (from, rows) = (describe_columns(warehouse.as_mut(), "a"), read_rows(warehouse.as_mut(), "a").unwrap());
    assert!(rows.iter().all(|row| row.cell(1) == Cell::Value("é😀".repeat(100_000).as_bytes())));
    load_rows(warehouse.as_mut(), "b", &from, &rows, 1).unwrap();
    assert!(read_rows(warehouse.as_mut(), "b").unwrap().bytes() == rows.bytes());
}

#[test]
fn a_value_that_a_column_would_change_is_refused_with_its_key() {
    let (time, instant, number) = (Type::Timestamp(6), Type::INSTANT, Type::Decimal(None));
    let invalid_values = [
        ("tinyint", Type::Int16, Value::Int(-1)),
        ("float", Type::Float64, Value::Float(f64::NAN)),
        ("real", Type::Float32, Value::Float(f64::INFINITY)),
        ("money", number, Value::Text("922337203685477.5808")),
        ("smallmoney", number, Value::Text("214748.3648")),
        ("decimal(10,2)", number, Value::Text("NaN")),
        ("date", Type::Date, Value::Text("10000-01-01")),
        ("time(6)", Type::Time(6), Value::Text("24:00:00")),
        ("datetime", time, Value::Text("2024-01-01 00:00:00.001")),
        ("datetime", time, Value::Text("1752-12-31 00:00:00")),
        ("smalldatetime", time, Value::Text("2024-01-01 00:00:30")),
        ("datetime2(6)", time, Value::Text("0001-12-31 00:00:00 BC")),
        ("datetimeoffset(6)", instant, Value::Text("infinity")),
        ("nvarchar(1)", Type::TEXT, Value::Text("😀")),
        ("varchar(9)", Type::TEXT, Value::Text("Жук")),
        ("binary(2)", Type::Bytes(None), Value::Bytes(&[1])),
    ];
    let database = Database::new();
    for (index, (native, ty, value)) in invalid_values.into_iter().enumerate() {
        database.execute(&format!("CREATE TABLE t{index} (id int, v {native})"));
        let (from, mut rows) = ([Column::new("id", Type::Int32), Column::new("v", ty)], Rows::default());
        let mut row = rows.start_row(2);
        row.write_cell_with(|out| Value::Int(7).encode(&from[0], out)).unwrap();
        row.write_cell_with(|out| value.encode(&from[1], out)).unwrap();
        let error =
            load_rows(open_warehouse(&database).as_mut(), &format!("t{index}"), &from, &rows, 1).expect_err(native);
        assert!(error.cause.contains("key (id=7): column `v`") && error.cause.contains(native), "{error}");
        assert_eq!(database.query_rows(&format!("SELECT COUNT(*) FROM t{index}")), ["0"]);
    }
}

#[test]
fn half_a_surrogate_pair_is_refused_rather_than_replaced() {
    let database = Database::new();
    database.execute("CREATE TABLE t (id int, v nvarchar(9)); INSERT t VALUES (7, CAST(0x3DD8 AS nvarchar(9)))");
    let mut warehouse = open_warehouse(&database);
    let source_columns = describe_columns(warehouse.as_mut(), "t");
    let rows = read_rows(warehouse.as_mut(), "t").unwrap();
    let error = load_rows(warehouse.as_mut(), "t", &source_columns, &rows, 1).unwrap_err();
    assert!(error.cause.contains("key (id=7): column `v`"), "{error}");
}
