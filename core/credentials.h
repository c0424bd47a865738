// Chooses the credentials for a URL. No error from here repeats a secret.
#pragma once

#include <metastore/options.h>
#include <metastore/url.h>

#include <string_view>
#include <utility>
#include <vector>

namespace metastore::internal {

using CredentialEntries = std::vector<std::pair<Url, Credentials>>;

// A store with Traits::access_lists takes a Credentials::token of this prefix and "NAME:SECRET" as
// one more login, beside any that the other fields give. Only a seal makes such a token.
inline constexpr std::string_view kExtraLoginPrefix = "extra-login:";

bool AsksForSasl(const Credentials& given);
// Whether records that are created without an `acl` admit only their creator.
bool HasLogin(const Credentials& given);

// Reads the text of Options::credentials_file. kInvalidArgument names the line.
absl::StatusOr<CredentialEntries> ParseCredentials(std::string_view text);

// Those of the entry that covers `url` most narrowly; empty if none does. It reads the file.
absl::StatusOr<Credentials> CredentialsFor(const Url& url, const Options& options);

}  // namespace metastore::internal
