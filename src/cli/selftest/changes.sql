BEGIN TRANSACTION;
INSERT INTO customers VALUES (4, N'Zoë', 'retail', NULL);
INSERT INTO orders (order_id, customer_id, quantity, price, ordered_at) VALUES (9000, 4, 2, 0.0001, '1753-01-01T00:00:00');
UPDATE customers SET segment = 'trade' WHERE customer_id = 1;
COMMIT;

BEGIN TRANSACTION;
DELETE FROM orders;
ROLLBACK;

UPDATE customers SET segment = NULL WHERE customer_id = 1;
DELETE FROM customers WHERE customer_id = 3;
UPDATE orders SET quantity = quantity + 1;
UPDATE orders SET order_id = order_id + 1 WHERE order_id >= 1090;
DELETE FROM orders WHERE order_id < 10;
UPDATE documents SET title = N'renamed' WHERE title = N'long';
DELETE FROM documents WHERE title = N'empty';
UPDATE rates SET rate = 0.5 WHERE rate_id = 2;
