#include "cc/cpu/search/filter.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "cc/cpu/base/pages.h"

namespace normops::cpu {
namespace {

// The lowest bit of a signature says that no query may get the key. The attributes share the rest.
constexpr int64_t kAttributeBits = 31;

// Looking every key up in a shared list takes about as long as searching for so many queries.
constexpr int64_t kQueriesThatRepayALookup = 8;

// Fibonacci hashing. Its high bits keep small numbers apart, and multiples of a power of two too.
uint64_t Hash(int64_t value) { return static_cast<uint64_t>(value) * 0x9E3779B97F4A7C15; }

template <class T>
std::vector<T> Gather(const T* table, int64_t width, const std::vector<int64_t>& rows) {
  std::vector<T> taken;
  if (table == nullptr) return taken;
  taken.reserve(rows.size() * width);
  for (const int64_t row : rows) {
    taken.insert(taken.end(), table + row * width, table + (row + 1) * width);
  }
  return taken;
}

bool AppliesSharedList(const SearchArgs& args) {
  return args.excluded_rows == 1 && args.excluded_per_query > 0 &&
         args.x_rows >= kQueriesThatRepayALookup;
}

}  // namespace

IdSet::IdSet(int64_t* slots, int64_t size, std::initializer_list<List> lists)
    : slots_(slots), size_(size) {
  const auto for_each_id = [&](auto visit) {
    for (const auto [ids, range] : lists) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        if (ids[i] >= 0) visit(ids[i]);
      }
    }
  };
  int64_t largest = -1;
  for_each_id([&](int64_t id) { largest = std::max(largest, id); });
  largest_ = largest;
  if (is_bitmap()) {
    std::fill_n(slots, largest / 64 + 1, 0);
    for_each_id([&](int64_t id) { slots[id / 64] |= uint64_t{1} << id % 64; });
  } else {
    std::fill_n(slots, size, -1);
    for_each_id([&](int64_t id) { *Find(id) = id; });
  }
}

int64_t* IdSet::Find(int64_t id) const {
  int64_t slot = static_cast<unsigned __int128>(Hash(id)) * size_ >> 64;
  while (slots_[slot] >= 0 && slots_[slot] != id) slot = slot + 1 == size_ ? 0 : slot + 1;
  return slots_ + slot;
}

Filter::Filter(const SearchArgs& args, const ThreadPool& pool)
    : args_(args),
      has_own_wheres_(args.attribute_count > 0 && args.where_rows > 1),
      signed_columns_(has_own_wheres_ ? std::min(args.attribute_count, kAttributeBits) : 0),
      field_bits_(kAttributeBits / std::max<int64_t>(signed_columns_, 1)),
      eligible_(args.valid && std::memchr(args.valid, false, args.y_rows) ? args.valid : nullptr) {
  const bool shares_where = args.attribute_count > 0 && args.where_rows == 1;
  if (shares_where || AppliesSharedList(args)) {
    ApplyWhatIsShared(shares_where, AppliesSharedList(args));
  }
  const bool has_dense =
      args.excluded_rows * args.excluded_per_query > 0 && !AppliesSharedList(args);
  if (has_dense || args.spans != nullptr) ListExclusions(has_dense, pool);
}

void Filter::ApplyWhatIsShared(bool where, bool excluded) {
  const int64_t keys = args_.y_rows, width = args_.attribute_count;
  shared_result_.reset(new bool[keys]);
  bool* const passes = shared_result_.get();
  eligible_ = passes;
  args_.valid ? std::copy_n(args_.valid, keys, passes) : std::fill_n(passes, keys, true);
  for (int64_t column = 0; where && column < width; ++column) {
    const int64_t wanted = args_.where[column], *const values = args_.attributes;
    if (wanted < 0) continue;
    for (int64_t key = 0; key < keys; ++key) passes[key] &= values[key * width + column] == wanted;
  }
  if (!excluded) return;
  Scratch<int64_t> slots(IdSet::SlotsFor(args_.excluded_per_query));
  const IdSet ids(slots.data(), slots.size(), {{args_.excluded, {0, args_.excluded_per_query}}});
  for (int64_t key = 0; key < keys; ++key) passes[key] = passes[key] && !ids.Has(Id(key));
}

