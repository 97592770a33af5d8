//! Logging in with an access token, and the remedies for a failed TLS handshake.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use fake_sqlserver::{Edition, Options, PASSWORD, USER};
use nightload_connectors::sqlserver::client::SqlServer;
use nightload_core::{Error, ErrorKind};
use test_support::sqlserver::{Database, parse_url};

use crate::fixture::TestFixture;

fn replace_login(url: &str, setting: &str) -> String {
    format!("{}&{setting}", url.replace(&format!("{USER}:{PASSWORD}@"), ""))
}

fn expect_connect_error(url: &str) -> Error {
    SqlServer::connect(&parse_url(url)).err().unwrap()
}

fn wait_until(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    true
}

fn count_command_runs(directory: &Path) -> usize {
    std::fs::read_to_string(directory.join("runs")).unwrap().lines().count()
}

#[test]
fn a_following_loader_renews_the_token_of_both_databases() {
    let source = Database::new_fake(Options { edition: Edition::Azure, ..Options::default() });
    let fixture = TestFixture::new(source, "CREATE TABLE t (id int PRIMARY KEY)", "[[table]]\nsource = 't'");
    let (fake, directory) = (fixture.source.fake_server(), fixture.directory.path());
    for url in [&fixture.source.url, &fixture.warehouse.url] {
        fixture.edit_package(url, &replace_login(url, "AccessTokenCommand=echo >> runs | cat token"));
    }
    let issue_token = |token: &str| {
        std::fs::write(directory.join("token"), format!("\u{feff}{token}\r\n")).unwrap();
        fake.set_access_token(token, USER);
    };
    issue_token("first.secret");
    fixture.run_load();
    assert_eq!(count_command_runs(directory), 1);

    let mut command = Command::new(env!("CARGO_BIN_EXE_nightload"));
    command.args(["run", "--follow"]).env("NIGHTLOAD_LOG", "debug").current_dir(directory).stdout(Stdio::null());
    let mut loader = command.stderr(std::fs::File::create(directory.join("log")).unwrap()).spawn().unwrap();
    let has_row =
        |id: i32| fake.query(&fixture.warehouse.name, &format!("SELECT 1 FROM t WHERE id = {id}")).unwrap().len() == 1;
    fake.execute(&fixture.source.name, "INSERT t VALUES (1)").unwrap();
    let has_first_row = wait_until(|| has_row(1));
    issue_token("second.secret");
    fake.disconnect_all().unwrap();
    fake.execute(&fixture.source.name, "INSERT t VALUES (2)").unwrap();
    let has_second_row = has_first_row && wait_until(|| has_row(2));
    loader.kill().unwrap();
    loader.wait().unwrap();
    let log = std::fs::read_to_string(directory.join("log")).unwrap();
    assert!(has_second_row && !log.contains(".secret"), "{log}");
    assert_eq!(count_command_runs(directory), 3);
}

#[test]
fn token_errors_name_their_remedy_and_never_the_token() {
    let database = Database::new_fake(Options::default());
    database.fake_server().set_access_token("valid.secret", "etl");
    let server = SqlServer::connect(&parse_url(&replace_login(&database.url, "AccessToken=valid.secret"))).unwrap();
    assert_eq!(server.user, "etl");
    for (setting, kind, expected) in [
        ("AccessToken=expired.secret", ErrorKind::Setup, "only AccessTokenCommand renews it"),
        ("AccessTokenCommand=echo expired.secret", ErrorKind::Setup, "is a user of the database"),
        ("AccessTokenCommand=echo token: valid.secret", ErrorKind::Setup, "is not one access token"),
        ("AccessTokenCommand=exit 127", ErrorKind::Setup, "127"),
        ("AccessTokenCommand=exit 1", ErrorKind::Transient, "run the command in a shell"),
    ] {
        let error = expect_connect_error(&replace_login(&database.url, setting));
        let text = error.to_string();
        assert!(error.kind == kind && text.contains(expected) && !text.contains(".secret"), "{setting}: {text}");
    }
}

#[test]
fn an_aborted_handshake_names_the_tls_update_and_no_setting_that_is_on() {
    let legacy = Database::new_fake(Options { rejects_tls_handshake: true, ..Options::default() });
    let remedy = expect_connect_error(&legacy.url).remedy.unwrap();
    assert!(remedy.contains("KB3135244") && !remedy.contains("TrustServerCertificate"), "{remedy}");

    let self_signed = Database::new_fake(Options::default());
    let remedy = expect_connect_error(&self_signed.url.replace("=true", "=false")).remedy.unwrap();
    assert!(remedy.contains("ServerCertificate=FILE"), "{remedy}");
}
