//! Codes (E003x) with which `wait` and `/-/wait` fail.

codes! {
    WAIT_TIMED_OUT = "0030", Exit, "The view did not catch up in time",
        "The timeout ended before the view was known to hold the transaction, or all that was in Kafka. The message says what was missing. The route answers 504.",
        "Wait again, or read from the source. If the transaction is never found, check its id, and that it changed a table that the connector captures.";
    WAIT_BLOCKED = "0031", Exit, "A halt or a pause holds the view back",
        "The view is not known to hold what was waited for, and cannot catch up while a topic or a view is halted or paused. The route answers 409.",
        "Run `viewkeeper status`, which names the halt or the pause and the next command.";
    TOO_MANY_WAITERS = "0032", Exit, "Too many requests are waiting",
        "The replica already has MAX_WAITERS open requests to /-/wait. The route answers 429.",
        "Try again, or ask another replica. If it happens often, find out why the views lag, or raise MAX_WAITERS.";
    WAIT_INTERRUPTED = "0033", Exit, "The wait was interrupted",
        "The replica is starting or stopping, or another version of the pipeline has taken over, as at the end of a swap. The route answers 503.",
        "Wait again. Give the command the pipeline that runs now.";
}
