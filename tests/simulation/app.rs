//! The application that each node runs: its inboxes, destinations and engine options.

use std::time::Duration;

use onceward::testing::{LossyLink, Machine, Sim};
use onceward::{
    Attempt, Backoff, Blocking, Builder, Destination, Engine, Envelope, Inbox, MessageId, Observer,
    Raw, Result, Table, Topic, Transport, View,
};

use crate::config::Config;
use crate::messages::{
    Callback, DESTINATIONS, HANDLER_JOB, INBOXES, Job, NEXT, OFFERS, PULL, SINK_JOB, WINDOW,
};
use crate::oracle::Oracle;
use crate::rng::SimRng;

/// The payloads that the source provides.
pub const SOURCE_PAYLOADS: Table<MessageId, [u8], Raw> = Table::new("source-payloads");

pub const MAX_WAITING_OFFERS: u64 = 3;
/// The lease duration and the attempt timeout.
pub const TIMEOUT: Duration = Duration::from_secs(5);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(4));

#[derive(Clone)]
pub struct App {
    pub name: String,
    pub rng: SimRng,
    pub config: Config,
    /// Whether retry timeouts and destination capacities are too high for a run to reach.
    pub has_high_limits: bool,
    pub oracle: Oracle,
    /// The oracle of the node that `link` delivers to.
    pub next_oracle: Oracle,
    pub link: LossyLink,
    pub sim: Sim,
    pub machine: Machine,
    /// Whether requests may send messages that kill the process.
    pub sends_poison: bool,
    /// Whether `max_dead_letter_age` is set. The model does not track trimmed dead letters.
    pub trims_dead_letters: bool,
}

impl App {
    /// Opens the engine with a new random configuration.
    pub fn open_engine(&mut self, builder: Builder) -> Result<Engine> {
        let config = Config::random(&self.rng);
        self.config = if self.has_high_limits { config.with_long_timeouts() } else { config };
        self.oracle.lock().timeline.start_period().config = self.config.clone();
        let (rng, hook, source) = (&self.rng, self.clone(), self.clone());
        let mut builder = builder
            .window(self.config.window)
            .checkpoint_bytes(rng.pick_weighted(&[(3, 16 << 10), (1, 32 << 10)]))
            .cache_bytes(rng.pick(&[16 << 10, 1 << 20]))
            .max_unsynced_bytes(rng.pick(&[8 << 10, 1 << 20]))
            .max_in_flight(rng.pick(&[4, 1000]))
            .topic(Topic::new(OFFERS).max_waiting(MAX_WAITING_OFFERS))
            .on_retired(move |retirement, tx| hook.record_retirement(retirement, tx))
            .source(move |send, view| source.provide_payload(send, view));
        if self.trims_dead_letters {
            builder = builder.max_dead_letter_age(WINDOW);
        }
        let is_included = |name: &&str| !self.config.omitted_queues.contains(name);
        for name in INBOXES.into_iter().filter(is_included) {
            builder = builder.inbox(self.make_inbox(name));
        }
        let destinations: Vec<_> = DESTINATIONS.into_iter().filter(is_included).collect();
        for name in &destinations {
            builder = builder.destination_with(self.make_destination(name));
        }
        self.track_retry_timeouts(&destinations, || builder.open())
    }

    pub fn add_destination(&self, engine: &Engine, name: &'static str) -> Result<()> {
        self.track_retry_timeouts(&[name], || engine.add_destination(self.make_destination(name)))
    }

