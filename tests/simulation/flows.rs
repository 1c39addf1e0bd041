//! Priorities and fairness keys: their part in every workload, and a model of the order in which
//! one pulled inbox leases its messages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Backoff, Engine, Envelope, Filter, Inbox, InboxMessage, Lease, MessageId, Priority, QueueKind,
    Reject, Replay, Result, Status, Timestamp,
};

use crate::messages::{HANDLER_JOB, PULL};
use crate::reproduce::{read_range_from_env, run_reproducibly};
use crate::rng::SimRng;

const SEEDS: &str = "ONCEWARD_FLOW_SEEDS";
const TICK: Duration = Duration::from_millis(1);
/// The messages of one priority after which the lower priorities get one.
const MAX_STREAK: usize = 8;

/// Returns the priority and the fairness key of the job `id`. A third of the ids have the defaults.
fn derive_fields(id: &MessageId) -> (Priority, Option<&'static str>) {
    let sum: usize = id.as_str().bytes().map(usize::from).sum();
    if sum.is_multiple_of(3) {
        return (Priority::Normal, None);
    }
    (Priority::ALL[sum % 5], [None, Some("a"), Some("b"), Some("c")][sum % 4])
}

pub fn with_derived_fields(envelope: Envelope) -> Envelope {
    let (priority, key) = derive_fields(envelope.id());
    key.into_iter().fold(envelope.with_priority(priority), Envelope::with_fairness_key)
}

/// Returns `true` if `message` has the fields with which its job was sent.
pub fn has_derived_fields(message: &InboxMessage) -> bool {
    let job = HANDLER_JOB.decode(message);
    job.is_ok_and(|job| derive_fields(&job.id) == (message.priority(), message.fairness_key()))
}

type Flow = (Priority, Option<String>);

fn get_flow(envelope: &Envelope) -> Flow {
    (envelope.priority(), envelope.fairness_key().map(str::to_owned))
}

struct ModelEntry {
    envelope: Envelope,
    /// `None` while it is deferred.
    due_at: Option<Timestamp>,
    /// Whether it is scheduled or retrying.
    is_timed: bool,
    /// When it became due, which a retry does not change, and a number that breaks ties.
    key_order: (Timestamp, u64),
}

struct FlowModel {
    sim: Sim,
    rng: SimRng,
    engine: Engine,
    directory: String,
    key_count: u64,
    has_ordering_keys: bool,
    limit_per_key: usize,
    next_number: u64,
    entries: BTreeMap<MessageId, ModelEntry>,
    leases: Vec<Lease>,
    /// For each flow that can be served, the flows that have been since it could.
    overtaken_by: BTreeMap<Flow, Vec<Flow>>,
    /// For each priority that can be served, the priorities that have been since it could.
    waited_for: BTreeMap<Priority, Vec<Priority>>,
}

fn open_engine(sim: &Sim, rng: &SimRng, directory: &str, limit_per_key: usize) -> Result<Engine> {
    let inbox = Inbox::new(PULL)
        .pull()
        .lease(Duration::from_secs(3600))
        .backoff(Backoff::new(4 * TICK, 16 * TICK))
        .max_concurrent_calls_per_key(limit_per_key);
    // The smaller size allows only 4 resident flows.
    sim.builder(directory).checkpoint_bytes(rng.pick(&[16 << 10, 1 << 20])).inbox(inbox).open()
}

impl FlowModel {
    fn new(seed: u64) -> Result<Self> {
        let (sim, rng, directory) = (Sim::new(seed), SimRng::new(seed), "store".to_owned());
        let limit_per_key = rng.pick(&[1, 3, usize::MAX]);
        Ok(Self {
            engine: open_engine(&sim, &rng, &directory, limit_per_key)?,
            key_count: rng.pick(&[2, 8, 60]),
            has_ordering_keys: seed % 2 == 1,
            sim,
            rng,
            directory,
            limit_per_key,
            next_number: 0,
            entries: BTreeMap::new(),
            leases: Vec::new(),
            overtaken_by: BTreeMap::new(),
            waited_for: BTreeMap::new(),
        })
    }

    /// Returns the entries that may be leased now.
    fn list_eligible(&self) -> Vec<&ModelEntry> {
        let now = self.engine.now();
        let mut heads = BTreeMap::new();
        for entry in self.entries.values().filter(|entry| entry.due_at.is_some()) {
            let head = heads.entry(entry.envelope.ordering_key()).or_insert(entry.key_order);
            *head = entry.key_order.min(*head);
        }
        let is_eligible = |entry: &&ModelEntry| {
            let envelope = &entry.envelope;
            let (ordering_key, fairness_key) = (envelope.ordering_key(), envelope.fairness_key());
            let leases = self.leases.iter().filter(|lease| lease.fairness_key() == fairness_key);
            entry.due_at.is_some_and(|time| time <= now)
                && (ordering_key.is_none() || heads[&ordering_key] == entry.key_order)
                && !self.leases.iter().any(|lease| lease.id() == envelope.id())
                && (fairness_key.is_none() || leases.count() < self.limit_per_key)
        };
        self.entries.values().filter(is_eligible).collect()
    }

