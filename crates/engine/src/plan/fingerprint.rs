//! Hashes the settings that decide a target's values, so that an edit of the package file is noticed.
//!
//! Invariant: the hashes are stored, and a table whose hash differs is reconciled. So no encoding here may change.

use nightload_core::model::{StableEncode, TableName, Type, name};
use nightload_core::sql::join_list;

use super::{Clause, Lookup, Origin, QueryPlan, ScanId, Target};
use crate::config::Package;

pub struct Fingerprinter<'a> {
    pub target: &'a Target,
    pub package: &'a Package,
    /// The names of all targets.
    pub names: &'a [TableName],
}

impl Fingerprinter<'_> {
    /// The value of `TableMetadata::logic`.
    pub fn hash_logic(&self) -> String {
        let target = self.target;
        let origin = match &target.origin {
            Origin::Read(input) => {
                format!("{} {}", input.capture, input.cursor.as_ref().map(|cursor| &cursor.name).encode_stable())
            }
            Origin::Derived(query) => self.encode_query(query),
            Origin::Calendar(calendar) => {
                let values = join_list(&calendar.added_values, |value| value.sql.clone());
                format!("{} {} {} {values}", calendar.start, calendar.end, calendar.fiscal_start_month)
            }
            Origin::Select(block) => block.fingerprint.clone(),
        };
        let encoding = target.fields.iter().find_map(|field| field.source_column.wire_format.get_encoding_name());
        let encoding = encoding.unwrap_or_default();
        let lookups = join_list(&target.lookups, |lookup| self.encode_lookup(lookup));
        let config = self.package.tables[target.config_index].get_ref();
        let keep = config.keep.as_deref().filter(|_| target.replica.is_none()).encode_stable();
        let is_dated = target.is_dated_replica();
        let zone = self.get_zone_name().encode_stable();
        name::build_short_hash(&format!("{} {origin}{encoding} {lookups} {keep} {is_dated} {zone}", target.deletes))
    }

    /// A value of `TableMetadata::lookups`.
    pub fn hash_lookup(&self, lookup: &Lookup) -> String {
        let inputs = join_list(lookup.on.iter().chain(&lookup.as_of), |index| {
            format!("{}.{}", self.get_join_alias(*index), self.get_source_name(*index))
        });
        let dimension = &self.names[lookup.dimension];
        let zone = self.get_zone_name().filter(|_| lookup.as_of.is_some() || lookup.finds_day).encode_stable();
        name::build_short_hash(&format!("{dimension} {inputs} {} {zone}", lookup.if_null.encode_stable()))
    }

    fn encode_query(&self, query: &QueryPlan) -> String {
        let scans = join_list(query.list_scans(), |(id, scan)| {
            let join_columns = query.find_join(id).into_iter().flat_map(|join| join.condition.list_columns());
            let inputs = join_list(join_columns, |on| format!("{}.{}", on.scan, on.column.get_original().name));
            format!("{} {} {inputs}", scan.alias, self.names[scan.replica])
        });
        let is_normalized =
            |clause| matches!(clause, Clause::Select(index) if self.target.normalized_fields.contains_key(&index));
        let expressions = query.list_expressions().filter(|(clause, _)| !is_normalized(*clause));
        format!("{scans} {}", join_list(expressions, |(_, expression)| expression.sql.clone()))
    }

    fn encode_lookup(&self, lookup: &Lookup) -> String {
        let inputs = join_list(lookup.on.iter().chain(&lookup.as_of), |index| self.get_source_name(*index).to_owned());
        format!("{} {} {inputs} {}", lookup.column.name, self.names[lookup.dimension], lookup.if_null.encode_stable())
    }

    /// The name of the source's time zone, if the package sets one and an `at` column or a calendar lookup needs it.
    /// The inner value is `None` for a zone that has no IANA name.
    fn get_zone_name(&self) -> Option<Option<&str>> {
        let has_local_times = self.target.get_time_columns().any(|column| !matches!(column.ty, Type::Instant(_)));
        let needs_zone = has_local_times || self.target.list_dated_instants().next().is_some();
        let mut source_names =
            [self.target.source.source_name.as_str()].into_iter().chain(self.target.source_group.list_source_names());
        let zone = source_names.find_map(|name| self.package.find_source(name)?.timezone.as_ref());
        zone.filter(|_| needs_zone).map(|zone| zone.0.iana_name())
    }

    fn get_source_name(&self, field_index: usize) -> &str {
        &self.target.fields[field_index].source_column.get_original().name
    }

    /// The alias of the join that a field is a column of; empty for the base table.
    fn get_join_alias(&self, field_index: usize) -> &str {
        let Some(query) = self.target.get_query() else { return "" };
        let read = query.get_values()[field_index].reads.first().filter(|read| read.scan != ScanId::BASE);
        read.map_or("", |read| &query.get_scan(read.scan).alias)
    }
}
