//! Conformance: surrogate keys, history, lookups, existing tables and hooks.

mod untracked_columns;

use nightload_core::model::DateTimeValue;

use crate::copies::load_items_table;
use crate::fixture::{TestFixture, build_inserts, format_row_counts};

conformance!(core: facts_find_their_version_and_late_rows_fill_inferred_members);
conformance!(
    history_has_a_version_for_each_commit,
    many_facts_with_a_few_late_dimension_rows,
    a_dimension_can_look_itself_up,
    reload_keeps_keys_history_and_flagged_rows,
);
conformance!(
    in_place: existing_tables_are_adopted_with_their_conventions,
    a_table_that_does_not_fit_is_refused,
    steps_see_each_change_and_a_failing_one_rolls_back,
);

/// With scenario 19.
fn history_has_a_version_for_each_commit(fixture: TestFixture) {
    load_items_table(&fixture, "kind = 'dimension'\nsurrogate_key = 'sk'\nhistory = ['name']");
    for change in ["SET qty = 11", "SET name = 'One'", "SET name = NULL", "SET qty = 12", "SET name = NULL"] {
        fixture.source.execute(&format!("UPDATE items {change} WHERE id = 1"));
    }
    fixture.source.execute("DELETE FROM items WHERE id = 2");
    fixture.run_load();
    fixture.source.execute("INSERT INTO items VALUES (2, 'two', 20)");
    fixture.run_load();
    assert_eq!(
        fixture
            .warehouse
            .query_rows("SELECT id, name, qty, is_deleted, is_current FROM items WHERE id < 3 ORDER BY id, valid_from"),
        ["1|one|11|0|0", "1|One|11|0|0", "1|NULL|12|0|1", "2|two|20|0|0", "2|two|20|1|0", "2|two|20|0|1"]
    );
    let starts = fixture.warehouse.query_rows("SELECT valid_from FROM items WHERE id = 1 ORDER BY sk");
    assert_eq!(starts[0], "1900-01-01 00:00:00");
    assert_eq!(
        fixture.warehouse.query_rows("SELECT valid_to FROM items WHERE id = 1 ORDER BY sk"),
        [&starts[1], &starts[2], "NULL"]
    );
}

fn facts_find_their_version_and_late_rows_fill_inferred_members(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, segment varchar(9)); INSERT INTO customers VALUES (1, 'retail');
         CREATE TABLE orders (id int PRIMARY KEY, customer int, at {time});
         INSERT INTO orders VALUES (1, 1, '2020-01-01'), (2, 1, '2099-01-01'), (3, 1, NULL), (4, NULL, NULL), (5, 2, '2020-01-01')",
    );
    fixture.write_package(
        "[[table]]\nsource = 'orders'\nkind = 'fact'\nlookup.then_sk = { dimension = 'customers', on = ['customer'], at = 'at' }\n\
         lookup.now_sk = { dimension = 'customers', on = ['customer'], current = true, if_null = -1 }\n\
         [[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true",
    );
    fixture.edit_package("[warehouse]", "timezone = 'Europe/Berlin'\n[warehouse]");
    let seen = || {
        fixture.warehouse.query_rows(
            "SELECT o.id, a.segment, b.segment, a.is_inferred FROM orders o
             LEFT JOIN customers a ON a.sk = o.then_sk LEFT JOIN customers b ON b.sk = o.now_sk ORDER BY o.id",
        )
    };
    fixture.run_load();
    assert_eq!(
        seen(),
        ["1|retail|retail|0", "2|retail|retail|0", "3|retail|retail|0", "4|NULL|NULL|NULL", "5|NULL|NULL|1"]
    );
    assert_eq!(fixture.warehouse.query_value("SELECT then_sk, now_sk FROM orders WHERE id = 4"), "NULL|-1");
    let inferred_member = fixture.warehouse.query_value("SELECT sk FROM customers WHERE id = 2");

    fixture
        .source
        .execute("UPDATE customers SET segment = 'trade' WHERE id = 1; INSERT INTO customers VALUES (2, 'late')");
    // By Berlin's clocks, half an hour from now in UTC is already past.
    fixture.source.execute(&format!(
        "INSERT INTO orders VALUES (6, 1, '{}')",
        DateTimeValue::now().floor(0).plus_micros(1_800_000_000)
    ));
    fixture.run_load();
    assert_eq!(
        seen(),
        [
            "1|retail|trade|0",
            "2|trade|trade|0",
            "3|retail|trade|0",
            "4|NULL|NULL|NULL",
            "5|late|late|0",
            "6|retail|trade|0"
        ]
    );
    assert_eq!(fixture.warehouse.query_value("SELECT sk FROM customers WHERE id = 2"), inferred_member);

    fixture.warehouse.execute("UPDATE orders SET then_sk = now_sk WHERE id = 1");
    fixture.expect_exit("verify", 4, &["different (id=1)"]);
    fixture.run_json("verify --repair");
    assert_eq!(seen()[0], "1|retail|trade|0");
}

