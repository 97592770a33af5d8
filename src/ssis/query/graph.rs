//! A data flow as a graph of components, which outlives the XML document that it was read from.
//!
//! Ports are identified by their index, since Visual Studio localizes their names.

use std::collections::HashMap;

use super::data_type::DataType;
use crate::ssis::connection::Database;
use crate::ssis::flow::TableLocation;
use crate::ssis::xml::{Element, ElementExt};

pub struct DataFlow {
    pub nodes: Vec<Node>,
    /// The reason that the saved definition may not be what runs.
    pub blocker: Option<&'static str>,
    /// Set if the flow stands for a MERGE.
    pub upsert: Option<Upsert>,
}

/// What a MERGE does with the rows that its target has already.
#[derive(Default)]
pub struct Upsert {
    pub key: Vec<String>,
    pub updated_names: Vec<String>,
    /// The column that an update sets to the current time.
    pub update_time_column: Option<String>,
    /// It updates only the rows that meet a condition.
    pub is_conditional: bool,
    pub deletes_missing_rows: bool,
}

/// What a source, a destination, a lookup or a command accesses.
#[derive(Clone)]
pub enum DataAccess {
    Table(TableLocation),
    Sql { database: Database, text: String },
}

impl DataAccess {
    pub fn get_database(&self) -> &Database {
        match self {
            Self::Table(TableLocation { database, .. }) | Self::Sql { database, .. } => database,
        }
    }
}

#[derive(Default, Clone)]
pub struct Properties(HashMap<String, String>);

impl Properties {
    fn read(element: Element<'_>) -> Self {
        let properties = element.find_all("properties/property").into_iter();
        let read_entry = |property: Element<'_>| {
            (property.get_attribute("name").to_owned(), property.text().unwrap_or_default().trim().to_owned())
        };
        Self(properties.map(read_entry).collect())
    }

    /// A missing property reads as the empty text.
    pub fn get_text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get_text(name).eq_ignore_ascii_case("true")
    }

    /// The id in a property whose value is `#{id}`.
    pub fn get_id(&self, name: &str) -> &str {
        crate::ssis::pipeline::parse_lineage_id(self.get_text(name))
    }
}

