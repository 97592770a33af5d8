//! The `types` key: values are rounded to a declared type, and never overflow it.

use crate::database::DatabaseKind;
use crate::fixture::TestFixture;

const SALES: &str = "
    CREATE TABLE sales (id int PRIMARY KEY, price numeric(12,4), sold_at {time}, note varchar(40));
    INSERT INTO sales VALUES (1, 1.2351, '2020-01-02 03:04:05.123600', 'ok'), (2, -7.0049, NULL, NULL)";

const PLAIN: &str = "[[table]]\nsource = 'sales'\nhistory = true\n";
const DERIVED: &str = "[[table]]\nsource = 'sales'\nhistory = true\nwhere = 't.id > 0'\n";

/// Runs `test` from PostgreSQL into each warehouse. An `ignore` attribute applies to ClickHouse alone.
macro_rules! for_each_warehouse {
    ($($(#[ignore = $clickhouse_reason:tt])? $test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::database::DatabaseKind::*;
            conformance!(@pairs $test:
                postgres(Postgres, Postgres),
                sqlite(Postgres, Sqlite),
                sqlserver(Postgres, SqlServer),
                $(#[ignore = $clickhouse_reason])? clickhouse(Postgres, ClickHouse)
            );
        }
    )+};
}

for_each_warehouse!(
    values_are_rounded,
    #[ignore = "slow"]
    an_overflow_names_key_and_column,
    #[ignore = "slow"]
    a_mistake_names_its_line,
    #[ignore = "slow"]
    a_key_has_its_declared_type,
    #[ignore = "slow"]
    an_edit_keeps_versions,
);

fn format_types(fixture: &TestFixture) -> String {
    let time = if fixture.warehouse.kind == DatabaseKind::SqlServer { "datetime2(3)" } else { "timestamp(3)" };
    let time = if fixture.warehouse.kind == DatabaseKind::ClickHouse { "DateTime64(3)" } else { time };
    format!("types = {{ price = 'decimal(5,2)', sold_at = '{time}', note = 'varchar(5)' }}\n")
}

fn select_prices(fixture: &TestFixture, table: &str) -> Vec<f64> {
    let prices = fixture.warehouse.query_exact_values(&format!("SELECT price FROM {table} ORDER BY id, valid_from"));
    prices.iter().map(|price| price.parse().unwrap()).collect()
}

fn values_are_rounded(fixture: TestFixture) {
    fixture.source.execute(SALES);
    let types = format_types(&fixture);
    fixture.write_package(&format!("{PLAIN}{types}{DERIVED}target = 'derived'\n{types}"));
    fixture.run_load();
    // The first update is below the declared scale, so it opens no version.
    fixture.source.execute("UPDATE sales SET price = 1.2352 WHERE id = 1");
    fixture.source.execute("UPDATE sales SET price = 999.9949 WHERE id = 1");
    fixture.run_load();
    for table in ["sales", "derived"] {
        assert_eq!(select_prices(&fixture, table), [1.24, 999.99, -7.0], "{table}");
        let times = fixture.warehouse.query_rows(&format!("SELECT DISTINCT sold_at FROM {table} WHERE id = 1"));
        assert_eq!(times, ["2020-01-02 03:04:05.124"], "{table}");
    }
    fixture.assert_verified();
}

fn an_overflow_names_key_and_column(fixture: TestFixture) {
    fixture.source.execute(SALES);
    let mut overflows = vec![("price", "999.995", "1"), ("note", "'123456'", "'ok'")];
    // ClickHouse's String has no length.
    overflows.retain(|(column, ..)| *column != "note" || fixture.warehouse.kind != DatabaseKind::ClickHouse);
    let derived = fixture.add_warehouse();
    for (fixture, table) in [(&fixture, PLAIN), (&derived, DERIVED)] {
        fixture.write_package(&format!("{table}{}", format_types(fixture)));
        fixture.run_load();
        for (column, too_large, corrected) in &overflows {
            fixture.source.execute(&format!("UPDATE sales SET {column} = {too_large} WHERE id = 2"));
            fixture.expect_exit("run", 2, &["sales", "id=2", &format!("`{column}`")]);
            fixture.source.execute(&format!("UPDATE sales SET {column} = {corrected} WHERE id = 2"));
            fixture.run_load();
        }
        fixture.assert_verified();
    }
}

fn a_mistake_names_its_line(fixture: TestFixture) {
    fixture.source.execute(SALES);
    for (entry, words) in [
        ("prize = 'bigint'", "did you mean `price`"),
        ("price = 'nummeric'", "`nummeric` is not a"),
        ("price = 'int) AS v; DROP TABLE sales; --'", "is not a"),
        ("sold_at = 'bigint'", "cannot be converted"),
    ] {
        fixture.write_package(&format!("{PLAIN}[table.types]\nid = 'bigint'\n{entry}\n"));
        let line_count = std::fs::read_to_string(fixture.get_package_path()).unwrap().lines().count();
        fixture.expect_exit("run", 2, &[&format!("nightload.toml:{line_count}:"), words]);
    }
}

fn a_key_has_its_declared_type(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE items (id numeric(10,1) PRIMARY KEY, name text); INSERT INTO items VALUES (1, 'a'), (2, 'b')",
    );
    let table = "[[table]]\nsource = 'items'\ntypes = { id = 'int' }\n";
    fixture.write_package(&format!("{table}{table}target = 'derived'\nwhere = 't.id < 10'\n"));
    fixture.run_load();
    fixture.source.execute("UPDATE items SET name = 'c' WHERE id = 1; DELETE FROM items WHERE id = 2");
    fixture.run_load();
    for table in ["items", "derived"] {
        assert_eq!(fixture.warehouse.query_rows(&format!("SELECT id, name FROM {table}")), ["1|c"]);
    }
    fixture.assert_verified();
    // Rounded, this key would overwrite row 1.
    fixture.source.execute("INSERT INTO items VALUES (1.2, 'd')");
    fixture.expect_exit("run", 2, &["`id`", "1.2"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT id, name FROM items"), ["1|c"]);
}

fn an_edit_keeps_versions(fixture: TestFixture) {
    fixture.source.execute(SALES);
    let write_package =
        |types: &str| fixture.write_package(&format!("{PLAIN}{types}\n{DERIVED}target = 'derived'\n{types}\n"));
    write_package("");
    fixture.source.execute("UPDATE sales SET price = 500 WHERE id = 1");
    fixture.run_load();
    fixture.source.execute("UPDATE sales SET price = 1.2351 WHERE id = 1");
    fixture.run_load();

    // Only the closed version overflows.
    write_package("types = { price = 'decimal(4,2)' }");
    fixture.expect_exit("run", 2, &["id=1", "`price`", "500"]);
    for (types, expected) in [
        ("types = { price = 'decimal(5,2)' }", [500.0, 1.24, -7.0]),
        ("types = { price = 'decimal(6,3)' }", [500.0, 1.235, -7.005]),
        ("", [500.0, 1.2351, -7.0049]),
    ] {
        write_package(types);
        fixture.run_load();
        for table in ["sales", "derived"] {
            assert_eq!(select_prices(&fixture, table), expected, "{table} with `{types}`");
        }
        fixture.assert_verified();
    }
}

#[test]
fn an_adopted_column_must_have_the_declared_type() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
        fixture.source.execute(SALES);
        fixture.warehouse.execute("CREATE TABLE sales (id int PRIMARY KEY, price decimal(5,2))");
        fixture.write_package(
            "[[table]]\nsource = 'sales'\nexclude = ['sold_at', 'note']\ntypes = { price = 'decimal(6,2)' }\n",
        );
        fixture.expect_exit("run", 2, &["`price`", "in `types`"]);
        fixture.edit_package("decimal(6,2)", "decimal(5,2)");
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_exact_values("SELECT price FROM sales WHERE id = 1"), ["1.24"]);
        fixture.assert_verified();
    }
}

