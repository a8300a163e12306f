// Messages between hosts as bytes. All ranks run the same build, so values travel as they lie.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardline {

/// A vector<bool> as it travels.
struct PackedBits {
  std::size_t count = 0;
  std::string bytes;

  static void fields(auto& self, auto& visit) { visit(self.count, self.bytes); }
};

class Packer {
 public:
  template <class... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
  }
  std::string bytes;

 private:
  void put(const std::string& value) {
    put(value.size());
    bytes += value;
  }
  void put(const std::vector<bool>& bits) {
    std::string packed((bits.size() + 7) / 8, '\0');
    for (std::size_t i = 0; i < bits.size(); ++i) {
      if (bits[i]) packed[i / 8] = static_cast<char>(packed[i / 8] | 1 << (i % 8));
    }
    put(PackedBits{bits.size(), std::move(packed)});
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put(values.size());
    if constexpr (std::is_scalar_v<T>) {
      bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
    } else {
      for (const T& value : values) put(value);
    }
  }
  template <class T>
  void put(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      T::fields(value, *this);
    }
  }
};

/// Throws std::out_of_range for a message that is cut short.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }

  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) throw std::out_of_range("a message from another rank is cut short");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  void get(std::string& value) { value = take(next<std::size_t>()); }
  void get(std::vector<bool>& bits) {
    const auto [size, packed] = next<PackedBits>();
    bits.clear();
    for (std::size_t i = 0; i < size; ++i) bits.push_back((packed.at(i / 8) >> (i % 8) & 1) != 0);
  }
  template <class T>
  void get(std::vector<T>& values) {
    values.clear();
    for (auto left = next<std::size_t>(); left > 0; --left) values.push_back(next<T>());
  }
  template <class T>
  void get(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else {
      T::fields(value, *this);
    }
  }

  std::string_view rest_;
};

/// A struct takes part by listing its members in `static void fields(auto& self, auto& visit)`.
template <class... Values>
std::string to_wire(const Values&... values) {
  Packer packer;
  packer.bytes.reserve(64);
  packer(values...);
  return std::move(packer.bytes);
}

template <class T>
T from_wire(std::string_view bytes) {
  return Unpacker(bytes).next<T>();
}

}  // namespace shardline
