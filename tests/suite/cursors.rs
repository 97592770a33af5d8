//! `timestamp` capture: values that change without their cursor, and serial ids as cursors.

use crate::database::DatabaseKind::*;
use crate::database::{Backend, DatabaseKind};
use crate::fixture::{TestFixture, build_inserts, wait_until};

/// Only the last row is at or after the saved cursor.
const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, qty int, at {time});
    INSERT INTO items VALUES (1, 10, '2020-01-01 10:00:00'), (2, 20, '2020-01-02 10:00:00'), (3, 30, '2020-02-01 10:00:00')";

fn load_items(source: DatabaseKind, warehouse: DatabaseKind, schema: &str, settings: &str) -> TestFixture {
    let fixture = TestFixture::new(source, warehouse);
    fixture.source.execute(schema);
    fixture.write_package(&format!("[[table]]\nsource = 'items'\ncapture = 'timestamp'\n{settings}"));
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    fixture.run_load();
    fixture
}

/// Runs once, and returns the number of rows that were read.
#[track_caller]
fn load_and_compare(fixture: &TestFixture, columns: &str) -> u64 {
    let run = fixture.run_json("run");
    let select = format!("SELECT id, {columns} FROM items ORDER BY id");
    assert_eq!(fixture.warehouse.query_rows(&select), fixture.source.query_rows(&select), "{:?}", fixture.source.kind);
    run["tables"][0]["changes_read"].as_u64().unwrap()
}

#[test]
fn postgres_ddl_that_changes_values_is_reconciled() {
    let schema = format!("{ITEMS}; CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE items ADD mood mood DEFAULT 'sad'");
    let fixture = load_items(Postgres, Postgres, &schema, "cursor = 'at'\ndeletes = 'ignore'");
    for (ddl, column) in [
        ("ALTER TABLE items ADD a int DEFAULT 5", "a"),
        ("ALTER TABLE items ADD b float8 DEFAULT random(); ALTER TABLE items ALTER b DROP DEFAULT", "b"),
        ("ALTER TABLE items ALTER qty TYPE int USING qty * 2", "qty"),
        ("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'", "mood"),
    ] {
        fixture.source.execute(ddl);
        load_and_compare(&fixture, column);
    }
    assert_eq!(load_and_compare(&fixture, "qty"), 1);
}

#[test]
fn sqlite_and_sql_server_ddl_that_changes_values_is_reconciled() {
    for (source, rewrite) in [
        (Sqlite, "ALTER TABLE items DROP qty; ALTER TABLE items ADD qty int DEFAULT 7"),
        (
            SqlServer,
            "SELECT id, qty + 1 AS qty, at, a INTO rebuilt FROM items; DROP TABLE items;
            CREATE TABLE items (id int PRIMARY KEY, qty int, at {time}, a int); INSERT items SELECT * FROM rebuilt",
        ),
    ] {
        let fixture = load_items(source, Sqlite, ITEMS, "cursor = 'at'\ndeletes = 'ignore'");
        fixture.source.execute("ALTER TABLE items ADD a int NOT NULL DEFAULT 5");
        load_and_compare(&fixture, "a");
        rewrite.split(';').for_each(|sql| fixture.source.execute(sql));
        load_and_compare(&fixture, "qty");
        assert_eq!(load_and_compare(&fixture, "qty"), 1);
    }
}

#[test]
fn a_loader_that_keeps_running_sees_a_new_column() {
    let fixture = load_items(Sqlite, Sqlite, ITEMS, "cursor = 'at'");
    let _loader = fixture.spawn("run --every 1s");
    wait_until("the loader has run", || {
        fixture.warehouse.query_value("SELECT count(*) > 1 FROM nightload_runs") == "1"
    });
    fixture.source.execute("ALTER TABLE items ADD a int DEFAULT 5");
    wait_until("the column is loaded", || {
        fixture.warehouse.try_query_rows("SELECT sum(a) FROM items").is_ok_and(|rows| rows == ["15"])
    });
}

