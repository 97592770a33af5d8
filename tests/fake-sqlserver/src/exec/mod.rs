//! A session: runs statements against the shared server, and tells its client what happens.

mod batch;
mod ddl;
mod describe;
mod dml;
mod names;
mod procedures;
mod rows;
mod schema;
mod security;
mod transaction;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use names::Table;
use parking_lot::Mutex;
pub use procedures::{Argument, Arguments};
pub use rows::Change;
use transaction::Transaction;

use crate::bind::Field;
use crate::error::{Error, Result, fail};
use crate::faults::{Fault, Point};
use crate::parse::ast::BulkTarget;
use crate::server::{Database, Server, USER};
use crate::sqlite::Sqlite;
use crate::value::{Row, Type, Value};

pub enum Event<'a> {
    Columns(&'a [Field]),
    Row(&'a Row),
    Done(Done),
    Error(&'a Error),
    Info(&'a str),
    Status(i32),
    Output(usize, &'a Argument),
    Database(&'a Database),
    Began(i64),
    Ended { id: i64, committed: bool },
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Scope {
    #[default]
    Batch,
    Procedure,
    InProcedure,
}

/// The kind of statement that ended, numbered as on the wire.
#[derive(Clone, Copy, Default)]
pub enum Verb {
    #[default]
    Other = 0,
    Select = 0xc1,
    Insert = 0xc3,
    Delete = 0xc4,
    Update = 0xc5,
}

#[derive(Clone, Copy, Default)]
pub struct Done {
    pub scope: Scope,
    pub verb: Verb,
    pub count: Option<usize>,
    pub failed: bool,
    pub attention: bool,
}

pub trait Client {
    fn send(&mut self, event: Event) -> Result<()>;

    /// Whether the client has cancelled or gone.
    fn interrupted(&self) -> bool;

    /// False for a test's own sessions, which must not set off the faults meant for the code under test.
    fn meets_faults(&self) -> bool;
}

#[derive(Clone)]
pub struct Variable {
    pub ty: Type,
    pub value: Arc<Mutex<Value>>,
}

/// What SET changes. A procedure's changes end with it.
#[derive(Clone, Default)]
pub struct SetOptions {
    pub xact_abort: bool,
    pub no_count: bool,
    pub format_only: bool,
    pub snapshot: bool,
    pub lock_timeout: i64,
    pub identity_insert: Option<i64>,
}

pub struct Session {
    pub server: Arc<Server>,
    pub id: i64,
    pub login: String,
    pub application: String,
    pub database: Arc<Database>,
    pub sqlite: Sqlite,
    pub transaction: Transaction,
    pub options: SetOptions,
    /// Statements do not report their end: a transaction manager request gets one DONE for all.
    pub quiet: bool,
    /// Since the last reply.
    pub statement_count: u64,
    pub row_count: usize,
    pub last_error: i32,
    pub last_identity: Option<i64>,
    /// The error that the current CATCH block handles.
    pub caught: Option<Error>,
    pub reserved_rowversion: Cell<Option<i64>>,
    client: Rc<RefCell<dyn Client>>,
    variables: HashMap<String, Variable>,
    /// How many procedures, and how many TRY blocks, are around the current statement.
    calls: usize,
    tries: usize,
    /// The text of the current statement.
    statement: String,
    bulk: Option<BulkTarget>,
    aliases: usize,
}

impl Session {
    pub fn new(server: Arc<Server>, client: Rc<RefCell<dyn Client>>) -> Result<Self> {
        Ok(Self {
            id: server.next_id(),
            login: USER.into(),
            application: String::new(),
            database: server.database("master")?,
            server,
            sqlite: Sqlite::open()?,
            transaction: Transaction::default(),
            options: SetOptions { lock_timeout: -1, ..SetOptions::default() },
            quiet: false,
            statement_count: 0,
            row_count: 0,
            last_error: 0,
            last_identity: None,
            caught: None,
            reserved_rowversion: Cell::new(None),
            client,
            variables: HashMap::new(),
            calls: 0,
            tries: 0,
            statement: String::new(),
            bulk: None,
            aliases: 0,
        })
    }

    pub fn send(&self, event: Event) -> Result<()> {
        self.client.borrow_mut().send(event)
    }

    pub fn enter(&mut self, database: Arc<Database>) -> Result<()> {
        self.sqlite.attach(&database.data)?;
        self.sqlite.attach(&database.cdc)?;
        self.database = database;
        self.send(Event::Database(&self.database))
    }

    pub fn next_alias(&mut self) -> String {
        self.aliases += 1;
        format!("s{}", self.aliases)
    }

    pub fn variable(&self, name: &str) -> Result<Variable> {
        match self.variables.get(&name.to_uppercase()) {
            Some(variable) => Ok(variable.clone()),
            None => fail!(137, "Must declare the scalar variable \"{name}\"."),
        }
    }

    pub fn allows(&self, permission: &str, on: &[&str]) -> bool {
        self.server.allows(&self.login, permission, on)
    }

    fn scope(&self) -> Scope {
        if self.calls > 0 { Scope::InProcedure } else { Scope::Batch }
    }

    /// Ends a statement.
    fn done(&mut self, verb: Verb, count: Option<usize>) -> Result<()> {
        self.row_count = count.unwrap_or(0);
        if self.quiet {
            return Ok(());
        }
        let count = count.filter(|_| !self.options.no_count);
        self.send(Event::Done(Done { scope: self.scope(), verb, count, ..Done::default() }))
    }

    /// Ends a statement that failed.
    pub fn report(&mut self, error: &Error) -> Result<()> {
        if error.number == Error::CANCELLED {
            return Ok(());
        }
        self.send(Event::Error(error))?;
        self.send(Event::Done(Done { scope: self.scope(), failed: true, ..Done::default() }))
    }

    /// Sends a result set, all but its end.
    fn send_rows(&self, fields: &[Field], rows: &[Row]) -> Result<()> {
        self.send(Event::Columns(fields))?;
        self.fire(Point::AfterRows(0), &self.statement)?;
        for (sent, row) in (1..).zip(rows) {
            self.send(Event::Row(row))?;
            self.fire(Point::AfterRows(sent), &self.statement)?;
            if sent % 1000 == 0 {
                self.check_cancelled()?;
            }
        }
        Ok(())
    }

    fn check_cancelled(&self) -> Result<()> {
        if self.client.borrow().interrupted() {
            fail!(Error::CANCELLED, "The request was cancelled.");
        }
        Ok(())
    }

    fn sleep(&self, duration: Duration) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < duration {
            self.check_cancelled()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// Sets off the faults due here. One that only the caller can carry out is returned.
    pub fn fire(&self, point: Point, text: &str) -> Result<Option<Fault>> {
        let mut left = None;
        let due = if self.client.borrow().meets_faults() { self.server.faults.take(point, text) } else { Vec::new() };
        for fault in due {
            match fault {
                Fault::Error(error) => return Err(error),
                Fault::Disconnect => fail!(Error::DISCONNECTED, "A fault closed the connection."),
                Fault::Stall(duration) => self.sleep(duration)?,
                Fault::Run(action) => action(&crate::Control::new(self.server.clone())),
                Fault::ReturnCode(_) | Fault::Redirect(_) => left = Some(fault),
            }
        }
        Ok(left)
    }
}
