package bench;

import bench.measure.Scenarios;
import bench.report.Results;
import bench.servers.Servers;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.util.List;

/** The driver, which scripts/bench calls as `check OPTION...` and then as `run OPTION...`. */
public final class Main {
    private interface Part {
        void run() throws IOException;
    }

    private Main() {}

    public static void main(String[] arguments) throws IOException {
        Options options;
        try {
            options = Options.parse(List.of(arguments).subList(1, arguments.length));
        } catch (IllegalArgumentException error) {
            System.err.println("bench: " + error.getMessage() + ". docs/performance.md lists the options.");
            System.exit(2);
            return;
        }
        if (arguments[0].equals("check")) {
            return;
        }
        // SIGKILL, because a contender may be frozen.
        Runtime.getRuntime().addShutdownHook(new Thread(() -> ProcessHandle.current().children().forEach(ProcessHandle::destroyForcibly)));
        Results results = new Results(options.out(), options.rows());
        System.err.println("Results and logs go to " + options.out());
        try (Servers servers = new Servers()) {
            Scenarios scenarios = new Scenarios(servers, options, results);
            scenarios.warmUpServers();
            rounds(List.of(scenarios::view, scenarios::small, scenarios::tenth, scenarios::floor, scenarios::projections,
                    scenarios::transactions, scenarios::totals, scenarios::idle, scenarios::gateway), options);
        }
        System.out.print(results.writeReport());
        System.exit(results.hasFailure() ? 1 : 0);
    }

    /** The first round is always whole. After it, a part is left out if, by its last duration, it would end too late. */
    private static void rounds(List<Part> parts, Options options) throws IOException {
        long[] took = new long[parts.size()];
        for (int round = 1; round <= options.runs(); round++) {
            for (int part = 0; part < parts.size(); part++) {
                long started = uptimeMs();
                if (round == 1 || options.minutes() == 0 || started + took[part] <= 60_000L * options.minutes()) {
                    parts.get(part).run();
                    took[part] = uptimeMs() - started;
                }
            }
            System.err.printf("Round %d ended after %d s in all%n", round, uptimeMs() / 1000);
        }
    }

    private static long uptimeMs() {
        return ManagementFactory.getRuntimeMXBean().getUptime();
    }
}
