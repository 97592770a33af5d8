//! The views that describe a database's objects.

use std::convert::Infallible;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, ObjectNamePart, visit_expressions_mut};

use super::{Contents, rows};
use crate::catalog::{Catalog, Column, Index, Object};
use crate::cdc::{self, LEADING_COLUMNS};
use crate::error::Result;
use crate::exec::Session;
use crate::parse::ast::{IndexKind, PeriodBound};
use crate::value::Value::Null;
use crate::value::types::KINDS;
use crate::value::{Held, Row, Type, row};

const OBJECTS: &str = "name sysname, object_id int, schema_id int, parent_object_id int, type char(2), \
    type_desc nvarchar(60), create_date datetime, modify_date datetime, is_ms_shipped bit, is_tracked_by_cdc bit, \
    is_replicated bit";
const TABLES_2016: &str = "name sysname, object_id int, schema_id int, parent_object_id int, type char(2), \
    type_desc nvarchar(60), create_date datetime, modify_date datetime, is_ms_shipped bit, is_tracked_by_cdc bit, \
    is_replicated bit, temporal_type tinyint, history_table_id int";

pub fn contents(session: &mut Session, view: &str) -> Result<Option<Contents>> {
    let catalog = session.whole_catalog()?;
    let all = || catalog.objects.iter().map(|object| &**object);
    let tables = || all().filter(|object| object.view.is_none());
    let columns = || all().flat_map(|object| object.columns.iter().map(move |column| (object, column)));
    let keys = || tables().flat_map(|table| table.foreign_keys.iter().map(move |key| (table, key)));
    if session.server.has_features_of(13)
        && let Some(contents) = build_2016_contents(&catalog, view)
    {
        return Ok(Some(contents));
    }
    Ok(Some(match view {
        "sys.schemas" => {
            ("name sysname, schema_id int, principal_id int", rows!(catalog.all_schemas(), |(id, name)| name, id, 1))
        }
        "sys.tables" => (OBJECTS, tables().map(|table| object_row(&catalog, table)).collect()),
        "sys.views" => (OBJECTS, all().filter(|it| it.view.is_some()).map(|view| object_row(&catalog, view)).collect()),
        "sys.objects" | "sys.all_objects" => {
            (OBJECTS, all().map(|object| object_row(&catalog, object)).chain(constraint_rows(&catalog)).collect())
        }
        "sys.key_constraints" => {
            (OBJECTS, constraint_rows(&catalog).filter(|row| row[4] != "F ".to_string().into()).collect())
        }
        "sys.columns" | "sys.all_columns" => (COLUMNS, columns().map(column_row).collect()),
        "sys.computed_columns" => (
            "object_id int, name sysname, column_id int, definition nvarchar(max)",
            rows!(
                columns().filter_map(|(table, it)| Some((table.id, it, it.computed.as_ref()?))),
                |(table, column, expression)| table,
                &column.name,
                column.id,
                definition(expression)
            ),
        ),
        "sys.identity_columns" => (COLUMNS, columns().filter(|it| it.1.identity.is_some()).map(column_row).collect()),
        "sys.default_constraints" => (
            "name sysname, parent_object_id int, parent_column_id int, definition nvarchar(max)",
            rows!(
                columns().filter_map(|(table, it)| Some((table.id, it.id, it.default.as_ref()?))),
                |(table, column, it)| &it.0,
                table,
                column,
                format!("({})", it.1)
            ),
        ),
        "sys.types" => (
            "name sysname, system_type_id tinyint, user_type_id int, schema_id int, max_length smallint, \
             [precision] tinyint, scale tinyint, is_user_defined bit, is_assembly_type bit",
            rows!(
                KINDS.map(|facts| Type::from(facts.0)),
                |ty| ty.kind.name(),
                ty.kind.id(),
                ty.kind.id(),
                4,
                ty.max_length(),
                ty.catalog_precision(),
                ty.scale,
                false,
                false
            ),
        ),
        "sys.indexes" => (
            "object_id int, name sysname, index_id int, type tinyint, type_desc nvarchar(60), is_unique bit, \
             is_primary_key bit, is_unique_constraint bit, has_filter bit, is_disabled bit, is_hypothetical bit, \
             filter_definition nvarchar(max)",
            tables().flat_map(index_rows).collect(),
        ),
        "sys.index_columns" => (
            "object_id int, index_id int, index_column_id int, column_id int, key_ordinal tinyint, \
             is_descending_key bit, is_included_column bit, partition_ordinal tinyint",
            tables().flat_map(|table| numbered_indexes(table).flat_map(|it| index_column_rows(table, it))).collect(),
        ),
        "sys.foreign_keys" => (
            "name sysname, object_id int, parent_object_id int, referenced_object_id int, is_disabled bit, \
             is_not_trusted bit, delete_referential_action tinyint",
            rows!(keys(), |(table, key)| &key.name, key.id, table.id, key.parent, false, false, key.cascade),
        ),
        "sys.foreign_key_columns" => (
            "constraint_object_id int, constraint_column_id int, parent_object_id int, parent_column_id int, \
             referenced_object_id int, referenced_column_id int",
            rows!(
                keys().flat_map(|(table, key)| (1..).zip(&key.columns).map(move |pair| (table.id, key, pair))),
                |(table, key, (number, (own, theirs)))| key.id,
                number,
                table,
                *own,
                key.parent,
                *theirs
            ),
        ),
        "sys.check_constraints" => (
            "name sysname, parent_object_id int, definition nvarchar(max), is_disabled bit",
            rows!(
                tables().flat_map(|table| table.checks.iter().map(|check| (table.id, check))),
                |(table, (name, condition))| name,
                table,
                definition(condition),
                false
            ),
        ),
        "sys.triggers" => ("name sysname, object_id int, parent_id int, is_disabled bit", Vec::new()),
        "sys.partitions" | "sys.dm_db_partition_stats" => (
            "object_id int, index_id int, partition_number int, [rows] bigint, row_count bigint, partition_id bigint, \
             data_compression_desc nvarchar(60)",
            tables().map(|table| partition_rows(session, table)).collect::<Result<Vec<_>>>()?.concat(),
        ),
        "sys.change_tracking_tables" => (
            "object_id int, is_track_columns_updated_on bit, min_valid_version bigint, begin_version bigint, cleanup_version bigint",
            rows!(
                tables().filter_map(|table| Some((table.id, table.tracked_from?))),
                |(id, from)| id,
                false,
                from,
                from,
                Null
            ),
        ),
        _ => match super::dependents::contents(&catalog, view) {
            Some(contents) => contents,
            None => return capture_contents(session, &catalog, view),
        },
    }))
}

