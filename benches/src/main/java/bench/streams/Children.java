package bench.streams;

import java.io.ByteArrayOutputStream;
import java.nio.ByteBuffer;
import java.util.TreeMap;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;

/** The aggregate of one parent's children: the JSON of each, by id. */
final class Children {
    static final Serde<Children> SERDE = Serdes.serdeFrom(
            (topic, children) -> children == null ? null : children.stored(),
            (topic, bytes) -> bytes == null ? null : fromStored(bytes));

    private final TreeMap<Integer, byte[]> byId = new TreeMap<>();

    Children add(Part child) {
        byId.put(child.id(), child.json());
        return this;
    }

    Children remove(Part child) {
        byId.remove(child.id());
        return this;
    }

    /** A parent that never had a child has a null aggregate. */
    static byte[] array(Children children) {
        ByteArrayOutputStream json = new ByteArrayOutputStream(1024);
        json.write('[');
        if (children != null) {
            for (byte[] child : children.byId.values()) {
                if (json.size() > 1) {
                    json.write(',');
                }
                json.writeBytes(child);
            }
        }
        json.write(']');
        return json.toByteArray();
    }

    private byte[] stored() {
        int size = 0;
        for (byte[] json : byId.values()) {
            size += 2 * Integer.BYTES + json.length;
        }
        ByteBuffer bytes = ByteBuffer.allocate(size);
        byId.forEach((id, json) -> bytes.putInt(id).putInt(json.length).put(json));
        return bytes.array();
    }

    private static Children fromStored(byte[] stored) {
        Children children = new Children();
        for (ByteBuffer bytes = ByteBuffer.wrap(stored); bytes.hasRemaining(); ) {
            int id = bytes.getInt();
            byte[] json = new byte[bytes.getInt()];
            bytes.get(json);
            children.byId.put(id, json);
        }
        return children;
    }
}
