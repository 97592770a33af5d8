//! The connection and settings that a SQL Server source keeps between calls.
//!
//! Invariant: capture metadata is never cached here, since cleanup can change it at any time.

use std::time::Instant;

use nightload_core::connector::{ConnectionString, SourceSettings};

use super::table_reader::TableReader;
use crate::sqlserver::client::SqlServer;

pub struct SqlServerSource {
    pub reader: TableReader,
    pub connection_string: ConnectionString,
    pub settings: SourceSettings,
    /// When the loaded position was last recorded in the source.
    pub acknowledged_at: Option<Instant>,
}

impl SqlServerSource {
    pub fn server(&mut self) -> &mut SqlServer {
        &mut self.reader.server
    }
}
