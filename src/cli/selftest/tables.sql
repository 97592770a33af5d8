CREATE TABLE customers (
    customer_id int PRIMARY KEY, name nvarchar(50) NOT NULL, segment varchar(10) NULL, phone varchar(20) NULL);
CREATE TABLE orders (
    order_id bigint PRIMARY KEY, customer_id int NOT NULL, quantity smallint NOT NULL, price money NOT NULL,
    total AS quantity * price, ordered_at datetime NOT NULL);
CREATE TABLE documents (
    document_id uniqueidentifier PRIMARY KEY, title nvarchar(50) NULL, body nvarchar(max) NULL,
    attachment varbinary(max) NULL, details xml NULL, created_at datetimeoffset(7) NULL);
CREATE TABLE rates (
    rate_id int PRIMARY KEY, rate decimal(38, 10) NULL, valid_on date NULL, starts_at time(7) NULL,
    row_version rowversion);

INSERT INTO customers VALUES (1, N'Åse', 'retail', '555-0101'), (2, N'日本商事', 'trade', NULL), (3, N'O''Neil', NULL, NULL);
-- Enough rows for a bulk load, and for a transaction that exceeds a page of changes.
WITH digits (n) AS (SELECT n FROM (VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)) AS v (n))
INSERT INTO orders (order_id, customer_id, quantity, price, ordered_at)
SELECT a.n + 10 * b.n + 100 * c.n + 1000 * d.n, 1 + a.n % 2, 1 + b.n, 12.5 + c.n, '2024-02-29T12:00:00.007'
FROM digits a, digits b, digits c, digits d WHERE d.n = 0 OR d.n = 1 AND c.n = 0;
INSERT INTO documents VALUES
    ('00112233-4455-6677-8899-aabbccddeeff', N'long', REPLICATE(CAST(N'é' AS nvarchar(max)), 50000), 0x00FF,
     N'<a b="1">é</a>', '2024-01-01T00:00:00.0000001+00:00'),
    ('ffeeddcc-bbaa-9988-7766-554433221100', N'empty', N'', 0x, NULL, NULL);
INSERT INTO rates (rate_id, rate, valid_on, starts_at) VALUES
    (1, -1234567890123456789012345678.0123456789, '0001-01-01', '23:59:59.9999999'), (2, NULL, '9999-12-31', NULL);
