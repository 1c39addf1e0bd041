//! Async handlers and async transports.

use std::sync::{Arc, Mutex};
use std::task::{self, Wake, Waker};
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Answer, Async, AsyncContext, BoxFuture, Commit, DeadReason, Destination, Engine, Error,
    Failure, Inbox, MessageType, Reject, Result,
};

use crate::fixture::*;

const NUMBER: MessageType<u64> = MessageType::new("number");

/// Awaits `delay`, and then increments the counter of the message's id.
async fn count_after(sim: Sim, delay: Duration, context: AsyncContext) -> Result<Commit, Failure> {
    sim.sleep(delay).await;
    Ok(Commit::new(move |ctx| increment_id_counter(context.message(), ctx)))
}

/// Opens an engine whose handler is `count_after(delay)`.
fn open_sleeping(delay: Duration, configure: fn(Inbox) -> Inbox) -> TestHarness {
    let sim = Sim::new(1);
    TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let inbox =
            Inbox::new(INBOX).on_match_async(|_| true, move |it| count_after(sim, delay, it));
        builder.inbox(configure(inbox))
    })
}

#[test]
fn state_sends_and_the_completion_commit_together_after_the_await() -> Result<()> {
    let (sim, transport) = (Sim::new(1), MockTransport::accepting());
    let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let inbox = Inbox::new(INBOX).on_async(NUMBER, async move |number, _| {
            sim.sleep(SECOND).await;
            Ok(Commit::new(move |ctx| {
                ctx.update(COUNTERS, "sum", |sum| *sum += number)?;
                Ok(ctx.send(DESTINATION, make_envelope("receipt"))?)
            }))
        });
        builder.inbox(inbox).destination(DESTINATION, transport)
    });
    harness.accept_all([NUMBER.envelope(parse_id("a"), &7)?]);
    harness.advance(SECOND / 2);
    assert_eq!((harness.get_queue_stats(INBOX).active, harness.get_counter("sum")), (1, 0));
    harness.crash();
    harness.advance(MINUTE);
    assert_eq!((harness.get_counter("sum"), transport.take_ids()), (7, vec!["receipt".into()]));
    harness.assert_empty();
    Ok(())
}

#[test]
fn each_kind_of_failure_is_treated_as_a_blocking_handlers() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).max_attempts(2).on_async(NUMBER, async |number, _| match number {
            0 => Err("failed".into()),
            1 => panic!("in the future"),
            2 => Err(Reject::new("rejected").into()),
            _ => Ok(Commit::new(|ctx| {
                increment_counter(ctx, "undone")?;
                Err("in the commit".into())
            })),
        })
    });
    let envelopes = (0..4).map(|number| NUMBER.envelope(parse_id(&number.to_string()), &number));
    harness.accept_all(envelopes.collect::<Result<Vec<_>>>()?);
    harness.accept_all([make_envelope("4th").with_subject("number"), make_envelope("5")]);
    harness.advance(MINUTE);

    let mut letters = harness.list_dead_letters(Default::default());
    letters.sort_by_key(|letter| letter.message.id().clone());
    let attempts: Vec<_> = letters.iter().map(|letter| letter.attempts).collect();
    assert_eq!(attempts, [2, 2, 1, 2, 1, 2]);
    let errors = ["failed", "in the future", "rejected", "in the commit", "decode", "no handler"];
    for (letter, expected) in letters.iter().zip(errors) {
        assert!(letter.last_error.as_ref().unwrap().contains(expected), "{letter:?}");
    }
    assert_eq!(harness.get_counter("undone"), 0);
    Ok(())
}

