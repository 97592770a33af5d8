//! Reaching PostgreSQL: passwords, TLS, rights and settings, and one clear message when something is amiss.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use test_support::Shared;
use test_support::postgres::{Server, connect};

use crate::copies::{load_items_table, query_items};
use crate::database::{Database, DatabaseKind, FAST_SETTINGS};
use crate::fixture::{CommandOutput, TestFixture};

const PASSWORD: &str = "p@ss:/?#w%41 d";
const ITEMS: &str =
    "CREATE TABLE items (id int PRIMARY KEY, name text, qty int); INSERT INTO items VALUES (1, 'é', 10)";

/// Has a certificate for 127.0.0.1, and the login `guarded`, which owns nothing.
static SERVER: Shared<Arc<Server>> = Shared::new(|| {
    let server = Server::start(FAST_SETTINGS);
    server.run_shell_script(
        "for name in server other; do openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=$name \
         -addext subjectAltName=IP:127.0.0.1 -keyout data/$name.key -out data/$name.crt 2>>log || exit; done",
    );
    server.append_settings("ssl = on");
    server.stop("fast");
    server.boot();
    let create = format!("CREATE ROLE guarded LOGIN REPLICATION PASSWORD '{PASSWORD}'");
    connect(&server.url("postgres")).unwrap().execute(&create).unwrap();
    Arc::new(server)
});

fn create_fixture_on(server: &Arc<Server>) -> TestFixture {
    let fixture = TestFixture::from_databases(Database::create_on(server).into(), Database::new(DatabaseKind::Sqlite));
    fixture.source.execute(ITEMS);
    fixture.write_copy_package(&["items"]);
    fixture
}

/// Runs a command with `url` as the source, the fixture's directory as home, and only these variables.
fn run_with_source_url(fixture: &TestFixture, command: &str, url: &str, variables: &[(&str, &str)]) -> CommandOutput {
    let (default_url, url) = (format!("'{}'", fixture.source.url), format!("'{url}'"));
    fixture.edit_package(&default_url, &url);
    let mut command = fixture.build_command(command);
    let outcome = CommandOutput::from_child(
        command.env_clear().env("HOME", fixture.directory.path()).envs(variables.iter().copied()).spawn().unwrap(),
    );
    fixture.edit_package(&url, &default_url);
    assert!(!format!("{outcome:?}").contains("hunter2") && !format!("{outcome:?}").contains(PASSWORD), "{outcome:?}");
    outcome
}

#[track_caller]
fn assert_no_capture_objects(fixture: &TestFixture) {
    let created_objects = "SELECT pubname FROM pg_publication UNION ALL SELECT slot_name FROM pg_replication_slots WHERE database = current_database()";
    assert_eq!(fixture.source.query_rows(created_objects), [""; 0]);
    assert!(!fixture.warehouse.has_table("nightload_packages"));
}

#[test]
fn a_refused_login_is_a_mistake_and_is_not_retried() {
    let fixture = create_fixture_on(&SERVER);
    let login = |login: &str| fixture.source.url.replace("postgres@", &format!("{login}@"));
    for (url, cause) in [
        (login("guarded:hunter2"), "password authentication failed"),
        (login("guarded"), "no password supplied"),
        (login("nobody"), "does not exist"),
        (SERVER.url("nowhere"), "does not exist"),
        (format!("{}?sslmode=maybe", fixture.source.url), "sslmode"),
    ] {
        let output_text = run_with_source_url(&fixture, "run", &url, &[]).expect_exit(2, &["source", cause, "remedy"]);
        assert!(!output_text.stderr.contains("trying again"));
    }
    assert_no_capture_objects(&fixture);
}

