package bench.report;

import static bench.contender.Viewkeeper.EARLIER;
import static bench.contender.Viewkeeper.OURS;
import static bench.contender.Viewkeeper.PAIR;
import static bench.contender.Viewkeeper.WHOLE;

import java.util.DoubleSummaryStatistics;
import java.util.List;
import java.util.Locale;
import java.util.function.DoublePredicate;
import java.util.function.DoubleUnaryOperator;
import java.util.stream.Collectors;
import java.util.stream.DoubleStream;
import java.util.stream.Stream;
import org.bson.Document;

/** The results as Markdown tables: each target with its verdict, each scenario with its costs, and MongoDB's profile. */
final class Report {
    /** A median, NaN if there is none, and how a cell shows it. */
    private record Figure(double value, String text) {}

    private record Target(String text, DoublePredicate isMet) {}

    private static final Target NO_TARGET = new Target("none", ratio -> true);
    private static final List<List<String>> SCENARIOS = List.of(
            List.of("inserts", "Projections, inserts"), List.of("updates", "Projections, updates"),
            List.of("load", "Initial load"), List.of("load-rows", "Initial load, the projections' rows"),
            List.of("tenth", "Initial load of a tenth"), List.of("uniform", "Backlog, uniform"),
            List.of("skewed", "Backlog, skewed"), List.of("small-slow", "Few changes, 50,000 rows"),
            List.of("small", "Steady changes, 50,000 rows"), List.of("latency-slow", "Few changes"),
            List.of("latency", "Steady changes"), List.of("fan-out", "Steady changes and a fan-out"),
            List.of("transaction-load", "Transactions, initial load"), List.of("transaction-backlog", "Transactions, backlog"),
            List.of("transaction-latency", "Transactions, steady changes"),
            List.of("idle", "Idle, 200 projections and 50 views"));

    private final Results results;
    private final StringBuilder text = new StringBuilder();

    Report(Results results) {
        this.results = results;
    }

    String markdown() {
        text.append("%s rows, %d cores, Java %s. Figures are medians; n is the number of runs.\n\n"
                .formatted(number(results.rows), Runtime.getRuntime().availableProcessors(), System.getProperty("java.version")));
        header("Work", "viewkeeper", "Compared with", "Ratio", "Target", "Verdict");
        rates();
        latencies();
        transactions();
        totals();
        sizes();
        gateway();
        text.append('\n');
        header("Scenario", "Contender", "Runs", "Changes", "Seconds (range)", "p50, p99 ms", "CPU s", "mongod CPU s", "Kafka CPU s", "Peak MiB");
        for (List<String> scenario : SCENARIOS) {
            for (String contender : List.of(OURS, WHOLE, PAIR, EARLIER, "sink", "streams", "floor")) {
                costs(scenario.get(0), scenario.get(1), contender);
            }
        }
        text.append('\n');
        header("MongoDB's time for viewkeeper", "Reading rows", "Writing rows", "Reading the view", "Writing the view", "Checkpoints and other state");
        for (List<String> scenario : SCENARIOS) {
            profile(scenario.get(0), scenario.get(1), OURS);
            profile(scenario.get(0), scenario.get(1) + ", " + title(WHOLE), WHOLE);
        }
        return text.toString();
    }

    private void rates() {
        faster("Projections, inserts", "inserts", "sink", 6);
        faster("Projections, updates", "updates", "sink", 3);
        faster("Initial load", "load", "streams", 8);
        Figure floor = figure("load", "floor", "seconds", " s");
        Figure rows = figure("load-rows", "floor", "seconds", " s");
        compare("Initial load", figure("load", OURS, "seconds", " s"), "floor, the view and projections",
                new Figure(floor.value() + rows.value(), floor.text() + " + " + rows.text()), atMost(2));
        faster("Backlog, uniform", "uniform", "streams", 4);
        faster("Backlog, skewed", "skewed", "streams", 2);
        for (String backlog : List.of("uniform", "skewed")) {
            compare("Backlog, " + backlog + ", two replicas", figure(backlog, PAIR, "perSecond", "/s"), "one replica",
                    figure(backlog, OURS, "perSecond", "/s"), NO_TARGET);
        }
    }

