//! Cron and interval schedules.

use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Envelope, Error, Inbox, MissedTicks, Overlap, Result, Schedule, ScheduleStatus, Timestamp,
    Transaction,
};

use crate::fixture::*;

const NAME: &str = "report";

fn parse_time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

/// An engine with one schedule, which it declares at each start.
struct Fixture {
    harness: TestHarness,
    start: Timestamp,
    ticks: SharedLog<Timestamp>,
}

impl Fixture {
    fn new(schedule: Schedule) -> Self {
        Self::starting_at("2030-01-01T00:00:00Z", schedule)
    }

    fn starting_at(start: &str, schedule: Schedule) -> Self {
        let (sim, start, ticks) = (Sim::new(1), parse_time(start), SharedLog::default());
        sim.clock().set(start);
        let harness = TestHarness::with_sim(&sim, move |builder| {
            let inbox = Inbox::new(INBOX).on_any(move |message, _| {
                ticks.push(message.deliver_at().unwrap());
                Ok(())
            });
            builder.inbox(inbox).schedule(INBOX, make_envelope(NAME), schedule.clone())
        });
        Self { harness, start, ticks }
    }

    /// Returns the ticks since the last call, in minutes from the start.
    fn take_minutes(&self) -> Vec<u64> {
        self.ticks.take().iter().map(|tick| tick.since(self.start).as_secs() / 60).collect()
    }

    fn set_clock(&self, offset: Duration) {
        self.harness.sim.clock().set(self.start + offset);
        self.harness.advance(SECOND);
    }

    fn get_status(&self) -> ScheduleStatus {
        self.harness.snapshot().unwrap().find_schedule(&parse_id(NAME)).unwrap().unwrap()
    }
}

#[test]
fn an_interval_keeps_its_phase_across_restarts_and_crashes() {
    let mut fixture = Fixture::new(Schedule::every(10 * MINUTE));
    for _ in 0..5 {
        fixture.harness.advance(7 * MINUTE);
        fixture.harness.crash();
    }
    assert_eq!(fixture.take_minutes(), [10, 20, 30]);
    let ScheduleStatus { next_tick, last_tick, envelope, .. } = fixture.get_status();
    assert_eq!(
        [next_tick, last_tick],
        [40, 30].map(|minutes| Some(fixture.start + minutes * MINUTE))
    );
    assert_eq!(envelope, make_envelope(NAME));
}

#[test]
fn a_local_time_ticks_once_at_both_daylight_saving_changes() {
    // In Oslo, 02:00 to 03:00 is skipped on 31 March 2030, and repeated on 27 October.
    for (start, expression, expected) in [
        ("03-30T12:00", "30 2 * * *", &["03-31T01:00", "04-01T00:30"][..]),
        ("10-26T12:00", "30 2 * * *", &["10-27T00:30", "10-28T01:30"]),
        ("10-26T12:00", "30 1,2 * * SUN", &["10-26T23:30", "10-27T00:30"]),
        ("03-30T12:00", "30 1,2 * * SUN", &["03-31T00:30", "03-31T01:00"]),
    ] {
        let complete_time = |time: &str| format!("2030-{time}:00Z");
        let schedule = Schedule::cron(expression).time_zone("Europe/Oslo");
        let fixture = Fixture::starting_at(&complete_time(start), schedule);
        fixture.harness.advance(2 * DAY);
        let expected: Vec<_> = expected.iter().map(|it| parse_time(&complete_time(it))).collect();
        assert_eq!(fixture.ticks.take(), expected, "{expression} from {start}");
    }
    let hourly = Schedule::cron("30 * * * *").time_zone("Europe/Oslo");
    let fixture = Fixture::starting_at("2030-10-26T23:00:00Z", hourly);
    fixture.harness.advance(4 * HOUR);
    assert_eq!(fixture.take_minutes(), [30, 90, 150, 210]);
}

#[test]
fn each_policy_decides_which_missed_ticks_are_sent() {
    for (policy, downtime, expected) in [
        (MissedTicks::SendLatest, 200 * MINUTE, &[180, 240][..]),
        (MissedTicks::SendAll, 200 * MINUTE, &[60, 120, 180, 240]),
        (MissedTicks::Skip, 200 * MINUTE, &[240]),
        (MissedTicks::Skip, 180 * MINUTE + 30 * SECOND, &[180, 240]),
    ] {
        let mut fixture = Fixture::new(Schedule::cron("@hourly").missed_ticks(policy));
        fixture.harness.close().unwrap();
        fixture.harness.sim.skip(downtime);
        fixture.harness.restart();
        fixture.harness.advance(HOUR);
        assert_eq!(fixture.take_minutes(), expected, "{policy:?}");
    }
}

#[test]
fn a_short_stall_misses_no_tick() {
    let fixture = Fixture::new(Schedule::every(SECOND).missed_ticks(MissedTicks::Skip));
    fixture.harness.sim.skip(30 * SECOND);
    fixture.harness.run_until_idle();
    assert_eq!(fixture.ticks.count(), 30);
}

