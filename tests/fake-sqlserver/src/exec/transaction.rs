//! Transactions.
//!
//! SQLite gives a transaction one snapshot, where READ COMMITTED sees every commit so far. So its transaction
//! begins only at the first write (or under SNAPSHOT, the first read). From then on, unless under SNAPSHOT,
//! a database is locked before it is even read, and what the transaction sees cannot go stale.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Event, Session};
use crate::cdc::Record;
use crate::error::{Error, Result, fail};
use crate::locks::{Lock, Outcome};
use crate::server::{Database, Store};
use crate::tracking;

#[derive(Default)]
pub struct Transaction {
    /// `@@TRANCOUNT`
    pub depth: i64,
    /// It can only be rolled back.
    pub doomed: bool,
    id: i64,
    /// Whether SQLite's transaction outlasts the current statement.
    open: bool,
    locked: Vec<(Arc<Database>, Store)>,
    /// Each with the length that `records` had.
    savepoints: Vec<(String, usize)>,
    /// What the capture job will read, by database.
    pub records: Vec<(i64, Record)>,
    /// The databases whose Change Tracking version the commit raises.
    pub tracked: Vec<i64>,
    /// The UTC time that all of its versions in system-versioned tables get.
    pub system_time: Option<i64>,
}

impl Session {
    pub fn acquire(&self, lock: Lock, milliseconds: i64) -> Outcome {
        let timeout = u64::try_from(milliseconds).ok().map(Duration::from_millis);
        self.server.locks.acquire(lock, timeout, || self.client.borrow().interrupted())
    }

    pub fn has_locked(&self, store: &Store) -> bool {
        self.transaction.locked.iter().any(|locked| locked.1 == *store)
    }

    /// Becomes the file's one writer until the transaction ends.
    pub fn lock(&mut self, database: &Arc<Database>, store: &Store) -> Result<()> {
        if store.path.is_none() || self.has_locked(store) {
            return Ok(());
        }
        let lock = Lock { resource: store.alias.clone(), session: self.id, shared: false, for_transaction: true };
        match self.acquire(lock, self.options.lock_timeout) {
            Outcome::Granted { .. } => self.transaction.locked.push((database.clone(), store.clone())),
            Outcome::TimedOut => fail!(1222, "Lock request time out period exceeded."),
            Outcome::Cancelled => fail!(Error::CANCELLED, "The request was cancelled."),
            Outcome::Deadlock => fail!(1205, "Transaction was deadlocked and has been chosen as the deadlock victim."),
        }
        database.settings.lock().writers.entry(self.id).or_insert(self.server.now());
        self.sqlite.attach(store)
    }

    pub(super) fn prepare_to_read(&mut self, database: &Arc<Database>) -> Result<()> {
        match (self.transaction.open && self.transaction.depth > 0, self.options.snapshot) {
            (false, _) => Ok(()),
            (true, false) => self.lock(database, &database.data),
            // Fixes the view of captured changes no later than that of the rows.
            (true, true) => self.catalog_number(&database.cdc).map(drop),
        }
    }

