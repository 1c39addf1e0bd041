//! The relay transaction with 1,024 in flight, while an overview is open and while none is.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use onceward::{BoxError, ByteTable, Destination, Engine, Envelope, MessageId, Transaction};

use crate::{serve_dashboard, time_page};

const IN_FLIGHT_COUNT: usize = 1024;
const VALUE_COUNT: u64 = 100_000;
const BACKLOG_COUNT: u64 = 10_000;
/// Much shorter than the 2 s between a browser's polls, so that one poll stands out from the noise.
const WINDOW: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const PAIR_COUNT: usize = 400;
const VALUES: ByteTable = ByteTable::new("values");

fn stage_relay(tx: &mut Transaction, number: u64) -> onceward::Result<()> {
    let random = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (key, make_send_id) =
        ((random % VALUE_COUNT).to_be_bytes(), |it: u64| MessageId::new(it.to_string()));
    tx.accept("in", &MessageId::new(format!("{random:032x}"))?, tx.now())?;
    let mut value = tx.get(VALUES, &key)?.unwrap_or_else(|| vec![0; 100]);
    value[0] = value[0].wrapping_add(1);
    tx.put(VALUES, &key, &value)?;
    tx.send("out", Envelope::new(make_send_id(number + BACKLOG_COUNT)?, vec![0; 200]))?;
    tx.withdraw("out", &make_send_id(number)?).map(drop)
}

fn run_relay(engine: &Engine, is_done: &AtomicBool) -> onceward::Result<()> {
    let mut tickets = VecDeque::new();
    for number in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
        tickets.push_back(engine.submit(|tx| stage_relay(tx, number))?);
        if tickets.len() == IN_FLIGHT_COUNT {
            tickets.pop_front().map(onceward::Ticket::wait).transpose()?;
        }
    }
    Ok(())
}

pub fn measure_overhead() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let engine = Engine::builder(dir.path()).destination_with(Destination::new("out")).open()?;
    let (address, is_done, mut page_times) =
        (serve_dashboard(&engine), AtomicBool::new(false), Vec::new());
    let mut measure_rate = |has_poll: bool| {
        let (start, start_count) = (Instant::now(), engine.stats().commits);
        page_times.extend(has_poll.then(|| time_page(address, "overview")));
        std::thread::sleep(WINDOW.saturating_sub(start.elapsed()));
        (engine.stats().commits - start_count) as f64 / start.elapsed().as_secs_f64()
    };
    let pairs = std::thread::scope(|scope| {
        let relay = scope.spawn(|| run_relay(&engine, &is_done));
        std::thread::sleep(POLL_INTERVAL);
        // Each pair is the rate with a poll, and without. Their order alternates.
        let pairs = Vec::from_iter((0..PAIR_COUNT).map(|index| {
            let mut rates = [index % 2 == 0, index % 2 == 1].map(&mut measure_rate);
            rates.rotate_left(index % 2);
            rates
        }));
        is_done.store(true, Ordering::Relaxed);
        relay.join().expect("the relay does not panic").map(|()| pairs)
    })?;

    let get_mean =
        |get: &dyn Fn(&[f64; 2]) -> f64| pairs.iter().map(get).sum::<f64>() / PAIR_COUNT as f64;
    let (with_poll, without_poll) = (get_mean(&|it| it[0]), get_mean(&|it| it[1]));
    let loss = without_poll - with_poll;
    let standard_error =
        (get_mean(&|it| (it[1] - it[0] - loss).powi(2)) / PAIR_COUNT as f64).sqrt();
    page_times.sort();
    println!("{with_poll:.0} commits/s with a poll every {WINDOW:?}, {without_poll:.0} with none");
    for (interval, scale) in
        [(WINDOW, 1.0), (POLL_INTERVAL, WINDOW.div_duration_f64(POLL_INTERVAL))]
    {
        let [loss, margin] =
            [loss, 2.0 * standard_error].map(|it| 100.0 * scale * it / without_poll);
        println!("cost of a poll every {interval:?}: {loss:.2}% ± {margin:.2}%");
    }
    println!(
        "overview: median {:.1?}, slowest {:.1?}",
        page_times[PAIR_COUNT / 2],
        page_times[PAIR_COUNT - 1]
    );
    Ok(engine.close()?)
}
