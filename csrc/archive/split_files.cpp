#include "archive/split_files.h"

#include "archive/module_file.h"
#include "support/fail.h"
#include "support/text.h"
#include "transform/pipeline/rank_shard.h"
#include "transform/split/rewrite.h"

namespace cleave {

namespace fs = std::filesystem;

void check_name_is_free_for_ranks(const fs::path& path) {
  if (fs::is_regular_file(path) && !has_attribute(path, kPlanAttribute)) {
    fail("{} exists and is no split, so it would be run in place of {}\n  name another output, or remove that file",
         path.string(), file_of_rank(path, 0).string());
  }
}

void remove_earlier_splits(const fs::path& path, std::int64_t ranks) {
  std::vector<fs::path> earlier;
  if (ranks > 1 && has_attribute(path, kPlanAttribute)) {
    earlier.push_back(path);
  }
  const std::string prefix = path.stem().string() + ".rank";
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(fs::absolute(path).parent_path(), unreadable)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix)) {
      continue;
    }
    const std::string rest = name.substr(prefix.size());
    const std::int64_t rank = parse_integer(rest.substr(0, rest.find('.'))).value_or(-1);
    const bool was_just_written = ranks > 1 && rank < ranks;
    if (!was_just_written && file_of_rank(path, rank).filename() == name &&
        has_attribute(entry.path(), kRankAttribute)) {
      earlier.push_back(entry.path());
    }
  }
  for (const fs::path& file : earlier) {
    if (std::error_code error; !fs::remove(file, error) && error) {
      fail(
          "{} is of an earlier split, and cannot be removed: {}\n  remove it, or it may be run in place of the new one",
          file.string(), error.message());
    }
  }
}

}  // namespace cleave
