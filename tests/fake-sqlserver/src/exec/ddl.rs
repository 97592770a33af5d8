//! CREATE, ALTER, DROP, TRUNCATE and `sp_rename`, and what CDC and Change Tracking forbid of them.

use super::{Session, Table};
use crate::bind::Binder;
use crate::catalog::Object;
use crate::error::{Error, Result, fail};
use crate::parse::ast::{Alteration, ColumnDefinition, Ddl, Element, IndexKind, Name};
use crate::value::convert::assign;
use crate::value::{Collation, Kind, Value, same_name};
use crate::{cdc, tracking};

impl Session {
    pub(super) fn define(&mut self, ddl: &Ddl) -> Result<()> {
        let whole_database =
            matches!(ddl, Ddl::CreateDatabase { .. } | Ddl::AlterDatabase { .. } | Ddl::DropDatabase(_));
        if whole_database && self.transaction.depth > 0 {
            fail!(226, "This statement is not allowed within a multi-statement transaction.");
        }
        match ddl {
            Ddl::CreateDatabase { name, collation } => {
                let collation = collation.as_deref().map_or(Ok(self.server.collation), Collation::named)?;
                self.server.create_database(name, collation)
            }
            Ddl::AlterDatabase { name, words } => self.alter_database(name, words),
            Ddl::DropDatabase(name) => {
                let id = self.server.database(name)?.id;
                self.server.databases.lock().retain(|database| database.id != id);
                Ok(())
            }
            Ddl::CreateSchema(name) | Ddl::DropSchema(name) => {
                self.define_schema(name, matches!(ddl, Ddl::CreateSchema(_)))
            }
            Ddl::CreateTable(name, elements) => {
                let blank = self.new_object(name)?;
                let table = blank.with(self.extended(&blank, elements)?);
                self.create(&table)
            }
            Ddl::CreateFunction(function) => {
                let database = self.database.clone();
                self.lock(&database, &database.data)?;
                self.edit_catalog(&database.data, |catalog| catalog.functions.push(function.clone().into()))
            }
            Ddl::CreateView { name, columns, is_schema_bound, query } => {
                let blank = self.new_object(name)?;
                let fields = Binder::new(self).subquery(query)?.with_names(&name.name, columns)?.fields;
                self.save(&blank.with(Object {
                    view: Some(query.clone()),
                    is_schema_bound: *is_schema_bound,
                    ..Object::clone(&blank.object).with_fields(&fields)
                }))
            }
            Ddl::SetPermission { state, rights, table, grantee } => {
                rights.iter().try_for_each(|right| self.set_permission(table, *state, right, grantee))
            }
            Ddl::SetOwner(table, owner) => self.set_owner(table, owner.as_deref()),
            Ddl::Drop(names) => names.iter().try_for_each(|name| self.drop_object(name)),
            Ddl::Truncate(name) => self.truncate(name),
            Ddl::AlterTable(name, alteration) => {
                let table = self.table_to_write(name, "ALTER")?;
                self.alter(&table, alteration)
            }
        }
    }

    /// `sp_refreshview`: the view's columns become those that its query gives now.
    pub(super) fn refresh_view(&mut self, name: &str) -> Result<()> {
        let view = self.table_to_write(&Name::parse(name), "ALTER")?;
        let Some(query) = &view.object.view else { fail!(15165, "Could not find object '{name}'.") };
        let fields = Binder::new(self).subquery(query)?.fields;
        let blank = Object { columns: Vec::new(), last_column_id: 0, ..Object::clone(&view.object) };
        self.save(&view.with(blank.with_fields(&fields)))
    }

