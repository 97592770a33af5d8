//! ClickHouse's HTTP interface: connections, the RowBinary format, and types.

pub mod codec;
mod connection;
mod errors;
mod options;
pub mod types;
mod watchdog;

pub use connection::HttpClient;
pub use errors::{is_access_denied, is_dropped_table, is_unknown_table};
pub use options::{ConnectOptions, accepts};
