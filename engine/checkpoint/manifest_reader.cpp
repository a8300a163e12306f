// Reads and checks manifests of every version.
#include <set>

#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

constexpr std::int64_t kMostSteps = std::int64_t{1} << 53;

std::uint32_t checksum_from(const json& value) {
  return static_cast<std::uint32_t>(integer_in(value, 0, UINT32_MAX));
}

int index_from(const json& value, std::int64_t lowest, std::int64_t count) {
  return static_cast<int>(integer_in(value, lowest, count - 1));
}

double scale_from(const json& value) {
  const auto scale = value.get<double>();
  if (!(scale >= 0x1p-512 && scale <= 0x1p512)) throw Malformed("a scale is out of range");
  return scale;
}

c10::ScalarType dtype_from(const json& value) {
  const auto name = value.get<std::string>();
  const c10::ScalarType dtype = dtype_named(name);
  if (dtype == c10::ScalarType::Undefined) {
    throw Malformed(text("the dtype '{}' is unknown", shortened(name, 40)));
  }
  return dtype;
}

std::vector<std::int64_t> dim_order_from(const json& value, std::size_t dimensions) {
  std::vector<std::int64_t> dim_order;
  for (const json& d : array_of(value)) dim_order.push_back(integer_in(d, 0, kMostDimensions));
  if (!std::ranges::is_permutation(dim_order, row_major(dimensions))) {
    throw Malformed("its dimension order does not fit its shape");
  }
  return dim_order;
}

Quantize format_from(const json& value) {
  try {
    return parse_quantize(value.get<std::string>());
  } catch (const std::invalid_argument&) {
    throw Malformed(text("the packing '{}' is unknown", shortened(value.get<std::string>(), 40)));
  }
}

Encoding encoding_from(const json& entry, c10::ScalarType dtype) {
  const auto name = entry.value("encoding", std::string("none"));
  const std::optional<Encoding> encoding = encoding_named(name);
  if (!encoding || (encoding != Encoding::none && dtype != c10::kFloat))
    throw Malformed(text("the encoding '{}' is unknown for its dtype", shortened(name, 40)));
  return *encoding;
}

/// JSON that is kept as a string, and has the same limits as the manifest.
std::string embedded_json_from(const json& value) {
  auto source = value.get<std::string>();
  if (!source.empty()) parse_json(source);
  return source;
}

class ManifestParser {
 public:
  explicit ManifestParser(std::string_view source) : root_(parse_json(source)) {
    check_envelope(source);
    read_run();
    m_.version == 1 ? read_version1() : read_version2();
    if (m_.files.empty() || m_.extra.json.empty()) throw Malformed("it lacks its files or its extra");
    std::set<std::string> names;
    for (const auto& [name, entry] : object_of(root_.at("tensors")).items()) {
      try {
        m_.tensors[name] = tensor_from(name, entry);
        for (const std::string& alias : m_.tensors[name].names) {
          if (!names.insert(alias).second || alias == "__metadata__") throw Malformed("its name is taken");
        }
      } catch (const Malformed& error) {
        throw Malformed(text("in {}, {}", shortened(name), error.what()));
      }
    }
  }

  Manifest take() { return std::move(m_); }

 private:
  void check_envelope(std::string_view source) {
    if (root_.at("format") != kFormatName) throw Malformed("it names another format");
    // Before the checksum, which a newer version may compute in another way.
    const std::int64_t version = integer_in(root_.at("version"), 1, INT64_MAX);
    if (version > kFormatVersion) {
      throw NewerFormat(
          text("has format version {}, which is newer than this shardline reads ({}). Upgrade shardline.",
               version, kFormatVersion));
    }
    m_.version = static_cast<int>(version);
    if (crc32c(source.substr(source.find('\n') + 1)) != checksum_from(root_.at("checksum"))) {
      throw Malformed("its checksum does not match");
    }
  }

  void read_run() {
    root_.at("folder").get_to(m_.folder);
    if (!is_data_folder(m_.folder)) throw Malformed("it names a folder that is not the checkpoint's own");
    m_.stage = static_cast<int>(integer_in(root_.at("stage"), 1, 3));
    root_.at("precision").get_to(m_.precision);
    m_.quantize = format_from(root_.value("quantize", json("none")));
    root_.at("device").get_to(m_.device);
    const json& scale = root_.at("loss_scale");
    m_.progress = {integer_in(root_.at("steps"), 0, kMostSteps), scale_from(scale.at("weight_unit"))};
    m_.applied_steps = integer_in(root_.value("applied_steps", root_.at("steps")), 0, kMostSteps);
    m_.loss_scale = scale_from(scale.at("scale"));
    m_.good_steps = static_cast<int>(integer_in(scale.at("good_steps"), 0, 1 << 30));
  }

