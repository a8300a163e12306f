#include "engine/checkpoint/manifest.h"

#include <ranges>

#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

json array_json(const SavedArray& array) {
  json pieces = json::array();
  for (const PieceSeries& series : array.series) {
    pieces.push_back({series.length, series.count, series.first_file, series.file_step});
  }
  json entry = {{"dtype", dtype_name(array.dtype)},
                {"shape", array.shape},
                {"dim_order", array.dim_order},
                {"pieces", pieces}};
  if (array.encoding != Encoding::none) entry["encoding"] = name_of(array.encoding);
  return entry;
}

json arrays_json(const std::map<std::string, SavedArray>& arrays) {
  json all = json::object();
  for (const auto& [name, array] : arrays) all[name] = array_json(array);
  return all;
}

json payload_json(const SavedPayload& payload) {
  return {{"json", payload.json}, {"tensors", arrays_json(payload.tensors)}};
}

json tensor_json(const SavedTensor& tensor) {
  json entry = {{"names", tensor.names},
                {"buffer", tensor.is_buffer},
                {"shape", tensor.shape},
                {"dtype", dtype_name(tensor.dtype)},
                {"optimizer", tensor.optimizer},
                {"group", tensor.group},
                {"steps", tensor.steps},
                {"values", tensor.values},
                {"state", arrays_json(tensor.slots)}};
  if (tensor.local) entry["local"] = true;
  if (tensor.trained) entry["trained"] = true;
  if (tensor.packing)
    entry["packing"] = {{"format", name_of(tensor.packing.format)}, {"dim_order", tensor.packing.dim_order}};
  if (tensor.weight) {
    entry["weight"] = array_json(*tensor.weight);
  } else {
    entry["digests"] = tensor.digests;
  }
  return entry;
}

int lowest_version(const Manifest& manifest) {
  const auto is_encoded = [](const SavedArray* array) { return array->encoding != Encoding::none; };
  const auto is_packed = [](const SavedTensor& tensor) { return tensor.packing && tensor.weight; };
  if (std::ranges::any_of(manifest.arrays(), is_encoded)) return 5;
  if (std::ranges::any_of(std::views::values(manifest.tensors), is_packed)) return 4;
  return manifest.first_local() ? 3 : 2;
}

}  // namespace

std::string rank_file_name(int rank) { return text("rank-{:05}.safetensors", rank); }

bool is_data_folder(std::string_view name) {
  return name.starts_with(kDataFolderPrefix) && is_token(name.substr(kDataFolderPrefix.size()));
}

Piece PieceSeries::operator[](std::int64_t index) const {
  return {begin + index * length, begin + (index + 1) * length,
          static_cast<int>(first_file + index * file_step)};
}

std::string SavedArray::key(std::int64_t begin) const { return text("{}/{}/{}", field, begin, owner); }

void SavedArray::set_pieces(std::vector<Piece> pieces) {
  std::ranges::sort(pieces, {}, &Piece::begin);
  series.clear();
  std::int64_t covered = 0;
  for (const Piece& piece : pieces) {
    if (std::exchange(covered, piece.end) != piece.begin) {
      throw Error(text("the ranks' parts of {} overlap or leave a gap.", key(piece.begin)));
    }
    if (!series.empty() && series.back().length == piece.end - piece.begin) {
      PieceSeries& last = series.back();
      if (last.count == 1) last.file_step = piece.file - last.first_file;
      if (last[last.count].file == piece.file) {
        ++last.count;
        continue;
      }
    }
    series.push_back({.begin = piece.begin, .length = piece.end - piece.begin, .first_file = piece.file});
  }
}

void SavedArray::for_each_piece(std::int64_t begin, std::int64_t end,
                                const std::function<void(const Piece&)>& visit) const {
  auto current = std::ranges::upper_bound(series, begin, {}, &PieceSeries::end);
  for (std::int64_t at = begin; at < end && current != series.end();) {
    const Piece piece = (*current)[(at - current->begin) / current->length];
    visit(piece);
    at = piece.end;
    if (at == current->end()) ++current;
  }
}

std::vector<const SavedArray*> Manifest::arrays() const {
  std::vector<const SavedArray*> all;
  const auto add = [&](const std::map<std::string, SavedArray>& named) {
    for (const SavedArray& array : std::views::values(named)) all.push_back(&array);
  };
  for (const SavedTensor& tensor : std::views::values(tensors)) {
    if (tensor.weight) all.push_back(&*tensor.weight);
    add(tensor.slots);
  }
  add(extra.tensors);
  for (const SavedPayload& state : std::views::values(module_states)) add(state.tensors);
  return all;
}

std::optional<std::string> Manifest::first_local() const {
  const auto found = std::ranges::find_if(tensors, [](const auto& entry) { return entry.second.local; });
  return found != tensors.end() ? std::optional(found->first) : std::nullopt;
}

std::string Manifest::serialize() const {
  std::vector<std::string> lines;
  const auto add = [&](std::string_view key, const json& value) {
    lines.push_back(text("\"{}\": {}", key, value.dump()));
  };
  add("folder", folder);
  add("steps", progress.steps);
  add("applied_steps", applied_steps);
  add("stage", stage);
  add("precision", precision);
  if (quantize != Quantize::none) add("quantize", name_of(quantize));
  add("device", device);
  json list = json::array();
  for (const SavedOptimizer& optimizer : optimizers) {
    list.push_back({{"class", optimizer.name}, {"groups", json::parse(optimizer.groups)}});
  }
  add("optimizers", list);
  add("loss_scale",
      {{"scale", loss_scale}, {"good_steps", good_steps}, {"weight_unit", progress.weight_unit}});
  add("extra", payload_json(extra));
  json states = json::object();
  for (const auto& [key, state] : module_states) states[key] = payload_json(state);
  add("module_states", states);
  list = json::array();
  for (const SavedFile& file : files) {
    list.push_back({file.bytes, file.header_checksum, file.checksums.at(kChecksumsKey)});
  }
  add("files", list);
  std::vector<std::string> entries;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back(json(name).dump() + ": " + tensor_json(tensor).dump());
  }
  const std::string body = joined(lines, ",\n") + ",\n\"tensors\": {\n" + joined(entries, ",\n") + "\n}}\n";
  return text("{{\"format\": \"{}\", \"version\": {}, \"checksum\": {},\n{}", kFormatName,
              lowest_version(*this), crc32c(body), body);
}

}  // namespace shardline
