//! The views that describe permissions on objects, and which views read which tables.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, visit_expressions, visit_relations};

use super::{Contents, rows};
use crate::catalog::{Catalog, Object};
use crate::parse::ast::Name;
use crate::value::{Row, row, same_name};

/// User-defined principals are numbered from here.
const FIRST_USER_ID: i64 = 5;

pub fn contents(catalog: &Catalog, view: &str) -> Option<Contents> {
    let permissions = || catalog.objects.iter().flat_map(|object| object.permissions.iter().map(|it| (object.id, it)));
    let list_principals = || {
        let users: BTreeSet<_> = permissions().map(|(_, it)| it.grantee.as_str()).collect();
        let users = users.into_iter().filter(|name| !same_name(name, "public"));
        [(0, "public"), (1, "dbo")].into_iter().chain((FIRST_USER_ID..).zip(users))
    };
    Some(match view {
        "sys.database_principals" => {
            ("principal_id int, name sysname", rows!(list_principals(), |(id, name)| id, name))
        }
        "sys.database_permissions" => (
            "class tinyint, major_id int, minor_id int, grantee_principal_id int, permission_name nvarchar(128), state char(1)",
            rows!(
                permissions(),
                |(object, it)| 1,
                object,
                0,
                list_principals().find(|(_, name)| same_name(name, &it.grantee)).map(|(id, _)| id),
                &it.right,
                it.state.to_string()
            ),
        ),
        "sys.sql_expression_dependencies" => (
            "referencing_id int, referenced_id int, referenced_minor_id int, is_schema_bound_reference bit",
            catalog.objects.iter().flat_map(|object| list_dependencies(catalog, object)).collect(),
        ),
        _ => return None,
    })
}

/// Only a schema-bound view has rows for columns. A column counts as read if the view mentions its name.
fn list_dependencies(catalog: &Catalog, view: &Object) -> Vec<Row> {
    let Some(query) = &view.view else { return Vec::new() };
    let mut mentioned = Vec::new();
    let ControlFlow::<Infallible>::Continue(()) = visit_expressions(query, |expression| {
        match expression {
            Expr::Identifier(name) => mentioned.push(name.value.clone()),
            Expr::CompoundIdentifier(parts) => mentioned.extend(parts.last().map(|name| name.value.clone())),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    let mut dependencies = Vec::new();
    let ControlFlow::<Infallible>::Continue(()) = visit_relations(query, |relation| {
        let name = Name::parse(&relation.to_string());
        if let Some(table) = catalog.find(name.schema(), &name.name) {
            dependencies.push(row![view.id, table.id, 0, view.is_schema_bound]);
            let read = table.columns.iter().filter(|column| mentioned.iter().any(|name| same_name(name, &column.name)));
            dependencies
                .extend(read.filter(|_| view.is_schema_bound).map(|column| row![view.id, table.id, column.id, true]));
        }
        ControlFlow::Continue(())
    });
    dependencies
}
