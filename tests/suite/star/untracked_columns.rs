//! Large batches of updates to a table with history, of which only some open a version.

use crate::fixture::{TestFixture, build_inserts};

each_warehouse!(only_tracked_changes_open_versions);

fn only_tracked_changes_open_versions(fixture: TestFixture) {
    fixture.source.execute("CREATE TABLE parts (id int PRIMARY KEY, price int, stock int)");
    fixture.source.execute(&build_inserts("parts", 0..1010, |id| format!("{id}, 5, 0")));
    fixture.write_package("[[table]]\nsource = 'parts'\nkind = 'dimension'\nhistory = ['price']");
    fixture.run_load();
    let query_versions = || {
        fixture.warehouse.query_rows(
            "SELECT MIN(id), COUNT(*), price, stock, is_current, is_deleted FROM parts
             GROUP BY price, stock, is_current, is_deleted ORDER BY 1, 3, 4, 5",
        )
    };

    fixture.source.execute("UPDATE parts SET stock = 1 WHERE id > 0; DELETE FROM parts WHERE id = 0");
    assert_eq!(fixture.run_load(), ["parts 0 1009 1"]);
    assert_eq!(query_versions(), ["0|1|5|0|0|0", "0|1|5|0|1|1", "1|1009|5|1|1|0"]);

    fixture.source.execute("UPDATE parts SET stock = 2, price = CASE WHEN id < 4 THEN 6 ELSE 5 END");
    fixture.run_load();
    assert_eq!(query_versions()[2..], ["1|3|5|1|0|0", "1|3|6|2|1|0", "4|1006|5|2|1|0"]);
}
