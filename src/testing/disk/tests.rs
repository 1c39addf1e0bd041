use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use super::contents::SECTOR_SIZE;
use super::*;
use crate::env::{Access, BLOCK_SIZE, DirectoryHandle, File};

const DIR: &str = "/d";
const PATH_A: &str = "/d/a";
const PATH_B: &str = "/d/b";

/// Returns a disk on which `PATH_A` durably holds `bytes`, with the open directory and the open
/// file.
fn create_disk(seed: u64, bytes: &[u8]) -> (SimDisk, Box<dyn DirectoryHandle>, Box<dyn File>) {
    let disk = SimDisk::new(seed);
    disk.write(PATH_A, bytes);
    let directory = open_directory(&disk);
    let file = directory.open("a", Access::Write).unwrap();
    (disk, directory, file)
}

fn open_directory(disk: &SimDisk) -> Box<dyn DirectoryHandle> {
    disk.mount().open_directory(DIR.as_ref()).unwrap()
}

/// Returns the distinct results of `scenario` over many seeds.
fn collect_outcomes<T: Ord>(scenario: impl Fn(u64) -> T) -> BTreeSet<T> {
    (0..400).map(scenario).collect()
}

fn error_kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// Returns a character for each sector of `PATH_A`: `o` if it is all ones, `n` if all twos, and
/// otherwise `?`.
fn describe_sectors(disk: &SimDisk) -> String {
    let classify = |sector: &[u8]| match sector {
        _ if sector == [1; SECTOR_SIZE] => 'o',
        _ if sector == [2; SECTOR_SIZE] => 'n',
        _ => '?',
    };
    disk.read(PATH_A).unwrap().chunks(SECTOR_SIZE).map(classify).collect()
}

/// Formats each file as its name, `=` and its text.
fn describe_files(disk: &SimDisk) -> String {
    let entry = |path: PathBuf| {
        let text = String::from_utf8(disk.read(&path).unwrap()).unwrap();
        format!("{}={text}", path.file_name().unwrap().display())
    };
    disk.files().into_iter().map(entry).collect::<Vec<_>>().join(" ")
}

fn string_set(items: &[&str]) -> BTreeSet<String> {
    items.iter().map(|&item| item.to_owned()).collect()
}

#[test]
fn crash_keeps_loses_or_garbles_only_unsynced_sectors() {
    let outcomes = collect_outcomes(|seed| {
        let (disk, _, file) = create_disk(seed, &[1; 4 * SECTOR_SIZE]);
        file.write_at(SECTOR_SIZE as u64, &[2; 2 * SECTOR_SIZE]).unwrap();
        disk.crash();
        describe_sectors(&disk)
    });
    assert_eq!(
        outcomes,
        string_set(&["oooo", "oono", "oo?o", "onoo", "onno", "on?o", "o?oo", "o?no", "o??o"])
    );
}

#[test]
fn partial_sector_write_is_torn_but_never_randomized() {
    let outcomes = collect_outcomes(|seed| {
        let (disk, _, file) = create_disk(seed, &[1; SECTOR_SIZE]);
        file.write_at(100, &[2; 300]).unwrap();
        disk.crash();
        let bytes = disk.read(PATH_A).unwrap();
        assert!(bytes[..100] == [1; 100] && bytes[400..] == [1; 112]);
        BTreeSet::from_iter(bytes[100..400].to_vec())
    });
    assert_eq!(outcomes, [[1].into(), [2].into(), [1, 2].into()].into());
}

#[test]
fn unsynced_growth_may_be_lost_in_whole_or_in_part() {
    let lengths = collect_outcomes(|seed| {
        let (disk, _, file) = create_disk(seed, &[1; SECTOR_SIZE]);
        file.write_at(SECTOR_SIZE as u64, &[2; 2 * SECTOR_SIZE]).unwrap();
        disk.crash();
        disk.used() as usize
    });
    assert_eq!(lengths, [SECTOR_SIZE, 2 * SECTOR_SIZE, 3 * SECTOR_SIZE].into());
}

#[test]
fn truncation_may_be_lost_until_the_file_is_synced() {
    let scenario = |seed, sync| {
        let (disk, directory, _) = create_disk(seed, b"old");
        let file = directory.create("a", Access::Write).unwrap();
        if sync {
            file.sync().unwrap();
        }
        disk.crash();
        describe_files(&disk)
    };
    assert_eq!(collect_outcomes(|seed| scenario(seed, false)), string_set(&["a=", "a=old"]));
    assert_eq!(collect_outcomes(|seed| scenario(seed, true)), string_set(&["a="]));
}

