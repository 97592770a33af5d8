//! Inspects, creates and drops a package's change table and triggers.
//!
//! Invariant: a table that was without its triggers gets a new generation, which the engine sees as a gap.

use std::collections::{HashMap, HashSet};

use nightload_core::Result;
use nightload_core::connector::{CaptureFingerprint, CaptureStatus, CapturedTable};
use nightload_core::model::{Column, Type, Value};
use nightload_core::sql::Dialect;

use super::change_table::Names;
use super::setup_script::SetupScript;
use super::triggers;
use crate::sqlite::client::{Sqlite, SqliteDialect, convert_error};

/// Which columns a version of a table's triggers logs, in order.
pub struct Layout {
    pub id: i64,
    /// The name that the table has now; empty if another table has taken it.
    pub table: String,
    /// The name that the table had at the last setup.
    stored_table: String,
    /// New whenever the table went without triggers.
    generation: String,
    pub columns: Vec<String>,
}

/// A package's objects as they are now.
pub struct CaptureObjects {
    /// Oldest first.
    pub layouts: Vec<Layout>,
    /// Names and definitions, by name prefix.
    triggers: HashMap<String, Vec<(String, String)>>,
    /// The name prefixes of triggers that were dropped and created again, as by a migration that rebuilds a table.
    recreated: HashSet<String>,
    /// The name prefixes of triggers whose table has a newer trigger of the application's.
    overtaken: HashSet<String>,
    /// For each table, the index of its newest layout.
    newest_layouts: HashMap<String, usize>,
    /// The name that each table with triggers has now, by the triggers' name prefix.
    trigger_tables: HashMap<String, String>,
    schema_version: String,
}

impl CaptureObjects {
    pub fn read(sqlite: &Sqlite, names: &Names) -> Result<Self> {
        let schema_version = read_schema_version(sqlite)?;
        let prefix_length = names.trigger_prefix("").len();
        let mut triggers = HashMap::<_, Vec<_>>::new();
        let own_triggers_query =
            "SELECT name, sql, substr(name, 1, ?2), rowid < (SELECT rowid FROM sqlite_schema WHERE name = ?3), tbl_name
                    FROM sqlite_schema WHERE type = 'trigger' AND name GLOB ?1 || '_*' ORDER BY name";
        let mut recreated = HashSet::new();
        let mut trigger_tables = HashMap::new();
        for row in sqlite.query(own_triggers_query, (&names.capture, prefix_length as i64, &names.seal))? {
            let prefix = row.get_text(2).to_owned();
            if !row.is_true(3) {
                recreated.insert(prefix.clone());
            }
            trigger_tables.insert(prefix.clone(), row.get_text(4).to_owned());
            triggers.entry(prefix).or_default().push((row.get_text(0).to_owned(), row.get_text(1).to_owned()));
        }
        let mut layouts = read_layouts(sqlite, names)?;
        follow_renamed_tables(&mut layouts, names, &trigger_tables);
        let overtaken = find_overtaken_triggers(sqlite, prefix_length)?;
        let newest_layouts = layouts.iter().enumerate().map(|(index, layout)| (layout.table.clone(), index)).collect();
        Ok(Self { layouts, triggers, recreated, overtaken, newest_layouts, trigger_tables, schema_version })
    }

    pub fn inspect_capture(
        &self,
        sqlite: &Sqlite,
        names: &Names,
        captured_table: &CapturedTable,
    ) -> Result<CaptureStatus> {
        let Some(layout) = self.find_newest_layout(captured_table) else { return Ok(CaptureStatus::Off) };
        let expected = triggers::build_triggers(sqlite, names, captured_table, layout.id)?;
        // A renamed table takes its triggers along, under their old names.
        let prefix = names.trigger_prefix(&layout.stored_table);
        let found = self.triggers.get(&prefix).map_or(&[][..], Vec::as_slice);
        let is_on_table = self.trigger_tables.get(&prefix) == Some(&layout.table);
        if self.recreated.contains(&prefix) || found.len() != expected.len() || !is_on_table {
            return Ok(CaptureStatus::Off);
        }
        let fingerprint = CaptureFingerprint {
            unbroken: vec![("it was without its triggers for a while".to_owned(), layout.generation.clone())],
            attached: vec![layout.id.to_string()],
            storage: Some(self.schema_version.clone()),
            ..CaptureFingerprint::default()
        };
        let expected_sql = expected.iter().map(|trigger| &trigger.sql);
        let is_current = !self.overtaken.contains(&prefix) && found.iter().map(|(_, sql)| sql).eq(expected_sql);
        Ok(if is_current { CaptureStatus::On(fingerprint) } else { CaptureStatus::Outdated(fingerprint) })
    }

