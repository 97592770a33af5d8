//! What `check` finds in a warehouse before the first load, and the adoption of tables with special indexes and types.

use fake_sqlserver::{Fault, Options, When};
use test_support::sqlserver::Database;

use crate::fixture::TestFixture;

const SOURCE_TABLES: &str = "
    CREATE TABLE shops (id int PRIMARY KEY, city varchar(9)); INSERT shops VALUES (1, 'oslo');
    CREATE TABLE sales (id int PRIMARY KEY, shop_id int, sold_at datetimeoffset); INSERT sales VALUES (1, 1, '2099-01-01')";
const STAR: &str = "[[table]]\nsource = 'shops'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
    [[table]]\nsource = 'sales'\nlookup.sk = { dimension = 'shops', on = ['shop_id'], at = 'sold_at' }\n\
    [[table]]\nsource = 'sales'\ntarget = 'joined'\njoin.s = { source = 'shops', on = ['shop_id'] }\n\
    select = { id = 't.id', city = 's.city' }";
const OBJECTS: &str = "SELECT name FROM sys.objects ORDER BY name";

#[test]
fn check_tries_the_statements_of_a_run_and_changes_nothing() {
    let fixture = TestFixture::new(Database::new_fake(Options::default()), SOURCE_TABLES, STAR);
    let TestFixture { warehouse, .. } = &fixture;
    let server = warehouse.fake_server();
    fixture.run_json("setup");
    server.limit_data_file(&warehouse.name, 1).unwrap();
    let report = fixture.expect_exit("check", 0);
    for expected in ["accepts the statements", "new tables will take about", "recovery model is FULL", "room for 0 B"] {
        assert!(report.contains(expected), "{report}");
    }
    assert_eq!(warehouse.query_rows(OBJECTS), [""; 0]);
    server.inject(When::before("EXEC sp_rename"), Fault::error(15247, "User does not have permission to rename."));
    assert!(fixture.expect_exit("check", 4).contains("permission to rename"));

    fixture.run_load();
    warehouse.execute(&format!("ALTER DATABASE {} SET RECOVERY SIMPLE", warehouse.name));
    let objects = warehouse.query_rows(OBJECTS);
    assert!(fixture.expect_exit("check", 0).contains("minimally logged"));
    assert_eq!(warehouse.query_rows(OBJECTS), objects);

    // Only the statement for a changed dimension deletes from this table.
    let future_dated = objects.iter().find(|name| name.starts_with("nightload_ahead_")).unwrap();
    assert_eq!(warehouse.query_rows(&format!("SELECT COUNT(*) FROM {future_dated}")), ["1"]);
    let login = warehouse.create_login_without(&[("DELETE", &format!("dbo.{future_dated}"))]);
    fixture.edit_package(&warehouse.url, &login);
    assert!(fixture.expect_exit("check", 4).contains(&format!("GRANT DELETE ON [dbo].[{future_dated}]")));
    fixture.edit_package(&login, &warehouse.create_login_without(&[("UPDATE", "dbo.joined")]));
    assert!(fixture.expect_exit("check", 4).contains("GRANT UPDATE ON [dbo].[joined]"));
}

#[test]
fn a_columnstore_index_is_refused_before_the_copy_where_it_prevents_writes() {
    for (major_version, kind, refusal) in [
        (11, "NONCLUSTERED", Some("read-only")),
        (12, "CLUSTERED", Some("no index on its key")),
        (13, "CLUSTERED", None),
    ] {
        let source = Database::new_fake(Options { major_version, ..Options::default() });
        let fixture = TestFixture::new(source, SOURCE_TABLES, "[[table]]\nsource = 'shops'");
        let columns = if kind == "CLUSTERED" { "" } else { "(city)" };
        fixture.warehouse.execute(&format!(
            "CREATE TABLE shops (id int, city varchar(9)); CREATE {kind} COLUMNSTORE INDEX cs ON shops {columns}"
        ));
        let output = fixture.expect_exit("run", if refusal.is_some() { 2 } else { 0 });
        assert_eq!(output.contains("copying"), refusal.is_none(), "{output}");
        assert!(refusal.is_none_or(|text| output.contains(text) && output.contains("DROP INDEX [cs]")), "{output}");
    }
}

#[test]
fn a_collation_that_the_warehouse_lacks_is_refused_unless_the_table_has_another() {
    let source = Database::new_fake(Options { major_version: 14, ..Options::default() });
    source.execute("CREATE TABLE t (id int PRIMARY KEY, name nvarchar(9) COLLATE Japanese_XJIS_140_CI_AS); INSERT t VALUES (1, N'名')");
    let fixture = TestFixture::from_databases(source, Database::new_fake(Options::default()));
    let (source, warehouse) = (&fixture.source.url, &fixture.warehouse.url);
    let package = format!(
        "name = 'shop'\n[source]\nurl = '{source}'\n[warehouse]\nurl = '{warehouse}'\n[[table]]\nsource = 't'\n"
    );
    fixture.write_package(&package);
    assert!(fixture.expect_exit("run", 2).contains("lacks the collation Japanese_XJIS_140_CI_AS, of `name` of dbo.t"));
    fixture.warehouse.execute("CREATE TABLE t (id int PRIMARY KEY, name nvarchar(9) COLLATE Japanese_CI_AS)");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT name FROM t"), ["名"]);
}

#[test]
fn a_large_table_is_indexed_online_and_a_keyless_one_with_xml_is_adopted() {
    let rows: Vec<_> = (0..1000).map(|id| format!("({id})")).collect();
    let tables = format!(
        "CREATE TABLE large (id int NOT NULL); INSERT large VALUES {};
         CREATE TABLE documents (body xml); INSERT documents VALUES ('<a/>')",
        rows.join(", ")
    );
    let package = "[[table]]\nsource = 'large'\n[[table]]\nsource = 'documents'\ncapture = 'full'";
    let source_tables = tables.replace("id int NOT NULL", "id int PRIMARY KEY");
    let fixture = TestFixture::new(Database::new_fake(Options::default()), &source_tables, package);
    fixture.warehouse.execute(&format!("{tables}, ('<b/>')"));
    assert!(fixture.expect_exit("run", 2).contains("has 1 rows that the source lacks"));
    fixture.warehouse.execute("DELETE documents WHERE CAST(body AS nvarchar(9)) = '<b/>'");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT body FROM documents"), ["<a/>"]);

    let mut index_builds = fixture.warehouse.fake_server().take_requests();
    index_builds.retain(|sql| sql.contains("CREATE INDEX") && sql.contains("ON [dbo].[large]"));
    assert!(
        matches!(&index_builds[..], [sql] if sql.starts_with("CREATE INDEX") && sql.ends_with("WITH (ONLINE = ON)"))
    );
}
