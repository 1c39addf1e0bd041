//! An order service that charges a mock payment provider. Kill either at any moment and start it
//! again: each order is still placed once and charged once.
//!
//! ```text
//! cargo run -p onceward-http --example orders -- provider ./provider 127.0.0.1:4001
//! cargo run -p onceward-http --example orders -- shop ./shop 127.0.0.1:4000 http://127.0.0.1:4001
//!
//! curl -i 127.0.0.1:4000/orders -H 'X-Customer: ada' -H 'Idempotency-Key: first' -d '{"pens": 2}'
//! curl 127.0.0.1:4000/books 127.0.0.1:4001/books
//! ```

mod provider;
mod shop;

use std::path::Path;
use std::process::ExitCode;

use onceward::BoxError;
use onceward_http::Server;
use tokio::net::TcpListener;

const USAGE: &str = "usage: orders provider DIR ADDRESS
       orders shop DIR ADDRESS PROVIDER_URL";

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run().await else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

async fn run() -> Result<(), BoxError> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (router, address) = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["provider", dir, address] => (provider::open(Path::new(dir))?, address),
        ["shop", dir, address, provider] => (shop::open(Path::new(dir), provider)?, address),
        _ => return Err(USAGE.into()),
    };
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Server::new(router).serve(listener).await;
    Ok(())
}
