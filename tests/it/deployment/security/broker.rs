//! A Kafka broker with several listeners for TLS and SASL, and a relay that can drop connections to the broker.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::SECRET;
use super::certificates::Certificates;
use crate::support::{KafkaServer, free_port};

/// Those who can log in with PLAIN. Each but the first lacks a right.
const USERS: [&str; 4] = ["viewkeeper", "no-source", "no-group", "no-triggers"];

/// The test itself uses the plain listener, as a super user.
pub struct Broker {
    pub server: KafkaServer,
    pub sasl_ssl: String,
    pub sasl_plaintext: String,
    pub mutual: String,
    /// Its certificate is for another host.
    pub misnamed: String,
}

impl Broker {
    pub fn running(certificates: &Certificates) -> Self {
        let mut server = KafkaServer::stopped();
        let [sasl_ssl, sasl_plaintext, mutual, misnamed] = [(); 4].map(|()| format!("127.0.0.1:{}", free_port()));
        let added = format!("LOGIN://{sasl_ssl},CLEAR://{sasl_plaintext},MUTUAL://{mutual},MISNAMED://{misnamed}");
        let protocols =
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_SSL,CLEAR:SASL_PLAINTEXT,MUTUAL:SSL,MISNAMED:SSL";
        let module = |name: &str, options: &str| format!("org.apache.kafka.common.security.{name} required {options};");
        let plain = module("plain.PlainLoginModule", &USERS.map(|user| format!("user_{user}=\"{SECRET}\"")).join(" "));
        let scram = module("scram.ScramLoginModule", "");
        let oauth = module("oauthbearer.OAuthBearerLoginModule", "unsecuredLoginStringClaim_sub=\"broker\"");
        for (name, value) in [
            ("listeners", format!("{},{added}", server.listeners()).as_str()),
            ("listener.security.protocol.map", protocols),
            ("num.network.threads", "1"),
            ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
            ("super.users", "User:ANONYMOUS"),
            ("ssl.keystore.type", "PEM"),
            ("ssl.keystore.location", &certificates.path("server.pem")),
            ("ssl.truststore.type", "PEM"),
            ("ssl.truststore.location", &certificates.path("ca.crt")),
            ("ssl.principal.mapping.rules", "RULE:^CN=(.*)$/$1/"),
            ("listener.name.mutual.ssl.client.auth", "required"),
            ("listener.name.misnamed.ssl.keystore.location", &certificates.path("elsewhere.pem")),
            ("listener.name.clear.sasl.enabled.mechanisms", "PLAIN"),
            ("listener.name.clear.plain.sasl.jaas.config", &plain),
            ("listener.name.login.sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER"),
            ("listener.name.login.plain.sasl.jaas.config", &plain),
            ("listener.name.login.scram-sha-256.sasl.jaas.config", &scram),
            ("listener.name.login.scram-sha-512.sasl.jaas.config", &scram),
            ("listener.name.login.oauthbearer.sasl.jaas.config", &oauth),
            // A connection then ends with its token, unless the client shows a new one.
            ("listener.name.login.oauthbearer.connections.max.reauth.ms", "3600000"),
        ] {
            server.set(name, value);
        }
        server.start();
        Self { server, sasl_ssl, sasl_plaintext, mutual, misnamed }
    }
}

/// Until it is mended, it hangs up on the client's first write; on the next connection, on its second; and so on.
pub struct Relay {
    pub address: String,
    dropped: Arc<AtomicUsize>,
    mended: Arc<AtomicBool>,
}

impl Relay {
    /// `writes` is how many a client makes before it has logged in.
    pub fn to(broker: &str, writes: usize) -> Self {
        let (listener, broker) = (TcpListener::bind("127.0.0.1:0").unwrap(), broker.to_owned());
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, dropped: Arc::default(), mended: Arc::default() };
        let (dropped, mended) = (relay.dropped.clone(), relay.mended.clone());
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let Ok(mut server) = TcpStream::connect(&broker) else { continue };
                let passed = match mended.load(Ordering::Relaxed) {
                    true => usize::MAX,
                    false => dropped.fetch_add(1, Ordering::Relaxed) % writes,
                };
                let (mut answers, mut back) = (server.try_clone().unwrap(), client.try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut answers, &mut back));
                std::thread::spawn(move || {
                    let (mut buffer, mut count) = (vec![0; 1 << 16], 0);
                    while let Ok(length @ 1..) = client.read(&mut buffer)
                        && count < passed
                        && server.write_all(&buffer[..length]).is_ok()
                    {
                        count += 1;
                    }
                    let _ = [client, server].map(|side| side.shutdown(Shutdown::Both));
                });
            }
        });
        relay
    }

    pub fn dropped(&self) -> usize {
        self.dropped.load(Ordering::Relaxed)
    }

    pub fn mend(&self) {
        self.mended.store(true, Ordering::Relaxed);
    }
}
