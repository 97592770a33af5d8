//! The warehouse's readers: what they may see, and their transactions, views, grants and indexes across schema changes.

use fake_sqlserver::{Fault, Options, When};
use nightload_connectors::postgres::client::Postgres;
use nightload_connectors::sqlserver::client::SqlServer;
use test_support::postgres::connect;

use crate::copies::load_items_table;
use crate::database::{Database, DatabaseKind};
use crate::fixture::{TestFixture, wait_until};

/// Roles belong to the server, which other tests share.
fn create_role(fixture: &TestFixture) -> String {
    let role = format!("role_{:08x}", fastrand::u32(..));
    fixture.warehouse.execute(&format!("CREATE ROLE {role} LOGIN"));
    role
}

/// For tests that add logins and users, or inject faults.
fn create_fixture_on_fake_sqlserver(source: DatabaseKind) -> TestFixture {
    let database = test_support::sqlserver::Database::new_fake(Options::default());
    TestFixture::from_databases(Database::new(source).into(), Database::from_sqlserver(database))
}

fn open_report(fixture: &TestFixture, sql: &str) -> Postgres {
    let mut session = connect(&fixture.warehouse.url).unwrap();
    session.execute("SET application_name = report").unwrap();
    session.execute(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {sql}")).unwrap();
    session
}

fn wait_until_loader_polls_readers(fixture: &TestFixture) {
    let polling = "SELECT COUNT(*) FROM pg_stat_activity
        WHERE datname = current_database() AND state = 'idle in transaction' AND query LIKE '%pg_blocking_pids%'";
    wait_until("the loader waits for the report", || fixture.warehouse.query_value(polling) == "1");
}

const MASKED: &str =
    "CREATE TABLE people (id int PRIMARY KEY, ssn varchar(11)); INSERT INTO people VALUES (1, '078-05-1120');
    CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain VALUES (1)";
const MASKED_PACKAGE: &str = "[[table]]\nsource = 'plain'\n\
    [[table]]\nsource = 'people'\nselect = { id = 't.id', last4 = 'RIGHT(t.ssn, 4)' }";

#[test]
fn postgres_helper_tables_are_private_and_targets_get_default_privileges() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    let role = create_role(&fixture);
    fixture.warehouse.execute(&format!(
        "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role};
         ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO PUBLIC"
    ));
    fixture.source.execute(MASKED);
    let list_readable = || {
        fixture.warehouse.query_rows(&format!(
            "SELECT relname FROM pg_class WHERE relkind = 'r' AND relname ~ '^(p[el]|nightload_(mirror|work))'
             AND has_any_column_privilege('{role}', oid, 'SELECT') ORDER BY 1"
        ))
    };
    // A failing step leaves the work tables behind.
    fixture.write_package(&format!("{MASKED_PACKAGE}\nafter = 'INSERT INTO audit VALUES (1)'"));
    fixture.warehouse.execute("CREATE TABLE audit (id int CONSTRAINT never CHECK (id = 0))");
    assert_ne!(fixture.run_command("run").code, Some(0));
    assert_eq!(
        fixture.warehouse.query_value("SELECT COUNT(*) FROM pg_tables WHERE tablename ~ '^nightload_work_'"),
        "2"
    );
    assert_eq!(list_readable(), [""; 0]);

    fixture.warehouse.execute("ALTER TABLE audit DROP CONSTRAINT never");
    fixture.run_load();
    assert_eq!(list_readable(), ["people", "plain"]);

    let replica =
        fixture.warehouse.query_value("SELECT tablename FROM pg_tables WHERE tablename ~ '^nightload_mirror_'");
    for grant in ["SELECT ON ALL TABLES IN SCHEMA public", &format!("SELECT (ssn) ON {replica}")] {
        fixture.warehouse.execute(&format!("GRANT {grant} TO {role}"));
        assert_eq!(list_readable().len(), 3);
        fixture.run_load();
        assert_eq!(list_readable(), ["people", "plain"]);
    }
}

