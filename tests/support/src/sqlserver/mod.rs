//! A database of its own for each test: on a fake server, or on the one that `NIGHTLOAD_TEST_SQLSERVER` names.

pub mod extremes;
pub mod shop;

use std::path::Path;
use std::sync::{Arc, Mutex};

use fake_sqlserver::{FakeServer, Options, PASSWORD, USER, Usage};
use nightload_connectors::sqlserver::client::SqlServer;
use nightload_core::Result;
use nightload_core::connector::{ConnectionString, Record};

const SERVER_VARIABLE: &str = "NIGHTLOAD_TEST_SQLSERVER";

pub struct Database {
    pub name: String,
    pub url: String,
    fake: Option<Arc<FakeServer>>,
    session: Mutex<Option<SqlServer>>,
}

pub fn parse_url(url: &str) -> ConnectionString {
    ConnectionString::new(url, Path::new("")).unwrap()
}

/// The application name tells a test's own SQL from nightload's.
fn connect(url: &str) -> SqlServer {
    SqlServer::connect(&parse_url(&add_url_setting(url, "app=tests"))).unwrap()
}

fn add_url_setting(url: &str, setting: &str) -> String {
    let separator = match (url.contains("://"), url.contains('?')) {
        (false, _) => ';',
        (true, true) => '&',
        (true, false) => '?',
    };
    format!("{url}{separator}{setting}")
}

/// Serialized, since creating a database locks `model`.
fn execute_database_ddl(server: &str, sql: &str) -> Result<()> {
    static DDL_LOCK: Mutex<()> = Mutex::new(());
    let _guard = DDL_LOCK.lock().unwrap();
    SqlServer::connect(&parse_url(server))?.client.execute(sql)
}

fn generate_name() -> String {
    format!("nightload_test_{:08x}", fastrand::u32(..))
}

impl Database {
    pub fn new() -> Self {
        let Ok(server) = std::env::var(SERVER_VARIABLE) else { return Self::new_fake(Options::default()) };
        let name = generate_name();
        execute_database_ddl(&server, &format!("CREATE DATABASE {name}")).unwrap();
        let database = Self {
            url: add_url_setting(&server, &format!("database={name}")),
            name,
            fake: None,
            session: Mutex::default(),
        };
        assert_eq!(
            database.query_rows("SELECT DB_NAME()"),
            [database.name.as_str()],
            "{SERVER_VARIABLE} must not name a database"
        );
        database
    }

    /// For tests that make the server misbehave.
    pub fn new_fake(options: Options) -> Self {
        Self::create_on(Arc::new(FakeServer::start_with(options).unwrap()))
    }

    /// A database with this name, on a fake server of its own.
    pub fn new_fake_named(name: &str) -> Self {
        Self::create_named(Arc::new(FakeServer::start().unwrap()), name.to_owned())
    }

    /// Another database of the same server.
    pub fn create_sibling(&self) -> Self {
        self.fake.clone().map_or_else(Self::new, Self::create_on)
    }

    fn create_on(fake: Arc<FakeServer>) -> Self {
        Self::create_named(fake, generate_name())
    }

    fn create_named(fake: Arc<FakeServer>, name: String) -> Self {
        fake.create_database(&name).unwrap();
        Self { url: fake.url(&name), name, fake: Some(fake), session: Mutex::default() }
    }

    pub fn fake_server(&self) -> &FakeServer {
        self.fake.as_ref().unwrap()
    }

    /// What clients have cost this database since the last call; `None` on a real server.
    pub fn take_usage(&self) -> Option<Usage> {
        self.fake.as_ref().map(|fake| fake.take_usage(&self.name))
    }

    /// The url of a new login that has every right but these, each with what it is denied on.
    pub fn create_login_without(&self, rights: &[(&str, &str)]) -> String {
        let login = generate_name();
        self.fake_server().add_login(&login, "secret");
        rights.iter().for_each(|(right, on)| self.fake_server().deny(&login, right, on));
        self.url.replace(&format!("{USER}:{PASSWORD}"), &format!("{login}:secret"))
    }

    pub fn execute(&self, sql: &str) {
        self.query_rows(sql);
    }

    pub fn query_records(&self, sql: &str) -> Result<Vec<Record>> {
        self.session.lock().unwrap().get_or_insert_with(|| connect(&self.url)).client.query(sql)
    }

    /// Each row as its values with `|` between them.
    pub fn query_rows(&self, sql: &str) -> Vec<String> {
        let rows = self.query_records(sql).unwrap_or_else(|error| panic!("{error}\n{sql}"));
        rows.iter()
            .map(|row| row.0.iter().map(|value| value.as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join("|"))
            .collect()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.session = Mutex::default();
        if let (None, Ok(server)) = (&self.fake, std::env::var(SERVER_VARIABLE))
            && let Err(error) = execute_database_ddl(&server, &format!("DROP DATABASE {}", self.name))
        {
            eprintln!("left the database {}: {error}", self.name);
        }
    }
}

/// The statements by which a DBA turns CDC on for `table`, as a run does not for a `text`, `ntext` or `image` column.
pub fn format_enable_cdc(table: &str) -> String {
    format!(
        "EXEC sys.sp_cdc_enable_db;
         EXEC sys.sp_cdc_enable_table @source_schema = N'dbo', @source_name = N'{table}', @role_name = NULL"
    )
}