    fn open(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.transaction.open, true) {
            self.sqlite.run("BEGIN")?;
        }
        Ok(())
    }

    /// Runs one statement that only reads, against one state of the database.
    pub fn reading<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.options.snapshot && self.transaction.depth > 0 {
            self.open()?;
        }
        self.atomically(work)
    }

    /// Runs one statement that writes: all of it or none, and committed unless a transaction is open.
    pub fn writing<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.check_not_doomed()?;
        self.open()?;
        let outcome = self.atomically(work);
        if self.transaction.depth == 0 {
            self.end(outcome.is_ok())?;
        }
        outcome
    }

    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let recorded = self.transaction.records.len();
        self.sqlite.forget_functions();
        self.sqlite.run("SAVEPOINT statement")?;
        let outcome = work(self);
        if outcome.is_err() {
            self.transaction.records.truncate(recorded);
            self.sqlite.run("ROLLBACK TO statement")?;
        }
        self.sqlite.run("RELEASE statement")?;
        outcome
    }

    fn check_not_doomed(&self) -> Result<()> {
        if self.transaction.doomed {
            fail!(3930, "The current transaction cannot be committed and cannot write. Roll back the transaction.");
        }
        Ok(())
    }

    pub(super) fn begin(&mut self) -> Result<()> {
        self.transaction.depth += 1;
        if self.transaction.depth == 1 {
            self.transaction.id = self.server.next_id();
            self.send(Event::Began(self.transaction.id))?;
        }
        Ok(())
    }

    pub(super) fn commit(&mut self) -> Result<()> {
        self.check_not_doomed()?;
        match self.transaction.depth {
            0 => fail!(3902, "The COMMIT TRANSACTION request has no corresponding BEGIN TRANSACTION."),
            1 => self.end(true)?,
            _ => self.transaction.depth -= 1,
        }
        Ok(())
    }

    pub(super) fn set_savepoint(&mut self, name: &str) -> Result<()> {
        if self.transaction.depth == 0 {
            fail!(628, "Cannot issue SAVE TRANSACTION when there is no active transaction.");
        }
        self.open()?;
        self.sqlite.run(&format!("SAVEPOINT p{}", self.transaction.savepoints.len()))?;
        self.transaction.savepoints.push((name.into(), self.transaction.records.len()));
        Ok(())
    }

    pub(super) fn rollback(&mut self, name: Option<&str>) -> Result<()> {
        let Transaction { depth, savepoints, records, .. } = &mut self.transaction;
        if *depth == 0 {
            fail!(3903, "The ROLLBACK TRANSACTION request has no corresponding BEGIN TRANSACTION.");
        }
        let Some(at) = savepoints.iter().rposition(|savepoint| Some(savepoint.0.as_str()) == name) else {
            return self.end(false);
        };
        records.truncate(savepoints[at].1);
        savepoints.truncate(at + 1);
        self.sqlite.run(&format!("ROLLBACK TO p{at}"))
    }

    pub(super) fn end(&mut self, commit: bool) -> Result<()> {
        let mut transaction = std::mem::take(&mut self.transaction);
        let outcome = match (transaction.open, commit) {
            (false, _) => Ok(()),
            (true, true) => self.publish(&mut transaction),
            (true, false) => self.sqlite.run("ROLLBACK"),
        };
        self.release(&transaction, |lock| lock.for_transaction);
        outcome?;
        if transaction.depth > 0 { self.send(Event::Ended { id: transaction.id, committed: commit }) } else { Ok(()) }
    }

    /// Commits, and logs while the locks still keep other commits out.
    fn publish(&mut self, transaction: &mut Transaction) -> Result<()> {
        let written: Vec<_> = transaction.locked.iter().filter(|(database, store)| *store == database.data).collect();
        for (database, store) in &written {
            if transaction.tracked.contains(&database.id) {
                tracking::commit(self, database)?;
            }
            database.newest_catalog.store(self.catalog_number(store)?, SeqCst);
        }
        self.sqlite.run("COMMIT")?;
        for (database, _) in written {
            let own = transaction.records.extract_if(.., |record| record.0 == database.id);
            let records: Vec<_> = own.map(|record| record.1).collect();
            if !records.is_empty() {
                database.log.lock().commit(self.server.now(), records);
            }
        }
        Ok(())
    }

    fn release(&self, transaction: &Transaction, which: impl Fn(&Lock) -> bool) {
        for (database, _) in &transaction.locked {
            let mut settings = database.settings.lock();
            settings.active_rowversions.remove(&self.id);
            settings.writers.remove(&self.id);
            drop(settings);
        }
        self.server.locks.release_all(|lock| lock.session == self.id && which(lock));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SQLite must let go of its files before the next writer is let in.
        if self.transaction.open
            && let Err(error) = self.sqlite.run("ROLLBACK")
        {
            eprintln!("fake-sqlserver: cannot roll back a closed session: {error}");
        }
        self.release(&self.transaction, |_| true);
    }
}
