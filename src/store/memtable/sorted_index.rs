//! The live keys of a log in sorted order, as of any offset: a multiversion B-tree.
//!
//! Each entry has a lifetime in log offsets, and a removal only ends that lifetime. A node that is
//! full, or has too few live entries, is replaced by a copy of its live entries and is kept for
//! older snapshots. So a snapshot sees at least `MIN_LIVE_ENTRIES` in each node below the root,
//! whatever was removed before it or added after it.

use arrayvec::ArrayVec;

use super::log::{ChangeKind, Log, Offset};
use crate::store::key::{Direction, KeyRange};
use crate::store::work_counter::count_key;

/// A node with this many entries is replaced.
const MAX_ENTRIES: usize = 32;
/// A node with fewer live entries is replaced, unless it is the root.
const MIN_LIVE_ENTRIES: usize = 4;
/// A replacement outside these sizes would soon be replaced again, so it is merged or split.
const MIN_REPLACEMENT_ENTRIES: usize = 8;
const MAX_REPLACEMENT_ENTRIES: usize = 24;

const NEVER: Offset = Offset::MAX;

type NodeId = u32;

#[derive(Default)]
pub(super) struct SortedIndex {
    /// In order of creation.
    nodes: Vec<Node>,
    /// In order of creation. Each is the root until the next is created.
    roots: Vec<NodeId>,
}

struct Node {
    /// In key order, and newest last among equal keys. A split can add two entries at once.
    entries: ArrayVec<Entry, { MAX_ENTRIES + 1 }>,
    created_at: Offset,
    /// A change whose key is the node's lower bound. `None` in the first node of a level.
    lower_bound: Option<Offset>,
    is_leaf: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    /// The offset of a put in a leaf, and otherwise a `NodeId`.
    target: u32,
    removed_at: Offset,
}

impl Entry {
    fn new(target: u32) -> Self {
        Self { target, removed_at: NEVER }
    }

    fn is_live(&self) -> bool {
        self.removed_at == NEVER
    }
}

impl Node {
    fn live_entries(&self) -> impl Iterator<Item = Entry> {
        self.entries.iter().copied().filter(Entry::is_live)
    }
}

impl SortedIndex {
    /// Returns an index of `puts`, which are in key order, for the snapshots that see all of them.
    pub(super) fn from_sorted(puts: impl Iterator<Item = Offset>) -> Self {
        let (mut index, mut level) = (Self::default(), Vec::from_iter(puts.map(Entry::new)));
        let mut is_leaf = true;
        while is_leaf || level.len() > 1 {
            let node_count = level.len().div_ceil(MAX_REPLACEMENT_ENTRIES).max(1);
            let get_start = |node_index| level.len() * node_index / node_count;
            let parents = (0..node_count).map(|node_index| {
                let entries = &level[get_start(node_index)..get_start(node_index + 1)];
                let first = entries.first().filter(|_| node_index > 0);
                let lower_bound = first.and_then(|&first| index.get_first_key(first, is_leaf));
                Entry::new(index.add_node(entries, 0, lower_bound, is_leaf))
            });
            (level, is_leaf) = (parents.collect(), false);
        }
        index.roots.push(level[0].target);
        index
    }

    /// Returns the lower bound of a node that starts with the entry `first`.
    fn get_first_key(&self, first: Entry, is_leaf: bool) -> Option<Offset> {
        if is_leaf { Some(first.target) } else { self.get_node(first.target).lower_bound }
    }

    /// Applies the change at `offset`, which must follow all applied changes.
    pub(super) fn apply(&mut self, log: Log<'_>, offset: Offset) {
        count_key();
        if self.roots.is_empty() {
            let root = self.add_node(&[], offset, None, true);
            self.roots.push(root);
        }
        let root = self.roots[self.roots.len() - 1];
        self.apply_below(root, log, offset);
        let node = self.get_node(root);
        if !node.is_leaf && node.live_entries().nth(1).is_none() {
            let only_child = node.live_entries().next();
            self.roots.extend(only_child.map(|child| child.target));
        } else if node.entries.len() >= MAX_ENTRIES {
            let new_root = match self.copy_live_entries(&[root], offset)[..] {
                [copy] => copy.target,
                ref halves => self.add_node(halves, offset, None, false),
            };
            self.roots.push(new_root);
        }
    }

