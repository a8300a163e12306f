#include "engine/checkpoint/manifest.h"

#include <numeric>
#include <set>

#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

constexpr std::array kFieldNames{"weight", "first_moment", "second_moment"};
constexpr std::int64_t kMostSteps = std::int64_t{1} << 53;

std::uint32_t checksum_from(const json& value) {
  return static_cast<std::uint32_t>(integer_in(value, 0, UINT32_MAX));
}

double scale_from(const json& value) {
  const auto scale = value.get<double>();
  if (!(scale >= 0x1p-512 && scale <= 0x1p512)) throw Malformed("a scale is out of range");
  return scale;
}

json to_json(const SavedTensor& tensor) {
  json entry = {{"names", tensor.names},
                {"buffer", tensor.is_buffer},
                {"shape", tensor.shape},
                {"order", tensor.order},
                {"dtype", dtype_name(tensor.dtype)},
                {"stored_dtype", dtype_name(tensor.stored_dtype)},
                {"group", tensor.group},
                {"steps", tensor.steps},
                {"weight", json::array()}};
  for (const Piece& piece : tensor.pieces) {
    entry[kFieldNames.at(static_cast<int>(piece.field))].push_back(
        {piece.begin, piece.end, piece.file, piece.checksum});
  }
  return entry;
}

SavedTensor tensor_from(const json& entry, std::int64_t files, std::int64_t groups) {
  SavedTensor tensor{.names = entry.at("names").get<std::vector<std::string>>(),
                     .is_buffer = entry.at("buffer").get<bool>(),
                     .shape = shape_from(entry.at("shape")),
                     .order = {},
                     .dtype = dtype_named(entry.at("dtype").get<std::string>()),
                     .stored_dtype = dtype_named(entry.at("stored_dtype").get<std::string>()),
                     .group = static_cast<int>(integer_in(entry.at("group"), -1, groups - 1)),
                     .steps = integer_in(entry.at("steps"), 0, kMostSteps),
                     .pieces = {}};
  for (const json& d : array_of(entry.at("order"))) tensor.order.push_back(integer_in(d, 0, kMostDimensions));
  std::vector<std::int64_t> dimensions(tensor.shape.size());
  std::iota(dimensions.begin(), dimensions.end(), 0);
  if (!std::ranges::is_permutation(tensor.order, dimensions)) {
    throw Malformed("its order does not fit its shape");
  }

  const std::int64_t count = element_count(tensor.shape);
  for (int f = 0; f < std::ssize(kFieldNames); ++f) {
    if (f > 0 && !entry.contains(kFieldNames[f])) continue;
    std::int64_t covered = 0;
    for (const json& piece : array_of(entry.at(kFieldNames[f]))) {
      const std::int64_t begin = integer_in(array_of(piece).at(0), covered, covered);
      covered = integer_in(piece.at(1), begin + 1, count);
      tensor.pieces.push_back({static_cast<Field>(f), begin, covered,
                               static_cast<int>(integer_in(piece.at(2), 0, files - 1)),
                               checksum_from(piece.at(3))});
    }
    if (covered != count) throw Malformed("its pieces do not cover it");
  }
  return tensor;
}

void check_envelope(const json& root, std::string_view source) {
  if (root.at("format") != kFormatName) throw Malformed("it names another format");
  // Before the checksum, which a newer version may compute in another way.
  if (const std::int64_t version = integer_in(root.at("version"), 1, INT64_MAX); version > kFormatVersion) {
    throw NewerFormat(
        text("has format version {}, which is newer than this shardline reads ({}). Upgrade shardline.",
             version, kFormatVersion));
  }
  if (crc32c(source.substr(source.find('\n') + 1)) != checksum_from(root.at("checksum"))) {
    throw Malformed("its checksum does not match");
  }
}

}  // namespace

std::string rank_file_name(int rank) { return text("rank-{:05}.safetensors", rank); }

bool is_data_folder(std::string_view name) {
  return name.starts_with(kDataFolderPrefix) && is_token(name.substr(kDataFolderPrefix.size()));
}

std::string Piece::key(const std::string& tensor) const {
  return text("{}/{}/{}", kFieldNames.at(static_cast<int>(field)), begin, tensor);
}