    /// Where each of the captured table's columns is among those that `layout` logged.
    pub fn map_columns(&self, layout: &Layout, captured_table: &CapturedTable) -> Vec<Option<usize>> {
        // A logged column cannot be dropped. Unless a later layout has fewer columns, a missing name was therefore
        // renamed.
        let is_newest = self.find_newest_layout(captured_table).is_some_and(|newest| newest.id == layout.id);
        let mut later = self.layouts.iter().filter(|later| later.table == layout.table && later.id > layout.id);
        let has_all = is_newest || later.all(|later| later.columns.len() >= layout.columns.len());
        let is_gone = |name: &String| has_all && captured_table.table.columns.iter().all(|column| column.name != *name);
        let find_logged_index = |(index, column): (usize, &Column)| {
            let by_name = layout.columns.iter().position(|name| *name == column.name);
            by_name.or(layout.columns.get(index).is_some_and(is_gone).then_some(index))
        };
        captured_table.columns.iter().enumerate().map(find_logged_index).collect()
    }

    fn find_newest_layout(&self, captured_table: &CapturedTable) -> Option<&Layout> {
        self.newest_layouts.get(&captured_table.table.name.name).map(|index| &self.layouts[*index])
    }

    /// Statements that bring the objects in line with `captured_tables`, to be run in one transaction.
    pub fn plan_setup(&self, sqlite: &Sqlite, names: &Names, captured_tables: &[CapturedTable]) -> Result<SetupScript> {
        let mut drops = self.triggers.clone();
        let mut layout_inserts = Vec::new();
        let mut script = SetupScript::default();
        let mut id = self.layouts.last().map_or(0, |layout| layout.id);
        for captured_table in captured_tables {
            let generation =
                match (self.inspect_capture(sqlite, names, captured_table)?, self.find_newest_layout(captured_table)) {
                    (CaptureStatus::On(_), _) => {
                        drops.remove(&names.trigger_prefix(&captured_table.table.name.name));
                        continue;
                    }
                    (CaptureStatus::Outdated(_), Some(layout)) => quote_text(&layout.generation)?,
                    _ => "hex(randomblob(8))".to_owned(),
                };
            id += 1;
            let columns =
                serde_json::to_string(&captured_table.columns.iter().map(|column| &column.name).collect::<Vec<_>>())?;
            let table = quote_text(&captured_table.table.name.name)?;
            let columns = quote_text(&columns)?;
            layout_inserts
                .push(format!("INSERT INTO {} VALUES ({id}, {table}, {generation}, {columns})", names.layouts));
            script.triggers.extend(triggers::build_triggers(sqlite, names, captured_table, id)?);
        }
        script.before_triggers.extend(drops.into_values().flatten().map(|(name, _)| format!("DROP TRIGGER {name}")));
        for layout in self.layouts.iter().filter(|layout| layout.table != layout.stored_table) {
            let table = quote_text(&layout.table)?;
            script
                .before_triggers
                .push(format!("UPDATE {} SET name = {table} WHERE id = {}", names.layouts, layout.id));
        }
        if !layout_inserts.is_empty() {
            script.before_triggers.extend(self.plan_tables(sqlite, names, captured_tables)?);
            script.before_triggers.extend(layout_inserts);
            script.after_triggers =
                vec![format!("DROP VIEW IF EXISTS {}", names.seal), format!("CREATE VIEW {} AS SELECT 1", names.seal)];
        }
        Ok(script)
    }

    fn plan_tables(&self, sqlite: &Sqlite, names: &Names, captured_tables: &[CapturedTable]) -> Result<Vec<String>> {
        let Names { changes, suspects, layouts, .. } = names;
        let mut script = Vec::new();
        if self.layouts.is_empty() {
            script.extend([changes, suspects, layouts].map(|table| format!("DROP TABLE IF EXISTS {table}")));
            script.extend([
                format!("CREATE TABLE {layouts} (id INTEGER PRIMARY KEY, name TEXT, generation TEXT, columns TEXT)"),
                format!("CREATE TABLE {suspects} (layout INTEGER, v0)"),
                format!("CREATE INDEX {suspects}_key ON {suspects} (layout, v0)"),
                format!("CREATE TABLE {changes} (id INTEGER PRIMARY KEY, layout INTEGER, op INTEGER, at INTEGER, v0)"),
                // A position is a row of this table, and the newest row is never removed, so numbers are not reused.
                format!("INSERT INTO {changes} (layout, op, at) VALUES (0, 0, random())"),
            ]);
        }
        let change_width = captured_tables.iter().map(|table| table.columns.len()).max();
        // A table with no key also needs a column for the rowid.
        let count_key_columns = |table: &CapturedTable| table.list_identity().len() + usize::from(table.key.is_empty());
        let conflict_width = captured_tables.iter().map(count_key_columns).max();
        for (table, required_count) in [(changes, change_width), (suspects, conflict_width)] {
            let existing_count = if self.layouts.is_empty() { 1 } else { count_value_columns(sqlite, table)? };
            for index in existing_count..required_count.unwrap_or(0) {
                script.push(format!("ALTER TABLE {table} ADD v{index}"));
            }
        }
        Ok(script)
    }

