//! Decides which warehouse tables the writes amount to.

use nightload_core::model::{CaptureMethod, TableName};
use nightload_engine::config::DeletePolicy;
use serde::Serialize;

use super::columns::Columns;
use super::connection::Database;
use super::flow::{
    Action, Input, Inventory, Operations, Origin, StepStatus, TableLocation, Write, deduplicate, eq_ignore_case,
};
use super::query::choose_databases;
use super::query::graph::Node;

/// Staging tables may feed each other, up to this depth.
const MAX_STAGING_DEPTH: usize = 4;

/// One `[[table]]`.
#[derive(Serialize)]
pub struct ImportedTable {
    /// For a query, the source tables that it reads.
    pub source: String,
    pub query: Option<String>,
    /// `None` if the packages only stage the changes.
    pub target: Option<String>,
    pub capture: CaptureMethod,
    pub deletes: DeletePolicy,
    /// Written as a comment, to be added after the first run.
    pub postponed: bool,
    /// What the user should look at.
    pub review: Vec<String>,
    /// The reasons that it is written as a comment.
    pub missing: Vec<String>,
    #[serde(skip)]
    pub location: TableLocation,
    /// The indexes in `Inventory::steps` of what loads it.
    #[serde(skip)]
    pub steps: Vec<usize>,
    /// `deletes` is not written, so that a first run stops if the table has rows that the source lacks.
    #[serde(skip)]
    pub has_default_deletes: bool,
    /// SSIS empties it, and copies one table or view into it.
    #[serde(skip)]
    pub is_plain_copy: bool,
    #[serde(skip)]
    pub columns: Columns,
    /// The capture instance, while `source` is only a guess from its name.
    #[serde(skip)]
    pub capture_instance: Option<String>,
    /// Why the warehouse table cannot be trusted to be as of the SSIS state.
    #[serde(skip)]
    pub snapshot_reason: Option<&'static str>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TableStatus {
    Translated,
    /// It has notes for the user to check.
    Review,
    /// It is incomplete, and written as a comment.
    Missing,
}

impl ImportedTable {
    pub fn new(location: TableLocation, steps: Vec<usize>) -> Self {
        Self {
            source: String::new(),
            query: None,
            target: Some(location.table.to_string()),
            capture: CaptureMethod::Cdc,
            deletes: DeletePolicy::Hard,
            postponed: false,
            review: Vec::new(),
            missing: Vec::new(),
            location,
            steps,
            has_default_deletes: false,
            is_plain_copy: false,
            columns: Columns::default(),
            capture_instance: None,
            snapshot_reason: None,
        }
    }

    pub fn get_status(&self) -> TableStatus {
        match (self.missing.is_empty(), self.review.is_empty()) {
            (false, _) => TableStatus::Missing,
            (true, false) => TableStatus::Review,
            (true, true) => TableStatus::Translated,
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.missing.is_empty() && !self.postponed
    }

    /// Whether SSIS loads it by CDC.
    pub fn is_cdc_load(&self) -> bool {
        self.query.is_none() && self.capture == CaptureMethod::Cdc
    }
}

pub struct Plan {
    pub source: Database,
    pub warehouse: Database,
    pub tables: Vec<ImportedTable>,
}

/// The writes from one input to one table.
struct Load {
    input: Input,
    target: TableLocation,
    writes: Vec<Write>,
}

impl Load {
    fn list_steps(&self) -> Vec<usize> {
        deduplicate(self.writes.iter().flat_map(|write| write.stream.steps.iter().copied()))
    }

    fn only_inserts(&self) -> bool {
        self.writes.iter().all(|write| write.action == Action::Insert)
    }

    fn is_captured(&self) -> bool {
        matches!(self.input, Input::Capture(..))
    }

    /// Whether it keeps updates or deletes as new rows, as a staging table or an audit trail does.
    fn collects_changes(&self) -> bool {
        self.only_inserts()
            && self.writes.iter().any(|write| write.get_operations().intersects(Operations::from_codes([1, 3, 4])))
    }

