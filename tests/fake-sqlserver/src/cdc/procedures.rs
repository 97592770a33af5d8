//! The `sys.sp_cdc_*` procedures.

use super::capture::raise_mark;
use super::{Instance, LEADING_COLUMNS, Lsn, catalog, is_captured, mapping, may_read, own_table};
use crate::bind::{Relation, join};
use crate::catalog::{Catalog, Index, Object};
use crate::error::{Error, Result, fail};
use crate::exec::{Argument, Arguments, Session, Table};
use crate::parse::ast::{IndexKind, Name};
use crate::server::Edition;
use crate::value::{Held, Kind, Type, Value::Null, row, same_name};

const ENABLE_TABLE: &str = "@source_schema @source_name @capture_instance? @supports_net_changes? @role_name \
    @index_name? @captured_column_list? @filegroup_name? @allow_partition_switch?";
const JOB: &str = "@job_type? @maxtrans? @maxscans? @continuous? @pollinginterval? @retention? @threshold?";

pub fn call(session: &mut Session, name: &str, given: &[Argument]) -> Result<()> {
    let bind = |parameters| Arguments::bind(name, parameters, given);
    let database = session.database.clone();
    let whole_database = matches!(name, "sp_cdc_enable_db" | "sp_cdc_disable_db");
    if whole_database && !session.server.is_azure() && !session.allows("sysadmin", &[]) {
        fail!(22902, "Caller is not authorized to initiate the requested action. Sysadmin privileges are required.");
    }
    if name != "sp_cdc_help_change_data_capture" && !session.allows("db_owner", &[]) {
        fail!(22904, "Caller is not authorized to initiate the requested action. DBO privileges are required.");
    }
    if !whole_database && !database.settings.lock().cdc {
        fail!(22901, "The database '{}' is not enabled for Change Data Capture.", database.name);
    }
    match name {
        "sp_cdc_enable_db" => exclusively(session, enable_database),
        "sp_cdc_disable_db" => exclusively(session, disable_database),
        "sp_cdc_enable_table" => exclusively(session, |session| enable_table(session, &bind(ENABLE_TABLE)?)),
        "sp_cdc_disable_table" => exclusively(session, |session| {
            disable_table(session, &bind("@source_schema @source_name @capture_instance")?)
        }),
        "sp_cdc_cleanup_change_table" => session.writing(|session| {
            session.lock(&database, &database.cdc)?;
            clean_up_table(session, &bind("@capture_instance @low_water_mark @threshold?")?)
        }),
        "sp_cdc_scan" => super::scan(session, Some(usize::MAX)).map(drop),
        "sp_cdc_start_job" | "sp_cdc_stop_job" | "sp_cdc_add_job" | "sp_cdc_change_job" => {
            change_job(session, name, &bind(JOB)?)
        }
        "sp_cdc_help_jobs" => {
            let (heading, rows) = crate::system::jobs(std::slice::from_ref(&database));
            session.send_table(heading, &rows)
        }
        "sp_cdc_help_change_data_capture" => describe(session, &bind("@source_schema? @source_name?")?),
        _ => Err(Error::not_modelled(name)),
    }
}

pub fn is_provider_procedure(session: &Session, name: &str) -> bool {
    ["enable", "disable"].iter().any(|action| session.server.get_provider_procedure(action).as_deref() == Some(name))
}

/// The caller restores the session's current database.
pub fn call_provider_procedure(session: &mut Session, name: &str, database_name: &str) -> Result<()> {
    session.database = session.server.database(database_name)?;
    exclusively(session, if name.ends_with("_enable_db") { enable_database } else { disable_database })
}

/// Keeps out both the application's writers and the capture job.
fn exclusively(session: &mut Session, work: impl FnOnce(&mut Session) -> Result<()>) -> Result<()> {
    session.writing(|session| {
        let database = session.database.clone();
        session.lock(&database, &database.data)?;
        session.lock(&database, &database.cdc)?;
        work(session)
    })
}

