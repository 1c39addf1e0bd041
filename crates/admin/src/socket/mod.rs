//! The control socket: a line of JSON for each request, and one for its reply.

mod address;
#[cfg(feature = "client")]
mod client;
mod server;

use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::sync::Arc;

#[cfg(feature = "client")]
pub use client::Client;
use onceward::{Builder, Error};

/// The socket's name in the store's directory.
const SOCKET_FILE_NAME: &str = "control.sock";

/// Lets the `onceward` command work on a store while its service runs.
pub trait ControlSocket: sealed::Sealed {
    /// Listens on `control.sock` in the store's directory, from opening until closing.
    ///
    /// Only the user who runs the service, and root, can connect. They can read and change all that
    /// is in the store. A connection does not keep the engine open, though a request holds a handle
    /// for as long as it runs.
    ///
    /// If the socket cannot be created, opening fails. On a full disk the error is only logged, so that the service can start and drain its backlog.
    fn control_socket(self) -> Self;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for onceward::Builder {}
}

impl ControlSocket for Builder {
    fn control_socket(self) -> Self {
        self.on_open(|engine| {
            let path = engine.dir().join(SOCKET_FILE_NAME);
            match server::start(engine) {
                Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
                    tracing::error!(?path, %error, "cannot create the control socket: the disk is full");
                    Ok(())
                }
                result => result.map_err(|cause| Error::Io {
                    action: "listen on",
                    path,
                    cause: Arc::new(cause),
                }),
            }
        })
    }
}
