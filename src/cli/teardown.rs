//! `nightload teardown`: removes capture from the source.

use nightload_core::Result;
use nightload_engine::commands::admin;

use super::{CommandStatus, GlobalOptions};

/// Remove what `setup` added to the source; loaded data stays
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nightload teardown
  nightload teardown --capture nightload_shop_3fa81c09d2")]
pub struct Args {
    /// Remove this capture instead, such as one whose warehouse is gone
    #[arg(long, value_name = "NAME")]
    capture: Option<String>,
    /// Only this one of the sources under [sources]
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = options.read_package()?;
    let removed = admin::teardown(&package, args.source.as_deref(), args.capture.as_deref())?;
    options.output().print_actions(
        &package.name,
        "removed",
        &removed,
        |object| format!("removed {object}"),
        "There was nothing to remove.",
    )?;
    Ok(CommandStatus::Success)
}
