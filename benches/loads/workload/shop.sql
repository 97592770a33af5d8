-- A shop of about 1.06 million rows for each unit of :scale. The same scale gives the same rows.
CREATE SCHEMA dice;
CREATE FUNCTION dice.roll(seed bigint, throw int, sides numeric) RETURNS int
LANGUAGE sql IMMUTABLE AS 'SELECT (abs(hashint8extended(seed, throw) / 2) % sides::bigint)::int + 1';
CREATE TABLE dice.size AS
SELECT (:scale * 200000)::int AS orders, (:scale * 50000)::int AS customers, (:scale * 10000)::int AS products;
SELECT * FROM dice.size \gset

CREATE TABLE regions (region_id int, name text);
CREATE TABLE customers (
    customer_id int, name varchar(100), email varchar(200), region_id int, segment varchar(20),
    credit_limit numeric(12, 2), updated_at timestamptz
);
CREATE TABLE products (product_id int, sku varchar(30), name varchar(200), price numeric(10, 2), in_stock int);
CREATE TABLE orders (
    order_id bigint, reference uuid, customer_id int, status varchar(20), total numeric(14, 2),
    ordered_at timestamptz, shipped_on date, note text
);
CREATE TABLE order_lines (
    order_id bigint, line_no smallint, product_id int, quantity int, unit_price numeric(10, 2), discount numeric(4, 2)
);

INSERT INTO regions SELECT n, 'Région ' || n FROM generate_series(1, 120) n;
INSERT INTO customers
SELECT n, 'Société ' || substr(md5(n::text), 1, 16), 'buyer' || n || '@example.org', dice.roll(n, 1, 80),
       ('{shop,chain,web}'::text[])[dice.roll(n, 2, 3)], dice.roll(n, 3, 4000000) * 0.01, to_timestamp(1.7e9 + n)
FROM generate_series(1, :customers) n;
INSERT INTO products
SELECT n, 'ART-' || n, 'Modèle n° ' || md5(n::text), dice.roll(n, 4, 90000) * 0.01, 500000
FROM generate_series(1, :products) n;
INSERT INTO orders
SELECT n, md5(n::text)::uuid, dice.roll(n, 5, :customers), 'delivered', dice.roll(n, 6, 900000) * 0.01,
       to_timestamp(1.7e9 + n), to_timestamp(1.7003e9 + n),
       CASE n % 4 WHEN 0 THEN 'À laisser chez le gardien, contre signature, code ' || md5(n::text) END
FROM generate_series(1, :orders) n;
INSERT INTO order_lines
SELECT n / 4, n % 4 + 1, dice.roll(n, 7, :products), dice.roll(n, 8, 9), dice.roll(n, 9, 90000) * 0.01,
       dice.roll(n, 10, 20) * 0.01
FROM generate_series(4, :orders * 4 + 3) n;

ALTER TABLE regions ADD PRIMARY KEY (region_id);
ALTER TABLE customers ADD PRIMARY KEY (customer_id);
ALTER TABLE products ADD PRIMARY KEY (product_id);
ALTER TABLE orders ADD PRIMARY KEY (order_id);
ALTER TABLE order_lines ADD PRIMARY KEY (order_id, line_no);
