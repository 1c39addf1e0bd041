//! `Idempotency-Key` on the application's own endpoints.

use std::assert_matches;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::routing::post;
use onceward::testing::Sim;
use onceward::{Engine, MessageId, Table};
use onceward_http::{Error, Idempotency, KeyedRequest, Progress, Refusal, Reply};

use crate::support::*;

/// The id of each committed run, by index.
const RUNS: Table<u64, MessageId> = Table::new("runs");

/// Records a run. The request body selects whether it fails, stays in progress or completes.
async fn handle_request(
    State(keys): State<Idempotency>,
    Path(client): Path<String>,
    request: KeyedRequest,
) -> Result<Reply, Refusal> {
    keys.run(&client, &request, |tx, id| {
        let run_index = tx.range(RUNS, ..)?.count() as u64;
        tx.put(RUNS, &run_index, id)?;
        match &request.body()[..] {
            b"fail" => Err(Refusal::malformed("requested failure")),
            b"later" => Ok(Progress::Started(Reply::new(StatusCode::ACCEPTED, "wait"))),
            _ => {
                let reply = Reply::new(StatusCode::CREATED, format!("run {run_index}"));
                Ok(Progress::Done(reply.with_header(LOCATION, run_index.into())))
            }
        }
    })
    .await
}

fn serve_endpoint(engine: &Engine, max_wait: Duration) -> TestServer {
    let router = Router::new().route("/{client}", post(handle_request));
    let keys = Idempotency::open(engine).unwrap().max_wait(max_wait);
    let router = router.with_state(keys.documented_at("https://shop.example/api#keys").unwrap());
    TestServer::serve(router.clone().nest("/nested", router))
}

fn post_with_key(server: TestServer, path: &str, body: &str) -> TestResponse {
    server.post(path, &[("idempotency-key", "k")], body)
}

fn list_runs(engine: &Engine) -> Vec<MessageId> {
    engine.snapshot().unwrap().range(RUNS, ..).unwrap().map(|row| row.unwrap().1).collect()
}

fn finish_request(engine: &Engine, id: &MessageId, body: &'static str) -> bool {
    engine.transact(|tx| Idempotency::finish(tx, id, Reply::new(StatusCode::OK, body))).unwrap()
}

#[test]
fn a_duplicate_gets_the_stored_reply_even_after_a_restart() {
    let store = TestEngine::open(|builder| builder);
    let first = post_with_key(serve_endpoint(&store.engine, TEST_TIMEOUT), "/ada", "pen");
    let store = store.reopen();
    let duplicate = serve_endpoint(&store.engine, TEST_TIMEOUT).post(
        "/ada",
        &[("idempotency-key", "\"k\"")],
        "pen",
    );

    for (response, replayed) in [(first, None), (duplicate, Some("true"))] {
        assert_eq!(
            (response.status, &*response.body, response.header("location")),
            (201, "run 0", Some("0"))
        );
        assert_eq!(response.header("idempotent-replayed"), replayed);
    }
    assert_eq!(list_runs(&store.engine).len(), 1);
}

#[test]
fn a_key_is_scoped_to_one_request_of_one_client() {
    let store = TestEngine::open(|builder| builder);
    let server = serve_endpoint(&store.engine, TEST_TIMEOUT);
    assert_eq!(post_with_key(server, "/ada", "pen").body, "run 0");
    for (path, body) in [("/ada", "ink"), ("/ada?gift", "pen"), ("/nested/ada", "pen")] {
        assert_eq!(post_with_key(server, path, body).status, 422, "{path} {body}");
    }
    assert_eq!(post_with_key(server, "/bob", "pen").body, "run 1");
    assert_eq!(server.post("/ad", &[("idempotency-key", "ak")], "pen").body, "run 2");
}

#[test]
fn concurrent_duplicates_run_once() {
    let store = TestEngine::open(|builder| builder);
    let server = serve_endpoint(&store.engine, TEST_TIMEOUT);
    let callers: Vec<_> =
        (0..16).map(|_| std::thread::spawn(move || post_with_key(server, "/ada", "pen"))).collect();
    let responses: Vec<_> = callers.into_iter().map(|caller| caller.join().unwrap()).collect();

    assert!(responses.iter().all(|response| response.body == "run 0"));
    assert_eq!(
        responses
            .iter()
            .filter(|response| response.header("idempotent-replayed").is_none())
            .count(),
        1
    );
    assert_eq!(list_runs(&store.engine).len(), 1);
}

