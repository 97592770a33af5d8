//! Expands each `[[table]]` whose `source` has a wildcard into one entry for each table that it matches.
//!
//! Invariant: an expanded entry has the span of the entry that it came from, so its errors point to that line.

use std::collections::HashSet;
use std::sync::OnceLock;

use nightload_core::model::{CaptureMethod, Table, TableName, name};
use nightload_core::{Error, Result};
use toml::Spanned;

use super::patterns::{NamePattern, WILDCARD};
use super::{Diagnostics, Package, SourceNameParser, TableConfig};

/// The names that a package's sources have.
pub struct SourceListing {
    pub parser: SourceNameParser,
    /// Their tables and views, without nightload's own.
    pub tables: Vec<TableName>,
}

/// The names that one wildcard matches.
#[derive(Debug, Clone, PartialEq)]
pub struct WildcardMatch {
    config_index: usize,
    pub tables: Vec<TableName>,
    /// `skip` or another `[[table]]` has taken a name out of `tables`.
    has_removed_tables: bool,
}

/// A package without wildcards, and the matches that it was expanded with.
#[derive(Clone)]
pub struct Expansion {
    pub package: Package,
    pub matches: Vec<WildcardMatch>,
}

impl SourceListing {
    /// The table that `text` names. An invalid or ambiguous name is for the planner to report.
    pub fn find_table(&self, text: &str) -> Option<&TableName> {
        self.parser.parse_table(text).and_then(|name| name.find_in(&self.tables)).ok().flatten()
    }
}

impl TableConfig {
    fn has_target_template(&self) -> bool {
        let is_template = self.target.as_ref().is_some_and(|target| target.contains(WILDCARD));
        is_template && (self.source.contains(WILDCARD) || self.is_inherited("target"))
    }

    pub fn parse_skip_patterns(&self) -> Result<Vec<NamePattern>> {
        self.skip.iter().map(|text| NamePattern::parse(text, "schema.table")).collect()
    }

    /// The table that the entry loads from `source`, as the file spells it; `None` if `target` is invalid.
    pub fn resolve_target(&self, source: &TableName, warehouse_schema: &str) -> Option<TableName> {
        let mut table = Self { target: self.target.clone(), ..Self::default() };
        table.substitute_target(source);
        match &table.target {
            Some(text) => TableName::parse(text, warehouse_schema).ok(),
            None => Some(TableName::new(warehouse_schema, &source.name)),
        }
    }

    /// Replaces the wildcard in each part of `target` with that part of `source`.
    fn substitute_target(&mut self, source: &TableName) {
        let Some(template) = &self.target else { return };
        let mut parts = name::split_qualified_name(template);
        let source_parts = [source.name.as_str(), source.schema.as_deref().unwrap_or_default()];
        for (part, source_part) in parts.iter_mut().rev().zip(source_parts) {
            *part = name::format_identifier(&part.replace(WILDCARD, source_part));
        }
        self.target = Some(parts.join("."));
    }
}

impl Package {
    pub fn has_wildcards(&self) -> bool {
        self.tables
            .iter()
            .map(Spanned::get_ref)
            .any(|table| table.source.contains(WILDCARD) || table.has_target_template())
    }

    /// A copy whose wildcards the next session expands again.
    pub fn clone_unexpanded(&self) -> Self {
        Self { expansion: OnceLock::new(), ..self.clone() }
    }

    /// Records the errors in `skip`, which need no catalog.
    pub(super) fn validate_skip(&self, config_index: usize, diagnostics: &Diagnostics) {
        let table = self.tables[config_index].get_ref();
        let result = if table.source.contains(WILDCARD) || table.skip.is_empty() || table.is_inherited("skip") {
            table
                .parse_skip_patterns()
                .and_then(|_| table.skip.iter().try_for_each(|text| self.require_known_prefix(text)))
        } else {
            Err(Error::setup("`skip` has no meaning without a `*` in `source`", "remove it"))
        };
        let located = result.map_err(|error| self.locate_table(config_index).add_location("skip", error));
        diagnostics.collect_error(config_index, located);
    }

    /// One for each wildcard. A `source` that is the exact name of a table is none, even if it contains `*`.
    pub fn match_wildcards(&self, listing: &SourceListing) -> Result<Vec<WildcardMatch>> {
        let tables = || self.tables.iter().map(Spanned::get_ref);
        let named_tables: HashSet<_> = tables().filter_map(|table| listing.find_table(&table.source)).collect();
        let mut matches = Vec::new();
        for (config_index, table) in tables().enumerate() {
            if !table.source.contains(WILDCARD) || listing.find_table(&table.source).is_some() {
                continue;
            }
            let (source_name, pattern) = (listing.parser.parse_table(&table.source))
                .and_then(|name| {
                    Ok((name.source_name, NamePattern::from_parts(&[name.schema.unwrap_or_default(), name.name])?))
                })
                .map_err(|error| self.locate_table(config_index).add_location("source", error))?;
            let skip_patterns = table.parse_skip_patterns()?;
            let is_removed = |name: &TableName| {
                named_tables.contains(name) || skip_patterns.iter().any(|pattern| pattern.matches_table(name))
            };
            let is_matched = |name: &&TableName| name.source_name == source_name && pattern.matches_table(name);
            let matched = listing.tables.iter().filter(is_matched).cloned();
            let (removed, tables): (Vec<_>, Vec<_>) = matched.partition(is_removed);
            matches.push(WildcardMatch { config_index, tables, has_removed_tables: !removed.is_empty() });
        }
        Ok(matches)
    }

