//! The updater's HTTP routes: probes, metrics, status, the status page and `wait`. All are read-only.

use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::Health;
use crate::base::error::{HTTP_PORT, Result};
use crate::base::settings::Env;
use crate::base::telemetry::metrics;
use crate::engine::monitor::gauges;

/// The liveness limit. The service's loops keep running even while Kafka or MongoDB is unreachable.
const STUCK_AFTER: Duration = Duration::from_secs(60);
const VERSION: &str = env!("CARGO_PKG_VERSION");

type Shared = State<watch::Receiver<Health>>;

pub async fn listen(env: &Env) -> Result<TcpListener> {
    let (host, port) = (env.text("HTTP_HOST").unwrap_or("0.0.0.0"), env.number("HTTP_PORT", 3000, 0..=u16::MAX)?);
    let listener = TcpListener::bind((host, port)).await;
    let listener =
        listener.map_err(|error| HTTP_PORT.error(format_args!("cannot listen on {host}:{port}: {error}")))?;
    tracing::info!(port = listener.local_addr().map_or(port, |address| address.port()), "listening");
    Ok(listener)
}

pub async fn serve(
    listener: TcpListener,
    wait: MethodRouter<watch::Receiver<Health>>,
    health: watch::Receiver<Health>,
) {
    let routes = Router::new()
        .route("/", get(super::page::show))
        .route("/-/healthz", get(healthz))
        .route("/-/ready", get(ready))
        .route("/-/check-up", get(check_up))
        .route("/-/metrics", get(prometheus))
        .route("/-/status", get(status))
        .route("/-/wait", wait);
    // Never returns: axum retries a failed accept.
    let _ = axum::serve(listener, routes.with_state(health)).await;
}

/// A probe's response. The body has the same shape as Fast Data's.
pub fn probe_response(ok: bool, problems: &[String]) -> (StatusCode, Json<Value>) {
    let (code, word) = if ok { (StatusCode::OK, "OK") } else { (StatusCode::SERVICE_UNAVAILABLE, "KO") };
    (code, Json(json!({"status": word, "name": "viewkeeper", "version": VERSION, "problems": problems})))
}

async fn healthz(State(health): Shared) -> impl IntoResponse {
    match health.borrow().last_progress.is_some_and(|last_progress| last_progress.elapsed() > STUCK_AFTER) {
        true => probe_response(false, &["the service's loops have stopped turning".to_owned()]),
        false => probe_response(true, &[]),
    }
}

async fn ready(State(health): Shared) -> impl IntoResponse {
    let health = health.borrow();
    probe_response(health.ready, if health.ready { &[] } else { &health.problems })
}

async fn check_up(State(health): Shared) -> impl IntoResponse {
    let health = health.borrow();
    let problems = health.all_problems();
    probe_response(health.ready && problems.is_empty(), &problems)
}

async fn prometheus(State(health): Shared) -> impl IntoResponse {
    let Health { status, unapplied, .. } = health.borrow().clone();
    metrics::spec_refused(unapplied.is_some());
    let of_pipeline = status.as_ref().map(gauges::render).unwrap_or_default();
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], of_pipeline + &metrics::render())
}

async fn status(State(health): Shared) -> Json<Value> {
    let health = health.borrow();
    let mut body = health.status.as_ref().map_or_else(|| json!({"topics": [], "views": []}), |status| json!(status));
    body["ready"] = json!(health.ready);
    body["problems"] = json!(health.all_problems());
    body["version"] = json!(VERSION);
    Json(body)
}
