//! Tables with a `query`, together with the other features of a package.

use serde_json::json;

use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, build_inserts, format_row_counts, generate_noise};
use crate::hot_keys::count_tuple_reads;

const SCHEMA: &str = "
    CREATE TABLE customers (id int PRIMARY KEY, city varchar(9));
    CREATE TABLE orders (id int PRIMARY KEY, customer int, amount int);
    INSERT INTO customers VALUES (1, 'oslo'), (2, 'rome');
    INSERT INTO orders VALUES (1, 1, 10), (2, 1, 20), (3, 2, 5)";

const CITY_TOTALS: &str =
    "SELECT city, sum(amount) AS total FROM orders o JOIN customers c ON c.id = o.customer GROUP BY city";

fn create_fixture(warehouse: DatabaseKind) -> TestFixture {
    let source = if warehouse == DatabaseKind::Sqlite { warehouse } else { DatabaseKind::Postgres };
    let fixture = TestFixture::new(source, warehouse);
    fixture.source.execute(SCHEMA);
    fixture
}

pub fn format_query_table(target: &str, sql: &str, settings: &str) -> String {
    format!("[[table]]\ntarget = '{target}'\nquery = \"\"\"\n{sql}\n\"\"\"\n{settings}\n")
}

#[test]
fn an_invalid_query_names_its_line_and_changes_nothing() {
    let fixture = create_fixture(DatabaseKind::Postgres);
    let other_table = format_query_table("other", "SELECT 1 AS id FROM ref('result')", "");
    // The query starts on line 10 of the package file.
    for (sql, settings, words) in [
        ("SELECT id,\nrandom() AS r FROM orders", "", &["nightload.toml:11", "`random` is volatile"][..]),
        ("SELECT id,\namuont FROM orders", "", &["nightload.toml:11", "amuont", "amount"]),
        ("SELECT city,\nid FROM orders JOIN customers ON customer = 1", "", &["nightload.toml:11", "ambiguous"]),
        ("SELECT id\nFROM ordres", "", &["nightload.toml:11", "did you mean", "orders"]),
        ("SELECT id\nFROM other", &other_table, &["nightload.toml:11", "ref('other')"]),
        ("SELECT id\nFROM ref('missing')", "", &["nightload.toml:11", "missing"]),
        ("SELECT id FROM ref('other')", &other_table, &["nightload.toml:", "result", "other"]),
        ("SELECT id, id FROM orders", "", &["nightload.toml:", "`id`"]),
        ("SELECT id FROM orders", "key = 'code'", &["nightload.toml:12", "code"]),
        ("SELECT id FROM orders", "where = 'id > 1'", &["nightload.toml:12", "beside a query"]),
        ("SELECT id, rank() OVER (ORDER BY amount) AS r FROM orders", "key = 'id'\nhistory = true", &["history"]),
        ("SELECT customer, amount FROM orders", "key = 'customer'", &["result", "key"]),
    ] {
        fixture.write_package(&format_query_table("result", sql, settings));
        fixture.expect_exit("run", 2, words);
        assert!(!fixture.warehouse.has_table("result"), "{sql}");
    }
}

#[test]
fn a_duplicate_key_stops_the_run_until_the_source_is_corrected() {
    let fixture = create_fixture(DatabaseKind::Sqlite);
    fixture.write_package(&format_query_table("result", "SELECT amount, customer FROM orders", "key = 'amount'"));
    fixture.run_load();
    fixture.source.execute("INSERT INTO orders VALUES (4, 2, 10), (5, 2, 7)");
    fixture.expect_exit("run", 2, &["result", "key"]);
    assert_eq!(fixture.warehouse.query_value("SELECT count(*) FROM result"), "3");
    fixture.source.execute("DELETE FROM orders WHERE id = 1");
    fixture.run_load();
    let rows = fixture.warehouse.query_rows("SELECT amount, customer FROM result ORDER BY amount");
    assert_eq!(rows, ["5|2", "7|2", "10|2", "20|1"]);
}

