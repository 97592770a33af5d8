//! Binds each `history_from` to a source table, for a target whose past versions are yet to be loaded.
//!
//! Invariant: such a table is read only by the target's first load, so the source may drop it afterwards.

use nightload_core::connector::count_rows;
use nightload_core::model::{Column, Table, TableName, Type};
use nightload_core::{Error, Result};

use super::{Plan, Planner};
use crate::config::{HistoryFromSetting, TableConfig};
use crate::plan::bind::TableIndex;
use crate::plan::{Archive, HistorySource, Input, ScanId, Target};
use crate::sqlgen::StatementBuilder;

impl Planner<'_> {
    /// Sets `Target::history_source` for the target at `index`, if it is due.
    pub(super) fn plan_history_source(&mut self, plan: &mut Plan, index: usize) -> Result<()> {
        let target = &plan.model.targets[index];
        let stored = self.table_metadata.get(&target.name);
        let keeps_rows = target.existing.is_some() && !plan.tables[index].is_replaced;
        let is_loaded = keeps_rows && stored.is_some_and(|stored| stored.has_past_versions);
        plan.tables[index].metadata.has_past_versions = is_loaded;
        if target.replica.is_some() {
            return Ok(());
        }
        let settings = list_history_settings(target, self.package.tables[target.config_index].get_ref())?;
        if settings.is_empty() || is_loaded {
            return Ok(());
        }
        if keeps_rows {
            self.require_no_versions(plan, index, stored.is_some())?;
        }
        let builder = StatementBuilder::new(self.store.dialect, &plan.model, index, 0);
        let mut archives = Vec::new();
        for (scan, setting) in settings {
            let archive = self.bind_archive(builder, scan, setting)?;
            if plan.model.find_source_zone(builder.for_source_reader(scan).target).is_none() && !archive.has_time_zone()
            {
                let cause =
                    format!("`{}` has no time zone, and the source's own cannot be found out", archive.valid_from.name);
                return Err(Error::setup(cause, "set `timezone` under [source]"));
            }
            archives.push(archive);
        }
        plan.model.targets[index].history_source = Some(Box::new(HistorySource { archives }));
        plan.tables[index].metadata.has_past_versions = true;
        Ok(())
    }

    /// Past versions can be loaded into a table that is adopted, if it has no rows but those that `keep` protects.
    fn require_no_versions(&mut self, plan: &Plan, index: usize, is_loaded: bool) -> Result<()> {
        let builder = StatementBuilder::new(self.store.dialect, &plan.model, index, 0);
        if !is_loaded && count_rows(self.warehouse, builder.scan_maintained_rows())? == 0 {
            return Ok(());
        }
        let name = &builder.target.name;
        Err(Error::setup(
            format!("`history_from` is read by the first load, and {name} has rows already"),
            format!("remove it to keep those rows, or start the table afresh with `nightload reload --replace {name}`"),
        ))
    }

    /// `history_from = true` needs a system-versioned table.
    fn bind_archive(
        &mut self,
        builder: StatementBuilder<'_>,
        scan: ScanId,
        setting: &HistoryFromSetting,
    ) -> Result<Archive> {
        let reader = builder.for_source_reader(scan).target;
        let Some(input) = reader.get_input() else {
            return Err(Error::setup("`history_from` needs a table with `source`", "remove it"));
        };
        let versioning = input.table.system_versioning.as_ref();
        let (name, valid_from, valid_to) = match (setting, versioning) {
            (HistoryFromSetting::Table(config), _) => {
                (self.resolve_source_name(&config.source)?, &config.valid_from, &config.valid_to)
            }
            (HistoryFromSetting::SystemVersioned(_), Some(versioning)) => {
                (versioning.history_table.clone(), &versioning.valid_from, &versioning.valid_to)
            }
            (HistoryFromSetting::SystemVersioned(_), None) => {
                return Err(Error::setup(
                    format!("{} is not a system-versioned table", input.table.name),
                    "name the table of its past versions: history_from = { source, valid_from, valid_to }",
                ));
            }
        };
        if name.source_name != input.table.name.source_name {
            let cause = format!("{name} is in another source than {}", input.table.name);
            return Err(Error::setup(cause, "name a table of the same source in `history_from`"));
        }
        let Some(table) = self.source.connection().describe_tables(std::slice::from_ref(&name))?.pop().flatten() else {
            return Err(Error::setup(format!("{name} cannot be read"), "grant SELECT on it to the source's login"));
        };
        let field_indexes = list_needed_fields(builder.target, scan, reader, input);
        let columns = field_indexes.iter().map(|index| &input.columns[*index]);
        for column in columns.filter(|column| column.normalization.is_none()) {
            require_same_column(&table, column)?;
        }
        let archive = Archive {
            scan,
            field_indexes,
            valid_from: find_time_column(&table, valid_from)?,
            valid_to: find_time_column(&table, valid_to)?,
            is_system_versioned: versioning.is_some_and(|versioning| versioning.history_table == name),
            table,
        };
        if archive.valid_from == archive.valid_to {
            return Err(Error::setup("`valid_from` and `valid_to` name the same column", "name two columns"));
        }
        Ok(archive)
    }

    fn resolve_source_name(&mut self, text: &str) -> Result<TableName> {
        let known_tables = self.source.connection().list_tables()?;
        let name = self.source.create_name_parser(self.package)?.parse_table(text)?;
        let found = TableIndex::new(&known_tables).find_name(&name)?.cloned();
        found.ok_or_else(|| self.build_missing_table_error(name, &known_tables))
    }
}

