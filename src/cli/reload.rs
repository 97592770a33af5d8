//! `nightload reload`: takes a new snapshot of tables.

use nightload_core::Result;
use nightload_engine::pipeline::{RunOptions, load};

use super::{CommandStatus, GlobalOptions, install_signal_handler};

/// Read tables in full and reconcile them, keeping surrogate keys, history and flagged rows
#[derive(clap::Args)]
#[command(after_help = "\
A table that has lost changes is reloaded whether or not it is named.

Examples:
  nightload reload
  nightload reload dim_customer fact_orders
  nightload reload --replace regions")]
pub struct Args {
    /// Targets or source tables; all of them by default
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Start the tables afresh: their surrogate keys, history and flagged rows are lost
    #[arg(long)]
    replace: bool,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    install_signal_handler()?;
    let run_options = RunOptions { reload: Some(args.tables), replace: args.replace, ..RunOptions::default() };
    load(&options.read_package()?, run_options, &mut |run| options.output().print_run(run))?;
    Ok(CommandStatus::Success)
}