#[test]
fn sqlserver_helper_tables_are_private() {
    let fixture = create_fixture_on_fake_sqlserver(DatabaseKind::Sqlite);
    let database = fixture.warehouse.as_sqlserver();
    fixture.source.execute(MASKED);
    fixture.write_package(MASKED_PACKAGE);
    fixture.edit_package(&fixture.warehouse.url, &database.create_login_without(&[("sysadmin", "")]));
    let reader_url = database.create_login_without(&[("sysadmin", ""), ("db_owner", "")]);
    let can_read = |table: &str| {
        let mut reader = SqlServer::connect(&test_support::sqlserver::parse_url(&reader_url)).unwrap();
        reader.client.query(&format!("SELECT * FROM {table}")).is_ok()
    };
    fixture.run_load();
    let replica = fixture.warehouse.query_value("SELECT name FROM sys.tables WHERE name LIKE 'nightload_mirror%'");
    assert_eq!([can_read("plain"), can_read("people"), can_read(&replica)], [true, true, false]);

    fixture.warehouse.execute(&format!("ALTER AUTHORIZATION ON OBJECT::{replica} TO SCHEMA OWNER"));
    assert!(can_read(&replica));
    fixture.source.execute("UPDATE people SET ssn = '219-09-9999'");
    fixture.run_load();
    assert!(!can_read(&replica));
    assert_eq!(fixture.warehouse.query_value("SELECT last4 FROM people"), "9999");

    fixture.edit_package("[warehouse]\nurl", &format!("[warehouse]\nurl = '{reader_url}'\n# url"));
    assert!(fixture.run_command("check").stdout.contains("does not own the schema dbo"));
}

fn load_orders_and_lines() -> TestFixture {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1);
         CREATE TABLE lines (id int PRIMARY KEY, qty int, price int); INSERT INTO lines VALUES (1, 10, 1), (2, 20, 1)",
    );
    fixture.write_copy_package(&["orders", "lines"]);
    fixture.run_load();
    fixture
}

const WIDEN_LINES: &str =
    "ALTER TABLE lines ALTER qty TYPE bigint, ALTER price TYPE numeric; INSERT INTO lines VALUES (9, 5000000000, 0.5)";
const LINE_TOTAL: &str = "SELECT SUM(qty) FROM lines";

#[test]
fn a_report_sees_its_old_rows_after_a_rewrite() {
    let fixture = load_orders_and_lines();
    // A transaction of another test would make the report's snapshot look older than the load.
    let oldest =
        "SELECT age(pg_snapshot_xmin(pg_current_snapshot())::xid) < (SELECT min(age(xmin)) FROM nightload_runs)";
    wait_until("earlier transactions have ended", || fixture.warehouse.query_value(oldest) == "1");
    let mut report = open_report(&fixture, "SELECT * FROM orders");
    fixture.source.execute(WIDEN_LINES);
    fixture.run_load();
    assert_eq!(report.query_row(LINE_TOTAL).unwrap().get_text(0), "30");
    assert_eq!(fixture.warehouse.query_value(LINE_TOTAL), "5000000030");
}

#[test]
fn a_rewrite_waits_for_reports_that_it_would_mislead() {
    for (preparation, command) in [
        ("UPDATE lines SET qty = 11 WHERE id = 1", "run"),
        ("CREATE TABLE notes (line int REFERENCES lines)", "run"),
        ("", "reload --replace lines"),
    ] {
        let fixture = load_orders_and_lines();
        let mut report = open_report(&fixture, "SELECT * FROM orders");
        match preparation.split(' ').next() {
            Some("UPDATE") => {
                fixture.source.execute(preparation);
                fixture.run_load();
            }
            Some("CREATE") => fixture.warehouse.execute(preparation),
            _ => fixture
                .edit_package("source = 'lines'", "source = 'lines'\nhistory = true\ncolumns = { run_id = true }"),
        }
        fixture.source.execute(WIDEN_LINES);
        let loader = fixture.spawn(command);
        wait_until_loader_polls_readers(&fixture);
        assert_eq!(report.query_row(LINE_TOTAL).unwrap().get_text(0), "30", "{preparation}");
        drop(report);
        loader.wait().expect_exit(0, &["waiting for the open transactions"]);
        fixture.assert_verified();
    }
}

