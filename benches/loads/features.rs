//! What each feature and command costs beside a plain copy, and how that grows with the tables.

use test_support::clickhouse;

use crate::environment::{Environment, Package, format_copy_tables, format_shop_tables};
use crate::report::Report;

const EXAMPLE: &str = include_str!("../../examples/shop/nightload.toml");

const SALES: &str = "
[[table]]
source = 'order_lines'
target = 'sales'
kind = 'fact'
join.o = { source = 'orders', on = ['order_id'] }
join.p = { source = 'products', on = ['product_id'] }
[table.select]
order_id = 't.order_id'
line_no = 't.line_no'
customer_id = 'o.customer_id'
status = 'o.status'
ordered_at = 'o.ordered_at'
sku = 'p.sku'
amount = 't.quantity * t.unit_price'
";

fn list_log_packages() -> [(&'static str, String); 4] {
    [
        ("plain copy", format_shop_tables("")),
        ("soft deletes", format_shop_tables("deletes = 'soft'")),
        ("history and lookups", EXAMPLE[EXAMPLE.find("[[table]]").unwrap()..].to_owned()),
        ("fact of three tables", SALES.to_owned()),
    ]
}

fn create_packages<'a>(
    environment: &'a Environment,
    shop: &str,
    all: impl IntoIterator<Item = (&'static str, String)>,
) -> Vec<Package<'a>> {
    let package = |(name, tables): (&str, String)| {
        let id = format!("{:08x}", fastrand::u32(..));
        let is_sqlite = name.contains("SQLite");
        let warehouse =
            if is_sqlite { format!("sqlite:{id}.db") } else { environment.recreate_warehouse(&format!("w{id}")) };
        environment.create_package(name, shop, &warehouse, &tables)
    };
    all.into_iter().filter(|(name, _)| environment.is_selected(name)).map(package).collect()
}

pub fn run(environment: &Environment) -> Report {
    let (mut report, scale) = (Report::default(), environment.options.scale.into());
    let shop = environment.create_shop_database(scale);
    let others = [
        ("into SQLite", format_shop_tables("")),
        ("full capture", format_shop_tables("capture = 'full'")),
        (
            "timestamp capture, customers only",
            format_copy_tables(["customers"], "capture = 'timestamp'\ncursor = 'updated_at'"),
        ),
    ];
    let mut packages = create_packages(environment, &shop, list_log_packages().into_iter().chain(others));
    let is_requested = environment.is_selected("into ClickHouse");
    if is_requested && !clickhouse::is_available() {
        eprintln!("skipping ClickHouse: pip install -r tests/clickhouse/requirements.txt");
    }
    let clickhouse = (is_requested && clickhouse::is_available()).then(clickhouse::Database::new);
    packages.extend(
        clickhouse.iter().map(|database| {
            environment.create_package("into ClickHouse", &shop, &database.url, &format_shop_tables(""))
        }),
    );
    packages.iter().for_each(|package| report.add("First load", &package.name, package.first_load()));
    for day in 1..=environment.options.rounds {
        environment.run_workload_script(&shop, "day", scale, day);
        for command in ["run --dry-run", "changes", "status"] {
            report.add("With a day pending", command, packages[0].time(command));
        }
        packages.iter().for_each(|package| report.add("One day", &package.name, package.catch_up()));
    }
    for (work, command) in [("Nothing to load", "run"), ("verify", "verify"), ("reload", "reload")] {
        packages.iter().for_each(|package| report.add(work, &package.name, package.time(command)));
    }
    report
}

pub fn measure_growth(environment: &Environment) -> Report {
    let (mut report, small) = (Report::default(), f64::from(environment.options.scale) / 5.0);
    let shops = [small, small * 10.0].map(|scale| {
        let shop = environment.create_shop_database(scale);
        let packages = create_packages(environment, &shop, list_log_packages());
        for package in &packages {
            package.first_load();
        }
        (format!("scale {scale}"), shop, packages)
    });
    for day in 1..=environment.options.rounds {
        for (size, shop, packages) in &shops {
            environment.run_workload_script(shop, "day", small, day);
            packages.iter().for_each(|package| report.add(&package.name, size, package.catch_up()));
        }
    }
    for package in shops.iter().flat_map(|(_, _, packages)| packages) {
        package.time("verify");
    }
    report
}
