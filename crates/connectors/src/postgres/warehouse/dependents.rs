//! Reads from the catalog what users have attached to a table, as statements that attach it again.

use nightload_core::Result;
use nightload_core::model::TableName;
use nightload_core::model::name::is_own_index;
use nightload_core::sql::{Dialect, join_list};

use super::privileges::{GRANT_OPTION, GRANTEE};
use crate::common::attachment::Attachment;
use crate::postgres::client::{Postgres, PostgresDialect, quote_text};

/// A view or materialized view.
pub struct View {
    pub name: TableName,
    oid: u32,
    pub is_materialized: bool,
    pub is_populated: bool,
    is_owned: bool,
    pub query: String,
    /// The contents of its WITH clause.
    options: Option<String>,
}

impl View {
    fn get_keyword(&self) -> &'static str {
        if self.is_materialized { "MATERIALIZED VIEW" } else { "VIEW" }
    }

    pub fn render_drop(&self) -> String {
        format!("DROP {} {}", self.get_keyword(), PostgresDialect.render_table_name(&self.name))
    }

    pub fn render_create(&self) -> String {
        let options = self.options.as_ref().map(|options| format!(" WITH ({options})")).unwrap_or_default();
        let data = if self.is_materialized { " WITH NO DATA" } else { "" };
        format!(
            "CREATE {} {}{options} AS {}{data}",
            self.get_keyword(),
            PostgresDialect.render_table_name(&self.name),
            self.query
        )
    }
}

pub fn render_oid(table: &TableName) -> String {
    format!("{}::regclass", quote_text(&PostgresDialect.render_table_name(table)))
}

/// A condition on `d`, a row of `pg_depend`: it refers to `column` of `table`, or with `None` to any part of it.
fn render_reference(table: &TableName, column: Option<&str>) -> String {
    let mut condition = format!("d.refclassid = 'pg_class'::regclass AND d.refobjid = {}", render_oid(table));
    if let Some(column) = column {
        condition += &format!(
            " AND d.refobjsubid = (SELECT attnum FROM pg_attribute WHERE attrelid = {} AND attname = {})",
            render_oid(table),
            quote_text(column)
        );
    }
    condition
}

/// The views that read `column`, or with `None` the table, directly or not. Each follows the views that it reads.
pub fn read_views(postgres: &mut Postgres, table: &TableName, column: Option<&str>) -> Result<Vec<View>> {
    // CREATE OR REPLACE VIEW can form a cycle.
    const MAX_DEPTH: u32 = 100;
    const RULE: &str = "pg_depend d JOIN pg_rewrite r
        ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid AND r.rulename = '_RETURN'";
    let rows = postgres.query(&format!(
        "WITH RECURSIVE dependent (oid, depth) AS (
             SELECT r.ev_class, 1 FROM {RULE} WHERE {}
             UNION
             SELECT r.ev_class, depth + 1 FROM dependent, {RULE}
             WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = dependent.oid AND r.ev_class <> dependent.oid
               AND depth < {MAX_DEPTH}
         )
         SELECT n.nspname, c.relname, c.oid, c.relkind = 'm', c.relispopulated,
                pg_has_role(c.relowner, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE'),
                rtrim(pg_get_viewdef(c.oid), ';'), array_to_string(c.reloptions, ', ')
         FROM (SELECT oid, max(depth) AS depth FROM dependent GROUP BY oid) AS v
         JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace ORDER BY depth, c.oid",
        render_reference(table, column)
    ))?;
    let mut views = Vec::new();
    for row in rows {
        views.push(View {
            name: TableName::new(row.get_text(0), row.get_text(1)),
            oid: row.parse(2)?,
            is_materialized: row.is_true(3),
            is_populated: row.is_true(4),
            is_owned: row.is_true(5),
            query: row.get_text(6).to_owned(),
            options: row.get_optional(7).map(str::to_owned),
        });
    }
    Ok(views)
}

