package bench.measure;

import static bench.contender.Viewkeeper.EARLIER;
import static bench.contender.Viewkeeper.OURS;
import static bench.contender.Viewkeeper.PAIR;
import static bench.contender.Viewkeeper.WHOLE;

import bench.Options;
import bench.contender.Contender;
import bench.contender.Contender.Goal;
import bench.contender.Sink;
import bench.contender.Site;
import bench.contender.StreamsAndSink;
import bench.contender.Upserts;
import bench.contender.Viewkeeper;
import bench.report.Results;
import bench.servers.Servers;
import bench.shop.Change;
import bench.shop.Generator;
import bench.shop.Snapshot;
import bench.shop.Transaction;
import java.io.IOException;
import java.nio.file.Files;
import java.util.List;
import java.util.function.Function;

/** What is run, and in which order. Within each part of a round, its contenders take turns. */
public final class Scenarios {
    private static final int SMALL_ROWS = 50_000;
    private static final int SLOW_RATE = 40;
    private static final int WARM_UP_CHANGES = 10_000;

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
        if (options.runs() > 0 && options.has(OURS)) {
            try (Trial ours = trial(OURS, true, options.rows() / 10, site -> new Viewkeeper(site, OURS))) {
                ours.record("warm-up", () -> ours.load(ours.generator.snapshot()));
            }
        }
    }

    public void view() throws IOException {
        view(OURS, List.of("load", "backlog", "latency", "fan-out"), site -> new Viewkeeper(site, OURS));
        view(EARLIER, List.of("fan-out"), site -> new Viewkeeper(site, EARLIER));
        view(PAIR, List.of("backlog"), site -> new Viewkeeper(site, PAIR));
        view("streams", List.of("load", "backlog", "latency"), site -> new StreamsAndSink(site, options.commitMs()));
    }

    /** Takes a contender through those of its scenarios that are wanted. All of them begin with the load. */
    private void view(String contender, List<String> scenarios, Function<Site, Contender> create) throws IOException {
        List<String> wanted = scenarios.stream().filter(options::wants).toList();
        if (wanted.isEmpty() || !options.has(contender)) {
            return;
        }
        try (Trial trial = trial(contender, true, options.rows(), create)) {
            trial.record("load", () -> trial.load(trial.generator.snapshot()));
            if (wanted.contains("backlog")) {
                trial.record("uniform", () -> trial.backlog(trial.generator.mixed(options.rows() / 10, false)));
                trial.record("skewed", () -> trial.backlog(trial.generator.mixed(options.rows() / 10, true)));
            }
            if (wanted.contains("latency")) {
                latencies(trial, "latency");
            }
            if (wanted.contains("fan-out")) {
                trial.record("fan-out", () -> new Live(trial, options.rate()).duringFanOut());
            }
        }
    }

    /** Latency on a table that is small enough for MongoDB to have time to spare, beside the floor. */
    public void small() throws IOException {
        if (options.wants("small") && options.has(OURS)) {
            try (Trial ours = trial(OURS, true, SMALL_ROWS, site -> new Viewkeeper(site, OURS))) {
                ours.record("small-load", () -> ours.load(ours.generator.snapshot()));
                latencies(ours, "small");
            }
        }
        if (options.wants("small") && options.has("floor")) {
            try (Trial floor = trial("floor", false, SMALL_ROWS, Upserts::new)) {
                new Floor(servers, floor.site.name(), floor.generator.shop).projections();
                latencies(floor, "small");
            }
        }
    }

    /** A short backlog comes first, so that a JVM has compiled its code. */
    private void latencies(Trial trial, String scenario) throws IOException {
        trial.record(scenario + "-slow", () -> {
            trial.contender.start(Goal.LATENCY);
            trial.warmUp(trial.generator.mixed(WARM_UP_CHANGES, false));
            return new Live(trial, SLOW_RATE).quiet(options.latencySeconds());
        });
        trial.record(scenario, () -> new Live(trial, options.rate()).quiet(options.latencySeconds()));
    }

    /** The cost of `transactionTopic`. Both contenders get the same records, those of the transaction topic too. */
    public void transactions() throws IOException {
        boolean wantsBacklog = options.wants("transaction-backlog");
        boolean wantsLatency = options.wants("transaction-latency");
        for (String contender : List.of(OURS, WHOLE)) {
            if (!(wantsBacklog || wantsLatency) || !options.has(contender)) {
                continue;
            }
            try (Trial trial = trial(contender, true, options.rows(), site -> new Viewkeeper(site, contender))) {
                servers.createTopics(List.of(Transaction.topic(trial.site.name())), 1);
                trial.record("transaction-load", () -> trial.load(List.of(new Snapshot(trial.generator.snapshot()))));
                if (wantsBacklog) {
                    trial.record("transaction-backlog", () -> trial.backlog(trial.generator.transactions(options.transactionChanges())));
                }
                if (wantsLatency) {
                    trial.record("transaction-latency",
                            () -> new Live(trial, options.rate(), trial.generator::nextTransaction).quiet(options.latencySeconds()));
                }
            }
        }
    }

    public void totals() throws IOException {
        for (String contender : List.of(OURS, PAIR)) {
            if (options.wants("totals") && options.has(contender)) {
                Site site = site(contender, true);
                results.add("totals", contender, Totals.change(site, new Viewkeeper(site, contender)));
            }
        }
        for (String contender : List.of(OURS, EARLIER)) {
            if (options.wants("totals") && options.has(contender)) {
                Site site = site(contender, true);
                results.add("totals-load", contender, Totals.load(site, new Viewkeeper(site, contender), options.rows() / 5));
            }
        }
    }

    public void idle() throws IOException {
        for (String contender : List.of(OURS, EARLIER)) {
            if (options.wants("idle") && options.has(contender)) {
                Site site = site(contender, true);
                results.add("idle", contender, Idle.measure(site, new Viewkeeper(site, contender)));
            }
        }
    }

    public void gateway() throws IOException {
        for (String contender : List.of(OURS, EARLIER)) {
            if (options.wants("gateway") && options.has(contender)) {
                Gateway.run(servers, options, results, contender, Viewkeeper.binary(contender));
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
        if (options.wants("tenth") && options.has(OURS)) {
            try (Trial ours = trial(OURS, true, options.rows() / 10, site -> new Viewkeeper(site, OURS))) {
                ours.record("tenth", () -> ours.load(ours.generator.snapshot()));
            }
        }
    }

    public void projections() throws IOException {
        projections(OURS, site -> new Viewkeeper(site, OURS));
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

    private Trial trial(String contender, boolean hasView, int rows, Function<Site, Contender> create) throws IOException {
        Site site = site(contender, hasView);
        return new Trial(site, create.apply(site), rows, options, results);
    }

    private Site site(String contender, boolean hasView) throws IOException {
        String name = uniqueName(contender);
        return new Site(servers, name, Files.createDirectories(options.out().toAbsolutePath().resolve(name)), hasView);
    }

    private static String uniqueName(String contender) {
        return contender + System.currentTimeMillis();
    }
}
