//! The order service. An order takes two commits:
//!
//! 1. The request claims its key, reserves the pens, and stages the charge.
//! 2. The charge's retirement records the sale or releases the pens, and stores the key's reply.

use std::path::Path;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use onceward::{BoxError, Engine, Envelope, Failure, Outcome, Retirement, Table, Transaction};
use onceward_http::{Api, Client, Idempotency, KeyedRequest, Progress, Refusal, Reply};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const CENTS_PER_PEN: u64 = 150;
const INITIAL_STOCK: u64 = 50_000;

const TOTALS: Table<str, Totals> = Table::new("books");

#[derive(Default, Serialize, Deserialize)]
struct Totals {
    /// Sold, or reserved for a pending charge.
    pens_taken: u64,
    paid: u64,
    declined: u64,
    cents: u64,
}

#[derive(Deserialize)]
struct Order {
    pens: std::num::NonZeroU16,
}

#[derive(Serialize, Deserialize)]
struct Charge {
    cents: u64,
    pens: u64,
}

pub fn open(dir: &Path, provider_url: &str) -> Result<Router, BoxError> {
    let provider = Api::new(&Client::new()?, &format!("{provider_url}/charges"))?;
    let engine =
        Engine::builder(dir).destination("provider", provider).on_retired(settle_order).open()?;
    let keys = Idempotency::open(&engine)?;
    Ok(Router::new()
        .route("/orders", post(place_order).with_state(keys))
        .route("/books", get(get_totals).with_state(engine)))
}

async fn place_order(
    State(keys): State<Idempotency>,
    request: KeyedRequest,
) -> Result<Reply, Refusal> {
    // A real shop would identify the customer from a credential.
    let customer = request.headers().get("x-customer").and_then(|name| name.to_str().ok());
    let customer = customer.ok_or(Refusal::malformed("the X-Customer header is missing"))?;
    let pens = u64::from(request.json::<Order>()?.pens.get());
    let charge = json!(Charge { cents: pens * CENTS_PER_PEN, pens }).to_string();

    keys.run(customer, &request, |tx, id| {
        if tx.update(TOTALS, "all", |totals| totals.pens_taken += pens)?.pens_taken > INITIAL_STOCK
        {
            return Err(Refusal::new(
                StatusCode::UNPROCESSABLE_ENTITY,
                "not enough pens are in stock",
            ));
        }
        tx.send("provider", Envelope::new(id.child("charge")?, charge.clone()))?;
        Ok(Progress::Started(Reply::json(StatusCode::ACCEPTED, &json!({ "status": "charging" }))?))
    })
    .await
}

fn settle_order(retired: &Retirement, tx: &mut Transaction) -> Result<(), Failure> {
    let Charge { cents, pens } = serde_json::from_slice(retired.message.payload())?;
    let (status, body) = match &retired.outcome {
        Outcome::Delivered { reply } => {
            tx.update(TOTALS, "all", |totals| {
                totals.paid += 1;
                totals.cents += cents;
            })?;
            let receipt: Value = serde_json::from_slice(reply)?;
            (StatusCode::CREATED, json!({ "status": "paid", "charge": receipt["charge"] }))
        }
        Outcome::Rejected { .. } => {
            tx.update(TOTALS, "all", |totals| {
                totals.declined += 1;
                totals.pens_taken -= pens;
            })?;
            (StatusCode::PAYMENT_REQUIRED, json!({ "status": "declined" }))
        }
        // The card may have been charged, so the pens stay reserved until the dead letter is replayed.
        Outcome::DeadLettered(_) | Outcome::Withdrawn => return Ok(()),
    };
    Idempotency::finish(tx, retired.message.id(), Reply::json(status, &body)?)?;
    Ok(())
}

async fn get_totals(State(engine): State<Engine>) -> Result<Reply, Refusal> {
    let totals = engine.snapshot()?.get(TOTALS, "all")?.unwrap_or_default();
    Ok(Reply::json(StatusCode::OK, &totals)?)
}
