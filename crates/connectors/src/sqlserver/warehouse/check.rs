//! Finds what would make a load fail or fill the disk: rights on tables, columnstore indexes, collations, and room.
//!
//! Invariant: it reads only the catalog.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use nightload_core::Result;
use nightload_core::connector::{LoadSize, WrittenTable};
use nightload_core::model::{Diagnostic, Severity, Table, TableName};
use nightload_core::sql::{Dialect, join_list};

use crate::sqlserver::client::{SqlServer, VERSION_2016};
use crate::sqlserver::dialect::{SqlServerDialect, quote_text, render_object_id};
use crate::sqlserver::types::{CASELESS_COLLATION, EXACT_COLLATION};

const PAGE_BYTES: u64 = 8192;
/// A first load that writes more than this is worth a change of the recovery model.
const LARGE_LOG_BYTES: u64 = 10 << 30;
/// `sys.indexes.type`.
const CLUSTERED_COLUMNSTORE: &str = "5";

/// A relation `w` with the index and the id of each of `names`.
fn render_requested_tables<'a>(names: impl Iterator<Item = &'a TableName>) -> String {
    let rows = join_list(names.enumerate(), |(index, name)| format!("({index}, {})", render_object_id(name)));
    format!("(VALUES {rows}) AS w (table_index, id)")
}

/// A DENY on one table overrides the rights on its schema.
pub fn check_writes(server: &mut SqlServer, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
    const PERMISSIONS: [&str; 4] = ["SELECT", "INSERT", "UPDATE", "DELETE"];
    let checks = join_list(PERMISSIONS, |permission| {
        format!(
            "HAS_PERMS_BY_NAME(QUOTENAME(OBJECT_SCHEMA_NAME(id)) + '.' + QUOTENAME(OBJECT_NAME(id)), 'OBJECT', '{permission}')"
        )
    });
    let requested = render_requested_tables(tables.iter().map(|table| &table.name));
    let user = SqlServerDialect.quote_identifier(&server.user);
    let mut diagnostics = Vec::new();
    for row in server
        .client
        .query(&format!("SELECT table_index, {checks} FROM {requested} WHERE id IS NOT NULL ORDER BY 1"))?
    {
        let table = &tables[row.parse::<usize>(0)?];
        let is_missing = |(index, permission): &(usize, &str)| {
            !row.is_true(*index) && (table.needs_delete || *permission != "DELETE")
        };
        let missing = join_list((1..).zip(PERMISSIONS).filter(is_missing), |(_, permission)| permission.to_owned());
        if !missing.is_empty() {
            let text = format!("the warehouse login lacks {missing} on {}", table.name);
            let remedy = format!("GRANT {missing} ON {} TO {user};", SqlServerDialect.render_table_name(&table.name));
            diagnostics.push(Diagnostic::new(Severity::Blocker, text, remedy));
        }
    }
    Ok(diagnostics)
}

pub fn check_table_support(server: &mut SqlServer, tables: &[Table]) -> Result<Vec<Diagnostic>> {
    Ok([check_columnstore_indexes(server, tables)?, check_collations(server, tables)?].concat())
}

fn check_columnstore_indexes(server: &mut SqlServer, tables: &[Table]) -> Result<Vec<Diagnostic>> {
    if tables.is_empty() || server.has_features_of(VERSION_2016) {
        return Ok(Vec::new());
    }
    let rows = server.client.query(&format!(
        "SELECT w.table_index, i.name, i.type FROM {} JOIN sys.indexes i ON i.object_id = w.id
         WHERE i.type IN (5, 6) AND i.is_disabled = 0 ORDER BY 1",
        render_requested_tables(tables.iter().map(|table| &table.name))
    ))?;
    let mut diagnostics = Vec::new();
    for row in rows {
        let table = &tables[row.parse::<usize>(0)?].name;
        let index = SqlServerDialect.quote_identifier(row.get_text(1));
        let effect = match row.get_text(2) {
            CLUSTERED_COLUMNSTORE => "allows no index on its key",
            _ => "makes it read-only",
        };
        diagnostics.push(Diagnostic::new(
            Severity::Blocker,
            format!("{table} has the columnstore index {index}, which {effect} before SQL Server 2016"),
            format!("upgrade the warehouse, or: DROP INDEX {index} ON {};", SqlServerDialect.render_table_name(table)),
        ));
    }
    Ok(diagnostics)
}

