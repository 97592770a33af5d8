//! Builds the graph of unlogged foreign key actions, and a link table for each of its nodes.
//!
//! Invariant: a link table has every column that is needed to name a changed row to the targets of its source table.

use std::mem::discriminant;

use nightload_core::model::{CaptureMethod, Column, Conversion, MaskKind, Table, TableName, name};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::table::{build_row_hash_field, create_plain_target};
use super::{Binder, find_column_indexes};
use crate::plan::cascades::{CascadeEdge, CascadeGraph, CascadeNode, build_digest_column};
use crate::plan::model::{BaseTableReplica, Field};
use crate::plan::select::ROW_HASH_COLUMN;
use crate::plan::{Input, Target};

/// A node before its link table exists.
struct LinkedTable<'t> {
    table: &'t Table,
    /// The first `[[table]]` that needs it.
    config_index: usize,
}

impl<'a> Binder<'a> {
    /// Appends the link tables to `targets`.
    pub(super) fn bind_links(&self, targets: &mut Vec<Target>) -> Result<CascadeGraph> {
        let mut tables = Vec::<LinkedTable<'a>>::new();
        for target in targets.iter().filter(|target| target.get_input().is_some_and(|input| input.capture.is_logged()))
        {
            if let Some(table) = self.find_source(&target.source).filter(|table| !table.unlogged_cascades.is_empty()) {
                add_table(&mut tables, table, target.config_index);
            }
        }
        let mut graph = CascadeGraph::default();
        let mut child = 0;
        while let Some(&LinkedTable { table, config_index }) = tables.get(child) {
            for cascade in &table.unlogged_cascades {
                let key = &cascade.foreign_key;
                let bound = self.find_parent(table, &key.parent).and_then(|parent| {
                    Ok((parent, bind_digest_columns(table, &key.columns, parent, &key.parent_columns)?))
                });
                if let Some((parent, digest_columns)) = self.collect_error(config_index, "source", bound) {
                    let parent = add_table(&mut tables, parent, config_index);
                    graph.edges.push(CascadeEdge { parent, child, cascade: cascade.clone(), digest_columns });
                }
            }
            child += 1;
        }
        for (index, linked) in tables.iter().enumerate() {
            let target = self.build_link_table(linked, index, &graph.edges, targets)?;
            graph.nodes.push(CascadeNode { source: target.source.clone(), link_table: target.name.clone() });
            targets.push(target);
        }
        Ok(graph)
    }

    fn find_source(&self, name: &TableName) -> Option<&'a Table> {
        self.sources.values().find(|table| table.name == *name)
    }

    fn find_parent(&self, child: &Table, name: &TableName) -> Result<&'a Table> {
        self.find_source(name).ok_or_else(|| {
            Error::setup(
                format!("a foreign key changes {} when {name} is written, and the login cannot see {name}", child.name),
                format!("grant SELECT on {name}, or set capture = \"full\""),
            )
        })
    }

    fn build_link_table(
        &self,
        linked: &LinkedTable<'_>,
        index: usize,
        edges: &[CascadeEdge],
        targets: &[Target],
    ) -> Result<Target> {
        let input = build_link_input(linked.table, index, edges, targets);
        let has_lossy_mask = |column: &&Column| column.mask.as_ref().is_some_and(|mask| mask.kind != MaskKind::Hash);
        if let Some(column) = input.list_key_columns().iter().find(has_lossy_mask) {
            let cause = format!(
                "the key `{}` of {} is needed to follow foreign keys, and its mask would make keys equal",
                column.name, input.table.name
            );
            self.collect_error::<()>(linked.config_index, "source", Err(Error::setup(cause, "mask it with \"hash\"")));
        }

        // With other columns it is another table, which is copied anew.
        let column_names = join_list(&input.columns, |column| column.name.clone());
        let identity = format!("{}/links/{}/{:?}/{column_names}", self.package.name, input.table.name, input.key);
        let slug = name::build_slug(&input.table.name.name);
        let table_name = format!("nightload_mirror_{slug}_{}", name::build_short_hash(&identity));

        let mut fields = Vec::new();
        let mut normalized_fields = Vec::new();
        for (column_index, source_column) in input.columns.iter().enumerate() {
            let is_key = input.key.contains(&column_index);
            let original = source_column.normalization.as_ref().map(|rule| std::slice::from_ref(&rule.source));
            let original_indexes = find_column_indexes(original.unwrap_or_default(), &input.columns);
            normalized_fields.extend(original_indexes.into_iter().map(|original_index| (column_index, original_index)));
            let is_indexed = is_key || original.is_some();
            fields.push(Field {
                column: Column { nullable: !is_key, ..self.dialect.map_column(source_column, is_indexed) },
                source_column: source_column.clone(),
                conversion: Conversion::Exact,
                is_stored: true,
                is_tracked: false,
            });
        }
        let mut target =
            create_plain_target(TableName::new(self.warehouse_schema, table_name), linked.config_index, input, fields);
        target.normalized_fields.extend(normalized_fields);
        target.replica = Some(BaseTableReplica { is_dated: false });
        if target.key.is_empty() {
            target.key = vec![target.fields.len()];
            target.fields.push(build_row_hash_field(self.dialect, ROW_HASH_COLUMN)?);
        }
        Ok(target)
    }
}

