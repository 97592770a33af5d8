//! `nightload check`: prints the result of every precondition check, and changes nothing.

use nightload_connectors::REGISTRY;
use nightload_core::Result;
use nightload_core::model::{Diagnostic, Severity};
use nightload_engine::commands::check::check_package;
use nightload_engine::config::{Diagnostics, Package, decode_text};

use super::output::escape_control_characters;
use super::{CommandStatus, GlobalOptions};

/// Test every precondition, and give the fix for each that fails
#[derive(clap::Args)]
#[command(after_help = "\
Changes nothing. Exits with 4 if a check fails, or with 2 if the file has an invalid key or value.

Example:
  nightload check -c shop.toml")]
pub struct Args {}

pub fn run(options: &GlobalOptions) -> Result<CommandStatus> {
    let diagnostics = Diagnostics::default();
    let parsed = Package::parse_leniently(decode_text(&options.config)?, &options.config, REGISTRY, &diagnostics);
    let package = parsed.map_err(|error| diagnostics.add_error(error)).ok();
    let parse_error = diagnostics.get_first_error();
    let checks = match &package {
        Some(package) => check_package(package, &diagnostics),
        None => diagnostics.take_errors().into_iter().map(Diagnostic::from).collect(),
    };
    let has_passed = checks.iter().all(|diagnostic| diagnostic.severity < Severity::Risk);
    let line = |diagnostic: &Diagnostic| {
        let mark = ["ok  ", "warn", "FAIL", "FAIL"][diagnostic.severity as usize];
        let remedy = diagnostic
            .remedy
            .as_ref()
            .map(|remedy| format!("      fix: {}\n", escape_control_characters(remedy)))
            .unwrap_or_default();
        format!(
            "{mark}  {}\n{remedy}",
            diagnostic.text.lines().map(escape_control_characters).collect::<Vec<_>>().join("\n      ")
        )
    };
    let name = package.as_ref().map(|package| &package.name);
    let mut object = serde_json::json!({ "package": name, "ok": has_passed, "checks": checks });
    if let Some(error) = &parse_error {
        object["error"] = error.cause.clone().into();
        object["remedy"] = error.remedy.clone().into();
        object["exit_code"] = (CommandStatus::InvalidFile as u8).into();
    }
    options.output().print(&object, || checks.iter().map(line).collect())?;
    Ok(if parse_error.is_some() { CommandStatus::InvalidFile } else { CommandStatus::from_check(has_passed) })
}
