// The commands that deal with servers, not records: serve and ensemble.
#include <metastore/ensemble.h>

#include <fmt/core.h>

#include "cli/context.h"
#include "cli/metrics.h"
#include "core/text.h"
#include "server/server.h"

namespace metastore::cli {
namespace {

void PrintEnsemble(const Context& context, const Ensemble& ensemble) {
  Json servers = Json::Array();
  std::vector<std::string> lines;
  for (const EnsembleServer& server : ensemble.servers) {
    servers.Append(Json::Object()
                       .Set("id", server.id)
                       .Set("peer_address", server.peer_address)
                       .Set("client_address", server.client_address)
                       .Set("observer", server.observer));
    lines.push_back(fmt::format("server.{}={}:{}{}{}", server.id, server.peer_address,
                                server.observer ? "observer" : "participant",
                                server.client_address.empty() ? "" : ";", server.client_address));
  }
  lines.push_back(fmt::format("version={:x}", ensemble.version));
  context.Print(Json::Object().Set("servers", std::move(servers)).Set("version", ensemble.version),
                Lines(lines));
}

}  // namespace

void Serve([[maybe_unused]] Context& context, [[maybe_unused]] const Arguments& arguments) {
#ifdef METASTORE_WITH_SERVER
  internal::server::ServerOptions options;
  options.listen = arguments.Text("listen").value_or(options.listen);
  options.data = arguments.Text("data").value_or("");
  options.shards = arguments.Count("shards");
  options.log = Log(context.options().logger);
  const auto server = Must(internal::server::Server::Start(options));
  Json object = Json::Object().Set("listening", server->address());
  std::string text = fmt::format("listening on {}\n", server->address());
  std::unique_ptr<MetricsEndpoint> metrics;
  if (const auto listen = arguments.Text("metrics")) {
    metrics = MetricsEndpoint::Start(*listen, *server);
    object.Set("metrics", metrics->address());
    text += fmt::format("metrics at http://{}/metrics\n", metrics->address());
  }
  context.Print(object, text);
  WaitForSignal();
#else
  Fail(Error::kUnsupported, "this build has no server; build with -Doxia=enabled");
#endif
}

void EnsembleShow(Context& context, const Arguments& /*arguments*/) {
  ReleaseSignals();
  PrintEnsemble(context, Must(ReadEnsemble(context.url(), context.options())));
}

void EnsembleAdd(Context& context, const Arguments& arguments) {
  ReleaseSignals();
  PrintEnsemble(context, Must(AddToEnsemble(context.url(), arguments.operands, context.options())));
}

void EnsembleRemove(Context& context, const Arguments& arguments) {
  std::vector<std::int64_t> ids;
  for (const std::string& operand : arguments.operands) {
    const std::optional<std::int64_t> id = operand == "0" ? 0 : ParsePositive(operand);
    if (!id)
      Refuse(fmt::format("{} is no server id; see `ensemble show`", internal::Quote(operand)));
    ids.push_back(*id);
  }
  ReleaseSignals();
  PrintEnsemble(context, Must(RemoveFromEnsemble(context.url(), ids, context.options())));
}

}  // namespace metastore::cli
