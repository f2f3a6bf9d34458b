//! Configuration (E0), start-up (E1) and internal (E7) codes.

codes! {
    FILE_UNREADABLE = "0001", Exit, "A file cannot be read",
        "A file named on the command line or in an environment variable is missing, unreadable or not in the expected format.",
        "Check the path, the file's permissions, and any location in the file that the message names.";
    PIPELINE_INVALID = "0002", Exit, "The pipeline is invalid",
        "The pipeline is not well-formed YAML or JSON, or breaks a rule of the pipeline reference.",
        "Fix the setting that the message names. The `check` command validates a file without any server.";
    VARIABLE_INVALID = "0003", Exit, "A variable is missing or invalid",
        "A required environment variable is not set, or a variable's value cannot be used.",
        "Set the variable that the message names. docs/configuration.md lists every variable.";
    KEY_CHANGED = "0004", Exit, "A projection's key changed",
        "The stored rows are identified by the old key, so rows with a different key cannot go into the same collection.",
        "Restore the old key, or give the projection a new name. A renamed projection is loaded into a new collection from the start of its topic.";
    COLLECTION_TAKEN = "0005", Exit, "A collection belongs to someone else",
        "A projection or view has the name of a collection that is already in use. Another pipeline owns the collection, this pipeline used it for something else, or it holds documents that viewkeeper did not write.",
        "Choose another name or database. A collection that no pipeline owns can be used once it is empty.";
    BAD_REQUEST = "0006", Exit, "The command cannot be carried out",
        "The command names something that does not exist, or asks for something that the current state does not allow. Nothing was changed.",
        "The message gives the reason. If the pipeline has run before, `status` shows its topics and views.";
    ACCESS_DENIED = "0007", Exit, "Credentials or rights were refused",
        "A server is reachable, but rejected the credentials, the certificate or an operation. Retrying would not help.",
        "Check the credentials, the certificates and the account's permissions on the server that the message names.";
    NOT_REPLICA_SET = "1001", Exit, "MongoDB cannot run transactions",
        "The service writes rows and checkpoints in one transaction, which needs a replica set or sharded cluster of MongoDB 6.0 or later.",
        "Start mongod with --replSet and run rs.initiate(). One node is enough.";
    HTTP_PORT = "1002", Exit, "The HTTP port cannot be opened",
        "The address for probes and metrics is already in use, or the process may not listen on it.",
        "Free the port, or set HTTP_PORT and HTTP_HOST.";
    FORMAT_NEWER = "1003", Exit, "Stored data has a newer format",
        "A later release of viewkeeper wrote this data. This release rejects the data, because it could misread or damage it.",
        "Run the release that wrote the data, or a later one.";
    SUPERSEDED = "1004", Wait, "Another version of the pipeline took over",
        "A replica with a different pipeline started after this one, as in a rolling update, or a swap has ended. This replica has stopped writing and left the consumer group. After a swap it joins again at once.",
        "Nothing to do during a rollout. Otherwise, give every replica the same pipeline.";
    SERVICE_STOPPED = "1005", NotUpToDate, "The service is not running",
        "The last replica has stopped, or no replica has confirmed the view's freshness marker for 30 seconds.",
        "Start the service. It continues from its checkpoints.";
    INTERNAL = "7001", Exit, "Internal error",
        "viewkeeper broke one of its own invariants, or found its stored state damaged. It stops rather than guess, and skips no record.",
        "Restart the service, and report the message as a bug.";
}
