//! The types and traits that the engine and the connectors share. It does no database I/O.

pub mod cancellation;
pub mod connector;
pub mod error;
pub mod model;
pub mod sql;
mod table_name;
pub mod threads;

pub use error::{Error, ErrorKind, Result};
