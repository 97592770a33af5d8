//! `nightload setup`: turns capture on in the source.

use nightload_core::Result;
use nightload_engine::commands::admin::{self, Setup};
use nightload_engine::state::accept_move;

use super::{CommandStatus, GlobalOptions};

/// Turn capture on in the source; safe to repeat
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nightload setup
  nightload setup --print > capture.sql")]
pub struct Args {
    /// Print the script for a DBA instead of running it
    #[arg(long)]
    print: bool,
    /// The warehouse has failed over or moved, and the original is no longer loaded: keep its capture
    #[arg(long, conflicts_with = "print")]
    moved: bool,
    /// Only this one of the sources under [sources]
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = options.read_package()?;
    if args.moved {
        accept_move(&package)?;
    }
    let setups = admin::setup(&package, args.source.as_deref(), args.print)?;
    let is_changed = |setup: &Setup| !args.print && !setup.script.is_empty();
    let object = match setups.as_slice() {
        [setup] if !package.has_several_sources() => serde_json::json!({
            "package": package.name, "changed": is_changed(setup), "script": setup.script, "restrictions": setup.restrictions,
        }),
        _ => {
            let build_object = |setup: &Setup| {
                serde_json::json!({
                    "name": setup.source_name, "changed": is_changed(setup), "script": setup.script, "restrictions": setup.restrictions,
                })
            };
            let sources: Vec<_> = setups.iter().map(build_object).collect();
            serde_json::json!({ "package": package.name, "changed": setups.iter().any(is_changed), "sources": sources })
        }
    };
    options
        .output()
        .print(&object, || Vec::from_iter(setups.iter().map(|setup| format_setup(setup, args.print))).join("\n"))?;
    Ok(CommandStatus::Success)
}

fn format_setup(Setup { source_name, script, restrictions }: &Setup, is_printed: bool) -> String {
    let notes = |bullet: &str| restrictions.iter().map(|line| format!("{bullet} {line}\n")).collect::<String>();
    let text = match (is_printed, script.is_empty()) {
        (true, true) => "-- Capture is set up; there is nothing to run.".to_owned(),
        (true, false) => format!("{}{script}", notes("--")),
        (false, _) if restrictions.is_empty() => "No table is read from a log, so no capture is needed.".to_owned(),
        (false, was_on) => {
            format!("Capture {} on. While it is:\n{}", if was_on { "was already" } else { "is" }, notes("  -"))
        }
    };
    match source_name.as_str() {
        "" => text,
        _ if is_printed => format!("-- In the source {source_name}:\n{text}"),
        _ => format!("Source {source_name}: {text}"),
    }
}