fn check_star_schema(warehouse: DatabaseKind) {
    let fixture = create_fixture(warehouse);
    let tables = [
        format_query_table(
            "dim_city",
            CITY_TOTALS,
            "kind = 'dimension'\nkey = 'city'\nsurrogate_key = 'sk'\nhistory = true",
        ),
        format_query_table(
            "fact",
            "SELECT o.id, c.city, o.amount FROM orders o JOIN customers c ON c.id = o.customer",
            "kind = 'fact'\nkey = 'id'\nlookup.city_sk = { dimension = 'dim_city', on = 'city', current = true }",
        ),
        format_query_table("summary", "SELECT count(*) AS order_count, max(amount) AS largest FROM ref('fact')", ""),
    ];
    fixture.write_package(&tables.concat());
    fixture.run_load();
    for change in [
        "UPDATE orders SET amount = 25 WHERE id = 2",
        "DELETE FROM orders WHERE id = 2",
        "UPDATE customers SET city = 'oslo' WHERE id = 2",
    ] {
        fixture.source.execute(change);
    }
    fixture.run_load();
    let query_rows = |sql: &str| fixture.warehouse.query_rows(sql);
    assert_eq!(
        query_rows("SELECT city, total, is_deleted FROM dim_city ORDER BY city, valid_from"),
        ["oslo|30|0", "oslo|35|0", "oslo|10|0", "oslo|15|0", "rome|5|0", "rome|5|1"]
    );
    assert_eq!(
        query_rows(
            "SELECT f.id, f.amount, f.is_deleted, d.total FROM fact f JOIN dim_city d ON d.sk = f.city_sk ORDER BY f.id"
        ),
        ["1|10|0|15", "2|25|1|15", "3|5|0|15"]
    );
    assert_eq!(query_rows("SELECT order_count, largest FROM summary"), ["2|10"]);
    fixture.assert_verified();
}

#[test]
fn history_lookups_and_soft_deletes_in_postgres() {
    check_star_schema(DatabaseKind::Postgres);
}

#[test]
fn history_lookups_and_soft_deletes_in_sqlite() {
    check_star_schema(DatabaseKind::Sqlite);
}

#[test]
fn history_lookups_and_soft_deletes_in_sqlserver() {
    check_star_schema(DatabaseKind::SqlServer);
}

#[test]
fn edits_and_damage_are_reconciled() {
    for warehouse in [DatabaseKind::Sqlite, DatabaseKind::Postgres] {
        let fixture = create_fixture(warehouse);
        let overall = format_query_table("overall", "SELECT sum(total) AS total FROM ref('totals')", "");
        fixture.write_package(&(format_query_table("totals", CITY_TOTALS, "") + &overall));
        let assert_totals = |expected: &[&str], overall: &str| {
            assert_eq!(fixture.warehouse.query_rows("SELECT city, total FROM totals ORDER BY city"), expected);
            assert_eq!(fixture.warehouse.query_value("SELECT total FROM overall"), overall);
        };
        fixture.run_load();

        fixture.source.execute("INSERT INTO orders VALUES (4, 2, 100)");
        fixture.edit_package("GROUP BY city", "WHERE amount > 5 GROUP BY city");
        fixture.run_load();
        assert_totals(&["oslo|30", "rome|100"], "130");

        fixture.warehouse.execute("UPDATE totals SET total = 0 WHERE city = 'oslo'");
        fixture.expect_exit("verify", 4, &["totals: different"]);
        assert!(format_row_counts(&fixture.run_json("reload totals")).contains(&"totals 0 1 0".to_owned()));
        fixture.warehouse.execute("DELETE FROM totals WHERE city = 'rome'");
        fixture.expect_exit("verify --repair", 0, &["totals: missing"]);

        fixture.source.execute("ALTER TABLE orders ADD note int");
        fixture.source.execute("UPDATE orders SET amount = amount + 1");
        fixture.run_load();
        assert_totals(&["oslo|32", "rome|107"], "139");
        fixture.run_json("reload --replace totals");
        fixture.source.execute("DELETE FROM orders WHERE customer = 2");
        fixture.run_load();
        assert_totals(&["oslo|32"], "32");
        fixture.assert_verified();
    }
}

