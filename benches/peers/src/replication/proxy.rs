//! A TCP proxy that delays each HTTP request, and records the writes that pass through it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BUFFER_BYTES: usize = 256 << 10;

/// A `PUT` that the server has answered.
#[derive(Clone)]
pub struct Put {
    pub request_line: String,
    pub started_at: Instant,
    pub finished_at: Instant,
}

/// Its threads run until the process exits.
pub struct Proxy {
    pub address: SocketAddr,
    puts: Mutex<Vec<Put>>,
    is_cut: AtomicBool,
}

/// The request line and the start of the request that a connection has in progress.
type CurrentRequest = Mutex<Option<(String, Instant)>>;

impl Proxy {
    pub fn start(server: SocketAddr, delay: Duration) -> io::Result<Arc<Self>> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let proxy = Arc::new(Self {
            address: listener.local_addr()?,
            puts: Mutex::default(),
            is_cut: false.into(),
        });
        let shared = proxy.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let proxy = shared.clone();
                thread::spawn(move || proxy.serve(&client, &TcpStream::connect(server)?, delay));
            }
        });
        Ok(proxy)
    }

    /// Closes each connection at its next request, as the loss of the client's machine would.
    pub fn cut(&self) {
        self.is_cut.store(true, Ordering::SeqCst);
    }

    /// Returns the answered writes whose request line contains `text`, oldest first.
    pub fn list_puts(&self, text: &str) -> Vec<Put> {
        self.puts.lock().iter().filter(|put| put.request_line.contains(text)).cloned().collect()
    }

    fn serve(&self, client: &TcpStream, server: &TcpStream, delay: Duration) -> io::Result<()> {
        let current = CurrentRequest::default();
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        thread::scope(|scope| {
            scope.spawn(|| {
                forward(server, client, |bytes| {
                    if !bytes.starts_with(b"HTTP/1.1 100")
                        && let Some((request_line, started_at)) = current.lock().take()
                        && request_line.starts_with("PUT ")
                    {
                        self.puts.lock().push(Put {
                            request_line,
                            started_at,
                            finished_at: Instant::now(),
                        });
                    }
                    true
                });
            });
            forward(client, server, |bytes| {
                if current.lock().is_some() {
                    return true;
                }
                let line = bytes.split(|&byte| byte == b'\r').next().unwrap_or_default();
                *current.lock() = Some((String::from_utf8_lossy(line).into(), Instant::now()));
                thread::sleep(delay);
                !self.is_cut.load(Ordering::SeqCst)
            });
        });
        Ok(())
    }
}

/// Copies bytes until a side closes or `inspect` returns `false`, and then closes both.
fn forward(mut from: &TcpStream, mut to: &TcpStream, inspect: impl Fn(&[u8]) -> bool) {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(length @ 1..) = from.read(&mut buffer)
        && inspect(&buffer[..length])
        && to.write_all(&buffer[..length]).is_ok()
    {}
    for stream in [from, to] {
        let _ = stream.shutdown(Shutdown::Both);
    }
}
