//! `nightload changes`: prints pending changes without moving the checkpoint.

use std::io::{BufWriter, Write};

use nightload_core::model::{Cell, Value};
use nightload_core::{Error, ErrorKind, Result};
use nightload_engine::commands::pending::{Backlog, PendingChange};
use nightload_engine::plan::Model;

use super::output::{Stdout, escape_control_characters};
use super::{CommandStatus, GlobalOptions};

/// Show the changes that the next run would load; moves nothing
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nightload changes
  nightload changes --all --only delete --json")]
pub struct Args {
    /// Show every change in commit order, not one for each key
    #[arg(long)]
    all: bool,
    /// Show one kind of change
    #[arg(long, value_parser = ["insert", "update", "delete"], ignore_case = true)]
    only: Option<String>,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = options.read_package()?;
    let mut backlog = Backlog::open_available(&package, false)?;
    backlog.require_loaded()?;
    backlog.check_health()?;
    let end = backlog.get_end_position(true)?;
    let model = backlog.plan.model.clone();
    let output = BufWriter::new(Stdout::default());
    let mut printer = ChangePrinter { output, printed_count: 0, is_json: options.json, args: &args, model: &model };
    printer.print_header(&package.name)?;
    let mut print_change = |change: PendingChange<'_>| printer.print_change(&change);
    let result = match end {
        Some(end) if args.all => backlog.visit_all_changes(&end.position, &mut print_change),
        Some(end) => backlog.visit_net_changes(&end.position, None, &mut print_change).map(drop),
        None => Ok(()),
    };
    if !printer.is_output_closed() {
        result?;
        printer.print_footer()?;
    }
    let outages = backlog.session.source.list_outages();
    outages.values().for_each(|outage| log::warn!("the changes of the tables that read it are not listed: {outage}"));
    Ok(match outages.values().any(|outage| outage.kind == ErrorKind::Gap) {
        true => CommandStatus::Gap,
        false if outages.is_empty() => CommandStatus::Success,
        false => CommandStatus::SourceDown,
    })
}

/// Prints each change as it is read, even within the one JSON object, since the changes may not fit in memory.
struct ChangePrinter<'a> {
    output: BufWriter<Stdout>,
    printed_count: u64,
    is_json: bool,
    args: &'a Args,
    model: &'a Model,
}

struct NamedValue<'a> {
    name: &'a str,
    value: Value<'a>,
    is_key: bool,
}

impl ChangePrinter<'_> {
    fn is_output_closed(&self) -> bool {
        self.output.get_ref().is_closed
    }

    fn print_header(&mut self, package_name: &str) -> Result<()> {
        if self.is_json {
            write!(self.output, "{{\"package\":{},\"changes\":[", serde_json::to_string(package_name)?)?;
        }
        Ok(())
    }

    fn print_change(&mut self, change: &PendingChange<'_>) -> Result<()> {
        if self.is_output_closed() {
            return Err(Error::new(ErrorKind::Interrupted, "standard output is closed"));
        }
        let kind = if change.operation == "truncate" { "delete" } else { change.operation };
        if self.args.only.as_ref().is_some_and(|only| !only.eq_ignore_ascii_case(kind)) {
            return Ok(());
        }
        let values = self.decode_values(change)?;
        let time = change.time.to_timestamp()?;
        let source = change.target.source.to_string();
        if self.is_json {
            let target = change.target.replica.is_none().then(|| change.target.get_label(self.model));
            let key = build_json_object(values.iter().filter(|value| value.is_key));
            let row = build_json_object(values.iter());
            let object = serde_json::json!({
                "source": source, "target": target, "op": change.operation, "committed_at": time, "key": key, "row": row,
            });
            let separator = if self.printed_count == 0 { "" } else { "," };
            write!(self.output, "{separator}{object}")?;
        } else {
            let values: Vec<_> = values.iter().map(|named| format!("{}={}", named.name, named.value)).collect();
            let description = escape_control_characters(&format!("{source}  {}", values.join(", ")));
            writeln!(self.output, "{time:.6}  {:8}  {description}", change.operation)?;
        }
        self.printed_count += 1;
        Ok(())
    }

    fn decode_values<'c>(&self, change: &'c PendingChange<'_>) -> Result<Vec<NamedValue<'c>>> {
        // A delete's other cells are only what the log happens to carry.
        let is_key_only = self.args.all && change.operation == "delete";
        let cells = change.row.iter().flat_map(|row| row.cells());
        let mut values = Vec::new();
        for (index, (cell, column)) in cells.zip(&change.options.columns).enumerate() {
            if column.normalization.is_some() {
                continue;
            }
            let is_key = change.options.natural_key.contains(&index);
            if is_key || (cell != Cell::Unchanged && !is_key_only) {
                values.push(NamedValue { name: &column.name, value: Value::decode(cell, column)?, is_key });
            }
        }
        // A time is read twice if its seventh digit has a column of its own.
        values.dedup_by_key(|value| value.name);
        Ok(values)
    }

    fn print_footer(&mut self) -> Result<()> {
        if self.is_json {
            writeln!(self.output, "]}}")?;
        } else if self.printed_count == 0 {
            writeln!(self.output, "No changes are pending.")?;
        }
        Ok(self.output.flush()?)
    }
}

fn build_json_object<'a>(
    values: impl Iterator<Item = &'a NamedValue<'a>>,
) -> serde_json::Map<String, serde_json::Value> {
    values.map(|named| (named.name.to_owned(), named.value.to_json())).collect()
}
