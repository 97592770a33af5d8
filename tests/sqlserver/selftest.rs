//! `nightload selftest`.

use std::process::Command;

use fake_sqlserver::{Edition, FakeServer, Fault, Options, When};

/// Returns the exit code, and all that the command printed.
fn run_selftest(url: &str, arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nightload"));
    let output = command.args(["selftest", "--server", url]).args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn list_scratch_databases(server: &FakeServer) -> Vec<Vec<String>> {
    server.query("master", "SELECT name FROM sys.databases WHERE name LIKE 'nightload%'").unwrap()
}

#[test]
fn the_selftest_passes_and_leaves_the_server_as_it_was() {
    let server = FakeServer::start().unwrap();
    let (code, output) = run_selftest(&server.url(""), &[]);
    assert!(code == Some(0) && output.contains("ok    load a new column"), "{output}");
    assert!(list_scratch_databases(&server).is_empty());
    assert!(server.take_requests().iter().all(|sql| !sql.contains("sp_configure")));

    let (code, output) = run_selftest(&server.url("master"), &[]);
    assert!(code == Some(2) && output.contains("--server names a database"), "{output}");
}

#[test]
fn the_selftest_reports_a_wrong_value_and_still_drops_its_databases() {
    let server = FakeServer::start_with(Options { edition: Edition::Express, ..Options::default() }).unwrap();
    let corrupt_warehouse = Fault::run(|server| {
        let names = server.query("master", "SELECT name FROM sys.databases WHERE name LIKE '%warehouse'").unwrap();
        server.execute(&names[0][0], "UPDATE rates SET rate = 1 WHERE rate_id = 1").unwrap();
    });
    server.inject(When::before("SELECT customer_id, name, segment FROM customers"), corrupt_warehouse);
    let (code, output) = run_selftest(&server.url(""), &["--without-cdc"]);
    assert!(code == Some(4) && output.contains("FAIL  first load") && output.contains("FROM rates"), "{output}");
    assert!(list_scratch_databases(&server).is_empty());
}

#[test]
fn the_log_is_appended_to_a_log_file_that_can_be_opened() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    for run_count in 1..=2 {
        assert_eq!(run_selftest("sqlite:x", &["--log-file", path.to_str().unwrap()]), (Some(2), String::new()));
        assert_eq!(std::fs::read_to_string(&path).unwrap().matches("does not name a SQL Server").count(), run_count);
    }
    let (code, output) = run_selftest("sqlite:x", &["--log-file", directory.path().to_str().unwrap()]);
    assert!(code == Some(2) && output.contains("give --log-file a writable path"), "{output}");
}
