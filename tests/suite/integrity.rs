//! `verify` finds violations of version chains and flags, and `--repair` repairs those that stored rows determine.

use nightload_connectors::REGISTRY;
use nightload_core::model::TableName;
use nightload_core::sql::Expr;
use nightload_engine::config::Package;
use nightload_engine::pipeline::WarehouseSession;
use nightload_engine::state::execute_in_transaction;

use crate::database::DatabaseKind;
use crate::fixture::TestFixture;

const PACKAGE: &str = "[[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
    [[table]]\nsource = 'orders'\nkind = 'fact'\n\
    lookup.customer_sk = { dimension = 'customers', on = ['customer'], at = 'at' }\n";
const VERSIONS: &str =
    "SELECT sk, id, city, valid_from, valid_to, is_current, is_deleted, deleted_at FROM customers ORDER BY sk";
const FACTS: &str = "SELECT id, customer_sk, is_deleted, deleted_at FROM orders ORDER BY id";

/// Customers 1 to 4 have three versions each, and customer 4 is deleted. Order 2 is deleted.
fn load_star(warehouse: DatabaseKind, package: &str) -> TestFixture {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, city varchar(9));
         INSERT INTO customers VALUES (1, 'a'), (2, 'a'), (3, 'a'), (4, 'a');
         CREATE TABLE orders (id int PRIMARY KEY, customer int, at {time});
         INSERT INTO orders VALUES (1, 1, '2020-01-01'), (2, 2, '2020-01-01'), (3, 3, '2099-01-01')",
    );
    fixture.write_package(package);
    fixture.run_load();
    fixture.source.execute(
        "UPDATE customers SET city = 'b'; UPDATE customers SET city = 'c' WHERE id < 4;
         DELETE FROM customers WHERE id = 4; DELETE FROM orders WHERE id = 2",
    );
    fixture.run_load();
    fixture.assert_verified();
    fixture
}

fn check_repairs(warehouse: DatabaseKind) {
    let fixture = load_star(warehouse, PACKAGE);
    let read_state = || [fixture.warehouse.query_rows(VERSIONS), fixture.warehouse.query_rows(FACTS)];
    let expected = read_state();

    fixture.warehouse.execute(
        "UPDATE customers SET valid_to = NULL, is_current = {true} WHERE id = 1;
         UPDATE customers SET valid_to = '2098-01-01' WHERE id = 2 AND city = 'a';
         UPDATE customers SET is_current = {true} WHERE id = 3 AND city = 'a';
         UPDATE customers SET valid_to = '2098-01-01', is_current = {false} WHERE id = 4 AND is_deleted = {true};
         INSERT INTO customers (id, city, valid_from, valid_to, is_current)
         SELECT id, city, valid_from, valid_to, is_current FROM customers WHERE id = 3 AND city = 'b';
         UPDATE orders SET deleted_at = '2021-01-01' WHERE id = 1;
         UPDATE orders SET customer_sk = 999 WHERE id = 2",
    );
    let problems = [
        "customers: several current versions (id=1)",
        "customers: overlapping versions (id=2)",
        "customers: overlapping versions (id=3)",
        "customers: is_current contradicts valid_to (id=3)",
        "customers: no current version (id=4)",
        "orders: deleted_at on a live row (id=1)",
        "orders: lookup points to no row of its key (id=2)",
    ];
    fixture.expect_exit("verify", 4, &problems);
    fixture.expect_exit("verify --repair", 0, &["All of that is mended"]);
    assert_eq!(read_state(), expected);

    // The source's row replaces a lost current version from the time at which the previous one ends.
    let chain = "SELECT city, valid_from, valid_to, is_current FROM customers WHERE id = 3 ORDER BY valid_from";
    let expected = fixture.warehouse.query_rows(chain);
    fixture.warehouse.execute("DELETE FROM customers WHERE id = 3 AND city = 'c'");
    fixture.expect_exit("verify --repair", 0, &["no current version (id=3)"]);
    assert_eq!(fixture.warehouse.query_rows(chain), expected);
    assert_eq!(
        fixture
            .warehouse
            .query_value("SELECT city FROM orders o JOIN customers c ON c.sk = o.customer_sk WHERE o.id = 3"),
        "c"
    );

    // Nothing determines the values inside a hole, and the facts that point into it keep their keys.
    fixture.warehouse.execute("UPDATE customers SET valid_to = '2001-01-01' WHERE id = 1 AND city = 'a'");
    let expected = read_state();
    fixture.expect_exit("verify --repair", 4, &["hole in the versions (id=1)", "still differs"]);
    assert_eq!(read_state(), expected);
}

#[test]
fn repairs_in_postgres() {
    check_repairs(DatabaseKind::Postgres);
}

#[test]
fn repairs_in_sqlite() {
    check_repairs(DatabaseKind::Sqlite);
}

#[test]
fn repairs_in_sqlserver() {
    check_repairs(DatabaseKind::SqlServer);
}

