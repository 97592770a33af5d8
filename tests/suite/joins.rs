//! Conformance: tables from several source tables.

mod appended_keys;

use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, format_row_counts};

conformance!(core: a_dated_join_keeps_the_parent_as_it_was);
conformance!(
    a_parent_recomputes_only_its_children,
    an_edited_expression_is_noticed,
    a_date_that_is_put_back_is_no_longer_ahead
);

fn load_sales(fixture: &TestFixture, as_of: &str) {
    fixture.source.execute(
        "CREATE TABLE cities (id int PRIMARY KEY, name varchar(9), mayor varchar(9)); INSERT INTO cities VALUES (1, 'oslo', NULL), (2, 'rome', NULL);
         CREATE TABLE buyers (id int PRIMARY KEY, city int); INSERT INTO buyers VALUES (1, 1), (2, 2);
         CREATE TABLE sales (id int PRIMARY KEY, buyer int, qty int, at {time});
         INSERT INTO sales VALUES (1, 1, 2, '2020-01-01'), (2, 2, 4, '2020-01-01'), (3, 3, 5, '2020-01-01'), (4, 1, 0, '2020-01-01')",
    );
    fixture.write_package(&format!(
        "[[table]]\nsource = 'sales'\nkind = 'fact'\nwhere = 'qty > 0'\njoin.c = {{ source = 'cities', on = ['b.city'] }}\n\
         join.b = {{ source = 'buyers', on = ['buyer']{as_of} }}\n[table.select]\nsale = 't.id'\ncity = 'c.name'\nshare = '100 / t.qty'"
    ));
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    assert_eq!(fixture.run_load(), ["sales 3 0 0"]);
}

fn query_sales(fixture: &TestFixture) -> Vec<String> {
    fixture.warehouse.query_rows("SELECT sale, city, share, is_deleted FROM sales ORDER BY sale")
}

fn a_parent_recomputes_only_its_children(fixture: TestFixture) {
    load_sales(&fixture, "");
    assert_eq!(query_sales(&fixture), ["1|oslo|50|0", "2|rome|25|0", "3|NULL|20|0"]);
    for (change, written) in [
        ("UPDATE cities SET mayor = 'new'", "sales 0 0 0"),
        ("UPDATE cities SET name = 'roma' WHERE id = 2", "sales 0 1 0"),
        ("INSERT INTO buyers VALUES (3, 2)", "sales 0 1 0"),
        ("UPDATE buyers SET id = 9 WHERE id = 1", "sales 0 1 0"),
        ("UPDATE sales SET qty = 1 WHERE id = 4; UPDATE sales SET qty = 0 WHERE id = 2", "sales 1 0 1"),
    ] {
        fixture.source.execute(change);
        assert_eq!(fixture.run_load(), [written], "{change}");
    }
    assert_eq!(query_sales(&fixture), ["1|NULL|50|0", "2|roma|25|1", "3|roma|20|0", "4|NULL|100|0"]);
    fixture.warehouse.execute("UPDATE sales SET city = 'x' WHERE sale = 3");
    fixture.expect_exit("verify", 4, &["different (sale=3)"]);
    assert_eq!(format_row_counts(&fixture.run_json("reload sales")), ["sales 0 1 0"]);
    fixture.assert_verified();
}

fn a_dated_join_keeps_the_parent_as_it_was(fixture: TestFixture) {
    load_sales(&fixture, ", at = 'at'");
    fixture.source.execute(
        "UPDATE buyers SET city = 2 WHERE id = 1; DELETE FROM buyers WHERE id = 2; INSERT INTO buyers VALUES (3, 1)",
    );
    fixture.source.execute("INSERT INTO sales VALUES (5, 1, 1, '2099-01-01'), (6, 1, 1, '2021-01-01')");
    fixture.run_load();
    assert_eq!(query_sales(&fixture), ["1|oslo|50|0", "2|rome|25|0", "3|oslo|20|0", "5|rome|100|0", "6|oslo|100|0"]);
    fixture.assert_verified();
}

