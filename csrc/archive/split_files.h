#pragma once

#include <filesystem>

/// A name such as "split.pt" stands for that file, or for the rank shards "split.rank0.pt", "split.rank1.pt" and so on.
/// Only the form written last may exist, or a stale split could be run in its place.
namespace cleave {

/// Throws if `path` is a file other than a split: it must not be removed, and would be run in place of rank shards.
void check_name_is_free_for_ranks(const std::filesystem::path& path);

/// Removes the files that earlier splits left under this name. Call it after writing a split for `ranks` ranks.
void remove_earlier_splits(const std::filesystem::path& path, std::int64_t ranks);

}  // namespace cleave
