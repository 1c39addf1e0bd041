//! A per-thread cache of handles to the services and to recently used entities, so that a
//! transaction does not contend for their reference counts.

use std::sync::Arc;

use super::MessagingEntity;
use crate::services::Services;
use crate::util::striped::{LocalArc, Striped};

const MAX_ENTITIES: usize = 4;
/// A full cache replaces its oldest entity once in this many misses.
const MISSES_PER_EVICTION: usize = 64;

/// Cleared on closing, since it keeps the services alive.
#[derive(Default)]
pub(crate) struct HandleCache(Striped<ThreadHandles>);

#[derive(Default)]
struct ThreadHandles {
    services: Option<LocalArc<Services>>,
    /// Oldest first.
    entities: Vec<LocalArc<MessagingEntity>>,
    miss_count: usize,
}

impl HandleCache {
    #[inline]
    pub(crate) fn get_services(&self, services: &Arc<Services>) -> LocalArc<Services> {
        match &mut self.0.lock_current().services {
            Some(handle) => handle.clone(),
            None if services.runtime.shutdown.is_closed() => LocalArc::Shared(services.clone()),
            empty => empty.insert(LocalArc::new_local(services.clone())).clone(),
        }
    }

    #[inline]
    pub(super) fn get_entity(
        &self,
        name: &str,
        find: impl FnOnce() -> Option<Arc<MessagingEntity>>,
    ) -> Option<LocalArc<MessagingEntity>> {
        let mut cache = self.0.lock_current();
        if let Some(entity) = cache.entities.iter().find(|entity| *entity.name == *name) {
            return Some(entity.clone());
        }
        let entity = find()?;
        if cache.entities.len() == MAX_ENTITIES {
            cache.miss_count += 1;
            if !cache.miss_count.is_multiple_of(MISSES_PER_EVICTION) {
                return Some(LocalArc::Shared(entity));
            }
            cache.entities.remove(0);
        }
        cache.entities.push(LocalArc::new_local(entity));
        cache.entities.last().cloned()
    }

    pub(crate) fn clear(&self) {
        self.0.clear();
    }
}
