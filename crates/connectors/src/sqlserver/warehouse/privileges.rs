//! Checks the login's privileges, and hides private tables. A grant on the schema or `db_datareader` covers those,
//! so that takes a DENY.
//!
//! Invariant: a DENY to `public` exempts only `dbo` and the table's owner, so it is used only if the loader is, or can
//! become, one of them.

use nightload_core::Result;
use nightload_core::model::{Diagnostic, Severity, TableName};
use nightload_core::sql::{Dialect, join_list};

use crate::sqlserver::client::SqlServer;
use crate::sqlserver::dialect::{SqlServerDialect, quote_text, render_object_id};

/// A member of `db_owner` other than `dbo`, who has to take a table over in order to be exempt.
const IS_OWNER_ROLE: &str = "IS_MEMBER('db_owner') = 1 AND DATABASE_PRINCIPAL_ID() <> 1";

/// A condition: the login can make tables private in the schema that the SQL `schema` names.
fn render_can_restrict(schema: &str) -> String {
    format!(
        "(IS_MEMBER('db_owner') = 1 OR EXISTS (SELECT 1 FROM sys.schemas AS owned \
         WHERE owned.name = {schema} AND owned.principal_id = DATABASE_PRINCIPAL_ID()))"
    )
}

fn render_is_denied(table: &TableName) -> String {
    format!(
        "EXISTS (SELECT 1 FROM sys.database_permissions \
         WHERE class = 1 AND major_id = {} AND grantee_principal_id = 0 AND state = 'D')",
        render_object_id(table)
    )
}

/// Does nothing if `table` is private already. `user` is the loader's database user.
pub fn render_restrict(table: &TableName, user: &str) -> String {
    let name = SqlServerDialect.render_table_name(table);
    let can_restrict = render_can_restrict(&quote_text(table.schema.as_deref().unwrap_or_default()));
    format!(
        "IF {can_restrict} AND NOT {} BEGIN \
         IF {IS_OWNER_ROLE} ALTER AUTHORIZATION ON OBJECT::{name} TO {}; DENY SELECT ON {name} TO public; END",
        render_is_denied(table),
        SqlServerDialect.quote_identifier(user)
    )
}

/// Undoes `render_restrict`, for a work table that is about to be published.
pub fn render_unrestrict(table: &TableName) -> String {
    let name = SqlServerDialect.render_table_name(table);
    format!(
        "IF {} BEGIN REVOKE SELECT ON {name} FROM public; \
         IF {IS_OWNER_ROLE} ALTER AUTHORIZATION ON OBJECT::{name} TO SCHEMA OWNER; END",
        render_is_denied(table)
    )
}

/// What the login may do in one schema.
struct SchemaAccess {
    schema: String,
    exists: bool,
    can_write: bool,
    can_create_table: bool,
    can_create_schema: bool,
    can_restrict: bool,
}

pub fn check_privileges(server: &mut SqlServer, schemas: &[&str]) -> Result<Vec<Diagnostic>> {
    let user = SqlServerDialect.quote_identifier(&server.user);
    let accesses = read_schema_access(server, schemas)?;
    let mut diagnostics: Vec<_> = accesses.iter().map(|access| diagnose_write_access(access, &user)).collect();
    diagnostics.push(diagnose_row_versioning(server));
    for access in accesses.iter().filter(|access| !access.can_restrict) {
        let text = format!(
            "the warehouse login does not own the schema {}, so whoever may read that can read nightload's work \
             tables and replicas in it",
            access.schema
        );
        diagnostics.push(Diagnostic::new(Severity::Warning, text, format!("ALTER ROLE db_owner ADD MEMBER {user};")));
    }
    Ok(diagnostics)
}

fn read_schema_access(server: &mut SqlServer, schemas: &[&str]) -> Result<Vec<SchemaAccess>> {
    if schemas.is_empty() {
        return Ok(Vec::new());
    }
    let render_has_permission = |securable: &str, class: &str, permission: &str| {
        let securable = quote_text(&SqlServerDialect.quote_identifier(securable));
        format!("HAS_PERMS_BY_NAME({securable}, '{class}', '{permission}')")
    };
    let tuples = join_list(schemas, |schema| {
        let name = quote_text(schema);
        let checks = ["ALTER", "SELECT", "INSERT", "UPDATE", "DELETE"]
            .map(|permission| render_has_permission(schema, "SCHEMA", permission));
        format!("({name}, SCHEMA_ID({name}), {})", checks.join(" * "))
    });
    let sql = format!(
        "SELECT name, id, held, {}, {}, CASE WHEN id IS NULL OR {} THEN 1 ELSE 0 END
         FROM (VALUES {tuples}) AS s (name, id, held) ORDER BY name",
        render_has_permission(&server.database, "DATABASE", "CREATE TABLE"),
        render_has_permission(&server.database, "DATABASE", "CREATE SCHEMA"),
        render_can_restrict("s.name")
    );
    let accesses = server.client.query(&sql)?.into_iter().map(|row| SchemaAccess {
        schema: row.get_text(0).to_owned(),
        exists: row.get_optional(1).is_some(),
        can_write: row.is_true(2),
        can_create_table: row.is_true(3),
        can_create_schema: row.is_true(4),
        can_restrict: row.is_true(5),
    });
    Ok(accesses.collect())
}

fn diagnose_write_access(access: &SchemaAccess, user: &str) -> Diagnostic {
    let schema = &access.schema;
    let missing_privileges = if !access.can_create_table {
        "CREATE TABLE".to_owned()
    } else if !access.exists && !access.can_create_schema {
        "CREATE SCHEMA".to_owned()
    } else if access.exists && !access.can_write {
        format!("ALTER, SELECT, INSERT, UPDATE, DELETE ON SCHEMA::{}", SqlServerDialect.quote_identifier(schema))
    } else {
        return Diagnostic::ok(format!("the warehouse login may create tables in {schema}"));
    };
    let text = format!("the warehouse login may not create and fill tables in {schema}");
    Diagnostic::new(Severity::Blocker, text, format!("GRANT {missing_privileges} TO {user};"))
}

fn diagnose_row_versioning(server: &SqlServer) -> Diagnostic {
    if server.reads_committed_snapshot {
        return Diagnostic::ok("the warehouse has row versioning, so reports neither wait for a load nor hold it up");
    }
    let database = SqlServerDialect.quote_identifier(&server.database);
    Diagnostic::new(
        Severity::Warning,
        "the warehouse has no row versioning: reports wait for a load's commit, and may see parts of two loads",
        format!("with no one else connected: ALTER DATABASE {database} SET READ_COMMITTED_SNAPSHOT ON;"),
    )
}
