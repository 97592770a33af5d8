//! T-SQL: what it answers, and what it refuses.

use crate::driver::{Driver, check};
use crate::shop;

const ORDERS: &str = "CREATE TABLE customers (id int IDENTITY(10, 5) PRIMARY KEY, name nvarchar(5) NOT NULL UNIQUE);
    CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers, qty int CHECK (qty > 0),
        price decimal(6,2) DEFAULT 1.5 NOT NULL, total AS qty * price, rv rowversion);
    INSERT customers (name) VALUES (N'Ann'), (N'Bob'), (N'Cy');
    INSERT orders (id, customer, qty, price) VALUES (1, 10, 2, 9.99), (2, 10, 1, 100), (3, 15, 3, DEFAULT)";

#[track_caller]
fn on_orders(cases: &[(&str, &str)]) {
    match shop(ORDERS).map(|server| (Driver::connect(&server), server)) {
        Ok((Ok(mut driver), _server)) => check(&mut driver, cases),
        Ok((Err(error), _)) => panic!("{error}"),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn queries() {
    on_orders(&[
        (
            "SELECT TOP (2) id, total FROM orders WITH (NOLOCK) ORDER BY total DESC OPTION (RECOMPILE)",
            "2,100.00; 1,19.98",
        ),
        (
            "SELECT c.name, COUNT_BIG(o.id), SUM(o.total) FROM customers AS c LEFT JOIN orders o ON o.customer = c.id
             GROUP BY c.name HAVING COUNT(*) < 3 ORDER BY 1",
            "Ann,2,119.98; Bob,1,4.50; Cy,0,NULL",
        ),
        ("SELECT id FROM orders WHERE id = 1 UNION ALL SELECT 2.5 ORDER BY id", "1.0; 2.5"),
        ("SELECT id FROM orders o WHERE EXISTS (SELECT o.qty, NULL EXCEPT SELECT o.id, NULL) ORDER BY id", "1; 2"),
        (
            "SELECT (SELECT MAX(price) FROM orders WHERE customer = c.id) FROM customers c ORDER BY id",
            "100.00; 1.50; NULL",
        ),
        (
            "SELECT ROW_NUMBER() OVER (PARTITION BY customer ORDER BY id DESC), LAG(qty, 1, 0) OVER (ORDER BY id),
                    LEAD(price) OVER (ORDER BY id), SUM(price) OVER (ORDER BY id ROWS 1 PRECEDING),
                    MAX(price) OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
             FROM orders ORDER BY id",
            "2,0,100.00,9.99,NULL; 1,2,1.50,109.99,9.99; 1,1,NULL,101.50,100.00",
        ),
        (
            "SELECT v.b FROM (VALUES (1, 'x'), (2, N'y')) AS v (a, b) WHERE a IN (SELECT qty - 1 FROM orders WHERE id = 3)",
            "y",
        ),
        ("SELECT id FROM orders ORDER BY id OFFSET 1 ROWS FETCH NEXT 1 ROWS ONLY", "2"),
        ("SELECT name FROM customers WHERE name LIKE '[a-b]_[^n]%' AND id BETWEEN 1 AND 99", "Bob"),
        ("SELECT [a]]b] FROM (SELECT 1 AS [a]]b]) AS [x y]", "1"),
        ("SELECT (SELECT id FROM orders)", "error 512"),
        ("SELECT id FROM orders, customers", "error 209"),
        ("SELECT * FROM (SELECT id FROM orders ORDER BY id) AS o", "error 1033"),
        ("SELECT * FROM (SELECT 1) AS o", "error 8155"),
        ("SELECT 1 FROM orders WHERE qty", "error 4145"),
        ("SELECT qty > 1 FROM orders", "error 102"),
        ("SELECT MAX(CAST(qty AS bit)) FROM orders", "error 8117"),
    ]);
}

#[test]
fn expressions() {
    on_orders(&[
        (
            "SELECT 7 / 2, 7 / 2.0, -7 % 3, 1.10 * 1.10, ROUND(2.345, 2), ABS(-2), FLOOR(-1.5), 6 & 3",
            "3,3.500000,-1,1.2100,2.350,2,-2,2",
        ),
        ("SELECT 2147483647 + 1", "error 8115"),
        (
            "SELECT CASE WHEN 1 = 0 THEN 1 / 0 ELSE 5 END, COALESCE(NULL, 2), IIF(1 < 2, 'a', 'b'), NULLIF(1, 1)",
            "5,2,a,NULL",
        ),
        (
            "SELECT CAST(N'a ' AS varbinary(max)), CONVERT(varchar(9), 0x0A, 1), CAST(258 AS binary(3)), CAST(0x0102 AS int)",
            "0x61002000,0x0A,0x000102,258",
        ),
        (
            "SELECT SUBSTRING('hello', 0, 3), SUBSTRING(0x010203, 2, 1), DATALENGTH(N'a '), LEN('a '), 'a' + N'b', 'ж'",
            "he,0x02,4,1,ab,?",
        ),
        (
            "SELECT REPLACE('aAb', 'a', 'x'), RIGHT('abc', 2), CHARINDEX('B', 'abc'), CONCAT('a', NULL, 1), QUOTENAME('a]')",
            "xxb,bc,2,a1,[a]]]",
        ),
        ("SELECT CONVERT(varchar(30), DATEADD(month, 1, '2024-01-31 10:00:00.002'), 121)", "2024-02-29 10:00:00.003"),
        ("SELECT DATEDIFF(day, '2024-01-01 23:59', '2024-01-02'), DATEPART(hour, '2024-01-01 23:59')", "1,23"),
        (
            "SELECT CAST(SWITCHOFFSET(CAST('2024-01-01 03:00 +03:00' AS datetimeoffset(0)), 0) AS varchar(40))",
            "2024-01-01 00:00:00 +00:00",
        ),
        ("SELECT DATEDIFF(second, SYSUTCDATETIME(), SYSDATETIMEOFFSET()) / 5", "0"),
        ("SELECT CAST('x' AS int)", "error 245"),
        (
            "SELECT TRY_CAST('x' AS int), SERVERPROPERTY('EngineEdition'), CAST(SERVERPROPERTY('ProductVersion') AS char(2))",
            "NULL,3,11",
        ),
    ]);
}

#[test]
fn collations() {
    on_orders(&[
        ("INSERT customers (name) VALUES (N'ann ')", "error 2627"),
        ("SELECT id FROM customers WHERE name = 'ANN  '", "10"),
        ("SELECT id FROM customers WHERE name COLLATE Latin1_General_BIN2 IN ('ANN', 'Bob ')", "15"),
        (
            "SELECT COUNT(DISTINCT v), COUNT(DISTINCT v COLLATE Latin1_General_CI_AI) FROM (VALUES (N'e'), (N'E'), (N'é')) t (v)",
            "2,1",
        ),
        (
            "SELECT IIF(CAST('FF000000-0000-0000-0000-000000000000' AS uniqueidentifier) < '00000000-0000-0000-0000-000000000001', 1, 0)",
            "1",
        ),
        ("CREATE DATABASE dwh COLLATE Cyrillic_General_CS_AS", ""),
        (
            "USE dwh; CREATE TABLE d (k varchar(5)); CREATE TABLE #s (k varchar(5), own varchar(5) COLLATE DATABASE_DEFAULT)",
            "",
        ),
        ("SELECT 1 FROM d JOIN #s s ON s.k = d.k", "error 468"),
        ("INSERT d VALUES ('ж'); INSERT #s VALUES ('ж', 'ж'); SELECT s.k, d.k FROM d JOIN #s s ON s.own = d.k", "?,ж"),
        ("SELECT COUNT(*) FROM shop.dbo.orders", "3"),
    ]);
}

#[test]
fn changes_and_constraints() {
    on_orders(&[
        (
            "UPDATE t SET qty = s.n FROM orders AS t JOIN (SELECT 1 AS id, 5 AS n) AS s ON s.id = t.id; SELECT @@ROWCOUNT",
            "1",
        ),
        ("SELECT total, rv FROM orders WHERE id = 1", "49.95,0x00000000000007D4"),
        ("UPDATE orders SET id = id + 1; SELECT MIN(id) FROM orders", "2"),
        ("UPDATE orders SET price = 1.005 OUTPUT deleted.price, inserted.price WHERE id = 2", "9.99,1.01"),
        ("UPDATE orders SET price = 10000", "error 8115"),
        ("UPDATE orders SET price = NULL", "error 515"),
        ("UPDATE orders SET qty = 0", "error 547"),
        ("UPDATE orders SET customer = 99", "error 547"),
        ("DELETE customers", "error 547"),
        ("INSERT customers (name) VALUES (N'Longer')", "error 8152"),
        ("INSERT customers (id, name) VALUES (1, N'Di')", "error 544"),
        (
            "SET IDENTITY_INSERT customers ON; INSERT customers (id, name) VALUES (50, N'Di'); SET IDENTITY_INSERT customers OFF",
            "",
        ),
        ("INSERT customers (name) SELECT name + N'2' FROM customers WHERE id < 20 ORDER BY name DESC", ""),
        ("SELECT id, name FROM customers WHERE id > 50 ORDER BY id", "55,Bob2; 60,Ann2"),
        (
            "DELETE t FROM orders AS t JOIN customers AS c ON c.id = t.customer WHERE c.name = 'ann'; SELECT id FROM orders",
            "4",
        ),
        ("CREATE TABLE n (a int UNIQUE); INSERT n VALUES (NULL), (NULL)", "error 2627"),
        (
            "CREATE TABLE f (a int, live bit); CREATE UNIQUE INDEX i ON f (a) WHERE live = 1; INSERT f VALUES (1, 0), (1, 1)",
            "",
        ),
        ("UPDATE f SET live = 1", "error 2601"),
    ]);
}

#[test]
fn definitions_and_the_catalog() {
    let columns = "SELECT c.name, t.name, c.max_length, c.is_nullable FROM sys.columns c
        JOIN sys.types t ON t.user_type_id = c.user_type_id WHERE object_id = OBJECT_ID(N'[mart].[dim]') ORDER BY column_id";
    let key = "SELECT COL_NAME(i.object_id, c.column_id) FROM sys.indexes i JOIN sys.index_columns c
        ON c.object_id = i.object_id AND c.index_id = i.index_id WHERE i.is_primary_key = 1 AND OBJECT_NAME(i.object_id) = 'dim'";
    on_orders(&[
        ("SELECT 1; CREATE SCHEMA mart", "error 111"),
        ("IF SCHEMA_ID('mart') IS NULL EXEC('CREATE SCHEMA mart')", ""),
        ("IF OBJECT_ID('mart.c', 'U') IS NULL SELECT * INTO mart.c FROM customers ELSE SELECT 'there'", ""),
        ("EXEC sp_rename 'mart.c', 'dim'; EXEC sp_rename 'mart.dim.name', 'label', 'COLUMN'", ""),
        (
            "ALTER TABLE mart.dim ADD flag bit NOT NULL DEFAULT 0, note text; ALTER TABLE mart.dim ADD CONSTRAINT pk PRIMARY KEY (id)",
            "",
        ),
        ("ALTER TABLE mart.dim ALTER COLUMN label nvarchar(2)", "error 8152"),
        ("ALTER TABLE mart.dim ALTER COLUMN label nvarchar(max); ALTER TABLE mart.dim DROP COLUMN note", ""),
        ("ALTER TABLE mart.dim DROP COLUMN id", "error 5074"),
        ("CREATE INDEX i ON mart.dim (label)", "error 1919"),
        (columns, "id,int,4,0; label,nvarchar,-1,1; flag,bit,1,0"),
        (key, "id"),
        ("CREATE VIEW mart.v (n) AS SELECT COUNT(*) FROM mart.dim", ""),
        (
            "BEGIN TRAN TRUNCATE TABLE mart.dim SELECT n FROM mart.v DROP TABLE mart.dim ROLLBACK SELECT n FROM mart.v",
            "0; 3",
        ),
        ("SELECT SCHEMA_NAME(schema_id), name FROM sys.views", "mart,v"),
        ("SELECT OBJECT_NAME(referenced_object_id) FROM sys.foreign_keys", "customers"),
        ("SELECT SUM(rows) FROM sys.partitions WHERE object_id = OBJECT_ID('orders')", "3"),
        ("EXEC sp_executesql N'CREATE TABLE #t (a int)'; SELECT OBJECT_ID('tempdb..#t')", "NULL"),
    ]);
}

#[test]
fn nothing_newer_than_2012_is_understood() {
    on_orders(&[
        ("DROP TABLE IF EXISTS orders", "error 102"),
        ("CREATE OR ALTER VIEW v AS SELECT 1 AS a", "error 102"),
        ("SELECT GETDATE() AT TIME ZONE 'UTC'", "error 102"),
        ("SELECT 1 WHERE 1 IS DISTINCT FROM 2", "error 102"),
        ("SELECT STRING_AGG(name, ',') FROM customers", "error 195"),
        ("SELECT TRIM(' a')", "error 195"),
        ("SELECT * FROM STRING_SPLIT('a', ',')", "error 208"),
        ("SELECT HASHBYTES('MD5', REPLICATE(CAST('a' AS varchar(max)), 8001))", "error 8152"),
        ("SELECT temporal_type FROM sys.tables", "error 207"),
        ("SELECT id FROM orders LIMIT 1", "error 102"),
    ]);
}

#[test]
fn a_failed_statement_leaves_the_rest_to_commit_unless_xact_abort_is_on() {
    on_orders(&[
        ("SET XACT_ABORT ON; BEGIN TRAN; DELETE orders; INSERT customers (name) VALUES ('Ann'); COMMIT", "error 2627"),
        ("SELECT @@TRANCOUNT, COUNT(*) FROM orders", "0,3"),
        (
            "BEGIN TRY BEGIN TRAN; SELECT @@TRANCOUNT / 0 END TRY BEGIN CATCH SELECT ERROR_NUMBER(), XACT_STATE(); ROLLBACK END CATCH",
            "8134,-1",
        ),
        ("BEGIN TRAN; SAVE TRAN s; DELETE orders; ROLLBACK TRAN s; COMMIT; SELECT COUNT(*) FROM orders", "3"),
        ("SET XACT_ABORT OFF; BEGIN TRAN; DELETE orders; INSERT customers (name) VALUES ('Ann'); COMMIT", "error 2627"),
        ("SELECT @@TRANCOUNT, COUNT(*) FROM orders", "0,0"),
        ("THROW 50001, 'stop', 1; SELECT 1", "error 50001"),
    ]);
}

#[test]
fn sessions_see_and_wait_for_each_other() {
    let server = shop(ORDERS).unwrap();
    let (mut a, mut b) = (Driver::connect(&server).unwrap(), Driver::connect(&server).unwrap());
    let count = "SELECT COUNT(*) FROM orders";
    check(&mut a, &[("SET TRANSACTION ISOLATION LEVEL SNAPSHOT", ""), (count, "error 3952")]);
    check(&mut b, &[("ALTER DATABASE shop SET ALLOW_SNAPSHOT_ISOLATION ON", "")]);
    check(&mut a, &[("BEGIN TRAN", "")]);
    check(&mut b, &[("DELETE orders WHERE id = 1", "")]);
    check(&mut a, &[(count, "2")]);
    check(&mut b, &[("DELETE orders WHERE id = 2", "")]);
    check(&mut a, &[(count, "2")]);
    check(&mut b, &[("ALTER TABLE orders ADD note int", "")]);
    check(
        &mut a,
        &[(count, "error 3961"), ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN TRAN; DELETE orders", "")],
    );
    check(&mut b, &[(count, "1"), ("SET LOCK_TIMEOUT 20; DELETE orders", "error 1222")]);

    let lock = "DECLARE @r int; EXEC @r = sp_getapplock @Resource = N'x', @LockMode = 'Exclusive', @LockOwner = 'Session', @LockTimeout = 0; SELECT @r";
    check(&mut a, &[(lock, "0")]);
    check(&mut b, &[(lock, "-1")]);
    drop(a);
    check(&mut b, &[("SET LOCK_TIMEOUT -1; DELETE orders; SELECT @@ROWCOUNT", "1"), (lock, "0")]);
}
