//! Checking that the stream behind a subject keeps the messages that it acknowledges.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::Context;
use onceward::BoxError;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::error::Error;
use crate::{names, stream};

/// How long a result is reused. A stream can be reconfigured or recreated at any time.
const RESULT_TTL: Duration = Duration::from_secs(5);

/// Clones share one cached result, so the publishers of all partitions send one request.
#[derive(Clone, Debug)]
pub(crate) struct StreamVerifier {
    jetstream: Context,
    cache: Arc<Mutex<Option<Verification>>>,
}

#[derive(Debug)]
struct Verification {
    stream: Arc<str>,
    problem: Option<String>,
    expires_at: Instant,
}

impl Verification {
    fn is_current(&self) -> bool {
        Instant::now() < self.expires_at
    }

    fn to_result(&self) -> Result<Arc<str>, BoxError> {
        match self.problem.clone() {
            None => Ok(self.stream.clone()),
            Some(problem) => {
                Err(Error::UnsuitableStream { stream: self.stream.to_string(), problem }.into())
            }
        }
    }
}

impl StreamVerifier {
    pub(crate) fn new(jetstream: &Context) -> Self {
        Self { jetstream: jetstream.clone(), cache: Arc::default() }
    }

    /// Verifies the stream that is expected to store `subject`, and returns its name. Returns
    /// `None` if none is known: a subject mapping may still lead to one, which its acknowledgement
    /// names.
    pub(super) async fn verify_subject(&self, subject: &str) -> Result<Option<Arc<str>>, BoxError> {
        let mut cache = self.cache.lock().await;
        let stream = match &*cache {
            Some(cached) if cached.is_current() => return cached.to_result().map(Some),
            // `STREAM.NAMES` needs the cluster's meta leader, which publishing does not.
            Some(cached) if cached.problem.is_none() => Some(cached.stream.clone()),
            cached => {
                let subject_stream = stream::find_by_subject(&self.jetstream, subject).await?;
                subject_stream.map(Arc::from).or_else(|| Some(cached.as_ref()?.stream.clone()))
            }
        };
        let Some(stream) = stream else { return Ok(None) };
        *cache = self.fetch_verification(stream).await?;
        cache.as_ref().map(Verification::to_result).transpose()
    }

    /// Verifies the stream that an acknowledgement names.
    pub(super) async fn verify_stream(&self, stream: &str) -> Result<(), BoxError> {
        let mut cache = self.cache.lock().await;
        if !cache.as_ref().is_some_and(|cached| cached.is_current() && *cached.stream == *stream) {
            *cache = self.fetch_verification(stream.into()).await?;
        }
        let describe_missing_stream =
            || format!("the stream {stream:?} replied, but `STREAM.INFO` cannot find it");
        cache.as_ref().ok_or_else(describe_missing_stream)?.to_result().map(drop)
    }

    async fn fetch_verification(&self, stream: Arc<str>) -> Result<Option<Verification>, BoxError> {
        names::validate_name("stream name", &stream)?;
        let Some(info) = stream::fetch_info(&self.jetstream, &stream).await? else {
            return Ok(None);
        };
        let problem = if info.config.no_ack {
            Some("has `no_ack: true`, so every send would be published repeatedly".to_owned())
        } else {
            stream::find_lossy_setting(&info.config)
        };
        if let Some(problem) = &problem {
            tracing::error!(?stream, problem, "not publishing to an unsuitable stream");
        }
        Ok(Some(Verification { stream, problem, expires_at: Instant::now() + RESULT_TTL }))
    }
}
