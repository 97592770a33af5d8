-- A small order-entry database for SQLite, with made-up rows.
BEGIN;
CREATE TABLE regions (region_id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE customers (
    customer_id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    email TEXT NOT NULL,
    region_id INTEGER NOT NULL,
    segment TEXT NOT NULL
);
CREATE TABLE products (product_id INTEGER PRIMARY KEY, name TEXT NOT NULL, price DECIMAL(10, 2) NOT NULL);
CREATE TABLE orders (
    order_id INTEGER PRIMARY KEY,
    customer_id INTEGER NOT NULL,
    status TEXT NOT NULL,
    ordered_at DATETIME NOT NULL
);
CREATE TABLE order_lines (
    order_id INTEGER NOT NULL,
    line_no INTEGER NOT NULL,
    product_id INTEGER NOT NULL,
    quantity INTEGER NOT NULL,
    unit_price DECIMAL(10, 2) NOT NULL,
    PRIMARY KEY (order_id, line_no)
);

CREATE TEMP TABLE numbers AS
WITH RECURSIVE counted (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 100000) SELECT n FROM counted;

INSERT INTO regions SELECT n, 'Region ' || n FROM numbers WHERE n <= 40;
INSERT INTO customers
SELECT n, 'Customer ' || n, 'c' || n || '@example.com', 1 + n * 7 % 40, CASE WHEN n % 5 = 0 THEN 'trade' ELSE 'retail' END
FROM numbers WHERE n <= 20000;
INSERT INTO products SELECT n, 'Product ' || n, (100 + n * 7919 % 20000) / 100.0 FROM numbers WHERE n <= 2000;
INSERT INTO orders SELECT n, 1 + n * 7919 % 20000, 'delivered', datetime('2025-01-01', (n * 300) || ' seconds') FROM numbers;
INSERT INTO order_lines
SELECT o.order_id, l.n, p.product_id, 1 + (o.order_id + l.n) % 5, p.price
FROM orders AS o
CROSS JOIN (SELECT 1 AS n UNION ALL SELECT 2 UNION ALL SELECT 3) AS l
CROSS JOIN products AS p ON p.product_id = 1 + (o.order_id * 31 + l.n * 577) % 2000;

DROP TABLE numbers;
COMMIT;
