//! The HTTP server, the metrics and the health endpoint, and the examples that depend on them.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use lazy_regex::regex;
use serde_json::Value;
use test_support::find_free_port;

use crate::database::DatabaseKind;
use crate::fixture::{CommandOutput, RunningProcess, TestFixture, wait_until};
use crate::lag::{load_on_own_server, load_tables};
use crate::status_server::StatusServer;

fn get_example_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/monitoring").join(name)
}

#[track_caller]
fn run_program(command: &mut Command, input: &str) {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    CommandOutput::from_child(child).expect_exit(0, &[]);
}

#[test]
fn health_and_metrics_follow_the_package_through_a_bad_night() {
    let (server, fixture) = load_on_own_server();
    let status_server = StatusServer::start(&fixture, "serve --max-lag 100ms");
    status_server.wait_for_health(200, "ok");
    status_server.wait_for_metric("nightload_lag_seconds{package=\"shop\"} 0");
    status_server.wait_for_metric("nightload_rows_total{operation=\"insert\",package=\"shop\",table=\"a\"} 0");

    fixture.source.execute("INSERT INTO a VALUES (1, 1), (2, 2)");
    status_server.wait_for_health(503, "behind");
    fixture.run_load();
    fixture.source.execute("INSERT INTO a VALUES (3, 3)");
    fixture.run_load();
    status_server.wait_for_metric("nightload_rows_total{operation=\"insert\",package=\"shop\",table=\"a\"} 3");
    status_server.wait_for_metric("nightload_last_run_rows{operation=\"insert\",package=\"shop\",table=\"a\"} 1");

    fixture.source.execute("DROP TABLE b");
    fixture.expect_exit("run", 3, &[]);
    status_server.wait_for_metric("nightload_last_run_success{package=\"shop\"} 0");
    status_server.wait_for_metric("nightload_state{package=\"shop\",state=\"gap\"} 1");
    status_server.wait_for_health(503, "gap");

    server.stop("fast");
    status_server.wait_for_health(503, "unreachable");
    assert!(!status_server.wait_for_metric("nightload_up{package=\"shop\"} 0").contains("lag_seconds"));
    server.boot();
    status_server.wait_for_health(503, "gap");
    status_server.process.signal("TERM");
    status_server.process.wait().expect_exit(0, &["http://127.0.0.1:"]);
}

