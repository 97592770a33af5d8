//! The connection to MySQL 8.0 and later or MariaDB 10.11 and later, and what it reads outside the binary log.

mod catalog;
mod collations;
mod connection;
mod errors;
mod foreign_keys;
mod options;
mod reader;
mod scan;

pub(super) use catalog::query_by_schema;
pub(super) use connection::open_connection;
pub use connection::{Flavor, Mysql};
pub(super) use errors::convert_error;
pub use options::{ConnectOptions, accepts};
