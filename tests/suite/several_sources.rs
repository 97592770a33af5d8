//! Packages with several sources: `shop`, which is the fixture's source, and `crm`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::database::DatabaseKind::{Mariadb, Mysql, Postgres, SqlServer, Sqlite};
use crate::database::{Backend, Database, DatabaseKind};
use crate::fixture::{TestFixture, wait_until};
use crate::status_server::StatusServer;

const SHOP_SCHEMA: &str = "CREATE TABLE orders (id int PRIMARY KEY, customer_id int, amount int, placed_at {time})";
const CRM_SCHEMA: &str = "CREATE TABLE customers (id int PRIMARY KEY, segment varchar(20))";

const STAR: &str = r#"
[[table]]
source = "crm:customers"
target = "dim_customer"
kind = "dimension"
history = true
surrogate_key = "customer_sk"

[[table]]
source = "shop:orders"
target = "fact_order"
kind = "fact"
lookup.customer_sk = { dimension = "dim_customer", on = "customer_id", at = "placed_at" }

[[table]]
source = "shop:orders"
target = "order_versions"
history = true
join.c = { source = "crm:customers", on = "customer_id" }
join.past = { source = "crm:customers", on = "customer_id", at = "placed_at" }
select = { id = "t.id", amount = "t.amount", segment = "c.segment", first_segment = "past.segment" }

[[table]]
target = "revenue"
history = true
deletes = "soft"
query = "SELECT c.segment, sum(o.amount) AS amount FROM source('shop', 'orders') o JOIN source('crm', 'customers') c ON c.id = o.customer_id GROUP BY c.segment"

[[table]]
target = "version_orders"
query = "SELECT customer_sk, count(*) AS order_count FROM ref('fact_order') GROUP BY customer_sk"
"#;

struct TwoSources {
    fixture: TestFixture,
    crm: Arc<Database>,
}

impl TwoSources {
    fn new(shop: DatabaseKind, crm: DatabaseKind, warehouse: DatabaseKind) -> Self {
        let sources = Self { fixture: TestFixture::new(shop, warehouse), crm: Database::new(crm).into() };
        sources.fixture.source.execute(SHOP_SCHEMA);
        sources.crm.execute(CRM_SCHEMA);
        sources
    }

    fn add_warehouse(&self) -> Self {
        Self { fixture: self.fixture.add_warehouse(), crm: self.crm.clone() }
    }

    /// The url of `unreachable_source` names a database that its server does not have.
    fn write_package(&self, tables: &str, unreachable_source: Option<&str>) {
        let mut text = format!("name = 'shop'\n[warehouse]\nurl = '{}'\n", self.fixture.warehouse.url);
        for (name, database) in [("shop", &self.fixture.source), ("crm", &self.crm)] {
            let end = database.url.find('?').unwrap_or(database.url.len());
            let suffix = if unreachable_source == Some(name) { "_absent" } else { "" };
            let url = [&database.url[..end], suffix, &database.url[end..]].concat();
            text += &format!("[sources.{name}]\nurl = '{url}'\ntimezone = 'UTC'\n");
        }
        std::fs::write(self.fixture.get_package_path(), text + tables).unwrap();
    }

    #[track_caller]
    fn assert_rows(&self, query: &str, expected: &[impl AsRef<str>]) {
        let expected: Vec<_> = expected.iter().map(AsRef::as_ref).collect();
        assert_eq!(self.fixture.warehouse.query_rows(query), expected, "{query}");
    }
}

/// What the tables of `STAR` must hold, from the order in which the test has written the sources.
#[derive(Default)]
struct Oracle {
    /// Each customer's segments, oldest first.
    segments: BTreeMap<u32, Vec<String>>,
    orders: BTreeMap<u32, Order>,
    /// Each segment's successive totals. `None` is a time in which it has no order.
    revenues: BTreeMap<String, Vec<Option<u32>>>,
}

struct Order {
    customer_id: u32,
    /// An index in the customer's segments.
    segment_index: usize,
    /// Its amount and its customer's segment, after each change of either.
    versions: Vec<(u32, Option<String>)>,
}

