// Which keys a query may get.
//
// A selective filter lets most keys past the screen's bound, since the k-th best key that passes it
// is far away. So those must be stopped as cheaply, for a SIMD vector of pairs at once. For that, a
// key has a *signature* of 32 bits, with a few from each of its attributes, and a query a *pattern*
// of the bits that it needs. A key that does not match is out. One that does is checked in full.
#ifndef NORMOPS_CPU_SEARCH_FILTER_H_
#define NORMOPS_CPU_SEARCH_FILTER_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

#include "cc/core/search_args.h"
#include "cc/cpu/base/partition.h"
#include "cc/cpu/base/scratch.h"
#include "cc/cpu/base/thread_pool.h"

namespace normops::cpu {

struct Pattern {
  bool Matches(int32_t signature) const { return ((signature ^ bits) & mask) == 0; }

  int32_t bits, mask;
};

// A set of ids, in memory that it does not own. It has a bit for each id where there is room for
// that, and is otherwise a hash table. Sorting a long list would take longer than the search.
class IdSet {
 public:
  // Negative ids are padding.
  struct List {
    const int64_t* ids;
    Range range;
  };

  static int64_t SlotsFor(int64_t count) { return count + count / 2 + 1; }

  IdSet() = default;
  IdSet(int64_t* slots, int64_t size, std::initializer_list<List> lists);

  bool Has(int64_t id) const {
    if (id < 0 || id > largest_) return false;
    return is_bitmap() ? slots_[id / 64] >> id % 64 & 1 : *Find(id) == id;
  }

 private:
  bool is_bitmap() const { return largest_ / 64 < size_; }
  // The slot that holds the id, or else the empty one where it belongs.
  int64_t* Find(int64_t id) const;

  int64_t* slots_ = nullptr;
  int64_t size_ = 0, largest_ = -1;
};

class Filter {
 public:
  Filter(const SearchArgs& args, const ThreadPool& pool);

  bool allows_all() const { return !has_signatures() && !args_.exclude_self && excluded_.empty(); }
  bool Allows(int64_t query, int64_t key) const;

  bool has_signatures() const { return eligible_ != nullptr || has_own_wheres_; }
  void Sign(Range keys, int32_t* signatures) const;
  Pattern PatternOf(int64_t query) const;

  // For each key, whether it passes all that the queries share. Null if every key does.
  const bool* eligible() const { return eligible_; }

 private:
  void ListExclusions(bool with_dense, const ThreadPool& pool);
  void ApplyWhatIsShared(bool where, bool excluded);
  bool HasAttributes(int64_t key, const int64_t* where) const;
  int64_t Id(int64_t key) const { return args_.ids ? args_.ids[key] : key; }
  // The part of a signature that holds this value of an attribute.
  uint32_t Field(int64_t column, int64_t value) const;

  const SearchArgs& args_;
  const bool has_own_wheres_;
  const int64_t signed_columns_, field_bits_;
  const bool* eligible_;
  std::unique_ptr<bool[]> shared_result_;
  Scratch<int64_t> slots_;
  std::vector<IdSet> excluded_;  // for each query, in those
};

// A copy of the few keys that pass a shared filter, so that a search need not visit the others.
class Selection {
 public:
  // Whether the copy takes less time than it saves.
  static bool Pays(const SearchArgs& args, const Filter& filter);

  Selection(const SearchArgs& args, const Filter& filter);

  // The same search, among the copies.
  const SearchArgs& args() const { return args_; }
  // Turns the indices that it has found into those of the keys themselves.
  void RestoreIndices() const;

 private:
  SearchArgs args_;
  std::vector<int64_t> rows_, ids_, attributes_;
  std::vector<uint8_t> keys_, codes_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SEARCH_FILTER_H_
