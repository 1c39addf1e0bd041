//! Redacting the secrets in a store. A request does so itself, so they do not cross the socket.

use onceward::{Codec, MessagePack};
use serde_json::{Value, json};

pub const REDACTED: &str = "[redacted]";

/// Webhook URLs and signing secrets.
const ENDPOINTS_TABLE: &str = "onceward-http/endpoints";
/// The responses that are replayed for idempotency keys, with their cookies and tokens.
const RESPONSES_TABLE: &str = "onceward-http/keys";

const CREDENTIAL_HEADERS: [&str; 6] =
    ["authorization", "proxy-authorization", "cookie", "set-cookie", "api-key", "x-api-key"];

#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretPolicy {
    #[default]
    Redact,
    Show,
}

impl SecretPolicy {
    pub fn redacts_table(self, table_name: &str) -> bool {
        self == Self::Redact && [ENDPOINTS_TABLE, RESPONSES_TABLE].contains(&table_name)
    }

    pub fn redacts_header(self, header_name: &str) -> bool {
        self == Self::Redact
            && CREDENTIAL_HEADERS.iter().any(|name| name.eq_ignore_ascii_case(header_name))
    }

    /// Returns `true` if an undecoded engine record may hold a credential header.
    #[cfg(feature = "client")]
    pub fn redacts_record(self, record: &[u8]) -> bool {
        let text = String::from_utf8_lossy(record).to_ascii_lowercase();
        self == Self::Redact && CREDENTIAL_HEADERS.iter().any(|name| text.contains(name))
    }

    /// Returns `value`, or a MessagePack substitute if the table holds secrets. A substitute is
    /// built only from fields known to be harmless, so a field added later is not exposed.
    pub fn filter_row(self, table_name: &str, value: Vec<u8>) -> Vec<u8> {
        if !self.redacts_table(table_name) {
            return value;
        }
        let summary = (table_name == ENDPOINTS_TABLE).then(|| summarize_endpoint(&value));
        let mut substitute = Vec::new();
        // A failed encoding leaves the substitute empty.
        let _ = MessagePack::encode(&summary.flatten().unwrap_or(REDACTED.into()), &mut substitute);
        substitute
    }
}

/// Keeps only the origin of the URL, because its path or query can be a secret too.
fn summarize_endpoint(stored: &[u8]) -> Option<Value> {
    let endpoint: Value = MessagePack::decode(stored).ok()?;
    let url: http::Uri = endpoint.get("url")?.as_str()?.parse().ok()?;
    let port = url.port().map_or_default(|port| format!(":{port}"));
    let origin = format!("{}://{}{port}", url.scheme()?, url.host()?);
    Some(json!({ "url": format!("{origin}/{REDACTED}"), "secret": REDACTED }))
}
