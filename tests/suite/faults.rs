//! A bad night for the servers: what passes is retried, and what does not leaves the last good state.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use test_support::postgres::{Server, connect};
use test_support::proxy::{Faults, start_proxy};

use crate::copies::{load_items_table, query_items};
use crate::database::{Backend, Database, DatabaseKind, FAST_SETTINGS};
use crate::fixture::{CommandOutput, TestFixture, generate_noise, wait_until};
use crate::ledger::Ledger;

/// Changes the source, and waits for a loader that is running to bring that over.
#[track_caller]
fn update_and_wait(fixture: &TestFixture, qty: u32) {
    wait_until("the source answers", || fixture.source.try_execute(&format!("UPDATE items SET qty = {qty}")).is_ok());
    let loaded = || fixture.warehouse.try_query_rows("SELECT DISTINCT qty FROM items");
    wait_until("it is loaded", || loaded().is_ok_and(|rows| rows == [qty.to_string()]));
}

fn set_database_settings(database: &Database, settings: &[&str]) {
    let Backend::Postgres { name, .. } = &database.backend else { panic!("not PostgreSQL") };
    settings.iter().for_each(|setting| database.execute(&format!("ALTER DATABASE {name} SET {setting}")));
}

/// Has writes to `table` that meet `condition` fail as on a full disk, until the function `no_room` is dropped.
fn fill_disk(warehouse: &Database, table: &str, condition: &str) {
    warehouse.execute(&format!(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN IF {condition} THEN RAISE disk_full; END IF; RETURN NEW; END$$;
         CREATE TRIGGER no_room BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION no_room()"
    ));
}

/// Stops a first load before its last chunk, runs `concurrent_writes`, and returns what the next run said.
fn interrupt_and_resume_copy(source: DatabaseKind, table: &str, concurrent_writes: &[&str]) -> String {
    let fixture = TestFixture::new(source, DatabaseKind::Postgres);
    fixture.source.execute(&format!("CREATE TABLE other (id int PRIMARY KEY); {table}"));
    fixture.write_copy_package(&["other"]);
    fixture.edit_package("name = 'shop'", "name = 'other'");
    fixture.run_load();
    fill_disk(
        &fixture.warehouse,
        "nightload_chunks",
        "NEW.done = 1 AND NEW.chunk = (SELECT max(chunk) FROM nightload_chunks)",
    );
    fixture.write_copy_package(&["items"]);
    fixture.expect_exit("run", 1, &["free disk space"]);
    assert!(!fixture.warehouse.has_table("items"));
    // Before 14, a table is one chunk.
    let is_chunked =
        source == DatabaseKind::Sqlite || fixture.source.query_value("SHOW server_version_num").as_str() >= "14";
    assert_eq!(
        fixture.warehouse.query_value("SELECT COUNT(*) > 0 FROM nightload_chunks WHERE done = 1") == "1",
        is_chunked
    );
    concurrent_writes.iter().for_each(|sql| fixture.source.execute(sql));
    fixture.warehouse.execute("DROP FUNCTION no_room CASCADE");
    let output_text = fixture.run_command("run").expect_exit(0, &[]).stderr;
    fixture.assert_verified();
    output_text
}

const CONCURRENT_WRITES: &str = "UPDATE items SET qty = 1 WHERE id % 700 = 1; DELETE FROM items WHERE id % 500 = 2;
    UPDATE items SET id = -id WHERE id % 900 = 3; UPDATE items SET id = 2, qty = 2 WHERE id = 4500; INSERT INTO items VALUES (0, 'new', 0)";

#[test]
fn a_first_load_goes_on_from_its_last_chunk_unless_rows_have_moved() {
    // Each row has a page to itself.
    let table = format!(
        "CREATE TABLE items (id int PRIMARY KEY, name text, qty int) WITH (fillfactor = 10);
         INSERT INTO items SELECT n, CASE WHEN n < 4 THEN '{}' ELSE repeat('x', 500) END, 0 FROM generate_series(1, 4600) AS n",
        generate_noise(1, 9000)
    );
    assert!(
        interrupt_and_resume_copy(
            DatabaseKind::Postgres,
            &table,
            &[CONCURRENT_WRITES, "VACUUM items", "UPDATE items SET qty = 3 WHERE id > 4000"]
        )
        .contains("going on")
    );
    assert!(
        !interrupt_and_resume_copy(DatabaseKind::Postgres, &table, &[CONCURRENT_WRITES, "VACUUM FULL items"])
            .contains("going on")
    );
}

#[test]
fn a_first_load_from_sqlite_goes_on_from_its_last_chunk() {
    let table = "CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT, qty int);
        INSERT INTO items WITH n (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM n WHERE n < 252000) SELECT n, NULL, 0 FROM n";
    assert!(
        interrupt_and_resume_copy(DatabaseKind::Sqlite, table, &[CONCURRENT_WRITES, "VACUUM"]).contains("going on")
    );
}

