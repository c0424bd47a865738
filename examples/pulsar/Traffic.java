import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.api.v5.Producer;
import org.apache.pulsar.client.api.v5.PulsarClient;
import org.apache.pulsar.client.api.v5.QueueConsumer;
import org.apache.pulsar.client.api.v5.Transaction;
import org.apache.pulsar.client.api.v5.config.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.v5.config.TransactionPolicy;
import org.apache.pulsar.client.api.v5.schema.Schema;
import org.apache.pulsar.common.policies.data.RetentionPolicies;

/**
 * Traffic SERVICE_URL ADMIN_URL: the producers and consumers of the demo.
 *
 * <p>It obeys one command on each input line. It reports what happens to each message as "= EVENT
 * MESSAGE [READER]", and leaves the counting to the demo.
 */
public class Traffic {
  static final String NAMESPACE = "public/demo";
  static final String CLASSIC = "persistent://public/demo/classic";
  static final String SCALABLE = "topic://public/demo/scalable";
  // An open transaction holds up its topic, so those that span the move have one of their own.
  static final String HELD = "topic://public/demo/held";
  static final Map<String, String> PROPERTIES = Map.of("team", "red");
  static final int MOST_ROUNDS = 20_000;

  interface Step {
    void run() throws Exception;
  }

  /** The messages of one transaction. */
  record Batch(Transaction transaction, List<String> messages) {}

  final PulsarAdmin admin;
  final org.apache.pulsar.client.api.PulsarClient classicClient;
  final PulsarClient client;
  final PulsarClient patientClient;
  final org.apache.pulsar.client.api.Producer<byte[]> classicProducer;
  final Producer<String> scalableProducer;
  final AtomicInteger numbers = new AtomicInteger();
  final List<Thread> producers = new ArrayList<>();
  final List<Batch> held = new ArrayList<>();
  volatile boolean flowing;

  Traffic(String serviceUrl, String adminUrl) throws Exception {
    admin = PulsarAdmin.builder().serviceHttpUrl(adminUrl).build();
    admin.namespaces().createNamespace(NAMESPACE, 1);
    admin.namespaces().setRetention(NAMESPACE, new RetentionPolicies(-1, -1));
    admin.scalableTopics().createScalableTopic(SCALABLE, 1, PROPERTIES);
    admin.scalableTopics().createScalableTopic(HELD, 1, PROPERTIES);
    classicClient = org.apache.pulsar.client.api.PulsarClient.builder().serviceUrl(serviceUrl)
        .maxBackoffInterval(1, TimeUnit.SECONDS).build();
    // A transaction whose end is refused in the pause holds up its topic until it times out.
    client = connect(serviceUrl, Duration.ofSeconds(15));
    patientClient = connect(serviceUrl, Duration.ofHours(1));
    classicProducer = classicClient.newProducer().topic(CLASSIC).create();
    scalableProducer = client.newProducer(Schema.string()).topic(SCALABLE).create();
  }

