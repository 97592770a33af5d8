//! `nightload cleanup`: frees the captured changes that every package has loaded.

use nightload_core::Result;
use nightload_engine::commands::admin;

use super::{CommandStatus, GlobalOptions};

/// Free captured changes that every package has loaded, and set how long the source keeps them
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  nightload run && nightload cleanup")]
pub struct Args {}

pub fn run(options: &GlobalOptions) -> Result<CommandStatus> {
    let package = options.read_package()?;
    options.output().print_actions(
        &package.name,
        "done",
        &admin::cleanup(&package)?,
        String::clone,
        "There was nothing to free.",
    )?;
    Ok(CommandStatus::Success)
}
