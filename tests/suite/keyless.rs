//! Tables whose key is missing, holds NULL, or is duplicated within a transaction. The oracle is the source's rows.

use fake_sqlserver::{Fault, When};

use crate::database::Database;
use crate::database::DatabaseKind::{Postgres, SqlServer, Sqlite};
use crate::fixture::{TestFixture, build_inserts};

conformance!(duplicate_rows_load_from_the_log, null_matches_null_in_a_key);

fn log_whole_rows(fixture: &TestFixture, table: &str) {
    if fixture.source.kind == Postgres {
        fixture.source.execute(&format!("ALTER TABLE {table} REPLICA IDENTITY FULL"));
    }
}

#[track_caller]
fn assert_same_rows(fixture: &TestFixture, query: &str) {
    let [mut actual, mut expected] = [fixture.warehouse.query_rows(query), fixture.source.query_rows(query)];
    actual.sort();
    expected.sort();
    assert_eq!(actual, expected);
}

fn duplicate_rows_load_from_the_log(fixture: TestFixture) {
    const QUERY: &str = "SELECT kind, note, amount FROM events";
    fixture.source.execute("CREATE TABLE events (kind int, note {text}, amount decimal(9,2), serial int)");
    log_whole_rows(&fixture, "events");
    fixture.source.execute(
        "INSERT INTO events VALUES (1, 'a', 1.25, 1), (1, 'a', 1.25, 2), (1, 'a', 1.25, 3), (2, NULL, NULL, 4),
         (2, NULL, NULL, 5), (3, 'c', 3.75, 6)",
    );
    fixture.write_package("[[table]]\nsource = 'events'\nexclude = 'serial'");
    assert_eq!(fixture.run_load(), ["events 6 0 0"]);

    fixture.source.execute("DELETE FROM events WHERE serial IN (1, 4); UPDATE events SET kind = 4 WHERE serial = 2");
    fixture.source.execute("INSERT INTO events VALUES (3, 'c', 3.75, 7), (5, 'e', NULL, 8)");
    fixture.source.execute("DELETE FROM events WHERE serial = 8; UPDATE events SET serial = 9 WHERE serial = 6");
    assert_eq!(fixture.run_load(), ["events 2 0 3"]);
    assert_same_rows(&fixture, QUERY);

    // The hash of every row changes with the list of columns.
    fixture.source.execute("DELETE FROM events WHERE serial = 7");
    fixture.write_copy_package(&["events"]);
    fixture.run_load();
    fixture.source.execute("DELETE FROM events WHERE serial = 3");
    assert_eq!(fixture.run_load(), ["events 0 0 1"]);
    assert_same_rows(&fixture, QUERY);
    fixture.assert_verified();
}

#[test]
fn replace_removes_rows_from_a_sqlite_table_with_no_key() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    fixture
        .source
        .execute("CREATE TABLE tags (name text UNIQUE, weight real); INSERT INTO tags VALUES ('a', 1), ('b', 2)");
    fixture.write_copy_package(&["tags"]);
    fixture.run_load();
    fixture.source.execute(
        "INSERT OR IGNORE INTO tags VALUES ('b', 9); INSERT INTO tags VALUES (NULL, 3), (NULL, 3);
         REPLACE INTO tags VALUES ('a', 4); UPDATE OR REPLACE tags SET name = 'a' WHERE name = 'b';
         REPLACE INTO tags (rowid, name, weight) SELECT max(rowid), 'c', 5 FROM tags WHERE name IS NULL;
         PRAGMA recursive_triggers = ON; REPLACE INTO tags VALUES ('c', 6)",
    );
    fixture.run_load();
    assert_same_rows(&fixture, "SELECT name, weight FROM tags");
}

#[test]
fn a_table_with_no_key_follows_truncate_and_reports_a_missing_row() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE events (kind int); INSERT INTO events VALUES (1), (1)");
    fixture.write_copy_package(&["events"]);
    fixture.expect_exit("run", 2, &["REPLICA IDENTITY FULL"]);
    log_whole_rows(&fixture, "events");
    fixture.run_load();
    fixture.source.execute("INSERT INTO events VALUES (2); TRUNCATE events; INSERT INTO events VALUES (1), (3)");
    fixture.run_load();
    assert_same_rows(&fixture, "SELECT kind FROM events");

    fixture.warehouse.execute("DELETE FROM events WHERE kind = 3");
    fixture.source.execute("DELETE FROM events WHERE kind = 3");
    fixture.expect_exit("run", 3, &["lacks 1 of the rows"]);
    fixture.run_command("reload").expect_exit(0, &[]);
    assert_same_rows(&fixture, "SELECT kind FROM events");
}

#[test]
fn writes_during_the_copy_of_a_table_with_no_key_count_once() {
    let server = test_support::sqlserver::Database::new_fake(Default::default());
    let source = Database::from_sqlserver(server);
    let fixture = TestFixture::from_databases(source.into(), Database::new(Sqlite));
    fixture.source.execute("CREATE TABLE events (kind int); INSERT events VALUES (1), (1), (2), (2), (3)");
    fixture.write_copy_package(&["events"]);
    let server = fixture.source.as_sqlserver();
    // The copy sees the first write but not the second, and the scan that follows it misses the third.
    let scan = "kind FROM dbo.events";
    for (when, sql) in [
        (When::before(scan), "INSERT events VALUES (1), (4)"),
        (When::after_rows(1, scan), "INSERT events VALUES (1), (5); UPDATE events SET kind = 3 WHERE kind = 2"),
        (When::after_rows(1, scan).skip(1), "INSERT events VALUES (1); DELETE events WHERE kind = 5"),
    ] {
        let name = server.name.clone();
        server.fake_server().inject(when, Fault::run(move |control| control.execute(&name, sql).unwrap()));
    }
    fixture.run_load();
    assert_eq!(server.fake_server().clear_faults(), 0);
    fixture.run_load();
    assert_same_rows(&fixture, "SELECT kind FROM events");
}

