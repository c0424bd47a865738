// A program with a logger of its own. It prints what the library logs.
#include <metastore/metastore.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <iostream>

int main() {
  metastore::Options options;
  options.logger = std::make_shared<spdlog::logger>(
      "mine", std::make_shared<spdlog::sinks::ostream_sink_mt>(std::cout));
  options.logger->set_pattern("%n: %v");
  options.logger->set_level(spdlog::level::debug);
  return metastore::Connect("memory:", options).Get().ok() ? 0 : 1;
}
