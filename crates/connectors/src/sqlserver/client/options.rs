//! Parses URLs, and ADO.NET, OLE DB, ODBC and JDBC connection strings.
//!
//! Invariant: no error message repeats any part of the input, since a stray `;` or `@` can put a password anywhere.

use mssql_tds::connection::client_context::{ClientContext, TdsAuthenticationMethod};
use mssql_tds::core::EncryptionSetting;
use mssql_tds::message::login_options::ApplicationIntent;
use nightload_core::connector::ConnectionString;
use nightload_core::model::name;
use nightload_core::{Error, Result};
use percent_encoding::percent_decode_str;

use super::access_token::{TokenCommand, parse_token};

/// Each key that has aliases, and those aliases, as `normalize_key` returns them.
const KEY_ALIASES: [(&str, &[&str]); 10] = [
    ("server", &["datasource", "address", "addr", "networkaddress"]),
    ("instance", &["instancename"]),
    ("port", &["portnumber"]),
    ("database", &["initialcatalog", "databasename"]),
    ("userid", &["uid", "user", "username"]),
    ("password", &["pwd"]),
    ("integratedsecurity", &["trustedconnection"]),
    ("encrypt", &["useencryptionfordata"]),
    ("applicationname", &["app"]),
    ("connecttimeout", &["connectiontimeout", "logintimeout", "timeout"]),
];
/// Settings of other drivers that make no difference here.
const IGNORED_KEYS: &str = "provider driver autotranslate persistsecurityinfo pooling minpoolsize maxpoolsize \
    multipleactiveresultsets marsconnection connectretrycount connectretryinterval commandtimeout workstationid wsid \
    connectionlifetime loadbalancetimeout enlist packetsize networklibrary net currentlanguage language \
    datatypecompatibility oledbservices tagwithcolumncollationwhenpossible useprocedureforprepare \
    transparentnetworkipresolution asynchronousprocessing typesystemversion poolblockingperiod ipaddresspreference \
    keepalive keepaliveinterval querytimeout ansinpw quotedid regional usefmtonly longasmax \
    sendstringparametersasunicode selectmethod responsebuffering lastupdatecount xopenstates locktimeout sockettimeout \
    cancelquerytimeout sendtimeasdatetime sendtemporaldatatypesasstringforbulkcopy datetimeparametertype \
    disablestatementpooling statementpoolingcachesize serverpreparedstatementdiscardthreshold preparemethod \
    enableprepareonfirstpreparedstatementcall usebulkcopyforbatchinsert delayloadinglobs maxresultbuffer \
    servernameasace calcbigdecimalprecision usedefaultjaasconfig jaasconfigurationname authenticationscheme \
    sslprotocol truststore truststorepassword truststoretype";
const SUGGESTED_KEYS: [&str; 10] = [
    "AccessToken",
    "AccessTokenCommand",
    "Server",
    "Database",
    "Initial Catalog",
    "User ID",
    "Password",
    "Integrated Security",
    "Encrypt",
    "TrustServerCertificate",
];
const PACKET_BYTES: u16 = 16_000;

type Settings = Vec<(String, String)>;

#[derive(Clone)]
pub struct ConnectionOptions {
    pub context: ClientContext,
    /// Gives the access token that `context` lacks.
    pub(super) token_command: Option<TokenCommand>,
}

pub fn accepts(connection_string: &str) -> bool {
    match split_scheme(connection_string) {
        Some((scheme, _)) => ["sqlserver", "mssql", "jdbc:sqlserver"].contains(&scheme.as_str()),
        None => connection_string
            .split(';')
            .filter_map(|part| part.split_once('='))
            .any(|(key, _)| resolve_key(key) == "server"),
    }
}

