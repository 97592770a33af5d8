//! Checks each table that `history_from` names, and copies it to the warehouse.
//!
//! Invariant: the copy is read after the snapshot's end, so it has every version that had ended by then.

use nightload_core::Result;
use nightload_core::connector::{Connection, Source};
use nightload_core::model::{Column, Conversion, Diagnostic, RowConverter, Severity, Table, Type, Value, describe_key};
use nightload_core::sql::{Expr, Function, Select, Statement, TableAlias, TableKind, Window};

use crate::apply::ChangeApplier;
use crate::pipeline::row_reader::RowReader;
use crate::plan::{Archive, Input};
use crate::sqlgen::{PAST_TO, StatementBuilder};

/// A version may end this long after the check has started, since the source is being written.
const CLOCK_MARGIN_MICROS: i64 = 600_000_000;
const H: TableAlias<'_> = TableAlias("h");

/// Returns a diagnostic for each archive that the target is yet to load.
pub fn check_past_versions(source: &mut dyn Source, builder: StatementBuilder<'_>) -> Result<Vec<Diagnostic>> {
    let archives = list_archives(builder).into_iter();
    archives
        .map(|(archive, input)| check_archive(source, builder.for_source_reader(archive.scan), archive, input))
        .collect()
}

/// Each with the way in which its current table is read.
fn list_archives(builder: StatementBuilder<'_>) -> Vec<(&Archive, &Input)> {
    let archives = builder.target.history_source.iter().flat_map(|source| &source.archives);
    archives
        .filter_map(|archive| Some((archive, builder.for_source_reader(archive.scan).target.get_input()?)))
        .collect()
}

/// Returns a blocker for the first row that describes no past version. `builder` is that of the target with `input`.
fn check_archive(
    source: &mut dyn Source,
    builder: StatementBuilder<'_>,
    archive: &Archive,
    input: &Input,
) -> Result<Diagnostic> {
    const NEXT_START: &str = "nightload_next";
    let mut key_columns: Vec<_> = input.list_key_columns().iter().map(|column| column.get_original().clone()).collect();
    key_columns.dedup();
    let read_time = |column: &Column| Expr::ComparableTime(Box::new(H.column(column)));
    let (start, end) = (read_time(&archive.valid_from), read_time(&archive.valid_to));
    let rows = select_columns(&archive.table, &key_columns)?;

    let is_open = end.clone().is_null().or(end.clone().gt(build_latest_end(source, builder, archive)?));
    let is_inverted = start.clone().is_null().or(start.clone().gt(end.clone()));
    let key_values =
        key_columns.iter().map(|column| read_column(&archive.table, column)).collect::<Result<Vec<_>>>()?;
    let next_start = Function::Lead.call([start.clone()]).over(&Window::new(key_values, [start.clone(), end.clone()]));
    let periods = rows.clone().add_filter(start.lt(end.clone())).add_named_column(PAST_TO, end);
    let overlaps = Select::scan(periods.add_named_column(NEXT_START, next_start), H)
        .add_filter(H.named(PAST_TO).gt(H.named(NEXT_START)));

    let Archive { table, valid_from, valid_to, .. } = archive;
    let checks = [
        (
            Select::scan(rows.clone().add_filter(is_open), H),
            format!("is open-ended: `{}` is NULL or in the future", valid_to.name),
        ),
        (
            Select::scan(rows.add_filter(is_inverted), H),
            format!("has a `{}` that is NULL or after its end", valid_from.name),
        ),
        (overlaps, "overlaps the next one".to_owned()),
    ];
    for (query, problem) in checks {
        if let Some(key) = find_first_key(source.connection(), &key_columns, &query)? {
            return Ok(Diagnostic::new(
                Severity::Blocker,
                format!("{}: key {key}: a version in `history_from` {problem}", table.name),
                "correct that row, or name a view without it; for times in another zone, set `timezone` under [source]",
            ));
        }
    }
    Ok(Diagnostic::ok(format!("the versions in {} have ended, and do not overlap", table.name)))
}

/// The latest time at which a past version can end, as `valid_to` would hold it.
fn build_latest_end(source: &mut dyn Source, builder: StatementBuilder<'_>, archive: &Archive) -> Result<Expr> {
    let mut time = source.get_current_time()?.floor(0).plus_micros(CLOCK_MARGIN_MICROS);
    if let Some(zone) =
        builder.model.find_source_zone(builder.target).filter(|_| !archive.is_absolute(&archive.valid_to))
    {
        time = time.to_local(zone)?;
    }
    let column = Column::new(PAST_TO, Archive::get_period_type(&archive.valid_to));
    let value = if column.ty == Type::INSTANT { Value::Instant(time) } else { Value::Timestamp(time) };
    Ok(Expr::literal(value, &column))
}

fn find_first_key(source: &mut dyn Connection, key_columns: &[Column], query: &Select) -> Result<Option<String>> {
    let key_indexes: Vec<_> = (0..key_columns.len()).collect();
    let mut first_key = None;
    // The scan goes on after the first row, since a failed sink may leave the connection unusable.
    source.scan_rows(key_columns, query, &mut |row| {
        first_key.get_or_insert_with(|| describe_key(row, key_columns, &key_indexes));
        Ok(())
    })?;
    Ok(first_key)
}