    /// Whether an update becomes a new row of a table that is kept.
    fn adds_versions(&self, inventory: &Inventory) -> bool {
        let adds = |write: &Write| {
            write.action == Action::Insert && write.get_operations().intersects(Operations::from_codes([4]))
        };
        self.is_captured() && self.writes.iter().any(adds) && self.list_clear_steps(inventory).is_empty()
    }

    /// Whether `source`, `rename` and `select` can express it. If not, it is translated as a query.
    fn is_plain_copy(&self, inventory: &Inventory) -> bool {
        let steps = self.list_steps();
        let has_step = |node: &Node| steps.contains(&node.step);
        let mut flows = inventory.data_flows.iter().filter(|flow| flow.nodes.iter().any(has_step));
        let transforms_rows = |node: &Node| has_step(node) && matches!(node.class.as_str(), "UnionAll" | "DataConvert");
        if flows.any(|flow| flow.blocker.is_some() || flow.nodes.iter().any(transforms_rows)) {
            return false;
        }
        let nodes = inventory.data_flows.iter().flat_map(|flow| &flow.nodes);
        let destination_count = nodes.filter(|node| node.get_destination() == Some(&self.target)).count();
        let mut values = self.writes.iter().flat_map(|write| &write.values);
        let copies_columns = values.all(|(_, origin)| matches!(origin, Origin::Column(_)));
        !self.only_inserts() || steps.len() <= 2 && destination_count <= 1 && copies_columns
    }

