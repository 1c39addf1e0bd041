//! The table of keyspaces. The first byte of every key is the id of its keyspace, and each keyspace
//! has its own LSM tree. `docs/format.md` gives the layout of the keys and values in each.

/// Defines a constant for each row, and `DESCRIPTORS`.
macro_rules! define_keyspaces {
    ($($(#[$doc:meta])* $name:ident = $id:literal, $access:ident, $retention:ident, $role:ident;)*) => {
        $($(#[$doc])* pub(crate) const $name: Keyspace = Keyspace($id);)*

        /// Indexed by id. `None` for an unassigned id.
        const DESCRIPTORS: [Option<Descriptor>; Keyspace::COUNT] = {
            let mut table = [None; Keyspace::COUNT];
            $(
                assert!(table[$id].is_none(), "two keyspaces have the same id");
                table[$id] = Some(Descriptor {
                    access: AccessPattern::$access,
                    retention: Retention::$retention,
                    role: KeyspaceRole::$role,
                });
            )*
            table
        };
    };
}

// NAME = id, access pattern, retention, role on a full disk. The ids are part of the stored format.
define_keyspaces! {
    /// Deduplication records.
    DEDUP = 0, Lookup, UntilFloor, Data;
    /// The rows of the application's tables.
    TABLES = 1, LookupExisting, UntilRemoved, Data;
    /// Inboxes and destinations by name and, under the empty name, whether an engine is running.
    CATALOG = 2, Lookup, UntilRemoved, Metadata;
    /// The message count and the dead-letter count of each queue.
    COUNTS = 3, Scan, UntilRemoved, Metadata;
    /// Pending inbox messages by id. Each kind of queue has its own keyspace, so that a lookup
    /// costs nothing while all inboxes are empty.
    INBOX = 4, Clustered, UntilRemoved, Messages;
    /// Pending sends by id.
    OUTBOX = 5, Clustered, UntilRemoved, Messages;
    /// Pending topic messages by id.
    TOPIC = 6, Clustered, UntilRemoved, Messages;
    /// The times at which pending messages expire or time out, and the heads of key queues.
    SCHEDULE = 7, Scan, UntilRemoved, Metadata;
    /// Message contents that are too large to rewrite on each attempt, or that messages share.
    CONTENTS = 8, Lookup, UntilRemoved, Data;
    /// The tail of each ordering key's queue.
    KEY_QUEUE_TAILS = 9, Lookup, UntilRemoved, Metadata;
    /// The messages behind the head of each ordering key's queue.
    KEY_QUEUE_MEMBERS = 10, Scan, UntilRemoved, Metadata;
    /// The dead letters of all queues.
    DEAD_LETTERS = 11, Lookup, UntilRemoved, Messages;
    /// The subscribers of each topic.
    SUBSCRIPTIONS = 12, Lookup, UntilRemoved, Data;
    /// The head of each ordering key's queue that has held more than one message.
    KEY_QUEUE_HEADS = 13, Scan, UntilRemoved, Metadata;
    /// The key type of each table.
    KEY_TYPES = 14, Lookup, UntilRemoved, Metadata;
    /// The checkpointed rows of the clustered keyspaces, in queue order. Only checkpoints write it.
    QUEUE_LOG = 15, Lookup, UntilRemoved, Messages;
    /// The entries of secondary indexes.
    INDEX_ENTRIES = 16, LookupExisting, UntilRemoved, Data;
    /// The records of secondary indexes and of migrations.
    SCHEMA = 17, Lookup, UntilRemoved, Metadata;
    /// The turn of each combination of a priority and a fairness key that has messages.
    FLOWS = 18, Lookup, UntilRemoved, Metadata;
    /// Those turns in order, and the messages of each combination in the order in which they are due.
    FLOW_INDEXES = 19, Scan, UntilRemoved, Metadata;
}

#[derive(Clone, Copy)]
struct Descriptor {
    access: AccessPattern,
    retention: Retention,
    role: KeyspaceRole,
}

/// How a keyspace is usually read. Every keyspace supports both point lookups and scans.
#[derive(Clone, Copy)]
enum AccessPattern {
    /// Point lookups. Every commit updates the memtable's hash index.
    Lookup,
    /// Point lookups of keys that probably exist and, unlike message ids, were not written recently.
    LookupExisting,
    /// Point lookups, and scans in the order of a position in each value: see `store/queue_log.rs`.
    Clustered,
    /// Range scans. Commits are cheaper, because keys are not hashed until a reader needs them.
    Scan,
}

/// How the rows of a keyspace are deleted.
#[derive(Clone, Copy)]
enum Retention {
    /// By a transaction.
    UntilRemoved,
    /// Each value begins with a timestamp, and expires when the admission floor reaches it. A
    /// transaction never removes these rows, and a scan also returns the expired ones.
    UntilFloor,
}

/// What a keyspace holds, which decides how much of the disk reserve a commit to it may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyspaceRole {
    Messages,
    Data,
    /// Rows that are few, or that are added and removed with a message.
    Metadata,
}

/// Builds the `KeyspaceSet` of the descriptors that match a pattern, at compile time.
macro_rules! select_keyspaces {
    ($field:ident: $pattern:pat) => {
        const {
            let (mut bits, mut id) = (0, 0);
            while id < Keyspace::COUNT {
                if let Some(Descriptor { $field: $pattern, .. }) = DESCRIPTORS[id] {
                    bits |= 1 << id;
                }
                id += 1;
            }
            KeyspaceSet(bits)
        }
    };
}

/// A family of keys with one prefix byte.
///
/// Its predicates test a bit of a constant mask, so they fold away for a constant keyspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keyspace(u8);

impl Keyspace {
    /// The number of ids, including unassigned ones.
    pub(crate) const COUNT: usize = 20;

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// Returns the keyspace of `key`, which the engine has built or validated.
    #[inline]
    pub(crate) fn of(key: &[u8]) -> Self {
        Self(key[0])
    }

    /// The id, which is the first byte of each key.
    #[inline]
    pub(crate) const fn byte(self) -> u8 {
        self.0
    }

    /// The id as an array index. The remainder lets the compiler omit bounds checks.
    #[inline]
    pub(crate) const fn index(self) -> usize {
        self.0 as usize % Self::COUNT
    }

    /// Returns `true` unless the keyspace is optimized for scans.
    #[inline(always)]
    pub(crate) const fn is_point_lookup(self) -> bool {
        KeyspaceSet::POINT_LOOKUP.contains(self)
    }

    /// Returns `true` if a lookup will probably find a key that was not written recently.
    #[inline(always)]
    pub(crate) const fn expects_existing_keys(self) -> bool {
        select_keyspaces!(access: AccessPattern::LookupExisting).contains(self)
    }

    /// Returns `true` if a checkpoint moves the values to the queue log.
    #[inline(always)]
    pub(crate) const fn is_clustered(self) -> bool {
        select_keyspaces!(access: AccessPattern::Clustered).contains(self)
    }

    /// Returns `true` if a row expires when the admission floor reaches its timestamp.
    #[inline(always)]
    pub(crate) const fn expires_at_floor(self) -> bool {
        select_keyspaces!(retention: Retention::UntilFloor).contains(self)
    }

    /// Returns the start of `key` that a memtable groups changes by: up to the end of its table,
    /// queue or topic name or its index id, or only its keyspace id. The choice affects only the
    /// cost of scans.
    #[inline(always)]
    pub(crate) fn get_partition_prefix(key: &[u8]) -> &[u8] {
        // The offset of the name's length, and the number of bytes that are included after the name.
        let (name_offset, suffix_length) = match Self::of(key) {
            TABLES | INBOX | OUTBOX | TOPIC | SUBSCRIPTIONS => (1, 0),
            DEAD_LETTERS => (2, 0),
            INDEX_ENTRIES => return &key[..key.len().min(5)],
            SCHEDULE | FLOW_INDEXES => (2, 1),
            _ => return &key[..1],
        };
        let name_length = key.get(name_offset).copied().map_or(0, usize::from);
        &key[..key.len().min(name_offset + 1 + name_length + suffix_length)]
    }

    pub(crate) fn role(self) -> KeyspaceRole {
        DESCRIPTORS[self.index()].map_or(KeyspaceRole::Metadata, |descriptor| descriptor.role)
    }
}

/// A bit set of keyspaces.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeyspaceSet(u32);

impl KeyspaceSet {
    pub(crate) const EMPTY: Self = Self(0);
    pub(crate) const SCAN_OPTIMIZED: Self = select_keyspaces!(access: AccessPattern::Scan);
    pub(crate) const POINT_LOOKUP: Self = Self(!Self::SCAN_OPTIMIZED.0);

    #[inline(always)]
    pub(crate) const fn contains(self, keyspace: Keyspace) -> bool {
        self.0.wrapping_shr(keyspace.0 as u32) & 1 == 1
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, keyspace: Keyspace) {
        self.0 |= 1_u32.wrapping_shl(keyspace.0 as u32);
    }

    #[inline(always)]
    pub(crate) fn insert_all(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
