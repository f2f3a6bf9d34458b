//! Codes (E002x) for `erase`.

codes! {
    VALUES_REMAIN = "0020", Exit, "An erased row's values may remain",
        "The row is erased in its projection, and its old records cannot bring it back. But the views, unsent events or unused collections that the message lists may still hold its values.",
        "Start the service, resume or mend the views, let the events be sent, or run `drop-unused`. Then run the same `erase` again, until it exits with 0.";
}
