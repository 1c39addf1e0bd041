//! One store for each partition, and a stream that routes between them by key.

use std::sync::Arc;

use async_nats::jetstream::{Context, stream};
use onceward::{Builder, Destination, Raw, Table, Transaction};

use crate::error::{Error, Result};
use crate::publisher::StreamVerifier;
use crate::stream::LossPolicy;
use crate::{Consumer, Publisher, names};

/// Maps the name of each partition set that this store has joined to its index and count.
const MEMBERSHIPS: Table<str, str, Raw> = Table::new("onceward-nats/partitions");

/// Limits the destinations of a store, which has one for each partition.
const MAX_PARTITION_COUNT: u32 = 10_000;
/// Keeps a destination's name, with the count and index appended, within the engine's limit.
const MAX_NAME_BYTES: usize = 200;

/// A named set with a fixed number of partitions, and the function that assigns keys to them.
///
/// ```
/// let bank = onceward_nats::Partitions::new("bank", 3)?;
/// assert_eq!(bank.index_of("foobar"), 1);
/// assert_eq!(bank.destination("foobar"), "bank.3.1");
/// # Ok::<(), onceward_nats::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Partitions {
    name: Arc<str>,
    count: u32,
    /// Each partition's subject, which is also the name of the destination that reaches it.
    subjects: Arc<[String]>,
    loss_policy: LossPolicy,
}

impl Partitions {
    /// Creates a set of `count` partitions, from 1 to 10,000, which share the stream `name`.
    pub fn new(name: &str, count: u32) -> Result<Self> {
        names::validate_name("stream name", name)?;
        require(name.len() <= MAX_NAME_BYTES, || {
            format!("the name is {} bytes, and must be at most {MAX_NAME_BYTES}", name.len())
        })?;
        require((1..=MAX_PARTITION_COUNT).contains(&count), || {
            format!("the count is {count}, and must be from 1 to {MAX_PARTITION_COUNT}")
        })?;
        // The subject includes the count, so the stream stores nothing that was routed by another
        // count.
        let subjects = (0..count).map(|index| format!("{name}.{count}.{index}")).collect();
        Ok(Self { name: name.into(), count, subjects, loss_policy: LossPolicy::Reject })
    }

    /// Applies [`Publisher::allow_message_loss`] and [`Consumer::allow_message_loss`] to the
    /// publishers and consumers of these partitions.
    #[must_use]
    pub fn allow_message_loss(self) -> Self {
        Self { loss_policy: LossPolicy::Allow, ..self }
    }

    /// Returns the index of the partition that owns `key`: its 32-bit FNV-1a hash modulo the count.
    /// The function is stable across versions, and equals the broker's `partition` subject mapping.
    pub fn index_of(&self, key: impl AsRef<[u8]>) -> u32 {
        let hash_byte = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
        key.as_ref().iter().fold(0x811c_9dc5, hash_byte) % self.count
    }

    /// Returns the destination through which a [joined](Partition::join) store reaches the
    /// partition that owns `key`. The name is also that partition's subject.
    pub fn destination(&self, key: impl AsRef<[u8]>) -> &str {
        &self.subjects[self.index_of(key) as usize]
    }

    /// Returns the stream's configuration: a work queue in file storage, which rejects new messages
    /// when it is full. Add replicas and limits as needed.
    pub fn stream_config(&self) -> stream::Config {
        stream::Config {
            name: self.name.to_string(),
            subjects: vec![self.wildcard_subject()],
            storage: stream::StorageType::File,
            retention: stream::RetentionPolicy::WorkQueue,
            discard: stream::DiscardPolicy::New,
            ..Default::default()
        }
    }

    /// Returns the partition at the zero-based `index`.
    pub fn partition(&self, index: u32) -> Result<Partition> {
        require(index < self.count, || {
            format!("the index is {index}, and must be below the count, {}", self.count)
        })?;
        Ok(Partition { partitions: self.clone(), index })
    }

