import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Locale;
import java.util.concurrent.Semaphore;

/**
 * A Java client under the loads of `metastore bench`. It stays up, and so warm, and answers each
 * line "URL WORK WIDTH SECONDS" with figures, on a line that starts with "= ".
 */
abstract class Peer {
  static final byte[] VALUE = new byte[128];
  static final int RECORDS = 10_000;

  /** Sends call number {@code n}, and runs {@code done} when it is answered. */
  interface Call {
    void start(long n, Runnable done) throws Exception;
  }

  /** Makes operations until {@code end} on the clock of nanoTime, and says how many. */
  interface Load {
    long run(long end) throws Exception;
  }

  private final long[] latencies = new long[100_000];
  private int sampled;
  private double seconds;

  /** Connects, calls {@link #measure} and disconnects, so that an idle peer costs nothing. */
  abstract String run(String url, String work, int width) throws Exception;

  void serve() throws Exception {
    var input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split(" ");
      seconds = Double.parseDouble(words[3]);
      try {
        System.out.println("= " + run(words[0], words[1], Integer.parseInt(words[2])));
      } catch (Exception failure) {
        fail(failure);
      }
    }
    System.exit(0);
  }

  String measure(Load load) throws Exception {
    sampled = 0;
    long cpu = cpuNanos();
    long began = System.nanoTime();
    long made = load.run(began + (long) (seconds * 1e9));
    double rate = made * 1e9 / (System.nanoTime() - began);
    double cpuMicros = (cpuNanos() - cpu) / 1e3 / made;
    Arrays.sort(latencies, 0, sampled);
    return String.format(
        Locale.ROOT,
        "{\"per_second\":%f,\"p50_us\":%f,\"cpu_us\":%f,\"peak_mb\":%f}",
        rate,
        latencies[sampled / 2] / 1e3,
        cpuMicros,
        peakKilobytes() / 1024.0);
  }

  /** Latency is sampled only with one call at a time. */
  long keepBusy(int width, long end, long most, Call call) throws Exception {
    var room = new Semaphore(width);
    long made = 0;
    for (long last = System.nanoTime(); last < end && made < most; made++) {
      room.acquire();
      long now = System.nanoTime();
      if (width == 1 && sampled < latencies.length) latencies[sampled++] = now - last;
      last = now;
      call.start(made, room::release);
    }
    room.acquire(width);
    return made;
  }

  static String path(long n) {
    return "/peer/" + n % RECORDS;
  }

  static void fail(Object cause) {
    System.err.println("the peer failed: " + cause);
    Runtime.getRuntime().halt(1);
  }

  private static long cpuNanos() {
    return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
  }

  private static long peakKilobytes() throws Exception {
    for (String line : Files.readAllLines(Path.of("/proc/self/status"))) {
      if (line.startsWith("VmHWM:")) return Long.parseLong(line.replaceAll("\\D", ""));
    }
    return 0;
  }
}
