//! `nightload import-ssis`: writes a package file from SSIS packages.

use std::path::PathBuf;

use nightload_core::Result;

use super::package_file::{create_file, format_next_steps, require_absent};
use super::{CommandStatus, GlobalOptions};
use crate::ssis::{Import, Options, import};

/// Turn SSIS packages and their CDC state into a package file
#[derive(clap::Args)]
#[command(after_help = "\
The state is read from the server that the packages name. SQL logins take their
passwords from SOURCE_PASSWORD and WAREHOUSE_PASSWORD; none is written to the file.

Examples:
  nightload import-ssis InitialLoad.dtsx IncrementalLoad.dtsx
  nightload import-ssis project/ --offline --state TFEND/CS/0x0000002A000001F00003/")]
pub struct Args {
    /// All packages of the load (.dtsx), connection managers kept elsewhere (.conmgr), or their directory
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The value of cdc_states.state to take over; once for each state that the packages keep
    #[arg(long, value_name = "TEXT")]
    state: Vec<String>,
    /// Connect to no database
    #[arg(long)]
    offline: bool,
    /// Accept the servers' certificates unchecked, and write that into the file
    #[arg(long)]
    trust_server_certificate: bool,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let path = &options.config;
    require_absent(path)?;
    let Args { files, state: states, offline, trust_server_certificate } = args;
    let import = import(&files, &Options { states, offline, trust_server_certificate })?;
    create_file(path, &import.text)?;
    options.output().print(&import, || {
        let next_steps = format_next_steps(&import.variables);
        format!("{}\n\nWrote {}. {next_steps}\n{}", format_report(&import), path.display(), import.format_counts())
    })?;
    Ok(CommandStatus::Success)
}

fn format_report(import: &Import) -> String {
    let mut lines = Vec::new();
    for table in &import.tables {
        let target = table.target.as_deref().unwrap_or("?");
        let origin = if table.query.is_some() { "query" } else { &table.source };
        lines.push(format!("{origin} -> {target} (capture: {}, deletes: {})", table.capture, table.deletes));
        lines.extend(table.missing.iter().map(|reason| format!("  missing: {reason}")));
        lines.extend(table.review.iter().map(|note| format!("  review: {note}")));
    }
    if !import.not_translated.is_empty() {
        lines.push("\nNot translated:".to_owned());
        lines.extend(import.not_translated.iter().map(|item| format!("  {item}")));
    }
    format!("{}\n\n{}", lines.join("\n"), import.state)
}
