//! `status`: the lag is the age of the oldest commit that the warehouse lacks, or says that it is a bound.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use test_support::postgres::{Server, connect};

use crate::database::{Database, DatabaseKind, FAST_SETTINGS};
use crate::fixture::{TestFixture, wait_until};

const TABLES: &str = "CREATE TABLE a (id int PRIMARY KEY, v int DEFAULT 1); CREATE TABLE b (id int PRIMARY KEY, v int)";
/// SQL Server and SQLite date commits to a few milliseconds.
const TICK: f64 = 0.01;

/// Tables `a` and `b`, loaded.
pub fn load_tables(fixture: TestFixture) -> TestFixture {
    fixture.source.execute(TABLES);
    fixture.write_copy_package(&["a", "b"]);
    fixture.run_load();
    fixture
}

/// For tests that write much log, or count it.
pub fn load_on_own_server() -> (Arc<Server>, TestFixture) {
    let server = Arc::new(Server::start(FAST_SETTINGS));
    (
        server.clone(),
        load_tables(TestFixture::from_databases(
            Database::create_on(&server).into(),
            Database::new(DatabaseKind::Postgres),
        )),
    )
}

/// Writes some megabytes of log that is not ours, and returns where the log then ends.
pub fn generate_unrelated_wal(source: &Database) -> String {
    source.execute("CREATE TABLE IF NOT EXISTS other (filler text)");
    source.execute("INSERT INTO other SELECT repeat('x', 1000) FROM generate_series(1, 12000)");
    source.query_value("SELECT pg_current_wal_lsn()")
}

pub fn has_freed_wal(source: &Database, lsn: &str) -> bool {
    // The server frees log only up to a record that lists its open transactions, which a checkpoint writes.
    source.execute("CHECKPOINT");
    source.query_value(&format!("SELECT restart_lsn >= '{lsn}' FROM pg_replication_slots WHERE NOT temporary")) == "1"
}

fn get_lag_seconds(object: &Value) -> f64 {
    object["lag_seconds"].as_f64().unwrap_or_else(|| panic!("no lag in {object}"))
}

/// A busy machine may at first get only a bound.
#[track_caller]
fn wait_for_status(fixture: &TestFixture, condition: impl Fn(&Value) -> bool) -> Value {
    let mut status = Value::Null;
    wait_until("the status was as expected", || {
        status = fixture.run_json("status");
        condition(&status)
    });
    status
}

#[track_caller]
pub fn wait_until_caught_up(fixture: &TestFixture) -> Value {
    let status = wait_for_status(fixture, |status| status["load_lag_seconds"] == 0.0);
    assert_eq!(status["state"], "ok");
    // SQL Server's capture job may always have a commit that it has not shown yet.
    if fixture.source.kind != DatabaseKind::SqlServer {
        assert!(get_lag_seconds(&status) == 0.0 && status["lag_exact"] == true, "{status}");
    }
    status
}

/// A commit, between two readings of the clock.
struct Commit([Instant; 2]);

impl Commit {
    fn record(commit: impl FnOnce()) -> Self {
        let before = Instant::now();
        commit();
        Self([before, Instant::now()])
    }

    /// No answer is below this commit's age, and in the end one is exactly that.
    #[track_caller]
    fn assert_is_oldest_pending(&self, fixture: &TestFixture, pointer: &str) {
        wait_until("the lag was exact", || {
            let min_lag = self.0[1].elapsed().as_secs_f64() - TICK;
            let status = fixture.run_json("status");
            // A source that is slow to answer leaves the tables unlisted.
            let Some(found) = status.pointer(pointer) else { return false };
            // MariaDB's commit times are whole seconds.
            let precision = if fixture.source.kind == DatabaseKind::Mariadb { 1.0 } else { 0.0 };
            let max_lag = self.0[0].elapsed().as_secs_f64() + TICK + precision;
            assert!(get_lag_seconds(found) > 0.0 && get_lag_seconds(found) >= min_lag, "below {min_lag}: {status}");
            assert!(found["lag_exact"] == false || get_lag_seconds(found) <= max_lag, "above {max_lag}: {status}");
            found["lag_exact"] == true
        });
    }
}

conformance!(lag_is_the_age_of_the_oldest_missing_commit);

