//! Batches with enough new keys or changed values that replicas and derived tables take them without a stage.
//! The expected rows come from the same join on the source, run after each commit.

use std::collections::BTreeMap;

use crate::fixture::{TestFixture, build_inserts};

each_warehouse!(appended_keys_give_the_rows_of_each_commit, value_updates_give_the_rows_of_each_commit);

const DIMENSION: &str = "[[table]]\nsource = 'buyers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n";
const JOIN: &str = "source = 'lines'\nwhere = \"COALESCE(o.status, '') <> 'void'\"
    join.o = { source = 'orders', on = ['order_id'] }
    select = { order_id = 't.order_id', line_no = 't.line_no', status = 'o.status', share = '60 / t.quantity' }\n";
const LOOKUP: &str = "lookup.buyer_sk = { dimension = 'buyers', on = ['o.buyer'], at = 'o.ordered_at' }
    lookup.current_sk = { dimension = 'buyers', on = ['o.buyer'], current = true, if_null = -1 }\n";
const SOURCE_QUERY: &str = "SELECT t.order_id * 10 + t.line_no, o.status, 60 / t.quantity
    FROM lines AS t LEFT JOIN orders AS o ON o.id = t.order_id WHERE COALESCE(o.status, '') <> 'void'";
const NEW_ORDERS: std::ops::Range<u32> = 10..1130;

/// For each key, the values and the deletion flag of each version.
type Versions = BTreeMap<u32, Vec<(String, bool)>>;

/// Order 20 does not exist yet, and order 9999 has a key above the appended ones.
fn create_tables(fixture: &TestFixture, tables: &str) {
    fixture.source.execute(
        "CREATE TABLE buyers (id int PRIMARY KEY, city varchar(9)); INSERT INTO buyers VALUES (0, 'oslo'), (1, 'bern');
         CREATE TABLE orders (id int PRIMARY KEY, buyer int, status varchar(9), ordered_at {time});
         INSERT INTO orders VALUES (2, 1, 'new', '2020-01-01'), (9999, 1, 'new', '2020-01-01');
         CREATE TABLE lines (order_id int NOT NULL, line_no int NOT NULL, quantity int, PRIMARY KEY (order_id, line_no));
         INSERT INTO lines VALUES (2, 0, 1), (20, 0, 2), (9999, 0, 3)",
    );
    fixture.write_package(&format!("{DIMENSION}{tables}"));
    fixture.edit_package("[source]\n", "[source]\ntimezone = 'UTC'\n");
    fixture.run_load();
}

/// A few orders have an unknown buyer, no buyer, or a date in the future.
fn build_new_orders() -> String {
    let orders = build_inserts("orders", NEW_ORDERS, |id| {
        let buyer = ["2", "NULL"].get(id as usize % 101).map_or_else(|| (id % 2).to_string(), ToString::to_string);
        let year = if id % 31 == 0 { 2099 } else { 2020 };
        format!("{id}, {buyer}, 'new', '{year}-06-01 10:00:00'")
    });
    orders + &build_inserts("lines", NEW_ORDERS, |id| format!("{id}, 1, {}", 1 + id % 5))
}

fn record_versions(fixture: &TestFixture, versions: &mut Versions) {
    let mut rows = BTreeMap::<u32, String>::new();
    for row in fixture.source.query_rows(SOURCE_QUERY) {
        let (key, values) = row.split_once('|').unwrap();
        rows.insert(key.parse().unwrap(), values.to_owned());
        versions.entry(key.parse().unwrap()).or_default();
    }
    for (key, key_versions) in versions {
        let version = match rows.remove(key) {
            Some(values) => (values, false),
            None => (key_versions.last().unwrap().0.clone(), true),
        };
        if key_versions.last() != Some(&version) {
            key_versions.push(version);
        }
    }
}

fn commit_transactions(fixture: &TestFixture, transactions: &[&str]) -> Versions {
    let mut versions = Versions::new();
    record_versions(fixture, &mut versions);
    for transaction in transactions {
        fixture.source.execute(&format!("{{begin}}; {}; COMMIT", transaction.trim_end_matches(';')));
        record_versions(fixture, &mut versions);
    }
    versions
}