#[test]
fn text_loads_into_types_that_postgres_normalizes() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    fixture.source.execute(
        r#"CREATE TABLE events (id INTEGER PRIMARY KEY, doc TEXT, code TEXT, amount TEXT, at DATETIME);
           INSERT INTO events VALUES (1, '{"b":1,  "a":2}', 'x', '1.005', '2020-01-02 03:04:05.123456789')"#,
    );
    fixture.write_package(
        "[[table]]\nsource = 'events'\nexclude = ['at']\ntypes = { doc = 'jsonb', code = 'char(3)' }\n\
         [[table]]\nsource = 'events'\ntarget = 'rounded'\ntypes = { amount = 'numeric(4,2)', at = 'timestamp' }\n",
    );
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT doc, code FROM events"), [r#"{"a": 2, "b": 1}|x  "#]);
    assert_eq!(fixture.warehouse.query_rows("SELECT amount, at FROM rounded"), ["1.01|2020-01-02 03:04:05.123457"]);
    fixture.assert_verified();
}

#[test]
fn a_sqlite_time_that_is_a_number_loads_through_types_or_select() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    let insert = |id: u32| {
        fixture.source.execute(&format!("INSERT INTO events VALUES ({id}, 1577934245123, 1577934245, 2458850.75)"))
    };
    fixture
        .source
        .execute("CREATE TABLE events (id INTEGER PRIMARY KEY, millis DATETIME, seconds DATETIME, julian DATE)");
    insert(1);
    fixture.write_copy_package(&["events"]);
    fixture.expect_exit("run", 2, &["`millis`", "id=1", "`types`"]);
    fixture.write_package(
        "[[table]]\nsource = 'events'\ntypes = { millis = 'bigint', seconds = 'bigint', julian = 'float8' }\n\
         [[table]]\nsource = 'events'\ntarget = 'times'\n[table.select]\nid = 't.id'\n\
         millis = 'to_timestamp(t.millis / 1000.0)'\nseconds = 'to_timestamp(t.seconds)'\n\
         julian = 'to_timestamp((CAST(t.julian AS numeric) - 2440587.5) * 86400)'\n",
    );
    fixture.run_load();
    insert(2);
    fixture.run_load();
    let select_values =
        |table: &str| fixture.warehouse.query_rows(&format!("SELECT millis, seconds, julian FROM {table}"));
    assert_eq!(select_values("events"), ["1577934245123|1577934245|2458850.75"; 2]);
    assert_eq!(select_values("times"), ["2020-01-02 03:04:05.123|2020-01-02 03:04:05|2020-01-02 06:00:00"; 2]);
    fixture.assert_verified();
}
