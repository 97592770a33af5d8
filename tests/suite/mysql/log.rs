//! What the binary log has beside committed rows: DDL, statements, XA, savepoints and compression.

use super::{assert_gap, assert_same_rows, load_items, move_to_own_server};
use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, wait_until};

each_flavor!(
    a_change_that_is_logged_in_part_is_a_gap,
    ddl_that_changes_rows_is_followed,
    xa_rows_are_loaded_when_they_commit,
    rows_before_a_rollback_to_a_savepoint_are_not_loaded,
    a_copy_in_chunks_is_exact_under_writes,
    polling_needs_no_log,
);

fn a_change_that_is_logged_in_part_is_a_gap(fixture: TestFixture) {
    let (fixture, _server) = move_to_own_server(fixture);
    let (source, is_mysql) = (&fixture.source, fixture.source.kind == DatabaseKind::Mysql);
    load_items(&fixture);
    source.execute("SET binlog_format = 'STATEMENT'; UPDATE items SET n = n + 1; SET binlog_format = 'ROW'");
    assert_gap(&fixture, "logged as a statement");
    source.execute("SET binlog_row_image = 'MINIMAL'; UPDATE items SET n = n + 1; SET binlog_row_image = 'FULL'");
    assert_gap(&fixture, "binlog_row_image");
    source.execute("SET GLOBAL binlog_row_metadata = 'MINIMAL'; UPDATE items SET n = n + 1");
    source.execute("SET GLOBAL binlog_row_metadata = 'FULL'");
    assert_gap(&fixture, "binlog_row_metadata");

    let compression = if is_mysql { "binlog_transaction_compression" } else { "GLOBAL log_bin_compress" };
    source.execute("ALTER TABLE items ADD note longtext, ADD document json");
    source.execute(&format!("SET {compression} = ON; UPDATE items SET note = repeat('ab', 5000), n = 7"));
    source.execute(&format!("DELETE FROM items WHERE id = 2; SET {compression} = OFF"));
    fixture.run_load();
    assert_same_rows(&fixture, "id, n, note FROM items");

    if is_mysql {
        source.execute(
            r#"UPDATE items SET document = json_object('a', 1, 'b', repeat('x', 200));
               SET binlog_row_value_options = 'PARTIAL_JSON'; UPDATE items SET document = json_set(document, '$.a', 2);
               SET binlog_row_value_options = ''"#,
        );
        assert_gap(&fixture, "binlog_row_value_options");
    }
    source.execute("SET sql_log_bin = 0; UPDATE items SET n = 100; SET sql_log_bin = 1");
    fixture.expect_exit("verify", 4, &["items"]);
    if !is_mysql {
        source.execute("ALTER TABLE items ADD packed text COMPRESSED");
        fixture.expect_exit("check", 4, &["`packed`", "COMPRESSED"]);
    }
}

fn ddl_that_changes_rows_is_followed(fixture: TestFixture) {
    let source = &fixture.source;
    load_items(&fixture);
    let database = source.query_value("SELECT DATABASE()");
    for sql in [
        "/* comment */ truncate table `items`; INSERT INTO items VALUES (3, 3)",
        &format!("USE mysql; TRUNCATE {database}.items; USE {database}; INSERT INTO items VALUES (4, 4), (14, 14)"),
        &format!(
            "CREATE DATABASE {database}_b; USE {database}_b; CREATE TABLE items (id int); TRUNCATE items; USE {database}"
        ),
        "ALTER TABLE items PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (10), PARTITION high VALUES LESS THAN MAXVALUE)",
        "UPDATE items SET n = 5; ALTER TABLE items DROP PARTITION low; INSERT INTO items VALUES (15, 300)",
        // An online migration.
        "CREATE TABLE next LIKE items; INSERT INTO next SELECT id, n + 1 FROM items; RENAME TABLE items TO old, next TO items",
        // Only the log shows that the values were clipped.
        "SET @mode = @@sql_mode, sql_mode = ''; ALTER TABLE items MODIFY n tinyint; ALTER TABLE items MODIFY n int;
         SET sql_mode = @mode",
    ] {
        source.execute(sql);
        fixture.run_load();
        assert_same_rows(&fixture, "id, n FROM items");
    }
    source.execute(
        "UPDATE items SET n = 1; ALTER TABLE items ADD first_column varchar(5) DEFAULT 'old' FIRST;
         INSERT INTO items VALUES ('new', 16, 16)",
    );
    fixture.run_load();
    assert_same_rows(&fixture, "id, n, first_column FROM items");
    fixture.edit_package("ssl-mode=DISABLED", &format!("ssl-mode=DISABLED&databases={database}_b"));
    fixture
        .edit_package("[[table]]", &format!("[[table]]\nsource = '{database}_b.items'\ntarget = 'others'\n[[table]]"));
    fixture.run_load();
    source.execute(&format!("INSERT INTO {database}_b.items VALUES (1)"));
    assert_eq!(fixture.run_load(), ["others 1 0 0", "items 0 0 0"]);
    source.execute("DROP TABLE items; CREATE TABLE items (id int PRIMARY KEY, n int, first_column varchar(5))");
    assert_gap(&fixture, "dropped");
}

