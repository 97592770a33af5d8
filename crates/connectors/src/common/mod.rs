//! Logic that several warehouses share. It sends no SQL itself.

#[cfg(any(feature = "postgres", feature = "sqlite", feature = "sqlserver"))]
pub mod attachment;
#[cfg(any(feature = "clickhouse", feature = "mysql", feature = "postgres", feature = "sqlserver"))]
pub mod instance;
#[cfg(any(feature = "postgres", feature = "sqlserver"))]
pub mod row_counts;
#[cfg(any(feature = "postgres", feature = "sqlserver"))]
pub mod temporary_tables;

/// How long DDL waits for a lock, and so how long new readers can queue behind it. It exceeds PostgreSQL's default
/// `deadlock_timeout`, after which an autovacuum that holds the lock is cancelled.
#[cfg(any(feature = "postgres", feature = "sqlserver"))]
pub const DDL_LOCK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);
