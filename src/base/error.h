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

inline std::string join(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : ", ") + word;
  return text;
}

// A fault that the user can mend. Its message says what was asked, what was found and what to do,
// and is shown without a traceback.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A worker, or the way to one, has failed. Its message names the worker.
class WorkerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A worker has died, frozen or been cut off, so new workers may well succeed.
class LostWorkerError : public WorkerError {
 public:
  using WorkerError::WorkerError;
};

// Called now and then during long work or a wait. It throws to end it.
using CancelCheck = std::function<void()>;

}  // namespace rollmesh
