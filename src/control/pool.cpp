#include "control/pool.h"

#include <algorithm>

namespace rollmesh::control {
namespace {

constexpr Seconds check_interval{0.1};
constexpr Seconds farewell{2};

}  // namespace

struct Future::State {
  int64_t id = 0;
  std::string call;
  std::vector<spec::Held> inputs;
  std::map<int64_t, int64_t> owed;  // answers, by worker
  std::deque<Answer> answers;
  bool is_wanted = true;
};

Future::Future(Pool& pool, std::shared_ptr<State> state) : pool_(&pool) {
  State* const pointer = state.get();
  const auto cancel = [state = std::move(state), mailbox = std::weak_ptr(pool.mailbox_)](State*) {
    const auto open = mailbox.lock();
    if (!open) return;
    const auto held = open->lock();
    state->is_wanted = false;
    state->answers.clear();
    for (const auto& [worker, count] : state->owed) {
      open->send(worker, make_message(Kind::cancel, state->id));
    }
  };
  state_ = {pointer, cancel};
}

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

bool Future::is_done(Seconds timeout) const {
  pool_->check();
  return pool_->mailbox_->wait([&] { return pool_->failure_ || state_->owed.empty(); }, timeout);
}

void Future::reply(int64_t worker, Json value) const {
  pool_->mailbox_->send(worker,
                        make_message(Kind::note, state_->id, reply_topic, std::move(value)));
}

Pool::Pool(std::shared_ptr<comm::Mailbox> mailbox)
    : mailbox_(std::move(mailbox)), size_(mailbox_->workers()) {
  mailbox_->set_reader(this);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only when out of memory
Pool::~Pool() { close("the controller has ended."); }

std::vector<std::string> Pool::hosts() const {
  check();
  std::vector<std::string> hosts;
  for (int64_t worker = 0; worker < size_; ++worker) hosts.push_back(mailbox_->host(worker));
  return hosts;
}

Future Pool::submit(const std::string& call, std::vector<Order> orders,
                    std::vector<spec::Held> inputs) {
  check();
  const auto held = mailbox_->lock();
  const auto state = std::make_shared<Future::State>();
  state->id = next_id_++;
  state->call = call;
  state->inputs = std::move(inputs);
  if (!orders.empty()) open_[state->id] = state;
  for (Order& order : orders) {
    state->owed[order.worker] = std::ssize(order.slots);
    Message command = make_message(Kind::command, state->id, call, std::move(order.arguments.body),
                                   std::move(order.items), order.slots, trace_ != nullptr);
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

void Pool::read(int64_t sender, Message message) {
  const Json& body = message.body;
  switch (body.at(0).get<Kind>()) {
    case Kind::answer:
      add_answer(sender, std::move(message));
      break;
    case Kind::question:
      open_.at(body.at(1))->answers.push_back({question_slot, sender, {body.at(2)}});
      break;
    case Kind::failure:
      if (!failure_) {
        const std::string text =
            concat("`", body.at(1).get<std::string>(), "` failed on ", mailbox_->name(sender), ": ",
                   body.at(2).get<std::string>());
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
      // A result may outlive the pool.
      if (const auto open = mailbox.lock()) {
        open->send(handle->worker, make_message(Kind::release, handle->id));
      }
    };
    answer.kept = {new spec::Handle{sender, body.at(4)}, release};
  }
  const std::shared_ptr<Future::State> state = open_.at(body.at(1));
  if (trace_) add_spans(state->call, sender, answer.seconds, body.at(6));
  if (--state->owed.at(sender) == 0) state->owed.erase(sender);
  if (state->is_wanted && answer.slot != no_slot) state->answers.push_back(std::move(answer));
  if (!state->owed.empty()) return;
  open_.erase(state->id);
  state->inputs.clear();
}

void Pool::add_spans(const std::string& call, int64_t worker, double seconds, const Json& spans) {
  const double now = trace_->now();
  trace_->add({call, 1 + worker, now - seconds, now});
  for (const Json& span : spans) {
    trace_->add(
        {span.at(0), 1 + worker, now - span.at(1).get<double>(), now - span.at(2).get<double>()});
  }
}

void Pool::lose(int64_t member, const std::string& report) {
  gone_.insert(member);
  if (failure_) return;
  std::string text = report;
  for (const auto& [id, state] : open_) {
    if (state->owed.contains(member)) {
      text += concat(" It was running `", state->call, "`.");
      break;
    }
  }
  failure_ = std::make_exception_ptr(LostWorkerError(text));
}

}  // namespace rollmesh::control
