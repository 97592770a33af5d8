//! The commit table: one insert into it takes the whole database from one state to the next.
//!
//! Invariant: each insert is a compare-and-swap. Its sequence is its deduplication token, so of two writers that start
//! from the same state the server keeps the first, and the other retries from the new state.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::layout::{COMMITS_TABLE, RETAINED_COMMITS};
use super::state::DatabaseState;
use crate::clickhouse::client::{is_access_denied, is_unknown_table};
use crate::clickhouse::dialect::{quote_identifier, quote_text};

const MAX_ATTEMPTS: usize = 100;
/// A state of this age is probably still the latest, and cannot be many commits behind.
pub const MAX_CACHE_AGE: Duration = Duration::from_millis(200);

/// For this long, a connection that holds a package's lock does not look for the commits of other processes.
const MAX_LOCKED_CACHE_AGE: Duration = Duration::from_secs(2);

/// The inserts into any commit table that this process has sent, through all of its connections.
static SENT_COMMIT_COUNT: AtomicU64 = AtomicU64::new(0);

pub struct CachedState {
    state: DatabaseState,
    cached_at: Instant,
    /// While `SENT_COMMIT_COUNT` has this value, `state` has every commit of this process.
    sent_commit_count: u64,
}

impl CachedState {
    fn new(state: &DatabaseState, sent_commit_count: u64) -> Self {
        Self { state: state.clone(), cached_at: Instant::now(), sent_commit_count }
    }

    fn is_fresh(&self, max_age: Duration) -> bool {
        self.cached_at.elapsed() < max_age && self.sent_commit_count == SENT_COMMIT_COUNT.load(Ordering::SeqCst)
    }
}

enum InsertOutcome {
    Stored,
    /// Another writer's row has the sequence.
    Conflict,
    /// The server deduplicated the insert, but shows no row with the sequence.
    Missing,
    /// Later commits have overwritten the row with the sequence.
    Unknown,
}

impl ClickHouseWarehouse {
    /// The latest state, and the server's time in milliseconds.
    pub(super) fn read_state_and_time(&self) -> Result<(DatabaseState, u64)> {
        let sent_commit_count = SENT_COMMIT_COUNT.load(Ordering::SeqCst);
        let table = self.layout.render_table(COMMITS_TABLE);
        let cluster_name = self.layout.cluster.as_ref().map(|cluster| &cluster.name);
        let sql = format!("SELECT state, toUnixTimestamp64Milli(now64()) FROM {table} ORDER BY sequence DESC LIMIT 1");
        let (state, now): (DatabaseState, u64) = match self.client.query_small_table(&sql).map(|mut rows| rows.pop()) {
            Ok(Some(row)) => (serde_json::from_str(row.get_text(0))?, row.parse(1)?),
            // `check` needs this read too, before it can list the other missing privileges.
            Err(error) if is_access_denied(&error) => {
                let privilege = format!("SELECT ON {}.*", quote_identifier(&self.layout.database));
                return Err(error.remedy(self.render_grant(&privilege)));
            }
            Err(error) if !is_unknown_table(&error) => return Err(error),
            _ => (DatabaseState { cluster: cluster_name.cloned(), ..DatabaseState::default() }, 0),
        };
        // Without the cluster's settings, an insert would be acknowledged before its shards have it.
        if state.cluster.as_ref() != cluster_name {
            let remedy = match &state.cluster {
                Some(name) => format!("set cluster = \"{name}\" under [warehouse]"),
                None => "remove `cluster`, or load into another `schema`".to_owned(),
            };
            return Err(Error::setup(format!("`cluster` is not what it was when {table} was made"), remedy));
        }
        self.cached_state.set(Some(CachedState::new(&state, sent_commit_count)));
        Ok((state, now))
    }

    pub(super) fn read_state(&self) -> Result<DatabaseState> {
        self.read_state_and_time().map(|(state, _)| state)
    }

    /// A state with the latest commit of this connection's package. It may lack recent commits of other packages.
    ///
    /// Only the lock's owner commits for a package. A process that has lost the lock unawares can open no batch.
    pub(super) fn read_package_state(&self) -> Result<DatabaseState> {
        if self.lease.is_some() { self.read_recent_state(MAX_LOCKED_CACHE_AGE) } else { self.read_state() }
    }

    /// A state that has every commit of this process, and those of others that are older than `max_age`.
    pub(super) fn read_recent_state(&self, max_age: Duration) -> Result<DatabaseState> {
        match self.cached_state.take() {
            Some(cached) if cached.is_fresh(max_age) => {
                let state = cached.state.clone();
                self.cached_state.set(Some(cached));
                Ok(state)
            }
            _ => self.read_state(),
        }
    }

