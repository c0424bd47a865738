#include "core/call.h"

namespace metastore::internal {
namespace {

// A request up to this size stays until the future is dropped. That is usually on the thread that
// allocated it, where freeing it costs a fraction of what it does on the loop.
constexpr std::size_t kLargestKept = 2048;

}  // namespace

void Call::End(const absl::Status& status) {
  std::visit(
      [&](auto* state) {
        state->result = status;
        state->MarkReady();
      },
      reply_);
}

// The future can keep the rest for long, and drop it on any thread. So whatever is large, or may
// own something of the loop's, goes here.
void Call::OnUnreferenced() {
  const std::shared_ptr<FutureCore> block = std::move(block_);
  if (!done_) End(BrokenPromise());
  destination = nullptr;
  if (!writes()) return;
  WriteCall& request = as_write();
  request.precondition = nullptr;
  request.write.siblings = nullptr;
  if (SizeOf(request) > kLargestKept) request.transaction = nullptr;
  if (request.write.value.capacity() > kLargestKept) std::string().swap(request.write.value);
}

}  // namespace metastore::internal
