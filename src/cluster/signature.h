#pragma once

#include <string>
#include <string_view>

namespace rollmesh::cluster {

inline constexpr std::size_t signature_size = 40;

// HMAC-SHA1, in hexadecimal.
std::string sign(std::string key, std::string_view text);

// Takes as long wherever they differ.
bool signatures_match(std::string_view a, std::string_view b);

}  // namespace rollmesh::cluster
