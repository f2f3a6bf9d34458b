//! A mock of Confluent's schema registry, because neither Maven Central nor conda-forge has the real one. It follows
//! the documented API for the two routes that the service uses, over TLS and with basic authentication.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use openssl::asn1::Asn1Time;
use openssl::ssl::{SslAcceptor, SslMethod};
use openssl::x509::extension::SubjectAlternativeName;
use openssl::x509::{X509, X509Name};
use openssl::{hash::MessageDigest, pkey::PKey, rsa::Rsa};
use serde_json::{Value, json};

use crate::support::Fixture;

const USERNAME: &str = "reader";
pub const PASSWORD: &str = "open: sesame";

#[derive(Clone, Copy)]
pub enum State {
    Up,
    HangsUp,
    /// A proxy in front of it answers 404, which says nothing about the schema.
    Unrouted,
}

pub struct Registry {
    url: String,
    certificate: Vec<u8>,
    state: Arc<AtomicU8>,
}

impl Registry {
    /// Serves these answers by path until the tests end.
    pub fn start(answers: HashMap<String, Value>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}/api/", listener.local_addr().unwrap());
        let (tls, certificate) = self_signed().unwrap();
        let state = Arc::new(AtomicU8::new(State::Up as u8));
        let shared = state.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                serve(connection, &tls, shared.load(Ordering::SeqCst), &answers);
            }
        });
        Self { url, certificate, state }
    }

    /// Points the service at this registry.
    pub fn configure(&self, fixture: &mut Fixture) {
        let certificate = fixture.write("registry.pem", &self.certificate);
        fixture.set_env("SCHEMA_REGISTRY_URL", &self.url);
        fixture.set_env("SCHEMA_REGISTRY_USERNAME", USERNAME);
        fixture.set_env("SCHEMA_REGISTRY_PASSWORD", PASSWORD);
        fixture.set_env("SCHEMA_REGISTRY_CA_FILE", certificate.to_str().unwrap());
    }

    pub fn set(&self, state: State) {
        self.state.store(state as u8, Ordering::SeqCst);
    }
}

fn serve(connection: TcpStream, tls: &SslAcceptor, state: u8, answers: &HashMap<String, Value>) -> Option<()> {
    let mut stream = tls.accept(connection).ok().filter(|_| state != State::HangsUp as u8)?;
    let head: Vec<_> =
        BufReader::new(&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = head.first()?.split([' ', '?']).nth(1)?.strip_prefix("/api")?;
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}")));
    let (status, body) = match answers.get(path) {
        _ if state == State::Unrouted as u8 => (404, json!("no route")),
        _ if !head.iter().any(|line| line.ends_with(&login)) => {
            (401, json!({"error_code": 401, "message": "Unauthorized"}))
        }
        Some(answer) => (200, answer.clone()),
        None => (404, json!({"error_code": 40403, "message": "Schema not found"})),
    };
    let body = body.to_string();
    write!(stream, "HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()
}

fn self_signed() -> Result<(SslAcceptor, Vec<u8>), openssl::error::ErrorStack> {
    let key = PKey::from_rsa(Rsa::generate(2048)?)?;
    let mut name = X509Name::builder()?;
    name.append_entry_by_text("CN", "registry")?;
    let name = name.build();
    let mut certificate = X509::builder()?;
    certificate.set_version(2)?;
    certificate.set_subject_name(&name)?;
    certificate.set_issuer_name(&name)?;
    certificate.set_pubkey(&key)?;
    certificate.set_not_before(&*Asn1Time::from_unix(0)?)?;
    certificate.set_not_after(&*Asn1Time::days_from_now(1)?)?;
    let address = SubjectAlternativeName::new().ip("127.0.0.1").build(&certificate.x509v3_context(None, None))?;
    certificate.append_extension(address)?;
    certificate.sign(&key, MessageDigest::sha256())?;
    let certificate = certificate.build();
    let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls())?;
    tls.set_private_key(&key)?;
    tls.set_certificate(&certificate)?;
    Ok((tls.build(), certificate.to_pem()?))
}
