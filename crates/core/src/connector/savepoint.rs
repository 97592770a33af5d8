//! Savepoints, by which a write transaction outlives a statement that a row makes fail.

/// The errors after which a warehouse can roll back to a savepoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SavepointSupport {
    Unsupported,
    /// A failed conversion may end the whole transaction.
    Constraints,
    AnyRowError,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SavepointCommand {
    Create,
    /// Keeps the writes since the savepoint.
    Release,
    /// Undoes the writes since the savepoint, those to temporary tables too, and releases it.
    RollBack,
}

impl SavepointCommand {
    /// `name` is a plain identifier.
    pub fn render_standard(self, name: &str) -> String {
        match self {
            Self::Create => format!("SAVEPOINT {name}"),
            Self::Release => format!("RELEASE SAVEPOINT {name}"),
            Self::RollBack => format!("ROLLBACK TO SAVEPOINT {name}; RELEASE SAVEPOINT {name}"),
        }
    }
}