fn many_facts_with_a_few_late_dimension_rows(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY); INSERT INTO customers VALUES (1);
         CREATE TABLE orders (id int PRIMARY KEY, customer int); INSERT INTO orders VALUES (1, 1), (2, 1), (3, 1)",
    );
    fixture.write_package(
        "[[table]]\nsource = 'orders'\nkind = 'fact'\nlookup.sk = { dimension = 'customers', on = ['customer'] }\n\
         [[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'",
    );
    fixture.run_load();
    fixture.source.execute("DELETE FROM orders WHERE id = 3");
    fixture.run_load();
    fixture.source.execute(&format!(
        "{{begin}}; UPDATE orders SET customer = 7 WHERE id = 2; INSERT INTO orders VALUES (3, 8), (4, 9), (5, NULL); {} COMMIT",
        build_inserts("orders", 10..1010, |id| format!("{id}, 1"))
    ));
    assert_eq!(fixture.run_load()[0], "orders 1003 1 0");
    let by_customer = "SELECT c.id, COUNT(*) FROM orders o JOIN customers c ON c.sk = o.sk GROUP BY c.id ORDER BY c.id";
    assert_eq!(fixture.warehouse.query_rows(by_customer), ["1|1001", "7|1", "8|1", "9|1"]);
    fixture.assert_verified();
}

fn a_dimension_can_look_itself_up(fixture: TestFixture) {
    fixture.source.execute("CREATE TABLE staff (id int PRIMARY KEY, name varchar(9), boss int); INSERT INTO staff VALUES (1, 'ann', 2), (2, 'bob', NULL)");
    fixture.write_package(
        "[[table]]\nsource = 'staff'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\nexclude = ['boss']\n\
         lookup.boss_sk = { dimension = 'staff', on = ['boss'], current = true }",
    );
    fixture.run_load();
    fixture
        .source
        .execute("INSERT INTO staff VALUES (3, 'cy', 4), (4, 'di', 2); UPDATE staff SET name = 'rob' WHERE id = 2");
    fixture.run_load();
    let bosses = "SELECT e.name, b.name, e.is_inferred FROM staff e LEFT JOIN staff b ON b.sk = e.boss_sk WHERE e.is_current = {true} ORDER BY e.id";
    assert_eq!(fixture.warehouse.query_rows(bosses), ["ann|rob|0", "rob|NULL|0", "cy|di|0", "di|rob|0"]);
    fixture.assert_verified();
}

fn reload_keeps_keys_history_and_flagged_rows(fixture: TestFixture) {
    load_items_table(&fixture, "kind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true");
    let all = || fixture.warehouse.query_rows("SELECT sk, id, qty, is_deleted, valid_from FROM items ORDER BY sk");
    fixture.source.execute("UPDATE items SET qty = 11 WHERE id = 1; DELETE FROM items WHERE id = 2");
    fixture.run_load();
    let before = all();
    assert_eq!((format_row_counts(&fixture.run_json("reload")), all()), (vec!["items 0 0 0".into()], before.clone()));

    fixture.source.execute("UPDATE items SET qty = 12 WHERE id = 1");
    fixture.source.execute("UPDATE items SET qty = 13 WHERE id = 1");
    fixture.run_json("reload items");
    assert_eq!(all()[..5], before);
    assert_eq!(
        fixture.warehouse.query_rows("SELECT qty FROM items WHERE id = 1 ORDER BY valid_from"),
        ["10", "11", "12", "13"]
    );
    fixture.run_json("reload --replace");
    assert_eq!(fixture.warehouse.query_rows("SELECT id, qty FROM items ORDER BY id"), ["1|13", "3|NULL"]);
    fixture.expect_exit("reload itme", 2, &["did you mean `items`"]);
}

