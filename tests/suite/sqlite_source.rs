//! SQLite's triggers: they break no write, see every displaced row, and their change table does not grow.

use nightload_connectors::REGISTRY;
use nightload_engine::commands::pending::Backlog;
use nightload_engine::config::Package;

use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, build_inserts};

fn load_items(schema: &str) -> TestFixture {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute(schema);
    fixture.write_package("[[table]]\nsource = 'items'\nkind = 'dimension'\nhistory = true");
    fixture.run_load();
    fixture
}

/// Runs once, and returns the number of changes that were read.
#[track_caller]
fn load_and_compare(fixture: &TestFixture) -> u64 {
    let run = fixture.run_json("run");
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id FROM items WHERE is_current AND NOT is_deleted ORDER BY id"),
        fixture.source.query_rows("SELECT id FROM items ORDER BY id")
    );
    run["tables"][0]["changes_read"].as_u64().unwrap()
}

fn count_changes(fixture: &TestFixture) -> String {
    let capture = fixture.warehouse.query_value("SELECT capture FROM nightload_packages");
    fixture.source.query_value(&format!("SELECT count(*) FROM {capture}_changes"))
}

#[test]
fn replace_logs_the_displaced_row() {
    const WITH_DEFAULT: &str = "INSERT OR REPLACE INTO items (id, a, b) VALUES (3, NULL, 1)";
    const UPDATE_ONE_INPUT: &str = "UPDATE OR REPLACE items SET a = 'x' WHERE id = 2";
    const WITH_AUTOMATIC_ID: &str = "INSERT OR REPLACE INTO items (a, b) VALUES ('z', 5)";
    for (columns, index, write) in [
        (", a TEXT NOT NULL DEFAULT 'x', b int, UNIQUE (a, b)", "", WITH_DEFAULT),
        (", a TEXT NOT NULL DEFAULT x, b int, UNIQUE (a, b)", "", "UPDATE OR REPLACE items SET a = NULL WHERE id = 2"),
        (", a TEXT NOT NULL DEFAULT \"X\", b int", "(lower(a))", WITH_DEFAULT),
        (", a TEXT NOT NULL DEFAULT (lower('X')), b int, g AS (a || b) UNIQUE", "", WITH_DEFAULT),
        (", a TEXT, b int, g AS (a || 'it''s' || b) UNIQUE", "", UPDATE_ONE_INPUT),
        (
            ", a TEXT, b int, [c d] DECIMAL(9, 2) AS (b * 2) STORED, g GENERATED ALWAYS AS (a || [c d] /* ) */)",
            "(upper(g))",
            UPDATE_ONE_INPUT,
        ),
        (", a TEXT, b int, g AS (id % 2) UNIQUE", "", WITH_AUTOMATIC_ID),
        (" AUTOINCREMENT, a TEXT, b int", "(id % 2)", WITH_AUTOMATIC_ID),
        (", a TEXT, b int", "(a) WHERE \"items\".\"b\" = 1", UPDATE_ONE_INPUT),
        (", a TEXT, b int", "(lower(a)) WHERE main.items.b = 1", UPDATE_ONE_INPUT),
    ] {
        let index = if index.is_empty() { String::new() } else { format!("CREATE UNIQUE INDEX i ON items {index}") };
        let fixture = load_items(&format!(
            "CREATE TABLE items (id INTEGER PRIMARY KEY{columns}); {index}; INSERT INTO items (id, a, b) VALUES (1, 'x', 1), (2, 'y', 1)"
        ));
        fixture.source.execute(write);
        assert_eq!(fixture.source.query_value("SELECT count(*) FROM items WHERE id = 1"), "0", "{columns} {index}");
        assert_eq!(load_and_compare(&fixture), 2, "{columns} {index}");
    }
}

#[test]
fn an_index_expression_is_not_evaluated_for_rows_outside_its_filter() {
    let fixture = load_items(
        "CREATE TABLE items (id INTEGER PRIMARY KEY, doc TEXT); INSERT INTO items VALUES (1, '{\"k\": 1}');
         CREATE UNIQUE INDEX i ON items (json_extract(doc, '$.k')) WHERE json_valid(doc)",
    );
    fixture
        .source
        .execute("INSERT INTO items VALUES (2, 'not json'); INSERT OR REPLACE INTO items VALUES (3, '{\"k\":1}')");
    assert_eq!(load_and_compare(&fixture), 3);
}

#[test]
fn setup_rolls_back_triggers_that_would_break_writes() {
    let fixture =
        load_items("CREATE TABLE items (id INTEGER PRIMARY KEY); CREATE TABLE other (id INTEGER PRIMARY KEY)");
    let capture = fixture.warehouse.query_value("SELECT capture FROM nightload_packages");
    // Without this table, no insert trigger compiles.
    fixture
        .source
        .execute(&format!("DROP TABLE {capture}_suspects; CREATE TABLE {capture}_suspects (unexpected INTEGER, v0)"));
    fixture.edit_package("history = true", "history = true\n[[table]]\nsource = 'other'");
    fixture.expect_exit("setup", 2, &["writes to main.other fail"]);
    fixture.source.execute("INSERT INTO other VALUES (1)");
}