    fn alter_database(&mut self, name: &str, words: &[String]) -> Result<()> {
        let database = if same_name(name, "CURRENT") { self.database.clone() } else { self.server.database(name)? };
        if !self.allows("ALTER", &[&database.name]) || !self.allows("db_owner", &[]) {
            fail!(5011, "User does not have permission to alter database '{}'.", database.name);
        }
        let words: Vec<_> = words.iter().map(String::as_str).filter(|word| *word != "=").collect();
        let tracked =
            self.catalog(&database, &database.data)?.objects.iter().any(|object| object.tracked_from.is_some());
        let mut settings = database.settings.lock();
        match words[..] {
            ["ALLOW_SNAPSHOT_ISOLATION", value, ..] => settings.snapshot_isolation = value == "ON",
            ["READ_COMMITTED_SNAPSHOT", value, ..] => settings.read_committed_snapshot = value == "ON",
            ["CHANGE_TRACKING", "OFF", ..] if tracked => {
                fail!(22115, "Change tracking is enabled for one or more tables.")
            }
            ["CHANGE_TRACKING", "OFF", ..] => settings.tracking = None,
            ["CHANGE_TRACKING", "ON", ..] if settings.tracking.is_some() => {
                fail!(5088, "Change tracking is already enabled for database '{}'.", database.name)
            }
            ["CHANGE_TRACKING", ..] => {
                let given = words.windows(3).find(|words| words[0] == "CHANGE_RETENTION");
                let (count, unit) = given.map_or(("2", "DAYS"), |words| (words[1], words[2]));
                settings.tracking = Some((count.parse().map_err(|_| Error::syntax(count))?, unit.into()));
            }
            ["CONTAINMENT", value, ..] => settings.is_contained = value == "PARTIAL",
            ["RECOVERY", model, ..] => settings.recovery_model = Some(model.into()),
            ["SINGLE_USER" | "MULTI_USER", ..] => {}
            _ => return Err(Error::not_modelled(format!("ALTER DATABASE SET {}", words.join(" ")))),
        }
        Ok(())
    }

    fn define_schema(&mut self, name: &str, create: bool) -> Result<()> {
        let database = self.database.clone();
        self.lock(&database, &database.data)?;
        let (catalog, id) = (self.whole_catalog()?, self.server.next_id());
        match (create, catalog.schema(name).is_some()) {
            _ if !self.allows("CREATE SCHEMA", &[&database.name]) => {
                fail!(262, "CREATE SCHEMA permission denied in database '{}'.", database.name)
            }
            (true, true) => fail!(2714, "There is already an object named '{name}' in the database."),
            (true, false) => self.edit_catalog(&database.data, |catalog| catalog.schemas.push((id, name.into()))),
            (false, false) => fail!(15151, "Cannot drop the schema '{name}', because it does not exist."),
            _ if catalog.objects.iter().any(|object| same_name(&object.schema, name)) => {
                fail!(3729, "Cannot drop schema '{name}' because it is being referenced by an object.")
            }
            _ => self.edit_catalog(&database.data, |catalog| catalog.schemas.retain(|it| !same_name(&it.1, name))),
        }
    }

    fn is_referenced(&mut self, table: &Table) -> Result<bool> {
        let (catalog, id) = (self.catalog(&table.database, &table.store)?, table.object.id);
        Ok(catalog.references_to(id).any(|(child, _)| child.id != id))
    }

    fn drop_object(&mut self, name: &Name) -> Result<()> {
        let table = self.table_to_write(name, "ALTER").map_err(|error| match error.number {
            208 | 229 => Error::new(
                3701,
                format!("Cannot drop '{name}', because it does not exist or you do not have permission."),
            ),
            _ => error,
        })?;
        if self.is_referenced(&table)? {
            fail!(3726, "Could not drop object '{name}' because it is referenced by a FOREIGN KEY constraint.");
        }
        cdc::forget_table(self, &table)?;
        self.destroy(&table)
    }

