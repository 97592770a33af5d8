//! Results on standard output, as text or JSON.

use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use nightload_core::Result;
use nightload_engine::commands::pending::DryRun;
use nightload_engine::state::Run;
use serde::Serialize;

/// Standard output that discards what follows a closed pipe, so that a reader such as `head` can neither end a loader
/// nor change a command's exit code.
#[derive(Default)]
pub struct Stdout {
    pub is_closed: bool,
}

impl Stdout {
    fn ignore_closed_pipe(&mut self, result: io::Result<()>) -> io::Result<()> {
        self.is_closed |= result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if self.is_closed { Ok(()) } else { result }
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.ignore_closed_pipe(io::stdout().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.ignore_closed_pipe(io::stdout().flush())
    }
}

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print(self, object: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string(object)? } else { text() };
        if text.is_empty() { Ok(()) } else { Ok(writeln!(Stdout::default(), "{}", text.trim_end())?) }
    }

    pub fn print_run(self, run: &Run) -> Result<()> {
        self.print(run, || Self::format_run(run))
    }

    pub fn print_dry_run(self, dry_run: &DryRun) -> Result<()> {
        self.print(dry_run, || {
            let rows = dry_run.actions.iter().map(|planned| {
                let action: &str = planned.action.into();
                vec![planned.target.clone(), action.replace('_', " "), planned.detail.clone()]
            });
            let header = ["table", "action", "detail"];
            format_table(&header, header.len(), rows) + &Self::format_run(&dry_run.run)
        })
    }

    fn format_run(run: &Run) -> String {
        let rows = run.tables.iter().filter(|table| table.counts != Default::default()).map(|table| {
            let counts = [table.counts.changes_read, table.counts.inserted, table.counts.updated, table.counts.deleted];
            std::iter::once(table.target.clone()).chain(counts.map(format_count)).collect()
        });
        let total = run.sum_counts();
        let done = match (total.count_written(), run.command.as_str()) {
            // A dry run does not count the rows of derived tables and queries.
            (0, "dry run") if total.changes_read > 0 => format!("{} changes to read", format_count(total.changes_read)),
            (0, _) => "nothing to load".to_owned(),
            (rows, "dry run") => format!("{} rows to write", format_count(rows)),
            (rows, _) => format!("{} rows written", format_count(rows)),
        };
        let position = run.to.as_ref().map(|to| format!(", up to {to}")).unwrap_or_default();
        format!(
            "{}{}: {done} in {}{position}",
            format_table(&["table", "read", "inserted", "updated", "deleted"], 1, rows),
            run.package,
            format_duration(run.seconds)
        )
    }

    /// Prints what a command did: one line for each action, or a JSON array under `key`.
    pub fn print_actions(
        self,
        package: &str,
        key: &str,
        actions: &[String],
        text: impl Fn(&String) -> String,
        if_none: &str,
    ) -> Result<()> {
        self.print(&serde_json::json!({ "package": package, key: actions }), || match actions {
            [] => if_none.to_owned(),
            _ => actions.iter().map(|action| escape_control_characters(&text(action)) + "\n").collect(),
        })
    }
}

/// Escapes control characters, so that names and values cannot inject terminal sequences.
pub fn escape_control_characters(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() }).collect()
}

/// Columns from `first_numeric_column` on are aligned to the right. No rows give no text.
pub fn format_table(header: &[&str], first_numeric_column: usize, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.to_vec());
    table.add_rows(rows.map(|row| row.iter().map(|cell| escape_control_characters(cell)).collect::<Vec<_>>()));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2)).set_cell_alignment(if index < first_numeric_column {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    if table.is_empty() { String::new() } else { table.trim_fmt() + "\n" }
}

pub fn format_count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

pub fn format_duration(seconds: f64) -> String {
    match jiff::SignedDuration::try_from(Duration::from_secs(seconds as u64)) {
        Ok(whole) if seconds >= 60.0 => format!("{whole:#}"),
        _ if seconds == 0.0 => "0 s".to_owned(),
        _ => format!("{seconds:.2} s"),
    }
}