const PRICES_PACKAGE: &str = "[[table]]
source = 'prices'
kind = 'dimension'
key = ['sku', 'region']
surrogate_key = 'sk'
history = true
";

fn create_prices(fixture: &TestFixture) {
    let nulls = if fixture.source.kind == Postgres { "NULLS NOT DISTINCT" } else { "" };
    fixture.source.execute(&format!(
        "CREATE TABLE prices (sku int NOT NULL, region int, price int, UNIQUE {nulls} (sku, region))"
    ));
    log_whole_rows(fixture, "prices");
}

fn null_matches_null_in_a_key(fixture: TestFixture) {
    create_prices(&fixture);
    fixture.source.execute("INSERT INTO prices VALUES (1, NULL, 10), (1, 0, 20)");
    fixture.write_package(PRICES_PACKAGE);
    fixture.run_load();
    fixture.source.execute("UPDATE prices SET price = 11 WHERE region IS NULL");
    fixture.source.execute("DELETE FROM prices WHERE region IS NULL");
    fixture.run_load();
    let versions = fixture
        .warehouse
        .query_rows("SELECT region, price, is_current, is_deleted FROM prices ORDER BY price, valid_from");
    assert_eq!(versions, ["NULL|10|0|0", "NULL|11|0|0", "NULL|11|1|1", "0|20|1|0"]);
    fixture.assert_verified();
}

#[test]
fn the_first_null_key_keeps_surrogate_keys_and_an_index() {
    for warehouse in [Postgres, Sqlite, SqlServer] {
        let fixture = TestFixture::new(Postgres, warehouse);
        create_prices(&fixture);
        fixture.source.execute(
            "CREATE TABLE sales (id int PRIMARY KEY, sku int, region int);
             INSERT INTO prices VALUES (1, 0, 20); INSERT INTO sales VALUES (1, 1, 0)",
        );
        fixture.write_package(&format!(
            "{PRICES_PACKAGE}[[table]]\nsource = 'prices'\ntarget = 'latest'\nkey = ['sku', 'region']\n\
             [[table]]\nsource = 'sales'\nlookup.sk = {{ dimension = 'prices', on = ['sku', 'region'], current = true }}"
        ));
        fixture.run_load();
        fixture
            .source
            .execute("INSERT INTO prices VALUES (1, NULL, 10); INSERT INTO sales VALUES (2, 1, NULL), (3, 1, 0)");
        fixture.source.execute("UPDATE prices SET price = 11 WHERE region IS NULL");
        let outcome = fixture.run_command("run").expect_exit(0, &[]);
        assert!(!outcome.stderr.contains("copying"), "{}", outcome.stderr);
        let versions = fixture.warehouse.query_rows("SELECT sk, region, price FROM prices ORDER BY sk");
        assert_eq!(versions, ["1|0|20", "2|NULL|10", "3|NULL|11"]);
        assert_eq!(
            fixture.warehouse.query_rows("SELECT region, price FROM latest ORDER BY price"),
            ["NULL|11", "0|20"]
        );
        // As in the source's own join, a NULL reference matches no key.
        assert_eq!(fixture.warehouse.query_rows("SELECT sk FROM sales ORDER BY id"), ["1", "NULL", "1"]);
        fixture.assert_verified();
        if warehouse == Postgres {
            let indexes = "SELECT count(*) FROM pg_indexes WHERE indexdef LIKE '%(sku, nightload_key_region_%'";
            assert_eq!(fixture.warehouse.query_value(indexes), "2");
        }
    }
}

#[test]
fn a_key_may_be_duplicated_within_a_transaction() {
    for (source, constraint, row_count) in [(Postgres, "PRIMARY KEY DEFERRABLE", 6000), (SqlServer, "NOT NULL", 5)] {
        let fixture = TestFixture::new(source, Sqlite);
        fixture.source.execute(&format!("CREATE TABLE items (id int {constraint}, amount int, filler varchar(900))"));
        log_whole_rows(&fixture, "items");
        // The larger table spills to a file, and is applied in several pieces.
        let filler = "x".repeat(800);
        fixture.source.execute(&build_inserts("items", 0..row_count, |id| format!("{id}, {}, '{filler}'", id / 2)));
        fixture.write_package("memory = '16MB'\n[[table]]\nsource = 'items'\nkey = 'id'");
        fixture.run_load();
        fixture.source.execute("UPDATE items SET id = id + 1");
        let defer = if source == Postgres { "SET CONSTRAINTS ALL DEFERRED;" } else { "" };
        fixture.source.execute(&format!(
            "{{begin}}; {defer} INSERT INTO items VALUES (2, -1, NULL); UPDATE items SET amount = amount - 10 WHERE id = 2;
             DELETE FROM items WHERE id = 2 AND amount = -10; UPDATE items SET id = 4 - id WHERE id IN (1, 3); COMMIT"
        ));
        fixture.run_load();
        assert_same_rows(&fixture, "SELECT id, amount FROM items");
    }
}
