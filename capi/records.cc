// Reads, writes and watches of records.
#include "capi/receiver.h"
#include "core/text.h"

using namespace metastore;
using namespace metastore::capi;

namespace {

static_assert(METASTORE_EVENT_RESYNC == Ordinal(EventType::kResync));

metastore_result_t* ReadRecord(metastore_store_t* store, const char* path, bool with_value,
                               const metastore_call_options_t* options,
                               const metastore_receiver_t* then) noexcept {
  return Call(
      store, then,
      [&](metastore_store& open) { return open.store.Get(Path(path), ForRead(options)); },
      [with_value, asked = std::string(path ? path : "")](Outcome& outcome,
                                                          std::optional<Record> record) {
        if (!record) {
          outcome.error = METASTORE_NOT_FOUND;
          return outcome.SetMessage("there is no record at " + internal::Quote(asked));
        }
        outcome.stat = ToC(record->stat);
        if (with_value) outcome.SetValue(std::move(record->value));
      });
}

// A queue takes events at once, so the store cannot see its taker fall behind. As in the store, a
// full backlog ends in a resync, which covers every event until it has been taken.
auto ForwardEvents(Listener listener, std::string root, std::size_t limit) {
  return [listener = std::move(listener), root = std::move(root), limit,
          overflowed = false](const Event& happened) mutable {
    const std::size_t backlog = listener.backlog();
    if (overflowed && backlog != 0) return;
    overflowed = backlog >= limit;
    auto event = std::make_unique<Outcome>();
    event->state = Ordinal(overflowed ? EventType::kResync : happened.type);
    event->SetPath(overflowed ? root : happened.path);
    listener.Send(std::move(event));
  };
}

}  // namespace

metastore_result_t* metastore_get(metastore_store_t* store, const char* path,
                                  const metastore_call_options_t* options,
                                  const metastore_receiver_t* then) {
  return ReadRecord(store, path, true, options, then);
}

metastore_result_t* metastore_exists(metastore_store_t* store, const char* path,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then) {
  return ReadRecord(store, path, false, options, then);
}

metastore_result_t* metastore_children(metastore_store_t* store, const char* path,
                                       const metastore_call_options_t* options,
                                       const metastore_receiver_t* then) {
  return Call(
      store, then,
      [&](metastore_store& open) { return open.store.Children(Path(path), ForRead(options)); },
      [](Outcome& outcome, std::vector<std::string> names) {
        std::vector<Outcome::Item> items;
        items.reserve(names.size());
        for (std::string& name : names) items.push_back({std::move(name)});
        outcome.SetItems(std::move(items));
      });
}

metastore_result_t* metastore_put(metastore_store_t* store, const char* path, const void* value,
                                  size_t value_size, const metastore_call_options_t* options,
                                  const metastore_receiver_t* then) {
  const auto start = [&](metastore_store& open) {
    const CallOptions given(options, kTakenByPut | kTakesTimeout | kTakesGuard);
    return given.WriteThrough(open, [&](const auto& writer) {
      return writer.Put(Path(path), Value(value, value_size), given.ForPut());
    });
  };
  return Call(store, then, start, [](Outcome& outcome, Written written) {
    outcome.SetPath(std::move(written.path));
    outcome.stat = ToC(written.stat);
  });
}

metastore_result_t* metastore_delete(metastore_store_t* store, const char* path,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then) {
  return Call(store, then, [&](metastore_store& open) {
    const CallOptions given(options, kTakesVersion | kTakesTimeout | kTakesGuard);
    return given.WriteThrough(
        open, [&](const auto& writer) { return writer.Delete(Path(path), given.ForDelete()); });
  });
}

metastore_result_t* metastore_delete_tree(metastore_store_t* store, const char* path,
                                          const metastore_call_options_t* options,
                                          const metastore_receiver_t* then) {
  return Call(store, then, [&](metastore_store& open) {
    return CallOptions(options, kTakesGuard).WriteThrough(open, [&](const auto& writer) {
      return writer.DeleteTree(Path(path));
    });
  });
}

metastore_result_t* metastore_watch(metastore_store_t* store, const char* path,
                                    const metastore_receiver_t* listener,
                                    const metastore_receiver_t* then) {
  return ListenThen(store, listener, then, [&](metastore_store& open, const Listener& to) {
    const std::string root(Path(path));
    const std::size_t limit = open.origin.core->options().max_pending_events;
    return open.store.Watch(root, ForwardEvents(to, root, limit));
  });
}
