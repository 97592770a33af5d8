//! ClickHouse as a warehouse.

pub mod client;
pub mod dialect;
mod overflow_guard;
mod type_rules;
pub mod warehouse;

use nightload_core::connector::Connector;

pub const CONNECTOR: Connector = Connector {
    example: "clickhouse://user@host/database",
    accepts: client::accepts,
    dialect: &dialect::ClickHouseDialect,
    source: None,
    warehouse: Some(warehouse::open),
    relocate_url: None,
};
