//! What a database holds. A catalog is immutable, and its SQLite file names the current one by number,
//! so DDL commits, rolls back and is seen by snapshots exactly as rows are.

use std::sync::Arc;

use parking_lot::Mutex;
use sqlparser::ast::{Expr, Query};

use crate::cdc::Instance;
use crate::error::{Result, fail};
use crate::parse::ast::{ColumnAttributes, Columnstore, IndexKind, ScalarFunction};
use crate::value::{Type, same_name};

const BUILT_IN_SCHEMAS: [(i64, &str); 4] = [(1, "dbo"), (2, "guest"), (3, "INFORMATION_SCHEMA"), (4, "sys")];

#[derive(Clone, Default)]
pub struct Catalog {
    pub schemas: Vec<(i64, String)>,
    pub objects: Vec<Arc<Object>>,
    pub functions: Vec<Arc<ScalarFunction>>,
}

impl Catalog {
    pub fn find(&self, schema: &str, name: &str) -> Option<&Arc<Object>> {
        self.objects.iter().find(|object| same_name(&object.schema, schema) && same_name(&object.name, name))
    }

    pub fn by_id(&self, id: i64) -> Option<&Arc<Object>> {
        self.objects.iter().find(|object| object.id == id)
    }

    pub fn all_schemas(&self) -> impl Iterator<Item = (i64, &str)> {
        BUILT_IN_SCHEMAS.into_iter().chain(self.schemas.iter().map(|(id, name)| (*id, name.as_str())))
    }

    pub fn schema(&self, name: &str) -> Option<(i64, &str)> {
        self.all_schemas().find(|schema| same_name(schema.1, name))
    }

    /// Change tables with their capture instances.
    pub fn instances(&self) -> impl Iterator<Item = (&Arc<Object>, &Instance)> {
        self.objects.iter().filter_map(|object| Some((object, object.instance.as_ref()?)))
    }

    pub fn instance(&self, name: &str) -> Option<(&Arc<Object>, &Instance)> {
        self.instances().find(|(_, instance)| same_name(&instance.name, name))
    }

    pub fn is_captured(&self, table: i64) -> bool {
        self.instances().any(|(_, instance)| instance.source == table && !instance.is_incomplete)
    }

    /// The foreign keys that point to a table, with the tables that hold them.
    pub fn references_to(&self, table: i64) -> impl Iterator<Item = (&Arc<Object>, &ForeignKey)> {
        let keys = self.objects.iter().flat_map(|child| child.foreign_keys.iter().map(move |key| (child, key)));
        keys.filter(move |(_, key)| key.parent == table)
    }
}

/// A table or a view. In SQLite a table is `o<id>` and its columns are `c<id>`, so renaming touches no rows.
#[derive(Clone, Default)]
pub struct Object {
    pub id: i64,
    pub schema: String,
    pub name: String,
    pub created: i64,
    pub columns: Vec<Column>,
    pub last_column_id: i64,
    pub indexes: Vec<Index>,
    pub foreign_keys: Vec<ForeignKey>,
    pub checks: Vec<(String, Expr)>,
    pub view: Option<Box<Query>>,
    pub is_schema_bound: bool,
    pub permissions: Vec<Permission>,
    /// The login that owns it, if that is not the schema's owner.
    pub owner: Option<String>,
    /// Set on a change table.
    pub instance: Option<Instance>,
    /// The oldest valid version, while Change Tracking is on.
    pub tracked_from: Option<i64>,
    /// How often rows were switched in or the table was rebuilt. Both give its first partition another id.
    pub switches: i64,
    /// The id of its history table, if it is system-versioned.
    pub history_table: Option<i64>,
    pub columnstore: Option<Columnstore>,
}

impl Object {
    pub fn position(&self, name: &str) -> Result<usize> {
        match self.columns.iter().position(|column| same_name(&column.name, name)) {
            Some(at) => Ok(at),
            None => fail!(207, "Invalid column name '{name}'."),
        }
    }

    pub fn position_of(&self, id: i64) -> Option<usize> {
        self.columns.iter().position(|column| column.id == id)
    }

    pub fn column_ids(&self, names: &[String]) -> Result<Vec<i64>> {
        names.iter().map(|name| Ok(self.columns[self.position(name)?].id)).collect()
    }

    pub fn primary_key(&self) -> Option<&Index> {
        self.indexes.iter().find(|index| index.kind == IndexKind::PrimaryKey)
    }

    pub fn key_positions(&self) -> Vec<usize> {
        self.primary_key().iter().flat_map(|key| &key.columns).filter_map(|&id| self.position_of(id)).collect()
    }

    pub fn full_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }
}

#[derive(Clone)]
pub struct Permission {
    /// `G` for a GRANT, `D` for a DENY.
    pub state: char,
    pub right: String,
    pub grantee: String,
}

#[derive(Clone)]
pub struct Column {
    pub id: i64,
    pub name: String,
    pub ty: Type,
    pub nullable: bool,
    pub identity: Option<Identity>,
    pub default: Option<(String, Expr)>,
    pub computed: Option<Expr>,
    pub attributes: ColumnAttributes,
}

impl Column {
    pub fn plain(id: i64, name: &str, ty: Type, nullable: bool) -> Self {
        let attributes = ColumnAttributes::default();
        Self { id, name: name.into(), ty, nullable, identity: None, default: None, computed: None, attributes }
    }

    /// The column as SQLite declares it: without a type, so that values are kept as given.
    pub fn declaration(&self) -> String {
        format!("c{}{}", self.id, self.ty.ordering())
    }
}

#[derive(Clone)]
pub struct Identity {
    pub seed: i64,
    pub step: i64,
    /// Shared by all versions of the catalog: a rollback does not give numbers back.
    pub last: Arc<Mutex<Option<i64>>>,
}

impl Identity {
    pub fn new(seed: i64, step: i64) -> Self {
        Self { seed, step, last: Arc::default() }
    }

    pub fn next(&self) -> i64 {
        let mut last = self.last.lock();
        let next = last.map_or(self.seed, |last| last.saturating_add(self.step));
        *last.insert(next)
    }

    /// Moves past a value that was inserted explicitly.
    pub fn saw(&self, value: i64) {
        let mut last = self.last.lock();
        if last.map_or(value >= self.seed, |last| value > last) && self.step > 0 {
            *last = Some(value);
        }
    }
}

#[derive(Clone)]
pub struct Index {
    /// Unique in the server; the index is `i<id>` in SQLite.
    pub id: i64,
    pub name: String,
    pub kind: IndexKind,
    pub clustered: bool,
    pub columns: Vec<i64>,
    pub included: Vec<i64>,
    pub filter: Option<Box<Expr>>,
}

#[derive(Clone)]
pub struct ForeignKey {
    pub id: i64,
    pub name: String,
    pub parent: i64,
    /// Each column with the parent's column that it points to.
    pub columns: Vec<(i64, i64)>,
    pub cascade: bool,
}
