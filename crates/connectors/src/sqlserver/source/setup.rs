//! Builds the script that enables capture.
//!
//! Invariant: a script disables only what nightload enabled and no other package reads.

use std::time::Duration;

use nightload_core::connector::{CapturedTable, SourceSettings};
use nightload_core::model::CaptureMethod::{Cdc, Tracking};
use nightload_core::model::{CaptureMethod, name};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};

use super::columns::plan_instance_columns;
use super::hosting::{Hosting, REMOVE_SIZE_LIMIT, read_large_value_limit};
use super::instance::Instance;
use super::job::JobSettings;
use super::metadata::{CaptureMetadata, uses_method};
use super::procedures::{build_disable_instance, build_instance_arguments, build_set_retention, to_minutes};
use super::registry;
use super::registry::{DATABASE_ID, OWNER_PACKAGE, PREFIX};
use super::steps::{Step, execute_steps};
use super::table_check::{describe_text_pointer_restriction, is_size_limited};
use crate::sqlserver::client::{SqlServer, SqlServerDialect, quote_text, render_object_id};

/// While we wait for a lock on a table, the application's writes queue up behind us.
const LOCK_TIMEOUT: &str = "SET LOCK_TIMEOUT 2000";
const LOCK: &str = "nightload_setup";
const SNAPSHOT_SECONDS: u32 = 10;
const TRACKING_RETENTION: Duration = Duration::from_secs(3 * 86_400);

pub struct CaptureScript<'a> {
    pub metadata: CaptureMetadata,
    settings: &'a SourceSettings,
    database: String,
    pub steps: Vec<Step>,
    needs_snapshot_isolation: bool,
}

/// Runs `action` while no other package changes this source's capture.
pub fn run_with_setup_lock<T>(server: &mut SqlServer, action: impl FnOnce(&mut SqlServer) -> Result<T>) -> Result<T> {
    if !server.try_lock(LOCK, 10_000)? {
        return Err(Error::transient("another package is changing this source's capture"));
    }
    let result = server.client.execute(LOCK_TIMEOUT).and_then(|()| action(server));
    let unlock = format!("SET LOCK_TIMEOUT -1; EXEC sp_releaseapplock @Resource = N'{LOCK}', @LockOwner = 'Session'");
    let unlocked = server.client.execute(&unlock);
    result.and_then(|done| unlocked.map(|()| done))
}

/// Whether reading would take locks that the application's writes wait for, or see tracked tables at different times.
pub fn lacks_snapshot(server: &SqlServer, captured_tables: &[CapturedTable]) -> bool {
    !server.allows_snapshot && (!server.reads_committed_snapshot || uses_method(captured_tables, Tracking))
}

pub fn build_allow_snapshot(server: &SqlServer) -> String {
    format!("ALTER DATABASE {} SET ALLOW_SNAPSHOT_ISOLATION ON", SqlServerDialect.quote_identifier(&server.database))
}

impl<'a> CaptureScript<'a> {
    pub fn new(
        server: &mut SqlServer,
        settings: &'a SourceSettings,
        captured_tables: &[CapturedTable],
    ) -> Result<Self> {
        let mut metadata = CaptureMetadata::read_for_tables(server, captured_tables)?;
        let has_left_cdc = |entry: &registry::Entry| entry.package == settings.capture && entry.method == Cdc;
        if !uses_method(captured_tables, Cdc) && metadata.registry.entries.iter().any(has_left_cdc) {
            metadata = CaptureMetadata::read(server, true)?;
        }
        let database = SqlServerDialect.quote_identifier(&server.database);
        Ok(Self { metadata, settings, database, steps: Vec::new(), needs_snapshot_isolation: false })
    }