/// A slot's position is saved only at checkpoints.
#[test]
fn a_slot_that_a_crash_moves_back_is_no_gap() {
    let server = Arc::new(Server::start(FAST_SETTINGS));
    let fixture =
        TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Postgres));
    load_items_table(&fixture, "");
    fixture.source.execute("UPDATE items SET qty = 1");
    fixture.run_load();
    fill_disk(&fixture.warehouse, "nightload_chunks", "NEW.done = 1");
    fixture.expect_exit("reload", 1, &["free disk space"]);
    fixture.warehouse.execute("DROP FUNCTION no_room CASCADE");
    server.stop("immediate");
    server.boot();
    let output_text = fixture.run_command("reload").expect_exit(0, &["going on"]).stderr;
    assert!(!output_text.contains("lost"), "{output_text}");
    fixture.assert_verified();
}

#[test]
fn a_follower_outlives_a_restart_and_a_crash_of_its_server() {
    let server = Arc::new(Server::start(FAST_SETTINGS));
    let fixture = TestFixture::from_databases(Database::create_on(&server).into(), Database::create_on(&server));
    load_items_table(&fixture, "kind = 'dimension'");
    let follower = fixture.spawn("run --follow");
    for (qty, mode) in [(1, "fast"), (2, "immediate")] {
        update_and_wait(&fixture, qty);
        server.stop(mode);
        server.boot();
    }
    update_and_wait(&fixture, 3);
    follower.signal("TERM");
    follower.wait().expect_exit(0, &["trying again"]);
}

/// The server never hears that the old connections are gone, so their lock and slot stay taken.
#[test]
fn a_hung_connection_is_given_up_and_its_session_ended() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    let sides = [&*fixture.source, &fixture.warehouse].map(|database| {
        let faults = Arc::new(Faults::default());
        fixture.edit_package(
            &database.url,
            &format!("{}?connect_timeout=2", start_proxy(&database.url, &faults, Duration::ZERO)),
        );
        faults
    });
    let follower = fixture.spawn("run --follow");
    (1..3).for_each(|qty| update_and_wait(&fixture, qty));
    sides.iter().for_each(|faults| faults.hang_connections());
    (3..6).for_each(|qty| update_and_wait(&fixture, qty));
    follower.kill().stderr.find("has hung").unwrap();
}

#[test]
fn an_apply_may_outlast_every_timeout() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "after = 'SELECT pg_sleep(9) FROM {changes} WHERE id = 1 AND qty = 2'");
    for database in [&*fixture.source, &fixture.warehouse] {
        set_database_settings(
            database,
            &["statement_timeout = '2s'", "idle_in_transaction_session_timeout = '2s'", "wal_sender_timeout = '2s'"],
        );
        fixture.edit_package(&database.url, &format!("{}?connect_timeout=2", database.url));
    }
    let follower = fixture.spawn("run --follow");
    (0..4).for_each(|qty| update_and_wait(&fixture, qty));
    let output_text = follower.kill().stderr;
    assert!(!output_text.contains("trying again"), "{output_text}");
}

#[test]
fn a_deadlock_is_retried() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    fixture.source.execute("UPDATE items SET qty = 1");
    fixture.warehouse.execute("BEGIN; SET LOCAL deadlock_timeout = '1min'; UPDATE items SET qty = 0");
    let loader = fixture.spawn("run");
    // Once the loader waits for our rows, we wait for its lock.
    fixture.warehouse.execute(
        "DO $$BEGIN FOR turn IN 1..6000 LOOP
             PERFORM pg_advisory_xact_lock(classid::bigint << 32 | objid::bigint) FROM pg_locks
             WHERE locktype = 'advisory' AND pg_backend_pid() = ANY (pg_blocking_pids(pid));
             EXIT WHEN FOUND; PERFORM pg_sleep(0.01);
         END LOOP; END$$; COMMIT",
    );
    loader.wait().expect_exit(0, &["deadlock", "trying again"]);
    fixture.assert_verified();
}

#[test]
fn a_full_warehouse_keeps_its_last_good_state() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    fixture.source.execute("UPDATE items SET qty = 1");
    fill_disk(&fixture.warehouse, "items", "NEW.id = 3");
    fixture.expect_exit("run", 1, &["items", "free disk space"]);
    assert_eq!(query_items(&fixture)[0], "1|one|10");
    fixture.warehouse.execute("DROP FUNCTION no_room CASCADE");
    assert_eq!(fixture.run_load(), ["items 0 3 0"]);
}

