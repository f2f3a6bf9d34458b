//! An OAuth token endpoint on loopback. Its tokens are unsigned JWTs, whose subject and expiry the broker checks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::SECRET;
use crate::support::{block_on, now_ms};

/// `{"alg":"none"}`
pub const HEADER: &str = "eyJhbGciOiJub25lIn0";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Serving,
    Away,
    /// The client is no longer known.
    Revoked,
}

pub struct TokenEndpoint {
    pub url: String,
    mode: Arc<Mutex<Mode>>,
}

/// The scope chooses the token: a `brief` one lasts seconds, and a `nameless` one is of no use to the broker.
async fn issue(State(mode): State<Arc<Mutex<Mode>>>, headers: HeaderMap, body: String) -> (StatusCode, Json<Value>) {
    let mode = *mode.lock().unwrap();
    if mode == Mode::Away {
        return (StatusCode::SERVICE_UNAVAILABLE, Json(Value::Null));
    }
    let form: HashMap<_, _> = body.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let client = STANDARD.decode(headers["authorization"].to_str().unwrap().strip_prefix("Basic ").unwrap()).unwrap();
    let client = String::from_utf8(client).unwrap();
    let is_granted = match form["grant_type"] {
        "password" => form["username"] == "viewkeeper" && form["password"] == SECRET,
        other => other == "client_credentials",
    };
    if client != format!("updater:{SECRET}%2B%3A") || !is_granted || mode == Mode::Revoked {
        // As careless as an endpoint can be.
        let refusal = json!({"error": "invalid_client", "error_description": format!("{client} {body}")});
        return (StatusCode::UNAUTHORIZED, Json(refusal));
    }
    let scope = form.get("scope").copied();
    let seconds = if scope == Some("brief") { 8 } else { 3600 };
    let subject = if scope == Some("nameless") { "" } else { "viewkeeper" };
    let claims = URL_SAFE_NO_PAD.encode(json!({"sub": subject, "exp": now_ms() / 1000 + 1 + seconds}).to_string());
    (StatusCode::OK, Json(json!({"access_token": format!("{HEADER}.{claims}."), "expires_in": seconds})))
}

impl TokenEndpoint {
    pub fn start() -> Self {
        let mode = Arc::new(Mutex::new(Mode::Serving));
        let routes = Router::new().route("/realm/token", post(issue)).with_state(mode.clone());
        let address = block_on(async {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(axum::serve(listener, routes).into_future());
            address
        });
        Self { url: format!("http://{address}/realm/"), mode }
    }

    pub fn set(&self, mode: Mode) {
        *self.mode.lock().unwrap() = mode;
    }
}
