#include "cluster/store.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <thread>

#include "cluster/signature.h"

namespace rollmesh::cluster {
namespace {

constexpr const char* generation_key = "rollmesh/generation";

std::string seat(const std::string& name, int64_t rank) { return concat(name, "/", rank); }

}  // namespace

bool poll_until(const std::function<bool()>& is_done, const WaitOptions& patience) {
  const Stopwatch watch;
  while (!is_done()) {
    if (watch.elapsed() > patience.timeout) return false;
    patience.check();
    std::this_thread::sleep_for(std::clamp(watch.elapsed() / 4, Seconds(0.001), Seconds(0.1)));
  }
  return true;
}

std::string name_workers(const std::vector<int64_t>& ranks) {
  std::vector<std::string> numbers;
  for (const int64_t rank : ranks) numbers.push_back(std::to_string(rank));
  if (numbers.size() == 1) return "worker " + numbers.front();
  const std::string last = numbers.back();
  numbers.pop_back();
  return concat("workers ", join(numbers), " and ", last);
}

Store::Store(StorePointer shared, int64_t generation, std::string secret)
    : shared_(std::move(shared)),
      generation_(generation),
      secret_(std::move(secret)),
      prefix_(concat("rollmesh/", generation, "/")) {}

int64_t Store::newest_generation(c10d::Store& shared) { return shared.add(generation_key, 0); }

int64_t Store::begin_generation(c10d::Store& shared) { return shared.add(generation_key, 1); }

std::string Store::sign(const std::string& text) const {
  return cluster::sign(secret_, prefix_ + text);
}

StorePointer Store::branch(const std::string& prefix) const {
  return c10::make_intrusive<c10d::PrefixStore>(prefix_ + prefix, shared_);
}

std::vector<std::uint8_t> Store::seal(const std::string& key, const Json& value) const {
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  const std::string sealed = sign(concat(key, "=", text)) + text;
  return {sealed.begin(), sealed.end()};
}

Json Store::unseal(const std::string& key, const std::vector<std::uint8_t>& bytes) const {
  const std::string sealed(bytes.begin(), bytes.end());
  const std::string text = sealed.substr(std::min(signature_size, sealed.size()));
  if (!signatures_match(sealed.substr(0, signature_size), sign(concat(key, "=", text)))) {
    throw BadSignatureError(concat("a process without this job's token wrote `", key,
                                   "` in its store. Keep other jobs off its port."));
  }
  return Json::parse(text);
}

void Store::set(const std::string& key, const Json& value) const {
  shared_->set(prefix_ + key, seal(key, value));
}

Json Store::get(const std::string& key, const WaitOptions& patience) const {
  if (!wait([&] { return shared_->check({prefix_ + key}); }, patience)) {
    throw WorkerError(
        concat("the job's `", key, "` did not come within ", patience.timeout.count(), " s."));
  }
  return unseal(key, shared_->get(prefix_ + key));
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  return shared_->add(prefix_ + key, amount);
}

Json Store::once(const std::string& key, const std::function<Json()>& make,
                 const WaitOptions& patience) const {
  if (add(key + "/callers", 1) == 1) set(key, make());
  return get(key, patience);
}

void Store::arrive(const std::string& name, int64_t rank, const Json& value) const {
  set(seat(name, rank), value);
  add(name + "/arrived", 1);
}

Json Store::arrive_first(const std::string& name, int64_t rank, const Json& value) const {
  const std::string key = seat(name, rank);
  Json first = unseal(key, shared_->compareSet(prefix_ + key, {}, seal(key, value)));
  if (first == value) add(name + "/arrived", 1);
  return first;
}

void Store::await(const std::string& name, const std::vector<int64_t>& ranks,
                  const WaitOptions& patience) const {
  if (wait([&] { return add(name + "/arrived", 0) >= std::ssize(ranks); }, patience)) return;
  std::vector<int64_t> missing;
  std::ranges::copy_if(ranks, std::back_inserter(missing),
                       [&](int64_t rank) { return !shared_->check({prefix_ + seat(name, rank)}); });
  if (missing.empty()) return;
  throw WorkerError(concat(name_workers(missing), " did not reach `", name, "` within ",
                           patience.timeout.count(), " s."));
}

std::vector<Json> Store::values(const std::string& name, const std::vector<int64_t>& ranks) const {
  std::vector<std::string> keys;
  for (const int64_t rank : ranks) keys.push_back(prefix_ + seat(name, rank));
  std::vector<Json> found;
  for (const std::vector<std::uint8_t>& bytes : shared_->multiGet(keys)) {
    found.push_back(unseal(seat(name, ranks[found.size()]), bytes));
  }
  return found;
}

bool Store::wait(const std::function<bool()>& is_done, const WaitOptions& patience) const {
  const auto is_done_in_time = [&] {
    if (const int64_t newest = newest_generation(*shared_); newest > generation_) {
      throw SupersededError(concat("this process belongs to generation ", generation_,
                                   " of the job, which has since restarted as generation ", newest,
                                   ". End it."));
    }
    return is_done();
  };
  return poll_until(is_done_in_time, patience);
}

}  // namespace rollmesh::cluster