fn commit_backlog(fixture: &TestFixture) -> Versions {
    commit_transactions(
        fixture,
        &[
            &build_new_orders(),
            "UPDATE orders SET status = 'paid' WHERE id % 2 = 0; INSERT INTO lines VALUES (2, 1, 4)",
            "UPDATE lines SET quantity = 6 WHERE order_id % 25 = 0",
            "DELETE FROM lines WHERE order_id % 50 = 0; DELETE FROM orders WHERE id % 50 IN (0, 1)",
            "UPDATE orders SET status = 'void' WHERE id % 44 = 0; UPDATE buyers SET city = 'rome' WHERE id = 1",
            "UPDATE orders SET status = 'shipped' WHERE id % 8 = 0; INSERT INTO lines VALUES (100, 1, 2)",
        ],
    )
}

fn format_version(key: u32, (values, is_deleted): &(String, bool)) -> String {
    format!("{key}|{values}|{}", u8::from(*is_deleted))
}

fn query_versions(fixture: &TestFixture, table: &str, is_deleted: &str, order: &str) -> Vec<String> {
    let columns = format!("order_id * 10 + line_no, status, share, {is_deleted}");
    fixture.warehouse.query_rows(&format!("SELECT {columns} FROM {table} ORDER BY order_id, line_no{order}"))
}

fn appended_keys_give_the_rows_of_each_commit(fixture: TestFixture) {
    create_tables(
        &fixture,
        &format!("[[table]]\ntarget = 'soft'\nkind = 'fact'\n{JOIN}{LOOKUP}[[table]]\ntarget = 'hard'\n{JOIN}"),
    );
    let versions = commit_backlog(&fixture);
    let row_counts = fixture.run_load();
    let mut expected: Vec<_> =
        versions.iter().map(|(key, versions)| format_version(*key, versions.last().unwrap())).collect();
    assert_eq!(query_versions(&fixture, "soft", "is_deleted", ""), expected);
    expected.retain(|row| row.ends_with('0'));
    assert_eq!(query_versions(&fixture, "hard", "0", ""), expected);
    assert_eq!(row_counts[2], format!("hard {} 2 0", expected.len() - 3));

    fixture.source.execute("UPDATE buyers SET city = 'riga' WHERE id = 1");
    fixture.run_load();
    let expected_cities = fixture.source.query_rows(
        "SELECT o.id, o.buyer, CASE o.buyer WHEN 0 THEN 'oslo' WHEN 1 THEN CASE WHEN o.id % 31 = 0 THEN 'riga' ELSE 'bern' END END
         FROM lines AS t JOIN orders AS o ON o.id = t.order_id WHERE o.status <> 'void' ORDER BY 1",
    );
    let cities = "SELECT f.order_id, d.id, d.city FROM soft AS f LEFT JOIN buyers AS d ON d.sk = f.buyer_sk
                  WHERE f.is_deleted = {false} AND f.status IS NOT NULL ORDER BY 1";
    assert_eq!(fixture.warehouse.query_rows(cities), expected_cities);
    let null_members = "SELECT DISTINCT current_sk FROM soft WHERE buyer_sk IS NULL";
    assert_eq!(fixture.warehouse.query_rows(null_members), ["-1"]);
    fixture.assert_verified();

    // A first load with this memory budget takes five ranges of lines, each of which joins only its own orders.
    let fresh = fixture.add_warehouse();
    fresh.write_package(&format!("memory = '64KiB'\n[[table]]\ntarget = 'hard'\n{JOIN}"));
    fresh.expect_exit("run", 0, &["hard in 6 steps"]);
    assert_eq!(query_versions(&fresh, "hard", "0", ""), expected);
}

