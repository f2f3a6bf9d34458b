//! The gateway's codes (E31xx).

codes! {
    POST_UNAUTHENTICATED = "3101", Warn, "The gateway does not know the token",
        "The request has no bearer token, or one that is not in the tokens file. The gateway answers 401 and takes none of its records.",
        "Send the header `Authorization: Bearer TOKEN` with a token from GATEWAY_TOKENS_FILE.";
    POST_FORBIDDEN = "3102", Warn, "The token may not post to the topic",
        "The token's entry does not list the topic. The gateway answers 403 and takes none of the request's records.",
        "Add the topic to the token's `topics` in GATEWAY_TOKENS_FILE.";
    POST_TOPIC_UNKNOWN = "3103", Warn, "The topic is not in the gateway's pipeline",
        "No projection reads the topic. The gateway answers 404 and takes none of the request's records.",
        "Check the topic's name. The gateway reads its pipeline when it starts, so restart it after adding a projection.";
    POST_TOO_LARGE = "3104", Warn, "A request is too large",
        "The body has too many bytes or records. The gateway answers 413 and takes none of them.",
        "Split the records over several requests, and send each after the one before has been answered.";
    POST_RECORD_TOO_LARGE = "3105", Warn, "A posted record is too large for its topic",
        "Kafka would refuse the record. The gateway answers 413 and takes none of the request's records.",
        "Make the record smaller, or raise the topic's max.message.bytes and let the gateway DescribeConfigs on the topic.";
    POST_MALFORMED = "3106", Warn, "A request's body is malformed",
        "The body is not one JSON record or JSON Lines, or a record's `key`, `value` or `eventTime` is missing or of the wrong kind. The gateway answers 400 and takes none of its records.",
        "Mend the line that the answer names. A record reads {\"key\": {...}, \"value\": {...} or null, \"eventTime\": optional RFC 3339 text}.";
    POST_RECORD_UNUSABLE = "3107", Warn, "A posted record does not suit its projection",
        "The record would have halted its topic, or is not a change to exactly one row. The gateway answers 400 and takes none of the request's records.",
        "Mend the line that the answer names, or the projection. `viewkeeper explain` describes any code in the message.";
    POST_TO_AVRO = "3108", Warn, "The topic is in Avro",
        "The gateway writes JSON, which the readers of an Avro topic do not expect. It answers 415 and takes none of the request's records.",
        "Give this source a topic and a projection of its own, in JSON.";
    POST_TOO_SLOW = "3109", Warn, "A request's body came too slowly",
        "The body was not complete in time. The gateway answers 408 and takes none of its records.",
        "Send the request again, with fewer records if the link is slow.";
    GATEWAY_BUSY = "3110", Wait, "The gateway is busy",
        "The requests under way hold all the memory that is set aside for bodies. The gateway answers 503.",
        "Send the request again after the seconds in Retry-After.";
    SPOOL_FULL = "3111", Wait, "The spool is at its size limit",
        "Records have come faster than Kafka took them. The gateway answers 503 and keeps all that it has accepted.",
        "Send the request again after the seconds in Retry-After. If it lasts, /-/check-up says why the spool does not drain; or raise GATEWAY_SPOOL_MAX_BYTES.";
    SPOOL_UNWRITABLE = "3112", Wait, "The spool cannot be written",
        "The spool's disk is full or failing. The gateway answers 503 and keeps all that it has accepted.",
        "Send the request again after the seconds in Retry-After. Free or grow the volume of GATEWAY_SPOOL_DIR.";
    FORWARDING_BLOCKED = "3113", Wait, "Kafka refuses the gateway's records",
        "A topic does not exist, the gateway lacks a right or its login is refused, or the topic does not take a spooled record. Spooled records are kept. Unless it is the login, the gateway answers 503 for that topic.",
        "Create the topic, or mend the right or the topic's setting that the message names. Senders should try again after the seconds in Retry-After.";
    TOKENS_NOT_RELOADED = "3114", Warn, "The changed tokens file cannot be used",
        "The file is missing or invalid, so the gateway goes on with the tokens that it last read. None of them is revoked.",
        "Mend the place in GATEWAY_TOKENS_FILE that the message names. To revoke every token, write `[]`.";
    SPOOL_IN_USE = "3115", Exit, "Another gateway uses the spool",
        "A running process holds the lock of the spool's directory.",
        "Give each gateway a GATEWAY_SPOOL_DIR of its own.";
    SPOOL_UNUSABLE = "3116", Exit, "The spool cannot be opened",
        "The spool's directory cannot be created or written, or its files are damaged. The gateway does not start an empty spool in their place.",
        "Check GATEWAY_SPOOL_DIR, its permissions and its disk. Moving a damaged spool away gives up the records in it.";
    ROUTE_UNKNOWN = "3117", Warn, "The gateway has no such route",
        "The path or the method is not part of the gateway's API. It answers 404 or 405.",
        "Records go to POST /v1/topics/TOPIC. GET /v1/openapi.json describes the API.";
}
