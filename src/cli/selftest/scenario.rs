//! The steps of `nightload selftest`.
//!
//! Invariant: each load is judged by the server's answers to the same queries in both databases.

use nightload_connectors::sqlserver::client::SqlServer;
use nightload_core::model::Severity;
use nightload_core::{Error, Result};
use nightload_engine::commands::admin::{cleanup, setup};
use nightload_engine::commands::check::check_package;
use nightload_engine::commands::verify::verify;
use nightload_engine::config::{Diagnostics, Package};
use nightload_engine::pipeline::{RunOptions, load};

type RunStep = fn(&mut Scenario<'_>) -> Result<()>;

pub const STEPS: [(&str, RunStep); 8] = [
    ("create the tables", |scenario| scenario.source.client.execute(include_str!("tables.sql"))),
    ("set up capture", |scenario| setup(scenario.package, None, false).map(drop)),
    ("check", |scenario| scenario.check_prerequisites()),
    ("first load", |scenario| scenario.load_and_compare(&COMPARISONS)),
    ("load inserts, updates, key changes and deletes", |scenario| {
        scenario.source.client.execute(include_str!("changes.sql"))?;
        scenario.load_and_compare(&COMPARISONS)
    }),
    ("load a new column", |scenario| {
        scenario.source.client.execute("ALTER TABLE orders ADD channel varchar(10) NULL")?;
        scenario.source.client.execute("UPDATE orders SET channel = 'web' WHERE order_id % 2 = 0")?;
        scenario.load_and_compare(&[["SELECT order_id, channel FROM orders"; 2]])
    }),
    ("verify", |scenario| scenario.verify_tables()),
    ("clean up", |scenario| cleanup(scenario.package).map(drop)),
];

/// Queries of the source and of the warehouse that must have the same rows.
const COMPARISONS: [[&str; 2]; 4] = [
    [
        "SELECT customer_id, name, segment FROM customers",
        "SELECT customer_id, name, segment FROM customers WHERE is_current = 1 AND is_deleted = 0",
    ],
    [
        "SELECT order_id, customer_id, quantity, price, total, ordered_at FROM orders",
        "SELECT o.order_id, c.customer_id, o.quantity, o.price, o.total, o.ordered_at
         FROM orders o JOIN customers c ON c.customer_sk = o.customer_sk",
    ],
    ["SELECT document_id, title, body, attachment, details, created_at FROM documents"; 2],
    ["SELECT rate_id, rate, valid_on, starts_at FROM rates"; 2],
];

pub struct Scenario<'a> {
    package: &'a Package,
    source: SqlServer,
    warehouse: SqlServer,
}

impl<'a> Scenario<'a> {
    pub fn open(package: &'a Package, [source_url, warehouse_url]: &[String; 2]) -> Result<Self> {
        let connect = |url| SqlServer::connect(&package.parse_connection_string(url)?);
        Ok(Self { package, source: connect(source_url)?, warehouse: connect(warehouse_url)? })
    }

    fn check_prerequisites(&self) -> Result<()> {
        let diagnostics = check_package(self.package, &Diagnostics::default());
        match diagnostics.into_iter().find(|diagnostic| diagnostic.severity >= Severity::Risk) {
            Some(failure) => Err(Error { remedy: failure.remedy, ..Error::failed(failure.text) }),
            None => Ok(()),
        }
    }

    fn load_and_compare(&mut self, comparisons: &[[&str; 2]]) -> Result<()> {
        load(self.package, RunOptions::default(), &mut |_| Ok(()))?;
        for [source_query, warehouse_query] in comparisons {
            let expected_rows = query_sorted_rows(&mut self.source, source_query)?;
            let actual_rows = query_sorted_rows(&mut self.warehouse, warehouse_query)?;
            if expected_rows != actual_rows {
                let missing_row = expected_rows.iter().find(|row| actual_rows.binary_search(row).is_err());
                return Err(Error::failed(format!(
                    "`{source_query}` has {} rows in the source and {} in the warehouse; the first missing one: {:.200}",
                    expected_rows.len(),
                    actual_rows.len(),
                    missing_row.map_or("none", String::as_str)
                )));
            }
        }
        Ok(())
    }

    fn verify_tables(&self) -> Result<()> {
        match verify(self.package, &[])?.iter().find(|table| !table.is_equal()) {
            Some(table) => Err(Error::failed(format!("{} differs from the source", table.target))),
            None => Ok(()),
        }
    }
}

fn query_sorted_rows(server: &mut SqlServer, query: &str) -> Result<Vec<String>> {
    let mut rows: Vec<_> = server.client.query(query)?.iter().map(|row| format!("{:?}", row.0)).collect();
    rows.sort_unstable();
    Ok(rows)
}
