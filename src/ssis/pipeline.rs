//! Reads a data flow, following the rows and their columns from each source to each destination.

use std::collections::HashMap;

use nightload_core::model::name;

use super::connection::Database;
use super::flow::{Action, Input, OPERATION, Operations, Origin, Stream, TableLocation, Values, Write};
use super::package::{Reader, get_short_class_name};
use super::query::graph::{DataAccess, DataFlow, Node};
use super::side_effects::SideEffect;
use super::sql;
use super::xml::{Element, ElementExt};

/// SQL Server 2012 names its components by GUIDs, which start like this.
const CLASSES_2012: [(&str, &str); 12] = [
    ("{165A526D", "OLEDBSource"),
    ("{4ADA7EAA", "OLEDBDestination"),
    ("{93FFEC66", "OLEDBCommand"),
    ("{E2697D8C", "RowCount"),
    ("{EC139FBC", "Multicast"),
    ("{B594E9A8", "UnionAll"),
    ("{49928E82", "DerivedColumn"),
    ("{7F88F654", "ConditionalSplit"),
    ("{671046B0", "Lookup"),
    ("{5B1A3FF5", "Sort"),
    ("{D23FD76B", "FlatFileSource"),
    ("{8DA75FED", "FlatFileDestination"),
];
/// Paths that fork and join again multiply; no real data flow has this many routes.
const MAX_VISITS: usize = 10_000;

/// The origin of each column in the flow, by its lineage id.
type Lineage<'a> = HashMap<&'a str, Origin>;

struct Component<'a> {
    element: Element<'a>,
    name: String,
    class: &'a str,
    step: usize,
}

pub fn read_data_flow(reader: &mut Reader<'_>, flow: Element<'_>, task: &str) {
    let elements = flow.find_all("components/component");
    let components: Vec<_> = elements.into_iter().map(|element| Component::new(reader, element, task)).collect();
    let paths = flow.find_all("paths/path");
    record_graph(reader, flow, &components, &paths);
    let mut pending = Vec::new();
    for component in &components {
        match component.read_source(reader) {
            Ok(Some((stream, lineage))) => pending.push((component, stream, lineage)),
            Ok(None) => {}
            Err(reason) => reader.inventory.set_reason(&[component.step], &reason),
        }
    }
    let mut visits = 0;
    while let Some((component, stream, lineage)) = pending.pop() {
        // Error outputs are not followed: a row that fails stops a nightload run.
        for output in
            component.element.find_all("outputs/output").into_iter().filter(|output| !output.is_set("isErrorOut"))
        {
            let Some(path) = paths.iter().find(|path| path.get_attribute("startId") == output.get_attribute("refId"))
            else {
                continue;
            };
            let inputs = components
                .iter()
                .flat_map(|next| next.element.find_all("inputs/input").into_iter().map(move |input| (next, input)));
            for (next, input) in inputs.filter(|(_, input)| input.get_attribute("refId") == path.get_attribute("endId"))
            {
                visits += 1;
                if visits > MAX_VISITS {
                    reader.add_unsupported_step(task, "its paths form a loop, or are too many to follow");
                    return;
                }
                let (mut stream, mut lineage) = (stream.clone(), lineage.clone());
                stream.tests.extend(component.get_output_filter(output, &lineage));
                stream.steps.push(next.step);
                if let Err(reason) = next.read_input(reader, input, &stream, &mut lineage) {
                    reader.inventory.set_reason(&stream.steps, &reason);
                }
                pending.push((next, stream, lineage));
            }
        }
    }
}

/// Keeps the data flow for the translation into queries, which needs to know the other packages first.
fn record_graph(reader: &mut Reader<'_>, flow: Element<'_>, components: &[Component<'_>], paths: &[Element<'_>]) {
    let mut nodes = Vec::new();
    for component in components {
        let access = component.read_access(reader);
        let node = Node::read(component.element, component.class, component.step, access);
        let side_effect = match (&node.access, node.get_destination()) {
            (Ok(DataAccess::Sql { database, text }), _) if node.class == "OLEDBCommand" => {
                Some((database, text.clone()))
            }
            (_, Some(target)) => Some((&target.database, name::double_quote(&target.table.name))),
            _ => None,
        };
        reader
            .inventory
            .side_effects
            .extend(side_effect.map(|(database, sql)| SideEffect::new(node.step, database, &sql)));
        nodes.push(node);
    }
    let has_expression = flow.ancestors().take(3).any(|task| task.find_first("PropertyExpression").is_some());
    let blocker = if flow.ancestors().any(|container| container.get_attribute("CreationName").contains("LOOP")) {
        Some("its data flow runs in a loop")
    } else if has_expression || components.iter().any(Component::reads_variable) {
        Some("SSIS sets a query, a table name or another property at run time; the saved value was used")
    } else {
        None
    };
    reader.inventory.data_flows.push(DataFlow::new(nodes, paths, blocker));
}

