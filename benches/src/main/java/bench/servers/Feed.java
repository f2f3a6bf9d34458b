package bench.servers;

import bench.shop.Commit;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Stands in for Debezium. Closing it waits until Kafka has everything. */
public final class Feed implements AutoCloseable {
    private final String prefix;
    private final KafkaProducer<byte[], byte[]> producer;
    private volatile Exception failure;

    public Feed(Servers servers, String prefix, int lingerMs) {
        this.prefix = prefix;
        // With several requests in flight, a new partition can refuse the first batch and take the second, for good.
        Map<String, Object> settings = Map.of("bootstrap.servers", servers.brokers, "compression.type", "lz4",
                "linger.ms", lingerMs, "batch.size", 64 << 10, "max.in.flight.requests.per.connection", 1);
        producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    public void send(Commit commit) {
        commit.writeTo(this::send, prefix);
    }

    @Override
    public void close() {
        producer.close();
        if (failure != null) {
            throw new IllegalStateException("Kafka refused a change", failure);
        }
    }

    public void send(String topic, byte[] key, byte[] value) {
        producer.send(new ProducerRecord<>(topic, key, value), (sent, error) -> {
            if (error != null) {
                failure = error;
            }
        });
    }
}
