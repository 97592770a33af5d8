//! The binary log, from the wire up: `stream` reads events, `transactions` keeps those that were committed, and
//! `table_map`, `rows` and `statement` decode them.
//!
//! Invariant: the driver only frames events. It decodes some values wrongly, so no value passes through its decoder.

mod cursor;
mod fields;
pub mod gtid;
mod json;
mod numbers;
pub mod rows;
pub mod statement;
pub mod stream;
pub mod table_map;
mod tokens;
pub mod transactions;

#[cfg(test)]
mod fuzz_tests;

/// The type codes of events. Those from 160 on are MariaDB's.
pub mod event_type {
    pub const QUERY: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ROTATE: u8 = 4;
    pub const INTVAR: u8 = 5;
    pub const RAND: u8 = 13;
    pub const USER_VAR: u8 = 14;
    pub const FORMAT_DESCRIPTION: u8 = 15;
    pub const XID: u8 = 16;
    pub const TABLE_MAP: u8 = 19;
    pub const WRITE_ROWS_V1: u8 = 23;
    pub const UPDATE_ROWS_V1: u8 = 24;
    pub const DELETE_ROWS_V1: u8 = 25;
    pub const HEARTBEAT: u8 = 27;
    pub const IGNORABLE: u8 = 28;
    pub const ROWS_QUERY: u8 = 29;
    pub const WRITE_ROWS: u8 = 30;
    pub const UPDATE_ROWS: u8 = 31;
    pub const DELETE_ROWS: u8 = 32;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const PREVIOUS_GTIDS: u8 = 35;
    pub const TRANSACTION_CONTEXT: u8 = 36;
    pub const VIEW_CHANGE: u8 = 37;
    pub const XA_PREPARE: u8 = 38;
    pub const PARTIAL_UPDATE_ROWS: u8 = 39;
    pub const TRANSACTION_PAYLOAD: u8 = 40;
    pub const TAGGED_GTID: u8 = 42;
    pub const ANNOTATE_ROWS: u8 = 160;
    pub const BINLOG_CHECKPOINT: u8 = 161;
    pub const MARIADB_GTID: u8 = 162;
    pub const GTID_LIST: u8 = 163;
    pub const START_ENCRYPTION: u8 = 164;
    pub const COMPRESSED_QUERY: u8 = 165;
    pub const COMPRESSED_WRITE_ROWS_V1: u8 = 166;
    pub const COMPRESSED_UPDATE_ROWS_V1: u8 = 167;
    pub const COMPRESSED_DELETE_ROWS_V1: u8 = 168;

    /// Whether an event of this type can be skipped, since it changes no row by itself.
    pub fn is_informational(event_type: u8) -> bool {
        matches!(
            event_type,
            STOP | ROTATE
                | INTVAR
                | RAND
                | USER_VAR
                | FORMAT_DESCRIPTION
                | HEARTBEAT
                | IGNORABLE
                | ROWS_QUERY
                | PREVIOUS_GTIDS
                | TRANSACTION_CONTEXT
                | VIEW_CHANGE
                | ANNOTATE_ROWS
                | BINLOG_CHECKPOINT
                | GTID_LIST
                | START_ENCRYPTION
        )
    }
}