impl<'a> Component<'a> {
    fn new(reader: &mut Reader<'_>, element: Element<'a>, task: &str) -> Self {
        let id = Some(element.get_property("UserComponentTypeName")).filter(|name| !name.is_empty());
        let id = id.unwrap_or(element.get_attribute("componentClassID"));
        let known = CLASSES_2012.iter().find(|(guid, _)| id.to_uppercase().starts_with(guid));
        let (class, name) = (
            known.map_or(get_short_class_name(id), |known| known.1),
            format!("{task}\\{}", element.get_attribute("name")),
        );
        let step = match class {
            "CdcSourceComponent"
            | "CdcSplitterComponent"
            | "OLEDBSource"
            | "DataReaderSourceAdapter"
            | "OLEDBDestination"
            | "ADONETDestination"
            | "OLEDBCommand"
            | "RowCount"
            | "Multicast"
            | "UnionAll"
            | "DataConvert" => reader.add_step(&name),
            "DerivedColumn"
                if list_derived_columns(element).all(|(_, expression)| parse_origin(expression, &[]).is_some()) =>
            {
                reader.add_step(&name)
            }
            "DerivedColumn" => {
                reader.add_unsupported_step(&name, "it computes columns; write them in SQL under `select`")
            }
            "ConditionalSplit"
                if list_conditions(element).all(|(_, condition)| parse_operation_filter(condition).is_some()) =>
            {
                reader.add_step(&name)
            }
            "ConditionalSplit" => {
                reader.add_unsupported_step(&name, "it routes rows by their values; write that in SQL under `where`")
            }
            "Lookup" => reader.add_unsupported_step(&name, "a lookup; write it as `lookup` or `join`"),
            "SCD" => reader.add_unsupported_step(&name, "a slowly changing dimension; write it as `history`"),
            _ => reader.add_unsupported_step(&name, &format!("a component of the kind {class}")),
        };
        Self { element, name, class, step }
    }

    fn find_database(&self, reader: &mut Reader<'_>) -> Result<Database, String> {
        let connection = self.element.find_first("connections/connection").ok_or("it has no connection")?;
        reader.find_database(connection.get_attribute("connectionManagerRefId"))
    }

    /// The table that a source or destination names, or `None` if it has a query.
    fn find_table(&self, reader: &mut Reader<'_>, database: &Database) -> Result<Option<TableLocation>, String> {
        let name = match (self.class, self.element.get_property("AccessMode")) {
            (_, "2") | ("OLEDBSource", "3") => return Ok(None),
            (_, "1" | "4") => {
                reader.find_variable(self.element, self.element.get_property("OpenRowsetVariable"), &self.name)?
            }
            ("OLEDBSource" | "OLEDBDestination", _) => self.element.get_property("OpenRowset"),
            _ => self.element.get_property("TableOrViewName"),
        };
        Ok(Some(TableLocation::parse(name, database).ok_or("it names no table of its own server")?))
    }

    /// Whether its table name or query comes from a variable.
    fn reads_variable(&self) -> bool {
        let access_mode = self.element.get_property("AccessMode");
        matches!((self.class, access_mode), ("OLEDBSource", "1" | "3") | ("OLEDBDestination", "1" | "4"))
    }

    fn read_access(&self, reader: &mut Reader<'_>) -> Result<DataAccess, String> {
        let is_adapter =
            matches!(self.class, "OLEDBSource" | "DataReaderSourceAdapter" | "OLEDBDestination" | "ADONETDestination");
        if !is_adapter && !matches!(self.class, "Lookup" | "SCD" | "OLEDBCommand" | "CdcSourceComponent") {
            return Err(format!("it is a component of the kind {}", self.class));
        }
        let database = self.find_database(reader)?;
        if is_adapter && let Some(location) = self.find_table(reader, &database)? {
            return Ok(DataAccess::Table(location));
        }
        Ok(DataAccess::Sql { database, text: self.read_sql(reader)?.to_owned() })
    }

