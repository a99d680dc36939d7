#include "control/result_store.h"

#include <algorithm>
#include <set>

namespace rollmesh::control {

StoredResult ResultStore::take(int64_t id) {
  const auto entry = held_.extract(id);
  return entry ? std::move(entry.mapped()) : StoredResult();
}

void ResultStore::gather(int64_t id, const std::vector<schema::ResultHandle>& sources,
                         const std::optional<TensorNames>& wanted, Done done) {
  PendingFetch& gathering = gatherings_[id] = {.done = std::move(done)};
  for (const schema::ResultHandle& source : sources) gathering.awaited.push_back(source.worker);
  for (const auto& [worker, held] : sources) {
    Message fetch = make_message(MessageKind::fetch, id, held, wanted);
    if (lost_.contains(worker)) {
      gathering.fault = lost_.at(worker);
      settle(id, worker);
    } else if (worker == mailbox_.rank()) {
      add_part(worker, hand_over(fetch.body));
    } else {
      mailbox_.send(worker, std::move(fetch));
    }
  }
}

void ResultStore::read(int64_t sender, Message message) {
  if (message.body.at(0) == MessageKind::fetch) {
    mailbox_.send(sender, hand_over(message.body));
  } else {
    add_part(sender, std::move(message));
  }
}

Message ResultStore::hand_over(const Json& fetch) const {
  const auto found = held_.find(fetch.at(2));
  if (found == held_.end()) return make_message(MessageKind::fetched, fetch.at(1));
  StoredResult part = found->second;
  if (!fetch.at(3).is_null()) {
    const std::set<std::string> wanted = fetch.at(3);
    const auto& [whole, names] = found->second;
    part = {.message = {whole.body}};
    for (std::size_t index = 0; index < names.size(); ++index) {
      if (!wanted.contains(names[index])) continue;
      part.names.push_back(names[index]);
      part.message.tensors.push_back(whole.tensors.at(index));
    }
  }
  return {make_message(MessageKind::fetched, fetch.at(1), std::move(part.message.body), part.names)
              .body,
          std::move(part.message.tensors)};
}

void ResultStore::add_part(int64_t sender, Message part) {
  const int64_t id = part.body.at(1);
  auto& [result, awaited, fault, done] = gatherings_.at(id);
  if (part.body.size() > 2) {
    result.message.body = std::move(part.body.at(2));
    std::ranges::move(part.body.at(3).get<TensorNames>(), std::back_inserter(result.names));
    std::ranges::move(part.tensors, std::back_inserter(result.message.tensors));
  } else {
    fault = mailbox_.name(sender) + " did not hand over a result.";
  }
  settle(id, sender);
}

void ResultStore::settle(int64_t id, int64_t source) {
  std::erase(gatherings_.at(id).awaited, source);
  if (!gatherings_.at(id).awaited.empty()) return;
  PendingFetch gathering = std::move(gatherings_.extract(id).mapped());
  if (!gathering.fault) keep(id, std::move(gathering.result));
  gathering.done(gathering.fault);
}

void ResultStore::lose(int64_t member, const std::string& report) {
  lost_[member] = report;
  std::vector<int64_t> failed;
  for (auto& [id, gathering] : gatherings_) {
    if (std::ranges::count(gathering.awaited, member) == 0) continue;
    gathering.fault = report;
    failed.push_back(id);
  }
  for (const int64_t id : failed) settle(id, member);
}

std::optional<std::string> ResultStore::loss(int64_t member) const {
  const auto found = lost_.find(member);
  return found == lost_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace rollmesh::control
