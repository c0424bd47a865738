import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import org.apache.pulsar.metadata.api.MetadataStoreConfig;
import org.apache.pulsar.metadata.api.extended.MetadataStoreExtended;

/** Pulsar's metadata store. WIDTH is the calls in flight. */
public class PulsarPeer extends Peer {
  public static void main(String[] arguments) throws Exception {
    new PulsarPeer().serve();
  }

  @Override
  String run(String url, String work, int width) throws Exception {
    // By default it waits 5 ms for company, which a lone call is better off without.
    var config =
        MetadataStoreConfig.builder()
            .batchingEnabled(width > 1)
            .batchingMaxDelayMillis(width > 1 ? Integer.getInteger("delay", 1) : 0)
            .batchingMaxOperations(Integer.getInteger("batch", 250));
    try (var store = MetadataStoreExtended.create(url.replace("zk://", "zk:"), config.build())) {
      store.get(path(0)).get();
      Call call =
          (n, done) -> {
            CompletableFuture<?> answer =
                work.equals("get") ? store.get(path(n)) : store.put(path(n), VALUE, Optional.empty());
            answer.whenComplete(
                (unused, failure) -> {
                  if (failure != null) fail(failure);
                  done.run();
                });
          };
      return measure(end -> keepBusy(width, end, Long.MAX_VALUE, call));
    }
  }
}
