//! Finds the changes that were logged before a column was dropped or retyped.
//!
//! The log has no DDL, but describes each table as it was at each change.
//!
//! Invariant: a range ends before the first transaction that logged one of its columns differently.

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{ChangeSink, FormerColumn, FormerRange};
use nightload_core::model::{Change, Column, DateTimeValue, Position};
use nightload_core::sql::Dialect;

use super::pgoutput::RelationColumn;
use super::position::{Lsn, PostgresPosition};
use crate::postgres::client::{Postgres, PostgresDialect, quote_text, types};

/// The definitions that each captured table had in a range of the log.
#[derive(Default)]
pub struct TableVersions(Vec<TableVersion>);

struct TableVersion {
    table_index: usize,
    columns: Vec<RelationColumn>,
    first_commit: Lsn,
    last_commit: Lsn,
}

impl TableVersions {
    pub fn record_change(&mut self, table_index: usize, columns: &[RelationColumn], commit: Lsn) {
        match self.0.iter_mut().rfind(|version| version.table_index == table_index && version.columns == columns) {
            Some(version) => version.last_commit = commit,
            None => self.0.push(TableVersion {
                table_index,
                columns: columns.to_vec(),
                first_commit: commit,
                last_commit: commit,
            }),
        }
    }

    pub fn find_range(&self, postgres: &mut Postgres, former_columns: &[FormerColumn]) -> Result<Option<FormerRange>> {
        let mut ends = Vec::new();
        let mut columns = Vec::new();
        for former in former_columns {
            if let Some((end, column)) = self.find_column_end(postgres, former)? {
                ends.push(end);
                columns.push((former.table_index, column));
            }
        }
        let Some(lsn) = ends.into_iter().min() else { return Ok(None) };
        Ok(Some(FormerRange { end: PostgresPosition { lsn, ..PostgresPosition::default() }.to_position()?, columns }))
    }

    /// The end of the leading transactions that logged the column only as `former`, if there are any.
    fn find_column_end(&self, postgres: &mut Postgres, former: &FormerColumn) -> Result<Option<(Lsn, Column)>> {
        let mut found: Option<(&TableVersion, Column)> = None;
        let mut end = Lsn(0);
        for version in self.0.iter().filter(|version| version.table_index == former.table_index) {
            let Some(column) = describe_column(postgres, &version.columns, former)? else {
                end = end.min(version.first_commit);
                break;
            };
            end = end.max(Lsn(version.last_commit.0 + 1));
            found.get_or_insert((version, column));
        }
        Ok(found.filter(|(first, _)| first.first_commit < end).map(|(_, column)| (end, column)))
    }
}

/// The column `former`, if `logged` has it with that type.
fn describe_column(
    postgres: &mut Postgres,
    logged: &[RelationColumn],
    former: &FormerColumn,
) -> Result<Option<Column>> {
    let Some(logged_column) = logged.iter().find(|logged_column| logged_column.name == former.name) else {
        return Ok(None);
    };
    let rows = postgres.query(&format!(
        "WITH RECURSIVE typed (type, modifier) AS (
             SELECT {}::oid, {}
             UNION ALL SELECT typbasetype, typtypmod FROM typed JOIN pg_type t ON t.oid = type AND typtype = 'd'
         )
         SELECT type, modifier, format_type(type, modifier) FROM typed JOIN pg_type t ON t.oid = type AND typtype <> 'd'",
        logged_column.type_oid, logged_column.modifier
    ))?;
    let (oid, modifier, native) = match rows.first() {
        Some(row) => (row.parse(0)?, row.parse(1)?, row.get_text(2)),
        // The type was dropped too. If it was a domain, the stored name is that of its base type.
        None => {
            let sql =
                format!("SELECT coalesce(to_regtype({})::oid, {})", quote_text(&former.native), logged_column.type_oid);
            (postgres.query_row(&sql)?.parse(0)?, -1, former.native.as_str())
        }
    };
    let mut column = Column {
        id: former.id,
        engine: PostgresDialect.engine(),
        native: native.to_owned(),
        ..Column::new(&former.name, types::to_logical_type(oid, modifier))
    };
    if let Some(settings) = &postgres.database_settings {
        settings.apply_to_column(&mut column);
    }
    Ok((column.native == former.native).then_some(column))
}

/// For a read that only collects [`TableVersions`].
pub struct DiscardingSink;

impl ChangeSink for DiscardingSink {
    fn accepts_transaction(&self, _time: DateTimeValue) -> bool {
        true
    }

    fn begin_transaction(&mut self, _time: DateTimeValue) -> Result<()> {
        check_cancellation()
    }

    fn write_change(&mut self, _table_index: usize, _change: Change<'_>) -> Result<()> {
        Ok(())
    }

    fn end_transaction(&mut self, _position: &dyn Fn() -> Result<Position>, _pausing: bool) -> Result<()> {
        Ok(())
    }
}