/// Most lines change only their quantity. Some of those also get another buyer, leave the filter, or are deleted.
fn value_updates_give_the_rows_of_each_commit(fixture: TestFixture) {
    let soft = format!("[[table]]\ntarget = 'soft'\nkind = 'fact'\ncolumns = {{ run_id = true }}\n{JOIN}{LOOKUP}");
    let unfiltered = "[[table]]\ntarget = 'prices'\nsource = 'lines'\njoin.o = { source = 'orders', on = ['order_id'] }
        select = { order_id = 't.order_id', line_no = 't.line_no', price = 't.quantity * o.price' }\n";
    create_tables(&fixture, &soft);
    fixture.source.execute(&build_new_orders());
    fixture.source.execute("ALTER TABLE orders ADD price int");
    fixture.edit_package(&soft, &format!("{soft}{unfiltered}"));
    fixture.run_load();
    let versions = commit_transactions(
        &fixture,
        &[
            "UPDATE orders SET status = 'void' WHERE id % 44 = 0; DELETE FROM lines WHERE order_id % 45 = 0",
            "UPDATE lines SET quantity = quantity + 1 WHERE order_id % 10 <> 7",
            "UPDATE orders SET price = id WHERE id % 3 = 0 AND id % 44 <> 0",
            "UPDATE orders SET buyer = 7 WHERE id % 46 = 1; DELETE FROM lines WHERE order_id % 47 = 0",
        ],
    );
    let row_counts = fixture.run_load();
    let expected: Vec<_> =
        versions.iter().map(|(key, versions)| format_version(*key, versions.last().unwrap())).collect();
    assert_eq!(query_versions(&fixture, "soft", "is_deleted", ""), expected);
    let joins = "FROM lines AS t LEFT JOIN orders AS o ON o.id = t.order_id";
    let prices = fixture.source.query_rows(&format!("SELECT order_id, quantity * price {joins} ORDER BY 1, line_no"));
    assert_eq!(fixture.warehouse.query_rows("SELECT order_id, price FROM prices ORDER BY 1, line_no"), prices);
    let buyers = format!("SELECT order_id, buyer {joins} WHERE status <> 'void' ORDER BY 1, line_no");
    let loaded_buyers = "SELECT f.order_id, d.id FROM soft AS f LEFT JOIN buyers AS d ON d.sk = f.buyer_sk
                         WHERE f.is_deleted = {false} ORDER BY 1, f.line_no";
    assert_eq!(fixture.warehouse.query_rows(loaded_buyers), fixture.source.query_rows(&buyers));
    let written_rows =
        "SELECT COUNT(*) FROM soft WHERE is_deleted = {false} AND run_id = (SELECT MAX(run_id) FROM soft)";
    let update_count = fixture.warehouse.query_value(written_rows);
    assert!(row_counts[1].starts_with(&format!("soft 0 {update_count} ")), "{row_counts:?}, {update_count}");
}

#[test]
fn history_and_queries_get_each_appended_version() {
    let fixture = TestFixture::postgres();
    let totals = "SELECT status, count(*) AS order_count FROM orders GROUP BY status";
    create_tables(
        &fixture,
        &format!(
            "[[table]]\ntarget = 'past'\nhistory = true\ndeletes = 'soft'\n{JOIN}\
             [[table]]\ntarget = 'soft'\nkind = 'fact'\n{JOIN}[[table]]\ntarget = 'totals'\nquery = '{totals}'"
        ),
    );
    let versions = commit_backlog(&fixture);
    fixture.run_load();
    let expected: Vec<_> = versions
        .iter()
        .flat_map(|(key, versions)| versions.iter().map(|version| format_version(*key, version)))
        .collect();
    assert_eq!(query_versions(&fixture, "past", "is_deleted", ", valid_from"), expected);
    assert_eq!(
        query_versions(&fixture, "soft", "is_deleted", ""),
        query_versions(&fixture, "past WHERE is_current", "is_deleted", "")
    );
    assert_eq!(
        fixture.warehouse.query_rows("SELECT status, order_count FROM totals ORDER BY 1"),
        fixture.source.query_rows(&format!("{totals} ORDER BY 1"))
    );

    // The replica keeps neither closed versions nor deleted rows.
    let replica = fixture.warehouse.query_value("SELECT tablename FROM pg_tables WHERE tablename ~ '_mirror_lines'");
    let count_rows = |table: &str| format!("SELECT count(*) FROM {table}");
    assert_eq!(fixture.warehouse.query_value(&count_rows(&replica)), fixture.source.query_value(&count_rows("lines")));
}

#[test]
fn an_appended_row_that_fails_is_named_and_its_correction_is_loaded() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture, &format!("[[table]]\ntarget = 'soft'\nkind = 'fact'\n{JOIN}"));
    fixture.source.execute(&format!("{} UPDATE lines SET quantity = 0 WHERE order_id = 777", build_new_orders()));
    fixture.expect_exit("run", 2, &["order_id=777", "`share`"]);
    fixture.source.execute("UPDATE lines SET quantity = 5 WHERE order_id = 777");
    fixture.run_load();
    fixture.assert_verified();
}