#[test]
fn concurrency_and_the_rate_limit_apply() {
    let harness = open_sleeping(SECOND, |inbox| inbox.max_concurrent_calls(100));
    harness.commit_sends_to(INBOX, make_ids(250).iter().map(|id| make_envelope(id)));
    for expected in [(250, 100), (150, 100), (50, 50), (0, 0)] {
        harness.run_until_idle();
        let stats = harness.get_queue_stats(INBOX);
        assert_eq!((stats.pending, stats.active), expected);
        harness.advance(SECOND);
    }

    let harness = open_sleeping(MINUTE, |it| it.max_concurrent_calls(100).rate_limit(1, SECOND));
    harness.commit_sends_to(INBOX, make_ids(20).iter().map(|id| make_envelope(id)));
    harness.advance(4 * SECOND + SECOND / 2);
    assert_eq!(harness.get_queue_stats(INBOX).active, 5);
}

#[test]
fn a_read_sees_the_commit_of_the_previous_message_with_its_ordering_key() {
    let harness = TestHarness::with_inbox(|| {
        let handler = async |context: AsyncContext| {
            let count = context.read(|view| view.get(COUNTERS, "count")).await?.unwrap_or(0);
            Ok(Commit::new(move |ctx| Ok(ctx.put(COUNTERS, "count", &(count + 1))?)))
        };
        Inbox::new(INBOX).max_concurrent_calls(8).on_match_async(|_| true, handler)
    });
    harness.commit_sends_to(INBOX, make_ids(30).iter().map(|id| make_keyed_envelope(id, "key")));
    while harness.sim.step() {}
    assert_eq!(harness.get_counter("count"), 30);
}

#[test]
fn a_read_waits_until_what_it_has_read_is_durable() {
    let (contexts, sim) = (SharedLog::default(), Sim::new(1));
    let harness = TestHarness::with_sim(&sim, move |builder| {
        builder.inbox(Inbox::new(INBOX).on_match_async(
            |_| true,
            async move |context| {
                contexts.push(context);
                Ok(())
            },
        ))
    });
    harness.accept_all([make_envelope("a")]);
    harness.run_until_idle();
    let _ticket = harness.submit(|tx| increment_counter(tx, "unsynced")).unwrap();
    let context = contexts.take().remove(0);
    let read = ManualFuture::expect_pending(context.read(|view| view.get(COUNTERS, "unsynced")));
    harness.run_until_idle();
    assert_eq!(read.expect_ready().unwrap(), Some(1));
}

#[test]
fn a_future_is_dropped_when_its_lease_ends() {
    let token = Arc::new(());
    let weak_token = Arc::downgrade(&token);
    let harness = TestHarness::with_inbox(move || {
        let weak_token = weak_token.clone();
        Inbox::new(INBOX).max_attempts(5).on_match_async(
            |_| true,
            async move |_| {
                let _held = weak_token.upgrade();
                std::future::pending::<()>().await;
                Ok(())
            },
        )
    });
    harness.accept_all([make_envelope("a")]);
    harness.advance(4 * MINUTE);
    assert_eq!(Arc::strong_count(&token), 2);
    harness.advance(HOUR);
    let letter = harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted);
    assert_eq!((letter.attempts, letter.last_error.as_deref()), (5, Some("the lease ended")));
    assert_eq!((Arc::strong_count(&token), harness.get_queue_stats(INBOX).stuck_calls), (1, 0));
}

#[test]
fn a_message_that_is_cancelled_during_the_await_commits_nothing() -> Result<()> {
    let harness = open_sleeping(SECOND, |inbox| inbox);
    harness.accept_all([make_envelope("a"), make_envelope("b")]);
    harness.run_until_idle();
    assert!(harness.transact(|tx| tx.cancel(INBOX, &parse_id("a")))?);
    harness.advance(3 * SECOND);
    assert_eq!((harness.get_counter("a"), harness.get_counter("b")), (0, 1));
    harness.assert_empty();
    Ok(())
}

