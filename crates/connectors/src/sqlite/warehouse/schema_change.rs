//! Changes a column's type or replaces a table, so that its views, triggers and indexes survive.

use std::slice::from_ref;

use nightload_core::connector::Connection;
use nightload_core::model::name::is_own_index;
use nightload_core::model::{Column, TableName, Type};
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};
use rusqlite::config::DbConfig;

use crate::common::attachment::{Attachment, explain_unrestorable, require_no_dependents};
use crate::sqlite::client::{Sqlite, SqliteDialect, convert_error};
use crate::sqlite::table_definition::TableDefinition;

/// What a table had before it was dropped in order to be created again.
pub struct Replacement {
    table: TableName,
    attachments: Vec<Attachment>,
    valid_views: Vec<String>,
}

impl Sqlite {
    /// The column keeps its index and its constraints, and no trigger fires.
    pub(super) fn alter_column(&mut self, table: &TableName, column: &Column) -> Result<()> {
        let described = self.describe_tables(from_ref(table))?;
        let mut columns = described.iter().flatten().flat_map(|table| &table.columns).enumerate();
        let Some((column_index, old)) = columns.find(|(_, old)| old.name == column.name) else {
            return Err(Error::failed(format!("the table has no column `{}`", column.name)));
        };
        if old.native != column.native || old.collation != column.collation {
            self.require_not_primary_key(table, column)?;
            let collation = column.collation.as_deref().unwrap_or("BINARY");
            let new_collation = (old.collation != column.collation).then_some(collation);
            let definition = TableDefinition::read(self, table)?
                .replace_type(column_index, &column.native, new_collation)
                .ok_or_else(|| Error::failed(format!("the definition of `{}` cannot be parsed", column.name)))?;
            self.store_definition(table, &definition)?;
            self.convert_values(table, old, column)?;
        }
        if column.nullable && !old.nullable {
            let table_name = SqliteDialect.render_table_name(table);
            let column_name = SqliteDialect.quote_identifier(&column.name);
            let sql = format!("ALTER TABLE {table_name} ALTER COLUMN {column_name} DROP NOT NULL");
            self.db.execute_batch(&sql).map_err(convert_error)?;
        }
        Ok(())
    }

    /// `ALTER TABLE` cannot add a primary key. An alias of the rowid is stored as NULL, as a new column is, so
    /// declaring one afterwards gives each row its rowid: <https://sqlite.org/fileformat2.html#representation_of_sql_tables>.
    pub(super) fn add_identity_column(&mut self, table: &TableName, column: &Column) -> Result<()> {
        let columns = self.query("SELECT name, pk > 0 FROM pragma_table_xinfo(?1)", [&table.name])?;
        if let Some(key_column) = columns.iter().find(|row| row.is_true(1)) {
            return Err(Error::setup(
                format!("`{}` cannot be added, because `{}` is the PRIMARY KEY", column.name, key_column.get_text(0)),
                "rebuild the table with the new column as its INTEGER PRIMARY KEY, and run again",
            ));
        }
        let table_name = SqliteDialect.render_table_name(table);
        // `sqlite_sequence` exists only once a table with AUTOINCREMENT has been created.
        let sql = format!(
            "ALTER TABLE {table_name} ADD {};
             CREATE TABLE nightload_sequence (id INTEGER PRIMARY KEY AUTOINCREMENT); DROP TABLE nightload_sequence",
            SqliteDialect.quote_identifier(&column.name)
        );
        self.db.execute_batch(&sql).map_err(convert_error)?;
        let declaration = format!("{} {} NOT NULL", column.native, SqliteDialect.get_identity_clause());
        let definition = TableDefinition::read(self, table)?
            .replace_type(columns.len(), &declaration, None)
            .ok_or_else(|| Error::failed(format!("the definition of `{}` cannot be parsed", column.name)))?;
        self.store_definition(table, &definition)?;
        let start_sequence = format!(
            "INSERT INTO sqlite_sequence SELECT ?1, coalesce(max({}), 0) FROM {table_name}",
            SqliteDialect.quote_identifier(&column.name)
        );
        self.db.execute(&start_sequence, [&table.name]).map(drop).map_err(convert_error)
    }

    /// The type of such a column decides whether it is the rowid, and so how the table is stored.
    fn require_not_primary_key(&self, table: &TableName, column: &Column) -> Result<()> {
        let query = "SELECT 1 FROM pragma_table_info(?1) WHERE name = ?2 AND pk > 0";
        if self.query(query, (&table.name, &column.name))?.is_empty() {
            return Ok(());
        }
        Err(Error::setup(
            format!("`{}` cannot become {}, because it is part of the PRIMARY KEY", column.name, column.native),
            "rebuild the table with that type in the warehouse, and run again",
        ))
    }

    /// SQLite cannot alter a type, a new column would come last, and dropping the table would run the actions of foreign
    /// keys. Records carry their own types, so the stored statement is edited instead, within the transaction:
    /// <https://sqlite.org/lang_altertable.html#otheralter>.
    fn store_definition(&self, table: &TableName, definition: &str) -> Result<()> {
        let update = "UPDATE sqlite_schema SET sql = ?2 WHERE type = 'table' AND name = ?1 COLLATE NOCASE";
        self.edit_schema(|db| db.execute(update, (&table.name, definition)).map(drop))?;
        // This parses the new statement, and makes each index agree with the new affinity and collation.
        let reindex = format!("REINDEX main.{}", SqliteDialect.render_table_name(table));
        self.db.execute_batch(&reindex).map_err(convert_error)
    }

