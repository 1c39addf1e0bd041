//! The stored bytes of the data file.

use std::path::Path;

use super::pages::Pages;
use super::write_back::WriteBackFile;
use crate::env::BLOCK_SIZE;
use crate::golden_tests::{bytes, padded};
use crate::store::golden_tests::IDENTITY;
use crate::testing::SimDisk;

const PATH: &str = "index";

#[test]
fn superblock_checksums_and_page_have_the_expected_bytes() {
    let encode_copies = |body: &str, crcs: [&str; 2]| {
        crcs.map(|crc| [padded(body, BLOCK_SIZE - 4), bytes(crc)].concat()).concat()
    };
    let superblock = "'ONCEWIDX' 01000000 1112131415161718 2122232425262728
                      0020000000000000 0050000000000000 0100000000000000 'redb'";
    let page = padded("'page'", BLOCK_SIZE);
    let superblocks = encode_copies(superblock, ["1995ec38", "1a95ec38"]);
    let checksums = encode_copies("a5ebbc12", ["8a40c6b2", "8940c6b2"]);
    let stored = [superblocks, checksums, page.clone()].concat();

    let disk = SimDisk::new(0);
    let open_file = || WriteBackFile::new(disk.open_file(PATH), Path::new(PATH));
    disk.write(PATH, []);
    let pages = Pages::create(open_file(), IDENTITY, 1);
    pages.set_len(0x2000);
    pages.write(0, b"redb").unwrap();
    pages.write(0x1000, &page).unwrap();
    pages.sync().unwrap();
    pages.file.flush().unwrap();
    assert_eq!(disk.read(PATH).unwrap(), stored);

    disk.write(PATH, stored);
    let pages = Pages::open(open_file()).unwrap();
    let read = |offset, length| {
        let mut out = vec![0; length];
        pages.read(offset, &mut out).map(|()| out).unwrap()
    };
    assert_eq!((pages.identity(), pages.len()), (IDENTITY, 0x2000));
    assert_eq!((read(0, 4), read(0x1000, BLOCK_SIZE)), (b"redb".to_vec(), page));
}
