#include "engine/model/initial_values.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "engine/util/digest.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

using Initializer = decltype(Options::init);

/// All bits set is NaN in every floating format.
constexpr int kUnset = 0xff;

/// Seeds the CPU's generator and, if `device` is a GPU, that one's too.
void with_seed(std::uint64_t seed, c10::Device device, const std::function<void()>& work) {
  at::Generator generator = at::globalContext().defaultGenerator(device.is_cuda() ? device : c10::kCPU);
  const at::Tensor state = generator.get_state();
  const auto restore = c10::make_scope_exit([&] { generator.set_state(state); });
  generator.set_current_seed(seed);
  device.is_cuda() ? with_seed(seed, c10::kCPU, work) : work();
}

at::Tensor initialized(const Item& item, const Initializer& init, c10::Device device, std::uint64_t seed) {
  at::Tensor values = at::empty(item.tensor.sizes(), item.tensor.options().device(device));
  const at::Tensor bytes = View::of(values).as(DType::byte).tensor().fill_(kUnset);
  Digest digest;
  digest.add(seed, item.name);
  with_seed(digest.value(), device, [&] { init(item.name, values); });
  if (values.numel() > 0 &&
      (values.is_floating_point() ? values.isnan().any() : bytes.eq(kUnset).all()).item<bool>()) {
    throw PlacementError(placement_text(
        0, device,
        text("model.{} is on meta, and its initialiser left it without values.\nFill it in init, or give it "
             "real memory when you build the model.",
             item.name)));
  }
  return values;
}

/// One name for each kind of tensor, so that a new head is not hidden among a thousand adapters.
std::string some_of(const std::vector<std::string>& names) {
  constexpr std::size_t kMostNamed = 16;
  std::set<std::string> kinds;
  std::vector<std::string> named;
  for (const std::string& name : names) {
    std::string kind = name;
    std::erase_if(kind, [](unsigned char c) { return std::isdigit(c) != 0; });
    if (named.size() < kMostNamed && (kinds.insert(kind).second || names.size() <= kMostNamed))
      named.push_back(name);
  }
  return joined(named) +
         (named.size() < names.size() ? text(" and {} more", names.size() - named.size()) : "");
}

/// A file that rank 0 has opened, with the model's tensors in it.
struct Listing {
  struct Entry {
    std::string name;
    std::int64_t offset = 0;
    c10::ScalarType dtype{};

    static void fields(auto& self, auto& visit) { visit(self.name, self.offset, self.dtype); }
  };

  std::string path;
  std::string identity;
  std::vector<Entry> entries{};

  static void fields(auto& self, auto& visit) { visit(self.path, self.identity, self.entries); }

  /// Null unless this rank has the very same file there. A copy of it may be stale.
  [[nodiscard]] std::shared_ptr<const File> open() const {
    try {
      auto file = std::make_shared<const File>(File::open(path));
      return file->identity() == identity ? file : nullptr;
    } catch (const FileError&) {
      return nullptr;
    }
  }
};

}  // namespace

InitialValues::InitialValues(Readers readers, const Inventory& inventory, ModelSource& model,
                             const Options& options, const Job& job, std::uint64_t seed)
    : readers_(std::move(readers)) {
  const Initializer of_the_model = model.initializer();
  std::vector<std::string> left;
  for (const auto* items : {&inventory.sharded, &inventory.unmanaged, &inventory.buffers}) {
    for (const Item& item : *items) {
      if (!item.tensor.is_meta() || replaces(item)) continue;
      // No file holds a buffer that is not persistent, such as a rotary table.
      const Initializer& init = options.init || item.persistent ? options.init : of_the_model;
      if (!init || item.persistent) left.push_back(item.name);
      readers_[item.tensor.unsafeGetTensorImpl()] = {
          [item, init, device = job.device, seed] { return initialized(item, init, device, seed); }};
    }
  }
  if (left.empty() || options.weights.empty()) return;
  const std::string files =
      options.weights.string() + (options.more_weights.empty() ? "" : " or the other sources");
  if (options.init) {
    TORCH_WARN(text("init gives new values to what is not in {}: {}.", files, some_of(left)));
    return;
  }
  throw PlacementError(placement_text(
      0, job.device,
      text("model.{}{} on meta, and not in {}.\nIf it has been trained, add its files to weights, as for an "
           "adapter. Pass init only if it is new, and should start from random values.",
           left.front(), left.size() > 1 ? text(" and {} more are", left.size() - 1) : " is", files)));
}

void InitialValues::share(const Inventory& inventory, const Team& team, const Call& call) {
  std::map<std::string, const Item*> items;
  std::map<const File*, std::size_t> numbers;
  std::vector<Listing> listings;
  team.together(call, [&] {
    for (const auto* kind : {&inventory.sharded, &inventory.unmanaged, &inventory.buffers}) {
      for (const Item& item : *kind) {
        items[item.name] = &item;
        if (item.local || !replaces(item) || !reader_of(item).place) continue;
        const auto& [file, offset, dtype] = reader_of(item).place.value();
        const auto [number, fresh] = numbers.emplace(file.get(), listings.size());
        if (fresh) listings.push_back({std::filesystem::absolute(file->path()), file->identity()});
        listings[number->second].entries.push_back({item.name, offset, dtype});
      }
    }
  });
  listings = team.broadcast(call, listings);
  if (listings.empty()) return;
  std::vector<std::shared_ptr<const File>> files;
  std::vector<bool> unseen;
  for (const Listing& listing : listings) unseen.push_back(!files.emplace_back(listing.open()));
  unseen = team.reduce(call, {unseen}).flags;
  for (std::size_t f = 0; f < listings.size(); ++f) {
    if (unseen[f]) continue;
    for (const auto& [name, offset, dtype] : listings[f].entries) {
      const at::Tensor& tensor = items.at(name)->tensor;
      const FileTensor place{files[f], offset, dtype};
      const auto read = [place, sizes = tensor.sizes().vec()] {
        at::Tensor values = at::empty(sizes, at::TensorOptions(place.dtype));
        place.read(0, values.view(-1));
        return values;
      };
      readers_[tensor.unsafeGetTensorImpl()] = {read, place, true};
      shared_bytes_ += tensor.numel() * static_cast<std::int64_t>(c10::elementSize(dtype));
    }
  }
}

void InitialValues::derive(const Item& derived, const Item& source,
                           std::function<at::Tensor(const at::Tensor&)> convert) {
  const auto read = replaces(source) ? reader_of(source).read : [own = source.tensor] { return own; };
  readers_[derived.tensor.unsafeGetTensorImpl()] = {
      .read = [read, convert = std::move(convert)] { return convert(read()); }, .shared = is_shared(source)};
}

void InitialValues::fill(const at::Tensor& to, const Item& item, c10::IntArrayRef dim_order,
                         std::int64_t first) {
  if (replaces(item) && reader_of(item).place && std::ranges::is_sorted(dim_order))
    return reader_of(item).place.value().read(first, to);
  to.copy_(flattened(of(item), dim_order).narrow(0, first, to.numel()));
}

const at::Tensor& InitialValues::of(const Item& item) {
  const auto reader = readers_.find(item.tensor.unsafeGetTensorImpl());
  if (reader == readers_.end()) return item.tensor;
  if (std::exchange(held_for_, reader->first) != reader->first) {
    held_.reset();
    held_ = reader->second.read();
  }
  return held_;
}

}  // namespace shardline
