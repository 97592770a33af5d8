//! A load leaves alone what is not its own: the application's statements, and users' views, columns and privileges.

use test_support::postgres::connect;

use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, wait_until};

const ITEMS: &str =
    "CREATE TABLE items (id int PRIMARY KEY, price int, quantity int); INSERT INTO items VALUES (1, 9, 3)";
const DIMENSION: &str = "[[table]]\nsource = 'items'\nkind = 'dimension'\nsurrogate_key = 'sk'\n";

/// Roles belong to the server, which other tests share.
fn create_role(fixture: &TestFixture) -> String {
    let role = format!("role_{:08x}", fastrand::u32(..));
    fixture.warehouse.execute(&format!("CREATE ROLE {role} LOGIN"));
    role
}

#[test]
fn sqlite_widens_a_column_in_place_without_firing_triggers() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute(&format!("{ITEMS}, (2, -4, 5), (3, NULL, 6)"));
    fixture.write_copy_package(&["items"]);
    fixture.run_load();
    fixture.warehouse.execute(
        "CREATE VIEW report (a, b, c) AS SELECT * FROM items; CREATE INDEX by_price ON items (price);
         CREATE TABLE audit (id int); CREATE TRIGGER log AFTER UPDATE ON items BEGIN INSERT INTO audit VALUES (NEW.id); END",
    );

    fixture.source.execute("ALTER TABLE items ALTER price TYPE numeric(20, 2)");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT b, c FROM report WHERE a < 3 ORDER BY a"), ["9.00|3", "-4.00|5"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM audit"), [""; 0]);
    assert_eq!(fixture.warehouse.query_rows("SELECT integrity_check FROM pragma_integrity_check"), ["ok"]);

    fixture.source.execute("UPDATE items SET price = 123456789012345678.91 WHERE id = 2");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM audit"), ["2"]);
    fixture.assert_verified();
}

#[test]
fn the_input_of_a_failing_expression_stays_private() {
    let fixture = TestFixture::postgres();
    let role = create_role(&fixture);
    fixture.warehouse.execute(&format!("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role}"));
    fixture.source.execute("CREATE TABLE people (id int PRIMARY KEY, ssn text); INSERT INTO people VALUES (1, '111')");
    fixture.write_package("[[table]]\nsource = 'people'\nselect = { id = 't.id', hash = 'md5(t.ssn::bigint::text)' }");
    fixture.run_load();
    let list_readable = || {
        fixture.warehouse.query_rows(&format!(
            "SELECT relname FROM pg_class WHERE relname IN ('nightload_rejects', 'nightload_runs')
             AND has_table_privilege('{role}', oid, 'SELECT')"
        ))
    };
    assert_eq!(list_readable(), ["nightload_runs"]);

    fixture.source.execute("UPDATE people SET ssn = '555-66-7777'");
    fixture.expect_exit("run", 2, &["555-66-7777"]);
    fixture.warehouse.execute(&format!("GRANT SELECT ON nightload_rejects TO {role}"));
    fixture.source.execute("UPDATE people SET ssn = '555667777'");
    fixture.run_load();
    assert_eq!(list_readable(), ["nightload_runs"]);
    assert!(fixture.warehouse.query_value("SELECT error FROM nightload_rejects").contains("555-66-7777"));
    let failed_run = fixture.warehouse.query_value("SELECT error || state FROM nightload_runs WHERE status = 'failed'");
    assert!(failed_run.contains("key (id=1): column `hash`") && !failed_run.contains("555-66"), "{failed_run}");
}

