//! Timestamp capture's classic faults, the constraints of adopted tables, and mistakes in joins, expressions and hooks.

use test_support::postgres::connect;

use crate::copies::{load_items_table, query_items};
use crate::database::{Backend, DatabaseKind};
use crate::fixture::{TestFixture, format_row_counts};

conformance!(a_key_that_arrives_behind_the_cursor_is_found);
conformance!(
    in_place: steps_see_a_replaced_table_go_and_come_back,
    an_adopted_table_is_given_history,
    open_versions_must_be_described_to_be_adopted
);

fn a_key_that_arrives_behind_the_cursor_is_found(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE stamped (id int PRIMARY KEY, at {time}); INSERT INTO stamped VALUES (1, '2019-01-01'), (2, '2019-06-01'), (3, '2020-01-01')",
    );
    fixture.write_package("[[table]]\nsource = 'stamped'\ncapture = 'timestamp'\ncursor = 'at'\ndeletes = 'soft'");
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    fixture.run_load();
    fixture.source.execute("UPDATE stamped SET id = 9 WHERE id = 1");
    assert_eq!(fixture.run_load(), ["stamped 1 0 1"]);
    assert_eq!(fixture.run_json("run")["tables"][0]["changes_read"], 1);
    fixture.source.execute("INSERT INTO stamped VALUES (1, '2001-01-01')");
    assert_eq!(fixture.run_load(), ["stamped 1 0 0"]);
}

#[test]
fn a_late_commit_is_found_whichever_zone_the_application_stamps_in() {
    let fixture = TestFixture::postgres();
    let Backend::Postgres { name, .. } = &fixture.source.backend else { unreachable!() };
    fixture.source.execute(&format!(
        "ALTER DATABASE {name} SET timezone = 'Asia/Tokyo';
         CREATE TABLE stamped (id int PRIMARY KEY, instant timestamptz DEFAULT now(), utc timestamp DEFAULT timezone('UTC', now()),
             tokyo timestamp DEFAULT timezone('Asia/Tokyo', now()), n int); INSERT INTO stamped (id) VALUES (1)"
    ));
    // With no deletes to look for, only the cursor can find a row.
    let table = |cursor| {
        format!(
            "[[table]]\nsource = 'stamped'\ntarget = '{cursor}'\ncapture = 'timestamp'\ncursor = '{cursor}'\ndeletes = 'ignore'\n"
        )
    };
    fixture.write_package(&["instant", "utc", "tokyo"].map(table).concat());
    let mut slow = connect(&fixture.source.url).unwrap();
    slow.execute("BEGIN; INSERT INTO stamped (id) VALUES (2); SELECT pg_sleep(2.1)").unwrap();
    fixture.source.execute("INSERT INTO stamped (id) VALUES (3)");
    assert_eq!(fixture.run_load(), ["instant 2 0 0", "utc 2 0 0", "tokyo 2 0 0"]);
    slow.execute("COMMIT").unwrap();
    assert_eq!(fixture.run_load(), ["instant 1 0 0", "utc 1 0 0", "tokyo 1 0 0"]);
}

fn steps_see_a_replaced_table_go_and_come_back(fixture: TestFixture) {
    fixture.warehouse.execute("CREATE TABLE total (n int); INSERT INTO total VALUES (0)");
    load_items_table(
        &fixture,
        "before = 'UPDATE total SET n = n - (SELECT COALESCE(SUM(t.qty), 0) FROM {changes} c JOIN {target} t ON t.id = c.id)'\n\
         after = \"UPDATE total SET n = n + (SELECT COALESCE(SUM(qty), 0) FROM {changes} WHERE _op <> 'D')\"",
    );
    fixture.source.execute("DELETE FROM items WHERE id = 1");
    fixture.run_json("reload --replace");
    assert_eq!((fixture.warehouse.query_value("SELECT n FROM total"), query_items(&fixture).len()), ("20".into(), 2));
}

fn an_adopted_table_is_given_history(fixture: TestFixture) {
    fixture
        .warehouse
        .execute("CREATE TABLE items (id int NOT NULL, name {text}, qty int); INSERT INTO items VALUES (1, 'one', 9)");
    load_items_table(&fixture, "history = true");
    let versions = "SELECT qty, is_current FROM items WHERE id = 1 ORDER BY valid_from";
    assert_eq!(fixture.warehouse.query_rows(versions), ["9|0", "10|1"]);
    fixture.assert_verified();
}

