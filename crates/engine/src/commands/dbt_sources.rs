//! `generate dbt-sources`: describes a package's targets as a dbt sources file.
//!
//! Invariant: dbt reads each name back unchanged, whatever YAML or Jinja syntax it contains.

use std::collections::BTreeMap;
use std::time::Duration;

use nightload_core::Result;
use nightload_core::model::{Column, Type, Value, name};
use nightload_core::sql::join_list;

use crate::config::Package;
use crate::pipeline::Session;
use crate::plan::Target;
use crate::state::{PACKAGES, StateStore};

/// The ages of the last load at which dbt reports the sources as stale.
pub struct Freshness {
    pub warn_after: Duration,
    pub error_after: Duration,
}

/// Renders one dbt source for each warehouse schema that has targets.
pub fn render_dbt_sources(package: &Package, freshness: &Freshness) -> Result<String> {
    let mut session = Session::open(package)?;
    let plan = session.build_plan(None)?;
    let store = &session.warehouse_session.store;
    let mut targets_by_schema = BTreeMap::<&str, Vec<&Target>>::new();
    for target in plan.model.targets.iter().filter(|target| !target.name.name.starts_with("nightload_")) {
        targets_by_schema.entry(target.name.schema.as_deref().unwrap_or_default()).or_default().push(target);
    }
    let mut lines = vec!["# Written by `nightload generate dbt-sources`.".to_owned(), "sources:".to_owned()];
    for (schema, targets) in &mut targets_by_schema {
        let source_name =
            if *schema == store.schema { package.name.clone() } else { format!("{}_{schema}", package.name) };
        lines.extend([
            format!("  - name: {}", quote_scalar(&source_name)),
            format!("    schema: {}", quote_scalar(schema)),
            "    loader: nightload".to_owned(),
            "    quoting: { schema: true, identifier: true }".to_owned(),
            "    config:".to_owned(),
            format!("      loaded_at_query: {}", quote_scalar(&render_freshness_query(store)?)),
            "      freshness:".to_owned(),
            format!("        warn_after: {}", render_threshold(freshness.warn_after)),
            format!("        error_after: {}", render_threshold(freshness.error_after)),
            "    tables:".to_owned(),
        ]);
        targets.sort_by_key(|target| &target.name);
        lines.extend(targets.iter().flat_map(|target| render_table(target)));
    }
    Ok(lines.join("\n") + "\n")
}

/// A table that no source commit has changed is as fresh as the package, so the query reads the checkpoint.
fn render_freshness_query(store: &StateStore) -> Result<String> {
    let dialect = store.dialect;
    let table = dialect.render_table_name(&store.get_table_name(&PACKAGES));
    let text_column = dialect.map_column(&Column::new("package", Type::TEXT), false);
    let package = dialect.render_literal(Value::Text(&store.package), &text_column)?;
    Ok(format!("SELECT max(loaded_at) AS loaded_at FROM {table} WHERE package = {package}"))
}

/// dbt's smallest period is a minute.
fn render_threshold(age: Duration) -> String {
    match age.as_secs().div_ceil(60).max(1) {
        minutes if minutes.is_multiple_of(60) => format!("{{ count: {}, period: hour }}", minutes / 60),
        minutes => format!("{{ count: {minutes}, period: minute }}"),
    }
}

fn render_table(target: &Target) -> Vec<String> {
    let mut lines = vec![format!("      - name: {}", quote_scalar(&target.name.name))];
    let key_columns = target.list_key_fields().map(|field| &field.column.name);
    let key = join_list(key_columns, |column_name| name::format_identifier(column_name));
    let grain = if target.history { "version of" } else { "value of" };
    if !target.is_keyless() {
        lines.push(format!("        description: {}", quote_scalar(&format!("One row for each {grain} ({key})."))));
    }
    if !target.source_group.is_empty() {
        let source_names = join_list(target.source_group.list_source_names(), quote_scalar);
        lines.push(format!("        config: {{ meta: {{ nightload_sources: [{source_names}] }} }}"));
    }
    lines.push("        columns:".to_owned());
    for column in target.list_columns().iter().filter(|column| !column.name.starts_with("nightload_")) {
        let (name, data_type) = (quote_scalar(&column.name), quote_scalar(&column.native));
        lines.push(format!("          - {{ name: {name}, data_type: {data_type} }}"));
    }
    lines
}

/// A JSON string is also a YAML string. dbt renders it as a Jinja template, in which `{` can open a tag.
fn quote_scalar(text: &str) -> String {
    serde_json::Value::from(text.replace('{', "{{ '{' }}")).to_string()
}
