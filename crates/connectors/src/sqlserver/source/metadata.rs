//! The current state of CDC and Change Tracking, read in one round trip.
//!
//! Invariant: `require_changes_after` succeeds only if every change after a position is still available.

use std::collections::HashMap;

use nightload_core::connector::{CaptureFingerprint, CaptureStatus, CapturedTable, Record, Rewrite};
use nightload_core::model::{CaptureMethod, Column, DateTimeValue, StableEncode, TableName};
use nightload_core::{Error, Result};

use super::columns::list_definition_inputs;
use super::instance::{self, Instance};
use super::position::{Lsn, SqlServerPosition};
use super::registry;
use super::registry::Registry;
use crate::sqlserver::client::SqlServer;
use crate::sqlserver::client::types::{NativeType, Size};

const MICROS_PER_HOUR: i64 = 3_600_000_000;

const DATABASE_QUERIES: &str = "
    SELECT SYSUTCDATETIME() AS clock, DATEPART(tzoffset, SYSDATETIMEOFFSET()), CHANGE_TRACKING_CURRENT_VERSION();
    IF OBJECT_ID(N'sys.database_recovery_status') IS NOT NULL
        SELECT recovery_fork_guid AS fork FROM sys.database_recovery_status WHERE database_id = DB_ID();
    SELECT object_id AS tracked, OBJECT_SCHEMA_NAME(object_id), OBJECT_NAME(object_id), begin_version, min_valid_version
    FROM sys.change_tracking_tables;";

// A login without permissions sees no table in `cdc`. It must get an error, not an empty result.
const IS_CDC_ENABLED: &str = "OBJECT_ID(N'cdc.change_tables') IS NOT NULL
    OR EXISTS (SELECT 1 FROM sys.databases WHERE name = DB_NAME() AND is_cdc_enabled = 1)";

/// These have a lock to wait for while the capture job writes, unless they read row versions.
const HISTORY_QUERIES: &str = "
    SELECT TOP (1) start_lsn AS newest FROM cdc.lsn_time_mapping ORDER BY start_lsn DESC;
    SELECT source_object_id AS switched, ddl_lsn, ddl_command FROM cdc.ddl_history
    WHERE UPPER(ddl_command) LIKE N'%SWITCH%';";

const TABLE_QUERIES: &str = "
        SELECT object_id AS computed, name, definition FROM sys.computed_columns
        WHERE object_id IN (SELECT source_object_id FROM cdc.change_tables);
        SELECT object_id AS switchable, SUM(CAST(partition_id AS decimal(38, 0))) FROM sys.partitions
        WHERE index_id < 2 AND object_id IN (SELECT source_object_id FROM cdc.change_tables)
          AND object_id NOT IN (SELECT source_object_id FROM cdc.change_tables WHERE partition_switch = 0)
        GROUP BY object_id HAVING COUNT(*) > 1;
        SELECT object_id AS unpartitioned, MIN(partition_id) FROM sys.partitions
        WHERE index_id < 2 AND object_id IN (SELECT source_object_id FROM cdc.change_tables)
        GROUP BY object_id HAVING COUNT(*) = 1;";

pub struct CaptureMetadata {
    /// UTC, and the minutes that the server's clock is ahead of it.
    pub now: DateTimeValue,
    pub offset: i32,
    /// The statement that precedes a read of a change table; see `SqlServer::get_isolation_statement`.
    pub isolation_statement: &'static str,
    pub has_cdc: bool,
    pub has_instances: bool,
    /// The LSN of the last captured commit.
    pub newest: Option<Lsn>,
    /// Those that work, oldest first.
    pub instances: Vec<Instance>,
    pub incomplete_instances: Vec<Instance>,
    /// `None` while Change Tracking is off.
    pub version: Option<i64>,
    pub tracked: Vec<TrackedTable>,
    pub registry: Registry,
    pub fork: Option<String>,
    /// The expressions of computed columns, by table and name.
    definitions: HashMap<(i32, String), String>,
    switches: Vec<(i32, Lsn)>,
    /// For each partitioned table that allows a switch, a text that changes with its partitions' storage.
    /// Nothing else shows that rows were switched in.
    switchable: HashMap<i32, String>,
    /// The id of each other table's only partition, which changes with a switch into it, but also with a rebuild.
    partition_ids: HashMap<i32, String>,
}

/// A table with Change Tracking.
pub struct TrackedTable {
    pub table_id: i32,
    pub table: TableName,
    begin_version: i64,
    min_valid_version: i64,
}

/// The commits after `after` that are to be read from one instance, until `until` if another takes over.
pub struct InstanceRange<'a> {
    pub instance: &'a Instance,
    pub after: Lsn,
    pub until: Option<Lsn>,
}

