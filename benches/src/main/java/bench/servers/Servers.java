package bench.servers;

import com.mongodb.client.MongoClient;
import com.mongodb.client.MongoClients;
import java.net.URI;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.bson.Document;

/** The Kafka broker and the mongod that scripts/bench started and named in the environment. */
public final class Servers implements AutoCloseable {
    public static final int PARTITIONS = 4;

    public final String brokers = System.getenv("KAFKA_BROKERS");
    public final ProcessHandle broker = process("KAFKA_PID");
    public final ProcessHandle mongod = process("MONGOD_PID");
    public final MongoClient mongo = MongoClients.create(mongoUrl(""));
    private final Admin admin = Admin.create(Map.<String, Object>of("bootstrap.servers", brokers));

    public String mongoUrl(String database) {
        return "mongodb://" + URI.create(System.getenv("MONGODB_URL")).getAuthority() + "/" + database + "?w=majority";
    }

    /** Has mongod write out what earlier work left dirty, so that the next run does not pay for it. */
    public void settle() {
        mongo.getDatabase("admin").runCommand(new Document("fsync", 1));
    }

    public void createTopics(List<String> names) {
        createTopics(names, PARTITIONS);
    }

    public void createTopics(List<String> names, int partitions) {
        get(admin.createTopics(names.stream().map(name -> new NewTopic(name, partitions, (short) 1)).toList()).all());
    }

    public List<String> topicsContaining(String text) {
        return get(admin.listTopics().names()).stream().filter(name -> name.contains(text)).toList();
    }

    /** Drops the database of this name, and the topics that have it in theirs. */
    public void remove(String name) {
        mongo.getDatabase(name).drop();
        get(admin.deleteTopics(topicsContaining(name)).all());
    }

    public Map<TopicPartition, Long> endOffsets(Collection<String> topics) {
        Map<TopicPartition, OffsetSpec> wanted = new HashMap<>();
        for (String topic : topics) {
            for (int partition = 0; partition < PARTITIONS; partition++) {
                wanted.put(new TopicPartition(topic, partition), OffsetSpec.latest());
            }
        }
        Map<TopicPartition, Long> ends = new HashMap<>();
        get(admin.listOffsets(wanted).all()).forEach((partition, end) -> ends.put(partition, end.offset()));
        return ends;
    }

    /** The commits are read before the ends, so whatever the committed records caused is counted in the ends. */
    public boolean hasCommittedAll(String group, Collection<String> topics) {
        Map<TopicPartition, OffsetAndMetadata> commits = get(admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata());
        return endOffsets(topics).entrySet().stream().allMatch(end -> {
            OffsetAndMetadata commit = commits.get(end.getKey());
            return (commit == null ? 0 : commit.offset()) >= end.getValue();
        });
    }

    public boolean isStable(String group, int members) {
        try {
            var found = get(admin.describeConsumerGroups(List.of(group)).all()).get(group);
            return found.groupState() == GroupState.STABLE && found.members().size() == members;
        } catch (IllegalStateException error) {
            if (error.getCause() instanceof GroupIdNotFoundException) {
                return false;
            }
            throw error;
        }
    }

    @Override
    public void close() {
        admin.close();
        mongo.close();
    }

    private static ProcessHandle process(String variable) {
        return ProcessHandle.of(Long.parseLong(System.getenv(variable))).orElseThrow();
    }

    private static <T> T get(KafkaFuture<T> future) {
        try {
            return future.get();
        } catch (ExecutionException error) {
            throw new IllegalStateException(error.getMessage(), error.getCause());
        } catch (InterruptedException error) {
            throw new IllegalStateException(error);
        }
    }
}
