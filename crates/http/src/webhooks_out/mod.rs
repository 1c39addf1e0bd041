//! Outbound webhooks: stored endpoints, each with its own destination.
//!
//! An update changes a row and a destination, which cannot share a commit. The row is written first
//! and is authoritative: `open` reconciles the destinations with the rows, so a crash between the
//! two steps loses nothing.

mod endpoint;
mod transport;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use onceward::{Backoff, Destination, Engine, Table, Timestamp, limits};
use parking_lot::Mutex;

pub use endpoint::Endpoint;

use crate::client::{AddressGuard, Client, parse_url};
use crate::error::{Error, Result};
use crate::secret::Secret;
use transport::{WebhookSender, WebhookTransport};

/// Endpoints by name. `None` is a tombstone, present while the endpoint's destination is being
/// removed.
const ENDPOINTS: Table<str, Option<Endpoint>> = Table::new("onceward-http/endpoints");

/// Prevents a name that a customer chose from colliding with one of the application's destinations.
const DESTINATION_PREFIX: &str = "webhook/";

type Configure = dyn Fn(Destination) -> Destination + Send + Sync;

/// The endpoints that an engine sends Standard Webhooks to. They survive a restart.
///
/// To send a webhook, stage a send to [`Webhooks::destination`], or subscribe that destination to a
/// topic. Open one instance for each engine, and clone it. Updates block until they are durable.
#[derive(Clone)]
pub struct Webhooks {
    engine: Engine,
    client: Client,
    configure: Arc<Configure>,
    /// Serializes updates, so that the row and the destination stay consistent.
    update_lock: Arc<Mutex<()>>,
}

impl Webhooks {
    /// Returns a builder for webhooks that are sent through `client`.
    pub fn builder(client: &Client) -> WebhooksBuilder {
        let (guard, configure) = (AddressGuard::default(), Arc::new(|destination| destination));
        WebhooksBuilder { client: client.clone(), guard, configure }
    }

    /// Returns the destination name of `endpoint`, which has the prefix `webhook/`.
    pub fn destination(endpoint: &str) -> String {
        [DESTINATION_PREFIX, endpoint].concat()
    }

    /// Adds an endpoint. Use a separate secret for each, from [`Secret::generate`].
    pub fn add(&self, name: &str, url: &str, secret: &Secret) -> Result<()> {
        let (field, size, limit) =
            ("endpoint name", name.len(), limits::NAME - DESTINATION_PREFIX.len());
        if size > limit {
            return Err(onceward::Error::TooLarge { field, size, limit }.into());
        }
        self.check_url(url)?;
        let _guard = self.update_lock.lock();
        match self.engine.snapshot()?.get(ENDPOINTS, name)? {
            Some(Some(_)) => return Err(Error::EndpointExists(name.to_owned())),
            Some(None) => self.finish_removal(name)?,
            None => {}
        }
        self.save_endpoint(name, Endpoint::new(url, secret)?)
    }

    /// Changes the URL, also for pending sends. A paused endpoint stays paused.
    pub fn set_url(&self, name: &str, url: &str) -> Result<()> {
        self.check_url(url)?;
        let _guard = self.update_lock.lock();
        let mut endpoint = self.get_existing(name)?;
        endpoint.url = url.to_owned();
        self.save_endpoint(name, endpoint)
    }

    /// Makes `secret` the signing secret. The last 8 previous secrets also sign for up to `overlap`
    /// (at most one year), so that the receiver can switch at any time. Pass zero if a secret has
    /// leaked.
    pub fn rotate(&self, name: &str, secret: &Secret, overlap: Duration) -> Result<()> {
        let _guard = self.update_lock.lock();
        let mut endpoint = self.get_existing(name)?;
        endpoint.rotate(secret, overlap, Timestamp::now())?;
        self.save_endpoint(name, endpoint)
    }

    /// Removes an endpoint with its secrets and subscriptions, and dead-letters its backlog.
    pub fn remove(&self, name: &str) -> Result<()> {
        let _guard = self.update_lock.lock();
        if !self.engine.snapshot()?.contains(ENDPOINTS, name)? {
            return Err(Error::NoEndpoint(name.to_owned()));
        }
        self.engine.transact(|tx| tx.put(ENDPOINTS, name, &None))?;
        self.finish_removal(name)
    }

