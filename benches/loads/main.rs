//! Times the `nightload` command beside its peers, on servers that it starts and data that it makes.
//!
//!     cargo bench --bench loads -- [--scale 5] [--rounds 3] [SUITE]...

#![allow(clippy::unwrap_used)]

mod by_hand;
mod contender;
mod environment;
mod features;
mod mysql;
mod peers;
mod queries;
mod report;
mod shapes;
mod sqlite;
mod sqlserver;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
pub struct Options {
    #[arg(value_enum, default_values_t = Suite::value_variants().to_vec())]
    suites: Vec<Suite>,
    /// The shop's size, in units of about a million rows
    #[arg(long, default_value_t = 5)]
    scale: u32,
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// Leave out the contenders, packages and shapes whose names contain this
    #[arg(long)]
    skip: Vec<String>,
    /// A directory with another shop.sql, day.sql and correction.sql for the same tables
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/loads/workload"))]
    workload: PathBuf,
    /// Give the PostgreSQL warehouse 32 MB of buffers, and evict its files from the system's cache before each load
    #[arg(long)]
    cold_warehouse: bool,
    #[arg(long, default_value = env!("CARGO_BIN_EXE_nightload"))]
    nightload: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// First load, one day and a mass correction, of plain copies and a star schema, beside native replication
    Native,
    /// The same of plain copies, beside a full reload and ingestr
    Peers,
    /// Each feature and command, beside a plain copy
    Features,
    /// The same changes to tables of a fifth and of twice the scale
    Growth,
    /// Tables and changes that are nothing like the shop's
    Shapes,
    /// From one SQLite file into another, beside the bare driver
    Sqlite,
    /// One day with a query for revenue by region and status, beside the plain copy alone
    QueryRevenue,
    /// Each incremental shape of query, with the same changes to tables of a fifth and of twice the scale
    QueryGrowth,
    /// From SQL Server to SQL Server: statements, round trips and bytes, or times on a real server
    Sqlserver,
    /// From MySQL: one day beside MySQL's own replica, and the memory for one large transaction
    Mysql,
}

fn main() {
    let environment = environment::Environment::start(Options::parse());
    for suite in &environment.options.suites {
        let report = match suite {
            Suite::Native => peers::measure_native(&environment),
            Suite::Peers => peers::measure_peers(&environment).to_string(),
            Suite::Features => features::run(&environment).to_string(),
            Suite::Growth => features::measure_growth(&environment).to_string(),
            Suite::Shapes => shapes::run(&environment).to_string(),
            Suite::Sqlserver => sqlserver::run(&environment.options),
            Suite::QueryRevenue => queries::measure_revenue(&environment).to_string(),
            Suite::QueryGrowth => queries::measure_growth(&environment).to_string(),
            Suite::Mysql => mysql::run(&environment).to_string(),
            Suite::Sqlite => sqlite::run(&environment).to_string(),
        };
        println!("{report}");
        environment.clear();
    }
}