#[test]
fn ddl_behind_an_open_reader_lets_new_readers_pass() {
    let fixture = load_orders_and_lines();
    let report = open_report(&fixture, "SELECT * FROM lines");
    fixture.source.execute("ALTER TABLE lines ADD note text DEFAULT 'new'");
    let loader = fixture.spawn("run");
    let queued = "SELECT COUNT(*) FROM pg_locks WHERE relation = 'lines'::regclass AND NOT granted";
    wait_until("the loader waits for its lock", || fixture.warehouse.query_value(queued) == "1");
    // Without a lock timeout in the loader, this would wait for the report, and fail.
    assert_eq!(fixture.warehouse.query_value(&format!("SET lock_timeout = '60s'; {LINE_TOTAL}")), "30");
    drop(report);
    loader.wait().expect_exit(0, &["lines", "lock timeout", "trying again"]);
    assert_eq!(fixture.warehouse.query_value("SELECT MIN(note) FROM lines"), "new");
}

#[test]
fn sqlserver_ddl_sets_a_lock_timeout_and_is_retried() {
    let fixture = create_fixture_on_fake_sqlserver(DatabaseKind::Postgres);
    let database = fixture.warehouse.as_sqlserver();
    load_items_table(&fixture, "");
    fixture.source.execute("ALTER TABLE items ADD note int, ALTER qty TYPE bigint");
    database.fake_server().take_requests();
    let timeout = Fault::error(1222, "Lock request time out period exceeded.");
    database.fake_server().inject(When::before("ALTER TABLE"), timeout);
    fixture.run_command("run").expect_exit(0, &["items", "Lock request time out", "trying again"]);
    let requests = database.fake_server().take_requests();
    let alterations: Vec<_> = requests.iter().filter(|sql| sql.contains("ALTER TABLE")).collect();
    assert!(alterations.len() > 1, "{alterations:?}");
    assert!(alterations.iter().all(|sql| sql.contains("SET LOCK_TIMEOUT 2000;\nALTER TABLE")), "{alterations:?}");
}

/// Widens a column that a view and an index use, and then rebuilds the table in both ways that `reload --replace` has.
fn assert_views_and_indexes_survive(
    fixture: &TestFixture,
    first_view: &str,
    list_indexes: &str,
    assert_more: impl Fn(),
) {
    for sql in [
        "CREATE VIEW stock AS SELECT id, qty FROM items",
        "CREATE VIEW total AS SELECT SUM(qty) AS qty FROM stock",
        "CREATE INDEX by_qty_0123456789_key ON items (qty) WHERE qty > 0",
        "CREATE INDEX by_name ON items (name)",
    ] {
        fixture.warehouse.execute(sql);
    }
    let assert_intact = |indexes: &[&str]| {
        assert_eq!(fixture.warehouse.query_value("SELECT qty FROM total"), "5000000030");
        assert_eq!(fixture.warehouse.query_rows(list_indexes), indexes);
        assert_more();
    };
    fixture.source.execute("ALTER TABLE items ALTER qty TYPE bigint; UPDATE items SET qty = 5000000000 WHERE id = 3");
    assert!(!fixture.run_command("check").stdout.contains("view"));
    fixture.run_load();
    assert_intact(&["by_name", "by_qty_0123456789_key"]);

    fixture.edit_package("source = 'items'", "source = 'items'\nsurrogate_key = 'sk'");
    fixture.run_json("reload --replace");
    assert_intact(&["by_name", "by_qty_0123456789_key"]);

    fixture.edit_package("surrogate_key = 'sk'", "exclude = ['qty']\nhistory = true\ncolumns = { run_id = true }");
    fixture.expect_exit("reload --replace", 2, &[&format!("{first_view} cannot be preserved")]);
    assert_intact(&["by_name", "by_qty_0123456789_key"]);
    fixture.edit_package("['qty']", "['name']");
    fixture.run_command("reload --replace").expect_exit(0, &["index by_name", "no longer has the column `name`"]);
    assert_intact(&["by_qty_0123456789_key"]);
    fixture.assert_verified();
}

