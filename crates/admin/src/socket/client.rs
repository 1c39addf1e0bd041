//! The client side of the control socket.

use std::io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound, TimedOut, WouldBlock};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use super::SOCKET_FILE_NAME;
use super::address::with_short_path;
use crate::error::{ErrorKind, Result};
use crate::request::{Operation, Request};

/// A connection to a running service.
pub struct Client {
    stream: BufReader<UnixStream>,
    timeout: Duration,
}

impl Client {
    /// Returns `None` if the socket in `dir` is missing or stale.
    pub fn connect(dir: &Path, timeout: Duration) -> Result<Option<Self>> {
        match with_short_path(dir, SOCKET_FILE_NAME, |path| UnixStream::connect(path)) {
            Ok(stream) => Ok(Some(Self { stream: BufReader::new(stream), timeout })),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | ConnectionRefused) => {
                Ok(None)
            }
            Err(error) => {
                let path = dir.join(SOCKET_FILE_NAME);
                Err(ErrorKind::Unavailable
                    .with_message(format!("cannot connect to {path:?}: {error}")))
            }
        }
    }

    pub fn call<O: Operation>(&mut self, operation: O) -> Result<O::Reply> {
        let request = operation.into();
        // A backup's duration grows with the size of the store.
        let timeout = (!matches!(request, Request::Backup(_))).then_some(self.timeout);
        let mut line = serde_json::to_vec(&request)
            .map_err(ErrorKind::Invalid.with_context("cannot encode the request"))?;
        line.push(b'\n');
        self.write_request(&line, timeout)
            .map_err(ErrorKind::Unavailable.with_context("cannot reach the service"))?;

        let (kind, no_reply_message) = match request {
            Request::ChangeSchedule(_)
            | Request::SetRow(_)
            | Request::ResetBreaker(_)
            | Request::Change(_)
            | Request::SetPaused(_)
            | Request::Send(_)
            | Request::Backup(_) => {
                (ErrorKind::OutcomeUnknown, "the service may have done it, but did not answer")
            }
            _ => (ErrorKind::Unavailable, "the service did not answer"),
        };
        let reply = self.read_reply().map_err(kind.with_context(no_reply_message))?;
        serde_json::from_slice::<Result<O::Reply>>(&reply).map_err(
            ErrorKind::Failed
                .with_context("cannot decode the reply; the service may be of another release"),
        )?
    }

    fn write_request(&mut self, line: &[u8], timeout: Option<Duration>) -> io::Result<()> {
        let stream = self.stream.get_mut();
        stream.set_read_timeout(timeout)?;
        stream.set_write_timeout(timeout)?;
        stream.write_all(line)
    }

    fn read_reply(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        match self.stream.read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => Ok(line),
            Ok(_) => Err(io::Error::other("the service closed the connection")),
            Err(error) if error.kind() == WouldBlock => Err(TimedOut.into()),
            Err(error) => Err(error),
        }
    }
}
