//! Calls of users' scalar functions, which are inlined.

use std::convert::Infallible;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, visit_expressions_mut};

use super::{Binder, Scalar};
use crate::error::{Result, fail};
use crate::parse::ast::Name;
use crate::value::same_name;

impl Binder<'_> {
    /// `None` if `name` is not a user's function.
    pub(super) fn bind_user_function(&mut self, name: &Name, arguments: &[&Expr]) -> Result<Option<Scalar>> {
        let Some(schema) = name.schema.as_deref().filter(|schema| !same_name(schema, "sys")) else { return Ok(None) };
        let mut functions = self.session.whole_catalog()?.functions.into_iter();
        let function = functions.find(|it| same_name(it.name.schema(), schema) && same_name(&it.name.name, &name.name));
        let Some(function) = function else { return Ok(None) };
        let full_name = format!("{schema}.{}", name.name);
        if !self.has_ownership_chain && !self.session.allows("EXECUTE", &[&full_name, schema]) {
            fail!(229, "The EXECUTE permission was denied on the object '{}', schema '{schema}'.", name.name);
        }
        let mut body = function.body.clone();
        let ControlFlow::<Infallible>::Continue(()) = visit_expressions_mut(&mut body, |part| {
            let mut bindings = function.parameters.iter().zip(arguments);
            if let Expr::Identifier(identifier) = &*part
                && let Some((_, argument)) = bindings.find(|(parameter, _)| same_name(parameter, &identifier.value))
            {
                *part = Expr::Nested(Box::new(Expr::clone(argument)));
            }
            ControlFlow::Continue(())
        });
        let value = self.scalar(&body)?;
        self.coerce(value, function.return_type).map(Some)
    }
}