#[test]
fn removing_a_message_fires_the_cancellation_of_its_handler_only() -> Result<()> {
    let cancelled = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).max_concurrent_calls(9).on_match_async(
            |_| true,
            async move |context| {
                context.cancellation().cancelled().await;
                cancelled.push(context.message().payload().clone());
                Ok(())
            },
        )
    });
    harness.accept_all(["cancelled/a", "kept", "rescheduled"].map(make_envelope));
    harness.transact(|tx| tx.set_timer(INBOX, make_envelope("timer"), tx.now()))?;
    harness.run_until_idle();
    harness.transact(|tx| {
        tx.cancel_prefix(INBOX, &parse_id("cancelled"))?;
        tx.reschedule(INBOX, &parse_id("rescheduled"), tx.now() + DAY)?;
        tx.set_timer(INBOX, make_envelope("timer"), tx.now() + DAY)
    })?;
    harness.run_until_idle();
    assert_eq!(cancelled.take(), ["cancelled/a", "rescheduled", "timer"]);
    assert_eq!((harness.get_queue_stats(INBOX).active, harness.stats().inbox_pending), (1, 3));
    Ok(())
}

#[test]
fn a_message_that_is_cancelled_while_it_is_routed_reaches_no_handler() {
    let (engine, called) = (Arc::new(Mutex::new(None::<Engine>)), SharedLog::default());
    let harness = TestHarness::with_inbox({
        let engine = engine.clone();
        move || {
            let engine = engine.clone();
            Inbox::new(INBOX).on_match_async(
                move |_| {
                    if let Some(engine) = engine.lock().unwrap().take() {
                        drop(engine.submit(|tx| tx.cancel(INBOX, &parse_id("a"))).unwrap());
                    }
                    true
                },
                async move |context| {
                    called.push(context.id().to_string());
                    Ok(())
                },
            )
        }
    });
    *engine.lock().unwrap() = Some(Engine::clone(&harness));
    harness.accept_all(["a", "b"].map(make_envelope));
    harness.advance(SECOND);
    assert_eq!(called.take(), ["b"]);
    harness.assert_empty();
}

#[test]
fn stopping_lets_a_handler_commit_and_charges_no_attempt_to_one_that_does_not() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        let handler = async |context: AsyncContext| {
            context.cancellation().cancelled().await;
            if context.id().as_str() == "slow" {
                std::future::pending::<()>().await;
            }
            Ok(Commit::new(move |ctx| increment_id_counter(context.message(), ctx)))
        };
        Inbox::new(INBOX).max_concurrent_calls(2).on_match_async(|_| true, handler)
    });
    harness.accept_all([make_envelope("quick"), make_envelope("slow")]);
    harness.run_until_idle();
    harness.stop_inbox(INBOX, SECOND)?;
    harness.run_until_idle();
    assert_eq!((harness.get_counter("quick"), harness.get_inbox_entry("slow").attempts), (1, 0));
    assert_eq!(harness.get_queue_stats(INBOX).active, 0);
    Ok(())
}

#[tokio::test]
async fn blocking_and_async_handlers_of_one_inbox_run_on_their_own_threads() -> Result<()> {
    let (runtime, runtime_thread) =
        (tokio::runtime::Handle::current(), std::thread::current().id());
    let is_on_runtime = move || std::thread::current().id() == runtime_thread;
    let inbox = Inbox::new(INBOX)
        .on_async(NUMBER, async move |_, _| {
            tokio::time::sleep(MILLISECOND).await;
            Ok(Commit::new(move |ctx| {
                Ok(increment_counter(ctx, &format!("async {}", is_on_runtime()))?)
            }))
        })
        .on_any(move |_, ctx| {
            Ok(increment_counter(ctx, &format!("blocking {}", is_on_runtime()))?)
        });
    let dir = tempfile::tempdir().unwrap();
    let engine =
        Engine::builder(dir.path()).spawner(move |task| runtime.spawn(task)).inbox(inbox).open()?;
    for id in make_ids(20) {
        let typed = NUMBER.envelope(parse_id(&id).child("typed")?, &1)?;
        engine
            .transact_async(|tx| tx.send(INBOX, &typed).and(tx.send(INBOX, make_envelope(&id))))
            .await?;
    }
    let waiter = engine.clone();
    tokio::task::spawn_blocking(move || waiter.wait_idle(TEST_TIMEOUT)).await.unwrap()?;
    let counts = engine.snapshot()?.range(COUNTERS, ..)?.collect::<Result<Vec<_>>>()?;
    assert_eq!(counts, [("async true".into(), 20), ("blocking false".into(), 20)]);
    Ok(())
}

