//! `nightload run`: loads once, at an interval, or continuously.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nightload_core::Result;
use nightload_core::model::DateTimeValue;
use nightload_core::model::time::parse_duration;
use nightload_engine::commands::pending::Backlog;
use nightload_engine::pipeline::{RunOptions, Schedule, load};

use super::{CommandStatus, GlobalOptions, install_signal_handler, serve};
use crate::monitor;

/// Load in full if needed, then everything that was committed before now
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("pace").conflicts_with_all(["until", "dry_run"]), after_help = "\
Examples:
  nightload run
  nightload run --until 2027-01-04T00:00:00+03:00
  nightload run --every 5m
  nightload run --follow --listen 127.0.0.1:9464")]
pub struct Args {
    /// Keep loading as commits come, until Ctrl-C or SIGTERM
    #[arg(long, group = "pace")]
    follow: bool,
    /// Keep loading at this interval
    #[arg(long, group = "pace", value_name = "SPAN", value_parser = parse_interval)]
    every: Option<Duration>,
    /// Stop at the last commit before this time; UTC unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<DateTimeValue>,
    /// Only count what would be loaded, and list copies, reconciliations and schema changes
    #[arg(long)]
    dry_run: bool,
    /// Also serve the status page and metrics
    #[arg(long, requires = "pace", value_name = "ADDR", value_parser = serve::parse_address)]
    listen: Option<SocketAddr>,
    /// Above this lag, the page turns red and /healthz answers 503
    #[arg(long, requires = "listen", value_name = "SPAN", value_parser = parse_duration)]
    max_lag: Option<Duration>,
}

fn parse_time(text: &str) -> Result<DateTimeValue, String> {
    DateTimeValue::parse_instant(text.trim()).ok_or_else(|| "write a time such as 2027-01-04T00:00:00Z".to_owned())
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    parse_duration(text).and_then(|interval| {
        if interval.is_zero() { Err("use --follow to load without a pause".to_owned()) } else { Ok(interval) }
    })
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = Arc::new(options.read_package()?);
    let output = options.output();
    if args.dry_run {
        output.print_dry_run(&Backlog::open(&package, false)?.dry_run(args.until)?)?;
        return Ok(CommandStatus::Success);
    }
    install_signal_handler()?;
    if let Some(address) = args.listen {
        monitor::serve(package.clone(), address, args.max_lag)?;
    }
    let schedule = args.every.map_or(if args.follow { Schedule::Follow } else { Schedule::Once }, Schedule::Every);
    load(&package, RunOptions { schedule, until: args.until, ..RunOptions::default() }, &mut |run| {
        output.print_run(run)
    })?;
    Ok(CommandStatus::Success)
}
