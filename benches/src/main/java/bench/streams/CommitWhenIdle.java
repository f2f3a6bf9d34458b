package bench.streams;

import java.time.Duration;
import org.apache.kafka.streams.processor.PunctuationType;
import org.apache.kafka.streams.processor.api.FixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;

/**
 * Passes records on, and has its thread commit when that has nothing to do.
 *
 * <p>A cache holds a change until the next commit, at each stage in turn. A long interval folds the most changes, but
 * would leave the end of a backlog waiting several intervals. This gives the folding without the wait.
 */
final class CommitWhenIdle<K, V> implements FixedKeyProcessor<K, V, V> {
    private static final Duration IDLE = Duration.ofMillis(200);
    private static final ThreadLocal<long[]> LAST_WORK_MS = ThreadLocal.withInitial(() -> new long[1]);

    private FixedKeyProcessorContext<K, V> context;

    /** Called for each row that is read, which every stage does. */
    static void noteWork() {
        LAST_WORK_MS.get()[0] = System.currentTimeMillis();
    }

    @Override
    public void init(FixedKeyProcessorContext<K, V> context) {
        this.context = context;
        context.schedule(IDLE, PunctuationType.WALL_CLOCK_TIME, now -> {
            if (now - LAST_WORK_MS.get()[0] >= IDLE.toMillis() / 2) {
                context.commit();
            }
        });
    }

    @Override
    public void process(FixedKeyRecord<K, V> record) {
        context.forward(record);
    }
}
