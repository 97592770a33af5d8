//! Positions in SQL Server's change tables and in Change Tracking.
//!
//! Invariant: positions are stored as JSON, so their field names never change.

use std::fmt;
use std::str::FromStr;

use nightload_core::model::{Cell, DateTimeValue, Position};
use nightload_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// Ten bytes that compare as one big-endian number. It displays as a T-SQL constant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(u128);

impl Lsn {
    pub fn from_cell(cell: Cell<'_>) -> Result<Self> {
        let mut padded = [0; 16];
        match cell {
            Cell::Value(bytes) if bytes.len() == 10 => padded[6..].copy_from_slice(bytes),
            _ => return Err(Error::failed("the server gave a change without an LSN")),
        }
        Ok(Self(u128::from_be_bytes(padded)))
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{:020X}", self.0)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    /// SSIS leaves leading zeros out.
    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim().strip_prefix("0x").or_else(|| text.trim().strip_prefix("0X"));
        let digits =
            digits.filter(|digits| digits.len() <= 20 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        digits.and_then(|digits| u128::from_str_radix(digits, 16).ok()).map(Self).ok_or_else(|| {
            Error::setup(
                format!("`{text}` is not an LSN"),
                "write 0x and up to 20 hex digits, as in 0x0000002A000001F00003",
            )
        })
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SqlServerPosition {
    /// Commits up to and including this one are loaded.
    pub lsn: Option<Lsn>,
    /// Minutes that the server's clock was ahead of UTC there.
    pub offset: i32,
    /// The last loaded version of Change Tracking, and the hour in which it was the current one.
    pub tracked: Option<(i64, DateTimeValue)>,
    /// Every restore starts a new recovery fork, on which LSNs and versions are used again.
    pub fork: Option<String>,
}

impl SqlServerPosition {
    pub fn get_version(&self) -> Option<i64> {
        self.tracked.map(|(version, _)| version)
    }

    pub fn to_position(&self) -> Result<Position> {
        let parts = [self.lsn.map(String::from), self.get_version().map(|version| format!("version {version}"))];
        let label = parts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        Position::new(if label.is_empty() { "none" } else { &label }, self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lsn_parses_with_or_without_leading_zeros() {
        let lsn: Lsn = "0x2a000001f0ffff".parse().unwrap();
        assert_eq!(lsn.next().to_string(), "0x0000002A000001F10000");
        for text in ["", "0x", "2A", "0x+2A", "0x0000002A000001F000030", "0xé"] {
            assert!(text.parse::<Lsn>().is_err(), "{text}");
        }
    }
}
