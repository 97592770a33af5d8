//! `cdc.fn_cdc_get_all_changes_*` and `cdc.fn_cdc_get_net_changes_*`, as T-SQL over the change table.

use super::{Instance, LEADING_COLUMNS, Lsn, max_lsn, may_read};
use crate::bind::join;
use crate::catalog::Object;
use crate::error::{Error, Result, fail};
use crate::exec::Session;
use crate::parse::ast::Name;
use crate::value::{Held, Value, same_name};

fn quote(name: &str) -> String {
    format!("[{}]", name.replace(']', "]]"))
}

pub fn function_text(session: &mut Session, name: &Name, arguments: &[Value]) -> Result<String> {
    let (catalog, lower) = (session.whole_catalog()?, name.name.to_lowercase());
    let net = lower.starts_with("fn_cdc_get_net_changes_");
    let instance = lower.strip_prefix(if net { "fn_cdc_get_net_changes_" } else { "fn_cdc_get_all_changes_" });
    let found = instance.and_then(|instance| catalog.instance(instance)).filter(|(_, it)| it.net_changes || !net);
    let Some((table, instance)) = found.filter(|_| same_name(name.schema(), "cdc")) else {
        fail!(208, "Invalid object name '{name}'.")
    };
    if !may_read(session, &catalog, instance) {
        fail!(229, "The SELECT permission was denied on the object '{}', schema 'cdc'.", name.name);
    }
    // This is also how the real functions report a range that they cannot serve.
    let too_few = || {
        Error::new(
            313,
            format!("An insufficient number of arguments were supplied for the procedure or function {name}."),
        )
    };
    let [from @ Value::Blob(_), to @ Value::Blob(_), option] = arguments else { return Err(too_few()) };
    let (from, to) = (Lsn::of(from)?, Lsn::of(to)?);
    if from < instance.start || Some(to) > max_lsn(session)? || from > to || option.is_null() {
        return Err(too_few());
    }
    let captured = table.columns[LEADING_COLUMNS..][..instance.columns.len()].iter();
    let columns = join(captured.map(|column| quote(&column.name)));
    let range = format!("cdc.{} WHERE __$start_lsn BETWEEN 0x{:020X} AND 0x{:020X}", quote(&table.name), from.0, to.0);
    let all = |filter: &str| {
        format!("SELECT __$start_lsn, __$seqval, __$operation, __$update_mask, {columns} FROM {range}{filter}")
    };
    Ok(match (net, option.text()?.trim().to_lowercase().as_str()) {
        (false, "all") => all(" AND __$operation <> 3"),
        (false, "all update old") => all(""),
        (true, "all") => net_changes(table, instance, &columns, &range, "CASE __$first WHEN 2 THEN 2 ELSE 4 END"),
        (true, "all with merge") => net_changes(table, instance, &columns, &range, "5"),
        (true, "all with mask") => return Err(Error::not_modelled("net changes with a mask")),
        _ => return Err(too_few()),
    })
}

/// A row that was inserted and deleted within the range does not appear.
fn net_changes(table: &Object, instance: &Instance, columns: &str, range: &str, upsert: &str) -> String {
    let command = if table.position("__$command_id").is_ok() { "__$command_id, " } else { "" };
    let key = join(instance.key.iter().map(|name| quote(name)));
    let window = format!("OVER (PARTITION BY {key} ORDER BY __$start_lsn, {command}__$seqval, __$operation)");
    format!(
        "SELECT __$start_lsn, CASE __$operation WHEN 1 THEN 1 ELSE {upsert} END AS __$operation,
                CAST(NULL AS varbinary(128)) AS __$update_mask, {columns}
         FROM (SELECT *, FIRST_VALUE(__$operation) {window} AS __$first, LEAD(1) {window} AS __$later FROM {range}) AS c
         WHERE __$later IS NULL AND NOT (__$first = 2 AND __$operation = 1)"
    )
}
