//! Runs one workload on onceward and its peers, interleaved and at equal durability.

mod api_matrix;
mod async_relay;
mod check;
mod client;
mod cliffs;
mod flows;
mod handlers;
mod indexes;
mod ledger;
mod mode;
mod plot;
mod queue;
mod reads;
mod relay;
#[cfg(feature = "replication")]
mod replication;
mod report;
mod scaling;
mod space;
mod support;
mod system;
mod systems;
mod trial;
mod workload;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Record an id, rewrite a value, add a send and remove an older one, in one durable commit
    Relay(relay::Options),
    /// Accept, handle, send to a second store and retire, compared with SQLite and PostgreSQL
    Queue(queue::Options),
    /// Compare tokio tasks with blocking threads on the relay transaction
    Async(async_relay::Options),
    /// Compare random point and range reads with plain redb
    Reads(reads::Options),
    /// Compare writes with two secondary indexes, and index lookups, with SQLite
    Indexes(indexes::Options),
    /// Measure operations after a short and a long history, and two large transactions
    Cliffs(cliffs::Options),
    /// Measure the cost of priorities and fairness keys, and one message's delay behind a backlog
    Flows(flows::Options),
    /// Compare async and batch handlers with blocking ones, and measure timers and schedules
    Handlers(handlers::Options),
    /// Run the ledger example on a small and a large input file
    Ledger(ledger::Options),
    /// Measure onceward with large stores, long runs and no load
    Growth(scaling::Options),
    /// Measure how soon the files shrink after data is deleted, and what `compact` costs
    Space(space::Options),
    /// Measure each onceward API with each payload size and id format
    Width(api_matrix::Options),
    /// Measure the cost of replication, takeover, and lag and restore time beside Litestream
    #[cfg(feature = "replication")]
    Replication(replication::Options),
    /// Plot the output of `relay --json`, read from standard input
    Plot(plot::Options),
}

fn main() -> anyhow::Result<()> {
    #[cfg(feature = "observed")]
    {
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
        let level = tracing_subscriber::filter::LevelFilter::TRACE;
        tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::sink).init();
    }
    match Command::parse() {
        Command::Relay(options) => options.run(),
        Command::Queue(options) => options.run(),
        Command::Async(options) => options.run(),
        Command::Reads(options) => options.run(),
        Command::Indexes(options) => options.run(),
        Command::Cliffs(options) => options.run(),
        Command::Flows(options) => options.run(),
        Command::Handlers(options) => options.run(),
        Command::Ledger(options) => options.run(),
        Command::Growth(options) => options.run(),
        Command::Space(options) => options.run(),
        Command::Width(options) => options.run(),
        #[cfg(feature = "replication")]
        Command::Replication(options) => options.run(),
        Command::Plot(options) => options.run(),
    }
}