    fn list_clear_steps(&self, inventory: &Inventory) -> Vec<usize> {
        deduplicate(self.writes.iter().flat_map(|write| inventory.find_clear_steps(write)))
    }
}

/// Chooses the two databases, and translates the CDC loads and the plain copies between them.
pub fn plan_tables(inventory: &mut Inventory) -> Plan {
    let (source, warehouse) = choose_databases(&inventory.data_flows);
    let default_plan = Plan { source, warehouse, tables: Vec::new() };
    let (writes, staging) = resolve_staging_tables(inventory);
    let (metadata_updates, writes): (Vec<_>, Vec<_>) = writes.into_iter().partition(Write::sets_only_metadata);
    let mut loads: Vec<Load> = Vec::new();
    for write in writes {
        match loads.iter_mut().find(|load| load.input == write.stream.input && load.target == write.target) {
            Some(load) => load.writes.push(write),
            None => loads.push(Load {
                input: write.stream.input.clone(),
                target: write.target.clone(),
                writes: vec![write],
            }),
        }
    }
    // The first CDC load, if there is one, decides which two databases the file is for.
    loads.sort_by_key(|load| (!load.is_captured(), load.only_inserts(), load.target.table.to_string()));
    let (mut plan, mut translated_loads): (Option<Plan>, Vec<&Load>) = (None, Vec::new());
    for load in &loads {
        let (source, warehouse) = (load.input.database(), &load.target.database);
        let is_default_binding = !load.is_captured() && default_plan.source.is_known();
        let outcome = match plan.as_ref().or(is_default_binding.then_some(&default_plan)) {
            Some(plan) if plan.source != *source || plan.warehouse != *warehouse => {
                Err("it works on other databases than the rest; import its package on its own")
            }
            _ if metadata_updates.iter().any(|update| update.target == load.target)
                && load.adds_versions(inventory) =>
            {
                Err("it keeps versions of rows; write the table with `history` and `columns`")
            }
            _ if load.is_captured() => translate_cdc_load(load, &loads, &translated_loads, inventory),
            _ => translate_table_copy(load, &translated_loads, inventory),
        };
        match outcome {
            Err(reason) => inventory.set_reason(&load.list_steps(), reason),
            Ok(table) => {
                inventory.mark_translated(&[load.list_steps(), load.list_clear_steps(inventory)].concat());
                let new = || Plan { source: source.clone(), warehouse: warehouse.clone(), tables: Vec::new() };
                plan.get_or_insert_with(new).tables.extend(table);
                translated_loads.push(load);
            }
        }
    }
    for (location, fills) in staging {
        if fills.iter().any(|&step| inventory.steps[step].status == StepStatus::Translated) {
            let clears: Vec<_> =
                inventory.clears.iter().filter(|clear| clear.location == location).map(|clear| clear.step).collect();
            inventory.mark_translated(&clears);
        }
    }
    plan.unwrap_or(default_plan)
}

/// Joins the writes into a staging table with those out of it. Also gives each such table, with the steps that fill it.
fn resolve_staging_tables(inventory: &Inventory) -> (Vec<Write>, Vec<(TableLocation, Vec<usize>)>) {
    let writes = &inventory.writes;
    let reads =
        |write: &Write, location: &TableLocation| matches!(&write.stream.input, Input::Table(own) if own == location);
    let is_staging = |location: &TableLocation| {
        let into: Vec<_> = writes.iter().filter(|write| write.target == *location).collect();
        let is_cleared_cdc_write = |write: &&Write| {
            matches!(write.stream.input, Input::Capture(..)) && !inventory.find_clear_steps(write).is_empty()
        };
        !into.is_empty()
            && (into.iter().all(|write| write.action == Action::Insert) || into.iter().any(is_cleared_cdc_write))
            && writes.iter().any(|write| reads(write, location) && write.target != *location)
    };
    let fills: Vec<_> =
        writes.iter().filter(|write| write.action == Action::Insert && is_staging(&write.target)).collect();
    let mut joined: Vec<_> = writes.iter().filter(|write| !is_staging(&write.target)).cloned().collect();
    for _ in 0..MAX_STAGING_DEPTH {
        let hop = |write: Write| {
            let earlier: Vec<_> = fills
                .iter()
                .filter(|fill| reads(&write, &fill.target))
                .map(|fill| write.resolve_staging(fill))
                .collect();
            if earlier.is_empty() { vec![write] } else { earlier }
        };
        joined = joined.into_iter().flat_map(hop).collect();
    }
    joined.retain(|write| write.get_operations().intersects(Operations::ALL));
    (
        joined,
        fills
            .iter()
            .map(|fill| (fill.target.clone(), fill.stream.steps.last().copied().into_iter().collect()))
            .collect(),
    )
}

type Outcome = Result<Option<ImportedTable>, &'static str>;

fn translate_cdc_load(load: &Load, all: &[Load], translated_loads: &[&Load], inventory: &Inventory) -> Outcome {
    let Input::Capture(_, instance) = &load.input else { return Ok(None) };
    let siblings = || all.iter().filter(|other| other.input == load.input);
    let staged =
        load.only_inserts() && (siblings().any(Load::collects_changes) || !load.list_clear_steps(inventory).is_empty());
    if staged && siblings().any(|other| !other.only_inserts()) {
        return Err("it collects changes in a table that none of these packages applies to the warehouse");
    }
    if translated_loads.iter().any(|other| if staged { other.input == load.input } else { other.target == load.target })
    {
        return if staged { Ok(None) } else { Err("another source loads the same warehouse table") };
    }
    let mut table = build_table(load, inventory);
    match all.iter().find_map(|other| find_initial_load_source(load, other)) {
        Some(source) => table.source = source.to_string(),
        None => {
            let (schema, name) = instance.split_once('_').unwrap_or(("dbo", instance));
            (table.source, table.capture_instance) = (TableName::new(schema, name).to_string(), Some(instance.clone()));
        }
    }
    if staged {
        let locations: Vec<_> = siblings().map(|other| other.target.table.to_string()).collect();
        let review = format!(
            "SSIS stages its changes in {}, and none of these packages applies them; name that package too, or write \
             `target` and `deletes`",
            locations.join(", ")
        );
        (table.target, table.columns, table.review) = (None, Columns::default(), vec![review]);
        (table.deletes, table.snapshot_reason) = (DeletePolicy::Hard, Some("its warehouse table is not known"));
    }
    Ok(Some(table))
}

/// The source table, if `copy` is the initial load of what `changes` keeps up.
fn find_initial_load_source<'a>(changes: &Load, copy: &'a Load) -> Option<&'a TableName> {
    let (Input::Capture(database, instance), Input::Table(TableLocation { table, database: own })) =
        (&changes.input, &copy.input)
    else {
        return None;
    };
    let named_after = eq_ignore_case(instance, &format!("{}_{}", table.schema.as_deref()?, table.name));
    (database == own && (copy.target == changes.target || named_after)).then_some(table)
}

