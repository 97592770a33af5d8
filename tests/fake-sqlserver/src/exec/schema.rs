//! Builds a table's definition from its parts, and the SQLite table that holds it.

use super::{Session, Table};
use crate::bind::{Binder, Field, join};
use crate::catalog::{Column, ForeignKey, Identity, Index, Object};
use crate::error::{Error, Result, fail};
use crate::parse::ast::{ColumnDefinition, Element, IndexDefinition, IndexKind, Name};
use crate::value::{Kind, Row, Type, same_name};

impl Object {
    pub fn add_column(&mut self, name: &str, ty: Type, nullable: bool) -> &mut Column {
        self.last_column_id += 1;
        self.columns.push(Column::plain(self.last_column_id, name, ty, nullable));
        let last = self.columns.len() - 1;
        &mut self.columns[last]
    }

    /// Takes the columns of a query's result.
    pub fn with_fields(mut self, fields: &[Field]) -> Self {
        for Field { name, value } in fields {
            let ty = if value.ty.kind == Kind::Null { Kind::Int.into() } else { value.ty };
            self.add_column(name, ty, value.nullable).identity =
                value.identity.map(|(seed, step)| Identity::new(seed, step));
        }
        self
    }

    pub fn has_constraint(&self, name: &str) -> bool {
        let keys = self.indexes.iter().filter(|index| index.is_constraint()).map(|index| &index.name);
        let defaults = self.columns.iter().filter_map(|column| Some(&column.default.as_ref()?.0));
        let others = self.foreign_keys.iter().map(|key| &key.name).chain(self.checks.iter().map(|check| &check.0));
        keys.chain(defaults).chain(others).any(|own| same_name(own, name))
    }
}

impl Index {
    pub fn is_constraint(&self) -> bool {
        matches!(self.kind, IndexKind::PrimaryKey | IndexKind::UniqueConstraint)
    }
}

impl Session {
    /// Locks the name's database and returns an object without columns, not yet saved.
    pub fn new_object(&mut self, name: &Name) -> Result<Table> {
        let (database, store) = self.locate(name)?;
        self.lock(&database, &store)?;
        if !name.is_temporary() && !self.allows("CREATE TABLE", &[&database.name]) {
            fail!(262, "CREATE TABLE permission denied in database '{}'.", database.name);
        }
        let catalog = self.catalog(&database, &store)?;
        let Some((_, schema)) = catalog.schema(name.schema()) else {
            fail!(2760, "The specified schema name \"{}\" does not exist.", name.schema())
        };
        if name.name.starts_with("##") {
            return Err(Error::not_modelled("global temporary tables"));
        }
        let (id, created) = (self.server.next_id(), self.server.now());
        let object = Object { id, schema: schema.into(), name: name.name.clone(), created, ..Object::default() };
        let table = Table { database, store, object: object.into() };
        self.check_name_is_free(&table, &name.name)?;
        Ok(table)
    }

    /// Tables, views and constraints of one schema share their names.
    pub(super) fn check_name_is_free(&mut self, table: &Table, name: &str) -> Result<()> {
        let catalog = self.catalog(&table.database, &table.store)?;
        let mut neighbours = catalog.objects.iter().filter(|object| object.schema == table.object.schema);
        if neighbours.any(|object| same_name(&object.name, name) || object.has_constraint(name)) {
            fail!(2714, "There is already an object named '{name}' in the database.");
        }
        Ok(())
    }

    fn constraint_name(&mut self, table: &Table, given: Option<&String>, prefix: &str) -> Result<String> {
        let generated = || format!("{prefix}__{:.8}__{:08X}", table.object.name, self.server.next_id());
        let name = given.cloned().unwrap_or_else(generated);
        self.check_name_is_free(table, &name)?;
        Ok(name)
    }

