//! `reload` and polls copy only the rows that differ.

use crate::database::DatabaseKind::{self, *};
use crate::fixture::{CommandOutput, TestFixture, build_inserts, format_row_counts};

/// Enough for a table to be compared.
const ROW_COUNT: u32 = 5_100;
/// With this budget, a table of `ROW_COUNT` rows is compared in two ranges.
const SETTINGS: &str = "memory = '384KiB'\n";

fn create_items(source: DatabaseKind, warehouse: DatabaseKind) -> TestFixture {
    let fixture = TestFixture::new(source, warehouse);
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, code int, price decimal(9, 2))");
    fixture.source.execute(&build_inserts("items", 1..ROW_COUNT + 1, |id| format!("{id}, {id}, 1.5")));
    fixture
}

fn run_with_debug_log(fixture: &TestFixture, arguments: &str) -> CommandOutput {
    CommandOutput::from_child(fixture.build_command(arguments).env("NIGHTLOAD_LOG", "debug").spawn().unwrap())
}

fn check_full_capture(source: DatabaseKind, warehouse: DatabaseKind) {
    let fixture = create_items(source, warehouse);
    fixture.write_package(&format!("{SETTINGS}[[table]]\nsource = 'items'\ncapture = 'full'\ndeletes = 'soft'"));
    fixture.run_load();
    fixture.source.execute(
        "UPDATE items SET price = 2 WHERE id IN (1, 2551); DELETE FROM items WHERE id IN (2, 5100);
         INSERT INTO items VALUES (0, NULL, 3), (9000, 9000, 3)",
    );
    let output = run_with_debug_log(&fixture, "run --json").expect_exit(0, &["4 of 5100 source rows differ"]);
    assert_eq!(format_row_counts(&output.parse_json()), ["items 2 2 2"]);
    assert_eq!(output.parse_json()["tables"][0]["changes_read"], ROW_COUNT);
    let changed_rows =
        "SELECT id, is_deleted FROM items WHERE is_deleted = {true} OR price <> '1.5' AND price <> '1.50' ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(changed_rows), ["0|0", "1|0", "2|1", "2551|0", "5100|1", "9000|0"]);
}

#[test]
fn a_poll_copies_only_differences_into_sqlite() {
    check_full_capture(Postgres, Sqlite);
}

#[test]
#[ignore = "slow"]
fn a_poll_copies_only_differences_into_clickhouse() {
    check_full_capture(Postgres, ClickHouse);
}

#[test]
#[ignore = "slow"]
fn a_poll_copies_only_differences_into_sqlserver() {
    check_full_capture(Postgres, SqlServer);
}

#[test]
fn a_duplicate_key_stops_a_poll_although_one_of_its_rows_is_unchanged() {
    let fixture = create_items(Sqlite, Sqlite);
    fixture.write_package("[[table]]\nsource = 'items'\ncapture = 'full'\nkey = ['code']");
    fixture.run_load();
    fixture.source.execute("INSERT INTO items VALUES (9000, 7, 3)");
    run_with_debug_log(&fixture, "run").expect_exit(2, &["source rows differ", "1 keys belong to more than one row"]);
}

fn check_reload_repairs_rows(source: DatabaseKind, warehouse: DatabaseKind) {
    let fixture = create_items(source, warehouse);
    fixture.write_package(&format!("{SETTINGS}[[table]]\nsource = 'items'"));
    fixture.run_load();
    fixture.warehouse.execute(
        "UPDATE items SET code = 0 WHERE id IN (1, 5000); DELETE FROM items WHERE id = 2;
         INSERT INTO items VALUES (9000, 0, 0)",
    );
    fixture.source.execute("UPDATE items SET code = -3 WHERE id = 3; DELETE FROM items WHERE id = 4");
    let output = run_with_debug_log(&fixture, "reload --json").expect_exit(0, &["4 of 5099 source rows differ"]);
    assert_eq!(format_row_counts(&output.parse_json()), ["items 1 3 2"]);
    let changed_rows = "SELECT id, code FROM items WHERE id <> code OR id < 5 OR id > 5100 ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(changed_rows), ["1|1", "2|2", "3|-3"]);
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM nightload_chunks"), "0");
}