pub struct Node {
    pub name: String,
    pub class: String,
    /// The index in `Inventory::steps`.
    pub step: usize,
    pub properties: Properties,
    /// Or the reason that it is not known.
    pub access: Result<DataAccess, String>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Node {
    pub fn read(element: Element<'_>, class: &str, step: usize, access: Result<DataAccess, String>) -> Self {
        let read_ports = |path| element.find_all(path).into_iter().map(Port::read).collect();
        Self {
            name: element.get_attribute("name").to_owned(),
            class: class.to_owned(),
            step,
            properties: Properties::read(element),
            access,
            inputs: read_ports("inputs/input"),
            outputs: read_ports("outputs/output"),
        }
    }

    /// The table that this node inserts into, if it is a destination.
    pub fn get_destination(&self) -> Option<&TableLocation> {
        match (self.class.as_str(), &self.access) {
            ("OLEDBDestination" | "ADONETDestination", Ok(DataAccess::Table(location))) => Some(location),
            _ => None,
        }
    }

    pub fn list_input_columns(&self) -> &[PortColumn] {
        self.inputs.first().map_or(&[], |input| &input.columns)
    }
}

#[derive(Clone, Copy)]
pub struct OutputId {
    pub node: usize,
    pub output: usize,
}

#[derive(Default)]
pub struct Port {
    pub id: String,
    pub is_error_output: bool,
    pub error_disposition: String,
    pub properties: Properties,
    pub columns: Vec<PortColumn>,
    /// The columns of the table or query.
    pub external_columns: Vec<(String, DataType)>,
    /// For an input, the output that is connected to it.
    pub upstream: Option<OutputId>,
}

impl Port {
    fn read(element: Element<'_>) -> Self {
        let columns = [element.find_all("inputColumns/inputColumn"), element.find_all("outputColumns/outputColumn")];
        let external_columns = element.find_all("externalMetadataColumns/externalMetadataColumn").into_iter();
        let read_external = |column: Element<'_>| (column.get_attribute("name").to_owned(), DataType::read(column));
        Self {
            id: element.get_attribute("refId").to_owned(),
            is_error_output: element.is_set("isErrorOut"),
            error_disposition: element.get_attribute("errorRowDisposition").to_owned(),
            properties: Properties::read(element),
            columns: columns.concat().into_iter().map(|column| PortColumn::read(element, column)).collect(),
            external_columns: external_columns.map(read_external).collect(),
            upstream: None,
        }
    }
}

#[derive(Default, Clone)]
pub struct PortColumn {
    pub id: String,
    /// Identifies the column's values throughout the data flow.
    pub lineage_id: String,
    /// What the database calls the column, or else what the data flow does.
    pub external_name: String,
    pub data_type: DataType,
    /// The component replaces the values of this input column.
    pub is_replaced: bool,
    pub ignores_truncation: bool,
    /// The 1-based position in the sort key of a Merge Join's input, or 0.
    pub sort_position: usize,
    pub properties: Properties,
}

impl PortColumn {
    fn read(port: Element<'_>, element: Element<'_>) -> Self {
        let external_name = crate::ssis::pipeline::find_external_name(port, element);
        Self {
            id: element.get_attribute("refId").to_owned(),
            lineage_id: element.get_attribute("lineageId").to_owned(),
            external_name: external_name.unwrap_or(element.get_attribute("name")).to_owned(),
            data_type: DataType::read(element),
            is_replaced: element.get_attribute("usageType") == "readWrite",
            ignores_truncation: element.get_attribute("truncationRowDisposition") == "IgnoreFailure",
            // A descending key has a negative position.
            sort_position: element.get_attribute("cachedSortKeyPosition").trim_start_matches('-').parse().unwrap_or(0),
            properties: Properties::read(element),
        }
    }
}

impl DataFlow {
    /// `paths` are the `path` elements that connect `nodes`.
    pub fn new(mut nodes: Vec<Node>, paths: &[Element<'_>], blocker: Option<&'static str>) -> Self {
        let mut outputs = HashMap::new();
        for (node_index, node) in nodes.iter().enumerate() {
            for (output, port) in node.outputs.iter().enumerate() {
                outputs.insert(port.id.clone(), OutputId { node: node_index, output });
            }
        }
        for input in nodes.iter_mut().flat_map(|node| &mut node.inputs) {
            let path = paths.iter().find(|path| path.get_attribute("endId") == input.id);
            input.upstream = path.and_then(|path| outputs.get(path.get_attribute("startId")).copied());
        }
        Self { nodes, blocker, upsert: None }
    }

    pub fn reads_cdc(&self) -> bool {
        self.nodes.iter().any(|node| node.class == "CdcSourceComponent")
    }

    /// The equivalent of `INSERT INTO target (column_names) query`, where `query` has columns of those names.
    pub fn from_insert(step: usize, query: DataAccess, target: TableLocation, column_names: &[String]) -> Self {
        let build_column = |name: &String| PortColumn {
            lineage_id: name.clone(),
            external_name: name.clone(),
            ..PortColumn::default()
        };
        let build_port =
            |upstream| Port { columns: column_names.iter().map(build_column).collect(), upstream, ..Port::default() };
        let build_node = |class: &str, access, inputs, outputs| Node {
            name: "SQL".to_owned(),
            class: class.to_owned(),
            step,
            properties: Properties::default(),
            access: Ok(access),
            inputs,
            outputs,
        };
        let input = build_port(Some(OutputId { node: 0, output: 0 }));
        let source = build_node("OLEDBSource", query, Vec::new(), vec![build_port(None)]);
        let destination = build_node("OLEDBDestination", DataAccess::Table(target), vec![input], Vec::new());
        Self { nodes: vec![source, destination], blocker: None, upsert: None }
    }
}
