//! `setup`, `teardown` and `cleanup`: the commands that administer capture in the source.
//!
//! Invariant: no change is freed that the warehouse has not committed, except by `teardown`.

use nightload_core::connector::{CapturedTable, Source};
use nightload_core::model::{Diagnostic, Severity, Table};
use nightload_core::{Error, Result};

use crate::config::Package;
use crate::pipeline::{GapScope, Session, WarehouseSession, add_owner_remedy};
use crate::sources::{open_source, select_captured_tables, select_tables};
use crate::state::RunLog;

pub struct Setup {
    /// Empty in a package with one source.
    pub source_name: String,
    /// What was, or would be, run.
    pub script: String,
    pub restrictions: &'static [&'static str],
}

/// Returns one for each source, or only for the one that `source` names.
pub fn setup(package: &Package, source: Option<&str>, only_print: bool) -> Result<Vec<Setup>> {
    let source_names = package.select_sources(source)?;
    let mut session = Session::open(package)?;
    session.source.require_available(source_names.iter().map(String::as_str))?;
    let model = session.build_plan(None)?.model;
    let mut setups = Vec::new();
    for name in source_names {
        let captured_tables = select_captured_tables(&name, &model.captured_tables);
        let tables = select_tables(&name, &model.list_source_tables());
        let setup =
            session.source.call_source(&name, |source| set_up_source(source, &captured_tables, &tables, only_print))?;
        setups.push(Setup { source_name: name, ..setup });
    }
    Ok(setups)
}

fn set_up_source(
    source: &mut dyn Source,
    captured_tables: &[CapturedTable],
    tables: &[Table],
    only_print: bool,
) -> Result<Setup> {
    let diagnostics = source.check_prerequisites(captured_tables, &Vec::from_iter(tables))?;
    // A script is printed for a DBA when this login lacks rights, so blockers do not stop that.
    if !only_print {
        Diagnostic::require_no_blockers(diagnostics.clone())?;
    }
    let capture_admin = source.require_capture_admin()?;
    let script = capture_admin.plan_setup(captured_tables)?;
    if !only_print {
        capture_admin.set_up_capture(captured_tables).map_err(add_owner_remedy)?;
    }
    let restrictions = if captured_tables.is_empty() { &[] } else { capture_admin.list_ddl_restrictions() };
    Ok(Setup { source_name: String::new(), script: disable_if_blocked(script, &diagnostics), restrictions })
}

/// While there is a blocker, `script` could publish a table in a way that makes the application's writes fail. It is
/// then turned into comments, after the blockers.
fn disable_if_blocked(script: String, diagnostics: &[Diagnostic]) -> String {
    let mut paragraphs = Vec::new();
    for blocker in diagnostics.iter().filter(|diagnostic| diagnostic.severity == Severity::Blocker) {
        paragraphs.push(format!("FIRST: {}\n{}", blocker.text, blocker.remedy.as_deref().unwrap_or_default()));
    }
    if paragraphs.is_empty() {
        return script;
    }
    paragraphs.push(format!("Then print this script again.\n{script}"));
    paragraphs.iter().flat_map(|paragraph| paragraph.lines()).map(|line| format!("-- {line}\n")).collect()
}

/// `source` selects one source. `capture` names the objects of a warehouse that no longer exists, or has moved.
pub fn teardown(package: &Package, source: Option<&str>, capture: Option<&str>) -> Result<Vec<String>> {
    let source_names = package.select_sources(source)?;
    let mut session = WarehouseSession::open(package)?;
    let is_capture_name = |name: &&str| {
        name.starts_with("nightload_") && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    if let Some(name) = capture.filter(|name| !is_capture_name(name)) {
        return Err(Error::setup(format!("`{name}` is not the name of a capture"), "such names start with nightload_"));
    }
    if capture.is_none() && session.checkpoint.last_run > 0 {
        RunLog::acquire_lock(&mut session)?;
    }
    // Every source must answer before anything is removed.
    let connect = |name: &String| open_source(package, name, capture.unwrap_or(&session.get_capture(name)), false);
    let sources = source_names.iter().map(connect).collect::<Result<Vec<_>>>()?;
    let mut removed = Vec::new();
    for (name, mut source) in source_names.iter().zip(sources) {
        removed.extend(add_source_name(name, source.require_capture_admin()?.tear_down_capture()?));
    }
    Ok(removed)
}

fn add_source_name(source_name: &str, descriptions: Vec<String>) -> impl Iterator<Item = String> {
    let suffix = if source_name.is_empty() { String::new() } else { format!(" (source {source_name})") };
    descriptions.into_iter().map(move |description| description + &suffix)
}

pub fn cleanup(package: &Package) -> Result<Vec<String>> {
    let mut session = Session::open(package)?;
    session.source.require_all_available()?;
    let plan = session.build_plan(None)?;
    session.pin_checkpoint(false)?;
    session.assess_capture(&plan, &GapScope::default())?;
    let positions = session.warehouse_session.get_source_positions()?;
    if positions.sources.is_empty() {
        return Ok(vec!["nothing has been loaded from a log, so nothing was freed".to_owned()]);
    }
    let mut actions = Vec::new();
    for (name, position) in &positions.sources {
        let captured_tables = select_captured_tables(name, &plan.model.captured_tables);
        let own_actions = session.source.call_source(name, |source| {
            source.require_capture_admin()?.clean_up_changes(&captured_tables, position.get_oldest_position())
        })?;
        actions.extend(add_source_name(name, own_actions));
    }
    Ok(actions)
}
