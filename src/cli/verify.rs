//! `nightload verify`: compares the warehouse with the source, and optionally repairs it.

use nightload_core::Result;
use nightload_engine::commands::repair::repair_tables;
use nightload_engine::commands::verify::{Comparison, verify};

use super::output::{escape_control_characters, format_count, format_table};
use super::{CommandStatus, GlobalOptions};

/// Compare every row with the source, and check version chains and flags
#[derive(clap::Args)]
#[command(after_help = "\
The source may be written meanwhile. Exits with 4 if a row differs and is not mended.

Examples:
  nightload verify
  nightload verify --repair dim_customer")]
pub struct Args {
    /// Targets or source tables; all of them by default
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Mend the rows that differ, then compare again
    #[arg(long)]
    repair: bool,
}

const UNREPAIRED_REMEDY: &str = "Neither the source nor the stored rows determine these values. Correct or restore \
    the rows and repair again, or discard the table's history with `nightload reload --replace`.";

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = options.read_package()?;
    let tables = verify(&package, &args.tables)?;
    let is_equal = tables.iter().all(Comparison::is_equal);
    let remaining = (args.repair && !is_equal).then(|| repair_tables(&package, &tables)).transpose()?;
    let is_repaired = remaining.as_ref().is_some_and(Vec::is_empty);
    let has_passed = is_equal || is_repaired;
    let object = serde_json::json!({ "package": package.name, "ok": has_passed, "repaired": is_repaired, "tables": tables, "unrepaired": remaining });
    options.output().print(&object, || {
        let has_only_unlogged_changes = tables.iter().all(|table| table.is_equal() || table.is_polled && table.invalid == 0);
        let summary = match &remaining {
            None if is_equal => "The warehouse equals the source.".to_owned(),
            None if has_only_unlogged_changes => "The warehouse differs from the source in tables that have no log, perhaps only by changes since the last run; `nightload verify --repair` mends it.".to_owned(),
            None => "The warehouse differs from the source; `nightload verify --repair` mends it.".to_owned(),
            Some(_) if is_repaired => "All of that is mended.".to_owned(),
            Some(remaining) => format!("The warehouse still differs after the repair:\n{}{UNREPAIRED_REMEDY}", format_comparisons(remaining)),
        };
        format_comparisons(&tables) + &summary + &format_rejects(&tables)
    })?;
    Ok(CommandStatus::from_check(has_passed))
}

fn format_rejects(tables: &[Comparison]) -> String {
    match tables.iter().map(|table| table.rejected).sum() {
        0 => String::new(),
        count => format!("\nThat leaves out {} rejected rows, which `nightload rejects` lists.", format_count(count)),
    }
}

pub fn format_comparisons(tables: &[Comparison]) -> String {
    let row = |table: &Comparison| {
        std::iter::once(table.target.clone())
            .chain(
                [table.rows, table.missing, table.extra, table.different, table.invalid, table.pending]
                    .map(format_count),
            )
            .collect()
    };
    let samples = tables.iter().flat_map(|table| {
        table.samples.iter().map(|sample| {
            escape_control_characters(&format!("{}: {} {}", table.target, sample.problem, sample.key)) + "\n"
        })
    });
    format_table(&["table", "rows", "missing", "extra", "different", "invalid", "pending"], 1, tables.iter().map(row))
        + &samples.collect::<String>()
}
