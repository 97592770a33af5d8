//! Decides which metadata columns a table has, and their names.
//!
//! Invariant: a table with history has both validity columns, and one with soft deletes has a column that marks them.

use std::collections::HashSet;
use std::time::Duration;

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, name};

use super::{Binder, PackageIndex};
use crate::config::{DeletePolicy, MetadataColumnSetting};
use crate::plan::select::is_generated_column;
use crate::plan::{MetadataColumns, MetadataRole, Target};

/// How far ahead `open_until` must be.
const MIN_OPEN_PERIOD: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Whether a table has a metadata column that `columns` does not mention.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Default,
    Optional,
    /// The column is meaningless without this setting, which the table lacks.
    Requires(&'static str),
}

/// The name that `setting` gives the column for `role`, if the table is to have that column.
pub fn resolve_column_name(
    role: MetadataRole,
    setting: Option<&MetadataColumnSetting>,
    is_default: bool,
) -> Option<String> {
    match setting {
        Some(MetadataColumnSetting::Named(name)) => Some(name::unquote_identifier(name)),
        Some(MetadataColumnSetting::Enabled(is_enabled)) => is_enabled.then(|| role.to_string()),
        None => is_default.then(|| role.to_string()),
    }
}

impl Binder<'_> {
    pub(super) fn bind_metadata_columns(
        &self,
        config_index: usize,
        package_index: &PackageIndex<'_>,
    ) -> Result<MetadataColumns> {
        let config = self.get_config(config_index);
        let has_soft_deletes = config.deletes() == DeletePolicy::Soft;
        let for_history = if config.history.is_on() { Presence::Default } else { Presence::Requires("`history`") };
        let for_deletes = if has_soft_deletes { Presence::Default } else { Presence::Requires("deletes = \"soft\"") };
        let is_dimension = package_index.dimensions.contains(&config_index);
        let for_lookups = if is_dimension { Presence::Default } else { Presence::Optional };
        let bind = |role, setting: &Option<_>, presence| {
            self.bind_metadata_column(config_index, role, setting.as_ref(), presence)
        };
        let surrogate_key = config.surrogate_key.clone().map(MetadataColumnSetting::Named);
        let settings = &config.columns;
        let columns = MetadataColumns {
            surrogate_key: bind(MetadataRole::SurrogateKey, &surrogate_key, Presence::Optional)?,
            valid_from: bind(MetadataRole::ValidFrom, &settings.valid_from, for_history)?,
            valid_to: bind(MetadataRole::ValidTo, &settings.valid_to, for_history)?,
            is_current: bind(MetadataRole::IsCurrent, &settings.is_current, for_history)?,
            is_deleted: bind(MetadataRole::IsDeleted, &settings.is_deleted, for_deletes)?,
            deleted_at: bind(MetadataRole::DeletedAt, &settings.deleted_at, for_deletes)?,
            is_inferred: bind(MetadataRole::IsInferred, &settings.is_inferred, for_lookups)?,
            changed_at: bind(MetadataRole::ChangedAt, &settings.changed_at, Presence::Optional)?,
            run_id: bind(MetadataRole::RunId, &settings.run_id, Presence::Optional)?,
            batch_id: bind(MetadataRole::BatchId, &settings.batch_id, Presence::Optional)?,
        };
        self.validate_metadata_columns(config_index, &columns)?;
        Ok(columns)
    }

    fn bind_metadata_column(
        &self,
        config_index: usize,
        role: MetadataRole,
        setting: Option<&MetadataColumnSetting>,
        presence: Presence,
    ) -> Result<Option<Column>> {
        let Some(name) = resolve_column_name(role, setting, presence == Presence::Default) else { return Ok(None) };
        if let Presence::Requires(required) = presence {
            let cause = format!("`{role}` has no meaning without {required}");
            return Err(self.package.locate_table(config_index).build_error(
                "columns",
                cause,
                "remove it from `columns`",
            ));
        }
        let open_until = self.get_config(config_index).open_until.map(|time| time.0);
        role.build_column(self.dialect, &name, open_until).map(Some)
    }

    fn validate_metadata_columns(&self, config_index: usize, columns: &MetadataColumns) -> Result<()> {
        let config = self.get_config(config_index);
        let location = self.package.locate_table(config_index);
        if config.history.is_on() && (columns.valid_from.is_none() || columns.valid_to.is_none()) {
            let cause = "history needs both `valid_from` and `valid_to`";
            return Err(location.build_error("columns", cause, "rename them instead of leaving them out"));
        }
        if config.deletes() == DeletePolicy::Soft && columns.is_deleted.is_none() && columns.deleted_at.is_none() {
            let cause = "soft deletes need `is_deleted` or `deleted_at`";
            return Err(location.build_error("columns", cause, "keep one of them, or set deletes = \"ignore\""));
        }
        let Some(open_until) = config.open_until else { return Ok(()) };
        if !config.history.is_on() {
            let cause = "`open_until` has no meaning without `history`";
            return Err(location.build_error("open_until", cause, "remove it"));
        }
        if open_until.0.minus(MIN_OPEN_PERIOD) < DateTimeValue::now() {
            let cause = "`open_until` must be more than ten years ahead";
            return Err(location.build_error("open_until", cause, "write \"9999-12-31\""));
        }
        Ok(())
    }

    /// Some warehouses ignore letter case in names, so names that differ only in case collide there.
    pub(super) fn require_distinct_names(&self, target: &Target) -> Result<()> {
        let location = self.package.locate_table(target.config_index);
        let config = self.get_config(target.config_index);
        let has_hooks = !config.before.is_empty() || !config.after.is_empty();
        let data_columns = target.list_data_columns().map(|column| (None, column));
        let metadata_columns = target.metadata_columns.iter().map(|(role, column)| (Some(role), column));
        let mut seen = HashSet::new();
        for (role, column) in data_columns.chain(metadata_columns) {
            let name = &column.name;
            if role.is_none() && target.get_block().is_some() && is_generated_column(name) {
                continue;
            }
            self.dialect.validate_identifier(name).map_err(|error| location.add_location("rename", error))?;
            if name.is_empty() || name.to_lowercase().starts_with("nightload_") || name == "_op" && has_hooks {
                let cause = format!("`{name}` cannot be the name of a column");
                return Err(location.build_error("rename", cause, "give it another with `rename`"));
            }
            if seen.insert(if self.dialect.ignores_case_in_names() { name.to_lowercase() } else { name.clone() }) {
                continue;
            }
            let remedy = match role {
                Some(MetadataRole::SurrogateKey) => "choose another `surrogate_key`".to_owned(),
                Some(role) => format!("give nightload's column another name: columns = {{ {role} = \"etl_{role}\" }}"),
                None => "give one of them another name with `rename`, or `exclude` it".to_owned(),
            };
            let cause = format!("{} would have two columns named `{name}`", target.name);
            return Err(location.build_error("columns", cause, remedy));
        }
        Ok(())
    }
}
