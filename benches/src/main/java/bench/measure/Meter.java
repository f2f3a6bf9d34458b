package bench.measure;

import bench.servers.Servers;
import bench.shop.Shop;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.bson.Document;

/** Counts the CPU time of a contender and of the servers, from when it is made. */
final class Meter {
    final long started = System.currentTimeMillis();
    private final Servers servers;
    private final List<ProcessHandle> contender;
    private final double contenderBefore;
    private final double mongodBefore;
    private final double brokerBefore;
    private final Map<String, Double> operationsBefore;

    Meter(Servers servers, List<ProcessHandle> contender) {
        this.servers = servers;
        this.contender = contender;
        contenderBefore = seconds(contender);
        mongodBefore = seconds(List.of(servers.mongod));
        brokerBefore = seconds(List.of(servers.broker));
        operationsBefore = operations();
    }

    Document read() {
        Document result = new Document("elapsedSeconds", (System.currentTimeMillis() - started) / 1000.0)
                .append("cpuSeconds", seconds(contender) - contenderBefore)
                .append("mongodCpuSeconds", seconds(List.of(servers.mongod)) - mongodBefore)
                .append("brokerCpuSeconds", seconds(List.of(servers.broker)) - brokerBefore);
        operations().forEach((kind, seconds) -> result.append(kind, seconds - operationsBefore.getOrDefault(kind, 0.0)));
        return result;
    }

    /** The seconds that MongoDB has spent on each kind of operation, by its `top` command. */
    private Map<String, Double> operations() {
        Map<String, Double> seconds = new TreeMap<>();
        Document totals = servers.mongo.getDatabase("admin").runCommand(new Document("top", 1)).get("totals", Document.class);
        totals.forEach((namespace, value) -> {
            if (value instanceof Document times && !namespace.matches("(admin|config|local)\\..*")) {
                String what = namespace.endsWith("." + Shop.VIEW) ? "View" : namespace.contains("._viewkeeper_") ? "State" : "Rows";
                for (String operation : List.of("queries", "getmore", "insert", "update", "remove")) {
                    String how = operation.equals("queries") || operation.equals("getmore") ? "read" : "write";
                    seconds.merge(how + what + "Seconds", times.getEmbedded(List.of(operation, "time"), Number.class).doubleValue() / 1e6, Double::sum);
                }
            }
        });
        return seconds;
    }

    private static double seconds(List<ProcessHandle> processes) {
        return processes.stream().mapToLong(process -> process.info().totalCpuDuration().orElseThrow().toMillis()).sum() / 1000.0;
    }
}
