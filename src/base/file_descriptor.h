#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace rollmesh {

// Owns a file descriptor and closes it on destruction.
class FileDescriptor {
 public:
  // Takes a system call's return value. Throws std::system_error, from errno, if that is negative.
  explicit FileDescriptor(int number) : number_(number) {
    if (number < 0) throw std::system_error(errno, std::generic_category());
  }
  FileDescriptor(FileDescriptor&& other) noexcept : number_(other.release()) {}
  ~FileDescriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace rollmesh
