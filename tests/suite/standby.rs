//! A PostgreSQL source that is a standby, or that fails over to one.

use std::sync::Arc;

use nightload_connectors::postgres::client::Postgres;
use test_support::postgres::{Server, connect};

use crate::copies::{load_items_table, query_items};
use crate::database::{Database, DatabaseKind};
use crate::fixture::{TestFixture, wait_until};
use crate::source_safety::{start_version_18, wait_for_session};

/// A package that reads a standby. `fixture.source` is the database on the primary.
struct StandbySource {
    fixture: TestFixture,
    url: String,
    _standby: Server,
}

impl StandbySource {
    fn start(primary: &Arc<Server>, settings: &str) -> Self {
        let fixture =
            TestFixture::from_databases(Database::create_on(primary).into(), Database::new(DatabaseKind::Sqlite));
        fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)");
        let standby = primary.start_base_backup("standby.signal", settings);
        let url = fixture.source.url.replace(&primary.url(""), &standby.url(""));
        Self { fixture, url, _standby: standby }
    }

    fn connect(&self) -> Postgres {
        connect(&self.url).unwrap()
    }

    fn write_package(&self, tables: &[&str]) {
        self.fixture.write_copy_package(tables);
        self.fixture.edit_package(&self.fixture.source.url, &self.url);
    }

    fn wait_for_replay(&self) {
        let lsn = self.fixture.source.query_value("SELECT pg_current_wal_flush_lsn()");
        let sql = format!("SELECT pg_last_wal_replay_lsn() >= '{lsn}'");
        let mut session = self.connect();
        wait_until("the standby has replayed the log", || session.query_row(&sql).unwrap().is_true(0));
    }

    /// Runs all of `setup --print` on the primary, as a DBA might, and then `setup`.
    fn set_up_capture(&self) {
        let script = self.fixture.run_command("setup --print").expect_exit(0, &["-- On the primary"]).stdout;
        script.split_inclusive(";\n").for_each(|sql| self.fixture.source.execute(sql));
        self.wait_for_replay();
        let mut setup = self.fixture.spawn("setup");
        wait_until("setup ends", || {
            self.fixture.source.execute("SELECT pg_log_standby_snapshot()");
            setup.has_ended()
        });
        setup.wait().expect_exit(0, &[]);
    }
}

#[test]
fn check_setup_and_teardown_handle_a_standby() {
    let primary = start_version_18();
    let source = StandbySource::start(&primary, "hot_standby_feedback = off");
    let fixture = &source.fixture;
    let count_slots = "SELECT count(*) FROM pg_replication_slots";
    source.write_package(&["a"]);
    fixture.expect_exit("setup", 2, &["standby", "setup --print"]);
    fixture.run_command("setup --print").expect_exit(0, &["-- On the primary", "-- On the standby"]);
    source.set_up_capture();
    assert_eq!(fixture.source.query_value(count_slots), "0");
    assert_eq!(source.connect().query_row(count_slots).unwrap().get_text(0), "1");

    fixture.expect_exit("check", 4, &["hot_standby_feedback"]);
    source.connect().execute("ALTER SYSTEM SET hot_standby_feedback = on").unwrap();
    source.connect().execute("SELECT pg_reload_conf()").unwrap();
    wait_until("check passes", || fixture.run_command("check").code == Some(0));

    fixture.run_command("teardown").expect_exit(0, &["removed replication slot", "on the primary: DROP PUBLICATION"]);
    assert_eq!(source.connect().query_row(count_slots).unwrap().get_text(0), "0");
}

#[test]
fn a_write_on_the_primary_from_before_its_table_was_published_arrives() {
    let primary = start_version_18();
    let source = StandbySource::start(&primary, "hot_standby_feedback = on");
    let fixture = &source.fixture;
    source.write_package(&["a"]);
    source.set_up_capture();
    fixture.run_load();

    let mut writer = connect(&fixture.source.url).unwrap();
    writer.execute("BEGIN; INSERT INTO b VALUES (1)").unwrap();
    source.write_package(&["a", "b"]);
    source.set_up_capture();
    let mut loader = fixture.spawn("run");
    let mut session = source.connect();
    let waiting =
        "SELECT FROM pg_stat_activity WHERE query LIKE 'SELECT x.pid%' AND query_start > backend_start + '1s'";
    wait_until("the loader waits or ends", || loader.has_ended() || !session.query(waiting).unwrap().is_empty());
    writer.execute("COMMIT").unwrap();
    loader.wait().expect_exit(0, &[]);
    source.wait_for_replay();
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM b"), ["1"]);
}

#[test]
fn loading_stays_behind_synchronized_standbys_and_survives_a_switchover() {
    let primary = start_version_18();
    let fixture =
        TestFixture::from_databases(Database::create_on(&primary).into(), Database::new(DatabaseKind::Sqlite));
    fixture.source.execute("SELECT pg_create_physical_replication_slot('standby', true)");
    let settings = "hot_standby_feedback = on\nprimary_slot_name = standby\nsync_replication_slots = on";
    let standby = primary.start_base_backup("standby.signal", settings);
    fixture.source.execute("ALTER SYSTEM SET synchronized_standby_slots = 'standby'");
    fixture.source.execute("SELECT pg_reload_conf()");
    load_items_table(&fixture, "");
    let get_failover_flag =
        || fixture.source.query_value("SELECT failover FROM pg_replication_slots WHERE slot_name <> 'standby'");
    assert_eq!(get_failover_flag(), "1");

    // A copy of a slot lacks the flag, as does the slot of an earlier release.
    let slot = fixture.warehouse.query_value("SELECT capture FROM nightload_packages");
    for (from, to) in [(slot.as_str(), "saved"), ("saved", slot.as_str())] {
        fixture.source.execute(&format!(
            "SELECT pg_copy_logical_replication_slot('{from}', '{to}'); SELECT pg_drop_replication_slot('{from}')"
        ));
    }
    assert_eq!(get_failover_flag(), "0");
    fixture.run_load();
    assert_eq!(get_failover_flag(), "1");

    standby.stop("fast");
    fixture.source.execute("UPDATE items SET qty = 1");
    let loader = fixture.spawn("run");
    wait_for_session(&fixture.source, "query LIKE 'SELECT listed%' AND query_start > backend_start + '1s'");
    assert_eq!(query_items(&fixture)[0], "1|one|10");
    standby.boot();
    loader.wait().expect_exit(0, &[]);
    assert_eq!(query_items(&fixture)[0], "1|one|1");

    let mut session = connect(&standby.url("postgres")).unwrap();
    let synchronized = "SELECT FROM pg_replication_slots WHERE synced AND NOT temporary";
    wait_until("the slot is synchronized", || {
        fixture.source.execute("SELECT pg_log_standby_snapshot()");
        fixture.run_load();
        !session.query(synchronized).unwrap().is_empty()
    });
    fixture.source.execute("UPDATE items SET qty = 2 WHERE id = 1");
    fixture.run_load();
    fixture.source.execute("UPDATE items SET qty = 3 WHERE id = 2");
    primary.stop("fast");
    standby.promote();

    let url = fixture.source.url.replace(&primary.url(""), &standby.url(""));
    connect(&url).unwrap().execute("DELETE FROM items WHERE id = 3").unwrap();
    fixture.edit_package(&fixture.source.url, &url);
    assert_eq!(fixture.run_load(), ["items 0 1 1"]);
    assert_eq!(query_items(&fixture), ["1|one|2", "2|two|3"]);
}
