#include "cluster/signature.h"

#include <c10/util/hash.h>

namespace rollmesh::cluster {
namespace {

constexpr std::size_t block_size = 64;

std::string sha1_bytes(const std::string& text) {
  const std::string hex = c10::sha1(text).str();
  std::string bytes;
  for (std::size_t at = 0; at < hex.size(); at += 2) {
    bytes.push_back(static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16)));
  }
  return bytes;
}

std::string xor_bytes(std::string key, unsigned char mask) {
  for (char& byte : key) byte = static_cast<char>(static_cast<unsigned char>(byte) ^ mask);
  return key;
}

}  // namespace

std::string sign(std::string key, std::string_view text) {
  if (key.size() > block_size) key = sha1_bytes(key);
  key.resize(block_size);
  // 0x5c and 0x36 are HMAC's outer and inner padding bytes (RFC 2104).
  return c10::sha1(xor_bytes(key, 0x5c) + sha1_bytes(xor_bytes(key, 0x36).append(text))).str();
}

bool signatures_match(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  int differences = 0;
  for (std::size_t at = 0; at < a.size(); ++at) differences += static_cast<int>(a[at] != b[at]);
  return differences == 0;
}

}  // namespace rollmesh::cluster
