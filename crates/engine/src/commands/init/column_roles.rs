//! Infers the role of a column from its type and its name.

use lazy_regex::regex_is_match;
use nightload_core::model::{Column, Table, Type};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TimeRole {
    /// When something happened, such as `order_date`.
    Event,
    /// When the row was inserted. That is an event only if the table has measures.
    Creation,
    /// The start of a period.
    Start,
    LastWrite,
    /// A property of an entity, such as `birth_date`.
    Attribute,
}

/// Names are compared without case and separators, since schemas spell one name as `OrderDate` or `orderdate`.
pub fn normalize_name(name: &str) -> String {
    name.to_lowercase().replace(|character: char| !character.is_alphanumeric(), "")
}

/// `None` if `column` is not a date or a timestamp.
pub fn classify_time(column: &Column) -> Option<TimeRole> {
    if !column.ty.is_date_or_timestamp() {
        return None;
    }
    let name = normalize_name(&column.name);
    Some(if regex_is_match!("updat|modif|(^|[^x])chang|(^|[^r])edit", &name) {
        TimeRole::LastWrite
    } else if regex_is_match!("creat|insert", &name) {
        TimeRole::Creation
    } else if regex_is_match!("valid|birth|^dob$|hire|regist|signup|joined|expir|delet|^last|^end|enddate", &name) {
        TimeRole::Attribute
    } else if name.contains("start") {
        TimeRole::Start
    } else {
        TimeRole::Event
    })
}

/// Whether `column` is a number that a report would aggregate.
pub fn is_measure(table: &Table, column: &Column) -> bool {
    let name = normalize_name(&column.name);
    if is_key_or_reference(table, column) || regex_is_match!("latitude|longitude", &name) {
        return false;
    }
    if column.is_whole_number() {
        let is_code = regex_is_match!("(id|key|code|number|type)$", &name) && !name.ends_with("paid");
        return !is_code && regex_is_match!("qty|quantity|amount|total|price|cost|units|cents|rating|score", &name);
    }
    column.ty.is_number() || column.native.ends_with("money")
}

/// Whether `column` is the name by which users know a row. `ship_name` in `orders` is not.
pub fn is_label(table: &Table, column: &Column) -> bool {
    let name = normalize_name(&column.name);
    let Some(prefix) = name.strip_suffix("name").or_else(|| name.strip_suffix("title")) else { return false };
    let is_generic = ["", "first", "last", "full", "display", "user", "company"].contains(&prefix);
    // Without its last letter, `category` is also a prefix of `categories`.
    let stem = &prefix[..prefix.floor_char_boundary(prefix.len().saturating_sub(1))];
    is_generic || normalize_name(&table.name.name).starts_with(stem)
}

/// Whether `column` looks like a password, a token or a card number.
pub fn is_sensitive(column: &Column) -> bool {
    let name = normalize_name(&column.name);
    let is_text = matches!(column.ty, Type::Text(_) | Type::Bytes(_) | Type::Other);
    let is_credential = regex_is_match!("password|passwd|passphrase|pwd|passhash|^salt$", &name)
        || regex_is_match!("(secret|token|apikey|privatekey|secretkey)(hash)?$", &name);
    let is_card_data = regex_is_match!("(card|^cc)(number|num|no)$|^(creditcard|pan|pin|pincode)$|cvv|^cvc", &name);
    is_text && is_credential || (is_text || column.is_whole_number()) && is_card_data
}

pub fn is_key_or_reference(table: &Table, column: &Column) -> bool {
    is_reference(table, &column.name) || find_key(table).is_some_and(|key| key.contains(&column.name))
}

pub fn is_reference(table: &Table, column_name: &String) -> bool {
    table.foreign_keys.iter().any(|foreign_key| foreign_key.columns.contains(column_name))
}

/// The primary key, or else the first unique index without a nullable column.
pub fn find_key(table: &Table) -> Option<&[String]> {
    let has_nullable_column =
        |names: &[String]| table.columns.iter().any(|column| column.nullable && names.contains(&column.name));
    table.primary_key().or_else(|| {
        let index = table.indexes.iter().find(|index| index.unique && !has_nullable_column(&index.columns))?;
        Some(&index.columns)
    })
}

/// A key cannot be excluded, so such a table is written as a comment.
pub fn has_sensitive_key(table: &Table) -> bool {
    let key = find_key(table).unwrap_or_default();
    let is_sensitive_key = |column: &Column| key.contains(&column.name) && is_sensitive(column);
    table.columns.iter().any(is_sensitive_key) || table.columns.iter().all(is_sensitive)
}

pub fn find_cursor_column(table: &Table) -> Option<&str> {
    let cursor = table.columns.iter().find(|column| {
        let is_row_version = column.ty == Type::Bytes(Some(8)) && column.computed;
        is_row_version || classify_time(column) == Some(TimeRole::LastWrite)
    })?;
    Some(&cursor.name)
}

/// The column that dates a fact: one in its key, or else the first of the event times, preferably a mandatory one.
pub fn find_event_time(table: &Table) -> Option<&Column> {
    let key = find_key(table).unwrap_or_default();
    let key_time = table.columns.iter().find(|column| column.ty.is_date_or_timestamp() && key.contains(&column.name));
    let is_candidate = |column: &&Column| {
        matches!(classify_time(column), Some(TimeRole::Event | TimeRole::Creation | TimeRole::Start))
    };
    key_time.or_else(|| table.columns.iter().filter(is_candidate).min_by_key(|column| column.nullable))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_and_card_numbers_are_sensitive_and_similar_names_are_not() {
        let is_sensitive_text = |name: &str| is_sensitive(&Column::new(name, Type::TEXT));
        for name in ["password", "PasswordSalt", "user_pwd", "api_key", "reset_token", "CardNumber", "cc_no", "CVV2"] {
            assert!(is_sensitive_text(name), "{name}");
        }
        for name in ["card_type", "secretary", "company", "shipping", "token_type", "account_number", "acc_no"] {
            assert!(!is_sensitive_text(name), "{name}");
        }
        assert!(is_sensitive(&Column::new("card_number", Type::Int64)));
        assert!(!is_sensitive(&Column::new("password_changed_at", Type::INSTANT)));
    }

    #[test]
    fn credit_and_exchange_dates_are_not_last_write_times() {
        let classify = |name: &str| classify_time(&Column::new(name, Type::Date));
        assert_eq!(classify("credit_date"), Some(TimeRole::Event));
        assert_eq!(classify("exchange_date"), Some(TimeRole::Event));
        assert_eq!(classify("LastEditedWhen"), Some(TimeRole::LastWrite));
    }
}
