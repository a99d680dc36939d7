#include "control/worker.h"

namespace rollmesh::control {
namespace {

using comm::controller_rank;

// A worker waits this long, or until the job ends, before it reports a PeerError. The failure which
// caused that error then reaches the controller first, and is the one shown to the user.
constexpr Seconds peer_error_delay{2};

}  // namespace

void Command::respond(Message value, int64_t item, std::optional<Message> result) {
  if (slots().front() != no_slot) send_response(std::move(value), item, std::move(result));
}

void Command::send_to_controller(Message message) {
  if (slots().front() == no_slot) return;
  message.body =
      make_message(MessageKind::worker_message, id(), worker_message_slot, std::move(message.body))
          .body;
  worker_.mailbox_->send(controller_rank, std::move(message));
}

std::vector<Message> Command::receive_from_controller(Seconds timeout) {
  std::vector<Message> messages;
  if (slots().front() == no_slot) return messages;
  while (auto received =
             worker_.receive(controller_topic, controller_rank, std::exchange(timeout, {}))) {
    messages.push_back(std::move(received->message));
  }
  return messages;
}

void Command::send_response(Message value, int64_t item, std::optional<Message> result) {
  Json spans = Json::array();
  const double now = worker_.trace_.now();
  for (const Span& span : worker_.trace_.take()) {
    spans.push_back({span.name, now - span.start, now - span.end});
  }
  const int64_t slot = std::exchange(slots().at(item), nullptr);
  if (result) worker_.channel_.finish(*result);
  const auto lock = worker_.mailbox_->lock();
  std::optional<int64_t> result_id;
  if (result) {
    result_id = worker_.results_.new_id();
    worker_.results_.put(*result_id, {std::move(*result)});
  }
  Message response =
      make_message(MessageKind::response, id(), slot, std::move(value.body), result_id,
                   std::exchange(since_response_, {}).seconds(), std::move(spans));
  response.tensors = std::move(value.tensors);
  worker_.mailbox_->send(controller_rank, std::move(response));
}

Worker::Worker(std::shared_ptr<comm::Mailbox> mailbox, OpenBackend open_backend,
               comm::LinkOptions links)
    : mailbox_(std::move(mailbox)),
      open_backend_(std::move(open_backend)),
      channel_(mailbox_, *this, std::move(links)) {
  // A replacement worker announces itself, since the controller knows only the original workers.
  if (rank() >= mailbox_->workers())
    mailbox_->send(controller_rank, make_message(MessageKind::joined));
}

void Worker::serve(const CommandHandlers& handlers) {
  while (true) {
    if (!mailbox_->wait([&] { return has_ended_ || !commands_.empty(); }, std::chrono::hours(1))) {
      continue;
    }
    auto lock = mailbox_->lock();
    if (has_ended_) return;
    Message message = std::move(commands_.front());
    commands_.pop_front();
    running_id_ = message.body[1];
    is_tracing_ = message.body[6];
    rounds_ = 0;
    // Drop the messages that earlier commands left unread. Command ids only increase.
    peer_messages_.erase(peer_messages_.begin(), peer_messages_.lower_bound({running_id_, ""}));
    peers_.erase(peers_.begin(), peers_.lower_bound(running_id_));
    lock.unlock();
    run(handlers, {*this, std::move(message)});
  }
}

void Worker::run(const CommandHandlers& handlers, Command command) {
  const auto report_failure = [&](const char* text, bool is_input_error) {
    set_receive_targets({});
    mailbox_->send(controller_rank, make_message(MessageKind::failure, command.id(), command.name(),
                                                 text, is_input_error));
  };
  try {
    const auto handler = handlers.find(command.name());
    if (handler == handlers.end()) throw std::logic_error("it has no such call");
    handler->second(command);
    set_receive_targets({});
    for (int64_t item = 0; item < std::ssize(command.slots()); ++item) {
      if (!command.slots()[item].is_null()) command.send_response({}, item, {});
    }
  } catch (const comm::PeerError& error) {
    std::ignore = wait_for_job_end(peer_error_delay);
    report_failure(error.what(), false);
  } catch (const InputError& error) {
    report_failure(error.what(), true);
  } catch (const std::exception& error) {
    report_failure(error.what(), false);
  }
  const auto lock = mailbox_->lock();
  active_commands_.erase(command.id());
}

std::optional<std::string> Worker::wait_for_job_end(Seconds timeout) const {
  if (end_reason_.wait_for(timeout) != std::future_status::ready) return {};
  return end_reason_.get();
}

void Worker::request_stop(const std::string& reason) {
  mailbox_->send(controller_rank, make_message(MessageKind::request_stop, reason));
}

Message Worker::fetch(const schema::ResultHandle& handle) {
  // Heartbeats detect the death of the source worker. This timeout is for a broken connection
  // between two workers that are both alive.
  constexpr std::chrono::minutes timeout{10};
  auto lock = mailbox_->lock();
  const int64_t id = results_.new_id();
  // The callback shares this state, because it may run after this function has timed out.
  const auto error = std::make_shared<std::optional<std::string>>(mailbox_->name(handle.worker) +
                                                                  " did not hand over a result.");
  const auto is_done = std::make_shared<bool>(false);
  results_.fetch(id, {handle}, {}, [=](const std::optional<std::string>& found) {
    *error = found;
    *is_done = true;
  });
  lock.unlock();
  mailbox_->wait([&] { return *is_done || has_ended_; }, timeout);
  lock.lock();
  if (const std::optional<std::string>& reason = *error) throw comm::PeerError(*reason);
  return results_.take(id).message;
}

// Starts a fetch that the controller has requested, and reports to the controller when it ends.
void Worker::start_fetch(const Json& body) {
  const int64_t command_id = body.at(1);
  const int64_t id = body.at(2);
  results_.fetch(id, body.at(3), body.at(4).get<std::optional<TensorNames>>(),
                 [this, command_id, id](const std::optional<std::string>& error) {
                   mailbox_->send(controller_rank,
                                  make_message(MessageKind::worker_message, command_id,
                                               fetch_done_slot, Json::array({id, error})));
                 });
}

void Worker::store_result(int64_t id, StoredResult result) {
  channel_.finish(result.message);
  const auto lock = mailbox_->lock();
  results_.put(id, std::move(result));
}

schema::ResultRef Worker::share_result(Message message) {
  channel_.finish(message);
  const auto release = [this](const schema::ResultHandle* handle) {
    const std::unique_ptr<const schema::ResultHandle> owner(handle);
    take_result(handle->id);
  };
  const auto lock = mailbox_->lock();
  const int64_t id = results_.new_id();
  results_.put(id, {std::move(message)});
  return {new schema::ResultHandle{rank(), id}, release};
}

StoredResult Worker::take_result(int64_t id) {
  const auto lock = mailbox_->lock();
  return results_.take(id);
}

int64_t Worker::count_results() const {
  const auto lock = mailbox_->lock();
  return results_.size();
}

comm::ProcessGroup Worker::process_group(const schema::DeviceMesh& mesh, schema::Axis axis,
                                         bool has_backend) {
  const std::vector<int64_t> ranks = mesh.group(rank(), axis);
  if (ranks.size() == 1 || !has_backend || !open_backend_) return {*this, ranks, nullptr};
  if (!backends_.contains(ranks)) backends_[ranks] = open_backend_(ranks);
  return {*this, ranks, backends_.at(ranks)};
}

void Worker::send(int64_t receiver, const std::string& topic, Message message) {
  message.body =
      make_message(MessageKind::peer_message, running_id_, topic, std::move(message.body)).body;
  {
    const auto lock = mailbox_->lock();
    peers_[running_id_].insert(receiver);
  }
  channel_.send(receiver, std::move(message));
}

std::optional<Worker::PeerMessage> Worker::receive(const std::string& topic,
                                                   std::optional<int64_t> sender, Seconds timeout) {
  auto lock = mailbox_->lock();
  std::deque<PeerMessage>& queue = peer_messages_[{running_id_, topic}];
  lock.unlock();
  const auto find = [&] {
    return sender ? std::ranges::find(queue, *sender, &PeerMessage::sender) : queue.begin();
  };
  mailbox_->wait([&] { return find() != queue.end() || has_ended_ || find_lost_peer(sender); },
                 timeout);
  lock.lock();
  if (const auto reason = find_lost_peer(sender)) throw comm::PeerError(*reason);
  if (has_ended_) throw comm::PeerError("the job has ended.");
  const auto found = find();
  if (found == queue.end()) return std::nullopt;
  PeerMessage received = std::move(*found);
  queue.erase(found);
  return received;
}

// Returns the reason for the loss of `sender` or of a peer of the running command, or nullopt if
// none is lost. Fetching a result does not make its source a peer, so its loss fails no receive.
std::optional<std::string> Worker::find_lost_peer(std::optional<int64_t> sender) const {
  if (const auto found = peers_.find(running_id_); found != peers_.end()) {
    for (const int64_t peer : found->second) {
      if (auto reason = results_.loss_reason(peer)) return reason;
    }
  }
  return results_.loss_reason(sender.value_or(controller_rank));
}

bool Worker::is_cancelled() const {
  const auto lock = mailbox_->lock();
  return !active_commands_.contains(running_id_);
}

void Worker::on_message(int64_t sender, Message message) {
  const Json& body = message.body;
  switch (body.at(0).get<MessageKind>()) {
    case MessageKind::command:
      if (!body.at(5).is_array() || body.at(5).empty() || !body.at(6).is_boolean())
        throw std::invalid_argument("a command has no slots");
      active_commands_.insert(body.at(1).get<int64_t>());
      commands_.push_back(std::move(message));
      break;
    case MessageKind::cancel:
      active_commands_.erase(body.at(1).get<int64_t>());
      break;
    case MessageKind::release:
      results_.release(body.at(1));
      break;
    case MessageKind::start_fetch:
      start_fetch(body);
      break;
    case MessageKind::worker_lost:
      mailbox_->disconnect(body.at(1), "is lost");
      break;
    case MessageKind::stop:
      mailbox_->send(controller_rank, make_message(MessageKind::stopped));
      end(body.at(1));
      break;
    case MessageKind::fetch_request:
    case MessageKind::fetch_response:
      results_.on_message(sender, std::move(message));
      break;
    case MessageKind::peer_message:
      peers_[body.at(1)].insert(sender);
      peer_messages_[{body.at(1), body.at(2)}].push_back(
          {sender, {std::move(message.body.at(3)), std::move(message.tensors)}});
      break;
    default:
      throw std::invalid_argument("it is not meant for a worker");
  }
}

void Worker::on_member_lost(int64_t member, const std::string& reason) {
  results_.on_member_lost(member, reason);
  if (member == controller_rank) end(reason);
}

void Worker::end(const std::string& reason) {
  active_commands_.clear();
  if (!std::exchange(has_ended_, true)) end_promise_.set_value(reason);
}

}  // namespace rollmesh::control
