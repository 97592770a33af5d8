//! The position of several sources.
//!
//! Invariant: the field names are those of the stored JSON. A source's tables are all at one position, unless their
//! group has been held back for another source.

use std::collections::{BTreeMap, BTreeSet};

use nightload_core::Result;
use nightload_core::model::{Position, SourceGroup};
use nightload_core::sql::join_list;
use serde::{Deserialize, Serialize};

use crate::config::Package;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SourcePositions {
    /// By the source's name. A source without a log has none.
    pub sources: BTreeMap<String, SourcePosition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourcePosition {
    /// The position of every group that is not lagging.
    pub position: Position,
    /// Oldest first. Positions cannot be compared, so only this order tells which precedes which.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lagging: Vec<LaggingPosition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaggingPosition {
    pub groups: BTreeSet<SourceGroup>,
    pub position: Position,
}

impl SourcePositions {
    pub fn parse(position: &Position) -> Result<Self> {
        position.state()
    }

    /// Reads the checkpoint's position. Unless `is_merged`, that belongs to the source with the empty name.
    pub fn from_stored(position: Option<&Position>, is_merged: bool) -> Result<Self> {
        match position {
            Some(position) if is_merged => Self::parse(position),
            _ => Ok(position.iter().map(|position| (String::new(), Position::clone(position))).collect()),
        }
    }

    /// The inverse of `from_stored`.
    pub fn to_stored(&self, is_merged: bool) -> Result<Option<Position>> {
        if is_merged && !self.sources.is_empty() {
            return self.to_position().map(Some);
        }
        Ok(self.sources.get("").map(|source| source.position.clone()))
    }

    pub fn to_position(&self) -> Result<Position> {
        Position::new(join_list(&self.sources, |(name, source)| format!("{name} {}", source.position.label)), self)
    }
}

impl FromIterator<(String, Position)> for SourcePositions {
    fn from_iter<I: IntoIterator<Item = (String, Position)>>(positions: I) -> Self {
        let build_entry = |(name, position)| (name, SourcePosition { position, lagging: Vec::new() });
        Self { sources: positions.into_iter().map(build_entry).collect() }
    }
}

/// Where a snapshot's publication starts to read the log: at `stored`, except in those of several sources that are
/// not among `logged_sources`. All of their tables were copied, so they start at `copy_start`, as a first load does.
pub fn choose_start_position<'n>(
    package: &Package,
    stored: &Position,
    copy_start: Option<&Position>,
    logged_sources: impl IntoIterator<Item = &'n str>,
) -> Result<Position> {
    let Some(copy_start) = copy_start.filter(|_| package.has_several_sources()) else { return Ok(stored.clone()) };
    let mut copy_starts = SourcePositions::parse(copy_start)?.sources;
    logged_sources.into_iter().for_each(|name| drop(copy_starts.remove(name)));
    let mut starts = SourcePositions::parse(stored)?;
    starts.sources.extend(copy_starts);
    starts.to_position()
}

impl SourcePosition {
    pub fn is_lagging(&self, group: &SourceGroup) -> bool {
        self.lagging.iter().any(|lagging| lagging.groups.contains(group))
    }

    pub(super) fn get_group_position(&self, group: &SourceGroup) -> &Position {
        let lagging = self.lagging.iter().find(|lagging| lagging.groups.contains(group));
        lagging.map_or(&self.position, |lagging| &lagging.position)
    }

    /// The source must keep its log from here on.
    pub fn get_oldest_position(&self) -> &Position {
        self.lagging.first().map_or(&self.position, |lagging| &lagging.position)
    }

    /// Leaves `groups` where they are, while the others go on.
    pub(super) fn hold_groups(&mut self, mut groups: BTreeSet<SourceGroup>) {
        groups.retain(|group| !self.is_lagging(group));
        if !groups.is_empty() {
            self.lagging.push(LaggingPosition { groups, position: self.position.clone() });
        }
    }

    /// Gives the oldest lagging groups that are not held an entry of their own, and returns its index.
    pub(super) fn split_oldest_resumed(&mut self, is_held: impl Fn(&SourceGroup) -> bool) -> Option<usize> {
        let index = self.lagging.iter().position(|lagging| !lagging.groups.iter().all(&is_held))?;
        let entry = &mut self.lagging[index];
        let held_groups: BTreeSet<_> = entry.groups.extract_if(.., |group| is_held(group)).collect();
        if held_groups.is_empty() {
            return Some(index);
        }
        let held = LaggingPosition { groups: held_groups, position: entry.position.clone() };
        self.lagging.insert(index, held);
        Some(index + 1)
    }

    /// The position that follows that of the lagging entry at `index`.
    pub(super) fn get_next_position(&self, index: usize) -> &Position {
        self.lagging.get(index + 1).map_or(&self.position, |next| &next.position)
    }

    /// Records that the lagging entry at `index` has reached the next position.
    pub(super) fn merge_into_next(&mut self, index: usize) {
        let reached = self.lagging.remove(index);
        if let Some(next) = self.lagging.get_mut(index) {
            next.groups.extend(reached.groups);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lagging_groups_catch_up_in_log_order_around_one_that_is_still_held() {
        let build_position = |number: u32| Position::new(number, &number).unwrap();
        let [crm, erp, hr] = ["crm", "erp", "hr"].map(|name| SourceGroup::new([name, "shop"]));
        let mut shop = SourcePosition { position: build_position(1), lagging: Vec::new() };
        shop.hold_groups([crm.clone(), hr.clone()].into());
        shop.position = build_position(2);
        shop.hold_groups([crm.clone(), erp.clone(), hr.clone()].into());
        shop.position = build_position(3);

        let mut ranges = Vec::new();
        while let Some(index) = shop.split_oldest_resumed(|group| *group == hr) {
            let LaggingPosition { groups, position } = shop.lagging[index].clone();
            ranges.push((Vec::from_iter(groups), position, shop.get_next_position(index).clone()));
            shop.merge_into_next(index);
        }
        let expected = [
            (vec![crm.clone()], build_position(1), build_position(2)),
            (vec![crm.clone(), erp], build_position(2), build_position(3)),
        ];
        assert_eq!(ranges, expected);
        assert_eq!([&crm, &hr].map(|group| shop.get_group_position(group).label.as_str()), ["3", "1"]);
        assert_eq!(shop.get_oldest_position().label, "1");
    }
}
