//! What log capture needs of the server, the login and each table, with the fix for each.
//!
//! Invariant: the checks change nothing.

use std::time::Duration;

use nightload_core::connector::CapturedTable;
use nightload_core::model::{Diagnostic, ReferentialAction, Severity, Table, TableName};
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};

use super::server::{self, Settings};
use crate::mysql::binlog::stream::{EventStream, FIRST_OFFSET, StreamStart};
use crate::mysql::client::{Flavor, Mysql, query_by_schema};
use crate::mysql::dialect::{MysqlDialect, quote_identifier};
use crate::mysql::types::get_base_name;

/// Each variable, the value that it needs, and the cause. MariaDB lacks the last one, which then reads as empty.
const REQUIRED_SETTINGS: [(&str, &str, &str); 4] = [
    ("binlog_format", "ROW", "the log lacks the changed rows"),
    ("binlog_row_image", "FULL", "the log lacks some columns of each row"),
    ("binlog_row_metadata", "FULL", "the log lacks the names of columns"),
    ("binlog_row_value_options", "", "the log has only parts of JSON values"),
];
/// Enough for a loader that fails on a Friday to be noticed.
const MIN_RETENTION: Duration = Duration::from_hours(72);
const GTID_STATEMENTS: &str = "SET PERSIST enforce_gtid_consistency = ON;\n\
    SET PERSIST gtid_mode = OFF_PERMISSIVE;\n\
    SET PERSIST gtid_mode = ON_PERMISSIVE;\n\
    -- Go on once SHOW STATUS LIKE 'Ongoing_anonymous_transaction_count' gives 0, on each replica too.\n\
    SET PERSIST gtid_mode = ON;";

/// One condition on the server or the login.
pub struct Requirement {
    pub text: String,
    /// SQL and comments for an administrator; `None` if the condition is met.
    pub fix: Option<String>,
    /// Loading can start without the fix.
    pub is_advice: bool,
}

impl Requirement {
    fn met(text: impl Into<String>) -> Self {
        Self { text: text.into(), fix: None, is_advice: false }
    }

    fn unmet(text: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { text: text.into(), fix: Some(fix.into()), is_advice: false }
    }

    /// An unmet one is no `Severity::Blocker`, which would turn the script of `setup --print` into comments.
    pub fn to_diagnostic(&self) -> Diagnostic {
        let severity = if self.is_advice { Severity::Warning } else { Severity::Risk };
        self.fix.as_ref().map_or_else(|| Diagnostic::ok(&self.text), |fix| Diagnostic::new(severity, &self.text, fix))
    }

    pub fn require_all(requirements: impl IntoIterator<Item = Self>) -> Result<()> {
        let mut unmet = requirements.into_iter().filter(|requirement| !requirement.is_advice);
        let Some((text, fix)) = unmet.find_map(|requirement| Some((requirement.text, requirement.fix?))) else {
            return Ok(());
        };
        Err(Error::setup(
            text,
            format!("have an administrator run the script from `nightload setup --print`, which has:\n{fix}"),
        ))
    }
}

pub fn check_server(mysql: &mut Mysql, captured_tables: &[CapturedTable]) -> Result<Vec<Requirement>> {
    let settings = Settings::read(mysql)?;
    let mut requirements = Vec::new();
    for (name, value, consequence) in REQUIRED_SETTINGS {
        requirements.push(match settings.get(name) {
            current if current == value => Requirement::met(format!("{name} is '{value}'")),
            current => Requirement::unmet(
                format!("{name} is '{current}', so {consequence}"),
                format_setting(mysql.flavor, name, &format!("'{value}'")),
            ),
        });
    }
    if settings.get("log_bin") != "ON" {
        let fix = "-- Add log-bin and a unique server-id under [mysqld] in the option file, and restart the server.";
        requirements.insert(0, Requirement::unmet("the binary log is off", fix));
        return Ok(requirements);
    }
    requirements.push(check_retention(mysql.flavor, &settings));
    requirements.extend(check_gtid_mode(mysql.flavor, &settings));
    let privileges = check_log_privileges(mysql)?;
    if privileges.fix.is_none() {
        requirements.extend(check_replica(mysql, &settings)?);
        requirements.extend(check_filters(mysql, captured_tables)?);
    }
    requirements.push(privileges);
    Ok(requirements)
}

/// Fails if the server leaves transactions out of its log or its GTIDs, which no event would reveal.
pub fn require_logged_transactions(mysql: &mut Mysql, settings: &Settings) -> Result<()> {
    Requirement::require_all(check_gtid_mode(mysql.flavor, settings).into_iter().chain(check_replica(mysql, settings)?))
}

