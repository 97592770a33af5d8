//! Finds what users have changed in the columns of a table that `reload --replace` rebuilds.
//!
//! Invariant: no column that the loader cannot fill again, and no user's NOT NULL or default, is dropped silently.

use nightload_core::model::Table;
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use crate::plan::{TableMetadata, Target};

/// Returns `target` as a table that is yet to be created. `loaded` describes the table that it replaces.
pub fn plan_replacement(target: &Target, loaded: &TableMetadata) -> Result<Target> {
    let mut replacement = Target { existing: None, ..target.clone() };
    let Some(existing) = target.existing.as_ref().filter(|_| target.replica.is_none()) else { return Ok(replacement) };
    let new_columns = replacement.list_columns();
    let is_managed = |name: &String| {
        new_columns.iter().any(|column| column.name == *name)
            || loaded.columns.iter().any(|column| column.name == *name)
            || loaded.structure.values().any(|value| value == name)
            || loaded.lookups.contains_key(name)
    };
    let unmanaged: Vec<_> = existing.columns.iter().filter(|column| !is_managed(&column.name)).collect();
    if !unmanaged.is_empty() {
        let names = join_list(unmanaged, |column| format!("`{}`", column.name));
        return Err(Error::setup(
            format!("{} cannot be rebuilt: it has columns that the package does not load ({names})", target.name),
            "save their values, drop those columns, run again, and then add them again",
        ));
    }

    // The loader itself declares only key columns NOT NULL, and the key may have changed.
    let old_key: Vec<_> = loaded.structure.get("key").into_iter().flat_map(|key| key.split(", ")).collect();
    for column in loaded.columns.iter().filter(|column| !old_key.contains(&column.source.as_str())) {
        let is_required = existing.columns.iter().any(|old| old.name == column.name && !old.nullable);
        let field = replacement.fields.iter_mut().find(|field| field.column.name == column.name);
        if let Some(field) = field.filter(|_| is_required && !column.name.starts_with("nightload_")) {
            field.column.nullable = false;
        }
    }
    copy_defaults(&mut replacement, existing)?;
    Ok(replacement)
}

/// The loader gives no default to a column whose value it always writes, so such a default is a user's.
fn copy_defaults(replacement: &mut Target, existing: &Table) -> Result<()> {
    let fields = replacement.fields.iter_mut().filter(|field| field.is_stored).map(|field| &mut field.column);
    let lookups = replacement.lookups.iter_mut().map(|lookup| &mut lookup.column);
    let metadata = &mut replacement.metadata_columns;
    for column in fields.chain(lookups).chain(&mut metadata.changed_at).chain(&mut metadata.run_id) {
        let old_column = existing.columns.iter().find(|old| old.name == column.name);
        let Some(old_column) = old_column.filter(|old| old.default.is_some()) else { continue };
        if !old_column.ty.has_same_category(column.ty) {
            return Err(Error::setup(
                format!(
                    "{} cannot be rebuilt: `{}` has a default for {}, and becomes {}",
                    existing.name, column.name, old_column.native, column.native
                ),
                "drop the default, run again, and then set one for the new type",
            ));
        }
        column.default.clone_from(&old_column.default);
    }
    Ok(())
}
