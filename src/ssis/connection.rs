//! Connection managers. Only settings that are known to be no secret are ever kept.

use nightload_connectors::sqlserver::client::{parse_settings, resolve_key};

use super::xml::{Element, ElementExt};

/// The settings that are kept, as they are written to the package file.
const KEPT_KEYS: [&str; 6] = [
    "Integrated Security",
    "Encrypt",
    "TrustServerCertificate",
    "ApplicationIntent",
    "MultiSubnetFailover",
    "Failover Partner",
];
const PROVIDERS: [&str; 3] = ["SQLNCLI", "SQLOLEDB", "MSOLEDBSQL"];

/// The default is a database that the packages do not name.
#[derive(Debug, Clone, Default)]
pub struct Database {
    server: String,
    pub name: String,
    /// `None` for a Windows login.
    user: Option<String>,
    settings: Vec<(&'static str, String)>,
}

/// Two connection managers, one for OLE DB and one for ADO.NET, often lead to one database.
impl PartialEq for Database {
    fn eq(&self, other: &Self) -> bool {
        let normalize_server = |database: &Self| {
            let server = database.server.to_lowercase().replace(' ', "");
            let server = server.trim_start_matches("tcp:").trim_end_matches(",1433");
            let (host, rest) = server.split_at(server.find(['\\', ',']).unwrap_or(server.len()));
            format!("{}{rest}", if matches!(host, "." | "(local)" | "127.0.0.1") { "localhost" } else { host })
        };
        normalize_server(self) == normalize_server(other) && self.name.to_lowercase() == other.name.to_lowercase()
    }
}

impl Database {
    /// Another database of the same server.
    pub fn with_name(&self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self.clone() }
    }

    pub fn is_known(&self) -> bool {
        !self.server.is_empty()
    }

    pub fn needs_password(&self) -> bool {
        self.user.is_some()
    }

    /// A connection string that reads its password from the environment.
    pub fn format_url(&self, variable: &str, trust_certificate: bool) -> String {
        let mut settings = vec![("Server", self.server.clone()), ("Database", self.name.clone())];
        settings.extend(
            self.user.iter().flat_map(|user| [("User ID", user.clone()), ("Password", format!("${{{variable}}}"))]),
        );
        settings.extend(
            self.settings.iter().filter(|(key, _)| !trust_certificate || *key != "TrustServerCertificate").cloned(),
        );
        settings.extend(trust_certificate.then(|| ("TrustServerCertificate", "true".to_owned())));
        let format_item =
            |(key, value): &(&str, String)| match value.contains([';', '"', '\'']) || value.starts_with('{') {
                true => format!("{key}=\"{}\"", value.replace('"', "\"\"")),
                false => format!("{key}={value}"),
            };
        settings.iter().map(format_item).collect::<Vec<_>>().join(";")
    }
}

#[derive(Clone)]
pub struct ConnectionManager {
    pub name: String,
    pub id: String,
    /// Or why there is none.
    pub database: Result<Database, &'static str>,
    /// Whether SSIS computes its settings at run time.
    pub computed: bool,
}

impl ConnectionManager {
    pub fn read(element: Element<'_>) -> Self {
        let text = element
            .find_first("ObjectData/ConnectionManager")
            .map_or("", |inner| inner.get_attribute("ConnectionString"));
        Self {
            name: element.get_attribute("ObjectName").to_owned(),
            id: element.get_attribute("DTSID").to_owned(),
            database: parse_database(element.get_attribute("CreationName"), text),
            computed: element.find_first("PropertyExpression").is_some(),
        }
    }
}

fn parse_database(kind: &str, text: &str) -> Result<Database, &'static str> {
    const UNSUPPORTED_PROVIDER: &str = "is not an OLE DB or ADO.NET connection to SQL Server";
    if !kind.to_uppercase().contains("OLEDB") && !kind.contains("SqlClient") {
        return Err(UNSUPPORTED_PROVIDER);
    }
    let pairs = parse_settings(text).map_err(|_| "has a connection string that cannot be read")?;
    let setting = |name: &str| {
        let found = pairs.iter().rfind(|(key, _)| resolve_key(key) == resolve_key(name));
        found.map(|(_, value)| value.clone()).filter(|value| !value.is_empty())
    };
    let provider = setting("Provider").map(|provider| provider.to_uppercase());
    if provider.is_some_and(|provider| !PROVIDERS.iter().any(|known| provider.starts_with(known))) {
        return Err(UNSUPPORTED_PROVIDER);
    }
    let uses_windows_login = setting("Integrated Security")
        .is_some_and(|value| ["true", "yes", "sspi"].contains(&value.to_lowercase().as_str()));
    Ok(Database {
        server: setting("Server").ok_or("names no server")?,
        name: setting("Database").ok_or("names no database")?,
        user: setting("User ID").filter(|_| !uses_windows_login),
        settings: KEPT_KEYS.into_iter().filter_map(|name| Some((name, setting(name)?))).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_and_unknown_settings_are_dropped() {
        let text = r#"Data Source=db\erp;User ID='o''k;x';PWD="se;cret";Initial Catalog=Shop;Extended Properties="pwd=secret""#;
        let url = parse_database("OLEDB", text).unwrap().format_url("P", true);
        assert_eq!(url, r#"Server=db\erp;Database=Shop;User ID="o'k;x";Password=${P};TrustServerCertificate=true"#);
        assert!(parse_database("OLEDB", "Provider=OraOLEDB.Oracle.1;Data Source=a;Initial Catalog=b").is_err());
    }

    #[test]
    fn spellings_of_one_server_are_one_database() {
        let parse = |server: &str| parse_database("OLEDB", &format!("Server={server};Database=Shop")).unwrap();
        assert_eq!(parse("."), parse("tcp:LOCALHOST,1433"));
        assert_eq!(parse(r"(local)\a"), parse(r".\A"));
        assert_ne!(parse(r".\a"), parse("."));
    }
}