    /// Applies `change` to the latest state and stores the result. After an error, it may or may not be stored.
    pub(super) fn update_state(
        &self,
        mut change: impl FnMut(&mut DatabaseState) -> Result<()>,
    ) -> Result<DatabaseState> {
        let mut state = self.read_recent_state(MAX_CACHE_AGE)?;
        if state.sequence == 0 {
            self.create_system_tables()?;
        }
        let mut lost_token_count = 0;
        for _ in 0..MAX_ATTEMPTS {
            state.sequence += 1;
            change(&mut state)?;
            let earlier_commit_count = SENT_COMMIT_COUNT.load(Ordering::SeqCst);
            let outcome = self.insert_state(&state, lost_token_count);
            SENT_COMMIT_COUNT.fetch_add(1, Ordering::SeqCst);
            match outcome? {
                InsertOutcome::Stored => {
                    self.cached_state.set(Some(CachedState::new(&state, earlier_commit_count + 1)));
                    return Ok(state);
                }
                InsertOutcome::Conflict => lost_token_count = 0,
                InsertOutcome::Missing => lost_token_count += usize::from(self.has_lost_row(state.sequence)?),
                InsertOutcome::Unknown => break,
            }
            state = self.read_state()?;
        }
        Err(Error::transient(format!("too many loaders write to {} at once", self.layout.render_table(COMMITS_TABLE)))
            .remedy("give the packages a `schema` each"))
    }

    /// `lost_token_count` is how many deduplication tokens of this sequence the server remembers without a row.
    fn insert_state(&self, state: &DatabaseState, lost_token_count: usize) -> Result<InsertOutcome> {
        let sequence = state.sequence;
        let author_id = fastrand::u64(..);
        let invisible_batches = join_list(&state.list_invisible_batches(&state.take_snapshot()), u64::to_string);
        let json = quote_text(&serde_json::to_string(state)?);
        let values = format!("{sequence}, [{invisible_batches}], {author_id}, {json}");
        self.client.execute(&self.layout.render_insert_commit(&format!("{sequence}.{lost_token_count}"), &values))?;

        let commits = self.client.query_small_table(&format!(
            "SELECT sequence, author FROM {} WHERE sequence >= {sequence} ORDER BY sequence",
            self.layout.render_table(COMMITS_TABLE)
        ))?;
        let Some((first, last)) = commits.first().zip(commits.last()) else { return Ok(InsertOutcome::Missing) };
        Ok(if last.parse::<u64>(0)? >= sequence + RETAINED_COMMITS {
            InsertOutcome::Unknown
        } else if first.parse::<u64>(0)? == sequence && first.parse::<u64>(1)? == author_id {
            InsertOutcome::Stored
        } else {
            InsertOutcome::Conflict
        })
    }

    /// A server that crashed may remember a token and have lost its row. On a cluster, Keeper stores both atomically.
    fn has_lost_row(&self, sequence: u64) -> Result<bool> {
        // Long enough for another writer's insert to become visible.
        sleep_unless_cancelled(self.options.lease_duration)?;
        let table = self.layout.render_table(COMMITS_TABLE);
        let sql = format!("SELECT max(sequence) < {sequence} AND max(at) <= now() - uptime() + 1 FROM {table}");
        Ok(self.layout.cluster.is_none() && self.client.query_value::<u8>(&sql)? == 1)
    }

    pub(super) fn create_system_tables(&self) -> Result<()> {
        self.create_database(&self.layout.database)?;
        self.drop_stale_private_tables()?;
        self.client.execute(&self.layout.render_create_leases())?;
        self.client.execute(&self.layout.render_create_commits())
    }

    /// IF NOT EXISTS would still need the privilege to create databases.
    pub(super) fn create_database(&self, name: &str) -> Result<()> {
        if self.has_database(name)? { Ok(()) } else { self.client.execute(&self.layout.render_create_database(name)) }
    }

    pub(super) fn has_database(&self, name: &str) -> Result<bool> {
        // Every login may select from system.databases, but naming it in a table function takes SHOW COLUMNS too.
        let databases = self.layout.render_all_replicas("view(SELECT name FROM system.databases)");
        let sql = format!("SELECT count() FROM {databases} WHERE name = {}", quote_text(name));
        let server_count = self.layout.cluster.as_ref().map_or(1, |cluster| cluster.server_count);
        Ok(self.client.query_value::<u64>(&sql)? >= server_count)
    }
}
