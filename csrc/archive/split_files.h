#pragma once

#include <filesystem>

/// A name such as "split.pt" stands for that file, or for "split.rank0.pt" and its like. Only the newest of the two may
/// be there, or the other would be run in its place.
namespace cleave {

/// Throws if files for several ranks could not take over the name, because it has a file that is no split.
void check_name_is_free_for_ranks(const std::filesystem::path& path);

/// Removes what earlier splits left under the name, now that it has been written for this many ranks.
void remove_earlier_splits(const std::filesystem::path& path, std::int64_t ranks);

}  // namespace cleave
