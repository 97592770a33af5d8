//! One module and one Cargo feature for each database.

#[cfg(feature = "clickhouse")]
pub mod clickhouse;
mod common;
#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "sqlite")]
pub mod sqlite;
#[cfg(feature = "sqlserver")]
pub mod sqlserver;

use nightload_core::connector::Registry;

/// Every connector of this build. The first that accepts a connection string gets it.
pub const REGISTRY: Registry = Registry::new(&[
    #[cfg(feature = "sqlite")]
    sqlite::CONNECTOR,
    #[cfg(feature = "clickhouse")]
    clickhouse::CONNECTOR,
    #[cfg(feature = "mysql")]
    mysql::CONNECTOR,
    #[cfg(feature = "postgres")]
    postgres::CONNECTOR,
    #[cfg(feature = "sqlserver")]
    sqlserver::CONNECTOR,
]);
