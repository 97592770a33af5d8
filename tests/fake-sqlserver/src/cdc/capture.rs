//! The capture job and the cleanup job.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{Commit, Instance, LEADING_COLUMNS, Lsn, Record, catalog, mapping, own_table};
use crate::catalog::Object;
use crate::error::{Error, Result};
use crate::exec::{Change, Session, Table};
use crate::server::{Database, Server};
use crate::value::convert::assign;
use crate::value::time::{MINUTE, SECOND};
use crate::value::{Held, IntoValue, Kind, Row, Value, row};

const IDLE_PERIOD: i64 = 5 * MINUTE;
const SCANS_KEPT: usize = 32;

#[derive(Clone)]
pub struct Scan {
    pub id: i64,
    pub start: i64,
    pub end: i64,
    pub transactions: usize,
    pub last_commit: Option<(Lsn, i64)>,
    pub empty_scans: i64,
    pub failed: bool,
    /// It has not ended.
    pub is_active: bool,
    pub log_record_count: i64,
}

#[derive(Clone)]
pub struct Job {
    pub stopped: bool,
    /// How old a commit must be for the job to take it.
    pub delay: Duration,
    /// The pause between scans, if one was configured.
    pub polling_seconds: Option<i64>,
    pub max_transactions: usize,
    pub retention_minutes: i64,
    pub scans: VecDeque<Scan>,
    /// Each with its time.
    pub errors: Vec<(i64, Error)>,
    /// When a row was last added to `lsn_time_mapping`, in UTC.
    last_entry: Option<i64>,
}

impl Default for Job {
    fn default() -> Self {
        let (scans, errors) = Default::default();
        Self {
            stopped: false,
            delay: Duration::ZERO,
            polling_seconds: None,
            max_transactions: 500,
            retention_minutes: 4320,
            scans,
            errors,
            last_entry: None,
        }
    }
}

impl Job {
    fn note(&mut self, mut scan: Scan) {
        let is_empty = |scan: &Scan| scan.transactions == 0 && !scan.failed && !scan.is_active;
        scan.id = self.scans.back().map_or(1, |last| last.id + 1);
        scan.empty_scans = is_empty(&scan).into();
        match self.scans.back_mut() {
            Some(last) if is_empty(last) && is_empty(&scan) => {
                *last = Scan { id: last.id, empty_scans: last.empty_scans + 1, ..scan }
            }
            _ => self.scans.push_back(scan),
        }
        if self.scans.len() > SCANS_KEPT {
            self.scans.pop_front();
        }
    }

    /// Drops what the job knows of its past work, but not whether a test has stopped it.
    pub fn forget(&mut self) {
        *self = Self { stopped: self.stopped, delay: self.delay, ..Self::default() };
    }

    /// Adds a scan that never ends.
    pub fn start_scan(&mut self, now: i64) {
        self.note(Scan { is_active: true, ..Scan::empty(now) });
    }

    pub fn fail(&mut self, now: i64, error: Error) {
        self.stopped = true;
        self.errors.push((now, error));
        self.note(Scan { failed: true, ..Scan::empty(now) });
    }
}

impl Scan {
    fn empty(now: i64) -> Self {
        Self {
            id: 0,
            start: now,
            end: now,
            transactions: 0,
            last_commit: None,
            empty_scans: 0,
            failed: false,
            is_active: false,
            log_record_count: 0,
        }
    }
}

/// One turn of the running job. A session is opened only when there is something to write.
pub fn tick(server: &Server, database: &Database, open: impl FnOnce() -> Result<Session>) -> Result<()> {
    let enabled = database.settings.lock().cdc;
    let is_secondary_down = database.settings.lock().secondary.is_some_and(|it| it.stopped_at.is_some());
    let (now, mut job) = (server.now(), database.job.lock());
    let is_pausing =
        job.polling_seconds.zip(job.scans.back()).is_some_and(|(pause, last)| now < last.end + pause * SECOND);
    if job.stopped || !enabled || is_pausing {
        return Ok(());
    }
    // The log reader does not pass what every secondary has hardened, so it finds nothing.
    if is_secondary_down {
        job.note(Scan::empty(now));
        return Ok(());
    }
    if database.log.lock().unread.is_empty() && job.last_entry.is_none_or(|last| server.utc_now() - last < IDLE_PERIOD)
    {
        job.note(Scan::empty(now));
        return Ok(());
    }
    drop(job);
    scan(&mut open()?, None).map(drop)
}

