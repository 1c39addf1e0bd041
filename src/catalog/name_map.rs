//! A map with at most one value for each name, so that each queue has one set of counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

/// A map with fewer entries than this is not swept.
const MIN_SWEEP_SIZE: usize = 64;

pub(crate) trait Evictable {
    /// Returns `true` if a new value would be identical. Only a holder of this one can change that.
    fn is_unused(&self) -> bool;
}

/// Sorted, so that iteration is deterministic. Each time that its size has doubled, it evicts the
/// values that are unused and unreferenced, so short-lived names leak no memory.
pub(super) struct NameMap<T>(RwLock<Inner<T>>);

struct Inner<T> {
    values: BTreeMap<Arc<str>, Arc<T>>,
    sweep_at: usize,
}

impl<T: Evictable> NameMap<T> {
    pub(super) fn new() -> Self {
        Self(RwLock::new(Inner { values: BTreeMap::new(), sweep_at: MIN_SWEEP_SIZE }))
    }

    pub(super) fn find(&self, name: &str) -> Option<Arc<T>> {
        self.0.read().values.get(name).cloned()
    }

    pub(super) fn list(&self) -> Vec<Arc<T>> {
        self.0.read().values.values().cloned().collect()
    }

    pub(super) fn find_or_add(&self, name: &str, make: impl FnOnce(&Arc<str>) -> Arc<T>) -> Arc<T> {
        self.find(name).unwrap_or_else(|| {
            let inner = &mut *self.0.write();
            if inner.values.len() >= inner.sweep_at {
                let values = std::mem::take(&mut inner.values).into_iter();
                inner.values =
                    values.filter_map(|(name, it)| Some((name, keep_if_used(it)?))).collect();
                inner.sweep_at = MIN_SWEEP_SIZE.max(2 * inner.values.len());
            }
            inner.values.entry(name.into()).or_insert_with_key(make).clone()
        })
    }
}

/// Returns `value` unless it is evicted. Its tasks hold weak references, and may upgrade them at
/// any time. Unwrapping the `Arc` guarantees that none of them runs beside the value's replacement.
fn keep_if_used<T: Evictable>(value: Arc<T>) -> Option<Arc<T>> {
    if Arc::strong_count(&value) > 1 {
        return Some(value);
    }
    // Makes the last holder's writes visible.
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    if value.is_unused() { Arc::try_unwrap(value).err() } else { Some(value) }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::message::{Envelope, MessageId};
    use crate::outbox::Destination;
    use crate::queue::Filter;
    use crate::testing::Sim;

    #[test]
    fn names_that_come_and_go_are_dropped_and_those_in_use_are_not() -> crate::error::Result<()> {
        let sim = Sim::new(1);
        let engine = sim.builder("store").open()?;
        let envelope = Envelope::new(MessageId::new("m")?, "");
        for number in 0..1000 {
            let (name, is_used) = (number.to_string(), number % 100 == 0);
            engine.add_destination(Destination::new(&name))?;
            engine.transact(|tx| {
                drop(tx.publish_acknowledged(&name, &envelope, Duration::ZERO)?);
                if is_used { tx.send(&name, &envelope) } else { Ok(()) }
            })?;
            engine.remove_destination(&name)?;
            sim.run_until_idle();
            if !is_used {
                assert_eq!(engine.discard_all(Filter::all().queue(&name))?, 1);
            }
        }
        let catalog = &engine.services.catalog;
        assert!(catalog.list_entities().len() <= 64 && catalog.list_topics().len() <= 64);
        assert_eq!(engine.discard_all(Filter::all())?, 20);
        engine.close()?;
        assert_eq!(sim.builder("store").verify()?.dead, 0);
        Ok(())
    }
}
