package bench.streams;

import static java.nio.charset.StandardCharsets.UTF_8;

import bench.shop.Table;
import java.io.IOException;
import java.io.Reader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.KTable;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.state.KeyValueStore;

/** The peer: the nested view as a Kafka Streams topology. Its arguments are a properties file, the topics' prefix and the output topic. */
public final class JoinApplication {
    /** Printed once start-up is over. */
    public static final String RUNNING = "The topology is running";

    private static final String KEY_START = "{\"id\":";
    /** Writes ids as Debezium does, so that aggregates are partitioned like the source topics and join without a further shuffle. */
    private static final Serde<Integer> KEYS = Serdes.serdeFrom(
            (topic, id) -> id == null ? null : (KEY_START + id + "}").getBytes(UTF_8),
            (topic, key) -> key == null ? null
                    : Integer.valueOf(new String(key, KEY_START.length(), key.length - KEY_START.length() - 1, UTF_8)));

    private final StreamsBuilder builder = new StreamsBuilder();
    private final String prefix;

    private JoinApplication(String prefix, String output, boolean commitsWhenIdle) {
        this.prefix = prefix;
        // Inner joins spare the half-filled results that left joins would send. The shop has no dangling references.
        KTable<Integer, Part> products = table(Table.PRODUCT).join(table(Table.CATEGORY), Part::lookup,
                (product, category) -> product.embed("category", category.json()), store("products", Part.SERDE));
        KTable<Integer, Part> lines = table(Table.ORDER_LINE).join(products, Part::lookup,
                (line, product) -> line.embed("product", product.json()), store("lines", Part.SERDE));
        // Stored, because regrouping needs the very value that was sent before, to take a moved order from its old customer.
        KTable<Integer, Part> orders = table(Table.ORDERS).leftJoin(byParent(lines, "lines-by-order"),
                (order, children) -> order.embed("lines", Children.array(children)), store("full-orders", Part.SERDE));
        KStream<String, byte[]> documents = table(Table.CUSTOMER)
                .leftJoin(byParent(orders, "orders-by-customer"),
                        (customer, children) -> customer.embed("orders", Children.array(children)).json())
                .toStream((id, document) -> "{\"_id\":" + id + "}");
        (commitsWhenIdle ? documents.processValues(CommitWhenIdle<String, byte[]>::new) : documents)
                .to(output, Produced.with(Serdes.String(), Serdes.ByteArray()));
    }

    public static void main(String[] arguments) throws IOException {
        // Foreign-key joins would otherwise spend their time on a warning for each result with an older timestamp.
        System.setProperty("org.slf4j.simpleLogger.log.org.apache.kafka.streams.kstream.internals.KTableSource", "error");
        Properties settings = new Properties();
        try (Reader file = Files.newBufferedReader(Path.of(arguments[0]))) {
            settings.load(file);
        }
        boolean commitsWhenIdle = Long.parseLong(settings.getProperty("commit.interval.ms")) > 1000;
        JoinApplication application = new JoinApplication(arguments[1], arguments[2], commitsWhenIdle);
        KafkaStreams streams = new KafkaStreams(application.builder.build(settings), settings);
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.RUNNING) {
                System.out.println(RUNNING);
            } else if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }

    private KTable<Integer, Part> table(Table table) {
        return builder.table(table.topic(prefix), Consumed.with(KEYS, Part.SERDE), store(table.label, Part.SERDE));
    }

    private static KTable<Integer, Children> byParent(KTable<Integer, Part> parts, String name) {
        return parts.groupBy((id, part) -> KeyValue.pair(part.parent(), part), Grouped.with(name, KEYS, Part.SERDE))
                .aggregate(Children::new, (parent, part, all) -> all.add(part), (parent, part, all) -> all.remove(part),
                        store(name, Children.SERDE));
    }

    private static <V> Materialized<Integer, V, KeyValueStore<Bytes, byte[]>> store(String name, Serde<V> values) {
        return Materialized.<Integer, V, KeyValueStore<Bytes, byte[]>>as(name).withKeySerde(KEYS).withValueSerde(values);
    }
}
