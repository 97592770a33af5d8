//! Rows that could be doubled or left stale: NULL keys in adopted tables, `if_null` members, and lookups that move.

use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, format_row_counts};

/// Runs `scenario` once for each warehouse, from a SQLite source.
macro_rules! each_warehouse {
    ($scenario:ident: $($(#[ignore = $reason:tt])? $test:ident($warehouse:ident)),+) => {
        mod $scenario {$(
            #[test]
            $(#[ignore = $reason])?
            fn $test() {
                use crate::database::DatabaseKind;
                super::$scenario(crate::fixture::TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::$warehouse));
            }
        )+}
    };
    ($($scenario:ident),+) => {$(
        each_warehouse!($scenario: postgres(Postgres), sqlite(Sqlite), sqlserver(SqlServer),
            #[ignore = "slow"] clickhouse(ClickHouse));
    )+};
}

each_warehouse!(adoption_replaces_rows_with_null_keys: postgres(Postgres), sqlite(Sqlite), sqlserver(SqlServer));
each_warehouse!(wrong_lookups_are_found_and_repaired: postgres(Postgres), sqlite(Sqlite), sqlserver(SqlServer));
each_warehouse!(
    if_null_members_exist,
    a_moved_lookup_moves_run_id,
    a_reload_leaves_unchanged_future_dated_facts,
    a_corrected_lookup_reaches_flagged_rows_and_closed_versions
);

fn adoption_replaces_rows_with_null_keys(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE sales (id INTEGER NOT NULL, line INTEGER NOT NULL, amount INTEGER, PRIMARY KEY (id, line));
         INSERT INTO sales VALUES (1, 1, 10), (1, 2, 20), (2, 1, 30)",
    );
    for table in ["hard_sales", "soft_sales"] {
        fixture.warehouse.execute(&format!(
            "CREATE TABLE {table} (id bigint, line bigint, amount bigint);
             INSERT INTO {table} VALUES (NULL, NULL, 10), (1, NULL, 20), (NULL, 1, 30)"
        ));
    }
    for settings in ["", "deletes = 'ignore'", "deletes = 'hard'\nafter = 'SELECT 1'"] {
        fixture.write_package(&format!("[[table]]\nsource = 'sales'\ntarget = 'hard_sales'\n{settings}"));
        fixture.expect_exit("check", 4, &["3 rows with NULL in its key", "fill in their key"]);
        fixture.expect_exit("run", 2, &["3 rows with NULL in its key"]);
    }
    fixture.write_package(
        "[[table]]\nsource = 'sales'\ntarget = 'hard_sales'\ndeletes = 'hard'\n\
         [[table]]\nsource = 'sales'\ntarget = 'soft_sales'\ndeletes = 'soft'",
    );
    fixture.run_command("setup").expect_exit(0, &[]);
    fixture.run_command("check").expect_exit(0, &["3 rows with NULL in its key", "deletes them", "flags them"]);
    assert_eq!(fixture.run_load(), ["hard_sales 3 0 3", "soft_sales 3 0 3"]);
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*), SUM(amount) FROM hard_sales"), "3|60");
    let totals = "SELECT is_deleted, COUNT(*), SUM(amount) FROM soft_sales GROUP BY is_deleted ORDER BY 1";
    assert_eq!(fixture.warehouse.query_rows(totals), ["0|3|60", "1|3|60"]);

    fixture.warehouse.execute("INSERT INTO hard_sales VALUES (NULL, NULL, 10)");
    fixture.run_json("verify --repair");
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*), SUM(amount) FROM hard_sales"), "3|60");
}

const STAR: &str = "CREATE TABLE customers (id INTEGER PRIMARY KEY, city varchar(9));
    INSERT INTO customers VALUES (0, 'Alta'), (1, 'Oslo'), (2, 'Bergen');
    CREATE TABLE orders (id INTEGER PRIMARY KEY, buyer INTEGER, payer INTEGER, amount INTEGER, ordered_at DATETIME);
    INSERT INTO orders VALUES (1, 1, 2, 10, '2020-01-01'), (2, 1, NULL, 20, '2099-01-01'), (3, NULL, 0, 30, NULL),
        (4, 2, 7, 40, '2099-01-01')";

