#include "control/worker_pool.h"

#include <algorithm>

#include "base/openmp.h"

namespace rollmesh::control {
namespace {

constexpr Seconds check_interval{0.1};
constexpr Seconds farewell{2};

}  // namespace

struct Future::State {
  int64_t id = 0;
  std::string call;
  std::vector<schema::ResultRef> inputs;
  std::map<int64_t, int64_t> owed;  // answers, by worker
  std::deque<Response> answers;
  bool is_wanted = true;
  std::exception_ptr failure;
};

Future::Future(WorkerPool& pool, std::shared_ptr<State> state) : pool_(&pool) {
  State* const pointer = state.get();
  const auto cancel = [state = std::move(state), mailbox = std::weak_ptr(pool.mailbox_)](State*) {
    const auto open = mailbox.lock();
    if (!open) return;
    const auto held = open->lock();
    state->is_wanted = false;
    state->answers.clear();
    for (const auto& [worker, count] : state->owed) {
      open->send(worker, make_message(MessageKind::cancel, state->id));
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
  pool_->check();
  const auto held = pool_->mailbox_->lock();
  if (state_->failure) std::rethrow_exception(state_->failure);
}

std::optional<Response> Future::poll() {
  const auto held = pool_->mailbox_->lock();
  if (state_->answers.empty()) {
    check_failure();
    return std::nullopt;
  }
  Response answer = std::move(state_->answers.front());
  state_->answers.pop_front();
  return answer;
}

Response Future::next(const CancelCheck& check) {
  wait([&] { return !state_->answers.empty() || state_->owed.empty(); }, check);
  const auto held = pool_->mailbox_->lock();
  Response answer = std::move(state_->answers.at(0));
  state_->answers.pop_front();
  return answer;
}

std::vector<Response> Future::get(const CancelCheck& check) {
  wait([&] { return state_->owed.empty(); }, check);
  std::vector<Response> answers;
  std::ranges::move(std::exchange(state_->answers, {}), std::back_inserter(answers));
  std::ranges::sort(answers, {}, &Response::slot);
  return answers;
}

bool Future::is_done(Seconds timeout) const {
  check_failure();
  return pool_->mailbox_->wait(
      [&] { return pool_->failure_ || state_->failure || state_->owed.empty(); }, timeout);
}

void Future::reply(int64_t worker, Message value) const {
  value.body = make_message(MessageKind::note, state_->id, reply_topic, std::move(value.body)).body;
  pool_->mailbox_->send(worker, std::move(value));
}

void Future::gather(int64_t worker, int64_t id, const std::vector<schema::ResultRef>& sources,
                    const std::optional<TensorNames>& wanted) const {
  std::vector<schema::ResultHandle> handles;
  for (const schema::ResultRef& source : sources) handles.push_back(*source);
  pool_->mailbox_->send(worker, make_message(MessageKind::gather, state_->id, id, handles, wanted));
}

WorkerPool::WorkerPool(std::shared_ptr<comm::Mailbox> mailbox)
    : mailbox_(std::move(mailbox)), size_(mailbox_->workers()) {
  for (int64_t worker = 0; worker < size_; ++worker) present_.insert(worker);
  mailbox_->set_reader(this);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only when out of memory
WorkerPool::~WorkerPool() { close("the controller has ended."); }

std::vector<std::string> WorkerPool::hosts() const {
  check();
  std::vector<std::string> hosts;
  for (int64_t worker = 0; worker < size_; ++worker) hosts.push_back(mailbox_->host(worker));
  return hosts;
}

std::set<int64_t> WorkerPool::live_workers() const {
  check();
  const auto held = mailbox_->lock();
  return present_;
}

bool WorkerPool::has_joined(int64_t worker) const {
  if (worker < size_) return true;
  const auto held = mailbox_->lock();
  return latecomers_.contains(worker);
}

Future WorkerPool::submit(const std::string& call, std::vector<WorkerCommand> orders,
                          std::vector<schema::ResultRef> inputs) {
  check();
  const auto held = mailbox_->lock();
  const auto state = std::make_shared<Future::State>();
  state->id = next_id_++;
  state->call = call;
  state->inputs = std::move(inputs);
  if (!orders.empty()) open_[state->id] = state;
  for (WorkerCommand& order : orders) {
    if (!present_.contains(order.worker)) {
      fail(state,
           std::make_exception_ptr(LostWorkerError(mailbox_->name(order.worker) + " is lost.")));
      break;
    }
    state->owed[order.worker] = std::ssize(order.slots);
    Message command =
        make_message(MessageKind::command, state->id, call, std::move(order.arguments.body),
                     std::move(order.items), order.slots, trace_ != nullptr);
    command.tensors = std::move(order.arguments.tensors);
    mailbox_->send(order.worker, std::move(command));
  }
  return {*this, state};
}

schema::ResultRef WorkerPool::hold(int64_t worker, int64_t id) const {
  const auto release = [mailbox = std::weak_ptr(mailbox_)](const schema::ResultHandle* handle) {
    const std::unique_ptr<const schema::ResultHandle> owner(handle);
    // A result may outlive the pool.
    if (const auto open = mailbox.lock()) {
      open->send(handle->worker, make_message(MessageKind::release, handle->id));
    }
  };
  return {new schema::ResultHandle{worker, id}, release};
}

int64_t WorkerPool::wait_for_activity(int64_t seen, Seconds timeout) const {
  mailbox_->wait([&] { return news_ != seen; }, timeout);
  const auto held = mailbox_->lock();
  return news_;
}

void WorkerPool::isolate_failures() {
  const auto held = mailbox_->lock();
  confines_failures_ = true;
}

void WorkerPool::evict(int64_t worker) {
  if (mailbox_) mailbox_->disconnect(worker, "was dismissed");
}

void WorkerPool::check() const {
  if (!mailbox_) throw std::logic_error("the workers have been stopped");
  const auto held = mailbox_->lock();
  if (failure_) std::rethrow_exception(failure_);
}

void WorkerPool::abort(const std::string& reason) {
  const auto held = mailbox_->lock();
  if (!failure_) failure_ = std::make_exception_ptr(WorkerError(reason));
}

std::optional<std::string> WorkerPool::stop_request() const {
  const auto held = mailbox_->lock();
  return stop_request_;
}

void WorkerPool::trace_into(std::shared_ptr<Trace> trace) {
  const auto held = mailbox_->lock();
  trace_ = std::move(trace);
}

void WorkerPool::close(const std::string& reason) {
  if (!mailbox_) return;
  auto held = mailbox_->lock();
  // Over a copy, since a worker's thread answers at once.
  for (const int64_t worker : std::set(present_)) {
    mailbox_->send(worker, make_message(MessageKind::stop, reason));
  }
  held.unlock();
  mailbox_->wait([&] { return present_.empty(); }, farewell);
  mailbox_->set_reader(nullptr);
  mailbox_.reset();
}

void WorkerPool::read(int64_t sender, Message message) {
  const Json& body = message.body;
  ++news_;
  switch (body.at(0).get<MessageKind>()) {
    case MessageKind::answer:
      add_answer(sender, std::move(message));
      break;
    case MessageKind::question:
      if (const auto state = find_open(body.at(1))) {
        state->answers.push_back(
            {body.at(2), sender, {std::move(message.body.at(3)), std::move(message.tensors)}});
      }
      break;
    case MessageKind::failure: {
      const std::string text = concat("`", body.at(2).get<std::string>(), "` failed on ",
                                      mailbox_->name(sender), ": ", body.at(3).get<std::string>());
      fail(find_open(body.at(1)), body.at(4) ? std::make_exception_ptr(InputError(text))
                                             : std::make_exception_ptr(WorkerError(text)));
      break;
    }
    case MessageKind::ask_to_stop:
      stop_request_ = concat(mailbox_->name(sender), " ", body.at(1).get<std::string>());
      break;
    case MessageKind::stopped:
      present_.erase(sender);
      break;
    case MessageKind::arrived:
      present_.insert(sender);
      latecomers_.insert(sender);
      break;
    default:
      throw std::invalid_argument("it is not meant for the controller");
  }
}

// Null if the command has failed.
std::shared_ptr<Future::State> WorkerPool::find_open(int64_t id) const {
  if (id >= next_id_) throw std::invalid_argument("there is no such command");
  const auto found = open_.find(id);
  return found == open_.end() ? nullptr : found->second;
}

void WorkerPool::fail(const std::shared_ptr<Future::State>& state,
                      const std::exception_ptr& failure) {
  if (!confines_failures_) {
    if (!failure_) failure_ = failure;
  } else if (state) {
    state->failure = failure;
    open_.erase(state->id);
  }
}

void WorkerPool::add_answer(int64_t sender, Message message) {
  Json& body = message.body;
  Response answer = {.slot = body.at(2),
                     .worker = sender,
                     .value = {std::move(body.at(3)), std::move(message.tensors)},
                     .seconds = body.at(5)};
  if (!body.at(4).is_null()) answer.kept = hold(sender, body.at(4));
  const std::shared_ptr<Future::State> state = find_open(body.at(1));
  if (!state) return;
  if (trace_) add_spans(state->call, sender, answer.seconds, body.at(6));
  if (--state->owed.at(sender) == 0) state->owed.erase(sender);
  if (state->is_wanted && answer.slot != no_slot) state->answers.push_back(std::move(answer));
  if (!state->owed.empty()) return;
  open_.erase(state->id);
  state->inputs.clear();
}

void WorkerPool::add_spans(const std::string& call, int64_t worker, double seconds,
                           const Json& spans) {
  const double now = trace_->now();
  trace_->add({call, 1 + worker, now - seconds, now});
  for (const Json& span : spans) {
    trace_->add(
        {span.at(0), 1 + worker, now - span.at(1).get<double>(), now - span.at(2).get<double>()});
  }
}

void WorkerPool::lose(int64_t member, const std::string& report) {
  ++news_;
  present_.erase(member);
  for (const auto& [id, state] : std::map(open_)) {
    if (!state->owed.contains(member)) continue;
    fail(state, std::make_exception_ptr(
                    LostWorkerError(concat(report, " It was running `", state->call, "`."))));
  }
  fail(nullptr, std::make_exception_ptr(LostWorkerError(report)));
  if (!confines_failures_) return;
  // They would not notice one that is frozen.
  for (const int64_t worker : present_)
    mailbox_->send(worker, make_message(MessageKind::forget, member));
}

}  // namespace rollmesh::control
