#include "engine/checkpoint/weights.h"

#include <numeric>

#include "engine/checkpoint/json.h"
#include "engine/checkpoint/stored.h"
#include "engine/device/view.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "engine/world/job.h"

namespace shardline {
namespace {

std::vector<NamedTensor> state_dict(const Registry& registry) {
  std::vector<NamedTensor> all = registry.parameters;
  std::ranges::copy_if(registry.buffers, std::back_inserter(all), &NamedTensor::persistent);
  return all;
}

}  // namespace

void as_checkpoint_error(std::string_view where, const std::function<void()>& work) {
  try {
    work();
  } catch (const RankError&) {
    throw;
  } catch (const std::exception&) {
    throw CheckpointError(text("CheckpointError{}: {}", where, Failure::current().message));
  }
}

void require_storable(const std::string& name, const at::Tensor& tensor) {
  if (tensor.layout() != c10::kStrided || tensor.is_meta() ||
      tensor.key_set().has(c10::DispatchKey::Python) || dtype_name(tensor.scalar_type()).empty()) {
    throw Error(text(
        "{} is not a dense tensor of a dtype that safetensors has. Make it a buffer with persistent=False.",
        name));
  }
}

void require_same_shapes(const Shapes& model, const Shapes& stored, const std::filesystem::path& source) {
  std::vector<std::string> problems;
  for (const auto& [name, shape] : model) {
    const auto found = stored.find(name);
    if (found == stored.end()) {
      problems.push_back(text("it lacks {}", name));
    } else if (found->second != shape) {
      problems.push_back(
          text("{} is {} there and {} here", name, shape_text(found->second), shape_text(shape)));
    }
  }
  for (const auto& [name, shape] : stored) {
    if (!model.contains(name)) problems.push_back(text("this model has no {}", name.substr(0, 200)));
  }
  if (problems.empty()) return;
  const std::size_t count = problems.size();
  problems.resize(std::min<std::size_t>(count, 4));
  throw FileError(
      source, text("is of another model: {}{}. Build the model as it was when saved.", joined(problems, "; "),
                   count > problems.size() ? text("; and {} more", count - problems.size()) : ""));
}

Producer producer_of(std::function<at::Tensor()> get, std::vector<std::int64_t> order) {
  return [get = std::move(get), order = std::move(order), flat = at::Tensor()](std::int64_t at,
                                                                               std::int64_t count) mutable {
    if (at == 0) flat = flattened(get(), order);
    at::Tensor part = flat.narrow(0, at, count);
    if (at + count == flat.numel()) flat.reset();
    return part;
  };
}

Weights weights_of(const Registry& registry) {
  Weights weights;
  for (const NamedTensor& entry : state_dict(registry)) {
    require_storable(entry.name, entry.tensor);
    weights[entry.name] = {entry.tensor.scalar_type(), entry.tensor.sizes().vec(),
                           [tensor = entry.tensor] { return tensor; }};
  }
  return weights;
}

Weights weights_in(const std::filesystem::path& source) {
  Weights weights;
  if (std::error_code error; !std::filesystem::is_directory(source, error)) {
    const auto file = std::make_shared<SafetensorsFile>(File::open(source, true));
    for (const auto& [name, stored] : file->tensors()) {
      weights[name] = {stored.dtype, stored.shape, [file, &tensor = stored] {
                         return file->read(tensor, 0, element_count(tensor.shape)).view(tensor.shape);
                       }};
    }
    return weights;
  }
  const auto checkpoint = std::make_shared<StoredCheckpoint>(source);
  for (const auto& [key, saved] : checkpoint->manifest().tensors) {
    checkpoint->verify({key, Field::weight, 0, element_count(saved.shape)});
    for (const std::string& name : saved.names) {
      weights[name] = {saved.dtype, saved.shape,
                       [checkpoint, &tensor = key] { return checkpoint->read_whole(tensor, Field::weight); }};
    }
  }
  return weights;
}

void write_weights(const Weights& weights, const std::filesystem::path& file) {
  std::vector<OutgoingTensor> tensors;
  for (const auto& [name, weight] : weights) {
    std::vector<std::int64_t> order(weight.shape.size());
    std::iota(order.begin(), order.end(), 0);
    tensors.push_back({name, weight.dtype, weight.shape, producer_of(weight.read, order)});
  }
  remove_leftovers_of(file);
  replace_file(file, [&](File& target) { write_safetensors(target, tensors); });
}

void read_weights(const Registry& registry, const std::filesystem::path& source) {
  as_checkpoint_error("", [&] {
    const Weights weights = weights_in(source);
    const std::vector<NamedTensor> targets = state_dict(registry);
    Shapes ours;
    Shapes theirs;
    std::set<const void*> supplied;
    for (const auto& [name, weight] : weights) theirs[name] = weight.shape;
    for (const NamedTensor& target : targets) {
      require_storable(target.name, target.tensor);
      if (weights.contains(target.name)) supplied.insert(target.tensor.unsafeGetTensorImpl());
    }
    // Other writers store a tied weight under one of its names.
    for (const NamedTensor& target : targets) {
      if (weights.contains(target.name) || !supplied.contains(target.tensor.unsafeGetTensorImpl())) {
        ours[target.name] = target.tensor.sizes().vec();
      }
    }
    require_same_shapes(ours, theirs, source);
    const at::NoGradGuard plain;
    for (const NamedTensor& target : targets) {
      if (ours.contains(target.name)) target.tensor.copy_(weights.at(target.name).read());
    }
  });
}

}  // namespace shardline