/// Captures up to so many transactions, or as the running job would if `None`. Returns how many it took.
pub fn scan(session: &mut Session, limit: Option<usize>) -> Result<usize> {
    let (database, server) = (session.database.clone(), session.server.clone());
    let outcome = session.writing(|session| {
        session.lock(&database, &database.cdc)?;
        let (job, mut scan) = (database.job.lock().clone(), Scan::empty(server.now()));
        if limit.is_none() && job.stopped || !database.settings.lock().cdc {
            return Ok(None);
        }
        let newest = if limit.is_some() || job.delay.is_zero() {
            i64::MAX
        } else {
            scan.start - (job.delay.as_nanos() / 100) as i64
        };
        let mut log = database.log.lock();
        let count =
            log.unread.iter().take(limit.unwrap_or(job.max_transactions)).take_while(|it| it.time <= newest).count();
        if count == 0 && !log.unread.is_empty() {
            return Ok(None);
        }
        let idle = count == 0 && job.last_entry.is_some_and(|last| server.utc_now() - last >= IDLE_PERIOD);
        if idle {
            log.commit(scan.start, Vec::new());
        }
        let commits: Vec<_> = log.unread.drain(..count + usize::from(idle)).collect();
        drop(log);
        if let Err(error) = commits.iter().try_for_each(|commit| capture(session, commit)) {
            commits.into_iter().rev().for_each(|commit| database.log.lock().unread.push_front(commit));
            return Err(error);
        }
        (scan.transactions, scan.last_commit) = (count, commits.last().map(|commit| (commit.lsn, commit.time)));
        Ok(Some(scan))
    });
    let mut job = database.job.lock();
    match outcome {
        Ok(None) => Ok(0),
        Ok(Some(scan)) => {
            job.last_entry = scan.last_commit.map(|_| server.utc_now()).or(job.last_entry);
            job.note(Scan { end: server.now(), ..scan });
            Ok(scan.transactions)
        }
        Err(error) => {
            job.fail(server.now(), error.clone());
            Err(error)
        }
    }
}

fn capture(session: &mut Session, commit: &Commit) -> Result<()> {
    let mapping = mapping(session)?;
    let id = if commit.records.is_empty() { vec![0].into_value() } else { commit.begin.into_value() };
    let entry = row![commit.lsn, commit.time, commit.time, id, commit.begin];
    session.store(&mapping, [(None, &entry)].into_iter())?;
    let (mut position, mut command) = (commit.begin, 0);
    for record in &commit.records {
        let (Record::Rows { table: source, .. } | Record::Ddl { table: source, .. }) = record;
        let entries = entries(record, &mut position, &mut command);
        let catalog = catalog(session)?;
        for (object, instance) in catalog.instances().filter(|(_, it)| it.source == source.id && it.start <= commit.lsn)
        {
            let table = mapping.with(object.clone());
            if let Record::Ddl { text, .. } = record {
                follow_ddl(session, &table, instance, source, text, commit)?;
            }
            let blank = session.server.options.blank_unchanged_lobs;
            let rows: Vec<_> =
                entries.iter().filter_map(|it| change_row(object, instance, source, commit.lsn, it, blank)).collect();
            session.store(&table, rows.iter().map(|row| (None, row)))?;
        }
    }
    Ok(())
}

struct Entry<'a> {
    operation: i64,
    seqval: Lsn,
    command: i64,
    change: &'a Change,
}

/// A deferred update deletes every old row before it inserts a new one, yet each pair shares a seqval.
fn entries<'a>(record: &'a Record, position: &mut Lsn, command: &mut i64) -> Vec<Entry<'a>> {
    let Record::Rows { changes, deferred, .. } = record else { return Vec::new() };
    let (mut entries, count) = (Vec::new(), changes.len() as i64);
    for change in changes {
        position.0 += 1;
        *command += 1;
        let mut add =
            |operation, later| entries.push(Entry { operation, seqval: *position, command: *command + later, change });
        match (change.before.is_some(), change.after.is_some()) {
            (true, true) if *deferred => {
                [(1, 0), (2, count)].into_iter().for_each(|(operation, later)| add(operation, later))
            }
            (true, true) => [3, 4].into_iter().for_each(|operation| add(operation, 0)),
            (true, false) => add(1, 0),
            _ => add(2, 0),
        }
    }
    *command = entries.iter().map(|entry| entry.command).max().unwrap_or(*command);
    entries
}