    /// Stores each value as the loader would store it in `new`.
    fn convert_values(&self, table: &TableName, old: &Column, new: &Column) -> Result<()> {
        let name = SqliteDialect.quote_identifier(&new.name);
        let value = render_converted_value(old, new);
        let update = format!("UPDATE {} SET {name} = {value}", SqliteDialect.render_table_name(table));
        self.db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false).map_err(convert_error)?;
        let updated = self.db.execute_batch(&update);
        self.db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, true).map_err(convert_error)?;
        updated.map_err(convert_error)
    }

    /// Lets `edit` write to `sqlite_schema`, and has every connection read the schema again.
    pub(super) fn edit_schema(&self, edit: impl FnOnce(&rusqlite::Connection) -> rusqlite::Result<()>) -> Result<()> {
        let version: i32 =
            self.db.pragma_query_value(None, "schema_version", |row| row.get(0)).map_err(convert_error)?;
        self.db.execute_batch("PRAGMA writable_schema = ON").map_err(convert_error)?;
        let edited =
            edit(&self.db).and_then(|()| self.db.pragma_update(None, "schema_version", version.wrapping_add(1)));
        self.db.execute_batch("PRAGMA writable_schema = RESET").map_err(convert_error)?;
        edited.map_err(convert_error)
    }

    /// `None` if `table` does not exist.
    pub(super) fn prepare_replacement(&mut self, table: &TableName) -> Result<Option<Replacement>> {
        if !self.db.table_exists(Some("main"), &table.name).map_err(convert_error)? {
            return Ok(None);
        }
        self.require_no_constraints(table).map_err(|error| error.add_context(table))?;
        let rows = self.query(
            "SELECT type || ' ' || name, sql,
                    (SELECT json_group_array(c.name) FROM pragma_index_info(o.name) AS c WHERE c.name IS NOT NULL), name
             FROM sqlite_schema AS o
             WHERE type IN ('index', 'trigger') AND tbl_name = ?1 COLLATE NOCASE AND sql IS NOT NULL ORDER BY rowid",
            [&table.name],
        )?;
        let attachments = rows.iter().filter(|row| !is_own_index(table, row.get_text(3))).map(Attachment::from_record);
        let attachments = attachments.collect::<Result<_>>()?;
        let views = self.query("SELECT name FROM sqlite_schema WHERE type = 'view'", ())?;
        let names = views.iter().map(|row| row.get_text(0).to_owned());
        let valid_views = names.filter(|name| self.compile_view(name).is_ok()).collect();
        Ok(Some(Replacement { table: table.clone(), attachments, valid_views }))
    }

    /// SQLite cannot add a foreign key to a table, and dropping a table runs the actions of those that refer to it.
    fn require_no_constraints(&self, table: &TableName) -> Result<()> {
        let foreign_keys = self.query(
            "SELECT DISTINCT child.name, foreign_key.\"table\"
             FROM sqlite_schema AS child, pragma_foreign_key_list(child.name) AS foreign_key
             WHERE child.type = 'table' AND child.sql LIKE '%REFERENCES%'
               AND (child.name = ?1 COLLATE NOCASE OR foreign_key.\"table\" = ?1 COLLATE NOCASE)",
            [&table.name],
        )?;
        let foreign_keys =
            foreign_keys.iter().map(|row| format!("the foreign key from {} to {}", row.get_text(0), row.get_text(1)));
        let definition = TableDefinition::read(self, table)?;
        let checks = definition.list_checks().into_iter().map(|condition| format!("CHECK {condition}"));
        require_no_dependents(foreign_keys.chain(checks))
    }

    /// Called once the new table exists.
    pub(super) fn finish_replacement(&mut self, replacement: &Replacement) -> Result<()> {
        for table in self.describe_tables(from_ref(&replacement.table))?.iter().flatten() {
            Attachment::restore_all(&replacement.attachments, table, |sql| {
                self.db.execute_batch(sql).map_err(convert_error)
            })?;
        }
        for name in &replacement.valid_views {
            self.compile_view(name).map_err(|error| explain_unrestorable(&format!("view {name}"), error))?;
        }
        Ok(())
    }

    fn compile_view(&self, name: &str) -> Result<()> {
        self.db.prepare(&format!("SELECT * FROM {}", SqliteDialect.quote_identifier(name))).map_err(convert_error)?;
        Ok(())
    }
}

/// SQL for a value of `old`, which the affinity of `new` then converts.
fn render_converted_value(old: &Column, new: &Column) -> String {
    let name = SqliteDialect.quote_identifier(&new.name);
    match (old.ty, new.ty) {
        // A decimal that is stored as text has all the digits of its scale. Without them it would seem to have changed.
        (_, Type::Decimal(Some((_, scale @ 1..)))) if new.native.contains("TEXT") => {
            let padded = format!("printf('%.{scale}f', {name})");
            format!(
                "CASE WHEN typeof({name}) = 'integer' THEN printf('%d.%0{scale}d', {name}, 0)
                      WHEN typeof({name}) = 'real' AND CAST({padded} AS REAL) = +{name} THEN {padded} ELSE {name} END"
            )
        }
        // A REAL column stores whole numbers as integers.
        (Type::Float64, _) => format!("CASE typeof({name}) WHEN 'integer' THEN CAST({name} AS REAL) ELSE {name} END"),
        _ => name,
    }
}
