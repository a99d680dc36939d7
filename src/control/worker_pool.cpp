#include "control/worker_pool.h"

#include <algorithm>

#include "base/openmp.h"

namespace rollmesh::control {
namespace {

constexpr Seconds check_interval{0.1};
constexpr Seconds stop_timeout{2};  // how long `close` waits for the workers to confirm

}  // namespace

struct Future::State {
  int64_t id = 0;
  std::string name;
  std::vector<schema::ResultRef> inputs;
  std::map<int64_t, int64_t> outstanding;  // how many responses each worker has yet to send
  std::deque<Response> responses;          // received but not yet taken
  bool is_wanted = true;                   // false once the last Future has been destroyed
  std::exception_ptr failure;              // set only if the pool isolates failures
};

Future::Future(WorkerPool& pool, std::shared_ptr<State> state) : pool_(&pool) {
  State* const pointer = state.get();
  const auto cancel = [state = std::move(state), mailbox = std::weak_ptr(pool.mailbox_)](State*) {
    const auto alive = mailbox.lock();
    if (!alive) return;
    const auto lock = alive->lock();
    state->is_wanted = false;
    state->responses.clear();
    for (const auto& [worker, count] : state->outstanding) {
      alive->send(worker, make_message(MessageKind::cancel, state->id));
    }
  };
  state_ = {pointer, cancel};
}

void Future::wait(c10::function_ref<bool()> condition, const CancelCheck& check) const {
  const auto is_over = [&] { return pool_->failure_ || state_->failure || condition(); };
  while (!pool_->mailbox_->wait(is_over, check_interval)) {
    release_idle_threads();
    if (check) check();
  }
  check_failure();
}

void Future::check_failure() const {
  pool_->check_failure();
  const auto lock = pool_->mailbox_->lock();
  if (state_->failure) std::rethrow_exception(state_->failure);
}

std::optional<Response> Future::poll() {
  const auto lock = pool_->mailbox_->lock();
  if (state_->responses.empty()) {
    check_failure();
    return std::nullopt;
  }
  Response response = std::move(state_->responses.front());
  state_->responses.pop_front();
  return response;
}

Response Future::next(const CancelCheck& check) {
  wait([&] { return !state_->responses.empty() || state_->outstanding.empty(); }, check);
  const auto lock = pool_->mailbox_->lock();
  Response response = std::move(state_->responses.at(0));
  state_->responses.pop_front();
  return response;
}

std::vector<Response> Future::get(const CancelCheck& check) {
  wait([&] { return state_->outstanding.empty(); }, check);
  std::vector<Response> responses;
  std::ranges::move(std::exchange(state_->responses, {}), std::back_inserter(responses));
  std::ranges::sort(responses, {}, &Response::slot);
  return responses;
}

bool Future::is_done(Seconds timeout) const {
  check_failure();
  return pool_->mailbox_->wait(
      [&] { return pool_->failure_ || state_->failure || state_->outstanding.empty(); }, timeout);
}

void Future::send_to_worker(int64_t worker, Message value) const {
  value.body =
      make_message(MessageKind::peer_message, state_->id, controller_topic, std::move(value.body))
          .body;
  pool_->mailbox_->send(worker, std::move(value));
}

void Future::start_fetch(int64_t worker, int64_t id, const std::vector<schema::ResultRef>& sources,
                         const std::optional<TensorNames>& wanted) const {
  std::vector<schema::ResultHandle> handles;
  for (const schema::ResultRef& source : sources) handles.push_back(*source);
  pool_->mailbox_->send(worker,
                        make_message(MessageKind::start_fetch, state_->id, id, handles, wanted));
}

WorkerPool::WorkerPool(std::shared_ptr<comm::Mailbox> mailbox)
    : mailbox_(std::move(mailbox)), size_(mailbox_->workers()) {
  for (int64_t worker = 0; worker < size_; ++worker) live_workers_.insert(worker);
  mailbox_->set_handler(this);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only when out of memory
WorkerPool::~WorkerPool() { close("the controller has ended."); }

std::vector<std::string> WorkerPool::hosts() const {
  check_failure();
  std::vector<std::string> hosts;
  for (int64_t worker = 0; worker < size_; ++worker) hosts.push_back(mailbox_->host(worker));
  return hosts;
}

std::set<int64_t> WorkerPool::live_workers() const {
  check_failure();
  const auto lock = mailbox_->lock();
  return live_workers_;
}

bool WorkerPool::has_joined(int64_t worker) const {
  if (worker < size_) return true;
  const auto lock = mailbox_->lock();
  return replacements_.contains(worker);
}

Future WorkerPool::submit(const std::string& name, std::vector<WorkerCommand> parts,
                          std::vector<schema::ResultRef> inputs) {
  check_failure();
  const auto lock = mailbox_->lock();
  const auto state = std::make_shared<Future::State>();
  state->id = next_id_++;
  state->name = name;
  state->inputs = std::move(inputs);
  if (!parts.empty()) pending_[state->id] = state;
  for (WorkerCommand& part : parts) {
    if (!live_workers_.contains(part.worker)) {
      fail(state,
           std::make_exception_ptr(LostWorkerError(mailbox_->name(part.worker) + " is lost.")));
      break;
    }
    state->outstanding[part.worker] = std::ssize(part.slots);
    Message command =
        make_message(MessageKind::command, state->id, name, std::move(part.arguments.body),
                     std::move(part.items), part.slots, trace_ != nullptr);
    command.tensors = std::move(part.arguments.tensors);
    mailbox_->send(part.worker, std::move(command));
  }
  return {*this, state};
}

schema::ResultRef WorkerPool::make_result_ref(int64_t worker, int64_t id) const {
  const auto release = [mailbox = std::weak_ptr(mailbox_)](const schema::ResultHandle* handle) {
    const std::unique_ptr<const schema::ResultHandle> owner(handle);
    // The reference may outlive the pool, and then there is no worker left to tell.
    if (const auto alive = mailbox.lock()) {
      alive->send(handle->worker, make_message(MessageKind::release, handle->id));
    }
  };
  return {new schema::ResultHandle{worker, id}, release};
}

int64_t WorkerPool::wait_for_activity(int64_t seen, Seconds timeout) const {
  mailbox_->wait([&] { return activity_count_ != seen; }, timeout);
  const auto lock = mailbox_->lock();
  return activity_count_;
}

void WorkerPool::isolate_failures() {
  const auto lock = mailbox_->lock();
  isolates_failures_ = true;
}

void WorkerPool::evict(int64_t worker) {
  if (mailbox_) mailbox_->disconnect(worker, "was dismissed");
}

void WorkerPool::check_failure() const {
  if (!mailbox_) throw std::logic_error("the workers have been stopped");
  const auto lock = mailbox_->lock();
  if (failure_) std::rethrow_exception(failure_);
}

void WorkerPool::abort(const std::string& reason) {
  const auto lock = mailbox_->lock();
  if (!failure_) failure_ = std::make_exception_ptr(WorkerError(reason));
}

std::optional<std::string> WorkerPool::stop_request() const {
  const auto lock = mailbox_->lock();
  return stop_request_;
}

void WorkerPool::trace_into(std::shared_ptr<Trace> trace) {
  const auto lock = mailbox_->lock();
  trace_ = std::move(trace);
}

void WorkerPool::close(const std::string& reason) {
  if (!mailbox_) return;
  auto lock = mailbox_->lock();
  // The loop is over a copy, because with local mailboxes a worker confirms within `send`, which
  // removes it from the set.
  for (const int64_t worker : std::set(live_workers_)) {
    mailbox_->send(worker, make_message(MessageKind::stop, reason));
  }
  lock.unlock();
  mailbox_->wait([&] { return live_workers_.empty(); }, stop_timeout);
  mailbox_->set_handler(nullptr);
  mailbox_.reset();
}

void WorkerPool::on_message(int64_t sender, Message message) {
  const Json& body = message.body;
  ++activity_count_;
  switch (body.at(0).get<MessageKind>()) {
    case MessageKind::response:
      add_response(sender, std::move(message));
      break;
    case MessageKind::worker_message:
      if (const auto state = find_pending(body.at(1))) {
        state->responses.push_back(
            {body.at(2), sender, {std::move(message.body.at(3)), std::move(message.tensors)}});
      }
      break;
    case MessageKind::failure: {
      const std::string text = concat("`", body.at(2).get<std::string>(), "` failed on ",
                                      mailbox_->name(sender), ": ", body.at(3).get<std::string>());
      fail(find_pending(body.at(1)), body.at(4) ? std::make_exception_ptr(InputError(text))
                                                : std::make_exception_ptr(WorkerError(text)));
      break;
    }
    case MessageKind::request_stop:
      stop_request_ = concat(mailbox_->name(sender), " ", body.at(1).get<std::string>());
      break;
    case MessageKind::stopped:
      live_workers_.erase(sender);
      break;
    case MessageKind::joined:
      live_workers_.insert(sender);
      replacements_.insert(sender);
      break;
    default:
      throw std::invalid_argument("it is not meant for the controller");
  }
}

// Returns the state of an unfinished command, or null if it has finished or failed in isolation.
std::shared_ptr<Future::State> WorkerPool::find_pending(int64_t id) const {
  if (id >= next_id_) throw std::invalid_argument("there is no such command");
  const auto found = pending_.find(id);
  return found == pending_.end() ? nullptr : found->second;
}

// Fails the whole pool, or only the command `state` (which may be null) if failures are isolated.
void WorkerPool::fail(const std::shared_ptr<Future::State>& state,
                      const std::exception_ptr& failure) {
  if (!isolates_failures_) {
    if (!failure_) failure_ = failure;
  } else if (state) {
    state->failure = failure;
    pending_.erase(state->id);
  }
}

void WorkerPool::add_response(int64_t sender, Message message) {
  Json& body = message.body;
  Response response = {.slot = body.at(2),
                       .worker = sender,
                       .value = {std::move(body.at(3)), std::move(message.tensors)},
                       .seconds = body.at(5)};
  if (!body.at(4).is_null()) response.result = make_result_ref(sender, body.at(4));
  const std::shared_ptr<Future::State> state = find_pending(body.at(1));
  if (!state) return;
  if (trace_) add_spans(state->name, sender, response.seconds, body.at(6));
  if (--state->outstanding.at(sender) == 0) state->outstanding.erase(sender);
  if (state->is_wanted && response.slot != no_slot) state->responses.push_back(std::move(response));
  if (!state->outstanding.empty()) return;
  pending_.erase(state->id);
  state->inputs.clear();
}

// Adds a response's spans to the trace. Their times are relative to the moment of the response, so
// the clocks of the worker and the controller need not agree.
void WorkerPool::add_spans(const std::string& name, int64_t worker, double seconds,
                           const Json& spans) {
  const double now = trace_->now();
  trace_->add({name, 1 + worker, now - seconds, now});
  for (const Json& span : spans) {
    trace_->add(
        {span.at(0), 1 + worker, now - span.at(1).get<double>(), now - span.at(2).get<double>()});
  }
}

void WorkerPool::on_member_lost(int64_t member, const std::string& reason) {
  ++activity_count_;
  live_workers_.erase(member);
  for (const auto& [id, state] : std::map(pending_)) {
    if (!state->outstanding.contains(member)) continue;
    fail(state, std::make_exception_ptr(
                    LostWorkerError(concat(reason, " It was running `", state->name, "`."))));
  }
  fail(nullptr, std::make_exception_ptr(LostWorkerError(reason)));
  if (!isolates_failures_) return;
  // Workers exchange heartbeats only with the controller, so they would not detect a frozen peer.
  for (const int64_t worker : live_workers_)
    mailbox_->send(worker, make_message(MessageKind::worker_lost, member));
}

}  // namespace rollmesh::control
