//! Named locks that sessions wait for: one for each file's writer, and those of `sp_getapplock`.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

#[derive(Clone, PartialEq)]
pub struct Lock {
    pub resource: String,
    pub session: i64,
    pub shared: bool,
    /// Otherwise it is held until the session ends.
    pub for_transaction: bool,
}

impl Lock {
    fn blocks(&self, wanted: &Lock) -> bool {
        self.resource == wanted.resource && self.session != wanted.session && !(self.shared && wanted.shared)
    }
}

pub enum Outcome {
    Granted { waited: bool },
    TimedOut,
    Cancelled,
    Deadlock,
}

#[derive(Default)]
pub struct Locks {
    table: Mutex<Table>,
    released: Condvar,
}

#[derive(Default)]
struct Table {
    held: Vec<Lock>,
    wanted: Vec<Lock>,
}

impl Table {
    /// Whether granting `wanted` has to wait, through any chain of sessions, for `session`.
    fn waits_for(&self, wanted: &Lock, session: i64, depth: usize) -> bool {
        let mut holders = self.held.iter().filter(|held| held.blocks(wanted));
        depth <= self.wanted.len()
            && holders.any(|held| {
                let mut theirs = self.wanted.iter().filter(|next| next.session == held.session);
                held.session == session || theirs.any(|next| self.waits_for(next, session, depth + 1))
            })
    }
}

impl Locks {
    pub fn acquire(&self, lock: Lock, timeout: Option<Duration>, cancelled: impl Fn() -> bool) -> Outcome {
        let (started, mut waited) = (Instant::now(), false);
        let mut table = self.table.lock();
        while table.held.iter().any(|held| held.blocks(&lock)) {
            if timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                return Outcome::TimedOut;
            }
            if table.waits_for(&lock, lock.session, 0) {
                return Outcome::Deadlock;
            }
            if cancelled() {
                return Outcome::Cancelled;
            }
            table.wanted.push(lock.clone());
            self.released.wait_for(&mut table, Duration::from_millis(10));
            table.wanted.retain(|wanted| wanted.session != lock.session);
            waited = true;
        }
        table.held.push(lock);
        Outcome::Granted { waited }
    }

    pub fn find(&self, test: impl Fn(&Lock) -> bool) -> Option<Lock> {
        self.table.lock().held.iter().find(|held| test(held)).cloned()
    }

    /// Releases one grant, and says whether there was one.
    pub fn release_one(&self, test: impl Fn(&Lock) -> bool) -> bool {
        let mut table = self.table.lock();
        let found = table.held.iter().position(test).map(|at| table.held.remove(at));
        self.released.notify_all();
        found.is_some()
    }

    pub fn release_all(&self, test: impl Fn(&Lock) -> bool) {
        self.table.lock().held.retain(|held| !test(held));
        self.released.notify_all();
    }
}
