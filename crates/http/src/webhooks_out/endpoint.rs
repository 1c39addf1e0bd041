//! The stored form of a webhook endpoint.

use std::fmt;
use std::time::Duration;

use onceward::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, Result};
use crate::secret::Secret;

/// The URL and the signing secrets of one webhook endpoint. Its serialized form includes the
/// secrets.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub(super) url: String,
    secret: SigningKey,
    /// Previous secrets, each with its expiry time.
    #[serde(rename = "outgoing")]
    previous_keys: Vec<(SigningKey, Timestamp)>,
}

impl Endpoint {
    pub(super) fn new(url: &str, secret: &Secret) -> Result<Self> {
        Ok(Self {
            url: url.to_owned(),
            secret: SigningKey::new(secret)?,
            previous_keys: Vec::new(),
        })
    }

    /// The URL that webhooks are posted to.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The current signing secret.
    pub fn secret(&self) -> &Secret {
        &self.secret.0
    }

    /// Returns the secrets that have not expired at `now`, newest first.
    pub(super) fn list_signing_secrets(&self, now: Timestamp) -> impl Iterator<Item = &Secret> {
        let previous_keys =
            self.previous_keys.iter().rev().filter(move |(_, expires_at)| now < *expires_at);
        [self.secret()].into_iter().chain(previous_keys.map(|(key, _)| &key.0))
    }

    pub(super) fn rotate(
        &mut self,
        secret: &Secret,
        overlap: Duration,
        now: Timestamp,
    ) -> Result<()> {
        let overlap_end = now + overlap.min(MAX_OVERLAP);
        self.previous_keys
            .push((std::mem::replace(&mut self.secret, SigningKey::new(secret)?), overlap_end));
        self.previous_keys.retain_mut(|(key, expires_at)| {
            *expires_at = overlap_end.min(*expires_at);
            now < *expires_at && key.0 != *secret
        });
        self.previous_keys.drain(..self.previous_keys.len().saturating_sub(MAX_PREVIOUS_KEYS));
        Ok(())
    }
}

const MAX_OVERLAP: Duration = Duration::from_hours(365 * 24);
/// Each key adds a signature to every request, so repeated rotation must not add keys without
/// limit.
const MAX_PREVIOUS_KEYS: usize = 8;

/// Omits every field, since the URL may also be secret.
impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}

/// A secret of a valid length for signing. This is the only serializable form of a [`Secret`].
#[derive(Clone, PartialEq, Eq)]
struct SigningKey(Secret);

impl SigningKey {
    fn new(secret: &Secret) -> Result<Self> {
        match secret.as_bytes().len() {
            24..=64 => Ok(Self(secret.clone())),
            _ => Err(Error::InvalidSecret("a signing key must be from 24 to 64 bytes")),
        }
    }
}

impl Serialize for SigningKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.to_whsec())
    }
}

impl<'de> Deserialize<'de> for SigningKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Secret::from_whsec(&text).map(Self).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_previous_secret_expires_at_the_earliest_end_of_any_later_overlap() {
        let [first, second, third] = [1, 2, 3].map(|byte| Secret::new([byte; 32]).unwrap());
        let (start, hour) = (Timestamp::from_micros(0), Duration::from_hours(1));
        let mut endpoint = Endpoint::new("", &first).unwrap();

        endpoint.rotate(&second, 5 * hour, start).unwrap();
        assert!(endpoint.list_signing_secrets(start + 4 * hour).eq([&second, &first]));
        assert!(endpoint.list_signing_secrets(start + 5 * hour).eq([&second]));

        endpoint.rotate(&third, hour, start).unwrap();
        assert!(endpoint.list_signing_secrets(start).eq([&third, &second, &first]));
        assert!(endpoint.list_signing_secrets(start + hour).eq([&third]));
    }
}
