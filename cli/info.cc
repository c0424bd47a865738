// `metastore info`: which store a URL leads to, and what it can do.
#include <fmt/core.h>

#include "cli/context.h"

namespace metastore::cli {
namespace {

// A backend may need a write to learn that it can guard them. So only if a reader finds that it
// cannot, a writer asks again.
StoreInfo Inquire(Context& context) {
  StoreInfo info = Await(context.Reader().Info());
  if (info.capabilities.contains(Capability::kGuardedWrites)) return info;
  try {
    const Store writer = Must(Open(context.url(), context.options()));
    return Await(writer.Info());
  } catch (const Failure& failure) {
    if (ErrorOf(failure.status) != Error::kPermissionDenied) throw;
    return info;
  }
}

}  // namespace

void Info(Context& context, const Arguments& /*arguments*/) {
  const StoreInfo info = Inquire(context);
  const bool version_known = !info.server_version.empty();
  Json object = Json::Object()
                    .Set("backend", info.backend)
                    .Set("server_version", version_known ? Json(info.server_version) : Json())
                    .Set("url", info.url)
                    .Set("forwarded_from", Json::Array(info.forwarded_from));
  std::string text = Lines({info.backend}, "backend: ") +
                     Lines({version_known ? info.server_version : "unknown"}, "server_version: ") +
                     Lines({info.url}, "url: ") + Lines(info.forwarded_from, "forwarded_from: ");
  for (const Capability capability : kAllCapabilities) {
    const bool has = info.capabilities.contains(capability);
    object.Set(Name(capability), has);
    text += fmt::format("{}: {}\n", Name(capability), has ? "yes" : "no");
  }
  context.Print(object, text);
}

}  // namespace metastore::cli
