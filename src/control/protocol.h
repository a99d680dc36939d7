#pragma once

#include "comm/mailbox.h"
#include "schema/rollout.h"

namespace rollmesh::schema {
ROLLMESH_JSON(ResultHandle, worker, id)
}

namespace rollmesh::control {

using comm::Message;

// The slot of a worker that says only that it is done, while another of its replica answers.
inline constexpr int64_t no_slot = -1;
// That of a question, which a worker asks in the middle of a command.
inline constexpr int64_t question_slot = -2;
// That of the news that a worker has gathered a result: its id, and null or why it has not.
inline constexpr int64_t gathered_slot = -3;
inline constexpr const char* reply_topic = "reply";

// A message's body is an array: its kind, and then the fields listed here.
enum class MessageKind {
  // From the controller:
  command,  // id, call, arguments, items, the slot of each answer, whether spans are wanted
  cancel,   // id
  release,  // a result's id
  gather,   // a command's id, the new result's id, handles, the names that are wanted or null
  forget,   // a worker that is lost
  stop,     // why, or "" if the job is done
  // From a worker:
  answer,       // id, slot, value, the id of a result that it keeps or null, seconds of work, and
                // spans as [name, seconds since its start, seconds since its end]
  question,     // id, slot, value
  failure,      // id, call, text, whether the user's input is at fault
  ask_to_stop,  // why
  stopped,
  arrived,  // the first word of a worker that replaces another
  // Between workers:
  fetch,    // the new result's id, the held one's, the names that are wanted or null
  fetched,  // the new result's id; then, unless there is no such result, its body and names
  note,     // a command's id, topic, body; the controller's replies too
};

template <class... Fields>
Message make_message(MessageKind kind, Fields&&... fields) {
  Json body = Json::array();
  body.emplace_back(kind);
  (body.emplace_back(std::forward<Fields>(fields)), ...);
  return {std::move(body), {}};
}

}  // namespace rollmesh::control
