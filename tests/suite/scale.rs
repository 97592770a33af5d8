//! Tables with many columns, and packages with many tables.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::Value;
use test_support::postgres::Server;
use test_support::proxy::{Faults, start_proxy};

use crate::database::{Database, DatabaseKind};
use crate::fixture::TestFixture;

/// `wide` has `column_count` columns: `id`, `fixture`, and `c3` onwards.
fn create_wide_table(fixture: &TestFixture, column_count: usize) {
    let columns: String = (3..=column_count).map(|number| format!(", c{number} smallint")).collect();
    fixture.source.execute(&format!(
        "CREATE TABLE shops (id int PRIMARY KEY, city varchar(9)); INSERT INTO shops VALUES (1, 'a');
         CREATE TABLE wide (id int PRIMARY KEY, shop int{columns});
         INSERT INTO wide (id, shop, c{column_count}) VALUES (1, 1, 0), (2, 1, 0)"
    ));
}

fn check_wide_history(source: DatabaseKind, warehouse: DatabaseKind, column_count: usize, settings: &str) {
    let fixture = TestFixture::new(source, warehouse);
    create_wide_table(&fixture, column_count);
    fixture.write_package(&format!(
        "[[table]]\nsource = 'shops'\nkind = 'dimension'\nsurrogate_key = 'sk'\n\
         [[table]]\nsource = 'wide'\nkind = 'dimension'\nhistory = true\n{settings}"
    ));
    fixture.run_load();
    let last = format!("c{column_count}");
    for change in [format!("{last} = 1"), format!("{last} = 1"), "c3 = 5".to_owned(), format!("{last} = NULL")] {
        fixture.source.execute(&format!("UPDATE wide SET {change} WHERE id = 1"));
    }
    fixture.source.execute("DELETE FROM wide WHERE id = 2");
    fixture.run_load();
    fixture.expect_exit("reload wide", 0, &[]);
    assert_eq!(
        fixture
            .warehouse
            .query_rows(&format!("SELECT id, c3, {last}, is_deleted, is_current FROM wide ORDER BY id, valid_from")),
        ["1|NULL|0|0|0", "1|NULL|1|0|0", "1|5|1|0|0", "1|5|NULL|0|1", "2|NULL|0|0|0", "2|NULL|0|1|1"]
    );
    fixture.assert_verified();
}

const JOIN_AND_LOOKUP: &str = "join.shops = { source = 'shops', on = 'shop' }\nwhere = \"shops.city = 'a'\"\n\
    lookup.shop_sk = { dimension = 'shops', on = 'shop' }";

#[test]
fn wide_history_in_postgres() {
    check_wide_history(DatabaseKind::Postgres, DatabaseKind::Postgres, 850, JOIN_AND_LOOKUP);
}

#[test]
fn wide_history_in_sqlite() {
    check_wide_history(DatabaseKind::Sqlite, DatabaseKind::Sqlite, 1010, "");
}

#[test]
#[ignore = "takes a minute in a debug build"]
fn wide_history_at_the_column_limits() {
    check_wide_history(DatabaseKind::Postgres, DatabaseKind::Postgres, 1594, JOIN_AND_LOOKUP);
    check_wide_history(DatabaseKind::Sqlite, DatabaseKind::Sqlite, 1978, JOIN_AND_LOOKUP);
}

#[test]
#[ignore = "slow"]
fn wide_history_in_sqlserver() {
    check_wide_history(DatabaseKind::Sqlite, DatabaseKind::SqlServer, 850, "");
}

#[test]
#[ignore = "slow"]
fn wide_history_in_clickhouse() {
    check_wide_history(DatabaseKind::Postgres, DatabaseKind::ClickHouse, 850, "");
}

#[test]
fn a_table_past_the_column_limit_is_refused() {
    for (warehouse, column_count, limit) in
        [(DatabaseKind::Postgres, 1596, "at most 1595"), (DatabaseKind::SqlServer, 1020, "at most 1019")]
    {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
        create_wide_table(&fixture, column_count);
        fixture.write_package("[[table]]\nsource = 'wide'\nhistory = true");
        fixture.expect_exit("run", 2, &["nightload.toml:8", limit, "`exclude`"]);
    }
}