  void add_optimizer(const json& name, const json& groups) {
    for (const json& group : array_of(groups)) object_of(group);
    m_.optimizers.push_back({name.get<std::string>(), groups.dump()});
    group_counts_.push_back(std::ssize(groups));
  }

  void read_version1() {
    add_optimizer(root_.at("optimizer"), root_.at("groups"));
    m_.extra.json = embedded_json_from(root_.at("extra"));
    for (const json& file : array_of(root_.at("files"))) {
      m_.files.push_back({integer_in(file.at("bytes"), 0, INT64_MAX), checksum_from(file.at("header"))});
      for (std::size_t k = 0; k < kRandomKeys.size(); ++k) {
        m_.files.back().checksums[kRandomKeys[k]] = checksum_from(file.at("random").at(k));
      }
    }
  }

  void read_version2() {
    for (const json& optimizer : array_of(root_.at("optimizers"))) {
      add_optimizer(optimizer.at("class"), optimizer.at("groups"));
    }
    for (const json& file : array_of(root_.at("files"))) {
      m_.files.push_back({integer_in(file.at(0), 0, INT64_MAX),
                          checksum_from(file.at(1)),
                          {{kChecksumsKey, checksum_from(file.at(2))}}});
    }
    m_.extra = payload_from(root_.at("extra"), "extra", "");
    for (const auto& [key, state] : object_of(root_.at("module_states")).items()) {
      m_.module_states[key] = payload_from(state, "module_state", short_name(key) + "/");
    }
  }

  /// Every array and piece keeps a copy of its owner's name, so a long one would multiply.
  static const std::string& short_name(const std::string& name) {
    if (name.size() > kLongestName) throw Malformed(text("a name is over {} bytes", kLongestName));
    return name;
  }

  [[nodiscard]] SavedPayload payload_from(const json& entry, const std::string& field,
                                          const std::string& prefix) const {
    SavedPayload payload{embedded_json_from(entry.at("json"))};
    for (const auto& [name, array] : object_of(entry.at("tensors")).items()) {
      payload.tensors[name] = array_from(array, field, prefix + name);
    }
    return payload;
  }

  [[nodiscard]] SavedArray array_from(const json& entry, const std::string& field,
                                      const std::string& owner) const {
    SavedArray array{field, short_name(owner), dtype_from(entry.at("dtype")), shape_from(entry.at("shape"))};
    array.dim_order = dim_order_from(entry.at("dim_order"), array.shape.size());
    array.encoding = encoding_from(entry, array.dtype);
    const std::int64_t total = element_count(array.shape);
    const std::int64_t files = std::ssize(m_.files);
    std::int64_t covered = 0;
    for (const json& item : array_of(entry.at("pieces"))) {
      PieceSeries series{covered, integer_in(item.at(0), 1, total - covered)};
      series.count =
          integer_in(item.at(1), 1, std::min<std::int64_t>(INT32_MAX, (total - covered) / series.length));
      series.first_file = index_from(item.at(2), 0, files);
      series.file_step = index_from(item.at(3), -files, files);
      const std::int64_t last_file = series.first_file + (series.count - 1) * series.file_step;
      if (last_file < 0 || last_file >= files) throw Malformed("its pieces run past the last file");
      covered = array.series.emplace_back(series).end();
    }
    if (covered != total) throw Malformed("its pieces do not cover it");
    return array;
  }

  /// Version 1 lists each piece as [begin, end, file, checksum], and all fields have one layout.
  SavedArray version1_array_from(const json& entry, const std::string& field, const std::string& owner) {
    SavedArray array{field, short_name(owner), dtype_from(entry.at("stored_dtype")),
                     shape_from(entry.at("shape"))};
    array.dim_order = dim_order_from(entry.at("order"), array.shape.size());
    const std::int64_t total = element_count(array.shape);
    std::int64_t covered = 0;
    for (const json& piece : array_of(entry.at(field))) {
      const std::int64_t begin = integer_in(array_of(piece).at(0), covered, covered);
      covered = integer_in(piece.at(1), begin + 1, total);
      const int file = index_from(piece.at(2), 0, std::ssize(m_.files));
      array.series.push_back({.begin = begin, .length = covered - begin, .first_file = file});
      m_.files[file].checksums[array.key(begin)] = checksum_from(piece.at(3));
    }
    if (covered != total) throw Malformed("its pieces do not cover it");
    return array;
  }

