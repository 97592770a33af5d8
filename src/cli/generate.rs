//! `nightload generate`: prints files that are derived from the argument and package definitions.

use std::io::Write;
use std::time::Duration;

use clap::{CommandFactory, Subcommand};
use nightload_core::Result;
use nightload_core::model::time::parse_duration;
use nightload_engine::commands::dbt_sources::{Freshness, render_dbt_sources};
use nightload_engine::config::Package;

use super::output::Stdout;
use super::{Cli, CommandStatus, GlobalOptions};

/// Print shell completions, the man page, the package file's JSON Schema, or a dbt sources file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nightload generate completions bash > /etc/bash_completion.d/nightload
  nightload generate man | man -l -
  nightload generate schema > nightload.schema.json
  nightload generate dbt-sources --warn-after 2h --error-after 6h > models/sources.yml")]
pub struct Args {
    #[command(subcommand)]
    artifact: Artifact,
}

#[derive(Subcommand)]
enum Artifact {
    /// Completions for a shell
    Completions { shell: clap_complete::Shell },
    /// The man page
    Man,
    /// The JSON Schema, for editors
    Schema,
    /// The package's tables as a dbt sources file, with freshness
    DbtSources {
        /// dbt warns if the last load is older than this
        #[arg(long, value_name = "SPAN", default_value = "26h", value_parser = parse_duration)]
        warn_after: Duration,
        /// dbt fails if the last load is older than this
        #[arg(long, value_name = "SPAN", default_value = "50h", value_parser = parse_duration)]
        error_after: Duration,
    },
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let mut text = Vec::new();
    match args.artifact {
        Artifact::Completions { shell } => clap_complete::generate(shell, &mut Cli::command(), "nightload", &mut text),
        Artifact::Schema => writeln!(text, "{}", serde_json::to_string_pretty(&schemars::schema_for!(Package))?)?,
        Artifact::Man => render_man_page(&mut text)?,
        Artifact::DbtSources { warn_after, error_after } => {
            let freshness = Freshness { warn_after, error_after };
            text = render_dbt_sources(&options.read_package()?, &freshness)?.into_bytes();
        }
    }
    Stdout::default().write_all(&text)?;
    Ok(CommandStatus::Success)
}

/// Renders one page with a section for each command, where `clap_mangen` would render a page for each.
fn render_man_page(text: &mut Vec<u8>) -> Result<()> {
    clap_mangen::Man::new(Cli::command()).render(text)?;
    for command in Cli::command().get_subcommands() {
        let page = clap_mangen::Man::new(command.clone().bin_name(format!("nightload {}", command.get_name())));
        let mut section = Vec::new();
        page.render_synopsis_section(&mut section)?;
        page.render_description_section(&mut section)?;
        page.render_options_section(&mut section)?;
        page.render_extra_section(&mut section)?;
        let section = String::from_utf8_lossy(&section).replace(".SH EXTRA", ".PP").replace(".SH ", ".SS ");
        write!(text, ".SH \"NIGHTLOAD {}\"\n{section}", command.get_name().to_uppercase())?;
    }
    Ok(())
}
