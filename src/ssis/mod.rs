//! Turns SSIS packages into a package file.
//!
//! The packages are read into a list of writes: which rows of which input go to which table. Writes are then joined
//! across staging tables, and those that end in one warehouse table become one `[[table]]`. That covers CDC loads and
//! plain copies; `query` translates every other data flow. Every task and component
//! counts as not translated until such a table accounts for it.

mod columns;
mod connection;
mod flow;
mod package;
mod pipeline;
mod query;
mod render;
mod script;
mod side_effects;
mod sql;
mod state;
mod tables;
mod takeover;
mod xml;

use std::path::{Path, PathBuf};

pub use flow::UntranslatedStep;
use nightload_connectors::REGISTRY;
use nightload_core::Result;
use nightload_core::model::name::build_slug;
use nightload_engine::config::Package;
use serde::Serialize;
pub use tables::{ImportedTable, TableStatus};

#[derive(Default)]
pub struct Options {
    /// CDC states to use in place of the stored ones.
    pub states: Vec<String>,
    /// Connect to no database.
    pub offline: bool,
    pub trust_server_certificate: bool,
}

#[derive(Serialize)]
pub struct Import {
    /// The package file.
    #[serde(skip)]
    pub text: String,
    pub package: String,
    pub start_at: Option<String>,
    /// Where `start_at` came from, or why there is none.
    pub state: String,
    /// The environment variables that the file reads passwords from.
    pub variables: Vec<String>,
    pub tables: Vec<ImportedTable>,
    pub not_translated: Vec<UntranslatedStep>,
    pub counts: TableCounts,
}

/// The number of tables with each [`TableStatus`].
#[derive(Serialize)]
pub struct TableCounts {
    pub translated: usize,
    pub review: usize,
    pub missing: usize,
}

impl TableCounts {
    fn new(tables: &[ImportedTable]) -> Self {
        let count_tables = |status| tables.iter().filter(|table| table.get_status() == status).count();
        Self {
            translated: count_tables(TableStatus::Translated),
            review: count_tables(TableStatus::Review),
            missing: count_tables(TableStatus::Missing),
        }
    }
}

impl Import {
    pub fn format_counts(&self) -> String {
        let TableCounts { translated, review, missing } = self.counts;
        let step_count = self.not_translated.len();
        format!(
            "Tables: {translated} translated, {review} to review, {missing} missing. Other steps not translated: {step_count}."
        )
    }
}

/// `paths` are `.dtsx` files, `.conmgr` files, or directories of them.
pub fn import(paths: &[PathBuf], options: &Options) -> Result<Import> {
    let mut inventory = package::read_all(paths)?;
    let mut plan = tables::plan_tables(&mut inventory);
    let urls = takeover::Urls::new(&plan, options.trust_server_certificate);
    takeover::resolve_source_names(&mut plan, &urls, options);
    let views = takeover::read_view_definitions(&inventory, &urls, options);
    query::add_query_tables(&mut plan, &mut inventory, &views);
    let (start_at, state) = takeover::find_start_position(&plan, &inventory.states, &urls, options)?;
    for table in plan.tables.iter_mut().filter(|table| !table.is_cdc_load()) {
        side_effects::add_side_effect_notes(table, &inventory);
        table.postponed = start_at.is_some();
        let note = "`start_at` is for the tables that SSIS loads by CDC; uncomment this one after the first run";
        table.review.extend(table.postponed.then(|| note.to_owned()));
    }
    let mut import = Import {
        text: String::new(),
        package: build_slug(if plan.source.is_known() { &plan.source.name } else { "ssis" }),
        counts: TableCounts::new(&plan.tables),
        start_at: start_at.map(|lsn| lsn.to_string()),
        state,
        variables: urls.list_variables(),
        tables: plan.tables,
        not_translated: inventory.list_untranslated(),
    };
    import.text = render::render_package_file(&import, &urls);
    // A package needs a table, but a file of disabled tables is still a starting point.
    if import.tables.iter().any(ImportedTable::is_enabled) {
        Package::parse(import.text.clone(), Path::new("the generated file"), REGISTRY)?;
    }
    Ok(import)
}
