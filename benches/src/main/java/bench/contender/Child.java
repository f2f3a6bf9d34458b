package bench.contender;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;

/** One process of a contender. */
public final class Child {
    /** Something to wait for. */
    public interface Condition {
        boolean holds() throws IOException;
    }

    private static final int START_PATIENCE_SECONDS = 180;
    private static final int STOP_PATIENCE_SECONDS = 30;

    private final Process process;
    private final Path log;

    public Child(List<String> command, Map<String, String> environment, Path log) throws IOException {
        ProcessBuilder builder = new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(log.toFile());
        builder.environment().putAll(environment);
        this.log = log;
        process = builder.start();
    }

    /** A JVM on the benchmark's class path. On few cores the parallel collector leaves the most time for work. */
    static Child java(String heap, Path log, String... classAndArguments) throws IOException {
        List<String> command = new ArrayList<>(List.of(Path.of(System.getProperty("java.home"), "bin", "java").toString(),
                "-XX:+UseParallelGC", "-Xmx" + heap, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"));
        command.addAll(List.of(classAndArguments));
        return new Child(command, Map.of("CLASSPATH", System.getProperty("java.class.path")), log);
    }

    public static int freePort() throws IOException {
        try (ServerSocket socket = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
            return socket.getLocalPort();
        }
    }

    public ProcessHandle handle() {
        return process.toHandle();
    }

    public void checkAlive() {
        if (!process.isAlive()) {
            throw new IllegalStateException("a process exited with " + process.exitValue() + "; its log is " + log);
        }
    }

    /** The kernel's high-water mark, since the process started. */
    public double peakResidentMib() throws IOException {
        List<String> status = Files.readAllLines(Path.of("/proc", Long.toString(process.pid()), "status"));
        String line = status.stream().filter(field -> field.startsWith("VmHWM:")).findFirst().orElseThrow();
        return Long.parseLong(line.replaceAll("[^0-9]", "")) / 1024.0;
    }

    public void signal(String name) throws IOException {
        if (new ProcessBuilder("kill", "-" + name, Long.toString(process.pid())).start().onExit().join().exitValue() != 0) {
            throw new IOException("could not send SIG" + name + " to the process whose log is " + log);
        }
    }

    boolean hasLogged(String text) throws IOException {
        return Files.readString(log).contains(text);
    }

    public void awaitStart(Condition started) throws IOException {
        long deadline = System.currentTimeMillis() + 1000L * START_PATIENCE_SECONDS;
        while (!started.holds()) {
            checkAlive();
            if (System.currentTimeMillis() > deadline) {
                throw new IllegalStateException("a process did not start; its log is " + log);
            }
            LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(100));
        }
    }

    public void stop() {
        process.destroy();
        process.onExit().completeOnTimeout(process, STOP_PATIENCE_SECONDS, TimeUnit.SECONDS).join();
        process.destroyForcibly().onExit().join();
    }
}
