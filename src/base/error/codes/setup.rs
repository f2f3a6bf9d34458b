//! Configuration (E0), start-up (E1) and internal (E7) codes.

codes! {
    FILE_UNREADABLE = "0001", Exit, "A file cannot be read",
        "A file named on the command line or in a variable is missing, unreadable or not in the expected format.",
        "Check the path, the file's permissions and the place that the message names.";
    PIPELINE_INVALID = "0002", Exit, "The pipeline is invalid",
        "The pipeline is not well-formed YAML or JSON, or breaks a rule of the pipeline reference.",
        "Mend the place that the message names; the `check` command tries a file without servers.";
    VARIABLE_INVALID = "0003", Exit, "A variable is missing or invalid",
        "A required environment variable is not set, or a variable's value cannot be used.",
        "Set the variable that the message names; docs/configuration.md lists them all.";
    KEY_CHANGED = "0004", Exit, "A projection's key changed",
        "The stored rows are identified by the old key, so rows under another key cannot share their collection.",
        "Put the old key back, or give the projection a new name: it is then loaded from the start of its topic into a new collection.";
    COLLECTION_TAKEN = "0005", Exit, "A collection belongs to someone else",
        "A projection or view is named after a collection that another pipeline owns, that this pipeline used for something else, or that holds documents viewkeeper did not write.",
        "Choose another name or database. An unowned collection can be used once it is empty.";
    BAD_REQUEST = "0006", Exit, "The command cannot be carried out",
        "The command names something that does not exist, or asks for something that the present state does not allow. Nothing was changed.",
        "The message says what stands in the way. For a pipeline that has run, `status` shows its topics and views.";
    ACCESS_DENIED = "0007", Exit, "Credentials or rights were refused",
        "A server answered and refused the credentials, the certificate or an operation. Waiting would not help.",
        "Check the credentials, the certificates and the account's rights on the server that the message names.";
    NOT_REPLICA_SET = "1001", Exit, "MongoDB cannot run transactions",
        "Rows and checkpoints are written in one transaction, which needs a replica set or sharded cluster of MongoDB 6.0 or later.",
        "Start mongod with --replSet and run rs.initiate(); one node will do.";
    HTTP_PORT = "1002", Exit, "The HTTP port cannot be opened",
        "The address for probes and metrics is in use or not allowed.",
        "Free the port, or set HTTP_PORT and HTTP_HOST.";
    FORMAT_NEWER = "1003", Exit, "Stored data has a newer format",
        "A later release of viewkeeper wrote this data. This one refuses it, so as not to misread or damage it.",
        "Run the release that wrote the data, or a later one.";
    SUPERSEDED = "1004", Wait, "Another version of the pipeline took over",
        "A replica with a different pipeline started after this one, as in a rolling update. This replica has stopped writing and left the consumer group.",
        "Nothing to do during a rollout. Otherwise give every replica the same pipeline.";
    SERVICE_STOPPED = "1005", Doubt, "The service is not running",
        "The last replica has stopped, or none has confirmed the view's marker for half a minute.",
        "Start the service. It goes on from its checkpoints.";
    INTERNAL = "7001", Exit, "Internal error",
        "viewkeeper broke one of its own rules, or found its bookkeeping damaged. It stops rather than guess; no record is passed.",
        "Restart the service, and report the message as a bug.";
}
