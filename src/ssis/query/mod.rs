//! Translates ordinary data flows, which use no CDC, into tables with a `query`.
//!
//! Invariant: every table that such a data flow fills is written. It is enabled only if its query is complete, and
//! every table that it reads is enabled too.

mod data_type;
mod dependencies;
mod expression;
pub mod graph;
mod joins;
mod load;
mod relation;
mod scalar;
pub mod source_query;
pub mod statements;
mod transforms;
mod translator;

use nightload_core::model::CaptureMethod;
use nightload_engine::config::DeletePolicy;

use self::graph::DataFlow;
use self::load::{Load, translate_load};
use self::source_query::{Namespace, ViewDefinitions};
use super::connection::Database;
use super::flow::{Inventory, StepStatus, TableLocation, deduplicate, eq_ignore_case};
use super::script::parse_statements;
use super::tables::{ImportedTable, Plan};

/// The source and the warehouse that most destinations connect. A pair of two databases wins over a pair of one.
pub fn choose_databases(flows: &[DataFlow]) -> (Database, Database) {
    let mut pairs = Vec::new();
    for flow in flows {
        let sources = flow.nodes.iter().filter(|node| node.inputs.is_empty());
        let source_databases = sources.map(|node| {
            node.access.as_ref().map_or_else(|_| Database::default(), |access| access.get_database().clone())
        });
        for source in deduplicate(source_databases) {
            let destinations = flow.nodes.iter().filter_map(|node| node.get_destination());
            pairs.extend(destinations.map(|target| (source.clone(), target.database.clone())));
        }
    }
    let rank_pair = |pair: &&(Database, Database)| {
        (pair.0.is_known(), pair.0 != pair.1, pairs.iter().filter(|other| other == pair).count())
    };
    pairs.iter().rev().max_by_key(rank_pair).cloned().unwrap_or_default()
}

/// Adds a table to `plan` for each destination that its tables do not account for.
pub fn add_query_tables(plan: &mut Plan, inventory: &mut Inventory, views: &ViewDefinitions) {
    let flows = std::mem::take(&mut inventory.data_flows);
    let (source, warehouse) = (plan.source.clone(), plan.warehouse.clone());
    let is_view = |table: &ImportedTable| {
        table.capture == CaptureMethod::Full && views.contains_key(&table.source.to_lowercase())
    };
    let view_copies: Vec<_> = plan.tables.extract_if(.., |table| table.is_plain_copy && is_view(table)).collect();
    let is_planned =
        |tables: &[ImportedTable], target: &TableLocation| tables.iter().any(|table| table.location == *target);

    let mut destinations = Vec::new();
    for flow in flows.iter().filter(|flow| !flow.reads_cdc()) {
        for node in &flow.nodes {
            let Some(target) = node.get_destination() else { continue };
            let is_translated = inventory.steps[node.step].status == StepStatus::Translated;
            if !is_translated || is_planned(&view_copies, target) {
                destinations.push((flow, node, target));
            }
        }
    }
    let planned_targets = plan.tables.iter().filter(|table| table.target.is_some()).map(|table| table.location.clone());
    let targets = deduplicate(planned_targets.chain(destinations.iter().map(|(_, _, target)| (*target).clone())));
    let namespace = Namespace { source: &source, warehouse: &warehouse, targets: &targets, views };
    let mut loads: Vec<_> =
        destinations.iter().map(|(flow, node, target)| translate_load(flow, node, target, &namespace)).collect();
    loads.retain(|load| !load.findings.reads_error_output);

    let first_query_index = plan.tables.len();
    let mut table_loads = Vec::new();
    for target in &targets {
        let own_loads: Vec<_> = loads.extract_if(.., |load| load.target == target).collect();
        if let Some(table) = plan.tables.iter_mut().find(|table| table.location == *target) {
            let names = own_loads.iter().map(|load| &inventory.steps[load.destination.step].summary.name);
            table.review.extend(names.map(|name| format!("`{name}` also inserts into it, which is not translated")));
            continue;
        }
        table_loads.extend(merge_loads(own_loads, inventory));
    }
    plan.tables.extend(table_loads.iter().map(|load| build_table(load, &namespace, inventory)));
    dependencies::resolve_references(&mut plan.tables, first_query_index, &table_loads, &flows, &namespace);
}

