//! Generates longer lists than `arbitrary`, which ends a list after each element with probability
//! 0.5.

use arbitrary::{Arbitrary, Result, Unstructured};

/// A list that consumes all remaining input.
#[derive(Debug)]
pub struct Script<T>(pub Vec<T>);

impl<'a, T: Arbitrary<'a>> Arbitrary<'a> for Script<T> {
    fn arbitrary(input: &mut Unstructured<'a>) -> Result<Self> {
        let elements = std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary()));
        elements.collect::<Result<_>>().map(Self)
    }
}

/// Generates up to five elements.
pub fn generate_short_list<'a, T: Arbitrary<'a>>(input: &mut Unstructured<'a>) -> Result<Vec<T>> {
    (0..input.int_in_range(0..=5)?).map(|_| input.arbitrary()).collect()
}
