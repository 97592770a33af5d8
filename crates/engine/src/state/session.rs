//! The connections to a package's databases, and the state that its warehouse has stored.
//!
//! Invariant: opening a session writes nothing and takes no lock.

use std::collections::HashSet;

use nightload_core::connector::{Warehouse, WarehouseSettings};
use nightload_core::model::name::resolve_schema_name;
use nightload_core::model::{TableName, name};
use nightload_core::sql::TableKind;
use nightload_core::{Error, Result};

use super::binding::Binding;
use super::layout::{PACKAGES, REJECTS};
use super::quarantine::QuarantineMap;
use super::records::Checkpoint;
use super::source_edits::SourceEdits;
use super::store::{StateStore, TableMetadataMap};
use super::wildcards::expand_wildcards;
use crate::config::Package;
use crate::sources::{Outages, Sources};

/// The names of auxiliary and work tables start with one of these.
const PRIVATE_TABLE_PREFIXES: [&str; 4] =
    ["nightload_mirror_", "nightload_block_", "nightload_work_", "nightload_ahead_"];

pub struct WarehouseSession<'p> {
    pub package: &'p Package,
    pub warehouse: Box<dyn Warehouse>,
    pub store: StateStore,
    /// Every table that the warehouse has.
    pub tables: Vec<TableName>,
    pub checkpoint: Checkpoint,
    pub table_metadata: TableMetadataMap,
    /// Empty until a loader has claimed the package, or `read_quarantine` is called.
    pub quarantine: QuarantineMap,
    pub(super) source_edits: SourceEdits,
}

impl<'p> WarehouseSession<'p> {
    pub fn open(package: &'p Package) -> Result<Self> {
        let mut warehouse = Self::connect(package)?;
        let tables = warehouse.list_tables()?;
        let schema = match &package.warehouse.schema {
            Some(schema) => resolve_schema_name(&name::unquote_identifier(schema), &tables)?,
            None => warehouse.get_default_schema()?,
        };
        let binding = Binding::read(&mut *warehouse, &schema, &package.name)?;
        let store = StateStore {
            dialect: warehouse.dialect(),
            schema,
            package: package.name.clone(),
            capture: binding.capture.clone(),
        };
        let mut session = Self {
            package,
            warehouse,
            store,
            tables,
            checkpoint: Checkpoint::default(),
            table_metadata: TableMetadataMap::new(),
            quarantine: QuarantineMap::new(),
            source_edits: SourceEdits::default(),
        };
        session.read_state()?;
        if let Some(stored) = &session.checkpoint.binding {
            session.store.capture = binding.resolve_capture(stored, &package.name);
        }
        Ok(session)
    }

    /// Opens a connection to the package's warehouse, and reads no state.
    pub fn connect(package: &Package) -> Result<Box<dyn Warehouse>> {
        let section = &package.warehouse;
        let settings = WarehouseSettings {
            package: Some(package.name.clone()),
            schema: section.schema.as_deref().map(name::unquote_identifier),
            cluster: section.cluster.clone(),
        };
        package
            .parse_connection_string(&section.url)
            .and_then(|connection_string| package.registry.open_warehouse(&connection_string, &settings))
            .map_err(|error| error.add_context("warehouse"))
    }

    /// Reads `checkpoint` and `table_metadata` again.
    pub fn read_state(&mut self) -> Result<()> {
        if self.tables.contains(&self.store.get_table_name(&PACKAGES)) {
            self.checkpoint = self.store.read_checkpoint(&mut *self.warehouse)?;
            self.table_metadata = self.store.read_table_metadata(&mut *self.warehouse)?;
        } else {
            self.checkpoint = self.store.build_initial_checkpoint();
        }
        self.follow_source_edits()
    }

    /// The name of the lock that the package's loader holds.
    pub(super) fn build_lock_name(&self) -> String {
        format!("nightload/{}/{}", self.store.schema, self.package.name)
    }

    pub fn read_quarantine(&mut self) -> Result<()> {
        self.quarantine = self.store.read_quarantine(&mut *self.warehouse, &self.checkpoint)?;
        Ok(())
    }

