//! The `baseline` system, a lower bound for a durable commit: one 4 KiB overwrite and `fdatasync`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, bail};

use crate::mode::Mode;
use crate::report::Summary;
use crate::system::{Contents, System};
use crate::trial::Trial;
use crate::workload::{Id, Relay};

const BLOCK_LEN: usize = 4096;
const BLOCK_COUNT: u64 = 4096;

pub fn run(trial: &Trial, dir: &Path) -> Result<Summary> {
    trial.measure_system(FsyncBaseline::create(dir, trial.mode)?).map(|(summary, _)| summary)
}

struct FsyncBaseline(File);

impl FsyncBaseline {
    fn write_block(&self, block: u64) -> Result<()> {
        Ok(self
            .0
            .write_all_at(&[block as u8; BLOCK_LEN], block % BLOCK_COUNT * BLOCK_LEN as u64)?)
    }
}

impl System for FsyncBaseline {
    type Ticket = ();

    fn create(dir: &Path, _: Mode) -> Result<Self> {
        // Blocks that are already written can be synced without touching the file system's journal.
        let baseline = Self(File::create_new(dir.join("floor"))?);
        (0..BLOCK_COUNT).try_for_each(|block| baseline.write_block(block))?;
        baseline.0.sync_all()?;
        Ok(baseline)
    }

    fn submit(&self, relay: &Relay) -> Result<()> {
        self.write_block(relay.send)
    }

    fn wait(&self, (): ()) -> Result<()> {
        Ok(self.0.sync_data()?)
    }

    fn drain(&self) -> Result<()> {
        Ok(())
    }

    fn close(self) -> Result<()> {
        Ok(())
    }

    fn read_contents(_: &Path, _: &[Id]) -> Result<Contents> {
        bail!("the floor stores nothing")
    }
}
