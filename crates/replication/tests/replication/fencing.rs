//! An old primary after another has taken over.

use onceward::testing::Sim;
use onceward::{Error, Result};

use crate::fixture::*;
use crate::hooked_store::Verdict;

#[test]
fn a_primary_that_wakes_after_cleanup_gets_no_acknowledgement() -> Result<()> {
    let (old_sim, sim, bucket) = (Sim::new(0), Sim::new(1), TestBucket::new());
    let old_primary = bucket.open(&old_sim)?;
    put_values(&old_primary, 0..3)?;
    let replication = bucket.make_replication().retention(SECOND).snapshot_interval(SECOND);
    let primary = sim.builder("store").replication(replication).open()?;
    put_value(&primary, 3)?;
    sim.advance(10 * SECOND);
    assert_eq!(bucket.list_keys("log/0000000000000001").len(), 1, "only the seal remains");

    old_sim.skip(HOUR);
    assert!(matches!(put_value(&old_primary, 9), Err(Error::OutcomeUnknown(_))));
    assert!(matches!(old_primary.health(), Err(Error::Fenced { epoch: 1 })));
    assert!(matches!(put_value(&old_primary, 9), Err(Error::NotCommitted(_))));
    assert!(matches!(old_primary.close(), Err(Error::Fenced { epoch: 1 })));
    primary.close()?;
    assert_eq!(list_values(&bucket.open(&old_sim)?)?, [0, 1, 2, 3]);
    Ok(())
}

#[test]
fn an_idle_primary_notices_that_it_is_fenced() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let old_primary = bucket.open(&sim)?;
    let _primary = bucket.open(&Sim::new(1))?;
    sim.advance(5 * SECOND);
    assert!(matches!(old_primary.health(), Err(Error::Fenced { epoch: 1 })));
    Ok(())
}

#[test]
fn a_primary_whose_lease_has_ended_releases_no_replicated_send() -> Result<()> {
    for is_suspended in [false, true] {
        let (sim, bucket, receiver) = (Sim::new(0), TestBucket::new(), Receiver::default());
        let engine = bucket.make_builder(&sim).destination("mail", receiver.clone()).open()?;
        engine.transact(|tx| tx.send("mail", make_envelope("welcome")))?;
        bucket.set_verdict(Verdict::Fail);
        // A suspension moves only the wall clock.
        if is_suspended {
            sim.clock().set(sim.clock().now() + 11 * SECOND);
        } else {
            sim.skip(11 * SECOND);
        }
        sim.advance(SECOND);
        assert_eq!(receiver.count_attempts(), 0);

        bucket.set_verdict(Verdict::Apply);
        sim.advance(5 * SECOND);
        assert_eq!(receiver.count_attempts(), 1);
    }
    Ok(())
}

#[test]
fn a_server_that_ignores_conditions_is_refused() {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    bucket.set_verdict(Verdict::IgnoreCondition);
    for _ in 0..2 {
        let error = expect_error(bucket.open(&sim));
        assert!(matches!(error, onceward_replication::Error::ConditionalWritesIgnored(_)));
    }
    assert_eq!(bucket.list_keys(""), ["probe"]);
}

#[test]
fn a_write_that_was_applied_but_reported_as_failed_does_not_fence_its_writer() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let engine = bucket.open(&sim)?;
    bucket.set_verdict(Verdict::ApplyThenFail);
    let ticket = engine.submit(|tx| tx.put(VALUES, &1, &1))?;
    sim.run_until_idle();
    assert!(!ticket.is_ready());
    bucket.set_verdict(Verdict::Apply);
    ticket.wait()?;
    put_value(&engine, 2)?;
    engine.close()?;
    assert_eq!(bucket.read_values(&sim)?, [1, 2]);
    Ok(())
}