fn open_versions_must_be_described_to_be_adopted(fixture: TestFixture) {
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)");
    fixture.warehouse.execute("CREATE TABLE items (id int NOT NULL, valid_from {time}, valid_to {time}); INSERT INTO items VALUES (1, '2020-01-01', '2999-12-31')");
    for until in ["", "open_until = '9999-12-31'"] {
        fixture.write_package(&format!("[[table]]\nsource = 'items'\nhistory = true\n{until}"));
        fixture.expect_exit("run", 2, &["1 versions end far in the future", "`open_until`"]);
    }
    fixture.edit_package("9999", "2999");
    assert_eq!(fixture.run_load(), ["items 0 0 0"]);
}

#[test]
fn a_sequence_that_is_behind_cannot_give_a_key_twice() {
    let fixture = TestFixture::postgres();
    fixture
        .source
        .execute("CREATE TABLE staff (id int PRIMARY KEY, boss int); INSERT INTO staff VALUES (1, NULL), (2, 1)");
    fixture.warehouse.execute("CREATE TABLE staff (sk serial, id int, boss int); CREATE INDEX ON staff (sk); INSERT INTO staff VALUES (1, 1, NULL)");
    fixture.write_package("[[table]]\nsource = 'staff'\nkind = 'dimension'\nsurrogate_key = 'sk'\nlookup.boss_sk = { dimension = 'staff', on = 'boss' }");
    fixture.expect_exit("run", 2, &["(sk)=(1) already exists"]);
    fixture.warehouse.execute("SELECT setval('staff_sk_seq', 1)");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT sk, id, boss_sk FROM staff ORDER BY id"), ["1|1|NULL", "2|2|1"]);
}

#[test]
fn inferred_members_go_by_the_dimensions_collation() {
    for (key, pointer, inferred_members) in [("NOCASE", "BINARY", "1"), ("BINARY", "NOCASE", "2")] {
        for kind in [DatabaseKind::Sqlite, DatabaseKind::Postgres] {
            let fixture = TestFixture::new(DatabaseKind::Sqlite, kind);
            fixture.source.execute(&format!(
                "CREATE TABLE codes (code text COLLATE {key} PRIMARY KEY); CREATE TABLE uses (id int PRIMARY KEY, code text COLLATE {pointer});
                 INSERT INTO uses VALUES (1, 'a'), (2, 'A')"
            ));
            fixture.write_package("[[table]]\nsource = 'codes'\nkind = 'dimension'\nsurrogate_key = 'sk'\n[[table]]\nsource = 'uses'\nlookup.sk = { dimension = 'codes', on = 'code' }");
            fixture.run_load();
            assert_eq!(
                fixture.warehouse.query_value("SELECT COUNT(*), COUNT(DISTINCT sk) FROM uses JOIN codes USING (sk)"),
                format!("2|{inferred_members}")
            );
        }
    }
}

#[test]
fn a_source_of_another_kind_is_a_gap() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    let other = crate::database::Database::new(DatabaseKind::Sqlite);
    other.execute("CREATE TABLE others (id int PRIMARY KEY); INSERT INTO others VALUES (7)");
    fixture.edit_package(&fixture.source.url, &other.url);
    fixture.edit_package("'items'", "'others'");
    fixture.expect_exit("run", 3, &["another kind of source"]);
    assert_eq!(format_row_counts(&fixture.run_json("reload")), ["others 1 0 0"]);
}

#[test]
fn foreign_keys_of_adopted_tables_are_kept() {
    for kind in [DatabaseKind::Postgres, DatabaseKind::Sqlite, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Postgres, kind);
        let tables = "CREATE TABLE parents (id int PRIMARY KEY, boss int REFERENCES parents (id));
            CREATE TABLE children (id int PRIMARY KEY, parent int REFERENCES parents (id))";
        fixture.warehouse.execute(tables);
        fixture.source.execute(&format!(
            "{tables}; INSERT INTO parents VALUES (2, NULL), (1, 2); INSERT INTO children VALUES (1, 1), (2, 2)"
        ));
        fixture.write_copy_package(&["children", "parents"]);
        fixture.run_load();
        fixture.source.execute("INSERT INTO parents VALUES (3, NULL); UPDATE children SET parent = 3 WHERE id = 1; DELETE FROM parents WHERE id = 1");
        assert_eq!(fixture.run_load(), ["children 0 1 0", "parents 1 0 1"]);
        assert_eq!(format_row_counts(&fixture.run_json("reload --replace")), ["children 2 0 0", "parents 2 0 0"]);
    }
}

