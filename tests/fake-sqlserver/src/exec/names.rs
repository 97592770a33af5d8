//! Finds databases and tables by name, and checks the login's rights to them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Session;
use crate::catalog::{Catalog, Object};
use crate::error::{Result, fail};
use crate::parse::ast::Name;
use crate::server::{Database, Store};
use crate::value::{Held, same_name};

#[derive(Clone)]
pub struct Table {
    pub database: Arc<Database>,
    pub store: Store,
    pub object: Arc<Object>,
}

impl Table {
    pub fn sql(&self) -> String {
        format!("{}.o{}", self.store.alias, self.object.id)
    }

    /// Another table of the same file, or another version of this one.
    pub fn with(&self, object: impl Into<Arc<Object>>) -> Self {
        Self { object: object.into(), ..self.clone() }
    }
}

impl Session {
    /// Where a name belongs. Reads nothing, so that a writer can lock first.
    pub fn locate(&self, name: &Name) -> Result<(Arc<Database>, Store)> {
        let database = match &name.database {
            _ if name.is_temporary() => self.server.database("tempdb")?,
            Some(other) if !same_name(other, &self.database.name) => {
                if self.server.is_azure() && !same_name(other, "tempdb") {
                    fail!(40515, "Reference to database in '{name}' is not supported in this version of SQL Server.");
                }
                self.server.database(other)?
            }
            _ => self.database.clone(),
        };
        let captured = same_name(name.schema(), "cdc") && database.settings.lock().cdc;
        let store = if captured { database.cdc.clone() } else { database.data.clone() };
        Ok((database, store))
    }

    pub fn catalog_number(&mut self, store: &Store) -> Result<i64> {
        self.sqlite.attach(store)?;
        self.sqlite.value(&format!("PRAGMA {}.user_version", store.alias))?.int()
    }

    pub fn catalog(&mut self, database: &Arc<Database>, store: &Store) -> Result<Arc<Catalog>> {
        if *store == database.data {
            self.prepare_to_read(database)?;
        }
        let number = self.catalog_number(store)?;
        Ok(self.server.catalogs.lock()[number as usize].clone())
    }

    /// Everything in the current database, the schema `cdc` included.
    pub fn whole_catalog(&mut self) -> Result<Catalog> {
        let database = self.database.clone();
        self.whole_catalog_of(&database)
    }

    pub fn whole_catalog_of(&mut self, database: &Arc<Database>) -> Result<Catalog> {
        let mut whole = Catalog::clone(&*self.catalog(database, &database.data)?);
        if database.settings.lock().cdc {
            let captured = self.catalog(database, &database.cdc)?;
            whole.schemas.extend(captured.schemas.clone());
            whole.objects.extend(captured.objects.clone());
        }
        Ok(whole)
    }

    /// Changes the catalog of a file that this session has locked.
    pub fn edit_catalog(&mut self, store: &Store, edit: impl FnOnce(&mut Catalog)) -> Result<()> {
        let number = self.catalog_number(store)?;
        let mut catalogs = self.server.catalogs.lock();
        let mut catalog = Catalog::clone(&catalogs[number as usize]);
        edit(&mut catalog);
        catalogs.push(Arc::new(catalog));
        self.sqlite.run(&format!("PRAGMA {}.user_version = {}", store.alias, catalogs.len() - 1))
    }

    /// Records a new or changed definition.
    pub fn save(&mut self, table: &Table) -> Result<()> {
        self.edit_catalog(&table.store, |catalog| {
            match catalog.objects.iter_mut().find(|it| it.id == table.object.id) {
                Some(object) => *object = table.object.clone(),
                None => catalog.objects.push(table.object.clone()),
            }
        })
    }

    pub fn find_table(&mut self, name: &Name) -> Result<Option<Table>> {
        let (database, store) = self.locate(name)?;
        let object = self.catalog(&database, &store)?.find(name.schema(), &name.name).cloned();
        Ok(object.map(|object| Table { database, store, object }))
    }

    pub fn table(&mut self, name: &Name) -> Result<Table> {
        match self.find_table(name)? {
            Some(table) => Ok(table),
            None => fail!(208, "Invalid object name '{name}'."),
        }
    }

    pub fn table_to_write(&mut self, name: &Name, permission: &str) -> Result<Table> {
        let (database, store) = self.locate(name)?;
        self.lock(&database, &store)?;
        let table = self.table(name)?;
        self.demand(permission, &table)?;
        Ok(table)
    }

    pub fn may(&self, permission: &str, table: &Table) -> bool {
        let object = &table.object;
        table.store.path.is_none()
            || self.allows(permission, &[&object.full_name(), &object.schema, &table.database.name])
                && !self.is_denied(permission, object)
    }

    pub fn demand(&self, permission: &str, table: &Table) -> Result<()> {
        if !self.may(permission, table) {
            let Object { name, schema, .. } = &*table.object;
            let database = &table.database.name;
            fail!(
                229,
                "The {permission} permission was denied on the object '{name}', database '{database}', schema '{schema}'."
            );
        }
        Ok(())
    }

    pub fn check_readable(&self, table: &Table) -> Result<()> {
        self.demand("SELECT", table)?;
        let is_blocked = {
            let settings = table.database.settings.lock();
            settings.has_locked_change_tables && !settings.read_committed_snapshot && !self.options.snapshot
        };
        if is_blocked && table.store == table.database.cdc {
            fail!(1222, "Lock request time out period exceeded.");
        }
        if !self.options.snapshot || table.store.path.is_none() {
            return Ok(());
        }
        let Table { database, object, .. } = table;
        if !database.settings.lock().snapshot_isolation {
            fail!(3952, "Snapshot isolation is not allowed in database '{}'.", database.name);
        }
        let newest = self.server.catalogs.lock()[database.newest_catalog.load(SeqCst) as usize].clone();
        let changed = newest.by_id(object.id).is_none_or(|newest| !Arc::ptr_eq(newest, object));
        if changed && table.store == database.data && self.transaction.depth > 0 && !self.has_locked(&table.store) {
            fail!(
                3961,
                "Snapshot isolation transaction failed because the object has been modified by a DDL statement."
            );
        }
        Ok(())
    }
}
