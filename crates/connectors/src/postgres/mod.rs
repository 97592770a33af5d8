//! PostgreSQL as a source and as a warehouse.

pub mod client;
pub mod dialect;
pub mod source;
mod type_rules;
pub mod types;
pub mod warehouse;

use nightload_core::connector::Connector;

pub const CONNECTOR: Connector = Connector {
    example: "postgres://user@host/database",
    accepts: client::accepts,
    dialect: &dialect::PostgresDialect,
    source: Some(source::open),
    warehouse: Some(warehouse::open),
    relocate_url: None,
};
