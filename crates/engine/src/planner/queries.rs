//! Parses the package's queries, and has the warehouse check and type them while they are lowered.
//!
//! Invariant: a query that is accepted calls no volatile function. The queries here are described, and never run.

use std::collections::BTreeMap;

use nightload_core::Result;

use super::{Planner, is_sql_error};
use crate::config::DeletePolicy;
use crate::config::Diagnostics;
use crate::plan::QueryText;
use crate::plan::bind::Binder;
use crate::plan::select::LoweredQueries;
use crate::plan::{MetadataRole, TableMetadata, Target};

impl Planner<'_> {
    /// `binder` has no queries yet.
    pub(super) fn lower_queries(&mut self, binder: &Binder<'_>) -> Result<LoweredQueries> {
        let mut texts = BTreeMap::new();
        for (config_index, table) in self.package.tables.iter().enumerate() {
            let Some(text) = &table.get_ref().query else { continue };
            let parsed = QueryText::parse(binder.dialect, self.package.locate_table(config_index), text);
            texts.extend(binder.diagnostics.collect_error(config_index, parsed).map(|text| (config_index, text)));
        }
        if texts.is_empty() {
            return Ok(LoweredQueries::default());
        }
        let mut names: Vec<_> = texts.values().flat_map(|text| &text.functions).map(|(name, _)| name.clone()).collect();
        names.sort();
        names.dedup();
        let kinds = if names.is_empty() { Default::default() } else { self.warehouse.classify_functions(&names)? };
        for (config_index, text) in &texts {
            let checked = text.require_deterministic(&kinds, self.package.locate_table(*config_index));
            binder.diagnostics.collect_error(*config_index, checked);
        }

        // A `ref` needs the columns of its target. The errors of this pass are found again by the next.
        let model = self.bind_typed_model(&Binder { diagnostics: &Diagnostics::default(), ..*binder })?;
        let targets = &model.targets[..self.package.tables.len()];
        binder.lower_queries(&texts, &kinds, targets, &mut |sql| match self.warehouse.describe_query(sql) {
            Err(error) if !is_sql_error(&error) => Err(error),
            described => Ok(described),
        })
    }

    /// Whether `target` is a query whose `stored` table has nothing but the rows of an earlier query, so that it can
    /// be rebuilt without asking.
    pub(super) fn is_disposable_query(&self, target: &Target, stored: &TableMetadata) -> bool {
        let lasting_roles =
            [MetadataRole::SurrogateKey, MetadataRole::ValidFrom, MetadataRole::IsDeleted, MetadataRole::DeletedAt];
        let has_past = lasting_roles.iter().any(|role| stored.structure.contains_key(role.as_str()));
        let keeps_rows =
            target.deletes == DeletePolicy::Ignore || self.package.tables[target.config_index].get_ref().keep.is_some();
        let was_query = stored.is_owned && stored.source == target.name;
        target.get_block().is_some() && was_query && !has_past && !keeps_rows && !target.has_hooks()
    }
}
