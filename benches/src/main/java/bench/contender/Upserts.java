package bench.contender;

import com.mongodb.client.MongoClients;
import com.mongodb.client.MongoDatabase;
import com.mongodb.client.model.ReplaceOptions;
import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.bson.BsonDocument;

/** The floor for latency: a consumer that makes one majority upsert for each record, with no join. */
public final class Upserts implements Contender {
    private final Site site;
    private final List<Child> processes = new ArrayList<>();

    public Upserts(Site site) {
        this.site = site;
    }

    /** Takes the brokers, MongoDB's URL, the name of both the group and the database, and the topics. */
    public static void main(String[] arguments) {
        Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0], "group.id", arguments[2],
                "auto.offset.reset", "earliest", "auto.commit.interval.ms", 1000);
        MongoDatabase database = MongoClients.create(arguments[1]).getDatabase(arguments[2]);
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(arguments).subList(3, arguments.length));
            while (true) {
                consumer.poll(Duration.ofMillis(500)).forEach(record -> write(database, record));
            }
        }
    }

    private static void write(MongoDatabase database, ConsumerRecord<String, String> record) {
        if (record.value() == null) {
            return;
        }
        var table = database.getCollection(record.topic().substring(record.topic().lastIndexOf('.') + 1), BsonDocument.class);
        BsonDocument id = new BsonDocument("_id", BsonDocument.parse(record.key()).get("id"));
        if (BsonDocument.parse(record.value()).get("after") instanceof BsonDocument row) {
            table.replaceOne(id, row, new ReplaceOptions().upsert(true));
        } else {
            table.deleteOne(id);
        }
    }

    @Override
    public String name() {
        return "floor";
    }

    @Override
    public void start(Goal goal) throws IOException {
        List<String> command = new ArrayList<>(List.of(Upserts.class.getName(), site.servers().brokers,
                site.servers().mongoUrl(site.name()), site.name()));
        command.addAll(site.sources());
        processes.add(Child.java("256m", site.folder().resolve("upserts.log"), command.toArray(String[]::new)));
    }

    @Override
    public List<Child> processes() {
        return processes;
    }

    @Override
    public boolean hasDrained(long time) {
        return site.servers().hasCommittedAll(site.name(), site.sources());
    }
}
