//! What every other module uses: values, errors, the clock, liveness, settings, telemetry, text files and TLS.

pub mod clock;
pub mod error;
pub mod pulse;
pub mod settings;
pub mod telemetry;
pub mod text;
pub mod tls;
pub mod value;
