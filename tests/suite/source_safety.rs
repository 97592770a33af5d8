//! Loading does not fail, block or delay a PostgreSQL source's application, and a copy of a warehouse cannot free
//! the log that the original needs.

use std::sync::Arc;

use test_support::postgres::{Server, connect};

use crate::copies::{load_items_table, query_items};
use crate::database::{Database, DatabaseKind, FAST_SETTINGS};
use crate::fixture::{TestFixture, wait_until};
use crate::gaps::start_own_server;

/// Waits until another session of `database` meets `condition` on `pg_stat_activity`.
#[track_caller]
pub fn wait_for_session(database: &Database, condition: &str) {
    let sql = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND ({condition})"
    );
    wait_until(condition, || database.query_value(&sql) != "0");
}

pub fn start_version_18() -> Arc<Server> {
    Arc::new(Server::start_version_18(FAST_SETTINGS))
}

/// Stops `server`, runs the shell `script` beside its data directory, and starts it again.
fn run_while_stopped(server: &Server, source: &Database, script: &str) {
    server.stop("fast");
    server.run_shell_script(script);
    server.boot();
    wait_until("the source accepts queries", || source.try_execute("SELECT").is_ok());
}

#[test]
fn follow_does_not_deadlock_with_ddl_on_a_partitioned_table() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute(
        "CREATE TABLE events (id int PRIMARY KEY, qty int DEFAULT 1) PARTITION BY RANGE (id);
         CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (10);
         CREATE TABLE unrelated (id int)",
    );
    fixture.write_copy_package(&["events"]);
    fixture.run_load();
    let _follower = fixture.spawn("run --follow");
    fixture.source.execute("INSERT INTO events VALUES (1)");
    wait_until("the first row is loaded", || fixture.warehouse.query_value("SELECT count(*) FROM events") == "1");

    // The session whose deadlock_timeout expires first is aborted.
    let mut application = connect(&fixture.source.url).unwrap();
    application.execute("SET deadlock_timeout = '10ms'").unwrap();
    application.execute("BEGIN; CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (10) TO (20)").unwrap();
    fixture.source.execute("INSERT INTO unrelated VALUES (1)");
    wait_for_session(&fixture.source, "wait_event_type = 'Lock'");
    application.execute("ALTER TABLE events ADD note text; INSERT INTO events VALUES (11); COMMIT").unwrap();
    wait_until("the second row is loaded", || fixture.warehouse.query_value("SELECT count(*) FROM events") == "2");
}

#[test]
fn setup_and_copy_do_not_deadlock_with_a_migration_of_two_tables() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)");
    fixture.write_copy_package(&["a", "b"]);
    let mut application = connect(&fixture.source.url).unwrap();
    application.execute("SET deadlock_timeout = '300ms'").unwrap();
    for command in ["setup", "run"] {
        application.execute("BEGIN; LOCK b").unwrap();
        let process = fixture.spawn(command);
        wait_for_session(&fixture.source, "wait_event_type = 'Lock' OR query = 'ROLLBACK'");
        application.execute("LOCK a; COMMIT").unwrap();
        process.wait().expect_exit(0, &[]);
    }
}

#[test]
fn the_source_shuts_down_while_follow_waits_for_the_warehouse() {
    let server = Arc::new(Server::start(FAST_SETTINGS));
    let fixture =
        TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Postgres));
    load_items_table(&fixture, "");
    let _follower = fixture.spawn("run --follow");
    fixture.source.execute("UPDATE items SET qty = 1");
    wait_until("the first update is loaded", || query_items(&fixture)[0] == "1|one|1");

    let mut report = connect(&fixture.warehouse.url).unwrap();
    report.execute("BEGIN; LOCK items IN SHARE MODE").unwrap();
    fixture.source.execute("UPDATE items SET qty = 2");
    wait_for_session(&fixture.warehouse, "wait_event_type = 'Lock'");
    assert_eq!(fixture.source.query_value("SELECT count(*) FROM pg_stat_replication"), "1");
    server.stop("fast");
    assert!(!server.read_log().contains("replication timeout"));

    server.boot();
    report.execute("COMMIT").unwrap();
    wait_until("the source accepts writes", || fixture.source.try_execute("UPDATE items SET qty = 3").is_ok());
    wait_until("loading resumes", || query_items(&fixture)[0] == "1|one|3");
}

