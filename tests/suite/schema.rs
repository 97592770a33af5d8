//! DDL in a PostgreSQL or SQLite source: followed with no operator where that is safe, and a stop where it is not.

use crate::copies::{load_items_table, query_items};
use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, generate_noise};
use crate::gaps::assert_stops_until_reload;

/// Each statement is a transaction of its own.
fn execute_each(fixture: &TestFixture, statements: &str) {
    statements.split(';').for_each(|sql| fixture.source.execute(sql));
}

/// One run follows all of `statements`, and the next has nothing left to do.
#[track_caller]
fn assert_ddl_is_applied(fixture: &TestFixture, statements: &str) {
    execute_each(fixture, statements);
    fixture.run_load();
    fixture.assert_verified();
    assert_eq!(fixture.run_json("run")["tables"][0]["changes_read"], 0);
}

fn load_tables(warehouse: DatabaseKind, tables: &str, settings: &str) -> TestFixture {
    let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
    fixture.source.execute(tables);
    fixture.write_package(&format!("[[table]]\nsource = 'items'\n{settings}"));
    fixture.run_load();
    fixture
}

#[test]
fn types_that_widen_or_are_rewritten() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite] {
        let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
        load_items_table(&fixture, "");
        for change in [
            "UPDATE items SET qty = 1; ALTER TABLE items ALTER qty TYPE bigint; UPDATE items SET qty = 5000000000 WHERE id = 1",
            "ALTER TABLE items ALTER name TYPE text; UPDATE items SET name = repeat('x', 50) WHERE id = 2",
            "UPDATE items SET qty = 2 WHERE id = 2; ALTER TABLE items ALTER qty TYPE bigint USING qty * 2",
            "ALTER TABLE items ALTER id TYPE bigint USING id + 5000000000; DELETE FROM items WHERE id = 5000000003",
            "UPDATE items SET qty = 3; ALTER TABLE items ALTER qty TYPE numeric(30, 2) USING qty / 4.0",
            "UPDATE items SET qty = 1.25; ALTER TABLE items ALTER qty TYPE text USING qty || ' kg'",
        ] {
            assert_ddl_is_applied(&fixture, change);
        }
        assert_eq!(
            fixture.warehouse.query_rows("SELECT id, qty FROM items ORDER BY id"),
            ["5000000001|1.25 kg", "5000000002|1.25 kg"]
        );
    }
}

#[test]
fn a_star_follows_its_keys_as_they_widen() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite] {
        let fixture = load_tables(warehouse,
"CREATE TABLE items (id int PRIMARY KEY, code varchar(2), at timestamptz); INSERT INTO items VALUES (1, 'a', '2099-01-01');
             CREATE TABLE codes (code varchar(2) PRIMARY KEY, n int); INSERT INTO codes VALUES ('a', 0)",
"kind = 'fact'\nlookup.code_sk = { dimension = 'codes', on = ['code'], at = 'at' }\n\
             [[table]]\nsource = 'codes'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true");
        for change in [
            "ALTER TABLE codes ALTER code TYPE text; ALTER TABLE items ALTER code TYPE text; INSERT INTO items VALUES (2, 'long', '2099-01-01')",
            "ALTER TABLE items ALTER id TYPE bigint; INSERT INTO items VALUES (5000000000, 'a', '2099-01-01')",
            "ALTER TABLE items ALTER id TYPE numeric; INSERT INTO items VALUES (0.5, 'a', '2099-01-01')",
            "UPDATE codes SET n = 1",
        ] {
            assert_ddl_is_applied(&fixture, change);
        }
        assert_eq!(fixture.warehouse.query_value("SELECT SUM(n) FROM items JOIN codes ON sk = code_sk"), "3");
    }
}

#[test]
fn a_type_that_could_lose_data_stops_with_the_statement_that_fixes_it() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    fixture.source.execute("ALTER TABLE items ALTER qty TYPE date USING DATE '2020-01-01' + qty");
    fixture.expect_exit("run", 2, &["`qty`", "ALTER TABLE"]);
    assert_eq!(query_items(&fixture)[0], "1|one|10");
}

