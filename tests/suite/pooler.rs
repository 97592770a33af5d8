//! PostgreSQL behind PgBouncer.

use std::process::{Child, Stdio};

use nightload_connectors::postgres::client::libpq::Client;
use nightload_core::connector::ConnectionString;
use test_support::find_free_port;
use test_support::postgres::{build_owner_command, connect};
use test_support::requirements::{PGBOUNCER, find_executable};

use crate::copies::{load_items_table, query_items};
use crate::database::Database;
use crate::fixture::{TestFixture, wait_until};

struct Pooler {
    process: Child,
    url: String,
    _directory: tempfile::TempDir,
}

impl Pooler {
    /// Starts PgBouncer in front of `database`.
    fn start(database: &Database, settings: &str) -> Self {
        PGBOUNCER.require();
        let program = find_executable("pgbouncer").unwrap();
        let mut url = url::Url::parse(&database.url).unwrap();
        let server_port = url.port().unwrap();
        let port = find_free_port();
        url.set_port(Some(port)).unwrap();
        let directory = test_support::postgres::create_server_directory();
        let configuration = format!(
            "[databases]\n* = host=127.0.0.1 port={server_port} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n{settings}\n"
        );
        std::fs::write(directory.path().join("pgbouncer.ini"), configuration).unwrap();
        let process =
            build_owner_command(program, directory.path()).arg("pgbouncer.ini").stderr(Stdio::null()).spawn().unwrap();
        wait_until("PgBouncer listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { process, url: url.into(), _directory: directory }
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn transaction_mode_is_refused_before_any_setting_is_changed() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    let modes = [
        "pool_mode = transaction",
        "pool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 3",
        "pool_mode = statement",
    ];
    for (database, settings) in [&*fixture.source, &fixture.warehouse, &*fixture.source].into_iter().zip(modes) {
        let pooler = Pooler::start(database, settings);
        fixture.edit_package(&database.url, &pooler.url);
        fixture.expect_exit("run", 2, &["pooler", "pool_mode = session"]);
        fixture.edit_package(&pooler.url, &database.url);

        let address = ConnectionString::new(&pooler.url, std::path::Path::new("")).unwrap();
        let mut application = Client::connect(&address, &[]).unwrap();
        let changed = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'";
        for _ in 0..4 {
            let rows = application.query_results(changed).unwrap().concat();
            assert_eq!(rows.iter().map(|row| row.get_text(0)).collect::<Vec<_>>(), [""; 0]);
        }
    }
}

#[test]
fn session_mode_loads_follows_and_leaves_no_temporary_slot() {
    // PgBouncer before 1.23 either refuses a replication connection or makes an ordinary one of it.
    for settings in ["", "ignore_startup_parameters = replication"] {
        let fixture = TestFixture::postgres();
        load_items_table(&fixture, "");
        let source_pooler = Pooler::start(&fixture.source, settings);
        let warehouse_pooler = Pooler::start(&fixture.warehouse, settings);
        fixture.edit_package(&fixture.source.url, &source_pooler.url);
        fixture.edit_package(&fixture.warehouse.url, &warehouse_pooler.url);
        assert!(connect(&source_pooler.url).unwrap().is_pooled);
        let wait_for_no_temporary_slot = || {
            let sql = "SELECT count(*) FROM pg_replication_slots WHERE temporary AND database = current_database()";
            wait_until("no temporary slot is left", || fixture.source.query_value(sql) == "0");
        };

        for (qty, command) in ["status", "changes", "run", "verify", "check", "reload", "cleanup"].iter().enumerate() {
            fixture.source.execute(&format!("UPDATE items SET qty = {qty}"));
            fixture.run_command(command).expect_exit(0, &[]);
            wait_for_no_temporary_slot();
        }
        let follower = fixture.spawn("run --follow");
        for qty in [100, 200] {
            fixture.source.execute(&format!("UPDATE items SET qty = {qty}"));
            wait_until("the update is loaded", || query_items(&fixture)[0] == format!("1|one|{qty}"));
        }
        follower.kill();
        wait_for_no_temporary_slot();
    }
}