fn blank_table(session: &mut Session, name: &str, heading: &str) -> Result<(Table, Object)> {
    let table = session.new_object(&Name::from_parts(vec!["cdc".into(), name.into()]))?;
    let object = Object::clone(&table.object).with_fields(&Relation::of_rows(session, heading, &[])?.fields);
    Ok((table, object))
}

/// Adds the clustered index: on the first column, which for a change table is followed by those that order its rows.
fn clustered(session: &Session, mut table: Object) -> Object {
    let key_names = ["__$command_id", "__$seqval", "__$operation"];
    let key_names = &key_names[usize::from(!session.server.options.indexes_command_id)..];
    let ids = key_names.iter().filter_map(|name| Some(table.columns[table.position(name).ok()?].id));
    let columns = std::iter::once(1).chain(ids).collect();
    let (id, name) = (session.server.next_id(), format!("{}_clustered_idx", table.name));
    let (kind, included) = (IndexKind::Plain, Vec::new());
    table.indexes.push(Index { id, name, kind, clustered: true, columns, included, filter: None });
    table
}

fn enable_database(session: &mut Session) -> Result<()> {
    let (database, edition) = (session.database.clone(), session.server.options.edition);
    if matches!(edition, Edition::Standard | Edition::Express) {
        fail!(
            22988,
            "This instance of SQL Server is the {edition:?} Edition. Change data capture is not available in it."
        );
    }
    if database.settings.lock().is_contained {
        fail!(12839, "Change Data Capture cannot be enabled on the contained database '{}'.", database.name);
    }
    if std::mem::replace(&mut database.settings.lock().cdc, true) {
        return Ok(());
    }
    let id = session.server.next_id();
    session.edit_catalog(&database.cdc, |catalog| catalog.schemas.push((id, "cdc".into())))?;
    let mapping = "start_lsn binary(10), tran_begin_time datetime, tran_end_time datetime, tran_id varbinary(10), \
        tran_begin_lsn binary(10)";
    let history = "source_object_id int, object_id int, required_column_update bit, ddl_command nvarchar(max), \
        ddl_lsn binary(10), ddl_time datetime";
    for (name, heading) in [("lsn_time_mapping", mapping), ("ddl_history", history)] {
        let (table, object) = blank_table(session, name, heading)?;
        session.create(&table.with(clustered(session, object)))?;
    }
    Ok(())
}

fn disable_database(session: &mut Session) -> Result<()> {
    let database = session.database.clone();
    for object in &catalog(session)?.objects {
        session.destroy(&Table { database: database.clone(), store: database.cdc.clone(), object: object.clone() })?;
    }
    session.edit_catalog(&database.cdc, |catalog| *catalog = Catalog::default())?;
    database.settings.lock().cdc = false;
    database.log.lock().unread.clear();
    database.job.lock().forget();
    Ok(())
}

fn source_table(session: &mut Session, arguments: &Arguments) -> Result<Table> {
    let name = Name::from_parts(vec![arguments.required("@source_schema")?, arguments.required("@source_name")?]);
    match session.find_table(&name)? {
        Some(table) if table.object.view.is_none() => Ok(table),
        _ => fail!(22931, "Source table '{name}' does not exist in the current database."),
    }
}

fn require_capturable(source: &Object) -> Result<()> {
    if source.columns.iter().any(|column| column.attributes.is_column_set) {
        fail!(22854, "Can not enable Change Data Capture on table '{}', which has a ColumnSet.", source.name);
    }
    if source.columnstore.as_ref().is_some_and(|index| index.is_clustered) {
        fail!(35353, "CDC cannot be enabled on a table with a clustered columnstore index.");
    }
    Ok(())
}

