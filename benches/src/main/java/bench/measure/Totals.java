package bench.measure;

import bench.contender.Child;
import bench.contender.Site;
import bench.contender.Viewkeeper;
import bench.report.Results;
import bench.servers.Feed;
import com.mongodb.client.MongoDatabase;
import com.mongodb.client.model.Filters;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Date;
import java.util.List;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.stream.IntStream;
import org.bson.Document;

/** What totals cost: one change in a large group beside one in a small group, and a load of many small groups. */
final class Totals {
    private static final int[] GROUP_SIZES = {10, 50_000};
    private static final int WARM_UP_CHANGES = 50;
    private static final int CHANGES = 300;
    private static final int PATIENCE_SECONDS = 300;
    private static final String HIDDEN = """
                - name: hidden
                  from: parent
                  embed: [{as: all, many: child, match: {parent_id: id}, hidden: true, aggregates: {rows: count, total: sum(amount)}}]
            """;
    private static final String GROUPED = """
                - name: embedded
                  from: parent
                  embed:
                    - {as: kinds, many: child, match: {parent_id: id}, group: {by: [kind], aggregates: {top: max(amount)}}}
                - name: grouped
                  from: child
                  group: {by: [parent_id], aggregates: {top: max(amount), mean: avg(amount), amounts: countDistinct(amount)}}
            """;

    private final Site site;
    private final Viewkeeper contender;
    private final MongoDatabase database;

    private Totals(Site site, Viewkeeper contender) {
        this.site = site;
        this.contender = contender;
        database = site.servers().mongo.getDatabase(site.name());
    }

    /** The median time from sending a new child until all three views show it, for each of the two groups in turn. */
    static Document change(Site site, Viewkeeper contender) throws IOException {
        Totals totals = new Totals(site, contender);
        return totals.run(GROUP_SIZES, HIDDEN + GROUPED, totals::timeChanges);
    }

    /** The time to load groups of ten under a hidden embed. */
    static Document load(Site site, Viewkeeper contender, int rows) throws IOException {
        int[] sizes = IntStream.range(0, rows / 10).map(parent -> 10).toArray();
        return new Totals(site, contender).run(sizes, HIDDEN, Document::new);
    }

    /** Loads children whose amount is 1, checks the hidden embed's totals, and then takes the step. */
    private Document run(int[] sizes, String views, Trial.Step step) throws IOException {
        site.servers().createTopics(List.of(site.name() + ".parent", site.name() + ".child"));
        try {
            try (Feed feed = new Feed(site.servers(), site.name(), 20)) {
                for (int parent = 0, child = 0; parent < sizes.length; parent++) {
                    send(feed, "parent", new Document("id", parent));
                    for (int end = child + sizes[parent]; child < end; child++) {
                        send(feed, "child", child(child, parent, 1));
                    }
                }
            }
            Date started = new Date();
            contender.start("  projections:\n    - {name: parent, topic: %s.parent, key: [id]}\n".formatted(site.name())
                    + "    - {name: child, topic: %s.child, key: [id]}\n  views:\n".formatted(site.name()) + views);
            long count = views.lines().filter(line -> line.contains("- name:")).count();
            await(100_000, () -> database.getCollection("_viewkeeper_views").countDocuments(Filters.gt("freshAsOf", started)) == count);
            double seconds = (System.currentTimeMillis() - started.getTime()) / 1000.0;
            int right = 0;
            for (Document found : database.getCollection("hidden").find()) {
                right += found.getLong("total") == sizes[found.getInteger("_id")] ? 1 : 0;
            }
            return step.run().append("seconds", seconds).append("outcome", right == sizes.length ? Results.CHECKED : "wrong totals");
        } catch (Unfinished unfinished) {
            return new Document("outcome", unfinished.outcome);
        } finally {
            contender.stop();
            site.servers().remove(site.name());
        }
    }

    private Document timeChanges() {
        double[][] millis = new double[GROUP_SIZES.length][CHANGES];
        long[] totals = Arrays.stream(GROUP_SIZES).asLongStream().toArray();
        try (Feed feed = new Feed(site.servers(), site.name(), 0)) {
            for (int change = -WARM_UP_CHANGES, amount = 2; change < CHANGES; change++) {
                for (int parent = 0; parent < GROUP_SIZES.length; parent++, amount++) {
                    Document id = new Document("_id", parent);
                    Document hidden = new Document(id).append("total", totals[parent] += amount);
                    Document embedded = new Document(id).append("kinds.top", amount);
                    Document grouped = new Document(id).append("top", amount).append("amounts", change + WARM_UP_CHANGES + 2);
                    long sent = System.nanoTime();
                    send(feed, "child", child(-amount, parent, amount));
                    await(500, () -> has("grouped", grouped) && has("embedded", embedded) && has("hidden", hidden));
                    millis[parent][Math.max(change, 0)] = (System.nanoTime() - sent) / 1e6;
                }
            }
        }
        Arrays.stream(millis).forEach(Arrays::sort);
        return new Document("smallMs", millis[0][CHANGES / 2]).append("largeMs", millis[1][CHANGES / 2]);
    }

    private boolean has(String view, Document filter) {
        return database.getCollection(view).find(filter).first() != null;
    }

    private static Document child(int id, int parent, int amount) {
        return new Document("id", id).append("parent_id", parent).append("kind", Math.floorMod(id, 5)).append("amount", amount);
    }

    private void send(Feed feed, String table, Document row) {
        feed.send(site.name() + "." + table, new Document("id", row.get("id")).toJson().getBytes(StandardCharsets.UTF_8),
                new Document("op", "c").append("before", null).append("after", row).toJson().getBytes(StandardCharsets.UTF_8));
    }

    private void await(int pollMicros, BooleanSupplier condition) {
        long deadline = System.currentTimeMillis() + 1000L * PATIENCE_SECONDS;
        while (!condition.getAsBoolean()) {
            contender.processes().forEach(Child::checkAlive);
            if (System.currentTimeMillis() > deadline) {
                throw new Unfinished("not right after " + PATIENCE_SECONDS + " s", "the totals were not as expected");
            }
            LockSupport.parkNanos(1000L * pollMicros);
        }
    }
}