#[test]
fn sums_do_not_drift() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TABLE readings (id int PRIMARY KEY, exact numeric, approximate float8);
         INSERT INTO readings VALUES (1, 0.10, 0.1), (2, 0.25, 0.25)",
    );
    let sql = "SELECT id / 10 AS bucket, sum(exact) AS exact_sum, avg(exact) AS exact_average FROM readings GROUP BY 1";
    let float_sql = "SELECT id / 10 AS bucket, sum(approximate) AS float_sum FROM readings GROUP BY 1";
    fixture.write_package(&(format_query_table("exact", sql, "") + &format_query_table("floats", float_sql, "")));
    for change in [
        "INSERT INTO readings VALUES (3, 1.00001, 1e30)",
        "UPDATE readings SET exact = 'NaN', approximate = 'NaN' WHERE id = 3",
        "DELETE FROM readings WHERE id = 3",
    ] {
        fixture.source.execute(change);
        fixture.run_load();
        let query_rows = |sql: &str| fixture.warehouse.query_rows(sql);
        let by_value = |rows: &str| format!("SELECT trim_scale(exact_sum), trim_scale(exact_average) FROM {rows} r");
        assert_eq!(query_rows(&by_value("exact")), fixture.source.query_rows(&by_value(&format!("({sql})"))));
        assert_eq!(query_rows("SELECT bucket, float_sum FROM floats"), fixture.source.query_rows(float_sql));
    }
    assert_eq!(fixture.warehouse.query_value("SELECT exact_sum FROM exact"), "0.35");
}

#[test]
fn floats_in_a_sqlite_integer_column_do_not_drift() {
    let fixture = create_fixture(DatabaseKind::Sqlite);
    let sql = "SELECT customer, sum(amount) AS total, avg(amount) AS average FROM orders GROUP BY customer";
    fixture.write_package(&format_query_table("totals", sql, ""));
    for change in [
        "INSERT INTO orders VALUES (4, 1, 0.1), (5, 2, -2.75)",
        "INSERT INTO orders VALUES (6, 1, 1.5e20), (7, 2, 'many')",
        "DELETE FROM orders WHERE id = 6",
        "DELETE FROM orders WHERE id > 3",
    ] {
        fixture.source.execute(change);
        fixture.run_load();
        let select_exactly = |rows: &str| format!("SELECT quote(total), quote(average) FROM {rows} ORDER BY customer");
        let expected = fixture.source.query_rows(&select_exactly(&format!("({sql})")));
        assert_eq!(fixture.warehouse.query_rows(&select_exactly("totals")), expected, "{change}");
    }
}

#[test]
fn an_integer_and_an_equal_float_are_two_rows_of_a_multiset_but_one_group() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, price); INSERT INTO items VALUES (1, 5.0)");
    let groups = format_query_table("groups", "SELECT price, count(*) AS total FROM items GROUP BY price", "");
    fixture
        .write_package(&(format_query_table("prices", "SELECT coalesce(price, 5) AS price FROM items", "") + &groups));
    for change in ["SELECT 1", "INSERT INTO items VALUES (2, 5)", "DELETE FROM items WHERE id = 1"] {
        fixture.source.execute(change);
        fixture.run_load();
        fixture.assert_verified();
    }
    assert_eq!(fixture.warehouse.query_rows("SELECT typeof(price) FROM prices"), ["integer"]);
}

#[test]
fn a_text_that_exceeds_an_index_entry_can_be_grouped_and_sorted() {
    let fixture = TestFixture::postgres();
    fixture
        .source
        .execute("CREATE TABLE notes (id int PRIMARY KEY, body text); INSERT INTO notes VALUES (1, 'b'), (2, NULL)");
    let queries = [
        "SELECT body, count(*) AS n FROM notes GROUP BY body",
        "SELECT body, max(id) AS n FROM notes GROUP BY body",
        "SELECT body, id AS n FROM notes ORDER BY body, id LIMIT 2 OFFSET 1",
    ];
    let tables = queries.iter().enumerate().map(|(index, sql)| format_query_table(&format!("q{index}"), sql, ""));
    fixture.write_package(&tables.collect::<String>());
    let text = generate_noise(1, 12_000);
    for change in [
        format!("INSERT INTO notes VALUES (3, 'a\\{text}'), (4, 'a\\{text}'), (5, 'a\\{text}x')"),
        "UPDATE notes SET body = 'c' || body WHERE id = 3; DELETE FROM notes WHERE id = 5".to_owned(),
    ] {
        fixture.source.execute(&change);
        fixture.run_load();
        for (index, sql) in queries.iter().enumerate() {
            let select_digests = |rows: String| format!("SELECT md5(body), n FROM {rows} q ORDER BY 1, 2");
            let expected = fixture.source.query_rows(&select_digests(format!("({sql})")));
            assert_eq!(fixture.warehouse.query_rows(&select_digests(format!("q{index}"))), expected, "{sql}");
        }
    }
}