/// The character that precedes a setting which is appended to `connection_string`.
pub fn get_setting_separator(connection_string: &ConnectionString) -> char {
    let Some((_, rest)) = split_scheme(connection_string.text()).filter(|(scheme, _)| !scheme.starts_with("jdbc"))
    else {
        return ';';
    };
    let address = rest.rsplit_once('@').map_or(rest, |(_, address)| address);
    if address.contains('?') { '&' } else { '?' }
}

pub fn parse_options(connection_string: &ConnectionString) -> Result<ConnectionOptions> {
    let settings = match split_scheme(connection_string.text()) {
        Some((scheme, rest)) if scheme.starts_with("jdbc") => {
            let (host, rest) = rest.split_once(';').unwrap_or((rest, ""));
            [vec![("server".to_owned(), normalize_host(host))], parse_settings(rest)?].concat()
        }
        Some((_, rest)) => parse_url(rest)?,
        None => parse_settings(connection_string.text())?,
    };
    let mut context = ClientContext::with_data_source("");
    context.application_name = "nightload".to_owned();
    context.packet_size = PACKET_BYTES;
    context.encryption_options.mode = EncryptionSetting::Required;
    // The driver would reconnect unnoticed, without our lock and temporary tables.
    context.connect_retry_count = 0;
    let mut instance = String::new();
    let mut port = String::new();
    let mut token_command = None;
    for (index, (key, value)) in settings.iter().enumerate() {
        let value = connection_string.reveal_secrets(value);
        match resolve_key(key).as_str() {
            "instance" => instance = format!("\\{value}"),
            "port" => port = format!(",{value}"),
            "accesstokencommand" => {
                token_command =
                    Some(TokenCommand { command_line: value, directory: connection_string.directory().into() });
            }
            _ => apply_setting(&mut context, key, value, connection_string)
                .map_err(|error| error.add_context(format!("setting {}", index + 1)))?,
        }
    }
    if context.data_source.is_empty() {
        return Err(build_malformed_error("it names no server"));
    }
    context.data_source = normalize_data_source(&format!("{}{instance}{port}", context.data_source))?;
    select_authentication(&mut context, token_command.is_some())?;
    Ok(ConnectionOptions { context, token_command })
}

/// Requires exactly one way to log in, and selects access tokens if that is the one.
fn select_authentication(context: &mut ClientContext, has_token_command: bool) -> Result<()> {
    let has_login = !context.user_name.is_empty() || context.tds_authentication_method == TdsAuthenticationMethod::SSPI;
    let remedy = "give one of: a user and password, Integrated Security=true, AccessToken or AccessTokenCommand";
    match [has_login, context.access_token.is_some(), has_token_command] {
        [false, false, false] => Err(Error::setup("the url names no login", remedy)),
        [true, false, false] => Ok(()),
        [true, _, _] | [_, true, true] => Err(Error::setup("the url names more than one way to log in", remedy)),
        _ if context.encryption_options.mode == EncryptionSetting::PreferOff => {
            Err(Error::setup("an access token needs an encrypted connection", "remove Encrypt=false from the url"))
        }
        _ => {
            context.tds_authentication_method = TdsAuthenticationMethod::AccessToken;
            Ok(())
        }
    }
}