/// The `history_from` of `target` and of its joins, each with its table alias. Fails unless they can be loaded.
fn list_history_settings<'c>(
    target: &Target,
    config: &'c TableConfig,
) -> Result<Vec<(ScanId, &'c HistoryFromSetting)>> {
    let is_set = |setting: &&HistoryFromSetting| !matches!(setting, HistoryFromSetting::SystemVersioned(false));
    let mut settings =
        Vec::from_iter(config.history_from.as_ref().filter(is_set).map(|setting| (ScanId::BASE, setting)));
    for (scan, table) in target.get_query().into_iter().flat_map(|query| query.list_scans()) {
        let Some(join) = config.join.get(&table.alias) else { continue };
        let Some(setting) = join.history_from.as_ref().filter(is_set) else { continue };
        if join.at.is_some() {
            let cause = format!("the join `{}` has both `at` and `history_from`", table.alias);
            return Err(Error::setup(cause, "remove one; a lookup with `at` finds the past versions of a dimension"));
        }
        settings.push((scan, setting));
    }
    if !settings.is_empty() && !target.history {
        return Err(Error::setup("`history_from` has no meaning without `history`", "add `history`, or remove it"));
    }
    Ok(settings)
}

/// The fields of `reader` that `target` needs under the alias `scan`. A replica also has those of other tables.
fn list_needed_fields(target: &Target, scan: ScanId, reader: &Target, input: &Input) -> Vec<usize> {
    let all_indexes = 0..input.columns.len();
    let Some(query) = target.get_query() else { return all_indexes.collect() };
    let references = query.list_inputs().into_iter().chain(query.list_join_columns());
    let columns = references.filter(|reference| reference.scan == scan).map(|reference| &reference.column);
    let key_columns = reader.list_key_fields().map(|field| &field.source_column);
    let names: Vec<_> = columns.chain(key_columns).map(|column| &column.get_original().name).collect();
    // A seventh digit is read under the name of its warehouse column.
    let is_needed = |index: &usize| {
        names.contains(&&input.columns[*index].get_original().name)
            || names.contains(&&reader.fields[*index].column.name)
    };
    all_indexes.filter(is_needed).collect()
}

/// Past rows are read with the definitions of the current table's columns.
fn require_same_column(table: &Table, expected: &Column) -> Result<()> {
    let remedy = "`exclude` that column, or name a view that has it with the same type in `history_from`";
    let Some(column) = table.find_column(&expected.name)? else {
        return Err(Error::setup(format!("{} has no column `{}`", table.name, expected.name), remedy));
    };
    let has_same_encoding = expected.ty != Type::Other
        && column.ty != Type::Other
        && expected.ty.has_same_encoding(column.ty)
        && expected.wire_format == column.wire_format;
    if column.is_dynamically_typed || column.native == expected.native || has_same_encoding {
        return Ok(());
    }
    let cause = format!(
        "`{}` is {} in {}, but {} in the current table",
        column.name, column.native, table.name, expected.native
    );
    Err(Error::setup(cause, remedy))
}

fn find_time_column(table: &Table, name: &str) -> Result<Column> {
    let column = &table.columns[table.require_column_index(name)?];
    if column.is_time() {
        return Ok(column.clone());
    }
    Err(Error::setup(format!("`{}` of {} is not a date or time", column.name, table.name), "name a column that is"))
}
