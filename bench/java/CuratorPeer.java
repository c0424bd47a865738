import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.api.BackgroundCallback;
import org.apache.curator.framework.api.transaction.CuratorOp;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryOneTime;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.KeeperException.Code;

/** Curator. WIDTH is the calls in flight, the sessions on one mutex, or the number of mutexes. */
public class CuratorPeer extends Peer {
  private static final int CREATES = 20_000;

  public static void main(String[] arguments) throws Exception {
    new CuratorPeer().serve();
  }

  @Override
  String run(String url, String work, int width) throws Exception {
    List<CuratorFramework> clients = new ArrayList<>();
    while (clients.size() < (work.equals("mutex") ? width : 1)) {
      var client = CuratorFrameworkFactory.newClient(url.split("//")[1], new RetryOneTime(100));
      client.start();
      client.blockUntilConnected();
      clients.add(client);
    }
    List<InterProcessMutex> mutexes = new ArrayList<>();
    for (int i = 0; work.startsWith("mutex") && i < width; i++) {
      mutexes.add(
          work.equals("mutex")
              ? new InterProcessMutex(clients.get(i), "/peer-mutex")
              : new InterProcessMutex(clients.get(0), "/peer-mutexes/" + i));
    }
    Call call = (n, done) -> send(clients.get(0), work, n, done);
    String figures =
        switch (work) {
          case "mutex", "mutexes" -> measure(end -> cycle(mutexes, end));
          case "create" -> measure(end -> keepBusy(width, Long.MAX_VALUE, CREATES, call));
          default -> measure(end -> keepBusy(width, end, Long.MAX_VALUE, call));
        };
    clients.forEach(CuratorFramework::close);
    return figures;
  }

  private static void send(CuratorFramework client, String work, long n, Runnable done)
      throws Exception {
    BackgroundCallback callback =
        (unused, event) -> {
          Code code = Code.get(event.getResultCode());
          if (code != Code.OK && code != Code.BADVERSION) fail(code);
          done.run();
        };
    if (work.equals("get")) {
      client.getData().inBackground(callback).forPath(path(n));
    } else if (work.equals("txn")) {
      List<CuratorOp> writes = new ArrayList<>();
      for (int i = 0; i < 4; i++) {
        writes.add(client.transactionOp().setData().forPath(path(4 * n + i), VALUE));
      }
      client.transaction().inBackground(callback).forOperations(writes);
    } else if (work.equals("create")) {
      var create = client.create().withMode(CreateMode.EPHEMERAL);
      create.inBackground(callback).forPath("/peer/lock-" + n, VALUE);
    } else {
      int version = work.equals("conflict") && n % 10 == 0 ? 1_000_000_000 : -1;
      client.setData().withVersion(version).inBackground(callback).forPath(path(n), VALUE);
    }
  }

  private static long cycle(List<InterProcessMutex> mutexes, long end) throws Exception {
    var made = new AtomicLong();
    List<Thread> threads = new ArrayList<>();
    for (var mutex : mutexes) {
      threads.add(
          new Thread(
              () -> {
                try {
                  for (; System.nanoTime() < end; made.incrementAndGet()) {
                    mutex.acquire();
                    mutex.release();
                  }
                } catch (Exception failure) {
                  fail(failure);
                }
              }));
    }
    for (var thread : threads) thread.start();
    for (var thread : threads) thread.join();
    return made.get();
  }
}