fn create_star(fixture: &TestFixture, dimension_settings: &str, fact_settings: &str) {
    fixture.source.execute(STAR);
    fixture.write_package(&format!(
        "[[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'\n{dimension_settings}\n\
         [[table]]\nsource = 'orders'\ndeletes = 'soft'\n{fact_settings}"
    ));
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
}

fn if_null_members_exist(fixture: TestFixture) {
    create_star(&fixture, "", "lookup.buyer_sk = { dimension = 'customers', on = ['buyer'] }");
    fixture.run_load();
    fixture.edit_package("on = ['buyer']", "on = ['buyer'], if_null = 0");
    let assert_star_join_is_complete = || {
        let join = "SELECT o.id, c.id FROM orders o JOIN customers c ON c.sk = o.buyer_sk ORDER BY o.id";
        assert_eq!(fixture.warehouse.query_rows(join), ["1|1", "2|1", "3|NULL", "4|2"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT is_inferred, is_deleted FROM customers WHERE sk = 0"), ["1|0"]);
        fixture.assert_verified();
    };
    for command in ["run", "reload", "reload --replace"] {
        fixture.run_json(command);
        assert_star_join_is_complete();
    }

    // The same in a first load, with two members and no `is_inferred` to mark them.
    let second_fixture = fixture.add_warehouse();
    second_fixture.write_package(
        "[[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'\ncolumns = { is_inferred = false }\n\
         [[table]]\nsource = 'orders'\nlookup.buyer_sk = { dimension = 'customers', on = ['buyer'], if_null = 1 }\n\
         lookup.other_sk = { dimension = 'customers', on = ['buyer'], if_null = -2 }",
    );
    second_fixture.expect_exit("run", 2, &["if_null = 1", "negative"]);
    second_fixture.edit_package("if_null = 1", "if_null = -1");
    second_fixture.run_load();
    second_fixture.source.execute("INSERT INTO customers VALUES (3, 'Moss')");
    second_fixture.run_json("reload");
    let members = "SELECT sk, id, is_deleted FROM customers WHERE sk < 1 ORDER BY sk";
    assert_eq!(second_fixture.warehouse.query_rows(members), ["-2|NULL|0", "-1|NULL|0"]);
    second_fixture.assert_verified();
}

#[test]
fn an_adopted_dimension_that_cannot_hold_the_member_is_refused() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    fixture.warehouse.execute("CREATE TABLE customers (sk {identity}, id bigint NOT NULL, city text)");
    create_star(&fixture, "", "lookup.buyer_sk = { dimension = 'customers', on = ['buyer'], if_null = 0 }");
    fixture.expect_exit("check", 4, &["no row with the surrogate key 0"]);
    fixture.expect_exit("run", 2, &["no row with the surrogate key 0"]);
    fixture.warehouse.execute("ALTER TABLE customers ALTER id DROP NOT NULL");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_value("SELECT SUM(amount) FROM orders JOIN customers ON sk = buyer_sk"), "100");
}