#[test]
fn postgres_views_grants_and_indexes_survive() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    let (role, other_role) = (create_role(&fixture), create_role(&fixture));
    fixture.warehouse.execute(&format!(
        "GRANT SELECT ON items TO {role}; COMMENT ON COLUMN items.qty IS 'in stock';
         CREATE VIEW secure WITH (security_barrier) AS SELECT qty FROM items; GRANT SELECT (qty) ON secure TO {role};
         CREATE MATERIALIZED VIEW cached AS SELECT id, qty FROM items; CREATE UNIQUE INDEX ON cached (id);
         ALTER MATERIALIZED VIEW cached OWNER TO {role};
         ALTER TABLE items ENABLE ROW LEVEL SECURITY, ADD CONSTRAINT positive CHECK (qty > 0);
         CREATE POLICY own ON items TO {role} USING (id > 0); ALTER ROLE {role} BYPASSRLS;
         ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {other_role}"
    ));
    let read_catalog = || {
        fixture.warehouse.query_rows(&format!(
            "SELECT relname, relowner::regrole, relrowsecurity, relispopulated, relhasindex, reloptions,
                    has_column_privilege('{role}', c.oid, attnum, 'SELECT'),
                    has_column_privilege('{other_role}', c.oid, attnum, 'SELECT'), col_description(c.oid, attnum),
                    (SELECT pg_get_expr(polqual, c.oid) FROM pg_policy WHERE polrelid = c.oid),
                    (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype = 'c')
             FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attname = 'qty'
             WHERE relname IN ('items', 'secure', 'cached') ORDER BY 1"
        ))
    };
    let expected = read_catalog();
    let list_indexes = "SELECT indexname FROM pg_indexes WHERE indexname LIKE 'by%' ORDER BY 1";
    assert_views_and_indexes_survive(&fixture, "secure", list_indexes, || assert_eq!(read_catalog(), expected));
    assert_eq!(fixture.warehouse.query_value("SELECT SUM(qty) FROM cached"), "5000000030");
}

