//! The three-step workflow on DBOS and on Restate, each through its Rust SDK.

use std::net::Ipv4Addr;

use anyhow::{Result, anyhow};
use restate_sdk::prelude::*;

use crate::load::{STEP_NAMES, System};

async fn run_dbos_steps(mut value: u64) -> dbos::Result<u64> {
    for name in STEP_NAMES {
        value = dbos::step(name, move || async move { Ok(value + 1) }).await?;
    }
    Ok(value)
}

pub async fn connect_dbos(database_url: &str) -> Result<System> {
    let mut config = dbos::Config::new("workflows", database_url);
    config.app_version = Some("1".into());
    if let Ok(count) = std::env::var("DBOS_MAX_CONNECTIONS") {
        config.max_connections = count.parse()?;
    }
    let dbos = dbos::DBOS::new(config);
    let workflow = dbos.register_workflow("steps", run_dbos_steps)?;
    dbos.launch().await?;
    Ok(System::new("DBOS", async move |id: String, input| {
        // The closure owns the instance, so that it keeps running.
        let _dbos = &dbos;
        let options = dbos::RunOptions { workflow_id: Some(&id), ..Default::default() };
        workflow.run_with(input, options).await.map_err(|error| anyhow!("{error}"))
    }))
}

struct Steps;

#[restate_sdk::workflow]
impl Steps {
    #[handler]
    async fn run(&self, ctx: WorkflowContext<'_>, input: u64) -> Result<u64, HandlerError> {
        let mut value = input;
        for name in STEP_NAMES {
            value = ctx.run(move || async move { Ok(value + 1) }).name(name).await?;
        }
        Ok(value)
    }
}

/// Serves the workflow on a loopback port, and registers that with the server.
pub async fn connect_restate(admin_url: &str, ingress_url: &str) -> Result<System> {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let deployment = format!(r#"{{"uri": "http://{}", "force": true}}"#, listener.local_addr()?);
    let server = HttpServer::new(Endpoint::builder().bind(Steps).build());
    tokio::spawn(server.serve_with_cancel(listener, std::future::pending::<()>()));

    let client = reqwest::Client::builder().no_proxy().build()?;
    post_json(&client, format!("{admin_url}/deployments"), deployment).await?;
    let ingress_url = ingress_url.to_owned();
    Ok(System::new("Restate", async move |id, input: u64| {
        Ok(post_json(&client, format!("{ingress_url}/Steps/{id}/run"), input.to_string())
            .await?
            .parse()?)
    }))
}

async fn post_json(client: &reqwest::Client, url: String, body: String) -> Result<String> {
    let response =
        client.post(url).header("content-type", "application/json").body(body).send().await?;
    Ok(response.error_for_status()?.text().await?)
}