#[test]
fn a_rejected_request_stores_nothing_and_leaves_its_key_unused() {
    let store = TestEngine::open(|builder| builder);
    let server = serve_endpoint(&store.engine, TEST_TIMEOUT);
    assert_eq!(server.post("/ada", &[], "pen").status, 400);
    assert_eq!(server.post("/ada", &[("idempotency-key", "k"); 2], "pen").status, 400);
    assert_eq!(post_with_key(server, "/ada", "fail").status, 400);
    assert_eq!(store.engine.stats().pending(), 0);
    assert_eq!(post_with_key(server, "/ada", "pen").body, "run 0");
}

#[test]
fn each_key_error_links_to_the_documentation() {
    let store = TestEngine::open(|builder| builder);
    let server = serve_endpoint(&store.engine, Duration::ZERO);
    assert_eq!(post_with_key(server, "/ada", "later").header("link"), None);
    let link = r#"<https://shop.example/api#keys>; rel="describedby""#;
    for (status, response) in [
        (400, server.post("/ada", &[], "later")),
        (409, post_with_key(server, "/ada", "later")),
        (422, post_with_key(server, "/ada", "other")),
    ] {
        assert_eq!((response.status, response.header("link")), (status, Some(link)));
    }
}

#[test]
fn the_documentation_link_must_be_a_valid_url() {
    let store = TestEngine::open(|builder| builder);
    let keys = Idempotency::open(&store.engine).unwrap();
    for url in ["keys", "https://shop.example/#a>b", "https://shop.example/#a\r\nb"] {
        assert_matches!(keys.clone().documented_at(url), Err(Error::InvalidUrl(_)), "{url:?}");
    }
}

#[test]
fn a_key_in_progress_is_409_across_a_restart_until_it_is_finished() {
    let store = TestEngine::open(|builder| builder);
    assert_eq!(
        post_with_key(serve_endpoint(&store.engine, Duration::ZERO), "/ada", "later").status,
        202
    );
    let store = store.reopen();
    let server = serve_endpoint(&store.engine, Duration::ZERO);
    let conflict = post_with_key(server, "/ada", "later");
    assert_eq!((conflict.status, conflict.header("retry-after")), (409, Some("1")));
    assert_eq!(post_with_key(server, "/ada", "other").status, 422);

    let send = list_runs(&store.engine)[0].child("charge").unwrap();
    assert!(!finish_request(&store.engine, &make_id("some-other/send"), "wrong"));
    assert!(finish_request(&store.engine, &send, "done"));
    assert!(!finish_request(&store.engine, &send, "again"));
    assert_eq!(post_with_key(server, "/ada", "later").body, "done");
}

#[test]
fn the_first_request_and_its_duplicates_wait_for_the_reply() {
    let store = TestEngine::open(|builder| builder);
    let server = serve_endpoint(&store.engine, TEST_TIMEOUT);
    let callers =
        [(); 3].map(|()| std::thread::spawn(move || post_with_key(server, "/ada", "later")));
    assert!(finish_request(&store.engine, &wait_until(|| list_runs(&store.engine).pop()), "done"));
    assert_eq!(callers.map(|caller| caller.join().unwrap().body), ["done"; 3]);
}

#[test]
fn a_key_expires_after_the_window_and_its_next_use_runs_again() {
    let sim = Sim::new(1);
    let engine = sim.threaded_builder("shop").open().unwrap();
    let (server, second) = (serve_endpoint(&engine, Duration::ZERO), Duration::from_secs(1));
    assert_eq!(post_with_key(server, "/ada", "later").status, 202);

    sim.clock().advance(engine.window() - second);
    engine.wait_idle(TEST_TIMEOUT).unwrap();
    assert_eq!(post_with_key(server, "/ada", "later").status, 409);
    sim.clock().advance(second);
    wait_until(|| (engine.snapshot().unwrap().tables().unwrap() == ["runs"]).then_some(()));

    assert_eq!(post_with_key(server, "/ada", "later").status, 202);
    let [old, new] = &list_runs(&engine)[..] else { panic!() };
    assert!(!finish_request(&engine, old, "stale") && finish_request(&engine, new, "done"));
}
