//! Follows the sources that the package file has gained, lost or renamed since the last load. `[source]` becoming
//! `[sources.shop]` beside another is a rename too.
//!
//! Invariant: a renamed source keeps its position, its capture and its tables' fingerprints. So a wrong presumption
//! about a name is a gap, and never loads wrong rows.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use nightload_core::Result;
use nightload_core::model::{TableName, name};

use super::binding::build_source_capture;
use super::session::WarehouseSession;
use crate::config::{NamePattern, resolve_source_prefix};
use crate::plan::bind::list_source_names;
use crate::plan::{TableMetadata, list_query_sources};
use crate::sources::SourcePositions;

/// What the session's state has that the warehouse does not have yet.
#[derive(Debug, Clone, Default)]
pub struct SourceEdits {
    /// The checkpoint must be stored together with the table metadata.
    pub is_pending: bool,
    /// The name and the capture seed of each source with a position that has left the file.
    removed_sources: Vec<(String, String)>,
}

/// How well the file's references to a source match the tables that were loaded under an old name: whether the names
/// are equal, how many of those tables have their old target, and how many are read at all.
type MatchScore = (bool, usize, usize);

/// A text in the package file that names or matches a source table.
struct Reference {
    source_name: String,
    pattern: NamePattern,
    /// The `[[table]]` whose `source` it is; `None` in a join or a query.
    config_index: Option<usize>,
}

