//! The commands other than `run` and `reload`.

pub mod admin;
pub mod check;
pub mod coverage;
pub mod dbt_sources;
pub mod explain;
pub mod hook_validation;
pub mod init;
mod load_size;
pub mod pending;
pub mod repair;
mod table_usage;
mod trial;
pub mod verify;
mod write_check;