#[test]
fn a_password_comes_from_the_url_a_variable_or_pgpass() {
    let fixture = create_fixture_on(&SERVER);
    fixture.source.execute("GRANT SELECT ON items TO guarded");
    fixture.run_json("setup");
    let (url, port) = (fixture.source.url.replace("postgres@", "guarded@"), SERVER.port.to_string());
    let database = url.rsplit('/').next().unwrap();
    run_with_source_url(&fixture, "run", &url.replace("guarded@", "guarded:${P}@"), &[("P", PASSWORD)])
        .expect_exit(0, &[]);
    run_with_source_url(
        &fixture,
        "run",
        &format!("host=127.0.0.1 port={port} dbname={database} user=guarded password=${{P}}"),
        &[("P", PASSWORD)],
    )
    .expect_exit(0, &[]);
    let variables =
        [("PGPORT", port.as_str()), ("PGDATABASE", database), ("PGUSER", "guarded"), ("PGPASSWORD", PASSWORD)];
    run_with_source_url(&fixture, "run", &format!("host=127.0.0.1 port={port}"), &variables).expect_exit(0, &[]);

    let file = fixture.directory.path().join(".pgpass");
    std::fs::write(&file, format!("127.0.0.1:{port}:*:guarded:{}\n", PASSWORD.replace(':', "\\:"))).unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    fixture.source.execute("UPDATE items SET qty = 11");
    run_with_source_url(&fixture, "run", &url, &[]).expect_exit(0, &[]);
    assert_eq!(query_items(&fixture), ["1|é|11"]);
}

#[test]
fn tls_checks_the_certificate_when_asked_to() {
    let fixture = create_fixture_on(&SERVER);
    let trusting = |name: &str| {
        format!(
            "{}?sslmode=verify-full&sslrootcert={}/{name}.crt",
            fixture.source.url,
            SERVER.data_directory().display()
        )
    };
    run_with_source_url(&fixture, "run", &trusting("other"), &[]).expect_exit(2, &["certificate verify failed"]);
    run_with_source_url(&fixture, "run", &trusting("server"), &[]).expect_exit(0, &[]);
    fixture.source.execute("INSERT INTO items SELECT n, repeat('x', 1000), n FROM generate_series(2, 5000) AS n");
    run_with_source_url(&fixture, "run", &trusting("server"), &[]).expect_exit(0, &[]);
    fixture.assert_verified();

    let plain = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    plain.write_copy_package(&["items"]);
    run_with_source_url(&plain, "run", &plain.source.url, &[("PGSSLMODE", "require")])
        .expect_exit(2, &["SSL was required"]);
}

#[test]
fn a_login_that_owns_nothing_is_told_what_it_needs() {
    let fixture = create_fixture_on(&SERVER);
    let url = fixture.source.url.replace("postgres@", "guarded@");
    let guarded = |command: &str| run_with_source_url(&fixture, command, &url, &[("PGPASSWORD", PASSWORD)]);
    guarded("run").expect_exit(2, &["GRANT SELECT ON \"public\".\"items\" TO guarded"]);
    fixture.source.execute("GRANT SELECT ON items TO guarded");
    guarded("run").expect_exit(2, &["nightload setup"]);
    let script = guarded("setup --print").expect_exit(0, &[]).stdout;
    script.split_inclusive(";\n").for_each(|statement| fixture.source.execute(statement));
    for command in ["run", "reload", "verify", "status", "check"] {
        guarded(command).expect_exit(0, &[]);
    }
    guarded("teardown").expect_exit(2, &["nightload teardown"]);
    guarded("run").expect_exit(0, &[]);

    fixture.source.execute("ALTER TABLE items ENABLE ROW LEVEL SECURITY");
    guarded("reload").expect_exit(2, &["BYPASSRLS"]);
    assert_eq!(query_items(&fixture), ["1|é|10"]);
}

#[test]
fn a_server_that_is_down_or_logs_too_little() {
    let server = Arc::new(Server::start(&format!("{FAST_SETTINGS}\nwal_level = replica\nmax_slot_wal_keep_size = -1")));
    let fixture = create_fixture_on(&server);
    fixture.expect_exit("run", 2, &["wal_level is replica", "ALTER SYSTEM SET wal_level = logical"]);
    fixture.expect_exit("check", 4, &["wal_level is replica", "could fill the source's disk"]);
    assert_no_capture_objects(&fixture);
    server.stop("fast");
    fixture.expect_exit("run", 1, &["source", "cannot connect", "server is running"]);
}