    /// Starts or ends the wait of each flow and priority whose eligibility has changed.
    fn update_waits(&mut self) {
        let flows =
            BTreeSet::from_iter(self.list_eligible().iter().map(|it| get_flow(&it.envelope)));
        self.overtaken_by.retain(|flow, _| flows.contains(flow));
        self.waited_for.retain(|priority, _| flows.iter().any(|flow| flow.0 == *priority));
        for flow in flows {
            self.waited_for.entry(flow.0).or_default();
            self.overtaken_by.entry(flow).or_default();
        }
    }

    fn lease_next(&mut self) -> Result<()> {
        let lease = self.engine.puller(PULL)?.receive_timeout(Duration::ZERO)?;
        let eligible = self.list_eligible();
        let Some(lease) = lease else {
            let ids = Vec::from_iter(eligible.iter().map(|entry| entry.envelope.id()));
            assert!(ids.is_empty(), "stuck: no message is leased, expected one of {ids:?}");
            return Ok(());
        };
        let (id, flow) = (lease.id(), get_flow(&lease));
        let entry = eligible.iter().find(|entry| entry.envelope.id() == id);
        let entry = entry.unwrap_or_else(|| panic!("out of order: {id} may not be leased"));
        assert_eq!(get_flow(&entry.envelope), flow, "wrong content: {id}");
        // Joining the queue of an ordering key takes a turn, which the model cannot observe.
        if !self.has_ordering_keys {
            let in_flow = eligible.iter().filter(|other| get_flow(&other.envelope) == flow);
            let first = in_flow.map(|other| other.due_at).min();
            assert_eq!(Some(entry.due_at), first, "out of order: {id} is not first in {flow:?}");
            self.check_turn(&flow);
        }
        self.leases.push(lease);
        self.update_waits();
        Ok(())
    }

    fn check_turn(&mut self, served: &Flow) {
        self.overtaken_by.remove(served);
        for (flow, others) in self.overtaken_by.iter_mut().filter(|(it, _)| it.0 == served.0) {
            assert!(!others.contains(served), "unfair: {served:?} ran twice before {flow:?}");
            others.push(served.clone());
        }
        self.waited_for.remove(&served.0);
        for (&priority, others) in &mut self.waited_for {
            others.push(served.0);
            let streak = others.iter().rev().take_while(|&&it| it >= served.0);
            let is_fair = if priority > served.0 {
                others.iter().filter(|&&it| it < priority).count() <= 1
            } else {
                streak.filter(|&&it| it == served.0).count() <= MAX_STREAK
            };
            assert!(is_fair, "unfair: {priority} has waited for {others:?}");
        }
    }

    /// A change to a flow that waits only with scheduled or retrying messages may end its turn.
    fn record_change(&mut self, envelope: &Envelope) {
        let flow = get_flow(envelope);
        let is_ready = |entry: &&ModelEntry| !entry.is_timed && get_flow(&entry.envelope) == flow;
        if !self.list_eligible().iter().any(is_ready) {
            self.overtaken_by.remove(&flow);
        }
    }

    /// Records that `envelope` is queued, or queued again, for `due_at`.
    fn enqueue(&mut self, envelope: Envelope, due_at: Option<Timestamp>) {
        let due_at = due_at.unwrap_or(Timestamp::MIN).max(self.engine.now());
        self.next_number += 1;
        let (key_order, is_timed) = ((due_at, self.next_number), due_at > self.engine.now());
        self.record_change(&envelope);
        self.entries.insert(
            envelope.id().clone(),
            ModelEntry { envelope, due_at: Some(due_at), is_timed, key_order },
        );
    }

    fn deliver_batch(&mut self) -> Result<()> {
        let mut envelopes = Vec::new();
        let deliver_at =
            self.rng.one_in(3).then(|| self.engine.now() + self.rng.gen_duration(40 * TICK));
        for _ in 0..self.rng.gen_range(1..20) {
            let rng = &self.rng;
            let priority = if rng.one_in(2) { Priority::Normal } else { rng.pick(&Priority::ALL) };
            let mut envelope = Envelope::new(MessageId::new(self.next_number.to_string())?, "")
                .with_priority(priority)
                .with_deliver_at(deliver_at);
            if !rng.one_in(4) {
                let key_count = rng.pick(&[1, self.key_count]);
                envelope = envelope.with_fairness_key(rng.gen_range(0..key_count).to_string());
            }
            if self.has_ordering_keys && rng.one_in(3) {
                envelope = envelope.with_ordering_key(rng.gen_range(0..6).to_string());
            }
            self.enqueue(envelope.clone(), deliver_at);
            envelopes.push(envelope);
        }
        self.engine.transact(|tx| envelopes.iter().try_for_each(|envelope| tx.send(PULL, envelope)))
    }

