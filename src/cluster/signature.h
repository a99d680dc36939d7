#pragma once

#include <string>
#include <string_view>

namespace rollmesh::cluster {

inline constexpr std::size_t signature_size = 40;

// Returns the HMAC-SHA1 of `text` as `signature_size` hexadecimal digits.
std::string sign(std::string key, std::string_view text);

// Compares two signatures in constant time, so that timing does not reveal where they differ.
bool signatures_match(std::string_view a, std::string_view b);

}  // namespace rollmesh::cluster