#[test]
fn synced_file_may_lose_its_name_until_its_directory_is_synced() {
    let scenario = |seed, sync| {
        let (disk, directory, _) = create_disk(seed, b"old");
        let file = directory.create("b", Access::Write).unwrap();
        file.write_at(0, b"new").unwrap();
        file.sync().unwrap();
        directory.remove("a").unwrap();
        disk.fail(Fault::SyncDir, DIR, u64::from(sync));
        assert_eq!(directory.sync().is_ok(), sync);
        disk.crash();
        describe_files(&disk)
    };
    assert_eq!(
        collect_outcomes(|seed| scenario(seed, false)),
        string_set(&["", "a=old", "b=new", "a=old b=new"])
    );
    assert_eq!(collect_outcomes(|seed| scenario(seed, true)), string_set(&["b=new"]));
}

#[test]
fn rename_replaces_atomically() {
    let outcomes = collect_outcomes(|seed| {
        let (disk, directory, _) = create_disk(seed, b"old");
        disk.write(PATH_B, "new");
        directory.rename("b", "a").unwrap();
        disk.crash();
        describe_files(&disk)
    });
    assert_eq!(outcomes, string_set(&["a=new", "a=old b=new"]));
}

#[test]
fn renamed_file_keeps_one_name_when_the_old_name_is_reused() {
    let outcomes = collect_outcomes(|seed| {
        let (disk, directory, _) = create_disk(seed, b"x");
        directory.rename("a", "b").unwrap();
        directory.create("a", Access::Write).unwrap();
        disk.crash();
        describe_files(&disk)
    });
    assert_eq!(outcomes, string_set(&["a=x", "b=x", "a= b=x"]));
}

#[test]
fn random_operations_are_deterministic_and_crash_leaves_nothing_unsynced() {
    let run = |seed| {
        let mut rng = Rng::with_seed(seed);
        let (disk, _, _) = create_disk(seed, b"");
        let mut model = Vec::new();
        // After a failed sync, the readable contents may differ from the durable ones.
        let (mut synced, mut failed) = (true, false);
        for _ in 0..60 {
            let file = open_directory(&disk).open("a", Access::Write).unwrap();
            match rng.u8(..10) {
                0 => {
                    open_directory(&disk).create("a", Access::Write).unwrap();
                    (model, synced, failed) = (Vec::new(), false, false);
                }
                1 => {
                    disk.fail(Fault::Sync, PATH_A, 0);
                    failed = file.sync().is_err();
                }
                2 | 3 => synced = file.sync().is_ok(),
                4 | 5 => {
                    disk.crash();
                    if !synced || failed {
                        (model, synced, failed) = (disk.read(PATH_A).unwrap(), true, false);
                    }
                }
                _ => {
                    let (offset, bytes) = (rng.usize(..3000), vec![rng.u8(..); rng.usize(1..1500)]);
                    file.write_at(offset as u64, &bytes).unwrap();
                    model.resize(model.len().max(offset + bytes.len()), 0);
                    model[offset..][..bytes.len()].copy_from_slice(&bytes);
                    synced = false;
                }
            }
            assert_eq!(disk.read(PATH_A).unwrap(), model, "seed {seed}");
        }
        model
    };
    for seed in 0..200 {
        assert_eq!(run(seed), run(seed));
    }
}

#[test]
fn kill_leaves_unsynced_writes_readable_but_not_durable() {
    let outcomes = collect_outcomes(|seed| {
        let (disk, _, file) = create_disk(seed, &[1; SECTOR_SIZE]);
        file.write_at(0, &[2; SECTOR_SIZE]).unwrap();
        disk.kill();
        assert_eq!(describe_sectors(&disk), "n");
        disk.crash();
        describe_sectors(&disk)
    });
    assert_eq!(outcomes, string_set(&["o", "n", "?"]));
}

