//! A bank with a primary and a warm standby, replicated to a MinIO that it starts. Under load, the
//! primary is killed and its directory deleted ten times, and the books still agree.
//!
//! ```sh
//! cargo run -p onceward-replication --example failover
//! ```
//!
//! `bank.rs` is the service. The other files only test it.

mod bank;
mod minio;
mod supervisor;

fn main() -> Result<(), onceward::BoxError> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, server, dir] => bank::run_node(server.parse()?, dir.as_ref()),
        _ => {
            let server = minio::Minio::start()?;
            supervisor::run_failovers(server.address, 10)
        }
    }
}
