#include "control/worker.h"

#include <thread>

namespace rollmesh::control {
namespace {

using comm::controller_rank;

// Lets the failure that caused this one reach the controller first.
constexpr Seconds echo_delay{0.5};

}  // namespace

void Command::respond(Message value, int64_t item, std::optional<Message> kept) {
  if (slots().front() != no_slot) send_answer(std::move(value), item, std::move(kept));
}

void Command::send_to_controller(Message question) {
  if (slots().front() == no_slot) return;
  question.body =
      make_message(MessageKind::question, id(), question_slot, std::move(question.body)).body;
  worker_.mailbox_->send(controller_rank, std::move(question));
}

std::vector<Message> Command::receive_from_controller(Seconds timeout) {
  std::vector<Message> replies;
  if (slots().front() == no_slot) return replies;
  while (auto note = worker_.receive(reply_topic, controller_rank, std::exchange(timeout, {}))) {
    replies.push_back(std::move(note->message));
  }
  return replies;
}

void Command::send_answer(Message value, int64_t item, std::optional<Message> kept) {
  Json spans = Json::array();
  const double now = worker_.trace_.now();
  for (const Span& span : worker_.trace_.take()) {
    spans.push_back({span.name, now - span.start, now - span.end});
  }
  const int64_t slot = std::exchange(slots().at(item), nullptr);
  const auto held = worker_.mailbox_->lock();
  std::optional<int64_t> result;
  if (kept) {
    result = worker_.results_.new_id();
    worker_.results_.keep(*result, {std::move(*kept)});
  }
  Message reply = make_message(MessageKind::answer, id(), slot, std::move(value.body), result,
                               std::exchange(since_answer_, {}).seconds(), std::move(spans));
  reply.tensors = std::move(value.tensors);
  worker_.mailbox_->send(controller_rank, std::move(reply));
}

Worker::Worker(std::shared_ptr<comm::Mailbox> mailbox, Connect connect)
    : mailbox_(std::move(mailbox)), connect_(std::move(connect)) {
  mailbox_->set_reader(this);
  if (rank() >= mailbox_->workers())
    mailbox_->send(controller_rank, make_message(MessageKind::arrived));
}

Worker::~Worker() { mailbox_->set_reader(nullptr); }

void Worker::serve(const CommandHandlers& calls) {
  while (true) {
    if (!mailbox_->wait([&] { return has_ended_ || !commands_.empty(); }, std::chrono::hours(1))) {
      continue;
    }
    auto held = mailbox_->lock();
    if (has_ended_) return;
    Message command = std::move(commands_.front());
    commands_.pop_front();
    running_ = command.body[1];
    is_tracing_ = command.body[6];
    rounds_ = 0;
    notes_.erase(notes_.begin(), notes_.lower_bound({running_, ""}));
    held.unlock();
    run(calls, {*this, std::move(command)});
  }
}

void Worker::run(const CommandHandlers& calls, Command request) {
  const auto report = [&](const char* text, bool is_input) {
    mailbox_->send(controller_rank, make_message(MessageKind::failure, request.id(), request.call(),
                                                 text, is_input));
  };
  try {
    const auto call = calls.find(request.call());
    if (call == calls.end()) throw std::logic_error("it has no such call");
    call->second(request);
    set_receive_targets({});
    for (int64_t item = 0; item < std::ssize(request.slots()); ++item) {
      if (!request.slots()[item].is_null()) request.send_answer({}, item, {});
    }
  } catch (const comm::PeerError& error) {
    std::this_thread::sleep_for(echo_delay);
    report(error.what(), false);
  } catch (const InputError& error) {
    report(error.what(), true);
  } catch (const std::exception& error) {
    report(error.what(), false);
  }
  const auto held = mailbox_->lock();
  wanted_.erase(request.id());
}

std::optional<std::string> Worker::await_end(Seconds timeout) const {
  if (end_.wait_for(timeout) != std::future_status::ready) return {};
  return end_.get();
}

void Worker::ask_to_stop(const std::string& reason) {
  mailbox_->send(controller_rank, make_message(MessageKind::ask_to_stop, reason));
}

Message Worker::fetch(const schema::ResultHandle& handle) {
  // Heartbeats cover the holder's death. This covers a broken path between two live workers.
  constexpr std::chrono::minutes timeout{10};
  auto held = mailbox_->lock();
  const int64_t id = results_.new_id();
  const auto fault = std::make_shared<std::optional<std::string>>(mailbox_->name(handle.worker) +
                                                                  " did not hand over a result.");
  const auto is_over = std::make_shared<bool>(false);
  results_.gather(id, {handle}, {}, [=](const std::optional<std::string>& found) {
    *fault = found;
    *is_over = true;
  });
  held.unlock();
  mailbox_->wait([&] { return *is_over || has_ended_; }, timeout);
  held.lock();
  if (const std::optional<std::string>& report = *fault) throw comm::PeerError(*report);
  return results_.take(id).message;
}

void Worker::gather(const Json& order) {
  const int64_t command = order.at(1);
  const int64_t id = order.at(2);
  results_.gather(id, order.at(3), order.at(4).get<std::optional<TensorNames>>(),
                  [this, command, id](const std::optional<std::string>& fault) {
                    mailbox_->send(controller_rank,
                                   make_message(MessageKind::question, command, gathered_slot,
                                                Json::array({id, fault})));
                  });
}

void Worker::keep(int64_t id, StoredResult result) {
  const auto held = mailbox_->lock();
  results_.keep(id, std::move(result));
}

StoredResult Worker::take(int64_t id) {
  const auto held = mailbox_->lock();
  return results_.take(id);
}

int64_t Worker::count_results() const {
  const auto held = mailbox_->lock();
  return results_.size();
}

comm::ProcessGroup Worker::process_group(const schema::Placement& placement, schema::Axis axis,
                                         bool has_backend) {
  const std::vector<int64_t> ranks = placement.group(rank(), axis);
  if (ranks.size() == 1 || !has_backend || !connect_) return {*this, ranks, nullptr};
  if (!backends_.contains(ranks)) backends_[ranks] = connect_(ranks);
  return {*this, ranks, backends_.at(ranks)};
}

void Worker::send(int64_t receiver, const std::string& topic, Message message) {
  message.body = make_message(MessageKind::note, running_, topic, std::move(message.body)).body;
  const auto held = mailbox_->lock();
  partners_.insert(receiver);
  mailbox_->send(receiver, std::move(message));
}

std::optional<Worker::PeerMessage> Worker::receive(const std::string& topic,
                                                   std::optional<int64_t> sender, Seconds timeout) {
  auto held = mailbox_->lock();
  std::deque<PeerMessage>& notes = notes_[{running_, topic}];
  held.unlock();
  const auto find = [&] {
    return sender ? std::ranges::find(notes, *sender, &PeerMessage::sender) : notes.begin();
  };
  mailbox_->wait([&] { return find() != notes.end() || has_ended_ || find_lost_partner(sender); },
                 timeout);
  held.lock();
  if (const auto report = find_lost_partner(sender)) throw comm::PeerError(*report);
  if (has_ended_) throw comm::PeerError("the job has ended.");
  const auto found = find();
  if (found == notes.end()) return std::nullopt;
  PeerMessage note = std::move(*found);
  notes.erase(found);
  return note;
}

// The loss of a worker from which it has only fetched is no reason to end a command.
std::optional<std::string> Worker::find_lost_partner(std::optional<int64_t> sender) const {
  for (const int64_t partner : partners_) {
    if (auto report = results_.loss(partner)) return report;
  }
  return results_.loss(sender.value_or(controller_rank));
}

bool Worker::is_cancelled() const {
  const auto held = mailbox_->lock();
  return !wanted_.contains(running_);
}

void Worker::read(int64_t sender, Message message) {
  const Json& body = message.body;
  switch (body.at(0).get<MessageKind>()) {
    case MessageKind::command:
      if (!body.at(5).is_array() || body.at(5).empty() || !body.at(6).is_boolean())
        throw std::invalid_argument("a command has no slots");
      wanted_.insert(body.at(1).get<int64_t>());
      commands_.push_back(std::move(message));
      break;
    case MessageKind::cancel:
      wanted_.erase(body.at(1).get<int64_t>());
      break;
    case MessageKind::release:
      results_.release(body.at(1));
      break;
    case MessageKind::gather:
      gather(body);
      break;
    case MessageKind::forget:
      mailbox_->disconnect(body.at(1), "is lost");
      break;
    case MessageKind::stop:
      mailbox_->send(controller_rank, make_message(MessageKind::stopped));
      end(body.at(1));
      break;
    case MessageKind::fetch:
    case MessageKind::fetched:
      results_.read(sender, std::move(message));
      break;
    case MessageKind::note:
      partners_.insert(sender);
      notes_[{body.at(1), body.at(2)}].push_back(
          {sender, {std::move(message.body.at(3)), std::move(message.tensors)}});
      break;
    default:
      throw std::invalid_argument("it is not meant for a worker");
  }
}

void Worker::lose(int64_t member, const std::string& report) {
  results_.lose(member, report);
  if (member == controller_rank) end(report);
}

void Worker::end(const std::string& reason) {
  wanted_.clear();
  if (!std::exchange(has_ended_, true)) ending_.set_value(reason);
}

}  // namespace rollmesh::control