#[test]
fn a_bad_row_keeps_its_unchanged_large_value_through_a_key_change() {
    let scenarios: [(&[&str], &[&str]); 5] = [
        (&["UPDATE notes SET code = 'ok' WHERE id = 3"], &["3|ok|9000"]),
        (&["UPDATE notes SET id = 4 WHERE id = 3", "UPDATE notes SET code = 'ok' WHERE id = 4"], &["4|ok|9000"]),
        (&["UPDATE notes SET id = 2, code = 'ok' WHERE id = 3"], &["2|ok|9000"]),
        (&["DELETE FROM notes WHERE id = 3"], &[]),
        (
            &["INSERT INTO notes VALUES (2, 'new', 'c', 0)", "UPDATE notes SET code = 'ok' WHERE id = 3"],
            &["2|new|1", "3|ok|9000"],
        ),
    ];
    for (corrections, expected_rows) in scenarios {
        let fixture = TestFixture::postgres();
        fixture.source.execute(
            "CREATE TABLE notes (id int PRIMARY KEY, code text, body text, revision int);
             ALTER TABLE notes ALTER body SET STORAGE EXTERNAL;
             INSERT INTO notes VALUES (1, 'a', 'a', 0), (2, 'b', repeat('b', 9000), 0)",
        );
        fixture.write_package(
            "[[table]]\nsource = 'notes'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
             types = { code = 'varchar(3)' }",
        );
        fixture.run_load();
        fixture.source.execute("UPDATE notes SET id = 3, code = 'too long' WHERE id = 2");
        for statement in corrections.iter().chain(&["UPDATE notes SET revision = revision + 1 WHERE id = 1"; 2]) {
            fixture.source.execute(statement);
        }

        fixture.run_load();
        let warehouse = &fixture.warehouse;
        assert_eq!(warehouse.query_rows("SELECT revision FROM notes WHERE id = 1 ORDER BY 1"), ["0", "1", "2"]);
        let live_rows =
            "SELECT id, code, length(body) FROM notes WHERE id > 1 AND is_current AND NOT is_deleted ORDER BY id";
        assert_eq!(warehouse.query_rows(live_rows), expected_rows, "{corrections:?}");
        fixture.assert_verified();
    }
}

#[test]
fn no_source_lock_is_held_while_waiting_for_a_warehouse_lock() {
    const CURSOR: &str = "capture = 'timestamp'\ncursor = 'changed_at'";
    const FULL: &str = "capture = 'full'";
    let scenarios = [("run", FULL, "SHARE"), ("run", CURSOR, "ACCESS EXCLUSIVE"), ("verify", FULL, "ACCESS EXCLUSIVE")];
    for (command, capture, lock_mode) in scenarios {
        let fixture = TestFixture::postgres();
        fixture.source.execute(&format!("{ITEMS}; ALTER TABLE items ADD changed_at timestamptz DEFAULT now()"));
        fixture.write_package(&format!("[[table]]\nsource = 'items'\n{capture}"));
        fixture.run_load();
        let mut blocker = connect(&fixture.warehouse.url).unwrap();
        blocker.execute(&format!("BEGIN; LOCK items IN {lock_mode} MODE")).unwrap();

        let process = fixture.spawn(command);
        let is_waiting = "SELECT count(*) > 0 FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event_type = 'Lock'";
        wait_until("the command waits for the lock", || fixture.warehouse.query_value(is_waiting) == "1");
        let mut application = connect(&fixture.source.url).unwrap();
        let locked = application.execute("BEGIN; SET LOCAL lock_timeout = '5s'; LOCK items; COMMIT");
        assert!(locked.is_ok(), "{command} with {capture}: {locked:?}");
        blocker.execute("COMMIT").unwrap();
        process.wait().expect_exit(0, &[]);
    }
}

#[test]
fn sqlite_triggers_do_not_evaluate_an_index_for_a_row_that_a_check_rejects() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute(
        r#"CREATE TABLE events (id integer PRIMARY KEY, body text CHECK (json_valid(events.body)));
           CREATE UNIQUE INDEX by_a ON events (body ->> 'a');
           CREATE UNIQUE INDEX by_b ON events (lower(body)) WHERE json_extract(body, '$.b') > 0;
           INSERT INTO events VALUES (1, '{"a": 1}'), (2, '{"a": 2}')"#,
    );
    fixture.write_copy_package(&["events"]);
    fixture.run_load();

    fixture.source.execute("INSERT OR IGNORE INTO events VALUES (3, 'not json')");
    fixture.source.execute("UPDATE OR IGNORE events SET body = 'not json'");
    fixture.source.execute(r#"INSERT OR REPLACE INTO events VALUES (4, '{"a": 1}')"#);
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM events ORDER BY id"), ["2", "4"]);
}