#[test]
fn sqlite_views_triggers_and_indexes_survive() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    load_items_table(&fixture, "");
    fixture.warehouse.execute(
        "CREATE TABLE audit (id);
         CREATE TRIGGER log AFTER UPDATE ON items BEGIN INSERT INTO audit VALUES (NEW.id); END",
    );
    let list_indexes = "SELECT name FROM sqlite_schema WHERE name LIKE 'by%' ORDER BY 1";
    assert_views_and_indexes_survive(&fixture, "stock", list_indexes, || {
        assert_eq!(fixture.warehouse.query_rows("SELECT id FROM audit"), ["3"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT name FROM sqlite_schema WHERE type = 'trigger'"), ["log"]);
    });
    // SQLite holds every integer alike, so only a type of another class replaces the column.
    fixture.source.execute("ALTER TABLE items ALTER qty TYPE text");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT typeof(qty) FROM stock WHERE id = 1"), ["text"]);
    assert_eq!(fixture.warehouse.query_rows(list_indexes), ["by_qty_0123456789_key"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT name FROM sqlite_schema WHERE type = 'trigger'"), ["log"]);
}

#[test]
fn sqlserver_views_grants_and_indexes_survive() {
    let fixture = create_fixture_on_fake_sqlserver(DatabaseKind::Postgres);
    load_items_table(&fixture, "");
    fixture.warehouse.execute("GRANT SELECT ON items TO reporting; DENY DELETE ON items TO reporting");
    let list_indexes =
        "SELECT name FROM sys.indexes WHERE name LIKE 'by%' AND (has_filter = 1 OR name = 'by_name') ORDER BY 1";
    assert_views_and_indexes_survive(&fixture, "stock", list_indexes, || {
        let permissions =
            "SELECT state, permission_name FROM sys.database_permissions WHERE major_id = OBJECT_ID('items')";
        assert_eq!(fixture.warehouse.query_rows(&format!("{permissions} ORDER BY 1")), ["D|DELETE", "G|SELECT"]);
        let view_type = "SELECT TYPE_NAME(user_type_id) FROM sys.columns WHERE object_id = OBJECT_ID('total')";
        assert_eq!(fixture.warehouse.query_value(view_type), "bigint");
    });
    fixture.warehouse.execute("CREATE VIEW bound WITH SCHEMABINDING AS SELECT qty FROM dbo.items");
    fixture.source.execute("ALTER TABLE items ALTER qty TYPE numeric(30, 2)");
    fixture.expect_exit("check", 4, &["`qty` cannot be widened", "dbo.bound"]);
    fixture.expect_exit("run", 2, &["`qty` cannot be widened", "dbo.bound"]);
}

#[test]
fn a_column_default_survives_a_replacement() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
        load_items_table(&fixture, "");
        fixture.warehouse.execute(match warehouse {
            DatabaseKind::Postgres => "ALTER TABLE items ALTER qty SET DEFAULT 7",
            _ => "ALTER TABLE items DROP COLUMN qty; ALTER TABLE items ADD qty int DEFAULT 7",
        });
        fixture.edit_package("source = 'items'", "source = 'items'\nsurrogate_key = 'sk'");
        fixture.run_json("reload --replace");
        fixture.warehouse.execute("INSERT INTO items (id, name) VALUES (99, 'manual')");
        assert_eq!(fixture.warehouse.query_value("SELECT qty FROM items WHERE id = 99"), "7");
    }
}

#[test]
fn a_replacement_keeps_a_constraint_or_is_refused() {
    for warehouse in [DatabaseKind::Sqlite, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
        load_items_table(&fixture, "");
        fixture.warehouse.execute("CREATE TABLE notes (item bigint REFERENCES items (id) ON DELETE CASCADE)");
        fixture.warehouse.execute("INSERT INTO notes VALUES (1)");
        fixture.edit_package("source = 'items'", "source = 'items'\nsurrogate_key = 'sk'");
        fixture.expect_exit("reload --replace", 2, &["cannot be replaced", "the foreign key"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT item FROM notes"), ["1"]);

        fixture.warehouse.execute("DROP TABLE notes; ALTER TABLE items ADD CONSTRAINT positive CHECK (qty > 0)");
        match warehouse {
            DatabaseKind::Sqlite => fixture.expect_exit("reload --replace", 2, &["CHECK (qty > 0)"]),
            _ => fixture.expect_exit("reload --replace", 0, &[]),
        }
        let error = fixture.warehouse.try_execute("UPDATE items SET qty = 0").unwrap_err();
        assert!(error.cause.contains("positive"), "{error}");
    }
}

#[test]
fn a_view_that_cannot_be_preserved_is_named() {
    let fixture = TestFixture::postgres();
    let loader = create_role(&fixture);
    fixture.warehouse.execute(&format!("GRANT CREATE ON SCHEMA public TO {loader}"));
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, qty int); INSERT INTO items VALUES (1, 10)");
    fixture.write_copy_package(&["items"]);
    fixture.edit_package(&fixture.warehouse.url, &fixture.warehouse.url.replace("postgres@", &format!("{loader}@")));
    fixture.run_load();
    fixture.warehouse.execute("CREATE VIEW total AS SELECT SUM(qty) FROM items");
    fixture.source.execute("ALTER TABLE items ALTER qty TYPE text");
    let assert_refused = |cause: &str| {
        fixture.expect_exit("check", 4, &["view public.total", cause]);
        fixture.expect_exit("run", 2, &["view public.total", cause]);
        assert_eq!(fixture.warehouse.query_value("SELECT * FROM total"), "10");
    };
    assert_refused("lacks its owner's role");
    fixture.warehouse.execute(&format!("ALTER VIEW total OWNER TO {loader}"));
    assert_refused("sum(text)");
    fixture.warehouse.execute("DROP VIEW total; CREATE POLICY small ON items USING (qty < 100)");
    fixture.expect_exit("check", 4, &["`qty` cannot be widened", "policy small"]);
    fixture
        .warehouse
        .execute("DROP POLICY small ON items; ALTER TABLE items ADD pairs int GENERATED ALWAYS AS (qty / 2) STORED");
    fixture.expect_exit("run", 2, &["`qty` cannot be widened", "column pairs"]);
    fixture.warehouse.execute("ALTER TABLE items DROP pairs");
    fixture.run_load();
    fixture.assert_verified();
}

#[test]
fn an_upgrade_restricts_replicas_and_adds_if_null_members_without_a_copy() {
    crate::release::for_each_release(|release| {
        for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite, DatabaseKind::SqlServer] {
            let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
            fixture.source.execute(
                "CREATE TABLE customers (id INTEGER PRIMARY KEY); INSERT INTO customers VALUES (1);
                 CREATE TABLE orders (id INTEGER PRIMARY KEY, buyer INTEGER); INSERT INTO orders VALUES (1, 1), (2, NULL)",
            );
            fixture.write_package(
                "[[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'\n\
                 [[table]]\nsource = 'orders'\nexclude = ['buyer']\n\
                 lookup.buyer_sk = { dimension = 'customers', on = ['buyer'], if_null = -1 }\n\
                 lookup.other_sk = { dimension = 'customers', on = ['buyer'], if_null = -2 }",
            );
            if warehouse == DatabaseKind::Postgres {
                fixture.warehouse.execute("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC");
            }
            release.load(&fixture);
            assert_eq!(fixture.run_load(), ["customers 0 0 0", "orders 0 0 0"]);
            let join =
                "SELECT COUNT(*) FROM orders JOIN customers a ON a.sk = buyer_sk JOIN customers b ON b.sk = other_sk";
            assert_eq!(fixture.warehouse.query_value(join), "2");
            if warehouse == DatabaseKind::Postgres {
                let is_readable = "SELECT has_table_privilege('public', oid, 'SELECT') FROM pg_class
                    WHERE relkind = 'r' AND relname ~ '^(nightload_mirror_|orders)' ORDER BY relname";
                assert_eq!(fixture.warehouse.query_rows(is_readable), ["0", "1"]);
            }
            fixture.assert_verified();
        }
    });
}

#[test]
fn check_finds_a_sqlite_trigger_that_breaks_writes() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    load_items_table(&fixture, "");
    fixture.warehouse.execute("CREATE TRIGGER log AFTER UPDATE OF qty ON items BEGIN DELETE FROM audit; END");
    fixture.expect_exit("check", 4, &["items: a write would fail", "audit"]);
    fixture.warehouse.execute("CREATE TABLE audit (id)");
    fixture.expect_exit("check", 0, &[]);
}

