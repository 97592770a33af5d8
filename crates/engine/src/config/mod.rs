//! The package file. The comments on these types are also its JSON Schema's descriptions.

mod defaults;
pub mod diagnostics;
pub mod file;
mod masks;
mod patterns;
mod queries;
pub mod recovery;
mod sources;
mod star_schema;
pub mod values;
pub mod variables;
mod wildcards;
mod writer;

use std::path::PathBuf;
use std::sync::OnceLock;

pub use diagnostics::Diagnostics;
pub use file::{ConfigLocation, decode_text};
use indexmap::IndexMap;
pub use masks::{MaskRule, MaskSection};
use nightload_core::connector::Registry;
use nightload_core::model::CaptureMethod;
pub use patterns::NamePattern;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use sources::{SourceNameParser, resolve_source_prefix};
pub use star_schema::{CalendarConfig, HistoryFromSetting, HistoryTableConfig};
use toml::Spanned;
pub use values::{
    DeletePolicy, DurationSetting, ErrorPolicy, HistorySetting, MemoryBudget, MetadataColumnSetting, NewColumnPolicy,
    OnGap, OneOrMany, TableCategory, TimeSetting, TimeZoneSetting,
};
pub use wildcards::SourceListing;
pub use writer::PackageWriter;

/// One package: tables that advance together, under one position.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Package {
    /// Names the package in the warehouse, the control database and metrics.
    pub name: String,
    /// What a run does when the source has lost changes.
    #[serde(default)]
    pub on_gap: OnGap,
    /// What a run does with a column that is new in the source, unless its table says otherwise.
    #[serde(default)]
    pub new_columns: NewColumnPolicy,
    /// What a run does with a row that cannot be loaded, unless its table says otherwise.
    #[serde(default)]
    pub on_error: ErrorPolicy,
    /// The budget for buffered changes, such as "256MiB".
    #[serde(default)]
    pub memory: MemoryBudget,
    /// The source of a package that has one.
    pub source: Option<SourceSection>,
    /// Several sources by name, in place of `source`. A table names its own as in "crm:accounts".
    #[serde(default)]
    pub sources: IndexMap<String, SourceSection>,
    pub warehouse: WarehouseSection,
    pub control: Option<ControlSection>,
    #[serde(default)]
    pub run: RunSection,
    #[serde(default)]
    pub mask: MaskSection,
    /// Keys for every table that does not set them itself.
    pub defaults: Option<TableConfig>,
    #[serde(default, rename = "table")]
    #[schemars(with = "Vec<TableConfig>")]
    pub tables: Vec<Spanned<TableConfig>>,
    #[serde(skip)]
    pub path: PathBuf,
    /// The connectors that its urls can name.
    #[serde(skip)]
    pub registry: Registry,
    #[serde(skip)]
    text: file::Text,
    /// Set by the first session, if the package has wildcards.
    #[serde(skip)]
    pub(crate) expansion: OnceLock<Box<wildcards::Expansion>>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceSection {
    /// A URL or connection string. `${NAME}` reads the environment.
    pub url: String,
    /// The zone of times that are stored without one, such as "Europe/Moscow".
    pub timezone: Option<TimeZoneSetting>,
    /// How long SQL Server keeps captured changes, such as "7d".
    pub retention: Option<DurationSetting>,
    /// How long SQL Server's capture job may be silent before it counts as stopped, such as "30m".
    pub capture_timeout: Option<DurationSetting>,
    /// The position up to which another tool has loaded the tables. The first run then copies nothing.
    pub start_at: Option<String>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WarehouseSection {
    /// A URL or connection string. `${NAME}` reads the environment.
    pub url: String,
    /// Where tables go unless their `target` says otherwise; created if missing.
    pub schema: Option<String>,
    /// ClickHouse only: the cluster over which tables are sharded and replicated.
    pub cluster: Option<String>,
}

/// A separate database that lists all packages and their runs.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ControlSection {
    /// A URL or connection string. `${NAME}` reads the environment.
    pub url: String,
}

/// SQL that runs in the warehouse once for each run, whether or not it has rows.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunSection {
    /// Runs before anything is loaded.
    #[serde(default)]
    pub before: OneOrMany,
    /// Runs after the last batch has committed.
    #[serde(default)]
    pub after: OneOrMany,
}

impl Package {
    pub fn get_error_policy(&self, config_index: usize) -> ErrorPolicy {
        self.tables[config_index].get_ref().on_error.unwrap_or(self.on_error)
    }

    /// Whether any table quarantines its bad rows.
    pub fn has_quarantine(&self) -> bool {
        (0..self.tables.len()).any(|config_index| self.get_error_policy(config_index) == ErrorPolicy::Quarantine)
    }
}

impl RunSection {
    /// Each step with its key, and its index in that key's list.
    pub fn list_steps(&self) -> impl Iterator<Item = (&'static str, usize, &String)> {
        let lists = [("before", &self.before), ("after", &self.after)];
        lists.into_iter().flat_map(|(key, steps)| steps.iter().enumerate().map(move |(index, sql)| (key, index, sql)))
    }
}