impl WarehouseSession<'_> {
    /// Changes the checkpoint and the table metadata as if the sources had always had the names in the file.
    pub(super) fn follow_source_edits(&mut self) -> Result<()> {
        let mut old_seeds = self.checkpoint.capture_seeds.clone();
        if old_seeds.is_empty() && (self.is_loaded() || !self.package.has_several_sources()) {
            old_seeds.insert(String::new(), String::new());
        }
        let new_names: Vec<_> = self.package.list_sources().map(|(name, _)| name.to_owned()).collect();
        self.source_edits = SourceEdits::default();
        if new_names.len() == old_seeds.len() && new_names.iter().all(|name| old_seeds.contains_key(name)) {
            return Ok(());
        }

        let successors = self.match_sources(&old_seeds, &new_names);
        let mut old_positions =
            SourcePositions::from_stored(self.checkpoint.position.as_ref(), !old_seeds.contains_key(""))?;
        let mut positions = SourcePositions::default();
        let mut seeds = BTreeMap::new();
        for (old_name, seed) in old_seeds {
            let position = old_positions.sources.remove(&old_name);
            match successors.get(&old_name) {
                Some(new_name) => {
                    positions.sources.extend(position.map(|position| (new_name.clone(), position)));
                    seeds.insert(new_name.clone(), seed);
                }
                None => self.source_edits.removed_sources.extend(position.map(|_| (old_name, seed))),
            }
        }
        for name in new_names {
            let mut seed = name.clone();
            while seeds.values().any(|taken| *taken == seed) {
                seed.push('+');
            }
            seeds.entry(name).or_insert(seed);
        }
        self.rename_stored_sources(&successors, &positions);

        // A package that has only ever had one source stores what it did before there could be several.
        seeds.retain(|name, seed| !name.is_empty() || !seed.is_empty());
        let checkpoint = &mut self.checkpoint;
        checkpoint.capture_seeds = seeds;
        checkpoint.position = positions.to_stored(self.package.has_several_sources())?;
        checkpoint.clock = checkpoint.group_clocks.values().copied().fold(checkpoint.clock, Ord::max);
        self.source_edits.is_pending = true;
        Ok(())
    }

    pub(super) fn warn_of_removed_sources(&self) {
        for (name, seed) in &self.source_edits.removed_sources {
            let capture = build_source_capture(&self.store, seed);
            let source = if name.is_empty() { "the former [source]".to_owned() } else { format!("the source {name}") };
            log::warn!(
                "{source} has left the package, and its tables stay; unless `nightload teardown --source` has removed its \
                 capture, that keeps its log growing: run `nightload teardown --capture {capture}` with a package file for it"
            );
        }
    }

    /// The new name of each old source that the file still has.
    fn match_sources(&self, old_seeds: &BTreeMap<String, String>, new_names: &[String]) -> BTreeMap<String, String> {
        let references = self.list_references();
        let declared_names = self.package.list_declared_sources();
        let mut candidates = Vec::new();
        for (index, new_name) in new_names.iter().enumerate() {
            for old_name in old_seeds.keys() {
                let has_same_name = old_name == new_name || declared_names.get(index) == Some(old_name);
                let (target_count, table_count) = self.count_matches(old_name, new_name, &references);
                let score: MatchScore = (has_same_name, target_count, table_count);
                candidates.extend((score > MatchScore::default()).then_some((score, old_name, new_name)));
            }
        }
        candidates.sort_by_key(|(score, ..)| Reverse(*score));
        let mut successors = BTreeMap::new();
        for (_, old_name, new_name) in candidates {
            if !successors.values().any(|taken| taken == new_name) {
                successors.entry(old_name.clone()).or_insert_with(|| new_name.clone());
            }
        }
        successors
    }

    /// Of the tables loaded from `old_name`, how many `new_name` loads into the same target, and how many it reads.
    fn count_matches(&self, old_name: &str, new_name: &str, references: &[Reference]) -> (usize, usize) {
        let (mut target_count, mut table_count) = (0, 0);
        for (target, stored) in
            self.table_metadata.iter().filter(|(target, stored)| self.reads_source(target, stored, old_name))
        {
            let is_match = |reference: &&Reference| {
                reference.source_name == new_name && reference.pattern.matches_table(&stored.source)
            };
            let has_target = |config_index: usize| {
                let planned =
                    self.package.tables[config_index].get_ref().resolve_target(&stored.source, &self.store.schema);
                planned.is_some_and(|planned| planned.to_string().to_lowercase() == target.to_string().to_lowercase())
            };
            let matches: Vec<_> = references.iter().filter(is_match).collect();
            target_count += usize::from(matches.iter().any(|reference| reference.config_index.is_some_and(has_target)));
            table_count += usize::from(!matches.is_empty());
        }
        (target_count, table_count)
    }

    /// Planning reports the texts that are invalid.
    fn list_references(&self) -> Vec<Reference> {
        let declared_names = self.package.list_declared_sources();
        let parse_reference = |text: &str, config_index| {
            let (source_name, table_text) = resolve_source_prefix(&declared_names, text).ok()?;
            let pattern = NamePattern::from_parts(&name::split_qualified_name(table_text)).ok()?;
            Some(Reference { source_name, pattern, config_index })
        };
        let mut references = Vec::new();
        for (config_index, key, text) in list_source_names(self.package) {
            references.extend(parse_reference(text, (key == "source").then_some(config_index)));
        }
        for (_, tables) in list_query_sources(self.package, self.store.dialect) {
            references.extend(
                tables.iter().flatten().filter_map(|(text, _)| parse_reference(&text.replace('`', "\""), None)),
            );
        }
        references
    }

    /// The `source` of a calendar, a query or one of its blocks names no table of a source.
    fn reads_source(&self, target: &TableName, stored: &TableMetadata, source_name: &str) -> bool {
        let is_query = || {
            let queries = self.package.tables.iter().map(|table| table.get_ref()).filter(|config| config.has_query());
            let mut targets = queries.filter_map(|config| config.resolve_target(target, &self.store.schema));
            targets.any(|planned| planned.to_string().to_lowercase() == target.to_string().to_lowercase())
        };
        stored.source.source_name == source_name
            && stored.source.schema.is_some()
            && !target.name.starts_with("nightload_block_")
            && !(stored.source == *target && is_query())
    }

    fn rename_stored_sources(&mut self, successors: &BTreeMap<String, String>, positions: &SourcePositions) {
        let rename_table = |table: &TableName| {
            table.with_source_name(successors.get(&table.source_name).unwrap_or(&table.source_name))
        };
        for released in &mut self.checkpoint.released_tables {
            released.source = rename_table(&released.source);
        }
        let mut table_metadata = self.table_metadata.clone();
        for (target, stored) in &mut table_metadata {
            for inputs in stored.clear_inputs.values_mut() {
                *inputs =
                    inputs.iter().map(|(table, column_name)| (rename_table(table), column_name.clone())).collect();
            }
            let old_name = stored.source.source_name.clone();
            let new_name = successors.get(&old_name).filter(|_| self.reads_source(target, stored, &old_name));
            let Some(new_name) = new_name.filter(|new_name| **new_name != old_name) else { continue };
            stored.set_source(target, stored.source.with_source_name(new_name));
            // The position of a single source cannot say that some tables are behind it.
            if positions.sources.get(new_name).is_some_and(|position| position.is_lagging(&stored.source_group)) {
                stored.capture_fingerprint = None;
            }
        }
        self.table_metadata = table_metadata;
    }
}