fn lag_is_the_age_of_the_oldest_missing_commit(fixture: TestFixture) {
    fixture.source.execute(TABLES);
    fixture.write_copy_package(&["a", "b"]);
    let status = fixture.run_json("status");
    assert!(status["state"] == "never_loaded" && status["lag_seconds"].is_null(), "{status}");
    fixture.expect_exit("status --max-lag 1d", 4, &["never loaded"]);
    fixture.run_load();
    let idle = wait_until_caught_up(&fixture);
    assert_eq!(idle["last_run"]["status"], "ok");

    let first = Commit::record(|| fixture.source.execute("INSERT INTO a VALUES (1, 1)"));
    std::thread::sleep(Duration::from_millis(100));
    let second = Commit::record(|| fixture.source.execute("INSERT INTO b VALUES (1, 1)"));
    fixture.source.execute("UPDATE a SET v = 2");
    first.assert_is_oldest_pending(&fixture, "");
    second.assert_is_oldest_pending(&fixture, "/tables/1");
    fixture.expect_exit("status --max-lag 50ms", 4, &["shop: ok, lag"]);
    assert_eq!(fixture.run_json("status --max-lag 1h")["position"], idle["position"]);

    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT v FROM a"), ["2"]);
    wait_until_caught_up(&fixture);
}

#[test]
fn a_quiet_table_has_no_lag_and_keeps_no_log_while_others_are_busy() {
    let (_server, fixture) = load_on_own_server();
    let end = generate_unrelated_wal(&fixture.source);
    assert!(wait_until_caught_up(&fixture)["retained_bytes"].as_i64() > Some(10 << 20));
    assert!(!has_freed_wal(&fixture.source, &end));
    assert_eq!(fixture.run_load(), ["a 0 0 0", "b 0 0 0"]);
    assert!(has_freed_wal(&fixture.source, &end));
    assert!(wait_until_caught_up(&fixture)["retained_bytes"].as_i64() < Some(1 << 20));

    generate_unrelated_wal(&fixture.source);
    Commit::record(|| fixture.source.execute("INSERT INTO b VALUES (1, 1)")).assert_is_oldest_pending(&fixture, "");
}

#[test]
fn lag_grows_beside_a_loader_that_cannot_keep_up() {
    let fixture = load_tables(TestFixture::postgres());
    let follower = fixture.spawn("run --follow");
    fixture.source.execute("INSERT INTO b VALUES (0, 0)");
    wait_until("the loader follows", || fixture.warehouse.query_value("SELECT count(*) FROM b") == "1");
    wait_until_caught_up(&fixture);

    fixture.warehouse.execute("BEGIN; LOCK a");
    let first = Commit::record(|| fixture.source.execute("INSERT INTO a VALUES (0, 0)"));
    for id in 1..3 {
        fixture.source.execute(&format!("INSERT INTO a SELECT {id} * 1000 + n, n FROM generate_series(0, 999) AS n"));
        first.assert_is_oldest_pending(&fixture, "");
    }
    assert_eq!(
        get_lag_seconds(&wait_for_status(&fixture, |status| status["tables"][1]["lag_exact"] == true)["tables"][1]),
        0.0
    );
    fixture.warehouse.execute("COMMIT");
    wait_until_caught_up(&fixture);
    assert_eq!(fixture.warehouse.query_value("SELECT count(*) FROM a"), "2001");
    follower.signal("TERM");
    follower.wait().expect_exit(0, &[]);
}

#[test]
fn a_huge_transaction_is_lag_from_its_commit_until_it_is_loaded() {
    let (_server, fixture) = load_on_own_server();
    let _follower = fixture.spawn("run --follow");
    let mut writer = connect(&fixture.source.url).unwrap();
    writer.execute("BEGIN; INSERT INTO a SELECT n, n FROM generate_series(1, 200000) AS n").unwrap();
    wait_until_caught_up(&fixture);

    fixture.warehouse.execute("BEGIN; LOCK a IN SHARE MODE");
    let commit = Commit::record(|| writer.execute("COMMIT").unwrap());
    for _ in 0..3 {
        let min_lag = commit.0[1].elapsed().as_secs_f64();
        let status = fixture.run_json("status");
        assert!(get_lag_seconds(&status) > min_lag, "below {min_lag}: {status}");
    }
    fixture.warehouse.execute("COMMIT");
    wait_until_caught_up(&fixture);
    assert_eq!(fixture.warehouse.query_value("SELECT count(*) FROM a"), "200000");
}

