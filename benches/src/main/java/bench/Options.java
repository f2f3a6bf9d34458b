package bench;

import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;

/** The command line. docs/performance.md describes each option. A `minutes` of 0 means that none was given. */
public record Options(List<String> scenarios, List<String> contenders, int rows, int projectionRows, int transactionChanges,
        int runs, int seed, int capSeconds, int minutes, int rate, int latencySeconds, int commitMs, Path out) {
    private static final List<String> SCENARIOS = List.of("load", "backlog", "latency", "fan-out", "small", "tenth", "projections",
            "transaction-backlog", "transaction-latency", "totals", "idle", "gateway");
    private static final List<String> CONTENDERS = List.of("viewkeeper", "earlier", "pair", "whole", "streams", "sink", "floor");
    /** A tenth of this still gives the generator a product in the wide category. */
    private static final int FEWEST_ROWS = 10_000;

    /** The last of a repeated option counts. */
    static Options parse(List<String> arguments) {
        Map<String, String> given = new HashMap<>();
        for (int at = 0; at < arguments.size(); at += 2) {
            if (at + 1 == arguments.size()) {
                throw new IllegalArgumentException(arguments.get(at) + " needs a value");
            }
            given.put(arguments.get(at), arguments.get(at + 1));
        }
        int rows = number(given, "--rows", 1_000_000, FEWEST_ROWS);
        String out = given.remove("--out");
        Options options = new Options(names(given, "--scenarios", SCENARIOS), names(given, "--contenders", CONTENDERS), rows,
                number(given, "--projection-rows", Math.max(FEWEST_ROWS, rows / 10 * 3), FEWEST_ROWS),
                number(given, "--transaction-changes", rows / 10, 1),
                number(given, "--runs", 1, 0), number(given, "--seed", 1, 0), number(given, "--cap-seconds", 600, 1),
                number(given, "--minutes", 0, 1), number(given, "--rate", 400, 1), number(given, "--latency-seconds", 60, 1),
                number(given, "--commit-ms", 30_000, 1), Path.of(out == null ? "." : out));
        if (!given.isEmpty()) {
            throw new IllegalArgumentException("unknown options: " + String.join(", ", new TreeSet<>(given.keySet())));
        }
        return options;
    }

    public boolean wants(String scenario) {
        return scenarios.contains(scenario);
    }

    public boolean has(String contender) {
        return contenders.contains(contender);
    }

    private static int number(Map<String, String> given, String option, int absent, int least) {
        String text = given.remove(option);
        if (text == null) {
            return absent;
        } else if (!text.matches("[0-9]{1,9}") || Integer.parseInt(text) < least) {
            throw new IllegalArgumentException(option + " is '" + text + "', but must be a whole number, at least " + least);
        }
        return Integer.parseInt(text);
    }

    private static List<String> names(Map<String, String> given, String option, List<String> known) {
        String text = given.remove(option);
        List<String> names = text == null ? known : List.of(text.split(",", -1));
        if (!known.containsAll(names)) {
            throw new IllegalArgumentException(option + " is '" + text + "', but takes some of " + String.join(",", known));
        }
        return names;
    }
}
