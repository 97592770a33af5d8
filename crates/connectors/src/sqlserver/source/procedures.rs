//! Builds calls of the CDC stored procedures.
//!
//! Invariant: every name is passed as a quoted constant.

use std::time::Duration;

use nightload_core::model::TableName;

use super::instance::Instance;
use super::position::Lsn;
use crate::sqlserver::dialect::quote_text;

/// The longest retention that the cleanup job takes.
const MAX_RETENTION_MINUTES: u64 = 52_494_800;

pub fn build_instance_arguments(table: &TableName, name: &str) -> String {
    let [schema, table, name] = [table.schema.as_deref().unwrap_or_default(), &table.name, name].map(quote_text);
    format!("@source_schema = {schema}, @source_name = {table}, @capture_instance = {name}")
}

/// The statement does nothing if there is no such instance.
pub fn build_disable_instance(table: &TableName, name: &str) -> String {
    format!(
        "IF EXISTS (SELECT 1 FROM cdc.change_tables WHERE capture_instance = {})\n    EXEC sys.sp_cdc_disable_table {}",
        quote_text(name),
        build_instance_arguments(table, name)
    )
}

/// The new mark must be a commit that the server knows, and not before the current mark.
pub fn build_cleanup(instance: &Instance, loaded: Lsn) -> String {
    let name = quote_text(&instance.name);
    format!(
        "DECLARE @mark binary(10) =
             (SELECT TOP (1) start_lsn FROM cdc.lsn_time_mapping WHERE start_lsn <= {loaded} ORDER BY start_lsn DESC);
         IF @mark > (SELECT start_lsn FROM cdc.change_tables WHERE capture_instance = {name})
             EXEC sys.sp_cdc_cleanup_change_table @capture_instance = {name}, @low_water_mark = @mark, @threshold = 4999"
    )
}

pub fn build_set_retention(retention: Duration) -> String {
    format!("EXEC sys.sp_cdc_change_job @job_type = N'cleanup', @retention = {}", to_minutes(retention))
}

pub fn to_minutes(duration: Duration) -> u64 {
    duration.as_secs().div_ceil(60).clamp(1, MAX_RETENTION_MINUTES)
}