#[test]
fn the_zone_of_the_source_does_not_shift_the_lag() {
    let fixture = TestFixture::postgres();
    let name = fixture.source.query_value("SELECT current_database()");
    fixture.source.execute(&format!("ALTER DATABASE {name} SET timezone = 'Pacific/Kiritimati'"));
    let fixture = load_tables(fixture);
    Commit::record(|| fixture.source.execute("INSERT INTO a VALUES (1, 1)")).assert_is_oldest_pending(&fixture, "");
}

#[test]
fn a_table_with_no_log_has_only_a_bound_and_a_join_has_the_lag_of_both_sides() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute(&format!("{TABLES}; CREATE TABLE c (id int PRIMARY KEY)"));
    fixture.write_package(
        "[[table]]\nsource = 'a'\njoin.b = { source = 'b', on = ['id'] }\nselect = { id = 't.id', v = 'b.v' }\n\
         [[table]]\nsource = 'c'\ncapture = 'full'",
    );
    let run = Commit::record(|| drop(fixture.run_load()));
    let min_lag = run.0[1].elapsed().as_secs_f64() - TICK;
    let status = fixture.run_json("status");
    assert!(status["lag_exact"] == false && get_lag_seconds(&status) > min_lag.max(0.0), "{status}");
    assert!(
        get_lag_seconds(&status) < run.0[0].elapsed().as_secs_f64() && get_lag_seconds(&status["tables"][0]) == 0.0,
        "{status}"
    );
    fixture.run_command("status").expect_exit(0, &["lag at most"]);
    Commit::record(|| fixture.source.execute("INSERT INTO b VALUES (1, 1)"))
        .assert_is_oldest_pending(&fixture, "/tables/0");
}

#[test]
fn a_gap_is_named_with_its_remedy_and_never_has_no_lag() {
    let (_server, fixture) = load_on_own_server();
    fixture.source.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    let status = fixture.run_command("status --json").expect_exit(3, &["nightload reload"]).parse_json();
    assert!(status["state"] == "gap" && get_lag_seconds(&status) > 0.0 && status["lag_exact"] == false, "{status}");
    fixture.expect_exit("status --max-lag 1d", 4, &["shop: gap"]);
    fixture.source.execute("DROP TABLE b");
    fixture.expect_exit("status", 3, &["public.b is gone"]);
}

#[test]
fn a_locked_source_table_does_not_keep_the_answer_back() {
    let fixture = load_tables(TestFixture::postgres());
    fixture.source.execute("INSERT INTO a VALUES (1, 1)");
    fixture.source.execute("BEGIN; LOCK a");
    assert!(get_lag_seconds(&fixture.run_json("status")) > 0.0);
    fixture.source.execute("COMMIT");
}

#[test]
fn a_control_database_lists_every_package_and_may_be_down() {
    let (control, test) =
        (Database::new(DatabaseKind::Postgres), TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
    let (production, other) = (test.add_warehouse(), test.add_warehouse());
    test.source.execute(TABLES);
    for fixture in [&test, &production, &other] {
        fixture.write_package(&format!("[control]\nurl = '{}'\n[[table]]\nsource = 'a'", control.url));
    }
    other.edit_package("name = 'shop'", "name = 'billing'");
    assert_eq!(test.run_json("status")["packages"], serde_json::json!([]));
    [&test, &production, &other].into_iter().for_each(|fixture| drop(fixture.run_load()));
    other.source.execute("INSERT INTO a VALUES (1, 1)");
    other.run_load();

    let status = wait_for_status(&test, |status| status["packages"].is_array());
    let line = |listed: &Value| format!("{} {}", listed["package"].as_str().unwrap(), listed["last_run"]["run_id"]);
    let listed: Vec<_> = status["packages"].as_array().unwrap().iter().map(line).collect();
    assert_eq!(listed, ["billing 2", "shop 1", "shop 1"]);

    test.edit_package(&control.url, &format!("{}_gone", control.url));
    test.run_command("status").expect_exit(0, &["shop: ok", "the other packages are not listed"]);
}
