//! SQL Server as a source and as a warehouse.

pub mod client;
pub mod dialect;
mod encode;
pub mod source;
mod type_rules;
pub mod types;
pub mod warehouse;

use nightload_core::connector::Connector;

pub const CONNECTOR: Connector = Connector {
    example: "sqlserver://user@host/database",
    accepts: client::accepts,
    dialect: &dialect::SqlServerDialect,
    source: Some(source::open),
    warehouse: Some(warehouse::open),
    relocate_url: None,
};
