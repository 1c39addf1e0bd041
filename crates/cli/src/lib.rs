//! The `onceward` command, and the socket through which it reaches a running service.
//!
//! A service needs only [`ControlSocket`], and can omit the terminal dependencies with
//! `default-features = false`:
//!
//! ```
//! use onceward::Engine;
//! use onceward_cli::ControlSocket;
//!
//! # let dir = tempfile::tempdir()?;
//! let engine = Engine::builder(dir.path()).control_socket().open()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "command")]
mod command;

#[cfg(feature = "command")]
#[doc(hidden)]
pub use command::run;
pub use onceward_admin::socket::ControlSocket;