fn an_edited_expression_is_noticed(fixture: TestFixture) {
    load_sales(&fixture, "");
    fixture.source.execute("UPDATE cities SET mayor = 'm' WHERE id = 1");
    fixture.source.execute("ALTER TABLE sales ADD secret int");
    fixture.edit_package("100 / t.qty'", "200 / t.qty'\nmayor = 'c.mayor'");
    fixture.edit_package("qty > 0", "qty > 0 AND qty < 5");
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT sale, share, mayor, is_deleted FROM sales ORDER BY sale"),
        ["1|100|m|0", "2|50|NULL|0", "3|20|NULL|1"]
    );
    assert!(fixture.warehouse.try_query_rows("SELECT secret FROM sales").is_err());
    fixture.assert_verified();
}

fn a_date_that_is_put_back_is_no_longer_ahead(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE buyers (id int PRIMARY KEY, city int); INSERT INTO buyers VALUES (1, 1);
         CREATE TABLE sales (id int PRIMARY KEY, buyer int, at {time}); INSERT INTO sales VALUES (1, 1, '2099-01-01'), (2, 1, '2099-01-01')",
    );
    fixture.write_package(
        "[[table]]\nsource = 'buyers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         [[table]]\nsource = 'sales'\nselect = { id = 't.id' }\nlookup.sk = { dimension = 'buyers', on = ['buyer'], at = 'at' }",
    );
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    for change in ["UPDATE sales SET at = '2020-01-01' WHERE id = 1", "UPDATE buyers SET city = 2"] {
        fixture.run_load();
        fixture.source.execute(change);
    }
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT s.id, city FROM sales AS s JOIN buyers AS b ON b.sk = s.sk ORDER BY 1"),
        ["1|1", "2|2"]
    );
}

#[test]
fn a_dated_join_keeps_its_past_through_changes_to_the_parent() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite] {
        let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
        fixture.source.execute(
            "CREATE TABLE products (id int PRIMARY KEY, price int, size int); INSERT INTO products VALUES (1, 10, 7);
             CREATE TABLE sales (id int PRIMARY KEY, product int, at timestamptz); INSERT INTO sales VALUES (1, 1, '2020-01-01')",
        );
        fixture.write_package("[[table]]\nsource = 'sales'\njoin.p = { source = 'products', on = ['product'], at = 'at' }\n[table.select]\nid = 't.id'\nprice = 'p.price'");
        fixture.run_load();
        fixture.source.execute("UPDATE products SET price = 20");
        fixture.run_load();

        fixture.source.execute("ALTER TABLE products RENAME price TO cost");
        fixture.edit_package("'p.price'", "'p.cost'\nsize = 'p.size'");
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_value("SELECT price, size FROM sales"), "10|7");

        fixture.source.execute("ALTER TABLE products RENAME id TO product_id");
        fixture.expect_exit("run", 2, &["could no longer join it as it was", "reload --replace"]);
        assert_eq!(fixture.warehouse.query_value("SELECT price FROM sales"), "10");
        fixture.run_json("reload --replace sales");
        assert_eq!(fixture.warehouse.query_value("SELECT price FROM sales"), "20");
    }
}

#[test]
fn a_corrected_timezone_moves_facts_to_their_version() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE buyers (id int PRIMARY KEY, city int); INSERT INTO buyers VALUES (1, 1); CREATE TABLE sales (id int PRIMARY KEY, buyer int, at timestamp)");
    fixture.write_package(
        "[[table]]\nsource = 'buyers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         [[table]]\nsource = 'sales'\nlookup.sk = { dimension = 'buyers', on = ['buyer'], at = 'at' }",
    );
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    fixture.run_load();
    fixture.source.execute("UPDATE buyers SET city = 2; INSERT INTO sales VALUES (1, 1, now() + '1 hour')");
    for (zone, city) in [("UTC", "2"), ("Europe/Moscow", "1")] {
        fixture.edit_package("'UTC'", &format!("'{zone}'"));
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_value("SELECT city FROM sales JOIN buyers USING (sk)"), city);
    }
}
