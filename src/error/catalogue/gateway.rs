//! Codes of the gateway.

codes! {}
