//! Writes the package file of an import.

use nightload_core::model::CaptureMethod;
use nightload_engine::config::PackageWriter;
use toml::Value;

use super::columns::Columns;
use super::takeover::Urls;
use super::{Import, ImportedTable};

pub fn render_package_file(import: &Import, urls: &Urls) -> String {
    let mut writer = PackageWriter::default();
    writer.add_comment("Imported from SSIS. Look at each `Review` and `Missing`, then run `nightload check`.");
    writer.add_setting("name", &*import.package);
    writer.add_blank_line();
    writer.add_header("[source]");
    writer.add_verbatim_setting("url", &urls.format_source_url());
    writer.add_comment(&import.state);
    if let Some(start_position) = import.start_at.as_deref() {
        writer.add_setting("start_at", start_position);
    }
    writer.add_blank_line();
    writer.add_header("[warehouse]");
    writer.add_verbatim_setting("url", &urls.format_warehouse_url());
    for table in &import.tables {
        writer.add_blank_line();
        for reason in &table.missing {
            writer.add_comment(&format!("Missing: {reason}."));
        }
        for note in &table.review {
            writer.add_comment(&format!("Review: {note}."));
        }
        if !table.is_enabled() {
            writer.append_disabled_section(build_table_section(table));
        } else {
            writer.append_section(build_table_section(table));
        }
    }
    if !import.not_translated.is_empty() {
        writer.add_blank_line();
        writer.add_comment("Not translated:");
        for item in &import.not_translated {
            writer.add_comment(&format!("  {item}"));
        }
    }
    writer.add_blank_line();
    writer.add_comment(&import.format_counts());
    writer.into_text()
}

fn build_table_section(table: &ImportedTable) -> PackageWriter {
    let mut writer = PackageWriter::default();
    writer.add_header("[[table]]");
    if table.query.is_none() {
        writer.add_setting("source", &*table.source);
    }
    if let Some(target) = table.target.as_deref() {
        writer.add_setting("target", target);
    }
    if table.capture != CaptureMethod::Cdc {
        writer.add_setting("capture", table.capture.to_string());
    }
    if table.columns.is_dimension {
        writer.add_setting("kind", "dimension");
    }
    if !table.has_default_deletes {
        writer.add_setting("deletes", table.deletes.to_string());
    }
    add_column_settings(&mut writer, &table.columns);
    if let Some(query) = &table.query {
        writer.add_verbatim_setting("query", query);
    }
    writer
}

fn add_column_settings(writer: &mut PackageWriter, columns: &Columns) {
    if let Some(surrogate_key) = columns.surrogate_key.as_deref() {
        writer.add_setting("surrogate_key", surrogate_key);
    }
    let lists = [
        ("key", &columns.key),
        ("exclude", &columns.exclude),
        ("history", &columns.history),
        ("overwrite", &columns.overwrite),
    ];
    for (key, names) in lists {
        if !names.is_empty() {
            writer.add_setting(key, names.clone());
        }
    }
    let renames = columns.rename.iter().map(|(old_name, new_name)| (old_name.clone(), Value::from(new_name.as_str())));
    let metadata_columns = columns
        .metadata_columns
        .iter()
        .map(|(role, name)| (role.to_string(), name.as_deref().map_or(Value::Boolean(false), Value::from)));
    for (key, entries) in [("rename", toml::Table::from_iter(renames)), ("columns", metadata_columns.collect())] {
        if !entries.is_empty() {
            writer.add_setting(key, entries);
        }
    }
    if !columns.select.is_empty() {
        writer.add_header("[table.select]");
        for (name, sql) in &columns.select {
            writer.add_verbatim_setting(name, sql);
        }
    }
}