fn translate_table_copy(load: &Load, translated_loads: &[&Load], inventory: &Inventory) -> Outcome {
    let Input::Table(source) = &load.input else { return Ok(None) };
    let steps: Vec<_> = load.list_steps().into_iter().map(|step| &inventory.steps[step]).collect();
    match translated_loads.iter().find(|other| other.target == load.target) {
        Some(other) if find_initial_load_source(other, load).is_some() => return Ok(None),
        Some(_) => return Err("another source loads the same warehouse table"),
        None => {}
    }
    if steps.iter().any(|step| step.status == StepStatus::Unsupported) || load.writes.iter().any(Write::is_filtered) {
        return Err("it copies a table through a filter or a component that is not translated");
    }
    let initial = load.only_inserts() && steps.iter().any(|step| step.in_initial_load);
    let replaces = !load.list_clear_steps(inventory).is_empty();
    if !load.writes.iter().any(|write| write.action == Action::Insert) || *source == load.target {
        return Err("it only changes rows that something else loads; `after` runs such SQL");
    }
    if load.only_inserts() && !initial && !replaces {
        return Err("it adds all rows of a table again on each run");
    }
    if !initial && !load.is_plain_copy(inventory) {
        return Err("it does more than copy one table");
    }
    let is_plain_copy = load.only_inserts() && !initial;
    let mut table = ImportedTable { source: source.table.to_string(), is_plain_copy, ..build_table(load, inventory) };
    if initial {
        table
            .review
            .push("only its initial load was found; name the incremental package too, or check `deletes`".to_owned());
        table.snapshot_reason = Some("none of these packages loads its changes");
    } else {
        table.capture = CaptureMethod::Full;
    }
    if initial || replaces {
        table.deletes = DeletePolicy::Hard;
    }
    Ok(Some(table))
}

/// All but the source's name.
fn build_table(load: &Load, inventory: &Inventory) -> ImportedTable {
    let refused = load
        .list_steps()
        .into_iter()
        .map(|step| &inventory.steps[step])
        .filter(|step| step.status == StepStatus::Unsupported);
    let mut review: Vec<_> =
        refused.map(|step| format!("its rows pass `{}`, which is not translated", step.summary.name)).collect();
    if load.writes.iter().any(Write::is_filtered) {
        review.push("a condition in its SQL is not translated; see `where`".to_owned());
    }
    let columns = Columns::from_writes(&load.writes, &mut review);
    let removes =
        |write: &Write| write.action == Action::Delete && write.get_operations().intersects(Operations::DELETES);
    let deletes = match load.writes.iter().any(removes) {
        true => DeletePolicy::Hard,
        false if columns.has_soft_deletes => DeletePolicy::Soft,
        false => DeletePolicy::Ignore,
    };
    if deletes == DeletePolicy::Ignore && load.is_captured() {
        review.push("nothing that applies deletes was found or understood; check `deletes`".to_owned());
    }
    ImportedTable {
        deletes,
        review,
        snapshot_reason: columns
            .has_unsupported_delete_marker
            .then_some("the rows that SSIS marked as deleted have to be found again"),
        columns,
        ..ImportedTable::new(load.target.clone(), load.list_steps())
    }
}
