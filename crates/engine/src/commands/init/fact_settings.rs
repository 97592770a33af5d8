//! Writes the settings of a fact: the join to its header, its lookups, and their indexes.
//!
//! Invariant: each column that a lookup reads is stored in the fact, and none of them is sensitive.

use std::collections::HashSet;

use nightload_core::model::{Column, ForeignKey, Table, TableName, name};
use toml::Value;

use super::column_roles::{find_event_time, is_sensitive};
use super::names::{NameAllocator, build_surrogate_key_name};
use super::star_schema::StarSchema;
use crate::config::PackageWriter;

const HEADER_ALIAS: &str = "header";

/// A column of the fact's source table, or of its header.
#[derive(Clone, Copy, PartialEq)]
struct InputColumn<'a> {
    column: &'a Column,
    is_in_header: bool,
}

impl InputColumn<'_> {
    /// As `on` and `at` spell it.
    fn format_reference(self) -> String {
        match self.is_in_header {
            true => format!("{HEADER_ALIAS}.{}", name::format_identifier(&self.column.name)),
            false => self.column.name.clone(),
        }
    }
}

struct FactLookup<'a> {
    preferred_name: String,
    dimension: &'a str,
    on: Vec<InputColumn<'a>>,
    has_history: bool,
}

pub struct Fact<'a> {
    star_schema: &'a StarSchema<'a>,
    header: Option<(&'a Table, &'a ForeignKey)>,
    event_time: Option<InputColumn<'a>>,
    lookups: Vec<FactLookup<'a>>,
}

impl<'a> Fact<'a> {
    pub fn new(star_schema: &'a StarSchema<'a>, table: &'a Table) -> Self {
        let header = star_schema.catalog.find_header(table).filter(|(header, _)| star_schema.loads_table(header));
        let header_time = header.and_then(|(header, _)| find_event_time(header));
        let event_time = match header_time {
            Some(column) => Some(InputColumn { column, is_in_header: true }),
            None => find_event_time(table).map(|column| InputColumn { column, is_in_header: false }),
        };
        let mut fact = Self { star_schema, header, event_time, lookups: Vec::new() };
        fact.add_dimension_lookups(table, false);
        if let Some((header, _)) = header {
            fact.add_dimension_lookups(header, true);
        }
        fact
    }

    fn add_dimension_lookups(&mut self, table: &'a Table, is_in_header: bool) {
        let star_schema = self.star_schema;
        let mut seen = HashSet::<(Vec<String>, TableName)>::new();
        for foreign_key in star_schema.catalog.list_references(table) {
            let Some(dimension) = star_schema.find_dimension(&foreign_key) else { continue };
            let find_column = |name: &String| {
                let column = table.columns.iter().find(|column| column.name == *name && !is_sensitive(column))?;
                Some(InputColumn { column, is_in_header })
            };
            let Some(on) = foreign_key.columns.iter().map(find_column).collect() else { continue };
            let base_name = star_schema.get_base_name(&foreign_key.parent);
            let preferred_name = build_surrogate_key_name(&foreign_key.columns, &base_name);
            // A line's own reference takes precedence over its header's.
            let is_overridden = is_in_header && self.lookups.iter().any(|own| own.preferred_name == preferred_name);
            if seen.insert((foreign_key.columns, foreign_key.parent)) && !is_overridden {
                let (dimension, has_history) = (dimension.target.as_str(), dimension.has_history);
                self.lookups.push(FactLookup { preferred_name, dimension, on, has_history });
            }
        }
    }

    pub fn write_settings(&self, writer: &mut PackageWriter, column_names: &mut NameAllocator) {
        writer.add_setting("kind", "fact");
        self.write_header_settings(writer, column_names);
        let mut indexes = Vec::new();
        for lookup in &self.lookups {
            let column_name = column_names.allocate(&lookup.preferred_name);
            writer.add_dotted_setting(&["lookup", &column_name], self.build_lookup_setting(lookup));
            indexes.push(column_name);
        }
        let has_indexes = self.star_schema.warehouse_dialect.select_index_drops(&TableName::new("", ""), "").is_some();
        if has_indexes && !indexes.is_empty() {
            writer.add_setting("indexes", indexes);
        }
    }

    fn write_header_settings(&self, writer: &mut PackageWriter, column_names: &mut NameAllocator) {
        let mut header_columns = Vec::new();
        for input in self.lookups.iter().flat_map(|lookup| &lookup.on).chain(&self.event_time) {
            if input.is_in_header && !header_columns.contains(&input.column) {
                header_columns.push(input.column);
            }
        }
        let Some((header, foreign_key)) = self.header.filter(|_| !header_columns.is_empty()) else { return };
        let mut join = toml::Table::new();
        join.insert("source".to_owned(), header.name.to_string().into());
        join.insert("on".to_owned(), foreign_key.columns.clone().into());
        writer.add_dotted_setting(&["join", HEADER_ALIAS], join);
        for column in header_columns {
            let sql = format!("{HEADER_ALIAS}.{}", self.star_schema.warehouse_dialect.quote_identifier(&column.name));
            writer.add_sql_entry("add", &column_names.allocate(&column.name), &sql);
        }
    }

    fn build_lookup_setting(&self, lookup: &FactLookup<'_>) -> toml::Table {
        let on: Vec<_> = lookup.on.iter().map(|input| input.format_reference()).collect();
        let mut setting = toml::Table::new();
        setting.insert("dimension".to_owned(), lookup.dimension.into());
        setting.insert("on".to_owned(), on.into());
        if lookup.has_history {
            match self.event_time {
                Some(time) => setting.insert("at".to_owned(), time.format_reference().into()),
                None => setting.insert("current".to_owned(), Value::Boolean(true)),
            };
        }
        setting
    }
}
