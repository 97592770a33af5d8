-- A day of business: for each unit of :scale, about 47,000 changes in 13,000 transactions, whatever the shop's size.
SET synchronous_commit = off;
CREATE OR REPLACE PROCEDURE dice.trade(sales int) LANGUAGE plpgsql AS $$
DECLARE
    size dice.size := (SELECT s FROM dice.size s);
    newest bigint := (SELECT max(order_id) FROM orders);
    product int;
BEGIN
    FOR sale IN newest + 1 .. newest + sales LOOP
        INSERT INTO orders (order_id, reference, customer_id, status, total, ordered_at)
        VALUES (sale, md5(sale::text)::uuid, dice.roll(sale, 5, size.customers), 'new', dice.roll(sale, 6, 900000) * 0.01, now());
        FOR line IN 1 .. 4 LOOP
            product := dice.roll(sale * 4 + line, 7, size.products);
            INSERT INTO order_lines VALUES (sale, line, product, line, dice.roll(sale * 4 + line, 9, 90000) * 0.01, 0);
            UPDATE products SET in_stock = in_stock - line WHERE product_id = product;
        END LOOP;
        COMMIT;
        UPDATE orders SET status = 'paid' WHERE order_id = sale - 25 AND order_id > newest;
        COMMIT;
        CONTINUE WHEN sale - 70 <= newest;
        IF sale % 50 = 7 THEN
            DELETE FROM order_lines WHERE order_id = sale - 70;
            DELETE FROM orders WHERE order_id = sale - 70;
        ELSE
            UPDATE orders SET status = 'shipped', shipped_on = current_date WHERE order_id = sale - 70;
        END IF;
        COMMIT;
        -- Returns and edited customers fall anywhere in the tables.
        IF sale % 4 = 1 THEN
            UPDATE orders SET status = 'returned' WHERE order_id = dice.roll(sale, 11, size.orders);
            UPDATE order_lines SET quantity = 0 WHERE order_id = dice.roll(sale, 11, size.orders) AND line_no = 2;
            UPDATE customers SET region_id = dice.roll(sale, 13, 80), credit_limit = credit_limit + 50, updated_at = now()
            WHERE customer_id = dice.roll(sale, 12, size.customers);
        ELSIF sale % 100 = 2 THEN
            DELETE FROM customers WHERE customer_id = dice.roll(sale, 14, size.customers);
        END IF;
        COMMIT;
    END LOOP;
END $$;
CALL dice.trade((:scale * 4000)::int);
SET synchronous_commit = on;
DELETE FROM regions WHERE region_id = (SELECT max(region_id) FROM regions);