fn apply_setting(
    context: &mut ClientContext,
    key: &str,
    value: String,
    connection_string: &ConnectionString,
) -> Result<()> {
    let word = normalize_key(&value);
    let tls = &mut context.encryption_options;
    let parse_boolean = || match word.as_str() {
        "true" | "yes" | "sspi" | "mandatory" | "1" => Ok(true),
        "false" | "no" | "optional" | "0" => Ok(false),
        _ => Err(build_malformed_error("its value must be true or false")),
    };
    match resolve_key(key).as_str() {
        "server" => context.data_source = value,
        "database" => context.database = value,
        "userid" => context.user_name = value,
        "password" => context.password = value,
        "integratedsecurity" => {
            context.tds_authentication_method =
                if parse_boolean()? { TdsAuthenticationMethod::SSPI } else { TdsAuthenticationMethod::Password };
        }
        "authentication" if word == "sqlpassword" => {}
        "authentication" => {
            let remedy = "for a Microsoft Entra login, replace it with AccessToken or AccessTokenCommand";
            return Err(Error::setup("`Authentication` can only be SqlPassword", remedy));
        }
        "accesstoken" => {
            let token =
                parse_token(&value).ok_or_else(|| build_malformed_error("its value must be one access token"))?;
            context.access_token = Some(token);
        }
        "encrypt" if word == "strict" && normalize_key(key) == "encrypt" => tls.mode = EncryptionSetting::Strict,
        "encrypt" => {
            tls.mode = if parse_boolean()? { EncryptionSetting::Required } else { EncryptionSetting::PreferOff };
        }
        "trustservercertificate" => tls.trust_server_certificate = parse_boolean()?,
        "hostnameincertificate" => tls.host_name_in_cert = Some(value),
        "servercertificate" => tls.server_certificate = Some(connection_string.directory().join(value)),
        "serverspn" => context.server_spn = Some(value),
        "applicationname" => context.application_name = value,
        "applicationintent" if word == "readonly" => context.application_intent = ApplicationIntent::ReadOnly,
        "applicationintent" if word == "readwrite" => context.application_intent = ApplicationIntent::ReadWrite,
        "applicationintent" => return Err(build_malformed_error("its value must be ReadOnly or ReadWrite")),
        "multisubnetfailover" => context.multi_subnet_failover = Some(parse_boolean()?),
        "failoverpartner" => context.failover_partner = value,
        "connecttimeout" => {
            context.connect_timeout =
                word.parse().map_err(|_| build_malformed_error("its value must be a number of seconds"))?;
        }
        ignored if IGNORED_KEYS.split_whitespace().any(|known| known == ignored) => {}
        _ => {
            let error = build_malformed_error("its key is not one that nightload knows");
            return Err(match name::find_nearest_name(key, SUGGESTED_KEYS.into_iter()) {
                Some(known) => error.remedy(format!("did you mean `{known}`?")),
                None => error,
            });
        }
    }
    Ok(())
}

/// Checks `[protocol:]host[\instance][,port]`, which the driver's messages may repeat.
fn normalize_data_source(server: &str) -> Result<String> {
    let (host, port) = server.split_once(',').map_or((server, None), |(host, port)| (host, Some(port.trim())));
    if port.is_some_and(|port| port.parse::<u16>().is_err()) || host.contains(['@', '=', '/']) {
        return Err(build_malformed_error("its server is not `host`, `host\\instance` or `host,port`"));
    }
    // The driver refuses the default instance's own name.
    let host = match host.trim().rsplit_once('\\') {
        Some((machine, instance)) if instance.eq_ignore_ascii_case("mssqlserver") => machine,
        _ => host.trim(),
    };
    Ok(port.map_or_else(|| host.to_owned(), |port| format!("{host},{port}")))
}

fn split_scheme(connection_string: &str) -> Option<(String, &str)> {
    let (scheme, rest) = connection_string.split_once("://").filter(|(scheme, _)| !scheme.contains('='))?;
    Some((scheme.to_lowercase(), rest))
}

/// Reads `[user[:password]@]host[\instance][:port][/database][?key=value&…]`.
fn parse_url(text: &str) -> Result<Settings> {
    let (credentials, rest) = text.rsplit_once('@').unwrap_or(("", text));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (host, database) = rest.split_once('/').unwrap_or((rest, ""));
    let host = normalize_host(host);
    let mut parts = Vec::new();
    for part in query.split(['&', ';']).filter(|part| !part.is_empty()) {
        parts.push(part.split_once('=').ok_or_else(|| build_malformed_error("a setting after `?` has no `=`"))?);
    }
    let fixed = [("server", host.as_str()), ("database", database), ("user", user), ("password", password)];
    parts.extend(fixed.into_iter().filter(|(_, value)| !value.is_empty()));
    let decoded = |part| {
        percent_decode_str(part).decode_utf8().map_err(|_| build_malformed_error("its `%` escapes are not UTF-8"))
    };
    parts.into_iter().map(|(key, value)| Ok((decoded(key)?.replace('+', " "), decoded(value)?.into_owned()))).collect()
}