fn enable_table(session: &mut Session, arguments: &Arguments) -> Result<()> {
    let (source, existing) = (source_table(session, arguments)?.object, catalog(session)?);
    require_capturable(&source)?;
    let name = arguments.text("@capture_instance")?.unwrap_or_else(|| format!("{}_{}", source.schema, source.name));
    if name.chars().count() > 100 {
        fail!(22927, "Capture instance name '{name}' exceeds the length limit of 100 characters.");
    }
    if existing.instance(&name).is_some() {
        fail!(22926, "Could not create a capture instance because the capture instance name '{name}' already exists.");
    }
    if existing.instances().filter(|(_, instance)| instance.source == source.id).count() == 2 {
        fail!(22962, "Two capture instances already exist for source table '{}'.", source.full_name());
    }
    let index = match arguments.text("@index_name")? {
        Some(name) => {
            match source.indexes.iter().find(|it| same_name(&it.name, &name) && it.kind != IndexKind::Plain) {
                Some(index) => Some(index),
                None => fail!(22929, "Index name '{name}' is not a unique index for table '{}'.", source.full_name()),
            }
        }
        None => source.primary_key(),
    };
    let net_changes = arguments.int("@supports_net_changes")?.map_or(index.is_some(), |given| given != 0);
    if net_changes && index.is_none() {
        fail!(
            22939,
            "The parameter @supports_net_changes is set to 1, but the source table has no primary key or named index."
        );
    }
    let mut captured: Vec<_> = source.columns.iter().collect();
    if let Some(list) = arguments.text("@captured_column_list")? {
        let ids = source.column_ids(&crate::parse::parse_identifiers(&list)?)?;
        if index.is_some_and(|index| index.columns.iter().any(|id| !ids.contains(id))) {
            fail!(22943, "The captured column list lacks a column of the index that identifies rows.");
        }
        captured.retain(|column| ids.contains(&column.id));
    }

    let heading = "__$start_lsn binary(10), __$end_lsn binary(10), __$seqval binary(10), __$operation int, \
        __$update_mask varbinary(128)";
    let (table, mut object) = blank_table(session, &format!("{name}_CT"), heading)?;
    [0, 2, 3].into_iter().for_each(|at| object.columns[at].nullable = false);
    for column in &captured {
        object.add_column(
            &column.name,
            if column.ty.kind == Kind::RowVersion { Type::sized(Kind::Binary, 8) } else { column.ty },
            true,
        );
    }
    if session.server.options.command_id {
        object.add_column("__$command_id", Kind::Int.into(), true);
    }
    let key = index.iter().flat_map(|index| &index.columns).filter_map(|&id| source.position_of(id));
    object.instance = Some(Instance {
        name,
        source: source.id,
        // Enabling is itself logged, so the instance starts above the maximum until the job gets there.
        start: session.database.log.lock().commit(session.server.now(), Vec::new()),
        columns: captured.iter().map(|column| column.id).collect(),
        index: index.map(|index| index.name.clone()),
        key: key.map(|at| source.columns[at].name.clone()).collect(),
        net_changes,
        role: arguments.text("@role_name")?,
        is_incomplete: false,
    });
    session.create(&table.with(clustered(session, object)))
}

fn disable_table(session: &mut Session, arguments: &Arguments) -> Result<()> {
    let (source, name) = (source_table(session, arguments)?, arguments.required("@capture_instance")?);
    if drop_instances(session, &source, |instance| same_name(&name, "all") || same_name(&name, &instance.name))? == 0 {
        fail!(
            22960,
            "Change data capture instance '{name}' has not been enabled for the source table '{}'.",
            source.object.full_name()
        );
    }
    Ok(())
}

/// Dropping a table drops its capture instances.
pub fn forget_table(session: &mut Session, source: &Table) -> Result<()> {
    if source.store.path.is_none() || !source.database.settings.lock().cdc {
        return Ok(());
    }
    session.lock(&source.database, &source.database.cdc)?;
    if is_captured(session, source)? { drop_instances(session, source, |_| true).map(drop) } else { Ok(()) }
}

fn drop_instances(session: &mut Session, source: &Table, which: impl Fn(&Instance) -> bool) -> Result<usize> {
    let (catalog, history) = (catalog(session)?, own_table(session, "ddl_history")?);
    let doomed: Vec<_> = catalog.instances().filter(|(_, it)| it.source == source.object.id && which(it)).collect();
    for (object, _) in &doomed {
        session.destroy(&history.with((*object).clone()))?;
        session.sqlite.run(&format!("DELETE FROM {} WHERE c2 = {}", history.sql(), object.id))?;
    }
    Ok(doomed.len())
}

