//! Binding, lowering and sorting, without a database.

use nightload_core::model::{ForeignKey, Table, TableName, name};

use super::{Operator, QueryPlan, ScanId, Target};
use crate::test_model::TestModel;

/// The join `r` is listed before the join that it reads.
const SALES: &str = "
[[table]]
source = 'orders'
join.r = { source = 'regions', on = 'c.region_id' }
join.c = { source = 'customers', on = 'customer_id', at = 'placed_at' }
where = 'amount > 0'
select = { id = 't.id', region = 'r.name' }
";

fn describe_node(query: &QueryPlan, node: super::NodeId) -> String {
    match query.get_operator(node) {
        Operator::Scan(scan) => query.get_scan(*scan).alias.clone(),
        Operator::Join(join) => {
            format!("Join({}, {})", describe_node(query, join.left), query.get_scan(join.right).alias)
        }
        Operator::Filter { input, .. } => format!("Filter({})", describe_node(query, *input)),
        Operator::Project { input, .. } => format!("Project({})", describe_node(query, *input)),
    }
}

fn list_field_names(target: &Target) -> Vec<&str> {
    target.fields.iter().map(|field| field.column.name.as_str()).collect()
}

fn list_source_names(targets: &[Target]) -> Vec<&str> {
    targets.iter().map(|target| target.source.name.as_str()).collect()
}

#[test]
fn renamed_and_excluded_columns_keep_the_direct_path() {
    let bound =
        TestModel::bind("[[table]]\nsource = 'orders'\nexclude = 'placed_at'\nrename.amount = 'total'").unwrap();
    let [target] = bound.model.targets.as_slice() else { panic!("expected no replica") };
    assert!(target.get_input().is_some());
    assert_eq!(list_field_names(target), ["id", "customer_id", "total"]);
}

#[test]
fn joins_are_lowered_in_dependency_order_below_filter_and_projection() {
    let bound = TestModel::bind(SALES).unwrap();
    let query = bound.model.targets[0].get_query().unwrap();
    assert_eq!(describe_node(query, query.get_root()), "Project(Filter(Join(Join(t, c), r)))");
    assert_eq!(describe_node(query, query.find_expression_input()), "Join(Join(t, c), r)");
    assert_eq!(query.derive_key(query.get_root()), ScanId::BASE);
}

#[test]
fn replicas_are_shared_and_have_only_the_columns_that_are_read() {
    let second_reader = "[[table]]\nsource = 'regions'\nselect = { id = 'id' }";
    let bound = TestModel::bind(&format!("{SALES}{second_reader}")).unwrap();
    let replicas = &bound.model.targets[2..];
    assert_eq!(list_source_names(replicas), ["orders", "customers", "regions"]);
    assert_eq!(list_field_names(&replicas[1]), ["id", "region_id"]);
    assert_eq!(replicas.iter().map(Target::is_dated_replica).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn logic_fingerprint_has_the_stored_encoding() {
    let bound = TestModel::bind(SALES).unwrap();
    let [_, orders, customers, regions] = &bound.model.list_target_names()[..] else { panic!("expected 3 replicas") };
    let scans = format!("t {orders} , c {customers} 0.customer_id, 0.placed_at, r {regions} 1.region_id");
    let expected = format!(r#"hard {scans} "t"."id", "r"."name", "t"."amount" > 0  None false None"#);
    assert_eq!(bound.build_metadata(&bound.model.targets[0]).logic_hash, name::build_short_hash(&expected));
}

#[test]
fn sorting_puts_replicas_first_and_renumbers_the_scans() {
    let TestModel { package, mut model } = TestModel::bind(SALES).unwrap();
    model.sort_targets(&package).unwrap();
    assert_eq!(list_source_names(&model.targets), ["orders", "customers", "regions", "orders"]);
    assert_eq!(model.targets[3].list_replicas().collect::<Vec<_>>(), [0, 1, 2]);
}

#[test]
fn sorting_follows_foreign_keys_and_breaks_their_cycles_in_file_order() {
    let tables = "[[table]]\nsource = 'orders'\n[[table]]\nsource = 'customers'\n[[table]]\nsource = 'regions'";
    for (foreign_keys, expected) in [
        (&[][..], ["orders", "customers", "regions"]),
        (&[(0, "customers")], ["customers", "orders", "regions"]),
        (&[(0, "customers"), (1, "orders")], ["regions", "orders", "customers"]),
    ] {
        let TestModel { package, mut model } = TestModel::bind(tables).unwrap();
        for (child_index, parent) in foreign_keys {
            let child = &mut model.targets[*child_index];
            let key = ForeignKey { columns: vec![], parent: TableName::new("dw", *parent), parent_columns: vec![] };
            child.existing = Some(Table { foreign_keys: vec![key], ..Table::new(child.name.clone()) });
        }
        model.sort_targets(&package).unwrap();
        assert_eq!(list_source_names(&model.targets), expected);
    }
}

#[test]
fn sorting_rejects_a_cycle_of_lookups() {
    let build_table = |source: &str, dimension: &str| {
        format!(
            "[[table]]\nsource = '{source}'\ndeletes = 'soft'\nsurrogate_key = 'sk'\n\
             lookup.other = {{ dimension = '{dimension}', on = 'id' }}\n"
        )
    };
    let tables = build_table("orders", "regions") + &build_table("regions", "orders");
    let TestModel { package, mut model } = TestModel::bind(&tables).unwrap();
    let error = model.sort_targets(&package).unwrap_err();
    assert!(error.cause.ends_with("the lookups of dw.orders, dw.regions form a cycle"), "{error}");
}

#[test]
fn invalid_settings_are_reported_with_their_line() {
    for (setting, expected) in [
        ("exclude = 'id'", "`id` is part of the key"),
        ("key = ['id', 'id']", "names a column twice"),
        ("capture = 'timestamp'", "needs a `cursor`"),
        ("columns.valid_to = 'until'", "`valid_to` has no meaning without `history`"),
        ("columns.row_hash = true", "no meaning in a table with a key"),
        ("rename.amount = 'ID'", "two columns named `ID`"),
        ("where = 'placed_at < now()'", "`now` cannot be kept up to date"),
        ("join.c = { source = 'customers', on = 'placed_at' }", "but the key of app.customers is"),
        ("join.c = { source = 'customers', on = 'c.id' }", "the joins `c` form a cycle"),
        ("lookup.c = { dimension = 'orders', on = 'id' }", "has no surrogate key"),
    ] {
        let error = TestModel::bind(&format!("[[table]]\nsource = 'orders'\n{setting}")).map(drop).unwrap_err();
        // A name collision is reported at `columns`, or at the table's own line if it has no such key.
        let line = if setting.starts_with("rename") { 4 } else { 6 };
        assert!(error.cause.starts_with(&format!("shop.toml:{line}: ")), "{setting}: {error}");
        assert!(error.cause.contains(expected), "{setting}: {error}");
    }
}
