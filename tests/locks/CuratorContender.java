import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryNTimes;

/** Takes the mutex once for each line of input. Arguments: server, lock path, journal. */
public class CuratorContender {
  public static void main(String[] args) throws Exception {
    Path journal = Path.of(args[2]);
    try (CuratorFramework client =
        CuratorFrameworkFactory.newClient(args[0], new RetryNTimes(10, 500))) {
      client.start();
      client.blockUntilConnected();
      InterProcessMutex mutex = new InterProcessMutex(client, args[1]);
      while (System.in.read() == '\n') {
        mutex.acquire();
        Files.writeString(journal, "enter curator\n", StandardOpenOption.APPEND);
        Thread.sleep(20);
        Files.writeString(journal, "leave curator\n", StandardOpenOption.APPEND);
        mutex.release();
      }
    }
  }
}