    /// Settles some of the leases in one commit.
    fn settle_leases(&mut self) -> Result<()> {
        let leases = Vec::from_iter(self.leases.extract_if(.., |_| !self.rng.one_in(4)));
        let choices = Vec::from_iter(leases.iter().map(|_| self.rng.gen_range(0..10)));
        self.engine.transact(|tx| {
            leases.iter().zip(&choices).try_for_each(|(lease, choice)| match choice {
                0 | 1 => tx.abandon(lease, "an injected failure"),
                2 => tx.defer(lease),
                3 => tx.reject(lease, Reject::new("rejected by the workload")),
                _ => tx.complete(lease),
            })
        })?;
        let view = self.engine.snapshot()?;
        for lease in leases {
            self.entries.get_mut(lease.id()).expect("it was leased").is_timed = true;
            self.record_change(&lease);
            match view.find_pending(QueueKind::Inbox, PULL, lease.id())? {
                Some(pending) => {
                    let entry = self.entries.get_mut(lease.id()).expect("it was leased");
                    entry.due_at = (pending.status != Status::Deferred).then_some(pending.due_at);
                }
                None => _ = self.entries.remove(lease.id()),
            }
        }
        Ok(())
    }

    /// Cancels, reschedules or recalls a message that is not leased.
    fn edit_entry(&mut self) -> Result<()> {
        let index = self.rng.gen_range(0..self.entries.len() as u64 + 1) as usize;
        let is_free = |id: &&MessageId| !self.leases.iter().any(|lease| lease.id() == *id);
        let Some(id) = self.entries.keys().nth(index).filter(is_free).cloned() else {
            return Ok(());
        };
        let entry = self.entries.remove(&id).expect("the id is a key");
        self.record_change(&entry.envelope);
        if entry.due_at.is_none() {
            assert!(self.engine.transact(|tx| tx.recall(PULL, &id))?);
            self.enqueue(entry.envelope, None);
        } else if self.rng.one_in(2) {
            let time = self.engine.now() + self.rng.gen_duration(40 * TICK);
            assert!(self.engine.transact(|tx| tx.reschedule(PULL, &id, time))?);
            self.enqueue(entry.envelope, Some(time));
        } else {
            assert!(self.engine.transact(|tx| tx.cancel(PULL, &id))?);
        }
        Ok(())
    }

    fn replay_one(&mut self) -> Result<()> {
        let letter = self.engine.snapshot()?.dead_letters(Filter::all()).next().transpose()?;
        if let Some(letter) = letter {
            let filter = Filter::all().under(letter.message.id());
            assert_eq!(self.engine.replay_all(filter, Replay::AsSent)?, 1);
            self.enqueue(letter.message.envelope, None);
        }
        Ok(())
    }

    /// Continues in the same store, in a backup of it or in a salvaged copy.
    fn restart(&mut self) -> Result<()> {
        let copy = format!("{}+", self.directory);
        let method = self.rng.gen_range(0..4);
        if method == 0 {
            self.engine.backup(&copy)?;
        }
        self.engine.close_within(Duration::ZERO)?;
        self.leases.clear();
        if method == 1 {
            assert!(self.sim.builder(&self.directory).salvage(&copy)?.is_whole());
        }
        if method <= 1 {
            self.directory = copy;
        }
        assert_eq!(self.sim.builder(&self.directory).verify()?.pending, self.entries.len() as u64);
        self.engine = open_engine(&self.sim, &self.rng, &self.directory, self.limit_per_key)?;
        self.overtaken_by.clear();
        self.waited_for.clear();
        Ok(())
    }

    fn run_step(&mut self) -> Result<()> {
        self.sim.advance(TICK);
        self.update_waits();
        match self.rng.gen_range(0..60) {
            0..12 => self.deliver_batch()?,
            12..30 => (0..self.rng.gen_range(1..20)).try_for_each(|_| self.lease_next())?,
            30..46 => self.settle_leases()?,
            46..54 => self.edit_entry()?,
            54..57 => self.replay_one()?,
            57 | 58 => self.engine.checkpoint()?,
            _ => self.restart()?,
        }
        self.update_waits();
        Ok(())
    }
}

#[test]
fn an_inbox_leases_by_priority_and_fairness_key() {
    for seed in read_range_from_env(SEEDS).unwrap_or(0..12) {
        run_reproducibly(SEEDS, seed, "fairness_key", || {
            let mut model = FlowModel::new(seed)?;
            (0..400).try_for_each(|_| model.run_step())?;
            model.restart()
        })
        .unwrap_or_else(|error| panic!("{SEEDS}={seed}: {error}"));
    }
}
