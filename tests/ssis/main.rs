//! `import-ssis`, on packages of the shapes that shops build.

#![allow(clippy::unwrap_used)]

mod command;
mod dtsx;
mod queries;
mod takeover;
mod transforms;

use std::path::PathBuf;

use dtsx::{Flow, build_manager, control, package, sql, task};
use nightload::ssis::{Import, Options, import};
use nightload_core::Result;
use tempfile::TempDir;

const SHOP: &str =
    r"Data Source=db1\erp;User ID=etl;Password=hunter2;Initial Catalog=Shop;Provider=SQLNCLI11.1;Auto Translate=False;";
const DWH: &str = "Data Source=db2;Initial Catalog=Dwh;Provider=SQLNCLI11.1;Integrated Security=SSPI;";

/// A directory with packages and the project's connection manager `Dwh`.
struct Project(TempDir);

impl Project {
    fn on(shop: &str, dwh: &str, packages: &[&[String]]) -> Self {
        let project = Self(TempDir::new().unwrap());
        std::fs::write(project.path("Dwh.conmgr"), build_manager("Dwh", dwh)).unwrap();
        for (number, tasks) in (1..).zip(packages) {
            std::fs::write(project.path(&format!("{number}.dtsx")), package(&build_manager("Shop", shop), tasks))
                .unwrap();
        }
        project
    }

