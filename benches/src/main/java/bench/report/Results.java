package bench.report;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.DoubleStream;
import org.bson.Document;

/** Every run of one size in one folder. Each is on disk, and in the report, as soon as it has ended. */
public final class Results {
    /** The outcome of a run whose output equalled the oracle. Only such runs have figures. */
    public static final String CHECKED = "checked";

    final int rows;
    private final List<Document> runs = new ArrayList<>();
    private final Path file;
    private final Path report;
    private boolean hasFailure;

    /** Takes up the runs that the folder already holds. */
    public Results(Path folder, int rows) throws IOException {
        this.rows = rows;
        file = Files.createDirectories(folder).resolve("runs.jsonl");
        report = folder.resolve("report.md");
        if (Files.exists(file)) {
            Files.readAllLines(file).stream().map(Document::parse).filter(run -> run.getInteger("rows") == rows).forEach(runs::add);
        }
    }

    public void add(String scenario, String contender, Document result) throws IOException {
        Document run = new Document("scenario", scenario).append("contender", contender).append("rows", rows)
                .append("ended", Instant.now().truncatedTo(ChronoUnit.SECONDS).toString());
        result.forEach((name, value) -> run.put(name, value instanceof Double figure ? Math.round(figure * 1000) / 1000.0 : value));
        runs.add(run);
        hasFailure |= !isChecked(run);
        Files.writeString(file, run.toJson() + "\n", StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        writeReport();
        System.err.println(run.toJson());
    }

    public String writeReport() throws IOException {
        String text = new Report(this).markdown();
        Files.writeString(report, text);
        return text;
    }

    /** Whether a run that this process added gave no figure. */
    public boolean hasFailure() {
        return hasFailure;
    }

    /** NaN if no run has the figure. */
    public double median(String scenario, String contender, String figure) {
        double[] sorted = figures(scenario, contender, figure).sorted().toArray();
        return sorted.length == 0 ? Double.NaN : (sorted[(sorted.length - 1) / 2] + sorted[sorted.length / 2]) / 2;
    }

    DoubleStream figures(String scenario, String contender, String figure) {
        return of(scenario, contender).stream().filter(run -> isChecked(run) && run.containsKey(figure))
                .mapToDouble(run -> run.get(figure, Number.class).doubleValue());
    }

    List<Document> of(String scenario, String contender) {
        return runs.stream().filter(run -> scenario.equals(run.get("scenario")) && contender.equals(run.get("contender"))).toList();
    }

    static boolean isChecked(Document run) {
        return CHECKED.equals(run.get("outcome"));
    }
}
