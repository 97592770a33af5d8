//! A shop of any size with a fixed day of changes, and a star schema of it, for measuring a SQL Server pair.

use super::Database;

/// A dimension with history, a fact with a lookup by local time, and a fact that joins two tables.
const TABLES: &str = "
    [[table]]
    source = 'customers'
    kind = 'dimension'
    surrogate_key = 'customer_sk'
    history = true
    [[table]]
    source = 'orders'
    kind = 'fact'
    columns = { run_id = true }
    lookup.customer_sk = { dimension = 'customers', on = ['customer_id'], at = 'ordered_at' }
    [[table]]
    source = 'order_lines'
    join.o = { source = 'orders', on = ['order_id'] }
    select = { order_id = 't.order_id', line_no = 't.line_no', status = 'o.status', amount = 't.quantity * t.price' }";

/// A relation with `n` from 0 to `count` - 1.
fn render_numbers(count: u32) -> String {
    let digit_count = count.saturating_sub(1).max(1).ilog10() + 1;
    let digits = "(VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9))";
    let terms: Vec<_> = (0..digit_count).map(|index| format!("d{index}.n * {}", 10_u32.pow(index))).collect();
    let tables: Vec<_> = (0..digit_count).map(|index| format!("{digits} AS d{index} (n)")).collect();
    format!(
        "(SELECT n FROM (SELECT {} AS n FROM {}) AS d WHERE n < {count}) AS numbers",
        terms.join(" + "),
        tables.join(", ")
    )
}

/// Creates `order_count` orders of two lines each, and a tenth as many customers. A day needs at least 100 orders.
pub fn create_shop(source: &Database, order_count: u32) {
    let customer_count = order_count / 10;
    source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, name nvarchar(40) NOT NULL, city nvarchar(40));
         CREATE TABLE orders (id int PRIMARY KEY, customer_id int NOT NULL, ordered_at datetime2(0) NOT NULL, status varchar(9));
         CREATE TABLE order_lines (order_id int, line_no int, quantity int, price decimal(9, 2), PRIMARY KEY (order_id, line_no))",
    );
    source.execute(&format!(
        "INSERT customers SELECT n, CONCAT(N'Customer ', n), N'Oslo' FROM {};
         INSERT orders SELECT n, n % {customer_count}, DATEADD(second, n, '2024-01-01'), 'new' FROM {};
         INSERT order_lines SELECT id, line_no, line_no, 9.5 FROM orders, (VALUES (1), (2)) AS lines (line_no)",
        render_numbers(customer_count),
        render_numbers(order_count)
    ));
}

/// Changes 85 rows, whatever the shop's size. `day` counts from 1, and is at most 9.
pub fn run_day(source: &Database, day: u32) {
    let first_id = 1_000_000_000 + day * 100;
    source.execute(&format!(
        "UPDATE customers SET city = N'City {day}' WHERE id < 5;
         UPDATE orders SET status = 'status {day}' WHERE id < 10;
         INSERT orders SELECT {first_id} + n, n % 10, '2025-01-0{day}', 'new' FROM {};
         INSERT order_lines SELECT id, line_no, 1, 2.5 FROM orders, (VALUES (1), (2)) AS lines (line_no) WHERE id >= {first_id};
         DELETE order_lines WHERE order_id / 5 = {}",
        render_numbers(20),
        10 + day
    ));
}

pub fn format_package(source: &Database, warehouse: &Database) -> String {
    let (source, warehouse) = (&source.url, &warehouse.url);
    format!(
        "name = 'shop'\n[source]\nurl = '{source}'\ntimezone = 'Europe/Oslo'\n[warehouse]\nurl = '{warehouse}'\n{TABLES}"
    )
}