    pub(super) fn extended(&mut self, table: &Table, elements: &[Element]) -> Result<Object> {
        let mut object = Object::clone(&table.object);
        let key = elements.iter().find_map(|element| match element {
            Element::Index(index) if index.kind == IndexKind::PrimaryKey => Some(&index.columns),
            _ => None,
        });
        for element in elements {
            if let Element::Column(definition) = element {
                let in_key = key.into_iter().flatten().any(|name| same_name(name, &definition.name));
                self.add_defined_column(table, &mut object, definition, in_key)?;
            }
        }
        let fields = Binder::new(self).table_fields(&object, "")?;
        object.columns.iter_mut().zip(fields).for_each(|(column, field)| column.ty = field.value.ty);
        for element in elements {
            match element {
                Element::Column(_) | Element::ForeignKey { .. } => {}
                Element::HistoryTable(name) => object.history_table = Some(self.attach_history_table(&object, name)?),
                Element::Index(definition) => self.add_index(table, &mut object, definition)?,
                Element::Check(name, condition) => {
                    object.checks.push((self.constraint_name(table, name.as_ref(), "CK")?, *condition.clone()));
                }
            }
        }
        // Last, because one may point to this table's own key.
        for element in elements {
            if let Element::ForeignKey { name, columns, parent, keys, cascade } = element {
                let own = same_name(&parent.name, &object.name) && same_name(parent.schema(), &object.schema);
                let parent = if own { object.clone().into() } else { self.table(parent)?.object };
                let primary = parent.primary_key().map(|key| key.columns.clone()).unwrap_or_default();
                let keys = if keys.is_empty() { primary } else { parent.column_ids(keys)? };
                let covers =
                    |index: &Index| index.kind != IndexKind::Plain && index.columns.iter().all(|id| keys.contains(id));
                if keys.len() != columns.len() || !parent.indexes.iter().any(covers) {
                    fail!(
                        1776,
                        "There are no primary or candidate keys in the referenced table '{}' that match.",
                        parent.name
                    );
                }
                let (id, name) = (self.server.next_id(), self.constraint_name(table, name.as_ref(), "FK")?);
                let columns = object.column_ids(columns)?.into_iter().zip(keys).collect();
                object.foreign_keys.push(ForeignKey { id, name, parent: parent.id, columns, cascade: *cascade });
            }
        }
        Ok(object)
    }

    /// A string takes its database's collation, which for a #temp table is tempdb's.
    pub(super) fn column_type(&mut self, table: &Table, definition: &ColumnDefinition) -> Result<Type> {
        let ty = definition.ty.unwrap_or(Kind::Int.into());
        let collation = match &definition.collation {
            Some(_) if !ty.kind.is_string() => fail!(447, "Expression type {ty} is invalid for COLLATE clause."),
            Some(name) => Binder::new(self).collation(name)?,
            None => table.database.collation,
        };
        Ok(ty.collate(collation))
    }

    fn add_defined_column(
        &mut self,
        table: &Table,
        object: &mut Object,
        definition: &ColumnDefinition,
        in_key: bool,
    ) -> Result<()> {
        let (name, ty) = (&definition.name, self.column_type(table, definition)?);
        if object.position(name).is_ok() {
            fail!(2705, "Column names in each table must be unique. Column name '{name}' is specified more than once.");
        }
        if definition.identity.is_some() && object.columns.iter().any(|column| column.identity.is_some()) {
            fail!(2744, "Multiple identity columns specified for table '{}'.", object.name);
        }
        let required = in_key
            || definition.identity.is_some()
            || ty.kind == Kind::RowVersion
            || definition.attributes.period_bound.is_some();
        let column =
            object.add_column(name, ty, definition.computed.is_some() || definition.nullable.unwrap_or(!required));
        column.identity = definition.identity.map(|(seed, step)| Identity::new(seed, step));
        column.computed.clone_from(&definition.computed);
        column.attributes = definition.attributes;
        if let Some(default) = &definition.default {
            column.default =
                Some((self.constraint_name(table, definition.default_name.as_ref(), "DF")?, default.clone()));
        }
        Ok(())
    }

    fn add_index(&mut self, table: &Table, object: &mut Object, definition: &IndexDefinition) -> Result<()> {
        let (kind, primary) = (definition.kind, definition.kind == IndexKind::PrimaryKey);
        for name in &definition.columns {
            match &object.columns[object.position(name)?] {
                column if column.ty.is_max() || column.ty.kind.is_legacy_lob() => {
                    fail!(1919, "Column '{name}' is of a type that is invalid for use as a key column in an index.")
                }
                column if column.computed.is_some() => return Err(Error::not_modelled("indexes on computed columns")),
                column if primary && column.nullable => {
                    fail!(8111, "Cannot define PRIMARY KEY constraint on nullable column.")
                }
                _ => {}
            }
        }
        let has_clustered = object.indexes.iter().any(|index| index.clustered);
        let clustered = definition.clustered.unwrap_or(primary && !has_clustered);
        let name = match (&definition.name, kind) {
            (Some(name), IndexKind::Plain | IndexKind::Unique) => name.clone(),
            (name, _) => self.constraint_name(table, name.as_ref(), if primary { "PK" } else { "UQ" })?,
        };
        match () {
            () if primary && object.primary_key().is_some() => {
                fail!(1779, "Table '{}' already has a primary key.", object.name)
            }
            () if clustered && has_clustered => fail!(1902, "Cannot create more than one clustered index on a table."),
            () if definition.columns.len() > 16 => fail!(1904, "The index '{name}' has more than 16 key columns."),
            () if object.indexes.iter().any(|index| same_name(&index.name, &name)) => {
                fail!(1913, "An index with name '{name}' already exists on table '{}'.", object.name)
            }
            () => {}
        }
        let (columns, included) = (object.column_ids(&definition.columns)?, object.column_ids(&definition.included)?);
        let (id, filter) = (self.server.next_id(), definition.filter.clone());
        object.indexes.push(Index { id, name, kind, clustered, columns, included, filter });
        Ok(())
    }

