//! `ui`.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use onceward::{Engine, WeakEngine};
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::store::Store;
use onceward_dashboard::{Access, Dashboard};
use serde_json::json;

use super::output::Output;
use super::store::StoreArgs;
use super::terminal::SignalFlag;

/// A closed store is released this long after a request, so that its service can start.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(super) struct Ui {
    #[command(flatten)]
    store: StoreArgs,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, short, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Hide every action, and refuse every change
    #[arg(long)]
    read_only: bool,
}

/// Reaches the store for each request, whether its service has started or stopped meanwhile.
struct Connector {
    store: StoreArgs,
    passive: Mutex<PassiveEngine>,
}

#[derive(Default)]
struct PassiveEngine {
    /// The engine, and when a request last asked for it.
    retained: Option<(Engine, Instant)>,
    /// A long request can hold the engine after `retained` has been cleared.
    weak: WeakEngine,
}

impl Connector {
    fn lock_passive(&self) -> MutexGuard<'_, PassiveEngine> {
        self.passive.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn connect(&self) -> Result<Store> {
        if let Some(client) = self.store.connect()? {
            return Ok(Store::Running(client));
        }
        let mut passive = self.lock_passive();
        let engine = passive.weak.upgrade().map_or_else(|| self.store.open_passive(), Ok)?;
        *passive = PassiveEngine {
            weak: engine.downgrade(),
            retained: Some((engine.clone(), Instant::now())),
        };
        Ok(Store::Closed(engine, Box::default()))
    }

    /// Dropping the last handle closes the engine. That happens under the lock, so no request
    /// opens the store while it is closing.
    fn release_if_idle(&self, timeout: Duration) {
        let mut passive = self.lock_passive();
        drop(passive.retained.take_if(|(_, used_at)| used_at.elapsed() >= timeout));
    }
}

impl Ui {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let connector = Arc::new(Connector { store: self.store, passive: Mutex::default() });
        connector.connect()?;
        let signal_flag = SignalFlag::register()?;
        let listen_error = || {
            ErrorKind::Unavailable.with_context(format!("cannot listen on 127.0.0.1:{}", self.port))
        };
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).map_err(listen_error())?;
        let address = listener.local_addr().map_err(listen_error())?;
        let (access, link) =
            Access::one_time_link().map_err(|error| ErrorKind::Failed.with_message(error))?;
        // Browsers send a cookie to every port of its host, but only for its path. So a path that
        // cannot be guessed keeps the session from other servers on this machine.
        let path_id =
            getrandom::u64().map_err(ErrorKind::Failed.with_context("cannot generate a path"))?;
        let (path, shared) = (format!("/{path_id:016x}"), connector.clone());
        let poll_connector = connector.clone();
        let dashboard = Dashboard::with_connector(
            &connector.store.dir,
            access,
            move || shared.connect(),
            move || Ok(poll_connector.store.connect()?.map(Store::Running)),
        );
        let dashboard = if self.read_only { dashboard.read_only() } else { dashboard };
        let app =
            axum::Router::new().nest_service(&path, dashboard.into_router()).fallback(async || {
                (axum::http::StatusCode::NOT_FOUND, "Open the link that `onceward ui` printed.")
            });

        let url = format!("http://{address}{path}/{link}");
        out.print_result(&json!({ "url": url }), &url)?;
        out.print_note("Open this link in a browser. It works once. Press Ctrl-C to stop.")?;
        let served = serve_until_signal(listener, app, &signal_flag, &connector);
        connector.release_if_idle(Duration::ZERO);
        served.map_err(ErrorKind::Failed.with_context("cannot serve the dashboard"))
    }
}

/// Dropping the runtime waits for the requests that are using the store.
fn serve_until_signal(
    listener: TcpListener,
    app: axum::Router,
    signal_flag: &SignalFlag,
    connector: &Arc<Connector>,
) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, app).into_future());
        while !signal_flag.is_raised() {
            tokio::time::sleep(POLL_INTERVAL).await;
            // It blocks while the store opens or closes, and this thread serves every connection.
            let connector = connector.clone();
            tokio::task::spawn_blocking(move || connector.release_if_idle(IDLE_TIMEOUT)).await?;
        }
        Ok(())
    })
}
