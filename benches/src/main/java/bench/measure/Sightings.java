package bench.measure;

import bench.servers.Oplog;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.BitSet;
import java.util.HashMap;
import java.util.Map;
import org.bson.BsonType;
import org.bson.RawBsonDocument;

/** When each change first showed in the view, found by the `rev` columns in the writes that the oplog holds. */
final class Sightings {
    /** A field's name in BSON, with its closing zero, read as one little-endian integer. */
    private static final int REV = 'r' | 'e' << 8 | 'v' << 16;

    private final Map<Integer, Long> firstSeen = new HashMap<>();
    private final BitSet wideDocuments = new BitSet();
    private long wideEnded;

    /** Follows the changes from `firstRev` on, and `wideRev`, if there is one, into every document. */
    Sightings(Oplog oplog, int firstRev, int wideRev) {
        oplog.forEachWrite((write, time) -> {
            ByteBuffer bytes = write.getByteBuffer().asNIO().order(ByteOrder.LITTLE_ENDIAN);
            for (int at = bytes.position(); at + 1 + 2 * Integer.BYTES <= bytes.limit(); at++) {
                boolean isInteger = bytes.get(at) == BsonType.INT32.getValue() || bytes.get(at) == BsonType.INT64.getValue();
                if (!isInteger || bytes.getInt(at + 1) != REV) {
                    continue;
                }
                int rev = bytes.getInt(at + 1 + Integer.BYTES);
                if (rev == wideRev && !wideDocuments.get(id(write))) {
                    wideDocuments.set(id(write));
                    wideEnded = time;
                } else if (rev >= firstRev) {
                    firstSeen.putIfAbsent(rev, time);
                }
            }
        });
    }

    /** Long.MAX_VALUE if no write held it. */
    long firstSeen(int rev) {
        return firstSeen.getOrDefault(rev, Long.MAX_VALUE);
    }

    int wideDocuments() {
        return wideDocuments.cardinality();
    }

    /** When the last document got the wide change. */
    long wideEnded() {
        return wideEnded;
    }

    private static int id(RawBsonDocument write) {
        return write.getDocument(write.containsKey("o2") ? "o2" : "o").getNumber("_id").intValue();
    }
}