/// `host:port` as `host,port`, and an IPv6 address without its brackets.
fn normalize_host(host: &str) -> String {
    let host = match host.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
        Some((host, port)) => format!("{host},{port}"),
        None => host.to_owned(),
    };
    host.replace(['[', ']'], "")
}

/// Reads `key=value;…`, where a value may be in single quotes, double quotes or braces.
pub fn parse_settings(text: &str) -> Result<Settings> {
    let mut settings = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches(|c: char| c == ';' || c.is_whitespace());
        if rest.is_empty() {
            return Ok(settings);
        }
        let build_error = |reason| build_malformed_error(reason).add_context(format!("setting {}", settings.len() + 1));
        let (key, after) =
            rest.split_once('=').filter(|(key, _)| !key.contains(';')).ok_or_else(|| build_error("it has no `=`"))?;
        let (value, after) = parse_value(after.trim_start()).ok_or_else(|| build_error("its quotes do not match"))?;
        settings.push((key.trim().to_owned(), value));
        rest = after;
    }
}

fn parse_value(text: &str) -> Option<(String, &str)> {
    let close = match text.chars().next() {
        Some('{') => '}',
        Some(quote @ ('\'' | '"')) => quote,
        _ => {
            let (value, rest) = text.split_once(';').unwrap_or((text, ""));
            return Some((value.trim_end().to_owned(), rest));
        }
    };
    let (value, rest) = name::split_at_closing_quote(&text[1..], close)?;
    (rest.is_empty() || rest.starts_with(';')).then_some((value, rest))
}

fn normalize_key(word: &str) -> String {
    word.to_lowercase().replace(|c: char| c == '_' || c.is_whitespace(), "")
}

/// Returns one name for all aliases of `key`, in lower case and without spaces and underscores.
pub fn resolve_key(key: &str) -> String {
    let key = normalize_key(key);
    match KEY_ALIASES.iter().find(|(_, aliases)| aliases.contains(&key.as_str())) {
        Some((name, _)) => (*name).to_owned(),
        None => key,
    }
}