/// Users cannot update ClickHouse's views, so the damage goes through the warehouse connector.
#[test]
#[ignore = "slow"]
fn repairs_in_clickhouse() {
    use nightload_core::sql::Statement;
    let fixture = load_star(DatabaseKind::ClickHouse, PACKAGE);
    let read_state = || [fixture.warehouse.query_rows(VERSIONS), fixture.warehouse.query_rows(FACTS)];
    let expected = read_state();
    let package = Package::read(&fixture.get_package_path(), REGISTRY).unwrap();
    let mut session = WarehouseSession::open(&package).unwrap();
    assert!(session.warehouse.try_acquire_lock("shop").unwrap());
    let update = |table: &str, column: &str, value: &str, filter: &str| Statement::Update {
        table: TableName::new(&session.store.schema, table),
        from: None,
        set: vec![(column.to_owned(), Expr::Native(value.to_owned()))],
        filter: Expr::Native(filter.to_owned()),
    };
    let damage =
        [update("customers", "valid_to", "NULL", "t.id = 1"), update("orders", "customer_sk", "999", "t.id = 2")];
    execute_in_transaction(&mut *session.warehouse, &damage).unwrap();
    drop(session);
    fixture.expect_exit(
        "verify --repair",
        0,
        &["several current versions (id=1)", "points to no row of its key (id=2)"],
    );
    assert_eq!(read_state(), expected);
}

#[test]
fn a_dated_replica_is_checked_and_repaired() {
    let package = "[[table]]\nsource = 'orders'\njoin.c = { source = 'customers', on = ['customer'], at = 'at' }\n\
        select = { id = 't.id', city = 'c.city' }";
    let fixture = load_star(DatabaseKind::Sqlite, package);
    let replica = fixture
        .warehouse
        .query_value("SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB 'nightload_mirror_cus*'");
    let versions = format!("SELECT * FROM {replica} ORDER BY id, nightload_valid_from");
    let expected = fixture.warehouse.query_rows(&versions);
    fixture
        .warehouse
        .execute(&format!("UPDATE {replica} SET nightload_valid_to = '2098-01-01' WHERE id = 2 AND city = 'a'"));
    fixture.expect_exit("verify --repair", 0, &["overlapping versions (id=2)"]);
    assert_eq!(fixture.warehouse.query_rows(&versions), expected);

    fixture.warehouse.execute(&format!("DELETE FROM {replica} WHERE id = 1 AND city = 'a'"));
    fixture.expect_exit("verify --repair", 4, &["hole in the versions (id=1)"]);
    assert_eq!(fixture.warehouse.query_value("SELECT city FROM orders WHERE id = 1"), "a");
}

#[test]
fn an_adopted_table_may_have_holes_but_no_duplicate_surrogate_keys() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, 'new')");
    fixture.warehouse.execute(
        "CREATE TABLE items (sk int, id bigint, name text, valid_from timestamptz, valid_to timestamptz);
         INSERT INTO items VALUES (1, 1, 'old', '2001-01-01', '2002-01-01'), (2, 1, 'new', '2005-01-01', NULL),
                                  (3, 2, 'gone', '2001-01-01', '2002-01-01')",
    );
    fixture.write_package("[[table]]\nsource = 'items'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT sk, is_current FROM items ORDER BY sk"), ["1|0", "2|1", "3|0"]);
    fixture.assert_verified();
    fixture.warehouse.execute("UPDATE items SET sk = 1 WHERE sk = 3");
    fixture.expect_exit("verify --repair", 4, &["duplicate surrogate key (id=1)", "duplicate surrogate key (id=2)"]);
}

#[test]
fn a_repair_that_leaves_a_polled_row_different_fails() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, qty int); INSERT INTO items VALUES (1, 1)");
    fixture.write_package("[[table]]\nsource = 'items'\ncapture = 'full'\n");
    fixture.run_load();
    fixture.warehouse.execute(
        "UPDATE items SET qty = 9; CREATE TRIGGER overwrite_qty AFTER UPDATE ON items BEGIN UPDATE items SET qty = 9; END",
    );
    fixture.expect_exit("verify --repair", 4, &["still differs"]);
    fixture.warehouse.execute("DROP TRIGGER overwrite_qty");
    fixture.expect_exit("verify --repair", 0, &["mended"]);
    assert_eq!(fixture.warehouse.query_value("SELECT qty FROM items"), "1");
}

#[test]
fn a_differing_row_is_named_although_another_target_has_widened_its_key() {
    let fixture = TestFixture::postgres();
    fixture
        .source
        .execute("CREATE TABLE items (id int PRIMARY KEY, size int); INSERT INTO items VALUES (1, 1), (2, 2)");
    let table = "[[table]]\nsource = 'items'\nselect = { id = 't.id', size = 't.size' }";
    fixture
        .write_package(&format!("{table}\ntarget = 'wide'\ntypes = {{ id = 'bigint' }}\n{table}\ntarget = 'narrow'"));
    fixture.run_load();
    fixture.warehouse.execute("UPDATE narrow SET size = 9 WHERE id = 1; DELETE FROM narrow WHERE id = 2");
    fixture.expect_exit("verify", 4, &["narrow: different (id=1)", "narrow: missing (id=2)"]);
}