  public static void main(String[] urls) throws Exception {
    Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
      error.printStackTrace();
      Runtime.getRuntime().halt(1);
    });
    var traffic = new Traffic(urls[0], urls[1]);
    var input = new BufferedReader(new InputStreamReader(System.in));
    for (String command; (command = input.readLine()) != null; ) {
      traffic.obey(command);
      report("done", command);
    }
    Runtime.getRuntime().halt(0);
  }

  void obey(String command) throws Exception {
    switch (command) {
      case "listen" -> read("live", true);
      case "replay" -> read("replay", false);
      case "flow" -> {
        flowing = true;
        producers.add(repeat(() -> flowing, this::sendClassic));
        producers.add(repeat(() -> flowing, this::sendTransaction));
      }
      case "rest" -> {
        flowing = false;
        for (Thread producer : producers) producer.join();
      }
      case "hold" -> {
        try (var producer = patientClient.newProducer(Schema.string()).topic(HELD).create()) {
          for (int i = 0; i < 2; i++) held.add(begin(patientClient, producer, "held"));
        }
      }
      case "release" -> {
        end(held.get(0), false);
        end(held.get(1), true);
      }
      case "split" -> admin.scalableTopics().splitSegment(HELD, 0);
      case "find" -> admin.scalableTopics().listScalableTopicsByProperties(NAMESPACE, PROPERTIES)
          .forEach(topic -> report("found", topic));
      default -> throw new IllegalArgumentException(command);
    }
  }

  static PulsarClient connect(String url, Duration timeout) throws Exception {
    var policy = TransactionPolicy.builder().timeout(timeout).build();
    return PulsarClient.builder().serviceUrl(url).transactionPolicy(policy).build();
  }

  static void report(String... words) {
    System.out.println("= " + String.join(" ", words));
  }

  /** Like an application, it goes on after an error. */
  static Thread repeat(java.util.function.BooleanSupplier wanted, Step step) {
    return Thread.ofPlatform().start(() -> {
      for (int round = 0; round < MOST_ROUNDS && wanted.getAsBoolean(); round++) {
        try {
          Thread.sleep(40);
          step.run();
        } catch (Exception error) {
          report("error", error.getClass().getSimpleName());
        }
      }
    });
  }

  void sendClassic() throws Exception {
    String message = "classic-" + numbers.incrementAndGet();
    report("offered", message);
    classicProducer.send(message.getBytes());
    report("accepted", message);
  }

  void sendTransaction() throws Exception {
    end(begin(client, scalableProducer, "scalable"), Math.random() < 0.6);
  }

  Batch begin(PulsarClient owner, Producer<String> producer, String topic) throws Exception {
    String name = topic + "-" + numbers.incrementAndGet();
    var batch = new Batch(owner.newTransaction(), List.of(name + ".a", name + ".b"));
    for (String message : batch.messages()) {
      producer.newMessage().transaction(batch.transaction()).value(message).send();
    }
    return batch;
  }

  /** Only a message that is offered may be delivered, and one that is accepted must be. */
  static void end(Batch batch, boolean commit) throws Exception {
    if (commit) {
      batch.messages().forEach(message -> report("offered", message));
      batch.transaction().commit();
    } else {
      batch.transaction().abort();
    }
    batch.messages().forEach(message -> report(commit ? "accepted" : "aborted", message));
  }

  /** Reads every topic from its start, on a new subscription. */
  void read(String reader, boolean inTransactions) throws Exception {
    var classic = classicClient.newConsumer().topic(CLASSIC).subscriptionName(reader)
        .subscriptionInitialPosition(org.apache.pulsar.client.api.SubscriptionInitialPosition.Earliest)
        .isAckReceiptEnabled(true).acknowledgmentGroupTime(0, TimeUnit.SECONDS).subscribe();
    repeat(() -> true, () -> {
      for (var each : classic.batchReceive()) {
        String message = new String(each.getValue());
        report("received", message, reader);
        classic.acknowledge(each);
        report("consumed", message, reader);
      }
    });
    for (String topic : List.of(SCALABLE, HELD)) {
      var consumer = client.newQueueConsumer(Schema.string()).topic(topic).subscriptionName(reader)
          .subscriptionInitialPosition(SubscriptionInitialPosition.EARLIEST).subscribe();
      repeat(() -> true, () -> consume(consumer, reader, inTransactions));
    }
  }

  void consume(QueueConsumer<String> consumer, String reader, boolean inTransaction)
      throws Exception {
    var batch = new ArrayList<org.apache.pulsar.client.api.v5.Message<String>>();
    for (var each = consumer.receive(Duration.ofSeconds(1)); each != null; ) {
      report("received", each.value(), reader);
      batch.add(each);
      each = batch.size() < 50 ? consumer.receive(Duration.ofMillis(5)) : null;
    }
    if (batch.isEmpty()) return;
    if (inTransaction) {
      Transaction transaction = client.newTransaction();
      for (var each : batch) consumer.acknowledge(each.id(), transaction);
      transaction.commit();
    } else {
      for (var each : batch) consumer.acknowledge(each.id());
    }
    for (var each : batch) report("consumed", each.value(), reader);
  }
}
