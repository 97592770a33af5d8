//! `run --follow` and `run --every`, and what a scheduler sees of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use serde_json::Value;
use test_support::proxy::{Faults, start_proxy};

use crate::database::DatabaseKind;
use crate::fixture::{CommandOutput, RunningProcess, TestFixture, wait_until};
use crate::lag::{generate_unrelated_wal, has_freed_wal, load_on_own_server, load_tables, wait_until_caught_up};

#[track_caller]
fn insert_and_wait(fixture: &TestFixture, id: u32) {
    fixture.source.execute(&format!("INSERT INTO a (id) VALUES ({id})"));
    wait_until("the row arrived", || {
        fixture.warehouse.try_query_rows(&format!("SELECT 1 FROM a WHERE id = {id}")).is_ok_and(|rows| rows == ["1"])
    });
}

#[track_caller]
fn stop_loader(loader: RunningProcess) -> CommandOutput {
    loader.signal("TERM");
    loader.wait().expect_exit(0, &[])
}

/// Newest first.
fn list_run_outcomes(fixture: &TestFixture) -> Vec<String> {
    let history = fixture.run_json("history");
    history["runs"].as_array().unwrap().iter().map(|run| run["status"].as_str().unwrap().to_owned()).collect()
}

/// By all the runs that were printed.
fn count_inserted_rows(outcome: &CommandOutput) -> u64 {
    let runs = outcome.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    runs.map(|run| run["tables"][0]["inserted"].as_u64().unwrap_or(0)).sum()
}

fn await_idle_passes(fixture: &TestFixture, count: usize) {
    let mut seen = std::collections::HashSet::new();
    wait_until("the position was stored again", || {
        seen.insert(fixture.warehouse.query_value("SELECT loaded_at FROM nightload_packages"));
        seen.len() > count
    });
}

conformance!(following_loads_each_commit_and_stops_cleanly);

fn following_loads_each_commit_and_stops_cleanly(fixture: TestFixture) {
    fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY)");
    fixture.write_copy_package(&["a"]);
    fixture.run_json("setup");
    let follower = fixture.spawn("run --follow --json");
    (0..4).for_each(|id| insert_and_wait(&fixture, id));
    wait_until_caught_up(&fixture);
    fixture.run_json("cleanup");
    insert_and_wait(&fixture, 4);
    let outcome = stop_loader(follower);
    assert_eq!(count_inserted_rows(&outcome), 5, "{outcome:?}");
    assert!(list_run_outcomes(&fixture).iter().all(|outcome| outcome == "ok"));
    assert_eq!(fixture.run_load(), ["a 0 0 0"]);
    fixture.assert_verified();
}

#[test]
fn intervals_with_nothing_to_load_are_not_logged() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY)");
    fixture.write_package("[[table]]\nsource = 'a'\n[[table]]\nsource = 'c'\ncapture = 'full'");
    fixture.run_load();
    let loader = fixture.spawn("run --every 50ms --json");
    await_idle_passes(&fixture, 6);
    assert_eq!(list_run_outcomes(&fixture), ["ok", "ok"]);
    insert_and_wait(&fixture, 1);
    await_idle_passes(&fixture, 4);
    fixture.source.execute("INSERT INTO c VALUES (1)");
    wait_until("the full read saw it", || fixture.warehouse.query_value("SELECT count(*) FROM c") == "1");
    await_idle_passes(&fixture, 4);
    loader.signal("INT");
    assert_eq!(loader.wait().expect_exit(0, &[]).stdout.lines().count(), 3);
    assert_eq!(list_run_outcomes(&fixture), ["ok"; 4]);
}

#[test]
fn an_idle_follower_asks_little_logs_no_runs_and_frees_the_log() {
    let (_server, fixture) = load_on_own_server();
    let traffic = Arc::new(Faults::default());
    for url in [&fixture.source.url, &fixture.warehouse.url] {
        fixture.edit_package(url, &start_proxy(url, &traffic, Duration::ZERO));
    }
    let follower = fixture.spawn("run --follow");
    wait_until("it streams", || {
        fixture.source.query_value("SELECT active FROM pg_replication_slots WHERE NOT temporary") == "1"
    });
    let (started, steps) = (Instant::now(), traffic.step_count.load(SeqCst));
    await_idle_passes(&fixture, 2);
    let steps = traffic.step_count.load(SeqCst) - steps;
    assert!(steps < 60 + 20 * started.elapsed().as_secs() as i64, "{steps} in {:?}", started.elapsed());

    let end = generate_unrelated_wal(&fixture.source);
    fixture.source.execute("CHECKPOINT");
    wait_until("the log was freed", || {
        std::thread::sleep(Duration::from_millis(200));
        has_freed_wal(&fixture.source, &end)
    });
    stop_loader(follower);
    assert_eq!(list_run_outcomes(&fixture), ["ok", "ok"]);
}

