//! SQL Server, through the traits and the command line. Tests that need no fault run on a real server too; see
//! `test_support::sqlserver`.

#![allow(clippy::unwrap_used)]

mod capture;
mod capture_job;
mod fixture;
mod logins;
mod nightly_load;
mod scenarios;
mod selftest;
mod setup;
mod source_features;
mod sql;
mod traffic;
mod types;
mod warehouse;
mod warehouse_checks;
