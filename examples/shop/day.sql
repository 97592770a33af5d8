-- A day of business. It can be run any number of times.
BEGIN;
CREATE TEMP TABLE today AS
WITH RECURSIVE counted (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 600)
SELECT n, n + (SELECT max(order_id) FROM orders) AS order_id FROM counted;

-- Customers change segment, and a few close their accounts.
UPDATE customers SET segment = CASE segment WHEN 'trade' THEN 'retail' ELSE 'trade' END
WHERE customer_id IN (SELECT 1 + order_id * 131 % 20000 FROM today WHERE n % 6 = 0);
DELETE FROM customers WHERE customer_id IN (SELECT 1 + order_id * 173 % 20000 FROM today WHERE n % 100 = 0);
UPDATE products SET price = round(price * 1.02, 2) WHERE product_id IN (SELECT 1 + order_id % 2000 FROM today WHERE n % 20 = 0);

-- Earlier orders are delivered; new ones are placed, and then paid or cancelled.
UPDATE orders SET status = 'delivered' WHERE status = 'paid' AND order_id > (SELECT min(order_id) - 700 FROM today);
INSERT INTO orders SELECT order_id, 1 + order_id * 7919 % 20000, 'new', strftime('%Y-%m-%d %H:%M:%f') FROM today;
INSERT INTO order_lines
SELECT o.order_id, l.n, p.product_id, 1 + (o.order_id + l.n) % 5, p.price
FROM today AS o
CROSS JOIN (SELECT 1 AS n UNION ALL SELECT 2 UNION ALL SELECT 3) AS l
CROSS JOIN products AS p ON p.product_id = 1 + (o.order_id * 31 + l.n * 577) % 2000;
UPDATE orders SET status = 'paid' WHERE order_id IN (SELECT order_id FROM today WHERE n % 50 <> 0);
DELETE FROM order_lines WHERE order_id IN (SELECT order_id FROM today WHERE n % 50 = 7);
DELETE FROM orders WHERE order_id IN (SELECT order_id FROM today WHERE n % 50 = 7);

DROP TABLE today;
COMMIT;
