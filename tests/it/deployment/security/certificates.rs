//! A certificate authority for one test, and the certificates that it signs.

use std::process::Command;

use tempfile::TempDir;

use super::SECRET;
use crate::support::run;

/// `ca` signs `server` (for 127.0.0.1), `elsewhere` (for another host) and `client`; `stranger` signs itself.
/// Each has a `.crt`, a `.key`, and both in a `.pem`. `locked.key` is the client's key under a password.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let all = Self(TempDir::new().unwrap());
        let openssl = |line: String| run(Command::new("openssl").args(line.split_whitespace()).current_dir(&all.0));
        let signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";
        for (name, subject, rest) in [
            ("ca", "/CN=authority", String::new()),
            ("stranger", "/CN=viewkeeper", String::new()),
            ("server", "/O=servers/CN=server", format!("{signed} -addext subjectAltName=IP:127.0.0.1")),
            ("elsewhere", "/O=servers/CN=server", format!("{signed} -addext subjectAltName=DNS:elsewhere.invalid")),
            ("client", "/CN=viewkeeper", signed.to_owned()),
        ] {
            let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout {name}.key");
            openssl(format!("req -x509 -days 2 {key} -out {name}.crt -subj {subject} {rest}")).success();
            let both = ["key", "crt"].map(|kind| std::fs::read(all.path(&format!("{name}.{kind}"))).unwrap());
            std::fs::write(all.path(&format!("{name}.pem")), both.concat()).unwrap();
        }
        openssl(format!("pkcs8 -topk8 -in client.key -out locked.key -passout pass:{SECRET}-key")).success();
        all
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).to_str().unwrap().to_owned()
    }
}
