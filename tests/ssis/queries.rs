//! Data flows without CDC, which become queries.

use nightload::ssis::TableStatus;

use crate::Project;
use crate::dtsx::{Flow, sql};

/// A dimension with history, as the Slowly Changing Dimension wizard builds it.
pub fn build_customer_dimension() -> String {
    let query = "SELECT c.id, c.name AS 'name', c.city FROM Shop.dbo.customers c WITH (NOLOCK) ORDER BY c.id";
    let start_time = "(DT_DBTIMESTAMP)(@[System::StartTime])";
    let close_version = "UPDATE DimCustomer SET EndDate = ?, IsCurrent = 0 WHERE id = ? AND EndDate IS NULL";
    Flow::rows(query, "id name:wstr city:wstr")
        .add_dimension("Source.out", "DimCustomer", "id:1 name:2 city:3")
        .command("Dimension.changing", "UPDATE DimCustomer SET name = ? WHERE id = ?", "name id")
        .add("End", "Microsoft.DerivedColumn", "Dimension.historical", &[("EndDate", start_time)])
        .command("End.out", close_version, "EndDate id")
        .add_union(&[("Dimension.new", "id name city"), ("End.out", "id name city")])
        .add("Start", "Microsoft.DerivedColumn", "Union.out", &[("StartDate", start_time), ("IsCurrent", "TRUE")])
        .insert("Start.out", "DimCustomer", "id name city StartDate IsCurrent")
        .add_identity_column("CustomerKey")
        .task("Customers")
}

/// A dimension that is filled with the rows that it lacks, from a left join.
pub fn build_product_dimension() -> String {
    Flow::rows("products", "id brand_id")
        .add_source("Brands", "SELECT code, UPPER(label) AS label FROM brands WHERE code > 0", "code label:wstr")
        .add_left_join([("Source.out", "brand_id id"), ("Brands.out", "code label")])
        .add_lookup("Exists", "Join.out", ("Dwh", "select * from [dbo].[DimProduct]"), "id=ProductId", &[], true)
        .insert("Exists.unmatched", "DimProduct", "id>ProductId label>Brand")
        .add_identity_column("ProductKey")
        .task("Products")
}

/// A fact that is emptied, and filled from two tables.
pub fn build_sales_fact() -> [String; 2] {
    let products = ("Dwh", "SELECT ProductKey, ProductId FROM DimProduct");
    let computed = [("key", "[ISNULL](#{ProductKey}) ? -1 : #{ProductKey}"), ("total", "#{wide} * 2")];
    let flow = Flow::rows("sales", "sale_id product_id quantity")
        .add_source("Returns", "SELECT id, item, -amount AS amount FROM returns", "id item amount")
        .add_union(&[
            ("Source.out", "sale_id product_id quantity"),
            ("Returns.out", "id>sale_id item>product_id amount>quantity"),
        ])
        .route("Union.out", &[("Empty", "#{quantity} == 0"), ("Rest", "")])
        .add_lookup("Product", "Route.Rest", products, "product_id=ProductId", &["ProductKey"], false)
        .add_conversion("Product.out", "quantity", "wide:i8")
        .add("Compute", "Microsoft.DerivedColumn", "Convert.out", &computed)
        .insert("Compute.out", "FactSales", "sale_id>SaleId key>ProductKey total>Total");
    [sql("Empty", "TRUNCATE TABLE FactSales"), flow.task("Sales")]
}

#[test]
fn ordinary_data_flows_become_queries() {
    let dimensions = [build_customer_dimension(), build_product_dimension()];
    insta::assert_snapshot!(Project::of(&[&dimensions, &build_sales_fact()]).tables());
}

#[test]
fn a_stored_procedure_gives_a_disabled_table_with_its_mapping() {
    let tasks = [
        sql("Empty", "DELETE FROM stage.City"),
        Flow::rows("EXEC etl.GetCities ?, ? WITH RESULT SETS ((id int))", "id")
            .insert("Source.out", "stage.City", "id>CityId")
            .task("Extract"),
        sql("Migrate", "EXEC etl.MigrateCities 'hunter2'"),
    ];
    insta::assert_snapshot!(Project::of(&[&tasks]).tables());
}

