//! What the packages do, as writes of some rows of an input to a table.

use std::fmt;

use nightload_core::model::{TableName, name};
use serde::Serialize;

use super::connection::Database;
use super::query::graph::DataFlow;
use super::side_effects::SideEffect;

pub const OPERATION: &str = "__$operation";

pub fn eq_ignore_case(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}

#[derive(Debug, Clone)]
pub struct TableLocation {
    pub database: Database,
    pub table: TableName,
}

impl PartialEq for TableLocation {
    fn eq(&self, other: &Self) -> bool {
        self.database == other.database && eq_ignore_case(&self.table.to_string(), &other.table.to_string())
    }
}

impl TableLocation {
    /// Reads `[database.][schema.]table`. A table of a linked server has no location.
    pub fn parse(text: &str, database: &Database) -> Option<Self> {
        let mut parts =
            name::split_qualified_name(text).into_iter().rev().map(|part| Some(part).filter(|part| !part.is_empty()));
        let (table, schema) = (parts.next()??, parts.next().flatten().unwrap_or_else(|| "dbo".to_owned()));
        let database = parts.next().flatten().map_or_else(|| database.clone(), |name| database.with_name(&name));
        parts.next().is_none().then(|| Self { database, table: TableName::new(schema, table) })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    /// The changes of a capture instance.
    Capture(Database, String),
    Table(TableLocation),
}

impl Input {
    pub fn database(&self) -> &Database {
        match self {
            Self::Capture(database, _) | Self::Table(TableLocation { database, .. }) => database,
        }
    }
}

/// Where a value comes from.
#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// A column of the input.
    Column(String),
    /// A literal, in T-SQL.
    Constant(String),
    Now,
    Unknown,
}

/// A set of the codes in `__$operation`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Operations(u8);

impl Operations {
    pub const DELETES: Self = Self(1 << 1);
    /// Net changes "with merge" give inserts and updates one code, 5.
    pub const INSERTS: Self = Self(1 << 2 | 1 << 5);
    pub const UPDATES: Self = Self(1 << 3 | 1 << 4 | 1 << 5);
    pub const ALL: Self = Self(0b11_1110);

    pub fn from_codes(codes: impl IntoIterator<Item = u8>) -> Self {
        Self(codes.into_iter().filter(|code| (1..=5).contains(code)).fold(0, |set, code| set | 1 << code))
    }

