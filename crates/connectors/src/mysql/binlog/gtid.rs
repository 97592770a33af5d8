//! Global transaction ids, and sets of them, in the notations of MySQL and of MariaDB.
//!
//! Invariant: a set prints as its server prints it, and its intervals are sorted and never adjacent.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The server that numbered a transaction, and the transaction's tag, which is usually empty.
pub type GtidSource = (Uuid, String);

#[derive(Debug, Clone, PartialEq)]
pub enum Gtid {
    Mysql { source: GtidSource, number: u64 },
    Mariadb { domain: u32, server: u32, sequence: u64 },
}

/// Only one of its two maps has entries.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct GtidSet {
    /// For MySQL, the first and last number of each interval.
    pub intervals: BTreeMap<GtidSource, Vec<(u64, u64)>>,
    /// For MariaDB, the server and the sequence number of each domain's last transaction.
    domains: BTreeMap<u32, (u32, u64)>,
}

impl GtidSet {
    pub fn parse(text: &str) -> Option<Self> {
        let mut set = Self::default();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            match item.split_once(':') {
                Some((uuid, parts)) => set.parse_intervals(uuid.parse().ok()?, parts)?,
                None => {
                    let (domain, rest) = item.split_once('-')?;
                    let (server, sequence) = rest.split_once('-')?;
                    set.domains.insert(domain.parse().ok()?, (server.parse().ok()?, sequence.parse().ok()?));
                }
            }
        }
        (set.intervals.is_empty() || set.domains.is_empty()).then_some(set)
    }

    /// `parts` is a list such as `1-5:7:tag:1-2`, in which a tag applies to the intervals after it.
    fn parse_intervals(&mut self, uuid: Uuid, parts: &str) -> Option<()> {
        let mut source = (uuid, String::new());
        for part in parts.split(':') {
            if part.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') {
                source.1 = part.to_lowercase();
                continue;
            }
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (first.parse::<u64>().ok()?, last.parse::<i64>().ok()?.try_into().ok()?);
            (1..=last).contains(&first).then(|| self.add_interval(&source, first, last))?;
        }
        Some(())
    }

    fn add_interval(&mut self, source: &GtidSource, mut first: u64, mut last: u64) {
        let intervals = self.intervals.entry(source.clone()).or_default();
        let start = intervals.partition_point(|interval| interval.1 + 1 < first);
        let end = intervals.partition_point(|interval| interval.0 <= last + 1);
        for merged in intervals.drain(start..end) {
            (first, last) = (first.min(merged.0), last.max(merged.1));
        }
        intervals.insert(start, (first, last));
    }

    pub fn insert(&mut self, gtid: &Gtid) {
        match gtid {
            Gtid::Mysql { source, number } => self.add_interval(source, *number, *number),
            Gtid::Mariadb { domain, server, sequence } => drop(self.domains.insert(*domain, (*server, *sequence))),
        }
    }

    /// Always false for MariaDB, whose sequence numbers may be out of order unless `gtid_strict_mode` is on.
    pub fn contains(&self, gtid: &Gtid) -> bool {
        matches!(gtid, Gtid::Mysql { source, number } if self.contains_interval(source, *number, *number))
    }

    fn contains_interval(&self, source: &GtidSource, first: u64, last: u64) -> bool {
        let Some(intervals) = self.intervals.get(source) else { return false };
        let index = intervals.partition_point(|interval| interval.1 < last);
        intervals.get(index).is_some_and(|interval| interval.0 <= first)
    }

    pub fn is_superset(&self, other: &Self) -> bool {
        let has_intervals = |(source, intervals): (&GtidSource, &Vec<(u64, u64)>)| {
            intervals.iter().all(|(first, last)| self.contains_interval(source, *first, *last))
        };
        let has_domain = |(domain, (_, sequence)): (&u32, &(u32, u64))| {
            self.domains.get(domain).is_some_and(|(_, own_sequence)| own_sequence >= sequence)
        };
        other.intervals.iter().all(has_intervals) && other.domains.iter().all(has_domain)
    }

    pub fn is_mariadb(&self) -> bool {
        !self.domains.is_empty()
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut previous_uuid = None;
        for ((uuid, tag), intervals) in &self.intervals {
            match previous_uuid.replace(uuid) {
                None => write!(f, "{uuid}")?,
                Some(previous) if previous != uuid => write!(f, ",{uuid}")?,
                Some(_) => {}
            }
            if !tag.is_empty() {
                write!(f, ":{tag}")?;
            }
            for (first, last) in intervals {
                if first == last { write!(f, ":{first}")? } else { write!(f, ":{first}-{last}")? }
            }
        }
        for (index, (domain, (server, sequence))) in self.domains.iter().enumerate() {
            write!(f, "{}{domain}-{server}-{sequence}", if index == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for GtidSet {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a GTID set")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn intervals_merge_and_holes_count() {
        let parse = |parts: &str| GtidSet::parse(&format!("{UUID}:{parts}")).unwrap();
        let mut set = parse("7-9:1-3:5:Tag:1");
        assert_eq!(set.to_string(), format!("{UUID}:1-3:5:7-9:tag:1"));
        assert!(set.is_superset(&parse("2-3:8:tag:1")) && !set.is_superset(&parse("3-5")));
        assert!(!set.is_superset(&parse("other:1")));
        for number in [6, 4] {
            let gtid = Gtid::Mysql { source: (UUID.parse().unwrap(), String::new()), number };
            assert!(!set.contains(&gtid));
            set.insert(&gtid);
            assert!(set.contains(&gtid));
        }
        assert_eq!(set, parse("1-9:tag:1"));
    }

    #[test]
    fn each_notation_is_read_and_nothing_else() {
        assert_eq!(GtidSet::parse("1-2-30,\n0-1-5").unwrap().to_string(), "0-1-5,1-2-30");
        for text in ["bin.000001:4", "0-1", &format!("{UUID}:5-4"), &format!("{UUID}:0"), &format!("{UUID}:1,0-1-5")] {
            assert_eq!(GtidSet::parse(text), None, "{text}");
        }
    }
}
