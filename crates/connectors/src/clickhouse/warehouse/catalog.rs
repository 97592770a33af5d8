//! Describes stored tables, and maintains the views over them.
//!
//! Invariant: a view is created or dropped only for a committed state, and only if nightload owns its name.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nightload_core::model::{Column, Index, Table, TableName, name};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::layout::{BACKING_TABLE_PREFIX, DELETED_BY, ROW_ID, is_private};
use super::state::{DatabaseState, RowCounters, StoredTable};
use crate::clickhouse::client::types;
use crate::clickhouse::dialect::{ClickHouseDialect, quote_text};

/// The comment of a managed view is this, its backing table, and a hash of its query.
const VIEW_COMMENT_PREFIX: &str = "kept by nightload from ";
/// The names of a table and its database form one file name, with three bytes for each but a letter or digit.
const MAX_ESCAPED_NAME_BYTES: usize = 213;

const STARTUP_CATALOG_LIFETIME: Duration = Duration::from_secs(2);

type TableComments = HashMap<TableName, String>;

/// A loader asks for the catalog several times while it starts, and only the first request reads it.
pub struct StartupCatalog {
    expires_at: Instant,
    /// The tables and views that are not nightload's.
    unmanaged_tables: Option<Vec<TableName>>,
}

impl StartupCatalog {
    pub fn new() -> Self {
        Self { expires_at: Instant::now() + STARTUP_CATALOG_LIFETIME, unmanaged_tables: None }
    }

    pub fn expire(&mut self) {
        self.expires_at = Instant::now();
    }
}

impl ClickHouseWarehouse {
    fn can_reuse_catalog(&self) -> bool {
        self.lease.is_some() && Instant::now() < self.startup_catalog.expires_at
    }

    /// Reads the columns of all `tables`, unless each has them cached. A backing table only ever gains columns.
    pub(super) fn cache_columns(&mut self, tables: &[StoredTable]) -> Result<()> {
        if tables.iter().all(|table| self.get_columns(table).len() == table.column_count) {
            return Ok(());
        }
        let rows = self.client.query(&format!(
            "SELECT table, name, type, comment, default_expression FROM system.columns \
             WHERE {} AND table IN ({}) AND name NOT IN ('{ROW_ID}', '{DELETED_BY}') ORDER BY position",
            self.layout.render_database_filter(),
            join_list(tables, |table| quote_text(&table.backing_table))
        ))?;
        self.column_cache.extend(tables.iter().map(|table| (table.backing_table.clone(), Vec::new())));
        for row in rows {
            let default = Some(row.get_text(4).to_owned()).filter(|default| !default.is_empty());
            let column = Column { default, ..types::parse_column(row.get_text(1), row.get_text(2), row.get_text(3)) };
            self.column_cache.entry(row.get_text(0).to_owned()).or_default().push(column);
        }
        Ok(())
    }

    /// Empty if someone has dropped the backing table.
    pub(super) fn get_columns(&self, table: &StoredTable) -> &[Column] {
        let Some(columns) = self.column_cache.get(&table.backing_table) else { return &[] };
        &columns[..table.column_count.min(columns.len())]
    }

    /// The comment of each table and view that meets `condition`.
    pub(super) fn read_comments(&self, condition: &str) -> Result<TableComments> {
        let rows = self.client.query(&format!(
            "SELECT database, name, comment FROM system.tables WHERE NOT is_temporary \
             AND lower(database) NOT IN ('system', 'information_schema') AND {condition}"
        ))?;
        let mut comments = HashMap::new();
        for row in rows {
            comments.insert(TableName::new(row.get_text(0), row.get_text(1)), row.get_text(2).to_owned());
        }
        Ok(comments)
    }

