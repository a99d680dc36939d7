#include "cluster/store.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <thread>

#include "cluster/signature.h"

namespace rollmesh::cluster {
namespace {

constexpr const char* generation_key = "rollmesh/generation";

std::string rank_key(const std::string& name, int64_t rank) { return concat(name, "/", rank); }

}  // namespace

bool poll_until(const std::function<bool()>& is_done, const WaitOptions& options) {
  const Stopwatch watch;
  while (!is_done()) {
    if (watch.elapsed() > options.timeout) return false;
    options.check();
    std::this_thread::sleep_for(std::clamp(watch.elapsed() / 4, Seconds(0.001), Seconds(0.1)));
  }
  return true;
}

std::string format_workers(const std::vector<int64_t>& ranks) {
  std::vector<std::string> numbers;
  for (const int64_t rank : ranks) numbers.push_back(std::to_string(rank));
  if (numbers.size() == 1) return "worker " + numbers.front();
  const std::string last = numbers.back();
  numbers.pop_back();
  return concat("workers ", join(numbers), " and ", last);
}

Store::Store(StorePointer c10d_store, int64_t generation, std::string secret)
    : c10d_store_(std::move(c10d_store)),
      generation_(generation),
      secret_(std::move(secret)),
      prefix_(concat("rollmesh/", generation, "/")) {}

int64_t Store::newest_generation(c10d::Store& c10d_store) {
  return c10d_store.add(generation_key, 0);
}

int64_t Store::begin_generation(c10d::Store& c10d_store) {
  return c10d_store.add(generation_key, 1);
}

std::string Store::sign(const std::string& text) const {
  return cluster::sign(secret_, prefix_ + text);
}

StorePointer Store::prefix_store(const std::string& prefix) const {
  return c10::make_intrusive<c10d::PrefixStore>(prefix_ + prefix, c10d_store_);
}

std::vector<std::uint8_t> Store::encode_signed(const std::string& key, const Json& value) const {
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  const std::string stored = sign(concat(key, "=", text)) + text;
  return {stored.begin(), stored.end()};
}

Json Store::decode_signed(const std::string& key, const std::vector<std::uint8_t>& bytes) const {
  const std::string stored(bytes.begin(), bytes.end());
  const std::string text = stored.substr(std::min(signature_size, stored.size()));
  if (!signatures_match(stored.substr(0, signature_size), sign(concat(key, "=", text)))) {
    throw BadSignatureError(concat("a process without this job's token wrote `", key,
                                   "` in its store. Keep other jobs off its port."));
  }
  return Json::parse(text);
}

void Store::set(const std::string& key, const Json& value) const {
  c10d_store_->set(prefix_ + key, encode_signed(key, value));
}

Json Store::get(const std::string& key, const WaitOptions& options) const {
  if (!wait([&] { return c10d_store_->check({prefix_ + key}); }, options)) {
    throw WorkerError(
        concat("the job's `", key, "` did not come within ", options.timeout.count(), " s."));
  }
  return decode_signed(key, c10d_store_->get(prefix_ + key));
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  return c10d_store_->add(prefix_ + key, amount);
}

Json Store::compute_once(const std::string& key, const std::function<Json()>& make,
                         const WaitOptions& options) const {
  if (add(key + "/callers", 1) == 1) set(key, make());
  return get(key, options);
}

void Store::arrive(const std::string& name, int64_t rank, const Json& value) const {
  set(rank_key(name, rank), value);
  add(name + "/arrived", 1);
}

Json Store::arrive_if_first(const std::string& name, int64_t rank, const Json& value) const {
  const std::string key = rank_key(name, rank);
  Json first =
      decode_signed(key, c10d_store_->compareSet(prefix_ + key, {}, encode_signed(key, value)));
  if (first == value) add(name + "/arrived", 1);
  return first;
}

void Store::await_arrivals(const std::string& name, const std::vector<int64_t>& ranks,
                           const WaitOptions& options) const {
  if (wait([&] { return add(name + "/arrived", 0) >= std::ssize(ranks); }, options)) return;
  std::vector<int64_t> missing;
  std::ranges::copy_if(ranks, std::back_inserter(missing), [&](int64_t rank) {
    return !c10d_store_->check({prefix_ + rank_key(name, rank)});
  });
  if (missing.empty()) return;
  throw WorkerError(concat(format_workers(missing), " did not reach `", name, "` within ",
                           options.timeout.count(), " s."));
}

std::vector<Json> Store::values(const std::string& name, const std::vector<int64_t>& ranks) const {
  std::vector<std::string> keys;
  for (const int64_t rank : ranks) keys.push_back(prefix_ + rank_key(name, rank));
  std::vector<Json> found;
  for (const std::vector<std::uint8_t>& bytes : c10d_store_->multiGet(keys)) {
    found.push_back(decode_signed(rank_key(name, ranks[found.size()]), bytes));
  }
  return found;
}

bool Store::wait(const std::function<bool()>& is_done, const WaitOptions& options) const {
  const auto is_done_or_superseded = [&] {
    if (const int64_t newest = newest_generation(*c10d_store_); newest > generation_) {
      throw SupersededError(concat("this process belongs to generation ", generation_,
                                   " of the job, which has since restarted as generation ", newest,
                                   ". End it."));
    }
    return is_done();
  };
  return poll_until(is_done_or_superseded, options);
}

}  // namespace rollmesh::cluster
