package bench.shop;

import java.util.List;

/** Changes that the connector reads together, and the records that it writes for them. */
public interface Commit {
    /** Receives a record. A tombstone's value is null. */
    interface Topics {
        void send(String topic, byte[] key, byte[] value);
    }

    List<Change> changes();

    void writeTo(Topics topics, String prefix);
}
