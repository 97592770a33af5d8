//! Large batches that change the columns by which queries group, together with every other kind of change.

use fastrand::Rng;

use crate::database::DatabaseKind;
use crate::fixture::{RunningProcess, TestFixture, build_inserts, wait_until};
use crate::hot_keys::query_statistic;
use crate::query_tables::format_query_table;

const ROW_COUNT: u32 = 1300;

const SCHEMA: &str = "
    CREATE TABLE customers (id int PRIMARY KEY, region int, segment int, discount int, note int);
    CREATE TABLE orders (id int PRIMARY KEY, customer int, status varchar(5));
    CREATE TABLE parts (id int PRIMARY KEY, order_id int, quantity int)";

const JOINS: &str = "FROM parts p JOIN orders o ON o.id = p.order_id JOIN customers c ON c.id = o.customer";

fn create_fixture(warehouse: DatabaseKind) -> TestFixture {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
    fixture.source.execute(SCHEMA);
    for (table, row) in
        [("customers", "#, # % 7, # % 2, 1 + # % 3, 0"), ("orders", "#, # / 2, 'new'"), ("parts", "#, # / 3, #")]
    {
        fixture.source.execute(&build_inserts(table, 1..ROW_COUNT, |id| row.replace('#', &id.to_string())));
    }
    fixture
}

/// Each of `queries` has the columns `a`, `b` and `total`.
fn write_package(fixture: &TestFixture, queries: &[String]) {
    let copies = [("customers", "soft"), ("orders", "hard"), ("parts", "hard")]
        .map(|(name, deletes)| format!("[[table]]\nsource = '{name}'\ndeletes = '{deletes}'\n"));
    let tables = queries.iter().enumerate().map(|(index, sql)| format_query_table(&format!("q{index}"), sql, ""));
    fixture.write_package(&copies.into_iter().chain(tables).collect::<String>());
}

fn change_most_rows(fixture: &TestFixture, random: &mut Rng) {
    let templates = [
        "UPDATE customers SET region = NULLIF((id + #) % 9, 0), note = note + 1",
        "UPDATE customers SET segment = # % 3 WHERE id % 10 = #",
        "UPDATE customers SET discount = 1 + # WHERE id % 10 = #",
        "DELETE FROM customers WHERE id % 20 = #",
        "INSERT OR IGNORE INTO customers SELECT customer, #, 1, 2, 0 FROM orders WHERE id % 10 = #",
        "UPDATE orders SET status = CASE (id + #) % 4 WHEN 0 THEN 'new' WHEN 1 THEN 'paid' WHEN 2 THEN 'sent' END",
        "UPDATE orders SET customer = customer + 1 WHERE id % 10 = #",
        "DELETE FROM orders WHERE id % 20 = #",
        "INSERT OR IGNORE INTO orders SELECT order_id, id / 2, 'late' FROM parts WHERE id % 10 = #",
        "UPDATE parts SET quantity = #, order_id = order_id + id % 2 WHERE id % 10 = #",
        "DELETE FROM parts WHERE id % 20 = #",
    ];
    let fill = |character| if character == '#' { random.digit(10) } else { character };
    fixture.source.execute(&templates.join("; ").chars().map(fill).collect::<String>());
}

fn check_regrouped_totals(warehouse: DatabaseKind, round_count: usize) {
    let mut random = Rng::with_seed(warehouse as u64);
    let fixture = create_fixture(warehouse);
    let queries = [
        format!("SELECT region AS a, status AS b, sum(quantity * discount) AS total {JOINS} GROUP BY region, status"),
        format!("SELECT region AS a, segment AS b, count(*) AS total {JOINS} WHERE discount < 5 GROUP BY region, segment"),
        format!("SELECT DISTINCT segment AS a, status AS b, 1 AS total {JOINS}"),
        "SELECT region AS a, size AS b, sum(size) AS total FROM customers c
         JOIN (SELECT customer, count(*) AS size FROM orders GROUP BY customer) s ON s.customer = c.id GROUP BY region, size"
            .to_owned(),
        format!("SELECT p.id AS a, discount AS b, quantity AS total {JOINS}"),
    ];
    write_package(&fixture, &queries);
    fixture.run_load();
    for _ in 0..round_count {
        change_most_rows(&fixture, &mut random);
        fixture.run_load();
        for (index, sql) in queries.iter().enumerate() {
            let mut expected = fixture.source.query_rows(sql);
            let mut actual = fixture.warehouse.query_rows(&format!("SELECT a, b, total FROM q{index}"));
            expected.sort();
            actual.sort();
            assert_eq!(actual, expected, "{sql}");
        }
    }
    fixture.assert_verified();
}