#[test]
fn terminated_process_changes_nothing_and_holds_no_lock() {
    for end in [SimDisk::crash, SimDisk::kill] {
        let (disk, directory, file) = create_disk(0, b"old");
        let lock = || open_directory(&disk).lock();
        let old = lock().unwrap();
        assert_eq!(error_kind(lock()), Some(ErrorKind::WouldBlock));
        end(&disk);
        assert!(file.write_at(0, b"new").is_err() && file.sync().is_err() && file.len().is_err());
        assert!(directory.remove("a").is_err());
        assert_eq!(describe_files(&disk), "a=old");

        let new = lock().unwrap();
        drop(old);
        assert_eq!(error_kind(lock()), Some(ErrorKind::WouldBlock));
        drop(new);
        assert!(lock().is_ok());
    }
}

#[test]
fn halted_disk_fails_every_call_until_the_process_ends() {
    let (disk, _, file) = create_disk(0, b"old");
    disk.halt_after(2);
    file.write_at(0, b"new").unwrap();
    file.read_at(0, &mut [0]).unwrap();
    assert!(disk.will_halt() && !disk.is_halted());
    file.sync().unwrap();
    assert!(disk.is_halted() && file.write_at(0, b"bad").is_err() && file.len().is_err());
    assert_eq!((disk.operations(), disk.syncs()), (2, 1));
    disk.crash();
    assert!(!disk.will_halt() && open_directory(&disk).open("a", Access::Read).is_ok());
    assert_eq!(describe_files(&disk), "a=new");
}

#[test]
fn reseed_alone_determines_the_next_crash() {
    let crash = |first, second| {
        let (disk, _, file) = create_disk(first, &[1; 2 * SECTOR_SIZE]);
        file.write_at(0, &[2; 2 * SECTOR_SIZE]).unwrap();
        disk.reseed(second);
        disk.crash();
        describe_sectors(&disk)
    };
    assert_eq!(collect_outcomes(|seed| crash(seed, 0)).len(), 1);
    assert_eq!(collect_outcomes(|seed| crash(0, seed)).len(), 9);
}

#[test]
fn fault_triggers_once_and_matches_the_current_file_name() {
    let (disk, directory, file) = create_disk(0, b"x");
    let read = || file.read_at(0, &mut [0]).is_ok();
    disk.fail(Fault::Read, PATH_B, 1);
    assert!(read() && read());
    directory.rename("a", "b").unwrap();
    assert_eq!([read(), read(), read()], [true, false, true]);

    disk.fail(Fault::Open, "", 0);
    let error = directory.create("b", Access::Write).err().unwrap();
    assert_eq!(error.raw_os_error(), Some(libc::EMFILE));
    assert_eq!(describe_files(&disk), "b=x");

    disk.fail(Fault::Read, "", 0);
    disk.clear_faults();
    assert!(read());
}

#[test]
fn failed_write_leaves_a_prefix() {
    let outcomes = collect_outcomes(|seed| {
        let (disk, _, file) = create_disk(seed, b"");
        disk.fail(Fault::Write, PATH_A, 0);
        file.write_at(0, b"xyz").unwrap_err();
        describe_files(&disk)
    });
    assert_eq!(outcomes, string_set(&["a=", "a=x", "a=xy"]));
}

#[test]
fn data_dropped_by_a_failed_sync_is_readable_but_durable_only_if_rewritten() {
    let scenario = |seed, write_again| {
        let (disk, _, file) = create_disk(seed, &[1; 2 * SECTOR_SIZE]);
        file.write_at(0, &[2; 2 * SECTOR_SIZE]).unwrap();
        disk.fail(Fault::Sync, PATH_A, 0);
        file.sync().unwrap_err();
        if write_again {
            file.write_at(0, &[2; 2 * SECTOR_SIZE]).unwrap();
        }
        file.sync().unwrap();
        assert_eq!(describe_sectors(&disk), "nn");
        disk.crash();
        describe_sectors(&disk)
    };
    assert_eq!(
        collect_outcomes(|seed| scenario(seed, false)),
        string_set(&["oo", "on", "no", "nn"])
    );
    assert_eq!(collect_outcomes(|seed| scenario(seed, true)), string_set(&["nn"]));
}

#[test]
fn disk_is_usable_after_a_sync_panics() {
    let (disk, _, file) = create_disk(0, b"");
    disk.fail(Fault::Panic, PATH_A, 0);
    assert!(catch_unwind(AssertUnwindSafe(|| file.sync())).is_err());
    file.sync().unwrap();
}