/// Returns the index of `table` in `tables`.
fn add_table<'t>(tables: &mut Vec<LinkedTable<'t>>, table: &'t Table, config_index: usize) -> usize {
    tables.iter().position(|linked| linked.table.name == table.name).unwrap_or_else(|| {
        tables.push(LinkedTable { table, config_index });
        tables.len() - 1
    })
}

/// Fails unless a parent's values, as the loader reads them, can be compared with the child's.
fn bind_digest_columns(
    child: &Table,
    names: &[String],
    parent: &Table,
    parent_names: &[String],
) -> Result<Vec<Column>> {
    let mut digest_columns = Vec::new();
    for (name, parent_name) in names.iter().zip(parent_names) {
        let column = &child.columns[child.require_column_index(name)?];
        let parent_column = &parent.columns[parent.require_column_index(parent_name)?];
        let cause =
            format!("`{name}` of {} follows `{parent_name}` of {} without a logged change", child.name, parent.name);
        let [mask, parent_mask] = [column, parent_column].map(|column| column.mask.as_ref().map(|mask| mask.kind));
        if mask != parent_mask || mask.is_some_and(|kind| kind != MaskKind::Hash) {
            let remedy = "mask both with \"hash\", or neither";
            return Err(Error::setup(format!("{cause}, and their masks hide which rows match"), remedy));
        }
        if discriminant(&column.ty) != discriminant(&parent_column.ty) {
            let remedy = "give both the same type, or set capture = \"full\"";
            return Err(Error::setup(format!("{cause}, and their types differ"), remedy));
        }
        digest_columns.push(build_digest_column(column));
    }
    Ok(digest_columns)
}

/// The input of the link table of `table`, whose node has `index`.
fn build_link_input(table: &Table, index: usize, edges: &[CascadeEdge], targets: &[Target]) -> Input {
    let is_logged_reader = |input: &&Input| input.table.name == table.name && input.capture.is_logged();
    let readers: Vec<_> = targets.iter().filter_map(Target::get_input).filter(is_logged_reader).collect();
    let key_names = match readers.first() {
        Some(reader) => reader.list_key_columns().into_iter().map(|column| column.name).collect(),
        None => table.primary_key().unwrap_or_default().to_vec(),
    };
    let incoming_edges = || edges.iter().filter(|edge| edge.child == index);
    let mut names: Vec<_> = key_names.iter().chain(table.primary_key().unwrap_or_default()).collect();
    names.extend(incoming_edges().flat_map(|edge| &edge.cascade.foreign_key.columns));
    names.extend(
        edges.iter().filter(|edge| edge.parent == index).flat_map(|edge| &edge.cascade.foreign_key.parent_columns),
    );
    if key_names.is_empty() {
        // Only all of its values name a row that has no key.
        names.extend(readers.iter().flat_map(|reader| &reader.columns).map(|column| &column.name));
    }

    let is_named = |column: &Column, name: &String| column.name.to_lowercase() == name.to_lowercase();
    let mut columns = table.columns.clone();
    columns.retain(|column| names.iter().any(|name| is_named(column, name)));
    let key = key_names.iter().filter_map(|name| columns.iter().position(|column| column.name == *name)).collect();
    for digest_column in incoming_edges().flat_map(|edge| &edge.digest_columns) {
        if !columns.contains(digest_column) {
            columns.push(digest_column.clone());
        }
    }
    Input {
        table: table.clone(),
        columns,
        key,
        capture: CaptureMethod::Cdc,
        cursor: None,
        lookback: None,
        captured_table_index: None,
        guards: Vec::new(),
    }
}