#[test]
fn the_server_only_reads_only_answers_to_its_own_name_and_outlasts_a_stalled_client() {
    let fixture = load_tables(TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
    let status_server = StatusServer::start(&fixture, "run --follow");
    let mut stalled = TcpStream::connect(("127.0.0.1", status_server.port)).unwrap();
    stalled.write_all(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n").unwrap();
    assert_eq!(status_server.send_request("POST /", "localhost").0, 405);
    assert_eq!(status_server.send_request("GET /nightload.toml", "localhost").0, 404);
    let codes = ["localhost:1", "127.0.0.1", "[::1]", "localhost.example"]
        .map(|host| status_server.send_request("GET /", host).0);
    assert_eq!(codes, [200, 200, 200, 403]);
    assert!(status_server.send_request("GET /", "localhost").1.contains("Content-Security-Policy: default-src 'self'"));
    fixture.expect_exit(&format!("serve --listen {}", status_server.port), 2, &["cannot listen", "--listen"]);

    status_server.wait_for_health(200, "ok");
    fixture.source.execute("INSERT INTO b VALUES (1, 1)");
    status_server.wait_for_metric("nightload_rows_total{operation=\"insert\",package=\"shop\",table=\"b\"} 1");
}

#[test]
fn the_demo_serves_live_data() {
    let status_server =
        StatusServer::start(&TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite), "demo --serve");
    wait_until("the demo loads what it goes on selling", || {
        std::thread::sleep(Duration::from_millis(200));
        let sample: Value = serde_json::from_str(&status_server.get("/status.json")).unwrap();
        sample["runs"].as_array().unwrap().iter().skip(2).any(|run| run["tables"][0].is_object())
    });
    status_server.process.signal("INT");
    status_server.process.wait().expect_exit(0, &["status page is at http://127.0.0.1:"]);
}

#[test]
fn promtool_accepts_the_metrics_and_the_examples_and_the_manual_name_only_real_ones() {
    test_support::requirements::PROMTOOL.require();
    let mut served = String::new();
    for source in [DatabaseKind::Postgres, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(source, DatabaseKind::Sqlite);
        fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1)");
        fixture.write_package("[[table]]\nsource = 'a'\ntarget = 'a\\\"} 1 {x'");
        fixture.run_load();
        let metrics = StatusServer::start(&fixture, "serve").wait_for_metric("nightload_up{package=\"shop\"} 1");
        run_program(Command::new("promtool").args(["check", "metrics"]), &metrics);
        served += &metrics;
    }
    let names = |text: &str| -> BTreeSet<_> {
        regex!(r"\bnightload_[a-z_]+").find_iter(text).map(|name| name.as_str().to_owned()).collect()
    };
    let read = |name| std::fs::read_to_string(get_example_path(name)).unwrap();
    for file in ["alerts.yml", "grafana.json"] {
        let (used, served) = (names(&read(file)), names(&served));
        assert!(!used.is_empty() && used.is_subset(&served), "{file}: {:?}", used.difference(&served));
    }
    let manual = read("../../docs/operations.md");
    let section = manual.split("\n#").find(|section| section.starts_with("## Metrics")).unwrap();
    assert_eq!(names(section), names(&served));

    run_program(
        Command::new("promtool").args(["check", "rules", "--lint-fatal"]).arg(get_example_path("alerts.yml")),
        "",
    );
    run_program(Command::new("promtool").args(["test", "rules"]).arg(get_example_path("alerts.test.yml")), "");
    // JSON is YAML, so the dashboard's queries can be checked as rules.
    let (dashboard, directory): (Value, _) =
        (serde_json::from_str(&read("grafana.json")).unwrap(), tempfile::tempdir().unwrap());
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |target: &Value| serde_json::json!({ "record": "panel", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m") });
    let rules =
        serde_json::json!({ "groups": [{ "name": "dashboard", "rules": targets.map(rule).collect::<Vec<_>>() }] });
    std::fs::write(directory.path().join("rules.yml"), rules.to_string()).unwrap();
    run_program(
        Command::new("promtool").args(["check", "rules", "--lint=none"]).arg(directory.path().join("rules.yml")),
        "",
    );
}

#[test]
fn the_schedulers_examples_run_commands_that_exist() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    for file in ["nightload@.service", "agent-job.sql", "airflow_dag.py", "../../docs/operations.md"] {
        let text = std::fs::read_to_string(get_example_path(file)).unwrap().replace("${LISTEN}", "9464");
        let commands: Vec<_> =
            regex!(r#"nightload(?:\.exe)? ((?:run|status|serve) -[^\n"'`|#>]*)"#).captures_iter(&text).collect();
        assert!(!commands.is_empty(), "{file}");
        for command in commands {
            // The arguments are parsed before the package file is missed, and no example's path is touched.
            let arguments = regex!(r"-c \S+").replace(&command[1], "");
            fixture.expect_exit(&format!("{arguments} -c absent.toml"), 2, &["absent.toml"]);
        }
    }
}

#[test]
fn the_server_follows_edits_to_the_package_file() {
    let fixture = load_tables(TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
    let status_server = StatusServer::start(&fixture, "serve");
    status_server.wait_for_health(200, "ok");

    fixture.source.execute("CREATE TABLE added (id int PRIMARY KEY)");
    fixture.write_copy_package(&["a", "b", "added"]);
    status_server.wait_for_health(503, "never_loaded");
    assert!(status_server.get("/status.json").contains("added is in the package file, but has not been loaded"));
    fixture.run_load();
    status_server.wait_for_health(200, "ok");

    fixture.edit_package("source = 'added'", "sourse = 'added'");
    status_server.wait_for_health(503, "unreachable");
    assert!(status_server.get("/status.json").contains("unknown key `sourse`"));
}

#[test]
fn the_server_outlasts_more_idle_connections_than_it_may_open_files() {
    let fixture = load_tables(TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
    let port = find_free_port();
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit -n 256; exec \"$0\" serve --listen {port}"), env!("CARGO_BIN_EXE_nightload")]);
    command.current_dir(fixture.directory.path()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let status_server = StatusServer::wait_until_listening(RunningProcess::spawn(&mut command), port);

    let idle_connections: Vec<_> = (0..400).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    assert_eq!(status_server.get("/healthz"), "ok\n");
    drop(idle_connections);
    assert!(!status_server.process.kill().stderr.contains("cannot accept"));
}

#[test]
fn the_server_closes_a_connection_with_an_endless_header() {
    let fixture = load_tables(TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
    let status_server = StatusServer::start(&fixture, "serve");
    let mut stream = TcpStream::connect(("127.0.0.1", status_server.port)).unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nX-Long: ").unwrap();
    assert!(stream.write_all(&vec![b'x'; 100 << 20]).is_err(), "the server read a header of 100 MB");
    status_server.wait_for_health(200, "ok");
}

#[test]
fn closed_standard_output_neither_ends_a_loader_nor_changes_an_exit_code() {
    let fixture = load_tables(TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
    let spawn_with_closed_output = |arguments: &str| {
        let (_, writer) = std::io::pipe().unwrap();
        RunningProcess::spawn(fixture.build_command(arguments).stdout(writer))
    };
    let loader = spawn_with_closed_output("run --every 50ms");
    for id in 1..=3 {
        fixture.source.execute(&format!("INSERT INTO a VALUES ({id}, 1)"));
        wait_until("the row is loaded", || fixture.warehouse.query_value("SELECT COUNT(*) FROM a") == id.to_string());
    }
    loader.signal("TERM");
    loader.wait().expect_exit(0, &[]);

    fixture.warehouse.execute("DELETE FROM a");
    spawn_with_closed_output("verify").wait().expect_exit(4, &[]);
    fixture.source.execute(&crate::fixture::build_inserts("a", 10..2000, |id| format!("{id}, 1")));
    spawn_with_closed_output("changes --all").wait().expect_exit(0, &[]);
}
