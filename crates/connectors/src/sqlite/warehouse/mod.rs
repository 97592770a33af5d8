//! SQLite as a warehouse.
//!
//! Invariant: the database file is not created before the first lock or write.

mod bulk_load;
mod hooks;
mod rename;
mod schema_change;
mod write_check;

use std::collections::{HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::path::Path;

use nightload_core::connector::{
    Connection, ConnectionString, SavepointCommand, SavepointSupport, Warehouse, WarehouseSettings, WrittenTable,
};
use nightload_core::model::{Column, Diagnostic, TableName, name};
use nightload_core::sql::{Dialect, FunctionKind, HookStatement, Statement, TableKind};
use nightload_core::{Error, Result};

use self::rename::Renames;
use super::client::{SCHEMA, Sqlite, convert_error};
use super::dialect::SqliteDialect;
use super::row_hash;

pub fn open(address: &ConnectionString, _settings: &WarehouseSettings) -> Result<Box<dyn Warehouse>> {
    let path = super::client::resolve_path(address);
    // A command that only reads, or that fails early, must leave no file behind.
    let opened = open_with_functions(if path.exists() { &path } else { Path::new(":memory:") })?;
    Ok(Box::new(Sqlite { path, ..opened }))
}

fn open_with_functions(path: &Path) -> Result<Sqlite> {
    let sqlite = Sqlite::open(path, true)?;
    row_hash::register_function(&sqlite.db).map_err(convert_error)?;
    Ok(sqlite)
}

impl Sqlite {
    fn build_lock_path(&mut self, name: &str) -> Result<String> {
        Ok(format!("{}-{}.lock", self.get_identity()?, name::build_short_hash(name)))
    }

    fn prepare_for_writing(&mut self) -> Result<()> {
        if self.db.path() == Some("") {
            self.db = open_with_functions(&self.path)?.db;
        }
        // In WAL mode, reports and loads do not wait for each other.
        self.query("PRAGMA journal_mode = WAL", ())?;
        // A stage is read several times, and the default cache for temporary tables has only 2 MB.
        let settings =
            "PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864; PRAGMA temp.cache_size = -16384";
        self.db.execute_batch(settings).map_err(convert_error)
    }

    fn execute_statement(&mut self, statement: &Statement) -> Result<u64> {
        if let Statement::BulkLoad { table, columns, key, rows, .. } = statement {
            return bulk_load::load_rows(&self.db, table, columns, key, rows);
        }
        let sql = match statement {
            Statement::AlterColumn { table, column } => return self.alter_column(table, column).map(|()| 0),
            Statement::AddColumn { table, column, .. } if column.identity => {
                return self.add_identity_column(table, column).map(|()| 0);
            }
            _ => SqliteDialect.render_statement(statement)?,
        };
        if let Statement::Count { .. } = statement {
            return Ok(self.db.query_row(&sql, (), |row| row.get::<_, i64>(0)).map_err(convert_error)? as u64);
        }
        let mut batch = rusqlite::Batch::new(&self.db, &sql);
        while let Some(mut part) =
            rusqlite::fallible_iterator::FallibleIterator::next(&mut batch).map_err(convert_error)?
        {
            let mut rows = part.raw_query();
            while rows.next().map_err(|error| classify_step_error(statement, error))?.is_some() {}
        }
        Ok(self.db.changes())
    }
}

/// SQLite has one code for a mistake in a statement and for a function that fails on a value. An insert that has
/// compiled can only have the latter.
fn classify_step_error(statement: &Statement, error: rusqlite::Error) -> Error {
    let is_generic = error.sqlite_extended_error_code() == Some(rusqlite::ffi::SQLITE_ERROR);
    if is_generic && matches!(statement, Statement::Insert { .. } | Statement::BulkInsert { .. }) {
        Error::invalid_data(error)
    } else {
        convert_error(error)
    }
}

impl Warehouse for Sqlite {
    fn get_identity(&mut self) -> Result<String> {
        self.get_file_identity()
    }

    /// A file on a volume keeps its creation time from container to container, and a restored file keeps its machine.
    fn list_instance_ids(&mut self) -> Result<Vec<String>> {
        // The file may not exist yet, and not every file system records that time.
        let Ok(created) = self.path.metadata().and_then(|metadata| metadata.created()) else { return Ok(Vec::new()) };
        let created = jiff::Timestamp::try_from(created)?;
        Ok(vec![hostname::get()?.display().to_string(), created.to_string()])
    }

    fn try_acquire_lock(&mut self, name: &str) -> Result<bool> {
        let file = File::create(self.build_lock_path(name)?)?;
        match file.try_lock() {
            Ok(()) => self.locks.push(file),
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        self.prepare_for_writing().map(|()| true)
    }

    fn is_lock_held(&mut self, name: &str) -> Result<bool> {
        let path = self.build_lock_path(name)?;
        if !std::fs::exists(&path)? {
            return Ok(false);
        }
        // The shared lock ends with this statement, and a loader retries for longer.
        match File::open(path)?.try_lock_shared() {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn get_max_writers(&self) -> usize {
        1
    }

    fn begin_write(&mut self) -> Result<()> {
        self.prepare_for_writing()?;
        self.db.execute_batch("BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON").map_err(convert_error)
    }

    fn begin_read(&mut self) -> Result<()> {
        self.db.execute_batch("BEGIN").map_err(convert_error)?;
        self.query("SELECT 1 FROM sqlite_schema LIMIT 1", ()).map(drop)
    }

    fn execute_statements(&mut self, statements: &[Statement]) -> Result<Vec<u64>> {
        let mut row_counts = Vec::new();
        let mut replacements = Vec::new();
        // A publication alternates between dropping a target and renaming its work table.
        let mut renames = Renames::new();
        let mut renamed_names = HashSet::new();
        for statement in statements {
            match statement {
                Statement::RenameTable { table, to, .. }
                    if !renamed_names.contains(&table.name) && self.has_table(&table.name)? =>
                {
                    renames.insert(&table.name, to);
                    renamed_names.extend([&table.name, to]);
                    row_counts.push(0);
                    continue;
                }
                Statement::DropTable { table, .. } if !renamed_names.contains(&table.name) => {}
                _ => {
                    self.rename_tables(&std::mem::take(&mut renames))?;
                    renamed_names.clear();
                }
            }
            if let Statement::DropTable { table, kind: TableKind::Target } = statement {
                replacements.extend(self.prepare_replacement(table)?);
            }
            row_counts.push(self.execute_statement(statement).map_err(|error| statement.add_table_context(error))?);
        }
        self.rename_tables(&renames)?;
        replacements.iter().try_for_each(|replacement| self.finish_replacement(replacement))?;
        Ok(row_counts)
    }

    fn commit_transaction(&mut self) -> Result<()> {
        self.db.execute_batch("COMMIT").map_err(convert_error)
    }

    fn roll_back_transaction(&mut self) -> Result<()> {
        // Some errors roll the transaction back themselves.
        if self.db.is_autocommit() { Ok(()) } else { Ok(self.db.execute_batch("ROLLBACK").map_err(convert_error)?) }
    }

    fn get_savepoint_support(&self) -> SavepointSupport {
        SavepointSupport::AnyRowError
    }

    fn execute_savepoint(&mut self, command: SavepointCommand, name: &str) -> Result<()> {
        self.db.execute_batch(&command.render_standard(name)).map_err(convert_error)
    }

    fn describe_query(&mut self, select: &str) -> Result<Vec<Column>> {
        self.db.execute_batch(&format!("CREATE TEMP VIEW nightload_probe AS {select}")).map_err(convert_error)?;
        let described = self.describe_tables(&[TableName::new_temporary("nightload_probe")]);
        self.db.execute_batch("DROP VIEW nightload_probe").map_err(convert_error)?;
        Ok(described?.into_iter().flatten().flat_map(|table| table.columns).collect())
    }

    fn compile_step(&mut self, statements: &[HookStatement]) -> Result<()> {
        hooks::compile_hook(self, statements)
    }

    fn classify_functions(&mut self, names: &[String]) -> Result<HashMap<String, FunctionKind>> {
        const DETERMINISTIC: i32 = 0x800;
        let rows = self.query(
            "SELECT name, max(type <> 's') FROM pragma_function_list WHERE name IN (SELECT value FROM json_each(?1))
             GROUP BY name HAVING max(type <> 's') OR NOT max(flags & ?2)",
            (serde_json::to_string(names)?, DETERMINISTIC),
        )?;
        let mut kinds = HashMap::new();
        for row in rows {
            let kind = if row.get_text(1) == "1" { FunctionKind::Aggregate } else { FunctionKind::Volatile };
            kinds.insert(row.get_text(0).to_owned(), kind);
        }
        Ok(kinds)
    }

    fn check_writes(&mut self, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
        write_check::check_writes(self, tables)
    }

    fn check_privileges(&mut self, schemas: &[&str]) -> Result<Vec<Diagnostic>> {
        for schema in schemas {
            SqliteDialect.render_statement(&Statement::CreateSchema((*schema).to_owned()))?;
        }
        if self.db.is_readonly(SCHEMA).map_err(convert_error)? {
            return Err(Error::setup(
                format!("{} is read-only", self.path.display()),
                "give this user the right to write it",
            ));
        }
        Ok(vec![Diagnostic::ok("the warehouse can be written")])
    }
}
