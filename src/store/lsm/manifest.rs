//! The manifest: the recovery point of a checkpoint, and the list of all its runs. It is stored
//! in the table `checkpoint`, under the empty key.
//!
//! ```text
//! manifest: | sequence number | journal position | dedup retention | keyspace ... |
//! keyspace: | id 1 | the fences between shards | for each shard: run count, runs newest first |
//! ```
//!
//! The sequence number, the position and the counts are varints. An empty keyspace is omitted.
//!
//! The total size of the blobs is a varint under its own key, because format 1 does not have it.

use std::path::Path;
use std::sync::Arc;

use super::dedup_retention::DedupRetention;
use super::fences::Fences;
use super::filter::Filter;
use super::run::Run;
use crate::error::{Error, Result};
use crate::journal::{RecoveryPoint, SeqNo};
use crate::store::data_file::{Snapshot, WriteTxn};
use crate::store::key::Keyspace;
use crate::util::encoding::{Decoder, Encoder};

const TABLE_NAME: &str = "checkpoint";
const ROW_KEY: &[u8] = &[];
const BLOB_BYTES_KEY: &[u8] = b"blobs";

#[derive(Clone, Default)]
pub(in crate::store) struct Manifest {
    pub(super) recovery_point: RecoveryPoint,
    pub(super) dedup_retention: DedupRetention,
    pub(super) keyspaces: [Arc<KeyspaceManifest>; Keyspace::COUNT],
    /// The estimated disk space of all blobs. It omits those that format 1 stored.
    pub(super) blob_bytes: u64,
}

impl Manifest {
    /// The manifest of a store that has no rows yet, and will be a copy of another as of `seqno`.
    pub(in crate::store) fn for_copy(seqno: SeqNo, dedup_retention: DedupRetention) -> Self {
        let recovery_point = RecoveryPoint { seqno, position: 0 };
        Self { recovery_point, dedup_retention, ..Self::default() }
    }

    /// `path` is the data file's, for error messages.
    pub(super) fn read(snapshot: &Snapshot, path: &Path) -> Result<Self> {
        let decode = |row: &[u8]| Self::decode(row).ok_or(row.len());
        let table = snapshot.open_blobs(TABLE_NAME)?;
        let blob_bytes = table.get(BLOB_BYTES_KEY, |row| Decoder(row).varint())?.flatten();
        let problem = match table.get(ROW_KEY, decode)? {
            Some(Ok(manifest)) => {
                return Ok(Self { blob_bytes: blob_bytes.unwrap_or(0), ..manifest });
            }
            Some(Err(size)) => format!("the manifest of {size} bytes cannot be decoded"),
            None => format!("table {TABLE_NAME:?} holds no manifest"),
        };
        Err(Error::corrupt(path, 0, problem))
    }

    pub(super) fn write(&self, txn: &WriteTxn<'_>) -> Result<()> {
        let mut blob_bytes = Vec::new();
        blob_bytes.put_varint(self.blob_bytes);
        let blob_bytes = (self.blob_bytes > 0).then_some(&*blob_bytes);
        let manifest = self.encode();
        let rows = [(ROW_KEY, Some(&*manifest)), (BLOB_BYTES_KEY, blob_bytes)];
        txn.write_blobs(TABLE_NAME, rows).map(drop)
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_varint(self.recovery_point.seqno.0);
        out.put_varint(self.recovery_point.position);
        self.dedup_retention.encode(&mut out);
        for (keyspace, manifest) in Keyspace::all().zip(&self.keyspaces) {
            if !manifest.is_empty() {
                out.push(keyspace.byte());
                manifest.encode(&mut out);
            }
        }
        out
    }

    pub(super) fn decode(row: &[u8]) -> Option<Self> {
        let mut decoder = Decoder(row);
        let mut decode_number = || decoder.varint().filter(|&number| number < 1 << 62);
        let recovery_point =
            RecoveryPoint { seqno: SeqNo(decode_number()?), position: decode_number()? };
        let dedup_retention = DedupRetention::decode(&mut decoder)?;
        let mut manifest = Self { recovery_point, dedup_retention, ..Self::default() };
        while let Some(id) = decoder.byte() {
            let keyspace = Keyspace::all().nth(id.into())?;
            manifest.keyspaces[keyspace.index()] =
                Arc::new(KeyspaceManifest::decode(&mut decoder, keyspace)?);
        }
        Some(manifest)
    }
}

/// The runs that hold one range of keys, newest first.
pub(super) type Shard = Vec<Arc<Run>>;

/// The runs of one keyspace. There is at least one shard, and each has runs unless the keyspace is
/// empty.
#[derive(Clone)]
pub(super) struct KeyspaceManifest {
    pub(super) fences: Fences,
    pub(super) shards: Vec<Shard>,
    /// The filter of each run, or an empty one if it had not been loaded. A lookup reaches this
    /// flat array with fewer cache misses than it reaches the runs.
    filters: Vec<Filter>,
    /// The index in `filters` at which each shard starts, followed by the length of `filters`.
    filter_starts: Vec<usize>,
}

impl Default for KeyspaceManifest {
    fn default() -> Self {
        Self::new(Fences::default(), vec![Shard::new()])
    }
}

impl KeyspaceManifest {
    pub(super) fn new(fences: Fences, shards: Vec<Shard>) -> Self {
        let (mut filters, mut filter_starts) = (Vec::new(), vec![0]);
        for runs in &shards {
            filters.extend(runs.iter().map(|run| run.filter.get().cloned().unwrap_or_default()));
            filter_starts.push(filters.len());
        }
        Self { fences, shards, filters, filter_starts }
    }

    /// Takes each shard with its start key. The key range of an empty shard goes to a neighbour.
    pub(super) fn from_shards(shards: Vec<(Vec<u8>, Shard)>) -> Self {
        let (start_keys, shards): (Vec<_>, _) =
            shards.into_iter().filter(|(_, runs)| !runs.is_empty()).unzip();
        start_keys.get(1..).map_or_default(|keys| Self::new(Fences::new(keys), shards))
    }

    /// One filter for each run of the shard.
    #[inline]
    pub(super) fn filters(&self, shard_index: usize) -> &[Filter] {
        &self.filters[self.filter_starts[shard_index]..self.filter_starts[shard_index + 1]]
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.shards.iter().flatten()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.filters.is_empty()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        self.fences.encode(out);
        for runs in &self.shards {
            out.put_varint(runs.len() as u64);
            for run in runs {
                run.encode(out);
            }
        }
    }

    fn decode(decoder: &mut Decoder<'_>, keyspace: Keyspace) -> Option<Self> {
        let fences = Fences::decode(decoder)?;
        let shards = (0..=fences.len()).map(|_| {
            let run_count = decoder.count().filter(|&count| count > 0)?;
            (0..run_count).map(|_| Run::decode(decoder, keyspace).map(Arc::new)).collect()
        });
        let shards = shards.collect::<Option<_>>()?;
        Some(Self::new(fences, shards))
    }
}