#[test]
fn a_sqlserver_warehouse_with_another_start_time_and_url_is_a_copy() {
    let fixture = create_fixture_on_fake_sqlserver(DatabaseKind::Sqlite);
    // As a restart does, on the stand-in.
    let recreate_tempdb = || fixture.warehouse.execute("DROP DATABASE tempdb; CREATE DATABASE tempdb");
    load_items_table(&fixture, "");
    recreate_tempdb();
    fixture.run_load();
    fixture.edit_package("127.0.0.1", "localhost");
    fixture.run_load();

    recreate_tempdb();
    fixture.edit_package("localhost", "127.0.0.1");
    fixture.expect_exit("run", 2, &["copied or moved", "setup --moved"]);
    fixture.run_json("setup --moved");
    fixture.run_load();
}

#[test]
fn a_clickhouse_warehouse_keeps_its_capture_under_another_url() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::ClickHouse);
    load_items_table(&fixture, "");
    fixture.edit_package("127.0.0.1", "localhost");
    fixture.source.execute("DELETE FROM items WHERE id > 1");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM items"), ["1"]);
}

#[test]
fn verify_sets_a_lock_timeout_before_it_reads_a_sqlserver_warehouse() {
    let fixture = create_fixture_on_fake_sqlserver(DatabaseKind::Sqlite);
    let database = fixture.warehouse.as_sqlserver();
    load_items_table(&fixture, "");
    database.fake_server().take_requests();
    fixture.assert_verified();
    let requests = database.fake_server().take_requests();
    let timeout_index = requests.iter().position(|sql| sql == "SET LOCK_TIMEOUT 10000").unwrap();
    assert!(requests[timeout_index..].iter().any(|sql| sql.contains("[qty]")), "{requests:?}");
}
