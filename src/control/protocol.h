#pragma once

#include "comm/mailbox.h"
#include "spec/rollout.h"

namespace rollmesh::spec {
ROLLMESH_JSON(Handle, worker, id)
}

namespace rollmesh::control {

using comm::Message;

// A message's body is an array: its kind, and then the fields listed here.
enum class Kind {
  // From the controller:
  command,  // id, call, arguments, items, the slot of each answer
  cancel,   // id
  release,  // a result's id
  stop,     // why, or "" if the job is done
  // From a worker:
  answer,       // id, slot, value, the id of a result that it keeps or null, seconds of work
  failure,      // id, text, whether the user's input is at fault
  ask_to_stop,  // why
  stopped,
  // Between workers:
  fetch,    // a result's id
  fetched,  // its body, or nothing if there is no such result
};

template <class... Fields>
Message make_message(Kind kind, Fields&&... fields) {
  Json body = Json::array();
  body.emplace_back(kind);
  (body.emplace_back(std::forward<Fields>(fields)), ...);
  return {std::move(body), {}};
}

}  // namespace rollmesh::control
