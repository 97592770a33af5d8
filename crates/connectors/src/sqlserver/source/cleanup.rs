//! Builds the scripts of `teardown` and `cleanup`.
//!
//! Invariant: changes are freed only up to the position that every registered package has loaded.

use nightload_core::Result;
use nightload_core::connector::{CapturedTable, SourceSettings};
use nightload_core::model::CaptureMethod::{Cdc, Tracking};

use super::hosting::Hosting;
use super::instance::Instance;
use super::job::JobSettings;
use super::metadata::{CaptureMetadata, uses_method};
use super::procedures::{build_cleanup, build_disable_instance, build_set_retention, to_minutes};
use super::registry::{self, DATABASE_ID};
use super::setup::{CaptureScript, is_superseded, read_tracking_retention};
use super::steps::Step;
use crate::sqlserver::client::SqlServer;

impl<'a> CaptureScript<'a> {
    pub fn plan_teardown(server: &mut SqlServer, settings: &'a SourceSettings) -> Result<Self> {
        let mut script = Self::new(server, settings, &[])?;
        let is_last = script.metadata.registry.list_package_entries().all(|entry| entry.package == settings.capture);
        if is_last && script.metadata.registry.is_enabled_by_nightload(Cdc, DATABASE_ID) {
            script.metadata = CaptureMetadata::read(server, true)?;
        }
        script.add_unregister_steps(&[]);
        let metadata = &script.metadata;
        let registry = &metadata.registry;
        if !is_last || !registry.exists {
            return Ok(script);
        }
        let ends_cdc = metadata.has_cdc
            && registry.is_enabled_by_nightload(Cdc, DATABASE_ID)
            && metadata.instances.iter().chain(&metadata.incomplete_instances).all(Instance::is_owned);
        let ends_tracking = metadata.version.is_some()
            && registry.is_enabled_by_nightload(Tracking, DATABASE_ID)
            && metadata.tracked.iter().all(|tracked| registry.is_enabled_by_nightload(Tracking, tracked.table_id));
        if ends_cdc {
            let sql = Hosting::detect(server)?.build_disable_cdc(&server.database);
            script.add_removal_step(sql, "change data capture of the database");
        }
        if ends_tracking {
            script.add_removal_step(script.build_disable_tracking(), "Change Tracking of the database");
        }
        script.add_removal_step(registry::DROP, "the table dbo.nightload_capture");
        Ok(script)
    }

    /// What frees the changes that all packages have loaded, and sets the retention.
    pub fn plan_cleanup(
        server: &mut SqlServer,
        settings: &'a SourceSettings,
        captured_tables: &[CapturedTable],
    ) -> Result<Self> {
        let mut script = Self::new(server, settings, captured_tables)?;
        let metadata = &script.metadata;
        let mut steps = Vec::new();
        for captured in captured_tables.iter().filter(|captured| captured.capture == Cdc) {
            for instance in metadata.list_instances(captured) {
                let name = &instance.name;
                let loaded = metadata.registry.get_min_loaded_lsn(instance.table_id);
                let (sql, report) = match loaded {
                    _ if !instance.is_owned() => {
                        (String::new(), format!("left {name} alone, as other tools may read it"))
                    }
                    _ if is_superseded(metadata, captured, instance) => (
                        build_disable_instance(&instance.table, name),
                        format!("removed the old capture instance {name}"),
                    ),
                    Some(loaded) => {
                        (build_cleanup(instance, loaded), format!("freed the changes in {name} before {loaded}"))
                    }
                    None => (
                        String::new(),
                        format!("kept the changes in {name} for a package that has not said how far it is"),
                    ),
                };
                steps.push(Step { sql, report: Some(report), ..Step::default() });
            }
        }
        // The retention is the whole database's, so it is shortened only where no one else could lose by that.
        let is_shared = metadata.registry.list_package_entries().any(|entry| entry.package != settings.capture)
            || metadata.instances.iter().any(|instance| !instance.is_owned())
            || metadata
                .tracked
                .iter()
                .any(|tracked| !metadata.registry.is_enabled_by_nightload(Tracking, tracked.table_id));
        for method in [Cdc, Tracking].into_iter().filter(|method| uses_method(captured_tables, *method)) {
            let Some(requested) = settings.retention else { break };
            let (current, sql) = match method {
                Cdc => (JobSettings::read(server)?.retention, build_set_retention(requested)),
                _ => (read_tracking_retention(server)?, script.build_enable_tracking("", requested)),
            };
            let (sql, report) = match current.filter(|current| is_shared && *current > requested) {
                Some(longer) => (
                    String::new(),
                    format!("left the retention at {} minutes, as others may need it", to_minutes(longer)),
                ),
                None => (sql, format!("set the retention to {} minutes", to_minutes(requested))),
            };
            steps.push(Step { sql, report: Some(report), ..Step::default() });
        }
        script.steps = steps;
        Ok(script)
    }
}