#[test]
fn columns_that_come_and_go() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    assert_ddl_is_applied(
        &fixture,
        "UPDATE items SET qty = 1; ALTER TABLE items DROP qty; INSERT INTO items VALUES (4, 'four')",
    );
    assert_eq!(query_items(&fixture)[2..], ["3|three|1", "4|four|NULL"]);
    for change in [
        "ALTER TABLE items ADD qty int DEFAULT 7",
        "UPDATE items SET qty = 8; ALTER TABLE items DROP qty; ALTER TABLE items ADD qty int",
        "UPDATE items SET qty = 1; ALTER TABLE items ADD a int DEFAULT 5; ALTER TABLE items ALTER a SET DEFAULT 6",
        "ALTER TABLE items ADD b float8 DEFAULT random(); ALTER TABLE items ALTER b DROP DEFAULT",
        "ALTER TABLE items ADD c int DEFAULT 5; ALTER TABLE items ALTER c DROP DEFAULT; VACUUM FULL items",
        "ALTER TABLE items ADD d box DEFAULT '(1,1),(0,0)', ADD e text[] DEFAULT '{\"a,b\",NULL}', ADD f text DEFAULT 'NULL'",
        "CREATE DOMAIN five AS int DEFAULT 5; ALTER TABLE items ADD g five, ADD h timestamptz DEFAULT now()",
        "ALTER TABLE items ADD i serial, ADD j int GENERATED ALWAYS AS (id * 2) STORED",
    ] {
        assert_ddl_is_applied(&fixture, change);
    }
}

#[test]
fn changes_that_were_logged_under_another_column_name_keep_their_values() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "kind = 'dimension'\nhistory = true");
    assert_ddl_is_applied(
        &fixture,
        "ALTER TABLE items RENAME qty TO n; UPDATE items SET n = 11 WHERE id = 1; ALTER TABLE items RENAME n TO qty",
    );
    fixture.edit_package("history = true", "history = true\nrename = { title = 'name' }");
    assert_ddl_is_applied(
        &fixture,
        "UPDATE items SET name = 'uno' WHERE id = 1; ALTER TABLE items RENAME name TO title",
    );
    assert_eq!(
        fixture.warehouse.query_rows("SELECT name, qty FROM items WHERE id = 1 ORDER BY valid_from"),
        ["one|10", "one|11", "uno|11"]
    );
}

#[test]
fn a_renamed_enum_label_and_a_wider_composite_type_reach_old_rows() {
    let fixture = load_tables(
        DatabaseKind::Postgres,
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (a int, b int);
         CREATE TABLE items (id int PRIMARY KEY, moods mood[], pair pair); INSERT INTO items VALUES (1, '{sad}', '(1,2)')",
        "",
    );
    assert_ddl_is_applied(&fixture, "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'");
    assert_ddl_is_applied(&fixture, "ALTER TYPE pair ADD ATTRIBUTE c int");
    assert_eq!(fixture.warehouse.query_value("SELECT moods, pair FROM items"), "{blue}|(1,2,)");
    fixture.source.execute("ALTER TYPE mood ADD VALUE 'calm'");
    assert_eq!(fixture.run_json("run")["tables"][0]["changes_read"], 0);
}

fn load_partitioned_table() -> TestFixture {
    load_tables(
        DatabaseKind::Sqlite,
        "CREATE TABLE items (id int PRIMARY KEY, name text, qty int) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10);
         CREATE TABLE high (qty int, junk int, name text, id int NOT NULL); ALTER TABLE high DROP junk;
         ALTER TABLE items ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
         INSERT INTO items VALUES (1, 'one', 10), (2, 'two', 20), (11, 'eleven', 110)",
        "",
    )
}

#[test]
fn partitions_that_are_made_attached_and_written() {
    let fixture = load_partitioned_table();
    execute_each(
        &fixture,
        "CREATE TABLE next PARTITION OF items FOR VALUES FROM (20) TO (30); UPDATE items SET id = id + 10 WHERE id <> 1",
    );
    assert_eq!(fixture.run_json("run")["tables"][0]["changes_read"], 4);
    assert_eq!(query_items(&fixture), ["1|one|10", "12|two|20", "21|eleven|110"]);
    for change in [
        "CREATE TABLE far (LIKE items); INSERT INTO far VALUES (31, 'far', 0); ALTER TABLE items ATTACH PARTITION far DEFAULT",
        "ALTER TABLE items ADD grade int DEFAULT 5; ALTER TABLE items ALTER grade DROP DEFAULT",
        "ALTER TABLE low SET UNLOGGED; INSERT INTO items VALUES (3, 'bulk', 0); ALTER TABLE low SET LOGGED",
        "TRUNCATE items; INSERT INTO items VALUES (4, 'four', 0)",
    ] {
        assert_ddl_is_applied(&fixture, change);
    }
}

