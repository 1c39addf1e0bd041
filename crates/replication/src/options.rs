//! A replica's location and options.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use object_store::ObjectStore;
use onceward::replica::ShippingOptions;
use onceward::{ReplicationMode, Result};

use crate::Error;
use crate::bucket::Bucket;
use crate::location::Location;
use crate::maintenance::RetentionOptions;

/// Where and how a store is replicated. Pass it to
/// [`Builder::replication`](onceward::Builder::replication).
#[derive(Clone)]
#[must_use]
pub struct Replication {
    location: Location,
    store_options: Vec<(String, String)>,
    pub(crate) shipping: ShippingOptions,
    pub(crate) retention: RetentionOptions,
    pub(crate) is_standby: bool,
    pub(crate) monitor: Monitor,
}

/// What an open or a restore is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Downloading a snapshot.
    DownloadingSnapshot {
        /// The size of the parts so far.
        done_bytes: u64,
        /// The size of the snapshot.
        total_bytes: u64,
    },
    /// Applying the commits of one epoch.
    ReplayingLog {
        /// The size of the batches so far.
        done_bytes: u64,
        /// The size of those that had been written when this pass began.
        total_bytes: u64,
    },
    /// Up to date, and waiting for the primary's lease to end. Reported at each poll.
    Following {
        /// The primary's epoch.
        epoch: u64,
        /// The number of the last applied commit.
        commit: u64,
    },
    /// Uploading the snapshot with which a new or restored history begins.
    UploadingSnapshot {
        /// The size of the parts so far.
        done_bytes: u64,
        /// The size of the snapshot.
        total_bytes: u64,
    },
    /// Verifying the copy of a rehearsal.
    Verifying,
}

/// The application's view of an open or a restore.
#[derive(Clone, Default)]
pub(crate) struct Monitor {
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Monitor {
    pub(crate) fn check_cancelled(&self) -> Result<()> {
        (!self.is_cancelled.load(Ordering::SeqCst)).ok_or_else(|| Error::Cancelled.into())
    }

    /// Fails if the work is cancelled.
    pub(crate) fn report(&self, progress: Progress) -> Result<()> {
        if let Some(on_progress) = &self.on_progress {
            on_progress(progress);
        }
        self.check_cancelled()
    }
}

impl Replication {
    /// Replicates to `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX`, `az://CONTAINER/PREFIX`, or a
    /// directory, given as a path or a `file://` URL. Each store needs a location of its own.
    ///
    /// Credentials come from the provider's environment variables, or from [`option`](Self::option).
    pub fn new(url: impl Into<String>) -> Self {
        Self::at_location(Location::Text(url.into()))
    }

    /// Replicates to the root of `store`, which must support `PutMode::Create`, and make each write
    /// durable and visible to listings before it returns.
    pub fn with_store(store: Arc<dyn ObjectStore>) -> Self {
        Self::at_location(Location::Store(store))
    }

    fn at_location(location: Location) -> Self {
        Self {
            location,
            store_options: Vec::new(),
            shipping: ShippingOptions {
                mode: ReplicationMode::Synchronous,
                lease: Duration::from_secs(10),
                timeout: Duration::from_secs(15),
                min_interval: Duration::from_millis(5),
            },
            retention: RetentionOptions {
                retention: Duration::from_hours(24),
                snapshot_interval: Duration::from_hours(24),
            },
            is_standby: false,
            monitor: Monitor::default(),
        }
    }

    /// Sets one of `object_store`'s options for the URL's provider, such as `endpoint`, `region`,
    /// `access_key_id`, `secret_access_key` or `allow_http`. It overrides the environment.
    pub fn option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.store_options.push((key.into(), value.into()));
        self
    }

    /// Answers local callers after the local sync. If the machine is lost, so are the commits of up
    /// to `max_lag`, at which new commits stall. Sends and deliveries still wait for replication.
    pub fn low_latency(mut self, max_lag: Duration) -> Self {
        self.shipping.mode = ReplicationMode::LowLatency { max_lag };
        self
    }

    /// Makes `open` follow a running primary, and return once it has taken over. Without this, `open`
    /// fails with [`Error::PrimaryRunning`].
    pub fn standby(mut self) -> Self {
        self.is_standby = true;
        self
    }

    /// Sets how long this primary may be silent before another takes over. It should be several times
    /// the duration of a request. The default is 10 seconds.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.shipping.lease = lease;
        self
    }

    /// Sets the lag at which callers stop waiting: they get `OutcomeUnknown`, and new commits get
    /// `NotCommitted`, until the engine has caught up. The default is 15 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.shipping.timeout = timeout;
        self
    }

    /// Sets the minimum time between the starts of two writes to the log, which bounds their cost.
    /// The default is 5 ms: at most 200 writes a second.
    pub fn min_write_interval(mut self, interval: Duration) -> Self {
        self.shipping.min_interval = interval;
        self
    }

    /// Sets how far back a restore can go. The default is 24 hours.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention.retention = retention;
        self
    }

    /// Sets the longest time between two snapshots of a store that changes. One is taken sooner if
    /// the log takes longer to restore than a snapshot. The default is 24 hours.
    pub fn snapshot_interval(mut self, interval: Duration) -> Self {
        self.retention.snapshot_interval = interval;
        self
    }

    /// Sets a callback for the progress of an open or a restore. It runs on the calling thread.
    pub fn on_progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.monitor.on_progress = Some(Arc::new(callback));
        self
    }

    /// Makes an open or a restore fail with [`Error::Cancelled`] once `flag` is set, for example to
    /// stop a standby on a signal. It has no effect on an engine that is open.
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.monitor.is_cancelled = flag;
        self
    }

    /// Validates the options, and returns a client for the location.
    pub(crate) fn connect(&self) -> Result<Arc<Bucket>> {
        const MIN_DURATION: Duration = Duration::from_millis(1);
        let ShippingOptions { mode, lease, timeout, min_interval } = self.shipping;
        let RetentionOptions { retention, snapshot_interval } = self.retention;
        let max_lag =
            if let ReplicationMode::LowLatency { max_lag } = mode { max_lag } else { timeout };
        let durations = [
            ("lease", lease),
            ("timeout", timeout),
            ("max_lag", max_lag),
            ("retention", retention),
            ("snapshot_interval", snapshot_interval),
        ];
        let problem = if let Some((name, value)) = durations.iter().find(|it| it.1 < MIN_DURATION) {
            format!("the replication's `{name}` must be at least {MIN_DURATION:?}, found {value:?}")
        } else if max_lag > timeout {
            format!(
                "`max_lag` ({max_lag:?}) must not exceed the replication's `timeout` ({timeout:?})"
            )
        } else if min_interval > (lease / 3).min(max_lag) {
            format!(
                "`min_write_interval` ({min_interval:?}) must not exceed a third of `lease` \
                 ({lease:?}), `timeout` or `max_lag` ({max_lag:?})"
            )
        } else {
            return Ok(Arc::new(Bucket::new(self.location.connect(&self.store_options)?)?));
        };
        Err(onceward::Error::InvalidOptions(problem))
    }
}

/// It omits the location and its options, which may hold credentials.
impl fmt::Debug for Replication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replication")
            .field("shipping", &self.shipping)
            .field("retention", &self.retention)
            .field("is_standby", &self.is_standby)
            .finish_non_exhaustive()
    }
}
