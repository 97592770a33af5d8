//! What the caller asks of a load.

use std::time::Duration;

use nightload_core::model::DateTimeValue;

/// When passes run.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Schedule {
    /// One pass.
    #[default]
    Once,
    /// Continuously, until cancelled.
    Follow,
    /// At a fixed interval, until cancelled.
    Every(Duration),
}

#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    pub schedule: Schedule,
    /// Stop before the first source commit after this time.
    pub until: Option<DateTimeValue>,
    /// The tables to snapshot; an empty list means all. It is cleared once their snapshot is published.
    pub reload: Option<Vec<String>>,
    /// Whether the tables in `reload` are emptied first.
    pub replace: bool,
}