pub fn uses_method(captured_tables: &[CapturedTable], capture: CaptureMethod) -> bool {
    captured_tables.iter().any(|captured_table| captured_table.capture == capture)
}

impl CaptureMetadata {
    /// Reads the schema `cdc` only if `captured_tables` need it, since that requires permissions.
    pub fn read_for_tables(server: &mut SqlServer, captured_tables: &[CapturedTable]) -> Result<Self> {
        Self::read(server, uses_method(captured_tables, CaptureMethod::Cdc))
    }

    pub fn read(server: &mut SqlServer, with_cdc: bool) -> Result<Self> {
        if !with_cdc {
            return Self::read_with_queries(server, "");
        }
        let history_queries = server.build_versioned_read(HISTORY_QUERIES);
        let queries = format!("IF {IS_CDC_ENABLED} BEGIN {history_queries}{}{TABLE_QUERIES} END;", instance::QUERIES);
        Self::read_with_queries(server, &queries)
    }

    /// Of CDC, reads only `has_instances`. That is cheap enough for each pass of a loader that follows the source.
    pub fn read_summary(server: &mut SqlServer, captured_tables: &[CapturedTable]) -> Result<Self> {
        let query = format!("IF {IS_CDC_ENABLED} SELECT TOP (1) object_id AS any_instance FROM cdc.change_tables;");
        Self::read_with_queries(server, if uses_method(captured_tables, CaptureMethod::Cdc) { &query } else { "" })
    }

    fn read_with_queries(server: &mut SqlServer, cdc_queries: &str) -> Result<Self> {
        let results = server.client.query_named_results(&[DATABASE_QUERIES, cdc_queries, registry::READ].concat())?;
        let rows = |name: &str| results.get(name).map_or(&[][..], Vec::as_slice);
        let database = rows("clock").first().ok_or_else(|| Error::failed("the server did not tell its time"))?;
        let (incomplete_instances, instances): (Vec<_>, Vec<_>) = rows("instance")
            .iter()
            .map(Instance::parse)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .partition(|instance| instance.is_incomplete);
        let mut metadata = Self {
            now: database.parse_instant(0)?.floor(6),
            offset: database.parse(1)?,
            isolation_statement: server.get_isolation_statement(),
            has_cdc: results.contains_key("instance"),
            has_instances: !instances.is_empty() || !rows("any_instance").is_empty(),
            newest: rows("newest").first().map(|row| row.parse(0)).transpose()?,
            instances,
            incomplete_instances,
            version: database.parse_optional(2)?,
            tracked: rows("tracked").iter().map(parse_tracked_table).collect::<Result<_>>()?,
            registry: Registry::new(results.get(registry::FIRST_COLUMN))?,
            fork: rows("fork").first().and_then(|row| row.get_optional(0)).map(str::to_owned),
            definitions: HashMap::new(),
            switches: Vec::new(),
            switchable: HashMap::new(),
            partition_ids: HashMap::new(),
        };
        let mut by_id: HashMap<_, _> = metadata.instances.iter_mut().map(|instance| (instance.id, instance)).collect();
        for row in rows("captured") {
            if let Some(instance) = by_id.get_mut(&row.parse(0)?) {
                instance.add_column(row)?;
            }
        }
        for row in rows("computed") {
            metadata.definitions.insert((row.parse(0)?, row.get_text(1).to_owned()), row.get_text(2).to_owned());
        }
        for row in rows("switchable") {
            metadata.switchable.insert(row.parse(0)?, row.get_text(1).to_owned());
        }
        for row in rows("unpartitioned") {
            metadata.partition_ids.insert(row.parse(0)?, row.get_text(1).to_owned());
        }
        for row in rows("switched").iter().filter(|row| is_switch(row.get_text(2))) {
            metadata.switches.push((row.parse(0)?, row.parse(1)?));
        }
        Ok(metadata)
    }

    /// Returns the current position, with CDC at `lsn`.
    pub fn build_position(&self, lsn: Option<Lsn>, captured_tables: &[CapturedTable]) -> SqlServerPosition {
        let hour = DateTimeValue::from_micros(self.now.micros - self.now.micros.rem_euclid(MICROS_PER_HOUR));
        let version = self.version.filter(|_| uses_method(captured_tables, CaptureMethod::Tracking));
        SqlServerPosition {
            lsn,
            offset: self.offset,
            tracked: version.map(|version| (version, hour)),
            fork: self.fork.clone(),
        }
    }

