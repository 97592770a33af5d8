//! Reads the log from a temporary copy of the slot, in slices or as a stream.
//!
//! Invariant: the copy is dropped with its connection, however this process ends. Slices are faster, but the server
//! writes each to a temporary file, so they are used only where that file's size is bounded or there is no stream.

use std::time::{Duration, Instant};

use nightload_core::{Error, Result};

use super::decode::Decoder;
use super::slices::SliceLimits;
use super::state::{PostgresSource, SlotCopy};
use super::stream::Stream;
use super::{slices, slot};
use crate::postgres::client::Postgres;

const REPLICATION_RETRY_DELAY: Duration = Duration::from_secs(300);

impl PostgresSource {
    /// `None` behind a pooler that does not relay replication connections, and when `max_wal_senders` is exhausted.
    pub(super) fn connect_replication(&mut self) -> Option<Postgres> {
        if self.replication_failed_at.is_some_and(|time| time.elapsed() < REPLICATION_RETRY_DELAY) {
            return None;
        }
        match Stream::connect(&self.connection_string) {
            Ok(connection) => Some(connection),
            Err(error) => {
                log::info!("reading the log without a replication connection: {}", error.cause);
                self.replication_failed_at = Some(Instant::now());
                None
            }
        }
    }

    /// The session for copies that are read in slices. Behind a pooler it is not the main one: see
    /// `create_temporary_copy`.
    pub(super) fn get_slice_session(&mut self) -> Result<&mut Postgres> {
        if self.postgres.is_pooled && self.pooled_session.is_none() {
            self.pooled_session = Some(Postgres::connect(&self.connection_string)?);
        }
        Ok(self.pooled_session.as_mut().unwrap_or(&mut self.postgres))
    }

    pub(super) fn copy_slot(&mut self) -> Result<SlotCopy> {
        let is_bounded = slices::has_bounded_size(&mut self.postgres, &self.settings.capture)?;
        let replication = if is_bounded { None } else { self.connect_replication() };
        self.copy_slot_on(replication)
    }

    fn copy_slot_on(&mut self, mut replication: Option<Postgres>) -> Result<SlotCopy> {
        let original = self.settings.capture.clone();
        let session = match &mut replication {
            Some(connection) => connection,
            None => self.get_slice_session()?,
        };
        let (name, confirmed) = slot::create_temporary_copy(session, &original)?;
        Ok(SlotCopy { name, confirmed, replication })
    }

    pub(super) fn drop_consumed_copy(&mut self) -> Result<()> {
        let Some(copy) = self.consumed_copy.take() else { return Ok(()) };
        slot::drop_temporary_copy(self.get_slice_session()?, &copy)
    }

    pub(super) fn read_backlog(&mut self, options: &[(&str, String)], decoder: &mut Decoder<'_>) -> Result<()> {
        let is_beside_loader = self.pinned_copy.is_some();
        let start = decoder.get_reached_lsn();
        let copy = match self.pinned_copy.take() {
            Some(copy) => copy,
            None => self.copy_slot()?,
        };
        decoder.start_reading(copy.confirmed)?;
        self.read_copy(copy, options, decoder, SliceLimits::Enforced)?;

        if !decoder.is_finished {
            self.drop_consumed_copy()?;
            let replication = self.connect_replication();
            let copy = self.copy_slot_on(replication)?;
            if is_beside_loader && copy.confirmed > start {
                return Err(Error::transient("a loader advanced the replication slot while it was being read"));
            }
            if decoder.get_reached_lsn() == start {
                decoder.start_reading(copy.confirmed)?;
            } else {
                decoder.restart_reading(copy.confirmed)?;
            }
            self.read_copy(copy, options, decoder, SliceLimits::Ignored)?;
        }
        if is_beside_loader { self.drop_consumed_copy() } else { Ok(()) }
    }

    fn read_copy(
        &mut self,
        copy: SlotCopy,
        options: &[(&str, String)],
        decoder: &mut Decoder<'_>,
        limits: SliceLimits,
    ) -> Result<()> {
        if let Some(connection) = copy.replication {
            return Stream::start_replication(connection, &self.connection_string, &copy.name, options)?
                .read_changes(decoder);
        }
        slices::read_slices(self.get_slice_session()?, &copy.name, options, decoder, limits)?;
        self.consumed_copy = Some(copy.name);
        Ok(())
    }
}
