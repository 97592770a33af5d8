//! `nightload init`: writes a package file from the source's catalog.

use std::path::Path;

use nightload_connectors::REGISTRY;
use nightload_core::Result;
use nightload_engine::commands::init::{InitOptions, propose_additions, propose_package};

use super::package_file::{append_tables, create_file, format_next_steps, require_absent};
use super::{CommandStatus, GlobalOptions};

/// Write a package file from the source's catalog
#[derive(clap::Args)]
#[command(after_help = "\
A password in a URL is not written to the file; a variable takes its place.

Examples:
  nightload init --source postgres://etl@db1/shop --warehouse postgres://etl@db2/dwh --schema sales
  nightload init --source sqlite:shop.db --warehouse sqlite:dwh.db --copy -c shop.toml
  nightload init --add --schema purchasing")]
pub struct Args {
    /// The database to read
    #[arg(long, value_name = "URL", required_unless_present = "add")]
    source: Option<String>,
    /// The database to load
    #[arg(long, value_name = "URL", required_unless_present = "add")]
    warehouse: Option<String>,
    /// The package's name; by default the file's, or its directory's for nightload.toml
    #[arg(long)]
    name: Option<String>,
    /// Load only the tables of this source schema; repeat it for several
    #[arg(long = "schema", value_name = "NAME")]
    schemas: Vec<String>,
    /// Append the source tables that the existing package file does not load
    #[arg(long, conflicts_with_all = ["source", "warehouse", "name"])]
    add: bool,
    /// Write plain copies, and no dimensions or facts
    #[arg(long)]
    copy: bool,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let init_options = InitOptions { schemas: args.schemas, copy_only: args.copy };
    // The urls are absent exactly if --add is given.
    let Some((source, warehouse)) = args.source.zip(args.warehouse) else { return add_tables(options, &init_options) };
    let path = &options.config;
    require_absent(path)?;
    let name = args.name.map_or_else(|| get_default_name(path), Ok)?;
    let output_directory = path.parent().unwrap_or(Path::new(""));
    let proposal = propose_package(REGISTRY, &name, &source, &warehouse, output_directory, &init_options)?;
    create_file(path, &proposal.text)?;
    let object = serde_json::json!({ "package": name, "file": path, "tables": proposal.table_count, "variables": proposal.variables });
    options.output().print(&object, || {
        let next_steps = format_next_steps(&proposal.variables);
        format!("Wrote {} with {} tables. {next_steps}", path.display(), proposal.table_count)
    })?;
    Ok(CommandStatus::Success)
}

fn add_tables(options: &GlobalOptions, init_options: &InitOptions) -> Result<CommandStatus> {
    let path = &options.config;
    let package = options.read_package()?;
    let proposal = propose_additions(&package, init_options)?;
    if proposal.table_count > 0 {
        append_tables(path, &proposal.text)?;
    }
    let object = serde_json::json!({ "package": package.name, "file": path, "tables": proposal.table_count, "variables": proposal.variables });
    options.output().print(&object, || match proposal.table_count {
        0 => format!("There is no table to add to {}.", path.display()),
        count => format!("Added {count} tables to {}. {}", path.display(), format_next_steps(&proposal.variables)),
    })?;
    Ok(CommandStatus::Success)
}

/// Packages that share a warehouse need names that differ, so the default must not be the same for all.
fn get_default_name(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    let file_stem = path.file_stem().filter(|stem| *stem != "nightload");
    Ok(file_stem
        .or_else(|| path.parent()?.file_name())
        .map_or("main".into(), |name| name.to_string_lossy().into_owned()))
}
