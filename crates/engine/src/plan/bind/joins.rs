//! Binds the `join` entries of a `[[table]]`.
//!
//! Invariant: each join is bound after those whose columns it reads, whatever their order in the file.

use nightload_core::model::{CaptureMethod, Table, name};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::input::bind_input;
use super::lookups::{require_matching_types, resolve_time_reference};
use super::{Binder, PackageIndex, Scope};
use crate::config::{JoinConfig, TableConfig};
use crate::plan::{Input, JoinCondition};

const MAX_JOINS: usize = 50;

pub struct BoundJoin {
    pub alias: String,
    pub input: Input,
    pub condition: JoinCondition,
}

impl<'a> Binder<'a> {
    /// Returns the scope with every alias, and the joins that have no error.
    pub(super) fn bind_joins(
        &self,
        config_index: usize,
        package_index: &PackageIndex<'_>,
    ) -> Result<(Scope<'a>, Vec<BoundJoin>)> {
        let config = self.get_config(config_index);
        let location = self.package.locate_table(config_index);
        if config.join.len() > MAX_JOINS {
            return Err(location.build_error(
                "join",
                format!("a table can have at most {MAX_JOINS} joins"),
                "split it",
            ));
        }
        let mut scope = Scope::new(&self.sources[&config.source]);
        let mut joins = Vec::new();
        let mut pending: Vec<_> = config.join.iter().collect();
        while !pending.is_empty() {
            let Some(next_index) = find_next_join(&scope, &pending) else {
                let aliases = join_list(&pending, |(alias, _)| format!("`{alias}`"));
                let cause = format!("the joins {aliases} form a cycle");
                let key = format!("join.{}", pending[0].0);
                return Err(location.build_error(&key, cause, "start one of them from a column of `t`"));
            };
            let (alias, join) = pending.remove(next_index);
            let source = &self.sources[&join.source];
            let bound = self.bind_joined_input(config_index, source, package_index).and_then(|input| {
                let condition = bind_condition(&scope, alias, join, &input)
                    .map_err(|error| location.add_location(&format!("join.{alias}"), error))?;
                Ok(BoundJoin { alias: alias.clone(), input, condition })
            });
            joins.extend(self.diagnostics.collect_error(config_index, bound));
            scope.add_table(alias, source);
        }
        Ok((scope, joins))
    }

    /// A joined table is read as its own `[[table]]` says, or else like the table that joins it.
    pub(super) fn bind_joined_input(
        &self,
        config_index: usize,
        source: &Table,
        package_index: &PackageIndex<'_>,
    ) -> Result<Input> {
        if let Some(&own_index) = package_index.tables_by_source.get(&source.name) {
            return bind_input(self.package.locate_table(own_index), source, self.get_config(own_index));
        }
        let inherited = self.get_config(config_index).capture;
        let is_logged = inherited.is_logged() && !source.is_view && source.primary_key().is_some();
        let capture = if is_logged { inherited } else { CaptureMethod::Full };
        bind_input(self.package.locate_table(config_index), source, &TableConfig { capture, ..Default::default() })
    }
}

/// The index of the first join whose columns resolve; else of one that reads no pending join, and so has an error of
/// its own to report. `None` means that the pending joins form a cycle.
fn find_next_join(scope: &Scope<'_>, pending: &[(&String, &JoinConfig)]) -> Option<usize> {
    let resolves = |text: &String| scope.resolve_reference(text).is_ok();
    let reads_pending_join = |text: &String| match name::split_qualified_name(text).as_slice() {
        [qualifier, _] => pending.iter().any(|(alias, _)| alias.eq_ignore_ascii_case(qualifier)),
        _ => false,
    };
    let ready = pending.iter().position(|(_, join)| join.on.iter().chain(&join.at).all(resolves));
    ready.or_else(|| pending.iter().position(|(_, join)| !join.on.iter().chain(&join.at).any(reads_pending_join)))
}

fn bind_condition(scope: &Scope<'_>, alias: &str, join: &JoinConfig, input: &Input) -> Result<JoinCondition> {
    if scope.has_alias(alias) || alias.starts_with("nightload_") {
        return Err(Error::setup(format!("the alias `{alias}` is taken"), "choose another"));
    }
    if input.key.is_empty() {
        let cause = format!("{} has no key to join to", input.table.name);
        return Err(Error::setup(cause, "give it a [[table]] of its own, with `key`"));
    }
    let on = join.on.iter().map(|text| scope.resolve_reference(text)).collect::<Result<Vec<_>>>()?;
    let on_columns: Vec<_> = on.iter().map(|reference| &reference.column).collect();
    let key_columns: Vec<_> = input.columns.iter().collect();
    require_matching_types(&on_columns, &key_columns, &input.table.name)?;
    if on.iter().any(|reference| reference.scan != on[0].scan) {
        return Err(Error::setup("`on` must name columns of one table that hold the joined table's key", "correct it"));
    }
    let as_of = join.at.as_deref().map(|text| resolve_time_reference(scope, text)).transpose()?;
    Ok(JoinCondition { on, as_of })
}
