<!-- Pulsar's metadata layer, as a peer in the tests of migration. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>metastore</groupId>
  <artifactId>pulsar-peer</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.pulsar</groupId>
      <artifactId>pulsar-metadata</artifactId>
      <version>5.0.1</version>
    </dependency>
  </dependencies>
</project>
