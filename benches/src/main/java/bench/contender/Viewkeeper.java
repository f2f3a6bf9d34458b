package bench.contender;

import bench.shop.Shop;
import bench.shop.Table;
import bench.shop.Transaction;
import java.io.IOException;
import java.io.InputStream;
import java.net.ConnectException;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.TopicPartition;
import org.bson.Document;

/** viewkeeper with its default settings. It is timed from its launch. */
public final class Viewkeeper implements Contender {
    public static final String OURS = "viewkeeper";
    /** One replica of the release that the present code is compared with. */
    public static final String EARLIER = "earlier";
    /** Two replicas that share the partitions. */
    public static final String PAIR = "pair";
    /** One replica whose source has `transactionTopic`, so that it applies whole transactions. */
    public static final String WHOLE = "whole";

    private static final String VIEWS = """
              views:
                - name: %s
                  from: customer
                  embed:
                    - {as: orders, many: orders, match: {customer_id: id}, sort: [id]}
                    - {as: orders.lines, many: order_line, match: {order_id: id}, sort: [id]}
                    - {as: orders.lines.product, one: product, match: {id: product_id}}
                    - {as: orders.lines.product.category, one: category, match: {id: category_id}}
            """.formatted(Shop.VIEW);

    private final Site site;
    private final String name;
    private final List<Child> processes = new ArrayList<>();
    private int port;

    /** `name` is OURS, EARLIER, PAIR or WHOLE. */
    public Viewkeeper(Site site, String name) {
        this.site = site;
        this.name = name;
    }

    /** The program that a contender of this name runs. */
    public static String binary(String name) {
        return System.getenv(name.equals(EARLIER) ? "VIEWKEEPER_EARLIER" : "VIEWKEEPER");
    }

    @Override
    public String name() {
        return name;
    }

    /** The settings are the same for every goal, so a running replica is left alone. */
    @Override
    public void start(Goal goal) throws IOException {
        if (processes.isEmpty()) {
            start(spec());
        }
    }

    public void start(String spec) throws IOException {
        Path pipeline = Files.writeString(site.folder().resolve("pipeline.yaml"),
                "apiVersion: viewkeeper.dev/v1alpha1\nkind: Pipeline\nmetadata: {name: bench}\nspec:\n" + spec);
        for (int replica = 1; replica <= (name.equals(PAIR) ? 2 : 1); replica++) {
            port = Child.freePort();
            // The Java clients' session timeout, so that it keeps its partitions while it is frozen, as the peers do.
            Map<String, String> environment = Map.of("MONGODB_URL", site.servers().mongoUrl(site.name()),
                    "KAFKA_GROUP_ID", site.name(), "KAFKA_SESSION_TIMEOUT_MS", "45000",
                    "HTTP_HOST", "127.0.0.1", "HTTP_PORT", Integer.toString(port));
            processes.add(new Child(List.of(binary(name), "run", "-f", pipeline.toString()), environment,
                    site.folder().resolve("viewkeeper-" + replica + ".log")));
        }
    }

    @Override
    public List<Child> processes() {
        return processes;
    }

    @Override
    public boolean hasDrained(long time) throws IOException {
        if (!site.hasView()) {
            Map<TopicPartition, Long> applied = appliedOffsets();
            return site.servers().endOffsets(site.sources()).entrySet().stream()
                    .allMatch(end -> applied.getOrDefault(end.getKey(), 0L) >= end.getValue());
        }
        Document fresh = new Document("_id", Shop.VIEW).append("freshAsOf", new Document("$gt", new Date(time)));
        return site.servers().mongo.getDatabase(site.name()).getCollection("_viewkeeper_views").find(fresh).first() != null;
    }

    private String spec() {
        StringBuilder yaml = new StringBuilder();
        if (name.equals(WHOLE)) {
            yaml.append("  sources: [{name: shop, transactionTopic: %s}]\n".formatted(Transaction.topic(site.name())));
        }
        yaml.append("  projections:\n");
        for (Table table : Table.values()) {
            yaml.append("    - {name: %s, topic: %s, key: [id]}\n".formatted(table.label, table.topic(site.name())));
        }
        return yaml.append(site.hasView() ? VIEWS : "").toString();
    }

    private Map<TopicPartition, Long> appliedOffsets() throws IOException {
        Map<TopicPartition, Long> offsets = new HashMap<>();
        var request = (HttpURLConnection) URI.create("http://127.0.0.1:" + port + "/-/status").toURL().openConnection();
        request.setReadTimeout(30_000);
        try (InputStream body = request.getInputStream()) {
            Document status = Document.parse(new String(body.readAllBytes(), StandardCharsets.UTF_8));
            for (Document topic : status.getList("topics", Document.class, List.of())) {
                for (Document partition : topic.getList("partitions", Document.class)) {
                    if (partition.get("offset") instanceof Number offset) {
                        offsets.put(new TopicPartition(topic.getString("topic"), partition.getInteger("partition")), offset.longValue());
                    }
                }
            }
        } catch (ConnectException notListeningYet) {
            return Map.of();
        }
        return offsets;
    }
}
