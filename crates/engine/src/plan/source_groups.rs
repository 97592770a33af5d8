//! What the model knows of a package's several sources: each target's group and time zone.
//!
//! Invariant: a target, its replicas and their other readers have one `SourceGroup`. Lookups do not join groups, since
//! a fact is pointed to the right version whenever that arrives.

use std::collections::{BTreeMap, BTreeSet};

use jiff::tz::TimeZone;
use nightload_core::connector::CapturedTable;
use nightload_core::model::{Equality, SourceGroup};
use petgraph::unionfind::UnionFind;

use super::{Model, Origin, QueryPlan, ScanId, Target};

/// The sources of a package that has several.
#[derive(Debug, Clone, Default)]
pub struct SourceSet {
    /// The names under `[sources]`, even if there is only one.
    pub declared_names: Vec<String>,
    /// The sources that are not being read, because they are down or have a gap.
    pub suspended_names: BTreeSet<String>,
    /// By the source's name, where it is known.
    pub time_zones: BTreeMap<String, TimeZone>,
}

impl SourceSet {
    /// Whether the targets of `group` must wait for a suspended source.
    pub fn is_held(&self, group: &SourceGroup) -> bool {
        group.list_source_names().any(|name| self.suspended_names.contains(name))
    }

    /// `None` unless all of `source_names` have the same known zone.
    pub fn find_common_zone<'n>(&self, source_names: impl IntoIterator<Item = &'n str>) -> Option<&TimeZone> {
        let mut zones = source_names.into_iter().map(|name| self.time_zones.get(name));
        let first_zone = zones.next()??;
        zones.all(|zone| zone == Some(first_zone)).then_some(first_zone)
    }
}

impl Model {
    /// Sets each target's group. A table that several groups read is captured once for each.
    pub fn assign_source_groups(&mut self) {
        let mut components = UnionFind::<usize>::new(self.targets.len());
        for (index, target) in self.targets.iter().enumerate() {
            for replica_index in target.list_replicas() {
                components.union(index, replica_index);
            }
        }
        for (index, link_index) in self.list_cascade_dependencies() {
            components.union(index, link_index);
        }
        let roots = components.into_labeling();
        let mut source_names = vec![Vec::new(); roots.len()];
        for (target, root) in self.targets.iter().zip(&roots) {
            source_names[*root].extend(target.get_input().map(|input| input.table.name.source_name.as_str()));
            let dimensions = target.lookups.iter().map(|lookup| &self.targets[lookup.dimension]);
            let collating_dimensions = dimensions.filter(|dimension| needs_source_to_compare_keys(dimension));
            source_names[*root].extend(collating_dimensions.map(|dimension| dimension.source.source_name.as_str()));
        }
        let groups: Vec<_> = source_names.into_iter().map(SourceGroup::new).collect();
        for (target, root) in self.targets.iter_mut().zip(roots) {
            target.source_group = groups[root].clone();
        }
        self.split_captured_tables();
    }

    fn split_captured_tables(&mut self) {
        let mut indexes = BTreeMap::new();
        let mut has_group = vec![false; self.captured_tables.len()];
        for target in &mut self.targets {
            let Origin::Read(input) = &mut target.origin else { continue };
            let Some(table_index) = &mut input.captured_table_index else { continue };
            let first_index = *table_index;
            let source_group = target.source_group.clone();
            *table_index = *indexes.entry((first_index, source_group.clone())).or_insert_with(|| {
                if std::mem::replace(&mut has_group[first_index], true) {
                    let table = self.captured_tables[first_index].clone();
                    self.captured_tables.push(CapturedTable { source_group, ..table });
                    return self.captured_tables.len() - 1;
                }
                self.captured_tables[first_index].source_group = source_group;
                first_index
            });
        }
    }

    pub fn is_held(&self, target: &Target) -> bool {
        self.sources.is_held(&target.source_group)
    }

    /// The zone of every source that `target` reads; `None` if they differ, or one is not known.
    pub fn find_source_zone(&self, target: &Target) -> Option<&TimeZone> {
        let list_source_names = || self.list_source_readers(target).map(|reader| reader.source.source_name.clone());
        let find_zone =
            || self.sources.find_common_zone(Vec::from_iter(list_source_names()).iter().map(String::as_str));
        self.zone.as_ref().or_else(find_zone)
    }

    /// The zone of the times that the lookups and joins of `target` read.
    pub fn find_time_zone(&self, target: &Target) -> Option<&TimeZone> {
        self.find_source_zone(target).or_else(|| {
            let query = target.get_query()?;
            let replicas = list_time_scans(target, query).into_iter().map(|scan| query.get_scan(scan).replica);
            self.sources.find_common_zone(replicas.map(|index| self.targets[index].source.source_name.as_str()))
        })
    }
}

/// Whether the key of `dimension` has a collation whose weights only its source can supply.
fn needs_source_to_compare_keys(dimension: &Target) -> bool {
    dimension
        .list_key_fields()
        .any(|field| matches!(field.source_column.get_original().equality, Equality::Weighted(_)))
}

/// The scans that have a column for `at`, or for a calendar lookup.
fn list_time_scans(target: &Target, query: &QueryPlan) -> Vec<ScanId> {
    let day_fields = target.lookups.iter().filter(|lookup| lookup.finds_day).map(|lookup| lookup.on[0]);
    let time_fields = target.lookups.iter().filter_map(|lookup| lookup.as_of).chain(day_fields);
    let lookup_reads = time_fields.flat_map(|field_index| &query.get_values()[field_index].reads);
    let join_reads = query.list_joins().filter_map(|join| join.condition.as_of.as_ref());
    lookup_reads.chain(join_reads).map(|reference| reference.scan).collect()
}
