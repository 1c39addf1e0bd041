//! A hierarchical timer wheel over integer time.
//!
//! A tick is treated as base-64 digits. A timer's level is the highest digit in which its due time
//! differs from the cursor, and its slot is the value of that digit. All timers of one level are
//! therefore due before any of the next, and no level wraps around. When the cursor reaches a slot,
//! its timers cascade to lower levels.
//!
//! The cursor never passes a timer that is in a slot. A timer that is inserted behind the cursor
//! goes into a sorted map instead, so that it fires in order and, if time jumps back, not early.

use std::collections::BTreeMap;

use slab::Slab;

const DIGIT_BITS: u32 = 6;
const SLOTS_PER_LEVEL: usize = 1 << DIGIT_BITS;
const LEVEL_COUNT: usize = u64::BITS.div_ceil(DIGIT_BITS) as usize;

/// Identifies one timer. An id is never reused, so it is invalid once its timer has fired or been
/// removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TimerId {
    index: usize,
    serial: u64,
}

/// Timers that fire in order of due time, and then in order of insertion.
///
/// Inserting and removing take constant time, or logarithmic for a timer that was already overdue.
pub(crate) struct Wheel<T> {
    timers: Slab<Timer<T>>,
    /// The head of each slot's circular doubly linked list.
    heads: Box<[[Option<usize>; SLOTS_PER_LEVEL]; LEVEL_COUNT]>,
    /// For each level, a bitmap of its non-empty slots.
    occupied: [u64; LEVEL_COUNT],
    /// The timers due before the cursor, by due time and serial.
    overdue: BTreeMap<(u64, u64), usize>,
    cursor: u64,
    next_serial: u64,
}

struct Timer<T> {
    value: T,
    due: u64,
    serial: u64,
    previous: usize,
    next: usize,
}

#[derive(Clone, Copy)]
struct Slot {
    level: usize,
    digit: usize,
}

impl<T> Wheel<T> {
    pub(crate) fn new() -> Self {
        Self {
            timers: Slab::new(),
            heads: Box::new([[None; SLOTS_PER_LEVEL]; LEVEL_COUNT]),
            occupied: [0; LEVEL_COUNT],
            overdue: BTreeMap::new(),
            cursor: 0,
            next_serial: 0,
        }
    }

    /// Adds a timer. If `due` has passed, it is ready for the next [`pop`](Self::pop).
    pub(crate) fn insert(&mut self, due: u64, value: T) -> TimerId {
        let serial = self.next_serial;
        self.next_serial += 1;
        let index = self.timers.insert(Timer { value, due, serial, previous: 0, next: 0 });
        if due < self.cursor {
            self.overdue.insert((due, serial), index);
        } else {
            self.link(index);
        }
        TimerId { index, serial }
    }

    /// Cancels a timer, unless it has fired or been removed already.
    pub(crate) fn remove(&mut self, id: TimerId) -> Option<T> {
        let is_live = self.timers.get(id.index)?.serial == id.serial;
        is_live.then(|| self.remove_at(id.index))
    }

    /// Returns the tick at which to call [`pop`](Self::pop) next: a lower bound on the earliest due
    /// time. Immediately after `pop(now)` has returned `None`, it is greater than `now`.
    pub(crate) fn next_due(&self) -> Option<u64> {
        match self.overdue.first_key_value() {
            Some((&(due, _), _)) => Some(due),
            None => self.find_first_slot().map(|slot| self.start_of(slot)),
        }
    }

    /// Removes the earliest timer if it is due at `now`. `now` may jump in either direction between
    /// calls.
    pub(crate) fn pop(&mut self, now: u64) -> Option<T> {
        if let Some((&(due, _), &index)) = self.overdue.first_key_value() {
            return (due <= now).then(|| self.remove_at(index));
        }
        while let Some(slot) = self.find_first_slot().filter(|&slot| self.start_of(slot) <= now) {
            self.cursor = self.start_of(slot);
            while let Some(index) = self.heads[slot.level][slot.digit] {
                if slot.level == 0 {
                    return Some(self.remove_at(index));
                }
                self.unlink(index, slot);
                self.link(index);
            }
        }
        self.cursor = self.cursor.max(now);
        None
    }

    fn find_first_slot(&self) -> Option<Slot> {
        let level = self.occupied.iter().position(|&mask| mask != 0)?;
        Some(Slot { level, digit: self.occupied[level].trailing_zeros() as usize })
    }

    fn slot_of(&self, due: u64) -> Slot {
        let level = ((due ^ self.cursor) | 1).ilog2() / DIGIT_BITS;
        let digit = (due >> (level * DIGIT_BITS)) % SLOTS_PER_LEVEL as u64;
        Slot { level: level as usize, digit: digit as usize }
    }

    /// Returns the first tick that `slot` covers.
    fn start_of(&self, slot: Slot) -> u64 {
        let shift = slot.level as u32 * DIGIT_BITS;
        let higher_digits = self.cursor & u64::MAX.unbounded_shl(shift + DIGIT_BITS);
        higher_digits | ((slot.digit as u64) << shift)
    }