impl Oracle {
    fn write_random_change(&mut self, sources: &TwoSources, random: &mut fastrand::Rng) {
        let customer_id = random.u32(1..=3);
        let order_id = random.u32(1..=self.orders.len() as u32 + 3);
        let amount = random.u32(1..1_000_000);
        let mut amounts: BTreeMap<_, _> = self.orders.iter().map(|(id, order)| (*id, order.get_amount())).collect();
        if random.u8(..5) < 2 {
            let segments = self.segments.entry(customer_id).or_default();
            let segment = format!("s{}", (customer_id as usize + segments.len()) % 4);
            sources.crm.execute(&match segments.is_empty() {
                true => format!("INSERT INTO customers VALUES ({customer_id}, '{segment}')"),
                false => format!("UPDATE customers SET segment = '{segment}' WHERE id = {customer_id}"),
            });
            segments.push(segment);
        } else if amounts.insert(order_id, amount).is_some() {
            sources.fixture.source.execute(&format!("UPDATE orders SET amount = {amount} WHERE id = {order_id}"));
        } else {
            let placed_at = jiff::Timestamp::now().strftime("%F %T%.6f");
            let insert = format!("INSERT INTO orders VALUES ({order_id}, {customer_id}, {amount}, '{placed_at}')");
            sources.fixture.source.execute(&insert);
            // A customer's first version also covers the time before it.
            let segment_index = self.segments.get(&customer_id).map_or(0, |segments| segments.len() - 1);
            self.orders.insert(order_id, Order { customer_id, segment_index, versions: Vec::new() });
        }
        self.record_versions(&amounts);
        // SQLite's commit times have whole milliseconds, so the next change must not share one with this.
        std::thread::sleep(Duration::from_millis(2));
    }

    fn record_versions(&mut self, amounts: &BTreeMap<u32, u32>) {
        let mut totals: BTreeMap<_, Option<u32>> =
            self.revenues.keys().map(|segment| (segment.clone(), None)).collect();
        for (id, order) in &mut self.orders {
            let segment = self.segments.get(&order.customer_id).and_then(|segments| segments.last()).cloned();
            if let Some(segment) = &segment {
                *totals.entry(segment.clone()).or_default().get_or_insert(0) += amounts[id];
            }
            order.versions.push((amounts[id], segment));
            order.versions.dedup();
        }
        for (segment, total) in totals {
            let revenues = self.revenues.entry(segment).or_default();
            revenues.push(total);
            revenues.dedup();
        }
    }

    #[track_caller]
    fn assert_matches(&self, sources: &TwoSources) {
        let mut segments = Vec::new();
        for (id, names) in &self.segments {
            segments.extend(names.iter().map(|name| format!("{id}|{name}")));
        }
        sources.assert_rows("SELECT id, segment FROM dim_customer ORDER BY id, valid_from", &segments);

        let (mut facts, mut versions) = (Vec::new(), Vec::new());
        for (id, order) in &self.orders {
            let first_segment = &self.segments[&order.customer_id][order.segment_index];
            facts.push(format!("{id}|{}|{}", order.get_amount(), order.segment_index));
            versions.extend(order.versions.iter().map(|(amount, segment)| match segment {
                Some(segment) => format!("{id}|{amount}|{segment}|{first_segment}"),
                None => format!("{id}|{amount}|NULL|NULL"),
            }));
        }
        let version_indexes = "SELECT f.id, f.amount, (SELECT count(*) FROM dim_customer e WHERE e.id = d.id AND e.valid_from < d.valid_from)
            FROM fact_order f JOIN dim_customer d ON d.customer_sk = f.customer_sk AND d.id = f.customer_id ORDER BY f.id";
        sources.assert_rows(version_indexes, &facts);
        sources.assert_rows(
            "SELECT id, amount, segment, first_segment FROM order_versions ORDER BY id, valid_from",
            &versions,
        );

        let mut revenues = Vec::new();
        for (segment, totals) in &self.revenues {
            revenues.extend(totals.iter().flatten().map(|total| format!("{segment}|{total}")));
        }
        sources.assert_rows(
            "SELECT segment, amount FROM revenue WHERE NOT is_deleted ORDER BY segment, valid_from",
            &revenues,
        );
        sources.fixture.assert_verified();
    }
}

impl Order {
    fn get_amount(&self) -> u32 {
        self.versions.last().unwrap().0
    }
}

