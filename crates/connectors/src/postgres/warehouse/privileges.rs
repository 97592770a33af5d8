//! Keeps helper tables private, and gives a work table the default privileges once it is published.

use nightload_core::model::TableName;

use crate::postgres::client::{build_oid_relation, quote_text};

/// SQL for the grantee of `acl`, a row of `aclexplode`.
pub const GRANTEE: &str = "CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END";
pub const GRANT_OPTION: &str = "CASE WHEN acl.is_grantable THEN ' WITH GRANT OPTION' ELSE '' END";

/// Revokes all privileges but the owner's, on those of `tables` that exist and that this login owns.
pub fn render_revoke(tables: &[TableName]) -> String {
    render_loop(&format!(
        "SELECT DISTINCT format('REVOKE ALL ON %s FROM %s CASCADE', c.oid::regclass, {GRANTEE})
         FROM {} JOIN pg_class c USING (oid),
              LATERAL (SELECT c.relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) AS lists (items),
              aclexplode(items) AS acl
         WHERE acl.grantee <> c.relowner AND pg_has_role(c.relowner, 'USAGE')",
        build_oid_relation(tables)
    ))
}

/// Grants what `ALTER DEFAULT PRIVILEGES` would, if `table` were created now.
pub fn render_default_grants(table: &TableName) -> String {
    render_loop(&format!(
        "SELECT format('GRANT %s ON %s TO %s%s', acl.privilege_type, c.oid::regclass, {GRANTEE}, {GRANT_OPTION})
         FROM {} JOIN pg_class c USING (oid)
         JOIN pg_default_acl d
           ON d.defaclrole = c.relowner AND d.defaclobjtype = 'r' AND d.defaclnamespace IN (0, c.relnamespace),
              aclexplode(d.defaclacl) AS acl
         WHERE acl.grantee <> c.relowner",
        build_oid_relation([table])
    ))
}

/// Executes each statement that `query` gives, without a round trip.
fn render_loop(query: &str) -> String {
    let body = format!("DECLARE command text; BEGIN FOR command IN {query} LOOP EXECUTE command; END LOOP; END");
    format!("DO {}", quote_text(&body))
}