#[test]
fn a_reload_repairs_rows_beside_pending_changes() {
    check_reload_repairs_rows(Sqlite, Postgres);
}

#[test]
#[ignore = "slow"]
fn a_reload_repairs_rows_that_need_a_replay() {
    check_reload_repairs_rows(SqlServer, Postgres);
}

/// The facts are large enough for a parallel query. `label` is computed from two collations, and so has none.
#[test]
fn a_reload_repairs_large_joined_facts_in_postgres() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        r#"CREATE TABLE orders AS SELECT n AS id, n % 7 AS buyer, 'o' COLLATE "C" AS tag FROM generate_series(0, 600) n;
           CREATE TABLE items AS SELECT n AS id, n / 100 AS order_id, 'i' COLLATE "POSIX" AS tag FROM generate_series(1, 60000) n;
           CREATE TABLE buyers AS SELECT n AS id FROM generate_series(0, 6) n;
           ALTER TABLE orders ADD PRIMARY KEY (id); ALTER TABLE items ADD PRIMARY KEY (id); ALTER TABLE buyers ADD PRIMARY KEY (id)"#,
    );
    let join = "source = 'items'\ndeletes = 'hard'\njoin.o = { source = 'orders', on = ['order_id'] }\n\
        select = { id = 't.id', buyer = 'o.buyer', label = 't.tag || o.tag' }";
    fixture.write_package(&format!(
        "[[table]]\nsource = 'buyers'\nkind = 'dimension'\nsurrogate_key = 'sk'\n\
         [[table]]\ntarget = 'sales'\n{join}\nlookup.buyer_sk = {{ dimension = 'buyers', on = ['o.buyer'] }}\n\
         [[table]]\ntarget = 'filtered'\n{join}\nwhere = 'o.id > 0'"
    ));
    fixture.run_load();
    fixture.warehouse.execute(
        "DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET min_parallel_table_scan_size = 0', current_database()); END $$;
         UPDATE sales SET label = 'x' WHERE id = 101; UPDATE sales SET buyer_sk = NULL WHERE id = 102;
         DELETE FROM sales WHERE id = 103; INSERT INTO sales (id) VALUES (0);
         UPDATE filtered SET buyer = 9 WHERE id = 101; INSERT INTO filtered (id) VALUES (1)",
    );
    fixture.expect_exit("verify", 4, &["(id=0)", "(id=1)", "(id=101)", "(id=102)", "(id=103)"]);
    assert_eq!(format_row_counts(&fixture.run_json("reload")), ["buyers 0 0 0", "sales 1 2 1", "filtered 0 1 1"]);

    let source_rows = "SELECT i.id, buyer, i.tag || o.tag FROM items i JOIN orders o ON o.id = order_id";
    let sales = "SELECT s.id, b.id, label FROM sales s JOIN buyers b ON sk = buyer_sk ORDER BY 1";
    assert!(fixture.warehouse.query_rows(sales) == fixture.source.query_rows(&format!("{source_rows} ORDER BY 1")));
    let filtered_rows = fixture.source.query_rows(&format!("{source_rows} WHERE o.id > 0 ORDER BY 1"));
    assert!(fixture.warehouse.query_rows("SELECT id, buyer, label FROM filtered ORDER BY 1") == filtered_rows);
}

fn check_unlogged_reversal(warehouse: DatabaseKind) {
    let fixture = create_items(Postgres, warehouse);
    fixture.write_package("[[table]]\nsource = 'items'\nkind = 'dimension'\nhistory = true");
    fixture.run_load();
    fixture.source.execute("UPDATE items SET code = 10001 WHERE id = 1");
    fixture.source.execute("ALTER TABLE items ALTER code TYPE int USING code % 10000");
    run_with_debug_log(&fixture, "run").expect_exit(0, &["0 of 5100 source rows differ"]);
    let versions = "SELECT code, is_current FROM items WHERE id = 1 ORDER BY valid_from";
    assert_eq!(fixture.warehouse.query_rows(versions), ["1|0", "10001|0", "1|1"]);

    fixture.source.execute("CREATE TABLE saved AS TABLE items; TRUNCATE items");
    fixture.source.execute("INSERT INTO items SELECT * FROM saved WHERE id < 3");
    run_with_debug_log(&fixture, "reload").expect_exit(0, &["0 of 2 source rows differ"]);
    let live_keys = "SELECT id FROM items WHERE is_current = {true} AND is_deleted = {false} ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(live_keys), ["1", "2"]);
}