#[test]
fn totals_move_in_postgres() {
    check_regrouped_totals(DatabaseKind::Postgres, 3);
}

#[test]
fn totals_move_in_sqlite() {
    check_regrouped_totals(DatabaseKind::Sqlite, 3);
}

#[test]
fn totals_move_in_sqlserver() {
    check_regrouped_totals(DatabaseKind::SqlServer, 1);
}

#[test]
fn the_children_of_a_regrouped_row_are_read_once() {
    let fixture = create_fixture(DatabaseKind::Postgres);
    write_package(&fixture, &[REGION_TOTALS.to_owned()]);
    fixture.run_load();
    fixture.source.execute("UPDATE customers SET region = region + 1");
    let count_reads = || {
        query_statistic(
            &fixture,
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'parts'",
        )
    };
    let initial_count = count_reads();
    fixture.run_load();
    let read_count = count_reads() - initial_count;
    assert!(read_count < u64::from(ROW_COUNT) * 3 / 2, "{read_count} rows were read");
}

const REGION_TOTALS: &str = "SELECT region AS a, 1 AS b, sum(quantity) AS total FROM parts p
    JOIN orders o ON o.id = p.order_id JOIN customers c ON c.id = o.customer GROUP BY region";

#[track_caller]
fn assert_region_totals(fixture: &TestFixture) {
    let expected = fixture.source.query_rows(&format!("{REGION_TOTALS} ORDER BY 1"));
    assert_eq!(fixture.warehouse.query_rows("SELECT a, b, total FROM q0 ORDER BY 1"), expected);
}

#[test]
fn totals_move_if_the_login_has_only_one_connection() {
    let fixture = create_fixture(DatabaseKind::Postgres);
    let database = fixture.warehouse.query_value("SELECT current_database()");
    fixture.warehouse.execute(&format!(
        "CREATE ROLE {database} LOGIN CONNECTION LIMIT 1; GRANT CREATE ON SCHEMA public TO {database}"
    ));
    write_package(&fixture, &[REGION_TOTALS.to_owned()]);
    fixture.edit_package("postgres://postgres@", &format!("postgres://{database}@"));
    fixture.run_load();
    fixture.source.execute("UPDATE customers SET region = region + 1");
    let sessions = format!("SELECT pid FROM pg_stat_activity WHERE usename = '{database}'");
    wait_until("the first session has ended", || fixture.warehouse.query_rows(&sessions).is_empty());
    let loader = RunningProcess::spawn(fixture.build_command("run").env("NIGHTLOAD_LOG", "debug"));
    loader.wait().expect_exit(0, &["without a second connection"]);
    assert_region_totals(&fixture);
}

/// A session waits for the loader's transaction, which waits for the second connection, which waits for that session.
#[test]
fn a_lock_request_between_the_two_connections_is_no_deadlock() {
    let fixture = create_fixture(DatabaseKind::Postgres);
    write_package(&fixture, &[REGION_TOTALS.to_owned()]);
    fixture.run_load();
    fixture.source.execute("UPDATE customers SET region = region + 1");
    let connect = || test_support::postgres::connect(&fixture.warehouse.url).unwrap();
    let count_waits = |table: &str| {
        fixture
            .warehouse
            .query_rows(&format!("SELECT pid FROM pg_locks WHERE relation = '{table}'::regclass AND NOT granted"))
            .len()
    };
    let mut blocker = connect();
    blocker.execute("BEGIN; LOCK parts").unwrap();
    let loader = fixture.spawn("run");
    wait_until("the second connection waits", || count_waits("parts") == 1);
    blocker.execute("LOCK customers; COMMIT").unwrap();
    loader.wait().expect_exit(0, &[]);
    assert_region_totals(&fixture);
}
