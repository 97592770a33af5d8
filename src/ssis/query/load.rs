//! Translates one destination of a data flow, and the commands that update its table, into a query and its settings.

use sqlparser::ast::{AssignmentTarget, Expr, Statement, TableFactor, Value as Literal};

use super::data_type::TypeFamily;
use super::graph::{DataAccess, DataFlow, Node, Upsert};
use super::relation::{Relation, Value};
use super::scalar::Scalar;
use super::source_query::Namespace;
use super::translator::{Findings, Translator};
use crate::ssis::columns::Columns;
use crate::ssis::flow::{TableLocation, eq_ignore_case};
use crate::ssis::script::{get_last_part, is_clock_function, parse_statements};

/// The values of `ColumnType` in a Slowly Changing Dimension.
const KEY_ATTRIBUTE: &str = "1";
const CHANGING_ATTRIBUTE: &str = "2";
const HISTORICAL_ATTRIBUTE: &str = "3";

/// Pairs of a target's column and its value.
type Assignments = Vec<(String, Value)>;

pub struct Load<'a> {
    pub destination: &'a Node,
    pub target: &'a TableLocation,
    /// Without its common table expressions, which are in `findings`.
    pub select: String,
    pub column_names: Vec<String>,
    pub columns: Columns,
    pub findings: Findings,
    /// It inserts only the new versions of a dimension.
    pub is_new_version: bool,
}

struct LoadBuilder<'a> {
    translator: Translator<'a>,
    inserted: Assignments,
    /// The columns whose changes SSIS applies.
    updated_names: Vec<String>,
    columns: Columns,
}

pub fn translate_load<'a>(
    flow: &'a DataFlow,
    destination: &'a Node,
    target: &'a TableLocation,
    namespace: &'a Namespace<'a>,
) -> Load<'a> {
    let mut translator = Translator::new(flow, namespace, target);
    let relation = translator.evaluate_input(destination, destination.inputs.first());
    translator.findings.blockers.extend(flow.blocker.map(str::to_owned));
    if relation.is_stored {
        translator.add_blocker(destination, "inserts rows that are read from its own table");
    }
    let mapped_columns = destination.list_input_columns().iter();
    let inserted = mapped_columns.map(|column| (column.external_name.clone(), relation.get_value(&column.lineage_id)));
    let mut builder = LoadBuilder {
        translator,
        inserted: inserted.collect(),
        updated_names: Vec::new(),
        columns: Columns::default(),
    };
    for command in flow.nodes.iter().filter(|node| node.class == "OLEDBCommand") {
        builder.read_command(command);
    }
    if let Some(node_index) = builder.translator.findings.dimension_node {
        builder.read_dimension_settings(&flow.nodes[node_index]);
    }
    if let Some(upsert) = &flow.upsert {
        builder.read_upsert(upsert);
    }
    builder.read_load_time_columns();
    builder.read_key();
    builder.build_load(destination, &relation)
}

impl<'a> LoadBuilder<'a> {
    fn add_review(&mut self, note: String) {
        self.translator.findings.review.push(note);
    }

    fn find_inserted(&self, column_name: &str) -> Option<&(String, Value)> {
        self.inserted.iter().find(|(name, _)| eq_ignore_case(name, column_name))
    }

    /// nightload maintains the column, so the query does not return it.
    fn set_metadata_column(&mut self, role: &'static str, column_name: &str) {
        self.inserted.retain(|(name, _)| !eq_ignore_case(name, column_name));
        self.columns.metadata_columns.insert(role, Some(column_name.to_owned()));
    }

    /// Accounts for `command` if it updates the target. Any other is reported as SQL that is not translated.
    fn read_command(&mut self, command: &Node) {
        let Translator { flow, namespace, target, .. } = self.translator;
        let mut translator = Translator::new(flow, namespace, target);
        let input = translator.evaluate_input(command, command.inputs.first());
        let Some(assignments) = parse_update(command, target, &input) else { return };
        self.translator.findings.steps.extend(translator.findings.steps);
        for (name, value) in assignments {
            if input.is_new_version {
                self.read_version_end(command, &name, &value);
            } else if self.find_inserted(&name).is_some_and(|(_, inserted)| *inserted == value) {
                self.updated_names.push(name);
            } else if value == Value::LoadTime && !self.columns.metadata_columns.contains_key("changed_at") {
                self.set_metadata_column("changed_at", &name);
            } else {
                self.add_review(format!(
                    "`{}` sets {name} to another value than an insert does, which is not translated",
                    command.name
                ));
            }
        }
    }

    /// `value` is what `command` writes to a column of the version that it closes.
    fn read_version_end(&mut self, command: &Node, column_name: &str, value: &Value) {
        match value {
            Value::LoadTime if !self.columns.metadata_columns.contains_key("valid_to") => {
                self.set_metadata_column("valid_to", column_name);
            }
            Value::Sql(scalar) if scalar.parse_boolean() == Some(false) => {
                self.set_metadata_column("is_current", column_name)
            }
            _ => self
                .translator
                .add_blocker(command, &format!("marks old versions in {column_name} in a way that has no translation")),
        }
    }

