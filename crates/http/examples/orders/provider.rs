//! A mock payment provider. Like a real one, it charges once for each `Idempotency-Key`.

use std::path::Path;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use onceward::{BoxError, Engine, Table};
use onceward_http::{Idempotency, KeyedRequest, Progress, Refusal, Reply};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// A larger charge is declined.
const CARD_LIMIT_CENTS: u64 = 1_000;

const TOTALS: Table<str, Totals> = Table::new("books");

#[derive(Default, Serialize, Deserialize)]
struct Totals {
    charges: u64,
    cents: u64,
}

#[derive(Deserialize)]
struct Charge {
    cents: u64,
}

pub fn open(dir: &Path) -> Result<Router, BoxError> {
    let engine = Engine::open(dir)?;
    let keys = Idempotency::open(&engine)?;
    Ok(Router::new()
        .route("/charges", post(create_charge).with_state(keys))
        .route("/books", get(get_totals).with_state(engine)))
}

async fn create_charge(
    State(keys): State<Idempotency>,
    request: KeyedRequest,
) -> Result<Reply, Refusal> {
    let Charge { cents } = request.json()?;
    keys.run("the shop", &request, |tx, _| {
        if cents > CARD_LIMIT_CENTS {
            let reply = Reply::new(StatusCode::PAYMENT_REQUIRED, "over the card's limit");
            return Ok(Progress::Done(reply));
        }
        let totals = tx.update(TOTALS, "all", |totals| {
            totals.charges += 1;
            totals.cents += cents;
        })?;
        let receipt = json!({ "charge": format!("ch_{}", totals.charges) });
        Ok(Progress::Done(Reply::json(StatusCode::CREATED, &receipt)?))
    })
    .await
}

async fn get_totals(State(engine): State<Engine>) -> Result<Reply, Refusal> {
    let totals = engine.snapshot()?.get(TOTALS, "all")?.unwrap_or_default();
    Ok(Reply::json(StatusCode::OK, &totals)?)
}