#[test]
fn a_table_is_never_published_in_a_way_that_breaks_the_application() {
    for table in [
        "CREATE TABLE t (id int NOT NULL UNIQUE)",
        "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE)",
        "CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING",
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p PARTITION OF t DEFAULT; ALTER TABLE p REPLICA IDENTITY NOTHING",
    ] {
        let fixture = create_fixture_on(&SERVER);
        fixture.source.execute(table);
        fixture.write_package("[[table]]\nsource = 'items'\n[[table]]\nsource = 't'\nkey = ['id']");
        for command in ["setup", "run"] {
            fixture.expect_exit(command, 2, &["UPDATE and DELETE fail", "REPLICA IDENTITY FULL"]);
        }
        assert_no_capture_objects(&fixture);
    }
}

#[test]
fn setup_gives_up_rather_than_queue_for_a_lock() {
    let fixture = create_fixture_on(&SERVER);
    let mut migration = connect(&fixture.source.url).unwrap();
    migration.execute("BEGIN; LOCK items IN SHARE UPDATE EXCLUSIVE MODE").unwrap();
    fixture.expect_exit("setup", 1, &["lock"]);
    assert_no_capture_objects(&fixture);
}

#[test]
fn a_databases_own_encoding_and_settings_change_no_value() {
    let mut source = Database::create_on(&SERVER);
    source.execute("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'");
    for setting in [
        "DateStyle = 'German, DMY'",
        "TimeZone = 'Asia/Kathmandu'",
        "extra_float_digits = -3",
        "IntervalStyle = 'sql_standard'",
        "bytea_output = 'escape'",
    ] {
        source.execute(&format!("ALTER DATABASE latin SET {setting}"));
    }
    source = Database::create_on(&SERVER);
    source.url = SERVER.url("latin");
    let fixture = TestFixture::from_databases(source.into(), Database::new(DatabaseKind::Postgres));
    load_items_table(&fixture, "");
    fixture.source.execute(
        "ALTER TABLE items ADD \"é\" date, ADD at timestamptz, ADD ratio float8, ADD span interval, ADD bytes bytea;
         INSERT INTO items VALUES (4, 'Ærø', 0, '2020-02-03', '2020-02-03 04:05:06+00', 0.1::float8 + 0.2, '-1 day +2 hours', '\\x00ff')",
    );
    for command in ["run", "reload --replace"] {
        fixture.run_json(command);
        assert_eq!(
            fixture.warehouse.query_rows("SELECT * FROM items ORDER BY id"),
            fixture.source.query_rows("SELECT * FROM items ORDER BY id")
        );
    }
}

#[test]
fn a_partitioned_table_is_refused_if_its_next_partition_would_break_the_application() {
    let fixture = create_fixture_on(&SERVER);
    fixture.source.execute("CREATE TABLE t (id int NOT NULL UNIQUE) PARTITION BY LIST (id); CREATE TABLE p PARTITION OF t DEFAULT; ALTER TABLE p REPLICA IDENTITY FULL");
    fixture.write_package("[[table]]\nsource = 't'\nkey = ['id']");
    fixture.expect_exit("run", 2, &["fail in each new partition"]);
    assert_no_capture_objects(&fixture);
}

#[test]
fn capture_goes_with_the_last_table_that_needs_it() {
    let fixture = create_fixture_on(&SERVER);
    fixture.run_load();
    fixture.edit_package("source = 'items'", "source = 'items'\ncapture = 'full'");
    fixture.run_load();
    assert_eq!(
        fixture.source.query_value("SELECT COUNT(*) FROM pg_replication_slots WHERE database = current_database()"),
        "0"
    );
    fixture.edit_package("capture = 'full'", "");
    fixture.run_load();
    fixture.assert_verified();
}