fn existing_tables_are_adopted_with_their_conventions(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, name varchar(20)); INSERT INTO customers VALUES (1, 'ann'), (2, 'bob');
         CREATE TABLE orders (id int PRIMARY KEY, customer int, at {time}); INSERT INTO orders VALUES (1, 1, '2001-01-01'), (2, 7, '2020-01-01')",
    );
    fixture.warehouse.execute(
        r#"CREATE TABLE "DimCustomer" ("Key" {identity}, "Id" int NOT NULL, "Name" varchar(50) NOT NULL, "From" {time} NOT NULL, "To" {time} NOT NULL,
               "Note" varchar(9) NOT NULL DEFAULT 'kept', "Lineage" int NOT NULL);
           INSERT INTO "DimCustomer" ("Id", "Name", "From", "To", "Lineage") VALUES (0, 'unknown', '2013-01-01', '9999-12-31', 0),
               (1, 'anna', '2013-01-01', '2015-01-01', 0), (1, 'ann', '2015-01-01', '9999-12-31 23:59:59', 0), (9, 'gone', '2013-01-01', '9999-12-31', 0);
           CREATE TABLE orders (sk int PRIMARY KEY, id int NOT NULL, customer int, at {time}, customer_key int REFERENCES "DimCustomer" ("Key"));
           INSERT INTO orders VALUES (40, 1, 1, '2001-01-01', NULL)"#,
    );
    fixture.write_package(
        "[[table]]\nsource = 'orders'\nsurrogate_key = 'sk'\nlookup.customer_key = { dimension = 'dimcustomer', on = ['customer'], at = 'at' }\n\
         [[table]]\nsource = 'customers'\ntarget = 'dimcustomer'\nkind = 'dimension'\nsurrogate_key = 'Key'\nhistory = true\nopen_until = 9999-12-31\n\
         columns = { valid_from = 'From', valid_to = 'To', is_current = false, deleted_at = false, run_id = 'Lineage' }",
    );
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    fixture.expect_exit("run", 2, &["2 rows that the source lacks", "`keep`"]);
    assert_eq!(fixture.warehouse.query_value(r#"SELECT COUNT(*) FROM "DimCustomer""#), "4");

    fixture.edit_package("history = true", "history = true\nkeep = 'id = 0'");
    fixture.run_load();
    fixture.source.execute("UPDATE customers SET name = 'anne' WHERE id = 1; INSERT INTO customers VALUES (0, 'zero'); DELETE FROM orders WHERE id = 2");
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows(r#"SELECT "Id", "Name", "Note", "Lineage", is_deleted, CASE WHEN "To" > '9000-01-01' THEN 1 ELSE 0 END FROM "DimCustomer" ORDER BY "Id", "From""#),
        ["0|unknown|kept|0|0|1", "1|anna|kept|0|0|0", "1|ann|kept|0|0|0", "1|anne|kept|3|0|1", "2|bob|kept|2|0|1", "7||kept|2|0|1", "9|gone|kept|0|0|0", "9|gone|kept|2|1|1"]
    );
    assert_eq!(fixture.warehouse.query_rows("SELECT sk, id, customer_key FROM orders"), ["40|1|2"]);
    fixture.assert_verified();

    fixture.edit_package("name = 'shop'", "name = 'other'");
    fixture.expect_exit("run", 2, &["loaded by the package `shop`"]);
}

fn a_table_that_does_not_fit_is_refused(fixture: TestFixture) {
    fixture
        .source
        .execute("CREATE TABLE items (id int PRIMARY KEY, name varchar(40)); INSERT INTO items VALUES (1, 'one')");
    fixture.write_copy_package(&["items"]);
    for (table, word) in [
        ("(id int, title {text})", "no column `name`"),
        ("(id int, name int)", "cannot hold"),
        ("(id int, name {text}, extra int NOT NULL)", "`extra` is NOT NULL"),
        ("(id int, name {text}); INSERT INTO items VALUES (1, 'a'), (1, 'b')", "more than one current row"),
    ] {
        fixture.warehouse.execute(&format!("CREATE TABLE items {table}"));
        fixture.expect_exit("run", 2, &[word]);
        fixture.warehouse.execute("DROP TABLE items");
    }
}

fn steps_see_each_change_and_a_failing_one_rolls_back(fixture: TestFixture) {
    fixture
        .warehouse
        .execute("CREATE TABLE seen (op varchar(1), id int, name varchar(40), was int, qty int CHECK (qty < 100))");
    load_items_table(
        &fixture,
        "deletes = 'soft'\nbefore = 'INSERT INTO seen (op, id, name, was) SELECT c._op, c.id, c.name, t.qty FROM {changes} c LEFT JOIN {target} t ON t.id = c.id'\n\
         after = ['UPDATE seen SET qty = (SELECT qty FROM {target} t WHERE t.id = seen.id)']",
    );
    let seen = || fixture.warehouse.query_rows("SELECT op, id, name, was, qty FROM seen ORDER BY id");
    assert_eq!(seen(), ["I|1|one|NULL|10", "I|2|two|NULL|20", "I|3|three|NULL|NULL"]);
    fixture.warehouse.execute("DELETE FROM seen");
    fixture.source.execute("UPDATE items SET qty = 500 WHERE id = 1; DELETE FROM items WHERE id = 2; INSERT INTO items VALUES (4, 'brief', 0); DELETE FROM items WHERE id = 4");
    fixture.expect_exit("run", 2, &["step failed"]);
    assert_eq!((seen().len(), fixture.warehouse.query_value("SELECT qty FROM items WHERE id = 1")), (0, "10".into()));

    fixture.source.execute("UPDATE items SET qty = 50 WHERE id = 1");
    fixture.run_load();
    assert_eq!(seen(), ["U|1|one|10|50", "D|2|two|20|20"]);
}