    /// Returns `true` if node `id` has changed.
    fn apply_below(&mut self, id: NodeId, log: Log<'_>, offset: Offset) -> bool {
        let (node, key) = (self.get_node(id), log.key(offset));
        if node.is_leaf {
            let entries = &mut self.nodes[id as usize].entries;
            let index = entries.partition_point(|entry| log.key(entry.target) <= key);
            if let Some(previous) = entries[..index].last_mut()
                && previous.is_live()
                && log.key(previous.target) == key
            {
                previous.removed_at = offset;
            }
            if !log.header(offset).is(ChangeKind::Remove) {
                entries.insert(index, Entry::new(offset));
            }
            return true;
        }
        let index = self.find_child(node, log, key, NEVER);
        let child_id = node.entries[index].target;
        let must_replace = self.apply_below(child_id, log, offset) && {
            let child = self.get_node(child_id);
            child.entries.len() >= MAX_ENTRIES || child.live_entries().count() < MIN_LIVE_ENTRIES
        };
        if must_replace {
            self.replace_child(id, index, log, offset);
        }
        must_replace
    }

    /// Replaces the child at `index` of node `id`, together with a sibling if it is small.
    fn replace_child(&mut self, id: NodeId, index: usize, log: Log<'_>, offset: Offset) {
        let entries = &self.get_node(id).entries;
        let mut indexes = ArrayVec::<usize, 2>::from_iter([index]);
        if self.get_node(entries[index].target).live_entries().count() < MIN_REPLACEMENT_ENTRIES {
            let mut siblings = (index + 1..entries.len()).chain((0..index).rev());
            indexes.extend(siblings.find(|&sibling| entries[sibling].is_live()));
            indexes.sort_unstable();
        }
        let children = ArrayVec::<_, 2>::from_iter(indexes.iter().map(|&old| entries[old].target));
        for index in indexes {
            self.nodes[id as usize].entries[index].removed_at = offset;
        }
        for copy in self.copy_live_entries(&children, offset) {
            let lower_bound = self.get_lower_bound(copy, log);
            let is_before = |&entry: &Entry| self.get_lower_bound(entry, log) <= lower_bound;
            let index = self.get_node(id).entries.partition_point(is_before);
            self.nodes[id as usize].entries.insert(index, copy);
        }
    }

    /// Copies the live entries of the adjacent nodes `ids` into one or two new nodes.
    fn copy_live_entries(&mut self, ids: &[NodeId], offset: Offset) -> ArrayVec<Entry, 2> {
        let &Node { lower_bound, is_leaf, .. } = self.get_node(ids[0]);
        let entries: ArrayVec<Entry, { 2 * MAX_ENTRIES }> =
            ids.iter().flat_map(|&id| self.get_node(id).live_entries()).collect();
        let must_split = entries.len() > MAX_REPLACEMENT_ENTRIES;
        let (left, right) = entries.split_at(entries.len() / if must_split { 2 } else { 1 });
        let mut copies = ArrayVec::new();
        copies.push(Entry::new(self.add_node(left, offset, lower_bound, is_leaf)));
        if let Some(&first) = right.first() {
            let middle = self.get_first_key(first, is_leaf);
            copies.push(Entry::new(self.add_node(right, offset, middle, is_leaf)));
        }
        copies
    }

    fn add_node(
        &mut self,
        entries: &[Entry],
        created_at: Offset,
        lower_bound: Option<Offset>,
        is_leaf: bool,
    ) -> NodeId {
        let entries = entries.iter().copied().collect();
        self.nodes.push(Node { entries, created_at, lower_bound, is_leaf });
        (self.nodes.len() - 1) as NodeId
    }

    /// Reverts the last applied change, which is at `offset`.
    pub(super) fn undo(&mut self, log: Log<'_>, offset: Offset) {
        let node_count = self.nodes.partition_point(|node| node.created_at < offset);
        self.nodes.truncate(node_count);
        self.roots.pop_if(|root| *root as usize >= node_count);
        // The change modified only nodes on the path to its key.
        let mut next_id = self.roots.last().copied();
        while let Some(id) = next_id {
            let node = &mut self.nodes[id as usize];
            let first_new_target = if node.is_leaf { offset } else { node_count as NodeId };
            node.entries.retain(|entry| entry.target < first_new_target);
            for entry in node.entries.iter_mut().filter(|entry| entry.removed_at == offset) {
                entry.removed_at = NEVER;
            }
            let node = self.get_node(id);
            next_id = (!node.is_leaf)
                .then(|| node.entries[self.find_child(node, log, log.key(offset), NEVER)].target);
        }
    }

    /// Calls `visit` with the offset of each put in `range` that is live in the log before `end`,
    /// until it returns `false`. Returns `false` if it did. `range` must not be empty.
    pub(super) fn visit_range(
        &self,
        log: Log<'_>,
        end: Offset,
        range: &KeyRange,
        direction: Direction,
        visit: &mut dyn FnMut(Offset) -> bool,
    ) -> bool {
        let is_visible = |&root: &NodeId| self.get_node(root).created_at < end;
        let root = self.roots.last().filter(|root| is_visible(root));
        root.or_else(|| self.roots[..self.roots.partition_point(is_visible)].last())
            .is_none_or(|&root| self.visit_node(root, log, end, range, direction, visit))
    }

