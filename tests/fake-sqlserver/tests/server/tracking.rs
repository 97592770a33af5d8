//! Change Tracking and rowversion.

use crate::driver::{Driver, check};
use crate::shop;

#[test]
fn each_changed_key_is_listed_once_until_it_expires() {
    let server = shop(
        "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT t VALUES (1, 0), (2, 0), (3, 0), (4, 0);
         ALTER DATABASE shop SET CHANGE_TRACKING = ON (CHANGE_RETENTION = 2 DAYS, AUTO_CLEANUP = ON);
         ALTER TABLE t ENABLE CHANGE_TRACKING;
         UPDATE t SET v = 1 WHERE id = 1; UPDATE t SET id = 5 WHERE id = 2;
         BEGIN TRAN; DELETE t WHERE id = 3; INSERT t VALUES (3, 3); UPDATE t SET v = 5 WHERE id = 5; COMMIT",
    )
    .unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let changes = "SELECT c.id, SYS_CHANGE_OPERATION, SYS_CHANGE_VERSION, t.v
        FROM CHANGETABLE(CHANGES [dbo].[t], 0) AS c LEFT JOIN t ON t.id = c.id ORDER BY c.id";
    let versions = "SELECT CHANGE_TRACKING_MIN_VALID_VERSION(OBJECT_ID('t')), CHANGE_TRACKING_CURRENT_VERSION()";
    check(&mut driver, &[(changes, "1,U,1,1; 2,D,2,NULL; 3,U,3,3; 5,I,3,5"), (versions, "0,3")]);
    server.expire_tracking("shop").unwrap();
    check(&mut driver, &[(changes, ""), (versions, "3,3"), ("TRUNCATE TABLE t", ""), (versions, "4,4")]);
}

#[test]
fn a_low_rowversion_can_commit_late() {
    let server = shop("CREATE TABLE t (id int, rv rowversion)").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let settled = "SELECT id FROM t WHERE rv < MIN_ACTIVE_ROWVERSION() ORDER BY rv";
    let held = server.hold_rowversion("shop").unwrap();
    check(&mut driver, &[("INSERT t (id) VALUES (2)", ""), (settled, "")]);
    held.commit("INSERT t (id) VALUES (1)").unwrap();
    check(&mut driver, &[(settled, "1; 2")]);
}