bool SavedTensor::has(Field field) const {
  return std::ranges::find(pieces, field, &Piece::field) != pieces.end();
}

std::string Manifest::serialize() const {
  std::vector<std::string> lines;
  const auto add = [&](std::string_view key, const json& value) {
    lines.push_back(text("\"{}\": {}", key, value.dump()));
  };
  add("folder", folder);
  add("steps", progress.steps);
  add("stage", stage);
  add("precision", precision);
  add("device", device);
  add("optimizer", optimizer);
  add("groups", json::parse(groups));
  add("loss_scale",
      {{"scale", loss_scale}, {"good_steps", good_steps}, {"weight_unit", progress.weight_unit}});
  add("extra", extra);
  json list = json::array();
  for (const SavedFile& file : files) {
    list.push_back(
        {{"bytes", file.bytes}, {"header", file.header_checksum}, {"random", file.random_checksums}});
  }
  add("files", list);
  std::vector<std::string> entries;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back(json(name).dump() + ": " + to_json(tensor).dump());
  }
  const std::string body = joined(lines, ",\n") + ",\n\"tensors\": {\n" + joined(entries, ",\n") + "\n}}\n";
  return text("{{\"format\": \"{}\", \"version\": {}, \"checksum\": {},\n{}", kFormatName, kFormatVersion,
              crc32c(body), body);
}

Manifest Manifest::parse(std::string_view source) {
  return strictly([&] {
    const json root = parse_json(source);
    check_envelope(root, source);
    Manifest m;
    root.at("folder").get_to(m.folder);
    if (!is_data_folder(m.folder)) throw Malformed("it names a folder that is not the checkpoint's own");
    m.stage = static_cast<int>(integer_in(root.at("stage"), 1, 2));
    root.at("precision").get_to(m.precision);
    root.at("device").get_to(m.device);
    root.at("optimizer").get_to(m.optimizer);
    const json& groups = array_of(root.at("groups"));
    for (const json& group : groups) object_of(group);
    m.groups = groups.dump();
    const json& scale = root.at("loss_scale");
    m.progress = {integer_in(root.at("steps"), 0, kMostSteps), scale_from(scale.at("weight_unit"))};
    m.loss_scale = scale_from(scale.at("scale"));
    m.good_steps = static_cast<int>(integer_in(scale.at("good_steps"), 0, 1 << 30));
    root.at("extra").get_to(m.extra);
    parse_json(m.extra);
    for (const json& file : array_of(root.at("files"))) {
      m.files.push_back({integer_in(file.at("bytes"), 0, INT64_MAX), checksum_from(file.at("header")), {}});
      for (std::size_t k = 0; k < kRandomKeys.size(); ++k) {
        m.files.back().random_checksums.push_back(checksum_from(file.at("random").at(k)));
      }
    }
    std::set<std::string> names;
    for (const auto& [name, entry] : object_of(root.at("tensors")).items()) {
      try {
        m.tensors[name] = tensor_from(entry, std::ssize(m.files), std::ssize(groups));
        for (const std::string& alias : m.tensors[name].names) {
          if (!names.insert(alias).second || alias == "__metadata__") throw Malformed("its name is taken");
        }
      } catch (const Malformed& error) {
        throw Malformed(text("in {}, {}", name.substr(0, 200), error.what()));
      }
    }
    return m;
  });
}

Manifest Manifest::read(const std::filesystem::path& checkpoint) {
  const std::filesystem::path path = checkpoint / kManifestName;
  if (std::error_code error; !std::filesystem::exists(std::filesystem::symlink_status(path, error))) {
    throw FileError(checkpoint, text("holds no checkpoint: it has no {}.", kManifestName));
  }
  const File file = File::open(path, false);
  if (file.size() > kLargestJson) {
    throw FileError(path, text("is over the limit of {} MiB.", kLargestJson >> 20));
  }
  try {
    return parse(file.read(0, file.size()));
  } catch (const NewerFormat& error) {
    throw FileError(path, error.what());
  } catch (const Malformed& error) {
    throw FileError(path, text("is damaged: {}.", error.what()));
  }
}

}  // namespace shardline
