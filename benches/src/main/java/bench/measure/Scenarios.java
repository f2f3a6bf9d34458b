package bench.measure;

import bench.Options;
import bench.contender.Contender;
import bench.contender.Contender.Goal;
import bench.contender.Sink;
import bench.contender.Site;
import bench.contender.StreamsAndSink;
import bench.contender.Viewkeeper;
import bench.report.Results;
import bench.servers.Servers;
import bench.shop.Change;
import bench.shop.Generator;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.function.Function;
import java.util.stream.Stream;
import org.bson.Document;

/** What is run, and in which order. Within each part of a round, its contenders take turns. */
public final class Scenarios {
    private final Servers servers;
    private final Options options;
    private final Results results;

    public Scenarios(Servers servers, Options options, Results results) {
        this.servers = servers;
        this.options = options;
        this.results = results;
    }

    /** The broker is a JVM too, and the first contender should not pay for its compiler. The report leaves this run out. */
    public void warmUpServers() throws IOException {
        if (options.runs() > 0 && options.has("viewkeeper")) {
            try (Trial ours = trial("viewkeeper", true, options.rows() / 10, Viewkeeper::new)) {
                ours.record("warm-up", () -> ours.load(ours.generator.snapshot()));
            }
        }
    }

    /** The live rate depends on both contenders, so viewkeeper is stopped and waits for the peer before its live steps. */
    public void view() throws IOException {
        if (Stream.of("load", "backlog", "latency", "fan-out").noneMatch(options::wants)) {
            return;
        } else if (!options.has("viewkeeper")) {
            peerView();
            return;
        }
        boolean isLive = options.wants("latency") || options.wants("fan-out");
        try (Trial ours = trial("viewkeeper", true, options.rows(), Viewkeeper::new)) {
            loadAndBacklogs(ours);
            if (isLive) {
                ours.record("sustained", () -> sustained(ours));
            }
            ours.contender.stop();
            peerView();
            if (isLive) {
                ours.record("latency", () -> {
                    ours.contender.start(Goal.LATENCY);
                    ours.warmUp(List.of());
                    return new Live(ours, rate()).quiet(options.latencySeconds());
                });
            }
            if (options.wants("fan-out")) {
                ours.record("fan-out", () -> new Live(ours, rate()).duringFanOut());
            }
        }
    }

    public void floor() throws IOException {
        if (options.wants("load") && options.has("floor")) {
            String name = uniqueName("floor");
            Floor floor = new Floor(servers, name, new Generator(options.rows(), options.seed()).shop);
            results.add("load", "floor", floor.view().append("outcome", Results.CHECKED));
            results.add("load-rows", "floor", floor.projections().append("outcome", Results.CHECKED));
            servers.remove(name);
        }
    }

    public void tenth() throws IOException {
        if (options.wants("tenth") && options.has("viewkeeper")) {
            try (Trial ours = trial("viewkeeper", true, options.rows() / 10, Viewkeeper::new)) {
                ours.record("tenth", () -> ours.load(ours.generator.snapshot()));
            }
        }
    }

    public void projections() throws IOException {
        projections("viewkeeper", Viewkeeper::new);
        projections("sink", Sink::new);
    }

    private void projections(String contender, Function<Site, Contender> create) throws IOException {
        if (!options.wants("projections") || !options.has(contender)) {
            return;
        }
        try (Trial trial = trial(contender, false, options.projectionRows(), create)) {
            trial.record("inserts", () -> {
                List<Change> rows = trial.generator.snapshot();
                trial.contender.start(Goal.THROUGHPUT);
                trial.warmUp(rows.subList(0, rows.size() / 6));
                return trial.backlog(rows.subList(rows.size() / 6, rows.size()));
            });
            trial.record("updates", () -> trial.backlog(trial.generator.updates(options.projectionRows() / 3)));
        }
    }

    private void peerView() throws IOException {
        if (!options.has("streams") || Stream.of("load", "backlog", "latency").noneMatch(options::wants)) {
            return;
        }
        try (Trial peer = trial("streams", true, options.rows(), site -> new StreamsAndSink(site, options.commitMs()))) {
            loadAndBacklogs(peer);
            if (options.wants("latency")) {
                peer.record("sustained", () -> sustained(peer));
                peer.record("latency", () -> new Live(peer, rate()).quiet(options.latencySeconds()));
            }
        }
    }

    private void loadAndBacklogs(Trial trial) throws IOException {
        trial.record("load", () -> trial.load(trial.generator.snapshot()));
        if (options.wants("backlog")) {
            trial.record("uniform", () -> trial.backlog(trial.generator.mixed(options.rows() / 10, false)));
            trial.record("skewed", () -> trial.backlog(trial.generator.mixed(options.rows() / 10, true)));
        }
    }

    /** The rate at which a contender clears a short backlog, with the settings that its latency is measured with. */
    private Document sustained(Trial trial) throws IOException {
        trial.contender.start(Goal.LATENCY);
        trial.warmUp(trial.generator.mixed(options.rows() / 40, false));
        return trial.backlog(trial.generator.mixed(options.rows() / 50, false));
    }

    /** Fixed by the first live run, so that all of them can be compared. */
    private int rate() {
        if (options.rate() > 0) {
            return options.rate();
        }
        double earlier = Stream.of("streams", "viewkeeper").mapToDouble(name -> results.median("latency", name, "rate"))
                .filter(Double::isFinite).findFirst().orElse(0);
        double slower = Stream.of("streams", "viewkeeper").mapToDouble(name -> results.median("sustained", name, "perSecond"))
                .filter(Double::isFinite).min().orElseThrow();
        return (int) (earlier > 0 ? earlier : Math.max(1, slower / 2));
    }

    private Trial trial(String contender, boolean hasView, int rows, Function<Site, Contender> create) throws IOException {
        String name = uniqueName(contender);
        Path folder = Files.createDirectories(options.out().toAbsolutePath().resolve(name));
        Site site = new Site(servers, name, folder, hasView);
        return new Trial(site, create.apply(site), rows, options, results);
    }

    private static String uniqueName(String contender) {
        return contender + System.currentTimeMillis();
    }
}
