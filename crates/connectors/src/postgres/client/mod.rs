//! The connection to PostgreSQL 13 to 18, which the source and the warehouse share.
//!
//! Invariant: only `libpq` calls the driver.

mod catalog;
mod connection;
mod database_settings;
mod equality;
mod errors;
pub mod instance;
pub mod libpq;
mod lock_table;
mod pooler;
mod watchdog;

pub use catalog::{PARTITION_TREE, build_leaf_relation, build_oid_relation, describe_query};
pub use connection::{COPY_HEADER, COPY_TRAILER, Postgres, accepts, render_encoded_value};
pub use database_settings::DatabaseSettings;

pub use super::dialect::{PostgresDialect, quote_text};
pub use super::types;