#[test]
fn a_backward_clock_jump_repeats_no_tick_even_if_the_schedule_is_changed() -> Result<()> {
    let fixture = Fixture::new(Schedule::cron("@hourly"));
    fixture.harness.advance(3 * HOUR + MINUTE);
    fixture.set_clock(Duration::ZERO);
    fixture.harness.advance(HOUR + MINUTE);
    let half_hourly = Schedule::cron("*/30 * * * *");
    fixture.harness.transact(|tx| tx.set_schedule(INBOX, make_envelope(NAME), &half_hourly))?;
    fixture.harness.advance(3 * HOUR);
    assert_eq!(fixture.take_minutes(), [60, 120, 180, 210, 240]);
    Ok(())
}

#[test]
fn ticks_continue_after_a_wrong_forward_jump_is_corrected() {
    for (policy, is_restarted) in [(MissedTicks::SendLatest, false), (MissedTicks::Skip, true)] {
        let mut fixture = Fixture::new(Schedule::cron("@hourly").missed_ticks(policy));
        fixture.harness.advance(HOUR + MINUTE);
        fixture.set_clock(5 * HOUR - MINUTE);
        fixture.harness.advance(2 * MINUTE);
        if is_restarted {
            fixture.harness.close().unwrap();
            fixture.harness.sim.clock().set(fixture.start + 90 * MINUTE);
            fixture.harness.restart();
        }
        fixture.set_clock(90 * MINUTE);
        fixture.harness.advance(5 * HOUR);
        let expected = if is_restarted {
            [60, 300, 120, 180, 240, 360]
        } else {
            [60, 240, 300, 120, 180, 360]
        };
        assert_eq!(fixture.take_minutes(), expected, "{policy:?}");
    }
}

#[test]
fn resuming_or_changing_keeps_the_ticks_before_a_corrected_forward_jump() -> Result<()> {
    let edits: [fn(&mut Transaction) -> Result<()>; 2] = [
        |tx| {
            tx.pause_schedule(&parse_id(NAME))?;
            tx.resume_schedule(&parse_id(NAME)).map(drop)
        },
        |tx| tx.set_schedule(INBOX, make_envelope(NAME), &Schedule::cron("0 * * * *")),
    ];
    for edit in edits {
        let fixture = Fixture::new(Schedule::cron("@hourly"));
        fixture.harness.advance(HOUR + MINUTE);
        fixture.set_clock(5 * HOUR + 2 * MINUTE);
        fixture.set_clock(90 * MINUTE);
        fixture.harness.transact(edit)?;
        fixture.harness.advance(5 * HOUR);
        assert_eq!(fixture.take_minutes(), [60, 300, 120, 180, 240, 360]);
    }
    Ok(())
}

#[test]
fn each_policy_decides_what_happens_to_an_overlapping_tick() -> Result<()> {
    for (overlap, pending, leasable) in
        [(Overlap::Queue, 3, 1), (Overlap::Skip, 1, 1), (Overlap::Allow, 3, 3)]
    {
        let harness = TestHarness::with_pull_inbox();
        let schedule = Schedule::every(MINUTE).overlap(overlap);
        harness.transact(|tx| tx.set_schedule(INBOX, make_envelope(NAME), &schedule))?;
        harness.advance(3 * MINUTE + SECOND);
        assert_eq!(harness.get_queue_stats(INBOX).pending, pending, "{overlap:?}");
        let leases = harness.puller(INBOX)?.receive_batch(9, Duration::ZERO)?;
        assert_eq!(
            (leases.len(), leases[0].id().as_str()),
            (leasable, "report/2030-01-01T00:01:00Z")
        );
        harness.transact(|tx| tx.handle_each(&leases, |_, _| Ok(())))?;
        harness.advance(MINUTE);
        assert_eq!(harness.drain_inbox().last().unwrap(), "report/2030-01-01T00:04:00Z");
    }
    Ok(())
}

#[test]
fn a_pause_is_durable_and_its_ticks_are_never_sent() -> Result<()> {
    let mut fixture = Fixture::new(Schedule::cron("@hourly").missed_ticks(MissedTicks::SendAll));
    let name = parse_id(NAME);
    assert!(fixture.harness.transact(|tx| tx.pause_schedule(&name))?);
    fixture.harness.crash();
    fixture.harness.advance(3 * HOUR + MINUTE);
    assert!(fixture.get_status().is_paused());
    assert!(fixture.harness.transact(|tx| tx.resume_schedule(&name))?);
    fixture.harness.advance(HOUR);
    assert!(fixture.harness.transact(|tx| tx.remove_schedule(&name))?);
    fixture.harness.advance(DAY);
    assert_eq!(fixture.take_minutes(), [240]);
    assert!(!fixture.harness.transact(|tx| {
        Ok(tx.pause_schedule(&name)? || tx.resume_schedule(&name)? || tx.remove_schedule(&name)?)
    })?);
    fixture.harness.assert_empty();
    Ok(())
}

