//! From SQL Server to SQL Server: a first load and one day, at two table sizes.
//!
//! With `NIGHTLOAD_TEST_SQLSERVER` it reports times. On the stand-in, whose times say nothing, it reports counts.

use std::process::Command;

use test_support::sqlserver::{Database, shop};

use crate::Options;
use crate::report::{Report, time_command};

const COUNT_HEADING: &str = "| Work | Orders | Database | Statements | Round trips | Bytes to it | Bytes from it |\n|---|---:|---|---:|---:|---:|---:|\n";

pub fn run(options: &Options) -> String {
    let mut times = Report::default();
    let mut counts = String::new();
    let orders_per_scale = if Database::new().take_usage().is_some() { 2_000 } else { 320_000 };
    let order_count = options.scale * orders_per_scale;
    for order_count in [order_count / 10, order_count] {
        let databases = [Database::new(), Database::new()];
        let [source, warehouse] = &databases;
        shop::create_shop(source, order_count);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, shop::format_package(source, warehouse)).unwrap();
        let time_nightload =
            |command| time_command(Command::new(&options.nightload).args([command, "-c"]).arg(file.path()));

        for (work, day) in [("First load", None), ("One day", Some(1))] {
            if let Some(day) = day {
                shop::run_day(source, day);
            }
            databases.iter().for_each(|database| _ = database.take_usage());
            times.add(work, &format!("{order_count} orders"), time_nightload("run"));
            for (role, database) in [("source", source), ("warehouse", warehouse)] {
                let Some(usage) = database.take_usage() else { continue };
                counts += &format!(
                    "| {work} | {order_count} | {role} | {} | {} | {} | {} |\n",
                    usage.statement_count, usage.round_trip_count, usage.received_bytes, usage.sent_bytes
                );
            }
        }
        time_nightload("verify");
    }
    if counts.is_empty() { times.to_string() } else { format!("{COUNT_HEADING}{counts}") }
}
