//! `init`: proposes a package file, or further tables for one, from the source's catalog.
//!
//! Invariant: the file holds no password, and each table that it enables can be loaded as written.

mod catalog;
mod column_roles;
mod fact_settings;
mod names;
mod star_schema;
mod table_section;

use std::path::Path;

use nightload_core::connector::{CapturedTable, ConnectionString, Registry, Source, SourceSettings};
use nightload_core::model::{CaptureMethod, Diagnostic, Severity, Table, TableName, name};
use nightload_core::{Error, Result};

use self::column_roles::{find_cursor_column, find_key, has_sensitive_key, is_sensitive};
use self::star_schema::StarSchema;
use self::table_section::build_table_section;
use crate::config::{Package, PackageWriter, SourceListing, SourceNameParser};

pub struct InitOptions {
    /// The source schemas to load; all of them if empty.
    pub schemas: Vec<String>,
    /// Writes plain copies, and no dimension or fact.
    pub copy_only: bool,
}

pub struct Proposal {
    pub text: String,
    /// The number of enabled tables in `text`.
    pub table_count: usize,
    /// Variables that must be set, since the passwords were not written.
    pub variables: Vec<&'static str>,
}

/// Relative paths in the urls are rewritten for a file in `output_directory`.
pub fn propose_package(
    registry: Registry,
    package_name: &str,
    source_url: &str,
    warehouse_url: &str,
    output_directory: &Path,
    options: &InitOptions,
) -> Result<Proposal> {
    let source_connection_string = ConnectionString::new(source_url, Path::new(""))?;
    registry.find_connector(&source_connection_string).map_err(|error| error.add_context("--source"))?;
    let warehouse_connector = registry
        .find_connector(&ConnectionString::new(warehouse_url, Path::new(""))?)
        .map_err(|error| error.add_context("--warehouse"))?;
    let mut source = open_source(registry, &source_connection_string)?;
    let tables = describe_user_tables(&mut *source)?;

    let mut writer = PackageWriter::default();
    writer.add_comment("Next: nightload check, nightload setup, nightload run.");
    writer.add_setting("name", package_name);
    let mut variables = Vec::new();
    for (header, url, variable) in
        [("[source]", source_url, "SOURCE_PASSWORD"), ("[warehouse]", warehouse_url, "WAREHOUSE_PASSWORD")]
    {
        let url_in_file = registry.format_url_for_file(url, variable, output_directory)?;
        if url_in_file.contains(variable) && !url.contains(variable) {
            variables.push(variable);
        }
        writer.add_blank_line();
        writer.add_header(header);
        writer.add_verbatim_setting("url", &url_in_file);
    }

    let mut star_schema = StarSchema::new(&tables, warehouse_connector.dialect, options.copy_only);
    let selected_tables = select_tables(&tables, &options.schemas)?;
    star_schema.add_new_targets(&selected_tables);
    let table_count = write_tables(&mut writer, &mut *source, &star_schema, &selected_tables)?;
    Ok(Proposal { text: writer.into_text(), table_count, variables })
}

/// Proposes the text to append to `package`, for the source tables that it does not load.
pub fn propose_additions(package: &Package, options: &InitOptions) -> Result<Proposal> {
    let warehouse_connection_string = package.parse_connection_string(&package.warehouse.url)?;
    let warehouse_dialect = package.registry.find_connector(&warehouse_connection_string)?.dialect;
    let section = package.find_source("").ok_or_else(|| {
        let remedy = "run `nightload init` for that source in another directory, and copy its tables with a prefix";
        Error::setup("`init --add` needs a package with one source", remedy)
    })?;
    let mut source = open_source(package.registry, &package.parse_connection_string(&section.url)?)?;
    let tables = describe_user_tables(&mut *source)?;
    let table_names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
    let parser = SourceNameParser::new(package, [(String::new(), source.connection().get_default_schema()?)].into());
    let listing = SourceListing { parser, tables: table_names };
    let describe_tables =
        |names: &[TableName]| Ok(tables.iter().filter(|table| names.contains(&table.name)).cloned().collect());
    let expanded_package = package.expand_wildcards(&listing, describe_tables)?.package;

    let mut star_schema = StarSchema::new(&tables, warehouse_dialect, options.copy_only);
    for config in expanded_package.tables.iter().map(|table| table.get_ref()) {
        let source_table = listing.find_table(&config.source).and_then(|name| star_schema.catalog.find_table(name));
        star_schema.add_existing_target(config, source_table)?;
    }
    let mut new_tables = select_tables(&tables, &options.schemas)?;
    // A disabled table is not in `package`, so each call would append it again.
    new_tables.retain(|table| !is_disabled(table) && !star_schema.loads_table(table));
    for config in &package.tables {
        let skip_patterns = config.get_ref().parse_skip_patterns()?;
        new_tables.retain(|table| !skip_patterns.iter().any(|pattern| pattern.matches_table(&table.name)));
    }
    star_schema.add_new_targets(&new_tables);
    let mut writer = PackageWriter::default();
    let table_count = write_tables(&mut writer, &mut *source, &star_schema, &new_tables)?;
    Ok(Proposal { text: writer.into_text(), table_count, variables: Vec::new() })
}