/// The views that SQL Server 2016 added or extended.
fn build_2016_contents(catalog: &Catalog, view: &str) -> Option<Contents> {
    let tables = || catalog.objects.iter().filter(|object| object.view.is_none());
    let build_table_row = |table: &Object| {
        let is_history = tables().any(|other| other.history_table == Some(table.id));
        let temporal_type = if table.history_table.is_some() { 2 } else { i64::from(is_history) };
        [object_row(catalog, table), row![temporal_type, table.history_table]].concat()
    };
    let find_bound = |table: &Object, bound| {
        table.columns.iter().find(|column| column.attributes.period_bound == Some(bound)).map(|column| column.id)
    };
    let columns = tables().flat_map(|table| table.columns.iter().map(|column| (table.id, column)));
    Some(match view {
        "sys.tables" => (TABLES_2016, tables().map(|table| build_table_row(table)).collect()),
        "sys.periods" => (
            "object_id int, start_column_id int, end_column_id int",
            rows!(
                tables().filter(|table| table.history_table.is_some()),
                |table| table.id,
                find_bound(table, PeriodBound::Start),
                find_bound(table, PeriodBound::End)
            ),
        ),
        "sys.masked_columns" => (
            "object_id int, name sysname, is_masked bit",
            rows!(columns.filter(|(_, column)| column.attributes.is_masked), |(id, column)| id, &column.name, true),
        ),
        "sys.security_policies" => ("object_id int, is_enabled bit", Vec::new()),
        "sys.security_predicates" => ("object_id int, target_object_id int, predicate_type int", Vec::new()),
        _ => return None,
    })
}

