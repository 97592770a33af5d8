//! SQLite as a source and as a warehouse.

mod affinity;
pub mod client;
mod decimal;
mod decimal_rewrite;
mod decimal_sum;
pub mod dialect;
mod exact_sum;
mod row_hash;
pub mod source;
mod table_definition;
mod type_rules;
mod values;
pub mod warehouse;

use nightload_core::connector::Connector;

pub const CONNECTOR: Connector = Connector {
    example: "sqlite:file.db",
    accepts: |address| address.to_lowercase().starts_with(client::SCHEME),
    dialect: &dialect::SqliteDialect,
    source: Some(source::open),
    warehouse: Some(warehouse::open),
    relocate_url: Some(client::relocate_url),
};