    fn wildcard_subject(&self) -> String {
        format!("{}.{}.*", self.name, self.count)
    }
}

/// One member of a set of [`Partitions`], served by one store.
#[derive(Clone, Debug)]
pub struct Partition {
    partitions: Partitions,
    index: u32,
}

impl Partition {
    /// Returns `true` if this partition owns `key`.
    pub fn owns(&self, key: impl AsRef<[u8]>) -> bool {
        self.partitions.index_of(key) == self.index
    }

    /// Configures the store as this partition, with a [destination](Partitions::destination) for
    /// each partition of the set.
    ///
    /// The membership is durable. If the store has joined with another index or count, `open` fails
    /// with [`InvalidOptions`](onceward::Error::InvalidOptions) before any message is handled or
    /// sent.
    pub fn join(&self, builder: Builder, jetstream: &Context) -> Result<Builder> {
        self.join_with(builder, jetstream, |destination| destination)
    }

    /// Like [`join`](Self::join), but calls `configure` to set the options of each destination.
    pub fn join_with(
        &self,
        builder: Builder,
        jetstream: &Context,
        mut configure: impl FnMut(Destination) -> Destination,
    ) -> Result<Builder> {
        let verifier = StreamVerifier::new(jetstream);
        let create_destination = |subject: &String| {
            let mut publisher = Publisher::with_verifier(jetstream, subject, verifier.clone())?;
            if self.partitions.loss_policy == LossPolicy::Allow {
                publisher = publisher.allow_message_loss();
            }
            Ok(configure(Destination::new(subject).transport(publisher)))
        };
        let destinations =
            self.partitions.subjects.iter().map(create_destination).collect::<Result<Vec<_>>>()?;
        let partition = self.clone();
        Ok(builder.on_open(move |engine| {
            // Destinations are durable, so they are added only after the membership check.
            engine.transact(|tx| partition.register_membership(tx))?;
            destinations.into_iter().try_for_each(|destination| engine.add_destination(destination))
        }))
    }

    /// Returns the consumer that delivers this partition's messages to `inbox`. Its `run` fails on
    /// another partition's store, or on a stream that was created for another count.
    pub fn consumer(&self, jetstream: &Context, inbox: impl Into<String>) -> Result<Consumer> {
        let name = format!("partition-{}", self.index);
        let subject = &self.partitions.subjects[self.index as usize];
        Ok(Consumer::new(jetstream, &self.partitions.name, &name, inbox)?
            .filter(subject)?
            .for_partition(self.clone(), self.partitions.loss_policy))
    }

    /// Records that the store is this partition. Fails if it has another index or count.
    pub(crate) fn register_membership(&self, tx: &mut Transaction) -> onceward::Result<()> {
        let (name, membership) =
            (&*self.partitions.name, format!("{} of {}", self.index, self.partitions.count));
        match tx.get(MEMBERSHIPS, name)? {
            None => tx.put(MEMBERSHIPS, name, &membership),
            Some(stored_membership) if stored_membership == membership => Ok(()),
            Some(stored_membership) => Err(onceward::Error::InvalidOptions(format!(
                "the store is partition {stored_membership} in {name:?}, \
                 and cannot join as {membership}"
            ))),
        }
    }

    /// Describes the mismatch if the stream's subjects do not include those of these partitions.
    pub(crate) fn find_subject_mismatch(&self, config: &stream::Config) -> Option<String> {
        let (expected, actual) = (self.partitions.wildcard_subject(), &config.subjects);
        let count = self.partitions.count;
        (!actual.contains(&expected)).then(|| {
            format!("has the subjects {actual:?}, and {count} partitions need {expected:?}")
        })
    }
}

fn require(condition: bool, describe_problem: impl FnOnce() -> String) -> Result<()> {
    condition.ok_or_else(|| Error::InvalidPartitions(describe_problem()))
}
