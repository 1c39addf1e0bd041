//! Benchmarks of `onceward-workflow`. The README has the method.

mod embedded;
mod load;
#[cfg(feature = "peers")]
mod peers;
mod sleepers;

use anyhow::{Result, bail};

const USAGE: &str = "usage: workflows steps [POSTGRES_URL RESTATE_ADMIN_URL RESTATE_INGRESS_URL]
       workflows sleepers RUN_COUNT";

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["sleepers", run_count] => sleepers::measure_sleepers(run_count.parse()?),
        ["steps", ref urls @ ..] => tokio::runtime::Runtime::new()?.block_on(compare_systems(urls)),
        _ => bail!(USAGE),
    }
}

async fn compare_systems(urls: &[&str]) -> Result<()> {
    let directory = create_store_directory()?;
    let mut systems = embedded::open_systems(directory.path())?;
    systems.extend(match urls {
        [] => Vec::new(),
        #[cfg(feature = "peers")]
        [postgres, admin, ingress] => {
            vec![
                peers::connect_dbos(postgres).await?,
                peers::connect_restate(admin, ingress).await?,
            ]
        }
        _ => bail!("{USAGE}\nThe URLs need the feature `peers`."),
    });
    load::print_comparison(&systems).await
}

/// The system's temporary directory may be in memory, where a sync costs nothing.
fn create_store_directory() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR"))?)
}
