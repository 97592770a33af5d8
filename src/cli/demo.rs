//! `nightload demo`: loads a sample SQLite database, and writes only to its own directory.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nightload_connectors::REGISTRY;
use nightload_connectors::sqlite::client::{Sqlite, convert_error};
use nightload_core::cancellation::{request_cancellation, sleep_unless_cancelled};
use nightload_core::threads::resume_if_panicked;
use nightload_core::{Error, Result};
use nightload_engine::commands::verify::Comparison;
use nightload_engine::config::Package;
use nightload_engine::pipeline::{RunOptions, Schedule, load};
use nightload_engine::state::Run;

use super::output::{Output, format_duration, format_table};
use super::{CommandStatus, GlobalOptions, install_signal_handler, serve, verify};
use crate::monitor;

const PACKAGE: &str = include_str!("../../examples/shop/nightload.toml");
const SHOP: &str = include_str!("../../examples/shop/shop.sql");
const DAY: &str = include_str!("../../examples/shop/day.sql");

const VERSIONS_QUERY: &str = "SELECT customer_sk, customer_id, segment, substr(valid_from, 1, 19), substr(valid_to, 1, 19), is_deleted
    FROM dim_customer WHERE customer_id = (SELECT min(customer_id) FROM dim_customer WHERE NOT is_current) ORDER BY valid_from";

/// Build a sample shop in SQLite, load it as a star schema, change it, load again and verify
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nightload demo
  nightload demo --dir shop && nightload history -c shop/nightload.toml
  nightload demo --serve")]
pub struct Args {
    /// Keep the databases and the package file in this new directory
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Then go on selling and loading, and serve the status page
    #[arg(long)]
    serve: bool,
    /// Where to serve it
    #[arg(long, requires = "serve", value_name = "ADDR", default_value = serve::DEFAULT_ADDRESS, value_parser = serve::parse_address)]
    listen: SocketAddr,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    install_signal_handler()?;
    let temporary = tempfile::tempdir()?;
    let directory = args.dir.as_deref().unwrap_or(temporary.path());
    std::fs::create_dir_all(directory)?;
    if directory.read_dir()?.next().is_some() {
        return Err(Error::setup(format!("{} is not empty", directory.display()), "name a new directory"));
    }
    let print_step =
        |text: &str| if options.json { Ok(()) } else { Output { json: false }.print(&(), || text.to_owned()) };
    let path = directory.join("nightload.toml");
    std::fs::write(&path, PACKAGE)?;
    let package = Arc::new(Package::read(&path, REGISTRY)?);
    let load_once = || -> Result<Option<Run>> {
        let mut last_run = None;
        load(&package, RunOptions::default(), &mut |run| {
            last_run = Some(run.clone());
            if options.json { Ok(()) } else { options.output().print_run(run) }
        })?;
        Ok(last_run)
    };

    let shop = Sqlite::open(&directory.join("shop.db"), true)?;
    shop.db.execute_batch(SHOP).map_err(convert_error)?;
    print_step("1. The first load copies the shop in full.")?;
    let first = load_once()?;
    shop.db.execute_batch(DAY).map_err(convert_error)?;
    print_step("\n2. After a day of sales, the next load reads only the changes.")?;
    let second = load_once()?;
    let tables = nightload_engine::commands::verify::verify(&package, &[])?;
    let is_equal = tables.iter().all(Comparison::is_equal);
    let [full, incremental] = [&first, &second].map(|run| run.as_ref().map_or(0.0, |run| run.seconds));
    let versions = format_versions(directory)?;
    let object = serde_json::json!({
        "package": package.name, "full_seconds": full, "incremental_seconds": incremental,
        "first_load": first, "incremental_load": second, "ok": is_equal, "tables": tables,
    });
    options.output().print(&object, || {
        format!(
            "\n3. dim_customer keeps each customer's history.\n{versions}\n4. Every row is compared with the source.\n{}\nFull load {}, incremental load {}. The warehouse {} the source.",
            verify::format_comparisons(&tables),
            format_duration(full),
            format_duration(incremental),
            if is_equal { "equals" } else { "differs from" }
        )
    })?;
    if args.serve {
        let url = monitor::serve(package.clone(), args.listen, Some(Duration::from_secs(60)))?;
        print_step(&format!("\nThe shop goes on selling, and its status page is at {url} until Ctrl-C."))?;
        load_while_selling(&package, shop)?;
    }
    Ok(CommandStatus::from_check(is_equal))
}

/// Adds a day of sales every few seconds and loads at an interval, until cancelled.
fn load_while_selling(package: &Package, shop: Sqlite) -> Result<()> {
    std::thread::scope(|scope| {
        let writer = scope.spawn(move || -> Result<()> {
            while sleep_unless_cancelled(Duration::from_millis(fastrand::u64(1500..6000))).is_ok() {
                shop.db.execute_batch(DAY).map_err(convert_error)?;
            }
            Ok(())
        });
        let load_result = load(
            package,
            RunOptions { schedule: Schedule::Every(Duration::from_secs(12)), ..RunOptions::default() },
            &mut |_| Ok(()),
        );
        request_cancellation();
        load_result.and(resume_if_panicked(writer.join()))
    })
}

fn format_versions(directory: &Path) -> Result<String> {
    let rows = Sqlite::open(&directory.join("warehouse.db"), false)?.query(VERSIONS_QUERY, ())?;
    let header = ["customer_sk", "customer_id", "segment", "valid_from", "valid_to", "is_deleted"];
    Ok(format_table(
        &header,
        header.len(),
        rows.into_iter().map(|row| row.0.into_iter().map(Option::unwrap_or_default).collect()),
    ))
}
