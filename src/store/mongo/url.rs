//! Adapts a connection string written for Atlas, Compass or another language's driver to the Rust driver.
//!
//! The Rust driver rejects every option that it does not implement, so options that cannot matter here, such as
//! `socketTimeoutMS`, are dropped first. Other unknown options are still rejected, since one may be a misspelt `tls`.

use mongodb::options::ConnectionString;

use crate::base::error::{Result, VARIABLE_INVALID};

/// The options to drop, in lower case. A name that ends in a dot is a prefix.
const WITHOUT_EFFECT: [&str; 30] = [
    // An index build must not time out, and the server itself ends a transaction that is too slow.
    "sockettimeoutms",
    "timeoutms",
    "wtimeout",
    // Reads always go to the primary, and a majority confirms every write.
    "readpreference",
    "readpreferencetags",
    "maxstalenessseconds",
    "slaveok",
    "readconcernlevel",
    "w",
    "journal",
    "wtimeoutms",
    "safe",
    "fsync",
    // Values are passed on as bytes.
    "uuidrepresentation",
    "tz_aware",
    // Other drivers' pools, sockets and parsers.
    "waitqueuemultiple",
    "waitqueuesize",
    "maxlifetimems",
    "poolsize",
    "keepalive",
    "autoreconnect",
    "serverselectiontryonce",
    "socketcheckintervalms",
    "streamtype",
    "ipv6",
    "usenewurlparser",
    "useunifiedtopology",
    // This driver makes no OCSP requests, and the old shell prints a Kerberos name whatever the mechanism.
    "tlsdisableocspendpointcheck",
    "gssapiservicename",
    // Studio 3T's own settings.
    "3t.",
];
const FORMER_NAMES: [(&str, &str); 2] =
    [("ssl_ca_certs", "tlscafile"), ("sslinvalidhostnameallowed", "tlsallowinvalidhostnames")];
const COMPRESSORS: [&str; 3] = ["snappy", "zlib", "zstd"];

/// No `Debug`: it may hold a password.
#[derive(Clone)]
pub struct Url {
    /// The connection string in a form that the driver accepts.
    pub text: String,
    /// `tlsAllowInvalidHostnames`. The driver has this setting, but does not read it from a URL.
    pub allows_any_host_name: bool,
}

impl Url {
    pub fn parse(url: &str) -> Result<Self> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let mut options = Vec::<(&str, String)>::new();
        for written in query.split('&').filter(|written| !written.is_empty()) {
            let fresh = translate(written).filter(|option| options.iter().all(|(_, known)| known != option));
            options.extend(fresh.map(|option| (written, option)));
        }
        let count = options.len();
        options.retain(|(_, option)| option != "tlsallowinvalidhostnames=true");

        let with_first = |count: usize| {
            let query: Vec<_> = options[..count].iter().map(|(_, option)| option.as_str()).collect();
            if count == 0 { base.to_owned() } else { format!("{base}?{}", query.join("&")) }
        };
        let text = with_first(options.len());
        if ConnectionString::parse(&text).is_ok() {
            return Ok(Self { text, allows_any_host_name: options.len() < count });
        }
        // The driver's error may quote the password, so find the bad option here. Do not name it if the query has an
        // "@": the password may then have an unescaped "?", and the name would be part of the password.
        let accepted = (0..options.len()).rfind(|count| ConnectionString::parse(with_first(*count)).is_ok());
        let culprit = accepted.and_then(|count| options[count].0.split_once('=')).filter(|_| !query.contains('@'));
        Err(match culprit {
            Some((name, _)) => VARIABLE_INVALID.error(format_args!(
                "MONGODB_URL: the option {name:.40} is not known, has a bad value or contradicts the rest; \
                 correct it or remove it"
            )),
            None => VARIABLE_INVALID.error(
                "MONGODB_URL is not a MongoDB connection string, such as mongodb://host:27017/database; \
                 check its options, and percent-encode special characters in the password",
            ),
        })
    }
}

/// Rewrites one `name=value` in the driver's spelling. Returns `None` if the option has no effect.
fn translate(option: &str) -> Option<String> {
    let Some((name, value)) = option.split_once('=') else { return Some(option.to_owned()) };
    let (name, lower) = (name.to_ascii_lowercase(), value.to_ascii_lowercase());
    let name = FORMER_NAMES.iter().find(|(former, _)| *former == name).map_or(name.as_str(), |(_, present)| present);
    let is_listed = |entry: &&str| *entry == name || entry.ends_with('.') && name.starts_with(entry);
    match (name, lower.as_str()) {
        _ if WITHOUT_EFFECT.iter().any(is_listed) => None,
        ("authmechanism", "default") | ("tlsallowinvalidhostnames", "false") => None,
        // Other drivers ignore a compressor that they do not know, such as the old shell's "disabled".
        ("compressors", list) => {
            let list = list.replace("%2c", ",");
            let known: Vec<_> = list.split(',').filter(|compressor| COMPRESSORS.contains(compressor)).collect();
            (!known.is_empty()).then(|| format!("{name}={}", known.join(",")))
        }
        (_, "true" | "false") => Some(format!("{name}={lower}")),
        _ => Some(format!("{name}={value}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: &str = "mongodb://user:hunter2@127.0.0.1:1/shop";

    #[test]
    fn options_from_other_tools_are_translated_or_dropped() {
        for (written, expected) in [
            ("?retryWrites=true&w=majority&appName=Cluster0", "?retrywrites=true&appname=Cluster0"),
            ("?socketTimeoutMS=1&timeoutMS=1&uuidRepresentation=standard&", ""),
            ("?compressors=disabled&gssapiServiceName=mongodb", ""),
            ("?compressors=lz4%2CZSTD,zlib&zlibCompressionLevel=1", "?compressors=zstd,zlib&zlibcompressionlevel=1"),
            ("?authMechanism=DEFAULT&3t.uriVersion=3&ssl=True&ssl=true", "?ssl=true"),
            ("?ssl_ca_certs=CA.pem&readPreference=secondary&maxStalenessSeconds=1", "?tlscafile=CA.pem"),
            ("?tlsAllowInvalidHostnames=false", ""),
        ] {
            let url = Url::parse(&format!("{BASE}{written}")).unwrap_or_else(|error| panic!("{written}: {error}"));
            assert_eq!((url.text, url.allows_any_host_name), (format!("{BASE}{expected}"), false));
        }
        assert!(Url::parse(&format!("{BASE}?tls=true&tlsAllowInvalidHostnames=true")).unwrap().allows_any_host_name);
    }

    #[test]
    fn a_refusal_names_the_option_and_never_the_password() {
        for (url, expected) in [
            (format!("{BASE}?w=1&tsl=true&appName=a"), "the option tsl "),
            (format!("{BASE}?maxPoolSize=hunter2"), "the option maxPoolSize "),
            (format!("{BASE}?tls=true&ssl=false"), "the option ssl "),
            ("mongodb://user:12?hunter2=a@127.0.0.1/shop".to_owned(), "percent-encode"),
        ] {
            let message = Url::parse(&url).err().unwrap_or_else(|| panic!("{url} was accepted")).message;
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }
}
