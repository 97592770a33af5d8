//! Reads a package's control flow: its connections, variables and tasks.

use std::path::{Path, PathBuf};

use nightload_core::{Error, Result};

use super::connection::{ConnectionManager, Database};
use super::flow::{
    Clear, Inventory, Step, StepStatus, StoredState, Stream, TableLocation, UntranslatedStep, deduplicate,
};
use super::query::statements::build_statement_flow;
use super::side_effects::SideEffect;
use super::xml::{Element, ElementExt};
use super::{pipeline, script, sql, xml};

/// The `PackageFormatVersion` of SQL Server 2012.
const OLDEST_FORMAT: u32 = 6;
const COMPUTED: &str = "SSIS computes a setting of this at run time; the value saved in the package was used";
const UNUSED: &str = "it is not part of loading a translated table";

/// One package as it is being read.
pub struct Reader<'a> {
    pub inventory: &'a mut Inventory,
    file: String,
    /// The package's own come first.
    managers: Vec<ConnectionManager>,
    initial_load: bool,
}

pub fn read_all(paths: &[PathBuf]) -> Result<Inventory> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() { files.extend(list_files(path, "dtsx")?) } else { files.push(path.clone()) }
    }
    let (managers, packages): (Vec<_>, Vec<_>) =
        deduplicate(files).into_iter().partition(|file| has_extension(file, "conmgr"));
    if packages.is_empty() {
        return Err(Error::setup(
            "no .dtsx file was named or found",
            "name the packages, or the directory that holds them",
        ));
    }
    let mut inventory = Inventory::default();
    for path in &packages {
        let directory = path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."));
        xml::parse_file(path, |root| {
            check_format(root)?;
            let mut visible_managers: Vec<_> = root
                .find_all("ConnectionManagers/ConnectionManager")
                .into_iter()
                .map(ConnectionManager::read)
                .collect();
            // A project's connection managers are stored beside its packages.
            for file in managers.iter().chain(&list_files(directory, "conmgr")?) {
                visible_managers.push(xml::parse_file(file, |root| Ok(ConnectionManager::read(root)))?);
            }
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let initial_load =
                root.descendants().any(|node| node.get_attribute("TaskOperation").starts_with("MarkInitialLoad"));
            Reader { inventory: &mut inventory, file, managers: visible_managers, initial_load }.read_package(root);
            Ok(())
        })?;
    }
    Ok(inventory)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn list_files(directory: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let listed = std::fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed
        .map_err(|error| Error::setup(format!("cannot list {}: {error}", directory.display()), "check the path"))?;
    files.retain(|file| has_extension(file, extension));
    files.sort();
    Ok(files)
}

fn check_format(root: Element<'_>) -> Result<()> {
    if root.descendants().any(|node| node.tag_name().name() == "EncryptedData")
        && root.find_first("Executables").is_none()
    {
        let remedy = "in Visual Studio, save a copy with the ProtectionLevel DontSaveSensitive";
        return Err(Error::setup("the whole package is encrypted", remedy));
    }
    let version =
        root.find_all("Property").into_iter().find(|property| property.get_attribute("Name") == "PackageFormatVersion");
    match version.and_then(|version| version.text()?.trim().parse::<u32>().ok()) {
        Some(OLDEST_FORMAT..) => Ok(()),
        Some(_) => Err(Error::setup("the package is older than SQL Server 2012", "upgrade it in Visual Studio first")),
        None => Err(Error::setup("this is not an SSIS package", "name a .dtsx file")),
    }
}