  void read_version1_arrays(const std::string& name, const json& entry, SavedTensor& tensor) {
    tensor.weight = version1_array_from(entry, "weight", name);
    const bool sgd = m_.optimizers.front().name == "SGD";
    for (const auto& [field, slot] : {std::pair("first_moment", sgd ? "momentum_buffer" : "exp_avg"),
                                      std::pair("second_moment", "exp_avg_sq")}) {
      if (entry.contains(field) && tensor.steps > 0)
        tensor.slots[slot] = version1_array_from(entry, field, name);
    }
  }

  void read_version2_arrays(const std::string& name, const json& entry, SavedTensor& tensor) const {
    if (entry.contains("packing")) {
      const json& packing = entry.at("packing");
      tensor.packing = {format_from(packing.at("format")),
                        dim_order_from(packing.at("dim_order"), tensor.shape.size())};
    }
    if (entry.contains("weight")) {
      tensor.weight = array_from(entry.at("weight"), "weight", name);
      const std::vector<std::int64_t> bytes{packed_bytes(tensor.packing.format, element_count(tensor.shape))};
      if (tensor.weight->shape != (tensor.packing ? bytes : tensor.shape) ||
          (tensor.packing && tensor.weight->dtype != c10::kByte))
        throw Malformed("its weight has another shape");
    } else {
      for (const auto& [dtype, digest] : object_of(entry.at("digests")).items()) {
        tensor.digests[dtype] = checksum_from(digest);
      }
    }
    // Only the optimizer's own reader parses it, since Python writes Infinity and NaN, which JSON lacks.
    require_json_limits(entry.at("values").get_to(tensor.values));
    for (const auto& [slot, array] : object_of(entry.at("state")).items()) {
      tensor.slots[slot] = array_from(array, "state." + slot, name);
    }
  }

  SavedTensor tensor_from(const std::string& name, const json& entry) {
    SavedTensor tensor{.names = entry.at("names").get<std::vector<std::string>>(),
                       .is_buffer = entry.at("buffer").get<bool>(),
                       .shape = shape_from(entry.at("shape")),
                       .dtype = dtype_from(entry.at("dtype")),
                       .steps = integer_in(entry.at("steps"), 0, kMostSteps),
                       .trained = entry.value("trained", false),
                       .local = entry.value("local", false)};
    const int optimizer =
        m_.version == 1 ? 0 : index_from(entry.at("optimizer"), -1, std::ssize(m_.optimizers));
    tensor.group = index_from(entry.at("group"), -1, optimizer < 0 ? 0 : group_counts_[optimizer]);
    tensor.optimizer = tensor.group < 0 ? -1 : optimizer;
    m_.version == 1 ? read_version1_arrays(name, entry, tensor) : read_version2_arrays(name, entry, tensor);
    return tensor;
  }

  static constexpr std::size_t kLongestName = 4096;

  json root_;
  Manifest m_;
  std::vector<std::int64_t> group_counts_;
};

}  // namespace

Manifest Manifest::parse(std::string_view source) {
  return strictly([&] { return ManifestParser(source).take(); });
}

std::string Manifest::text_in(const std::filesystem::path& checkpoint) {
  if (!exists_now(checkpoint / kManifestName)) {
    const auto is_model = [](const std::filesystem::path& name) {
      return name.extension() == ".safetensors";
    };
    const bool has_weights = is_model(checkpoint) || std::ranges::any_of(names_in(checkpoint), is_model);
    throw FileError(checkpoint,
                    text("holds no checkpoint: it has no {}.{}", kManifestName,
                         has_weights ? " To read a model's weights alone, use load_weights." : ""));
  }
  return read_json_text(checkpoint / kManifestName);
}

Manifest Manifest::parse(std::string_view source, const std::filesystem::path& checkpoint) {
  try {
    return parse(source);
  } catch (const NewerFormat& error) {
    throw FileError(checkpoint / kManifestName, error.what());
  } catch (const Malformed& error) {
    throw FileError(checkpoint / kManifestName, text("is damaged: {}.", error.what()));
  }
}

bool has_our_manifest(const std::filesystem::path& folder) {
  if (!exists_now(folder / kManifestName)) return false;
  const File file = File::open(folder / kManifestName);
  const std::string start = file.read(0, std::min<std::int64_t>(file.size(), 1 << 16));
  // A crash or a failed copy can leave a file empty, or full of zeros, which is then nobody's.
  const bool blank = start.find_first_not_of('\0') == std::string::npos;
  return blank ? std::ranges::any_of(names_in(folder), is_data_folder)
               : start.find(kFormatName) != std::string::npos;
}

}  // namespace shardline