fn build_malformed_error(reason: &str) -> Error {
    Error::setup(
        format!("the url cannot be read: {reason}"),
        "write sqlserver://user:password@host:port/database or Server=host;Database=name;User ID=user;Password=…, \
         and give a password that has special characters as ${NAME}",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_text(text: &str) -> Result<ClientContext> {
        parse_options(&ConnectionString::new(text, std::path::Path::new(""))?).map(|options| options.context)
    }

    #[test]
    fn every_syntax_gives_the_same_options() {
        for text in [
            "sqlserver://etl:p%3B%27w@db1:1444/my%20shop",
            "MSSQL://db1/my shop?port=1444&user+id=etl&password=p%3B'w",
            "Server=tcp:db1,1444;Database=my shop;User ID=etl;Password=\"p;'w\"",
            " data source = db1, 1444 ; Initial Catalog='my shop';UID=etl;PWD='p;''w';;Pooling=false;",
            "Provider=SQLNCLI11.1;Data Source=db1,1444;Initial Catalog=my shop;User ID=etl;Password=\"p;'w\";Auto Translate=False",
            "Driver={ODBC Driver 18 for SQL Server};Server=db1\\MSSQLSERVER,1444;Database=my shop;Uid=etl;Pwd={p;'w}",
            "jdbc:sqlserver://db1:1444;databaseName=my shop;user=etl;password={p;'w}",
            "jdbc:sqlserver://db1:1444;databaseName=my shop;user=etl;password={p;'w};sendStringParametersAsUnicode=false;selectMethod=cursor",
        ] {
            let context = parse_text(text).unwrap();
            assert!(accepts(text), "{text}");
            assert_eq!(context.data_source.trim_start_matches("tcp:"), "db1,1444", "{text}");
            assert_eq!([context.database.as_str(), &context.user_name, &context.password], ["my shop", "etl", "p;'w"]);
            assert_eq!(context.encryption_options.mode, EncryptionSetting::Required);
            assert!(!context.encryption_options.trust_server_certificate);
        }
        assert!(!accepts("host=db1 dbname=shop") && !accepts("postgres://db1/shop?server=x"));
    }

    #[test]
    fn named_instances_and_integrated_logins() {
        for text in [
            "Server=db1\\SALES;Integrated Security=SSPI",
            "sqlserver://db1%5CSALES?trusted_connection=yes",
            "sqlserver://db1?instance=SALES&IntegratedSecurity=true",
        ] {
            let context = parse_text(text).unwrap();
            assert_eq!(context.data_source, "db1\\SALES");
            assert!(context.tds_authentication_method == TdsAuthenticationMethod::SSPI);
        }
        assert_eq!(parse_text("sqlserver://a:b@[::1]:1444").unwrap().data_source, "::1,1444");
        let misspelt = parse_text("Server=a;User ID=b;Pasword=c").err().unwrap().to_string();
        assert!(misspelt.contains("setting 3") && misspelt.contains("did you mean `Password`"), "{misspelt}");
    }

    #[test]
    fn an_access_token_excludes_other_logins_and_needs_encryption() {
        let context = parse_text("Server=db1;Access Token=' eyJ0.e30.c2ln\r\n'").unwrap();
        assert!(context.tds_authentication_method == TdsAuthenticationMethod::AccessToken);
        assert_eq!(context.access_token.as_deref(), Some("eyJ0.e30.c2ln"));
        for (settings, expected) in [
            ("AccessToken=t;User ID=etl", "more than one way"),
            ("AccessTokenCommand=c;Integrated Security=true", "more than one way"),
            ("AccessToken=t;AccessTokenCommand=c", "more than one way"),
            ("AccessToken=t;Encrypt=false", "encrypted connection"),
            ("AccessToken=", "one access token"),
            ("Authentication=ActiveDirectoryDefault", "AccessTokenCommand"),
        ] {
            let error = parse_text(&format!("Server=db1;{settings}")).err().unwrap();
            assert!(error.exit_code() == 2 && error.to_string().contains(expected), "{settings}: {error}");
        }
    }

    #[test]
    fn no_input_panics_or_appears_in_an_error() {
        let fragments: Vec<_> =
            "sqlserver://|jdbc:sqlserver://|Server=|Password=|Encrypt=|User ID=|hunter2|;|=|'|\"|{|}|@|:|/|?|&|%|%FF|,|\\|[|é| "
                .split('|')
                .collect();
        let mut random = fastrand::Rng::with_seed(1);
        let mut error_count = 0;
        for _ in 0..20_000 {
            let text: String = (0..random.usize(1..12)).map(|_| fragments[random.usize(..fragments.len())]).collect();
            if let Err(error) = parse_text(&text) {
                assert!(!error.to_string().contains("hunter2"), "{text}");
                error_count += 1;
            }
        }
        assert!((1..20_000).contains(&error_count));
    }

    #[test]
    fn any_quoted_password_reads_back() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let password: String = (0..random.usize(..8))
                .filter_map(|_| random.choice(";='\"{} aé".chars().collect::<Vec<_>>()))
                .collect();
            for (open, close) in [("'", "'"), ("\"", "\""), ("{", "}")] {
                let text =
                    format!("Server=a;Password={open}{}{close};User=b", password.replace(close, &close.repeat(2)));
                assert_eq!(parse_text(&text).unwrap().password, password);
            }
        }
    }
}
