//! Catalog views and management views, made afresh for each query that names one.

mod dependents;
mod objects;
mod replicas;
mod state;

pub use replicas::{Secondary, SecondaryKind};
pub use state::jobs;

use crate::bind::Relation;
use crate::error::{Result, fail};
use crate::exec::Session;
use crate::parse::ast::Name;
use crate::value::Row;

/// A heading such as `name sysname, id int`, and the rows under it.
type Contents = (&'static str, Vec<Row>);

/// Builds a row without having each value on a line of its own.
macro_rules! rows {
    ($items:expr, |$item:pat_param| $($value:expr),* $(,)?) => {
        $items.into_iter().map(|$item| $crate::value::row![$($value),*]).collect()
    };
}
use rows;

pub fn view(session: &mut Session, name: &Name) -> Result<Option<Relation>> {
    let schema = name.schema().to_lowercase();
    let in_msdb = name.database.as_ref().is_some_and(|database| database.eq_ignore_ascii_case("msdb"));
    if !in_msdb && schema != "sys" && schema != "cdc" {
        return Ok(None);
    }
    let (database, view) = (session.locate(name)?.0, format!("{schema}.{}", name.name.to_lowercase()));
    let caller = std::mem::replace(&mut session.database, database);
    let relation = relation(session, &view);
    session.database = caller;
    relation
}

pub fn exists(session: &mut Session, name: &Name) -> Result<bool> {
    match view(session, name) {
        Err(denied) if [229, 297].contains(&denied.number) => Ok(true),
        found => Ok(found?.is_some()),
    }
}

fn relation(session: &mut Session, view: &str) -> Result<Option<Relation>> {
    if view.starts_with("cdc.") && !session.database.settings.lock().cdc {
        return Ok(None);
    }
    let contents = match state::contents(session, view)?.or_else(|| replicas::build_contents(session, view)) {
        Some(contents) => contents,
        None => match objects::contents(session, view)? {
            Some(contents) => contents,
            None => return Ok(None),
        },
    };
    let (schema, database) = (view.split('.').next().unwrap_or_default(), &session.database.name);
    let scope = if view.starts_with("sys.dm_hadr_") { "SERVER" } else { "DATABASE" };
    let can_view_state = || {
        session.allows(&format!("VIEW {scope} STATE"), &[database])
            || session.server.has_features_of(16)
                && session.allows(&format!("VIEW {scope} PERFORMANCE STATE"), &[database])
    };
    if view.starts_with("sys.dm_") && !can_view_state() {
        fail!(297, "The user does not have permission to perform this action.");
    }
    if schema != "sys" && !session.allows("SELECT", &[view, schema, database]) {
        fail!(229, "The SELECT permission was denied on the object '{view}', database '{database}'.");
    }
    Relation::of_rows(session, contents.0, &contents.1).map(Some)
}