#[test]
fn a_partition_that_leaves_or_is_emptied_is_a_gap() {
    for (change, cause) in [
        ("ALTER TABLE items DETACH PARTITION high", "detached"),
        ("DROP TABLE high", "dropped"),
        ("TRUNCATE high", "truncated"),
        (
            "ALTER TABLE items DETACH PARTITION high; DELETE FROM high; ALTER TABLE items ATTACH PARTITION high DEFAULT",
            "detached",
        ),
    ] {
        let fixture = load_partitioned_table();
        execute_each(&fixture, change);
        assert_stops_until_reload(&fixture, cause);
    }
}

#[test]
fn rows_that_the_log_would_never_have_stop_the_run() {
    let fixture = load_partitioned_table();
    execute_each(
        &fixture,
        "CREATE UNLOGGED TABLE next PARTITION OF items DEFAULT; INSERT INTO items VALUES (21, 'unlogged', 0)",
    );
    fixture.expect_exit("run", 2, &["next", "not in the log"]);
    assert_ddl_is_applied(&fixture, "ALTER TABLE next SET LOGGED");

    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    execute_each(&fixture, "CREATE TABLE child () INHERITS (items); INSERT INTO child VALUES (4, 'child', 0)");
    fixture.expect_exit("run", 2, &["inherit"]);
}

#[test]
fn generated_columns_are_as_each_commit_left_them() {
    let fixture = load_tables(
        DatabaseKind::Postgres,
        "CREATE TABLE items (id int PRIMARY KEY, name text COLLATE \"C\", qty int, price numeric,
             total numeric GENERATED ALWAYS AS (qty * price) STORED, loud text GENERATED ALWAYS AS (upper(name)) STORED);
         INSERT INTO items VALUES (1, 'é', 1, 1.5)",
        "kind = 'dimension'\nhistory = true\nexclude = ['price']",
    );
    assert_ddl_is_applied(
        &fixture,
        "UPDATE items SET qty = 2, name = 'éa'; UPDATE items SET qty = 3; DELETE FROM items",
    );
    assert_eq!(
        fixture.warehouse.query_rows("SELECT total, loud FROM items ORDER BY valid_from"),
        ["1.5|é", "3.0|éA", "4.5|éA", "4.5|éA"]
    );
    execute_each(&fixture, "INSERT INTO items VALUES (2, 'b', 1, 1); ALTER TABLE items ALTER loud DROP EXPRESSION");
    fixture.run_load();
    fixture.assert_verified();
}

#[test]
fn a_generated_column_is_never_computed_from_a_later_large_value() {
    let fixture = load_tables(
        DatabaseKind::Postgres,
        "CREATE TABLE items (id int PRIMARY KEY, name text, qty int, size int GENERATED ALWAYS AS (length(name) + qty) STORED,
             digest text GENERATED ALWAYS AS (md5(name)) STORED)",
        "kind = 'dimension'\nhistory = true",
    );
    let scenario = |id| {
        format!(
            "INSERT INTO items VALUES ({id}, '{}', 0); UPDATE items SET qty = 1 WHERE id = {id}; UPDATE items SET name = 'x' WHERE id = {id}",
            generate_noise(1, 9000)
        )
    };
    execute_each(&fixture, &scenario(1));
    fixture.expect_exit("run", 3, &["`size`", "REPLICA IDENTITY FULL"]);
    fixture.expect_exit("check", 4, &["`size`", "REPLICA IDENTITY FULL"]);
    fixture.source.execute("ALTER TABLE items REPLICA IDENTITY FULL");
    fixture.run_json("reload");
    assert_ddl_is_applied(&fixture, &scenario(2));
    assert_eq!(
        fixture.warehouse.query_rows("SELECT size FROM items WHERE id = 2 ORDER BY valid_from"),
        ["9000", "9001", "2"]
    );
}

#[test]
fn a_deferred_key_may_pass_through_duplicates() {
    let fixture = load_tables(
        DatabaseKind::Postgres,
        "CREATE TABLE items (id int PRIMARY KEY DEFERRABLE, name text, qty int); ALTER TABLE items REPLICA IDENTITY FULL;
         INSERT INTO items VALUES (1, 'one', 10), (2, 'two', 20), (3, 'three', 30)",
        "",
    );
    assert_ddl_is_applied(&fixture, "UPDATE items SET id = id + 1");
    assert_eq!(query_items(&fixture), ["2|one|10", "3|two|20", "4|three|30"]);
}

