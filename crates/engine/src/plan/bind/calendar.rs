//! Binds a `[[table]]` that has `calendar`, and the lookups to it.
//!
//! Invariant: the target's key is its `date` column, and no row is ever deleted, since facts may point to it.

use nightload_core::model::{Column, Conversion, Table, TableName, Type, Value};
use nightload_core::{Error, Result};

use super::metadata_columns::resolve_column_name;
use super::table::create_unbound_target;
use super::values::NamedValue;
use super::{Binder, Scope};
use crate::config::{CalendarConfig, DeletePolicy, MetadataColumnSetting, TableConfig};
use crate::plan::calendar::{Calendar, DATE, DATE_KEY, DATE_PARTS, parse_day};
use crate::plan::model::Field;
use crate::plan::{Lookup, MetadataColumns, MetadataRole, Origin, Target};

/// What reports call a calendar's source, and the default of its `target`.
pub const CALENDAR_NAME: &str = "calendar";
const MAX_RANGE_YEARS: i16 = 500;

impl Binder<'_> {
    pub(super) fn bind_calendar(
        &self,
        config_index: usize,
        name: &TableName,
        range: &CalendarConfig,
    ) -> Result<Target> {
        let config = self.get_config(config_index);
        let location = self.package.locate_table(config_index);
        if let Some(key) = find_unsupported_key(config) {
            return Err(location.build_error(key, format!("a `calendar` cannot have `{key}`"), "remove it"));
        }
        let mut calendar = bind_range(range).map_err(|error| location.add_location("calendar", error))?;
        let source = describe_date_parts();
        let scope = Scope::new(&source);
        let mut values = self.bind_values(config_index, name, &scope)?;
        let is_loaded = |part_name: &str| values.iter().any(|(_, value)| value.reads[0].column.name == part_name);
        calendar.parts = DATE_PARTS.into_iter().filter(|part| is_loaded(part.name)).collect();
        let Some(date_index) = calendar.parts.iter().position(|part| part.name == DATE) else {
            let cause = format!("`{DATE}` is the key, so it must be loaded");
            return Err(location.build_error("exclude", cause, "take it out of `exclude`"));
        };

        let added_columns = self.bind_added_values(config_index, &scope, &mut values)?;
        for (column_name, value) in &values[calendar.parts.len()..] {
            let mut read_names = value.reads.iter().map(|read| &read.column.name);
            if let Some(excluded) = read_names.find(|read| calendar.parts.iter().all(|part| part.name != **read)) {
                let cause = format!("`{column_name}` reads `{excluded}`, which is not loaded");
                return Err(location.build_error(&format!("add.{column_name}"), cause, "take it out of `exclude`"));
            }
            calendar.added_values.push(value.clone());
        }
        let is_part = |index: usize| index < calendar.parts.len();
        let fields = values.iter().enumerate().map(|(index, value)| self.build_calendar_field(value, is_part(index)));
        let target = Target {
            source: source.name.clone(),
            fields: fields.collect(),
            key: vec![date_index],
            deletes: DeletePolicy::Ignore,
            metadata_columns: self.bind_calendar_metadata_columns(config)?,
            added_columns,
            origin: Origin::Calendar(Box::new(calendar)),
            ..create_unbound_target(name.clone(), config_index)
        };
        self.require_distinct_names(&target)?;
        Ok(target)
    }

    /// The planner gives a computed field its type.
    fn build_calendar_field(&self, (name, value): &NamedValue, is_part: bool) -> Field {
        let source_column = if is_part { value.reads[0].column.clone() } else { Column::new(name, Type::Other) };
        let mapped = self.dialect.map_column(&source_column, false);
        Field {
            column: Column { name: name.clone(), nullable: source_column.nullable, ..mapped },
            source_column,
            conversion: Conversion::Exact,
            is_stored: true,
            is_tracked: false,
        }
    }

    /// The other roles describe deletes, versions and inferred members, which a calendar never has.
    fn bind_calendar_metadata_columns(&self, config: &TableConfig) -> Result<MetadataColumns> {
        let bind_column = |role: MetadataRole, setting: &Option<MetadataColumnSetting>| {
            let name = resolve_column_name(role, setting.as_ref(), false);
            name.map(|name| role.build_column(self.dialect, &name, None)).transpose()
        };
        Ok(MetadataColumns {
            changed_at: bind_column(MetadataRole::ChangedAt, &config.columns.changed_at)?,
            run_id: bind_column(MetadataRole::RunId, &config.columns.run_id)?,
            batch_id: bind_column(MetadataRole::BatchId, &config.columns.batch_id)?,
            ..MetadataColumns::default()
        })
    }
}

/// Checks a `lookup` of `target` to `calendar`, and gives its column the type of the date key.
pub fn bind_calendar_lookup(target: &Target, lookup: &mut Lookup, calendar: &Target) -> Result<()> {
    let Some(date_key) = calendar.get_surrogate_column() else {
        let cause = format!("{} has no `{DATE_KEY}` to look up", calendar.name);
        return Err(Error::setup(cause, "take it out of its `exclude`"));
    };
    if !matches!(lookup.on[..], [index] if target.fields[index].source_column.is_time()) {
        let cause = format!("{} is a calendar, so `on` must be one date or time", calendar.name);
        return Err(Error::setup(cause, "name one column that is"));
    }
    lookup.column = date_key.copy_without_constraints(&lookup.column.name);
    lookup.finds_day = true;
    Ok(())
}

fn find_unsupported_key(config: &TableConfig) -> Option<&'static str> {
    let keys = [
        ("source", !config.source.is_empty()),
        ("key", config.key.is_some()),
        ("cursor", config.cursor.is_some()),
        ("types", !config.types.is_empty()),
        ("surrogate_key", config.surrogate_key.is_some()),
        ("history", config.history.is_on()),
        ("open_until", config.open_until.is_some()),
        ("lookup", !config.lookup.is_empty()),
        ("join", !config.join.is_empty()),
        ("select", config.select.is_some()),
        ("where", config.filter.is_some()),
        ("before", !config.before.is_empty()),
        ("after", !config.after.is_empty()),
    ];
    keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
}

/// The result has no columns yet.
fn bind_range(config: &CalendarConfig) -> Result<Calendar> {
    let start = parse_day(Value::Timestamp(config.start.0))?;
    let end = parse_day(Value::Timestamp(config.end.0))?;
    if end < start || end.year() - start.year() > MAX_RANGE_YEARS {
        let cause = format!("`end` must be on or after `start`, and at most {MAX_RANGE_YEARS} years after it");
        return Err(Error::setup(cause, "correct the dates; lookups extend the range as they need"));
    }
    let month = config.fiscal_start_month.unwrap_or(1);
    let Ok(fiscal_start_month @ 1..=12) = i8::try_from(month) else {
        return Err(Error::setup(format!("`fiscal_start_month` is {month}"), "write a month from 1 to 12"));
    };
    Ok(Calendar { start, end, fiscal_start_month, parts: Vec::new(), added_values: Vec::new() })
}

/// The table that `exclude`, `rename` and `add` refer to.
fn describe_date_parts() -> Table {
    let mut table = Table::new(TableName::new_temporary(CALENDAR_NAME));
    for part in DATE_PARTS {
        table
            .columns
            .push(Column { nullable: ![DATE, DATE_KEY].contains(&part.name), ..Column::new(part.name, part.ty) });
    }
    table
}