/// A warning for each setting under which the next write will be a gap.
pub fn list_unmet_settings(settings: &Settings) -> Vec<String> {
    let unmet = REQUIRED_SETTINGS.iter().filter(|(name, value, _)| settings.get(name) != *value);
    unmet.map(|(name, _, consequence)| format!("{name} is '{}', so {consequence}", settings.get(name))).collect()
}

fn format_setting(flavor: Flavor, name: &str, value: &str) -> String {
    match flavor {
        Flavor::Mysql => format!("SET PERSIST {name} = {value};"),
        Flavor::Mariadb => format!("SET GLOBAL {name} = {value}; -- and under [mysqld] in the option file"),
    }
}

fn check_gtid_mode(flavor: Flavor, settings: &Settings) -> Option<Requirement> {
    (flavor == Flavor::Mysql).then(|| match settings.get("gtid_mode") {
        "ON" => Requirement::met("gtid_mode is 'ON'"),
        mode => Requirement::unmet(format!("gtid_mode is '{mode}', so transactions have no GTID"), GTID_STATEMENTS),
    })
}

fn check_replica(mysql: &mut Mysql, settings: &Settings) -> Result<Option<Requirement>> {
    let option = if mysql.flavor == Flavor::Mariadb { "log-slave-updates" } else { "log-replica-updates" };
    Ok(settings.omits_replicated_changes(mysql)?.then(|| {
        Requirement::unmet(
            "the server is a replica, and does not log the changes that it replicates",
            format!("-- Add {option} under [mysqld] in the option file, and restart the server."),
        )
    }))
}

fn check_retention(flavor: Flavor, settings: &Settings) -> Requirement {
    let (text, fix) = match settings.get_retention() {
        _ if settings.is_rds() => (
            "RDS purges the binary log by its own setting, which by default is at once".to_owned(),
            "CALL mysql.rds_set_configuration('binlog retention hours', 168);".to_owned(),
        ),
        None => return Requirement::met("the server does not purge its binary log by age"),
        Some(retention) => {
            let text = format!("the server keeps its binary log for {} hours", retention.as_secs() / 3600);
            if retention >= MIN_RETENTION {
                return Requirement::met(text);
            }
            (text + ", so a longer pause loses changes", format_setting(flavor, "binlog_expire_logs_seconds", "604800"))
        }
    };
    Requirement { is_advice: true, ..Requirement::unmet(text, fix) }
}

/// Tries both privileges, since a role may grant them.
fn check_log_privileges(mysql: &mut Mysql) -> Result<Requirement> {
    let result = server::list_log_files(mysql).and_then(|files| {
        let file = files.last().map_or("", |(file, _)| file);
        EventStream::open(mysql, &StreamStart::At { file, offset: FIRST_OFFSET }, &files)
    });
    match result {
        Ok(_) => Ok(Requirement::met("the login may read the binary log")),
        Err(error) if error.is_permission_denied => Ok(Requirement::unmet(
            "the login may not read the binary log",
            format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {};", read_account(mysql)?),
        )),
        Err(error) => Err(error),
    }
}

fn read_account(mysql: &mut Mysql) -> Result<String> {
    let row = mysql.query_row("SELECT CURRENT_USER()")?;
    let (user, host) = row.get_text(0).rsplit_once('@').unwrap_or_default();
    Ok(format!("{}@{}", quote_identifier(user), quote_identifier(host)))
}

fn check_filters(mysql: &mut Mysql, captured_tables: &[CapturedTable]) -> Result<Option<Requirement>> {
    let status = server::read_log_status(mysql)?;
    let is_listed = |list: &str, schema: &str| {
        list.split(',').any(|name| name == schema || mysql.ignores_table_name_case && name.eq_ignore_ascii_case(schema))
    };
    let is_filtered = |schema: &&str| match status.get_text(2) {
        "" => is_listed(status.get_text(3), schema),
        included => !is_listed(included, schema),
    };
    let mut schemas = captured_tables.iter().filter_map(|captured| captured.table.name.schema.as_deref());
    Ok(schemas.find(is_filtered).map(|schema| {
        Requirement::unmet(
            format!("the binary log leaves out the database {}", quote_identifier(schema)),
            "-- Remove binlog-do-db and binlog-ignore-db from the option file, and restart the server.",
        )
    }))
}