#[test]
fn rows_displaced_through_a_transient_unique_index_are_deleted() {
    let fixture = load_items(
        "CREATE TABLE items (id INTEGER PRIMARY KEY, a TEXT); INSERT INTO items VALUES (1, 'x'), (2, 'y'), (3, 'z')",
    );
    fixture
        .source
        .execute("CREATE TABLE unrelated (n); INSERT INTO items VALUES (4, 'v'); DELETE FROM items WHERE id = 3");
    assert_eq!(load_and_compare(&fixture), 2, "DDL alone must not cause a full read");
    fixture
        .source
        .execute("CREATE UNIQUE INDEX i ON items (a); INSERT OR REPLACE INTO items VALUES (5, 'x'); DROP INDEX i");
    load_and_compare(&fixture);
    assert_eq!(load_and_compare(&fixture), 0);
}

#[test]
fn a_run_deletes_loaded_changes_unless_they_are_being_read_or_written() {
    let fixture = load_items("CREATE TABLE items (id INTEGER PRIMARY KEY)");
    fixture.source.execute(&build_inserts("items", 0..20, |id| id.to_string()));
    assert_eq!(load_and_compare(&fixture), 20);
    assert_eq!(count_changes(&fixture), "1");

    fixture.source.execute("DELETE FROM items WHERE id < 5");
    let package = Package::read(&fixture.get_package_path(), REGISTRY).unwrap();
    let reader = Backlog::open(&package, false).unwrap();
    assert_eq!(load_and_compare(&fixture), 5);
    assert_eq!(count_changes(&fixture), "6");
    drop(reader);

    let writer = rusqlite::Connection::open(fixture.source.url.trim_start_matches("sqlite:")).unwrap();
    writer.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(load_and_compare(&fixture), 0);
    assert_eq!(count_changes(&fixture), "6");
    drop(writer);
    assert_eq!(load_and_compare(&fixture), 0);
    assert_eq!(count_changes(&fixture), "1");
}

#[test]
fn a_text_column_that_is_replaced_by_an_integer_column_stores_integers() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE items (id INTEGER PRIMARY KEY, qty TEXT, name TEXT)");
    fixture.source.execute("INSERT INTO items VALUES (1, '4', 'a'), (2, '10', 'b')");
    fixture.write_package(
        "[[table]]\nsource = 'items'\n[[table]]\nsource = 'items'\ntarget = 'small'\nwhere = 't.qty < 5'",
    );
    fixture.run_load();
    fixture.source.execute(
        "CREATE TABLE rebuilt (id INTEGER PRIMARY KEY, qty INTEGER, name TEXT);
         INSERT INTO rebuilt SELECT * FROM items; DROP TABLE items; ALTER TABLE rebuilt RENAME TO items",
    );
    fixture.run_json("reload");
    let assert_integers = || {
        assert_eq!(
            fixture.warehouse.query_rows("SELECT * FROM items WHERE typeof(qty) = 'integer'"),
            ["1|4|a", "2|10|b"]
        );
        assert_eq!(fixture.warehouse.query_rows("SELECT id, typeof(qty) FROM small"), ["1|integer"]);
        fixture.assert_verified();
    };
    assert_integers();

    let replica =
        fixture.warehouse.query_value("SELECT name FROM sqlite_schema WHERE type = 'table' AND name LIKE '%mirror%'");
    fixture.warehouse.execute(&format!("UPDATE {replica} SET qty = 1"));
    fixture.expect_exit("verify", 4, &[]);
    fixture.run_command("verify --repair");
    assert_integers();
}

#[test]
fn two_rows_may_share_a_key_until_their_transaction_commits() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE items (id int, name text); INSERT INTO items VALUES (1, 'a'), (2, 'b')");
    fixture.write_package("[[table]]\nsource = 'items'\nkey = ['id']");
    fixture.run_load();
    for sql in [
        "UPDATE items SET id = id + 1",
        "BEGIN; INSERT INTO items VALUES (2, 'new'); DELETE FROM items WHERE name = 'a'; COMMIT",
        "BEGIN; INSERT INTO items VALUES (3, 'draft'); DELETE FROM items WHERE name = 'draft'; COMMIT",
        "BEGIN; INSERT INTO items VALUES (3, 'c'); UPDATE items SET name = 'd'; DELETE FROM items WHERE id = 3; COMMIT",
    ] {
        fixture.source.execute(sql);
        fixture.run_load();
        let query = "SELECT id, name FROM items ORDER BY id";
        assert_eq!(fixture.warehouse.query_rows(query), fixture.source.query_rows(query), "{sql}");
    }
    fixture.source.execute("INSERT INTO items VALUES (2, 'committed')");
    fixture.expect_exit("run", 3, &["two rows have the key", "2"]);
    fixture.source.execute("DELETE FROM items WHERE name = 'd'");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT * FROM items"), ["2|committed"]);
}
