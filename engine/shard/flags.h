// Carries a struct's flags through Team::reduce(). The struct lists its bools, vectors of bools and
// nested structs in `static void flags(auto& self, auto& visit)`.
#pragma once

#include <vector>

namespace shardline {

class FlagWriter {
 public:
  void operator()(const auto&... parts) { (put(parts), ...); }
  std::vector<bool> flags;

 private:
  void put(bool flag) { flags.push_back(flag); }
  void put(const std::vector<bool>& many) { flags.insert(flags.end(), many.begin(), many.end()); }
  template <class T>
  void put(const T& nested) {
    T::flags(nested, *this);
  }
};

/// Fills structs whose vectors have the sizes that were written.
class FlagReader {
 public:
  explicit FlagReader(const std::vector<bool>& flags) : flags_(flags) {}
  void operator()(auto&... parts) { (get(parts), ...); }

 private:
  void get(bool& flag) { flag = flags_.at(next_++); }
  void get(std::vector<bool>& many) {
    for (auto flag : many) flag = flags_.at(next_++);
  }
  template <class T>
  void get(T& nested) {
    T::flags(nested, *this);
  }

  const std::vector<bool>& flags_;
  std::size_t next_ = 0;
};

template <class T>
std::vector<bool> flags_of(const T& value) {
  FlagWriter writer;
  writer(value);
  return std::move(writer.flags);
}

}  // namespace shardline
