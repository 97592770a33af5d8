//! `setup --moved`: binds a package's capture to the server that its warehouse has moved to.
//!
//! Invariant: the checkpoint's position and capture do not change.

use nightload_core::{Error, Result};

use super::run_log::RunLog;
use super::session::WarehouseSession;
use super::store::execute_in_transaction;
use crate::config::Package;

pub fn accept_move(package: &Package) -> Result<()> {
    let mut session = WarehouseSession::open(package)?;
    if session.checkpoint.last_run == 0 {
        return Err(Error::setup("the warehouse has no state of this package", "check the url, or leave out --moved"));
    }
    RunLog::acquire_lock(&mut session)?;
    session.checkpoint = session.store.read_checkpoint(&mut *session.warehouse)?;
    let binding = session.read_binding()?;
    session.checkpoint.binding = Some(binding.with_capture(&session.checkpoint.capture));
    let store = &session.store;
    let statements = store.build_checkpoint_replacement(store.match_package(), &session.checkpoint, "")?;
    execute_in_transaction(&mut *session.warehouse, &statements)?;
    Ok(())
}