    /// What captures exactly `captured_tables` for this package.
    pub fn plan_setup(
        server: &mut SqlServer,
        settings: &'a SourceSettings,
        captured_tables: &[CapturedTable],
    ) -> Result<Self> {
        let mut script = Self::new(server, settings, captured_tables)?;
        let metadata = &script.metadata;
        let lacks = |captured: &&CapturedTable| match captured.capture {
            Cdc => metadata.find_best_instance(captured).is_none(),
            _ => metadata.find_tracked_table(captured).is_none(),
        };
        let is_unlisted = |captured: &&CapturedTable| {
            metadata
                .find_owned_table_id(captured)
                .is_some_and(|id| !metadata.registry.has_entry(&settings.capture, captured.capture, id))
        };
        let to_enable: Vec<_> = captured_tables.iter().filter(lacks).collect();
        let to_register: Vec<_> = to_enable.iter().copied().chain(captured_tables.iter().filter(is_unlisted)).collect();

        if !to_register.is_empty() && !metadata.registry.exists {
            script.add_step(registry::CREATE, Some(registry::DROP.to_owned()));
        }
        script.add_database_steps(server, &to_enable)?;
        for captured in to_register {
            script.add_register_step(captured);
        }
        let first_cdc_index = to_enable.iter().position(|captured| captured.capture == Cdc);
        for (index, captured) in to_enable.into_iter().enumerate() {
            if captured.capture == Cdc {
                script.add_cdc_steps(server, captured)?;
            } else {
                script.add_tracking_steps(captured);
            }
            // The first instance creates the cleanup job.
            if Some(index) == first_cdc_index {
                script.add_retention_step(server)?;
            }
            if let Some(last_step) = script.steps.last_mut() {
                last_step.completes_table = true;
            }
        }
        script.add_unregister_steps(captured_tables);
        script.needs_snapshot_isolation = lacks_snapshot(server, captured_tables);
        Ok(script)
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && !self.needs_snapshot_isolation
    }

    pub fn render_sql(&self, server: &SqlServer) -> String {
        if self.is_empty() {
            return "-- Capture is set up already.\n".to_owned();
        }
        let steps = self
            .steps
            .iter()
            .map(|step| step.sql.clone())
            .chain(self.needs_snapshot_isolation.then(|| build_allow_snapshot(server)));
        let batches: String = steps.map(|sql| format!("{sql};\nGO\n")).collect();
        format!("-- Run this in the database {}.\n{LOCK_TIMEOUT};\nGO\n{batches}", self.database)
    }

    /// Returns the steps' reports.
    pub fn execute(self, server: &mut SqlServer) -> Result<Vec<String>> {
        execute_steps(server, &self.steps)?;
        // This blocks no one, but waits for every open transaction to end.
        if self.needs_snapshot_isolation {
            match server.client.execute_with_timeout(&build_allow_snapshot(server), SNAPSHOT_SECONDS) {
                Ok(()) => server.allows_snapshot = true,
                Err(error) => log::warn!("snapshot isolation stays off, so copying takes row locks: {}", error.cause),
            }
        }
        Ok(self.steps.into_iter().filter_map(|step| step.report).collect())
    }

    fn add_step(&mut self, sql: impl Into<String>, undo: Option<String>) {
        self.steps.push(Step { sql: sql.into(), undo, ..Step::default() });
    }

    pub fn add_removal_step(&mut self, sql: impl Into<String>, what: impl Into<String>) {
        self.steps.push(Step { sql: sql.into(), report: Some(what.into()), ..Step::default() });
    }

    fn add_registry_step(&mut self, package: &str, method: CaptureMethod, table_id: &str) {
        self.add_step(
            registry::build_insert(package, method, table_id),
            Some(registry::build_delete(package, method, table_id)),
        );
    }

    /// Turns on the capture methods that `to_enable` need, where the database lacks them.
    fn add_database_steps(&mut self, server: &mut SqlServer, to_enable: &[&CapturedTable]) -> Result<()> {
        let enables_method = |method| to_enable.iter().any(|captured| captured.capture == method);
        if enables_method(Cdc) && !self.metadata.has_cdc {
            let hosting = Hosting::detect(server)?;
            self.add_registry_step(OWNER_PACKAGE, Cdc, &DATABASE_ID.to_string());
            self.add_step(
                hosting.build_enable_cdc(&server.database),
                Some(hosting.build_disable_cdc(&server.database)),
            );
        }
        if enables_method(Tracking) && self.metadata.version.is_none() {
            let enable = self.build_enable_tracking("= ON", self.settings.retention.unwrap_or(TRACKING_RETENTION));
            self.add_registry_step(OWNER_PACKAGE, Tracking, &DATABASE_ID.to_string());
            self.add_step(enable, Some(self.build_disable_tracking()));
        }
        Ok(())
    }