void Filter::ListExclusions(bool with_dense, const ThreadPool& pool) {
  const int64_t width = with_dense ? args_.excluded_per_query : 0;
  const auto span = [&](int64_t query) -> Range {
    if (args_.spans == nullptr) return {0, 0};
    const int64_t end = std::clamp<int64_t>(args_.spans[2 * query + 1], 0, args_.ragged_count);
    return {std::clamp<int64_t>(args_.spans[2 * query], 0, end), end};
  };
  std::vector<int64_t> starts(args_.x_rows + 1);
  for (int64_t query = 0; query < args_.x_rows; ++query) {
    starts[query + 1] = starts[query] + IdSet::SlotsFor(width + span(query).size());
  }
  slots_.resize(starts.back());
  PreferHugePages(slots_.data(), slots_.size() * sizeof(int64_t));
  excluded_.resize(args_.x_rows);
  const int threads = std::clamp<int64_t>(slots_.size() / (32 << 10), 1, pool.threads);
  ParallelFor(pool, threads, args_.x_rows, [&](int64_t query) {
    const int64_t row = args_.excluded_rows == 1 ? 0 : query;
    const IdSet::List dense{args_.excluded, {row * width, (row + 1) * width}};
    const IdSet::List ragged{args_.ragged, span(query)};
    excluded_[query] = {&slots_[starts[query]], starts[query + 1] - starts[query], {dense, ragged}};
  });
}

bool Filter::HasAttributes(int64_t key, const int64_t* where) const {
  const int64_t* const values = args_.attributes + key * args_.attribute_count;
  return std::equal(values, values + args_.attribute_count, where,
                    [](int64_t value, int64_t wanted) { return wanted < 0 || value == wanted; });
}

bool Filter::Allows(int64_t query, int64_t key) const {
  if ((args_.exclude_self && key == query) || (eligible_ && !eligible_[key])) return false;
  if (has_own_wheres_ && !HasAttributes(key, args_.where + query * args_.attribute_count)) {
    return false;
  }
  return excluded_.empty() || !excluded_[query].Has(Id(key));
}

uint32_t Filter::Field(int64_t column, int64_t value) const {
  return Hash(value) >> (64 - field_bits_) << (1 + column * field_bits_);
}

void Filter::Sign(Range keys, int32_t* signatures) const {
  if (eligible_ == nullptr) {
    std::fill_n(signatures, keys.size(), 0);
  } else {
    std::transform(eligible_ + keys.begin, eligible_ + keys.end, signatures, std::logical_not());
  }
  for (int64_t column = 0; column < signed_columns_; ++column) {
    const int64_t* value = args_.attributes + keys.begin * args_.attribute_count + column;
    for (int64_t i = 0; i < keys.size(); ++i) {
      signatures[i] |= Field(column, value[i * args_.attribute_count]);
    }
  }
}

Pattern Filter::PatternOf(int64_t query) const {
  Pattern pattern{0, 1};
  for (int64_t column = 0; column < signed_columns_; ++column) {
    const int64_t wanted = args_.where[query * args_.attribute_count + column];
    if (wanted < 0) continue;
    pattern.bits |= Field(column, wanted);
    pattern.mask |= ((uint32_t{1} << field_bits_) - 1) << (1 + column * field_bits_);
  }
  return pattern;
}

bool Selection::Pays(const SearchArgs& args, const Filter& filter) {
  if (filter.eligible() == nullptr || args.exclude_self) return false;
  // A quarter at most, which also bounds the memory. The copy has no sketches, so it must be fewer
  // to gain on a search that has them.
  const double max_count = std::min(args.x_rows / 32.0, args.sketches ? 0.1 : 0.25) * args.y_rows;
  const auto* const passes = reinterpret_cast<const uint8_t*>(filter.eligible());
  constexpr int64_t kBlock = 4096;
  int64_t count = 0;
  for (int64_t first = 0; first < args.y_rows && count <= max_count; first += kBlock) {
    const int64_t end = std::min(first + kBlock, args.y_rows);
    uint16_t in_block = 0;
#pragma omp simd reduction(+ : in_block)
    for (int64_t key = first; key < end; ++key) in_block += passes[key];
    count += in_block;
  }
  return count <= max_count;
}

Selection::Selection(const SearchArgs& args, const Filter& filter) : args_(args) {
  for (int64_t key = 0; key < args.y_rows; ++key) {
    if (filter.eligible()[key]) rows_.push_back(key);
  }
  keys_ = Gather(static_cast<const uint8_t*>(args.y), args.length * SizeOf(args.dtype), rows_);
  codes_ = Gather(args.codes, CodeBytes(args.length), rows_);
  ids_ = args.ids ? Gather(args.ids, 1, rows_) : rows_;
  attributes_ = Gather(args.attributes, args.attribute_count, rows_);
  args_.y_rows = rows_.size();
  args_.y = keys_.data();
  args_.codes = codes_.empty() ? nullptr : codes_.data();
  args_.ids = ids_.data();
  args_.attributes = attributes_.data();
  args_.valid = nullptr;
  args_.sketches = nullptr;
  if (args.where_rows == 1) args_.where_rows = 0;
  if (AppliesSharedList(args)) args_.excluded_rows = 0;
}

void Selection::RestoreIndices() const {
  for (int64_t i = 0; i < args_.x_rows * args_.k; ++i) {
    if (args_.indices[i] >= 0) args_.indices[i] = rows_[args_.indices[i]];
  }
}

}  // namespace normops::cpu
