//! Stores changed rows, enforces constraints, and tells CDC and Change Tracking.

use super::{Session, Table};
use crate::bind::{Binder, join};
use crate::catalog::{ForeignKey, Index, Object};
use crate::error::{Error, Result, fail};
use crate::parse::ast::{IndexKind, PeriodBound};
use crate::value::convert::display;
use crate::value::{Held, Kind, Row, Value, bytes};
use crate::{cdc, tracking};

const KEY_BYTES: usize = 900;
/// 9999-12-31 23:59:59.9999999, in ticks.
const END_OF_TIME: i64 = 3_155_378_975_999_999_999;

/// One row's insert, update or delete. Rows hold every column, computed ones as NULL.
#[derive(Clone)]
pub struct Change {
    pub rowid: Option<i64>,
    pub before: Option<Row>,
    pub after: Option<Row>,
}

impl Session {
    /// Applies one statement's changes; `assigned` are the positions that an UPDATE sets.
    pub(super) fn apply(
        &mut self,
        table: &Table,
        changes: &mut [Change],
        assigned: &[usize],
        check: bool,
    ) -> Result<()> {
        if table.object.view.is_some() {
            return Err(Error::not_modelled("changing rows through a view"));
        }
        if let Some(at) = table.object.columns.iter().position(|column| column.ty.kind == Kind::RowVersion) {
            changes
                .iter_mut()
                .filter_map(|change| change.after.as_mut())
                .for_each(|row| row[at] = self.next_rowversion(table));
        }
        self.record_versions(table, changes)?;
        // All old rows go first: keys need only be unique once the statement is over.
        let delete = format!("DELETE FROM {} WHERE rowid = ?1", table.sql());
        for rowid in changes.iter().filter_map(|change| change.rowid) {
            self.sqlite.write(&delete, &[Value::Integer(rowid)])?;
        }
        let first =
            self.store(table, changes.iter().filter_map(|change| Some((change.rowid, change.after.as_ref()?))))?;
        tracking::record(self, table, changes)?;
        cdc::record(self, table, changes, assigned)?;
        if let Some(first) = first.filter(|_| check) {
            self.check_rows(table, first)?;
        }
        if changes.iter().any(|change| change.before.is_some()) {
            self.check_children(table, changes.iter().all(|change| change.after.is_none()))?;
        }
        Ok(())
    }

    /// If `table` is system-versioned, sets the period of each new row, and moves each old row to the history table.
    fn record_versions(&mut self, table: &Table, changes: &mut [Change]) -> Result<()> {
        let Some(history_id) = table.object.history_table else { return Ok(()) };
        let now = *self.transaction.system_time.get_or_insert(self.server.utc_now());
        let set_bound = |row: &mut Row, bound: PeriodBound, ticks: i64| {
            for (value, column) in row.iter_mut().zip(&table.object.columns) {
                if column.attributes.period_bound == Some(bound) {
                    *value = Value::Integer(ticks - ticks % 10_i64.pow(7 - u32::from(column.ty.scale)));
                }
            }
        };
        let mut old_rows: Vec<_> = changes.iter().filter_map(|change| change.before.clone()).collect();
        old_rows.iter_mut().for_each(|row| set_bound(row, PeriodBound::End, now));
        for row in changes.iter_mut().filter_map(|change| change.after.as_mut()) {
            set_bound(row, PeriodBound::Start, now);
            set_bound(row, PeriodBound::End, END_OF_TIME);
        }
        let history = self.catalog(&table.database, &table.store)?.by_id(history_id).cloned();
        let history = history.ok_or_else(|| Error::not_modelled("dropping a history table"))?;
        self.store(&table.with(history), old_rows.iter().map(|row| (None, row))).map(drop)
    }

    pub(super) fn next_rowversion(&self, table: &Table) -> Value {
        let mut settings = table.database.settings.lock();
        // A test may have set one aside for this session, to commit it late.
        let version = self.reserved_rowversion.take().unwrap_or_else(|| {
            settings.last_rowversion += 1;
            settings.last_rowversion
        });
        if table.store.path.is_some() {
            settings.active_rowversions.entry(self.id).or_insert(version);
        }
        Value::Blob(version.to_be_bytes().into())
    }

