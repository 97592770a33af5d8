//! What the packages alone cannot tell: which table a capture instance is for, how views are defined, and how far
//! SSIS has loaded.

use std::path::Path;

use nightload_connectors::sqlserver::client::{SqlServer, SqlServerDialect, quote_text};
use nightload_core::connector::{ConnectionString, Record};
use nightload_core::model::TableName;
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};

use super::connection::Database;
use super::flow::{Inventory, StoredState, eq_ignore_case};
use super::query::source_query::{ViewDefinitions, parse_view_definition};
use super::state::Lsn;
use super::tables::Plan;
use super::{Options, state};

const INSTANCES: &str = "SELECT capture_instance, OBJECT_SCHEMA_NAME(source_object_id), OBJECT_NAME(source_object_id)
    FROM cdc.change_tables";
const VIEWS: &str = "SELECT OBJECT_SCHEMA_NAME(object_id), name, OBJECT_DEFINITION(object_id) FROM sys.views";

/// The connection strings, each with the variable that holds its password.
pub struct Urls {
    source: Database,
    warehouse: Database,
    trust_certificate: bool,
}

impl Urls {
    pub fn new(plan: &Plan, trust_certificate: bool) -> Self {
        Self { source: plan.source.clone(), warehouse: plan.warehouse.clone(), trust_certificate }
    }

    pub fn format_source_url(&self) -> String {
        self.format_url(&self.source, "SOURCE")
    }

    pub fn format_warehouse_url(&self) -> String {
        self.format_url(&self.warehouse, "WAREHOUSE")
    }

    fn format_url(&self, database: &Database, role: &str) -> String {
        if database.is_known() {
            database.format_url(&format!("{role}_PASSWORD"), self.trust_certificate)
        } else {
            format!("${{{role}_URL}}")
        }
    }

    pub fn list_variables(&self) -> Vec<String> {
        let mut variables = Vec::new();
        for (database, role) in [(&self.source, "SOURCE"), (&self.warehouse, "WAREHOUSE")] {
            variables.extend((!database.is_known()).then(|| format!("{role}_URL")));
            variables.extend(database.needs_password().then(|| format!("{role}_PASSWORD")));
        }
        variables
    }

    fn query(&self, database: &Database, sql: &str) -> Result<Vec<Record>> {
        let url = match database {
            _ if *database == self.source => self.format_source_url(),
            _ if *database == self.warehouse => self.format_warehouse_url(),
            other => other.format_url("STATE_PASSWORD", self.trust_certificate),
        };
        SqlServer::connect(&ConnectionString::new(&url, Path::new(""))?)?.client.query(sql)
    }
}

/// Replaces the guessed names of source tables with the catalog's, or else asks for them to be checked.
pub fn resolve_source_names(plan: &mut Plan, urls: &Urls, options: &Options) {
    if plan.tables.iter().all(|table| table.capture_instance.is_none()) {
        return;
    }
    let known = match options.offline {
        true => Err("the source was not asked".to_owned()),
        false => urls.query(&plan.source, INSTANCES).map_err(|error| error.cause),
    };
    for table in &mut plan.tables {
        let Some(instance) = table.capture_instance.take() else { continue };
        let found = known
            .iter()
            .flatten()
            .find(|row| eq_ignore_case(row.get_text(0), &instance) && row.get_optional(2).is_some());
        if let Some(row) = found {
            table.source = TableName::new(row.get_text(1), row.get_text(2)).to_string();
        } else {
            let reason = known.as_ref().err().map_or("the source does not list it", String::as_str);
            table.review.push(format!("`source` is a guess from the capture instance {instance} ({reason})"));
        }
    }
}

