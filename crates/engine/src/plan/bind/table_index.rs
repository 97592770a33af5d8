//! Resolves table names in constant time, so that planning is linear in the number of tables.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::model::TableName;

pub struct TableIndex<'a> {
    pub names: &'a [TableName],
    by_lowercase: HashMap<String, Vec<usize>>,
}

impl<'a> TableIndex<'a> {
    pub fn new(names: &'a [TableName]) -> Self {
        let mut by_lowercase = HashMap::<String, Vec<usize>>::new();
        for (index, name) in names.iter().enumerate() {
            by_lowercase.entry(name.to_string().to_lowercase()).or_default().push(index);
        }
        Self { names, by_lowercase }
    }

    /// The index in `names` of the table that `name` means, by the rules of [`TableName::find_in`].
    pub fn find_index(&self, name: &TableName) -> Result<Option<usize>> {
        let Some(indexes) = self.by_lowercase.get(&name.to_string().to_lowercase()) else { return Ok(None) };
        let candidates: Vec<_> = indexes.iter().map(|index| self.names[*index].clone()).collect();
        let found = name.find_in(&candidates)?;
        Ok(indexes.iter().copied().find(|index| Some(&self.names[*index]) == found))
    }

    pub fn find_name(&self, name: &TableName) -> Result<Option<&'a TableName>> {
        Ok(self.find_index(name)?.map(|index| &self.names[index]))
    }
}