    private void latencies() {
        for (String suffix : List.of("-slow", "")) {
            String small = "Record to view at " + number(results.median("small" + suffix, OURS, "rate")) + " changes/s, 50,000 rows, ";
            lower(small + "p50", "small" + suffix, "floor", "p50Ms", " ms", 3);
            lower(small + "p99", "small" + suffix, "floor", "p99Ms", " ms", 5);
            lower("Record to view at " + number(results.median("latency" + suffix, OURS, "rate")) + " changes/s, p99",
                    "latency" + suffix, "streams", "p99Ms", " ms", 0.2);
        }
        compare("p99 while one change rewrites " + number(results.rows / 10) + " documents",
                figure("fan-out", OURS, "p99Ms", " ms"), "itself, quiet", figure("latency", OURS, "p99Ms", " ms"), atMost(3));
        lower("The time of that fan-out", "fan-out", EARLIER, "seconds", " s", 0.25);
    }

    private void lower(String work, String scenario, String peer, String name, String unit, double limit) {
        compare(work, figure(scenario, OURS, name, unit), title(peer), figure(scenario, peer, name, unit), atMost(limit));
    }

    private void transactions() {
        whole("backlog", "transaction-backlog", "perSecond", "/s", atLeast(0.7));
        String live = "END to view at " + number(results.median("transaction-latency", OURS, "rate")) + " changes/s, ";
        whole(live + "p50", "transaction-latency", "p50Ms", " ms", atMost(2));
        whole(live + "p99", "transaction-latency", "p99Ms", " ms", NO_TARGET);
    }

    private void whole(String work, String scenario, String name, String unit, Target target) {
        compare("Whole transactions, " + work, figure(scenario, WHOLE, name, unit), "itself, without transactionTopic",
                figure(scenario, OURS, name, unit), target);
    }

    private void totals() {
        for (String contender : List.of(OURS, PAIR)) {
            compare("Totals, one change in a group of 50,000, p50" + (contender.equals(PAIR) ? ", two replicas" : ""),
                    figure("totals", contender, "largeMs", " ms"), "itself, a group of 10", figure("totals", contender, "smallMs", " ms"), atMost(3));
        }
        compare("Totals, loading groups of 10", figure("totals-load", OURS, "seconds", " s"), title(EARLIER),
                figure("totals-load", EARLIER, "seconds", " s"), NO_TARGET);
    }

    private void sizes() {
        compare("Peak memory", peak(OURS), title("streams"), peak("streams"), atMost(0.2));
        compare("Peak memory, projections", figure("updates", OURS, "peakMib", " MiB"),
                title("sink"), figure("updates", "sink", "peakMib", " MiB"), atMost(0.2));
        compare("Peak memory", peak(OURS), "the limit", new Figure(256, "256 MiB"), new Target("under 1", ratio -> ratio < 1));
        compare("Peak memory, initial load", figure("load", OURS, "peakMib", " MiB"),
                "itself, a tenth of the data", figure("tenth", OURS, "peakMib", " MiB"), atMost(1.25));
        compare("Initial load", figure("load", OURS, "seconds", " s"),
                "itself, a tenth of the data", figure("tenth", OURS, "seconds", " s"), atMost(12));
        lower("CPU time when idle", "idle", EARLIER, "cpuSeconds", " s", 0.1);
    }

    private void gateway() {
        faster("Gateway, one key, 1,000 changes in a post", "gateway-hot", EARLIER, 10);
        faster("Gateway, one key, single posts", "gateway-single", EARLIER, 10);
        faster("Gateway, one key, single posts of 16 senders", "gateway-senders", EARLIER, 10);
        for (List<String> load : List.of(List.of("keys", "1,000 changes in a post"), List.of("single-keys", "single posts"),
                List.of("senders-keys", "single posts of 16 senders"))) {
            String scenario = "gateway-" + load.get(0);
            compare("Gateway, many keys, " + load.get(1), figure(scenario, OURS, "perSecond", "/s"), title(EARLIER),
                    figure(scenario, EARLIER, "perSecond", "/s"), NO_TARGET);
        }
    }

    private void faster(String work, String scenario, String peer, int times) {
        compare(work, figure(scenario, OURS, "perSecond", "/s"), title(peer), figure(scenario, peer, "perSecond", "/s"), atLeast(times));
    }

    private static Target atLeast(double limit) {
        return new Target("at least " + plain(limit), ratio -> ratio >= limit);
    }

