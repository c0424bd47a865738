// `metastore doctor`.
#include "admin/doctor.h"

#include <fmt/core.h>

#include "cli/context.h"
#include "core/text.h"

namespace metastore::cli {

void Doctor(Context& context, const Arguments& arguments) {
  std::optional<Token> seen;
  if (const auto text = arguments.Text("token")) {
    seen = ParsePositive(internal::Trim(*text));
    if (!seen) {
      Refuse(fmt::format("--token takes a fencing token, which is a whole number, not {}",
                         internal::Quote(*text)));
    }
  }
  const Diagnosis diagnosis = Await(internal::Examine(context.Reader(), seen));
  Json findings = Json::Array();
  std::string text;
  for (const auto& [check, problem, remedy] : diagnosis.findings) {
    findings.Append(
        Json::Object().Set("check", check).Set("problem", problem).Set("remedy", remedy));
    text += Lines({problem}, check + ": ") + Lines({remedy}, "  to do: ");
  }
  text += Lines(diagnosis.unchecked, "not checked: ");
  absl::Status verdict;
  if (diagnosis.findings.empty()) {
    text += "no findings\n";
  } else {
    verdict = MakeError(Error::kBadVersion, fmt::format("findings: {}", diagnosis.findings.size()));
  }
  Json object = Json::Object().Set("findings", std::move(findings));
  context.Conclude(object.Set("unchecked", Json::Array(diagnosis.unchecked)), text, verdict);
}

}  // namespace metastore::cli