#[test]
fn an_async_callback_without_a_spawner_is_rejected() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let make_inbox = || Inbox::new(INBOX).on_async(NUMBER, async |_, _| Ok(()));
    let make_transport = || Arc::new(Async::new(async |_| Ok(Answer::Accepted)));
    let results = [
        Engine::builder(dir.path()).inbox(make_inbox()).open().map(drop),
        Engine::builder(dir.path()).destination(DESTINATION, make_transport()).open().map(drop),
        Engine::open(dir.path())?.add_inbox(make_inbox()),
    ];
    for result in results {
        assert!(
            matches!(&result, Err(Error::InvalidOptions(it)) if it.contains("`spawner`")),
            "{result:?}"
        );
    }
    Ok(())
}

#[test]
fn a_spawner_that_drops_tasks_is_reported_and_retried_after_a_backoff() {
    let (spawn_count, errors) = (SharedCell::new(0), SharedLog::default());
    let harness = TestHarness::new(move |builder| {
        builder
            .spawner(move |_: BoxFuture| spawn_count.with(|count| *count += 1))
            .inbox(Inbox::new(INBOX).on_match_async(|_| true, async |_| Ok(())))
            .on_error(move |incident| errors.push(incident.error.to_owned()))
    });
    harness.run_until_idle();
    harness.accept_all([make_envelope("a")]);
    harness.advance(2 * SECOND + SECOND / 2);
    assert_eq!(
        (spawn_count.get(), errors.count(), harness.get_inbox_entry("a").attempts),
        (3, 3, 0)
    );
    assert!(errors.take()[0].contains("runtime has shut down"));
}

#[test]
fn a_message_behind_thousands_in_progress_is_found_to_be_poison() {
    let (sim, has_crashed) = (Sim::new(1), SharedCell::new(false));
    let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let handler = async move |context: AsyncContext| {
            if context.id().as_str() == "poison" {
                sim.kill();
                has_crashed.set(true);
            }
            sim.sleep(MILLISECOND).await;
            Ok(())
        };
        builder
            .inbox(Inbox::new(INBOX).max_concurrent_calls(4000).on_match_async(|_| true, handler))
    });
    let ids = make_ids(2500).into_iter().chain(["poison".into()]);
    harness.commit_sends_to(INBOX, ids.map(|id| make_envelope(&id)));
    for _ in 0..7 {
        harness.advance(10 * MINUTE);
        assert!(has_crashed.with(std::mem::take));
        harness.restart();
    }
    harness.advance(MINUTE);
    harness.expect_one_dead_letter("poison", DeadReason::Poison);
}

#[test]
fn an_async_transport_reports_each_result_and_is_dropped_at_its_timeout() {
    let token = Arc::new(());
    let weak_token = Arc::downgrade(&token);
    let harness = TestHarness::new(move |builder| {
        let weak_token = weak_token.clone();
        let transport = Async::new(async move |message| match message.id().as_str() {
            "accepted" => Ok(Answer::Accepted),
            "rejected" => Err(Reject::new("no").into()),
            "panics" => panic!("in the transport"),
            _ => {
                let _held = weak_token.upgrade();
                std::future::pending().await
            }
        });
        builder.destination_with(Destination::new(DESTINATION).transport(transport).breaker(None))
    });
    harness.commit_sends(["accepted", "rejected", "panics", "hangs"].map(make_envelope));
    harness.advance(29 * SECOND);
    harness.expect_one_dead_letter("rejected", DeadReason::Rejected(Reject::new("no")));
    assert!(harness.get_outbox_entry("panics").last_error.unwrap().contains("in the transport"));
    assert_eq!((harness.stats().outbox_pending, Arc::strong_count(&token)), (2, 2));
    harness.advance(SECOND + MILLISECOND);
    assert_eq!((harness.get_outbox_entry("hangs").attempts, Arc::strong_count(&token)), (1, 1));
    harness.advance(2 * SECOND);
    assert_eq!(Arc::strong_count(&token), 2);
    drop(harness);
    assert_eq!(Arc::strong_count(&token), 1);
}

