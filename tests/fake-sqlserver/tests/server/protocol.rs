//! Logins, types on the wire, bulk load, cancelling, and injected faults.

use std::time::{Duration, Instant};

use fake_sqlserver::{Edition, Fault, Options, When};
use mssql_tds::connection::tds_client::{ExecuteOptions, StatementResult};
use mssql_tds::core::EncryptionSetting;
use mssql_tds::datatypes::column_values::ColumnValues::{self, Int, Null};
use mssql_tds::datatypes::sql_string::SqlString;
use mssql_tds::datatypes::sqltypes::SqlType;
use mssql_tds::message::parameters::rpc_parameters::{RpcParameter, StatusFlags};
use mssql_tds::message::transaction_management::TransactionIsolationLevel;

use crate::driver::{Driver, check, describe};
use crate::{shop, shop_with};

const NUMBERS: &str = "CREATE TABLE t (id int PRIMARY KEY);
    WITH n AS (SELECT 1 AS i UNION ALL SELECT i + 1 FROM n WHERE i < 5000) INSERT t SELECT i FROM n OPTION (MAXRECURSION 0)";

fn outcome(driver: mssql_tds::core::TdsResult<Driver>) -> String {
    driver.map_or_else(|error| describe(&error), |mut driver| driver.ask("SELECT DB_NAME()"))
}

#[test]
fn logins_are_checked_and_encrypted_as_asked() {
    let server = shop("").unwrap();
    let with = |adjust: &dyn Fn(&mut mssql_tds::connection::client_context::ClientContext)| {
        outcome(Driver::connect_with(&server, adjust))
    };
    assert_eq!(with(&|_| {}), "shop");
    assert_eq!(with(&|it| it.encryption_options.mode = EncryptionSetting::PreferOff), "shop");
    assert_eq!(with(&|it| it.password = "wrong".into()), "error 18456");
    assert_eq!(with(&|it| it.database = "absent".into()), "error 4060");
    assert_eq!(with(&|it| it.encryption_options.trust_server_certificate = false), "broken");
    let pinned = with(&|it| {
        it.encryption_options.trust_server_certificate = false;
        it.encryption_options.server_certificate = Some(server.certificate_path());
    });
    assert_eq!(pinned, "shop");

    let plain = shop_with(Options { tls: false, ..Options::default() }, "").unwrap();
    assert_eq!(outcome(Driver::connect(&plain)), "broken");
    assert_eq!(
        outcome(Driver::connect_with(&plain, |it| it.encryption_options.mode = EncryptionSetting::PreferOff)),
        "shop"
    );
}

#[test]
fn azure_redirects_fails_for_a_while_and_has_no_msdb() {
    let azure = || shop_with(Options { edition: Edition::Azure, ..Options::default() }, "").unwrap();
    let (gateway, node) = (azure(), azure());
    node.execute("shop", "CREATE TABLE only_here (id int)").unwrap();
    gateway.inject(When::login("shop"), Fault::error(40613, "Database is not currently available."));
    gateway.inject(When::login("shop").skip(1), Fault::Redirect(node.port()));
    assert_eq!(outcome(Driver::connect(&gateway)), "error 40613");
    let cases = [("SELECT COUNT(*) FROM only_here", "0"), ("SELECT * FROM msdb.dbo.cdc_jobs", "error 40515")];
    check(&mut Driver::connect(&gateway).unwrap(), &cases);
}

