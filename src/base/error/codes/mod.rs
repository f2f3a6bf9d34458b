//! Every error code, in one file per area. Logs, `viewkeeper explain` and `docs/errors.md` all take their text from
//! here. An entry reads `NAME = "number", action, title, meaning, hint;`.

/// Declares an area's codes and lists them in `CODES`, so that none can be left out of the manual.
macro_rules! codes {
    ($($name:ident = $number:literal, $action:ident, $title:literal, $meaning:literal, $hint:literal;)*) => {
        codes! { "E": $($name = $number, $action, $title, $meaning, $hint;)* }
    };
    ($letter:literal: $($name:ident = $number:literal, $action:ident, $title:literal, $meaning:literal, $hint:literal;)*) => {
        $(pub const $name: &$crate::base::error::Code = &$crate::base::error::Code {
            id: concat!("FD_RTVU_", $letter, $number),
            action: $crate::base::error::Action::$action,
            title: $title,
            meaning: $meaning,
            hint: $hint,
        };)*
        pub(in crate::base::error::codes) const CODES: &[&$crate::base::error::Code] = &[$($name),*];
    };
}

mod cases;
mod columns;
mod erase;
mod gateway;
mod import;
mod kafka;
mod keys;
mod kubernetes;
mod message;
mod plan;
mod setup;
mod storage;
mod transactions;
mod wait;

pub use cases::*;
pub use columns::warnings::*;
pub use columns::*;
pub use erase::*;
pub use gateway::*;
pub use import::*;
pub use kafka::*;
pub use keys::*;
pub use kubernetes::*;
pub use message::*;
pub use plan::*;
pub use setup::*;
pub use storage::*;
pub use transactions::*;
pub use wait::*;

use super::Code;

/// All codes, sorted by id.
pub fn all() -> Vec<&'static Code> {
    let mut codes = [
        setup::CODES,
        plan::CODES,
        kafka::CODES,
        transactions::CODES,
        storage::CODES,
        message::CODES,
        keys::CODES,
        columns::CODES,
        columns::warnings::CODES,
        kubernetes::CODES,
        gateway::CODES,
        import::CODES,
        cases::CODES,
        erase::CODES,
        wait::CODES,
    ]
    .concat();
    codes.sort_by_key(|code| code.id);
    codes
}

/// Looks a code up, with or without its `FD_RTVU_` prefix, in any case.
pub fn find(name: &str) -> Option<&'static Code> {
    let name = name.trim().to_ascii_uppercase();
    let name = name.trim_start_matches("FD_RTVU_");
    let is_named = |id: &str| id == name || id.strip_prefix('E') == Some(name);
    all().into_iter().find(|code| code.id.strip_prefix("FD_RTVU_").is_some_and(is_named))
}