#[test]
fn full_disk_rejects_growth_but_not_overwrites() {
    let (disk, _, file) = create_disk(0, b"old");
    disk.write(PATH_B, "12");
    disk.set_capacity(Some(6));
    file.write_at(3, b"!").unwrap();
    assert_eq!(error_kind(file.write_at(0, b"newer")), Some(ErrorKind::StorageFull));
    assert_eq!(describe_files(&disk), "a=old! b=12");
    disk.set_capacity(Some(5));
    file.write_at(0, b"new").unwrap();
    disk.delete(PATH_B);
    file.write_at(0, b"newer").unwrap();
    assert_eq!(disk.used(), 5);
}

#[test]
fn stalled_sync_blocks_no_other_call_and_triggers_a_fault_armed_meanwhile() {
    let (disk, directory, file) = create_disk(0, b"");
    thread::scope(|scope| {
        let stall = disk.stall_syncs(PATH_A);
        let sync = scope.spawn(|| file.sync());
        stall.wait_until_blocked();
        directory.create("b", Access::Write).unwrap().sync().unwrap();
        assert!(!sync.is_finished());
        disk.fail(Fault::Sync, PATH_A, 0);
        drop(stall);
        sync.join().unwrap().unwrap_err();
    });
}

#[test]
fn stalled_sync_fails_when_its_process_ends() {
    let (disk, _, file) = create_disk(0, b"");
    thread::scope(|scope| {
        let stall = disk.stall_syncs(PATH_A);
        let sync = scope.spawn(|| file.sync());
        stall.wait_until_blocked();
        disk.kill();
        sync.join().unwrap().unwrap_err();
    });
}

#[test]
fn removed_file_is_usable_through_its_handle() {
    let (disk, directory, file) = create_disk(0, b"old");
    disk.mount().create_directory("/d/sub/deep".as_ref()).unwrap();
    assert_eq!(directory.list().unwrap(), ["a", "sub"]);
    directory.remove("a").unwrap();
    file.write_at(4, b"x").unwrap();
    assert_eq!((*file.map().unwrap()).as_ref(), b"old\0x");
    assert_eq!(disk.read(PATH_A), None);
}

#[test]
fn invalid_calls_fail_as_on_a_real_disk() {
    let (disk, directory, file) = create_disk(0, b"old");
    let open = |access| directory.open("a", access).unwrap();
    assert_eq!(error_kind(directory.open("b", Access::Read)), Some(ErrorKind::NotFound));
    assert_eq!(error_kind(disk.mount().open_directory("/e".as_ref())), Some(ErrorKind::NotFound));
    assert_eq!(error_kind(file.read_at(1, &mut [0; 3])), Some(ErrorKind::UnexpectedEof));
    assert_eq!(error_kind(file.read_at(u64::MAX, &mut [0])), Some(ErrorKind::UnexpectedEof));
    assert_eq!(error_kind(file.write_at(u64::MAX, b"x")), Some(ErrorKind::FileTooLarge));
    assert_eq!(error_kind(open(Access::Read).write_at(0, b"x")), Some(ErrorKind::PermissionDenied));
    let blocks = open(Access::WriteBlocks);
    assert_eq!(error_kind(blocks.write_at(1, &[0; BLOCK_SIZE])), Some(ErrorKind::InvalidInput));
    blocks.write_at(0, &[0; BLOCK_SIZE]).unwrap();
}

#[test]
fn holes_take_no_capacity_and_preallocation_does() {
    let block = BLOCK_SIZE as u64;
    let (disk, directory, file) = create_disk(0, b"");
    disk.set_capacity(Some(3 * block));
    file.write_at(100 * block, &[1; BLOCK_SIZE]).unwrap();
    directory.create("b", Access::Write).unwrap().preallocate(2 * block).unwrap();
    assert_eq!(directory.available_bytes().unwrap(), 0);
    assert_eq!(error_kind(file.write_at(0, &[1; BLOCK_SIZE])), Some(ErrorKind::StorageFull));

    file.punch_hole(100 * block..101 * block).unwrap();
    file.write_at(0, &[1; BLOCK_SIZE]).unwrap();
    assert_eq!(disk.read(PATH_A).unwrap()[100 * BLOCK_SIZE..], [0; BLOCK_SIZE]);
    directory.create("b", Access::Write).unwrap();
    assert_eq!(disk.used(), block);
}
