//! Renders the SQL for backing tables, views, and the commit and lease tables, on one server or a cluster. No I/O.
//!
//! Invariant: a backing table is append-only. Each row has an id, whose upper half is its batch. A row is deleted by a
//! tombstone: a row with the same id and key, and with the deleting batch. An update is a tombstone and a new row.

use std::collections::BTreeSet;

use nightload_core::model::{Column, name};
use nightload_core::sql::{Dialect, join_list, render_column_list};

use crate::clickhouse::client::types;
use crate::clickhouse::dialect::{ClickHouseDialect, quote_identifier, quote_text};

pub const ROW_ID: &str = "nightload_row";
/// The batch of a tombstone, and 0 in any other row.
pub const DELETED_BY: &str = "nightload_ended_by";
pub const ROW_IDS_PER_BATCH: u64 = 1 << 32;
pub const COMMITS_TABLE: &str = "nightload_commits";
pub const LEASES_TABLE: &str = "nightload_leases";
pub const BACKING_TABLE_PREFIX: &str = "nightload_rows_";
/// Ends the name of a backing table in the private database.
pub const PRIVATE_SUFFIX: &str = "_private";
const LOCAL_SUFFIX: &str = "_local";
/// The commit table is a ring buffer of this many rows.
pub const RETAINED_COMMITS: u64 = 64;

/// The source discards its log once a commit is acknowledged, so that must be durable.
const DURABILITY_SETTINGS: &str = "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1";

#[derive(Debug, Clone)]
pub struct Cluster {
    pub name: String,
    pub server_count: u64,
}

#[derive(Debug, Clone)]
pub struct Layout {
    /// Has the commit and lease tables, and the backing tables that are not private, wherever the views are.
    pub database: String,
    pub cluster: Option<Cluster>,
}

/// Which batches are visible.
pub struct Visibility {
    /// SQL for a number.
    max_batch: String,
    /// SQL for an array.
    invisible_batches: String,
}

impl Visibility {
    pub fn new(max_batch: u64, invisible_batches: &BTreeSet<u64>) -> Self {
        let batches = join_list([0].iter().chain(invisible_batches), u64::to_string);
        Self { max_batch: max_batch.to_string(), invisible_batches: format!("[{batches}]") }
    }

    fn render_batch_filter(&self, batch: &str) -> String {
        format!("{batch} <= {} AND {batch} NOT IN ({})", self.max_batch, self.invisible_batches)
    }

    pub fn render_tombstone_filter(&self) -> String {
        format!("{DELETED_BY} != 0 AND {}", self.render_batch_filter(DELETED_BY))
    }
}

/// SQL for the batch that inserted a row.
pub fn render_inserting_batch() -> String {
    format!("intDiv({ROW_ID}, {ROW_IDS_PER_BATCH})")
}

pub fn render_empty_query(columns: &[Column], false_condition: &str) -> String {
    let values = join_list(columns, |column| {
        let type_name = quote_text(&types::render_type(column));
        format!("materialize(defaultValueOfTypeName({type_name})) AS {}", quote_identifier(&column.name))
    });
    format!("SELECT {values} WHERE {false_condition}")
}

/// The backing table that the table `name` is, or is a shard of.
pub fn get_backing_name(name: &str) -> &str {
    name.strip_suffix(LOCAL_SUFFIX).unwrap_or(name)
}

pub fn is_private(name: &str) -> bool {
    get_backing_name(name).ends_with(PRIVATE_SUFFIX)
}

impl Layout {
    /// No grant on `database` covers it, not even one with a wildcard after that name.
    pub fn get_private_database(&self) -> String {
        format!("nightload_private_{}", self.database)
    }

    /// The database that has the table `name`.
    pub fn get_database(&self, name: &str) -> String {
        if is_private(name) { self.get_private_database() } else { self.database.clone() }
    }

    /// A condition on a system table, for the databases that have backing tables.
    pub fn render_database_filter(&self) -> String {
        format!("database IN ({}, {})", quote_text(&self.database), quote_text(&self.get_private_database()))
    }

    /// The table with the rows of every shard.
    pub fn render_table(&self, name: &str) -> String {
        format!("{}.{}", quote_identifier(&self.get_database(name)), quote_identifier(name))
    }

    /// The table with one server's shard of `backing_table`.
    pub fn get_local_name(&self, backing_table: &str) -> String {
        if self.cluster.is_some() { format!("{backing_table}{LOCAL_SUFFIX}") } else { backing_table.to_owned() }
    }

    pub fn render_local_table(&self, backing_table: &str) -> String {
        self.render_table(&self.get_local_name(backing_table))
    }

    /// The union of `table` on every replica.
    pub fn render_all_replicas(&self, table: &str) -> String {
        match &self.cluster {
            Some(cluster) => format!("clusterAllReplicas({}, {table})", quote_text(&cluster.name)),
            None => table.to_owned(),
        }
    }

    pub fn render_on_cluster(&self) -> String {
        self.cluster.iter().map(|cluster| format!(" ON CLUSTER {}", quote_identifier(&cluster.name))).collect()
    }

    pub fn render_create_database(&self, name: &str) -> String {
        format!("CREATE DATABASE IF NOT EXISTS {}{}", quote_identifier(name), self.render_on_cluster())
    }

    /// The commit and lease tables are replicated to every server, and not sharded.
    fn render_create_system_table(&self, name: &str, columns: &str, version_column: &str, clauses: &str) -> String {
        let engine = match &self.cluster {
            None => format!("ReplacingMergeTree({version_column})"),
            Some(cluster) => {
                let hash = name::build_short_hash(&format!("{}/{}", cluster.name, self.database));
                let keeper_path = format!("/clickhouse/nightload/{hash}/{name}");
                format!("ReplicatedReplacingMergeTree('{keeper_path}', '{{shard}}-{{replica}}', {version_column})")
            }
        };
        let table = self.render_table(name);
        format!(
            "CREATE TABLE IF NOT EXISTS {table}{} ({columns}) ENGINE = {engine} {clauses}",
            self.render_on_cluster()
        )
    }

