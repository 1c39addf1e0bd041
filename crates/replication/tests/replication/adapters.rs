//! In the low-latency mode, the other packages wait for replication before they let something leave.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use onceward::testing::Sim;
use onceward::{BoxError, Durability, Engine, Failure, MessageId};
use onceward_http::{Idempotency, KeyedRequest, Progress, Reply};
use onceward_workflow::{Context, Workflow, Workflows};
use tokio::time::timeout;

use crate::fixture::*;
use crate::hooked_store::Verdict;

#[test]
fn an_external_step_and_a_repeated_start_of_a_workflow_wait() -> Result<(), BoxError> {
    const CHARGE: Workflow<(), ()> = Workflow::new("charge");
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let (charge, has_charged) = make_flag();
    let workflows = Workflows::new().register(CHARGE, move |context: Context, ()| {
        let charge = charge.clone();
        let step = context.call_blocking("charge", move |_| {
            charge();
            Ok(())
        });
        async { Ok::<_, Failure>(step.await?) }
    });
    let replication = bucket.make_replication().low_latency(10 * SECOND);
    let engine = workflows.install(sim.builder("store").replication(replication)).open()?;
    sim.run_until_idle();
    bucket.set_verdict(Verdict::Fail);
    let id = MessageId::new("order-1")?;
    engine.transact_with(|tx| {
        tx.set_durability(Durability::Synced);
        CHARGE.start(tx, &id, &())
    })?;
    let duplicate = engine.submit(|tx| Ok(CHARGE.start(tx, &id, &()).is_ok()))?;
    sim.advance(2 * SECOND);
    assert!(!has_charged() && !duplicate.is_ready());
    bucket.set_verdict(Verdict::Apply);
    sim.advance(2 * SECOND);
    assert!(has_charged() && duplicate.wait()?);
    Ok(())
}

#[test]
fn each_reply_to_an_idempotency_key_waits() -> Result<(), BoxError> {
    const BRIEF_WAIT: Duration = Duration::from_millis(200);
    let (root, bucket) = (tempfile::tempdir()?, TestBucket::new());
    let replication = bucket.make_replication().timeout(HOUR).low_latency(HOUR);
    let engine = Engine::builder(root.path()).replication(replication).open()?;
    let keys = Idempotency::open(&engine)?.max_wait(HOUR);
    let (sender, started_ids) = std::sync::mpsc::channel();
    let post = async |key: &str, progress: fn(Reply) -> Progress| {
        let request =
            Request::post("/").header("idempotency-key", key).body(Body::empty()).unwrap();
        let request = KeyedRequest::from_request(request, &keys).await.unwrap();
        let work = |_: &mut onceward::Transaction, id: &MessageId| {
            sender.send(id.clone()).unwrap();
            Ok(progress(Reply::new(StatusCode::OK, "")))
        };
        let _reply = keys.run("client", &request, work).await.unwrap();
    };
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
        let mut finished_later = std::pin::pin!(post("later", Progress::Started));
        assert!(timeout(BRIEF_WAIT, &mut finished_later).await.is_err());
        engine.wait_replicated()?;
        bucket.set_verdict(Verdict::Fail);
        let id = started_ids.recv()?;
        engine.transact(|tx| Idempotency::finish(tx, &id, Reply::new(StatusCode::OK, "")))?;
        assert!(timeout(BRIEF_WAIT, &mut finished_later).await.is_err());
        // The first request and its duplicate.
        for _ in 0..2 {
            assert!(timeout(BRIEF_WAIT, post("now", Progress::Done)).await.is_err());
        }

        bucket.set_verdict(Verdict::Apply);
        finished_later.await;
        post("now", Progress::Done).await;
        Ok(())
    })
}
