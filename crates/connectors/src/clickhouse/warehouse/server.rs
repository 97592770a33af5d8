//! Checks the server, the cluster and the login, and configures the connection for them.
//!
//! Invariant: on a cluster, an insert is acknowledged only when every replica has stored it.

use nightload_core::model::{Diagnostic, Severity};
use nightload_core::sql::join_list;
use nightload_core::{Error, ErrorKind, Result};

use super::ClickHouseWarehouse;
use super::layout::Cluster;
use crate::clickhouse::client::HttpClient;
use crate::clickhouse::dialect::{quote_identifier, quote_text};

/// The oldest that the tests have run on.
const MIN_VERSION: [u32; 2] = [26, 9];

/// Settings of a login's profile that end a long statement. Zero turns each off.
const TIME_LIMITS: [&str; 5] = [
    "max_estimated_execution_time",
    "max_execution_time",
    "max_execution_time_leaf",
    "min_execution_speed",
    "min_execution_speed_bytes",
];

/// Those that a database with backing tables needs, besides SELECT.
pub const WRITE_PRIVILEGES: [&str; 4] = ["INSERT", "ALTER TABLE", "CREATE TABLE", "DROP TABLE"];

pub fn format_privileges(privileges: &[&str], database: &str) -> Vec<String> {
    privileges.iter().map(|privilege| format!("{privilege} ON {}.*", quote_identifier(database))).collect()
}

pub struct ServerInfo {
    pub uuid: String,
    /// The login's default database.
    pub current_database: String,
    /// In seconds since 1970, by the server's clock.
    pub start_time: i64,
}

/// Checks the server's version, and disables the login's time limits.
pub fn initialize_connection(client: &mut HttpClient) -> Result<ServerInfo> {
    let limits = join_list(TIME_LIMITS, |name| format!("toString(getSetting('{name}')) != '0'"));
    let start_time = "toInt64(toUnixTimestamp(now())) - uptime()";
    let row =
        client.query(&format!("SELECT version(), serverUUID(), currentDatabase(), or({limits}), {start_time}"))?.pop();
    let row = row.ok_or_else(|| Error::setup("this is no ClickHouse server", "check the url"))?;
    if row.get_text(0).split('.').map(|part| part.parse().unwrap_or(0)).lt(MIN_VERSION) {
        let remedy = format!("use {}.{} or later", MIN_VERSION[0], MIN_VERSION[1]);
        return Err(Error::setup(format!("ClickHouse {} is too old", row.get_text(0)), remedy));
    }
    if row.is_true(3) {
        disable_time_limits(client)?;
    }
    Ok(ServerInfo {
        uuid: row.get_text(1).to_owned(),
        current_database: row.get_text(2).to_owned(),
        start_time: row.parse(4)?,
    })
}

/// Leaves the limits that have a constraint, since overriding one would fail every statement.
fn disable_time_limits(client: &mut HttpClient) -> Result<()> {
    let unconstrained = client.query(&format!(
        "SELECT name FROM system.settings WHERE name IN ({}) AND readonly = 0 AND min IS NULL AND max IS NULL",
        join_list(TIME_LIMITS, quote_text)
    ))?;
    for setting in unconstrained {
        client.set_setting(setting.get_text(0), 0);
    }
    Ok(())
}

