//! What a test can do to the server from outside the protocol.

use std::cell::RefCell;
use std::net::Shutdown;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jiff::SignedDuration;
use rusqlite::backup::Backup as Copier;

use crate::catalog::Object;
use crate::cdc::{self, Log, Lsn};
use crate::error::{Error, Result};
use crate::exec::{Client, Event, Session};
use crate::faults::{Fault, When};
use crate::server::{Database, Denial, Server, Settings};
use crate::system::{Secondary, SecondaryKind};
use crate::tracking;
use crate::value::convert::display;
use crate::value::{Type, time};

/// The controls of a running server. Cheap to clone, and usable from any thread.
#[derive(Clone)]
pub struct Control {
    server: Arc<Server>,
}

/// A session inside the test's process, as `sa`. It meets no faults and is not in [`Control::take_requests`].
pub struct Connection {
    session: Session,
    replies: Rc<RefCell<Replies>>,
}

#[derive(Default)]
struct Replies {
    types: Vec<Type>,
    rows: Vec<Vec<String>>,
    error: Option<Error>,
}

impl Client for Replies {
    fn send(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Columns(fields) => self.types = fields.iter().map(|field| field.value.ty).collect(),
            Event::Row(row) => {
                self.rows.push(row.iter().zip(&self.types).map(|(it, &ty)| display(it, ty)).collect::<Result<_>>()?)
            }
            Event::Error(error) => drop(self.error.get_or_insert_with(|| error.clone())),
            _ => {}
        }
        Ok(())
    }

    fn interrupted(&self) -> bool {
        false
    }

    fn meets_faults(&self) -> bool {
        false
    }
}

impl Connection {
    /// Runs a batch, and gives its first error or the rows of all its results.
    ///
    /// Values are text that loses nothing: `NULL`, `0x0A`, `12.50`, `2024-01-31 10:00:00.000`.
    pub fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        let outcome = self.session.run_batch(sql);
        let replies = self.replies.take();
        replies.error.map_or(outcome, Err).map(|()| replies.rows)
    }

    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.query(sql).map(drop)
    }
}

/// A database as it once was.
pub struct Backup {
    database: Arc<Database>,
    files: Vec<rusqlite::Connection>,
    settings: Settings,
    log: Log,
}

/// A rowversion that an open transaction has taken. Until it commits, `MIN_ACTIVE_ROWVERSION()` stays there.
pub struct HeldRowversion {
    connection: Connection,
}

impl HeldRowversion {
    /// Runs the statement that took the rowversion; the first row that it writes gets it.
    pub fn commit(mut self, sql: &str) -> Result<()> {
        self.connection.execute(sql)
    }
}

impl Drop for HeldRowversion {
    fn drop(&mut self) {
        let session = &self.connection.session;
        session.database.settings.lock().active_rowversions.remove(&session.id);
    }
}

fn copy(from: &rusqlite::Connection, to: &mut rusqlite::Connection) -> Result<()> {
    Ok(Copier::new(from, to)?.run_to_completion(i32::MAX, Duration::from_millis(5), None)?)
}

