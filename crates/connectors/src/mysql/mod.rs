//! MySQL and MariaDB as a source.

mod binlog;
mod charset;
pub mod client;
mod dialect;
mod source;
mod temporal;
mod types;

use nightload_core::connector::Connector;

pub const CONNECTOR: Connector = Connector {
    example: "mysql://user@host/database",
    accepts: client::accepts,
    dialect: &dialect::MysqlDialect,
    source: Some(source::open),
    warehouse: None,
    relocate_url: None,
};