/// Describes what keeps the column's type from changing, or with `None` the table from being replaced, and that this
/// login cannot drop and create again. `views` are those of `read_views`.
pub fn find_obstacles(
    postgres: &mut Postgres,
    table: &TableName,
    column: Option<&str>,
    views: &[View],
) -> Result<Vec<String>> {
    let mut obstacles: Vec<_> = views
        .iter()
        .filter(|view| !view.is_owned)
        .map(|view| format!("view {} (this login lacks its owner's role, or CREATE on its schema)", view.name))
        .collect();
    let view_oids = join_list(views, |view| view.oid.to_string());
    // A replaced table's own policies and triggers are attachments.
    let catalogs = match column {
        Some(_) => {
            "'pg_proc'::regclass, 'pg_policy'::regclass, 'pg_trigger'::regclass, 'pg_publication_rel'::regclass,
                    'pg_attrdef'::regclass"
        }
        None => "'pg_proc'::regclass",
    };
    let rows = postgres.query(&format!(
        "WITH views AS (SELECT oid, reltype FROM pg_class WHERE oid = ANY (ARRAY[{view_oids}]::oid[]))
         SELECT DISTINCT pg_describe_object(d.classid, d.objid, 0) FROM pg_depend d
         WHERE d.deptype = 'n' AND (
             {} AND d.classid IN ({catalogs})
             OR d.classid IN ('pg_proc'::regclass, 'pg_policy'::regclass) AND (d.refclassid, d.refobjid) IN (
                 SELECT 'pg_class'::regclass::oid, oid FROM views
                 UNION ALL SELECT 'pg_type'::regclass::oid, reltype FROM views))
         ORDER BY 1",
        render_reference(table, column)
    ))?;
    obstacles.extend(rows.iter().map(|row| row.get_text(0).to_owned()));
    if column.is_none() {
        // Subscribers would receive neither the new rows nor the new columns.
        let rows = postgres.query(&format!(
            "SELECT pubname FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = {} ORDER BY 1",
            render_oid(table)
        ))?;
        obstacles.extend(rows.iter().map(|row| format!("the table's entry in publication {}", row.get_text(0))));
    }
    Ok(obstacles)
}

