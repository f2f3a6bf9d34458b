package bench.contender;

import bench.servers.Servers;
import bench.shop.Shop;
import bench.shop.Table;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** MongoDB's sink connector on a standalone Kafka Connect worker. It is timed from when its tasks have their partitions. */
public final class Sink implements Contender {
    /** The connector parses a string straight to BSON, which spares the tree that JsonConverter would build. */
    private static final String WORKER = """
            bootstrap.servers=%s
            listeners=http://127.0.0.1:%d
            offset.storage.file.filename=%s
            key.converter=org.apache.kafka.connect.storage.StringConverter
            value.converter=org.apache.kafka.connect.storage.StringConverter
            plugin.discovery=service_load
            offset.flush.interval.ms=1000
            consumer.max.poll.records=2000
            consumer.partition.assignment.strategy=org.apache.kafka.clients.consumer.RoundRobinAssignor
            """;
    private static final String CONNECTOR = """
            name=%s
            connector.class=com.mongodb.kafka.connect.MongoSinkConnector
            tasks.max=%d
            topics=%s
            connection.uri=%s
            database=%s
            max.batch.size=0
            """;
    /** Ordered, because a batch may hold several versions of a document. */
    private static final String FOR_VIEW = """
            collection=%s
            document.id.strategy=com.mongodb.kafka.connect.sink.processor.id.strategy.ProvidedInKeyStrategy
            delete.on.null.values=true
            bulk.write.ordered=true
            """.formatted(Shop.VIEW);
    /** Unordered is safe only because no batch of this scenario changes a row twice. */
    private static final String FOR_PROJECTIONS = """
            change.data.capture.handler=com.mongodb.kafka.connect.sink.cdc.debezium.rdbms.postgres.PostgresHandler
            bulk.write.ordered=false
            """;

    private final Site site;
    private final List<String> topics;
    private final List<Child> processes = new ArrayList<>();

    public Sink(Site site) {
        this(site, site.sources());
    }

    Sink(Site site, List<String> topics) {
        this.site = site;
        this.topics = topics;
    }

    @Override
    public String name() {
        return "sink";
    }

    @Override
    public void start(Goal goal) throws IOException {
        Servers servers = site.servers();
        Path worker = Files.writeString(site.folder().resolve("worker.properties"),
                WORKER.formatted(servers.brokers, Child.freePort(), site.folder().resolve("connect.offsets")));
        Path connector = Files.writeString(site.folder().resolve("sink.properties"), connector());
        Child child = Child.java("512m", site.folder().resolve("connect.log"),
                "org.apache.kafka.connect.cli.ConnectStandalone", worker.toString(), connector.toString());
        processes.clear();
        processes.add(child);
        child.awaitStart(() -> servers.isStable(group(), Servers.PARTITIONS));
    }

    @Override
    public List<Child> processes() {
        return processes;
    }

    @Override
    public boolean hasDrained(long time) {
        return site.servers().hasCommittedAll(group(), topics);
    }

    private String group() {
        return "connect-" + site.name();
    }

    private String connector() {
        StringBuilder text = new StringBuilder(CONNECTOR.formatted(site.name(), Servers.PARTITIONS, String.join(",", topics),
                site.servers().mongoUrl(site.name()), site.name()));
        if (site.hasView()) {
            return text.append(FOR_VIEW).toString();
        }
        for (Table table : Table.values()) {
            text.append("topic.override.%s.collection=%s\n".formatted(table.topic(site.name()), table.label));
        }
        return text.append(FOR_PROJECTIONS).toString();
    }
}