    /// Writes whole rows, under their old rowids if they have them, and returns the lowest rowid.
    pub fn store<'r>(&self, table: &Table, rows: impl Iterator<Item = (Option<i64>, &'r Row)>) -> Result<Option<i64>> {
        let object = &*table.object;
        let names = join(object.columns.iter().map(|column| format!("c{}", column.id)));
        let sql =
            format!("INSERT INTO {} ({names}, rowid) VALUES ({}?)", table.sql(), "?, ".repeat(object.columns.len()));
        let wide = |index: &&Index| {
            key_columns(object, index).map(|at| object.columns[at].ty.max_length()).sum::<i64>() > KEY_BYTES as i64
        };
        let wide: Vec<_> = object.indexes.iter().filter(wide).collect();
        let mut lowest = None;
        for (rowid, row) in rows {
            if let Some((column, _)) =
                object.columns.iter().zip(row).find(|(column, value)| !column.nullable && value.is_null())
            {
                let (column, table) = (&column.name, object.full_name());
                fail!(
                    515,
                    "Cannot insert the value NULL into column '{column}', table '{table}'; column does not allow nulls."
                );
            }
            wide.iter().try_for_each(|index| check_key_size(object, index, row))?;
            let values = [row.as_slice(), &[rowid.map_or(Value::Null, Value::Integer)]].concat();
            let rowid = self.sqlite.write(&sql, &values).map_err(|error| duplicate(object, row, error))?;
            lowest = Some(lowest.unwrap_or(rowid).min(rowid));
        }
        Ok(lowest)
    }

    /// Checks the CHECK and FOREIGN KEY constraints of rows from this rowid up.
    pub(super) fn check_rows(&mut self, table: &Table, first: i64) -> Result<()> {
        let mut violations = Vec::new();
        for (name, condition) in &table.object.checks {
            let fields = Binder::new(self).table_fields(&table.object, "child")?;
            let condition = Binder::over(self, &[(&table.object.name, fields)]).predicate(condition)?;
            violations.push(("CHECK", name, format!("NOT ({condition})")));
        }
        violations.extend(table.object.foreign_keys.iter().map(|key| ("FOREIGN KEY", &key.name, orphaned(table, key))));
        for (kind, name, condition) in violations {
            let sql =
                format!("SELECT 1 FROM {} AS child WHERE child.rowid >= {first} AND {condition} LIMIT 1", table.sql());
            if !self.sqlite.rows(&sql)?.is_empty() {
                fail!(547, "The statement conflicted with the {kind} constraint \"{name}\".");
            }
        }
        Ok(())
    }

    fn check_children(&mut self, table: &Table, deleting: bool) -> Result<()> {
        let catalog = self.catalog(&table.database, &table.store)?;
        for (child, key) in catalog.references_to(table.object.id) {
            let child = table.with(child.clone());
            let orphans = self.stored_rows(&child, &orphaned(&child, key))?;
            if orphans.is_empty() {
                continue;
            }
            if !(key.cascade && deleting) {
                fail!(547, "The statement conflicted with the REFERENCE constraint \"{}\".", key.name);
            }
            let delete = |(rowid, row)| Change { rowid: Some(rowid), before: Some(row), after: None };
            self.apply(&child, &mut orphans.into_iter().map(delete).collect::<Vec<_>>(), &[], true)?;
        }
        Ok(())
    }

    /// Rows with their rowids; `condition` calls the table `child`.
    pub fn stored_rows(&self, table: &Table, condition: &str) -> Result<Vec<(i64, Row)>> {
        let rows = self.sqlite.rows(&format!("SELECT rowid, * FROM {} AS child WHERE {condition}", table.sql()))?;
        rows.into_iter().map(|mut row| Ok((row.remove(0).int()?, row))).collect()
    }
}

fn key_columns(table: &Object, index: &Index) -> impl Iterator<Item = usize> {
    index.columns.iter().filter_map(|&id| table.position_of(id))
}

fn check_key_size(table: &Object, index: &Index, row: &Row) -> Result<()> {
    let present = key_columns(table, index).filter(|&at| !row[at].is_null());
    let size = present.map(|at| Ok(bytes::encode(&row[at], table.columns[at].ty)?.len())).sum::<Result<usize>>()?;
    if size > KEY_BYTES {
        fail!(1946, "The index entry of length {size} bytes for the index '{}' exceeds {KEY_BYTES} bytes.", index.name);
    }
    Ok(())
}

/// The condition that a row of `child` points to nothing.
fn orphaned(child: &Table, key: &ForeignKey) -> String {
    let all = |test: fn(&(i64, i64)) -> String| key.columns.iter().map(test).collect::<Vec<_>>().join(" AND ");
    let given = all(|(own, _)| format!("child.c{own} IS NOT NULL"));
    let matches = all(|(own, theirs)| format!("parent.c{theirs} = child.c{own}"));
    format!("{given} AND NOT EXISTS (SELECT 1 FROM {}.o{} AS parent WHERE {matches})", child.store.alias, key.parent)
}

fn duplicate(table: &Object, row: &Row, error: rusqlite::Error) -> Error {
    let text = error.to_string();
    let Some(index) = table.indexes.iter().find(|index| text.contains(&format!("index 'u{}'", index.id))) else {
        return error.into();
    };
    let shown = |at: usize| display(&row[at], table.columns[at].ty).unwrap_or_else(|error| error.message);
    let (key, name, object) = (join(key_columns(table, index).map(shown)), &index.name, table.full_name());
    let (number, what) = match index.kind {
        IndexKind::PrimaryKey => (2627, "PRIMARY KEY constraint"),
        IndexKind::UniqueConstraint => (2627, "UNIQUE KEY constraint"),
        _ => (2601, "unique index"),
    };
    let detail = format!("Cannot insert duplicate key in object '{object}'. The duplicate key value is ({key}).");
    Error::new(number, format!("Violation of {what} '{name}'. {detail}"))
}