#[test]
fn a_sqlite_warehouse_that_cannot_grow_keeps_its_last_good_state() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    load_items_table(&fixture, "");
    fixture
        .source
        .execute("DELETE FROM items; INSERT INTO items SELECT n, md5(n::text), n FROM generate_series(1, 20000) AS n");
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 600; exec \"$0\" run", env!("CARGO_BIN_EXE_nightload")]);
    CommandOutput::from_child(
        limited.current_dir(fixture.directory.path()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
    )
    .expect_exit(1, &["disk"]);
    assert_eq!(query_items(&fixture).len(), 3);
    assert_eq!(fixture.run_load(), ["items 19997 3 0"]);
}

#[test]
fn a_control_database_that_is_down_delays_nothing_and_catches_up() {
    let (fixture, control, faults) =
        (TestFixture::postgres(), Database::new(DatabaseKind::Postgres), Arc::new(Faults::default()));
    load_items_table(&fixture, &format!("[control]\nurl = '{}'", start_proxy(&control.url, &faults, Duration::ZERO)));
    faults.is_down.store(true, SeqCst);
    fixture.source.execute("UPDATE items SET qty = 1");
    fixture.expect_exit("run", 0, &["control database was not updated"]);
    assert_eq!(query_items(&fixture)[0], "1|one|1");
    faults.reset();
    fixture.run_load();
    assert_eq!(
        control.query_rows("SELECT run_id, status, updated FROM nightload_runs ORDER BY 1"),
        ["1|ok|0", "2|ok|3", "3|ok|0"]
    );
    let position = "SELECT position FROM nightload_packages";
    assert_eq!(control.query_value(position), fixture.warehouse.query_value(position));
}

#[test]
fn a_second_loader_is_turned_away() {
    let shops = [DatabaseKind::Postgres, DatabaseKind::Sqlite].map(|kind| TestFixture::new(kind, kind));
    let loaders = shops.each_ref().map(|fixture| {
        load_items_table(fixture, "");
        let follower = fixture.spawn("run --follow");
        update_and_wait(fixture, 1);
        (follower, ["run", "reload", "teardown"].map(|command| fixture.spawn(command)))
    });
    for (fixture, (_follower, others)) in shops.iter().zip(loaders) {
        others.into_iter().for_each(|other| drop(other.wait().expect_exit(5, &["another process"])));
        update_and_wait(fixture, 2);
    }
}

#[test]
fn a_loader_that_has_been_replaced_cannot_commit() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    load_items_table(&fixture, "after = 'SELECT pg_advisory_unlock_all()'");
    let stale = fixture.spawn("run --follow");
    update_and_wait(&fixture, 1);
    fixture.run_load();
    fixture.source.execute("UPDATE items SET qty = 2");
    stale.wait().expect_exit(5, &["taken over"]);
    assert_eq!(query_items(&fixture)[0], "1|one|1");
    assert_eq!(fixture.run_load(), ["items 0 3 0"]);
}

#[test]
fn verify_raises_no_false_alarm_beside_a_writer_and_a_loader() {
    for source in [DatabaseKind::Postgres, DatabaseKind::Sqlite] {
        let fixture = TestFixture::new(source, DatabaseKind::Postgres);
        let ledger = Ledger::new(&fixture, 100, 1);
        fixture.run_load();
        ledger.run_under_load(|| {
            let _follower = fixture.spawn("run --follow");
            (0..6).for_each(|_| drop(fixture.run_json("verify")));
            fixture.warehouse.execute("INSERT INTO lines VALUES (-1, 0, 0)");
            fixture.expect_exit("verify", 4, &["extra (order_id=-1"]);
        });
    }
}

#[test]
fn a_write_that_began_before_capture_is_not_missed() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    fixture.source.execute("CREATE TABLE late (id int PRIMARY KEY)");
    let mut writer = connect(&fixture.source.url).unwrap();
    writer.execute("BEGIN; INSERT INTO late VALUES (1)").unwrap();
    fixture.write_copy_package(&["items", "late"]);
    let loader = fixture.spawn("run");
    let waiting = "SELECT COUNT(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
        AND (query LIKE 'SELECT x.pid%' OR wait_event_type = 'Lock')";
    wait_until("the loader waits", || fixture.source.query_value(waiting) != "0");
    writer.execute("INSERT INTO late VALUES (2); COMMIT").unwrap();
    loader.wait().expect_exit(0, &[]);
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM late ORDER BY id"), ["1", "2"]);
}

#[test]
fn a_timestamp_cursor_waits_for_a_transaction_that_is_still_open() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, at timestamptz DEFAULT now())");
    fixture.write_package("[[table]]\nsource = 'items'\ncapture = 'timestamp'\ncursor = 'at'");
    fixture.run_load();
    let mut slow = connect(&fixture.source.url).unwrap();
    slow.execute("BEGIN; INSERT INTO items VALUES (1); SELECT pg_sleep(2.1)").unwrap();
    fixture.source.execute("INSERT INTO items VALUES (2)");
    assert_eq!(fixture.run_load(), ["items 1 0 0"]);
    slow.execute("COMMIT").unwrap();
    assert_eq!(fixture.run_load(), ["items 1 0 0"]);
}