    /// Returns the id of the history table `name`, which is created with the columns of `current` if it is missing.
    fn attach_history_table(&mut self, current: &Object, name: &Name) -> Result<i64> {
        if !self.server.has_features_of(13) {
            return Err(Error::syntax("SYSTEM_VERSIONING"));
        }
        if let Some(existing) = self.find_table(name)? {
            return Ok(existing.object.id);
        }
        let blank = self.new_object(name)?;
        let mut history = Object::clone(&blank.object);
        for column in &current.columns {
            history.add_column(&column.name, column.ty, column.nullable);
        }
        self.create(&blank.with(history))?;
        Ok(blank.object.id)
    }

    pub fn create(&mut self, table: &Table) -> Result<()> {
        let (object, store) = (&*table.object, &table.store.alias);
        self.sqlite.run(&format!(
            "CREATE TABLE {} ({})",
            table.sql(),
            join(object.columns.iter().map(Column::declaration))
        ))?;
        let own = format!("o{}", object.id);
        for index in &object.indexes {
            let columns = || index.columns.iter().filter_map(|&id| Some(&object.columns[object.position_of(id)?]));
            let plain = join(columns().map(|column| format!("c{}", column.id)));
            self.sqlite.run(&format!("CREATE INDEX {store}.i{} ON {own} ({plain})", index.id))?;
            if index.kind == IndexKind::Plain {
                continue;
            }
            // To SQL Server two NULLs are duplicates. No stored value is infinite, so that can stand for them.
            let keys = join(columns().map(|column| format!("ifnull(c{}, 9e999){}", column.id, column.ty.ordering())));
            let fields = Binder::new(self).table_fields(object, &own)?;
            let filter =
                index.filter.as_ref().map(|filter| Binder::over(self, &[(&object.name, fields)]).predicate(filter));
            let filter = filter.transpose()?.map(|filter| format!(" WHERE {filter}")).unwrap_or_default();
            if filter.contains("call(") {
                return Err(Error::not_modelled("index filters that convert a column"));
            }
            self.sqlite.run(&format!("CREATE UNIQUE INDEX {store}.u{} ON {own} ({keys}){filter}", index.id))?;
        }
        self.save(table)
    }

    /// Gives a table a new definition, passing each row through `convert` and every constraint.
    pub fn rebuild(
        &mut self,
        old: &Table,
        new: &Table,
        mut convert: impl FnMut(&mut Self, Row) -> Result<Row>,
    ) -> Result<()> {
        let rows =
            self.stored_rows(old, "1")?.into_iter().map(|(_, row)| convert(self, row)).collect::<Result<Vec<_>>>()?;
        self.sqlite.run(&format!("DROP TABLE {}", old.sql()))?;
        self.create(new)?;
        self.store(new, rows.iter().map(|row| (None, row))).map_err(|error| match error.number {
            2601 | 2627 => Error { number: 1505, ..error },
            _ => error,
        })?;
        self.check_rows(new, 0)
    }

    pub fn destroy(&mut self, table: &Table) -> Result<()> {
        self.sqlite.run(&format!("DROP TABLE IF EXISTS {}", table.sql()))?;
        self.edit_catalog(&table.store, |catalog| catalog.objects.retain(|object| object.id != table.object.id))
    }

    pub(super) fn drop_temporary_tables_from(&mut self, first_id: i64) -> Result<()> {
        let database = self.server.database("tempdb")?;
        let catalog = self.catalog(&database, &database.data)?;
        for object in catalog.objects.iter().filter(|object| object.id >= first_id) {
            self.destroy(&Table { database: database.clone(), store: database.data.clone(), object: object.clone() })?;
        }
        Ok(())
    }
}