/// `None` for an update that changed no captured column.
fn change_row(
    table: &Object,
    instance: &Instance,
    source: &Object,
    lsn: Lsn,
    entry: &Entry,
    blank: bool,
) -> Option<Row> {
    let Entry { operation, change: Change { before, after, .. }, .. } = *entry;
    let mut mask = vec![0_u8; instance.columns.len().div_ceil(8)];
    let mut row = row![lsn, Value::Null, entry.seqval, operation, Value::Null];
    for (ordinal, &id) in instance.columns.iter().enumerate() {
        let value = |row: &Option<Row>| Some(row.as_ref()?[source.position_of(id)?].clone());
        let (old, new, ty) = (value(before), value(after), table.columns[LEADING_COLUMNS + ordinal].ty);
        let changed = operation <= 2 || old != new;
        mask[ordinal / 8] |= u8::from(changed) << (ordinal % 8);
        row.push(match operation {
            1 | 3 if ty.kind.is_legacy_lob() => Value::Null,
            3 if ty.is_max() && !changed => Value::Null,
            4 if blank && !changed && (ty.is_max() || ty.kind.is_legacy_lob()) => Value::Null,
            1 | 3 => old.into_value(),
            _ => new.into_value(),
        });
    }
    mask.reverse();
    let any = mask.iter().any(|&byte| byte != 0);
    row[LEADING_COLUMNS - 1] = Value::Blob(mask);
    if row.len() < table.columns.len() {
        row.push(Value::Integer(entry.command));
    }
    any.then_some(row)
}

/// Retypes the change table's columns after the source's, and notes the statement in `cdc.ddl_history`.
fn follow_ddl(
    session: &mut Session,
    table: &Table,
    instance: &Instance,
    source: &Object,
    text: &str,
    commit: &Commit,
) -> Result<()> {
    let (mut altered, mut retyped) = (Object::clone(&table.object), false);
    for (column, &id) in altered.columns[LEADING_COLUMNS..].iter_mut().zip(&instance.columns) {
        let ty = source.position_of(id).map(|at| source.columns[at].ty);
        if let Some(ty) = ty.filter(|ty| *ty != column.ty && ty.kind != Kind::RowVersion) {
            (column.ty, retyped) = (ty, true);
        }
    }
    if retyped {
        let altered = table.with(altered);
        session.rebuild(table, &altered, |_, row| {
            let types = table.object.columns.iter().zip(&altered.object.columns);
            row.iter().zip(types).map(|(value, (old, new))| assign(value, old.ty, new.ty)).collect()
        })?;
    }
    let history = own_table(session, "ddl_history")?;
    let entry = row![source.id, table.object.id, retyped, text, commit.lsn, commit.time];
    session.store(&history, [(None, &entry)].into_iter()).map(drop)
}

/// Raises an instance's low-water mark, and deletes what then lies below it.
pub fn raise_mark(session: &mut Session, change_table: &Arc<Object>, mark: Lsn) -> Result<()> {
    let (mapping, mut object) = (mapping(session)?, Object::clone(change_table));
    let Some(instance) = &mut object.instance else { return Ok(()) };
    instance.start = instance.start.max(mark);
    let (start, table) = (instance.start.into_value().literal(), mapping.with(object));
    session.save(&table)?;
    session.sqlite.run(&format!("DELETE FROM {} WHERE c1 < {start}", table.sql()))?;
    let lowest = catalog(session)?.instances().map(|(_, instance)| instance.start).min().map(|lowest| lowest.min(mark));
    session.sqlite.run(&format!("DELETE FROM {} WHERE c1 < {}", mapping.sql(), lowest.into_value().literal()))
}

/// The cleanup job: keeps so many minutes back from the newest captured commit, whoever still needs more.
pub fn clean_up(session: &mut Session, minutes: Option<i64>) -> Result<()> {
    let database = session.database.clone();
    session.lock(&database, &database.cdc)?;
    let (mapping, kept) = (mapping(session)?.sql(), minutes.unwrap_or(database.job.lock().retention_minutes) * MINUTE);
    let mark = session.sqlite.value(&match kept {
        0 => format!("SELECT max(c1) FROM {mapping}"),
        _ => format!("SELECT min(c1) FROM {mapping} WHERE c3 >= (SELECT max(c3) FROM {mapping}) - {kept}"),
    })?;
    if mark.is_null() {
        return Ok(());
    }
    catalog(session)?.instances().try_for_each(|(object, _)| raise_mark(session, object, Lsn::of(&mark)?))
}
