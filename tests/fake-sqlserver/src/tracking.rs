//! Change Tracking. A tracked table `o<id>` has a side table `t<id>` of (version, operation, key).

use std::sync::Arc;

use crate::bind::{Field, Relation, Scalar, Strength, join};
use crate::catalog::Object;
use crate::error::{Result, fail};
use crate::exec::{Change, Session, Table};
use crate::parse::ast::Name;
use crate::server::Database;
use crate::value::time::round_to_datetime;
use crate::value::{Held, Row, Value, row};

fn side_table(table: &Table) -> String {
    format!("{}.t{}", table.store.alias, table.object.id)
}

pub fn current_version(session: &mut Session, database: &Arc<Database>) -> Result<i64> {
    // Takes whatever lock or snapshot a read of this database needs.
    session.catalog(database, &database.data)?;
    session.sqlite.value(&format!("SELECT ifnull(max(version), 0) FROM {}.commits", database.data.alias))?.int()
}

/// Publishes the version that this transaction's changes were recorded under.
pub fn commit(session: &Session, database: &Database) -> Result<()> {
    let sql = format!("INSERT INTO {}.commits (time) VALUES (?1)", database.data.alias);
    session.sqlite.write(&sql, &[Value::Integer(round_to_datetime(session.server.utc_now()))])?;
    Ok(())
}

/// There is one writer, so its version is known before it commits.
fn own_version(session: &mut Session, table: &Table) -> Result<i64> {
    if !session.transaction.tracked.contains(&table.database.id) {
        session.transaction.tracked.push(table.database.id);
    }
    Ok(current_version(session, &table.database)? + 1)
}

fn set_oldest_valid(session: &mut Session, table: &Table, tracked_from: Option<i64>) -> Result<()> {
    session.save(&table.with(Object { tracked_from, ..Object::clone(&table.object) }))
}

pub fn switch(session: &mut Session, table: &Table, on: bool) -> Result<()> {
    let (object, name) = (&table.object, &table.object.name);
    match (on, object.tracked_from) {
        (true, _) if table.database.settings.lock().tracking.is_none() => {
            fail!(1718, "Change tracking must be enabled on the database before it can be enabled on table '{name}'.")
        }
        (true, Some(_)) => fail!(4996, "Change tracking is already enabled for table '{name}'."),
        (true, _) if object.primary_key().is_none() => {
            fail!(4997, "Change tracking requires a primary key on table '{name}'.")
        }
        (false, None) => fail!(4998, "Change tracking is not enabled on table '{name}'."),
        (false, _) => session.sqlite.run(&format!("DROP TABLE {}", side_table(table)))?,
        (true, _) => {
            let key = join(object.key_positions().into_iter().map(|at| object.columns[at].declaration()));
            session.sqlite.run(&format!("CREATE TABLE {} (version, operation, {key})", side_table(table)))?;
        }
    }
    let version = current_version(session, &table.database)?;
    set_oldest_valid(session, table, on.then_some(version))
}

pub fn record(session: &mut Session, table: &Table, changes: &[Change]) -> Result<()> {
    if table.object.tracked_from.is_none() || changes.is_empty() {
        return Ok(());
    }
    let (version, positions) = (own_version(session, table)?, table.object.key_positions());
    let key = |row: &Option<Row>| row.as_ref().map(|row| positions.iter().map(|&at| row[at].clone()).collect::<Row>());
    let (mut gone, mut present) = (Vec::new(), Vec::new());
    for change in changes {
        let (before, after) = (key(&change.before), key(&change.after));
        let moved = before != after;
        gone.extend(before.filter(|_| moved).map(|key| ("D", key)));
        present.extend(after.map(|key| (if moved { "I" } else { "U" }, key)));
    }
    let sql = format!("INSERT INTO {} VALUES (?, ?{})", side_table(table), ", ?".repeat(positions.len()));
    for (operation, key) in gone.into_iter().chain(present) {
        session.sqlite.write(&sql, &[row![version, operation], key].concat())?;
    }
    Ok(())
}

/// After TRUNCATE, no earlier version can be caught up from.
pub fn invalidate(session: &mut Session, table: &Table) -> Result<()> {
    if table.object.tracked_from.is_none() {
        return Ok(());
    }
    let version = own_version(session, table)?;
    forget_up_to(session, table, version)
}

fn forget_up_to(session: &mut Session, table: &Table, version: i64) -> Result<()> {
    session.sqlite.run(&format!("DELETE FROM {} WHERE version <= {version}", side_table(table)))?;
    set_oldest_valid(session, table, Some(version))
}

/// Acts as if the retention period had passed.
pub fn expire(session: &mut Session) -> Result<()> {
    let database = session.database.clone();
    session.lock(&database, &database.data)?;
    let version = current_version(session, &database)?;
    for object in session.catalog(&database, &database.data)?.objects.iter().filter(|it| it.tracked_from.is_some()) {
        let table = Table { database: database.clone(), store: database.data.clone(), object: object.clone() };
        forget_up_to(session, &table, version)?;
    }
    session.sqlite.run(&format!("DELETE FROM {}.commits WHERE version < {version}", database.data.alias))
}

/// `CHANGETABLE(CHANGES name, version)`
pub fn changes(session: &mut Session, name: &Name, version: &Value) -> Result<Relation> {
    let table = session.table(name)?;
    session.check_readable(&table)?;
    session.demand("VIEW CHANGE TRACKING", &table)?;
    if table.object.tracked_from.is_none() {
        fail!(22105, "Change tracking is not enabled on table '{name}'.");
    }
    let heading = "SYS_CHANGE_VERSION bigint, SYS_CHANGE_CREATION_VERSION bigint, SYS_CHANGE_OPERATION nchar(1), \
        SYS_CHANGE_COLUMNS varbinary(4100), SYS_CHANGE_CONTEXT varbinary(128)";
    let mut fields = Relation::of_rows(session, heading, &[])?.fields;
    let key: Vec<_> = table.object.key_positions().into_iter().map(|at| &table.object.columns[at]).collect();
    let selected = join((fields.len()..).zip(&key).map(|(at, column)| format!("k{} AS c{at}", column.id)));
    fields.extend(key.iter().map(|column| Field {
        name: column.name.clone(),
        value: Scalar { strength: Strength::Column, nullable: false, ..Scalar::new(String::new(), column.ty) },
    }));
    let renamed = join(key.iter().map(|column| format!("c{0} AS k{0}", column.id)));
    let partition = join(key.iter().map(|column| format!("c{}", column.id)));
    let sql = format!(
        "SELECT version AS c0, created AS c1, iif(operation = 'D', 'D', iif(first = 'I', 'I', 'U')) AS c2,
                NULL AS c3, NULL AS c4, {selected}
         FROM (SELECT version, operation, {renamed}, lead(1) OVER key AS later, first_value(operation) OVER key AS first,
                      max(iif(operation = 'I', version, NULL)) OVER key AS created
               FROM {} WHERE version > ifnull({}, 0) WINDOW key AS (PARTITION BY {partition} ORDER BY rowid))
         WHERE later IS NULL",
        side_table(&table),
        version.literal(),
    );
    Ok(Relation { sql, fields, ordered: false })
}
