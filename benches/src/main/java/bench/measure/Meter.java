package bench.measure;

import bench.servers.Servers;
import java.util.List;
import org.bson.Document;

/** Counts the CPU time of a contender and of the servers, from when it is made. */
final class Meter {
    final long started = System.currentTimeMillis();
    private final Servers servers;
    private final List<ProcessHandle> contender;
    private final double contenderBefore;
    private final double mongodBefore;
    private final double brokerBefore;

    Meter(Servers servers, List<ProcessHandle> contender) {
        this.servers = servers;
        this.contender = contender;
        contenderBefore = seconds(contender);
        mongodBefore = seconds(List.of(servers.mongod));
        brokerBefore = seconds(List.of(servers.broker));
    }

    Document read() {
        return new Document("elapsedSeconds", (System.currentTimeMillis() - started) / 1000.0)
                .append("cpuSeconds", seconds(contender) - contenderBefore)
                .append("mongodCpuSeconds", seconds(List.of(servers.mongod)) - mongodBefore)
                .append("brokerCpuSeconds", seconds(List.of(servers.broker)) - brokerBefore);
    }

    private static double seconds(List<ProcessHandle> processes) {
        return processes.stream().mapToLong(process -> process.info().totalCpuDuration().orElseThrow().toMillis()).sum() / 1000.0;
    }
}
