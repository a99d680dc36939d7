#include "control/pool.h"

#include <algorithm>

namespace rollmesh::control {
namespace {

constexpr Seconds check_interval{0.1};
constexpr Seconds farewell{2};

// Results and commands may outlive the pool.
void send_if_open(const std::weak_ptr<comm::Mailbox>& mailbox, int64_t worker, Message message) {
  if (const auto open = mailbox.lock()) open->send(worker, std::move(message));
}

}  // namespace

struct Future::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {  // NOLINT(bugprone-exception-escape): only when out of memory
    for (const auto& [worker, count] : owed) {
      send_if_open(mailbox, worker, make_message(Kind::cancel, id));
    }
  }

  std::weak_ptr<comm::Mailbox> mailbox;
  int64_t id = 0;
  std::string call;
  std::vector<spec::Held> inputs;
  std::map<int64_t, int64_t> owed;  // answers, by worker
  std::deque<Answer> answers;
};

void Future::wait(c10::function_ref<bool()> condition, const Check& check) const {
  const auto is_over = [&] { return pool_->failure_ || condition(); };
  while (!pool_->mailbox_->wait(is_over, check_interval)) {
    if (check) check();
  }
  pool_->check();
}

Answer Future::next(const Check& check) {
  wait([&] { return !state_->answers.empty() || state_->owed.empty(); }, check);
  const auto held = pool_->mailbox_->lock();
  Answer answer = std::move(state_->answers.at(0));
  state_->answers.pop_front();
  return answer;
}

std::vector<Answer> Future::get(const Check& check) {
  wait([&] { return state_->owed.empty(); }, check);
  std::vector<Answer> answers;
  std::ranges::move(std::exchange(state_->answers, {}), std::back_inserter(answers));
  std::ranges::sort(answers, {}, &Answer::slot);
  return answers;
}

Pool::Pool(std::shared_ptr<comm::Mailbox> mailbox)
    : mailbox_(std::move(mailbox)), size_(mailbox_->workers()) {
  mailbox_->set_reader(this);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only when out of memory
Pool::~Pool() { close("the controller has ended."); }

Future Pool::submit(const std::string& call, std::vector<Order> orders,
                    std::vector<spec::Held> inputs) {
  check();
  const auto held = mailbox_->lock();
  // Cancelled commands may never be answered.
  while (!open_.empty() && open_.begin()->second.expired()) open_.erase(open_.begin());
  const auto state = std::make_shared<Future::State>();
  state->mailbox = mailbox_;
  state->id = next_id_++;
  state->call = call;
  state->inputs = std::move(inputs);
  open_[state->id] = state;
  for (Order& order : orders) {
    if (!order.slots.empty()) state->owed[order.worker] = std::ssize(order.slots);
    Message command = make_message(Kind::command, state->id, call, std::move(order.arguments.body),
                                   std::move(order.items), order.slots);
    command.tensors = std::move(order.arguments.tensors);
    mailbox_->send(order.worker, std::move(command));
  }
  return {*this, state};
}

void Pool::check() const {
  if (!mailbox_) throw std::logic_error("the workers have been stopped");
  const auto held = mailbox_->lock();
  if (failure_) std::rethrow_exception(failure_);
}

void Pool::abandon(const std::string& reason) {
  const auto held = mailbox_->lock();
  if (!failure_) failure_ = std::make_exception_ptr(WorkerError(reason));
}

std::optional<std::string> Pool::stop_request() const {
  const auto held = mailbox_->lock();
  return stop_request_;
}

void Pool::trace_into(std::shared_ptr<Trace> trace) {
  const auto held = mailbox_->lock();
  trace_ = std::move(trace);
}

void Pool::close(const std::string& reason) {
  if (!mailbox_) return;
  for (int64_t worker = 0; worker < size_; ++worker) {
    mailbox_->send(worker, make_message(Kind::stop, reason));
  }
  mailbox_->wait([&] { return std::ssize(gone_) == size_; }, farewell);
  mailbox_->set_reader(nullptr);
  mailbox_.reset();
}

std::shared_ptr<Future::State> Pool::find(int64_t id) const {
  const auto found = open_.find(id);
  return found == open_.end() ? nullptr : found->second.lock();
}

void Pool::read(int64_t sender, Message message) {
  const Json& body = message.body;
  switch (body.at(0).get<Kind>()) {
    case Kind::answer:
      add_answer(sender, std::move(message));
      break;
    case Kind::failure:
      if (const auto state = find(body.at(1)); state && !failure_) {
        const std::string text = concat("`", state->call, "` failed on ", mailbox_->name(sender),
                                        ": ", body.at(2).get<std::string>());
        failure_ = body.at(3) ? std::make_exception_ptr(InputError(text))
                              : std::make_exception_ptr(WorkerError(text));
      }
      break;
    case Kind::ask_to_stop:
      stop_request_ = concat(mailbox_->name(sender), " ", body.at(1).get<std::string>());
      break;
    case Kind::stopped:
      gone_.insert(sender);
      break;
    default:
      throw std::invalid_argument("it is not meant for the controller");
  }
}

void Pool::add_answer(int64_t sender, Message message) {
  Json& body = message.body;
  Answer answer = {.slot = body.at(2),
                   .worker = sender,
                   .value = {std::move(body.at(3)), std::move(message.tensors)},
                   .seconds = body.at(5)};
  if (!body.at(4).is_null()) {
    const auto release = [mailbox = std::weak_ptr(mailbox_)](const spec::Handle* handle) {
      const std::unique_ptr<const spec::Handle> owner(handle);
      send_if_open(mailbox, handle->worker, make_message(Kind::release, handle->id));
    };
    answer.kept = {new spec::Handle{sender, body.at(4)}, release};
  }
  const std::shared_ptr<Future::State> state = find(body.at(1));
  if (!state) return;
  if (trace_) trace_->add(state->call, 1 + sender, trace_->now() - answer.seconds);
  if (--state->owed.at(sender) == 0) state->owed.erase(sender);
  state->answers.push_back(std::move(answer));
  if (!state->owed.empty()) return;
  open_.erase(state->id);
  state->inputs.clear();
}

void Pool::lose(int64_t member, const std::string& report) {
  gone_.insert(member);
  if (failure_) return;
  std::string text = report;
  for (const auto& [id, command] : open_) {
    if (const auto state = command.lock(); state && state->owed.contains(member)) {
      text += concat(" It was running `", state->call, "`.");
      break;
    }
  }
  failure_ = std::make_exception_ptr(WorkerError(text));
}

}  // namespace rollmesh::control
