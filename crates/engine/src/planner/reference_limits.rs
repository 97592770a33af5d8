//! Has a lookup or a join recomputed once its key can hold references that matched nothing before.
//!
//! Invariant: `TableMetadata::narrow_keys` has the key types under which every stored row was matched.

use nightload_core::model::{StableEncode, Type};
use nightload_core::sql::join_list;

use super::Plan;
use crate::plan::model::Field;
use crate::plan::{Model, Target};
use crate::state::TableMetadataMap;

/// A lookup or a join.
struct Reference {
    name: String,
    lookup_index: Option<usize>,
    /// See `describe_narrow_key`.
    narrow_key: Option<String>,
}

/// The types of the key of `keyed`; `None` if they hold every value of `references`, in source and warehouse.
fn describe_narrow_key(keyed: &Target, references: &[[Type; 2]]) -> Option<String> {
    let key: Vec<_> = keyed.get_natural_key().into_iter().map(|index| list_types(&keyed.fields[index])).collect();
    let mut pairs = key.iter().flatten().zip(references.iter().flatten());
    pairs
        .any(|(key, reference)| !key.can_hold(*reference))
        .then(|| join_list(key.iter().flatten(), Type::encode_stable))
}

fn list_types(field: &Field) -> [Type; 2] {
    [field.source_column.ty, field.column.ty]
}

fn list_references(model: &Model, target: &Target) -> Vec<Reference> {
    let mut references = Vec::new();
    for (index, lookup) in target.lookups.iter().enumerate().filter(|(_, lookup)| !lookup.finds_day) {
        let fields = lookup.on.iter().map(|index| &target.fields[target.get_original_index(*index)]);
        let narrow_key = describe_narrow_key(&model.targets[lookup.dimension], &Vec::from_iter(fields.map(list_types)));
        references.push(Reference {
            name: format!("lookup.{}", lookup.column.name),
            lookup_index: Some(index),
            narrow_key,
        });
    }
    let Some(query) = target.get_query() else { return references };
    for join in query.list_joins() {
        let scan = query.get_scan(join.right);
        // Without a normalized column, a join compares the values as they are.
        let rules = join.condition.on.iter().map(|on| on.column.normalization.as_ref().map(|rule| &rule.key.ty));
        let key_types: Vec<_> = rules.flatten().collect();
        let narrow_key = (!key_types.is_empty()).then(|| join_list(key_types, Type::encode_stable));
        references.push(Reference { name: format!("join.{}", scan.alias), lookup_index: None, narrow_key });
    }
    references
}

pub(super) fn record_reference_limits(plan: &mut Plan, stored: &TableMetadataMap) {
    for (target, table) in plan.model.targets.iter().zip(&mut plan.tables) {
        let loaded = stored.get(&target.name).filter(|_| target.existing.is_some());
        for Reference { name, lookup_index, narrow_key } in list_references(&plan.model, target) {
            let loaded_key = loaded.and_then(|loaded| loaded.narrow_keys.get(&name));
            if loaded_key.is_some() && loaded_key != narrow_key.as_ref() {
                table.migration.needs_reconcile = true;
                let relinked = &mut table.migration.relinked;
                relinked.extend(lookup_index.filter(|index| !relinked.contains(index)));
            }
            table.metadata.narrow_keys.extend(narrow_key.map(|key| (name, key)));
        }
    }
}