    /// Returns the endpoint named `name`.
    pub fn get(&self, name: &str) -> Result<Option<Endpoint>> {
        Ok(self.engine.snapshot()?.get(ENDPOINTS, name)?.flatten())
    }

    /// Returns all endpoints, sorted by name.
    pub fn list(&self) -> Result<Vec<(String, Endpoint)>> {
        Ok(self.list_rows()?.into_iter().filter_map(|(name, row)| Some((name, row?))).collect())
    }

    fn list_rows(&self) -> onceward::Result<Vec<(String, Option<Endpoint>)>> {
        self.engine.snapshot()?.range(ENDPOINTS, ..)?.collect()
    }

    fn get_existing(&self, name: &str) -> Result<Endpoint> {
        self.get(name)?.ok_or_else(|| Error::NoEndpoint(name.to_owned()))
    }

    /// Rejects an invalid URL or a denied IP literal. A host name can be checked only when it is
    /// resolved.
    fn check_url(&self, url: &str) -> Result<()> {
        self.client.guard().check_literal(&parse_url(url)?)
    }

    /// Restores the previous row if the engine rejects the destination. Otherwise the failed change
    /// would stay visible, and would make every later `open` fail.
    fn save_endpoint(&self, name: &str, endpoint: Endpoint) -> Result<()> {
        let previous = self.get(name)?;
        self.engine.transact(|tx| tx.put(ENDPOINTS, name, &Some(endpoint.clone())))?;
        let Err(error) = self.register_destination(name, endpoint) else { return Ok(()) };
        self.engine.transact(|tx| match previous {
            Some(_) => tx.put(ENDPOINTS, name, &previous),
            None => tx.remove(ENDPOINTS, name),
        })?;
        Err(error)
    }

    fn register_destination(&self, name: &str, endpoint: Endpoint) -> Result<()> {
        let sender =
            WebhookSender { client: self.client.clone(), url: parse_url(&endpoint.url)?, endpoint };
        let defaults = Destination::new(Self::destination(name))
            .backoff(Backoff::new(Duration::from_secs(5), Duration::from_hours(4)))
            .retry_timeout(Duration::from_hours(5 * 24))
            .max_in_flight(16);
        let destination = (self.configure)(defaults).transport(WebhookTransport(Arc::new(sender)));
        Ok(self.engine.add_destination(destination)?)
    }

    fn finish_removal(&self, name: &str) -> Result<()> {
        match self.engine.remove_destination(&Self::destination(name)) {
            Ok(()) | Err(onceward::Error::NotFound { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(self.engine.transact(|tx| tx.remove(ENDPOINTS, name))?)
    }
}

impl fmt::Debug for Webhooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Webhooks").field("engine", &self.engine).finish_non_exhaustive()
    }
}

/// The options of [`Webhooks`]. They are not stored, so pass them at every start.
#[must_use]
pub struct WebhooksBuilder {
    client: Client,
    guard: AddressGuard,
    configure: Arc<Configure>,
}

impl WebhooksBuilder {
    /// The addresses that an endpoint may resolve to. The default allows only public addresses.
    pub fn guard(self, guard: AddressGuard) -> Self {
        Self { guard, ..self }
    }

    /// Sets a callback that changes the options of each endpoint's destination. The defaults are 16
    /// attempts in flight, a backoff from 5 seconds to 4 hours, and a retry timeout of 5 days.
    pub fn configure(
        self,
        configure: impl Fn(Destination) -> Destination + Send + Sync + 'static,
    ) -> Self {
        Self { configure: Arc::new(configure), ..self }
    }

    /// Starts sending to the endpoints stored in `engine`. Their sends stay pending until this is
    /// called.
    pub fn open(self, engine: &Engine) -> Result<Webhooks> {
        let webhooks = Webhooks {
            engine: engine.clone(),
            client: self.client.guarded(self.guard),
            configure: self.configure,
            update_lock: Arc::default(),
        };
        for (name, row) in webhooks.list_rows()? {
            match row {
                Some(endpoint) => webhooks.register_destination(&name, endpoint)?,
                None => webhooks.finish_removal(&name)?,
            }
        }
        Ok(webhooks)
    }
}

impl fmt::Debug for WebhooksBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhooksBuilder").field("client", &self.client).finish_non_exhaustive()
    }
}
