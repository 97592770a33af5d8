//! A package's sources, as one `Source`.
//!
//! Several are merged: their tables' names carry the source's name, their positions form one position, and their logs
//! are read side by side in the order of commit times. So later modules read one catalog and one log in any case.
//!
//! Invariant: a suspended source is not contacted. Its tables keep the definitions that the last load stored, and the
//! position of every table that is joined to it stays where it is.

mod change_log;
mod feed;
mod member;
mod merge;
mod merged_source;
mod position;
mod snapshot;
mod stored_table;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use jiff::tz::TimeZone;
use nightload_core::connector::{CaptureHealth, CapturedTable, Snapshot, Source, SourceSettings};
use nightload_core::model::{Position, Table};
use nightload_core::{Error, Result};

pub use self::member::{Member, find_failed_source, select_captured_tables, select_tables};
use self::merged_source::MergedSource;
pub use self::position::{SourcePosition, SourcePositions, choose_start_position};
pub use self::stored_table::StoredTable;
use crate::config::{Package, SourceNameParser};
use crate::masking::apply_masks;

/// Why each suspended source is not being read, by its name.
pub type Outages = BTreeMap<String, Error>;

pub enum Sources {
    Single(Box<dyn Source>),
    Merged(MergedSource),
}

/// Connects to one source of `package`. The names of its tables have no `source_name`.
pub fn open_source(package: &Package, source_name: &str, capture: &str, following: bool) -> Result<Box<dyn Source>> {
    let section = package.find_source(source_name).ok_or_else(|| build_unknown_source_error(source_name))?;
    let settings = SourceSettings {
        name: source_name.to_owned(),
        capture: capture.to_owned(),
        timezone: section.timezone.as_ref().map(|zone| zone.0.clone()),
        retention: section.retention.map(|span| span.0),
        capture_timeout: section.capture_timeout.map(|span| span.0),
        following,
    };
    let connection_string = package.parse_connection_string(&section.url)?;
    apply_masks(package.registry.open_source(&connection_string, settings)?, package, source_name)
}

fn build_unknown_source_error(source_name: &str) -> Error {
    Error::failed(format!("the package has no source named `{source_name}`"))
}

impl Sources {
    /// Fails if none of `members` is available, or a suspended one has never been loaded.
    pub fn merge(members: Vec<Member>) -> Result<Self> {
        MergedSource::new(members).map(Self::Merged)
    }

    /// Calls `action` on one source, whose tables' names have no `source_name`. Fails if it is suspended.
    pub fn call_source<T>(&mut self, name: &str, action: impl FnOnce(&mut dyn Source) -> Result<T>) -> Result<T> {
        match self {
            Self::Single(source) => action(&mut **source),
            Self::Merged(merged) => merged.get_member(name)?.call_source(action),
        }
    }

    /// The sources that are not suspended.
    pub fn list_available_names(&self) -> Vec<String> {
        match self {
            Self::Single(_) => vec![String::new()],
            Self::Merged(merged) => {
                let members = merged.members.iter().filter(|member| member.get_outage().is_none());
                members.map(|member| member.name.clone()).collect()
            }
        }
    }

    pub fn list_outages(&self) -> Outages {
        let Self::Merged(merged) = self else { return Outages::new() };
        merged.members.iter().filter_map(|member| Some((member.name.clone(), member.get_outage()?.clone()))).collect()
    }

    /// Fails with the outage of the first of `source_names` that is suspended.
    pub fn require_available<'n>(&self, source_names: impl IntoIterator<Item = &'n str>) -> Result<()> {
        let mut outages = self.list_outages();
        source_names.into_iter().find_map(|name| outages.remove(name)).map_or(Ok(()), Err)
    }

    pub fn require_all_available(&self) -> Result<()> {
        self.list_outages().into_values().next().map_or(Ok(()), Err)
    }

    /// Suspends the source that has caused `error`. Returns false if there is none, or it is suspended already.
    pub fn suspend_source(&mut self, error: &Error) -> bool {
        let (Self::Merged(merged), Some(name)) = (self, find_failed_source(error)) else { return false };
        merged.get_member(name).is_ok_and(|member| member.suspend(error))
    }

    pub fn get_default_schemas(&mut self) -> Result<BTreeMap<String, String>> {
        match self {
            Self::Single(source) => Ok([(String::new(), source.connection().get_default_schema()?)].into()),
            Self::Merged(merged) => merged
                .members
                .iter_mut()
                .map(|member| Ok((member.name.clone(), member.get_default_schema()?)))
                .collect(),
        }
    }

    pub fn create_name_parser(&mut self, package: &Package) -> Result<SourceNameParser> {
        Ok(SourceNameParser::new(package, self.get_default_schemas()?))
    }

    /// The zones that are known, by the source's name.
    pub fn get_time_zones(&mut self) -> Result<BTreeMap<String, TimeZone>> {
        let mut zones = BTreeMap::new();
        match self {
            Self::Single(source) => zones.extend(source.get_time_zone()?.map(|zone| (String::new(), zone))),
            Self::Merged(merged) => {
                for member in &mut merged.members {
                    zones.extend(member.get_time_zone()?.map(|zone| (member.name.clone(), zone)));
                }
            }
        }
        Ok(zones)
    }

    /// With several sources, what the last `check_health` has found for each.
    pub fn list_source_health(&self) -> Vec<(String, CaptureHealth)> {
        let Self::Merged(merged) = self else { return Vec::new() };
        merged.members.iter().map(|member| (member.name.clone(), member.health.clone())).collect()
    }

    /// Gives the `snapshot` of several sources, whose rows have been copied, one end at which they all are now.
    /// Otherwise a source with exact snapshots would end before the copy, and any other after it.
    ///
    /// `start` precedes the copy. Returns a later position from which to replay the log over the rows, if there is one.
    pub fn align_snapshot(
        &mut self,
        snapshot: &mut Snapshot,
        start: Option<&Position>,
        tables: &[&Table],
        captured_tables: &[CapturedTable],
    ) -> Result<Option<Position>> {
        let (Self::Merged(merged), None) = (self, &snapshot.exact) else { return Ok(None) };
        snapshot.readers.clear();
        let replay_start = start.map(|start| merged.skip_to_snapshots(start)).transpose()?;
        *snapshot = merged.open_final_snapshot(tables, captured_tables)?;
        Ok(replay_start)
    }
}

impl Deref for Sources {
    type Target = dyn Source;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Single(source) => &**source,
            Self::Merged(merged) => merged,
        }
    }
}

impl DerefMut for Sources {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Single(source) => &mut **source,
            Self::Merged(merged) => merged,
        }
    }
}