/// A view has no log, so a query reads the view's tables instead. A view without a readable definition stays as it is.
pub fn read_view_definitions(inventory: &Inventory, urls: &Urls, options: &Options) -> ViewDefinitions {
    let has_table_flow = inventory.data_flows.iter().any(|flow| !flow.reads_cdc());
    if options.offline || !urls.source.is_known() || !has_table_flow {
        return ViewDefinitions::new();
    }
    let rows = urls.query(&urls.source, VIEWS).unwrap_or_else(|error| {
        log::warn!("views are not expanded, since their definitions could not be read: {}", error.cause);
        Vec::new()
    });
    let parse_row = |row: &Record| {
        let name = TableName::new(row.get_text(0), row.get_text(1)).to_string().to_lowercase();
        Some((name, parse_view_definition(row.get_text(2))?))
    };
    rows.iter().filter_map(parse_row).collect()
}

/// The LSN to start after, if any, and a sentence about it. A state that is unsafe to take over is an error.
pub fn find_start_position(
    plan: &Plan,
    stored: &[StoredState],
    urls: &Urls,
    options: &Options,
) -> Result<(Option<Lsn>, String)> {
    let found = match find_takeover_blocker(plan, stored, options) {
        Some(reason) if !options.states.is_empty() => {
            return Err(Error::setup(format!("--state cannot be used: {reason}"), "fix that, or leave --state out"));
        }
        Some(reason) => Err(reason),
        None if !options.states.is_empty() => {
            Ok(options.states.iter().map(|state| ("--state".to_owned(), state.clone())).collect())
        }
        None if options.offline => Err("--offline was given without --state".to_owned()),
        None if stored.is_empty() => {
            Err("the packages have no CDC Control task; give the state with --state".to_owned())
        }
        None => stored.iter().map(|state| read_state(state, urls)).collect::<Result<Vec<_>, _>>(),
    };
    let states = match found {
        Ok(states) => states,
        Err(reason) => {
            return Ok((
                None,
                format!("The SSIS state was not taken over: {reason}. The first run reads the tables in full."),
            ));
        }
    };
    let last = |(origin, state): &(String, String)| {
        state::parse_last_lsn(state).map_err(|error| error.add_context(format!("the CDC state from {origin}")))
    };
    let lsns = states.iter().map(last).collect::<Result<Vec<_>>>()?;
    let origins = super::flow::deduplicate(states.iter().map(|state| state.0.as_str())).join(", ");
    let oldest = lsns.iter().copied().min();
    // A package has one position. Applying a change a second time does no harm, and skipping one would.
    let repeats =
        if lsns.iter().all(|lsn| Some(*lsn) == oldest) { "" } else { " The states differ, and the oldest was taken." };
    Ok((
        oldest,
        format!("The SSIS state was taken over from {origins}.{repeats} Stop the SSIS job before the first run."),
    ))
}

/// The reason that no state can be taken over, whatever its value.
fn find_takeover_blocker(plan: &Plan, stored: &[StoredState], options: &Options) -> Option<String> {
    if plan.tables.iter().all(|table| !table.is_cdc_load()) {
        return Some("no table is loaded by CDC".to_owned());
    }
    if (1..stored.len()).contains(&options.states.len()) {
        return Some(format!("the packages keep {} states, and each needs a --state of its own", stored.len()));
    }
    plan.tables
        .iter()
        .find_map(|table| Some(format!("{} needs a full read, because {}", table.source, table.snapshot_reason?)))
}

/// Where the state is, and its text; or the reason that it cannot be read.
fn read_state(state: &StoredState, urls: &Urls) -> Result<(String, String), String> {
    let name = &state.name;
    let location = state.location.as_ref().ok_or("a package does not say where it is stored; give it with --state")?;
    let origin = format!("{name} in {}.{}", location.database.name, location.table);
    let sql = format!(
        "SELECT [state] FROM {} WHERE [name] = {}",
        SqlServerDialect.render_table_name(&location.table),
        quote_text(name)
    );
    match urls.query(&location.database, &sql).as_deref() {
        Ok([row]) => Ok((origin, row.get_text(0).to_owned())),
        Ok(rows) => Err(format!("there are {} rows for {origin}", rows.len())),
        Err(error) => Err(format!("{origin} could not be read ({}); fix that, or give it with --state", error.cause)),
    }
}
