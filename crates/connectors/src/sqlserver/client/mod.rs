//! The connection to SQL Server 2012 and later or Azure SQL, which the source and the warehouse share.
//!
//! Invariant: the driver's asynchronous interface does not leave this module.

mod access_token;
mod bulk;
mod catalog;
mod connection;
mod decode;
mod errors;
mod options;
mod tds;
mod watchdog;

pub use catalog::describe_query;
pub use connection::{
    CAN_VIEW_SERVER_STATE, READ_COMMITTED, SNAPSHOT, SqlServer, VERSION_2016, VERSION_2022, render_encoded_value,
};
pub use options::{ConnectionOptions, accepts, get_setting_separator, parse_options, parse_settings, resolve_key};
pub use tds::{Client, Reply};

pub use super::dialect::{SqlServerDialect, quote_text, render_object_id};
pub use super::types;
