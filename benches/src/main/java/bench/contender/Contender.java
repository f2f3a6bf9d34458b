package bench.contender;

import java.io.IOException;
import java.util.List;

/** Something that turns a site's topics into its collections. */
public interface Contender {
    /** What a contender may tune itself for. */
    enum Goal { THROUGHPUT, LATENCY }

    String name();

    /** Returns at the moment from which the contender is timed. */
    void start(Goal goal) throws IOException;

    List<Child> processes();

    /** Whether it has written everything that was in Kafka at `time`, given that nothing has been produced since. */
    boolean hasDrained(long time) throws IOException;

    /** Deletes the data that it keeps outside the servers, once it has stopped for good. */
    default void discard() throws IOException {}

    default void stop() {
        processes().forEach(Child::stop);
    }
}
