//! ClickHouse for tests: the server that `NIGHTLOAD_TEST_CLICKHOUSE` names, or else a local one.
//!
//! `NIGHTLOAD_TEST_CLICKHOUSE_CLUSTER` names a cluster of that server. On its own, it starts a local cluster of two
//! shards under that name.

pub mod server;

use std::path::Path;

use lazy_regex::regex_captures;
use nightload_connectors::REGISTRY;
use nightload_connectors::clickhouse::client::{ConnectOptions, HttpClient};
use nightload_core::Result;
use nightload_core::connector::{ConnectionString, Record, Warehouse, WarehouseSettings};
use nightload_core::model::TableName;
use nightload_core::sql::{Expr, Statement};

use crate::Shared;
use crate::requirements::CHDB;

/// The url without a database, and the local server, which ends with this process.
static SERVER: Shared<(String, Option<server::Server>)> = Shared::new(|| {
    if let Ok(url) = std::env::var("NIGHTLOAD_TEST_CLICKHOUSE") {
        return (url.trim_end_matches('/').to_owned(), None);
    }
    let server = server::Server::start(get_cluster_name().as_deref(), &[]);
    (server.url.clone(), Some(server))
});

pub fn is_available() -> bool {
    std::env::var_os("NIGHTLOAD_TEST_CLICKHOUSE").is_some() || CHDB.is_installed()
}

pub fn get_cluster_name() -> Option<String> {
    std::env::var("NIGHTLOAD_TEST_CLICKHOUSE_CLUSTER").ok()
}

pub struct Database {
    pub url: String,
    pub name: String,
    cluster: Option<String>,
    is_external: bool,
}

impl Database {
    pub fn new() -> Self {
        let name = format!("test_{:08x}", fastrand::u32(..));
        let (server_url, local_server) = &*SERVER;
        let mut database = Self::create(server_url, &name, get_cluster_name());
        database.is_external = local_server.is_none();
        database
    }

    pub fn create(server_url: &str, name: &str, cluster: Option<String>) -> Self {
        let database = Self { url: format!("{server_url}/{name}"), name: name.to_owned(), cluster, is_external: false };
        database.execute_database_ddl("CREATE").unwrap();
        database
    }

    fn execute_database_ddl(&self, verb: &str) -> Result<()> {
        let on = self.cluster.as_ref().map(|name| format!(" ON CLUSTER `{name}`")).unwrap_or_default();
        self.create_client().execute(&format!("{verb} DATABASE {}{on}", self.name))
    }

    fn parse_url(&self) -> ConnectionString {
        ConnectionString::new(&self.url, Path::new("")).unwrap()
    }

    fn create_client(&self) -> HttpClient {
        HttpClient::new(&ConnectOptions::parse(&self.parse_url()).unwrap()).unwrap()
    }

    pub fn open(&self, package: Option<&str>) -> Box<dyn Warehouse> {
        let settings =
            WarehouseSettings { package: package.map(str::to_owned), schema: None, cluster: self.cluster.clone() };
        REGISTRY.open_warehouse(&self.parse_url(), &settings).unwrap()
    }

    /// Works even if the database does not exist.
    pub fn has_table(&self, name: &str) -> Result<bool> {
        let sql = format!("SELECT 1 FROM system.tables WHERE database = '{}' AND name = '{name}'", self.name);
        Ok(!self.create_client().query(&sql)?.is_empty())
    }

    /// Runs statements as a user would. Views cannot be written, so an UPDATE goes through the warehouse connector.
    pub fn query_records(&self, sql: &str) -> Result<Vec<Record>> {
        let mut client = self.create_client();
        client.set_setting("database", &self.name);

        if !sql.starts_with("UPDATE") {
            return client.query(&escape_identifiers(sql));
        }
        let update = |sql: &str| {
            let (_, table, column, value, filter) =
                regex_captures!(r"UPDATE (\w+) SET (\w+) = (.*) WHERE (.*)", sql).unwrap();
            let (table, set) =
                (TableName::new(&self.name, table), vec![(column.to_owned(), Expr::Native(value.to_owned()))]);
            Statement::Update { table, from: None, set, filter: Expr::Native(filter.to_owned()) }
        };
        let mut warehouse = self.open(None);
        warehouse.begin_write()?;
        warehouse.execute_statements(&sql.split(';').map(update).collect::<Vec<_>>())?;
        warehouse.commit_transaction().map(|()| Vec::new())
    }
}

/// In ClickHouse, a backslash is an escape in names too.
fn escape_identifiers(sql: &str) -> String {
    sql.replace("\\\"", "\\\\\"")
}

impl Drop for Database {
    fn drop(&mut self) {
        // A local server's data is removed with it. A drop there could fail a released binary in the upgrade test.
        if self.is_external
            && let Err(error) = self.execute_database_ddl("DROP")
        {
            eprintln!("left the database {}: {error}", self.name);
        }
    }
}
