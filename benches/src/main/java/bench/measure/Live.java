package bench.measure;

import bench.servers.Feed;
import bench.servers.Oplog;
import bench.shop.Change;
import bench.shop.Commit;
import bench.shop.Row;
import bench.shop.Shop;
import bench.shop.Table;
import com.mongodb.client.model.Filters;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import org.bson.Document;

/**
 * Sends changes at a steady rate, and measures how long each takes to show in the view. A change is timed from when it
 * was due, so a stall that holds up the sender is not hidden. All the records of a transaction are due together with
 * its END. One instance makes one measurement.
 */
final class Live {
    private record Sent(Change change, long due) {}

    private static final int WARM_UP_MS = 15_000;
    private static final int LINGER_MS = 1;
    private static final int NO_REV = -1;

    private final Trial trial;
    private final int rate;
    private final Supplier<Commit> commits;
    private final List<Sent> sent = new ArrayList<>();
    private long started;

    /** Sends mixed changes. */
    Live(Trial trial, int rate) {
        this(trial, rate, () -> trial.generator.next(false));
    }

    /** `rate` counts changes, not commits. */
    Live(Trial trial, int rate, Supplier<Commit> commits) {
        this.trial = trial;
        this.rate = rate;
        this.commits = commits;
    }

    Document quiet(int seconds) throws IOException {
        Oplog oplog = prepare();
        Meter meter;
        try (Feed feed = feed()) {
            sendUntil(feed, () -> nextDue() >= started + WARM_UP_MS);
            meter = trial.meter();
            sendUntil(feed, () -> nextDue() >= meter.started + 1000L * seconds);
        }
        Document result = trial.finish(meter);
        return withLatencies(result, new Sightings(oplog, firstRev(), NO_REV), meter.started, Long.MAX_VALUE);
    }

    /** Counts the changes that were due between the rename of the wide category and its arrival in the last document. */
    Document duringFanOut() throws IOException {
        Oplog oplog = prepare();
        Meter meter;
        int rev;
        try (Feed feed = feed()) {
            sendUntil(feed, () -> nextDue() >= started + WARM_UP_MS);
            meter = trial.meter();
            Change rename = trial.generator.renameWideCategory();
            rev = rename.row().rev();
            feed.send(rename);
            CompletableFuture<Void> fanOut = CompletableFuture.runAsync(() -> awaitFanOut(rev, meter.started));
            sendUntil(feed, fanOut::isDone);
            // An error of the watcher's ends the feed too early to give a figure.
            if (fanOut.isCompletedExceptionally()) {
                trial.checkProgress(meter.started);
                fanOut.join();
            }
        }
        Document result = trial.finish(meter);
        Sightings sightings = new Sightings(oplog, firstRev(), rev);
        if (sightings.wideDocuments() != trial.generator.wideCustomers) {
            throw new IllegalStateException("the oplog shows the rename in " + sightings.wideDocuments() + " documents");
        }
        result.append("documents", sightings.wideDocuments()).append("seconds", (sightings.wideEnded() - meter.started) / 1000.0);
        return withLatencies(result, sightings, meter.started, sightings.wideEnded());
    }

    private Oplog prepare() {
        trial.site.servers().settle();
        return trial.oplog();
    }

    private Feed feed() {
        Feed feed = new Feed(trial.site.servers(), trial.site.name(), LINGER_MS);
        started = System.currentTimeMillis();
        return feed;
    }

    private long nextDue() {
        return started + 1000L * sent.size() / rate;
    }

    private int firstRev() {
        return sent.get(0).change().row().rev();
    }

    private void sendUntil(Feed feed, BooleanSupplier isOver) {
        while (!isOver.getAsBoolean()) {
            long due = nextDue();
            if (due > System.currentTimeMillis()) {
                LockSupport.parkUntil(due);
            } else {
                Commit commit = commits.get();
                feed.send(commit);
                commit.changes().forEach(change -> sent.add(new Sent(change, due)));
            }
        }
    }

    /** Watches 500 documents spread over the fan-out, a few at a time, which costs mongod next to nothing. */
    private void awaitFanOut(int rev, long since) {
        int documents = trial.generator.wideCustomers;
        for (int group = 0; group < 20; group++) {
            int first = group;
            List<Integer> ids = IntStream.range(0, 25).mapToObj(n -> documents - documents / 500 * (n * 20 + first)).toList();
            var stale = Filters.and(Filters.in("_id", ids), Filters.ne("orders.lines.product.category.rev", rev));
            while (trial.database().getCollection(Shop.VIEW).find(stale).limit(1).first() != null) {
                trial.checkProgress(since);
                LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(250));
            }
        }
    }

    /**
     * A change also counts as shown when a later version of its row is. Deletes leave no mark to find, nor does a row that
     * is deleted before it is ever shown; a product's change is a small fan-out, with no single time. They are load only.
     */
    private Document withLatencies(Document result, Sightings sightings, long from, long to) {
        Map<List<Object>, Long> shownAt = new HashMap<>();
        List<Long> latencies = new ArrayList<>();
        for (int at = sent.size() - 1; at >= 0; at--) {
            Row row = sent.get(at).change().row();
            long due = sent.get(at).due();
            if (sent.get(at).change().op() == 'd' || row.table() == Table.PRODUCT || due < from) {
                continue;
            }
            long shown = shownAt.merge(List.of(row.table(), row.id()), sightings.firstSeen(row.rev()), Math::min);
            if (shown == Long.MAX_VALUE && trial.generator.shop.row(row.table(), row.id()) != null) {
                throw new IllegalStateException("the oplog does not show " + row);
            } else if (shown != Long.MAX_VALUE && due <= to) {
                latencies.add(shown - due);
            }
        }
        if (latencies.isEmpty()) {
            throw new IllegalStateException("no change was timed: raise --rate");
        }
        Collections.sort(latencies);
        return result.append("rate", rate).append("changes", latencies.size()).append("p50Ms", percentile(latencies, 50))
                .append("p99Ms", percentile(latencies, 99)).append("maxMs", percentile(latencies, 100));
    }

    /** The oplog cuts its times to the millisecond, so a percentile is interpolated among the samples of its millisecond. */
    private static double percentile(List<Long> sorted, int percent) {
        int rank = (sorted.size() * percent + 99) / 100 - 1;
        long millis = sorted.get(rank);
        int first = sorted.indexOf(millis);
        return millis + (rank - first + 0.5) / (sorted.lastIndexOf(millis) - first + 1);
    }
}
