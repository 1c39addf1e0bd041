//! Async handlers under tokio: tasks lease messages, await slow work, and commit the result
//! together with the message's completion.
//!
//! The runtime has one thread, and no call here blocks it during a sync. A task can be cancelled at
//! any await point: its message is then either completed with its result or retried.

use std::time::Duration;

use onceward::{
    Backoff, BoxError, Engine, Error, Filter, Inbox, Lease, MessageId, MessageType, Raw, Reject,
    Result, Table,
};
use tokio::task::{JoinSet, spawn_blocking};

const FETCH: MessageType<str, Raw> = MessageType::new("fetch");
/// Keyed by page.
const TITLES: Table<str, str, Raw> = Table::new("titles");

const WORKER_COUNT: usize = 4;

enum Response {
    Title(String),
    NotFound,
    Unavailable,
}

/// Simulates a call to another service. `gone` is not found, and `news` succeeds only on a retry.
async fn fetch_title(page: &str, attempt: u32) -> Response {
    tokio::time::sleep(Duration::from_millis(20)).await;
    match (page, attempt) {
        ("gone", _) => Response::NotFound,
        ("news", 1) => Response::Unavailable,
        _ => Response::Title(format!("{} (attempt {attempt})", page.to_uppercase())),
    }
}

async fn handle_lease(engine: &Engine, lease: Lease) -> Result<()> {
    let page = FETCH.decode(&lease)?;
    let response = tokio::select! {
        response = fetch_title(&page, lease.attempt()) => response,
        // The lease has expired, or the engine is closing.
        () = lease.cancellation().cancelled() => return Ok(()),
    };
    let settled = engine.transact_async(|tx| match &response {
        Response::Title(title) => {
            tx.put(TITLES, &page, title)?;
            tx.complete(&lease)
        }
        Response::NotFound => tx.reject(&lease, Reject::new("no such page").with_code(404)),
        Response::Unavailable => tx.abandon(&lease, "the site is unavailable"),
    });
    settled.await
}

/// Handles messages until the engine closes.
async fn run_worker(engine: Engine) -> Result<()> {
    let puller = engine.puller("fetches")?;
    loop {
        let lease = match puller.receive_async().await {
            Err(Error::Closed) => return Ok(()),
            lease => lease?,
        };
        // On an error the lease is dropped unsettled, so its message is retried after a backoff.
        if let Err(error) = handle_lease(&engine, lease).await {
            eprintln!("a fetch failed: {error}");
        }
    }
}

fn print_results(engine: &Engine) -> Result<()> {
    let view = engine.snapshot()?;
    for row in view.range(TITLES, ..)? {
        let (page, title) = row?;
        println!("{page}: {title}");
    }
    for dead_letter in view.dead_letters(Filter::all()) {
        let dead_letter = dead_letter?;
        println!("{}: {}", dead_letter.message.id(), dead_letter.reason);
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));
    let builder = Engine::builder(dir.path()).inbox(Inbox::new("fetches").pull().backoff(backoff));
    // `open`, `wait_idle` and `close` block, so they run on tokio's blocking pool.
    let engine = spawn_blocking(|| builder.open()).await??;
    let workers: JoinSet<_> = (0..WORKER_COUNT).map(|_| run_worker(engine.clone())).collect();

    for page in ["home", "news", "gone", "about", "home"] {
        let message = FETCH.envelope(MessageId::new(page)?, page)?.sent_at(engine.now());
        println!("{page} {}", engine.deliver_async("fetches", message).await?);
    }

    let shut_down = move || {
        engine.wait_idle(Duration::MAX)?;
        print_results(&engine)?;
        engine.close()
    };
    spawn_blocking(shut_down).await??;
    Ok(workers.join_all().await.into_iter().collect::<Result<()>>()?)
}
