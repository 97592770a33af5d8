//! `nightload history`: prints past runs.

use nightload_core::Result;
use nightload_core::model::RowCounts;
use nightload_engine::pipeline::WarehouseSession;
use nightload_engine::state::Run;

use super::output::{escape_control_characters, format_count, format_duration, format_table};
use super::{CommandStatus, GlobalOptions};

/// Show past runs: bounds, rows by table and operation, duration and error
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nightload history
  nightload history --last 500 --json")]
pub struct Args {
    /// How many runs to show, newest first
    #[arg(long, value_name = "N", default_value_t = 20)]
    last: u32,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = options.read_package()?;
    let mut runs = WarehouseSession::open(&package)?.list_recent_runs(args.last)?;
    runs.reverse();
    options.output().print(&serde_json::json!({ "package": package.name, "runs": runs }), || {
        let header = ["run", "started", "status", "from", "to", "time", "inserted", "updated", "deleted"];
        let errors = runs.iter().filter_map(|run| {
            let remedy = run.remedy.as_ref().map(|remedy| format!("\n  remedy: {}", escape_control_characters(remedy)));
            Some(format!(
                "\nrun {}: {}{}",
                run.run_id,
                escape_control_characters(run.error.as_ref()?),
                remedy.unwrap_or_default()
            ))
        });
        if runs.is_empty() {
            "There has been no run yet.".to_owned()
        } else {
            format_table(&header, 5, runs.iter().flat_map(build_rows)) + &errors.collect::<String>()
        }
    })?;
    Ok(CommandStatus::Success)
}

fn build_rows(run: &Run) -> Vec<Vec<String>> {
    let row = |start: [String; 6], counts: RowCounts| {
        start.into_iter().chain([counts.inserted, counts.updated, counts.deleted].map(format_count)).collect()
    };
    let [from, to] = [&run.from, &run.to].map(|position| position.clone().unwrap_or_default());
    let summary = [
        run.run_id.to_string(),
        format!("{:.0}", run.started_at),
        run.status.as_str().to_owned(),
        from,
        to,
        format_duration(run.seconds),
    ];
    let tables = run
        .tables
        .iter()
        .map(|table| row(["", &format!("  {}", table.target), "", "", "", ""].map(str::to_owned), table.counts));
    std::iter::once(row(summary, run.sum_counts())).chain(tables).collect()
}
