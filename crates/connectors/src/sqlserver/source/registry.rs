//! The table `dbo.nightload_capture`, which records the packages that read each captured table and their positions.
//!
//! Invariant: packages share a table's capture, so nothing is freed or removed while any of them needs it. nightload's
//! capture instances are recognized by name; anything else that it enabled is listed under the empty package name.

use nightload_core::connector::Record;
use nightload_core::model::CaptureMethod;
use nightload_core::{Error, Result};

use super::position::Lsn;
use crate::sqlserver::client::quote_text;

pub const PREFIX: &str = "nightload_";
/// The table id that stands for the database itself.
pub const DATABASE_ID: i32 = 0;
/// The package name that marks what we turned on.
pub const OWNER_PACKAGE: &str = "";
const FORMAT: i32 = 1;

pub const FIRST_COLUMN: &str = "package";
pub const READ: &str = "
    IF OBJECT_ID(N'dbo.nightload_capture') IS NOT NULL
        SELECT package, method, table_id, loaded, format FROM dbo.nightload_capture;";
pub const CREATE: &str = "CREATE TABLE dbo.nightload_capture (
    package nvarchar(64) NOT NULL, method nvarchar(16) NOT NULL, table_id int NOT NULL, loaded binary(10) NULL,
    format int NOT NULL, PRIMARY KEY (package, method, table_id));
GRANT SELECT ON dbo.nightload_capture TO public";
pub const DROP: &str = "DROP TABLE dbo.nightload_capture";

pub struct Registry {
    pub exists: bool,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub package: String,
    pub method: CaptureMethod,
    pub table_id: i32,
    /// `None` until the package has recorded a position.
    pub loaded: Option<Lsn>,
}

impl Registry {
    pub fn new(rows: Option<&Vec<Record>>) -> Result<Self> {
        let entry = |row: &Record| {
            if row.parse::<i32>(4)? > FORMAT {
                return Err(Error::setup("a newer nightload has set up this source", "upgrade nightload"));
            }
            let method = if row.get_text(1) == get_method_name(CaptureMethod::Cdc) {
                CaptureMethod::Cdc
            } else {
                CaptureMethod::Tracking
            };
            Ok(Entry {
                package: row.get_text(0).to_owned(),
                method,
                table_id: row.parse(2)?,
                loaded: row.parse_optional(3)?,
            })
        };
        Ok(Self { exists: rows.is_some(), entries: rows.into_iter().flatten().map(entry).collect::<Result<_>>()? })
    }

    pub fn has_entry(&self, package: &str, method: CaptureMethod, table_id: i32) -> bool {
        self.entries
            .iter()
            .any(|entry| entry.package == package && entry.method == method && entry.table_id == table_id)
    }

    pub fn is_enabled_by_nightload(&self, method: CaptureMethod, table_id: i32) -> bool {
        self.has_entry(OWNER_PACKAGE, method, table_id)
    }

    pub fn list_package_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.package != OWNER_PACKAGE)
    }

    pub fn list_readers(&self, method: CaptureMethod, table_id: i32) -> impl Iterator<Item = &Entry> {
        self.list_package_entries().filter(move |entry| entry.method == method && entry.table_id == table_id)
    }

    /// The commit up to which every reader of a table has loaded its changes, if all have recorded a position.
    pub fn get_min_loaded_lsn(&self, table_id: i32) -> Option<Lsn> {
        self.list_readers(CaptureMethod::Cdc, table_id).map(|entry| entry.loaded).min().flatten()
    }
}

fn get_method_name(method: CaptureMethod) -> &'static str {
    if method == CaptureMethod::Cdc { "cdc" } else { "tracking" }
}

/// `table_id` is SQL, here and in `build_delete`.
pub fn build_insert(package: &str, method: CaptureMethod, table_id: &str) -> String {
    format!(
        "IF NOT EXISTS (SELECT 1 {})\n    INSERT INTO dbo.nightload_capture (package, method, table_id, format) \
         VALUES ({}, N'{}', {table_id}, {FORMAT})",
        build_entry_source(package, method, table_id),
        quote_text(package),
        get_method_name(method)
    )
}

pub fn build_delete(package: &str, method: CaptureMethod, table_id: &str) -> String {
    format!("DELETE {}", build_entry_source(package, method, table_id))
}

fn build_entry_source(package: &str, method: CaptureMethod, table_id: &str) -> String {
    let (package, method) = (quote_text(package), get_method_name(method));
    format!("FROM dbo.nightload_capture WHERE package = {package} AND method = N'{method}' AND table_id = {table_id}")
}

/// The statement does nothing for a read-only login. `cleanup` then records the position for the package.
pub fn build_position_update(package: &str, loaded: Lsn) -> String {
    format!(
        "IF OBJECT_ID(N'dbo.nightload_capture') IS NOT NULL
            AND HAS_PERMS_BY_NAME(N'dbo.nightload_capture', 'OBJECT', 'UPDATE') = 1
            AND CAST(DATABASEPROPERTYEX(DB_NAME(), 'Updateability') AS nvarchar(128)) = N'READ_WRITE'
             UPDATE dbo.nightload_capture SET loaded = {loaded} WHERE package = {}",
        quote_text(package)
    )
}