/// One warehouse table, and where its rows come from.
#[derive(Debug, Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableConfig {
    /// `schema.table`, or `table` in the default schema. `*` stands for any text.
    #[serde(default)]
    pub source: String,
    /// Names or patterns of tables that a `source` with `*` leaves out.
    #[serde(default)]
    pub skip: OneOrMany,
    /// One SELECT in the warehouse's SQL, over source tables and `ref('TARGET')`, in place of `source`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,
    /// A file that holds the `query`, relative to the package file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query_file: Option<PathBuf>,
    /// A generated date dimension, in place of `source`.
    pub calendar: Option<CalendarConfig>,
    /// The warehouse table: created if missing, adopted if it exists.
    pub target: Option<String>,
    pub kind: Option<TableCategory>,
    /// Soft for dimensions and facts, else hard.
    pub deletes: Option<DeletePolicy>,
    #[serde(default)]
    pub capture: CaptureMethod,
    /// The column that `capture = "timestamp"` goes by: a time, a rowversion or a serial id.
    pub cursor: Option<String>,
    /// How far back `capture = "timestamp"` reads again for rows that commit late.
    pub lookback: Option<DurationSetting>,
    /// The source columns that identify a row; by default the primary key.
    pub key: Option<OneOrMany>,
    /// Source columns to leave out.
    #[serde(default)]
    pub exclude: OneOrMany,
    /// What a run does with a column that is new in the source.
    pub new_columns: Option<NewColumnPolicy>,
    /// What a run does with a row that cannot be loaded.
    pub on_error: Option<ErrorPolicy>,
    /// New names for source columns.
    #[serde(default)]
    pub rename: IndexMap<String, String>,
    /// Computed columns beside the source's, as warehouse SQL over `t` and the joins.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub add: IndexMap<String, String>,
    /// Further indexes, each a list of warehouse columns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<OneOrMany>,
    /// Warehouse types for columns. Values may be rounded to them, but must not overflow.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub types: IndexMap<String, String>,
    /// The name of a generated integer key that never changes.
    pub surrogate_key: Option<String>,
    /// True, or the columns whose change opens a new version.
    #[serde(default)]
    pub history: HistorySetting,
    /// Columns whose change is written to all versions, and opens none.
    #[serde(default)]
    pub overwrite: OneOrMany,
    /// Where the first load finds past versions: a source table, or true for a system-versioned table's own.
    pub history_from: Option<HistoryFromSetting>,
    /// Columns to fill with a dimension's surrogate key.
    #[serde(default)]
    pub lookup: IndexMap<String, LookupConfig>,
    /// Left joins to other source tables' keys, by alias.
    #[serde(default)]
    pub join: IndexMap<String, JoinConfig>,
    /// The whole column list, as warehouse SQL over `t` and the joins.
    pub select: Option<IndexMap<String, String>>,
    /// A row filter, as warehouse SQL over `t` and the joins.
    #[serde(rename = "where")]
    pub filter: Option<String>,
    /// SQL to run before each batch is applied, with `{changes}` and `{target}`.
    #[serde(default)]
    pub before: OneOrMany,
    /// SQL to run after each batch is applied, with `{changes}` and `{target}`.
    #[serde(default)]
    pub after: OneOrMany,
    #[serde(default)]
    pub columns: MetadataColumnsConfig,
    /// `valid_to` of an open version, such as "9999-12-31"; NULL by default.
    pub open_until: Option<TimeSetting>,
    /// A SQL condition for warehouse rows that must not be touched.
    pub keep: Option<String>,
    /// The `source` with `*` that this entry was expanded from.
    #[serde(skip)]
    pub wildcard: Option<String>,
    /// The keys that come from `[defaults]`.
    #[serde(skip)]
    pub inherited_keys: Vec<String>,
}

#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LookupConfig {
    /// The `target` of a table that has a `surrogate_key`.
    pub dimension: String,
    /// Source columns that hold the dimension's key.
    pub on: OneOrMany,
    /// The surrogate key for rows where one of them is NULL.
    pub if_null: Option<i64>,
    /// The column with the time at which to read a dimension that has history.
    pub at: Option<String>,
    /// Always point to the current version instead.
    #[serde(default)]
    pub current: bool,
}

#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JoinConfig {
    pub source: String,
    /// Columns of `t` or of another join that hold the joined table's key.
    pub on: OneOrMany,
    /// The column with the time as of which to read the joined table.
    pub at: Option<String>,
    /// Where the first load finds the joined table's past versions, as for a table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history_from: Option<HistoryFromSetting>,
}

/// Metadata columns: a name to rename or add one, false to leave it out.
#[derive(Debug, Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct MetadataColumnsConfig {
    pub is_deleted: Option<MetadataColumnSetting>,
    pub deleted_at: Option<MetadataColumnSetting>,
    pub valid_from: Option<MetadataColumnSetting>,
    pub valid_to: Option<MetadataColumnSetting>,
    pub is_current: Option<MetadataColumnSetting>,
    pub is_inferred: Option<MetadataColumnSetting>,
    /// The number of the run that last wrote the row. Not there by default.
    pub run_id: Option<MetadataColumnSetting>,
    /// The number of the warehouse commit that last wrote the row. Not there by default.
    pub batch_id: Option<MetadataColumnSetting>,
    /// The commit time of the row's last change. Not there by default.
    pub changed_at: Option<MetadataColumnSetting>,
    /// What stands in for the key of a table that has none.
    pub row_hash: Option<MetadataColumnSetting>,
}

impl TableConfig {
    /// Whether it has `source`, or a key that takes its place.
    pub fn has_origin(&self) -> bool {
        !self.source.is_empty() || self.calendar.is_some() || self.has_query()
    }

    /// Whether the warehouse computes its rows from replicas.
    pub fn is_computed(&self) -> bool {
        let has_expressions = self.select.is_some() || self.filter.is_some() || !self.add.is_empty();
        self.has_query() || has_expressions || !self.join.is_empty()
    }

    pub fn deletes(&self) -> DeletePolicy {
        self.deletes.unwrap_or(if matches!(self.kind, Some(TableCategory::Dimension | TableCategory::Fact)) {
            DeletePolicy::Soft
        } else {
            DeletePolicy::Hard
        })
    }
}