    /// `describe_tables` returns the definitions of those names that exist.
    pub fn expand_wildcards(
        &self,
        listing: &SourceListing,
        mut describe_tables: impl FnMut(&[TableName]) -> Result<Vec<Table>>,
    ) -> Result<Expansion> {
        let matches = self.match_wildcards(listing)?;
        let mut tables = Vec::new();
        for (config_index, entry) in self.tables.iter().enumerate() {
            let mut table = entry.get_ref().clone();
            if let Some(matched) = matches.iter().find(|matched| matched.config_index == config_index) {
                let expanded = self.expand_table(matched, describe_tables(&matched.tables)?)?;
                tables.extend(expanded.into_iter().map(|table| Spanned::new(entry.span(), table)));
                continue;
            }
            if table.has_target_template() && table.is_inherited("target") {
                match listing.find_table(&table.source) {
                    Some(source) => table.substitute_target(source),
                    None => table.target = None,
                }
            }
            tables.push(Spanned::new(entry.span(), table));
        }
        if tables.is_empty() {
            return Err(self.locate_table(0).build_error("skip", "`skip` leaves no table to load", "skip fewer"));
        }
        Ok(Expansion { package: Self { tables, ..self.clone_unexpanded() }, matches })
    }

    fn expand_table(&self, matched: &WildcardMatch, mut sources: Vec<Table>) -> Result<Vec<TableConfig>> {
        let template = self.tables[matched.config_index].get_ref();
        let location = self.locate_table(matched.config_index);
        let has_own_name =
            |target: &String| name::split_qualified_name(target).pop().is_some_and(|name| name.contains(WILDCARD));
        if let Some(target) = template.target.as_ref().filter(|target| !has_own_name(target)) {
            let cause = format!("`{target}` would be the target of every table that `{}` matches", template.source);
            return Err(location.build_error(
                "target",
                cause,
                "put a `*` where the table's name goes, as in \"mart.*\"",
            ));
        }
        sources.retain(|source| !source.is_partition && (!source.is_view || template.capture == CaptureMethod::Full));
        if sources.is_empty() && !matched.has_removed_tables {
            let cause = format!("`{}` matches no source table", template.source);
            let remedy = "correct the pattern, or let the login see the tables; views need capture = \"full\"";
            return Err(location.build_error("source", cause, remedy));
        }
        let build_entry = |source: Table| {
            let wildcard = Some(template.source.clone());
            let mut table = TableConfig { source: source.name.to_string(), wildcard, ..template.clone() };
            table.substitute_target(&source.name);
            table
        };
        Ok(sources.into_iter().map(build_entry).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// Returns `source>target` for each table.
    fn expand(tables: &str) -> Result<String> {
        let text = format!("name = 'shop'\nsource.url = 'a'\nwarehouse.url = 'b'\n{tables}");
        let package = Package::parse(text, Path::new("f"), Default::default())?;
        let names = ["app.Orders", "app.tmp_1", "app.report", "app.part", "hr.staff", "hr.a*b"];
        let tables = names.iter().map(|text| TableName::parse(text, "").unwrap()).collect();
        let describe_table = |name: &TableName| Table {
            is_view: name.name == "report",
            is_partition: name.name == "part",
            ..Table::new(name.clone())
        };
        let parser = SourceNameParser::new(&package, [(String::new(), "app".to_owned())].into());
        let listing = SourceListing { parser, tables };
        let expansion = package.expand_wildcards(&listing, |names| Ok(names.iter().map(describe_table).collect()))?;
        let format_table = |table: &TableConfig| format!("{}>{}", table.source, table.target.as_deref().unwrap_or(""));
        Ok(expansion.package.tables.iter().map(Spanned::get_ref).map(format_table).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_wildcard_expands_to_the_tables_that_are_not_skipped_or_named() {
        for (tables, expected) in [
            ("[[table]]\nsource = '*'", "app.Orders> app.tmp_1>"),
            ("[[table]]\nsource = 'APP.*'\nskip = 'tmp_*'\ncapture = 'full'", "app.Orders> app.report>"),
            (
                "[[table]]\nsource = '*.*s*'\ntarget = 'raw_*.stg_*'",
                "app.Orders>raw_app.stg_Orders hr.staff>raw_hr.stg_staff",
            ),
            ("[[table]]\nsource = 'hr.a*b'\ntarget = 'c*'", "hr.a*b>c*"),
            (
                "[defaults]\ntarget = 'mart.*'\n[[table]]\nsource = '*'\n[[table]]\nsource = 'orders'",
                "app.tmp_1>mart.tmp_1 orders>mart.Orders",
            ),
        ] {
            assert_eq!(expand(tables).unwrap(), expected, "{tables}");
        }
    }

    #[test]
    fn an_invalid_wildcard_is_reported_with_its_line() {
        for (keys, expected) in [
            ("source = 'sales.*'", "f:5: `sales.*` matches no source table"),
            ("source = 'rep*'", "f:5: `rep*` matches no source table"),
            ("source = '*'\ntarget = '*.all'", "f:6: `*.all` would be the target of every table"),
            ("source = '*'\nskip = '*'", "f:6: `skip` leaves no table"),
            ("source = '*'\nskip = 'a.b.c'", "f:6: `a.b.c` is not a name"),
            ("source = 'orders'\nskip = 'tmp_*'", "f:6: `skip` has no meaning"),
        ] {
            let error = expand(&format!("[[table]]\n{keys}")).unwrap_err();
            assert!(error.cause.starts_with(expected), "{error}");
        }
    }
}