/// Looks the cluster up, and has every insert wait until each replica of each shard has stored it. Whichever replica
/// a query then reads, it has all the rows of a visible batch.
pub fn configure_cluster(client: &mut HttpClient, name: &str) -> Result<Cluster> {
    let shards = client.query(&format!(
        "SELECT count(), min(ifNull(internal_replication, 0)), max(is_local) FROM system.clusters \
         WHERE cluster = {} GROUP BY shard_num",
        quote_text(name)
    ));
    let shards = shards.map_err(|error| match error.kind {
        ErrorKind::Setup => error.remedy("GRANT SELECT ON system.clusters to the warehouse login"),
        _ => error,
    })?;
    let Some(first) = shards.first() else {
        return Err(Error::setup(format!("the server knows no cluster `{name}`"), "SHOW CLUSTERS lists those it does"));
    };
    let replica_count: u64 = first.parse(0)?;
    let reject_cluster = |cause, remedy| Err(Error::setup(format!("the cluster `{name}` {cause}"), remedy));
    if shards.iter().any(|shard| shard.get_text(0) != first.get_text(0)) {
        return reject_cluster("has shards with different numbers of replicas", "give each the same number");
    } else if replica_count > 1 && shards.iter().any(|shard| !shard.is_true(1)) {
        return reject_cluster(
            "would write each row to every replica itself",
            "set internal_replication to true in each shard",
        );
    } else if shards.iter().all(|shard| !shard.is_true(2)) {
        return reject_cluster("does not include this server", "name one of its servers in the url");
    }
    client.set_setting("insert_quorum", replica_count);
    for (setting, setting_value) in [
        ("alter_sync", "2"),
        ("distributed_ddl_output_mode", "none"),
        ("distributed_foreground_insert", "1"),
        ("insert_quorum_parallel", "1"),
        // Row ids are assigned by the server of this connection.
        ("parallel_distributed_insert_select", "0"),
        ("skip_unavailable_shards", "0"),
    ] {
        client.set_setting(setting, setting_value);
    }
    Ok(Cluster { name: name.to_owned(), server_count: replica_count * shards.len() as u64 })
}

impl ClickHouseWarehouse {
    pub(super) fn check_grants(&self, schemas: &[&str]) -> Result<Vec<Diagnostic>> {
        let mut diagnostics = Vec::new();
        for group in self.list_required_privileges(schemas)? {
            let missing = self.find_missing_privileges(group)?;
            if !missing.is_empty() {
                let remedy = self.render_grant(&missing.join(", "));
                diagnostics.push(Diagnostic::new(Severity::Blocker, "the warehouse login lacks rights", remedy));
            }
        }
        if diagnostics.is_empty() {
            diagnostics.push(Diagnostic::ok("the warehouse login has the rights that it needs"));
        }
        Ok(diagnostics)
    }

    pub(super) fn find_missing_privileges(&self, privileges: Vec<String>) -> Result<Vec<String>> {
        let mut missing = Vec::new();
        for privilege in privileges {
            if self.client.query_value::<u8>(&format!("CHECK GRANT {privilege}"))? == 0 {
                missing.push(privilege);
            }
        }
        Ok(missing)
    }

    /// Each privilege as `PRIVILEGE ON OBJECT`, in groups that one GRANT statement gives.
    fn list_required_privileges(&self, schemas: &[&str]) -> Result<Vec<Vec<String>>> {
        let mut server_privileges = vec!["CREATE TEMPORARY TABLE ON *.*", "SELECT ON system.mutations"];
        let mut engines = vec!["Memory"];
        if self.layout.cluster.is_some() {
            server_privileges.extend(["CLUSTER ON *.*", "REMOTE ON *.*"]);
            engines.extend(["ReplicatedMergeTree", "ReplicatedReplacingMergeTree", "Distributed"]);
        } else {
            engines.extend(["MergeTree", "ReplacingMergeTree"]);
        }
        let mut groups = vec![
            server_privileges.into_iter().map(str::to_owned).collect(),
            engines.iter().map(|engine| format!("TABLE ENGINE ON {engine}")).collect(),
        ];
        for schema in schemas {
            let mut privileges = vec!["SELECT", "CREATE VIEW", "DROP VIEW"];
            if *schema == self.layout.database {
                privileges.extend(WRITE_PRIVILEGES);
            }
            if !self.has_database(schema)? {
                privileges.push("CREATE DATABASE");
            }
            groups.push(format_privileges(&privileges, schema));
        }
        Ok(groups)
    }

    pub(super) fn render_grant(&self, privileges: &str) -> String {
        format!("GRANT{} {privileges} TO {};", self.layout.render_on_cluster(), quote_identifier(&self.options.user))
    }
}

/// A clone of the server has its UUID, but neither its start time nor its `endpoint`.
pub fn list_instance_ids(start_time: i64, endpoint: &str) -> Result<Vec<String>> {
    // It is the difference of two counts of whole seconds, and so has one of two values. The two lists then overlap.
    let mut ids = vec![start_time.to_string(), (start_time + 1).to_string()];
    let url = url::Url::parse(endpoint).map_err(Error::failed)?;
    ids.push(crate::common::instance::build_endpoint_id(url.host_str().unwrap_or_default(), endpoint)?);
    Ok(ids)
}
