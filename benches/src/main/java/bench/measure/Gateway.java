package bench.measure;

import bench.Options;
import bench.contender.Child;
import bench.report.Results;
import bench.servers.Servers;
import java.io.BufferedInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.net.ConnectException;
import java.net.HttpURLConnection;
import java.net.InetAddress;
import java.net.Socket;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.BitSet;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.bson.Document;

/** Measures `viewkeeper gateway`, from the first post until the last record is in Kafka. */
final class Gateway {
    /** Each sender has one connection, and waits for a 202 before its next post. */
    private record Load(String scenario, boolean hasOneKey, int perPost, int senders) {}

    private static final List<Load> LOADS = List.of(
            new Load("gateway-hot", true, 1000, 1),
            new Load("gateway-keys", false, 1000, 1),
            new Load("gateway-single", true, 1, 1),
            new Load("gateway-single-keys", false, 1, 1),
            new Load("gateway-senders", true, 1, 16),
            new Load("gateway-senders-keys", false, 1, 16));
    private static final String TOKEN = "the-token-of-the-benchmark";
    /** Passes grow until one takes this long or has the most changes. That one counts, and the others are warm-up. */
    private static final double LEAST_SECONDS = 2;
    private static final int MOST_CHANGES = 300_000;

    private final Servers servers;
    private final Options options;
    private final Load load;
    private final String topic = "gateway-" + System.nanoTime();
    private final int port = Child.freePort();
    /** Changes are numbered from 0, across all passes. */
    private int posted;

    private Gateway(Servers servers, Options options, Load load) throws IOException {
        this.servers = servers;
        this.options = options;
        this.load = load;
    }

    static void run(Servers servers, Options options, Results results, String contender, String binary) throws IOException {
        for (Load load : LOADS) {
            Document result;
            try {
                result = new Gateway(servers, options, load).measure(binary);
            } catch (IOException | RuntimeException error) {
                result = new Document("outcome", error instanceof Unfinished unfinished ? unfinished.outcome : "failed")
                        .append("detail", error.toString());
            }
            results.add(load.scenario(), contender, result);
        }
    }

    private Document measure(String binary) throws IOException {
        Path folder = Files.createDirectories(options.out().resolve(topic));
        servers.createTopics(List.of(topic));
        Child gateway = start(binary, folder);
        try {
            gateway.awaitStart(this::isUp);
            int posts = 1;
            while (true) {
                int changes = posts * load.perPost() * load.senders();
                double seconds = pass(gateway, posts);
                if (seconds >= LEAST_SECONDS || changes >= MOST_CHANGES) {
                    double peakMib = gateway.peakResidentMib();
                    check();
                    return new Document("outcome", Results.CHECKED).append("perSecond", changes / seconds)
                            .append("changes", changes).append("seconds", seconds).append("peakMib", peakMib);
                }
                posts = (int) Math.ceil(posts * Math.min(Math.min(20, 1.5 * LEAST_SECONDS / seconds), (double) MOST_CHANGES / changes));
            }
        } finally {
            gateway.stop();
            servers.remove(topic);
            try (Stream<Path> files = Files.walk(folder.resolve("spool"))) {
                files.sorted(Comparator.reverseOrder()).forEach(file -> file.toFile().delete());
            }
        }
    }

    private Child start(String binary, Path folder) throws IOException {
        Path pipeline = Files.writeString(folder.resolve("pipeline.yaml"), """
                apiVersion: viewkeeper.dev/v1alpha1
                kind: Pipeline
                metadata: {name: bench}
                spec:
                  projections: [{name: item, topic: %s, key: [id], format: basic}]
                """.formatted(topic));
        Path tokens = Files.writeString(folder.resolve("tokens.yaml"), "- {name: bench, token: %s, topics: [%s]}".formatted(TOKEN, topic));
        Path spool = Files.createDirectories(folder.resolve("spool"));
        Map<String, String> environment = Map.of("GATEWAY_TOKENS_FILE", tokens.toString(), "GATEWAY_SPOOL_DIR", spool.toString(),
                "HTTP_HOST", "127.0.0.1", "HTTP_PORT", Integer.toString(port));
        return new Child(List.of(binary, "gateway", "-f", pipeline.toString()), environment, folder.resolve("gateway.log"));
    }