    pub fn list_instances<'a>(&'a self, captured_table: &CapturedTable) -> impl Iterator<Item = &'a Instance> {
        self.instances.iter().filter(|instance| instance.table == captured_table.table.name)
    }

    pub fn list_incomplete_instances<'a>(
        &'a self,
        captured_table: &CapturedTable,
    ) -> impl Iterator<Item = &'a Instance> {
        self.incomplete_instances.iter().filter(|instance| instance.table == captured_table.table.name)
    }

    pub fn is_switchable(&self, captured_table: &CapturedTable) -> bool {
        self.list_instances(captured_table).any(|instance| self.switchable.contains_key(&instance.table_id))
    }

    pub fn find_tracked_table(&self, captured_table: &CapturedTable) -> Option<&TrackedTable> {
        self.tracked.iter().find(|tracked| tracked.table == captured_table.table.name)
    }

    /// The expression of a computed column, which is empty if the login may not see it.
    pub fn get_computed_definition(&self, instance: &Instance, column: &Column) -> Option<&str> {
        column.computed.then(|| self.definitions.get(&(instance.table_id, column.name.clone())))?.map(String::as_str)
    }

    /// The stored columns that `column` is, or is computed from.
    pub fn list_input_columns<'a>(
        &self,
        instance: &Instance,
        captured_table: &'a CapturedTable,
        column: &'a Column,
    ) -> Vec<&'a Column> {
        let Some(definition) = self.get_computed_definition(instance, column) else { return vec![column] };
        list_definition_inputs(&captured_table.table, definition)
    }

    pub fn captures_column(&self, instance: &Instance, captured_table: &CapturedTable, column: &Column) -> bool {
        self.list_input_columns(instance, captured_table, column)
            .iter()
            .all(|input| instance.get_ordinal(input).is_some())
    }

    /// Returns an instance with all of the captured columns. Another tool's is preferred, since nightload need not
    /// maintain it.
    pub fn find_best_instance<'a>(&'a self, captured_table: &CapturedTable) -> Option<&'a Instance> {
        let has_all_columns = |instance: &&Instance| {
            captured_table.columns.iter().all(|column| self.captures_column(instance, captured_table, column))
        };
        self.list_instances(captured_table).filter(has_all_columns).max_by_key(|instance| !instance.is_owned())
    }

    /// The table's id, if the capture that `captured_table` reads is nightload's, so that its readers must be in the
    /// registry.
    pub fn find_owned_table_id(&self, captured_table: &CapturedTable) -> Option<i32> {
        match captured_table.capture {
            CaptureMethod::Cdc => self
                .find_best_instance(captured_table)
                .filter(|instance| instance.is_owned())
                .map(|instance| instance.table_id),
            _ => self
                .find_tracked_table(captured_table)
                .map(|tracked| tracked.table_id)
                .filter(|id| self.registry.is_enabled_by_nightload(captured_table.capture, *id)),
        }
    }

    pub fn get_capture_status(&self, captured_table: &CapturedTable, package: &str) -> CaptureStatus {
        let is_listed = self
            .find_owned_table_id(captured_table)
            .is_none_or(|id| self.registry.has_entry(package, captured_table.capture, id));
        let (fingerprint, has_all_columns) = match (captured_table.capture, self.find_tracked_table(captured_table)) {
            // An instance that was recreated starts after our position, so it needs no token.
            (CaptureMethod::Cdc, _) if self.list_instances(captured_table).next().is_some() => {
                let storage =
                    self.list_instances(captured_table).find_map(|instance| self.switchable.get(&instance.table_id));
                let partition_id =
                    self.list_instances(captured_table).find_map(|instance| self.partition_ids.get(&instance.table_id));
                (
                    CaptureFingerprint {
                        attached: storage.into_iter().cloned().collect(),
                        storage: partition_id.or(storage).cloned(),
                        ..CaptureFingerprint::default()
                    },
                    self.find_best_instance(captured_table).is_some(),
                )
            }
            (CaptureMethod::Tracking, Some(tracked)) => {
                let cause = "it was truncated or made again, or its tracking was turned off and on".to_owned();
                let token = format!("{}/{}", tracked.table_id, tracked.begin_version);
                (CaptureFingerprint { unbroken: vec![(cause, token)], ..CaptureFingerprint::default() }, true)
            }
            _ => return CaptureStatus::Off,
        };
        let fingerprint =
            CaptureFingerprint { rewritten: captured_table.columns.iter().map(build_rewrite).collect(), ..fingerprint };
        if has_all_columns && is_listed { CaptureStatus::On(fingerprint) } else { CaptureStatus::Outdated(fingerprint) }
    }

    /// Returns the instances that hold the commits after `loaded`, or the cause of their loss.
    pub fn plan_ranges<'a>(
        &'a self,
        captured_table: &CapturedTable,
        loaded: Option<Lsn>,
    ) -> Result<Vec<InstanceRange<'a>>, String> {
        let has_key = |instance: &&Instance| {
            captured_table
                .key
                .iter()
                .all(|index| self.captures_column(instance, captured_table, &captured_table.columns[*index]))
        };
        let usable: Vec<_> = self.list_instances(captured_table).filter(has_key).collect();
        let oldest = usable.iter().min_by_key(|instance| (instance.start.is_none(), instance.start));
        let (Some(oldest), Some(after)) = (oldest, loaded) else {
            return Err("change data capture is, or was, turned off".to_owned());
        };
        if !oldest.has_changes_after(after) {
            return Err(format!(
                "the warehouse is at {after}, but the capture instance {} starts at {}: cleanup removed the changes \
                 in between, or capture was turned off and on",
                oldest.name,
                oldest.start.map_or_else(|| "a later LSN".to_owned(), String::from)
            ));
        }
        if self.switches.iter().any(|(table_id, lsn)| *table_id == oldest.table_id && *lsn > after) {
            return Err("a partition was switched, which capture does not record".to_owned());
        }
        let best = self.find_best_instance(captured_table);
        Ok(match best.map(|best| (best, best.start)) {
            Some((best, _)) if best.has_changes_after(after) => {
                vec![InstanceRange { instance: best, after, until: None }]
            }
            Some((best, Some(start))) => vec![
                InstanceRange { instance: oldest, after, until: Some(start.previous()) },
                InstanceRange { instance: best, after: start.previous(), until: None },
            ],
            _ => vec![InstanceRange { instance: oldest, after, until: None }],
        })
    }

    fn explain_tracking_gap(&self, captured_table: &CapturedTable, loaded: Option<i64>) -> Option<String> {
        match (self.find_tracked_table(captured_table), loaded) {
            (Some(tracked), Some(loaded)) => (loaded < tracked.min_valid_version).then(|| {
                format!(
                    "the warehouse is at version {loaded}, but Change Tracking starts at {}: its retention ran out, \
                     the table was truncated, or tracking was turned off and on",
                    tracked.min_valid_version
                )
            }),
            _ => Some("Change Tracking is, or was, turned off".to_owned()),
        }
    }

    /// Fails with a gap unless every change to `captured_tables` after `from` can still be read.
    pub fn require_changes_after(&self, captured_tables: &[CapturedTable], from: &SqlServerPosition) -> Result<()> {
        let build_restore_gap =
            || Error::gap([], "the source database was restored, or is not the one that was loaded from");
        if matches!((&self.fork, &from.fork), (Some(now), Some(then)) if now != then) {
            return Err(build_restore_gap());
        }
        let mut lost = Vec::new();
        let mut causes = Vec::new();
        for captured_table in captured_tables {
            let cause = match captured_table.capture {
                CaptureMethod::Cdc => self.plan_ranges(captured_table, from.lsn).err(),
                _ => self.explain_tracking_gap(captured_table, from.get_version()),
            };
            if let Some(cause) = cause {
                lost.push(captured_table.table.name.clone());
                causes.push(format!("{}: {cause}", captured_table.table.name));
            }
        }
        if !lost.is_empty() {
            return Err(Error::gap(lost, causes.join("; ")));
        }
        let max_lsn = self.instances.iter().map(|instance| instance.start).chain([self.newest]).max().flatten();
        let is_ahead = uses_method(captured_tables, CaptureMethod::Cdc) && from.lsn > max_lsn
            || uses_method(captured_tables, CaptureMethod::Tracking) && from.get_version() > self.version;
        if is_ahead { Err(build_restore_gap()) } else { Ok(()) }
    }
}

/// ALTER COLUMN converts values without a change row. Only a new length for a varying type leaves them alone.
fn build_rewrite(column: &Column) -> Rewrite {
    let storage = match NativeType::from_column(column) {
        NativeType::Text { wide, size: Size::UpTo(_) | Size::Max } => {
            format!("text {wide} {}", column.collation.encode_stable())
        }
        NativeType::Bytes(Size::UpTo(_) | Size::Max) => "bytes".to_owned(),
        _ => column.native.clone(),
    };
    Rewrite { of: column.id.to_string(), definition: storage.clone(), storage }
}

fn parse_tracked_table(row: &Record) -> Result<TrackedTable> {
    Ok(TrackedTable {
        table_id: row.parse(0)?,
        table: TableName::new(row.get_text(1), row.get_text(2)),
        begin_version: row.parse(3)?,
        min_valid_version: row.parse(4)?,
    })
}

fn is_switch(ddl: &str) -> bool {
    let words: Vec<_> = ddl.split_whitespace().map(str::to_uppercase).collect();
    words.windows(2).any(|pair| pair[0] == "SWITCH" && (pair[1] == "TO" || pair[1] == "PARTITION"))
}
