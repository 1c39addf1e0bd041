//! The reference model: transactions applied serially to in-memory collections.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use onceward::{Answer, Result, View};

use super::step::{
    LAST_TAG, Message, Observation, ROWS, RowKey, Step, Value, make_send_id, take_rows,
};

#[derive(Clone, Default)]
pub struct State {
    /// The tag of the transaction that produced this state.
    pub tag: u32,
    rows: BTreeMap<Vec<u8>, Value>,
    /// `accepted` and `sent` are in commit order.
    pub accepted: Vec<Message>,
    pub sent: Vec<String>,
}

impl State {
    /// Applies `step`, and asserts that its `observation` matches the model.
    fn apply(&mut self, index: usize, step: &Step, observation: &Observation) {
        match *step {
            Step::Put(key, value) => {
                self.rows.insert(key.to_bytes(), value);
            }
            Step::Remove(key) => {
                self.rows.remove(&key.to_bytes());
            }
            Step::Get(key) => {
                assert_eq!(
                    *observation,
                    Observation::Value(
                        self.rows.get(&key.to_bytes()).map(|value| value.to_bytes())
                    )
                );
            }
            Step::Scan(start, end, ref ends) => {
                let range = (start.map(RowKey::to_bytes), end.map(RowKey::to_bytes));
                let rows = self.rows().filter(|(key, _)| range.contains(key));
                assert_eq!(*observation, Observation::Rows(take_rows(rows, ends).collect()));
            }
            Step::Deliver(message) => match (observation, self.accepted.contains(&message)) {
                (Observation::Answer { answer: Answer::Accepted, .. }, false) => {
                    self.accepted.push(message);
                }
                (Observation::Answer { answer: Answer::Duplicate, .. }, true)
                | (Observation::Answer { answer: Answer::Expired, is_past_window: true }, _) => {}
                (_, is_known) => panic!("{message:?}, known: {is_known}, got {observation:?}"),
            },
            Step::Send => self.sent.push(make_send_id(self.tag, index)),
        }
    }

    fn rows(&self) -> impl DoubleEndedIterator<Item = (Vec<u8>, Vec<u8>)> {
        self.rows.iter().map(|(key, value)| (key.clone(), value.to_bytes()))
    }
}

/// The state after each commit that is durable or may become durable.
pub struct History {
    states: Vec<State>,
    /// The index of the last state that the engine has reported as durable.
    acknowledged: usize,
}

impl Default for History {
    fn default() -> Self {
        Self { states: vec![State::default()], acknowledged: 0 }
    }
}

impl History {
    pub fn latest(&self) -> &State {
        self.states.last().expect("the empty store, at least")
    }

    /// Returns the state after a transaction. Asserts that it observed what it would have if run
    /// serially after the latest commit.
    pub fn simulate_transaction(
        &self,
        tag: u32,
        steps: &[Step],
        observation: &[Observation],
    ) -> State {
        let mut state = State { tag, ..self.latest().clone() };
        for (index, (step, observation)) in steps.iter().zip(observation).enumerate() {
            state.apply(index, step, observation);
        }
        state
    }

    pub fn push(&mut self, state: State) {
        self.states.push(state);
    }

    pub fn acknowledge(&mut self, tag: u32) {
        self.acknowledged = self.acknowledged.max(self.find(tag));
    }

    pub fn drop_unacknowledged(&mut self) {
        self.states.truncate(self.acknowledged + 1);
    }

    /// Asserts that `view` equals one of the states, and returns that state's index.
    pub fn check(&self, view: &View) -> Result<usize> {
        let index = self.find(view.get(LAST_TAG, &true)?.unwrap_or(0));
        let rows: Vec<_> = view.range(ROWS, ..)?.collect::<Result<_>>()?;
        assert!(
            rows.into_iter().eq(self.states[index].rows()),
            "the rows differ from model state {index}"
        );
        Ok(index)
    }

    /// Like [`check`](Self::check), for a new view, which contains exactly the durable commits.
    pub fn check_durable(&mut self, view: &View) -> Result<()> {
        let index = self.check(view)?;
        assert!(index >= self.acknowledged, "an acknowledged commit is lost");
        self.acknowledged = index;
        Ok(())
    }

    fn find(&self, tag: u32) -> usize {
        self.states.iter().position(|state| state.tag == tag).expect("a transaction that committed")
    }
}
