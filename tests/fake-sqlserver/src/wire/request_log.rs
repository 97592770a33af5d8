//! Records the T-SQL that clients send: in memory, and nightload's also in a file for Microsoft's parser.

use std::fs::File;
use std::io::Write;

use crate::error::{Error, Result};
use crate::exec::Session;

const PATH_VARIABLE: &str = "FAKE_SQLSERVER_REQUEST_LOG";

pub fn record_request(session: &Session, sql: String) -> Result<()> {
    if let Some(path) = std::env::var_os(PATH_VARIABLE)
        && session.application == "nightload"
    {
        // One write for each request, so that the requests of concurrent sessions do not interleave.
        let record = format!("{sql}\0");
        let written =
            File::options().create(true).append(true).open(path).and_then(|mut file| file.write_all(record.as_bytes()));
        written.map_err(|error| Error::protocol(format!("cannot write {PATH_VARIABLE}: {error}")))?;
    }
    session.server.requests.lock().push(sql);
    Ok(())
}
