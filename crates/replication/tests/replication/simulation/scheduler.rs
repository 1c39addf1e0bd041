//! Runs one node's thread at a time, so that the seed decides every interleaving of requests.

use parking_lot::{Condvar, Mutex, MutexGuard};

pub const NODE_COUNT: usize = 3;

pub struct Scheduler {
    state: Mutex<State>,
    turn_changed: [Condvar; NODE_COUNT],
}

struct State {
    rng: fastrand::Rng,
    running_node: usize,
    turn: u64,
    /// The turn at which each node's pause ends, or `None` once its thread has exited.
    resume_turns: [Option<u64>; NODE_COUNT],
}

/// Passes the turn on when a node's thread exits, even by a panic.
pub struct ExitGuard<'a>(&'a Scheduler, usize);

impl Scheduler {
    pub fn new(seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        let state = State { rng, running_node: 0, turn: 0, resume_turns: [Some(0); NODE_COUNT] };
        Self { state: Mutex::new(state), turn_changed: Default::default() }
    }

    /// Blocks until the first turn of `node`.
    pub fn enter(&self, node: usize) -> ExitGuard<'_> {
        self.wait_for_turn(self.state.lock(), node);
        ExitGuard(self, node)
    }

    /// Lets any node run, and `node` itself only after `turn_count` turns.
    pub fn yield_turn(&self, node: usize, turn_count: u64) {
        let mut state = self.state.lock();
        state.resume_turns[node] = Some(state.turn + turn_count);
        self.pass_turn(&mut state);
        self.wait_for_turn(state, node);
    }

    fn wait_for_turn(&self, mut state: MutexGuard<'_, State>, node: usize) {
        self.turn_changed[node].wait_while(&mut state, |state| state.running_node != node);
    }

    fn pass_turn(&self, state: &mut State) {
        let Some(&earliest) = state.resume_turns.iter().flatten().min() else { return };
        state.turn = earliest.max(state.turn + 1);
        let is_ready = |&node: &usize| state.resume_turns[node].is_some_and(|it| it <= state.turn);
        let ready: Vec<_> = (0..NODE_COUNT).filter(is_ready).collect();
        state.running_node = ready[state.rng.usize(..ready.len())];
        self.turn_changed[state.running_node].notify_one();
    }
}

impl Drop for ExitGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.resume_turns[self.1] = None;
        self.0.pass_turn(&mut state);
    }
}
