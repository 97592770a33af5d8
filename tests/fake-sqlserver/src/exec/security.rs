//! GRANT, DENY, REVOKE and ALTER AUTHORIZATION on tables. Of their effects, only a DENY to `public` is enforced.

use super::Session;
use crate::catalog::{Object, Permission};
use crate::error::{Result, fail};
use crate::parse::ast::Name;
use crate::value::same_name;

impl Session {
    /// `state` is `G` or `D`; `None` revokes.
    pub(super) fn set_permission(
        &mut self,
        name: &Name,
        state: Option<char>,
        right: &str,
        grantee: &str,
    ) -> Result<()> {
        let table = self.table_to_write(name, "CONTROL")?;
        let mut object = Object::clone(&table.object);
        object.permissions.retain(|old| !same_name(&old.right, right) || !same_name(&old.grantee, grantee));
        object.permissions.extend(state.map(|state| Permission {
            state,
            right: right.into(),
            grantee: grantee.into(),
        }));
        self.save(&table.with(object))
    }

    /// `None` stands for the schema's owner. A change of owner drops the object's permissions.
    pub(super) fn set_owner(&mut self, name: &Name, owner: Option<&str>) -> Result<()> {
        let table = self.table_to_write(name, "TAKE OWNERSHIP")?;
        if !self.allows("db_owner", &[]) {
            fail!(15151, "Cannot find the object '{name}', because it does not exist or you do not have permission.");
        }
        let owner = owner.map(str::to_owned);
        self.save(&table.with(Object { owner, permissions: Vec::new(), ..Object::clone(&table.object) }))
    }

    /// A DENY does not apply to the object's owner or to `sysadmin`.
    pub(super) fn is_denied(&self, right: &str, object: &Object) -> bool {
        let applies = |permission: &Permission| {
            permission.state == 'D' && same_name(&permission.right, right) && same_name(&permission.grantee, "public")
        };
        object.permissions.iter().any(applies)
            && !self.allows("sysadmin", &[])
            && object.owner.as_ref().is_none_or(|owner| !same_name(owner, &self.login))
    }
}
