//! Faults that a test arms, and that fire when a client reaches a given point.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::Error;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Point {
    Login,
    Before,
    AfterRows(usize),
    After,
}

/// The point at which a fault fires, once unless told otherwise.
///
/// A pattern matches each single statement whose text contains it, ignoring case and square brackets; `%` stands
/// for any text. The rows of a bulk load count as the statement `BULK ROWS <table>`.
#[derive(Clone)]
pub struct When {
    point: Point,
    pattern: String,
    skip: usize,
    times: usize,
}

impl When {
    fn new(point: Point, pattern: &str) -> Self {
        Self { point, pattern: normalise(pattern), skip: 0, times: 1 }
    }

    /// At a login to a database whose name matches.
    pub fn login(database: &str) -> Self {
        Self::new(Point::Login, database)
    }

    pub fn before(pattern: &str) -> Self {
        Self::new(Point::Before, pattern)
    }

    /// Once so many rows of a result have been sent, or of a bulk load have been stored.
    pub fn after_rows(rows: usize, pattern: &str) -> Self {
        Self::new(Point::AfterRows(rows), pattern)
    }

    /// When the statement has taken effect, but the client has not been told.
    pub fn after(pattern: &str) -> Self {
        Self::new(Point::After, pattern)
    }

    /// Lets the first matches pass.
    pub fn skip(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    pub fn always(self) -> Self {
        self.times(usize::MAX)
    }

    fn matches(&self, text: &str) -> bool {
        let text = normalise(text);
        self.pattern.split('%').try_fold(text.as_str(), |rest, part| Some(rest.split_once(part)?.1)).is_some()
    }
}

fn normalise(text: &str) -> String {
    text.to_lowercase().replace(['[', ']'], "")
}

#[derive(Clone)]
pub enum Fault {
    /// Raises an error. Its number decides what it ends: 1205 the transaction, 40613 the connection, and so on.
    Error(Error),
    /// Closes the socket without a word.
    Disconnect,
    /// Waits, unless the client cancels.
    Stall(Duration),
    /// Makes a procedure return this code and do nothing. For [`When::before`].
    ReturnCode(i32),
    /// Sends the client to another loopback port, as Azure's gateway does. For [`When::login`].
    Redirect(u16),
    /// Runs test code while the client waits; see [`Fault::run`].
    Run(Arc<dyn Fn(&crate::Control) + Send + Sync>),
}

impl Fault {
    pub fn error(number: i32, message: &str) -> Self {
        Self::Error(Error::new(number, message))
    }

    pub fn run(action: impl Fn(&crate::Control) + Send + Sync + 'static) -> Self {
        Self::Run(Arc::new(action))
    }
}

#[derive(Default)]
pub(crate) struct Faults(Mutex<Vec<(When, Fault)>>);

impl Faults {
    pub fn arm(&self, when: When, fault: Fault) {
        self.0.lock().push((when, fault));
    }

    /// Disarms everything, and counts the faults that still had a firing to come.
    pub fn clear(&self) -> usize {
        self.0.lock().drain(..).filter(|(when, _)| when.times > 0).count()
    }

    pub fn take(&self, point: Point, text: &str) -> Vec<Fault> {
        let mut due = Vec::new();
        for (when, fault) in self.0.lock().iter_mut() {
            if when.point != point || when.times == 0 || !when.matches(text) {
                continue;
            }
            if when.skip > 0 {
                when.skip -= 1;
            } else {
                when.times -= 1;
                due.push(fault.clone());
            }
        }
        due
    }
}