/// Combines the loads of one target. If they cannot be combined, each is returned with a blocker.
fn merge_loads<'a>(loads: Vec<Load<'a>>, inventory: &Inventory) -> Vec<Load<'a>> {
    let get_file = |load: &Load<'_>| &inventory.steps[load.destination.step].summary.file;
    let has_new_rows = loads.iter().any(|load| !load.is_new_version);
    let (mut loads, version_loads): (Vec<_>, Vec<_>) =
        loads.into_iter().partition(|load| !has_new_rows || !load.is_new_version);
    let Some(first) = loads.first() else { return loads };
    let is_union_branch = |load: &Load<'_>| {
        get_file(load) == get_file(first)
            && load.column_names == first.column_names
            && load.columns.key.is_empty()
            && load.columns.metadata_columns == first.columns.metadata_columns
    };
    if loads.len() > 1 && !loads.iter().all(is_union_branch) {
        let blocker =
            format!("{} destinations insert into this table; keep one, or combine their queries", loads.len());
        loads.iter_mut().for_each(|load| load.findings.blockers.push(blocker.clone()));
        return loads;
    }
    let mut merged = loads.remove(0);
    merged.findings.steps.extend(version_loads.into_iter().flat_map(|load| load.findings.steps));
    for load in loads {
        merged.select = format!("{}\nUNION ALL\n{}", merged.select, load.select);
        merged.findings.extend(load.findings);
    }
    vec![merged]
}

fn build_table(load: &Load<'_>, namespace: &Namespace<'_>, inventory: &mut Inventory) -> ImportedTable {
    let findings = &load.findings;
    let (mut review, mut missing) = (findings.review.clone(), findings.blockers.clone());
    let common_tables = deduplicate(findings.common_tables.iter());
    let definitions: Vec<_> = common_tables.iter().map(|(_, definition)| definition.as_str()).collect();
    let with_clause =
        if definitions.is_empty() { String::new() } else { format!("WITH {}\n", definitions.join(",\n")) };
    let query = format!("{with_clause}{}\n", load.select);
    if deduplicate(common_tables.iter().map(|(name, _)| name.to_lowercase())).len() < common_tables.len() {
        missing.push("two of its queries have a common table expression of the same name".to_owned());
    }
    if missing.is_empty() && parse_statements(&query).is_err() {
        missing.push("the query that was generated could not be parsed".to_owned());
    }
    let is_in_package =
        |location: &&TableLocation| [namespace.source, namespace.warehouse].contains(&&location.database);
    if load.target.database != *namespace.warehouse {
        missing.push(format!(
            "it is in the database {}, which is not this file's warehouse; import its package on its own",
            load.target.database.name
        ));
    } else if let Some(other) = findings.tables.iter().find(|location| !is_in_package(location)) {
        missing.push(format!(
            "it reads the database {}, which is not this file's source; import its package on its own",
            other.database.name
        ));
    }

    if findings
        .tables
        .iter()
        .any(|location| location.table.schema.as_deref().is_some_and(|schema| eq_ignore_case(schema, "cdc")))
    {
        missing.push("it reads a CDC change table; read the captured table instead".to_owned());
    }

    let clears = inventory.clears.iter().filter(|clear| clear.location == *load.target);
    let clear_steps: Vec<_> = clears.map(|clear| clear.step).collect();
    let removes_rows = !clear_steps.is_empty() || findings.deletes_missing_rows;
    let is_appended = !removes_rows && !findings.inserts_only_new_rows;
    if is_appended && missing.is_empty() {
        review.push("SSIS appends all rows on each run; nightload keeps the table equal to the query".to_owned());
    }
    inventory.mark_translated(&clear_steps);
    inventory.mark_components_translated(&findings.steps);
    let source_tables = findings.tables.iter().filter(|location| namespace.is_source_table(location));
    let keeps_deleted_rows = !removes_rows && !load.columns.key.is_empty();
    ImportedTable {
        source: deduplicate(source_tables.map(|location| location.table.to_string())).join(", "),
        query: Some(query),
        deletes: if keeps_deleted_rows { DeletePolicy::Ignore } else { DeletePolicy::Hard },
        has_default_deletes: !removes_rows && !keeps_deleted_rows,
        review: deduplicate(review),
        missing: deduplicate(missing),
        columns: load.columns.clone(),
        ..ImportedTable::new(load.target.clone(), findings.steps.clone())
    }
}
