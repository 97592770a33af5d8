//! Implements `ChangeLog`: streams from the slot while the loader is close to the log's end, and otherwise reads the
//! backlog from a copy of the slot.
//!
//! Invariant: reading releases no log. Only `acknowledge_position` does.

use nightload_core::connector::{
    CaptureHealth, CaptureStatus, CapturedTable, ChangeLog, ChangeSink, FormerColumn, FormerRange, Source,
};
use nightload_core::model::{Column, Position, Type, Watermark, WireFormat};
use nightload_core::{Error, Result};

use super::decode::Decoder;
use super::former_columns::{DiscardingSink, TableVersions};
use super::generated::GeneratedColumnSink;
use super::partitions::PartitionCatalog;
use super::position::{CopyBase, PostgresPosition};
use super::state::PostgresSource;
use super::stream::Stream;
use super::{failover, fingerprint, generated, publication, slot, stream};
use crate::postgres::client::Postgres;

impl ChangeLog for PostgresSource {
    fn inspect_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<Vec<CaptureStatus>> {
        fingerprint::inspect_capture(&mut self.postgres, &self.settings.capture, captured_tables)
    }

    fn get_start_position(&mut self, _captured_tables: &[CapturedTable]) -> Result<Position> {
        let slot = slot::require_slot(&mut self.postgres, &self.settings.capture)?;
        let position = PostgresPosition {
            system: slot.system,
            lsn: slot.confirmed,
            since: slot.confirmed,
            ..PostgresPosition::default()
        };
        let server_start = Some(self.postgres.get_start_time()?);
        Position::new(position.get_upper_bound(), &CopyBase { position, server_start })
    }

    fn get_end_position(&mut self, _captured_tables: &[CapturedTable], complete: bool) -> Result<Watermark> {
        let time = self.get_current_time()?;
        if complete {
            // Our own commit flushes the asynchronous ones before it.
            self.postgres
                .execute("SELECT pg_logical_emit_message(true, 'nightload', '') WHERE NOT pg_is_in_recovery()")?;
        }
        let columns = [slot::CURRENT_LSN, stream::IS_NOT_SYNCHRONOUS_STANDBY, failover::HAS_SYNCHRONIZED_STANDBYS];
        let row = self.postgres.query_row(&format!("SELECT {}", columns.join(", ")))?;
        let lsn = row.parse(0)?;
        // Any other caller only measures the lag.
        if row.is_true(2) && (complete || self.settings.following) {
            failover::wait_for_standbys(&mut self.postgres, &self.settings.capture, lsn)?;
        }
        self.may_stream = self.settings.following && row.is_true(1);
        self.stream.take_if(|_| !self.may_stream);
        Ok(Watermark { position: PostgresPosition { lsn, ..PostgresPosition::default() }.to_position()?, time })
    }

    fn pin_position(&mut self) -> Result<()> {
        if self.pinned_copy.is_none() && slot::find_slot(&mut self.postgres, &self.settings.capture)?.is_some() {
            self.pinned_copy = Some(slot::retry_while_busy(|| self.copy_slot())?);
        }
        Ok(())
    }

    fn check_health(&mut self, _captured_tables: &[CapturedTable], from: &Position) -> Result<CaptureHealth> {
        let pinned_copy = self.pinned_copy.as_ref().map(|copy| copy.confirmed);
        slot::check_health(&mut self.postgres, &self.settings.capture, pinned_copy, &from.state()?)
    }