/// One warehouse is loaded often, with outages and kills, and another only at the end.
fn compare_schedules(frequent: &TwoSources) {
    let seed = std::env::var("NIGHTLOAD_TEST_SEED").map_or(19, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let late = frequent.add_warehouse();
    for sources in [frequent, &late] {
        sources.write_package(STAR, None);
        sources.fixture.run_load();
    }
    let mut oracle = Oracle::default();
    let outages = [Some("crm"), None, Some("crm"), Some("crm"), Some("shop"), None, Some("shop"), Some("crm"), None];
    for unreachable_source in outages {
        frequent.write_package(STAR, unreachable_source);
        let follower = frequent.fixture.spawn("run --follow");
        (0..6).for_each(|_| oracle.write_random_change(frequent, &mut random));
        std::thread::sleep(Duration::from_millis(random.u64(..400)));
        follower.kill();
        (0..4).for_each(|_| oracle.write_random_change(frequent, &mut random));

        let output = frequent.fixture.run_command("run");
        let Some(name) = unreachable_source else {
            output.expect_exit(0, &[]);
            continue;
        };
        output.expect_exit(2, &[&format!("source {name}: "), &format!("held back until {name}"), "order_versions"]);
        match name {
            "crm" => frequent.assert_rows("SELECT count(*) FROM fact_order", &[oracle.orders.len().to_string()]),
            _ => {
                let version_count: usize = oracle.segments.values().map(Vec::len).sum();
                let query = "SELECT count(*) FROM dim_customer WHERE segment IS NOT NULL";
                frequent.assert_rows(query, &[version_count.to_string()]);
            }
        }
    }
    late.fixture.run_load();
    oracle.assert_matches(frequent);
    oracle.assert_matches(&late);
    for (key, table) in [("id", "dim_customer"), ("id", "order_versions"), ("segment", "revenue")] {
        let query = format!("SELECT {key}, valid_from, valid_to FROM {table} ORDER BY {key}, valid_from");
        frequent.assert_rows(&query, &late.fixture.warehouse.query_rows(&query));
    }
}

#[test]
fn outages_and_kills_do_not_change_a_star_from_postgres_and_sqlite() {
    compare_schedules(&TwoSources::new(Postgres, Sqlite, Postgres));
}

#[test]
fn outages_and_kills_do_not_change_a_star_from_postgres_and_mysql() {
    compare_schedules(&TwoSources::new(Postgres, Mysql, Sqlite));
}

#[test]
fn a_fact_waits_for_the_collation_of_its_dimension() {
    const TABLES: &str = r#"
        [[table]]
        source = "crm:regions"
        kind = "dimension"
        surrogate_key = "region_sk"
        [[table]]
        source = "shop:stores"
        lookup.region_sk = { dimension = "regions", on = "region" }
        [[table]]
        source = "shop:orders"
        [[table]]
        source = "shop:orders"
        target = "order_segments"
        join.c = { source = "crm:customers", on = "customer_id" }
        add.segment = "c.segment"
        "#;
    let sources = TwoSources::new(Postgres, Mariadb, Postgres);
    let TwoSources { fixture, crm } = &sources;
    crm.execute("CREATE TABLE regions (code varchar(9) CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci PRIMARY KEY)");
    crm.execute("INSERT INTO regions VALUES ('sud')");
    crm.execute("INSERT INTO customers VALUES (1, 'a')");
    fixture.source.execute("CREATE TABLE stores (id int PRIMARY KEY, region text)");
    sources.write_package(TABLES, None);
    fixture.run_load();

    fixture.source.execute("INSERT INTO stores VALUES (1, 'SÜD'); INSERT INTO orders VALUES (1, 1, 5, now())");
    sources.write_package(TABLES, Some("crm"));
    fixture.expect_exit("run", 2, &["held back until crm can be read: regions, stores, order_segments;"]);
    sources.assert_rows("SELECT amount FROM orders", &["5"]);

    sources.write_package(TABLES, None);
    fixture.source.execute("UPDATE orders SET amount = 6");
    fixture.run_load();
    sources.assert_rows("SELECT r.code FROM stores s JOIN regions r ON r.region_sk = s.region_sk", &["sud"]);
    sources.assert_rows("SELECT amount, segment FROM order_segments", &["6|a"]);
}

/// Each table as `target changes_read`, if it has read any.
#[track_caller]
fn list_read_counts(run: &Value) -> Vec<String> {
    let tables = run["tables"].as_array().unwrap().iter().filter(|table| table["changes_read"] != 0);
    tables.map(|table| format!("{} {}", table["target"].as_str().unwrap(), table["changes_read"])).collect()
}

#[test]
fn adding_and_removing_a_source_copies_no_other_table() {
    const TABLES: &str = r#"
        [[table]]
        source = "shop:customers"
        history = true
        [[table]]
        source = "shop:orders"
        join.c = { source = "shop:customers", on = "customer_id", at = "placed_at" }
        add.segment = "c.segment"
        [[table]]
        source = "shop:orders"
        target = "order_copies"
        [[table]]
        target = "revenue"
        query = "SELECT customer_id, sum(amount) AS amount FROM source('shop', 'orders') GROUP BY customer_id"
        "#;
    const CRM_TABLES: &str =
        "[[table]]\nsource = 'crm:*'\ntarget = 'crm_*'\n[mask]\ncolumns.'crm:customers.segment' = 'null'";
    let sources = TwoSources::new(Postgres, Postgres, Sqlite);
    let TwoSources { fixture, crm } = &sources;
    let write_single_source_package = || {
        fixture.write_package(&TABLES.replace("shop:", "").replace("source('shop', 'orders')", "orders"));
        fixture.edit_package("[source]", "[source]\ntimezone = 'UTC'");
    };
    fixture.source.execute(&format!(
        "{CRM_SCHEMA}; INSERT INTO customers VALUES (1, 'a'), (2, 'a'); INSERT INTO orders VALUES (1, 1, 5, '2020-01-01')"
    ));
    crm.execute("INSERT INTO customers VALUES (7, 'secret')");
    write_single_source_package();
    fixture.run_load();

    fixture.source.execute("UPDATE customers SET segment = 'b' WHERE id = 2");
    fixture.source.execute("UPDATE customers SET segment = 'c' WHERE id = 2");
    sources.write_package(&format!("{TABLES}{CRM_TABLES}"), None);
    let actions = fixture.run_json("run --dry-run")["actions"].clone();
    assert_eq!(
        actions,
        serde_json::json!([{ "target": "crm_customers", "action": "copy", "detail": "the table is new" }])
    );
    fixture.expect_exit(
        "setup --print",
        0,
        &["-- In the source crm:\n", "-- In the source shop:\n-- Capture is set up"],
    );
    assert_eq!(list_read_counts(&fixture.run_json("run")), ["customers 2", "orders 2", "crm_customers 1"]);
    sources.assert_rows("SELECT id, segment FROM crm_customers", &["7|NULL"]);
    fixture.assert_verified();

    crm.execute("INSERT INTO customers VALUES (8, 'secret')");
    fixture.expect_exit("changes", 0, &["crm:public.customers  id=8, segment=NULL"]);
    fixture.expect_exit("explain", 0, &["shop:public.orders", "crm:public.customers"]);
    fixture.expect_exit("generate dbt-sources", 0, &[r#"nightload_sources: ["crm"]"#]);
    fixture.expect_exit("check", 0, &["source crm and the warehouse answer"]);
    fixture.run_json("reload crm:customers");
    sources.assert_rows("SELECT id FROM crm_customers ORDER BY id", &["7", "8"]);

    fixture.expect_exit("teardown --source crm", 0, &["(source crm)"]);
    fixture.source.execute("UPDATE customers SET segment = 'd' WHERE id = 2");
    write_single_source_package();
    let output = fixture.run_command("run --json").expect_exit(0, &["the source crm has left the package"]);
    assert_eq!(list_read_counts(&output.parse_json()), ["customers 1", "orders 1"]);
    sources.assert_rows("SELECT segment FROM customers WHERE id = 2 ORDER BY valid_from", &["a", "b", "c", "d"]);
    sources.assert_rows("SELECT count(*) FROM crm_customers", &["2"]);
    fixture.assert_verified();
}

#[test]
fn a_query_across_sources_is_reconciled_when_its_source_is_added_again() {
    const ORDERS: &str = "[[table]]\nsource = 'shop:orders'\n";
    const QUERY: &str = r#"
        [[table]]
        target = "segments"
        query = "SELECT o.id, c.segment FROM source('shop', 'orders') o JOIN source('crm', 'customers') c ON c.id = o.customer_id"
        "#;
    let sources = TwoSources::new(Sqlite, Sqlite, Sqlite);
    let TwoSources { fixture, crm } = &sources;
    sources.write_package(&format!("{ORDERS}{QUERY}"), None);
    fixture.run_load();
    fixture.source.execute("INSERT INTO orders VALUES (1, 1, 5, '2020-01-01'), (2, 2, 5, '2020-01-01')");
    crm.execute("INSERT INTO customers VALUES (1, 'a'), (2, 'b')");
    fixture.run_load();
    sources.assert_rows("SELECT id, segment FROM segments ORDER BY id", &["1|a", "2|b"]);

    fixture.write_package(&ORDERS.replace("shop:", ""));
    crm.execute("DELETE FROM customers WHERE id = 1");
    fixture.run_load();
    sources.write_package(&format!("{ORDERS}{QUERY}"), None);
    fixture.run_load();
    sources.assert_rows("SELECT id, segment FROM segments", &["2|b"]);
}

#[test]
fn a_gap_in_one_source_costs_the_other_no_version() {
    let sources = TwoSources::new(Sqlite, Postgres, Sqlite);
    let TwoSources { fixture, crm } = &sources;
    fixture.source.execute("INSERT INTO orders VALUES (1, 1, 10, '2020-01-01 00:00:00')");
    crm.execute("INSERT INTO customers VALUES (1, 'a')");
    sources.write_package(STAR, None);
    fixture.run_load();

    crm.execute(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()",
    );
    crm.execute("UPDATE customers SET segment = 'b'");
    fixture.source.execute("UPDATE orders SET amount = 11; UPDATE orders SET amount = 12");
    fixture.expect_exit("run", 3, &["crm", "held back until crm can be read: dim_customer, order_versions, revenue;"]);
    sources.assert_rows("SELECT amount FROM fact_order", &["12"]);
    sources.assert_rows("SELECT amount FROM order_versions", &["10"]);
    let status = fixture.run_command("status --json").expect_exit(3, &[]).parse_json();
    assert_eq!([0, 1].map(|index| status["sources"][index]["state"].clone()), ["gap", "ok"]);
    fixture.expect_exit("verify", 3, &["crm"]);
    fixture.run_json("verify version_orders");

    fixture.run_json("reload dim_customer");
    sources.assert_rows(
        "SELECT amount, segment FROM order_versions ORDER BY valid_from",
        &["10|a", "11|a", "12|a", "12|b"],
    );
    fixture.assert_verified();
}

#[test]
fn a_follower_goes_on_without_a_source_and_reconnects() {
    let sources = TwoSources::new(Sqlite, Postgres, Sqlite);
    let TwoSources { fixture, crm } = &sources;
    let Backend::Postgres { name, .. } = &crm.backend else { unreachable!() };
    let other_database = Database::new(Postgres);
    crm.execute("INSERT INTO customers VALUES (1, 'a')");
    sources.write_package(STAR, None);
    fixture.run_load();
    let server = StatusServer::start(fixture, "run --follow");
    server.wait_for_metric(r#"nightload_source_up{package="shop",source="crm"} 1"#);

    other_database.execute(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false"));
    crm.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()");
    server.wait_for_health(503, "source_down");
    crm.execute("UPDATE customers SET segment = 'b'");
    fixture.source.execute("INSERT INTO orders VALUES (1, 1, 10, datetime('now', '+1 second'))");
    let get_segment = || {
        let query = "SELECT d.segment FROM fact_order f JOIN dim_customer d ON d.customer_sk = f.customer_sk";
        fixture.warehouse.query_value(query)
    };
    wait_until("the fact is loaded without its dimension's source", || get_segment() == "a");
    server.wait_for_metric(r#"nightload_source_up{package="shop",source="crm"} 0"#);
    fixture.expect_exit("status", 1, &["source down", "source crm: "]);

    other_database.execute(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true"));
    wait_until("the fact points to the version that was held back", || get_segment() == "b");
    wait_until("the join catches up", || fixture.warehouse.query_value("SELECT segment FROM order_versions") == "b");
    server.wait_for_health(200, "ok");
    server.process.signal("TERM");
    server.process.wait().expect_exit(0, &["held back until crm"]);
    fixture.assert_verified();
}

#[test]
fn sources_of_any_capture_method_are_joined() {
    let sources = TwoSources::new(SqlServer, Postgres, Postgres);
    let TwoSources { fixture, crm } = &sources;
    crm.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, note text, changed_at timestamp);
         INSERT INTO orders VALUES (1, 'first', now()); INSERT INTO customers VALUES (1, 'a')",
    );
    fixture.source.execute("INSERT INTO orders VALUES (1, 1, 10, '2020-01-01')");
    let tables = r#"
        [[table]]
        source = "crm:orders"
        target = "notes"
        capture = "timestamp"
        cursor = "changed_at"
        [[table]]
        source = "crm:customers"
        [[table]]
        source = "shop:orders"
        capture = "tracking"
        join.c = { source = "crm:customers", on = "customer_id" }
        join.n = { source = "crm:orders", on = "id" }
        add = { segment = "c.segment", note = "n.note" }
        "#;
    sources.write_package(tables, None);
    fixture.run_load();
    crm.execute("UPDATE orders SET note = 'second', changed_at = now(); UPDATE customers SET segment = 'b'");
    fixture.source.execute("UPDATE orders SET amount = 11");
    fixture.run_load();
    sources.assert_rows("SELECT amount, segment, note FROM orders", &["11|b|second"]);
    fixture.assert_verified();
}
