//! Measures how far the warehouse is behind the source, and serves that over HTTP.
//!
//! Invariant: monitoring loads nothing, and returns in bounded time whatever the backlog.

mod http;
mod lag;
mod lag_history;
mod lineage;
mod metrics;
mod packages;
mod sample;
mod serve;
mod sources;
mod status;
mod timeout;

pub use lag::{Lag, TableLag};
pub use packages::{PackageQuery, PackageSummary};
pub use serve::serve;
pub use status::{State, Status, fetch_status};
pub use timeout::BackgroundQuery;
