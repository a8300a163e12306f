#include "engine/profile/recording.h"
#include "engine/util/files.h"

namespace shardline {
namespace {

void write_whole(const std::filesystem::path& path, const std::string& content) {
  replace_file(path, [&](File& file) { file.append(content); });
}

}  // namespace

Summary Profile::summary() const { return summarize(*recording_); }

void Profile::write_trace(const std::filesystem::path& file) const {
  write_whole(file, trace_json(*recording_));
}

void Profile::write_html(const std::filesystem::path& file) const {
  write_whole(file, page_html(*recording_));
}

}  // namespace shardline