    fn truncate(&mut self, name: &Name) -> Result<()> {
        let table = self.table_to_write(name, "ALTER")?;
        if cdc::is_captured(self, &table)? {
            fail!(
                4711,
                "Cannot truncate table '{name}' because it is published for replication or enabled for Change Data Capture."
            );
        }
        if self.is_referenced(&table)? {
            fail!(4712, "Cannot truncate table '{name}' because it is being referenced by a FOREIGN KEY constraint.");
        }
        self.sqlite.run(&format!("DELETE FROM {}", table.sql()))?;
        table.object.columns.iter().filter_map(|column| column.identity.as_ref()).for_each(|it| *it.last.lock() = None);
        tracking::invalidate(self, &table)
    }

    fn alter(&mut self, table: &Table, alteration: &Alteration) -> Result<()> {
        match alteration {
            Alteration::Add(elements) => self.add_elements(table, elements)?,
            Alteration::AlterColumn(definition) => self.alter_column(table, definition)?,
            Alteration::DropColumns(names) => self.drop_columns(table, names)?,
            Alteration::DropNamed(name) => self.drop_named(table, name)?,
            Alteration::Tracking(on) => return tracking::switch(self, table, *on),
            Alteration::Rebuild => {
                self.save(&table.with(Object { switches: table.object.switches + 1, ..Object::clone(&table.object) }))?;
            }
            Alteration::AddColumnstore(index) => {
                self.save(&table.with(Object { columnstore: Some(index.clone()), ..Object::clone(&table.object) }))?;
            }
            // No row is captured. Like any ALTER TABLE, the statement is in the history of the table that it alters.
            Alteration::SwitchTo(other) => {
                let other = self.table_to_write(other, "ALTER")?;
                self.save(&other.with(Object { switches: other.object.switches + 1, ..Object::clone(&other.object) }))?;
                let (from, to) = (table.sql(), other.sql());
                self.sqlite.run(&format!("INSERT INTO {to} SELECT * FROM {from}; DELETE FROM {from}"))?;
            }
        }
        let altered = self.catalog(&table.database, &table.store)?.by_id(table.object.id).cloned();
        match altered.filter(|_| self.statement.to_uppercase().starts_with("ALTER")) {
            Some(altered) => cdc::record_ddl(self, &table.with(altered), self.statement.clone()),
            None => Ok(()),
        }
    }

    fn add_elements(&mut self, table: &Table, elements: &[Element]) -> Result<()> {
        let new = table.with(self.extended(table, elements)?);
        let definitions: Vec<_> =
            elements.iter().filter_map(|it| if let Element::Column(it) = it { Some(it) } else { None }).collect();
        self.rebuild(table, &new, |session, mut row| {
            for (column, definition) in new.object.columns[row.len()..].iter().zip(&definitions) {
                row.push(match () {
                    () if column.ty.kind == Kind::RowVersion => session.next_rowversion(table),
                    () if column.nullable && !definition.with_values => Value::Null,
                    () if column.default.is_some() || column.identity.is_some() => session.default_value(column)?,
                    () => fail!(
                        4901,
                        "ALTER TABLE only allows columns to be added that can contain nulls or have a DEFAULT."
                    ),
                });
            }
            Ok(row)
        })
    }

    fn alter_column(&mut self, table: &Table, definition: &ColumnDefinition) -> Result<()> {
        let mut object = Object::clone(&table.object);
        let (at, to) = (object.position(&definition.name)?, self.column_type(table, definition)?);
        let column = &mut object.columns[at];
        let (id, from) = (column.id, column.ty);
        // Saying nothing makes the column nullable.
        (column.ty, column.nullable) = (to, definition.nullable.unwrap_or(true));
        let varying = matches!(from.kind, Kind::VarChar | Kind::NVarChar | Kind::VarBinary);
        let only_longer = from == to
            || varying
                && to == crate::value::Type { length: to.length, ..from }
                && !to.is_max()
                && to.length > from.length;
        let mut indexes = table.object.indexes.iter().filter(|index| index.columns.contains(&id));
        if indexes.any(|index| !only_longer || index.kind == IndexKind::PrimaryKey && column.nullable) {
            return Err(depended_on(&definition.name));
        }
        self.rebuild(table, &table.with(object), |_, mut row| {
            row[at] = assign(&row[at], from, to)?;
            Ok(row)
        })
    }