/// The waker of an executor that has shut down: it drops its task instead of scheduling it.
#[derive(Default)]
struct DroppingWaker(Mutex<Option<BoxFuture>>);

impl Wake for DroppingWaker {
    fn wake(self: Arc<Self>) {
        let task = self.0.lock().unwrap().take();
        drop(task);
    }
}

impl DroppingWaker {
    /// Polls `task` once, and returns the waker that then owns it.
    fn start_task(mut task: BoxFuture) -> Arc<Self> {
        let owner = Arc::new(Self::default());
        let waker = Waker::from(owner.clone());
        assert!(task.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending());
        *owner.0.lock().unwrap() = Some(task);
        owner
    }

    fn has_task(&self) -> bool {
        self.0.lock().unwrap().is_some()
    }
}

#[test]
fn a_waker_may_drop_a_task_that_awaits_a_watch() -> Result<()> {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.pause(DESTINATION)?;
    let watch = harness.transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("a")))?;
    let waker = DroppingWaker::start_task(Box::pin(async { drop(watch.await) }));
    harness.resume(DESTINATION)?;
    harness.run_until_idle();
    assert!(!waker.has_task());
    Ok(())
}

#[test]
fn a_waker_may_drop_a_task_that_awaits_a_message_and_another_task_receives_that() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    let start_receiver = || {
        let puller = puller.clone();
        DroppingWaker::start_task(Box::pin(async move { drop(puller.receive_async().await) }))
    };
    let wakers = Vec::from_iter(std::iter::repeat_with(start_receiver).take(10_000));
    let receive = ManualFuture::expect_pending(puller.receive_async());
    harness.accept_all([make_envelope("a")]);
    assert_eq!(receive.expect_ready()?.id().as_str(), "a");
    assert!(!wakers.iter().any(|waker| waker.has_task()));

    harness.run_until_idle();
    let waker = start_receiver();
    harness.close()?;
    assert!(!waker.has_task());
    Ok(())
}

#[test]
fn a_waker_may_drop_its_task_when_a_lease_or_an_attempt_times_out() {
    let tasks = Arc::new(Mutex::new(Vec::new()));
    let weak_tasks = Arc::downgrade(&tasks);
    let harness = TestHarness::new(move |builder| {
        let tasks = weak_tasks.upgrade().unwrap();
        let handler = async |_: AsyncContext| std::future::pending::<Result<(), Failure>>().await;
        let transport =
            Async::new(async |_| std::future::pending::<Result<Answer, Failure>>().await);
        builder
            .spawner(move |task: BoxFuture| tasks.lock().unwrap().push(task))
            .inbox(Inbox::new(INBOX).on_match_async(|_| true, handler))
            .destination(DESTINATION, transport)
    });
    harness.accept_all([make_envelope("a")]);
    harness.commit_sends([make_envelope("b")]);
    harness.run_until_idle();

    let take_tasks = || std::mem::take(&mut *tasks.lock().unwrap());
    let wakers = Vec::from_iter(take_tasks().into_iter().map(DroppingWaker::start_task));
    let count_tasks = || wakers.iter().filter(|it| it.has_task()).count();
    for (delay, expected_count) in [(SECOND, 2), (MINUTE, 1), (4 * MINUTE, 0)] {
        harness.advance(delay);
        assert_eq!(count_tasks(), expected_count, "after a further {delay:?}");
    }
    assert_eq!(harness.get_inbox_entry("a").attempts, 1);
    drop(harness);
    drop(take_tasks());
}
