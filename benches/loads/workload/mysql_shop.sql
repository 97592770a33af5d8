-- The tables of shop.sql for MySQL, with about 1.06 million rows for each unit of @scale.
SET sql_mode = 'STRICT_ALL_TABLES', cte_max_recursion_depth = 1000000000, @orders = floor(@scale * 200000),
    @customers = floor(@scale * 50000), @products = floor(@scale * 10000);
CREATE FUNCTION roll(seed bigint, throw int, sides int) RETURNS int DETERMINISTIC
RETURN crc32(md5(seed * 16 + throw)) % sides + 1;

CREATE TABLE regions (region_id int PRIMARY KEY, name text);
CREATE TABLE customers (
    customer_id int PRIMARY KEY, name varchar(100), email varchar(200), region_id int, segment varchar(20),
    credit_limit decimal(12, 2), updated_at timestamp(6)
);
CREATE TABLE products (product_id int PRIMARY KEY, sku varchar(30), name varchar(200), price decimal(10, 2), in_stock int);
CREATE TABLE orders (
    order_id bigint PRIMARY KEY, reference binary(16), customer_id int, status varchar(20), total decimal(14, 2),
    ordered_at timestamp(6), shipped_on date, note text
);
CREATE TABLE order_lines (
    order_id bigint, line_no smallint, product_id int, quantity int, unit_price decimal(10, 2), discount decimal(4, 2),
    PRIMARY KEY (order_id, line_no)
);

CREATE TEMPORARY TABLE numbers (n int PRIMARY KEY);
INSERT INTO numbers WITH RECURSIVE series (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM series WHERE n < @orders * 4 + 3)
SELECT n FROM series;
INSERT INTO regions SELECT n, concat('Région ', n) FROM numbers WHERE n <= 120;
INSERT INTO customers
SELECT n, concat('Société ', left(md5(n), 16)), concat('buyer', n, '@example.org'), roll(n, 1, 80),
       elt(roll(n, 2, 3), 'shop', 'chain', 'web'), roll(n, 3, 4000000) * 0.01, from_unixtime(1700000000 + n)
FROM numbers WHERE n <= @customers;
INSERT INTO products
SELECT n, concat('ART-', n), concat('Modèle n° ', md5(n)), roll(n, 4, 90000) * 0.01, 500000 FROM numbers WHERE n <= @products;
INSERT INTO orders
SELECT n, unhex(md5(n)), roll(n, 5, @customers), 'delivered', roll(n, 6, 900000) * 0.01, from_unixtime(1700000000 + n),
       date(from_unixtime(1700300000 + n)),
       CASE n % 4 WHEN 0 THEN concat('À laisser chez le gardien, contre signature, code ', md5(n)) END
FROM numbers WHERE n <= @orders;
INSERT INTO order_lines
SELECT n DIV 4, n % 4 + 1, roll(n, 7, @products), roll(n, 8, 9), roll(n, 9, 90000) * 0.01, roll(n, 10, 20) * 0.01
FROM numbers WHERE n >= 4;

-- The day of day.sql: for each 4,000 sales, about 47,000 changes in 13,000 transactions.
CREATE PROCEDURE trade(sales int)
BEGIN
    DECLARE newest bigint DEFAULT (SELECT max(order_id) FROM orders);
    DECLARE sale bigint DEFAULT newest;
    DECLARE line, product, returned, customer int;
    WHILE sale < newest + sales DO
        SET sale = sale + 1, line = 0;
        START TRANSACTION;
        INSERT INTO orders (order_id, reference, customer_id, status, total, ordered_at)
        VALUES (sale, unhex(md5(sale)), roll(sale, 5, @customers), 'new', roll(sale, 6, 900000) * 0.01, now(6));
        WHILE line < 4 DO
            SET line = line + 1, product = roll(sale * 4 + line, 7, @products);
            INSERT INTO order_lines VALUES (sale, line, product, line, roll(sale * 4 + line, 9, 90000) * 0.01, 0);
            UPDATE products SET in_stock = in_stock - line WHERE product_id = product;
        END WHILE;
        COMMIT;
        UPDATE orders SET status = 'paid' WHERE order_id = sale - 25 AND order_id > newest;
        IF sale - 70 > newest THEN
            START TRANSACTION;
            IF sale % 50 = 7 THEN
                DELETE FROM order_lines WHERE order_id = sale - 70;
                DELETE FROM orders WHERE order_id = sale - 70;
            ELSE
                UPDATE orders SET status = 'shipped', shipped_on = current_date WHERE order_id = sale - 70;
            END IF;
            COMMIT;
            SET returned = roll(sale, 11, @orders), customer = roll(sale, 12, @customers);
            START TRANSACTION;
            IF sale % 4 = 1 THEN
                UPDATE orders SET status = 'returned' WHERE order_id = returned;
                UPDATE order_lines SET quantity = 0 WHERE order_id = returned AND line_no = 2;
                UPDATE customers SET region_id = roll(sale, 13, 80), credit_limit = credit_limit + 50, updated_at = now(6)
                WHERE customer_id = customer;
            ELSEIF sale % 100 = 2 THEN
                DELETE FROM customers WHERE customer_id = customer;
            END IF;
            COMMIT;
        END IF;
    END WHILE;
END