fn open_source(registry: Registry, connection_string: &ConnectionString) -> Result<Box<dyn Source>> {
    let settings = SourceSettings { capture: "nightload_init".to_owned(), ..SourceSettings::default() };
    registry.open_source(connection_string, settings)
}

fn is_disabled(table: &Table) -> bool {
    table.is_view || has_sensitive_key(table)
}

/// The tables of `requested_schemas`, or of every schema if none is given. Views come last.
fn select_tables<'a>(tables: &'a [Table], requested_schemas: &[String]) -> Result<Vec<&'a Table>> {
    let table_names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
    let all_schemas = name::list_schemas(&table_names);
    let mut schemas = Vec::new();
    for requested in requested_schemas {
        let index = name::require_name("schema", requested.trim(), all_schemas.iter().copied());
        schemas.push(Some(all_schemas[index.map_err(|error| error.add_context("--schema"))?]));
    }
    let is_selected = |table: &&Table| schemas.is_empty() || schemas.contains(&table.name.schema.as_deref());
    let mut selected: Vec<_> = tables.iter().filter(is_selected).collect();
    selected.sort_by_key(|table| table.is_view);
    Ok(selected)
}

/// Returns the number of enabled tables that were written.
fn write_tables<'a>(
    writer: &mut PackageWriter,
    source: &mut dyn Source,
    star_schema: &'a StarSchema<'a>,
    tables: &[&'a Table],
) -> Result<usize> {
    let mut table_count = 0;
    for table in tables {
        let section = build_table_section(star_schema, table, &list_capture_methods(source, table)?);
        writer.add_blank_line();
        if is_disabled(table) {
            writer.append_disabled_section(section);
        } else {
            writer.append_section(section);
            table_count += 1;
        }
    }
    Ok(table_count)
}

fn describe_user_tables(source: &mut dyn Source) -> Result<Vec<Table>> {
    let mut names = source.connection().list_tables()?;
    names.retain(|table| !table.name.starts_with(names::RESERVED_PREFIX));
    let described = source.connection().describe_tables(&names)?.into_iter().flatten();
    let tables: Vec<_> = described.filter(|table| !table.is_partition && !table.columns.is_empty()).collect();
    if tables.iter().all(|table| table.is_view) {
        return Err(Error::setup(
            "the source has no tables that this login can see",
            "check the database in the url, and the login's rights",
        ));
    }
    Ok(tables)
}

/// The methods by which `table` can be captured as it is, best first.
fn list_capture_methods(source: &mut dyn Source, table: &Table) -> Result<Vec<CaptureMethod>> {
    let Some(key_names) = find_key(table).filter(|_| !table.is_view) else { return Ok(vec![CaptureMethod::Full]) };
    let mut columns = table.columns.clone();
    columns.retain(|column| key_names.contains(&column.name) || !is_sensitive(column));
    let find_index = |name: &String| columns.iter().position(|column| column.name == *name);
    let key: Vec<_> = key_names.iter().filter_map(find_index).collect();
    // What the server lacks is for `check` to report. Only a blocker of this one table counts here.
    let blocks_table = |diagnostic: &Diagnostic| {
        diagnostic.severity == Severity::Blocker && diagnostic.table.as_ref() == Some(&table.name)
    };
    let mut methods = Vec::new();
    for &capture in source.require_capture_admin()?.list_capture_methods() {
        let captured_table = CapturedTable {
            table: table.clone(),
            columns: columns.clone(),
            key: key.clone(),
            capture,
            source_group: Default::default(),
        };
        if !source.check_prerequisites(&[captured_table], &[])?.iter().any(blocks_table) {
            methods.push(capture);
        }
    }
    if find_cursor_column(table).is_some() {
        methods.push(CaptureMethod::Timestamp);
    }
    methods.push(CaptureMethod::Full);
    Ok(methods)
}