/// A column keeps the collation of a newer source, which may be one that this server lacks.
fn check_collations(server: &mut SqlServer, tables: &[Table]) -> Result<Vec<Diagnostic>> {
    let mut users = BTreeMap::<&str, Vec<String>>::new();
    for table in tables {
        for column in &table.columns {
            let collation = column.collation.as_deref();
            if let Some(collation) = collation.filter(|name| ![EXACT_COLLATION, CASELESS_COLLATION].contains(name)) {
                users.entry(collation).or_default().push(format!("`{}` of {}", column.name, table.name));
            }
        }
    }
    if users.is_empty() {
        return Ok(Vec::new());
    }
    let names = join_list(users.keys(), |name| format!("({})", quote_text(name)));
    let unknown = server.client.query(&format!(
        "SELECT name FROM (VALUES {names}) AS c (name) WHERE COLLATIONPROPERTY(name, 'CodePage') IS NULL ORDER BY name"
    ))?;
    let describe = |name: &str| {
        let columns = users.get(name).map(|columns| columns.join(", ")).unwrap_or_default();
        Diagnostic::new(
            Severity::Blocker,
            format!("the warehouse's version of SQL Server lacks the collation {name}, of {columns}"),
            "create the table with another collation for nightload to adopt, exclude the column, or upgrade the warehouse",
        )
    };
    Ok(unknown.iter().map(|row| describe(row.get_text(0))).collect())
}

pub fn check_capacity(server: &mut SqlServer, size: LoadSize) -> Result<Vec<Diagnostic>> {
    // A data file without a limit has NULL for its room.
    let results = server.client.query_results(
        "SELECT recovery_model_desc FROM sys.databases WHERE name = DB_NAME();
         SELECT CASE WHEN growth = 0 THEN size ELSE NULLIF(max_size, -1) END - FILEPROPERTY(name, 'SpaceUsed')
         FROM sys.database_files WHERE type = 0",
    )?;
    let [models, files] = &results[..] else { return Ok(Vec::new()) };
    let mut diagnostics: Vec<_> =
        models.iter().map(|model| diagnose_recovery_model(server, model.get_text(0), size)).collect();
    let free_pages: Option<u64> = files.iter().map(|file| file.parse_optional::<u64>(0)).sum::<Result<_>>()?;
    if let Some(free_bytes) = free_pages.map(|pages| pages * PAGE_BYTES)
        && !files.is_empty()
        && free_bytes < size.peak_bytes
    {
        let [free, needed] = [free_bytes, size.peak_bytes].map(ByteSize);
        let text = format!("the warehouse's data files have room for {free}, and the next run may need {needed}");
        diagnostics.push(Diagnostic::new(Severity::Warning, text, "raise MAXSIZE of a data file, or add one"));
    }
    Ok(diagnostics)
}

fn diagnose_recovery_model(server: &SqlServer, model: &str, size: LoadSize) -> Diagnostic {
    let text = format!("the warehouse's recovery model is {model}");
    if model != "FULL" {
        return Diagnostic::ok(format!("{text}, so a first load is minimally logged"));
    }
    if size.written_bytes == 0 {
        return Diagnostic::ok(text);
    }
    let text = format!("{text}, so the next run logs every row that it copies: about {}", ByteSize(size.written_bytes));
    if size.written_bytes < LARGE_LOG_BYTES || server.is_azure() {
        return Diagnostic::ok(text);
    }
    let database = SqlServerDialect.quote_identifier(&server.database);
    let remedy =
        format!("back the log up while it runs, or first: ALTER DATABASE {database} SET RECOVERY BULK_LOGGED;");
    Diagnostic::new(Severity::Warning, text, remedy)
}