    fn read_table_comments<'a>(&self, names: impl IntoIterator<Item = &'a TableName>) -> Result<TableComments> {
        let names = Vec::from_iter(names);
        if names.is_empty() {
            return Ok(HashMap::new());
        }
        let databases = join_list(&names, |name| quote_text(name.schema.as_deref().unwrap_or_default()));
        let tables = join_list(&names, |name| quote_text(&name.name));
        self.read_comments(&format!("database IN ({databases}) AND name IN ({tables})"))
    }

    pub(super) fn list_logical_tables(&mut self) -> Result<Vec<TableName>> {
        let mut names = match self.startup_catalog.unmanaged_tables.take() {
            Some(names) if self.can_reuse_catalog() => names,
            _ => self.read_comments("1")?.into_keys().collect(),
        };
        let state = self.get_package_state()?;
        names.retain(|name| !name.name.starts_with(BACKING_TABLE_PREFIX) && !is_managed(&state, name));
        self.startup_catalog.unmanaged_tables = Some(names.clone());
        names.extend(state.tables.iter().map(|table| table.name.clone()));
        Ok(names)
    }

    pub(super) fn describe_logical_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        let mut state = self.get_package_state()?;
        let existing = self.read_table_comments(names.iter().filter(|name| !is_managed(&state, name)))?;
        if !existing.is_empty() {
            // Another package may have committed one of these since.
            state = self.get_visible_state()?;
        }
        if !self.can_reuse_catalog() {
            self.column_cache.clear();
        }
        self.cache_columns(&state.tables)?;
        let describe_table = |name: &TableName| match state.find_table(name) {
            Some(table) => self.describe_stored_table(&state, table),
            None if existing.contains_key(name) && !is_managed(&state, name) => Err(build_name_conflict(name)),
            None => Ok(None),
        };
        names.iter().map(describe_table).collect()
    }

    fn describe_stored_table(&self, state: &DatabaseState, table: &StoredTable) -> Result<Option<Table>> {
        let columns = self.get_columns(table).to_vec();
        if columns.is_empty() {
            // The catalog hides a table from a login without rights on it.
            if is_private(&table.backing_table) {
                self.require_private_rights(&["SELECT"])?;
            }
            return Ok(None);
        }
        for column in &columns {
            let (_, expected_type) = types::map_type(column.ty);
            if column.native != expected_type {
                return Err(Error::setup(
                    format!("`{}` of {} is {}, which nightload cannot write", column.name, table.name, column.native),
                    format!("make it {expected_type} in {}", self.layout.render_table(&table.backing_table)),
                ));
            }
        }
        let indexed_columns = [&table.key].into_iter().chain(table.indexes.values());
        let indexes =
            indexed_columns.map(|columns| Index { columns: columns.clone(), primary: false, unique: false }).collect();
        let estimated_rows = state.counters.get(&table.backing_table).map_or(0, RowCounters::count_live_rows);
        Ok(Some(Table { columns, indexes, estimated_rows, ..Table::new(table.name.clone()) }))
    }

    /// Rejects a name whose view could not be created after its batch has committed.
    pub(super) fn validate_view_name(&self, state: &DatabaseState, name: &TableName) -> Result<()> {
        let bytes = name.schema.iter().chain([&name.name]).flat_map(|part| part.bytes());
        let escaped_length: usize =
            bytes.map(|byte| if byte.is_ascii_alphanumeric() || byte == b'_' { 1 } else { 3 }).sum();
        if escaped_length > MAX_ESCAPED_NAME_BYTES {
            return Err(Error::setup(format!("{name} is too long a name for ClickHouse"), "choose a shorter `target`"));
        }
        let has_unmanaged_table = !is_managed(state, name) && self.read_table_comments([name])?.contains_key(name);
        if has_unmanaged_table || state.find_table(name).is_some() { Err(build_name_conflict(name)) } else { Ok(()) }
    }

    /// Makes the views match a committed `state`. It is idempotent, so the next loader completes it after a crash.
    pub(super) fn publish_views(&mut self, state: &DatabaseState) -> Result<()> {
        self.cache_columns(&state.tables)?;
        let retired: Vec<_> = state.retired_tables.iter().filter(|table| table.package == self.package).collect();
        let names = state.tables.iter().chain(retired.iter().copied()).map(|table| &table.name);
        let comments = self.read_table_comments(names)?;
        for table in state.tables.iter().filter(|table| !self.get_columns(table).is_empty()) {
            self.publish_view(table, comments.get(&table.name))?;
        }
        if retired.is_empty() { Ok(()) } else { self.drop_retired_tables(state, &retired, &comments) }
    }

    /// `existing_comment` is that of the object which has the name of `table` now.
    fn publish_view(&self, table: &StoredTable, existing_comment: Option<&String>) -> Result<()> {
        let query = self.layout.render_view_query(&table.backing_table, self.get_columns(table));
        let comment = format!("{VIEW_COMMENT_PREFIX}{} ({})", table.backing_table, name::build_short_hash(&query));
        match existing_comment {
            Some(existing) if *existing == comment || table.package != self.package => return Ok(()),
            Some(existing) if !existing.starts_with(VIEW_COMMENT_PREFIX) => {
                return Err(build_name_conflict(&table.name));
            }
            _ => {}
        }
        let view = ClickHouseDialect.render_table_name(&table.name);
        let on_cluster = self.layout.render_on_cluster();
        self.client.execute(&format!("CREATE OR REPLACE VIEW {view}{on_cluster} AS ({query}) COMMENT '{comment}'"))
    }

    /// Drops the views and backing tables of `retired` that no table of `state` has taken over.
    fn drop_retired_tables(
        &self,
        state: &DatabaseState,
        retired: &[&StoredTable],
        comments: &TableComments,
    ) -> Result<()> {
        let mut dropped_tables = Vec::new();
        for table in retired {
            let has_view = comments.get(&table.name).is_some_and(|comment| comment.starts_with(VIEW_COMMENT_PREFIX));
            if has_view && state.find_table(&table.name).is_none() {
                let view = ClickHouseDialect.render_table_name(&table.name);
                self.client.execute(&format!("DROP VIEW IF EXISTS {view}{}", self.layout.render_on_cluster()))?;
            }
            if state.tables.iter().all(|other| other.backing_table != table.backing_table) {
                self.drop_backing_table(&table.backing_table)?;
                dropped_tables.push(&table.backing_table);
            }
        }
        self.update_state(|latest| {
            latest.retired_tables.retain(|table| !retired.contains(&table));
            latest.counters.retain(|backing_table, _| !dropped_tables.contains(&backing_table));
            Ok(())
        })?;
        Ok(())
    }

    pub(super) fn drop_backing_table(&self, name: &str) -> Result<()> {
        let drops =
            self.layout.render_table_commands("DROP TABLE IF EXISTS", name, "SETTINGS max_table_size_to_drop = 0");
        drops.iter().rev().try_for_each(|sql| self.client.execute(sql))
    }
}

/// Whether a view of that `name` belongs to a current or a retired table of `state`.
fn is_managed(state: &DatabaseState, name: &TableName) -> bool {
    state.tables.iter().chain(&state.retired_tables).any(|table| table.name == *name)
}

fn build_name_conflict(name: &TableName) -> Error {
    Error::setup(
        format!("{name} exists, and in ClickHouse nightload can only load tables that it made"),
        "choose another `target`, or rename that table",
    )
}
