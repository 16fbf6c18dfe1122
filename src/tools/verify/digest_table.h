// Tables of digests, as their .inc files hold them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>

namespace lanewise::verify {

struct StoredDigest {
  const char* name;
  uint64_t digest;
};

std::optional<uint64_t> find_digest(std::initializer_list<StoredDigest> table,
                                    const std::string& name);
std::string digest_line(const std::string& name, uint64_t digest);

}  // namespace lanewise::verify
