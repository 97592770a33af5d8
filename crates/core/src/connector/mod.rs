//! The traits that a database implements to be a source or a warehouse.

mod connection;
mod connection_string;
mod registry;
mod savepoint;
mod source;
mod transaction;
mod warehouse;

pub use connection::*;
pub use connection_string::*;
pub use registry::*;
pub use savepoint::*;
pub use source::*;
pub use transaction::*;
pub use warehouse::*;
