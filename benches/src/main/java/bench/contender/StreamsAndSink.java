package bench.contender;

import bench.servers.Servers;
import bench.streams.JoinApplication;
import bench.streams.SharedMemory;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.stream.Stream;

/** The Kafka Streams application feeding the sink. They are timed from when both are running. */
public final class StreamsAndSink implements Contender {
    /** A static member gets its tasks back at once after a restart. */
    private static final String SETTINGS = """
            application.id=%s
            bootstrap.servers=%s
            state.dir=%s
            num.stream.threads=%d
            rocksdb.config.setter=%s
            group.instance.id=only
            topology.optimization=all
            processing.guarantee=at_least_once
            producer.compression.type=lz4
            """;
    /** With an interval over a second the application also commits when idle, so that the end of a backlog does not wait. */
    private static final String FOR_THROUGHPUT = """
            commit.interval.ms=%d
            statestore.cache.max.bytes=268435456
            producer.linger.ms=50
            producer.batch.size=262144
            """;
    /** With no cache, a change is passed on at once and no commit holds it up. */
    private static final String FOR_LATENCY = """
            commit.interval.ms=1000
            statestore.cache.max.bytes=0
            producer.linger.ms=1
            producer.batch.size=65536
            """;

    private final Site site;
    private final int commitMs;
    private final String output;
    private final Sink sink;
    private Child application;

    public StreamsAndSink(Site site, int commitMs) {
        this.site = site;
        this.commitMs = commitMs;
        output = site.name() + ".view";
        sink = new Sink(site, List.of(output));
    }

    @Override
    public String name() {
        return "streams";
    }

    /** For a new goal only the application is restarted; the sink stays warm. */
    @Override
    public void start(Goal goal) throws IOException {
        if (application == null) {
            site.servers().createTopics(List.of(output));
            sink.start(goal);
        } else {
            application.stop();
        }
        // No more threads than partitions, so that each has a task of the last stage, which commits for it when idle.
        int threads = Math.min(Runtime.getRuntime().availableProcessors(), Servers.PARTITIONS);
        String settings = SETTINGS.formatted(site.name(), site.servers().brokers, state(), threads, SharedMemory.class.getName());
        Path file = Files.writeString(site.folder().resolve("streams-" + goal + ".properties"),
                settings + (goal == Goal.LATENCY ? FOR_LATENCY : FOR_THROUGHPUT.formatted(commitMs)));
        application = Child.java("2g", site.folder().resolve("streams-" + goal + ".log"),
                JoinApplication.class.getName(), file.toString(), site.name(), output);
        application.awaitStart(() -> application.hasLogged(JoinApplication.RUNNING));
    }

    @Override
    public List<Child> processes() {
        List<Child> all = new ArrayList<>(sink.processes());
        if (application != null) {
            all.add(0, application);
        }
        return all;
    }

    @Override
    public boolean hasDrained(long time) {
        List<String> inputs = site.servers().topicsContaining(site.name()).stream()
                .filter(topic -> !topic.endsWith("-changelog") && !topic.equals(output)).toList();
        return site.servers().hasCommittedAll(site.name(), inputs) && sink.hasDrained(time);
    }

    @Override
    public void discard() throws IOException {
        if (Files.exists(state())) {
            try (Stream<Path> files = Files.walk(state())) {
                for (Path file : files.sorted(Comparator.reverseOrder()).toList()) {
                    Files.delete(file);
                }
            }
        }
    }

    private Path state() {
        return site.folder().resolve("state");
    }
}