/// The owner, grants, comments, indexes, constraints, triggers, rules and policies of a table or view, in an order in
/// which they can be created. The loader's own indexes are left out.
pub fn read_attachments(postgres: &mut Postgres, relation: &TableName) -> Result<Vec<Attachment>> {
    let render_used_columns = |catalog: &str, oid: &str| {
        format!(
            "(SELECT json_agg(attname) FROM pg_depend d JOIN pg_attribute ON attrelid = c.oid AND attnum = d.refobjsubid
              WHERE d.classid = '{catalog}'::regclass AND d.objid = {oid} AND d.refobjid = c.oid)"
        )
    };
    let index_columns = render_used_columns("pg_class", "i.indexrelid");
    let constraint_columns = render_used_columns("pg_constraint", "k.oid");
    let statistics_columns = render_used_columns("pg_statistic_ext", "s.oid");
    let rows = postgres.query(&format!(
        "SELECT label, command, columns FROM (SELECT *, oid::regclass AS name FROM pg_class WHERE oid = {}) AS c, LATERAL (
             SELECT 1, 'the owner', format('ALTER TABLE %s OWNER TO %s', name, relowner::regrole), NULL::json
             WHERE pg_get_userbyid(relowner) <> current_user
             UNION ALL
             SELECT 2, 'a grant', format('GRANT %s ON %s TO %s%s', privilege_type, name, {GRANTEE}, {GRANT_OPTION}), NULL
             FROM aclexplode(relacl) AS acl WHERE acl.grantee <> relowner
             UNION ALL
             SELECT 2, 'a grant',
                    format('GRANT %s (%I) ON %s TO %s%s', privilege_type, attname, name, {GRANTEE}, {GRANT_OPTION}),
                    json_build_array(attname)
             FROM pg_attribute, aclexplode(attacl) AS acl WHERE attrelid = c.oid AND NOT attisdropped
             UNION ALL
             SELECT 3, 'a comment', format('COMMENT ON %s %s IS %L',
                    CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'TABLE' END, name, comment), NULL
             FROM obj_description(c.oid, 'pg_class') AS comment WHERE comment IS NOT NULL
             UNION ALL
             SELECT 3, 'a comment', format('COMMENT ON COLUMN %s.%I IS %L', name, attname, comment), json_build_array(attname)
             FROM pg_attribute, col_description(c.oid, attnum) AS comment
             WHERE attrelid = c.oid AND attnum > 0 AND comment IS NOT NULL
             UNION ALL
             SELECT 4, format('index %s', x.relname), pg_get_indexdef(i.indexrelid), {index_columns}
             FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
             WHERE i.indrelid = c.oid AND i.indisvalid
               AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = i.indexrelid AND contype IN ('p', 'u', 'x'))
             UNION ALL
             SELECT 5, format('constraint %s', conname),
                    format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(k.oid)), {constraint_columns}
             FROM pg_constraint k WHERE conrelid = c.oid AND contype IN ('c', 'p', 'u', 'x')
             UNION ALL
             SELECT 6, format('statistics %I', stxname), pg_get_statisticsobjdef(s.oid), {statistics_columns}
             FROM pg_statistic_ext s WHERE stxrelid = c.oid
             UNION ALL
             SELECT 7, format('trigger %I', tgname), pg_get_triggerdef(oid)
                    || CASE tgenabled WHEN 'D' THEN format('; ALTER TABLE %s DISABLE TRIGGER %I', name, tgname) ELSE '' END, NULL
             FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal
             UNION ALL
             SELECT 7, format('rule %I', rulename), pg_get_ruledef(oid), NULL
             FROM pg_rewrite WHERE ev_class = c.oid AND rulename <> '_RETURN'
             UNION ALL
             SELECT 8, format('policy %I', policyname),
                    format('CREATE POLICY %I ON %s AS %s FOR %s TO %s%s%s', policyname, name, permissive, cmd,
                           (SELECT string_agg(quote_ident(member), ', ') FROM unnest(roles) AS member),
                           ' USING (' || qual || ')', ' WITH CHECK (' || with_check || ')'), NULL
             FROM pg_policies WHERE tablename = relname AND schemaname = (SELECT nspname FROM pg_namespace WHERE oid = relnamespace)
             UNION ALL
             SELECT 8, 'row security', format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', name), NULL WHERE relrowsecurity
             UNION ALL
             SELECT 8, 'row security', format('ALTER TABLE %s FORCE ROW LEVEL SECURITY', name), NULL WHERE relforcerowsecurity
             UNION ALL
             SELECT 9, 'the replica identity', format('ALTER TABLE %s REPLICA IDENTITY %s', name, CASE relreplident
                    WHEN 'f' THEN 'FULL' ELSE coalesce((SELECT format('USING INDEX %I', x.relname)
                        FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
                        WHERE i.indrelid = c.oid AND i.indisreplident), 'NOTHING') END), NULL
             WHERE relkind = 'r' AND relreplident <> 'd'
         ) AS attachments (step, label, command, columns) ORDER BY step, label",
        render_oid(relation)
    ))?;
    // The label of an index or a constraint ends with its name.
    let is_own = |label: &str| label.split_once(' ').is_some_and(|(_, name)| is_own_index(relation, name));
    rows.iter().filter(|row| !is_own(row.get_text(0))).map(Attachment::from_record).collect()
}

/// Drops the foreign keys from and to `table`, and returns them.
pub fn drop_foreign_keys(postgres: &mut Postgres, table: &TableName) -> Result<Vec<Attachment>> {
    let rows = postgres.query(&format!(
        "SELECT format('foreign key %I of %s', conname, conrelid::regclass),
                format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid)),
                (SELECT json_agg(attname) FROM pg_attribute
                 WHERE attrelid = conrelid AND attrelid = {0} AND attnum = ANY (conkey)),
                format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname)
         FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 AND {0} IN (conrelid, confrelid) ORDER BY oid",
        render_oid(table)
    ))?;
    rows.iter().try_for_each(|row| postgres.execute(row.get_text(3)))?;
    rows.iter().map(Attachment::from_record).collect()
}