impl Reader<'_> {
    fn push_step(&mut self, name: &str, reason: &str, status: StepStatus) -> usize {
        let summary = UntranslatedStep { file: self.file.clone(), name: name.to_owned(), reason: reason.to_owned() };
        self.inventory.steps.push(Step { summary, status, in_initial_load: self.initial_load, parent: None });
        self.inventory.steps.len() - 1
    }

    /// Records a step that is translated if a table's load turns out to need it.
    pub fn add_step(&mut self, name: &str) -> usize {
        self.push_step(name, UNUSED, StepStatus::Pending)
    }

    pub fn add_unsupported_step(&mut self, name: &str, reason: &str) -> usize {
        self.push_step(name, reason, StepStatus::Unsupported)
    }

    /// Finds a connection manager by its id, its name, or a reference such as `Project.ConnectionManagers[Shop]`.
    pub fn find_database(&mut self, reference: &str) -> Result<Database, String> {
        let name = reference.split_once("ConnectionManagers[").and_then(|(_, rest)| rest.strip_suffix(']'));
        let name = name.unwrap_or(reference);
        let found = self.managers.iter().find(|manager| manager.name == name || manager.id.eq_ignore_ascii_case(name));
        let Some(manager) = found.cloned() else {
            return Err(format!("its connection manager {name} is missing; name the project's .conmgr file too"));
        };
        if manager.computed {
            self.add_unsupported_step(&manager.name, COMPUTED);
        }
        manager.database.map_err(|why| format!("its connection manager {} {why}", manager.name))
    }

    /// The saved value of the variable, such as `User::Table`, that `element` sees.
    pub fn find_variable<'x>(&mut self, element: Element<'x>, name: &str, step_name: &str) -> Result<&'x str, String> {
        let mut variables = element.ancestors().flat_map(|scope| scope.find_all("Variables/Variable"));
        let named = |variable: &Element<'_>| {
            format!("{}::{}", variable.get_attribute("Namespace"), variable.get_attribute("ObjectName")) == name
        };
        let variable =
            variables.find(named).ok_or_else(|| format!("it depends on {name}, which the package does not hold"))?;
        if variable.is_set("EvaluateAsExpression") {
            self.add_unsupported_step(step_name, COMPUTED);
        }
        Ok(variable.find_first("VariableValue").and_then(|value| value.text()).unwrap_or_default())
    }

    fn read_package(&mut self, root: Element<'_>) {
        for configuration in root.find_all("Configurations/Configuration") {
            self.add_unsupported_step(
                configuration.get_attribute("ObjectName"),
                "a package configuration; the values saved in the package were used",
            );
        }
        self.read_children(root, "");
    }

    fn read_children(&mut self, container: Element<'_>, prefix: &str) {
        for task in container.find_all("Executables/Executable") {
            self.read_task(task, &format!("{prefix}{}", task.get_attribute("ObjectName")));
        }
        for handler in container.find_all("EventHandlers/EventHandler") {
            for task in handler.descendants().filter(|node| node.tag_name().name() == "Executable") {
                let name =
                    format!("{prefix}{}\\{}", handler.get_attribute("EventName"), task.get_attribute("ObjectName"));
                self.add_unsupported_step(
                    &name,
                    "part of an event handler; exit codes and `nightload history` tell how a run went",
                );
            }
        }
        for constraint in container.find_all("PrecedenceConstraints/PrecedenceConstraint") {
            if !constraint.get_attribute("Expression").is_empty() {
                self.add_unsupported_step(
                    &format!("{prefix}{}", constraint.get_attribute("ObjectName")),
                    "a condition on whether a task runs",
                );
            }
        }
    }

    fn read_task(&mut self, task: Element<'_>, name: &str) {
        if task.is_set("Disabled") {
            self.add_unsupported_step(name, "it is disabled");
            return;
        }
        if task.find_first("PropertyExpression").is_some() {
            self.add_unsupported_step(name, COMPUTED);
        }
        let outcome = if let Some(flow) = task.find_first("ObjectData/pipeline") {
            pipeline::read_data_flow(self, flow, name);
            Ok(())
        } else if let Some(control) = task.find_first("ObjectData/CDCControlTask") {
            self.read_control_task(control)
        } else if let Some(data) = task.find_first("ObjectData/SqlTaskData") {
            self.read_sql_task(data, name)
        } else if task.get_attribute("CreationName") == "STOCK:SEQUENCE" {
            Ok(())
        } else {
            Err(format!("a task of the kind {}", get_short_class_name(task.get_attribute("CreationName"))))
        };
        if let Err(reason) = outcome {
            self.add_unsupported_step(name, &reason);
        }
        self.read_children(task, &format!("{name}\\"));
    }

    fn read_control_task(&mut self, control: Element<'_>) -> Result<(), String> {
        let stored = control.is_set("AutomaticStatePersistence");
        let database = stored.then(|| self.find_database(control.get_attribute("StateConnection"))).transpose();
        let location = database
            .iter()
            .flatten()
            .find_map(|database| TableLocation::parse(control.get_attribute("StateTable"), database));
        let state = StoredState { location, name: control.get_attribute("StateName").to_owned() };
        if !self.inventory.states.contains(&state) {
            self.inventory.states.push(state);
        }
        database.map(drop)
    }

    fn read_sql_task(&mut self, data: Element<'_>, name: &str) -> Result<(), String> {
        let (database, source) =
            (self.find_database(data.get_attribute("Connection"))?, data.get_attribute("SqlStatementSource"));
        let text = match data.get_attribute("SqlStmtSourceType") {
            "Variable" => self.find_variable(data, source, name)?,
            "FileConnection" => return Err("its SQL is in a file of its own".to_owned()),
            _ => source,
        };
        if let Err(reason) = self.read_statements(text, name, &database, None) {
            let step = self.add_unsupported_step(name, &reason);
            self.inventory.side_effects.push(SideEffect::new(step, &database, text));
        }
        Ok(())
    }

    /// Records what some SQL writes. `row` is given for a command that runs once for each row of a data flow.
    pub fn read_statements(
        &mut self,
        text: &str,
        name: &str,
        database: &Database,
        row: Option<(&Stream, &sql::Parameters)>,
    ) -> Result<(), String> {
        for statement in script::parse_statements(text)? {
            let first_step = self.inventory.steps.len();
            match sql::analyze_statement(&statement, database, row) {
                Ok(sql::Effect::Clear(locations)) => {
                    for location in locations {
                        let step = self.add_step(name);
                        self.inventory.clears.push(Clear { location, step });
                    }
                }
                Ok(sql::Effect::Writes(writes)) => {
                    let step = self.add_step(name);
                    for mut write in writes {
                        write.stream.steps.push(step);
                        self.inventory.writes.push(write);
                    }
                }
                Err(reason) => drop(self.add_unsupported_step(name, reason)),
            }
            if first_step == self.inventory.steps.len() {
                continue;
            }
            if let Some((stream, _)) = row {
                let parent = stream.steps.last().copied();
                self.inventory.steps[first_step..].iter_mut().for_each(|step| step.parent = parent);
                continue;
            }
            self.inventory.data_flows.extend(build_statement_flow(&statement, database, first_step));
            if !script::is_read_only(&statement) {
                self.inventory.side_effects.push(SideEffect::new(first_step, database, &statement.to_string()));
            }
        }
        Ok(())
    }
}

/// `ScriptTask` for both `Microsoft.ScriptTask` and `Microsoft.SqlServer.Dts.Tasks.ScriptTask, Version=11`.
pub fn get_short_class_name(class: &str) -> &str {
    class.split(',').next().and_then(|name| name.rsplit(['.', ':']).next()).unwrap_or(class)
}