/// The target's row equals the source's when they are compared, and no longer does once the pending log is applied.
#[test]
fn a_logged_change_that_the_source_reverses_unlogged_is_reversed() {
    check_unlogged_reversal(Postgres);
}

#[test]
#[ignore = "slow"]
fn a_logged_change_is_reversed_in_clickhouse() {
    check_unlogged_reversal(ClickHouse);
}

#[test]
fn a_poll_writes_a_change_of_trailing_spaces_in_bpchar() {
    let fixture = TestFixture::postgres();
    fixture
        .source
        .execute("CREATE TABLE codes (id int PRIMARY KEY, code bpchar); INSERT INTO codes VALUES (1, 'a'), (2, NULL)");
    fixture.write_package("[[table]]\nsource = 'codes'\ncapture = 'full'");
    fixture.run_load();
    fixture.source.execute("UPDATE codes SET code = 'a ' WHERE id = 1");
    assert_eq!(fixture.run_load(), ["codes 0 1 0"]);
    assert_eq!(fixture.warehouse.query_value("SELECT octet_length(code) FROM codes WHERE id = 1"), "2");
}

/// Each of `changes` replaces one value with an equal one that is written differently.
fn check_equal_numbers(database: DatabaseKind, setup: &str, changes: &[&str], query: &str) {
    let fixture = TestFixture::new(database, database);
    fixture.source.execute(setup);
    fixture.write_package(
        "[[table]]\nsource = 'items'\ncapture = 'full'\ntarget = 'polled'\n\
         [[table]]\nsource = 'items'\ntarget = 'versioned'\nhistory = true\n\
         [[table]]\nsource = 'items'\ntarget = 'filtered'\nwhere = 't.id > 0'",
    );
    fixture.run_load();
    for change in changes {
        fixture.source.execute(&format!("UPDATE items SET {change}"));
        fixture.expect_exit("verify", 4, &["polled"]);
        assert_eq!(fixture.run_load(), ["polled 0 1 0", "versioned 0 1 0", "filtered 0 1 0"], "{change}");
        let expected = fixture.source.query_rows(&format!("{query} FROM items ORDER BY id"));
        for table in ["polled", "versioned WHERE valid_to IS NULL", "filtered"] {
            assert_eq!(
                fixture.warehouse.query_rows(&format!("{query} FROM {table} ORDER BY id")),
                expected,
                "{change}"
            );
        }
        fixture.assert_verified();
    }
}

#[test]
fn a_change_of_sign_or_scale_between_equal_numbers_is_loaded() {
    check_equal_numbers(
        Postgres,
        "CREATE TABLE items (id int PRIMARY KEY, ratio float8, amount numeric);
         INSERT INTO items VALUES (1, 0, 1.0), (2, 0, 1.0), (3, NULL, NULL), (4, 'NaN', 'NaN')",
        &["ratio = '-0' WHERE id = 1", "amount = 1.00 WHERE id = 2"],
        "SELECT ratio::text, amount::text",
    );
}

#[test]
fn a_change_of_type_between_equal_numbers_is_loaded() {
    check_equal_numbers(
        Sqlite,
        "CREATE TABLE items (id NOT NULL PRIMARY KEY, amount); INSERT INTO items VALUES (1, 1), (2, 2.0), (3, NULL)",
        &["amount = 1.0 WHERE id = 1", "amount = 2 WHERE id = 2", "id = 3.0 WHERE id = 3"],
        "SELECT typeof(id), typeof(amount)",
    );
}
