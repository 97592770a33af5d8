//! Writes the `[[table]]` that `init` proposes for one source table. No two of its columns get the same name.

use nightload_core::model::{CaptureMethod, Table, name};
use nightload_core::sql::join_list;
use toml::Value;

use super::column_roles::{find_cursor_column, find_key, has_sensitive_key, is_sensitive};
use super::fact_settings::Fact;
use super::names::{NameAllocator, build_surrogate_key_name};
use super::star_schema::StarSchema;
use crate::config::{PackageWriter, TableCategory};

struct SectionBuilder<'a> {
    star_schema: &'a StarSchema<'a>,
    table: &'a Table,
    column_names: NameAllocator,
    writer: PackageWriter,
}

/// `capture_methods` has the preferred method first.
pub fn build_table_section<'a>(
    star_schema: &'a StarSchema<'a>,
    table: &'a Table,
    capture_methods: &[CaptureMethod],
) -> PackageWriter {
    let column_names = NameAllocator::for_columns(star_schema.warehouse_dialect);
    let mut builder = SectionBuilder { star_schema, table, column_names, writer: PackageWriter::default() };
    builder.add_source_settings(capture_methods);
    builder.add_exclusions();
    builder.add_column_renames();
    match star_schema.classify_table(table) {
        Some(TableCategory::Dimension) => {
            builder.add_dimension_settings();
            builder.add_metadata_renames(&["is_deleted", "deleted_at", "is_inferred"]);
        }
        Some(TableCategory::Fact) => {
            Fact::new(star_schema, table).write_settings(&mut builder.writer, &mut builder.column_names);
            builder.add_metadata_renames(&["is_deleted", "deleted_at"]);
        }
        _ => {}
    }
    builder.writer
}

impl SectionBuilder<'_> {
    fn add_source_settings(&mut self, capture_methods: &[CaptureMethod]) {
        let table = self.table;
        let method_names = join_list(capture_methods, |method| match (method, find_cursor_column(table)) {
            (CaptureMethod::Timestamp, Some(cursor)) => format!("timestamp (cursor = {})", Value::from(cursor)),
            _ => method.to_string(),
        });
        self.writer.add_comment(&format!("Can be captured by: {method_names}."));
        self.writer.add_header("[[table]]");
        self.writer.add_setting("source", table.name.to_string());
        let target_name = self.star_schema.get_target_name(table);
        if target_name != table.name.name {
            self.writer.add_setting("target", name::format_identifier(target_name));
        }
        if let (None, Some(key)) = (table.primary_key(), find_key(table)) {
            self.writer.add_setting("key", key.to_vec());
        }
        // Only the user knows whether every write moves a cursor, so `timestamp` is listed and never chosen.
        match capture_methods.first() {
            Some(CaptureMethod::Cdc) => {}
            Some(CaptureMethod::Tracking) => self.writer.add_setting("capture", "tracking"),
            _ => self.writer.add_setting("capture", "full"),
        }
    }

    fn add_exclusions(&mut self) {
        let sensitive_columns = self.table.columns.iter().filter(|column| is_sensitive(column));
        let names: Vec<_> = sensitive_columns.map(|column| column.name.clone()).collect();
        if has_sensitive_key(self.table) {
            let names = names.join(", ");
            self.writer.add_comment(&format!("Disabled: it needs {names}, which may be a password or a card number."));
        } else if !names.is_empty() {
            self.writer.add_comment("These columns look like passwords, tokens or card numbers.");
            self.writer.add_setting("exclude", names);
        }
    }

    fn add_column_renames(&mut self) {
        let mut renames = toml::Table::new();
        for column in self.table.columns.iter().filter(|column| !is_sensitive(column)) {
            let new_name = self.column_names.allocate(&column.name);
            if new_name != column.name {
                renames.insert(column.name.clone(), new_name.into());
            }
        }
        if !renames.is_empty() {
            self.writer.add_setting("rename", renames);
        }
    }

    fn add_dimension_settings(&mut self) {
        let base_name = self.star_schema.get_base_name(&self.table.name);
        let preferred_name = build_surrogate_key_name(find_key(self.table).unwrap_or_default(), &base_name);
        self.writer.add_setting("kind", "dimension");
        self.writer.add_setting("surrogate_key", self.column_names.allocate(&preferred_name));
        self.writer.add_comment("history = true");
    }

    /// Renames those of `metadata_columns` whose name a source column has.
    fn add_metadata_renames(&mut self, metadata_columns: &[&str]) {
        let mut renames = toml::Table::new();
        for &name in metadata_columns {
            if self.table.columns.iter().any(|column| column.name.eq_ignore_ascii_case(name)) {
                renames.insert(name.to_owned(), format!("etl_{name}").into());
            }
        }
        if !renames.is_empty() {
            self.writer.add_setting("columns", renames);
        }
    }
}
