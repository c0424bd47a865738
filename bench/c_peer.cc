// ZooKeeper's C client with nothing on top of it: the limit for any library that uses it.
//   c_peer HOST:PORT put|get IN_FLIGHT PER_REQUEST SECONDS RECORDS
// It works on /peer/0 and up, which must exist, and prints figures as `metastore bench` does.
#include <poll.h>
#include <sys/resource.h>
#include <zookeeper/zookeeper.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

struct Request {
  Clock::time_point sent;
  std::vector<zoo_op_result_t> results;
};

// Replies come in the order of the requests.
std::deque<Request> open;
std::vector<Clock::duration> latencies;

void Answered(int code) {
  if (code != ZOK) {
    std::fprintf(stderr, "c_peer: %s\n", zerror(code));
    std::_Exit(1);
  }
  latencies.push_back(Clock::now() - open.front().sent);
  open.pop_front();
}

void Turn(zhandle_t* handle) {
  pollfd socket{};
  int interest = 0;
  timeval unused{};
  zookeeper_interest(handle, &socket.fd, &interest, &unused);
  socket.events = POLLIN | ((interest & ZOOKEEPER_WRITE) != 0 ? POLLOUT : 0);
  poll(&socket, 1, 100);
  zookeeper_process(handle, ((socket.revents & POLLIN) != 0 ? ZOOKEEPER_READ : 0) |
                                ((socket.revents & POLLOUT) != 0 ? ZOOKEEPER_WRITE : 0));
}

double CpuMicroseconds() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return 1e6 * (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) + usage.ru_utime.tv_usec +
         usage.ru_stime.tv_usec;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 7) return 2;
  const bool get = std::string(argv[2]) == "get";
  const std::size_t per_request = std::stoul(argv[4]);
  const std::size_t window = std::stoul(argv[3]) / per_request;
  const std::chrono::duration<double> length(std::stod(argv[5]));
  std::vector<std::string> paths(std::stoul(argv[6]));
  for (std::size_t i = 0; i < paths.size(); ++i) paths[i] = "/peer/" + std::to_string(i);
  const std::string value(128, 'v');

  zoo_set_debug_level(ZOO_LOG_LEVEL_ERROR);
  zhandle_t* handle = zookeeper_init(argv[1], nullptr, 30'000, nullptr, nullptr, 0);
  zoo_set_servers_resolution_delay(handle, -1);
  for (int turns = 0; zoo_state(handle) != ZOO_CONNECTED_STATE; ++turns) {
    if (turns == 1000) return 1;
    Turn(handle);
  }

  std::size_t made = 0;
  std::vector<zoo_op_t> operations(per_request);
  const auto next = [&] { return paths[made++ % paths.size()].c_str(); };
  const double cpu = CpuMicroseconds();
  const Clock::time_point began = Clock::now();
  do {
    while (open.size() < window && Clock::now() - began < length) {
      Request& request = open.emplace_back(Request{Clock::now(), {}});
      if (get) {
        zoo_aget(handle, next(), 0, [](int code, auto...) { Answered(code); }, nullptr);
      } else if (per_request == 1) {
        zoo_aset(
            handle, next(), value.data(), 128, -1, [](int code, auto...) { Answered(code); },
            nullptr);
      } else {
        for (zoo_op_t& set : operations)
          zoo_set_op_init(&set, next(), value.data(), 128, -1, nullptr);
        request.results.resize(per_request);
        zoo_amulti(
            handle, static_cast<int>(per_request), operations.data(), request.results.data(),
            [](int code, auto...) { Answered(code); }, nullptr);
      }
    }
    Turn(handle);
  } while (!open.empty() || Clock::now() - began < length);

  const std::chrono::duration<double> took = Clock::now() - began;
  std::sort(latencies.begin(), latencies.end());
  std::printf("{\"per_second\":%f,\"p50_us\":%f,\"cpu_us\":%f}\n", made / took.count(),
              std::chrono::duration<double, std::micro>(latencies[latencies.size() / 2]).count(),
              (CpuMicroseconds() - cpu) / made);
  zookeeper_close(handle);
}
