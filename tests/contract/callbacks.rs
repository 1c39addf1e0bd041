//! Each kind of callback, when it panics and when it calls back into the engine.

use std::assert_matches;
use std::thread;

use onceward::{
    Answer, Attempt, Blocking, Builder, Engine, Error, Inbox, Observer, Result, SinkAnswer,
    Transport, WeakEngine,
};

use crate::fixture::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum CallbackKind {
    HandlerPredicate,
    Handler,
    SinkPredicate,
    Sink,
    Source,
    Transport,
    BlockingTransport,
    Retired,
    Error,
    Observer,
    ObserverRemoved,
    Close,
}

const CALLBACK_KINDS: [CallbackKind; 12] = [
    CallbackKind::HandlerPredicate,
    CallbackKind::Handler,
    CallbackKind::SinkPredicate,
    CallbackKind::Sink,
    CallbackKind::Source,
    CallbackKind::Transport,
    CallbackKind::BlockingTransport,
    CallbackKind::Retired,
    CallbackKind::Error,
    CallbackKind::Observer,
    CallbackKind::ObserverRemoved,
    CallbackKind::Close,
];

/// Runs `action` once, inside the first callback of `target_kind`.
#[derive(Clone, Copy)]
struct CallbackInjector {
    target_kind: SharedCell<Option<CallbackKind>>,
    action: fn(&Engine),
    engine: SharedCell<WeakEngine>,
    has_returned: SharedCell<bool>,
}

impl CallbackInjector {
    fn new(kind: CallbackKind, action: fn(&Engine)) -> Self {
        let target_kind = SharedCell::new(Some(kind));
        Self {
            target_kind,
            action,
            engine: SharedCell::default(),
            has_returned: SharedCell::default(),
        }
    }

    fn inject<T>(self, kind: CallbackKind, result: T) -> T {
        if self
            .target_kind
            .with(|target_kind| target_kind.take_if(|target| *target == kind))
            .is_some()
        {
            (self.action)(&self.engine.get().upgrade().unwrap());
            self.has_returned.set(true);
        }
        result
    }

    /// Registers every kind of callback that `builder` accepts.
    fn register_callbacks(self, builder: Builder) -> Builder {
        let handler_inbox = Inbox::new(INBOX).on_match(
            move |_| self.inject(CallbackKind::HandlerPredicate, true),
            move |message, context| match context.attempt() {
                1 => Err("the first attempt fails to trigger `on_error`".into()),
                _ => self.inject(CallbackKind::Handler, increment_id_counter(message, context)),
            },
        );
        let sink_inbox = Inbox::new("sink").sink_match(
            move |_| self.inject(CallbackKind::SinkPredicate, true),
            move |_, context| {
                increment_counter(context, "for-sink")?;
                self.inject(CallbackKind::Sink, Ok(SinkAnswer::Accepted))
            },
        );
        let blocking = Blocking::new(move |_| {
            self.inject(CallbackKind::BlockingTransport, Ok(Answer::Accepted))
        });
        builder
            .inbox(handler_inbox)
            .inbox(sink_inbox)
            .destination(DESTINATION, self)
            .destination("blocking", blocking)
            .source(move |send, _| {
                self.inject(CallbackKind::Source, Ok(Some(send.envelope.clone())))
            })
            .on_retired(move |retirement, tx| {
                self.inject(
                    CallbackKind::Retired,
                    Ok(increment_counter(tx, retirement.message.id().as_str())?),
                )
            })
            .on_error(move |_| self.inject(CallbackKind::Error, ()))
    }

    /// Commits work that triggers every callback. Calling it again has no further effect.
    fn trigger_callbacks(self, engine: &Engine) -> Result<[onceward::ObserverHandle; 2]> {
        self.engine.set(engine.downgrade());
        engine.on_close(move || self.inject(CallbackKind::Close, ()));
        let healthy = Observer::new(move |_| self.inject(CallbackKind::Observer, Ok(())));
        let failing = Observer::new(|_| Err("disconnected".into())).grace(None);
        let failing = failing.on_removed(move |_| self.inject(CallbackKind::ObserverRemoved, ()));
        let handles = [engine.observe(TOPIC, healthy)?, engine.observe(TOPIC, failing)?];
        engine.transact(|tx| {
            if tx.deliver(INBOX, make_envelope("handled").sent_at(tx.now()))? == Answer::Accepted {
                tx.send_from_source(DESTINATION, make_envelope("sourced"))?;
                tx.send("blocking", make_envelope("blocked"))?;
            }
            tx.publish(TOPIC, make_envelope("published"))
        })?;
        let deliver_to_sink =
            || engine.deliver("sink", make_envelope("for-sink").sent_at(engine.now()));
        deliver_to_sink().or_else(|_| deliver_to_sink()).map(|_| handles)
    }
}

