import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.api.BackgroundCallback;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryOneTime;

/**
 * Curator under the loads of `metastore bench`. It stays up, and so warm, and answers each line
 * "WORK WIDTH SECONDS" with figures. WIDTH is the calls in flight, or the sessions on a mutex.
 */
public class CuratorPeer {
  static final byte[] VALUE = new byte[128];

  public static void main(String[] arguments) throws Exception {
    int records = Integer.parseInt(arguments[1]);
    List<CuratorFramework> clients = new ArrayList<>();
    var input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split(" ");
      boolean mutex = words[0].equals("mutex");
      int width = Integer.parseInt(words[1]);
      while (clients.size() < (mutex ? width : 1)) {
        var client = CuratorFrameworkFactory.newClient(arguments[0], new RetryOneTime(100));
        client.start();
        client.blockUntilConnected();
        clients.add(client);
      }
      long cpu = cpuNanos();
      long began = System.nanoTime();
      long end = began + (long) (Double.parseDouble(words[2]) * 1e9);
      long made =
          mutex
              ? contend(clients.subList(0, width), end)
              : keepBusy(clients.get(0), words[0], width, records, end);
      System.out.printf(
          Locale.ROOT,
          "{\"per_second\":%f,\"cpu_us\":%f,\"peak_mb\":%f}%n",
          made * 1e9 / (System.nanoTime() - began),
          (cpuNanos() - cpu) / 1e3 / made,
          peakKilobytes() / 1024.0);
    }
    System.exit(0);
  }

  static long keepBusy(CuratorFramework client, String work, int width, int records, long end)
      throws Exception {
    var room = new Semaphore(width);
    BackgroundCallback done =
        (unused, event) -> {
          // -103 is a version conflict.
          if (event.getResultCode() != 0 && event.getResultCode() != -103) System.exit(1);
          room.release();
        };
    long made = 0;
    for (; System.nanoTime() < end; made++) {
      room.acquire();
      String path = "/peer/" + made % records;
      if (work.equals("get")) {
        client.getData().inBackground(done).forPath(path);
      } else {
        int version = work.equals("conflict") && made % 10 == 0 ? 1_000_000_000 : -1;
        client.setData().withVersion(version).inBackground(done).forPath(path, VALUE);
      }
    }
    room.acquire(width);
    return made;
  }

  static long contend(List<CuratorFramework> clients, long end) throws Exception {
    var made = new AtomicLong();
    List<Thread> threads = new ArrayList<>();
    for (var client : clients) {
      var mutex = new InterProcessMutex(client, "/peer-mutex");
      threads.add(
          new Thread(
              () -> {
                try {
                  for (; System.nanoTime() < end; made.incrementAndGet()) {
                    mutex.acquire();
                    mutex.release();
                  }
                } catch (Exception failure) {
                  failure.printStackTrace();
                  System.exit(1);
                }
              }));
    }
    for (var thread : threads) thread.start();
    for (var thread : threads) thread.join();
    return made.get();
  }

  static long cpuNanos() {
    return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
  }

  static long peakKilobytes() throws Exception {
    for (String line : Files.readAllLines(Path.of("/proc/self/status"))) {
      if (line.startsWith("VmHWM:")) return Long.parseLong(line.replaceAll("\\D", ""));
    }
    return 0;
  }
}
