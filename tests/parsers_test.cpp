// Seeded fuzzing of the readers. SHARDLINE_TEST_CASES runs it for longer, best under the asan preset.
#include <random>

#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/state_dict.h"
#include "engine/checkpoint/stored.h"
#include "engine/util/environment.h"
#include "engine/util/text.h"
#include "engine/world/launcher.h"
#include "tests/support/model_files.h"
#include "tests/support/ranks.h"

namespace {

namespace fs = std::filesystem;
using namespace shardline;

int cases() { return std::stoi(process_variable("SHARDLINE_TEST_CASES").value_or("2000")); }

/// Most changes keep the JSON well formed, so that they reach the checks behind the parser.
std::string mutated(std::string source, std::mt19937& random) {
  constexpr std::array kValues{"0",
                               "1",
                               "-1",
                               "7",
                               "4294967296",
                               "281474976710656",
                               "9223372036854775807",
                               "18446744073709551615",
                               "1e308",
                               "0.5",
                               "null",
                               "true",
                               "[]",
                               "{}",
                               "\"\"",
                               "\"F64\"",
                               "\"BOOL\"",
                               "\"F4\"",
                               "\"F6_E2M3\"",
                               "\"../x\"",
                               "[0,0,0,0]",
                               "[[1]]"};
  for (auto edits = 1 + random() % 2; edits > 0 && !source.empty(); --edits) {
    const std::size_t at = random() % source.size();
    const std::size_t start = source.find_first_of(":[,", at);
    const auto kind = random() % 10;
    if (kind == 0 || start == std::string::npos) {
      source[at] = static_cast<char>(random());
    } else if (kind == 1) {
      source.erase(at, random() % 40);
    } else {
      source.replace(start + 1, source.find_first_of(",]}", start + 1) - start - 1,
                     kValues.at(random() % kValues.size()));
    }
  }
  return source;
}

TEST(Crc32c, GivesTheStandardCheckValueInAnyNumberOfParts) {
  EXPECT_EQ(crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(crc32c("56789", crc32c("1234")), 0xe3069283);
}

/// Writes `mutate()` to `file` again and again. Reading `source` must then work, or throw FileError.
void fuzz(const fs::path& file, const fs::path& source,
          const std::function<std::string(std::mt19937&)>& mutate) {
  on_ranks(1, On::gloo, [&](const World&) {
    std::mt19937 random(1);
    int refused = 0;
    for (int i = 0; i < cases(); ++i) {
      fs::remove(file);  // ext4 would flush a file that is overwritten
      write_file(file, mutate(random));
      try {
        for (const auto& [name, weight] : read_state_dict(source).tensors) {
          if (!weight.read) continue;
          EXPECT_EQ(weight.read().sizes(), c10::IntArrayRef(weight.shape));
        }
        if (file.filename() == kManifestName) StoredCheckpoint::open(source).verify_all();
      } catch (const FileError&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, cases() / 2);
    EXPECT_LT(refused, cases());
  });
}

TEST(Fuzz, AManifestOfEitherVersionWithAValidChecksumIsReadOrRefused) {
  for (const int version : {1, 2}) {
    const Scratch scratch;
    fs::copy(text("{}/version{}", TEST_DATA, version), scratch / "saved", fs::copy_options::recursive);
    const std::string original = read_file(scratch / "saved" / "manifest.json");
    fuzz(scratch / "saved" / "manifest.json", scratch / "saved", [&](std::mt19937& random) {
      const std::string body = mutated(original.substr(original.find('\n') + 1), random);
      return text("{{\"format\": \"{}\", \"version\": {}, \"checksum\": {},\n{}", kFormatName, version,
                  crc32c(body), body);
    });
  }
}

TEST(Fuzz, AnIndexIsReadOrRefused) {
  const Scratch scratch;
  fs::create_directory(scratch / "model");
  write_file(scratch / "model" / "1",
             safetensors_bytes(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})", 2));
  write_file(scratch / "model" / "2",
             safetensors_bytes(R"({"b":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})", 1));
  fuzz(scratch / "model" / kModelIndexName, scratch / "model", [](std::mt19937& random) {
    return mutated(R"({"metadata":{"total_size":3},"weight_map":{"a":"1","b":"2"}})", random);
  });
}

TEST(Fuzz, ASafetensorsFileIsReadOrRefused) {
  const Scratch scratch;
  const std::string header =
      R"({"__metadata__":{"shardline.tied/b":"a","shardline.module_state/s":"1"},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
      R"("b":{"dtype":"BF16","shape":[],"data_offsets":[24,26]},"c":{"dtype":"U8","shape":[0,4],"data_offsets":[26,26]}})";
  fuzz(scratch / "model", scratch / "model", [&](std::mt19937& random) {
    std::string bytes = safetensors_bytes(mutated(header, random), 26);
    if (random() % 20 == 0) bytes[random() % 8] = static_cast<char>(random());
    return bytes;
  });
}

}  // namespace