#[test]
fn an_identity_index_can_serve_as_the_key() {
    let fixture = load_tables(
        DatabaseKind::Postgres,
        "CREATE TABLE items (id int NOT NULL, name text, qty int); CREATE UNIQUE INDEX ids ON items (id);
         ALTER TABLE items REPLICA IDENTITY USING INDEX ids; INSERT INTO items VALUES (1, 'one', 10), (2, 'two', 20)",
        "key = ['id']",
    );
    assert_ddl_is_applied(&fixture, "UPDATE items SET id = 3 WHERE id = 1; DELETE FROM items WHERE id = 2");
    assert_eq!(query_items(&fixture), ["3|one|10"]);
}

#[test]
fn sqlite_sees_every_row_that_replace_displaces() {
    for (table, indexes) in [
        ("(id INTEGER PRIMARY KEY, name TEXT UNIQUE, qty int)", ""),
        ("(id int PRIMARY KEY, name TEXT UNIQUE COLLATE NOCASE, qty int) WITHOUT ROWID", ""),
        (
            "(id int PRIMARY KEY, name TEXT, qty int)",
            "CREATE UNIQUE INDEX i ON items (lower(name) DESC) WHERE qty >= 0",
        ),
        ("(id int PRIMARY KEY, name TEXT, qty int, loud TEXT AS (upper(name)) UNIQUE)", ""),
        ("(id int PRIMARY KEY, name TEXT, qty int, UNIQUE (qty, name) ON CONFLICT REPLACE)", ""),
    ] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
        fixture.source.execute(&format!(
            "CREATE TABLE items {table}; {indexes}; INSERT INTO items VALUES (1, 'a', 0), (2, 'b', 0), (3, 'c', 0), (4, 'd', 0)"
        ));
        fixture.write_package("[[table]]\nsource = 'items'\ndeletes = 'soft'");
        fixture.run_load();
        assert_ddl_is_applied(
            &fixture,
            "INSERT OR IGNORE INTO items VALUES (9, 'd', 0); INSERT OR REPLACE INTO items VALUES (2, 'a', 0);
             UPDATE OR REPLACE items SET name = 'c' WHERE id = 2; INSERT INTO items VALUES (4, 'e', 0) ON CONFLICT (id) DO UPDATE SET qty = 1",
        );
        let rows = fixture.warehouse.query_rows("SELECT id, name, qty, is_deleted FROM items ORDER BY id");
        assert_eq!(rows, ["1|a|0|1", "2|c|0|0", "3|c|0|1", "4|d|1|0"], "{table}");
    }
}

#[test]
fn sqlite_follows_ddl_and_the_applications_own_triggers() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    load_items_table(&fixture, "kind = 'dimension'\nhistory = true");
    fixture.source.execute(
        "CREATE TRIGGER shout AFTER INSERT ON items BEGIN UPDATE items SET name = upper(name) WHERE id = NEW.id; END",
    );
    assert_ddl_is_applied(&fixture, "INSERT INTO items VALUES (4, 'four', 40)");
    fixture
        .source
        .execute("CREATE TRIGGER hush AFTER UPDATE ON Items WHEN NEW.qty < 0 BEGIN SELECT RAISE(IGNORE); END");
    assert_ddl_is_applied(&fixture, "UPDATE items SET qty = -1 WHERE id = 2");
    assert_ddl_is_applied(&fixture, "UPDATE items SET qty = -2 WHERE id = 2");
    assert_ddl_is_applied(
        &fixture,
        "CREATE UNIQUE INDEX amounts ON items (qty); INSERT OR REPLACE INTO items VALUES (5, 'five', 40)",
    );
    fixture.edit_package("history = true", "history = true\nrename = { title = 'name' }");
    assert_ddl_is_applied(
        &fixture,
        "UPDATE items SET name = 'uno' WHERE id = 1; ALTER TABLE items RENAME name TO title; UPDATE items SET qty = 11 WHERE id = 1",
    );
    assert_eq!(
        fixture.warehouse.query_rows("SELECT name, qty FROM items WHERE id = 1 ORDER BY valid_from"),
        ["one|10", "uno|10", "uno|11"]
    );
}