    fn add_retention_step(&mut self, server: &mut SqlServer) -> Result<()> {
        let Some(retention) = self.settings.retention else { return Ok(()) };
        let current = if self.metadata.instances.is_empty() { None } else { JobSettings::read(server)?.retention };
        if current.is_none_or(|current| current < retention) {
            self.add_step(build_set_retention(retention), None);
        }
        Ok(())
    }

    /// Registers the package as a reader of `captured`, unless it is one already.
    fn add_register_step(&mut self, captured: &CapturedTable) {
        let package = &self.settings.capture;
        let instance = self.metadata.list_instances(captured).next().filter(|_| captured.capture == Cdc);
        if instance.is_none_or(|instance| !self.metadata.registry.has_entry(package, Cdc, instance.table_id)) {
            self.add_registry_step(package, captured.capture, &render_object_id(&captured.table.name));
        }
    }

    fn add_cdc_steps(&mut self, server: &mut SqlServer, captured: &CapturedTable) -> Result<()> {
        let table = &captured.table.name;
        let columns = plan_instance_columns(server, &self.metadata, &self.settings.capture, captured)?;
        if columns.iter().any(|column| is_size_limited(column))
            && self.steps.iter().all(|step| step.sql != REMOVE_SIZE_LIMIT)
            && read_large_value_limit(server)?.is_some()
            && Hosting::detect(server)? == Hosting::SelfManaged
        {
            self.add_step(REMOVE_SIZE_LIMIT, None);
        }
        let obsolete = list_obsolete_instances(&self.metadata, captured)?;
        let removals: Vec<_> = obsolete.iter().map(|instance| build_disable_instance(table, &instance.name)).collect();
        removals.into_iter().for_each(|sql| self.add_step(sql, None));

        let stem = format!("{PREFIX}{}_{}", name::build_slug(&table.name), name::build_short_hash(&table.to_string()));
        let is_free = |name: &String| self.metadata.instances.iter().all(|instance| instance.name != *name);
        let name = (1..).map(|number| format!("{stem}_{number}")).find(is_free).unwrap_or_default();
        // A switched partition is not captured. Only a partitioned table can be made to refuse it.
        let partitions = format!(
            "SELECT COUNT(*) FROM sys.partitions WHERE object_id = {} AND index_id < 2",
            render_object_id(table)
        );
        let is_partitioned = server.client.query_row(&partitions)?.parse::<u32>(0)? > 1;
        let mut sql = format!(
            "EXEC sys.sp_cdc_enable_table {},\n    @role_name = NULL, @supports_net_changes = {}, @allow_partition_switch = {}",
            build_instance_arguments(table, &name),
            u8::from(captured.table.primary_key().is_some()),
            u8::from(!is_partitioned)
        );
        if columns.len() < captured.table.columns.len() {
            let names = join_list(&columns, |column| SqlServerDialect.quote_identifier(&column.name));
            sql += &format!(",\n    @captured_column_list = {}", quote_text(&names));
        }
        self.steps.push(Step {
            sql,
            undo: Some(build_disable_instance(table, &name)),
            can_fail_partially: true,
            warning: describe_text_pointer_restriction(table, &columns),
            ..Step::default()
        });
        Ok(())
    }

    fn add_tracking_steps(&mut self, captured: &CapturedTable) {
        let alter = format!("ALTER TABLE {}", SqlServerDialect.render_table_name(&captured.table.name));
        self.add_registry_step(OWNER_PACKAGE, Tracking, &render_object_id(&captured.table.name));
        self.add_step(format!("{alter} ENABLE CHANGE_TRACKING"), Some(format!("{alter} DISABLE CHANGE_TRACKING")));
    }

    pub fn build_enable_tracking(&self, state: &str, retention: Duration) -> String {
        let options = format!("(CHANGE_RETENTION = {} MINUTES, AUTO_CLEANUP = ON)", to_minutes(retention));
        format!("ALTER DATABASE {} SET CHANGE_TRACKING {state} {options}", self.database)
    }

    pub fn build_disable_tracking(&self) -> String {
        format!("ALTER DATABASE {} SET CHANGE_TRACKING = OFF", self.database)
    }

