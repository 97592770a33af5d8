//! `nightload rejects`: prints the rows that could not be loaded.

use nightload_core::Result;
use nightload_engine::pipeline::WarehouseSession;
use nightload_engine::state::ListedReject;

use super::output::format_table;
use super::{CommandStatus, GlobalOptions};

/// Show the rows in quarantine, and the versions that were left out
#[derive(clap::Args)]
#[command(after_help = "\
A row leaves the quarantine when a run loads a correction of it.

Examples:
  nightload rejects
  nightload rejects --json")]
pub struct Args {}

pub fn run(options: &GlobalOptions) -> Result<CommandStatus> {
    let package = options.read_package()?;
    let rejects = WarehouseSession::open(&package)?.list_rejects()?;
    options.output().print(&serde_json::json!({ "package": package.name, "rejects": rejects }), || {
        let header = ["table", "key", "committed", "state", "error"];
        if rejects.is_empty() {
            "No row has been rejected.".to_owned()
        } else {
            format_table(&header, header.len(), rejects.iter().map(build_row))
        }
    })?;
    Ok(CommandStatus::Success)
}

fn build_row(reject: &ListedReject) -> Vec<String> {
    let state = if reject.quarantined { "quarantined" } else { "replaced" };
    let committed_at = format!("{:.0}", reject.committed_at);
    vec![reject.target.clone(), reject.key.clone(), committed_at, state.to_owned(), reject.error.clone()]
}
