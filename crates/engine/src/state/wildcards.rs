//! Expands a package's wildcards against the source's catalog.
//!
//! Invariant: the package of a `Session` has no wildcard, and its tables stay the same for as long as the session does.

use nightload_core::Result;
use nightload_core::connector::Connection;
use nightload_core::model::{Table, TableName};

use crate::config::{Package, SourceListing};
use crate::sources::Sources;

pub fn list_source_tables(package: &Package, source: &mut Sources) -> Result<SourceListing> {
    let mut tables = source.connection().list_tables()?;
    tables.retain(|table| !table.name.to_lowercase().starts_with("nightload_"));
    Ok(SourceListing { parser: source.create_name_parser(package)?, tables })
}

/// The definitions of those of `names` that exist.
pub fn describe_existing_tables(source: &mut dyn Connection, names: &[TableName]) -> Result<Vec<Table>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    Ok(source.describe_tables(names)?.into_iter().flatten().collect())
}

/// Returns `package` with a `[[table]]` for each table that its wildcards matched at the first call.
pub(super) fn expand_wildcards<'p>(package: &'p Package, source: &mut Sources) -> Result<&'p Package> {
    if !package.has_wildcards() {
        return Ok(package);
    }
    if let Some(expansion) = package.expansion.get() {
        return Ok(&expansion.package);
    }
    let listing = list_source_tables(package, source)?;
    let expansion = package.expand_wildcards(&listing, |names| describe_existing_tables(source.connection(), names))?;
    Ok(&package.expansion.get_or_init(|| expansion.into()).package)
}

/// Whether the wildcards of `package` match other tables now than when they were expanded.
pub fn has_changed_matches(package: &Package, source: &mut Sources) -> Result<bool> {
    let Some(expansion) = package.expansion.get() else { return Ok(false) };
    Ok(package.match_wildcards(&list_source_tables(package, source)?)? != expansion.matches)
}