/// An expression as the server keeps it: in parentheses, with each name in brackets.
fn definition(expression: &Expr) -> String {
    let mut expression = expression.clone();
    let ControlFlow::<Infallible>::Continue(()) = visit_expressions_mut(&mut expression, |part| {
        if let Expr::Identifier(name) = part {
            name.quote_style = Some('[');
        }
        if let Expr::Function(function) = part
            && let [ObjectNamePart::Identifier(schema), ObjectNamePart::Identifier(name)] = &mut function.name.0[..]
        {
            (schema.quote_style, name.quote_style) = (Some('['), Some('['));
        }
        ControlFlow::Continue(())
    });
    format!("({expression})")
}

fn capture_contents(session: &mut Session, catalog: &Catalog, view: &str) -> Result<Option<Contents>> {
    let captured = || {
        catalog.instances().flat_map(|(table, instance)| {
            let columns = table.columns[LEADING_COLUMNS..].iter().zip(&instance.columns);
            (1..).zip(columns).map(move |(ordinal, (column, &id))| (table.id, instance, ordinal, column, id))
        })
    };
    let is_computed = |table: i64, column: i64| {
        catalog
            .by_id(table)
            .is_some_and(|table| table.columns.iter().any(|it| it.id == column && it.computed.is_some()))
    };
    let forgets_ids = session.server.options.forgets_dropped_column_ids;
    let is_forgotten =
        |table: i64, column: i64| forgets_ids && catalog.by_id(table).is_none_or(|it| it.position_of(column).is_none());
    Ok(Some(match view {
        "cdc.change_tables" => {
            let scanned = cdc::max_lsn(session)?.is_some();
            let heading = "object_id int, version int, source_object_id int, capture_instance sysname, start_lsn binary(10), \
                end_lsn binary(10), supports_net_changes bit, has_drop_pending bit, role_name sysname, index_name sysname, \
                filegroup_name sysname, create_date datetime, partition_switch bit";
            let rows = rows!(
                catalog.instances(),
                |(table, it)| table.id,
                0,
                it.source,
                &it.name,
                scanned.then_some(it.start),
                Null,
                it.net_changes,
                Null,
                it.role.clone(),
                it.index.clone(),
                Null,
                table.created,
                true
            );
            (heading, rows)
        }
        "cdc.captured_columns" => (
            "object_id int, column_name sysname, column_id int, column_type sysname, column_ordinal int, is_computed bit",
            rows!(
                captured(),
                |(table, instance, ordinal, column, id)| table,
                &column.name,
                (!is_forgotten(instance.source, id)).then_some(id),
                column.ty.kind.name(),
                ordinal,
                is_computed(instance.source, id)
            ),
        ),
        "cdc.index_columns" => (
            "object_id int, column_name sysname, index_ordinal tinyint, column_id int",
            rows!(
                captured().filter_map(|it| Some((it.1.key.iter().position(|name| *name == it.3.name)?, it))),
                |(at, (table, _, _, column, id))| table,
                &column.name,
                at + 1,
                id
            ),
        ),
        _ => return Ok(None),
    }))
}

fn object_row(catalog: &Catalog, object: &Object) -> Row {
    let (kind, description) = if object.view.is_some() { ("V ", "VIEW") } else { ("U ", "USER_TABLE") };
    let (schema, captured) = (catalog.schema(&object.schema).map(|schema| schema.0), catalog.is_captured(object.id));
    let Object { name, id, created, .. } = object;
    row![name, *id, schema, 0, kind, description, *created, *created, object.schema == "cdc", captured, captured]
}

