import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.EnumSet;
import java.util.Optional;
import org.apache.pulsar.metadata.api.MetadataStoreConfig;
import org.apache.pulsar.metadata.api.extended.CreateOption;
import org.apache.pulsar.metadata.api.extended.MetadataStoreExtended;
import org.apache.pulsar.metadata.coordination.impl.MigrationCoordinator;

/** Pulsar's own store and coordinator. It answers each line of its input with one "= ..." line. */
public class Peer {
  public static void main(String[] arguments) throws Exception {
    var store = MetadataStoreExtended.create(arguments[0], MetadataStoreConfig.builder().build());
    System.out.println("= ready");
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      try {
        System.out.println("= " + run(store, line.split(" ")));
      } catch (Exception failure) {
        System.out.println("= failed: " + failure.toString().replace('\n', ' '));
      }
    }
    System.exit(0);
  }

  private static Object run(MetadataStoreExtended store, String[] words) throws Exception {
    switch (words[0]) {
      case "migrate":
        new MigrationCoordinator(store, words[1]).startMigration();
        return "done";
      case "get":
        return store.get(words[1]).get()
            .map(found -> new String(found.getValue(), StandardCharsets.UTF_8))
            .orElse("absent");
      default:
        // put|ephemeral PATH VALUE [VERSION] gives the new version.
        var options = EnumSet.noneOf(CreateOption.class);
        if (words[0].equals("ephemeral")) options.add(CreateOption.Ephemeral);
        Optional<Long> version =
            words.length > 3 ? Optional.of(Long.parseLong(words[3])) : Optional.empty();
        byte[] value = words[2].getBytes(StandardCharsets.UTF_8);
        return store.put(words[1], value, version, options).get().getVersion();
    }
  }
}