#[test]
fn a_follower_outlasts_a_restart_a_crash_and_a_lost_warehouse() {
    let (server, fixture) = load_on_own_server();
    let follower = fixture.spawn("run --follow --json");
    insert_and_wait(&fixture, 0);
    for (id, mode) in [(1, "fast"), (2, "immediate")] {
        server.stop(mode);
        server.boot();
        wait_until("the test is connected again", || fixture.source.try_execute("SELECT 1").is_ok());
        insert_and_wait(&fixture, id);
    }
    fixture.warehouse.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()",
    );
    insert_and_wait(&fixture, 3);
    await_idle_passes(&fixture, 0);
    let outcome = stop_loader(follower).expect_exit(0, &["trying again", "loading again"]);
    assert_eq!(count_inserted_rows(&outcome), 4, "{outcome:?}");
    fixture.assert_verified();
}

#[test]
fn a_stop_during_an_outage_is_clean_but_the_run_is_not_called_ok() {
    let (server, fixture) = load_on_own_server();
    let follower = fixture.spawn("run --follow");
    wait_until("the first pass has ended", || list_run_outcomes(&fixture) == ["ok", "ok"]);
    server.stop("fast");
    wait_until("it tries again", || list_run_outcomes(&fixture)[0] == "running");
    stop_loader(follower);
    assert_eq!(list_run_outcomes(&fixture), ["interrupted", "ok", "ok"]);
}

#[test]
fn a_stop_does_not_wait_for_ever_on_a_lock() {
    let fixture = load_tables(TestFixture::postgres());
    let follower = fixture.spawn("run --follow");
    insert_and_wait(&fixture, 0);
    fixture.warehouse.execute("BEGIN; LOCK a IN SHARE MODE");
    fixture.source.execute("INSERT INTO a VALUES (1, 1)");
    let waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'a'::regclass AND NOT granted";
    wait_until("the loader waits", || fixture.warehouse.query_value(waiting) == "1");
    follower.signal("TERM");
    follower.wait().expect_exit(1, &["without waiting any longer"]);
    fixture.warehouse.execute("COMMIT");
    assert_eq!(fixture.run_load(), ["a 1 0 0", "b 0 0 0"]);
}

#[test]
fn a_follower_takes_up_a_new_column_and_ends_at_a_gap_unless_told_to_reload() {
    let fixture = load_tables(TestFixture::postgres());
    let follower = fixture.spawn("run --follow");
    insert_and_wait(&fixture, 0);
    fixture.source.execute("ALTER TABLE a ADD w int DEFAULT 5");
    insert_and_wait(&fixture, 1);
    assert_eq!(fixture.warehouse.query_rows("SELECT w FROM a"), ["5", "5"]);

    let publication = fixture.source.query_value("SELECT pubname FROM pg_publication");
    let lose = |id| format!("ALTER PUBLICATION {publication} DROP TABLE b; INSERT INTO b VALUES ({id}, 1)");
    fixture.source.execute(&lose(1));
    follower.wait().expect_exit(3, &["public.b", "nightload reload"]);
    fixture.run_command("history").expect_exit(0, &["gap", "remedy: run `nightload reload`"]);

    fixture.edit_package("name = 'shop'", "name = 'shop'\non_gap = 'reload'");
    let follower = fixture.spawn("run --follow");
    insert_and_wait(&fixture, 2);
    fixture.source.execute(&lose(2));
    wait_until("the gap was mended", || fixture.warehouse.query_value("SELECT count(*) FROM b") == "2");
    insert_and_wait(&fixture, 3);
    stop_loader(follower);
    fixture.assert_verified();
}

#[test]
fn logs_are_dated_lines_or_json_and_a_name_cannot_forge_one() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY)");
    fixture.write_copy_package(&["a"]);
    let log = fixture.run_command("run").expect_exit(0, &[" info: "]).stderr;
    for line in log.lines() {
        assert!(
            line.split(' ').next().unwrap().parse::<jiff::Timestamp>().is_ok() && !line.contains(char::is_control),
            "{log}"
        );
    }

    fixture.write_package("[[table]]\nsource = \"b\\n2027-01-01T00:00:00Z info: \\u001b[2Jall is well\"");
    let log = fixture.run_command("run").expect_exit(2, &[" error: "]).stderr;
    assert!(log.lines().skip(1).all(|line| line.starts_with("  ")) && !log.contains('\x1b'), "{log}");
    let entry: Value =
        serde_json::from_str(&fixture.run_command("run --log-format json").expect_exit(2, &[]).stderr).unwrap();
    assert!(entry["level"] == "error" && entry["message"].as_str().unwrap().contains("all is well"), "{entry}");
    assert!(entry["time"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
}