pub fn check_captured_tables(mysql: &mut Mysql, captured_tables: &[CapturedTable]) -> Result<Vec<Diagnostic>> {
    let names = || captured_tables.iter().map(|captured| &captured.table.name);
    let storage_rows = query_by_schema(mysql, "TABLES", "ENGINE, TABLE_TYPE", "1", names())?;
    let has_computed_columns = |captured: &&CapturedTable| captured.columns.iter().any(|column| column.computed);
    let computed_names = captured_tables.iter().filter(has_computed_columns).map(|captured| &captured.table.name);
    let expression_rows = query_by_schema(mysql, "COLUMNS", "COLUMN_NAME, GENERATION_EXPRESSION", "1", computed_names)?;

    let mut diagnostics = Vec::new();
    for captured in captured_tables {
        diagnostics.extend(check_cascade_types(mysql, &captured.table)?);
        let name = &captured.table.name;
        let mut add_blocker = |text: String, remedy: &str| {
            let remedy = format!("{remedy}, or set capture = \"full\" or \"timestamp\"");
            diagnostics.push(Diagnostic::new(Severity::Blocker, text, remedy).for_table(name));
        };
        let quoted_name = MysqlDialect.render_table_name(name);
        match storage_rows
            .iter()
            .find(|(row_name, _)| row_name == name)
            .map(|(_, row)| (row.get_text(0), row.get_text(1)))
        {
            Some((_, "SYSTEM VERSIONED")) => add_blocker(
                format!("{name} is system-versioned, so its log mixes current and past rows"),
                "turn its system versioning off",
            ),
            Some(("InnoDB", _)) | None => {}
            Some((engine, _)) => add_blocker(
                format!("{name} uses {engine}, whose rows do not commit together with the binary log"),
                &format!("run ALTER TABLE {quoted_name} ENGINE = InnoDB"),
            ),
        }
        for column in &captured.columns {
            let row = expression_rows.iter().find(|(row_name, row)| row_name == name && row.get_text(0) == column.name);
            let cause = if column.native.contains("COMPRESSED") || column.native.contains("mariadb-5.3") {
                format!("is {}, which cannot be read from the log", column.native)
            } else if row.is_some_and(|(_, row)| reads_cascading_column(&captured.table, row.get_text(1))) {
                "is generated from a column that a foreign key changes without logging it".to_owned()
            } else {
                continue;
            };
            add_blocker(format!("`{}` of {name} {cause}", column.name), "change the column, `exclude` it");
        }
    }
    Ok(diagnostics)
}

/// InnoDB cascades stored bytes: the index of a label, and text that a `char` then returns without trailing spaces.
fn check_cascade_types(mysql: &mut Mysql, table: &Table) -> Result<Vec<Diagnostic>> {
    let mut diagnostics = Vec::new();
    for cascade in &table.unlogged_cascades {
        let key = &cascade.foreign_key;
        let rows = query_by_schema(mysql, "COLUMNS", "COLUMN_NAME, COLUMN_TYPE", "1", [&table.name, &key.parent])?;
        let find_type = |table: &TableName, column: &str| {
            let row = rows
                .iter()
                .find(|(name, row)| name == table && row.get_text(0).to_lowercase() == column.to_lowercase());
            row.map_or("", |(_, row)| row.get_text(1))
        };
        for (column, parent_column) in key.columns.iter().zip(&key.parent_columns) {
            let (native, parent_native) = (find_type(&table.name, column), find_type(&key.parent, parent_column));
            let is_altered = match (get_base_name(native), get_base_name(parent_native)) {
                ("enum" | "set", _) => native != parent_native,
                ("char", "varchar") => cascade.on_update == Some(ReferentialAction::Cascade),
                _ => false,
            };
            if is_altered {
                let text = format!(
                    "`{column}` of {} follows `{parent_column}` of {}, which has another type",
                    table.name, key.parent
                );
                let remedy = "give both the same type, or set capture = \"full\"";
                diagnostics.push(Diagnostic::new(Severity::Blocker, text, remedy).for_table(&table.name));
            }
        }
    }
    Ok(diagnostics)
}

/// Whether the generation `expression` names a column that an unlogged action updates.
fn reads_cascading_column(table: &Table, expression: &str) -> bool {
    let updating_cascades = table
        .unlogged_cascades
        .iter()
        .filter(|cascade| cascade.on_update.is_some() || cascade.on_delete == Some(ReferentialAction::SetNull));
    let mut names = updating_cascades.flat_map(|cascade| &cascade.foreign_key.columns);
    names.any(|name| expression.contains(&quote_identifier(name)))
}

pub fn check_select_privileges(mysql: &mut Mysql, tables: &[&Table]) -> Result<Vec<Diagnostic>> {
    let mut diagnostics = Vec::new();
    for table in tables {
        let name = MysqlDialect.render_table_name(&table.name);
        match mysql.query(&format!("SELECT 1 FROM {name} LIMIT 0")) {
            Err(error) if error.is_permission_denied => {
                let remedy = format!("GRANT SELECT ON {name} TO {};", read_account(mysql)?);
                let text = format!("the login may not read {}", table.name);
                diagnostics.push(Diagnostic::new(Severity::Blocker, text, remedy).for_table(&table.name));
            }
            result => drop(result?),
        }
    }
    Ok(diagnostics)
}