    fn read_dimension_settings(&mut self, dimension: &Node) {
        let list_attributes = |column_type: &str| -> Vec<String> {
            let columns = dimension.list_input_columns().iter();
            let matching = columns.filter(|column| column.properties.get_text("ColumnType") == column_type);
            matching.map(|column| column.external_name.clone()).collect()
        };
        self.translator.findings.key = list_attributes(KEY_ATTRIBUTE);
        self.columns.is_dimension = true;
        self.columns.history = list_attributes(HISTORICAL_ATTRIBUTE);
        if self.columns.history.is_empty() {
            return;
        }
        self.updated_names.extend(self.columns.history.clone());
        if dimension.properties.is_true("UpdateChangingAttributeHistory") {
            self.columns.overwrite = list_attributes(CHANGING_ATTRIBUTE);
        }
        // The wizard writes `[start] IS NOT NULL AND [end] IS NULL`.
        let current_condition = dimension.properties.get_text("CurrentRowWhere");
        let start_column =
            current_condition.split_once(" IS NOT NULL").map(|(name, _)| name.trim_matches(['[', ']']).to_owned());
        let first_load_time =
            self.inserted.iter().find(|(_, value)| *value == Value::LoadTime).map(|(name, _)| name.clone());
        if let Some(column_name) = start_column.or(first_load_time) {
            self.set_metadata_column("valid_from", &column_name);
        }
        let metadata_columns = &mut self.columns.metadata_columns;
        metadata_columns.entry("is_current").or_insert(None);
        let note = match metadata_columns.contains_key("valid_from") && metadata_columns.contains_key("valid_to") {
            true => "versions will be dated by the source's commit time in UTC, not the time of the load",
            false => {
                "SSIS does not date its versions; nightload adds valid_from and valid_to, which old versions need too"
            }
        };
        self.add_review(note.to_owned());
    }

    fn read_upsert(&mut self, upsert: &Upsert) {
        let findings = &mut self.translator.findings;
        findings.key.clone_from(&upsert.key);
        findings.inserts_only_new_rows = true;
        findings.deletes_missing_rows = upsert.deletes_missing_rows;
        self.updated_names.clone_from(&upsert.updated_names);
        if let Some(column_name) = &upsert.update_time_column {
            self.set_metadata_column("changed_at", column_name);
        }
        if upsert.is_conditional {
            self.add_review("its MERGE updates under a condition; nightload updates each row that differs".to_owned());
        }
    }

    fn read_load_time_columns(&mut self) {
        let load_time_columns: Vec<_> = self.inserted.extract_if(.., |(_, value)| *value == Value::LoadTime).collect();
        for (name, _) in load_time_columns {
            if self.columns.metadata_columns.contains_key("changed_at") {
                self.add_review(format!("nothing fills {name} any more, which had the time of the load"));
            } else {
                self.set_metadata_column("changed_at", &name);
            }
        }
        if let Some(Some(name)) = self.columns.metadata_columns.get("changed_at") {
            self.add_review(format!("{name} will hold the source's commit time in UTC, not the time of the load"));
        }
    }

    fn read_key(&mut self) {
        let key = self.translator.findings.key.clone();
        for name in key.iter().chain(&self.columns.history).chain(&self.columns.overwrite) {
            if self.find_inserted(name).is_none() {
                self.translator
                    .findings
                    .blockers
                    .push(format!("SSIS compares rows by `{name}`, which it does not insert"));
            }
        }
        let is_updated = |name: &str| key.iter().chain(&self.updated_names).any(|other| eq_ignore_case(other, name));
        let names = self.inserted.iter().map(|(name, _)| name.as_str());
        let stale_names: Vec<_> = names.filter(|name| !is_updated(name)).collect();
        if !key.is_empty() && !stale_names.is_empty() {
            self.add_review(format!("SSIS does not update {}; nightload will", stale_names.join(", ")));
        }
        self.columns.key = key;
    }

    fn build_load(self, destination: &'a Node, relation: &Relation) -> Load<'a> {
        let Self { mut translator, inserted, columns, .. } = self;
        if inserted.is_empty() {
            translator.add_blocker(destination, "has no column mappings");
        }
        let mut select_list = Vec::new();
        for (name, value) in inserted {
            let sql = translator.require_sql(&format!("the column {name}"), value).sql;
            select_list.push((name, sql));
        }
        // The designer stores mappings in the order in which they were drawn.
        let table_columns = destination.inputs.first().map_or(&[][..], |input| &input.external_columns);
        select_list.sort_by_key(|(name, _)| table_columns.iter().position(|(table_column, _)| table_column == name));
        Load {
            destination,
            target: translator.target,
            select: relation.render_select(&select_list),
            column_names: select_list.into_iter().map(|(name, _)| name).collect(),
            columns,
            findings: translator.findings,
            is_new_version: relation.is_new_version,
        }
    }
}

/// What `command` assigns, if it is one plain UPDATE of `target`. `input` has the values of its parameters.
fn parse_update(command: &Node, target: &TableLocation, input: &Relation) -> Option<Assignments> {
    let Ok(DataAccess::Sql { database, text }) = &command.access else { return None };
    let statements = parse_statements(text).ok()?;
    let [Statement::Update(update)] = statements.as_slice() else { return None };
    let TableFactor::Table { name, .. } = &update.table.relation else { return None };
    if update.from.is_some() || TableLocation::parse(&name.to_string(), database)? != *target {
        return None;
    }
    let mut assignments = Assignments::new();
    for assignment in &update.assignments {
        let AssignmentTarget::ColumnName(column_name) = &assignment.target else { return None };
        let value = match &assignment.value {
            Expr::Value(literal) => match &literal.value {
                Literal::Placeholder(mark) => {
                    let parameter = mark.replace('?', "Param_");
                    let column =
                        command.list_input_columns().iter().find(|column| column.external_name == parameter)?;
                    input.get_value(&column.lineage_id)
                }
                constant => Value::Sql(Scalar::new(constant.to_string(), TypeFamily::Other)),
            },
            Expr::Function(call) if is_clock_function(&call.name) => Value::LoadTime,
            _ => Value::Unsupported(String::new()),
        };
        assignments.push((get_last_part(column_name), value));
    }
    Some(assignments)
}
