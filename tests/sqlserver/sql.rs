//! The T-SQL that is sent, for review. A snapshot shows that the text changed, not that it is right.

use fake_sqlserver::Options;
use nightload_connectors::sqlserver::client::SqlServerDialect;
use nightload_core::model::{CaptureMethod, Column, TableName, Type, Value};
use nightload_core::sql::{Dialect, Expr, IndexKind, JoinHint, RowMatch, Select, Statement, TableAlias, TableKind};

use crate::capture::{Reader, create_fake_database_with};

#[test]
fn statements() {
    let (table, stage) = (TableName::new("dw", "order]lines"), TableName::new_temporary("stage"));
    let column = |name, ty, indexed| SqlServerDialect.map_column(&Column::new(name, ty), indexed);
    let id = Column { identity: true, nullable: false, ..column("id", Type::Int64, true) };
    let columns = vec![id, column("code", Type::TEXT, true), column("at", Type::INSTANT, false)];
    let flag = column("flag", Type::Bool, false);
    let flag = Column { default: Some(SqlServerDialect.render_literal(Value::Bool(false), &flag).unwrap()), ..flag };
    let from = Some(RowMatch {
        relation: stage.clone().into(),
        on: vec![(T.named("id"), S.named("id"))],
        joins: JoinHint::Seek,
    });
    let filter = T.named("code").is_distinct_from(S.named("code"), &columns[1]);
    let statements = [
        Statement::CreateSchema("d'w".into()),
        Statement::CreateTable {
            table: table.clone(),
            kind: TableKind::Target,
            columns: columns.clone(),
            key: Vec::new(),
        },
        Statement::CreateIndex {
            table: table.clone(),
            name: "pk".into(),
            parts: vec![Expr::unqualified_column("id")],
            kind: IndexKind::Primary,
        },
        Statement::CreateTemporaryTable {
            table: stage.clone(),
            columns: columns[1..].to_vec(),
            index: vec![Expr::unqualified_column("code")],
        },
        Statement::AddColumn { table: table.clone(), kind: TableKind::Target, column: flag },
        Statement::AlterColumn { table: table.clone(), column: columns[1].clone() },
        Statement::Insert {
            table: table.clone(),
            columns,
            query: Select::scan_unaliased(&stage)
                .add_columns([1.into(), Expr::unqualified_column("code"), Expr::unqualified_column("at")])
                .into(),
            joins: JoinHint::Scan,
        },
        Statement::Update {
            table: table.clone(),
            from: from.clone(),
            set: vec![("code".into(), S.named("code"))],
            filter,
        },
        Statement::Delete { table: table.clone(), from, filter: Expr::TRUE },
        Statement::Count { rows: Select::scan_unaliased(&stage), joins: JoinHint::Scan },
        Statement::Hook("PRINT 'done'".into()),
        Statement::RenameTable { table, kind: TableKind::Target, to: "lines".into(), new_kind: TableKind::Target },
        Statement::DropTable { table: stage, kind: TableKind::Temporary },
    ];
    insta::assert_snapshot!(
        statements.map(|statement| SqlServerDialect.render_statement(&statement).unwrap()).join("\n\n")
    );
}

#[test]
fn setting_up_and_reading() {
    let database = create_fake_database_with(
        Options::default(),
        "CREATE TABLE lines (id int PRIMARY KEY, qty int, note nvarchar(max), total AS qty * 2);
         CREATE TABLE regions (id int PRIMARY KEY, name varchar(9))",
    );
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["lines", "regions"]);
    reader.feeds[1].capture = CaptureMethod::Tracking;
    insta::assert_snapshot!(
        "setup",
        reader
            .source
            .require_capture_admin()
            .unwrap()
            .plan_setup(&reader.feeds)
            .unwrap()
            .replace(&database.name, "shop")
    );

    reader = reader.start_capture();
    database.execute("INSERT lines (id) VALUES (1); INSERT regions (id) VALUES (1)");
    database.fake_server().take_requests();
    assert_eq!(reader.read().len(), 2);
    let reads = database
        .fake_server()
        .take_requests()
        .into_iter()
        .filter(|sql| sql.contains("_CT]") || sql.contains("CHANGETABLE"));
    let mut text = reads.collect::<Vec<_>>().join("\n\n");
    while let Some(offset) = text.find("0x") {
        text.replace_range(offset..offset + 22, "<lsn>");
    }
    let id = database.query_rows("SELECT object_id FROM cdc.change_tables").remove(0);
    insta::assert_snapshot!("read", text.replace(&format!("IN ({id})"), "IN (<id>)"));
}

const T: TableAlias<'_> = TableAlias::TARGET;
const S: TableAlias<'_> = TableAlias::SOURCE;
