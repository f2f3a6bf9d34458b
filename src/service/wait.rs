//! The route `/-/wait`: its parameters, its limits and its answers. The work is done in `engine::wait`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::Health;
use crate::base::error::{
    BAD_REQUEST, Error, Result, TOO_MANY_WAITERS, WAIT_BLOCKED, WAIT_INTERRUPTED, WAIT_TIMED_OUT,
};
use crate::base::settings::Env;
use crate::engine::wait::{self, Request};

const MAX_TIMEOUT: Duration = Duration::from_secs(60);
const PARAMETERS: [&str; 4] = ["view", "transaction", "source", "timeout"];

pub fn route(env: &Env) -> Result<MethodRouter<watch::Receiver<Health>>> {
    let limit = env.number("MAX_WAITERS", 500, 1..=10_000)?;
    let places = Arc::new(Semaphore::new(limit));
    // The server drops this future when its client disconnects, which frees the place.
    Ok(get(async move |State(health): State<watch::Receiver<Health>>, RawQuery(query): RawQuery| {
        let waits = health.borrow().waits.clone();
        let outcome = async {
            let request = request(query.as_deref())?;
            let full = |_| TOO_MANY_WAITERS.error(format_args!("{limit} requests are waiting on this replica"));
            let _place = places.try_acquire().map_err(full)?;
            waits.ok_or_else(|| WAIT_INTERRUPTED.error("the replica is starting"))?.wait(&request).await?;
            Ok(request)
        };
        response(outcome.await)
    }))
}

/// Refuses unknown parameters: a misspelt `transaction` would otherwise end the wait too early.
fn request(query: Option<&str>) -> Result<Request> {
    let mut url = reqwest::Url::parse("http://localhost").expect("valid");
    url.set_query(query);
    let mut given = BTreeMap::new();
    for (name, value) in url.query_pairs() {
        let unknown =
            || BAD_REQUEST.error(format_args!("{name:?} is none of the parameters {}", PARAMETERS.join(", ")));
        let name = PARAMETERS.into_iter().find(|known| *known == name).ok_or_else(unknown)?;
        if given.insert(name, value.into_owned()).is_some() {
            return Err(BAD_REQUEST.error(format_args!("the parameter {name} is given twice")));
        }
    }
    Ok(Request {
        view: given.remove("view").ok_or_else(|| BAD_REQUEST.error("the parameter view is missing"))?,
        transaction: given.remove("transaction"),
        source: given.remove("source"),
        began: Instant::now(),
        timeout: wait::timeout(given.get("timeout").map_or(wait::DEFAULT_TIMEOUT_SECONDS, |text| text), MAX_TIMEOUT)?,
    })
}

fn status(error: &Error) -> StatusCode {
    match () {
        () if error.is(BAD_REQUEST) => StatusCode::BAD_REQUEST,
        () if error.is(WAIT_BLOCKED) => StatusCode::CONFLICT,
        () if error.is(TOO_MANY_WAITERS) => StatusCode::TOO_MANY_REQUESTS,
        () if error.is(WAIT_TIMED_OUT) => StatusCode::GATEWAY_TIMEOUT,
        () => StatusCode::SERVICE_UNAVAILABLE,
    }
}

fn response(outcome: Result<Request>) -> impl IntoResponse + use<> {
    let (status, body) = match outcome {
        Ok(request) => (StatusCode::OK, json!({"view": request.view, "transaction": request.transaction})),
        Err(error) => {
            (status(&error), json!({"code": error.code.id, "message": error.message, "hint": error.code.hint}))
        }
    };
    (status, [(header::CACHE_CONTROL, "no-store")], Json(body))
}