    fn remove_at(&mut self, index: usize) -> T {
        let Timer { due, serial, .. } = self.timers[index];
        if due < self.cursor {
            self.overdue.remove(&(due, serial));
        } else {
            self.unlink(index, self.slot_of(due));
        }
        self.timers.remove(index).value
    }

    /// Appends the timer at `index` to the list of its slot.
    fn link(&mut self, index: usize) {
        let Slot { level, digit } = self.slot_of(self.timers[index].due);
        self.occupied[level] |= 1 << digit;
        let head = *self.heads[level][digit].get_or_insert(index);
        let tail = if head == index { index } else { self.timers[head].previous };
        self.link_pair(tail, index);
        self.link_pair(index, head);
    }

    fn unlink(&mut self, index: usize, Slot { level, digit }: Slot) {
        let Timer { previous, next, .. } = self.timers[index];
        self.link_pair(previous, next);
        let head = &mut self.heads[level][digit];
        if next == index {
            *head = None;
            self.occupied[level] &= !(1 << digit);
        } else if *head == Some(index) {
            *head = Some(next);
        }
    }

    fn link_pair(&mut self, first: usize, second: usize) {
        self.timers[first].next = second;
        self.timers[second].previous = first;
    }
}

impl<T> Default for Wheel<T> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::iter;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn drain<T>(wheel: &mut Wheel<T>, now: u64) -> Vec<T> {
        iter::from_fn(|| wheel.pop(now)).collect()
    }

    #[test]
    fn timers_fire_on_their_tick_up_to_the_maximum() {
        let ticks = [1, 63, 64, 65, 4096, 1 << 60, u64::MAX - 1, u64::MAX];
        let mut wheel = Wheel::new();
        for due in ticks.into_iter().rev() {
            wheel.insert(due, due);
        }
        for due in ticks {
            assert_eq!(wheel.pop(due - 1), None);
            assert_eq!(drain(&mut wheel, due), [due]);
        }
        assert_eq!(wheel.next_due(), None);
    }

    #[test]
    fn a_stale_id_does_not_remove_a_timer_that_reuses_its_index() {
        let mut wheel = Wheel::new();
        let stale = wheel.insert(5, "old");
        assert_eq!(wheel.pop(5), Some("old"));
        wheel.insert(5, "new");
        assert_eq!(wheel.remove(stale), None);
        assert_eq!(wheel.pop(5), Some("new"));
    }

    #[test]
    fn overdue_timers_fire_in_order_and_not_early_when_time_jumps_back() {
        let mut wheel = Wheel::new();
        assert_eq!(wheel.pop(1000), None);
        for due in [30, 10, 20] {
            wheel.insert(due, due);
        }
        assert_eq!(drain(&mut wheel, 25), [10, 20]);
        assert_eq!(wheel.next_due(), Some(30));
    }

    #[derive(Clone, Debug)]
    enum Step {
        Insert(i64),
        Remove(Index),
        AdvanceTime(i64),
        Pop,
    }

    /// Generates offsets of every magnitude, mostly positive and with many ties.
    fn distance() -> impl Strategy<Value = i64> {
        prop_oneof![
            4 => -2..6i64,
            4 => -50..5000i64,
            1 => (any::<i64>(), 0..64).prop_map(|(bits, shift)| bits >> shift),
        ]
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            4 => distance().prop_map(Step::Insert),
            1 => any::<Index>().prop_map(Step::Remove),
            1 => distance().prop_map(Step::AdvanceTime),
            3 => Just(Step::Pop),
        ]
    }

    proptest! {
        #![proptest_config(crate::proptest_config::config())]

        #[test]
        fn the_wheel_behaves_as_a_sorted_set(
            mut now in prop_oneof![Just(0), any::<u64>(), Just(u64::MAX - 9000)],
            steps in vec(step(), 0..200),
        ) {
            let mut wheel = Wheel::new();
            let mut model = BTreeSet::new();
            let mut issued = Vec::new();
            for step in steps {
                match step {
                    Step::Insert(distance) => {
                        let timer = (now.saturating_add_signed(distance), issued.len());
                        issued.push((wheel.insert(timer.0, timer), timer));
                        model.insert(timer);
                    }
                    Step::Remove(_) if issued.is_empty() => {}
                    Step::Remove(index) => {
                        let (id, timer) = index.get(&issued);
                        prop_assert_eq!(wheel.remove(*id), model.take(timer));
                    }
                    Step::AdvanceTime(distance) => now = now.saturating_add_signed(distance),
                    Step::Pop if model.first().is_some_and(|&(due, _)| due <= now) => {
                        prop_assert_eq!(wheel.pop(now), model.pop_first());
                    }
                    Step::Pop => {
                        prop_assert_eq!(wheel.pop(now), None);
                        prop_assert!(wheel.next_due().is_none_or(|due| due > now));
                    }
                }
                prop_assert_eq!(wheel.next_due().is_none(), model.is_empty());
                prop_assert!(wheel.next_due() <= model.first().map(|&(due, _)| due));
            }
            prop_assert_eq!(drain(&mut wheel, u64::MAX), Vec::from_iter(model));
        }
    }
}
