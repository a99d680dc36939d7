#pragma once

#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace rollmesh {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Joins the words with ", ".
inline std::string join(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : ", ") + word;
  return text;
}

// An error that the user can fix. Its message says what was asked, what was found and what to do,
// and is shown without a traceback.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A worker, or the connection to a worker, has failed. The message names the worker.
class WorkerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A worker has died, frozen or become unreachable. Its code is not known to be at fault, so
// restarting the job on new workers may succeed.
class LostWorkerError : public WorkerError {
 public:
  using WorkerError::WorkerError;
};

// A callback that long work and waits call periodically. It cancels them by throwing.
using CancelCheck = std::function<void()>;

}  // namespace rollmesh
