//! TLS configuration shared by the client and the server.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::error::{Error, Result};

/// The ALPN identifier of the only supported protocol.
pub(crate) const HTTP_1_1: &[u8] = b"http/1.1";

/// Selects aws-lc-rs explicitly, since rustls has no default if the program links several
/// providers.
pub(crate) fn create_crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Parses the certificates in `pem`. Fails if there is none.
pub(crate) fn parse_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    // The parser's error can quote the input, which may also contain a private key.
    let certificates = certificates.ok().filter(|parsed| !parsed.is_empty());
    certificates.ok_or_else(|| Error::tls("the PEM text contains no valid certificate"))
}
