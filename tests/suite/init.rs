//! The options of `init`, and the model that it proposes for orders and their lines.

use crate::fixture::TestFixture;

#[test]
fn init_joins_lines_to_their_header_and_adds_schemas_later() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE SCHEMA crm; CREATE SCHEMA sales;
         CREATE TABLE crm.customers (id int PRIMARY KEY, name text, password_hash text);
         CREATE TABLE crm.cards (card_number text PRIMARY KEY);
         CREATE TABLE sales.orders (id int PRIMARY KEY, customer_id int REFERENCES crm.customers, placed_on date);
         CREATE TABLE sales.order_lines (order_id int REFERENCES sales.orders, line int, quantity int, PRIMARY KEY (order_id, line));
         INSERT INTO crm.customers VALUES (1, 'Ann', 'hush'), (2, 'Bob', 'hush'); INSERT INTO crm.cards VALUES ('4111');
         INSERT INTO sales.orders VALUES (1, 1, '2020-03-04'); INSERT INTO sales.order_lines VALUES (1, 1, 5)",
    );
    let init = format!("init --source {} --warehouse {}", fixture.source.url, fixture.warehouse.url);
    let read_file = |name: &str| std::fs::read_to_string(fixture.directory.path().join(name)).unwrap();
    fixture.expect_exit(&format!("{init} --schema sails"), 2, &["--schema", "did you mean `sales`"]);
    fixture.expect_exit(&format!("{init} --copy -c copy.toml"), 0, &["3 tables"]);
    let copies = read_file("copy.toml");
    assert!(!copies.contains("kind") && copies.contains(r#"exclude = ["password_hash"]"#), "{copies}");

    fixture.expect_exit(&format!("{init} --schema CRM"), 0, &["1 tables"]);
    fixture.edit_package("# history", "history");
    fixture.edit_package("\n", "\r\n");
    let edited_text = read_file("nightload.toml");
    fixture.expect_exit("init --add", 0, &["Added 2 tables"]);
    fixture.expect_exit("init --add", 0, &["no table to add"]);
    let added_text = read_file("nightload.toml").strip_prefix(&edited_text).unwrap().to_owned();
    assert!(!added_text.replace("\r\n", "").contains('\n') && added_text.contains(r#"at = "header.placed_on""#));

    fixture.run_load();
    fixture.source.execute("UPDATE sales.orders SET customer_id = 2");
    fixture.run_load();
    fixture.assert_verified();
    let star = "SELECT c.name, placed_on, quantity FROM fact_order_lines
                JOIN dim_customers c ON c.customers_sk = customer_sk";
    assert_eq!(fixture.warehouse.query_rows(star), ["Bob|2020-03-04|5"]);
    let indexes =
        "SELECT COUNT(*) FROM pg_indexes WHERE tablename = 'fact_order_lines' AND indexdef LIKE '%(customer_sk)'";
    assert_eq!(fixture.warehouse.query_value(indexes), "1");
    assert!(!fixture.warehouse.query_value("SELECT to_json(c) FROM dim_customers c").contains("hush"));
    assert!(!fixture.warehouse.has_table("cards"));
}
