package bench.measure;

import bench.shop.Row;
import bench.shop.Shop;
import bench.shop.Table;
import com.mongodb.client.MongoCollection;
import com.mongodb.client.MongoDatabase;
import java.util.Map;
import java.util.function.IntFunction;
import java.util.function.UnaryOperator;
import org.bson.BsonDocument;
import org.bson.BsonInt32;
import org.bson.BsonValue;

/** Compares every document with the oracle. Bookkeeping fields, the order of fields and the width of integers may differ. */
final class Check {
    private Check() {}

    static void view(MongoDatabase database, Shop shop) {
        compare(database.getCollection(Shop.VIEW, BsonDocument.class), shop.lastId(Table.CUSTOMER), UnaryOperator.identity(),
                id -> shop.row(Table.CUSTOMER, id) == null ? null : shop.document(id));
    }

    static void projections(MongoDatabase database, Shop shop) {
        for (Table table : Table.values()) {
            compare(database.getCollection(table.label, BsonDocument.class), shop.rows(table).count(), Check::withPlainId, id -> {
                Row row = shop.row(table, id);
                return row == null ? null : row.columns().append("_id", new BsonInt32(id));
            });
        }
    }

    /** The sink's Debezium handler stores the key as `_id: {id: 7}`, and not among the columns. */
    private static BsonDocument withPlainId(BsonDocument row) {
        if (row.get("_id") instanceof BsonDocument key) {
            row.append("_id", key.get("id")).append("id", key.get("id"));
        }
        return row;
    }

    private static void compare(MongoCollection<BsonDocument> collection, long count, UnaryOperator<BsonDocument> adapt,
            IntFunction<BsonDocument> oracle) {
        long seen = 0;
        for (BsonDocument stored : collection.find().batchSize(2000)) {
            BsonDocument found = adapt.apply(stored);
            found.remove("_meta");
            found.remove("__STATE__");
            BsonDocument expected = oracle.apply(found.getNumber("_id").intValue());
            if (!same(expected, found)) {
                throw new Unfinished(Unfinished.WRONG, collection.getNamespace() + " has " + found + " but should have " + expected);
            }
            seen++;
        }
        if (seen != count) {
            throw new Unfinished(Unfinished.WRONG, collection.getNamespace() + " has " + seen + " documents but should have " + count);
        }
    }

    private static boolean same(BsonValue expected, BsonValue found) {
        if (expected == null || found == null) {
            return false;
        } else if (expected.isDocument() && found.isDocument()) {
            for (Map.Entry<String, BsonValue> field : expected.asDocument().entrySet()) {
                if (!same(field.getValue(), found.asDocument().get(field.getKey()))) {
                    return false;
                }
            }
            return expected.asDocument().size() == found.asDocument().size();
        } else if (expected.isArray() && found.isArray() && expected.asArray().size() == found.asArray().size()) {
            for (int at = 0; at < expected.asArray().size(); at++) {
                if (!same(expected.asArray().get(at), found.asArray().get(at))) {
                    return false;
                }
            }
            return true;
        }
        return expected.isInt32() && found.isInt64() ? expected.asInt32().longValue() == found.asInt64().getValue() : expected.equals(found);
    }
}
