//! What a query adds to a day's load, and how that grows with the tables.

use crate::environment::{Environment, Package, format_shop_tables, query_text};
use crate::report::Report;

const REVENUE: &str = "
    SELECT c.region_id, o.status, count(*) AS line_count, sum(l.quantity * l.unit_price) AS revenue
    FROM order_lines l JOIN orders o ON o.order_id = l.order_id JOIN customers c ON c.customer_id = o.customer_id
    GROUP BY c.region_id, o.status";

/// In each, a change affects as many rows in a large shop as in a small one.
const SHAPES: [(&str, &str); 12] = [
    ("filter", "SELECT order_id, total * 2 AS doubled FROM orders WHERE status <> 'new'"),
    ("inner join", "SELECT o.order_id, o.status, c.region_id FROM orders o JOIN customers c USING (customer_id)"),
    (
        "outer join with a range",
        "SELECT c.customer_id, c.region_id, o.order_id FROM customers c
         LEFT JOIN orders o ON o.customer_id = c.customer_id AND o.total < c.credit_limit",
    ),
    (
        "semi join",
        "SELECT c.customer_id, c.region_id FROM customers c
         WHERE EXISTS (SELECT 1 FROM orders o WHERE o.customer_id = c.customer_id AND o.status = 'returned')",
    ),
    (
        "anti join",
        "SELECT c.customer_id, c.region_id FROM customers c
         WHERE NOT EXISTS (SELECT 1 FROM orders o WHERE o.customer_id = c.customer_id)",
    ),
    (
        "sum, count and avg",
        "SELECT status, count(*) AS order_count, sum(total) AS total, avg(total) AS average FROM orders GROUP BY status",
    ),
    ("max", "SELECT customer_id, max(total) AS largest FROM orders GROUP BY customer_id"),
    ("distinct", "SELECT DISTINCT status, customer_id % 100 AS bucket FROM orders"),
    ("except", "SELECT customer_id FROM customers EXCEPT SELECT customer_id FROM orders WHERE status = 'shipped'"),
    (
        "window",
        "SELECT order_id, sum(total) OVER (PARTITION BY customer_id ORDER BY order_id) AS running_total FROM orders",
    ),
    ("limit", "SELECT order_id, total FROM orders ORDER BY total DESC, order_id LIMIT 100"),
    ("sum over three tables", REVENUE),
];

fn format_query_table(sql: &str) -> String {
    format!("[[table]]\ntarget = 'result'\nquery = \"\"\"{sql}\"\"\"\n")
}

fn load_package<'a>(environment: &'a Environment, name: &str, shop: &str, tables: &str) -> Package<'a> {
    let warehouse = environment.recreate_warehouse(&format!("w{:08x}", fastrand::u32(..)));
    let package = environment.create_package(name, shop, &warehouse, tables);
    eprintln!("First load, {name}: {:.3} s", package.first_load().seconds);
    package
}

/// Panics unless the table `result` has the rows that the source gives for `sql`.
fn assert_result(package: &Package<'_>, shop: &str, sql: &str) {
    let columns = format!(
        "SELECT string_agg(key, ', ') FROM (SELECT * FROM ({sql}) q LIMIT 1) r, json_object_keys(to_json(r)) key"
    );
    let columns = query_text(shop, &columns);
    if columns.is_empty() {
        return assert_eq!(query_text(&package.warehouse, "SELECT count(*) FROM result"), "0", "{}", package.name);
    }
    let compute_checksum = |url: &str, rows: &str| {
        query_text(url, &format!("SELECT count(*), sum(hash_record(ROW({columns}))) FROM {rows} r"))
    };
    assert_eq!(
        compute_checksum(&package.warehouse, "result"),
        compute_checksum(shop, &format!("({sql})")),
        "{}",
        package.name
    );
}

pub fn measure_revenue(environment: &Environment) -> Report {
    let (mut report, scale) = (Report::default(), environment.options.scale.into());
    let shop = environment.create_shop_database(scale);
    let plain_tables = format_shop_tables("");
    let plain = load_package(environment, "plain copy", &shop, &plain_tables);
    let with_revenue = load_package(
        environment,
        "with revenue by region and status",
        &shop,
        &(plain_tables + &format_query_table(REVENUE)),
    );
    for day in 1..=environment.options.rounds {
        environment.run_workload_script(&shop, "day", scale, day);
        for package in [&plain, &with_revenue] {
            report.add(&format!("One day, scale {scale}"), &package.name, package.catch_up());
        }
    }
    assert_result(&with_revenue, &shop, REVENUE);
    report
}

pub fn measure_growth(environment: &Environment) -> Report {
    let (mut report, small_scale) = (Report::default(), f64::from(environment.options.scale) / 5.0);
    let shapes: Vec<_> = SHAPES.into_iter().filter(|(name, _)| environment.is_selected(name)).collect();
    let shops = [small_scale, small_scale * 10.0].map(|scale| {
        let shop = environment.create_shop_database(scale);
        let load_shape = |(name, sql): &(&str, &str)| load_package(environment, name, &shop, &format_query_table(sql));
        let packages: Vec<_> = shapes.iter().map(load_shape).collect();
        (format!("scale {scale}"), shop, packages)
    });
    for day in 1..=environment.options.rounds {
        for (size, shop, packages) in &shops {
            environment.run_workload_script(shop, "day", small_scale, day);
            packages.iter().for_each(|package| report.add(&package.name, size, package.catch_up()));
        }
    }
    for (_, shop, packages) in &shops {
        packages.iter().zip(&shapes).for_each(|(package, (_, sql))| assert_result(package, shop, sql));
    }
    report
}
