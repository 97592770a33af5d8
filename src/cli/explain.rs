//! `nightload explain`: prints how each table is maintained, and changes nothing.

use nightload_core::Result;
use nightload_engine::commands::explain::{TableExplanation, explain_tables};

use super::output::escape_control_characters;
use super::{CommandStatus, GlobalOptions};

/// Show each table's inputs and key, and how it is maintained
#[derive(clap::Args)]
#[command(after_help = "\
Changes nothing, and works before the first load.

Examples:
  nightload explain
  nightload explain --sql monthly_revenue")]
pub struct Args {
    /// Targets or source tables; all of them by default
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Also print the statements that apply a batch
    #[arg(long)]
    sql: bool,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = options.read_package()?;
    let tables = explain_tables(&package, &args.tables, args.sql)?;
    let object = serde_json::json!({ "package": package.name, "tables": tables });
    options.output().print(&object, || tables.iter().map(format_explanation).collect())?;
    Ok(CommandStatus::Success)
}

fn format_explanation(table: &TableExplanation) -> String {
    let format_names = |names: &[String]| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    let mut lines = vec![
        table.target.clone(),
        format!("  inputs: {}", format_names(&table.inputs)),
        format!("  key: {}", format_names(&table.key)),
        format!("  {}: {}", table.maintenance, table.reason),
    ];
    for statement in table.sql.iter().flatten() {
        lines.push(String::new());
        lines.extend(format!("{statement};").lines().map(|line| format!("  {line}")));
    }
    lines.iter().map(|line| escape_control_characters(line) + "\n").collect::<String>() + "\n"
}
