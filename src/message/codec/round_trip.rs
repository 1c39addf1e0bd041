//! Verifying that a value's encoding decodes to an equal value.

use std::any::type_name;
use std::marker::PhantomData;
use std::mem::discriminant;

use serde::Serialize;

use super::Codec;
use super::fingerprint::compute_fingerprint;
use crate::error::{BoxError, CANNOT_DECODE};

/// A value that is being encoded with the codec `C`.
pub(super) struct RoundTrip<'a, T, C> {
    value: &'a T,
    fingerprint: u64,
    codec: PhantomData<C>,
}

impl<'a, T: Serialize, C: Codec<T, Decoded = T>> RoundTrip<'a, T, C> {
    /// Enforces the depth limit, so it must precede the unbounded recursion of a serializer.
    #[inline]
    pub(super) fn new(value: &'a T) -> Result<Self, BoxError> {
        Ok(Self { value, fingerprint: compute_fingerprint(value)?, codec: PhantomData })
    }

    /// Like [`compare`](Self::compare), but accepts a value for which a comparison proves nothing.
    pub(super) fn verify(&self, encoded: &[u8]) -> Result<(), BoxError> {
        self.compare(encoded)
            .or_else(|error| self.has_nondeterministic_output(encoded).ok_or(error))
    }

    /// Fails unless `encoded` decodes to a value with the same fingerprint.
    pub(super) fn compare(&self, encoded: &[u8]) -> Result<(), BoxError> {
        let decoded = C::decode(encoded)
            .map_err(|cause| format!("{CANNOT_DECODE} that was just encoded: {cause}"))?;
        // Two variants of an untagged enum can serialize identically.
        if discriminant(&decoded) == discriminant(self.value)
            && compute_fingerprint(&decoded)? == self.fingerprint
        {
            return Ok(());
        }
        Err("the value would read back as a different value; the usual causes are `Some(None)`, \
             `Some(())`, overlapping variants of an untagged enum, a field that is skipped in one \
             direction and, in JSON, a float that is not finite"
            .into())
    }

    /// Returns `true` if `encoded` decodes to the variant of the value, and the results of decoding
    /// it repeatedly serialize differently. A random nonce does that, or a `HashSet` joined into a
    /// string.
    #[cold]
    fn has_nondeterministic_output(&self, encoded: &[u8]) -> bool {
        /// A set of two items keeps its order this many times with a probability of 2^-39.
        const DECODE_COUNT: usize = 40;
        let get_fingerprint = || {
            let decoded = C::decode(encoded).ok()?;
            (discriminant(&decoded) == discriminant(self.value))
                .then(|| compute_fingerprint(&decoded).ok())?
        };
        get_fingerprint().is_some_and(|first| {
            (1..DECODE_COUNT).any(|_| get_fingerprint().is_some_and(|other| other != first))
        })
    }
}

/// Calls `encode`. If that fails, removes what it appended to `out`, and names `T` in the error.
#[inline]
pub(super) fn encode_or_truncate<T>(
    out: &mut Vec<u8>,
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    let start = out.len();
    encode(out).map_err(|cause| {
        out.truncate(start);
        format!("type `{}`: {cause}", type_name::<T>()).into()
    })
}
