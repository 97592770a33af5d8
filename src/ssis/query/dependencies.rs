//! Resolves what the queries read of other targets: their keys, their surrogate keys, and whether they are enabled.

use super::data_type::TypeFamily;
use super::graph::DataFlow;
use super::load::Load;
use super::source_query::Namespace;
use super::translator::LookupUse;
use crate::ssis::flow::{TableLocation, deduplicate, eq_ignore_case};
use crate::ssis::script::list_words;
use crate::ssis::tables::ImportedTable;

/// `loads` has one entry for each of `tables` from `first_query_index` on.
pub fn resolve_references(
    tables: &mut [ImportedTable],
    first_query_index: usize,
    loads: &[Load<'_>],
    flows: &[DataFlow],
    namespace: &Namespace<'_>,
) {
    let mut references = vec![Vec::new(); first_query_index];
    for (table_index, load) in (first_query_index..).zip(loads) {
        let is_target = |location: &&TableLocation| {
            location.database == *namespace.warehouse && !namespace.is_source_table(location)
        };
        let targets = deduplicate(load.findings.tables.iter().filter(is_target));
        for lookup in &load.findings.lookups {
            if !assign_lookup_key(&mut tables[first_query_index..], loads, lookup) {
                let LookupUse { component_name, key, .. } = lookup;
                let note = format!(
                    "`{component_name}` returns one row; check that ({}) is unique and never NULL in what it reads",
                    key.join(", ")
                );
                tables[table_index].review.push(note);
            }
        }
        for target in &targets {
            let Some(dimension) = tables.iter_mut().find(|table| table.location == **target) else { continue };
            assign_surrogate_key(dimension, flows, &load.select);
            if !dimension.columns.history.is_empty() {
                let note = format!(
                    "it reads the current versions of {}, so old rows move to new versions; use `lookup` with `at` to prevent that",
                    target.table
                );
                tables[table_index].review.push(note);
            }
        }
        tables[table_index].review = deduplicate(std::mem::take(&mut tables[table_index].review));
        references.push(targets);
    }
    disable_dependents(tables, &references);
}

/// Whether the columns that `lookup` joins on are the key of a query's table. They become the key of one without any.
fn assign_lookup_key(tables: &mut [ImportedTable], loads: &[Load<'_>], lookup: &LookupUse) -> bool {
    let Some(index) = loads.iter().position(|load| Some(load.target) == lookup.table.as_ref()) else { return false };
    let contains_all = |names: &[String], requested: &[String]| {
        requested.iter().all(|name| names.iter().any(|other| eq_ignore_case(other, name)))
    };
    let key = &mut tables[index].columns.key;
    if key.is_empty() && contains_all(&loads[index].column_names, &lookup.key) {
        key.clone_from(&lookup.key);
    }
    !key.is_empty() && contains_all(&lookup.key, key)
}

/// An integer column that no destination fills, and that `select` reads, is an identity column.
fn assign_surrogate_key(table: &mut ImportedTable, flows: &[DataFlow], select: &str) {
    let nodes = flows.iter().flat_map(|flow| &flow.nodes);
    let destinations = nodes.filter(|node| node.get_destination() == Some(&table.location));
    let inputs: Vec<_> = destinations.flat_map(|node| &node.inputs).collect();
    let is_mapped =
        |name: &str| inputs.iter().flat_map(|input| &input.columns).any(|column| column.external_name == name);
    let words = list_words(select);
    let mut table_columns = inputs.iter().flat_map(|input| &input.external_columns);
    let identity = table_columns.find(|(name, data_type)| {
        data_type.family == TypeFamily::Integer && !is_mapped(name) && words.contains(&name.to_lowercase())
    });
    if let (None, Some((name, _))) = (&table.columns.surrogate_key, identity) {
        table.columns.surrogate_key = Some(name.clone());
    }
}

/// `references` has the targets that each of `tables` reads. A table in a cycle is disabled too.
fn disable_dependents(tables: &mut [ImportedTable], references: &[Vec<&TableLocation>]) {
    let mut enabled: Vec<TableLocation> = Vec::new();
    loop {
        let is_ready = |(table, targets): &(&ImportedTable, &Vec<&TableLocation>)| {
            let is_candidate = table.missing.is_empty() && table.target.is_some() && !enabled.contains(&table.location);
            is_candidate && targets.iter().all(|target| enabled.contains(target))
        };
        let Some((table, _)) = tables.iter().zip(references).find(is_ready) else { break };
        enabled.push(table.location.clone());
    }
    let written: Vec<_> = tables.iter().map(|table| table.location.clone()).collect();
    for (table, targets) in tables.iter_mut().zip(references) {
        for target in targets.iter().filter(|target| !enabled.contains(target)) {
            table.missing.push(match written.contains(target) {
                _ if **target == table.location => {
                    "its query reads the table itself; remove what only skips loaded rows".to_owned()
                }
                true => format!("it reads {}, which is disabled", target.table),
                false => format!("it reads {}, which none of these packages loads; add a table for it", target.table),
            });
        }
    }
}