#[test]
fn the_extremes_of_each_type_survive_reading_and_bulk_loading() {
    let long = "ж".repeat(9000);
    let cases = [
        ("bit", "0", "1"),
        ("tinyint", "0", "255"),
        ("smallint", "-32768", "32767"),
        ("int", "-2147483648", "2147483647"),
        ("bigint", "-9223372036854775808", "9223372036854775807"),
        ("decimal(38,10)", "-9999999999999999999999999999.9999999999", "0.0000000001"),
        ("numeric(5,2)", "-999.99", "0.00"),
        ("money", "-922337203685477.5808", "922337203685477.5807"),
        ("smallmoney", "-214748.3648", "214748.3647"),
        ("real", "-1.5", "16777216"),
        ("float", "-0.1", "0.30000000000000004"),
        ("date", "0001-01-01", "9999-12-31"),
        ("time(7)", "00:00:00.0000000", "23:59:59.9999999"),
        ("smalldatetime", "1900-01-01 00:00:00.000", "2079-06-06 23:59:00.000"),
        ("datetime", "1753-01-01 00:00:00.003", "9999-12-31 23:59:59.997"),
        ("datetime2(7)", "0001-01-01 00:00:00.0000000", "9999-12-31 23:59:59.9999999"),
        ("datetime2(3)", "1969-12-31 23:59:59.999", "2024-02-29 12:00:00.001"),
        ("datetimeoffset(7)", "0001-01-01 00:00:00.0000000 -14:00", "9999-12-31 23:59:59.9999999 +14:00"),
        ("uniqueidentifier", "00000000-0000-0000-0000-000000000000", "01234567-89AB-CDEF-0123-456789ABCDEF"),
        ("char(3)", "   ", "é  "),
        ("varchar(5) COLLATE Cyrillic_General_CI_AS", "", "жук"),
        ("nchar(2)", "ж ", "😀"),
        ("nvarchar(10)", "", "a😀 "),
        ("varchar(max)", "", "é"),
        ("nvarchar(max)", "", &long),
        ("text", "a", "é"),
        ("ntext", "a", &long),
        ("xml", "<a/>", "<b>ж</b>"),
        ("binary(2)", "0x0000", "0xFF00"),
        ("varbinary(max)", "0x", "0x00FF"),
        ("image", "0x00", "0xFF"),
        ("sql_variant", "a", "ж"),
    ];
    let server = shop("").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    for (ty, low, high) in cases {
        let literal = |value: &str| if value.starts_with("0x") { value.into() } else { format!("N'{value}'") };
        let create = format!("CREATE TABLE a (id int NOT NULL, v {ty}); SELECT * INTO b FROM a");
        let fill = format!("INSERT a VALUES (1, {}), (2, {}), (3, NULL)", literal(low), literal(high));
        server.execute("shop", &format!("{create}; {fill}")).unwrap();
        let rows = driver.rows("SELECT * FROM a").unwrap_or_else(|error| panic!("{ty}: {error}"));
        driver.bulk("dbo.b", rows, true).unwrap_or_else(|error| panic!("{ty}: {error}"));
        let copied = server.query("shop", "SELECT v FROM b ORDER BY id; DROP TABLE a, b").unwrap();
        assert_eq!(copied, [[low], [high], ["NULL"]], "{ty}");
    }
}

#[test]
fn the_driver_reads_the_values_that_were_meant() {
    let server = shop("").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let sql = "SELECT CAST('1900-01-02 00:00:01.003' AS datetime), CAST('0001-01-03' AS date), CAST(-1.5 AS money)";
    let rows = driver.rows(sql).unwrap();
    let [ColumnValues::DateTime(time), ColumnValues::Date(date), ColumnValues::Money(money)] = &rows[0][..] else {
        panic!("{rows:?}")
    };
    assert_eq!((time.days, time.time, date.get_days()), (1, 301, 2));
    assert_eq!((money.msb_part, money.lsb_part), (-1, -15_000));
    let guid = "01234567-89ab-cdef-0123-456789abcdef";
    check(
        &mut driver,
        &[(
            &format!("SELECT CAST('{guid}' AS uniqueidentifier), -12.50, CAST(1 AS bigint)"),
            &format!("{guid},-12.50,1"),
        )],
    );
}

#[test]
fn bulk_load_converts_nothing_and_fills_defaults() {
    let server = shop("").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    driver.rows("BEGIN TRAN; CREATE TABLE #s (id int NOT NULL, amount decimal(10,4), n int DEFAULT 7)").unwrap();
    let amount = driver.rows("SELECT CAST(12.5 AS decimal(10,2))").unwrap().remove(0).remove(0);
    driver.bulk("#s", vec![vec![Int(1), amount, Null]], false).unwrap();
    driver.bulk("#s", vec![vec![Int(2), Null, Null]], true).unwrap();
    check(
        &mut driver,
        &[("SELECT * FROM #s ORDER BY id", "1,0.1250,7; 2,NULL,NULL"), ("ROLLBACK; SELECT * FROM #s", "error 208")],
    );
}

#[test]
fn parameters_counts_and_driver_transactions() {
    let server = shop("CREATE TABLE t (id int, name nvarchar(9))").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let Driver { runtime, client } = &mut driver;
    runtime.block_on(async {
        client.begin_transaction(TransactionIsolationLevel::ReadCommitted, None).await.unwrap();
        let parameter = |name: &str, value| RpcParameter::new(Some(name.into()), StatusFlags::NONE, value);
        let name = SqlType::NVarchar(Some(SqlString::from_utf8_string("ж".into())), 9);
        let parameters = vec![parameter("@id", SqlType::Int(Some(7))), parameter("@name", name)];
        client.execute_sp_executesql("INSERT t VALUES (@id, @name), (8, NULL)".into(), parameters, ()).await.unwrap();
        client.close_query().await.unwrap();
        assert!(client.has_active_transaction());
        client.commit_transaction(None, None).await.unwrap();

        let first = client.execute("UPDATE t SET id = id + 1; DELETE t WHERE id = 9".into(), ()).await.unwrap();
        assert!(matches!(first, StatementResult::NoRows { rows_affected: Some(2) }));
        assert!(matches!(client.advance().await.unwrap(), StatementResult::NoRows { rows_affected: Some(1) }));
        client.close_query().await.unwrap();
    });
    assert_eq!(server.query("shop", "SELECT * FROM t").unwrap(), [["8", "ж"]]);
    assert!(server.take_requests().contains(&"INSERT t VALUES (@id, @name), (8, NULL)".to_string()));
}

