//! A connection that stays open and delivers nothing is given up; a long statement is not.

use std::sync::Arc;
use std::time::Duration;

use nightload_connectors::clickhouse::client::{ConnectOptions, HttpClient};
use nightload_connectors::sqlserver::client::SqlServer;
use nightload_core::ErrorKind;
use nightload_core::connector::ConnectionString;
use test_support::clickhouse;
use test_support::proxy::{Faults, start_proxy};

#[test]
fn clickhouse_client_distinguishes_a_long_statement_from_a_hung_connection() {
    let database = clickhouse::Database::new();
    let faults = Arc::new(Faults::default());
    let url = format!("{}?connect_timeout=500ms", start_proxy(&database.url, &faults, Duration::ZERO));
    let link =
        HttpClient::new(&ConnectOptions::parse(&ConnectionString::new(&url, "".as_ref()).unwrap()).unwrap()).unwrap();
    link.execute("SELECT sleep(3)").unwrap();

    let statement = format!("SELECT sleep(2), '{}'", database.name);
    let is_running = format!("SELECT 1 FROM system.processes WHERE startsWith(query, $${statement}$$)");
    std::thread::scope(|scope| {
        let call = scope.spawn(|| {
            // Under load, a statement can end before the connection is hung.
            std::iter::repeat_with(|| link.execute(&statement)).find_map(Result::err).unwrap()
        });
        crate::fixture::wait_until("the statement runs", || !database.query_records(&is_running).unwrap().is_empty());
        faults.hang_connections();
        let error = call.join().unwrap();
        assert_eq!((error.kind, &*error.cause), (ErrorKind::Transient, "the connection to ClickHouse has hung"));
    });
}

fn connect_with_short_timeout(url: &str) -> SqlServer {
    let address = test_support::sqlserver::parse_url(&format!("{url}&ConnectTimeout=1"));
    let mut connection = None;
    // Under load, logging in can take longer than that.
    crate::fixture::wait_until("the login succeeds", || {
        connection = SqlServer::connect(&address).ok();
        connection.is_some()
    });
    connection.unwrap()
}

#[test]
fn sqlserver_client_distinguishes_a_long_statement_from_a_hung_connection() {
    let database = test_support::sqlserver::Database::new_fake(Default::default());
    let faults = Arc::new(Faults::default());
    let mut server = connect_with_short_timeout(&start_proxy(&database.url, &faults, Duration::ZERO));
    server.client.execute("WAITFOR DELAY '00:00:06'").unwrap();

    faults.hang_connections();
    for _ in 0..2 {
        let error = server.client.execute("SELECT 1").unwrap_err();
        assert_eq!((error.kind, &*error.cause), (ErrorKind::Transient, "the connection to SQL Server has hung"));
    }
}

#[test]
fn sqlserver_client_waits_where_it_may_not_see_its_session() {
    let database = test_support::sqlserver::Database::new_fake(Default::default());
    let mut server = connect_with_short_timeout(&database.create_login_without(&[("VIEW SERVER STATE", "")]));
    server.client.execute("WAITFOR DELAY '00:00:06'").unwrap();
}
