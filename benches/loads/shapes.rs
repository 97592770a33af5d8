//! Tables and changes that are nothing like the shop's.

use std::time::Duration;

use test_support::proxy::start_proxy;

use crate::environment::{Environment, format_copy_tables, query_text};
use crate::report::Report;

struct Shape {
    name: &'static str,
    tables: usize,
    /// The select list of a table's row `n`, whose key is `id`.
    row: String,
    rows: u32,
    /// Done to each table in each round.
    change: &'static str,
    /// Run in the warehouse after the first load.
    indexes: &'static str,
    round_trip: Duration,
}

fn list_shapes() -> Vec<Shape> {
    const REST: &str = "0 AS version, md5(n::text) AS label, n * 0.01 AS amount";
    let plain = || Shape {
        name: "",
        tables: 1,
        row: format!("n AS id, {REST}"),
        rows: 1_000_000,
        change: "UPDATE {t} SET version = version + 1, amount = amount + 1 WHERE label < '19'",
        indexes: "",
        round_trip: Duration::ZERO,
    };
    let many: String = (4..200).map(|index| format!(", n + {index} AS c{index}")).collect();
    let megabyte = "(SELECT string_agg(md5((n + k)::text), '') FROM generate_series(1, 32768) k)";
    let far = Duration::from_millis(20);
    vec![
        Shape { name: "a tenth of 1M rows, integer key", ..plain() },
        Shape { name: "the same, UUID key", row: format!("md5('k' || n)::uuid AS id, {REST}"), ..plain() },
        Shape {
            name: "the same, text key",
            row: format!("'customer/europe/north/' || md5('k' || n) AS id, {REST}"),
            ..plain()
        },
        Shape {
            name: "the same, three more indexes",
            indexes: "CREATE INDEX ON t0 (version); CREATE INDEX ON t0 (label); CREATE INDEX ON t0 (amount)",
            ..plain()
        },
        Shape { name: "the same, 20 ms away", round_trip: far, ..plain() },
        Shape { name: "100,000 deletes", change: "DELETE FROM {t} WHERE id % 10 = {round}", ..plain() },
        Shape {
            name: "one row, 20,000 commits",
            rows: 1,
            change: "DO 'BEGIN SET synchronous_commit = off; FOR n IN 1..20000 LOOP UPDATE {t} SET version = n; COMMIT; END LOOP; END'",
            ..plain()
        },
        Shape {
            name: "one transaction of 3M rows",
            rows: 3_000_000,
            change: "UPDATE {t} SET version = version + 1",
            ..plain()
        },
        Shape {
            name: "a tenth of 100,000 rows of 200 columns",
            row: format!("n AS id, {REST}{many}"),
            rows: 100_000,
            ..plain()
        },
        Shape {
            name: "400 values of 1 MB, half changed",
            row: format!("n AS id, {REST}, {megabyte} AS body"),
            rows: 400,
            change: "UPDATE {t} SET version = version + 1, body = CASE id % 2 WHEN 0 THEN body ELSE body || '.' END",
            ..plain()
        },
        Shape { name: "500 tables of 200 rows", tables: 500, rows: 200, ..plain() },
        Shape { name: "500 tables, 20 ms away", tables: 500, rows: 200, round_trip: far, ..plain() },
    ]
}

pub fn run(environment: &Environment) -> Report {
    let mut report = Report::default();
    for shape in list_shapes().into_iter().filter(|shape| environment.is_selected(shape.name)) {
        let (source, warehouse) =
            (environment.source.create_database("shape"), environment.recreate_warehouse("shape"));
        let tables: Vec<_> = (0..shape.tables).map(|index| format!("t{index}")).collect();
        let on_each = |statement: &str| {
            for tables in tables.chunks(100) {
                query_text(
                    &source,
                    &tables.iter().map(|table| statement.replace("{t}", table) + ";").collect::<String>(),
                );
            }
        };
        on_each(&format!(
            "CREATE TABLE {{t}} AS SELECT {} FROM generate_series(1, {}) n; ALTER TABLE {{t}} ADD PRIMARY KEY (id)",
            shape.row, shape.rows
        ));
        query_text(&source, "VACUUM (FREEZE, ANALYZE)");
        let [from, to] = [&source, &warehouse].map(|url| match shape.round_trip {
            Duration::ZERO => url.clone(),
            delay => start_proxy(url, &Default::default(), delay / 2),
        });
        let package = environment.create_package(
            shape.name,
            &from,
            &to,
            &format_copy_tables(tables.iter().map(String::as_str), ""),
        );
        report.add("First load", shape.name, package.first_load());
        query_text(&warehouse, shape.indexes);
        for round in 0..environment.options.rounds {
            on_each(&shape.change.replace("{round}", &round.to_string()));
            report.add("Changes", shape.name, package.catch_up());
        }
        report.add("Nothing to load", shape.name, package.time("run"));
        report.add("verify", shape.name, package.time("verify"));
        environment.clear();
    }
    report
}