fn xa_rows_are_loaded_when_they_commit(fixture: TestFixture) {
    let (fixture, _server) = move_to_own_server(fixture);
    let prepare = |id: u32| {
        let mut session = test_support::mysql::connect(&fixture.source.url).unwrap();
        let sql = format!("XA START 'x{id}'; INSERT INTO items VALUES ({id}, 0); XA END 'x{id}'; XA PREPARE 'x{id}'");
        session.query(&sql).unwrap();
        session
    };
    fixture.source.execute(super::ITEMS_TABLE);
    let mut before_first_load = prepare(10);
    fixture.source.execute("FLUSH BINARY LOGS");
    fixture.write_copy_package(&["items"]);
    assert_eq!(fixture.run_load(), ["items 2 0 0"]);

    let [mut committed, mut rolled_back] = [11, 12].map(prepare);
    fixture.source.execute("XA START 'y'; INSERT INTO items VALUES (3, 3); XA END 'y'; XA COMMIT 'y' ONE PHASE");
    assert_eq!(fixture.run_load(), ["items 1 0 0"]);
    before_first_load.query("XA COMMIT 'x10'").unwrap();
    committed.query("XA COMMIT 'x11'").unwrap();
    rolled_back.query("XA ROLLBACK 'x12'").unwrap();
    assert_eq!(fixture.run_load(), ["items 2 0 0"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM items ORDER BY id"), ["1", "2", "3", "10", "11"]);
}

fn rows_before_a_rollback_to_a_savepoint_are_not_loaded(fixture: TestFixture) {
    load_items(&fixture);
    // The server keeps the rows in the log because of this write. MySQL allows only the second kind with GTIDs.
    let irreversible_write = match fixture.source.kind {
        DatabaseKind::Mariadb => "INSERT INTO audit VALUES ()",
        _ => "CREATE TEMPORARY TABLE IF NOT EXISTS scratch (id int)",
    };
    fixture.source.execute(&format!(
        "CREATE TABLE audit (id int AUTO_INCREMENT PRIMARY KEY) ENGINE = MyISAM;
         BEGIN; INSERT INTO items VALUES (3, 3); SAVEPOINT a; INSERT INTO items VALUES (4, 4); {irreversible_write};
         ROLLBACK TO A; INSERT INTO items VALUES (5, 5); COMMIT;
         BEGIN; INSERT INTO items VALUES (6, 6); {irreversible_write}; ROLLBACK",
    ));
    assert_eq!(fixture.run_load(), ["items 2 0 0"]);
    assert_same_rows(&fixture, "id, n FROM items");
    fixture.write_copy_package(&["items", "audit"]);
    fixture.expect_exit("run", 2, &["MyISAM", "ENGINE = InnoDB"]);
}

/// The key sorts otherwise by its collation than by its bytes.
fn a_copy_in_chunks_is_exact_under_writes(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE digits (d int); INSERT INTO digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9);
         CREATE TABLE words (word varchar(9) PRIMARY KEY, n int);
         INSERT INTO words SELECT elt(1 + a.d % 4, 'a', 'B', 'é', 'Z') || a.d || b.d || c.d || e.d || f.d, 1
         FROM digits a, digits b, digits c, digits e, digits f;
         INSERT INTO words SELECT 'z' || a.d || b.d, 1 FROM digits a, digits b",
    );
    fixture.write_copy_package(&["words"]);
    let mut loader = fixture.spawn("run");
    let mut count = 0;
    wait_until("the first load ends", || {
        count += 1;
        fixture.source.execute(&format!(
            "BEGIN; UPDATE words SET n = n + 1 WHERE word = 'a00000'; UPDATE words SET n = n - 1 WHERE word = 'z99';
             UPDATE words SET word = 'zz{count}' WHERE word = 'B1{count:04}'; COMMIT"
        ));
        loader.has_ended()
    });
    loader.wait().expect_exit(0, &[]);
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*), SUM(n) FROM words"), "100100|100100");
    fixture.run_load();
    assert_same_rows(&fixture, "word, n FROM words WHERE n <> 1 OR word LIKE 'zz%'");
}

fn polling_needs_no_log(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE edits (id int PRIMARY KEY, n int, at timestamp(6) NOT NULL DEFAULT now(6) ON UPDATE now(6)) ENGINE = MyISAM;
         INSERT INTO edits (id, n) VALUES (1, 1), (2, 2); CREATE VIEW totals AS SELECT 1 AS id, SUM(n) AS total FROM edits",
    );
    fixture.write_package(
        "[[table]]\nsource = 'edits'\ncapture = 'timestamp'\ncursor = 'at'\n\
         [[table]]\nsource = 'totals'\ncapture = 'full'\nkey = ['id']",
    );
    assert_eq!(fixture.run_load(), ["edits 2 0 0", "totals 1 0 0"]);
    fixture.source.execute("UPDATE edits SET n = 5 WHERE id = 2; INSERT INTO edits (id, n) VALUES (3, 3)");
    assert_eq!(fixture.run_load(), ["edits 1 1 0", "totals 0 1 0"]);
    assert_same_rows(&fixture, "id, n, at FROM edits");
    assert_same_rows(&fixture, "id, total FROM totals");
}