    /// Unregisters the package from tables outside `captured_tables`, and disables nightload's capture of those without
    /// a reader.
    pub fn add_unregister_steps(&mut self, captured_tables: &[CapturedTable]) {
        let metadata = &self.metadata;
        let package = &self.settings.capture;
        let is_read = |method, table_id| {
            captured_tables.iter().filter(|captured| captured.capture == method).any(|captured| match method {
                Cdc => metadata.list_instances(captured).any(|instance| instance.table_id == table_id),
                _ => metadata.find_tracked_table(captured).is_some_and(|tracked| tracked.table_id == table_id),
            })
        };
        let mut steps = Vec::new();
        for entry in metadata.registry.list_package_entries().filter(|entry| entry.package == *package) {
            let (method, table_id) = (entry.method, entry.table_id);
            if is_read(method, table_id) {
                continue;
            }
            let mut step = |sql, report| steps.push(Step { sql, report, ..Step::default() });
            if metadata.registry.list_readers(method, table_id).all(|reader| reader.package == *package) {
                let is_own_instance =
                    |instance: &&Instance| method == Cdc && instance.table_id == table_id && instance.is_owned();
                // The server itself removes the instance of a table that was dropped.
                let instances = metadata.instances.iter().chain(&metadata.incomplete_instances);
                for instance in instances.filter(is_own_instance).filter(|instance| !instance.table.name.is_empty()) {
                    let sql = build_disable_instance(&instance.table, &instance.name);
                    step(sql, Some(format!("the capture instance {}", instance.name)));
                }
                if method == Tracking && metadata.registry.is_enabled_by_nightload(method, table_id) {
                    for tracked in metadata.tracked.iter().filter(|tracked| tracked.table_id == table_id) {
                        let sql = format!(
                            "ALTER TABLE {} DISABLE CHANGE_TRACKING",
                            SqlServerDialect.render_table_name(&tracked.table)
                        );
                        step(sql, Some(format!("Change Tracking of {}", tracked.table)));
                    }
                    step(registry::build_delete(OWNER_PACKAGE, method, &table_id.to_string()), None);
                }
            }
            step(registry::build_delete(package, method, &table_id.to_string()), None);
        }
        // These come first, since a table whose capture was disabled is unregistered and then registered again.
        let index = self.steps.iter().take_while(|step| step.sql == registry::CREATE).count();
        self.steps.splice(index..index, steps);
    }
}

/// The instances to remove before `captured` gets another.
fn list_obsolete_instances<'a>(metadata: &'a CaptureMetadata, captured: &CapturedTable) -> Result<Vec<&'a Instance>> {
    let existing: Vec<_> = metadata.list_instances(captured).collect();
    let [first, second] = existing[..] else {
        return Ok(metadata.list_incomplete_instances(captured).filter(|instance| instance.is_owned()).collect());
    };
    match existing.iter().find(|instance| is_superseded(metadata, captured, instance)) {
        Some(superseded) => Ok(vec![superseded]),
        None => Err(Error::setup(
            format!(
                "{} has a new column, and already the two capture instances that a table may have",
                captured.table.name
            ),
            format!(
                "run `nightload cleanup` for each package that loads it, or remove {} or {} with \
                 sys.sp_cdc_disable_table once nothing reads it",
                first.name, second.name
            ),
        )),
    }
}

/// Whether `instance` is nightload's, and every reader has passed the start of another that has all of its columns.
pub fn is_superseded(metadata: &CaptureMetadata, captured: &CapturedTable, instance: &Instance) -> bool {
    let Some(loaded) = metadata.registry.get_min_loaded_lsn(instance.table_id) else { return false };
    let has_all = |other: &Instance| {
        captured
            .table
            .columns
            .iter()
            .all(|column| instance.get_ordinal(column).is_none() || other.get_ordinal(column).is_some())
    };
    let mut newer = metadata.list_instances(captured).skip_while(|other| other.id != instance.id).skip(1);
    instance.is_owned() && newer.any(|other| other.has_changes_after(loaded) && has_all(other))
}

/// `None` if Change Tracking forgets nothing by itself.
pub fn read_tracking_retention(server: &mut SqlServer) -> Result<Option<Duration>> {
    let rows = server.client.query(
        "SELECT CAST(retention_period AS bigint) * CASE retention_period_units WHEN 1 THEN 60 WHEN 2 THEN 3600 ELSE 86400 END
         FROM sys.change_tracking_databases WHERE database_id = DB_ID() AND is_auto_cleanup_on = 1",
    )?;
    rows.first().map(|row| row.parse(0).map(Duration::from_secs)).transpose()
}
