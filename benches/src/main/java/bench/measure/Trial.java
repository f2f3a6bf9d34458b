package bench.measure;

import bench.Options;
import bench.contender.Child;
import bench.contender.Contender;
import bench.contender.Site;
import bench.report.Results;
import bench.servers.Feed;
import bench.servers.Oplog;
import bench.shop.Commit;
import bench.shop.Generator;
import com.mongodb.client.MongoDatabase;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import org.bson.Document;

/**
 * One contender on its own topics and database, taken through steps that each start from the state that the last one
 * left. After a step that gives no figure the state is unknown, so the rest are passed over.
 */
final class Trial implements AutoCloseable {
    /** Returns what it measured. */
    interface Step {
        Document run() throws IOException;
    }

    private static final int POLL_MS = 250;
    private static final int BULK_LINGER_MS = 20;

    final Site site;
    final Contender contender;
    final Generator generator;
    private final Options options;
    private final Results results;
    private boolean isBroken;

    Trial(Site site, Contender contender, int rows, Options options, Results results) {
        this.site = site;
        this.contender = contender;
        this.options = options;
        this.results = results;
        generator = new Generator(rows, options.seed());
        site.servers().createTopics(site.sources());
    }

    void record(String scenario, Step step) throws IOException {
        if (isBroken) {
            return;
        }
        Document result;
        try {
            result = step.run().append("outcome", Results.CHECKED);
        } catch (IOException | RuntimeException error) {
            isBroken = true;
            contender.stop();
            result = new Document("outcome", error instanceof Unfinished unfinished ? unfinished.outcome : "failed")
                    .append("detail", error.toString());
        }
        results.add(scenario, contender.name(), result);
    }

    /** Starts the contender on topics that already hold these changes. */
    Document load(List<? extends Commit> commits) throws IOException {
        produce(commits);
        site.servers().settle();
        Oplog oplog = oplog();
        contender.start(Contender.Goal.THROUGHPUT);
        return drain(meter(), oplog, commits);
    }

    /** Freezes the contender while the changes are produced, so that it meets all of them at once and stays warm. */
    Document backlog(List<? extends Commit> commits) throws IOException {
        site.servers().settle();
        Oplog oplog = oplog();
        Meter meter;
        signal("STOP");
        try {
            produce(commits);
            meter = meter();
        } finally {
            signal("CONT");
        }
        return drain(meter, oplog, commits);
    }

    /** Has the contender work through these changes, untimed. */
    void warmUp(List<? extends Commit> commits) throws IOException {
        produce(commits);
        long produced = System.currentTimeMillis();
        await(produced, () -> contender.hasDrained(produced));
    }

    /** Waits until the contender is idle, reads the meter, and only then checks the output. */
    Document finish(Meter meter) throws IOException {
        long produced = System.currentTimeMillis();
        await(meter.started, () -> contender.hasDrained(produced));
        Document result = meter.read();
        double resident = 0;
        for (Child process : contender.processes()) {
            resident += process.peakResidentMib();
        }
        if (site.hasView()) {
            Check.view(database(), generator.shop);
        } else {
            Check.projections(database(), generator.shop);
        }
        return result.append("peakMib", resident);
    }

    void checkProgress(long started) {
        contender.processes().forEach(Child::checkAlive);
        if (System.currentTimeMillis() - started > 1000L * options.capSeconds()) {
            throw new Unfinished("over the cap of " + options.capSeconds() + " s", "the contender had not finished");
        }
    }

    MongoDatabase database() {
        return site.servers().mongo.getDatabase(site.name());
    }

    Oplog oplog() {
        return new Oplog(site.servers(), site.name(), site.outputs());
    }

    Meter meter() {
        return new Meter(site.servers(), contender.processes().stream().map(Child::handle).toList());
    }

    @Override
    public void close() throws IOException {
        contender.stop();
        contender.discard();
        site.servers().remove(site.name());
    }

    private Document drain(Meter meter, Oplog oplog, List<? extends Commit> commits) throws IOException {
        Document result = finish(meter);
        int changes = commits.stream().mapToInt(commit -> commit.changes().size()).sum();
        double seconds = (oplog.lastWrite() - meter.started) / 1000.0;
        return result.append("changes", changes).append("seconds", seconds).append("perSecond", changes / seconds);
    }

    private void produce(List<? extends Commit> commits) {
        try (Feed feed = new Feed(site.servers(), site.name(), BULK_LINGER_MS)) {
            commits.forEach(feed::send);
        }
    }

    private void await(long started, Child.Condition condition) throws IOException {
        while (!condition.holds()) {
            checkProgress(started);
            LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(POLL_MS));
        }
    }

    private void signal(String name) throws IOException {
        for (Child process : contender.processes()) {
            process.signal(name);
        }
    }
}