#[test]
fn a_timeout_cancels_a_wait_and_leaves_the_connection_usable() {
    let server = shop("CREATE TABLE t (id int)").unwrap();
    let (mut driver, mut other) = (Driver::connect(&server).unwrap(), server.connect("shop").unwrap());
    other.execute("BEGIN TRAN; INSERT t VALUES (1)").unwrap();
    let (started, options) = (Instant::now(), ExecuteOptions::new().timeout_secs(1));
    assert!(driver.runtime.block_on(driver.client.execute("INSERT t VALUES (2)".into(), options)).is_err());
    assert!(started.elapsed() < Duration::from_secs(4));
    other.execute("COMMIT").unwrap();
    check(&mut driver, &[("SELECT id FROM t", "1")]);
}

#[test]
fn connections_drop_where_they_are_told_to() {
    let server = shop(NUMBERS).unwrap();
    let (connect, count) =
        (|| Driver::connect(&server).unwrap(), || server.query("shop", "SELECT COUNT(*) FROM t").unwrap());
    server.inject(When::after_rows(4000, "FROM [t]"), Fault::Disconnect);
    assert_eq!(connect().ask("SELECT id FROM t"), "broken");

    server.inject(When::after_rows(1, "BULK ROWS t"), Fault::Disconnect);
    assert!(connect().bulk("t", vec![vec![Int(0)], vec![Int(-1)]], true).is_err());
    assert_eq!(count(), [["5000"]]);

    server.inject(When::after("COMMIT"), Fault::Disconnect);
    assert_eq!(connect().ask("BEGIN TRAN; DELETE t WHERE id > 1; COMMIT"), "broken");
    assert_eq!(count(), [["1"]]);
    assert_eq!(server.clear_faults(), 0);
}

#[test]
fn injected_errors_end_what_their_numbers_end() {
    let server = shop(NUMBERS).unwrap();
    server.inject(When::after_rows(10, "select id"), Fault::error(823, "I/O error"));
    server.inject(When::before("delete%id = 2"), Fault::error(1205, "deadlock"));
    server.inject(When::before("sp_getapplock"), Fault::ReturnCode(-3));
    server.inject(When::before("count_big"), Fault::run(|server| server.execute("shop", "DELETE t").unwrap()));
    let cases = [
        ("SELECT id FROM t", "error 823"),
        ("BEGIN TRAN; DELETE t WHERE id = 1; DELETE t WHERE id = 2; DELETE t", "error 1205"),
        ("SELECT @@TRANCOUNT, COUNT(*) FROM t", "0,5000"),
        ("DECLARE @r int; EXEC @r = sp_getapplock 'a', 'Exclusive', 'Session'; SELECT @r", "-3"),
        ("SELECT COUNT_BIG(*) FROM t", "0"),
    ];
    check(&mut Driver::connect(&server).unwrap(), &cases);
}

#[test]
fn rows_without_an_order_are_shuffled() {
    let server = shop(NUMBERS).unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    assert_ne!(driver.ask("SELECT id FROM t WHERE id < 50"), driver.ask("SELECT id FROM t WHERE id < 50 ORDER BY id"));
}

#[test]
fn permissions_are_denied_singly() {
    let server = shop("CREATE TABLE t (id int); CREATE TABLE u (id int)").unwrap();
    server.add_login("etl", fake_sqlserver::PASSWORD);
    server.deny("etl", "SELECT", "dbo.t");
    server.deny("etl", "sysadmin", "");
    server.deny("etl", "VIEW DATABASE STATE", "shop");
    let cases = [
        ("SELECT * FROM t", "error 229"),
        ("INSERT t VALUES (1); SELECT COUNT(*) FROM u", "0"),
        (
            "SELECT HAS_PERMS_BY_NAME('[dbo].[t]', 'OBJECT', 'SELECT'), HAS_PERMS_BY_NAME('u', 'OBJECT', 'SELECT')",
            "0,1",
        ),
        ("SELECT IS_SRVROLEMEMBER('sysadmin'), IS_MEMBER('db_owner')", "0,1"),
        ("EXEC sys.sp_cdc_enable_db", "error 22902"),
        ("SELECT * FROM sys.dm_cdc_errors", "error 297"),
    ];
    check(&mut Driver::connect_with(&server, |it| it.user_name = "etl".into()).unwrap(), &cases);
}
