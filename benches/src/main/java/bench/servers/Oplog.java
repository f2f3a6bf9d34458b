package bench.servers;

import com.mongodb.client.FindIterable;
import com.mongodb.client.MongoCollection;
import com.mongodb.client.model.Filters;
import java.util.List;
import org.bson.BsonDocument;
import org.bson.BsonTimestamp;
import org.bson.BsonValue;
import org.bson.Document;
import org.bson.RawBsonDocument;

/**
 * The clock that every contender is timed by: when mongod logged its writes to some collections, from the moment this
 * was made. It is read after a run, so watching costs the run nothing.
 */
public final class Oplog {
    /** Receives a write's oplog entry, and its time in milliseconds since 1970. */
    public interface Visitor {
        void visit(RawBsonDocument write, long time);
    }

    private final MongoCollection<RawBsonDocument> entries;
    private final List<String> namespaces;
    private final BsonTimestamp start;

    public Oplog(Servers servers, String database, List<String> collections) {
        entries = servers.mongo.getDatabase("local").getCollection("oplog.rs", RawBsonDocument.class);
        namespaces = collections.stream().map(collection -> database + "." + collection).toList();
        start = entries.find().sort(new Document("$natural", -1)).limit(1).first().getTimestamp("ts");
    }

    public long lastWrite() {
        RawBsonDocument last = writes().sort(new Document("$natural", -1)).limit(1).first();
        if (last == null) {
            throw new IllegalStateException("the oplog has no write to " + namespaces);
        }
        return last.getDateTime("wall").getValue();
    }

    /** Oldest first. A transaction's writes have the time of its commit. */
    public void forEachWrite(Visitor visitor) {
        writes().forEach(entry -> {
            long time = entry.getDateTime("wall").getValue();
            BsonValue inner = entry.getDocument("o").get("applyOps");
            for (BsonValue write : inner == null ? List.<BsonValue>of(entry) : inner.asArray()) {
                BsonDocument fields = write.asDocument();
                if (namespaces.contains(fields.getString("ns").getValue())) {
                    visitor.visit((RawBsonDocument) fields, time);
                }
            }
        });
    }

    /** `o.to` finds a collection that was filled under another name and then renamed. */
    private FindIterable<RawBsonDocument> writes() {
        return entries.find(Filters.and(Filters.gt("ts", start), Filters.or(
                Filters.in("ns", namespaces), Filters.in("o.applyOps.ns", namespaces), Filters.in("o.to", namespaces))));
    }
}