    pub fn render_create_commits(&self) -> String {
        let columns =
            "sequence UInt64, unfinished Array(UInt64), author UInt64, at DateTime DEFAULT now(), state String";
        let prefix = if self.cluster.is_some() { "replicated" } else { "non_replicated" };
        let clauses = format!(
            "ORDER BY sequence % {RETAINED_COMMITS} SETTINGS {prefix}_deduplication_window = 1000, {DURABILITY_SETTINGS}"
        );
        self.render_create_system_table(COMMITS_TABLE, columns, "sequence", &clauses)
    }

    pub fn render_create_leases(&self) -> String {
        let columns = "lease UInt64, beat UInt64, until DateTime64(3), reads Nullable(UInt64)";
        let clauses = "ORDER BY lease TTL toDateTime(until) + INTERVAL 1 HOUR";
        self.render_create_system_table(LEASES_TABLE, columns, "beat", clauses)
    }

    /// Of the inserts with the same `token`, the server keeps the first.
    pub fn render_insert_commit(&self, token: &str, values: &str) -> String {
        let quorum = self.cluster.as_ref().map_or(0, |cluster| cluster.server_count);
        format!(
            "INSERT INTO {} (sequence, unfinished, author, state) SETTINGS deduplicate_insert = 'enable', \
             insert_deduplication_token = '{token}', insert_quorum = {quorum} VALUES ({values})",
            self.render_table(COMMITS_TABLE)
        )
    }

    pub fn render_create_backing_table(&self, name: &str, columns: &[Column], key: &[String]) -> Vec<String> {
        let on_cluster = self.render_on_cluster();
        let local_table = self.render_local_table(name);
        let key = join_list(key, |name| quote_identifier(name));
        let definitions = join_list(columns, |column| ClickHouseDialect.render_column_definition(column));
        let engine = match self.cluster {
            Some(_) => "ReplicatedMergeTree('/clickhouse/tables/{uuid}/{shard}', '{replica}')",
            None => "MergeTree",
        };
        let mut statements = vec![format!(
            "CREATE TABLE {local_table}{on_cluster} ({ROW_ID} UInt64 CODEC(Delta, LZ4), {DELETED_BY} UInt64, \
             {definitions}, INDEX {ROW_ID} {ROW_ID} TYPE minmax GRANULARITY 4) ENGINE = {engine} \
             PARTITION BY {DELETED_BY} != 0 ORDER BY ({key}) SETTINGS allow_nullable_key = 1, {DURABILITY_SETTINGS}"
        )];
        if let Some(cluster) = &self.cluster {
            statements.push(format!(
                "CREATE TABLE {}{on_cluster} AS {local_table} \
                 ENGINE = Distributed({}, {}, {}, ifNull(cityHash64({key}), 0))",
                self.render_table(name),
                quote_text(&cluster.name),
                quote_text(&self.get_database(name)),
                quote_text(&self.get_local_name(name))
            ));
        }
        statements
    }

    /// `command TABLE clauses` for the local table, and on a cluster then for the distributed one.
    pub fn render_table_commands(&self, command: &str, backing_table: &str, clauses: &str) -> Vec<String> {
        let mut tables = vec![self.render_local_table(backing_table), self.render_table(backing_table)];
        tables.dedup();
        tables.iter().map(|table| format!("{command} {table}{} {clauses}", self.render_on_cluster())).collect()
    }

    /// Tombstones are gathered from every shard, so they still apply after a shard has been added.
    pub fn render_visible_rows(&self, backing_table: &str, column_list: &str, visibility: &Visibility) -> String {
        let table = self.render_table(backing_table);
        let global = if self.cluster.is_some() { "GLOBAL " } else { "" };
        format!(
            "SELECT {column_list} FROM {table} WHERE {DELETED_BY} = 0 AND {} \
             AND {ROW_ID} {global}NOT IN (SELECT {ROW_ID} FROM {table} WHERE {})",
            visibility.render_batch_filter(&render_inserting_batch()),
            visibility.render_tombstone_filter()
        )
    }

    /// The query that users read.
    ///
    /// Within one query, ClickHouse evaluates equal scalar subqueries once, so all views agree on the visible batches.
    /// It lists a table's parts as soon as it analyses the table. The empty branch makes it read the commit table
    /// first; otherwise a batch could be visible whose parts are not on the list.
    pub fn render_view_query(&self, backing_table: &str, columns: &[Column]) -> String {
        let commit = format!(
            "(SELECT (sequence, arrayPushFront(unfinished, 0)) FROM {} ORDER BY sequence DESC LIMIT 1)",
            self.render_table(COMMITS_TABLE)
        );
        let visibility = Visibility { max_batch: format!("{commit}.1"), invisible_batches: format!("{commit}.2") };
        let empty_branch = render_empty_query(columns, &format!("{} = 0", visibility.max_batch));
        let rows =
            self.render_visible_rows(backing_table, &render_column_list(&ClickHouseDialect, columns), &visibility);
        // A reader's `IN (SELECT … FROM view)` must not be pushed down to the shards: each would read its own replica
        // of the commit table, which may be at another commit. No filter is pushed past a LIMIT, whereas a SETTINGS
        // clause in the view would be ignored for readers with `readonly = 1`.
        let limit = if self.cluster.is_some() { format!(" LIMIT {}", i64::MAX) } else { String::new() };
        format!("{empty_branch} UNION ALL {rows}{limit}")
    }
}
