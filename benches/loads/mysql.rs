//! From MySQL into PostgreSQL: a day of the shop beside MySQL's own replica, and the memory for one large transaction.

use std::time::Instant;

use nightload_connectors::mysql::client::Mysql;
use test_support::mysql::{Flavor, Server, connect};

use crate::environment::{Environment, format_copy_tables, format_shop_tables};
use crate::report::{Report, Timing};

/// The buffer pool and the redo log match PostgreSQL's settings. The replica is otherwise as MySQL ships it.
const SERVER_OPTIONS: [&str; 2] = ["--innodb-buffer-pool-size=2G", "--innodb-redo-log-capacity=2G"];
/// For the replica that is tuned for speed, and for the source, whose commits are not timed.
const NO_DURABILITY: &str = "SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 0";
const FULL_DURABILITY: &str = "SET GLOBAL sync_binlog = 1, GLOBAL innodb_flush_log_at_trx_commit = 1";
const SALES_PER_SCALE: f64 = 4000.0;
/// Each has a kibibyte, so that the default scale gives a gibibyte.
const LARGE_ROWS_PER_SCALE: f64 = (1 << 20) as f64 / 5.0;

pub fn run(environment: &Environment) -> Report {
    // A scale of 0 only checks that the suite works.
    let scale = f64::from(environment.options.scale).max(0.01);
    let primary = Server::start(Flavor::Mysql, &SERVER_OPTIONS);
    let url = primary.create_database("shop");
    let mut session = connect(&url).unwrap();
    session.query(&format!("{NO_DURABILITY}; SET @scale = {scale}")).unwrap();
    session.query(include_str!("workload/mysql_shop.sql")).unwrap();

    let mut report = Report::default();
    measure_days(environment, &primary, &mut session, scale, &mut report);
    measure_large_transaction(environment, &url, &mut session, scale, &mut report);
    report
}

fn measure_days(environment: &Environment, primary: &Server, session: &mut Mysql, scale: f64, report: &mut Report) {
    let warehouse = environment.recreate_warehouse("mysql_shop");
    let package = environment.create_package("nightload", &primary.url("shop"), &warehouse, &format_shop_tables(""));
    report.add("First load", "nightload", package.first_load());
    let replica = Server::start(Flavor::Mysql, &SERVER_OPTIONS);
    replica.configure_replication(primary);
    time_replica(&replica, primary, NO_DURABILITY);

    for _ in 0..environment.options.rounds {
        for (contender, durability) in [("MySQL's replica", FULL_DURABILITY), ("replica without fsync", NO_DURABILITY)]
        {
            session.query(&format!("CALL trade({})", (scale * SALES_PER_SCALE).round())).unwrap();
            report.add("One day", contender, time_replica(&replica, primary, durability));
            report.add("One day", "nightload", package.catch_up());
        }
    }
    package.time("verify");
}

/// The time from starting the stopped `replica` until it has caught up.
fn time_replica(replica: &Server, primary: &Server, durability: &str) -> Timing {
    let mut session = connect(&replica.url("mysql")).unwrap();
    session.query(durability).unwrap();
    let start = Instant::now();
    session.query("START REPLICA").unwrap();
    replica.wait_for_primary(primary);
    let seconds = start.elapsed().as_secs_f64();
    session.query("STOP REPLICA").unwrap();
    Timing { seconds, bytes: None }
}

fn measure_large_transaction(
    environment: &Environment,
    url: &str,
    session: &mut Mysql,
    scale: f64,
    report: &mut Report,
) {
    session.query("CREATE TABLE documents (id int PRIMARY KEY, body varchar(1024))").unwrap();
    let warehouse = environment.recreate_warehouse("mysql_documents");
    let package = environment.create_package("nightload", url, &warehouse, &format_copy_tables(["documents"], ""));
    package.first_load();
    let row_count = (scale * LARGE_ROWS_PER_SCALE).round() as u64;
    let sql = format!("INSERT INTO documents SELECT n, repeat(sha2(n, 512), 8) FROM numbers WHERE n <= {row_count}");
    session.query(&sql).unwrap();
    report.add(&format!("One transaction of {} MiB", row_count >> 10), "nightload", package.catch_up());
    package.time("verify");
}