    fn drop_columns(&mut self, table: &Table, names: &[String]) -> Result<()> {
        let (mut object, ids) = (Object::clone(&table.object), table.object.column_ids(names)?);
        for column in object.columns.iter().filter(|column| ids.contains(&column.id)) {
            let indexed = object.indexes.iter().flat_map(|index| index.columns.iter().chain(&index.included));
            let pointing = object.foreign_keys.iter().flat_map(|key| &key.columns).map(|pair| &pair.0);
            if column.default.is_some() || indexed.chain(pointing).any(|&id| id == column.id) {
                return Err(depended_on(&column.name));
            }
        }
        object.columns.retain(|column| !ids.contains(&column.id));
        self.rebuild(table, &table.with(object), |_, row| {
            Ok(row
                .into_iter()
                .zip(&table.object.columns)
                .filter(|(_, it)| !ids.contains(&it.id))
                .map(|(value, _)| value)
                .collect())
        })
    }

    fn drop_named(&mut self, table: &Table, name: &str) -> Result<()> {
        let mut object = Object::clone(&table.object);
        if !object.has_constraint(name) && !object.indexes.iter().any(|index| same_name(&index.name, name)) {
            fail!(3728, "'{name}' is not a constraint or an index.");
        }
        let is_key = object.primary_key().is_some_and(|key| same_name(&key.name, name));
        if is_key && (object.tracked_from.is_some() || cdc::is_captured(self, table)? || self.is_referenced(table)?) {
            fail!(
                3735,
                "The primary key '{name}' cannot be dropped while changes are captured or tracked, or it is referenced."
            );
        }
        object.indexes.retain(|index| !same_name(&index.name, name));
        object.foreign_keys.retain(|key| !same_name(&key.name, name));
        object.checks.retain(|check| !same_name(&check.0, name));
        object
            .columns
            .iter_mut()
            .for_each(|column| drop(column.default.take_if(|default| same_name(&default.0, name))));
        self.rebuild(table, &table.with(object), |_, row| Ok(row))
    }

    pub(super) fn rename(&mut self, old: &str, new: &str, kind: Option<&str>) -> Result<()> {
        let (old, kind) = (Name::parse(old), kind.unwrap_or("OBJECT").to_uppercase());
        // A column or an index is named one part further down.
        let owner = Name::from_parts(old.database.iter().chain(&old.schema).cloned().collect());
        let table = self.table_to_write(if kind == "OBJECT" { &old } else { &owner }, "ALTER")?;
        let mut object = Object::clone(&table.object);
        match kind.as_str() {
            "OBJECT" => {
                self.check_name_is_free(&table, new)?;
                object.name = new.into();
            }
            "COLUMN" if cdc::is_captured(self, &table)? => {
                fail!(4928, "Cannot alter column '{}' because it is 'REPLICATED'.", old.name)
            }
            "COLUMN" if object.position(new).is_ok() => {
                fail!(15335, "The new name '{new}' is already in use as a COLUMN name.")
            }
            "COLUMN" => object.columns[table.object.position(&old.name)?].name = new.into(),
            "INDEX" => match object.indexes.iter_mut().find(|index| same_name(&index.name, &old.name)) {
                Some(index) => index.name = new.into(),
                None => {
                    fail!(15248, "Either the parameter @objname is ambiguous or the claimed @objtype (INDEX) is wrong.")
                }
            },
            other => return Err(Error::not_modelled(format!("renaming a {other}"))),
        }
        self.save(&table.with(object))
    }
}

fn depended_on(column: &str) -> Error {
    Error::new(5074, format!("An index or a constraint is dependent on column '{column}'."))
}
