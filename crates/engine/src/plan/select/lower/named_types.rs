//! Follows source types through a query that is kept as the user wrote it, by the names and aliases of its values.
//!
//! Invariant: a name can have such a type in one part of the query and not in another. A result that depends on the
//! type of such a name is refused.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use nightload_core::{Error, Result};
use sqlparser::ast::{Expr, Ident, Query};

use super::aliases::{Aliases, list_outputs_at};
use crate::plan::select::expr::strip_parentheses;
use crate::plan::select::source_type::{ColumnTypes, SourceType};

/// A column of a table that the query reads. Names are in lower case, here and in all of this module.
pub struct InputColumn {
    pub table: String,
    pub name: String,
    pub source_type: Option<SourceType>,
}

/// The source types that are followed together.
#[derive(Clone, Copy)]
pub struct TypeFamily {
    pub description: &'static str,
    /// For an ambiguous name.
    pub remedy: &'static str,
    /// `None` for a type outside the family.
    pub convert_input_type: fn(&SourceType) -> Option<SourceType>,
    /// The type of a column that has any of the values.
    pub infer_type: fn(&NamedTypes, &[&Expr]) -> Option<SourceType>,
}

#[derive(Clone)]
pub struct NamedTypes {
    family: TypeFamily,
    /// By table alias and name, where that is one input column.
    qualified: HashMap<(String, String), Option<SourceType>>,
    /// For each name that can have a type of `family`.
    unqualified: BTreeMap<String, SourceType>,
    /// Those among `unqualified` that can be something else too.
    ambiguous_names: BTreeSet<String>,
}

impl ColumnTypes for NamedTypes {
    fn find_column_type(&self, value: &Expr) -> Option<SourceType> {
        let name = match strip_parentheses(value) {
            Expr::Subquery(query) => return self.infer_type(&list_outputs_at(&query.body, 0)?),
            Expr::Identifier(name) => name.value.to_lowercase(),
            Expr::CompoundIdentifier(parts) if let [.., table, column] = parts.as_slice() => {
                let qualified_name = (table.value.to_lowercase(), column.value.to_lowercase());
                if let Some(source_type) = self.qualified.get(&qualified_name) {
                    return source_type.clone();
                }
                qualified_name.1
            }
            _ => return None,
        };
        self.unqualified.get(&name).cloned()
    }
}

impl NamedTypes {
    pub fn infer(family: TypeFamily, aliases: Aliases, inputs: &[InputColumn]) -> Self {
        let get_type = |input: &InputColumn| input.source_type.as_ref().and_then(family.convert_input_type);
        let unqualified = inputs.iter().filter_map(|input| Some((input.name.clone(), get_type(input)?))).collect();
        let mut types = Self { family, qualified: HashMap::new(), unqualified, ambiguous_names: BTreeSet::new() };
        let Some(any_type) = types.unqualified.values().next().cloned() else { return types };
        for input in inputs {
            let is_same_name = |other: &&InputColumn| other.table == input.table && other.name == input.name;
            if inputs.iter().filter(is_same_name).all(|other| get_type(other) == get_type(input)) {
                types.qualified.insert((input.table.clone(), input.name.clone()), get_type(input));
            }
        }
        for name in aliases.unresolved_names {
            types.unqualified.insert(name.clone(), any_type.clone());
            types.ambiguous_names.insert(name);
        }
        types.follow_aliases(&aliases.definitions);

        let inferred = aliases.definitions.iter().map(|(name, value)| (name, types.infer_type(&[value])));
        let meanings: Vec<_> = inputs.iter().map(|input| (&input.name, get_type(input))).chain(inferred).collect();
        for (name, source_type) in meanings {
            if types.unqualified.get(name).is_some_and(|known| Some(known) != source_type.as_ref()) {
                types.ambiguous_names.insert(name.clone());
            }
        }
        // An alias of an ambiguous name gets no type from the other names.
        let mut certain = types.remove_ambiguous_names();
        certain.unqualified.retain(|name, _| inputs.iter().any(|input| input.name == *name));
        let is_certain = |definition: &&(String, Expr)| !types.ambiguous_names.contains(&definition.0);
        certain.follow_aliases(&Vec::from_iter(aliases.definitions.iter().filter(is_certain).cloned()));
        let uncertain_names = types.unqualified.keys().filter(|name| !certain.unqualified.contains_key(*name));
        types.ambiguous_names = uncertain_names.cloned().collect();
        types
    }

    fn infer_type(&self, values: &[&Expr]) -> Option<SourceType> {
        (self.family.infer_type)(self, values)
    }

    /// Gives each name of `definitions` the type of its value.
    fn follow_aliases(&mut self, definitions: &[(String, Expr)]) {
        while let Some((name, source_type)) = definitions
            .iter()
            .filter(|(name, _)| !self.unqualified.contains_key(name))
            .find_map(|(name, value)| Some((name, self.infer_type(&[value])?)))
        {
            self.unqualified.insert(name.clone(), source_type);
        }
    }

    fn remove_ambiguous_names(&self) -> Self {
        let mut types = self.clone();
        types.unqualified.retain(|name, _| !self.ambiguous_names.contains(name));
        types
    }

    /// The result of `compute`, unless it depends on the type of an ambiguous name.
    fn require_unambiguous<T: PartialEq>(&self, compute: impl Fn(&Self) -> Result<T>) -> Result<T> {
        let result = compute(self)?;
        if self.ambiguous_names.is_empty() || compute(&self.remove_ambiguous_names())? == result {
            return Ok(result);
        }
        let names = Vec::from_iter(self.ambiguous_names.iter().map(|name| format!("`{name}`"))).join(", ");
        let TypeFamily { description, remedy, .. } = self.family;
        let cause = format!("in a recomputed part of the query, {names} can be {description}, or another value");
        Err(Error::setup(cause, remedy))
    }

    /// A copy of `query` that `edit` has changed, unless no name has a type.
    pub fn rewrite_query(&self, query: &Query, edit: impl Fn(&Self, &mut Query) -> Result<()>) -> Result<Query> {
        if self.unqualified.is_empty() {
            return Ok(query.clone());
        }
        self.require_unambiguous(|types| {
            let mut rewritten = query.clone();
            edit(types, &mut rewritten).map(|()| rewritten)
        })
    }

    /// The type of the column of `query` that has `index` and `name`.
    pub fn find_output_type(&self, query: &Query, index: usize, name: &str) -> Result<Option<SourceType>> {
        let column = Expr::Identifier(Ident::new(name));
        let values = list_outputs_at(&query.body, index).unwrap_or_else(|| vec![&column]);
        self.require_unambiguous(|types| Ok(types.infer_type(&values)))
    }

    /// A wildcard may stand for any of these.
    pub fn list_typed_names(&self) -> impl Iterator<Item = Expr> {
        self.unqualified.keys().map(|name| Expr::Identifier(Ident::new(name)))
    }
}
