//! Foreign keys that change rows when their parent row is deleted or gets another key.

use serde::{Deserialize, Serialize};

use super::ForeignKey;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReferentialAction {
    /// The row is deleted with its parent, or gets the parent's new key.
    Cascade,
    SetNull,
}

/// A foreign key with at least one action.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cascade {
    pub foreign_key: ForeignKey,
    pub on_delete: Option<ReferentialAction>,
    pub on_update: Option<ReferentialAction>,
}

impl Cascade {
    /// The text is stored, so it must not change.
    pub fn describe(&self) -> String {
        let ForeignKey { columns, parent, parent_columns } = &self.foreign_key;
        let [on_delete, on_update] = [self.on_delete, self.on_update].map(|action| match action {
            Some(ReferentialAction::Cascade) => "cascade",
            Some(ReferentialAction::SetNull) => "set null",
            None => "none",
        });
        format!("({}) {}({}) {on_delete}/{on_update}", columns.join(","), parent.name, parent_columns.join(","))
    }
}
