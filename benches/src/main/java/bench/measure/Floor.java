package bench.measure;

import bench.servers.Servers;
import bench.shop.Shop;
import bench.shop.Table;
import com.mongodb.client.MongoCollection;
import com.mongodb.client.MongoDatabase;
import com.mongodb.client.model.Indexes;
import com.mongodb.client.model.InsertManyOptions;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.stream.Stream;
import org.bson.BsonBinaryWriter;
import org.bson.BsonDocument;
import org.bson.BsonInt32;
import org.bson.Document;
import org.bson.RawBsonDocument;
import org.bson.codecs.BsonDocumentCodec;
import org.bson.codecs.EncoderContext;
import org.bson.io.BasicOutputBuffer;

/** What MongoDB alone takes: finished documents, encoded beforehand, inserted in unordered batches. */
final class Floor {
    private static final int BATCH = 1000;
    private static final BsonDocumentCodec CODEC = new BsonDocumentCodec();
    private static final Map<Table, List<String>> JOIN_COLUMNS = Map.of(
            Table.PRODUCT, List.of("category_id"),
            Table.ORDERS, List.of("customer_id"),
            Table.ORDER_LINE, List.of("order_id", "product_id"));

    private final Servers servers;
    private final MongoDatabase database;
    private final Shop shop;

    Floor(Servers servers, String name, Shop shop) {
        this.servers = servers;
        this.shop = shop;
        database = servers.mongo.getDatabase(name);
    }

    Document view() {
        Document result = time(inserts(Shop.VIEW, shop.rows(Table.CUSTOMER).map(customer -> shop.document(customer.id()))));
        Check.view(database, shop);
        return result;
    }

    /** The rows that a view is built from, with the indexes that its joins need. */
    Document projections() {
        List<Runnable> inserts = new ArrayList<>();
        for (Table table : Table.values()) {
            for (String column : JOIN_COLUMNS.getOrDefault(table, List.of())) {
                database.getCollection(table.label).createIndex(Indexes.ascending(column));
            }
            inserts.addAll(inserts(table.label, shop.rows(table).map(row -> row.columns().append("_id", new BsonInt32(row.id())))));
        }
        Document result = time(inserts);
        Check.projections(database, shop);
        return result;
    }

    private List<Runnable> inserts(String name, Stream<BsonDocument> documents) {
        MongoCollection<RawBsonDocument> collection = database.getCollection(name, RawBsonDocument.class);
        List<RawBsonDocument> encoded = documents.map(Floor::encode).toList();
        List<Runnable> inserts = new ArrayList<>();
        for (int at = 0; at < encoded.size(); at += BATCH) {
            List<RawBsonDocument> batch = encoded.subList(at, Math.min(at + BATCH, encoded.size()));
            inserts.add(() -> collection.insertMany(batch, new InsertManyOptions().ordered(false)));
        }
        return inserts;
    }

    /** Copied, since the encoder's own buffer is a kibibyte at least. */
    private static RawBsonDocument encode(BsonDocument document) {
        BasicOutputBuffer buffer = new BasicOutputBuffer();
        CODEC.encode(new BsonBinaryWriter(buffer), document, EncoderContext.builder().build());
        return new RawBsonDocument(buffer.toByteArray());
    }

    private Document time(List<Runnable> inserts) {
        ExecutorService writers = Executors.newFixedThreadPool(Servers.PARTITIONS);
        try {
            servers.settle();
            Meter meter = new Meter(servers, List.of(ProcessHandle.current()));
            inserts.stream().map(insert -> CompletableFuture.runAsync(insert, writers)).toList().forEach(CompletableFuture::join);
            Document result = meter.read();
            return result.append("seconds", result.get("elapsedSeconds"));
        } finally {
            writers.shutdownNow();
        }
    }
}
