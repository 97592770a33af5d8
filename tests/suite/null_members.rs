//! The `if_null` member beside a source row with a NULL key, and what `verify` finds in lookups of past rows.

use crate::fixture::TestFixture;

const PACKAGE: &str = "[[table]]\nsource = 'regions'\nkind = 'dimension'\nkey = 'code'\nsurrogate_key = 'sk'\nhistory = true\n\
    [[table]]\nsource = 'sales'\nkind = 'fact'\n\
    lookup.region_sk = { dimension = 'regions', on = 'code', at = 'sold_at', if_null = 0 }";

fn create_loaded_fixture() -> TestFixture {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TABLE regions (code int UNIQUE NULLS NOT DISTINCT, name text); ALTER TABLE regions REPLICA IDENTITY FULL;
         CREATE TABLE sales (id int PRIMARY KEY, code int, sold_at timestamptz DEFAULT '2020-01-01');
         INSERT INTO regions VALUES (1, 'north'); INSERT INTO sales VALUES (1, 1), (2, NULL)",
    );
    fixture.write_package(PACKAGE);
    fixture.run_load();
    fixture
}

#[test]
fn a_source_row_with_a_null_key_does_not_replace_the_member() {
    let fixture = create_loaded_fixture();
    fixture.source.execute("INSERT INTO regions VALUES (NULL, 'nowhere')");
    fixture.run_load();
    let null_keys = "SELECT sk = 0, name, is_inferred FROM regions WHERE code IS NULL ORDER BY sk";
    assert_eq!(fixture.warehouse.query_rows(null_keys), ["1|NULL|1", "0|nowhere|0"]);
    assert_eq!(fixture.warehouse.query_value("SELECT region_sk FROM sales WHERE id = 2"), "0");
    fixture.assert_verified();
}

#[test]
fn verify_finds_and_restores_a_deleted_member() {
    let fixture = create_loaded_fixture();
    fixture.warehouse.execute("DELETE FROM regions WHERE sk = 0");
    fixture.expect_exit("verify", 4, &["no member for if_null"]);
    fixture.run_json("verify --repair");
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM sales JOIN regions ON sk = region_sk"), "2");
}

#[test]
fn verify_finds_and_repairs_a_deleted_fact_that_points_to_another_version() {
    let fixture = create_loaded_fixture();
    fixture.source.execute("UPDATE regions SET name = 'south'; DELETE FROM sales WHERE id = 1");
    fixture.run_load();
    fixture.assert_verified();
    fixture.warehouse.execute("UPDATE sales SET region_sk = (SELECT MAX(sk) FROM regions) WHERE id = 1");
    fixture.expect_exit("verify", 4, &["lookup points to no row of its key"]);
    fixture.run_json("verify --repair");
    let region_name = "SELECT name FROM sales JOIN regions ON sk = region_sk WHERE id = 1";
    assert_eq!(fixture.warehouse.query_value(region_name), "north");
}