#[test]
fn a_table_that_is_not_evaluated_per_commit_still_has_each_commit() {
    let fixture = create_fixture(DatabaseKind::Postgres);
    fixture.source.execute("CREATE TABLE visits (city text); ALTER TABLE visits REPLICA IDENTITY FULL");
    let tables = [
        "[[table]]\nsource = 'customers'\nsurrogate_key = 'sk'\n".to_owned(),
        format_query_table("ranks", "SELECT id, rank() OVER (ORDER BY amount) AS n FROM orders", "deletes = 'soft'"),
        format_query_table(
            "largest",
            "SELECT 1 AS id, amount FROM orders ORDER BY 2 DESC LIMIT 1",
            "key = 'id'\nhistory = true",
        ),
        format_query_table("visited", "SELECT city, count(*) AS n FROM visits GROUP BY city", "history = true"),
        format_query_table("members", "SELECT id, city, sk AS member FROM ref('customers')", "history = true"),
    ];
    fixture.write_package(&tables.concat());
    fixture.run_load();
    for change in [
        "INSERT INTO orders VALUES (4, 1, 50); INSERT INTO visits VALUES ('oslo')",
        "UPDATE orders SET amount = 7 WHERE id = 4; INSERT INTO visits VALUES ('oslo')",
        "UPDATE customers SET city = 'bern' WHERE id = 1",
        "DELETE FROM orders WHERE id = 4; UPDATE customers SET city = 'riga' WHERE id = 1",
    ] {
        fixture.source.execute(change);
    }
    fixture.run_load();
    let query_rows = |sql: &str| fixture.warehouse.query_rows(sql);
    assert_eq!(query_rows("SELECT id, n FROM ranks WHERE is_deleted"), ["4|2"]);
    assert_eq!(query_rows("SELECT amount FROM largest ORDER BY valid_from"), ["20", "50", "20"]);
    assert_eq!(query_rows("SELECT n FROM visited ORDER BY valid_from"), ["1", "2"]);
    assert_eq!(query_rows("SELECT city FROM members WHERE id = 1 ORDER BY valid_from"), ["oslo", "bern", "riga"]);

    for amount in [60, 70] {
        fixture.source.execute(&format!("UPDATE orders SET amount = {amount} WHERE id = 1"));
    }
    fixture.edit_package("ORDER BY 2 DESC", "WHERE amount > 0 ORDER BY 2 DESC");
    fixture.run_load();
    assert_eq!(query_rows("SELECT amount FROM largest ORDER BY valid_from"), ["20", "50", "20", "60", "70"]);
    fixture.assert_verified();
}

fn check_plain_copies_as_inputs(fixture: TestFixture) {
    fixture.source.execute(SCHEMA);
    let largest = "SELECT customer, max(amount) AS total FROM orders GROUP BY customer";
    let joined = "SELECT a.id, a.amount AS total FROM orders a JOIN orders b ON b.customer = a.customer AND b.id = 1
        JOIN (SELECT customer, sum(amount) AS total FROM orders GROUP BY customer) t ON t.customer = a.customer AND t.total > 30";
    let queries = [("city", CITY_TOTALS), ("customer", largest), ("id", joined)];
    let tables = queries.map(|(key, sql)| format_query_table(&format!("by_{key}"), sql, "")).concat();
    fixture.write_package(&format!(
        "[[table]]\nsource = 'customers'\ndeletes = 'soft'\n[[table]]\nsource = 'orders'\n{tables}"
    ));
    let new_orders = build_inserts("orders", 100..1200, |id| format!("{id}, {}, 1", id % 40));
    for change in [
        "UPDATE orders SET amount = 11 WHERE id = 1".to_owned(),
        format!("{new_orders} UPDATE customers SET city = 'bern' WHERE id = 1; UPDATE orders SET customer = 2 WHERE id = 2"),
        "DELETE FROM customers WHERE id = 2; INSERT INTO customers VALUES (3, 'bern'); DELETE FROM orders WHERE id > 150".to_owned(),
        "INSERT INTO customers VALUES (2, NULL); UPDATE orders SET id = 9, amount = 40 WHERE id = 3".to_owned(),
    ] {
        fixture.source.execute(&change);
        fixture.run_load();
        for (key, sql) in queries {
            let mut actual = fixture.warehouse.query_rows(&format!("SELECT {key}, total FROM by_{key}"));
            let mut expected = fixture.source.query_rows(sql);
            actual.sort();
            expected.sort();
            assert_eq!(actual, expected, "{sql}");
        }
    }
    let statements = fixture.run_command("explain --sql").expect_exit(0, &[]).stdout;
    assert!(!statements.contains("nightload_mirror_"), "{statements}");

    // A replica of `orders` takes the place of its copy.
    fixture.edit_package("source = 'orders'", "source = 'orders'\ndeletes = 'ignore'");
    fixture.run_load();
    fixture.source.execute(&build_inserts("orders", 2000..3100, |id| format!("{id}, {}, 1", id % 40)));
    fixture.source.execute("UPDATE customers SET city = 'riga' WHERE id = 1");
    fixture.run_load();
    let total = fixture.warehouse.query_value("SELECT total FROM by_city WHERE city = 'riga'");
    assert_eq!(total, fixture.source.query_value("SELECT sum(amount) FROM orders WHERE customer = 1"));
    fixture.assert_verified();
}