    fn visit_node(
        &self,
        id: NodeId,
        log: Log<'_>,
        end: Offset,
        range: &KeyRange,
        direction: Direction,
        visit: &mut dyn FnMut(Offset) -> bool,
    ) -> bool {
        let node = self.get_node(id);
        let count_before = |key: &[u8]| {
            node.entries.partition_point(|&entry| match node.is_leaf {
                true => log.key(entry.target) < key,
                false => self.get_lower_bound(entry, log) < Some(key),
            })
        };
        let first_index = match node.is_leaf {
            true => count_before(&range.start),
            false => self.find_child(node, log, &range.start, end),
        };
        let mut entries = node.entries[first_index..count_before(&range.end)].iter();
        while let Some(&entry) = direction.take_next(&mut entries) {
            count_key();
            let should_continue = !self.is_visible(node, entry, end)
                || match node.is_leaf {
                    true => visit(entry.target),
                    false => self.visit_node(entry.target, log, end, range, direction, visit),
                };
            if !should_continue {
                return false;
            }
        }
        true
    }

    /// Returns the index of the child that holds `key` in the log before `end`, or 0 if `key` is
    /// below `node`.
    fn find_child(&self, node: &Node, log: Log<'_>, key: &[u8], end: Offset) -> usize {
        let is_before = |&entry: &Entry| self.get_lower_bound(entry, log) <= Some(key);
        let candidates = &node.entries[..node.entries.partition_point(is_before)];
        candidates.iter().rposition(|&entry| self.is_visible(node, entry, end)).unwrap_or(0)
    }

    fn is_visible(&self, node: &Node, Entry { target, removed_at }: Entry, end: Offset) -> bool {
        let created_at = if node.is_leaf { target } else { self.get_node(target).created_at };
        created_at < end && end <= removed_at
    }

    fn get_lower_bound<'a>(&self, child: Entry, log: Log<'a>) -> Option<&'a [u8]> {
        self.get_node(child.target).lower_bound.map(|offset| log.key(offset))
    }

    fn get_node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::keyspaces::COUNTS;
    use crate::store::memtable::WriteBatch;

    const KEY_COUNT: u16 = 3000;

    fn make_key(number: u16) -> Vec<u8> {
        COUNTS.key().bytes(&number.to_be_bytes()).to_vec()
    }

    #[test]
    fn every_version_matches_a_map_as_the_tree_grows_shrinks_and_is_undone() {
        let (mut rng, mut batch) = (fastrand::Rng::with_seed(1), WriteBatch::default());
        for kind in [ChangeKind::Put, ChangeKind::Remove, ChangeKind::Put] {
            let mut numbers = Vec::from_iter(0..KEY_COUNT);
            rng.shuffle(&mut numbers[KEY_COUNT as usize / 4..]);
            for number in numbers {
                // The first put is of a key that the second change may overwrite or remove.
                batch.stage(ChangeKind::Put, &make_key(number), |_| ()).unwrap();
                batch.stage(kind, &make_key(number), |_| ()).unwrap();
            }
        }
        let log = Log(batch.as_record());
        let offsets = Vec::from_iter(log.offsets(0));
        let mut index = SortedIndex::default();
        for (count, &offset) in (1..).zip(&offsets) {
            index.apply(log, offset);
            if rng.u8(..32) == 0 {
                let undone = &offsets[count - rng.usize(..=count.min(100))..count];
                for &offset in undone.iter().rev() {
                    index.undo(log, offset);
                }
                for &offset in undone {
                    index.apply(log, offset);
                }
            }
        }

        let mut model = BTreeMap::new();
        for offset in offsets {
            match log.value(offset) {
                Some(_) => model.insert(log.key(offset), offset),
                None => model.remove(log.key(offset)),
            };
            let start = rng.u16(..KEY_COUNT);
            let range = KeyRange { start: make_key(start), end: make_key(start + rng.u16(1..40)) };
            let mut expected =
                Vec::from_iter(model.range(&*range.start..&*range.end).map(|(_, &put)| put));
            for direction in [Direction::Forward, Direction::Reverse] {
                let mut actual = Vec::new();
                index.visit_range(log, log.next_offset(offset), &range, direction, &mut |put| {
                    actual.push(put);
                    true
                });
                assert_eq!(actual, expected);
                expected.reverse();
            }
        }
    }
}
