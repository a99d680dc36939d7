#pragma once

#include "comm/mailbox.h"
#include "schema/rollout.h"

namespace rollmesh::schema {
ROLLMESH_JSON(ResultHandle, worker, id)
}

namespace rollmesh::control {

using comm::Message;

// A response's slot is the index of the item or the worker that the response is for, within its
// command. Negative slots have special meanings.

// Marks a response that only reports completion, because another worker of the replica returns the
// value. The controller waits for it, but the command's Future does not return it.
inline constexpr int64_t no_slot = -1;
// Marks a message that a running command sent with `Command::send_to_controller`.
inline constexpr int64_t worker_message_slot = -2;
// Marks a worker's report that a fetch which the controller requested has ended. The value is
// [result id, error], where the error is null on success.
inline constexpr int64_t fetch_done_slot = -3;
// The topic of the messages that the controller sends to a running command.
inline constexpr const char* controller_topic = "reply";

// The kinds of control messages. A message's body is a JSON array of the kind, followed by the
// fields in brackets below.
enum class MessageKind {
  // From the controller to a worker.
  command,      // [command id, handler name, arguments, items, response slots, whether to trace]
  cancel,       // [command id]
  release,      // [result id]
  start_fetch,  // [command id, new result id, source handles, tensor names or null for all]
  worker_lost,  // [rank of the lost worker]
  stop,         // [reason, or "" if the job succeeded]

  // From a worker to the controller. A span is [name, seconds since start, seconds since end].
  response,        // [command id, slot, value, stored result's id or null, seconds, spans]
  worker_message,  // [command id, slot, value]; sent while the command runs
  failure,         // [command id, handler name, error text, whether it is an InputError]
  request_stop,    // [reason]
  stopped,         // []; acknowledges `stop`
  joined,          // []; the first message of a replacement worker

  // Between workers. The controller also sends `peer_message`, on `controller_topic`.
  fetch_request,   // [new result id, source result id, tensor names or null for all]
  fetch_response,  // [new result id, body, tensor names], or only the id if the result is missing
  peer_message,    // [command id, topic, body]
};

// Builds a control message, without tensors, whose body is [kind, fields...].
template <class... Fields>
Message make_message(MessageKind kind, Fields&&... fields) {
  Json body = Json::array();
  body.emplace_back(kind);
  (body.emplace_back(std::forward<Fields>(fields)), ...);
  return {std::move(body), {}};
}

}  // namespace rollmesh::control