#[test]
fn where_open_transactions_are_hidden_a_cursor_stays_behind_by_its_lookback() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, n int, at DATETIME); INSERT INTO items VALUES (1, 0, datetime()), (2, 0, '2020-01-01')");
    fixture.write_package("[[table]]\nsource = 'items'\ncapture = 'timestamp'\ncursor = 'at'\nlookback = '3h'");
    fixture.run_load();
    fixture.source.execute("UPDATE items SET n = 1, at = datetime('now', '-2 hours') WHERE id = 2");
    assert_eq!(fixture.run_load(), ["items 0 1 0"]);
}

#[test]
fn a_follower_is_never_taken_for_a_synchronous_standby() {
    let server = Arc::new(Server::start(&format!("{FAST_SETTINGS}\nsynchronous_commit = local")));
    let fixture = TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Sqlite));
    load_items_table(&fixture, "");
    let _follower = fixture.spawn("run --follow");
    let streams = || fixture.source.query_value("SELECT COUNT(*) FROM pg_stat_replication");
    wait_until("it streams", || streams() == "1");
    fixture.source.execute("ALTER SYSTEM SET synchronous_standby_names = '*'");
    fixture.source.execute("SELECT pg_reload_conf()");
    wait_until("it has left the stream", || streams() == "0");
    update_and_wait(&fixture, 7);
    assert_eq!(streams(), "0");
}

/// Such a commit is in the log, but no snapshot sees it yet.
#[test]
fn a_reload_does_not_undo_a_commit_that_waits_for_a_standby() {
    let server = Arc::new(Server::start(FAST_SETTINGS));
    let fixture = TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Sqlite));
    load_items_table(&fixture, "");
    let standbys = |names: &str| {
        fixture.source.execute(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
        fixture.source.execute("SELECT pg_reload_conf()");
    };
    let waiting = || fixture.source.query_value("SELECT COUNT(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    standbys("absent");
    let mut writer = connect(&fixture.source.url).unwrap();
    // The setting takes a moment to reach the server's processes.
    wait_until("a commit waits", || {
        writer.client.send_query("UPDATE items SET qty = qty + 1").unwrap();
        let is_answered = writer.client.receive_input(Duration::from_millis(300)).unwrap();
        if !is_answered && waiting() == "1" {
            return true;
        }
        while writer.client.read_reply().unwrap().is_some() {}
        false
    });
    fixture.run_load();
    let mut reload = fixture.spawn("reload");
    wait_until("the reload waits too", || reload.has_ended() || waiting() == "2");
    standbys("");
    reload.wait().expect_exit(0, &[]);
    while writer.client.read_reply().unwrap().is_some() {}
    fixture.run_load();
    fixture.assert_verified();
}

#[test]
fn a_standby_is_a_source_from_16_on() {
    let primary = Arc::new(Server::start(FAST_SETTINGS));
    let fixture =
        TestFixture::from_databases(Database::create_on(&primary).into(), Database::new(DatabaseKind::Sqlite));
    let (ledger, standby) = (Ledger::new(&fixture, 100, 1), primary.start_standby());
    let script = fixture.run_command("setup --print").expect_exit(0, &[]).stdout;
    script.split_inclusive(";\n").filter(|sql| !sql.contains("_slot(")).for_each(|sql| fixture.source.execute(sql));
    let url = fixture.source.url.replace(&primary.url(""), &standby.url(""));
    let catch_up = || {
        let replayed = format!(
            "SELECT pg_last_wal_replay_lsn() >= '{}'",
            fixture.source.query_value("SELECT pg_current_wal_flush_lsn()")
        );
        wait_until("it is replayed", || {
            connect(&standby.url("postgres")).unwrap().query_row(&replayed).unwrap().is_true(0)
        });
    };
    catch_up();
    fixture.edit_package(&fixture.source.url, &url);
    if fixture.source.query_value("SHOW server_version_num").as_str() < "16" {
        return fixture.expect_exit("run", 2, &["standby", "name the primary"]);
    }
    ledger.run_under_load(|| {
        // A standby makes a slot once the primary has logged which transactions are open.
        let mut setup = fixture.spawn("setup");
        wait_until("it is set up", || {
            fixture.source.try_execute("SELECT pg_log_standby_snapshot()").is_ok() && setup.has_ended()
        });
        setup.wait().expect_exit(0, &[]);
        ["run", "run", "verify", "reload", "run"].iter().for_each(|command| drop(fixture.run_json(command)));
    });
    catch_up();
    fixture.run_load();
    ledger.assert_consistent(&fixture);
}
