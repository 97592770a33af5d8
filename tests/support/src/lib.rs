//! Temporary database servers, a fault-injecting proxy and a test runner, for nightload's tests and benchmarks.
//!
//! Invariant: every server that this crate starts listens on loopback only, and ends with the process that started it.

#![allow(clippy::unwrap_used, clippy::new_without_default)]

pub mod browser;
pub mod clickhouse;
pub mod harness;
pub mod mysql;
pub mod postgres;
pub mod proxy;
mod python;
pub mod requirements;
pub mod sqlserver;

use std::net::TcpListener;

pub use harness::{Shared, skip_test};
#[doc(hidden)]
pub use inventory;
pub use test_support_macros::test;

pub fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