    fn read_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &Position,
        to: &Position,
        sink: &mut dyn ChangeSink,
    ) -> Result<Position> {
        let start: PostgresPosition = from.state()?;
        let end: PostgresPosition = to.state()?;
        if end.get_upper_bound() <= start.lsn {
            return start.to_position();
        }
        if captured_tables.is_empty() && end.snapshot.is_some() {
            return PostgresPosition { snapshot: end.snapshot, ..start }.to_position();
        }
        if !captured_tables.iter().flat_map(|captured_table| &captured_table.columns).any(|column| column.computed) {
            return self.decode_changes(captured_tables, &start, &end, sink, None);
        }
        let mut evaluation_connection =
            self.evaluation_connection.take().map_or_else(|| Postgres::connect(&self.connection_string), Ok)?;
        let extended_tables: Vec<_> = captured_tables.iter().map(generated::add_input_columns).collect();
        let mut generator =
            GeneratedColumnSink::new(&mut evaluation_connection, captured_tables, &extended_tables, sink)?;
        let reached = self.decode_changes(&extended_tables, &start, &end, &mut generator, None)?;
        generator.flush()?;
        self.evaluation_connection = Some(evaluation_connection);
        Ok(reached)
    }

    fn prepare_acknowledgement(&mut self, position: &Position) -> Result<()> {
        let Some(copy) = self.consumed_copy.take() else { return Ok(()) };
        let name = self.settings.capture.clone();
        slot::replace_slot(self.get_slice_session()?, &name, &copy, position.state::<PostgresPosition>()?.lsn)
    }

    fn acknowledge_position(&mut self, position: &Position) -> Result<()> {
        let lsn = position.state::<PostgresPosition>()?.lsn;
        if let Some(stream) = &mut self.stream {
            return stream.acknowledge_lsn(lsn);
        }
        slot::advance_slot(&mut self.postgres, &self.settings.capture, lsn)?;
        if failover::lacks_failover_flag(&mut self.postgres, &self.settings.capture)?
            && let Some(mut connection) = self.connect_replication()
        {
            failover::set_failover_flag(&mut connection, &self.settings.capture)?;
        }
        Ok(())
    }

    fn find_former_range(
        &mut self,
        captured_tables: &[CapturedTable],
        columns: &[FormerColumn],
        from: &Position,
    ) -> Result<Option<FormerRange>> {
        self.check_health(captured_tables, from)?;
        let start: PostgresPosition = from.state()?;
        let end: PostgresPosition = self.get_end_position(captured_tables, true)?.position.state()?;
        let mut versions = TableVersions::default();
        if end.lsn > start.lsn {
            self.decode_changes(captured_tables, &start, &end, &mut DiscardingSink, Some(&mut versions))?;
        }
        versions.find_range(&mut self.postgres, columns)
    }

    fn require_not_restored(&mut self, start: &Position) -> Result<()> {
        let CopyBase { server_start, .. } = start.state()?;
        if server_start.is_some() && server_start != Some(self.postgres.get_start_time()?) {
            return Err(Error::gap([], "the source was restarted during the copy, and may have been restored"));
        }
        Ok(())
    }
}

impl PostgresSource {
    /// Streams from the slot itself. `None` if there is no replication connection.
    fn start_stream(&mut self, options: &[(&str, String)], decoder: &mut Decoder<'_>) -> Result<Option<Stream>> {
        let Some(mut connection) = self.connect_replication() else { return Ok(None) };
        let name = &self.settings.capture;
        if failover::lacks_failover_flag(&mut self.postgres, name)? {
            failover::set_failover_flag(&mut connection, name)?;
        }
        let stream = Stream::start_replication(connection, &self.connection_string, name, options)?;
        // The server starts at the slot's position without saying so; while we hold it, that stays put.
        decoder.start_reading(slot::require_slot(&mut self.postgres, name)?.confirmed)?;
        Ok(Some(stream))
    }

    fn decode_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &PostgresPosition,
        to: &PostgresPosition,
        sink: &mut dyn ChangeSink,
        versions: Option<&mut TableVersions>,
    ) -> Result<Position> {
        let name = self.settings.capture.clone();
        let mut options = vec![("proto_version", "1".to_owned()), ("publication_names", name.clone())];
        let is_binary = |column: &Column| column.ty != Type::Other && column.wire_format == WireFormat::Standard;
        let has_binary_columns = |captured_table: &CapturedTable| captured_table.table.columns.iter().all(is_binary);
        if self.postgres.client.get_server_version() >= 140_000
            && !captured_tables.is_empty()
            && captured_tables.iter().all(has_binary_columns)
        {
            options.push(("binary", "true".to_owned()));
        }
        let leaves = publication::map_leaves(&mut self.postgres, captured_tables)?;
        let partitions = PartitionCatalog::new(&self.connection_string, &name);
        let mut decoder = Decoder::new(captured_tables, leaves, partitions, from, to, sink);
        decoder.versions = versions;
        let is_close_behind = self.stream.is_some() || to.lsn.0.saturating_sub(from.lsn.0) < slot::MIN_SLICE_BYTES;
        self.drop_consumed_copy()?;
        let should_stream = self.may_stream && to.snapshot.is_none() && is_close_behind;
        if should_stream && (self.stream.is_some() || slot::require_slot(&mut self.postgres, &name)?.name == name) {
            let stream = match self.stream.take().filter(|stream| stream.can_continue(from.lsn, &options)) {
                Some(stream) => Some(stream),
                None => self.start_stream(&options, &mut decoder)?,
            };
            if let Some(mut stream) = stream {
                stream.read_changes(&mut decoder)?;
                self.stream = Some(stream);
                return decoder.get_position();
            }
        }
        self.stream = None;
        self.read_backlog(&options, &mut decoder)?;
        decoder.get_position()
    }
}
