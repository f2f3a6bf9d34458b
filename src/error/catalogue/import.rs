//! Codes of the import.

codes! {}
