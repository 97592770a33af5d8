//! Blocking calls to the official client.
//!
//! Invariant: every request carries `SETTINGS`, so that no result depends on the login's profile.

use std::sync::LazyLock;
use std::time::Duration;

use clickhouse::Client;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use nightload_core::connector::Record;
use nightload_core::threads::resume_if_panicked;
use nightload_core::{Error, Result};
use tokio::runtime::{Builder, Runtime};

use super::ConnectOptions;
use super::errors::convert_error;
use super::watchdog::Watchdog;

/// Overrides whatever the login's profile has, wherever that could change a result or acknowledge an insert early.
const SETTINGS: &[(&str, &str)] = &[
    ("aggregate_functions_null_for_empty", "0"),
    ("apply_deleted_mask", "1"),
    ("async_insert", "0"),
    ("cast_keep_nullable", "1"),
    ("data_type_default_nullable", "0"),
    ("date_time_overflow_behavior", "throw"),
    ("decimal_check_overflow", "1"),
    ("distinct_overflow_mode", "throw"),
    ("distributed_group_by_no_merge", "0"),
    ("empty_result_for_aggregation_by_empty_set", "0"),
    ("enable_join_runtime_filters_index_analysis", "1"),
    ("enable_parallel_replicas", "0"),
    ("extremes", "0"),
    ("final", "0"),
    ("group_by_overflow_mode", "throw"),
    ("insert_null_as_default", "0"),
    ("join_default_strictness", "ALL"),
    ("join_overflow_mode", "throw"),
    ("join_use_nulls", "1"),
    ("limit", "0"),
    ("max_query_size", "67108864"),
    ("offset", "0"),
    ("precise_float_parsing", "1"),
    ("prefer_column_name_to_alias", "0"),
    ("read_overflow_mode", "throw"),
    ("replace_running_query", "0"),
    ("result_overflow_mode", "throw"),
    ("session_timezone", "UTC"),
    ("set_overflow_mode", "throw"),
    ("sort_overflow_mode", "throw"),
    ("timeout_overflow_mode", "throw"),
    ("transform_null_in", "0"),
    ("use_query_cache", "0"),
];

/// The longest that the server allows by default, in seconds.
const SESSION_TIMEOUT: &str = "3600";

/// An insert is sent in chunks of this size, so that the watchdog does not take a slow upload for silence.
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;

/// The client's own defaults. The server closes a connection that has been idle for 3 seconds.
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

static RUNTIME: LazyLock<Result<Runtime>> =
    LazyLock::new(|| Ok(Builder::new_multi_thread().worker_threads(1).enable_all().build()?));

/// Making it reads every root certificate, which takes longer than a run with no changes does otherwise.
static TLS_CLIENT: LazyLock<Client> = LazyLock::new(|| add_settings(Client::default()));

static PLAIN_CLIENT: LazyLock<Client> = LazyLock::new(|| {
    let mut connector = HttpConnector::new();
    connector.set_keepalive(Some(TCP_KEEPALIVE));
    connector.set_nodelay(true);
    let pool = legacy::Client::builder(TokioExecutor::new()).pool_idle_timeout(POOL_IDLE_TIMEOUT).build(connector);
    add_settings(Client::with_http_client(pool))
});

fn add_settings(client: Client) -> Client {
    SETTINGS.iter().fold(client, |client, (name, value)| client.with_setting(*name, *value))
}

pub struct HttpClient {
    client: Client,
    /// What `client` was before the session began.
    sessionless_client: Option<Client>,
    runtime: &'static Runtime,
    watchdog: Watchdog,
    /// For calls that must not keep a process from ending.
    pub timeout: Option<Duration>,
}

impl HttpClient {
    pub fn new(options: &ConnectOptions) -> Result<Self> {
        let runtime = RUNTIME.as_ref().map_err(Error::clone)?;
        let client: &Client = if options.endpoint.starts_with("http://") { &PLAIN_CLIENT } else { &TLS_CLIENT };
        let client =
            client.clone().with_url(&options.endpoint).with_user(&options.user).with_password(&options.password);
        let watchdog = Watchdog { client: client.clone(), probe_interval: options.connect_timeout };
        Ok(Self { client, sessionless_client: None, runtime, watchdog, timeout: None })
    }

    /// Like `execute`, but this call and later ones share temporary tables, until `end_session`.
    pub fn execute_in_session(&mut self, sql: &str) -> Result<()> {
        if self.sessionless_client.is_none() {
            self.sessionless_client = Some(self.client.clone());
            self.set_setting("session_id", format!("nightload-{:016x}", fastrand::u64(..)));
            self.set_setting("session_timeout", SESSION_TIMEOUT);
        }
        self.execute(sql).map(|()| self.set_setting("session_check", 1))
    }

    pub fn end_session(&mut self) {
        let Some(sessionless_client) = self.sessionless_client.take() else { return };
        self.set_setting("close_session", 1);
        if let Err(error) = self.execute("SELECT 1") {
            log::debug!("the session is left to expire: {}", error.cause);
        }
        self.client = sessionless_client;
    }

