//! Parses connection strings with libpq, and builds the options of a connection.
//!
//! Invariant: no error message contains a password.

use std::ffi::CString;
use std::ptr;

use nightload_core::connector::ConnectionString;
use nightload_core::{Error, Result};
use pq_sys as pq;

use super::strings::{copy_c_string, to_c_string};

/// Used unless the connection string or the environment overrides them. Keepalives detect a dead peer.
const DEFAULT_OPTIONS: [(&str, &str); 5] = [
    ("connect_timeout", "10"),
    ("fallback_application_name", "nightload"),
    ("keepalives_idle", "20"),
    ("keepalives_interval", "10"),
    ("keepalives_count", "4"),
];

/// Returns the value that `connection_string` itself gives the connection option `name`.
pub fn read_option(connection_string: &ConnectionString, name: &str) -> Result<Option<String>> {
    let option = parse_options(connection_string.text())?.into_iter().find(|(key, _)| key == name);
    Ok(option.map(|(_, value)| connection_string.reveal_secrets(&value)))
}

/// Of several options with one key, libpq uses the last.
pub fn build_options(
    connection_string: &ConnectionString,
    overrides: &[(&str, &str)],
) -> Result<Vec<(CString, CString)>> {
    let has_timeout_variable = std::env::var_os("PGCONNECT_TIMEOUT").is_some();
    let mut options = Vec::new();
    for (key, value) in DEFAULT_OPTIONS {
        if key != "connect_timeout" || !has_timeout_variable {
            options.push((to_c_string(key)?, to_c_string(value)?));
        }
    }
    for (key, value) in parse_options(connection_string.text())? {
        options.push((to_c_string(&key)?, to_c_string(&connection_string.reveal_secrets(&value))?));
    }
    for (key, value) in overrides {
        options.push((to_c_string(key)?, to_c_string(value)?));
    }
    Ok(options)
}

/// Returns the options that a URL or a key=value string sets.
fn parse_options(text: &str) -> Result<Vec<(String, String)>> {
    // libpq's own message is omitted, since it quotes `text` with its password.
    let build_error = || {
        Error::setup(
            "the url is not a valid PostgreSQL address",
            "write postgres://user:${PASSWORD}@host:5432/database; a password in a variable needs no escaping",
        )
    };
    let normalized = match text.split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => format!("postgresql://{rest}"),
        _ => text.to_owned(),
    };
    let is_url = normalized.starts_with("postgresql://");
    let normalized = to_c_string(&normalized)?;
    // SAFETY: `normalized` outlives the call, which returns NULL or an array that the caller owns.
    let options = unsafe { take_options(pq::PQconninfoParse(normalized.as_ptr(), ptr::null_mut())) };
    let options = options.ok_or_else(build_error)?;
    // Parts of an unescaped password are parsed as these options, which error messages print.
    let may_leak_password = |(key, value): &(String, String)| match key.as_str() {
        "host" => value.rfind('@').is_some_and(|index| index > 0),
        "port" => !value.bytes().all(|byte| byte.is_ascii_digit() || byte == b','),
        "dbname" => is_url && value.contains('@'),
        _ => false,
    };
    if options.iter().any(may_leak_password) { Err(build_error()) } else { Ok(options) }
}

/// Copies the options that have a value, and frees `array`.
///
/// # Safety
///
/// `array` is NULL, or an array from libpq that the caller owns and does not use again.
pub unsafe fn take_options(array: *mut pq::PQconninfoOption) -> Option<Vec<(String, String)>> {
    if array.is_null() {
        return None;
    }
    let mut options = Vec::new();
    for index in 0.. {
        // SAFETY: the array ends with a NULL keyword, at which the loop stops. It owns its strings.
        let (key, value) = unsafe {
            let option = &*array.add(index);
            (copy_c_string(option.keyword), copy_c_string(option.val))
        };
        let Some(key) = key else { break };
        options.extend(value.map(|value| (key, value)));
    }
    // SAFETY: the caller passed ownership, and no reference into the array remains.
    unsafe { pq::PQconninfoFree(array) };
    Some(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mutated_connection_string_never_leaks_its_password() {
        let mut random = fastrand::Rng::with_seed(1);
        for sample in ["postgres://etl:hunter2@db1:5432/shop?sslmode=require", "host=db1 password='hunter2' user=etl"] {
            assert!(parse_options(sample).unwrap().contains(&("password".into(), "hunter2".into())));
            for _ in 0..5_000 {
                let mut mutated = sample.to_owned();
                for _ in 0..2 {
                    let index = mutated.floor_char_boundary(random.usize(..mutated.len()));
                    mutated.insert(index, random.choice(":/@?&=%'\\ [],\0é".chars().collect::<Vec<_>>()).unwrap());
                }
                assert!(
                    parse_options(&mutated).err().is_none_or(|error| !error.to_string().contains("hunter")),
                    "{mutated}"
                );
            }
        }
    }
}
