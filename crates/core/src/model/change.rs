//! Changes in a source's log, and positions in it.

use std::fmt;
use std::ops::AddAssign;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{DateTimeValue, Row};
use crate::{Error, Result};

/// One write to a table. Rows have a cell for each captured column; an old row needs only its key cells.
#[derive(Debug, Clone, Copy)]
pub enum Change<'a> {
    Insert(Row<'a>),
    /// `old` must be given if the key may have changed, even just in spelling.
    Update {
        old: Option<Row<'a>>,
        new: Row<'a>,
    },
    Delete(Row<'a>),
    Truncate,
}

/// A place between two source transactions. Only its source can read or compare it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// As a DBA knows it, such as an LSN.
    pub label: String,
    state: serde_json::Value,
}

impl Position {
    pub fn new(label: impl fmt::Display, state: &impl Serialize) -> Result<Self> {
        Ok(Self { label: label.to_string(), state: serde_json::to_value(state)? })
    }

    pub fn state<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.state)
            .map_err(|_| Error::gap([], format!("the position {} is from another kind of source", self.label)))
    }
}

/// A position, and the time by the source's clock up to which it holds every commit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Watermark {
    pub position: Position,
    pub time: DateTimeValue,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowCounts {
    pub changes_read: u64,
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl RowCounts {
    pub fn count_written(&self) -> u64 {
        self.inserted + self.updated + self.deleted
    }
}

impl AddAssign for RowCounts {
    fn add_assign(&mut self, other: Self) {
        self.changes_read += other.changes_read;
        self.inserted += other.inserted;
        self.updated += other.updated;
        self.deleted += other.deleted;
    }
}