fn constraint_rows(catalog: &Catalog) -> impl Iterator<Item = Row> {
    catalog.objects.iter().flat_map(|table| {
        let keys = table.indexes.iter().filter(|index| index.is_constraint()).map(|index| match index.kind {
            IndexKind::PrimaryKey => (&index.name, index.id, "PK", "PRIMARY_KEY_CONSTRAINT"),
            _ => (&index.name, index.id, "UQ", "UNIQUE_CONSTRAINT"),
        });
        let foreign = table.foreign_keys.iter().map(|key| (&key.name, key.id, "F ", "FOREIGN_KEY_CONSTRAINT"));
        let (schema, time) = (catalog.schema(&table.schema).map(|schema| schema.0), table.created);
        keys.chain(foreign)
            .map(move |(name, id, kind, text)| row![name, id, schema, table.id, kind, text, time, time, 0, 0, 0])
    })
}

const COLUMNS: &str = "object_id int, name sysname, column_id int, system_type_id tinyint, user_type_id int, \
    max_length smallint, [precision] tinyint, scale tinyint, collation_name sysname, is_nullable bit, is_identity bit, \
    is_computed bit, default_object_id int, is_sparse bit, is_column_set bit, is_filestream bit, is_rowguidcol bit";

#[rustfmt::skip]
fn column_row((table, column): (&Object, &Column)) -> Row {
    let ty = column.ty;
    row![
        table.id, &column.name, column.id, ty.kind.id(), ty.kind.id(), ty.max_length(), ty.catalog_precision(), ty.scale,
        ty.kind.is_string().then_some(ty.collation.name), column.nullable, column.identity.is_some(),
        column.computed.is_some(), column.default.is_some(), column.attributes.is_sparse,
        column.attributes.is_column_set, false, false,
    ]
}

/// The clustered index is number 1.
fn numbered_indexes(table: &Object) -> impl Iterator<Item = (i64, &Index)> {
    (2..).zip(&table.indexes).map(|(number, index)| (if index.clustered { 1 } else { number }, index))
}

fn index_rows(table: &Object) -> Vec<Row> {
    let mut rows: Vec<Row> = rows!(
        numbered_indexes(table),
        |(number, it)| table.id,
        &it.name,
        number,
        number.min(2),
        if it.clustered { "CLUSTERED" } else { "NONCLUSTERED" },
        it.kind != IndexKind::Plain,
        it.kind == IndexKind::PrimaryKey,
        it.kind == IndexKind::UniqueConstraint,
        it.filter.is_some(),
        false,
        false,
        it.filter.as_deref().map(definition)
    );
    if let Some(index) = &table.columnstore {
        let (number, kind, description) =
            if index.is_clustered { (1, 5, "CLUSTERED COLUMNSTORE") } else { (100, 6, "NONCLUSTERED COLUMNSTORE") };
        rows.push(row![
            table.id,
            &index.name,
            number,
            kind,
            description,
            false,
            false,
            false,
            false,
            false,
            false,
            Null
        ]);
    }
    let has_clustered_columnstore = table.columnstore.as_ref().is_some_and(|index| index.is_clustered);
    if !has_clustered_columnstore && !table.indexes.iter().any(|index| index.clustered) {
        rows.push(row![table.id, Null, 0, 0, "HEAP", false, false, false, false, false, false, Null]);
    }
    rows
}

fn index_column_rows(table: &Object, (number, index): (i64, &Index)) -> Vec<Row> {
    let keys = index.columns.len();
    rows!(
        (1..).zip(index.columns.iter().chain(&index.included)),
        |(at, column)| table.id,
        number,
        at,
        *column,
        if at <= keys { at } else { 0 },
        false,
        at > keys,
        0
    )
}

fn partition_rows(session: &mut Session, table: &Object) -> Result<Vec<Row>> {
    let database = &session.database;
    let store = if table.schema == "cdc" && database.settings.lock().cdc { &database.cdc } else { &database.data };
    let count = session.sqlite.value(&format!("SELECT count(*) FROM {}.o{}", store.alias, table.id))?.int()?;
    let is_clustered = table.indexes.iter().any(|index| index.clustered);
    let partition = |number: i64| {
        let (count, switches) = if number == 1 { (count, table.switches) } else { (0, 0) };
        row![table.id, is_clustered, number, count, count, (table.id << 24) + (switches << 12) + number, "NONE"]
    };
    Ok((1..=session.server.options.partitions).map(partition).collect())
}