impl Transport for CallbackInjector {
    fn send(&self, attempts: Vec<Attempt>) {
        for attempt in self.inject(CallbackKind::Transport, attempts) {
            attempt.report(Answer::Accepted);
        }
    }
}

#[track_caller]
fn assert_each_took_effect_once(harness: &TestHarness, kind: CallbackKind) {
    let effects = ["handled", "for-sink", "sourced", "blocked"].map(|key| harness.get_counter(key));
    assert_eq!(effects, [1; 4], "{kind:?}");
    harness.assert_empty();
}

/// Advances the clock of a threaded engine until `condition` returns `true`.
fn advance_until(harness: &TestHarness, condition: impl Fn() -> bool) {
    wait_until(|| {
        harness.sim.skip(10 * MILLISECOND);
        condition()
    });
}

/// Runs `action` inside each kind of callback of a threaded engine, then restarts the engine and
/// checks that every effect happened once.
fn inject_into_each_callback(action: fn(&Engine)) -> Result<()> {
    for kind in CALLBACK_KINDS {
        let injector = CallbackInjector::new(kind, action);
        let mut harness = TestHarness::threaded(move |builder| {
            injector.register_callbacks(builder.close_timeout(20 * MILLISECOND))
        });
        let handles = injector.trigger_callbacks(&harness);
        assert_matches!(handles, Ok(_) | Err(Error::Closed), "{kind:?}: {handles:?}");
        if kind == CallbackKind::Close {
            // Close on another thread, so that a deadlock fails the test instead of hanging it.
            let engine = Engine::clone(&harness);
            thread::spawn(move || engine.close());
        }
        advance_until(&harness, || injector.has_returned.get());
        harness.close()?;

        harness.restart();
        let _handles = injector.trigger_callbacks(&harness)?;
        advance_until(&harness, || harness.stats().pending() == 0);
        harness.run_until_idle();
        assert_each_took_effect_once(&harness, kind);
    }
    Ok(())
}

#[test]
fn a_panic_in_any_callback_is_caught_and_every_effect_happens_once() -> Result<()> {
    for kind in CALLBACK_KINDS {
        let injector = CallbackInjector::new(kind, |_| panic!("a bug in the application"));
        let harness = TestHarness::new(move |builder| injector.register_callbacks(builder));
        let [healthy, failing] = injector.trigger_callbacks(&harness)?;
        harness.advance(MINUTE);
        harness.health()?;
        assert_each_took_effect_once(&harness, kind);
        assert!(healthy.is_subscribed() && !failing.is_subscribed(), "{kind:?}");
        harness.close()?;
        assert_eq!(injector.target_kind.get(), None, "the {kind:?} callback was never called");
    }
    Ok(())
}

#[test]
fn a_panic_while_opening_reaches_the_caller_and_unlocks_the_store() -> Result<()> {
    let mut harness = TestHarness::without_queues();
    harness.close()?;
    let builder = harness.sim.builder(STORE).on_open(|_| panic!("a bug in the application"));
    assert!(thread::spawn(|| builder.open()).join().is_err());
    harness.restart();
    Ok(())
}

#[test]
fn any_callback_can_use_the_engine() -> Result<()> {
    inject_into_each_callback(|engine| {
        let call_engine = || {
            engine.transact(|tx| increment_counter(tx, "inside"))?;
            assert_eq!(engine.snapshot()?.get(COUNTERS, "inside")?, Some(1));
            engine.add_inbox(Inbox::new("extra").pull())?;
            engine.deliver("extra", make_envelope("extra").sent_at(engine.now()))?;
            engine.transact(|tx| tx.cancel("extra", &parse_id("extra")))?;
            engine.pause(DESTINATION).and(engine.resume(DESTINATION))?;
            engine.queues()?;
            engine.checkpoint()
        };
        call_engine().unwrap();
    })
}

#[test]
fn any_callback_can_close_the_engine() -> Result<()> {
    inject_into_each_callback(|engine| engine.close().unwrap())
}

#[test]
fn a_handler_can_stop_its_own_inbox_and_still_complete() {
    let engine = SharedCell::<WeakEngine>::default();
    let harness = TestHarness::threaded(move |builder| {
        builder.inbox(Inbox::new(INBOX).on_any(move |message, context| {
            engine.get().upgrade().unwrap().stop_inbox(INBOX, 2 * TEST_TIMEOUT)?;
            increment_id_counter(message, context)
        }))
    });
    engine.set(harness.downgrade());
    harness.commit_sends_to(INBOX, ["a", "b"].map(make_envelope));
    wait_until(|| harness.get_counter("a") == 1);
    harness.run_until_idle();
    assert_eq!(harness.get_inbox_entry("b").attempts, 0);
}