    /// Applies to every later call.
    pub fn set_setting(&mut self, name: &str, value: impl ToString) {
        self.client.set_setting(name, value.to_string());
    }

    fn wait_for_call<T>(&self, query_id: &str, call: impl Future<Output = clickhouse::error::Result<T>>) -> Result<T> {
        let result = self.runtime.block_on(async {
            match self.timeout {
                Some(timeout) => tokio::time::timeout(timeout, call).await.ok(),
                None => self.watchdog.watch_call(query_id, call).await,
            }
        });
        result.ok_or_else(|| Error::transient("the connection to ClickHouse has hung"))?.map_err(convert_error)
    }

    pub fn execute(&self, sql: &str) -> Result<()> {
        log::trace!("{sql}");
        let query_id = generate_query_id();
        let query = self.client.query_raw(sql).with_setting("query_id", &query_id);
        self.wait_for_call(&query_id, query.with_setting("wait_end_of_query", "1").execute())
    }

    /// Executes an INSERT with a query, and returns the number of rows that it wrote to any table, if the server says.
    pub fn execute_insert(&self, sql: &str) -> Result<Option<u64>> {
        log::trace!("{sql}");
        let query_id = generate_query_id();
        let query =
            self.client.query_raw(sql).with_setting("query_id", &query_id).with_setting("wait_end_of_query", "1");
        let mut cursor = self.wait_for_call(&query_id, async { query.fetch_bytes("Null") })?;
        while self.wait_for_call(&query_id, cursor.next())?.is_some() {}
        Ok(cursor.summary().and_then(|summary| summary.written_rows()))
    }

    /// `sql` is an INSERT up to its list of columns.
    pub fn insert_rows(&self, sql: &str, row_binary: Vec<u8>) -> Result<()> {
        self.insert_rows_with(&self.client, sql, &row_binary)
    }

    /// Like `insert_rows` for each of `inserts`, none of which is into a temporary table.
    pub fn insert_rows_concurrently(&self, inserts: Vec<(String, Vec<u8>)>) -> Result<()> {
        // A session runs one query at a time.
        let client = self.sessionless_client.as_ref().unwrap_or(&self.client);
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                inserts.iter().map(|(sql, rows)| scope.spawn(move || self.insert_rows_with(client, sql, rows))),
            );
            threads.into_iter().try_for_each(|thread| resume_if_panicked(thread.join()))
        })
    }

    fn insert_rows_with(&self, client: &Client, sql: &str, row_binary: &[u8]) -> Result<()> {
        log::trace!("{sql}");
        let query_id = generate_query_id();
        let client = client.clone().with_setting("query_id", &query_id);
        let mut insert = client.insert_formatted_with(format!("{sql} FORMAT RowBinary"));
        for chunk in row_binary.chunks(UPLOAD_CHUNK_BYTES) {
            self.wait_for_call(&query_id, insert.send(chunk.to_vec().into()))?;
        }
        self.wait_for_call(&query_id, insert.end())
    }

    /// Passes the result to `sink` in chunks, which need not end where rows do.
    pub fn stream_result(&self, sql: &str, format: &str, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        log::trace!("{sql}");
        let query_id = generate_query_id();
        let query = self.client.query_raw(sql).with_setting("query_id", &query_id);
        let mut cursor = self.wait_for_call(&query_id, async { query.fetch_bytes(format) })?;
        while let Some(chunk) = self.wait_for_call(&query_id, cursor.next())? {
            sink(&chunk)?;
        }
        Ok(())
    }

    pub fn query(&self, sql: &str) -> Result<Vec<Record>> {
        let mut lines = Vec::new();
        self.stream_result(sql, "JSONCompactStringsEachRow", |chunk| {
            lines.extend_from_slice(chunk);
            Ok(())
        })?;
        let rows = serde_json::Deserializer::from_slice(&lines).into_iter::<Vec<String>>();
        let build_record =
            |row: Vec<String>| Record(row.into_iter().map(|cell| (cell != "ᴺᵁᴸᴸ").then_some(cell)).collect());
        rows.map(|row| {
            row.map(build_record).map_err(|error| Error::failed(format!("this is no ClickHouse answer: {error}")))
        })
        .collect()
    }

    /// For a table of a few rows, where starting threads would be most of the work.
    pub fn query_small_table(&self, sql: &str) -> Result<Vec<Record>> {
        self.query(&format!("{sql} SETTINGS max_threads = 1"))
    }

    /// The first value of a query that returns one row.
    pub fn query_value<T: std::str::FromStr>(&self, sql: &str) -> Result<T> {
        self.query(sql)?.pop().unwrap_or(Record(Vec::new())).parse(0)
    }
}

fn generate_query_id() -> String {
    format!("nightload-{:032x}", fastrand::u128(..))
}
