//! Protection against server-side request forgery through URLs that third parties choose.
//!
//! A host name is checked by the resolver that the connection itself uses, so it cannot resolve to
//! one address for the check and to another for the connection.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::http::Uri;
use hyper_util::client::legacy::connect::dns::Name;
use onceward::BoxError;
use tower_service::Service;

use crate::error::{Error, Result};

/// The special-purpose and multicast IPv4 networks, as address and prefix length.
const SPECIAL_V4: [(Ipv4Addr, u32); 15] = [
    (Ipv4Addr::new(0, 0, 0, 0), 8),        // this network
    (Ipv4Addr::new(10, 0, 0, 0), 8),       // private
    (Ipv4Addr::new(100, 64, 0, 0), 10),    // carrier-grade NAT
    (Ipv4Addr::new(127, 0, 0, 0), 8),      // loopback
    (Ipv4Addr::new(168, 63, 129, 16), 32), // Azure's host services
    (Ipv4Addr::new(169, 254, 0, 0), 16),   // link-local, with most clouds' metadata services
    (Ipv4Addr::new(172, 16, 0, 0), 12),    // private
    (Ipv4Addr::new(192, 0, 0, 0), 24),     // protocol assignments
    (Ipv4Addr::new(192, 0, 2, 0), 24),     // documentation
    (Ipv4Addr::new(192, 88, 99, 0), 24),   // 6to4 relays
    (Ipv4Addr::new(192, 168, 0, 0), 16),   // private
    (Ipv4Addr::new(198, 18, 0, 0), 15),    // benchmarking
    (Ipv4Addr::new(198, 51, 100, 0), 24),  // documentation
    (Ipv4Addr::new(203, 0, 113, 0), 24),   // documentation
    (Ipv4Addr::new(224, 0, 0, 0), 3),      // multicast, reserved and broadcast
];

const GLOBAL_UNICAST: (Ipv6Addr, u32) = (Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0), 3);

/// The special-purpose networks within global unicast.
const SPECIAL_V6: [(Ipv6Addr, u32); 4] = [
    (Ipv6Addr::new(0x2001, 0, 0, 0, 0, 0, 0, 0), 23), // protocol assignments, with Teredo
    (Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0), 32), // documentation
    (Ipv6Addr::new(0x2002, 0, 0, 0, 0, 0, 0, 0), 16), // 6to4
    (Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 0), 20), // documentation
];

/// Embeds an IPv4 address in its last 32 bits.
const NAT64: (Ipv6Addr, u32) = (Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);

/// Returns `true` if `address` is a globally routable unicast address. An IPv6 address that embeds
/// an IPv4 address is classified as that address.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|(network, prefix_length)| {
            (address.to_bits() ^ network.to_bits()).leading_zeros() >= *prefix_length
        }),
        IpAddr::V6(address) => {
            let is_in_network = |(network, prefix_length): (Ipv6Addr, u32)| {
                (address.to_bits() ^ network.to_bits()).leading_zeros() >= prefix_length
            };
            if is_in_network(NAT64) {
                let [.., a, b, c, d] = address.octets();
                return is_public([a, b, c, d].into());
            }
            is_in_network(GLOBAL_UNICAST) && !SPECIAL_V6.into_iter().any(is_in_network)
        }
    }
}

/// An allowlist of addresses to connect to. The default allows [public](is_public) addresses.
#[derive(Clone)]
pub struct AddressGuard(Arc<dyn Fn(IpAddr) -> bool + Send + Sync>);

impl AddressGuard {
    /// Allows exactly the addresses for which `allows` returns `true`.
    ///
    /// ```
    /// # use onceward_http::{AddressGuard, is_public};
    /// let guard = AddressGuard::new(|address| is_public(address) || address.is_loopback());
    /// assert!(guard.allows([127, 0, 0, 1].into()));
    /// ```
    pub fn new(allows: impl Fn(IpAddr) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(allows))
    }

    /// Returns `true` if `address` is allowed.
    pub fn allows(&self, address: IpAddr) -> bool {
        (self.0)(address.to_canonical())
    }

    /// Checks a URL whose host is an IP literal, for which the connector does not call the
    /// resolver.
    pub(crate) fn check_literal(&self, url: &Uri) -> Result<()> {
        match url.host().unwrap_or_default().trim_matches(['[', ']']).parse() {
            Ok(address) if !self.allows(address) => Err(Error::NotPublic(address)),
            _ => Ok(()),
        }
    }
}

impl Default for AddressGuard {
    fn default() -> Self {
        Self::new(is_public)
    }
}

impl fmt::Debug for AddressGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AddressGuard").finish_non_exhaustive()
    }
}

/// The system resolver, filtered by a guard.
#[derive(Clone)]
pub(super) struct Resolver(pub(super) AddressGuard);

impl Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let guard = self.0.clone();
        Box::pin(async move {
            let resolved = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let (allowed, denied): (Vec<_>, Vec<_>) =
                resolved.partition(|address| guard.allows(address.ip()));
            match denied.first() {
                Some(address) if allowed.is_empty() => Err(Error::NotPublic(address.ip()).into()),
                _ => Ok(allowed.into_iter()),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the `addresses` for which `classify` returns `false`.
    fn find_mismatches(addresses: &str, classify: fn(IpAddr) -> bool) -> Vec<&str> {
        addresses.split_whitespace().filter(|text| !classify(text.parse().unwrap())).collect()
    }

    #[test]
    fn special_purpose_addresses_are_not_public() {
        let addresses = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255
            127.0.0.1 127.255.255.255 168.63.129.16 169.254.169.254 172.16.0.0 172.31.255.255
            192.0.0.192 192.0.2.1 192.88.99.1 192.168.0.0 192.168.255.255 198.18.0.0 198.19.255.255
            198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255
            :: ::1 100::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1 2001::1 2001:1ff::1
            2001:db8::1 3fff::1 5f00::1 64:ff9b:1::1";
        assert_eq!(find_mismatches(addresses, |address| !is_public(address)), [""; 0]);
    }

    #[test]
    fn wrapping_a_private_address_in_ipv6_does_not_make_it_public() {
        let addresses = "::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 ::ffff:0:10.0.0.1
            64:ff9b::169.254.169.254 2002:a00:1::";
        assert_eq!(find_mismatches(addresses, |address| !is_public(address)), [""; 0]);
    }

    #[test]
    fn addresses_adjacent_to_special_networks_are_public() {
        let addresses = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 128.0.0.0
            169.255.0.0 172.15.255.255 172.32.0.0 192.0.1.0 192.169.0.0 198.17.255.255 198.20.0.0
            223.255.255.255 2001:200::1 2003::1 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1";
        assert_eq!(find_mismatches(addresses, is_public), [""; 0]);
    }
}
