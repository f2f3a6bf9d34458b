//! Warns at start-up about Fast Data's environment variables that are set but that viewkeeper ignores.

use crate::base::error::VARIABLE_IGNORED;
use crate::base::settings::Env;
use crate::base::telemetry;

/// Variable names, separated by spaces, and what replaces them.
const IGNORED: [(&str, &str); 17] = [
    ("KAFKA_USE_LATEST_DEQUEUE_STRATEGY", "a new projection always starts at the beginning of its topic"),
    ("KAFKA_CONSUMER_MAX_WAIT_TIME", "set fetch.wait.max.ms in KAFKA_PROPERTIES"),
    ("KAFKA_CONNECTION_TIMEOUT_MS", "set socket.connection.setup.timeout.ms in KAFKA_PROPERTIES"),
    ("PRODUCER_COMPRESSION PRODUCER_MAX_BATCH_SIZE", "set compression.type or batch.num.messages in KAFKA_PROPERTIES"),
    ("KAFKA_MESSAGE_ADAPTER KAFKA_ADAPTER_FOLDER", "set `format` on each projection"),
    ("INVARIANT_TOPIC_MAP", "set `topic` on each projection"),
    ("DELETE_MECHANISM", "set `deletes` on each projection"),
    ("USE_UPSERT", "every insert and update is an upsert"),
    (
        "FORCE_CHECK_ON_OFFSET USE_POS_AS_COUNTER",
        "an older record never overwrites a newer; `orderBy` says which is older",
    ),
    ("SYSTEM_OF_RECORDS", "set `source` in `publish`"),
    ("GENERATE_KAFKA_PROJECTION_UPDATES KAFKA_PROJECTION_UPDATES_FOLDER", "set `publish` on each projection"),
    (
        "SEND_SV_UPDATE_TO_KAFKA KAFKA_SV_UPDATE_TOPIC ADD_BEFORE_AFTER_CONTENT SV_UPDATE_VERSION",
        "set `publish` on the view",
    ),
    ("UPSERT_STRATEGY DELETE_STRATEGY", "a view's document is replaced whole, and removed with its root"),
    (
        "PROJECTIONS_CHANGES_ENABLED PROJECTIONS_CHANGES_COLLECTION_NAME USE_AUTOMATIC_STRATEGIES \
         STRATEGIES_MAX_EXEC_TIME_MS STRATEGIES_FOLDER PROJECTION_CHANGES_SCHEMA_FOLDER \
         GENERATE_KAFKA_PROJECTION_CHANGES KAFKA_PROJECTION_CHANGES_FOLDER",
        "there are no strategies or projection changes, since triggers follow from each view's joins",
    ),
    (
        "CONFIG_FILE_PATH ER_SCHEMA_FOLDER MAP_TABLE_FOLDER CAST_FUNCTIONS_FOLDER",
        "the pipeline takes these files' place; see `viewkeeper import fast-data`",
    ),
    (
        "LOGGING_UNMAPPED_FIELDS COLLECTION_NAME_UNMAPPED_FIELDS_STORAGE",
        "a column outside `columns` is not recorded, and a failed cast halts unless it says `or null`",
    ),
    ("COMMIT_MESSAGE_LOGGING_INTERVAL", "commits are not logged; see `viewkeeper status` and the metrics"),
];

/// Logs only the names, because a value may be a secret.
pub fn warn_of_variables(env: &Env) {
    for (names, instead) in IGNORED {
        for name in names.split(' ').filter(|name| env.text(name).is_some()) {
            telemetry::report(&VARIABLE_IGNORED.error(format_args!("{name} is ignored: {instead}")), None);
        }
    }
}