#[test]
fn a_transaction_of_compressed_values_needs_bounded_temporary_space() {
    let (server, fixture) = start_own_server("log_temp_files = 0");
    fixture.source.execute(
        "CREATE TABLE documents (id int PRIMARY KEY, body text);
         CREATE ROLE unlimited LOGIN REPLICATION; CREATE ROLE limited LOGIN REPLICATION;
         ALTER ROLE limited SET temp_file_limit = '1MB'; GRANT SELECT ON documents TO PUBLIC",
    );
    let get_temp_bytes = || -> u64 {
        let log = server.read_log();
        let lines = log.lines().filter(|line| line.contains("temporary file: path"));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    let package = "[[table]]\nsource = 'documents'\nexclude = ['body']";
    fixture.write_package(package);
    fixture.run_load();

    // About 1.3 MB of log, and 100 MB once decoded.
    let insert = "INSERT INTO documents SELECT n + (SELECT count(*) FROM documents), repeat('x', 100000)
                  FROM generate_series(1, 1000) AS n";
    for (login, max_megabytes) in [("postgres", 40), ("limited", 2), ("unlimited", 0)] {
        fixture.write_package(package);
        fixture.edit_package("//postgres@", &format!("//{login}@"));
        fixture.source.execute(insert);
        let temp_bytes_before = get_temp_bytes();
        assert_eq!(fixture.run_json("status")["state"], "ok");
        let temp_bytes_after_status = get_temp_bytes();
        assert_eq!(fixture.run_load(), ["documents 1000 0 0"], "{login}");
        for used_bytes in [temp_bytes_after_status - temp_bytes_before, get_temp_bytes() - temp_bytes_after_status] {
            assert!(used_bytes <= max_megabytes << 20, "{login} used {used_bytes} bytes");
        }
    }
}

#[test]
fn reload_waits_for_no_writer_after_two_billion_transactions() {
    let (server, fixture) = start_own_server("");
    load_items_table(&fixture, "");
    fixture.source.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    fixture.source.execute("VACUUM FREEZE");
    let next_xid = (1_u32 << 31) + (1 << 20);
    let pg_resetwal = test_support::postgres::find_program("pg_resetwal");
    run_while_stopped(
        &server,
        &fixture.source,
        &format!("'{}' -x {next_xid} -u {next_xid} data", pg_resetwal.display()),
    );
    fixture.run_json("reload");
    assert_eq!(fixture.source.query_value("SELECT age(xmin) < 0 FROM pg_publication_rel"), "1");

    let mut writer = connect(&fixture.source.url).unwrap();
    writer.execute("BEGIN; UPDATE items SET qty = 5").unwrap();
    let mut reload = fixture.spawn("reload");
    wait_until("the reload ends", || reload.has_ended());
    reload.wait().expect_exit(0, &[]);
    writer.execute("COMMIT").unwrap();
    assert_eq!(fixture.run_load(), ["items 0 3 0"]);
}

#[test]
fn a_copy_starts_over_after_the_source_is_restored_from_a_disk_snapshot() {
    let (server, fixture) = start_own_server("");
    fixture
        .source
        .execute("CREATE TABLE items (id int PRIMARY KEY, qty int); INSERT INTO items VALUES (1, 10), (2, 20)");
    fixture.warehouse.execute("CREATE TABLE once (id int PRIMARY KEY); INSERT INTO once VALUES (1)");
    fixture.write_package("[[table]]\nsource = 'items'\nafter = 'INSERT INTO once VALUES (1)'");
    fixture.run_json("setup");
    run_while_stopped(&server, &fixture.source, "cp -a data saved");
    fixture.source.execute("UPDATE items SET qty = 0; DELETE FROM items WHERE id = 2");
    assert_ne!(fixture.run_command("run").code, Some(0));
    assert_eq!(fixture.warehouse.query_value("SELECT count(*) FROM nightload_chunks WHERE done = 1"), "1");

    run_while_stopped(&server, &fixture.source, "rm -r data && mv saved data");
    fixture.warehouse.execute("DELETE FROM once");
    fixture.run_command("run").expect_exit(0, &["starts over"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT id, qty FROM items ORDER BY id"), ["1|10", "2|20"]);

    // The position that is stored does not depend on the server's start.
    run_while_stopped(&server, &fixture.source, "true");
    assert_eq!(fixture.run_load(), ["items 0 0 0"]);
}

#[test]
fn setup_repairs_generated_columns_in_a_replica_identity() {
    let server = start_version_18();
    let fixture = TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Sqlite));
    fixture.source.execute(
        "CREATE TABLE items (id int PRIMARY KEY, qty int, doubled int GENERATED ALWAYS AS (qty * 2) STORED);
         ALTER TABLE items REPLICA IDENTITY FULL; INSERT INTO items VALUES (1, 1)",
    );
    fixture.write_package("[[table]]\nsource = 'items'\nkey = ['id']");
    fixture.run_load();
    let update = "UPDATE items SET qty = qty + 1";
    let require_detection = |ddl: &str| {
        fixture.source.execute(ddl);
        assert!(fixture.source.try_execute(update).is_err());
        fixture.expect_exit("check", 4, &["UPDATE and DELETE fail", "nightload setup"]);
    };

    // A publication from before version 18 has this value.
    let publication = fixture.warehouse.query_value("SELECT capture FROM nightload_packages");
    require_detection(&format!("ALTER PUBLICATION {publication} SET (publish_generated_columns = none)"));
    fixture.run_command("setup").expect_exit(0, &["virtual generated column"]);
    fixture.source.execute(update);
    fixture.run_json("reload");

    require_detection("ALTER TABLE items ADD tripled int GENERATED ALWAYS AS (qty * 3) VIRTUAL");
    fixture.run_command("setup --print").expect_exit(0, &["ALTER TABLE items REPLICA IDENTITY DEFAULT"]);
    fixture.run_json("setup");
    fixture.source.execute(update);
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id, qty, doubled, tripled FROM items"), ["1|3|6|9"]);

    require_detection("ALTER TABLE items DROP CONSTRAINT items_pkey, REPLICA IDENTITY FULL");
    fixture.expect_exit("setup", 2, &["removed from the publication"]);
    fixture.source.execute(update);
    fixture.expect_exit("setup", 2, &["virtual column"]);
    fixture.source.execute(update);
}

const LIST_VERSIONS: &str = "SELECT qty FROM items WHERE id = 1 ORDER BY qty";

fn update_twice(fixture: &TestFixture) {
    for _ in 0..2 {
        fixture.source.execute("UPDATE items SET qty = qty + 1 WHERE id = 1");
    }
}

fn list_versions(url: &str) -> Vec<String> {
    connect(url).unwrap().query(LIST_VERSIONS).unwrap().iter().map(|row| row.get_text(0).to_owned()).collect()
}

#[test]
fn a_base_backup_cannot_advance_the_slot_and_a_promoted_standby_takes_it_over() {
    let server = Arc::new(Server::start(FAST_SETTINGS));
    let fixture =
        TestFixture::from_databases(Database::new(DatabaseKind::Postgres).into(), Database::create_on(&server));
    load_items_table(&fixture, "history = true");
    fixture.edit_package("name = 'shop'", "name = 'shop'\non_gap = 'reload'");
    let url = &fixture.warehouse.url;
    let slot = fixture.warehouse.query_value("SELECT capture FROM nightload_packages");
    let slot_position = format!("SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = '{slot}'");
    let position_before = fixture.source.query_value(&slot_position);

    let test_system = server.start_base_backup("", "");
    let test_url = url.replace(&server.url(""), &test_system.url(""));
    update_twice(&fixture);
    fixture.edit_package(url, &test_url);
    fixture.expect_exit("run", 2, &["copied or moved", "setup --moved", "reload"]);
    fixture.expect_exit("cleanup", 3, &["copied or moved"]);
    for command in ["reload", "run", "teardown"] {
        fixture.run_json(command);
    }
    assert_eq!(fixture.source.query_value(&slot_position), position_before);

    fixture.edit_package(&test_url, url);
    server.stop("immediate");
    server.boot();
    fixture.run_load();
    assert_eq!(list_versions(url), ["10", "11", "12"]);

    let standby = server.start_standby();
    server.stop("fast");
    standby.promote();
    let standby_url = url.replace(&server.url(""), &standby.url(""));
    fixture.edit_package(url, &standby_url);
    update_twice(&fixture);
    fixture.expect_exit("run", 2, &["setup --moved"]);
    fixture.run_json("setup --moved");
    fixture.run_load();
    assert_eq!(list_versions(&standby_url), ["10", "11", "12", "13", "14"]);
}

#[test]
fn a_copied_sqlite_warehouse_goes_on_only_once_it_is_declared_moved() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    load_items_table(&fixture, "history = true");
    let copy = Database::new(DatabaseKind::Sqlite);
    fixture.warehouse.execute(&format!("VACUUM INTO '{}'", copy.url.trim_start_matches("sqlite:")));
    fixture.edit_package(&fixture.warehouse.url, &copy.url);
    update_twice(&fixture);
    fixture.expect_exit("run", 3, &["copied or moved", "setup --moved"]);
    fixture.run_json("setup --moved");
    fixture.run_load();
    assert_eq!(copy.query_rows(LIST_VERSIONS), ["10", "11", "12"]);
}