impl Control {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        Self { server }
    }

    pub fn connect(&self, database: &str) -> Result<Connection> {
        let replies = Rc::<RefCell<Replies>>::default();
        let mut session = Session::new(self.server.clone(), replies.clone())?;
        session.enter(self.server.database(database)?)?;
        Ok(Connection { session, replies })
    }

    pub(crate) fn session(&self, database: &str) -> Result<Session> {
        Ok(self.connect(database)?.session)
    }

    pub fn create_database(&self, name: &str) -> Result<()> {
        self.server.create_database(name, self.server.collation)
    }

    /// [`Connection::execute`] in a session of its own.
    pub fn execute(&self, database: &str, sql: &str) -> Result<()> {
        self.connect(database)?.execute(sql)
    }

    /// [`Connection::query`] in a session of its own.
    pub fn query(&self, database: &str, sql: &str) -> Result<Vec<Vec<String>>> {
        self.connect(database)?.query(sql)
    }

    /// The text of the requests that clients have sent since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.server.requests.lock())
    }

    /// What clients have cost `database` since the last call.
    pub fn take_usage(&self, database: &str) -> crate::Usage {
        self.server.usage.lock().remove(database).unwrap_or_default()
    }

    /// Only the catalog shows the limit.
    pub fn limit_data_file(&self, database: &str, max_page_count: i64) -> Result<()> {
        self.server.database(database)?.settings.lock().max_page_count = Some(max_page_count);
        Ok(())
    }

    pub fn inject(&self, when: When, fault: Fault) {
        self.server.faults.arm(when, fault);
    }

    /// Disarms all faults, and counts those that still had a firing to come.
    pub fn clear_faults(&self) -> usize {
        self.server.faults.clear()
    }

    /// Cuts every client's connection.
    pub fn disconnect_all(&self) -> Result<()> {
        self.server.sockets.lock().drain().try_for_each(|(_, socket)| match socket.shutdown(Shutdown::Both) {
            Err(error) if error.kind() != std::io::ErrorKind::NotConnected => Err(error.into()),
            _ => Ok(()),
        })
    }

    /// Adds a login that may do everything until it is denied something.
    pub fn add_login(&self, login: &str, password: &str) {
        self.server.logins.lock().insert(login.to_lowercase(), password.into());
    }

    /// Makes `token` the only access token that the server accepts. It logs in as `login`.
    pub fn set_access_token(&self, token: &str, login: &str) {
        *self.server.access_tokens.lock() = [(token.into(), login.into())].into();
    }

    /// Takes away a permission (`SELECT`, `VIEW DATABASE STATE`) or a role (`sysadmin`, `db_owner`, a gating role).
    /// `on` is `schema.table`, a schema, a database, or empty for everywhere.
    pub fn deny(&self, login: &str, permission: &str, on: &str) {
        self.server.denials.lock().push(Denial { login: login.into(), permission: permission.into(), on: on.into() });
    }

    pub fn clear_denials(&self) {
        self.server.denials.lock().clear();
    }

    /// Moves the server's clock, forward or back.
    pub fn shift_clock(&self, by: SignedDuration) {
        self.server.clock_skew.fetch_add(time::ticks(by), SeqCst);
    }

    /// Sets the server's time zone. Lowering it is how clocks go back in autumn.
    pub fn set_utc_offset(&self, minutes: i64) {
        self.server.utc_offset.store(minutes, SeqCst);
    }

    /// Returns once no scan is under way.
    pub fn stop_capture(&self, database: &str) -> Result<()> {
        let (mut session, database) = (self.session(database)?, self.server.database(database)?);
        database.job.lock().stopped = true;
        session.writing(|session| session.lock(&database, &database.cdc))
    }

    pub fn start_capture(&self, database: &str) -> Result<()> {
        self.server.database(database)?.job.lock().stopped = false;
        Ok(())
    }

    /// Makes the running job leave commits alone until they are this old.
    pub fn delay_capture(&self, database: &str, delay: Duration) -> Result<()> {
        self.server.database(database)?.job.lock().delay = delay;
        Ok(())
    }

    /// Stops the job with an entry in `sys.dm_cdc_errors`.
    pub fn fail_capture(&self, database: &str, number: i32, message: &str) -> Result<()> {
        self.stop_capture(database)?;
        self.server.database(database)?.job.lock().fail(self.server.now(), Error::new(number, message));
        Ok(())
    }

    /// Stops the job in the middle of a scan, whose row keeps a NULL `end_time`.
    pub fn interrupt_scan(&self, database: &str) -> Result<()> {
        self.stop_capture(database)?;
        self.server.database(database)?.job.lock().start_scan(self.server.now());
        Ok(())
    }

    /// Makes the newest scan report one more log record.
    pub fn advance_scan(&self, database: &str) -> Result<()> {
        if let Some(scan) = self.server.database(database)?.job.lock().scans.back_mut() {
            scan.log_record_count += 1;
        }
        Ok(())
    }

    /// Leaves the newest capture instance as a failed `sp_cdc_enable_table` can: listed, but its table not tracked.
    pub fn make_instance_incomplete(&self, database: &str) -> Result<()> {
        self.session(database)?.writing(|session| {
            let database = session.database.clone();
            session.lock(&database, &database.cdc)?;
            let catalog = cdc::catalog(session)?;
            let Some((newest, _)) = catalog.instances().last() else { return Err(Error::new(22960, "No instance.")) };
            let mut object = Object::clone(newest);
            object.instance.iter_mut().for_each(|instance| instance.is_incomplete = true);
            let table = cdc::mapping(session)?.with(object);
            session.save(&table)
        })
    }

    /// From now on, a read of a table in the schema `cdc` fails with error 1222 unless it uses row versions.
    pub fn lock_change_tables(&self, database: &str) -> Result<()> {
        self.server.database(database)?.settings.lock().has_locked_change_tables = true;
        Ok(())
    }

    /// Gives the database a secondary that hardens each commit at once, or brings it back.
    pub fn start_secondary(&self, database: &str, kind: SecondaryKind) -> Result<()> {
        self.server.database(database)?.settings.lock().secondary = Some(Secondary { kind, stopped_at: None });
        Ok(())
    }

    /// Takes the secondary down. The capture job's scans then find nothing.
    pub fn stop_secondary(&self, database: &str) -> Result<()> {
        let state = self.server.database(database)?;
        let stopped_at = (state.log.lock().last, self.server.now());
        state.settings.lock().secondary.iter_mut().for_each(|secondary| secondary.stopped_at = Some(stopped_at));
        // This also waits for a scan that is under way.
        self.capture(database)
    }

    /// Scans once, stopped or not, and counts the transactions captured. An idle database gets its dummy LSN
    /// if the last one is five minutes old by the server's clock.
    pub fn step_capture(&self, database: &str, max_transactions: usize) -> Result<usize> {
        cdc::scan(&mut self.session(database)?, Some(max_transactions))
    }

    /// Captures everything committed so far.
    pub fn capture(&self, database: &str) -> Result<()> {
        self.step_capture(database, usize::MAX).map(drop)
    }

    /// Runs the cleanup job with the database's retention.
    pub fn clean_up(&self, database: &str) -> Result<()> {
        self.session(database)?.writing(|session| cdc::clean_up(session, None))
    }

    /// Runs the cleanup job so that only the newest captured commit stays.
    pub fn purge(&self, database: &str) -> Result<()> {
        self.session(database)?.writing(|session| cdc::clean_up(session, Some(0)))
    }

    /// Gives the next logged transaction this commit LSN, unless the log is already past it.
    pub fn set_next_lsn(&self, database: &str, lsn: u128) -> Result<()> {
        self.server.database(database)?.log.lock().chosen = Some(Lsn(lsn));
        Ok(())
    }

    /// Drops all that Change Tracking holds, as when its retention period has passed.
    pub fn expire_tracking(&self, database: &str) -> Result<()> {
        self.session(database)?.writing(tracking::expire)
    }

    /// Takes the next rowversion as an open transaction would, without keeping other writers waiting.
    pub fn hold_rowversion(&self, database: &str) -> Result<HeldRowversion> {
        let connection = self.connect(database)?;
        let (session, database) = (&connection.session, self.server.database(database)?);
        let mut settings = database.settings.lock();
        let version = settings.last_rowversion + 1;
        settings.last_rowversion = version;
        settings.active_rowversions.insert(session.id, version);
        session.reserved_rowversion.set(Some(version));
        Ok(HeldRowversion { connection })
    }

    /// Works on a database's files while nothing else can write them.
    fn with_files<T>(
        &self,
        database: &Arc<Database>,
        work: impl FnOnce(Vec<rusqlite::Connection>) -> Result<T>,
    ) -> Result<T> {
        self.session(&database.name)?.writing(|session| {
            let stores = [&database.data, &database.cdc];
            stores.iter().try_for_each(|store| session.lock(database, store))?;
            work(
                stores
                    .iter()
                    .flat_map(|store| &store.path)
                    .map(rusqlite::Connection::open)
                    .collect::<rusqlite::Result<_>>()?,
            )
        })
    }

    pub fn back_up(&self, database: &str) -> Result<Backup> {
        let database = self.server.database(database)?;
        self.with_files(&database, |live| {
            let mut files = Vec::new();
            for file in &live {
                let mut kept = rusqlite::Connection::open_in_memory()?;
                copy(file, &mut kept)?;
                files.push(kept);
            }
            let (settings, log) = (database.settings.lock().clone(), database.log.lock().clone());
            Ok(Backup { database: database.clone(), files, settings, log })
        })
    }

    /// Restores in place: rows, LSNs and versions go back, and `recovery_fork_guid` changes.
    pub fn restore(&self, backup: &Backup) -> Result<()> {
        let database = &backup.database;
        self.with_files(database, |mut live| {
            backup.files.iter().zip(&mut live).try_for_each(|(kept, file)| copy(kept, file))?;
            *database.log.lock() = backup.log.clone();
            let mut settings = database.settings.lock();
            let restores = [settings.restores.clone(), vec![self.server.now()]].concat();
            *settings =
                Settings { recovery_fork: fastrand::u128(..).to_le_bytes(), restores, ..backup.settings.clone() };
            Ok(())
        })
    }
}
