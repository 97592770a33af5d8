//! DDL between two runs: the result is that of a run after every statement.

use crate::database::DatabaseKind::{self, Postgres, SqlServer, Sqlite};
use crate::fixture::TestFixture;

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, name varchar(20), qty int, note varchar(20));
    INSERT INTO items VALUES (1, 'one', 10, 'a'), (2, 'two', 20, 'b')";
const HISTORY: &str = "[[table]]\nsource = 'items'\nkind = 'dimension'\nhistory = true\n";
const COPY: &str = "[[table]]\nsource = 'items'\ntarget = 'copied'\n";
const TWO_UPDATES: &str = "UPDATE items SET qty = 11 WHERE id = 1; UPDATE items SET qty = 12 WHERE id = 1";
const PARTITIONED: &str = "CREATE TABLE items (id int PRIMARY KEY, qty int) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10); INSERT INTO items VALUES (1, 10)";

fn load_package(source: DatabaseKind, warehouse: DatabaseKind, schema: &str, package: &str) -> TestFixture {
    let fixture = TestFixture::new(source, warehouse);
    fixture.source.execute(schema);
    fixture.write_package(package);
    fixture.run_load();
    fixture
}

/// Each statement is a transaction of its own.
fn execute_each(fixture: &TestFixture, statements: &str) {
    statements.split(';').for_each(|sql| fixture.source.execute(sql));
}

fn select_versions(fixture: &TestFixture, columns: &str) -> Vec<String> {
    fixture.warehouse.query_rows(&format!("SELECT {columns} FROM items WHERE id = 1 ORDER BY valid_from"))
}

#[test]
fn updates_before_a_column_is_dropped_are_loaded() {
    for (source, warehouse) in [(Postgres, Postgres), (SqlServer, Sqlite), (Postgres, SqlServer)] {
        let fixture = load_package(source, warehouse, ITEMS, &format!("{HISTORY}{COPY}"));
        execute_each(&fixture, TWO_UPDATES);
        execute_each(
            &fixture,
            "ALTER TABLE items DROP COLUMN qty; UPDATE items SET note = 'c' WHERE id = 1; ALTER TABLE items DROP COLUMN note;
             UPDATE items SET name = 'uno' WHERE id = 1; INSERT INTO items VALUES (3, 'three')",
        );
        fixture.run_load();
        assert_eq!(
            select_versions(&fixture, "name, qty, note"),
            ["one|10|a", "one|11|a", "one|12|a", "one|NULL|c", "uno|NULL|NULL"],
            "{source:?}"
        );
        assert_eq!(
            fixture.warehouse.query_rows("SELECT name, qty, note FROM copied ORDER BY id"),
            ["uno|12|c", "two|20|b", "three|NULL|NULL"]
        );
    }
}

#[test]
fn a_dropped_column_is_loaded_beside_a_new_column_and_a_new_table() {
    for source in [Postgres, SqlServer] {
        let fixture = load_package(source, Sqlite, ITEMS, HISTORY);
        execute_each(&fixture, TWO_UPDATES);
        execute_each(&fixture, "ALTER TABLE items DROP COLUMN qty; ALTER TABLE items ADD grade int NOT NULL DEFAULT 5");
        fixture.write_package(&format!("{HISTORY}{COPY}"));
        fixture.run_load();
        assert_eq!(select_versions(&fixture, "qty"), ["10", "11", "12"], "{source:?}");
        assert_eq!(fixture.warehouse.query_rows("SELECT grade FROM items WHERE is_current"), ["5", "5"]);
        assert_eq!(fixture.warehouse.query_value("SELECT count(*) FROM copied"), "2");
    }
}

#[test]
fn until_stops_before_the_drop_and_the_next_run_continues() {
    let fixture = load_package(Postgres, Sqlite, ITEMS, HISTORY);
    fixture.source.execute("UPDATE items SET qty = 11 WHERE id = 1");
    let until = fixture.source.query_value("SELECT clock_timestamp()").replace(' ', "T");
    execute_each(&fixture, "UPDATE items SET qty = 12 WHERE id = 1; ALTER TABLE items DROP qty");
    fixture.run_json(&format!("run --until {until}Z"));
    assert_eq!(select_versions(&fixture, "qty"), ["10", "11"]);
    fixture.run_load();
    assert_eq!(select_versions(&fixture, "qty"), ["10", "11", "12"]);
}