/// The column of `table`, as `H`, that has the name of `column` in any letter case.
fn read_column(table: &Table, column: &Column) -> Result<Expr> {
    Ok(H.column(&table.columns[table.require_column_index(&column.name)?]))
}

/// Selects each of `columns` once from `table`, as `H`.
fn select_columns(table: &Table, columns: &[Column]) -> Result<Select> {
    let mut rows = Select::scan(&table.name, H);
    // A time whose seventh digit has a column of its own is listed twice.
    for copies in columns.chunk_by(|left, right| left.name == right.name) {
        rows = rows.add_named_column(&copies[0].name, read_column(table, &copies[0])?);
    }
    Ok(rows)
}

/// Copies each archive of the targets that are about to be refilled into its temporary table.
pub fn copy_past_versions(source: &mut dyn Source, applier: &mut ChangeApplier<'_>) -> Result<()> {
    for index in 0..applier.targets.len() {
        if applier.targets[index].refill.is_none() {
            continue;
        }
        let builder = applier.get_builder(index);
        for (archive, input) in list_archives(builder) {
            let reader = builder.for_source_reader(archive.scan);
            let mut columns = reader.get_nullable_fields();
            columns.extend(builder.list_period_columns(archive));
            let table = builder.get_archive_copy(archive);
            applier.add_statement(Statement::CreateTemporaryTable { table, columns, index: Vec::new() });
            applier.execute_pending()?;

            let mut snapshot = source.open_snapshot(&[&archive.table, &input.table], 1)?;
            let mut copier = PeriodCopier { applier, source: &mut *snapshot.readers[0], builder, archive, input };
            let period = [&archive.valid_from, &archive.valid_to];
            let row_count = copier.copy_rows(&archive.table, archive.field_indexes.clone(), &period)?;
            // The current table may say when its rows began, which is later than the last end if a key has returned.
            let valid_from = input.table.find_column(&archive.valid_from.name)?;
            if let Some(valid_from) = valid_from.filter(|column| column.ty == archive.valid_from.ty) {
                copier.copy_rows(&input.table, reader.target.list_key_indexes(), &[valid_from])?;
            }
            applier.targets[index].counts.changes_read += row_count;
        }
    }
    Ok(())
}

struct PeriodCopier<'c, 'a> {
    applier: &'c mut ChangeApplier<'a>,
    source: &'c mut dyn Connection,
    builder: StatementBuilder<'c>,
    archive: &'c Archive,
    /// How the current table is read.
    input: &'c Input,
}

impl PeriodCopier<'_, '_> {
    /// Copies the fields at `field_indexes` and the `period`, which may lack its end, and returns the number of rows.
    fn copy_rows(&mut self, table: &Table, field_indexes: Vec<usize>, period: &[&Column]) -> Result<u64> {
        let target = self.builder.for_source_reader(self.archive.scan).target;
        let is_read = |index: &usize| self.input.columns[*index].normalization.is_none();
        let (read_indexes, normalized_indexes): (Vec<_>, Vec<_>) = field_indexes.into_iter().partition(is_read);
        let natural_key = target.get_natural_key();
        let describe_field = |index: &usize| {
            let field = &target.fields[*index];
            let column =
                Column { nullable: field.column.nullable || !natural_key.contains(index), ..field.column.clone() };
            (Column { nullable: true, ..self.input.columns[*index].clone() }, (column, field.conversion))
        };
        let mut fields: Vec<_> = read_indexes.iter().map(describe_field).collect();
        let read_columns: Vec<_> = fields.iter().map(|(source_column, _)| source_column.clone()).collect();
        let mut query = select_columns(table, &read_columns)?;
        for (time, column) in period.iter().zip(self.builder.list_period_columns(self.archive)) {
            query = query.add_named_column(&column.name, H.column(time));
            fields.push((
                Column { name: column.name.clone(), ..Column::clone(time) },
                (column, Conversion::Microseconds),
            ));
        }
        // `RowReader` appends the normalized cells to those that it reads.
        fields.extend(normalized_indexes.iter().map(describe_field));

        let (source_columns, (columns, conversions)): (Vec<_>, (Vec<_>, Vec<_>)) = fields.into_iter().unzip();
        let key: Vec<_> = (0..read_indexes.len()).filter(|index| natural_key.contains(&read_indexes[*index])).collect();
        let converter = RowConverter::new(source_columns.clone(), columns, key.clone()).with_conversions(conversions);
        let input =
            Input { table: table.clone(), columns: source_columns, key, guards: Vec::new(), ..self.input.clone() };

        let plan = self.applier.plan;
        let past_table = self.builder.get_archive_copy(self.archive);
        let warehouse = self.applier.get_warehouse()?;
        let mut row_count = 0;
        let mut on_block = |block_row_count| row_count += block_row_count;
        RowReader::new(&input, converter)
            .copy_rows(
                self.source,
                &Select::scan(query, H),
                warehouse,
                &past_table,
                TableKind::Temporary,
                &mut on_block,
            )
            .map_err(|error| plan.add_target_context(error))?;
        Ok(row_count)
    }
}
