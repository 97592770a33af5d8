//! Connects a session to the package's sources.
//!
//! Invariant: with several sources, one that does not answer is suspended, and does not fail the session.

use std::collections::BTreeMap;

use nightload_core::Result;
use nightload_core::connector::{Source, Transaction, TransactionMode};
use nightload_core::threads::resume_if_panicked;
use serde::Deserialize;

use super::binding::build_source_capture;
use super::session::WarehouseSession;
use crate::sources::{Member, Outages, SourcePositions, Sources, StoredTable, open_source};

impl WarehouseSession<'_> {
    /// The name of the capture objects in the source `source_name`.
    pub fn get_capture(&self, source_name: &str) -> String {
        build_source_capture(&self.store, self.checkpoint.capture_seeds.get(source_name).map_or("", String::as_str))
    }

    pub fn get_source_positions(&self) -> Result<SourcePositions> {
        SourcePositions::from_stored(self.checkpoint.position.as_ref(), self.package.has_several_sources())
    }

    /// Connects to the sources side by side, except to those in `outages`.
    pub(super) fn open_sources(&self, following: bool, outages: &Outages) -> Result<Sources> {
        let package = self.package;
        if !package.has_several_sources() {
            return open_source(package, "", &self.get_capture(""), following).map(Sources::Single);
        }
        let connect = |name: &str, capture: String| -> Result<Box<dyn Source>> {
            outages
                .get(name)
                .map_or_else(|| open_source(package, name, &capture, following), |outage| Err(outage.clone()))
        };
        let positions = self.get_source_positions()?;
        let members = std::thread::scope(|scope| {
            let captures = package.list_sources().map(|(name, _)| (name, self.get_capture(name)));
            let threads: Vec<_> =
                captures.map(|(name, capture)| (name, scope.spawn(move || connect(name, capture)))).collect();
            let build_member = |(name, thread): (&str, std::thread::ScopedJoinHandle<'_, _>)| {
                let source = resume_if_panicked(thread.join());
                Member::new(name, source, self.list_stored_tables(name), positions.sources.contains_key(name))
            };
            threads.into_iter().map(build_member).collect()
        });
        Sources::merge(members)
    }

    /// A definition that another version has stored in another form is left out, and stored again by the next load.
    fn list_stored_tables(&self, source_name: &str) -> Vec<StoredTable> {
        let mut tables = BTreeMap::<_, StoredTable>::new();
        for stored in self.table_metadata.values() {
            let is_read = stored.source.source_name == source_name && stored.suspended_at.is_none();
            let Some(definition) = stored.source_definition.as_ref().filter(|_| is_read) else { continue };
            if let Ok(table) = StoredTable::deserialize(definition) {
                let table = tables.entry(&stored.source).or_insert(table);
                table.capture_fingerprint =
                    table.capture_fingerprint.take().or_else(|| stored.capture_fingerprint.clone());
            }
        }
        tables.into_values().collect()
    }

    /// Stores what `follow_source_edits` has changed, before anything stores the checkpoint alone.
    pub fn store_source_edits(&mut self, fencing_token: &str) -> Result<()> {
        if !std::mem::take(&mut self.source_edits.is_pending) {
            return Ok(());
        }
        let mut transaction = Transaction::begin(&mut *self.warehouse, TransactionMode::Write)?;
        transaction.execute_statements(&self.store.build_metadata_replacement(&self.table_metadata)?)?;
        transaction.execute_fenced(self.store.build_checkpoint_update(&self.checkpoint, fencing_token)?)?;
        transaction.commit()
    }
}