    pub fn intersect(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// The rows that a data flow carries from an input.
#[derive(Debug, Clone)]
pub struct Stream {
    pub input: Input,
    /// The input's columns, where the package records them.
    pub columns: Vec<String>,
    /// Conditions that a value be one of a few codes. They only mean something if it is `__$operation`.
    pub tests: Vec<(Origin, Operations)>,
    /// The tasks and components that the rows have passed.
    pub steps: Vec<usize>,
}

impl Stream {
    pub fn from(input: Input) -> Self {
        Self { input, columns: Vec::new(), tests: Vec::new(), steps: Vec::new() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Insert,
    Update,
    Delete,
}

/// Target columns with their values.
pub type Values = Vec<(String, Origin)>;

#[derive(Debug, Clone)]
pub struct Write {
    pub stream: Stream,
    pub target: TableLocation,
    pub action: Action,
    /// For an insert, none means every column under its own name.
    pub values: Values,
    /// What an update or delete finds its rows by.
    pub key: Values,
}

impl Write {
    pub fn get_operations(&self) -> Operations {
        let tests = self.stream.tests.iter().filter(|test| is_operation(&test.0));
        tests.fold(Operations::ALL, |all, test| all.intersect(test.1))
    }

    /// Whether it leaves rows out by anything but their operation.
    pub fn is_filtered(&self) -> bool {
        !self.stream.tests.iter().all(|test| is_operation(&test.0))
    }

    /// An update that carries over neither a value nor a delete: it closes a version, or annotates staged rows.
    pub fn sets_only_metadata(&self) -> bool {
        let copies = self.values.iter().any(|value| matches!(value.1, Origin::Column(_)));
        self.action == Action::Update && !copies && self.get_operations() != Operations::DELETES
    }

    /// This write, which reads a staging table, as if it read what `fill` puts there.
    pub fn resolve_staging(&self, fill: &Self) -> Self {
        let trace = |origin: &Origin| match origin {
            Origin::Column(name) if !fill.values.is_empty() => fill
                .values
                .iter()
                .find(|value| eq_ignore_case(&value.0, name))
                .map_or(Origin::Unknown, |value| value.1.clone()),
            other => other.clone(),
        };
        let traced = |values: &Values| values.iter().map(|(name, origin)| (name.clone(), trace(origin))).collect();
        let mut stream = fill.stream.clone();
        stream.tests.extend(self.stream.tests.iter().map(|(origin, codes)| (trace(origin), *codes)));
        stream.steps.extend(&self.stream.steps);
        let whole_rows = self.action == Action::Insert && self.values.is_empty();
        let values = if whole_rows { fill.values.clone() } else { traced(&self.values) };
        Self { stream, values, key: traced(&self.key), ..self.clone() }
    }
}

fn is_operation(origin: &Origin) -> bool {
    matches!(origin, Origin::Column(name) if eq_ignore_case(name, OPERATION))
}

/// A statement that empties a table.
pub struct Clear {
    pub location: TableLocation,
    pub step: usize,
}

/// Where a CDC Control task keeps its state.
#[derive(Clone, PartialEq)]
pub struct StoredState {
    /// `None` if the package keeps it by means of its own.
    pub location: Option<TableLocation>,
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct UntranslatedStep {
    pub file: String,
    /// Its path in the package, such as `Load orders\Lookup customer`.
    pub name: String,
    pub reason: String,
}

impl fmt::Display for UntranslatedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}: {}", self.file, self.name, self.reason)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum StepStatus {
    /// Translated if it turns out to be part of a table's load.
    Pending,
    Translated,
    Unsupported,
}

/// A task, a component, or one statement of either.
pub struct Step {
    pub summary: UntranslatedStep,
    pub status: StepStatus,
    /// Its package has a CDC Control task that marks an initial load.
    pub in_initial_load: bool,
    /// For a statement of an OLE DB Command, the index of the command's own step.
    pub parent: Option<usize>,
}

#[derive(Default)]
pub struct Inventory {
    pub steps: Vec<Step>,
    pub writes: Vec<Write>,
    pub clears: Vec<Clear>,
    pub states: Vec<StoredState>,
    pub data_flows: Vec<DataFlow>,
    pub side_effects: Vec<SideEffect>,
}

impl Inventory {
    pub fn list_untranslated(&self) -> Vec<UntranslatedStep> {
        deduplicate(
            self.steps.iter().filter(|step| step.status != StepStatus::Translated).map(|step| step.summary.clone()),
        )
    }

    /// The statements that empty a write's target, in the same package.
    pub fn find_clear_steps(&self, write: &Write) -> Vec<usize> {
        let file = |step: usize| &self.steps[step].summary.file;
        let clears = self.clears.iter().filter(|clear| clear.location == write.target).map(|clear| clear.step);
        clears.filter(|&clear| write.stream.steps.iter().any(|&step| file(step) == file(clear))).collect()
    }

    pub fn mark_translated(&mut self, steps: &[usize]) {
        for &step in steps {
            if self.steps[step].status == StepStatus::Pending {
                self.steps[step].status = StepStatus::Translated;
            }
        }
    }

    /// For components that a query accounts for, which include those that a CDC load does not support.
    pub fn mark_components_translated(&mut self, components: &[usize]) {
        for (index, step) in self.steps.iter_mut().enumerate() {
            if components.contains(&step.parent.unwrap_or(index)) {
                step.status = StepStatus::Translated;
            }
        }
    }

    /// Gives the reason that these steps are listed with, unless some table needs them.
    pub fn set_reason(&mut self, steps: &[usize], reason: &str) {
        for &step in steps {
            if self.steps[step].status == StepStatus::Pending {
                reason.clone_into(&mut self.steps[step].summary.reason);
            }
        }
    }
}

pub fn deduplicate<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
