//! Rejects a plan that the source cannot serve, or that would damage data in the warehouse.

use std::collections::{HashMap, HashSet};
use std::slice;

use nightload_core::connector::Source;
use nightload_core::model::CaptureMethod;
use nightload_core::sql::join_list;
use nightload_core::{Error, ErrorKind, Result};

use super::{Plan, Planner};
use crate::config::Diagnostics;
use crate::plan::{Model, Target};
use crate::sqlgen::StatementBuilder;
use crate::state::{StateStore, TABLES};

impl Planner<'_> {
    /// Records an error for each new target that another package loads, or that is a source table.
    pub(super) fn require_unclaimed_targets(&mut self, model: &Model, diagnostics: &Diagnostics) -> Result<()> {
        let is_new = |target: &&Target| !self.table_metadata.contains_key(&target.name);
        let new_targets: Vec<_> = model.targets.iter().filter(is_new).collect();
        if new_targets.is_empty() {
            return Ok(());
        }
        let package = self.package;
        let reject_target = |target: &Target, cause: String, remedy: &str| {
            let error = package.locate_table(target.config_index).build_error("target", cause, remedy);
            diagnostics.add_table_error(target.config_index, error);
        };
        for owners in self.read_table_owners()? {
            for target in &new_targets {
                let Some(owner) = owners.get(&target.name.to_string()) else { continue };
                let remedy = "choose another `target`, or take the table out of that package and run it once";
                reject_target(target, format!("{} is loaded by the package `{owner}`", target.name), remedy);
            }
        }
        let source_names: HashSet<_> = model.list_source_tables().into_iter().map(|table| &table.name).collect();
        for source_name in self.source.list_available_names() {
            let is_namesake = |target: &&&Target| {
                target.existing.is_some() && source_names.contains(&target.name.with_source_name(&source_name))
            };
            let Some(target) = new_targets.iter().find(is_namesake) else { continue };
            if self.source.call_source(&source_name, |source| source.get_identity())?
                != self.warehouse.get_identity()?
            {
                continue;
            }
            let cause = format!("{} is a source table, and cannot be a target too", target.name);
            reject_target(target, cause, "set `target`, or `schema` under [warehouse]");
        }
        Ok(())
    }

    /// For each schema that has nightload's state: the other packages, by the name of each table that they load.
    fn read_table_owners(&mut self) -> Result<Vec<HashMap<String, String>>> {
        let mut owners_by_schema = Vec::new();
        for state_table in self.tables.iter().filter(|table| table.name == TABLES.name) {
            let store = StateStore { schema: state_table.schema.clone().unwrap_or_default(), ..self.store.clone() };
            let is_foreign = store.schema != self.store.schema;
            match store.list_table_owners(self.warehouse) {
                // This login may lack privileges on another schema, or that may have been dropped since it was listed.
                Err(error) if is_foreign && error.kind == ErrorKind::Setup => {}
                Err(error) if is_foreign && self.warehouse.was_dropped(state_table, &error)? => {}
                owners => owners_by_schema.push(owners?.into_iter().collect()),
            }
        }
        Ok(owners_by_schema)
    }

    pub(super) fn validate_target(&mut self, plan: &Plan, index: usize) -> Result<()> {
        let target = &plan.model.targets[index];
        let location = self.package.locate_table(target.config_index);
        self.require_capture_method(target).map_err(|error| location.add_location("capture", error))?;
        let builder = StatementBuilder::new(self.store.dialect, &plan.model, index, 0);
        builder.check_times().map_err(|error| location.add_location("lookup", error))?;
        if let Some(member) = target.null_members.last().filter(|member| **member > 0 && target.existing.is_none()) {
            return Err(Error::setup(
                format!("if_null = {member} could be any row of {}, whose surrogate keys count from 1", target.name),
                "set `if_null` to 0 or a negative number",
            ));
        }
        let keeps_rows = target.existing.is_some() && !plan.tables[index].is_replaced;
        if keeps_rows {
            self.require_joined_versions(&plan.model, target)?;
            self.require_stable_surrogate_keys(plan, target)?;
        }
        Ok(())
    }

    fn require_capture_method(&mut self, target: &Target) -> Result<()> {
        let Some(input) = target.get_input() else { return Ok(()) };
        let (capture, source_name) = (input.capture, &input.table.name.source_name);
        if !self.source.list_available_names().contains(source_name) {
            return Ok(());
        }
        let list_methods =
            |source: &mut dyn Source| Ok(source.capture_admin().map_or(&[][..], |admin| admin.list_capture_methods()));
        let logged_methods = self.source.call_source(source_name, list_methods)?;
        if !capture.is_logged() || logged_methods.contains(&capture) {
            return Ok(());
        }
        let methods = logged_methods.iter().chain(&[CaptureMethod::Timestamp, CaptureMethod::Full]);
        let supported = join_list(methods, |method| format!("\"{method}\""));
        Err(Error::setup(format!("this source has no capture = \"{capture}\""), format!("use one of {supported}")))
    }

    /// Rejects recreating a replica whose old versions `target` has joined, since its rows would be rewritten.
    fn require_joined_versions(&self, model: &Model, target: &Target) -> Result<()> {
        let Some(query) = target.get_query() else { return Ok(()) };
        for join in query.list_dated_joins() {
            let replica = &model.targets[query.get_scan(join.right).replica];
            let loses_versions = replica.existing.is_none()
                && self.table_metadata.iter().any(|(name, stored)| {
                    stored.has_versions_for(slice::from_ref(&target.name))
                        && stored.source == replica.source
                        && !model.targets.iter().any(|other| other.name == *name && other.existing.is_some())
                });
            if loses_versions {
                return Err(Error::setup(
                    format!(
                        "the key, capture, masks or types of {} have changed, so {} could no longer join it as it was",
                        replica.source, target.name
                    ),
                    format!("undo the change, or give up that past with `nightload reload --replace {}`", target.name),
                ));
            }
        }
        Ok(())
    }

    /// Rejects recreating a dimension whose surrogate keys `target` holds.
    fn require_stable_surrogate_keys(&self, plan: &Plan, target: &Target) -> Result<()> {
        for lookup in &target.lookups {
            let dimension = &plan.model.targets[lookup.dimension];
            let was_dropped = dimension.existing.is_none() && self.table_metadata.contains_key(&dimension.name);
            if was_dropped || plan.tables[lookup.dimension].is_replaced {
                let dimension = &dimension.name;
                return Err(Error::setup(
                    format!("{dimension} would get new surrogate keys, and {} points to the old ones", target.name),
                    format!("start both afresh: nightload reload --replace {dimension} {}", target.name),
                ));
            }
        }
        Ok(())
    }
}
