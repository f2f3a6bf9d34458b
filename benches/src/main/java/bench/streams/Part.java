package bench.streams;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;

/** A row with what is embedded in it so far. It is parsed once, for its join keys; joins then only splice its JSON. */
record Part(int id, int parent, int lookup, byte[] json) {
    /** Reads Debezium's messages as well as its own form, so that a source topic can be its table's changelog. */
    static final Serde<Part> SERDE = Serdes.serdeFrom(
            (topic, part) -> part == null ? null : part.stored(),
            (topic, bytes) -> bytes == null ? null : read(bytes));

    private static final JsonFactory JSON = new JsonFactory();
    private static final int HEADER_BYTES = 13;

    Part embed(String field, byte[] value) {
        byte[] name = (",\"" + field + "\":").getBytes(UTF_8);
        ByteBuffer joined = ByteBuffer.allocate(json.length + name.length + value.length);
        return new Part(id, parent, lookup, joined.put(json, 0, json.length - 1).put(name).put(value).put((byte) '}').array());
    }

    private byte[] stored() {
        ByteBuffer bytes = ByteBuffer.allocate(HEADER_BYTES + json.length);
        return bytes.put((byte) 0).putInt(id).putInt(parent).putInt(lookup).put(json).array();
    }

    private static Part read(byte[] bytes) {
        CommitWhenIdle.noteWork();
        return bytes[0] == '{' ? fromMessage(bytes) : fromStored(bytes);
    }

    private static Part fromStored(byte[] bytes) {
        ByteBuffer header = ByteBuffer.wrap(bytes).position(1);
        return new Part(header.getInt(), header.getInt(), header.getInt(), Arrays.copyOfRange(bytes, HEADER_BYTES, bytes.length));
    }

    /** Null for a delete. */
    private static Part fromMessage(byte[] message) {
        try (JsonParser parser = JSON.createParser(message)) {
            parser.nextToken();
            while (!"after".equals(parser.nextFieldName())) {
                if (parser.nextToken() == null) {
                    throw new IOException("the message has no `after`");
                }
                parser.skipChildren();
            }
            if (parser.nextToken() == JsonToken.VALUE_NULL) {
                return null;
            }
            int start = (int) parser.currentTokenLocation().getByteOffset();
            int id = 0;
            int parent = 0;
            int lookup = 0;
            for (String column = parser.nextFieldName(); column != null; column = parser.nextFieldName()) {
                parser.nextToken();
                switch (column) {
                    case "id" -> id = parser.getIntValue();
                    case "customer_id", "order_id" -> parent = parser.getIntValue();
                    case "product_id", "category_id" -> lookup = parser.getIntValue();
                    default -> parser.skipChildren();
                }
            }
            int end = (int) parser.currentTokenLocation().getByteOffset() + 1;
            return new Part(id, parent, lookup, Arrays.copyOfRange(message, start, end));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
