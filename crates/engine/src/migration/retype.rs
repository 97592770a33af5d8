//! Changes of type in a column that the warehouse has: by an edit of `types`, or because the source's type changed.
//!
//! Invariant: stored values, those of closed versions too, are rounded only to a declared type, and never truncated.

use nightload_core::model::{Column, Type, WireFormat};
use nightload_core::sql::{Expr, Statement};
use nightload_core::{Error, Result};

use super::SchemaDiff;
use super::fields::TargetProperties;
use crate::plan::ColumnMetadata;
use crate::plan::model::Field;

impl SchemaDiff<'_> {
    pub fn find_loaded_column(&self, name: &str) -> Option<&ColumnMetadata> {
        self.loaded?.columns.iter().find(|column| column.name == name)
    }

    /// Changes `found` to the type that `types` declares or no longer declares, and returns whether it did.
    pub fn apply_declared_type(&mut self, index: usize, field: &mut Field, found: &Column) -> Result<bool> {
        let was_declared = self.find_loaded_column(&found.name).is_some_and(|old| old.is_declared);
        let reverts = was_declared && self.loaded.is_some_and(|loaded| loaded.is_owned);
        let is_same = found.native.eq_ignore_ascii_case(&field.column.native);
        // The same type gets other values once they are rounded, or no longer are.
        if is_same && self.find_loaded_column(&found.name).is_some() && was_declared != field.conversion.is_declared() {
            self.reload_values(index);
        }
        if found.computed || is_same || !field.conversion.is_declared() && !reverts {
            return Ok(false);
        }
        let column = Column { name: found.name.clone(), nullable: found.nullable, ..field.column.clone() };
        let alteration = Statement::AlterColumn { table: self.table.name.clone(), column: column.clone() };
        if self.loaded.is_none() {
            return Err(Error::setup(
                format!("`{}` is {} in the warehouse, but {} in `types`", found.name, found.native, column.native),
                format!("declare {} in `types`, or change the column's type in the warehouse", found.native),
            ));
        }
        self.migration.alterations.push(alteration);
        self.migration.retyped.push(index);
        self.reload_values(index);
        field.column = column;
        Ok(true)
    }

    /// A dynamically typed column converts what is stored in it, as TEXT turns 4 into '4'. Gives `found` the type of
    /// its source if the two convert differently, and returns whether it did.
    pub(super) fn follow_dynamic_type(
        &mut self,
        index: usize,
        field: &mut Field,
        found: &Column,
        properties: TargetProperties,
    ) -> bool {
        let source = &field.source_column;
        // An expression without a type says nothing about its values.
        let has_dynamic_type = source.is_dynamically_typed && (properties.is_direct || !source.native.is_empty());
        let is_retyped = self.find_loaded_column(&found.name).is_some_and(|old| old.native != source.native);
        let may_alter = (is_retyped || self.loaded.is_some_and(|loaded| loaded.is_owned))
            && !found.computed
            && !field.conversion.is_declared();
        if !has_dynamic_type || !may_alter || !self.dialect.coerces_values(found, &field.column) {
            return false;
        }
        field.column = Column { name: found.name.clone(), nullable: found.nullable, ..field.column.clone() };
        self.migration.alterations.push(self.build_alter_column(field.column.clone()));
        self.migration.needs_reconcile = true;
        if properties.keeps_old_rows {
            self.migration.retyped.push(index);
        }
        true
    }

    /// Format 1 read `money` with two fractional digits whatever `lc_monetary` said. Rescales what it stored in a
    /// `money` column, and returns whether `found` is one.
    pub fn rescale_money(&mut self, index: usize, field: &mut Field, found: &Column) -> bool {
        let was_money = self.find_loaded_column(&found.name).is_some_and(|old| old.native == "money");
        let WireFormat::ScaledMoney(scale) = field.source_column.wire_format else { return false };
        if !was_money {
            return false;
        }
        self.reload_values(index);
        if found.native != "money" {
            return false;
        }
        let numeric = self.dialect.map_column(&Column::new(&found.name, Type::Decimal(None)), false);
        field.column = Column { name: found.name.clone(), nullable: found.nullable, ..field.column.clone() };
        let table = self.table.name.clone();
        let rescaled = format!("t.{} * 1e{}", self.dialect.quote_identifier(&found.name), 2 - scale);
        self.migration.alterations.extend([
            Statement::AlterColumn { table: table.clone(), column: Column { nullable: found.nullable, ..numeric } },
            Statement::Update {
                table: table.clone(),
                from: None,
                set: vec![(found.name.clone(), Expr::Native(rescaled))],
                filter: Expr::TRUE,
            },
            Statement::AlterColumn { table, column: field.column.clone() },
        ]);
        true
    }

    /// The source has not changed, so the new values of the field at `index` open no versions.
    fn reload_values(&mut self, index: usize) {
        self.migration.needs_reconcile = true;
        self.migration.backfill.push(index);
    }
}
