//! The control database: a copy of each package's checkpoint and runs.
//!
//! Invariant: the warehouse is authoritative. An unavailable control database delays no load, and catches up later.

use std::time::{Duration, Instant};

use nightload_core::connector::{Warehouse, WarehouseSettings};
use nightload_core::{Error, Result};

use super::layout::{PACKAGES, RUNS};
use super::records::Checkpoint;
use super::store::{StateStore, execute_in_transaction};
use crate::config::Package;

const RETRY_DELAY: Duration = Duration::from_secs(60);

/// Connects to the control database, if the package has one.
pub fn open_control_database(package: &Package, capture: &str) -> Result<Option<(Box<dyn Warehouse>, StateStore)>> {
    let Some(section) = &package.control else { return Ok(None) };
    let connection_string = package.parse_connection_string(&section.url)?;
    let mut database = package.registry.open_warehouse(&connection_string, &WarehouseSettings::default())?;
    let store = StateStore {
        dialect: database.dialect(),
        schema: database.get_default_schema()?,
        package: package.name.clone(),
        capture: capture.to_owned(),
    };
    Ok(Some((database, store)))
}

#[derive(Default)]
pub struct ControlDatabase {
    connection: Option<(Box<dyn Warehouse>, StateStore)>,
    /// The runs up to this id have been copied in their final form.
    last_final_run_id: i64,
    /// `Checkpoint::redacted_at_run` as it has been copied.
    redacted_at_run: i64,
    failed_at: Option<Instant>,
}

impl ControlDatabase {
    /// Copies `checkpoint` and the new runs from the warehouse. A failure is only logged.
    pub fn synchronize_state(
        &mut self,
        package: &Package,
        warehouse: &mut dyn Warehouse,
        warehouse_store: &StateStore,
        checkpoint: &Checkpoint,
    ) {
        if package.control.is_none() || self.failed_at.is_some_and(|time| time.elapsed() < RETRY_DELAY) {
            return;
        }
        let copied = self
            .ensure_connected(package, warehouse, warehouse_store, checkpoint)
            .and_then(|()| self.copy_state(warehouse, warehouse_store, checkpoint));
        if let Err(error) = copied {
            log::warn!("the control database was not updated, and will catch up later: {}", error.cause);
            self.connection = None;
            self.failed_at = Some(Instant::now());
        }
    }

    fn ensure_connected(
        &mut self,
        package: &Package,
        warehouse: &mut dyn Warehouse,
        warehouse_store: &StateStore,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        if self.connection.is_some() {
            return Ok(());
        }
        let Some((mut database, store)) = open_control_database(package, &warehouse_store.capture)? else {
            return Ok(());
        };
        if store.schema == warehouse_store.schema && database.get_identity()? == warehouse.get_identity()? {
            return Err(Error::setup("it is the warehouse itself", "remove [control]"));
        }
        let existing_tables = database.list_tables()?;
        store.create_tables(&mut *database, &[&PACKAGES, &RUNS], &existing_tables)?;
        let copies = store.read_checkpoints(&mut *database, store.match_capture())?;
        self.last_final_run_id = copies.first().map_or(0, |copy| copy.last_run.min(checkpoint.last_run) - 1);
        self.redacted_at_run = copies.first().map_or(0, |copy| copy.redacted_at_run);
        self.connection = Some((database, store));
        Ok(())
    }

    fn copy_state(
        &mut self,
        warehouse: &mut dyn Warehouse,
        warehouse_store: &StateStore,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        let Some((database, store)) = &mut self.connection else { return Ok(()) };
        let mut statements = Vec::new();
        if self.redacted_at_run != checkpoint.redacted_at_run {
            statements = store.build_error_redaction(&mut **database)?;
        }
        // A restored warehouse has fewer runs than the control database.
        statements.push(store.build_delete(&RUNS, store.match_runs_after(checkpoint.last_run)));
        let copy = Checkpoint { capture: store.capture.clone(), ..checkpoint.clone() };
        statements.extend(store.build_checkpoint_replacement(store.match_capture(), &copy, "")?);
        for run in warehouse_store.read_runs(warehouse, self.last_final_run_id)? {
            statements.extend(store.build_run_replacement(&run)?);
        }
        execute_in_transaction(&mut **database, &statements)?;
        self.last_final_run_id = checkpoint.last_run - 1;
        self.redacted_at_run = checkpoint.redacted_at_run;
        Ok(())
    }
}
