//! Engine-to-engine throughput over loopback HTTP, compared with the in-process link.
//!
//! Each message is durably staged, sent, accepted and retired, with both stores in the temporary
//! directory. The receiver is a no-op sink, so that the transport dominates the measurement. The
//! two transports alternate, so that machine noise affects both equally.
//!
//! `cargo bench -p onceward-http` takes about 20 seconds.

use std::time::{Duration, Instant};

use onceward::{BoxError, Bytes, Engine, Envelope, Inbox, MessageId, SinkAnswer, Transport};
use onceward_http::{Access, Client, Peer, PeerRouter, Secret, Server};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

const ROUND_COUNT: usize = 3;
const PAYLOAD: Bytes = Bytes::from_static(&[7; 256]);
const SENDS_PER_COMMIT: u64 = 64;
/// Large enough that the transport never waits for the producer.
const MAX_BACKLOG: u64 = 8_192;

fn main() -> Result<(), BoxError> {
    // `cargo test` runs this without `--bench`, as a smoke test.
    let is_timed = std::env::args().any(|argument| argument == "--bench");
    let duration = Duration::from_millis(if is_timed { 3_000 } else { 100 });

    let mut ratios = Vec::new();
    println!("messages of {} bytes, per second", PAYLOAD.len());
    println!("{:>12} {:>14} {:>6}", "link", "loopback HTTP", "ratio");
    for _ in 0..ROUND_COUNT {
        let link = measure_throughput(duration, |receiver| Ok(receiver.link("in")))?;
        let runtime = Runtime::new()?;
        let http =
            measure_throughput(duration, |receiver| runtime.block_on(connect_over_http(receiver)))?;
        println!("{link:>12.0} {http:>14.0} {:>6.2}", http / link);
        ratios.push(http / link);
    }
    ratios.sort_by(f64::total_cmp);
    println!("median ratio: {:.2}", ratios[ROUND_COUNT / 2]);
    Ok(())
}

async fn connect_over_http(receiver: &Engine) -> Result<Peer, BoxError> {
    let token = Secret::new("token")?;
    let router = PeerRouter::new(receiver, Access::bearer(token.clone()), ["in"]).build();
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(Server::new(router).serve(listener));
    Ok(Peer::new(&Client::new()?, &url, "in")?.bearer(&token)?)
}

/// Returns the messages per second between two new engines, sending for `duration` and then waiting
/// until the last send retires.
fn measure_throughput<T: Transport>(
    duration: Duration,
    connect: impl FnOnce(&Engine) -> Result<T, BoxError>,
) -> Result<f64, BoxError> {
    let dir = tempfile::tempdir()?;
    let inbox = Inbox::new("in").sink_match(|_| true, |_, _| Ok(SinkAnswer::Accepted));
    let receiver = Engine::builder(dir.path().join("receiver")).inbox(inbox).open()?;
    let sender = Engine::builder(dir.path().join("sender"))
        .destination("out", connect(&receiver)?)
        .open()?;

    let (started, mut sent_count) = (Instant::now(), 0);
    while started.elapsed() < duration {
        if sender.stats().outbox_pending >= MAX_BACKLOG {
            std::thread::sleep(Duration::from_millis(1));
            continue;
        }
        drop(sender.submit(|tx| {
            (sent_count..sent_count + SENDS_PER_COMMIT).try_for_each(|number| {
                tx.send("out", Envelope::new(MessageId::new(format!("m{number:012}"))?, PAYLOAD))
            })
        })?);
        sent_count += SENDS_PER_COMMIT;
    }
    sender.wait_idle(Duration::from_secs(120))?;
    let elapsed = started.elapsed();

    let stats = sender.stats();
    if stats.outbox_pending + stats.dead > 0 {
        return Err(format!("some sends were not delivered: {stats:?}").into());
    }
    sender.close()?;
    receiver.close()?;
    Ok(sent_count as f64 / elapsed.as_secs_f64())
}
