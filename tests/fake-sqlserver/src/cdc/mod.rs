//! Change data capture. Commits go to a log in memory; the capture job moves them to change tables.

mod capture;
mod functions;
mod procedures;

use std::collections::VecDeque;
use std::sync::Arc;

pub use capture::{Job, clean_up, scan, tick};
pub use functions::function_text;
pub use procedures::{call, call_provider_procedure, forget_table, is_provider_procedure};

use crate::catalog::{Catalog, Object};
use crate::error::{Error, Result, fail};
use crate::exec::{Change, Session, Table};
use crate::parse::ast::{IndexKind, Name};
use crate::value::{Held, IntoValue, Value, bytes};

/// A log sequence number, in the low 80 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(pub u128);

impl Lsn {
    pub(crate) fn of(value: &Value) -> Result<Self> {
        let bytes = value.blob()?.iter().chain(&[0; 10]).take(10);
        Ok(Self(bytes.fold(0, |lsn, &byte| lsn << 8 | u128::from(byte))))
    }
}

impl IntoValue for Lsn {
    fn into_value(self) -> Value {
        Value::Blob(self.0.to_be_bytes()[6..].into())
    }
}

/// A capture instance. It is part of its change table's definition.
#[derive(Clone)]
pub struct Instance {
    pub name: String,
    pub source: i64,
    pub start: Lsn,
    /// The source's id for each captured column.
    pub columns: Vec<i64>,
    pub index: Option<String>,
    pub key: Vec<String>,
    pub net_changes: bool,
    pub role: Option<String>,
    /// `sp_cdc_enable_table` failed before it marked the source as tracked, so nothing is logged.
    pub is_incomplete: bool,
}

/// How many columns of a change table come before the captured ones.
pub const LEADING_COLUMNS: usize = 5;

#[derive(Clone)]
pub enum Record {
    /// One statement's changes; `deferred` updates are logged as deletes, then inserts.
    Rows {
        table: Arc<Object>,
        changes: Vec<Change>,
        deferred: bool,
    },
    Ddl {
        table: Arc<Object>,
        text: String,
    },
}

#[derive(Clone)]
pub struct Commit {
    begin: Lsn,
    lsn: Lsn,
    time: i64,
    records: Vec<Record>,
}

#[derive(Clone)]
pub struct Log {
    pub last: Lsn,
    /// The commit LSN that a test has chosen for the next transaction.
    pub chosen: Option<Lsn>,
    pub unread: VecDeque<Commit>,
}

impl Default for Log {
    fn default() -> Self {
        Self { last: Lsn(0x2a_0000_0100_0001), chosen: None, unread: VecDeque::new() }
    }
}

impl Log {
    /// Each changed row takes one LSN between the transaction's first and its commit.
    pub fn commit(&mut self, time: i64, records: Vec<Record>) -> Lsn {
        let rows =
            records.iter().map(|record| if let Record::Rows { changes, .. } = record { changes.len() } else { 0 });
        // Like the real log, each transaction starts a new block.
        let begin = Lsn((self.last.0 | 0xffff) + 2);
        let earliest = Lsn(begin.0 + rows.sum::<usize>() as u128 + 1);
        self.last = self.chosen.take().map_or(earliest, |chosen| chosen.max(earliest));
        self.unread.push_back(Commit { begin, lsn: self.last, time, records });
        self.last
    }
}

/// The catalog of the current database's schema `cdc`.
pub fn catalog(session: &mut Session) -> Result<Arc<Catalog>> {
    let database = session.database.clone();
    session.catalog(&database, &database.cdc)
}

fn own_table(session: &mut Session, name: &str) -> Result<Table> {
    session.table(&Name::from_parts(vec!["cdc".into(), name.into()]))
}

/// `cdc.lsn_time_mapping`, whose LSN is `c1` and whose commit time is `c3`.
pub fn mapping(session: &mut Session) -> Result<Table> {
    own_table(session, "lsn_time_mapping")
}

pub fn max_lsn(session: &mut Session) -> Result<Option<Lsn>> {
    let mapping = mapping(session)?.sql();
    let max = session.sqlite.value(&format!("SELECT max(c1) FROM {mapping}"))?;
    (!max.is_null()).then(|| Lsn::of(&max)).transpose()
}

/// The low-water mark of each instance that the login may read. None has one before the first scan.
pub fn min_lsns(session: &mut Session) -> Result<Vec<(String, Option<Lsn>)>> {
    let (scanned, whole) = (max_lsn(session)?.is_some(), session.whole_catalog()?);
    let visible = whole.instances().filter(|(_, instance)| may_read(session, &whole, instance));
    Ok(visible.map(|(_, instance)| (instance.name.clone(), scanned.then_some(instance.start))).collect())
}

fn may_read(session: &Session, catalog: &Catalog, instance: &Instance) -> bool {
    let source = catalog.by_id(instance.source);
    source.is_some_and(|source| session.allows("SELECT", &[&source.full_name(), &source.schema]))
        && instance.role.as_ref().is_none_or(|role| session.allows(role, &[]))
}

pub fn is_captured(session: &mut Session, table: &Table) -> Result<bool> {
    let database = &table.database;
    if !database.settings.lock().cdc || table.store != database.data {
        return Ok(false);
    }
    Ok(session.catalog(database, &database.cdc)?.is_captured(table.object.id))
}

pub fn record(session: &mut Session, table: &Table, changes: &[Change], assigned: &[usize]) -> Result<()> {
    if changes.is_empty() || !is_captured(session, table)? {
        return Ok(());
    }
    let object = &table.object;
    check_large_values(session, object, changes)?;
    let unique = object.indexes.iter().filter(|index| index.kind != IndexKind::Plain).flat_map(|index| &index.columns);
    let mut keys = unique.filter_map(|&id| object.position_of(id)).filter(|at| assigned.contains(at));
    let moves = |at: usize| {
        changes.iter().any(|it| it.before.as_ref().map(|row| &row[at]) != it.after.as_ref().map(|row| &row[at]))
    };
    let deferred = session.server.options.defer_all_updates || keys.any(|at| changes.len() > 1 || moves(at));
    let record = Record::Rows { table: object.clone(), changes: changes.into(), deferred };
    session.transaction.records.push((table.database.id, record));
    Ok(())
}

fn check_large_values(session: &Session, table: &Object, changes: &[Change]) -> Result<()> {
    let Ok(limit) = usize::try_from(session.server.text_repl_size.lock().1) else { return Ok(()) };
    for (at, column) in table.columns.iter().enumerate().filter(|(_, it)| it.ty.is_max() || it.ty.kind.is_legacy_lob())
    {
        for Change { before, after, .. } in changes {
            let written = after
                .as_ref()
                .map(|row| &row[at])
                .filter(|&new| !new.is_null() && before.as_ref().is_none_or(|old| old[at] != *new));
            let size = written.map_or(Ok::<_, Error>(0), |value| Ok(bytes::encode(value, column.ty)?.len()))?;
            if size > limit {
                fail!(7139, "Length of LOB data ({size}) to be replicated exceeds configured maximum {limit}.");
            }
        }
    }
    Ok(())
}

/// `table` is the definition after the change.
pub fn record_ddl(session: &mut Session, table: &Table, text: String) -> Result<()> {
    if is_captured(session, table)? {
        session.transaction.records.push((table.database.id, Record::Ddl { table: table.object.clone(), text }));
    }
    Ok(())
}