    private static Target atMost(double limit) {
        return new Target("at most " + plain(limit), ratio -> ratio <= limit);
    }

    private static String plain(double limit) {
        return String.valueOf(limit).replaceAll("\\.0$", "");
    }

    private void compare(String work, Figure ours, String name, Figure other, Target target) {
        double ratio = ours.value() / other.value();
        boolean isKnown = Double.isFinite(ratio);
        row(work, ours.text(), name + ": " + other.text(), isKnown ? String.format(Locale.ROOT, "%.2f", ratio) : "-", target.text(),
                !isKnown ? "not measured" : target == NO_TARGET ? "-" : target.isMet().test(ratio) ? "met" : "**missed**");
    }

    /** A run that gave no figure withholds the median of the others, which would flatter the contender. */
    private Figure figure(String scenario, String contender, String name, String unit) {
        List<Document> runs = results.of(scenario, contender);
        if (runs.isEmpty() || !runs.stream().allMatch(Results::isChecked)) {
            return new Figure(Double.NaN, runs.isEmpty() ? "not run" : outcomes(runs));
        }
        double median = results.median(scenario, contender, name);
        return new Figure(median, number(median) + unit + " (n=" + runs.size() + ")");
    }

    /** The highest of the scenarios on the full view. */
    private Figure peak(String contender) {
        return Stream.of("uniform", "skewed", "latency-slow", "latency", "fan-out")
                .map(scenario -> figure(scenario, contender, "peakMib", " MiB"))
                .reduce(figure("load", contender, "peakMib", " MiB"), (most, next) -> next.value() > most.value() ? next : most);
    }

    private void costs(String scenario, String title, String contender) {
        List<Document> runs = results.of(scenario, contender);
        if (runs.isEmpty()) {
            return;
        }
        List<String> medians = Stream.of("changes", "seconds", "p50Ms", "p99Ms", "cpuSeconds", "mongodCpuSeconds", "brokerCpuSeconds", "peakMib")
                .map(name -> number(results.median(scenario, contender, name))).toList();
        DoubleSummaryStatistics seconds = results.figures(scenario, contender, "seconds").summaryStatistics();
        String range = seconds.getCount() < 2 ? "" : " (" + number(seconds.getMin()) + " to " + number(seconds.getMax()) + ")";
        row(title, title(contender), outcomes(runs), medians.get(0), medians.get(1) + range,
                medians.get(2).equals("-") ? "-" : medians.get(2) + ", " + medians.get(3),
                medians.get(4), medians.get(5), medians.get(6), medians.get(7));
    }

    private void profile(String scenario, String title, String contender) {
        DoubleUnaryOperator known = seconds -> Double.isNaN(seconds) ? 0 : seconds;
        double[] seconds = Stream.of("readRows", "writeRows", "readView", "writeView", "readState", "writeState")
                .mapToDouble(kind -> results.median(scenario, contender, kind + "Seconds")).map(known).toArray();
        double total = DoubleStream.of(seconds).sum();
        if (total > 0) {
            Stream<String> shares = DoubleStream.of(seconds[0], seconds[1], seconds[2], seconds[3], seconds[4] + seconds[5])
                    .mapToObj(share -> Math.round(100 * share / total) + "%");
            row(Stream.concat(Stream.of(title), shares).toArray(String[]::new));
        }
    }

    private static String outcomes(List<Document> runs) {
        List<String> all = runs.stream().map(run -> run.getString("outcome")).toList();
        return all.stream().distinct().map(outcome -> all.stream().filter(outcome::equals).count() + " " + outcome)
                .collect(Collectors.joining(", "));
    }

    private static String title(String contender) {
        return switch (contender) {
            case "streams" -> "Streams and sink";
            case EARLIER -> "the earlier release";
            case WHOLE -> "with transactionTopic";
            case PAIR -> "two replicas";
            default -> contender;
        };
    }

    private static String number(double value) {
        return Double.isNaN(value) ? "-" : String.format(Locale.ROOT, value >= 100 || value == Math.rint(value) ? "%,.0f" : "%.1f", value);
    }

    private void header(String... cells) {
        row(cells);
        text.append("|---".repeat(cells.length)).append("|\n");
    }

    private void row(String... cells) {
        text.append("| ").append(String.join(" | ", cells)).append(" |\n");
    }
}