    fn read_sql(&self, reader: &mut Reader<'_>) -> Result<&'a str, String> {
        match self.element.get_property("AccessMode") {
            "3" => reader.find_variable(self.element, self.element.get_property("SqlCommandVariable"), &self.name),
            _ => Ok(self.element.get_property("SqlCommand")),
        }
    }

    fn read_source(&self, reader: &mut Reader<'_>) -> Result<Option<(Stream, Lineage<'a>)>, String> {
        if !matches!(self.class, "CdcSourceComponent" | "OLEDBSource" | "DataReaderSourceAdapter") {
            return Ok(None);
        }
        let (element, database) = (self.element, self.find_database(reader)?);
        let (mut stream, selected) = if self.class == "CdcSourceComponent" {
            (Stream::from(Input::Capture(database, element.get_property("CaptureInstance").to_owned())), Values::new())
        } else if let Some(location) = self.find_table(reader, &database)? {
            (Stream::from(Input::Table(location)), Values::new())
        } else {
            sql::parse_source_query(self.read_sql(reader)?, &database)?
        };
        let mut lineage = Lineage::new();
        for output in element.find_all("outputs/output").into_iter().filter(|output| !output.is_set("isErrorOut")) {
            let own = |name: &str| {
                selected.iter().find(|value| super::flow::eq_ignore_case(&value.0, name)).map(|value| value.1.clone())
            };
            for column in output.find_all("outputColumns/outputColumn") {
                let name = find_external_name(output, column).unwrap_or(column.get_attribute("name"));
                lineage.insert(
                    column.get_attribute("lineageId"),
                    own(name).unwrap_or_else(|| Origin::Column(name.to_owned())),
                );
            }
            if selected.is_empty() {
                let columns = output.find_all("externalMetadataColumns/externalMetadataColumn");
                stream.columns = columns.iter().map(|column| column.get_attribute("name").to_owned()).collect();
            }
        }
        stream.steps.push(self.step);
        Ok(Some((stream, lineage)))
    }

    /// Which rows leave by this output.
    fn get_output_filter(&self, output: Element<'_>, lineage: &Lineage<'_>) -> Option<(Origin, Operations)> {
        let operation = Origin::Column(OPERATION.to_owned());
        let operations = match (self.class, output.get_attribute("name")) {
            ("CdcSplitterComponent", "InsertOutput") => Operations::from_codes([2]),
            ("CdcSplitterComponent", "UpdateOutput") => Operations::UPDATES,
            ("CdcSplitterComponent", "DeleteOutput") => Operations::DELETES,
            ("ConditionalSplit", _) if lineage.values().any(|origin| *origin == operation) => {
                // A row leaves by the first output whose condition it meets, or else by the default one.
                let order = |output: Element<'_>| output.get_property("EvaluationOrder").parse().unwrap_or(u32::MAX);
                let mut operations =
                    parse_operation_filter(output.get_property("FriendlyExpression")).unwrap_or(Operations::ALL);
                for (_, earlier) in list_conditions(self.element).filter(|(other, _)| order(*other) < order(output)) {
                    operations = operations.without(parse_operation_filter(earlier)?);
                }
                operations
            }
            _ => return None,
        };
        Some((operation, operations))
    }

    /// Records the write of a destination, or updates `lineage` with the columns of a transformation.
    fn read_input(
        &self,
        reader: &mut Reader<'_>,
        input: Element<'a>,
        stream: &Stream,
        lineage: &mut Lineage<'a>,
    ) -> Result<(), String> {
        let columns = input.find_all("inputColumns/inputColumn");
        let find_origin = |lineage: &Lineage<'_>, id: &str| lineage.get(id).cloned().unwrap_or(Origin::Unknown);
        let mapped = |column: &Element<'_>| {
            Some((
                find_external_name(input, *column)?.to_owned(),
                find_origin(lineage, column.get_attribute("lineageId")),
            ))
        };
        let values: Values = columns.iter().filter_map(mapped).collect();
        match self.class {
            "OLEDBDestination" | "ADONETDestination" => {
                let database = self.find_database(reader)?;
                let target = self.find_table(reader, &database)?.ok_or("its destination is a query")?;
                if values.is_empty() {
                    return Err("its destination has no column mappings".to_owned());
                }
                let write =
                    Write { stream: stream.clone(), target, action: Action::Insert, values, key: Values::new() };
                reader.inventory.writes.push(write);
            }
            "OLEDBCommand" => {
                let database = self.find_database(reader)?;
                reader.read_statements(
                    self.element.get_property("SqlCommand"),
                    &self.name,
                    &database,
                    Some((stream, &values)),
                )?;
            }
            "UnionAll" => {
                let merged = |column: &Element<'a>| {
                    (
                        parse_lineage_id(column.get_property("OutputColumnLineageID")),
                        find_origin(lineage, column.get_attribute("lineageId")),
                    )
                };
                *lineage = columns.iter().map(merged).collect();
            }
            "DataConvert" => {
                for column in self.element.find_all("outputs/output/outputColumns/outputColumn") {
                    let origin =
                        find_origin(lineage, parse_lineage_id(column.get_property("SourceInputColumnLineageID")));
                    lineage.insert(column.get_attribute("lineageId"), origin);
                }
            }
            _ => {
                let named: Vec<_> = columns
                    .iter()
                    .map(|column| {
                        (column.get_attribute("cachedName"), find_origin(lineage, column.get_attribute("lineageId")))
                    })
                    .collect();
                for column in columns.iter().filter(|column| column.get_attribute("usageType") == "readWrite") {
                    lineage.remove(column.get_attribute("lineageId"));
                }
                for (column, expression) in list_derived_columns(self.element).filter(|_| self.class == "DerivedColumn")
                {
                    lineage.insert(
                        column.get_attribute("lineageId"),
                        parse_origin(expression, &named).unwrap_or(Origin::Unknown),
                    );
                }
            }
        }
        Ok(())
    }
}

