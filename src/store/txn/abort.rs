//! Aborting a transaction from another thread.
//!
//! An abort is permanent: a snapshot or a reservation that is attached afterwards is released at
//! once.

use std::sync::Arc;

use parking_lot::Mutex;

use super::reservation::Reservation;
use crate::store::super_version::SuperVersion;
use crate::util::striped::LocalArc;

/// Holds a transaction's snapshot and reservation, so that another thread can release them.
#[derive(Clone, Default)]
pub(crate) struct AbortHandle(Arc<Mutex<AbortState>>);

#[derive(Default)]
struct AbortState {
    is_aborted: bool,
    super_version: Option<LocalArc<SuperVersion>>,
    reservation: Option<Arc<Reservation>>,
}

impl AbortHandle {
    /// Releases the snapshot and the reservation. The transaction can then neither read nor commit.
    pub(crate) fn abort(&self) {
        let aborted = AbortState { is_aborted: true, ..AbortState::default() };
        let previous = std::mem::replace(&mut *self.0.lock(), aborted);
        if let Some(reservation) = previous.reservation {
            reservation.release();
        }
    }

    pub(super) fn set_reservation(&self, reservation: &Arc<Reservation>) {
        let mut state = self.0.lock();
        if state.is_aborted {
            reservation.release();
        } else {
            state.reservation = Some(reservation.clone());
        }
    }

    pub(super) fn super_version(&self) -> Option<LocalArc<SuperVersion>> {
        self.0.lock().super_version.clone()
    }

    pub(super) fn set_super_version(&self, super_version: Option<LocalArc<SuperVersion>>) {
        let mut state = self.0.lock();
        state.super_version = super_version.filter(|_| !state.is_aborted);
    }
}
