//! The command line, the status server and the SSIS import. ARCHITECTURE.md describes the crates below this one.

pub mod cli;
pub mod monitor;
#[cfg(feature = "sqlserver")]
pub mod ssis;