    pub fn drop_objects(&self, sqlite: &Sqlite, names: &Names) -> Result<Vec<String>> {
        let mut objects: Vec<_> = self.triggers.values().flatten().map(|(name, _)| format!("trigger {name}")).collect();
        for table in [&names.changes, &names.suspects, &names.layouts] {
            if sqlite.has_table(table)? {
                objects.push(format!("table {table}"));
            }
        }
        let seal = sqlite.query("SELECT name FROM sqlite_schema WHERE name = ?1", [&names.seal])?;
        objects.extend(seal.iter().map(|row| format!("view {}", row.get_text(0))));
        let drops: Vec<_> = objects.iter().map(|object| format!("DROP {object}")).collect();
        SetupScript { before_triggers: drops, ..SetupScript::default() }.execute(sqlite, &[])?;
        Ok(objects)
    }
}

/// Changes with every DDL statement, and with a restore through the backup API.
pub fn read_schema_version(sqlite: &Sqlite) -> Result<String> {
    let version: i64 = sqlite.db.query_row("PRAGMA schema_version", (), |row| row.get(0)).map_err(convert_error)?;
    Ok(version.to_string())
}

/// Gives each layout the name of the table that its triggers are on now.
fn follow_renamed_tables(layouts: &mut [Layout], names: &Names, trigger_tables: &HashMap<String, String>) {
    let captured_names: HashSet<_> = trigger_tables.values().collect();
    for layout in layouts {
        match trigger_tables.get(&names.trigger_prefix(&layout.stored_table)) {
            Some(table) => layout.table.clone_from(table),
            None if captured_names.contains(&layout.table) => layout.table.clear(),
            None => {}
        }
    }
}

fn read_layouts(sqlite: &Sqlite, names: &Names) -> Result<Vec<Layout>> {
    let mut layouts = Vec::new();
    if !sqlite.has_table(&names.layouts)? || !sqlite.has_table(&names.changes)? {
        return Ok(layouts);
    }
    for row in sqlite.query(&format!("SELECT id, name, generation, columns FROM {} ORDER BY id", names.layouts), ())? {
        layouts.push(Layout {
            id: row.parse(0)?,
            table: row.get_text(1).to_owned(),
            stored_table: row.get_text(1).to_owned(),
            generation: row.get_text(2).to_owned(),
            columns: serde_json::from_str(row.get_text(3))?,
        });
    }
    Ok(layouts)
}

/// The newest trigger fires first, and with RAISE it can keep a write and skip the others.
fn find_overtaken_triggers(sqlite: &Sqlite, prefix_length: usize) -> Result<HashSet<String>> {
    let rows = sqlite.query(
        "SELECT name GLOB 'nightload_*', substr(name, 1, ?1), lower(tbl_name) FROM sqlite_schema
         WHERE type = 'trigger' ORDER BY rowid DESC",
        [prefix_length as i64],
    )?;
    let mut tables_with_newer_trigger = HashSet::new();
    let mut overtaken = HashSet::new();
    for row in &rows {
        if !row.is_true(0) {
            tables_with_newer_trigger.insert(row.get_text(2));
        } else if tables_with_newer_trigger.contains(row.get_text(2)) {
            overtaken.insert(row.get_text(1).to_owned());
        }
    }
    Ok(overtaken)
}

fn count_value_columns(sqlite: &Sqlite, table: &str) -> Result<usize> {
    Ok(sqlite.query("SELECT 1 FROM pragma_table_info(?1) WHERE name GLOB 'v*'", [table])?.len())
}

fn quote_text(text: &str) -> Result<String> {
    SqliteDialect.render_literal(Value::Text(text), &Column::new("", Type::TEXT))
}
