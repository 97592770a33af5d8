//! What is particular to MySQL and MariaDB as sources.

use std::sync::Arc;

use test_support::mysql::{FAST_OPTIONS, Flavor, Server};

use crate::database::{Database, DatabaseKind};
use crate::fixture::TestFixture;

/// Runs each scenario as a test for MySQL and for MariaDB.
macro_rules! each_flavor {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            use crate::database::DatabaseKind::*;
            conformance!(@pairs $scenario: mysql(Mysql, Postgres), mariadb(Mariadb, Sqlite));
        }
    )+};
}

mod cascades;
mod log;
mod servers;
mod values;

const ITEMS_TABLE: &str = "CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (1, 1), (2, 2)";

/// A server for one test, which may change its settings and damage its log.
fn start_server(kind: DatabaseKind, options: &[&str]) -> Arc<Server> {
    let flavor = if kind == DatabaseKind::Mysql { Flavor::Mysql } else { Flavor::Mariadb };
    Arc::new(Server::start(flavor, &[&FAST_OPTIONS[..], options].concat()))
}

/// `fixture` with its source on a server of its own.
fn move_to_own_server(fixture: TestFixture) -> (TestFixture, Arc<Server>) {
    let server = start_server(fixture.source.kind, &[]);
    (TestFixture::from_databases(Database::create_on_mysql(&server).into(), fixture.warehouse), server)
}

/// A copy of `ITEMS_TABLE`, after its first load.
fn load_items(fixture: &TestFixture) {
    fixture.source.execute(ITEMS_TABLE);
    fixture.write_copy_package(&["items"]);
    assert_eq!(fixture.run_load(), ["items 2 0 0"]);
}

/// `selection` is a query without its `SELECT`.
#[track_caller]
fn assert_same_rows(fixture: &TestFixture, selection: &str) {
    let [mut expected, mut actual] =
        [&*fixture.source, &fixture.warehouse].map(|database| database.query_rows(&format!("SELECT {selection}")));
    expected.sort();
    actual.sort();
    assert_eq!(actual, expected, "{selection}");
}

/// The next run stops with a gap whose message has `cause`, and `reload` recovers from it.
#[track_caller]
fn assert_gap(fixture: &TestFixture, cause: &str) {
    fixture.expect_exit("run", 3, &[cause]);
    fixture.expect_exit("reload", 0, &[]);
    assert_same_rows(fixture, "id, n FROM items");
}