    private boolean isUp() throws IOException {
        var request = (HttpURLConnection) URI.create("http://127.0.0.1:" + port + "/-/check-up").toURL().openConnection();
        try {
            return request.getResponseCode() == 200;
        } catch (ConnectException notListeningYet) {
            return false;
        } finally {
            request.disconnect();
        }
    }

    /** Has each sender make this many posts. Returns the seconds until Kafka has them all. */
    private double pass(Child gateway, int posts) {
        List<List<byte[]>> requests = new ArrayList<>();
        for (int sender = 0; sender < load.senders(); sender++) {
            requests.add(new ArrayList<>());
            for (int post = 0; post < posts; post++) {
                requests.get(sender).add(request(sender));
            }
        }
        long started = System.nanoTime();
        CompletableFuture.allOf(requests.stream().map(own -> CompletableFuture.runAsync(() -> send(own), task -> new Thread(task).start()))
                .toArray(CompletableFuture<?>[]::new)).join();
        while (recordsInTopic() < posted) {
            gateway.checkAlive();
            if (System.nanoTime() - started > TimeUnit.SECONDS.toNanos(options.capSeconds())) {
                throw new Unfinished("over the cap of " + options.capSeconds() + " s", "the gateway had not forwarded every record");
            }
            LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(20));
        }
        return (System.nanoTime() - started) / 1e9;
    }

    private long recordsInTopic() {
        return servers.endOffsets(List.of(topic)).values().stream().mapToLong(Long::longValue).sum();
    }

    private byte[] request(int sender) {
        StringBuilder body = new StringBuilder();
        for (int end = posted + load.perPost(); posted < end; posted++) {
            int id = load.hasOneKey() ? 0 : posted;
            body.append("{\"key\":{\"id\":" + id + "},\"value\":{\"id\":" + id + ",\"sender\":" + sender + ",\"number\":" + posted
                    + ",\"state\":\"waiting for the customer\"}}\n");
        }
        return ("POST /v1/topics/" + topic + " HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer " + TOKEN + "\r\nContent-Length: "
                + body.length() + "\r\n\r\n" + body).getBytes(StandardCharsets.US_ASCII);
    }

    /** A bare socket, because an HTTP client would take more CPU than the gateway. An answer ends with its JSON object. */
    private void send(List<byte[]> requests) {
        try (Socket socket = new Socket(InetAddress.getLoopbackAddress(), port)) {
            socket.setTcpNoDelay(true);
            socket.setSoTimeout(60_000);
            InputStream answers = new BufferedInputStream(socket.getInputStream());
            for (byte[] request : requests) {
                socket.getOutputStream().write(request);
                StringBuilder answer = new StringBuilder();
                for (int next = answers.read(); next != '}' && next != -1; next = answers.read()) {
                    answer.append((char) next);
                }
                if (answer.indexOf("HTTP/1.1 202") != 0) {
                    throw new IOException("the gateway answered: " + answer);
                }
            }
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** The topic must have each change once, and each sender's changes to a key in order. */
    private void check() {
        BitSet seen = new BitSet();
        Map<String, Integer> latest = new HashMap<>();
        long records = recordsInTopic();
        try (var consumer = new KafkaConsumer<>(Map.<String, Object>of("bootstrap.servers", servers.brokers, "auto.offset.reset", "earliest"),
                new StringDeserializer(), new StringDeserializer())) {
            consumer.assign(servers.endOffsets(List.of(topic)).keySet());
            for (long read = 0; read < records; ) {
                var batch = consumer.poll(Duration.ofSeconds(30));
                if (batch.isEmpty()) {
                    throw new IllegalStateException("the topic could not be read");
                }
                for (ConsumerRecord<String, String> record : batch) {
                    Document row = Document.parse(record.value());
                    int number = row.getInteger("number");
                    Integer before = latest.put(record.key() + row.get("sender"), number);
                    if (before != null && before >= number) {
                        throw new Unfinished(Unfinished.WRONG, "change " + number + " came after change " + before);
                    }
                    seen.set(number);
                    read++;
                }
            }
        }
        if (records != posted || seen.nextClearBit(0) != posted) {
            throw new Unfinished(Unfinished.WRONG, records + " records hold " + seen.cardinality() + " of " + posted + " changes");
        }
    }
}
