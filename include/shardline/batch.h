// Finds the tensors in a nested batch. Not part of the public interface.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <ranges>
#include <string>
#include <tuple>

namespace shardline::detail {

template <class T>
concept Optional = requires(T value) {
  value.has_value();
  value.reset();
};

template <class T>
concept Map = std::ranges::range<T> && requires { typename T::mapped_type; };

/// A container that owns its elements, so that a copy can be changed.
template <class T>
concept Sequence = std::ranges::range<T> && requires(T value) { value.swap(value); };

template <class T>
concept Tuple = requires { std::tuple_size<T>::value; };

/// torch::data::Example.
template <class T>
concept Example = requires { typename T::DataType; };

template <class T>
constexpr bool holds_tensors() {
  if constexpr (std::same_as<T, at::Tensor> || Example<T>) {
    return true;
  } else if constexpr (Map<T>) {
    return holds_tensors<typename T::mapped_type>();
  } else if constexpr (Optional<T> || Sequence<T>) {
    return holds_tensors<typename T::value_type>();
  } else if constexpr (Tuple<T>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (holds_tensors<std::tuple_element_t<I, T>>() || ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return false;
  }
}

/// A copy of `batch` with `change(tensor, path)` in place of each tensor.
template <class T, class Change>
T map_tensors(T batch, const std::string& path, const Change& change) {
  const auto visit = [&](auto& part, const std::string& field = "") {
    const bool both = !path.empty() && !field.empty();
    part = map_tensors(std::move(part), path + (both ? "." : "") + field, change);
  };
  if constexpr (std::same_as<T, at::Tensor>) {
    return change(batch, path);
  } else if constexpr (!holds_tensors<T>()) {
    return batch;
  } else {
    if constexpr (Example<T>) {
      visit(batch.data, "data");
      if constexpr (requires { batch.target; }) visit(batch.target, "target");
    } else if constexpr (Optional<T>) {
      if (batch) visit(*batch);
    } else if constexpr (Map<T>) {
      for (auto& [key, value] : batch) {
        if constexpr (std::convertible_to<typename T::key_type, std::string>) {
          visit(value, key);
        } else {
          visit(value);
        }
      }
    } else if constexpr (Sequence<T>) {
      for (auto& part : batch) visit(part);
    } else {
      std::apply([&](auto&... parts) { (visit(parts), ...); }, batch);
    }
    return batch;
  }
}

}  // namespace shardline::detail
