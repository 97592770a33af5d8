//! From one SQLite file into another, beside a loop over the bare driver that keeps no position and checks nothing.

use std::path::Path;
use std::time::Instant;

use rusqlite::{Connection, params_from_iter};

use crate::environment::{Environment, format_copy_tables};
use crate::report::{Report, Timing};

const TABLE: &str =
    "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, total REAL, status TEXT, note TEXT)";

pub fn run(environment: &Environment) -> Report {
    let mut report = Report::default();
    for round in 0..environment.options.rounds {
        let [source, ours, bare] =
            ["source", "ours", "bare"].map(|name| environment.directory.path().join(format!("{name}{round}.db")));
        let shop = open(&source);
        shop.execute_batch(&format!(
            "{TABLE}; WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {}000000)
             INSERT INTO orders SELECT n, n * 7919 % 50000, n * 0.01, 'paid', 'leave it at number ' || n FROM numbers",
            environment.options.scale
        ))
        .unwrap();
        open(&bare).execute_batch(TABLE).unwrap();
        let [from, to] = [&source, &ours].map(|file| format!("sqlite:{}", file.display()));
        let package = environment.create_package("nightload", &from, &to, &format_copy_tables(["orders"], ""));
        report.add("First load", "bare driver", pipe(&shop, "SELECT * FROM orders", &bare));
        report.add("First load", "nightload", package.time("run"));

        shop.execute_batch("UPDATE orders SET status = 'shipped' WHERE customer < 2000").unwrap();
        let log = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB 'nightload_*_changes'";
        let log: String = shop.query_row(log, (), |row| row.get(0)).unwrap();
        let changes = format!("SELECT v0, v1, v2, v3, v4 FROM {log} WHERE v0 IS NOT NULL ORDER BY id");
        report.add("4% changed", "bare driver", pipe(&shop, &changes, &bare));
        report.add("4% changed", "nightload", package.time("run"));
        package.time("verify");
    }
    report
}

fn open(file: &Path) -> Connection {
    let connection = Connection::open(file).unwrap();
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").unwrap();
    connection
}

fn pipe(source: &Connection, select: &str, target: &Path) -> Timing {
    let (start, target) = (Instant::now(), open(target));
    target.execute_batch("BEGIN").unwrap();
    let mut insert = target.prepare("REPLACE INTO orders VALUES (?, ?, ?, ?, ?)").unwrap();
    let mut select = source.prepare(select).unwrap();
    let mut rows = select.query(()).unwrap();
    while let Some(row) = rows.next().unwrap() {
        insert.execute(params_from_iter((0..5).map(|index| row.get_ref_unwrap(index)))).unwrap();
    }
    drop(insert);
    target.execute_batch("COMMIT").unwrap();
    drop(target);
    Timing { seconds: start.elapsed().as_secs_f64(), bytes: None }
}
