//! `nightload serve`: runs the status server without a loader.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use nightload_core::Result;
use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::model::time::parse_duration;

use super::{CommandStatus, GlobalOptions, install_signal_handler};
use crate::monitor::serve;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:9464";

/// Serve the status page, /metrics for Prometheus and /healthz
#[derive(clap::Args)]
#[command(after_help = "\
The page is read-only and has no login, so it listens on loopback unless told otherwise.

Examples:
  nightload serve
  nightload serve --listen 0.0.0.0:9464 --max-lag 15m")]
pub struct Args {
    /// An address and port, or a port on loopback
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS, value_parser = parse_address)]
    listen: SocketAddr,
    /// Above this lag, the page turns red and /healthz answers 503
    #[arg(long, value_name = "SPAN", value_parser = parse_duration)]
    max_lag: Option<Duration>,
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    match text.trim_start_matches(':').parse() {
        Ok(port) => Ok(SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port)),
        Err(_) => text
            .to_socket_addrs()
            .map_err(|error| error.to_string())?
            .next()
            .ok_or_else(|| "it names no address".to_owned()),
    }
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = Arc::new(options.read_package()?);
    install_signal_handler()?;
    let url = serve(package.clone(), args.listen, args.max_lag)?;
    options.output().print(&serde_json::json!({ "package": package.name, "url": url }), || url.clone())?;
    while sleep_unless_cancelled(Duration::from_secs(3600)).is_ok() {}
    Ok(CommandStatus::Success)
}
