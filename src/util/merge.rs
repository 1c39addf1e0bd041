//! Merging sorted iterators whose items can fail.

/// Merges `sources`, each of which is sorted by `get_key`. An error is returned as soon as it is at
/// the front of its source.
pub(crate) fn merge_sorted<T, E, K: Ord>(
    sources: impl IntoIterator<Item = impl Iterator<Item = Result<T, E>>>,
    get_key: impl Fn(&T) -> K,
) -> impl Iterator<Item = Result<T, E>> {
    let mut sources = Vec::from_iter(sources.into_iter().map(Iterator::peekable));
    std::iter::from_fn(move || {
        let fronts = sources
            .iter_mut()
            .filter_map(|source| Some((source.peek()?.as_ref().ok().map(&get_key), source)));
        fronts.min_by(|(left, _), (right, _)| left.cmp(right))?.1.next()
    })
}
