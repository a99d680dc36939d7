#pragma once

#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/integers.h"
#include "base/json.h"

namespace rollmesh::schema {

// A model's config.json as transformers reads it: defaults filled in, nulls left out, and nested
// keys joined with dots.
class HfConfig {
 public:
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<std::string>,
                             std::vector<double>>;
  using Values = std::map<std::string, Value>;

  HfConfig() = default;
  explicit HfConfig(Values values) : values_(std::move(values)) {}

  [[nodiscard]] const Values& values() const { return values_; }
  // Whether the key is set, or has nested keys that are.
  [[nodiscard]] bool has(const std::string& key) const;
  // The keys that are nested in `key`, as a config of their own.
  [[nodiscard]] HfConfig section(const std::string& key) const;

  // These getters throw InputError if the key is missing or has another type.
  [[nodiscard]] int64_t size(const std::string& key) const;  // a positive integer
  [[nodiscard]] double number(const std::string& key) const;
  [[nodiscard]] const std::string& text(const std::string& key) const;
  [[nodiscard]] const std::vector<std::string>& texts(const std::string& key) const;
  [[nodiscard]] std::vector<double> numbers(const std::string& key) const;

  [[nodiscard]] int64_t size_or(const std::string& key, int64_t fallback) const;
  [[nodiscard]] double number_or(const std::string& key, double fallback) const;
  [[nodiscard]] bool flag_or(const std::string& key, bool fallback) const;

  // Throws an InputError that names the key, its value and the `supported` alternative.
  [[noreturn]] void refuse(const std::string& key, const std::string& supported) const;
  // Refuses the key if it is set.
  void require_absent(const std::string& key, const std::string& supported) const;
  // Refuses the key if it is set to a value other than `supported`.
  void require_flag(const std::string& key, bool supported) const;

 private:
  template <class T>
  const T& get(const std::string& key, const char* expected) const;

  Values values_;
  std::string section_;  // what precedes a key in error messages
};

void to_json(Json& to, const HfConfig& from);
// Flattens nested objects into dotted keys. Nulls are left out, as are lists that hold anything
// other than only strings or only numbers.
void from_json(const Json& from, HfConfig& to);

}  // namespace rollmesh::schema
