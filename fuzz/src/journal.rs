//! An independent reader and writer of the journal format, for forging journals.

use std::path::PathBuf;

use arbitrary::Arbitrary;

/// Each group and each segment header starts at a block boundary.
pub const BLOCK: usize = 4096;
/// The length of a group's header, and of a segment's. Both end with their checksum.
pub const HEADER: usize = 40;

/// The fields of a group header other than its checksums.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub salt: u64,
    pub position: u64,
    pub first: u64,
    pub count: u32,
    pub length: u32,
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let read_u64 =
            |offset: usize| bytes.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes);
        let sizes = read_u64(24)?;
        let (count, length) = (sizes as u32, (sizes >> 32) as u32);
        Some(Self {
            salt: read_u64(0)?,
            position: read_u64(8)?,
            first: read_u64(16)?,
            count,
            length,
        })
    }

    /// Returns the first sequence number of the next group.
    pub fn next_seqno(&self) -> u64 {
        self.first + u64::from(self.count)
    }

    /// Returns the position of the next group.
    pub fn next_position(&self) -> usize {
        (self.position as usize + HEADER + self.length as usize).next_multiple_of(BLOCK)
    }

    /// Encodes the group, with zeros for its checksums.
    pub fn encode_group(&self, body: &[u8]) -> Vec<u8> {
        let u64_fields = [self.salt, self.position, self.first].map(u64::to_le_bytes);
        let u32_fields = [self.count, self.length, 0, 0].map(u32::to_le_bytes);
        [u64_fields.as_flattened(), u32_fields.as_flattened(), body].concat()
    }
}

/// One change in a record.
#[derive(Arbitrary, Clone, Debug)]
pub struct Change {
    pub kind: Kind,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Kind {
    Put = 1,
    Insert = 2,
    Remove = 3,
}

impl Change {
    /// Encodes the record of a commit that made `changes`.
    pub fn encode_record(changes: &[Self]) -> Vec<u8> {
        let encode = |Self { kind, key, value }: &Self| {
            let lengths = ((key.len() as u16).to_le_bytes(), (value.len() as u32).to_le_bytes());
            [&[*kind as u8][..], &lengths.0, &lengths.1, key, value].concat()
        };
        changes.iter().flat_map(encode).collect()
    }

    fn decode(record: &mut &[u8]) -> Option<Self> {
        let kind = [Kind::Put, Kind::Insert, Kind::Remove][read_le_integer(record, 1)? - 1];
        let (key, value) = (read_le_integer(record, 2)?, read_le_integer(record, 4)?);
        let (key, value) = (record.split_off(..key)?, record.split_off(..value)?);
        Some(Self { kind, key: key.to_vec(), value: value.to_vec() })
    }
}

fn read_le_integer(bytes: &mut &[u8], width: usize) -> Option<usize> {
    let digits = bytes.split_off(..width)?;
    Some(digits.iter().rfold(0, |number, &digit| number << 8 | usize::from(digit)))
}

/// Prefixes `record` with its length, as in a group's body.
pub fn prefix_with_length(record: &[u8]) -> Vec<u8> {
    [&(record.len() as u32).to_le_bytes(), record].concat()
}

/// A journal's files in order. The first starts at position 0.
#[derive(Clone)]
pub struct Segments(pub Vec<(PathBuf, Vec<u8>)>);

impl Segments {
    /// Concatenates the segments without their headers.
    pub fn concatenate(&self) -> Vec<u8> {
        self.0.iter().filter_map(|(_, file)| file.get(BLOCK..)).collect::<Vec<_>>().concat()
    }

    /// Calls `edit` on the concatenated segments, and writes the result back.
    pub fn edit(&mut self, edit: impl FnOnce(&mut [u8])) {
        let mut joined = self.concatenate();
        edit(&mut joined);
        let mut remainder = &joined[..];
        for body in self.0.iter_mut().filter_map(|(_, file)| file.get_mut(BLOCK..)) {
            body.copy_from_slice(remainder.split_off(..body.len()).expect("no length has changed"));
        }
    }

    /// Recomputes every checksum.
    pub fn repair_checksums(&mut self, salt: u64) {
        for header in self.0.iter_mut().filter_map(|(_, file)| file.first_chunk_mut()) {
            write_header_checksum(header);
        }
        // In reverse order, since a forged group may overlap later ones.
        self.edit(|journal| {
            for position in (0..journal.len()).step_by(BLOCK).rev() {
                repair_group(&mut journal[position..], salt);
            }
        });
    }

    /// Parses a valid journal into its groups, each with its changes.
    pub fn parse_groups(&self) -> Vec<(Header, Vec<Change>)> {
        let (journal, mut groups, mut position) = (self.concatenate(), Vec::new(), 0);
        while let Some(header) =
            Header::parse(&journal[position..]).filter(|header| header.first > 0)
        {
            let mut body = &journal[position + HEADER..][..header.length as usize];
            let mut changes = Vec::new();
            while let Some(length) = read_le_integer(&mut body, 4) {
                let mut record = body.split_off(..length).expect("a complete record");
                changes.extend(std::iter::from_fn(|| Change::decode(&mut record)));
            }
            position = header.next_position();
            groups.push((header, changes));
        }
        groups
    }
}

fn repair_group(bytes: &mut [u8], salt: u64) -> Option<()> {
    let length = Header::parse(bytes).filter(|header| header.salt == salt)?.length as usize;
    let (header, remainder) = bytes.split_first_chunk_mut::<HEADER>()?;
    if let Some(body) = remainder.get(..length) {
        header[32..36].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    }
    write_header_checksum(header);
    Some(())
}

fn write_header_checksum(header: &mut [u8; HEADER]) {
    let (covered, checksum) = header.split_at_mut(HEADER - 4);
    checksum.copy_from_slice(&crc32fast::hash(covered).to_le_bytes());
}

/// Copies `bytes` to `offset`, truncated at the end of `target`.
pub fn overwrite(target: &mut [u8], offset: usize, bytes: &[u8]) {
    let available = target.get_mut(offset..).unwrap_or_default();
    let length = available.len().min(bytes.len());
    available[..length].copy_from_slice(&bytes[..length]);
}
