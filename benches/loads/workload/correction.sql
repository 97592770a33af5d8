-- One transaction changes one order line in twenty, each once.
UPDATE order_lines SET unit_price = unit_price + 0.5 WHERE dice.roll(order_id * 4 + line_no, 50 + :day, 20) = 1;
