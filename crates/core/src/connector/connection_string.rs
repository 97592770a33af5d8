//! A connection string as the user wrote it, with `${NAME}` read from the environment. Its password is never displayed.

use std::fmt;
use std::path::{Path, PathBuf};

use lazy_regex::{Captures, Lazy, Regex, regex};

use crate::{Error, Result};

/// A variable in the place of a login or password is kept out of the text and put back, with [`ConnectionString::reveal`],
/// once the text has been parsed. That way it needs no escaping in any syntax.
#[derive(Clone)]
pub struct ConnectionString {
    text: String,
    secrets: Vec<String>,
    directory: PathBuf,
}

impl ConnectionString {
    /// Relative paths are relative to `directory`.
    pub fn new(template: &str, directory: &Path) -> Result<Self> {
        Self::expand(template, directory, |name| std::env::var(name).ok())
    }

    fn expand(template: &str, directory: &Path, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let (mut text, mut secrets) = (String::new(), Vec::new());
        let mut rest = template.trim();
        while let Some((before, name, after)) = find_next_variable(rest) {
            // Whatever else stands there may be part of a password.
            if !lazy_regex::regex_is_match!(r"^\w+$", name) {
                return Err(Error::setup(
                    "the url has a `${` that starts no variable",
                    "write ${NAME}, with only letters, digits and _",
                ));
            }
            let value = variable(name).ok_or_else(|| {
                Error::setup(format!("the environment variable {name} is not set"), format!("set {name} and run again"))
            })?;
            text.push_str(before);
            if is_credential(&text, after) {
                text.push_str(&build_secret_placeholder(secrets.len()));
                secrets.push(value);
            } else {
                text.push_str(value.trim());
            }
            rest = after;
        }
        Ok(Self { text: text + rest, secrets, directory: directory.to_owned() })
    }

    /// May hold a password that was typed in place: never print it.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// One parsed part of the text, with its variables put back.
    pub fn reveal_secrets(&self, part: &str) -> String {
        self.secrets
            .iter()
            .enumerate()
            .fold(part.to_owned(), |part, (index, secret)| part.replace(&build_secret_placeholder(index), secret))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }
}

impl fmt::Debug for ConnectionString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Address(..)")
    }
}

/// `url` with `${variable}` in place of each password that is typed in it.
pub fn replace_password(url: &str, variable: &str) -> String {
    static IN_URL: &Lazy<Regex> = regex!(r"^([^=]*://[^:/@]*:)(.+)(@[^@]*)$");
    static AS_KEY: &Lazy<Regex> = regex!(
        r#"(?i)((?:password|pwd|access[ _+]?token)\s*=\s*)('(?:[^'\\]|\\.|'')*'|"(?:[^"]|"")*"|\{(?:[^}]|\}\})*\}|[^;&]*[^;&\s])()"#
    );
    static AS_WORD: &Lazy<Regex> = regex!(r"(?i)(password\s*=\s*)('(?:[^'\\]|\\.)*'|(?:\\.|\S)+)()");
    let replace = |parts: &Captures<'_>| match find_next_variable(&parts[2]) {
        Some(_) => parts[0].to_owned(),
        None => format!("{}${{{variable}}}{}", &parts[1], &parts[3]),
    };
    let keyed = if url.contains(';') || url.contains("://") { AS_KEY } else { AS_WORD };
    IN_URL.replace(&keyed.replace_all(url, replace), replace).into_owned()
}

fn build_secret_placeholder(index: usize) -> String {
    format!("nightload-secret-{index}-")
}

fn find_next_variable(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once("${")?;
    rest.split_once('}').map(|(name, after)| (before, name.trim(), after))
}

fn is_credential(before: &str, after: &str) -> bool {
    let in_user_info =
        before.split_once("://").is_some_and(|(_, rest)| !rest.contains(['@', '/'])) && after.contains('@');
    let key = before.rsplit_once('=').map_or("", |(key, _)| key.trim_end()).to_lowercase();
    in_user_info || ["password", "pwd", "token", "user", "user id", "uid"].iter().any(|name| key.ends_with(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typed_password_is_replaced_in_every_syntax() {
        for (typed, written) in [
            ("postgres://etl:p@ss/w@db1/shop", "postgres://etl:${P}@db1/shop"),
            ("postgres://db1/shop?password=x&user=etl", "postgres://db1/shop?password=${P}&user=etl"),
            ("host=db1 password='a b' user=etl", "host=db1 password=${P} user=etl"),
            ("host=db1 password=ab user=etl", "host=db1 password=${P} user=etl"),
            ("Server=db1;PWD=\"a;b\";User ID=etl", "Server=db1;PWD=${P};User ID=etl"),
            ("Server=db1;Access Token=eyJ0.e30.c2ln", "Server=db1;Access Token=${P}"),
            ("sqlserver://db1/shop?AccessToken=eyJ0.e30.c2ln", "sqlserver://db1/shop?AccessToken=${P}"),
            ("Server=db1;AccessTokenCommand=get-token", "Server=db1;AccessTokenCommand=get-token"),
            ("postgres://etl:${OWN}@db1:5432/shop", "postgres://etl:${OWN}@db1:5432/shop"),
            ("postgres://etl@db1:5432/shop", "postgres://etl@db1:5432/shop"),
        ] {
            assert_eq!(replace_password(typed, "P"), written);
        }
    }

    #[test]
    fn a_password_needs_no_escaping_and_other_variables_are_plain_text() {
        let nasty = "p@ss:/?#;' \"%41";
        let variable = |name: &str| Some(if name == "P" { nasty } else { "db1:5433" }.to_owned());
        for template in ["postgres://etl:${P}@${H}/shop", "Server=${H};Password=${P};", "host=${H} password='${P}'"] {
            let address = ConnectionString::expand(template, Path::new(""), variable).unwrap();
            assert!(address.text().contains("db1:5433") && !address.text().contains(nasty));
            assert!(address.reveal_secrets(address.text()).contains(nasty));
        }
    }
}
