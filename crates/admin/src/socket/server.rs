//! The server side of the control socket: a thread that accepts, and one for each connection.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use onceward::{Engine, WeakEngine, limits};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, unlinkat};

use super::SOCKET_FILE_NAME;
use super::address::{create_private_dir, with_short_path};
use crate::error::{Error, ErrorKind};
use crate::request::{Request, Session};

/// Fits a full batch that ends with the largest payload, in hexadecimal.
const MAX_REQUEST_BYTES: u64 = 4 * limits::VALUE as u64;
/// The delay after a transient `accept` error, such as `EMFILE`.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Serves the engine until it begins to close.
pub(super) fn start(engine: &Engine) -> io::Result<()> {
    let dir = std::path::absolute(engine.dir())?;
    // The path may later name another directory, with another service in it.
    let directory = Arc::new(File::open(&dir)?);
    let (stop_sender, stop_receiver) = UnixStream::pair()?;
    let (listener, weak) = (bind_listener(&dir)?, engine.downgrade());
    let shared = directory.clone();
    let acceptor =
        spawn_thread(move || run_accept_loop(&listener, &stop_receiver, &weak, &shared))?;
    // This runs while the store is still locked, so the file cannot be the next owner's.
    engine.on_close(move || {
        let _ = unlinkat(&*directory, SOCKET_FILE_NAME, AtFlags::empty());
        let _ = stop_sender.shutdown(Shutdown::Both);
        let _ = acceptor.join();
    });
    Ok(())
}

/// A new socket's mode depends on the umask, so it is bound in a private directory and renamed once its mode is 0600. The rename replaces a stale socket.
fn bind_listener(dir: &Path) -> io::Result<UnixListener> {
    let staging = create_private_dir(dir)?;
    let listener =
        with_short_path(staging.path(), SOCKET_FILE_NAME, |path| UnixListener::bind(path))?;
    listener.set_nonblocking(true)?;
    let staged = staging.path().join(SOCKET_FILE_NAME);
    fs::set_permissions(&staged, Permissions::from_mode(0o600))?;
    fs::rename(staged, dir.join(SOCKET_FILE_NAME))?;
    Ok(listener)
}

fn spawn_thread(body: impl FnOnce() + Send + 'static) -> io::Result<thread::JoinHandle<()>> {
    thread::Builder::new().name("onceward-control".to_owned()).spawn(body)
}

/// This thread holds no strong engine handle, so it never closes the engine and can be joined.
fn run_accept_loop(
    listener: &UnixListener,
    stop_receiver: &UnixStream,
    engine: &WeakEngine,
    directory: &Arc<File>,
) {
    let mut connections: Vec<Weak<UnixStream>> = Vec::new();
    loop {
        let mut events =
            [PollFd::new(stop_receiver, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        let polled = poll(&mut events, None).map_err(io::Error::from);
        if !events[0].revents().is_empty() {
            break;
        }
        connections.retain(|connection| connection.strong_count() > 0);
        match polled.and_then(|_| {
            accept_connection(listener, engine.clone(), Session::new(directory.clone()))
        }) {
            Ok(connection) => connections.push(connection),
            Err(error) => {
                tracing::debug!(%error, "a control connection was not accepted");
                thread::sleep(ACCEPT_BACKOFF);
            }
        }
    }
    // A request that is running can still send its reply.
    for connection in connections.iter().filter_map(Weak::upgrade) {
        let _ = connection.shutdown(Shutdown::Read);
    }
}

fn accept_connection(
    listener: &UnixListener,
    engine: WeakEngine,
    session: Session,
) -> io::Result<Weak<UnixStream>> {
    let stream = Arc::new(listener.accept()?.0);
    // On the BSDs it inherits the listener's mode.
    stream.set_nonblocking(false)?;
    let connection = Arc::downgrade(&stream);
    spawn_thread(move || {
        if let Err(error) = serve_connection(&stream, &engine, session) {
            tracing::debug!(%error, "a control connection failed");
        }
    })?;
    Ok(connection)
}

fn serve_connection(
    mut stream: &UnixStream,
    engine: &WeakEngine,
    mut session: Session,
) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        reader.by_ref().take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Ok(());
        }
        let mut reply = handle_request(&line, engine, &mut session)?;
        reply.push(b'\n');
        stream.write_all(&reply)?;
    }
}

/// Releases the engine before the reply is written, because a client can block that write forever.
fn handle_request(
    line: &[u8],
    engine: &WeakEngine,
    session: &mut Session,
) -> serde_json::Result<Vec<u8>> {
    let error = match (serde_json::from_slice::<Request>(line), engine.upgrade()) {
        (Ok(request), Some(engine)) => return request.execute(&engine, session),
        (Ok(_), None) => Error::from(onceward::Error::Closed),
        (Err(cause), _) => ErrorKind::Failed
            .with_context("the service does not understand this request, and may be older")(
            cause
        ),
    };
    serde_json::to_vec(&Err::<(), _>(error))
}