fn create_tables(fixture: &TestFixture, table_count: usize) {
    let names: Vec<_> = (0..table_count).map(|number| format!("t{number}")).collect();
    let create = |name: &String| {
        format!("CREATE TABLE {name} (id integer PRIMARY KEY, name text); INSERT INTO {name} VALUES (1, 'a');")
    };
    fixture.source.execute(&format!("BEGIN; {} COMMIT", names.iter().map(create).collect::<String>()));
    fixture.write_copy_package(&names.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
#[ignore = "slow"]
fn check_names_a_max_locks_per_transaction_that_is_enough() {
    let server = Arc::new(Server::start(
        "fsync = off\nmax_locks_per_transaction = 10\nmax_connections = 20\nmax_wal_senders = 0\nwal_level = minimal\n\
         max_replication_slots = 0",
    ));
    let fixture = TestFixture::from_databases(Database::new(DatabaseKind::Sqlite).into(), Database::create_on(&server));
    create_tables(&fixture, 400);
    let report = fixture
        .run_command("check")
        .expect_exit(4, &["FAIL  a transaction on all tables", "max_locks_per_transaction = 10"]);
    let setting = lazy_regex::regex_captures!(r"SET (max_locks_per_transaction = \d+)", &report.stdout).unwrap().1;
    fixture.run_load();
    let failure = fixture.run_command("reload").expect_exit(2, &["max_locks_per_transaction"]);
    assert!(!failure.stderr.contains("trying again"), "{}", failure.stderr);

    server.append_settings(setting);
    server.stop("fast");
    server.boot();
    fixture.expect_exit("reload", 0, &[]);
    fixture.expect_exit("check", 0, &[]);
}

#[test]
fn many_small_tables_load_into_sqlite() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    create_tables(&fixture, 30);
    assert_eq!(fixture.run_load(), (0..30).map(|number| format!("t{number} 1 0 0")).collect::<Vec<_>>());
    fixture.source.execute("UPDATE t29 SET name = 'b'");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT * FROM t29"), ["1|b"]);
    assert_eq!(
        fixture.warehouse.query_value("SELECT COUNT(*) FROM sqlite_schema WHERE name GLOB 'nightload_work*'"),
        "0"
    );
}

#[test]
fn verify_takes_no_round_trip_for_each_table() {
    let mut fixture = TestFixture::postgres();
    let traffic = Arc::new(Faults::default());
    fixture.warehouse.url = start_proxy(&fixture.warehouse.url, &traffic, Duration::ZERO);
    fixture.write_package("[[table]]\nsource = '*'\nkind = 'dimension'\nhistory = true");
    fixture.edit_package(&fixture.source.url, &start_proxy(&fixture.source.url, &traffic, Duration::ZERO));
    let mut request_counts = Vec::new();
    for numbers in [0..2, 2..32] {
        for number in numbers {
            fixture
                .source
                .execute(&format!("CREATE TABLE t{number} (id int PRIMARY KEY); INSERT INTO t{number} VALUES (1)"));
        }
        fixture.run_load();
        traffic.reset();
        fixture.assert_verified();
        request_counts.push(traffic.step_count.load(Ordering::SeqCst));
    }
    assert!(request_counts[1] < request_counts[0] + 15, "{request_counts:?}");

    fixture.warehouse.execute("UPDATE t7 SET id = 2; UPDATE t20 SET is_current = false");
    let report = fixture.run_command("verify --json").expect_exit(4, &[]).parse_json();
    let format_problems =
        |table: &Value| format!("{} {} {} {}", table["target"], table["missing"], table["extra"], table["invalid"]);
    let tables = report["tables"].as_array().unwrap().iter().map(format_problems);
    let mut problems: Vec<_> = tables.filter(|line| !line.ends_with(" 0 0 0")).collect();
    problems.sort();
    assert_eq!(problems, [r#""t20" 0 0 1"#, r#""t7" 1 1 0"#]);
}