#[test]
fn a_schedule_starts_at_its_start_and_is_removed_after_its_last_tick() {
    let start = parse_time("2030-01-01T02:00:00Z");
    let fixture = Fixture::new(Schedule::cron("0 0 0-3 1 1 * 2030").starting_at(start));
    fixture.harness.advance(DAY);
    assert_eq!(fixture.take_minutes(), [120, 180]);
    fixture.harness.assert_empty();

    let fixture = Fixture::new(Schedule::every(HOUR).starting_at(start - 350 * MINUTE));
    fixture.harness.advance(2 * HOUR);
    assert_eq!(fixture.take_minutes(), [10, 70]);
}

#[test]
fn a_tick_waits_for_a_destination_that_is_missing_and_shows_why() -> Result<()> {
    let (harness, transport) = (TestHarness::without_queues(), MockTransport::accepting());
    harness.add_destination(transport.make_destination())?;
    let envelope = make_envelope(NAME).with_subject("daily").with_header("tenant", "7");
    harness.transact(|tx| tx.set_schedule(DESTINATION, &envelope, &Schedule::cron("@daily")))?;
    harness.remove_destination(DESTINATION)?;
    harness.advance(DAY + 12 * HOUR);
    let status = harness.snapshot()?.schedules(None).next().unwrap()?;
    assert!(status.last_error.unwrap().contains(DESTINATION));

    harness.add_destination(transport.make_destination())?;
    harness.advance(HOUR);
    let [tick] = transport.attempted.take().try_into().unwrap();
    assert_eq!(
        (tick.id().as_str(), tick.subject()),
        ("report/2030-01-02T00:00:00Z", Some("daily"))
    );
    assert_eq!(Vec::from_iter(tick.headers()), [("tenant", &b"7"[..])]);
    Ok(())
}

#[test]
fn an_invalid_schedule_is_named_and_stages_nothing() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let (valid, envelope, now) = (Schedule::cron("@daily"), make_envelope(NAME), harness.now());
    let commit_count = harness.stats().commits;
    harness.transact(|tx| {
        for (schedule, expected) in [
            (Schedule::cron("61 * * * *"), "\"61 * * * *\""),
            (Schedule::cron(""), "cron expression \"\""),
            (Schedule::cron("é\n* * * *"), r#""é\n* * * *""#),
            (Schedule::cron("0 0 30 2 *"), "\"0 0 30 2 *\" has no tick"),
            (valid.clone().time_zone("Europe/Atlantis"), "\"Europe/Atlantis\""),
            (valid.clone().time_zone("../../etc/passwd"), "time zone"),
            (Schedule::every(Duration::ZERO), "0ns"),
            (Schedule::every(Duration::MAX), "has no tick"),
            (Schedule::every(DAY).time_zone("UTC"), "`time_zone`"),
        ] {
            let error = tx.set_schedule(INBOX, &envelope, &schedule).unwrap_err();
            assert!(
                matches!(&error, Error::InvalidSchedule(it) if it.contains(expected)),
                "{error}"
            );
        }
        for (receiver, envelope, expected) in [
            ("unknown", envelope.clone(), "unknown"),
            (INBOX, envelope.clone().with_deliver_at(now), "deliver_at"),
            (INBOX, envelope.clone().with_expires_at(now), "expires_at"),
            (INBOX, Envelope::new(parse_id(&"n".repeat(1000)), ""), "the id is"),
        ] {
            let error = tx.set_schedule(receiver, envelope, &valid).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
        Ok(())
    })?;
    assert_eq!((harness.stats().commits, harness.queues()?.len()), (commit_count, 1));
    assert!(harness.add_inbox(Inbox::new("onceward/schedules").pull()).is_err());
    Ok(())
}

#[test]
fn idle_schedules_run_no_work_and_are_listed_in_pages() -> Result<()> {
    let (mut harness, names) = (TestHarness::with_pull_inbox(), make_ids(1000));
    let schedule = Schedule::cron("0 9 2 * *").time_zone("Asia/Tokyo");
    harness.transact(|tx| {
        names.iter().try_for_each(|it| tx.set_schedule(INBOX, make_envelope(it), &schedule))
    })?;
    harness.restart();
    harness.advance(HOUR);
    let operation_count = harness.sim.disk().operations();
    harness.sim.skip(HOUR);
    assert_eq!((harness.sim.step(), harness.sim.disk().operations()), (false, operation_count));

    let (view, last_name) = (harness.snapshot()?, parse_id(&names[997]));
    let page = view.schedules(Some(&last_name)).map(|it| it.unwrap().envelope.id().to_string());
    assert_eq!(page.collect::<Vec<_>>(), names[998..]);
    harness.transact(|tx| tx.set_schedule(INBOX, make_envelope("m00001/child"), &schedule))?;
    assert_eq!(harness.transact(|tx| tx.remove_schedules_by_prefix(&parse_id("m00001")))?, 2);
    harness.advance(DAY);
    assert_eq!(harness.get_queue_stats(INBOX).pending, 999);
    Ok(())
}