#[test]
fn a_rebuild_keeps_or_names_what_users_added_to_the_table() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(ITEMS);
    fixture.write_package(DIMENSION);
    fixture.run_load();
    let warehouse = &fixture.warehouse;
    warehouse.execute(
        "CREATE PUBLICATION downstream FOR TABLE items;
         ALTER TABLE items REPLICA IDENTITY FULL, ADD note text, ALTER price SET NOT NULL",
    );
    fixture.write_package(&format!("{DIMENSION}history = true"));

    fixture.expect_exit("reload --replace", 2, &["`note`"]);
    warehouse.execute("ALTER TABLE items DROP note");
    fixture.expect_exit("reload --replace", 2, &["publication downstream"]);
    warehouse.execute("ALTER PUBLICATION downstream DROP TABLE items");
    fixture.expect_exit("reload --replace", 0, &[]);

    assert_eq!(warehouse.query_rows("SELECT price FROM items WHERE is_current"), ["9"]);
    assert_eq!(warehouse.query_value("SELECT relreplident = 'f' FROM pg_class WHERE relname = 'items'"), "1");
    let required_columns = "SELECT attname FROM pg_attribute
        WHERE attrelid = 'items'::regclass AND attnotnull AND attname IN ('price', 'quantity')";
    assert_eq!(warehouse.query_rows(required_columns), ["price"]);
}

#[test]
fn check_names_what_would_make_a_write_fail() {
    let fixture = TestFixture::postgres();
    let role = create_role(&fixture);
    let warehouse = &fixture.warehouse;
    warehouse.execute(&format!("GRANT ALL ON SCHEMA public TO {role}"));
    fixture.source.execute(ITEMS);
    fixture.write_package(DIMENSION);
    let (_, address) = warehouse.url.split_once('@').unwrap();
    fixture.edit_package(&warehouse.url, &format!("postgres://{role}@{address}"));
    fixture.run_load();
    fixture.expect_exit("check", 0, &[]);

    let scenarios = [
        ("REVOKE UPDATE ON items FROM @", "GRANT UPDATE ON items TO @", "lacks UPDATE", "permission denied"),
        (
            "ALTER TABLE items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
            "ALTER TABLE items DISABLE ROW LEVEL SECURITY",
            "row-level security applies",
            "row-level security",
        ),
        ("ALTER ROLE @ SET default_transaction_read_only = on", "ALTER ROLE @ RESET ALL", "is read-only", "read-only"),
        (
            "CREATE PUBLICATION everything FOR ALL TABLES",
            "DROP PUBLICATION everything",
            "everything",
            "replica identity",
        ),
        ("ALTER TABLE items ALTER sk RESTART 1", "ALTER TABLE items ALTER sk RESTART 99", "setval", "its sequence"),
    ];
    for (id, (fault, repair, check_text, run_text)) in (2..).zip(scenarios) {
        warehouse.execute(&fault.replace('@', &role));
        fixture.source.execute(&format!("UPDATE items SET price = {id}; INSERT INTO items VALUES ({id}, 0, 0)"));
        let check = fixture.run_command("check");
        assert!(check.code != Some(0) && check.stdout.contains(check_text), "{fault}: {check:?}");
        let run = fixture.run_command("run");
        assert!(run.stderr.contains(run_text) && !run.stderr.contains("taken over"), "{fault}: {run:?}");
        warehouse.execute(&repair.replace('@', &role));
        fixture.run_load();
    }
    fixture.expect_exit("check", 0, &[]);
}
