package bench.measure;

import bench.contender.Child;
import bench.contender.Site;
import bench.contender.Viewkeeper;
import bench.report.Results;
import com.mongodb.client.model.Filters;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.IntStream;
import org.bson.Document;

/** What a large pipeline costs while no record arrives. Each view joins four projections, and each topic has one partition. */
final class Idle {
    private static final int VIEWS = 50;
    private static final int PROJECTIONS = 4 * VIEWS;
    private static final int SECONDS = 30;
    private static final int START_PATIENCE_SECONDS = 300;

    private Idle() {}

    static Document measure(Site site, Viewkeeper contender) throws IOException {
        site.servers().createTopics(IntStream.range(0, PROJECTIONS).mapToObj(n -> site.name() + ".t" + n).toList(), 1);
        try {
            contender.start(spec(site));
            long started = System.currentTimeMillis();
            var markers = site.servers().mongo.getDatabase(site.name()).getCollection("_viewkeeper_views");
            while (markers.countDocuments(Filters.eq("upToDate", true)) < VIEWS) {
                contender.processes().forEach(Child::checkAlive);
                if (System.currentTimeMillis() - started > 1000L * START_PATIENCE_SECONDS) {
                    return new Document("outcome", "not up to date after " + START_PATIENCE_SECONDS + " s");
                }
                LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(500));
            }
            Meter meter = new Meter(site.servers(), contender.processes().stream().map(Child::handle).toList());
            while (System.currentTimeMillis() < meter.started + 1000L * SECONDS) {
                LockSupport.parkUntil(meter.started + 1000L * SECONDS);
            }
            Document result = meter.read();
            boolean isFresh = markers.countDocuments(Filters.eq("upToDate", true)) == VIEWS;
            return result.append("seconds", result.get("elapsedSeconds")).append("startSeconds", (meter.started - started) / 1000.0)
                    .append("peakMib", contender.processes().get(0).peakResidentMib())
                    .append("outcome", isFresh ? Results.CHECKED : "fell out of date");
        } finally {
            contender.stop();
            site.servers().remove(site.name());
        }
    }

    private static String spec(Site site) {
        StringBuilder yaml = new StringBuilder("  projections:\n");
        for (int n = 0; n < PROJECTIONS; n++) {
            yaml.append("    - {name: t%d, topic: %s.t%d, key: [id]}\n".formatted(n, site.name(), n));
        }
        yaml.append("  views:\n");
        for (int n = 0; n < VIEWS; n++) {
            List<String> embeds = IntStream.range(4 * n + 1, 4 * n + 4)
                    .mapToObj(child -> "{as: t%d, many: t%d, match: {parent_id: id}}".formatted(child, child)).toList();
            yaml.append("    - {name: v%d, from: t%d, embed: %s}\n".formatted(n, 4 * n, embeds));
        }
        return yaml.toString();
    }
}
