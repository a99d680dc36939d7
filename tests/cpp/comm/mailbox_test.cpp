#include "comm/mailbox.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

#include "comm/ucx_transport.h"
#include "job_fixtures.h"

namespace rollmesh::comm {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr Seconds default_timeout{20};

// Records the messages and the losses that a mailbox reports, for a test to wait on.
class Inbox final : public Mailbox::Handler {
 public:
  explicit Inbox(std::shared_ptr<Mailbox> mailbox) : mailbox_(std::move(mailbox)) {
    mailbox_->set_handler(this);
  }
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox() { mailbox_->set_handler(nullptr); }

  Message take() {
    EXPECT_TRUE(mailbox_->wait([&] { return !messages_.empty(); }, default_timeout));
    const auto lock = mailbox_->lock();
    Message message = std::move(messages_.at(0));
    messages_.pop_front();
    return message;
  }

  std::vector<std::string> losses(Seconds timeout = default_timeout) {
    mailbox_->wait([&] { return !losses_.empty(); }, timeout);
    const auto lock = mailbox_->lock();
    return losses_;
  }

  void on_message(int64_t /*sender*/, Message message) override {
    messages_.push_back(std::move(message));
  }
  void on_member_lost(int64_t /*member*/, const std::string& reason) override {
    losses_.push_back(reason);
  }

 private:
  std::shared_ptr<Mailbox> mailbox_;
  std::deque<Message> messages_;
  std::vector<std::string> losses_;
};

class MailboxTest : public ::testing::Test {
 protected:
  void open(int64_t workers, Seconds timeout = default_timeout) {
    cluster::Rendezvous rendezvous = testing::rendezvous_at(server_, workers);
    rendezvous.timeout = timeout;
    members_ = testing::form_job(rendezvous);
    mailboxes_ = testing::open_mailboxes(members_);
  }

