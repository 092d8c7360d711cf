// Anonymous shared memory: create, commit, map and give back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace shmloader {

// A range of bytes in a file.
struct Span {
  uint64_t offset = 0;
  uint64_t size = 0;
  uint64_t end() const { return offset + size; }
};

constexpr uint64_t kMiB = uint64_t{1} << 20;

constexpr uint64_t round_up(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

// Memory or address space ran out. The text says how much was needed and what to change.
class Shortage : public std::runtime_error {
 public:
  Shortage(uint64_t needed_bytes, const std::string& cause);
};

// A size as messages print it.
std::string in_mib(uint64_t bytes);
uint64_t page_size();
// The pages that `span` touches.
Span whole_pages(Span span);
bool address_space_is_limited();
// The size to give a file that may one day hold all of memory, within `ulimit -f`.
uint64_t largest_file_size();

// Owns a descriptor.
class Fd {
 public:
  explicit Fd(int fd = -1) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();
  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_;
};

// A sparse file in memory that has no name. Its size never changes: macOS allows one ftruncate.
class SharedFile {
 public:
  SharedFile() = default;
  explicit SharedFile(Fd fd) : fd_(std::move(fd)) {}
  // Uses memfd_create, or shm_open where that is missing, denied or SHMLOADER_TRANSPORT=posix.
  static SharedFile create(uint64_t size);

  int fd() const { return fd_.get(); }
  int release() { return fd_.release(); }
  // macOS rounds it up to whole pages.
  uint64_t size() const;
  // Known only in the process that created the file.
  bool is_memfd() const { return is_memfd_; }

  // Backs `span` with pages, so that writing it cannot raise SIGBUS. Returns false if the file
  // system is full, and throws Shortage if memory is.
  [[nodiscard]] bool try_commit(Span span) const;
  void commit(Span span) const;
  // Gives the pages of `span` back to the OS. macOS keeps them until the file goes.
  void punch(Span span) const noexcept;
  // These leave no mapping. `write` returns false if the file cannot take the bytes.
  [[nodiscard]] bool write(uint64_t offset, std::string_view bytes) const noexcept;
  void read(Span span, char* to) const;

 private:
  Fd fd_;
  bool is_memfd_ = false;
};

// Owns a readable and writable mapping of part of a file. Spans are given as file offsets.
class Mapping {
 public:
  Mapping(const SharedFile& file, Span span);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  char* at(uint64_t offset) const { return base_ + (offset - span_.offset); }
  Span span() const { return span_; }

  // Fills page tables in one call instead of one fault a page. Only a hint.
  void prefault(Span span, bool written_before) const noexcept;
  // Turns the mapping copy-on-write in one atomic step, keeping its address and contents. Where
  // the system refuses, or `ulimit -d` would leave the program no room, it stays shared. On macOS
  // it always does, and a forked child gets a copy.
  void make_private(const SharedFile& file) noexcept;
  bool is_private() const { return is_private_; }
  // How many mappings of this process are private.
  static uint64_t private_count();
  // make_private moves the old page tables of a large mapping aside. This frees some of them, and
  // returns whether more are left. Both need ForkLock.
  static bool free_some_parked() noexcept;
  static bool has_parked() noexcept;
  // After make_private: copies the pages of `span`, so that they stop following the file.
  void copy_pages(Span span) const noexcept;
  // After make_private: frees the copied pages of `span`.
  void discard(Span span) const noexcept;
  void shrink_to(Span span) noexcept;

 private:
  void park_page_tables() noexcept;

  char* base_;
  Span span_;
  bool is_private_ = false;
};

}  // namespace shmloader