#[test]
fn updates_before_a_column_is_renamed_or_retyped_are_loaded() {
    for (source, ddl, expected) in [
        (Postgres, "ALTER TABLE items RENAME qty TO amount", &["10", "11", "12"][..]),
        (Sqlite, "ALTER TABLE items RENAME qty TO amount", &["10", "11", "12"]),
        (Postgres, "ALTER TABLE items ALTER qty TYPE bigint USING qty * 2", &["10", "11", "12", "24"]),
        (SqlServer, "ALTER TABLE items ALTER COLUMN qty bigint", &["10", "11", "12"]),
    ] {
        let fixture = load_package(source, Sqlite, ITEMS, HISTORY);
        execute_each(&fixture, &format!("{TWO_UPDATES}; {ddl}"));
        fixture.run_load();
        assert_eq!(select_versions(&fixture, "qty"), expected, "{source:?}: {ddl}");
    }
}

#[test]
fn values_that_the_new_type_cannot_hold_are_no_gap() {
    let fixture = load_package(Postgres, Postgres, &ITEMS.replace("varchar(20)", "text"), HISTORY);
    execute_each(
        &fixture,
        "UPDATE items SET note = 'bb' WHERE id = 1; UPDATE items SET note = 'ccc' WHERE id = 1;
         ALTER TABLE items ALTER note TYPE int USING length(note)",
    );
    fixture.run_load();
    assert_eq!(select_versions(&fixture, "note"), ["a", "bb", "ccc", "3"]);
}

#[test]
fn a_column_is_loaded_although_its_enum_type_was_dropped_too() {
    let schema = "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE items (id int PRIMARY KEY, mood mood);
        INSERT INTO items VALUES (1, 'sad')";
    let fixture = load_package(Postgres, Postgres, schema, HISTORY);
    execute_each(&fixture, "UPDATE items SET mood = 'glad'; DROP TYPE mood CASCADE");
    fixture.run_load();
    assert_eq!(select_versions(&fixture, "mood"), ["sad", "glad"]);
}

#[test]
fn a_partition_that_is_written_and_removed_between_runs_is_a_gap() {
    for removal in ["DROP TABLE high", "ALTER TABLE items DETACH PARTITION high"] {
        let fixture = load_package(Postgres, Sqlite, PARTITIONED, HISTORY);
        execute_each(&fixture, "CREATE TABLE high PARTITION OF items DEFAULT; INSERT INTO items VALUES (11, 0)");
        fixture.source.execute(removal);
        fixture.expect_exit("run", 3, &["public.items", "public.high", "reload"]);
        fixture.run_json("reload items");
        fixture.source.execute("UPDATE items SET qty = 11");
        fixture.run_load();
        assert_eq!(select_versions(&fixture, "qty"), ["10", "11"]);
    }
}

#[test]
fn a_table_that_left_the_package_is_not_taken_for_a_partition() {
    let schema = format!("{PARTITIONED}; CREATE TABLE twin (id int PRIMARY KEY, qty int)");
    let fixture = load_package(Postgres, Sqlite, &schema, &format!("{HISTORY}[[table]]\nsource = 'twin'"));
    execute_each(&fixture, "INSERT INTO twin VALUES (1, 0); DROP TABLE twin; UPDATE items SET qty = 11");
    fixture.write_package(HISTORY);
    fixture.run_load();
    assert_eq!(select_versions(&fixture, "qty"), ["10", "11"]);
}

#[test]
fn a_partition_that_is_added_after_truncate_is_no_gap() {
    let fixture = load_package(Postgres, Sqlite, PARTITIONED, HISTORY);
    execute_each(
        &fixture,
        "UPDATE items SET qty = 11; TRUNCATE items; CREATE TABLE high PARTITION OF items DEFAULT; INSERT INTO items VALUES (11, 0)",
    );
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, qty, is_deleted FROM items ORDER BY id, valid_from"),
        ["1|10|0", "1|11|0", "1|11|1", "11|0|0"]
    );
}

#[test]
fn rows_switched_into_an_empty_unpartitioned_table_are_loaded() {
    let schema = "CREATE TABLE items (id int PRIMARY KEY); CREATE TABLE staged (id int PRIMARY KEY)";
    let fixture = load_package(SqlServer, Sqlite, schema, COPY);
    for (id, preparation) in [(1, "SELECT 1"), (2, "DELETE FROM items")] {
        execute_each(
            &fixture,
            &format!("{preparation}; INSERT staged VALUES ({id}); ALTER TABLE staged SWITCH TO items"),
        );
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT id FROM copied"), [id.to_string()]);
    }
    assert_eq!(fixture.run_json("run")["tables"][0]["changes_read"], 0);
}