    pub fn is_loaded(&self) -> bool {
        self.checkpoint.loaded_at.is_some()
    }

    /// The binding of the connected server to the capture that this session uses.
    pub(super) fn read_binding(&mut self) -> Result<Binding> {
        let binding = Binding::read(&mut *self.warehouse, &self.store.schema, &self.store.package)?;
        Ok(binding.with_capture(&self.store.capture))
    }

    /// Fails if `binding` is of a physical copy of the warehouse that was loaded. Only an operator can distinguish
    /// that from a failover, and a reload after a failover would lose history, so `on_gap` does not decide it.
    pub(super) fn require_not_copied(&self, binding: &Binding) -> Result<()> {
        let has_capture = self.checkpoint.position.is_some() || !self.is_loaded();
        if has_capture && self.checkpoint.binding.as_ref().is_some_and(|stored| binding.is_physical_copy_of(stored)) {
            return Err(Error::setup(
                "the warehouse was copied or moved: it is on another server than the one that was loaded",
                "if it replaces the original, as after a failover, run `nightload setup --moved`, which loses nothing; \
                 if the original is still loaded, run `nightload reload` to give this copy a capture of its own",
            ));
        }
        Ok(())
    }

    /// Revokes the access to the package's auxiliary and work tables that has been granted since the last run.
    pub(super) fn restrict_internal_tables(&mut self) -> Result<()> {
        let is_private = |table: &TableName| PRIVATE_TABLE_PREFIXES.iter().any(|prefix| table.name.starts_with(prefix));
        // An error can quote a value of a replica, and is then as private as that.
        let has_replicas = self.package.tables.iter().any(|table| table.get_ref().is_computed());
        let rejects_kind = if has_replicas { TableKind::Auxiliary } else { TableKind::State };
        let mut private_tables = vec![(self.store.get_table_name(&REJECTS), rejects_kind)];
        if self.tables.iter().any(is_private) {
            let work_tables = self.store.list_work_tables(&mut *self.warehouse)?;
            let auxiliary_tables = self.table_metadata.values().flat_map(|metadata| &metadata.auxiliary_tables);
            let auxiliary_tables: HashSet<_> = auxiliary_tables.map(|table| &table.name).collect();
            for table in self.tables.iter().filter(|table| is_private(table)) {
                if auxiliary_tables.contains(&table.name) {
                    private_tables.push((table.clone(), TableKind::Auxiliary));
                } else if work_tables.contains(&table.name) {
                    private_tables.push((table.clone(), TableKind::Work));
                }
            }
        }
        self.warehouse.restrict_tables(&private_tables)
    }
}

pub struct Session<'p> {
    pub warehouse_session: WarehouseSession<'p>,
    pub source: Sources,
}

impl<'p> Session<'p> {
    pub fn open(package: &'p Package) -> Result<Self> {
        let warehouse_session = WarehouseSession::open(package)?;
        Self::open_sources(warehouse_session, false, &Outages::new())
    }

    /// Connects to the sources too, except to those in `outages`, and replaces the package with one that has its wildcards expanded.
    pub fn open_sources(
        mut warehouse_session: WarehouseSession<'p>,
        is_following: bool,
        outages: &Outages,
    ) -> Result<Self> {
        let mut source = warehouse_session.open_sources(is_following, outages)?;
        warehouse_session.package = expand_wildcards(warehouse_session.package, &mut source)?;
        Ok(Self { warehouse_session, source })
    }

    /// Reads the checkpoint again, after pinning the log so that a concurrent loader cannot free what follows it.
    ///
    /// With `keeps_view`, the warehouse's rows stay as of that checkpoint too. That read transaction has no guard,
    /// because it lasts as long as the session.
    pub fn pin_checkpoint(&mut self, keeps_view: bool) -> Result<()> {
        if self.warehouse_session.checkpoint.position.is_some() {
            self.source.require_change_log()?.pin_position()?;
        }
        if keeps_view {
            self.warehouse_session.warehouse.begin_read()?;
        }
        self.warehouse_session.read_state()
    }
}