/// What the database calls a column of this input or output.
pub fn find_external_name<'a>(port: Element<'a>, column: Element<'_>) -> Option<&'a str> {
    let mut known = port.find_all("externalMetadataColumns/externalMetadataColumn").into_iter();
    known
        .find(|known| known.get_attribute("refId") == column.get_attribute("externalMetadataColumnId"))
        .map(|known| known.get_attribute("name"))
}

/// The lineage id in `#{id}`.
pub fn parse_lineage_id(text: &str) -> &str {
    text.strip_prefix("#{").and_then(|id| id.strip_suffix('}')).unwrap_or(text)
}

fn pair_with_expressions(elements: Vec<Element<'_>>) -> impl Iterator<Item = (Element<'_>, &str)> {
    elements
        .into_iter()
        .map(|element| (element, element.get_property("FriendlyExpression")))
        .filter(|pair| !pair.1.is_empty())
}

fn list_conditions(split: Element<'_>) -> impl Iterator<Item = (Element<'_>, &str)> {
    pair_with_expressions(split.find_all("outputs/output"))
}

/// The columns that a Derived Column adds or replaces.
fn list_derived_columns(component: Element<'_>) -> impl Iterator<Item = (Element<'_>, &str)> {
    let (added, replaced) = ("outputs/output/outputColumns/outputColumn", "inputs/input/inputColumns/inputColumn");
    pair_with_expressions([component.find_all(added), component.find_all(replaced)].concat())
}

/// Reads an SSIS expression that is a constant, the time, or one of the `inputs` unchanged.
fn parse_origin(expression: &str, inputs: &[(&str, Origin)]) -> Option<Origin> {
    let word = expression.strip_prefix("(DT_BOOL)").unwrap_or(expression).trim();
    let text =
        word.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).filter(|text| !text.contains(['"', '\\']));
    let column = word.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).filter(|name| !name.contains(']'));
    let column = column.or(Some(word).filter(|word| word.chars().all(|c| c.is_alphanumeric() || c == '_')));
    Some(match word.to_uppercase().as_str() {
        "GETDATE()" | "GETUTCDATE()" | "@[SYSTEM::STARTTIME]" | "@[SYSTEM::CONTAINERSTARTTIME]" => Origin::Now,
        "TRUE" => Origin::Constant("1".to_owned()),
        "FALSE" => Origin::Constant("0".to_owned()),
        _ if word.parse::<i64>().is_ok() => Origin::Constant(word.to_owned()),
        _ => match text {
            Some(text) => Origin::Constant(format!("N'{}'", text.replace('\'', "''"))),
            None => {
                let column = column?;
                inputs.iter().find(|input| input.0 == column).map_or(Origin::Unknown, |input| input.1.clone())
            }
        },
    })
}

/// Reads an SSIS condition such as `[__$operation] == 2 || [__$operation] == 4`.
fn parse_operation_filter(condition: &str) -> Option<Operations> {
    let plain = condition.replace(['[', ']', '(', ')', ' '], "");
    let code = |test: &str| test.strip_prefix(OPERATION)?.strip_prefix("==")?.parse().ok();
    plain.split("||").map(code).collect::<Option<Vec<_>>>().map(Operations::from_codes)
}