fn wrong_lookups_are_found_and_repaired(fixture: TestFixture) {
    create_star(
        &fixture,
        "history = true",
        "lookup.buyer_sk = { dimension = 'customers', on = ['buyer'], at = 'ordered_at', if_null = 0 }\n\
         lookup.payer_sk = { dimension = 'customers', on = ['payer'], current = true }",
    );
    fixture.run_load();
    fixture.source.execute("UPDATE customers SET city = 'Moss'");
    fixture.run_load();
    let read_facts = || fixture.warehouse.query_rows("SELECT id, buyer_sk, payer_sk FROM orders ORDER BY id");
    let expected_facts = read_facts();
    let find_version = |id: u32, is_current: &str| {
        fixture
            .warehouse
            .query_value(&format!("SELECT sk FROM customers WHERE id = {id} AND is_current = {is_current}"))
    };
    let edits = [
        (1, "buyer_sk", find_version(1, "{true}")),
        (1, "buyer_sk", find_version(2, "{false}")),
        (1, "buyer_sk", "0".to_owned()),
        (1, "payer_sk", find_version(2, "{false}")),
        (1, "payer_sk", "NULL".to_owned()),
        (2, "buyer_sk", find_version(1, "{false}")),
        (2, "payer_sk", find_version(1, "{true}")),
        (3, "buyer_sk", "NULL".to_owned()),
    ];
    for (id, column, value) in edits {
        fixture.warehouse.execute(&format!("UPDATE orders SET {column} = {value} WHERE id = {id}"));
        fixture.expect_exit("verify orders", 4, &[&format!("(id={id})")]);
        fixture.run_json("reload orders");
        assert_eq!(read_facts(), expected_facts, "{column} = {value} in order {id}");
    }
    fixture.assert_verified();
}

/// The time of a lookup is stored in `orders` and `versions`, and not in `undated`.
fn a_reload_leaves_unchanged_future_dated_facts(fixture: TestFixture) {
    let lookup = "lookup.buyer_sk = { dimension = 'customers', on = ['buyer'], at = 'ordered_at' }";
    let facts = format!(
        "{lookup}\n[[table]]\nsource = 'orders'\ntarget = 'versions'\nhistory = true\n{lookup}\n\
         [[table]]\nsource = 'orders'\ntarget = 'undated'\nselect = {{ id = 't.id' }}\n{lookup}"
    );
    create_star(&fixture, "history = true", &facts);
    fixture.run_load();
    fixture.source.execute("UPDATE orders SET amount = 21 WHERE id = 2");
    fixture.run_load();
    let row_counts = format_row_counts(&fixture.run_json("reload"));
    assert_eq!(row_counts, ["customers 0 0 0", "orders 0 0 0", "versions 0 0 0", "undated 0 0 0"]);

    fixture.source.execute("UPDATE orders SET ordered_at = '2020-01-01' WHERE id = 4");
    fixture.source.execute("UPDATE customers SET city = 'Moss'");
    fixture.run_load();
    for (table, condition) in [("orders", ""), ("versions", "WHERE f.valid_to IS NULL"), ("undated", "")] {
        let cities =
            format!("SELECT f.id, city FROM {table} f JOIN customers c ON c.sk = buyer_sk {condition} ORDER BY f.id");
        assert_eq!(fixture.warehouse.query_rows(&cities), ["1|Oslo", "2|Moss", "4|Bergen"], "{table}");
    }
}

#[test]
fn a_reload_restores_the_entries_of_future_dated_facts() {
    for history in [false, true] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
        let lookup = "lookup.buyer_sk = { dimension = 'customers', on = ['buyer'], at = 'ordered_at' }";
        create_star(&fixture, "history = true", &format!("history = {history}\n{lookup}"));
        fixture.run_load();
        let entries = fixture
            .warehouse
            .query_value("SELECT name FROM sqlite_schema WHERE type = 'table' AND name LIKE 'nightload_ahead%'");
        fixture
            .warehouse
            .execute(&format!("DELETE FROM {entries} WHERE id = 2; UPDATE {entries} SET nightload_on_0 = 0"));
        fixture.run_json("reload");
        fixture.source.execute("UPDATE customers SET city = 'Moss'");
        fixture.run_load();
        let cities = "SELECT o.id, city FROM orders o JOIN customers c ON c.sk = buyer_sk ORDER BY o.id";
        assert_eq!(fixture.warehouse.query_rows(cities), ["1|Oslo", "2|Moss", "4|Moss"]);
    }
}