#[test]
fn rows_that_are_restored_with_their_old_cursor_are_loaded() {
    for (source, warehouse) in [(Sqlite, Postgres), (Postgres, SqlServer), (SqlServer, Sqlite)] {
        let fixture = load_items(source, warehouse, ITEMS, "cursor = 'at'");
        fixture.source.execute("UPDATE items SET qty = 11, at = '2020-03-01 10:00:00' WHERE id = 1");
        assert_eq!(load_and_compare(&fixture, "qty"), 2);
        fixture.source.execute("UPDATE items SET qty = 10, at = '2020-01-01 10:00:00' WHERE id = 1");
        fixture.source.execute("INSERT INTO items VALUES (4, 40, '2020-04-01 10:00:00')");
        load_and_compare(&fixture, "qty");
    }
}

#[test]
fn a_restored_database_is_read_in_full_without_a_scan_of_keys() {
    const UPDATE: &str = "UPDATE items SET qty = 11, at = '2020-03-01 10:00:00' WHERE id = 1";
    let fixture = load_items(SqlServer, Sqlite, ITEMS, "cursor = 'at'\ndeletes = 'ignore'");
    if let (Backend::SqlServer(database), None) =
        (&fixture.source.backend, std::env::var_os("NIGHTLOAD_TEST_SQLSERVER"))
    {
        let backup = database.fake_server().back_up(&database.name).unwrap();
        fixture.source.execute(UPDATE);
        fixture.run_load();
        database.fake_server().restore(&backup).unwrap();
        load_and_compare(&fixture, "qty");
    }

    let (server, fixture) = crate::gaps::start_own_server("");
    let run_while_stopped = |script: &str| {
        server.stop("fast");
        server.run_shell_script(script);
        server.boot();
        wait_until("the server answers", || fixture.source.can_read_table("items"));
    };
    fixture.source.execute(ITEMS);
    fixture.write_package("[[table]]\nsource = 'items'\ncapture = 'timestamp'\ncursor = 'at'\ndeletes = 'ignore'");
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    run_while_stopped("cp -a data saved");
    fixture.source.execute(UPDATE);
    fixture.run_load();
    run_while_stopped("rm -r data && mv saved data");
    load_and_compare(&fixture, "qty");
}

#[test]
fn a_serial_cursor_loads_new_rows_and_late_ones() {
    for (source, deletes) in [(Sqlite, "hard"), (Postgres, "ignore"), (SqlServer, "ignore")] {
        let rows = build_inserts("items", 10..30, |id| format!("{id}, 0"));
        let schema = format!("CREATE TABLE items (id int PRIMARY KEY, qty int); {rows}");
        let fixture = load_items(source, Sqlite, &schema, &format!("cursor = 'id'\ndeletes = '{deletes}'"));
        fixture.source.execute("INSERT INTO items VALUES (31, 0), (32, 0)");
        assert_eq!(load_and_compare(&fixture, "qty"), 3);
        fixture.source.execute("INSERT INTO items VALUES (30, 0)");
        assert_eq!(load_and_compare(&fixture, "qty"), 4, "the read starts at the cursor before the last");
        fixture.source.execute("INSERT INTO items VALUES (1, 0)");
        load_and_compare(&fixture, "qty");
        fixture.source.execute("INSERT INTO items VALUES (33, 0)");
        assert_eq!(fixture.run_json("verify")["tables"][0]["pending"], 1);
    }
}

#[test]
fn a_serial_cursor_does_not_lose_an_open_transaction() {
    let fixture =
        load_items(Postgres, Postgres, "CREATE TABLE items (id serial PRIMARY KEY, qty int)", "cursor = 'id'");
    let mut writer = test_support::postgres::connect(&fixture.source.url).unwrap();
    writer.execute("BEGIN; INSERT INTO items (qty) VALUES (1)").unwrap();
    fixture.source.execute("INSERT INTO items (qty) VALUES (2)");
    load_and_compare(&fixture, "qty");
    writer.execute("COMMIT").unwrap();
    load_and_compare(&fixture, "qty");
    assert_eq!(fixture.warehouse.query_value("SELECT count(*) FROM items"), "2");
}