fn clean_up_table(session: &mut Session, arguments: &Arguments) -> Result<()> {
    let (catalog, name) = (catalog(session)?, arguments.required("@capture_instance")?);
    let Some((object, instance)) = catalog.instance(&name) else {
        fail!(22960, "Change data capture instance '{name}' has not been enabled.")
    };
    let Some(mark) = arguments.get("@low_water_mark", Type::sized(Kind::Binary, 10))? else {
        return raise_mark(session, object, instance.start);
    };
    let (mapping, lsn) = (mapping(session)?, Lsn::of(&mark)?);
    if lsn < instance.start || Some(lsn) > super::max_lsn(session)? {
        fail!(
            22957,
            "LSN 0x{:020X}, specified as the new low end point, is not within the Change Data Capture timeline.",
            lsn.0
        );
    }
    if session.stored_rows(&mapping, &format!("c1 = {}", mark.literal()))?.is_empty() {
        fail!(22964, "LSN 0x{:020X}, specified as the low end point, is not in the cdc.lsn_time_mapping table.", lsn.0);
    }
    raise_mark(session, object, lsn)
}

fn change_job(session: &mut Session, name: &str, arguments: &Arguments) -> Result<()> {
    let cleanup = arguments.text("@job_type")?.is_some_and(|job| same_name(&job, "cleanup"));
    if cleanup && name == "sp_cdc_start_job" {
        return session.writing(|session| super::clean_up(session, None));
    }
    let mut job = session.database.job.lock();
    if let Some(minutes) = arguments.int("@retention")? {
        if !cleanup || !(1..=52_494_800).contains(&minutes) {
            fail!(
                22994,
                "The retention value must be greater than 0 and at most 52494800, and is for the cleanup job only."
            );
        }
        job.retention_minutes = minutes;
    }
    job.polling_seconds = arguments.int("@pollinginterval")?.or(job.polling_seconds);
    job.max_transactions = arguments.int("@maxtrans")?.map_or(job.max_transactions, |count| count.max(1) as usize);
    if !cleanup && name != "sp_cdc_change_job" {
        job.stopped = name == "sp_cdc_stop_job";
    }
    Ok(())
}

fn describe(session: &mut Session, arguments: &Arguments) -> Result<()> {
    let (catalog, mut rows) = (session.reading(Session::whole_catalog)?, Vec::new());
    let (schema, name) = (arguments.text("@source_schema")?, arguments.text("@source_name")?);
    let wanted = |given: &Option<String>, own: &str| given.as_ref().is_none_or(|given| same_name(given, own));
    for (table, it) in catalog.instances().filter(|(_, instance)| may_read(session, &catalog, instance)) {
        let source =
            catalog.by_id(it.source).filter(|source| wanted(&schema, &source.schema) && wanted(&name, &source.name));
        let Some(source) = source else { continue };
        let key = (!it.key.is_empty()).then(|| join(it.key.iter().map(|name| format!("[{name}]"))));
        let columns = join(
            table.columns[LEADING_COLUMNS..][..it.columns.len()].iter().map(|column| format!("[{}]", column.name)),
        );
        #[rustfmt::skip]
        rows.push(row![
            &source.schema, &source.name, &it.name, table.id, source.id, it.start, Null, it.net_changes, Null,
            it.role.clone(), it.index.clone(), Null, table.created, key, columns,
        ]);
    }
    let heading = "source_schema sysname, source_table sysname, capture_instance sysname, object_id int, \
        source_object_id int, start_lsn binary(10), end_lsn binary(10), supports_net_changes bit, has_drop_pending bit, \
        role_name sysname, index_name sysname, filegroup_name sysname, create_date datetime, \
        index_column_list nvarchar(max), captured_column_list nvarchar(max)";
    session.send_table(heading, &rows)
}