#[test]
fn plain_copies_serve_as_inputs_in_postgres() {
    check_plain_copies_as_inputs(TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Postgres));
}

#[test]
fn plain_copies_serve_as_inputs_in_sqlite() {
    check_plain_copies_as_inputs(TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
}

#[test]
fn plain_copies_serve_as_inputs_in_sqlserver() {
    check_plain_copies_as_inputs(TestFixture::new(DatabaseKind::SqlServer, DatabaseKind::SqlServer));
}

/// Parents and children get ranges of new keys in one batch. Some of those rows are orphans, or change again.
#[test]
fn a_copy_with_a_trigger_does_not_serve_as_an_input() {
    let triggers = [
        (
            DatabaseKind::Postgres,
            "CREATE FUNCTION clear_amount() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.amount := 0; RETURN new; END';
             CREATE TRIGGER clear_amount BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION clear_amount()",
        ),
        (
            DatabaseKind::Sqlite,
            "CREATE TRIGGER clear_amount AFTER UPDATE ON orders BEGIN UPDATE orders SET amount = 0 WHERE id = new.id; END",
        ),
    ];
    for (warehouse, trigger) in triggers {
        let fixture = create_fixture(warehouse);
        fixture
            .write_package(&format!("[[table]]\nsource = 'orders'\n{}", format_query_table("totals", CITY_TOTALS, "")));
        fixture.run_load();
        fixture.warehouse.execute(trigger);
        for _ in 0..2 {
            fixture.source.execute("UPDATE orders SET amount = amount + 1");
            fixture.run_load();
        }
        assert_eq!(fixture.warehouse.query_rows("SELECT city, total FROM totals ORDER BY 1"), ["oslo|34", "rome|7"]);
    }
}

fn check_inserted_ranges(database: DatabaseKind) {
    let fixture = TestFixture::new(database, database);
    fixture.source.execute(SCHEMA);
    fixture.source.execute("CREATE TABLE lines (id int PRIMARY KEY, order_id int, quantity int)");
    fixture.source.execute("INSERT INTO lines VALUES (1, 1, 1), (2, 150, 2), (3, 151, 3)");
    let joins = "FROM lines l JOIN orders o ON o.id = l.order_id JOIN customers c ON c.id = o.customer";
    let queries = [
        ("city", format!("SELECT city, sum(quantity * amount) AS total {joins} GROUP BY city")),
        ("id", format!("SELECT l.id, quantity + amount AS total {joins}")),
        ("line_count", format!("SELECT count(*) AS line_count, sum(quantity) AS total {joins}")),
    ];
    let tables = queries.iter().map(|(key, sql)| format_query_table(&format!("by_{key}"), sql, ""));
    let copies =
        ["customers", "orders", "lines"].map(|name| format!("[[table]]\nsource = '{name}'\ndeletes = 'soft'\n"));
    fixture.write_package(&copies.into_iter().chain(tables).collect::<String>());
    fixture.run_load();

    fixture.source.execute(&build_inserts("orders", 50..1100, |id| format!("{}, {}, {id}", id * 2, id % 3)));
    fixture.source.execute(&build_inserts("lines", 10..1100, |id| format!("{id}, {}, {id}", id - 10)));
    fixture.source.execute(
        "DELETE FROM orders WHERE id = 200; DELETE FROM lines WHERE id = 310; UPDATE lines SET order_id = NULL WHERE id = 510;
         UPDATE lines SET order_id = 400 WHERE id = 1; UPDATE orders SET amount = 7 WHERE id IN (2, 600);
         UPDATE customers SET city = 'bern' WHERE id = 1",
    );
    fixture.run_load();
    for (key, sql) in &queries {
        let expected = fixture.source.query_rows(&format!("{sql} ORDER BY 1"));
        assert_eq!(fixture.warehouse.query_rows(&format!("SELECT {key}, total FROM by_{key} ORDER BY 1")), expected);
    }
}

#[test]
fn ranges_of_new_keys_are_joined_once() {
    [DatabaseKind::Postgres, DatabaseKind::Sqlite].into_iter().for_each(check_inserted_ranges);
}

#[test]
fn a_small_batch_reads_no_whole_table() {
    const CUSTOMER_COUNT: u64 = 5000;
    let fixture = create_fixture(DatabaseKind::Postgres);
    fixture.source.execute(&format!(
        "INSERT INTO customers SELECT n, 'c' || n % 3 FROM generate_series(3, {CUSTOMER_COUNT}) n;
         INSERT INTO orders SELECT n, n / 2, n % 100 FROM generate_series(4, 2 * {CUSTOMER_COUNT}) n"
    ));
    let queries = [
        CITY_TOTALS,
        "SELECT c.id, o.amount FROM customers c FULL JOIN orders o ON o.customer = c.id AND o.amount > 10",
        "SELECT id FROM customers c WHERE NOT EXISTS (SELECT 1 FROM orders WHERE customer = c.id AND amount > 50)",
        "SELECT customer, max(amount) AS largest FROM orders GROUP BY customer",
        "SELECT id FROM customers EXCEPT SELECT customer FROM orders WHERE amount > 50",
        "SELECT id, rank() OVER (PARTITION BY customer ORDER BY amount) AS position FROM orders",
        "SELECT id, amount FROM orders WHERE amount < 90 ORDER BY amount DESC LIMIT 10",
        "SELECT city || id AS label FROM customers ORDER BY 1 LIMIT 10 OFFSET 5",
    ];
    let tables = queries.iter().enumerate().map(|(index, sql)| format_query_table(&format!("q{index}"), sql, ""));
    fixture.write_package(&tables.collect::<String>());
    fixture.run_load();
    fixture.source.execute(
        "UPDATE orders SET amount = 99 WHERE id = 100; DELETE FROM orders WHERE customer = 75;
         UPDATE customers SET city = 'c0' WHERE id = 7; INSERT INTO orders VALUES (0, NULL, 1)",
    );
    let initial_count = count_tuple_reads(&fixture);
    fixture.run_load();
    let read_count = count_tuple_reads(&fixture) - initial_count;
    assert!(read_count < CUSTOMER_COUNT / 2, "{read_count} rows were read");
}

#[test]
fn explain_describes_every_table_before_the_first_load() {
    let fixture = create_fixture(DatabaseKind::Sqlite);
    let sql = format!("\u{feff}-- Totals\r{}\r\nORDER BY 2;\r\n", CITY_TOTALS.replace("city", "City"));
    std::fs::write(fixture.directory.path().join("totals.sql"), sql).unwrap();
    fixture.write_package(&format!(
        "[[table]]\nsource = 'customers'\n[[table]]\nsource = 'orders'\nwhere = 'amount > 5'\n\
         [[table]]\nquery_file = 'totals.sql'\n{}",
        format_query_table("top_city", "SELECT city FROM ref('totals') ORDER BY total DESC LIMIT 1", "")
    ));
    let explanation = fixture.run_json("explain");
    let describe_table = |name: &str| {
        let table = explanation["tables"].as_array().unwrap().iter().find(|table| table["target"] == name).unwrap();
        assert_ne!(table["reason"], "");
        json!([table["maintenance"], table["inputs"]])
    };
    assert_eq!(describe_table("customers"), json!(["incremental", ["main.customers"]]));
    assert_eq!(describe_table("orders"), json!(["incremental", ["main.orders"]]));
    assert_eq!(describe_table("totals"), json!(["incremental", ["main.customers", "main.orders"]]));
    assert_eq!(describe_table("top_city"), json!(["incremental", ["totals"]]));
    fixture.expect_exit("explain --sql customers", 0, &["key: id", "INSERT INTO `customers`"]);
    fixture.expect_exit(
        "explain --sql",
        0,
        &["INSERT INTO `orders`", "INSERT INTO `totals`", "INSERT INTO `top_city`"],
    );
    assert_eq!(fixture.run_json("explain top_city")["tables"].as_array().unwrap().len(), 1);
    fixture.expect_exit("explain total", 2, &["did you mean `totals`"]);
    assert!(!fixture.warehouse.has_table("totals"));

    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT city FROM top_city"), ["oslo"]);
}