fn a_moved_lookup_moves_run_id(fixture: TestFixture) {
    create_star(
        &fixture,
        "history = true",
        "columns = { run_id = true }\nlookup.buyer_sk = { dimension = 'customers', on = ['buyer'], current = true }\n\
         lookup.payer_sk = { dimension = 'customers', on = ['payer'], at = 'ordered_at' }",
    );
    fixture.run_load();
    fixture.source.execute("UPDATE customers SET city = 'Moss' WHERE id = 1");
    fixture.run_load();
    let run_ids = "SELECT run_id FROM orders ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(run_ids), ["2", "2", "1", "1"]);
    fixture.source.execute("INSERT INTO customers VALUES (7, 'Hamar'); UPDATE customers SET city = 'Ski' WHERE id = 7");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows(run_ids), ["2", "2", "1", "3"]);
}

fn a_corrected_lookup_reaches_flagged_rows_and_closed_versions(fixture: TestFixture) {
    create_star(
        &fixture,
        "history = true",
        "history = true\nlookup.payer_sk = { dimension = 'customers', on = ['buyer'], at = 'ordered_at', if_null = 0 }",
    );
    fixture.run_load();
    fixture.source.execute("UPDATE orders SET payer = 1 WHERE id = 1; DELETE FROM orders WHERE id > 1");
    fixture.run_load();
    fixture.edit_package("on = ['buyer']", "on = ['payer']");
    fixture.run_load();
    let payers =
        "SELECT o.id, c.id, c.city FROM orders o JOIN customers c ON c.sk = o.payer_sk ORDER BY o.id, o.valid_from";
    let mut expected =
        ["1|2|Bergen", "1|1|Oslo", "2|NULL|NULL", "2|NULL|NULL", "3|0|Alta", "3|0|Alta", "4|7|NULL", "4|7|NULL"];
    assert_eq!(fixture.warehouse.query_rows(payers), expected);

    // Order 4 is dated ahead, so it follows its payer's new versions, and no longer its buyer's.
    fixture.source.execute(
        "INSERT INTO customers VALUES (7, 'Hamar'); UPDATE customers SET city = 'Ski' WHERE id = 7;
         UPDATE customers SET city = 'Moss' WHERE id = 2",
    );
    fixture.run_load();
    expected[6..].fill("4|7|Ski");
    assert_eq!(fixture.warehouse.query_rows(payers), expected);
    fixture.assert_verified();
}

#[test]
fn a_renamed_source_column_is_loaded_under_both_names() {
    for (source, warehouse) in
        [(DatabaseKind::Postgres, DatabaseKind::Postgres), (DatabaseKind::Sqlite, DatabaseKind::Sqlite)]
    {
        let fixture = TestFixture::new(source, warehouse);
        crate::copies::load_items_table(&fixture, "deletes = 'soft'");
        fixture.source.execute("DELETE FROM items WHERE id = 2");
        fixture.run_load();
        fixture.source.execute("ALTER TABLE items RENAME qty TO quantity; UPDATE items SET quantity = 11 WHERE id = 1");
        fixture.run_command("run").expect_exit(0, &["`qty` of", "was renamed to `quantity`"]);
        let quantities = "SELECT qty, quantity FROM items ORDER BY id";
        assert_eq!(fixture.warehouse.query_rows(quantities), ["11|11", "20|20", "NULL|NULL"]);

        fixture
            .source
            .execute("ALTER TABLE items RENAME id TO item_id; UPDATE items SET quantity = 30 WHERE item_id = 3");
        fixture.run_load();
        fixture.source.execute("INSERT INTO items VALUES (4, 'four', 40)");
        fixture.run_load();
        fixture.run_command("check").expect_exit(0, &["was renamed to `quantity`", "was renamed to `item_id`"]);
        assert_eq!(fixture.warehouse.query_rows(quantities), ["11|11", "20|20", "30|30", "40|40"]);
        assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM items WHERE id = item_id"), "4");
        fixture.assert_verified();

        fixture
            .edit_package("deletes = 'soft'", "deletes = 'soft'\nrename = { quantity = 'quantity', item_id = 'id' }");
        fixture.source.execute("UPDATE items SET quantity = 12 WHERE item_id = 1");
        assert!(!fixture.run_command("run").expect_exit(0, &[]).stderr.contains("renamed"));
        assert_eq!(fixture.warehouse.query_rows(quantities)[0], "11|12");
    }
}
