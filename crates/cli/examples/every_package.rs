//! One order through every package: a replicated shop runs a workflow, which sends over HTTP to a
//! warehouse, which passes a parcel on through NATS. It starts `nats-server`, from the `PATH`.
//!
//! The release check builds it outside the checkout, from the packages and from a git URL.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use onceward::{BoxError, Engine, Envelope, Failure, Inbox, MessageId};
use onceward_cli::ControlSocket;
use onceward_dashboard::Dashboard;
use onceward_http::{Access, Client, Peer, PeerRouter, Server};
use onceward_nats::{Partitions, async_nats};
use onceward_replication::{Replication, RestorePoint};
use onceward_workflow::{Context, Workflow, Workflows};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const ORDER: Workflow<String, ()> = Workflow::new("order");

async fn run_order(ctx: Context, item: String) -> Result<(), Failure> {
    ctx.send("warehouse", Envelope::new(ctx.derive_id("ship")?, item)).await?;
    Ok(())
}

struct Broker(Child);

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

async fn serve_router(router: onceward_http::axum::Router) -> Result<SocketAddr, BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(Server::new(router).serve(listener));
    Ok(address)
}

async fn fetch_page(address: SocketAddr, path: &str) -> Result<String, BoxError> {
    let (mut stream, mut page) = (TcpStream::connect(address).await?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes()).await?;
    stream.read_to_string(&mut page).await?;
    Ok(page)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let root = tempfile::tempdir()?;
    let make_builder = |name: &str| Engine::builder(root.path().join(name));
    let port = TcpListener::bind("127.0.0.1:0").await?.local_addr()?.port().to_string();
    let mut command = Command::new("nats-server");
    command.args(["--addr", "127.0.0.1", "--port", &port, "--jetstream", "--store_dir"]);
    let _broker = Broker(command.arg(root.path()).stderr(Stdio::null()).spawn()?);
    let options = async_nats::ConnectOptions::new().retry_on_initial_connect();
    let jetstream = async_nats::jetstream::new(options.connect(format!("127.0.0.1:{port}")).await?);

    let partitions = Partitions::new("parcels", 1)?;
    jetstream.get_or_create_stream(partitions.stream_config()).await?;
    let (partition, receiver) =
        (partitions.partition(0)?, partitions.destination("any key").to_owned());
    let shipments = Inbox::new("shipments")
        .on_any(move |message, ctx| Ok(ctx.send(&receiver, &message.envelope)?));
    let builder = make_builder("warehouse").inbox(shipments).inbox(Inbox::new("parcels").pull());
    let warehouse = partition.join(builder, &jetstream)?.open()?;
    tokio::spawn(partition.consumer(&jetstream, "parcels")?.run(warehouse.clone()));
    let address =
        serve_router(PeerRouter::new(&warehouse, Access::anyone(), ["shipments"]).build()).await?;

    let replication = Replication::new(root.path().join("replica").to_string_lossy());
    let peer = Peer::new(&Client::new()?, &format!("http://{address}"), "shipments")?;
    let builder =
        make_builder("shop").replication(replication.clone()).destination("warehouse", peer);
    let shop =
        Workflows::new().register(ORDER, run_order).install(builder.control_socket()).open()?;
    ORDER.run_async(&shop, &MessageId::new("order-1")?, &"a pen".to_owned()).await?;

    let parcels = warehouse.puller("parcels")?;
    let parcel = tokio::time::timeout(Duration::from_mins(1), parcels.receive_async()).await??;
    println!("the warehouse has received {}", parcel.message().payload().escape_ascii());

    let dashboard = Dashboard::new(&shop, onceward_dashboard::Access::anyone()).into_router();
    let page = fetch_page(serve_router(dashboard).await?, "/runs").await?;
    println!("the dashboard lists the run: {}", page.contains("order-1"));

    replication.rehearse(make_builder("copy"), RestorePoint::Latest)?;
    let copy = make_builder("copy").open_passive()?;
    let output = ORDER.get_output(&copy.snapshot()?, &MessageId::new("order-1")?)?;
    println!("the replica has the result: {}", output.is_some());
    Ok(())
}