    fn of(packages: &[&[String]]) -> Self {
        Self::on(SHOP, DWH, packages)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn import_with(&self, options: &Options) -> Result<Import> {
        import(&[self.0.path().to_owned()], options)
    }

    fn import(&self) -> Result<Import> {
        self.import_with(&Options { offline: true, ..Options::default() })
    }

    /// The file from its first table on.
    fn tables(&self) -> String {
        let text = self.import().unwrap().text;
        text.split_once("SSPI\"\n\n").unwrap().1.to_owned()
    }

    fn edit(&self, change: impl Fn(String) -> Vec<u8>) {
        let path = self.path("1.dtsx");
        std::fs::write(&path, change(std::fs::read_to_string(&path).unwrap())).unwrap();
    }
}

/// Inserts go straight in; updates and deletes are staged, then applied by SQL.
fn build_customer_tasks(state: &str) -> Vec<String> {
    let flow = Flow::changes("sales_customers", "id name email").split("Source.out");
    let flow = flow.insert("Split.Insert", "[mart].[DimCustomer]", "id>CustomerId name>Name");
    let flow =
        flow.insert("Split.Update", "stage.updates", "id name>новое_имя").insert("Split.Delete", "stage.deletes", "id");
    vec![
        control("GetProcessingRange", state),
        sql("Empty staging", "TRUNCATE TABLE stage.updates\nGO\nDELETE stage.deletes"),
        flow.task("Read customers"),
        sql(
            "Update",
            "UPDATE d SET d.Name = u.новое_имя FROM mart.DimCustomer d JOIN stage.updates u ON u.id = d.CustomerId",
        ),
        sql(
            "Delete",
            "UPDATE mart.dimcustomer SET IsDeleted = 1, DeletedOn = GETDATE() WHERE CustomerId IN (SELECT id FROM stage.deletes)",
        ),
        control("MarkProcessedRange", state),
    ]
}

/// Row-by-row commands, with hard deletes.
fn build_region_tasks(state: &str) -> Vec<String> {
    let flow =
        Flow::changes("dbo_regions", "code label").split("Source.out").insert("Split.Insert", "Region", "code label");
    let flow = flow.command("Split.Update", "UPDATE Region SET label = ? WHERE code = ?", "label code");
    let flow = flow.command("Split.Delete", "DELETE FROM Region WHERE code = ?", "code");
    vec![control("GetProcessingRange", state), flow.task("Read regions")]
}

#[test]
fn a_project_becomes_one_package_file_without_its_passwords() {
    let first_load = [
        control("MarkInitialLoadStart", "CDC_State"),
        sql("Empty", "TRUNCATE TABLE mart.DimCustomer"),
        Flow::rows("[sales].[customers]", "id name email")
            .insert("Source.out", "mart.DimCustomer", "id>CustomerId name>Name")
            .task("Copy"),
        task("Tell the team", "Microsoft.SendMailTask", ""),
        sql("Link", "EXEC sp_addlinkedsrvlogin 'db3', 'false', NULL, 'etl', 'hunter2'"),
    ];
    let import = Project::of(&[&build_customer_tasks("CDC_State"), &build_region_tasks("CDC_State"), &first_load])
        .import()
        .unwrap();
    assert!(!import.text.contains("hunter2") && !serde_json::to_string(&import).unwrap().contains("hunter2"));
    assert_eq!(import.variables, ["SOURCE_PASSWORD"]);
    insta::assert_snapshot!(import.text);
}

#[test]
fn one_staging_table_and_a_merge() {
    let flow =
        Flow::changes("dbo_items", "id price note").insert("Source.out", "stage.items", "__$operation>op id price");
    let merge = "MERGE Item AS t USING stage.items AS s ON t.ItemId = s.id
        WHEN MATCHED AND s.op = 1 THEN DELETE
        WHEN MATCHED THEN UPDATE SET Price = s.price, Touched = SYSDATETIME()
        WHEN NOT MATCHED AND s.op <> 1 THEN INSERT (ItemId, Price, Origin, Touched) VALUES (s.id, s.price, 'erp', GETDATE());";
    insta::assert_snapshot!(Project::of(&[&[flow.task("Stage"), sql("Merge", merge)]]).tables());
}

#[test]
fn components_that_are_not_translated_are_named_and_so_are_their_columns() {
    let flow = Flow::changes("dbo_orders", "id customer total")
        .add("Find customer", "Microsoft.Lookup", "Source.out", &[("customer_sk", "")])
        .add("Add tax", "Microsoft.DerivedColumn", "Find customer.out", &[("gross", "total * 1.2"), ("seen", "TRUE")])
        .route("Add tax.out", &[("Gone", "[__$operation] == 1"), ("New", "[__$operation] == 2"), ("Changed", "")])
        .insert("Route.New", "Fact", "id customer_sk total gross seen")
        .command("Route.Changed", "UPDATE Fact SET total = ?, gross = ? WHERE id = ? AND locked = 0", "total gross id")
        .command("Route.Gone", "UPDATE Fact SET Active = 'N' WHERE id = ?", "id");
    let disabled = sql("Old fix", "DELETE Fact").replace("DTS:CreationName", r#"DTS:Disabled="True" DTS:CreationName"#);
    insta::assert_snapshot!(
        Project::of(&[&[flow.task("Orders"), disabled, sql("Two&#xA;lines", "not SQL at all")]]).tables()
    );
}

#[test]
fn tables_that_are_read_whole() {
    let copy = |from: &str, to: &str| {
        Flow::rows(from, "id name").insert("Source.out", to, "id name").task(&format!("Copy {to}"))
    };
    let tasks = [
        sql("Empty", "TRUNCATE TABLE Unit; TRUNCATE TABLE Tax; TRUNCATE TABLE Open"),
        copy("dbo.units", "Unit"),
        copy("SELECT tax_id AS id, [name] FROM ref.taxes WITH (NOLOCK)", "Tax"),
        copy("SELECT id, name FROM tickets WHERE closed IS NULL", "Open"),
        copy("dbo.events", "EventLog"),
    ];
    insta::assert_snapshot!(Project::of(&[&tasks]).tables());
}

#[test]
fn changes_that_nothing_applies_get_no_target() {
    let flow = Flow::changes("dbo_items", "id").split("Source.out").insert("Split.Insert", "stage.i", "id").insert(
        "Split.Update",
        "stage.u",
        "id",
    );
    let import = Project::of(&[&[flow.task("Stage")]]).import().unwrap();
    let [table] = &import.tables[..] else { panic!("{}", import.text) };
    assert_eq!((table.source.as_str(), &table.target), ("dbo.items", &None));
    assert!(table.review[0].contains("stages its changes in stage.i, stage.u"), "{}", import.text);
}

#[test]
fn a_dimension_with_versions_is_not_taken_for_a_plain_copy() {
    let flow = Flow::changes("dbo_items", "id name").split("Source.out").insert("Split.Insert", "Item", "id name");
    let flow = flow.insert("Split.Update", "changed", "id name");
    let version = "UPDATE Item SET ValidTo = GETDATE(), IsCurrent = 0 WHERE id IN (SELECT id FROM changed)
        INSERT Item (id, name) SELECT id, name FROM changed";
    let import = Project::of(&[&[flow.task("Read"), sql("Version", version)]]).import().unwrap();
    assert!(
        import.counts.missing == import.tables.len() && import.text.contains("keeps versions of rows"),
        "{}",
        import.text
    );
}

#[test]
fn each_way_to_spell_a_delete_is_a_hard_delete() {
    for delete in [
        "DELETE FROM Item WHERE EXISTS (SELECT 1 FROM gone g WHERE g.id = Item.id)",
        "DELETE i FROM dbo.Item AS i INNER JOIN gone ON gone.id = i.id",
        "DELETE FROM dbo.Item FROM dbo.Item, gone AS g WHERE Item.id = g.id",
        "SET NOCOUNT ON; BEGIN TRAN; DELETE Dwh.dbo.Item WHERE id IN (SELECT id FROM [dbo].[gone]); COMMIT",
    ] {
        let flow = Flow::changes("dbo_items", "id").split("Source.out").insert("Split.Insert", "Item", "id").insert(
            "Split.Delete",
            "gone",
            "id",
        );
        let tables = Project::of(&[&[flow.task("Read"), sql("Delete", delete)]]).tables();
        assert!(
            tables.contains("target = \"dbo.Item\"\ndeletes = \"hard\"\nkey = [\"id\"]\n\n# Tables"),
            "{delete}\n{tables}"
        );
    }
}

#[test]
fn the_format_of_2012_and_the_encodings_of_windows_read_alike() {
    let expected = Project::of(&[&build_region_tasks("s")]).tables();
    let forms: [fn(String) -> Vec<u8>; 4] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        |text| {
            text.replace(">8<", ">6<")
                .replace("Microsoft.OLEDBDestination", "{4ADA7EAA-136C-4215-8098-D7A7C27FC0D1}")
                .replace("Microsoft.OLEDBCommand", "{93FFEC66-CBC8-4C7F-9C6A-CB1C17A7567D}")
                .replace("Attunity.CdcSourceComponent", "Attunity.SqlServer.CDCSrc.CdcSourceComponent, Version=1.0.0.0")
                .into_bytes()
        },
    ];
    for form in forms {
        let project = Project::of(&[&build_region_tasks("s")]);
        project.edit(form);
        assert_eq!(project.tables(), expected);
    }
}

#[test]
fn files_that_cannot_be_imported_say_why() {
    let refusal = |change: fn(String) -> Vec<u8>| {
        let project = Project::of(&[&build_region_tasks("s")]);
        project.edit(change);
        let error = project.import().err().unwrap();
        assert!(error.exit_code() == 2 && !error.to_string().contains("hunter2"), "{error}");
        error.to_string()
    };
    assert!(refusal(|text| text.replace(">8<", ">3<").into()).contains("older than SQL Server 2012"));
    assert!(refusal(|text| text[..text.len() / 2].into()).contains("not well-formed XML"));
    assert!(refusal(|_| "<html/>".into()).contains("not an SSIS package"));
    assert!(refusal(|_| "<EncryptedData><CipherData/></EncryptedData>".into()).contains("encrypted"));
    assert!(refusal(|_| b"PK\x03\x04\0\0".into()).contains("unzip an .ispac"));
}

#[test]
fn a_connection_that_cannot_be_used_is_named_in_the_file() {
    for (from, to, expected) in [
        ("SQLNCLI11.1", "OraOLEDB", "Shop is not an OLE DB or ADO.NET"),
        ("[Dwh]", "[Mart]", "Mart is missing; name the project's .conmgr"),
    ] {
        let project = Project::of(&[&build_region_tasks("s")]);
        project.edit(|text| text.replace(from, to).into());
        let import = project.import().unwrap();
        assert!(import.tables.is_empty() && import.text.contains(expected), "{}", import.text);
    }
}