#[test]
fn deferrable_constraints_wait_for_the_whole_batch() {
    for (kind, tables) in [
        (DatabaseKind::Sqlite, "CREATE TABLE a (id int, b int REFERENCES b (id), PRIMARY KEY (id)); CREATE TABLE b (id int PRIMARY KEY, a int REFERENCES a (id))"),
        (DatabaseKind::Postgres, "CREATE TABLE a (id int PRIMARY KEY, b int); CREATE TABLE b (id int PRIMARY KEY, a int REFERENCES a DEFERRABLE);
            ALTER TABLE a ADD FOREIGN KEY (b) REFERENCES b DEFERRABLE"),
    ] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, kind);
        fixture.warehouse.execute(&tables.replace(" int", " bigint"));
        fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY, b int); CREATE TABLE b (id int PRIMARY KEY, a int); INSERT INTO a VALUES (1, 2); INSERT INTO b VALUES (2, 1)");
        fixture.write_copy_package(&["a", "b"]);
        assert_eq!(fixture.run_load(), ["a 1 0 0", "b 1 0 0"]);
        fixture.source.execute("DELETE FROM b");
        fixture.expect_exit("run", 2, &["constraint"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT id FROM b"), ["2"]);
    }
}

#[test]
fn mistakes_in_joins_expressions_and_steps_are_found_before_a_row_moves() {
    for kind in [DatabaseKind::Sqlite, DatabaseKind::Postgres, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, kind);
        fixture
            .source
            .execute("CREATE TABLE staff (id int PRIMARY KEY, boss int, hired {time}); CREATE TABLE bag (n int)");
        for (settings, words) in [
            (
                "join.x = { source = 'staff', on = 'y.boss' }\njoin.y = { source = 'staff', on = 'x.boss' }",
                "`x`, `y` form a cycle",
            ),
            (
                "join.x = { source = 'staff', on = 'y.boss' }\njoin.y = { source = 'staff', on = 'bos' }",
                "did you mean `boss`",
            ),
            ("join.x = { source = 'bag', on = 'boss' }", "no key to join to"),
            ("where = 'x.id > 0'", "use one of: t"),
            ("select = { id = 'id', most = 'max(boss)' }", "`max` cannot be kept"),
            ("select = { id = 'id', n = 'row_number() OVER (ORDER BY id)' }", "window function"),
            ("where = \"hired < 'now'\"", "cannot be kept"),
            ("keep = 'count(id) > 0'", "`count` cannot be kept"),
            ("keep = 'nosuch(id) > 0'", "refuses `keep`"),
            ("after = 'DELETE FROM {target}; COMMIT'", "cannot have COMMIT"),
            ("history = []", "lists no columns"),
            ("columns = { row_hash = 'hash' }", "no meaning in a table with a key"),
        ] {
            // The fake server cannot tell a function that SQL Server lacks from one that it does not model.
            if kind == DatabaseKind::SqlServer && settings.contains("nosuch") {
                continue;
            }
            fixture.write_package(&format!("[[table]]\nsource = 'staff'\n{settings}"));
            fixture.expect_exit("run", 2, &[words, "nightload.toml:"]);
        }
        assert!(!fixture.warehouse.has_table("nightload_packages"));
    }
}

/// A first load reads every other schema's list of loaded tables.
#[test]
fn a_first_load_ignores_another_schema_that_is_being_dropped() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)");
    fixture.write_copy_package(&["items"]);
    fixture.warehouse.execute("CREATE SCHEMA other; CREATE TABLE other.nightload_tables (target text, package text)");
    fixture.warehouse.execute("BEGIN; DROP SCHEMA other CASCADE");
    let loader = fixture.spawn("run");
    let waiting = "SELECT COUNT(*) FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
    crate::fixture::wait_until("the loader waits for the lock", || fixture.warehouse.query_value(waiting) == "1");
    fixture.warehouse.execute("COMMIT");
    loader.wait().expect_exit(0, &[]);
    assert_eq!(fixture.warehouse.query_value("SELECT id FROM items"), "1");
}