#[test]
fn an_incomplete_query_is_disabled_and_so_is_each_table_that_reads_it() {
    let read_rows = |from: &str| Flow::rows(from, "id");
    let look_up =
        |sql: &str| read_rows("items").add_lookup("Find", "Source.out", ("Dwh", sql), "id=id", &["extra"], false);
    let cases = [
        (read_rows("SELECT id FROM items WHERE changed > ?"), "Source.out", "has parameters"),
        (look_up("SELECT * FROM T0"), "Find.out", "dbo.T0, which is disabled"),
        (look_up("SELECT * FROM DimDate"), "Find.out", "dbo.DimDate, which none of these packages loads"),
        (read_rows("SELECT id FROM items WHERE due < GETDATE()"), "Source.out", "time of the load"),
        (read_rows("SELECT id FROM Crm.dbo.items"), "Source.out", "the database Crm"),
        (read_rows("SELECT id FROM OPENROWSET('a', 'pwd=hunter2', 'b') r"), "Source.out", "OPENROWSET"),
        (read_rows("items").add("Run", "Microsoft.Pivot", "Source.out", &[]), "Run.out", "of the kind Pivot"),
        (read_rows("items").route("Source.out", &[("New", "#{id} > @[User::Last]")]), "Route.New", "User::Last"),
    ];
    let (mut tasks, mut expected_reasons) = (Vec::new(), Vec::new());
    for (index, (flow, output, reason)) in cases.into_iter().enumerate() {
        tasks.push(flow.insert(output, &format!("T{index}"), "id").task(&format!("Load {index}")));
        expected_reasons.push(reason);
    }
    let import = Project::of(&[&tasks]).import().unwrap();
    assert_eq!(import.counts.missing, expected_reasons.len());
    for (table, reason) in import.tables.iter().zip(expected_reasons) {
        assert!(table.missing.concat().contains(reason), "{reason}: {:?}", table.missing);
    }
    assert!(!import.text.contains("hunter2") && !import.text.contains("\n[[table]]"), "{}", import.text);
}

#[test]
fn sql_that_changes_a_translated_table_marks_it_for_review() {
    let insert = "TRUNCATE TABLE Total; INSERT INTO Total (id, amount) SELECT id, COUNT(*) FROM Unit GROUP BY id";
    let copy = Flow::rows("SELECT id FROM units WHERE id > 0", "id").insert("Source.out", "Unit", "id").task("Copy");
    let tasks = [sql("Empty", "DELETE Unit"), copy, sql("Patch", "UPDATE dbo.[Unit] SET id = -id"), sql("Sum", insert)];
    let import = Project::of(&[&tasks]).import().unwrap();
    let statuses: Vec<_> = import.tables.iter().map(|table| table.get_status()).collect();
    assert_eq!(statuses, [TableStatus::Review, TableStatus::Translated], "{}", import.text);
    assert!(import.tables[0].review[0].contains("`Patch`"), "{}", import.text);
}

#[test]
fn a_merge_from_a_staged_query_reads_the_staging_table() {
    let stage =
        Flow::rows("SELECT id, a + b AS total FROM items", "id total").insert("Source.out", "stage.Item", "id total");
    let merge = "MERGE dbo.Item AS t USING stage.Item AS s ON (t.ItemId = s.id)
        WHEN MATCHED THEN UPDATE SET t.Total = s.[total]
        WHEN NOT MATCHED THEN INSERT (ItemId, Total) VALUES (s.id, s.total)
        WHEN NOT MATCHED BY SOURCE THEN DELETE;";
    let tasks = [sql("Empty", "TRUNCATE TABLE stage.Item"), stage.task("Stage"), sql("Merge", merge)];
    insta::assert_snapshot!(Project::of(&[&tasks]).tables());
}
