//! Tokens and signing keys.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::hmac;
use aws_lc_rs::rand::{SecureRandom, SystemRandom};
use axum::http::HeaderValue;
use base64::alphabet;
use base64::engine::general_purpose::{GeneralPurpose, PAD_INDIFFERENT};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::RwLock;
use subtle::ConstantTimeEq;

use crate::error::{Error, Result};

/// Standard base64. Like the decoders of other webhook libraries, it does not require padding or
/// zero trailing bits.
pub(crate) const LENIENT_BASE64: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, PAD_INDIFFERENT.with_decode_allow_trailing_bits(true));

const WHSEC_PREFIX: &str = "whsec_";

/// A bearer token or a signing key. `Debug` redacts it, and `==` takes constant time.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// Creates a secret from `bytes`. Fails if `bytes` is empty, as it is for an unset variable.
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        match bytes.as_ref() {
            [] => Err(Error::InvalidSecret("the secret is empty")),
            bytes => Ok(Self(bytes.into())),
        }
    }

    /// Generates a signing key of 32 random bytes.
    pub fn generate() -> Result<Self> {
        let mut bytes = [0; 32];
        SystemRandom::new().fill(&mut bytes).map_err(|_| Error::NoRandomness)?;
        Self::new(bytes)
    }

    /// Parses the Standard Webhooks format: an optional `whsec_` prefix, then base64 with or
    /// without padding.
    pub fn from_whsec(text: &str) -> Result<Self> {
        let bytes = LENIENT_BASE64.decode(text.trim_prefix(WHSEC_PREFIX));
        Self::new(
            bytes.map_err(|_| Error::InvalidSecret("the text after whsec_ is not valid base64"))?,
        )
    }

    /// Returns the key in the Standard Webhooks format, for an endpoint's owner.
    pub fn to_whsec(&self) -> String {
        format!("{WHSEC_PREFIX}{}", BASE64_STANDARD.encode(&self.0))
    }

    /// Returns the HMAC-SHA256 of the concatenation of `parts` under this key.
    pub fn hmac_sha256(&self, parts: &[&[u8]]) -> impl AsRef<[u8]> + use<> {
        let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, &self.0));
        for part in parts {
            context.update(part);
        }
        context.sign()
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the value of an `Authorization` header.
    pub(crate) fn to_bearer_header(&self) -> Result<HeaderValue> {
        let mut value = HeaderValue::from_bytes(&[b"Bearer ", self.as_bytes()].concat())
            .ok()
            .filter(|_| self.0.iter().all(u8::is_ascii_graphic))
            .ok_or(Error::InvalidSecret("a bearer token must be visible ASCII, with no spaces"))?;
        value.set_sensitive(true);
        Ok(value)
    }
}

/// Compares digests, so that the duration reveals neither the position of a difference nor whether
/// the lengths are equal.
fn constant_time_eq(left: &[u8], right: &[u8]) -> bool {
    digest(&SHA256, left).as_ref().ct_eq(digest(&SHA256, right).as_ref()).into()
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        constant_time_eq(&self.0, &other.0)
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The secrets that a route accepts. Clones share their state, so a clone can rotate the secrets
/// while the route is served. An empty keyring accepts nothing.
#[derive(Clone, Debug)]
pub struct Keyring(Arc<RwLock<Arc<[Secret]>>>);

impl Keyring {
    /// Creates a keyring that accepts each of `secrets`.
    pub fn new(secrets: impl IntoIterator<Item = Secret>) -> Self {
        Self(Arc::new(RwLock::new(secrets.into_iter().collect())))
    }

    /// Replaces the accepted secrets with `secrets`.
    pub fn replace(&self, secrets: impl IntoIterator<Item = Secret>) {
        *self.0.write() = secrets.into_iter().collect();
    }

    /// Returns `true` if any of the `offered` proofs equals `expected(secret)` for any secret. Each
    /// comparison takes constant time.
    pub fn verifies<P: AsRef<[u8]>>(
        &self,
        offered: &[impl AsRef<[u8]>],
        expected: impl Fn(&Secret) -> P,
    ) -> bool {
        let secrets = self.0.read().clone();
        let mut expected = secrets.iter().map(expected);
        expected.any(|proof| {
            offered.iter().any(|candidate| constant_time_eq(candidate.as_ref(), proof.as_ref()))
        })
    }
}

impl From<Secret> for Keyring {
    fn from(secret: Secret) -> Self {
        Self::new([secret])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generated_key_is_unique_round_trips_and_is_redacted() {
        let secret = Secret::generate().unwrap();
        assert_ne!(secret, Secret::generate().unwrap());
        assert_eq!(Secret::from_whsec(&secret.to_whsec()).unwrap(), secret);
        assert_eq!(format!("{secret:?}"), "Secret(..)");
    }

    #[test]
    fn from_whsec_accepts_unpadded_base64() {
        for text in ["whsec_YWJjZA==", "whsec_YWJjZA", "YWJjZA", "whsec_YWJjZB"] {
            assert_eq!(Secret::from_whsec(text).unwrap().as_bytes(), b"abcd", "{text}");
        }
    }

    #[test]
    fn an_empty_secret_and_a_token_with_illegal_characters_are_rejected() {
        assert!(Secret::new("").is_err() && Secret::from_whsec("whsec_").is_err());
        for token in ["a\r\nx-admin: yes", "a b", "é"] {
            assert!(Secret::new(token).unwrap().to_bearer_header().is_err(), "{token:?}");
        }
    }
}