  cluster::StoreServer server_{"127.0.0.1", 0};
  std::vector<cluster::Membership> members_;
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;
};

TEST_F(MailboxTest, ATensorIsReceivedIntoItsTargetOnlyIfSizeAndLayoutFit) {
  open(2);
  const Inbox sender(mailboxes_[0]);
  Inbox receiver(mailboxes_[1]);
  const Inbox controller(mailboxes_[2]);
  mailboxes_[0]->send(1, {"connect"});
  receiver.take();

  const auto make = [](int64_t columns) { return at::zeros({2000, columns}); };
  // The message skips target 0. Target 3 is transposed and target 4 has the wrong size, so only
  // targets 1 and 2 can be received into.
  const std::vector<Tensor> targets = {make(500), make(500), make(700).narrow(1, 100, 500),
                                       make(500).t(), make(499)};
  mailboxes_[1]->set_receive_targets({{0, targets}});
  const Tensor sent = (at::rand({2000, 600}) + 1).narrow(1, 3, 500);
  mailboxes_[0]->send(1, {.tensors = std::vector(5, sent), .first_target = 1});
  for (const Tensor& tensor : receiver.take().tensors) EXPECT_TRUE(tensor.equal(sent));
  std::vector<int64_t> written;
  for (const Tensor& target : targets) written.push_back(target.count_nonzero().item<int64_t>());
  EXPECT_THAT(written, ElementsAre(0, sent.numel(), sent.numel(), 0, 0));
}

TEST_F(MailboxTest, TheFirstMessageOfAConnectionIsReceivedIntoItsTargetToo) {
  open(2);
  const Inbox sender(mailboxes_[0]);
  Inbox receiver(mailboxes_[1]);
  const Inbox controller(mailboxes_[2]);
  const Tensor target = at::zeros({1000000});
  mailboxes_[1]->set_receive_targets({{0, {target}}});
  mailboxes_[0]->send(1, {.tensors = {at::full({1000000}, 2.0F)}, .first_target = 0});
  EXPECT_TRUE(receiver.take().tensors.at(0).is_alias_of(target));
}

TEST_F(MailboxTest, MessagesOfAnySizeStayInOrderWhenBothSidesConnectAtOnce) {
  open(2);
  Inbox first(mailboxes_[0]);
  Inbox second(mailboxes_[1]);
  const Inbox controller(mailboxes_[2]);
  at::manual_seed(0);
  const std::vector<Message> messages = {
      {"large", {at::randn({2000, 1000}), at::arange(7)}},
      {{{"small", 1}}},
      {std::string(1000000, 'x'), {at::randn({5, 3}).to(at::kBFloat16).t()}},
      {nullptr, {at::empty({0, 4}), at::scalar_tensor(2, at::kDouble)}}};
  for (const Message& message : messages) {
    mailboxes_[0]->send(1, message);
    mailboxes_[1]->send(0, message);
  }
  for (const Message& sent : messages) {
    for (const Message& received : {first.take(), second.take()}) {
      EXPECT_TRUE(received.body == sent.body);
      EXPECT_TRUE(std::ranges::equal(received.tensors, sent.tensors, &Tensor::equal));
    }
  }
}

TEST_F(MailboxTest, AReceiveBufferIsReusedOnlyAfterItsTensorIsDestroyed) {
  open(1);
  Inbox worker(mailboxes_[0]);
  const Inbox controller(mailboxes_[1]);
  const auto transfer = [&](float value) {
    mailboxes_[1]->send(0, {.tensors = {at::full({1000000}, value)}});
    return worker.take().tensors.at(0);
  };
  const Tensor kept = transfer(1);
  std::set<const void*> addresses;
  for (int count = 0; count < 50; ++count) addresses.insert(transfer(2).data_ptr());
  EXPECT_TRUE(kept.eq(1).all().item<bool>());
  EXPECT_LT(addresses.size(), 10);
}

TEST_F(MailboxTest, AMemberThatExitsIsReportedAsLost) {
  open(2);
  Inbox controller(mailboxes_[2]);
  const Inbox first(mailboxes_[0]);
  mailboxes_[1].reset();
  EXPECT_THAT(controller.losses(), ElementsAre(HasSubstr("worker 1 (process")));
}

TEST_F(MailboxTest, OnlyTheSilentMemberIsReportedAtTheHeartbeatTimeout) {
  open(2, Seconds(3));
  Inbox controller(mailboxes_[2]);
  Inbox first(mailboxes_[0]);
  EXPECT_THAT(controller.losses(),
              ElementsAre(::testing::ContainsRegex("worker 1 .* not answered")));
  EXPECT_THAT(first.losses(Seconds(3)), ::testing::IsEmpty());
}

TEST_F(MailboxTest, AMemberThatStopsReadingTimesOutEvenWithAFullQueue) {
  open(1, Seconds(3));
  Inbox controller(mailboxes_[1]);
  {
    const Inbox worker(mailboxes_[0]);
    mailboxes_[0]->send(controller_rank, {"connect"});
    controller.take();
  }
  for (int index = 0; index < 2000; ++index) mailboxes_[1]->send(0, {index});
  EXPECT_THAT(controller.losses(), ElementsAre(HasSubstr("not answered")));
}

TEST_F(MailboxTest, APeerWithoutAValidHandshakeIsDisconnected) {
  open(1);
  Inbox worker(mailboxes_[0]);
  const Inbox controller(mailboxes_[1]);
  const int port = members_[0].store().values("ports", {0}).front();
  const auto bytes = [](const std::string& text) {
    return at::tensor(std::vector<std::uint8_t>(text.begin(), text.end()), at::kByte);
  };
  // These are a handshake with a wrong signature, one that is too large and one with two parts.
  const std::vector<UcxTransport::Packet> handshakes = {
      {bytes("-1 " + std::string(40, '0'))}, {at::zeros({1000000})}, {bytes(""), bytes("")}};
  UcxTransport outsider(members_[0].address(0));
  for (const UcxTransport::Packet& handshake : handshakes) {
    const UcxTransport::ConnectionId connection = outsider.connect(members_[0].address(0, port));
    outsider.send(connection, handshake);
    outsider.send(connection, {bytes("\x91\x01")});
    std::optional<UcxTransport::Event> event;
    ASSERT_TRUE(cluster::poll_until([&] { return (event = outsider.progress()).has_value(); },
                                    {default_timeout}));
    EXPECT_TRUE(event && event->packet.empty());
    outsider.close(connection);
  }
  mailboxes_[1]->send(0, {"genuine"});
  EXPECT_EQ(worker.take().body, "genuine");
  EXPECT_THAT(worker.losses(Seconds(0)), ::testing::IsEmpty());
}

}  // namespace
}  // namespace rollmesh::comm
