//! A shop's nightly load, from turning capture on to the morning after a bad night.

use test_support::sqlserver::Database;

use crate::fixture::TestFixture;

const SCHEMA: &str = "
    CREATE TABLE regions (code char(2) PRIMARY KEY, name varchar(20) NOT NULL);
    CREATE TABLE customers (id int IDENTITY PRIMARY KEY, name nvarchar(40) NOT NULL, region char(2));
    CREATE TABLE orders (id bigint PRIMARY KEY, customer_id int NOT NULL, placed datetime NOT NULL, amount money);
    INSERT regions VALUES ('N', 'North'), ('S', 'South');
    INSERT customers VALUES (N'Анна', 'N'), (N'Boris', 'S');
    INSERT orders VALUES (1, 1, '2024-01-01T10:00:00.003', 10.5), (2, 2, '2024-01-01T11:00:00', 20)";

const TABLES: &str = "
    [[table]]
    source = 'regions'
    kind = 'reference'
    [[table]]
    source = 'dbo.customers'
    target = 'dim_customer'
    kind = 'dimension'
    surrogate_key = 'customer_sk'
    [[table]]
    source = 'orders'
    target = 'fact_orders'
    kind = 'fact'
    lookup.customer_sk = { dimension = 'dim_customer', on = ['customer_id'] }";

const SALES: &str = "SELECT f.id, f.placed, f.amount, f.is_deleted, d.name, d.is_deleted
    FROM fact_orders f JOIN dim_customer d ON d.customer_sk = f.customer_sk ORDER BY f.id";

#[test]
fn a_night_that_fails_midway_is_made_up_for_by_the_next_run() {
    let source = Database::new();
    let control = source.create_sibling();
    let fixture = TestFixture::new(source, SCHEMA, &format!("[control]\nurl = '{}'\n{TABLES}", control.url));
    let TestFixture { source, warehouse, .. } = &fixture;
    fixture.run_json("setup");
    assert_eq!(source.query_rows("SELECT COUNT(*) FROM cdc.change_tables"), ["3"]);
    fixture.run_json("check");
    fixture.run_load();
    let first_night =
        ["1|2024-01-01 10:00:00.003|10.5000|false|Анна|false", "2|2024-01-01 11:00:00|20.0000|false|Boris|false"];
    assert_eq!(warehouse.query_rows(SALES), first_night);
    let loaded = fixture.query_position();

    source.execute(
        "BEGIN TRAN; INSERT customers VALUES (N'Chen', 'N'); INSERT orders VALUES (3, 3, '2024-01-02T09:00:00', 5000); COMMIT;
         UPDATE orders SET amount = 11 WHERE id = 1; UPDATE orders SET amount = 12 WHERE id = 1;
         DELETE customers WHERE id = 2; DELETE regions WHERE code = 'S'",
    );
    // The facts come after the dimensions, so this fails with half the night applied.
    warehouse.execute("ALTER TABLE fact_orders ADD CONSTRAINT modest CHECK (amount < 1000)");
    assert!(fixture.expect_exit("run", 2).contains("modest"));
    assert_eq!(
        (fixture.query_position(), warehouse.query_rows(SALES)),
        (loaded.clone(), first_night.map(str::to_owned).to_vec())
    );
    assert_eq!(warehouse.query_rows("SELECT COUNT(*) FROM regions"), ["2"]);
    assert_eq!(control.query_rows("SELECT position FROM nightload_packages"), loaded);

    warehouse.execute("ALTER TABLE fact_orders DROP CONSTRAINT modest");
    assert_eq!(fixture.run_load(), 6);
    let second_night = [
        "1|2024-01-01 10:00:00.003|12.0000|false|Анна|false",
        "2|2024-01-01 11:00:00|20.0000|false|Boris|true",
        "3|2024-01-02 09:00:00|5000.0000|false|Chen|false",
    ];
    assert_eq!(warehouse.query_rows(SALES), second_night);
    assert_eq!(warehouse.query_rows("SELECT name FROM regions"), ["North"]);
    let position = fixture.query_position().remove(0);
    assert!(position.starts_with("0x") && position > loaded[0]);
    assert_eq!(
        control.query_rows("SELECT package, position FROM nightload_packages WHERE loaded_at IS NOT NULL"),
        [format!("shop|{position}")]
    );
    assert_eq!(control.query_rows("SELECT status FROM nightload_runs ORDER BY run_id"), ["ok", "failed", "ok"]);
    fixture.run_json("verify");
    fixture.run_json("cleanup");
    fixture.run_json("teardown");
    assert_eq!(
        source.query_rows("SELECT OBJECT_ID('cdc.change_tables'), OBJECT_ID('dbo.nightload_capture')"),
        ["NULL|NULL"]
    );
}
