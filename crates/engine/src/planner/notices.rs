//! Describes the tables that a plan starts or stops loading because of a wildcard.
//!
//! Invariant: a notice ends with the commit of the plan's metadata, so the loader logs it once.

use std::collections::HashSet;

use nightload_core::model::TableName;

use super::{Plan, Planner};

impl Planner<'_> {
    pub(super) fn list_table_notices(&self, plan: &Plan) -> Vec<String> {
        let mut notices = Vec::new();
        for target in &plan.model.targets {
            let is_new = !self.table_metadata.is_empty() && !self.table_metadata.contains_key(&target.name);
            let wildcard = self.package.tables[target.config_index].get_ref().wildcard.as_ref();
            if let Some(wildcard) = wildcard.filter(|_| is_new && target.replica.is_none()) {
                notices.push(format!("{} matches `{wildcard}`, and is loaded into {}", target.source, target.name));
            }
        }
        if self.package.tables.iter().any(|table| table.get_ref().wildcard.is_some()) {
            let planned_names: HashSet<&TableName> = plan.model.targets.iter().map(|target| &target.name).collect();
            for (name, stored) in self.table_metadata {
                if !planned_names.contains(name) && !stored.auxiliary_tables.contains(name) {
                    notices.push(format!("{name} is no longer loaded from {}; its rows stay", stored.source));
                }
            }
        }
        notices
    }
}