    /// Records that `configure` stores the retry timeouts of `destinations`. Unless it returns `Ok`,
    /// the store may hold either the old or the new ones.
    fn track_retry_timeouts<T>(
        &self,
        destinations: &[&'static str],
        configure: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let record = |merge: fn(Duration, Duration) -> Duration| {
            let mut observations = self.oracle.lock();
            let stored = &mut observations.timeline.start_period().stored_retry_timeouts;
            for &name in destinations {
                let new = self.config.get_retry_timeout(name);
                stored.entry(name).and_modify(|old| *old = merge(*old, new)).or_insert(new);
            }
        };
        record(Duration::min);
        configure().inspect(|_| record(|_, new| new))
    }

    pub fn make_inbox(&self, name: &str) -> Inbox {
        let (config, handler, sink) = (&self.config, self.clone(), self.clone());
        let inbox = Inbox::new(name)
            .lease(TIMEOUT)
            .max_concurrent_calls_per_key(self.rng.pick(&[1, usize::MAX]))
            .backoff(BACKOFF)
            .max_attempts(config.max_attempts)
            .retry_timeout(config.inbox_retry_timeout);
        if name == PULL {
            return config.max_leases.into_iter().fold(inbox.pull(), Inbox::max_concurrent_calls);
        }
        let inbox = inbox
            .on(HANDLER_JOB, move |job, context| handler.handle_job(&job, context))
            .sink(SINK_JOB, move |job, context| sink.sink_job(&job, context))
            .capacity(self.rng.pick(&[4, 1000]))
            .max_concurrent_calls(self.rng.pick(&[1, 3]))
            .max_lease_renewal(TIMEOUT);
        if config.rate_interval.is_zero() {
            inbox
        } else {
            inbox.rate_limit(1, config.rate_interval)
        }
    }

    pub fn make_destination(&self, name: &str) -> Destination {
        let app = self.clone();
        let inner: Box<dyn Transport> = match name {
            NEXT => Box::new(self.link.clone()),
            _ => Box::new(Blocking::new(move |message| app.send_mail(message))),
        };
        let destination = Destination::new(name)
            .transport(RecordingTransport { inner, app: self.clone() })
            .capacity(if self.has_high_limits { 1000 } else { self.rng.pick(&[8, 1000]) })
            .max_in_flight(self.rng.pick(&[2, 256]))
            .attempt_timeout(TIMEOUT)
            .backoff(BACKOFF);
        let retry_timeout = self.config.get_explicit_retry_timeout(name);
        retry_timeout.into_iter().fold(destination, Destination::retry_timeout)
    }

    pub fn make_observer(&self) -> Observer {
        let app = self.clone();
        Observer::new(move |observed| {
            app.oracle.lock().record_entry(HANDLER_JOB.decode(&observed)?.cause);
            if app.rng.should_fail(4) { Err("the socket is busy".into()) } else { Ok(()) }
        })
    }
}

/// Returns the job in `message`, or else the one that the source provides for it.
pub fn read_job(view: &View, message: &Envelope) -> Result<Option<Job>> {
    let payload = match message.payload() {
        payload if payload.is_empty() => view.get(SOURCE_PAYLOADS, message.id())?.map(Into::into),
        payload => Some(payload.clone()),
    };
    payload.map(|payload| HANDLER_JOB.decode(&Envelope::new(message.id(), payload))).transpose()
}

/// Records each attempt in the oracle before `inner` sends it.
struct RecordingTransport {
    inner: Box<dyn Transport>,
    app: App,
}

impl Transport for RecordingTransport {
    fn send(&self, attempts: Vec<Attempt>) {
        for attempt in &attempts {
            match HANDLER_JOB.decode(attempt) {
                Ok(job) => {
                    self.app.oracle.lock().record_attempt(attempt, job.cause);
                    // `MAIL` kills the process later, inside its blocking call.
                    if self.is_inbox()
                        && self.app.kill_if_poison(Callback::Transport, &job).is_err()
                    {
                        return;
                    }
                }
                Err(error) => self.app.oracle.lock().check_error(&error),
            }
        }
        self.inner.send(attempts);
    }

    fn is_inbox(&self) -> bool {
        self.inner.is_inbox()
    }

    fn max_in_flight(&self) -> Option<usize> {
        self.inner.max_in_flight()
    }
}
