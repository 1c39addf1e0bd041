use std::pin::Pin;
use std::sync::{Arc, OnceLock, mpsc};
use std::task::{Context, Wake, Waker};

use onceward::testing::Sim;
use onceward::{ByteTable, Engine, Result, Table};

use crate::TEST_TIMEOUT;

#[test]
fn a_closed_engine_drops_callbacks_that_hold_its_handle() -> Result<()> {
    let engine_cell = Arc::new(OnceLock::<Engine>::new());
    let [in_hook, in_source, in_error_callback] = [(); 3].map(|()| engine_cell.clone());
    let engine = Sim::new(1)
        .builder("store")
        .on_retired(move |_, _| Ok(in_hook.get().map_or(Ok(()), Engine::health)?))
        .source(move |_, _| Ok(in_source.get().and(None)))
        .on_error(move |_| _ = in_error_callback.get())
        .open()?;
    engine_cell.get_or_init(|| engine.clone());
    let weak = engine.downgrade();

    engine.close()?;
    drop((engine, engine_cell));
    assert!(weak.upgrade().is_none());
    Ok(())
}

/// A task whose executor has shut down, so that waking it drops it.
struct DetachedTask {
    _engine: Engine,
}

impl Wake for DetachedTask {
    fn wake(self: Arc<Self>) {
        drop(self);
    }
}

#[test]
fn a_waker_can_drop_the_last_handle_during_a_checkpoint() -> Result<()> {
    const BLOBS: ByteTable = Table::new("blobs");
    let sim = Sim::new(1);
    let engine = sim.builder("store").checkpoint_bytes(16 << 10).open()?;
    let mut ticket = engine.submit(|tx| tx.put(BLOBS, b"large", &[7; 16 << 10]))?;
    let waker = Waker::from(Arc::new(DetachedTask { _engine: engine }));
    assert!(Pin::new(&mut ticket).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);

    // A checkpoint is due, and is the first waiter for the ticket's commit group.
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        sim.run_until_idle();
        while sim.builder("store").open().is_err() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        sender.send(())
    });
    receiver.recv_timeout(TEST_TIMEOUT).expect("the store's lock was not released");
    ticket.wait()
}
