// The samples of a labelled batch that are present, and their classes.
#ifndef NORMOPS_CPU_MINING_CLASSES_H_
#define NORMOPS_CPU_MINING_CLASSES_H_

#include <algorithm>
#include <numeric>
#include <vector>

#include "cc/cpu/base/partition.h"

namespace normops::cpu {

// Samples are numbered from 0 in the order of the input, leaving out those of weight 0.
struct Classes {
  template <class F>
  Classes(const int64_t* labels, const F* weights, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      if (weights[row] != 0) input_rows.push_back(row);
    }
    const auto label = [&](int64_t sample) { return labels[input_rows[sample]]; };
    members.resize(size());
    std::iota(members.begin(), members.end(), 0);
    std::stable_sort(members.begin(), members.end(),
                     [&](int64_t a, int64_t b) { return label(a) < label(b); });
    class_of.resize(size());
    for (Range run{0, 0}; run.begin < size(); run.begin = run.end) {
      while (run.end < size() && label(members[run.end]) == label(members[run.begin])) ++run.end;
      for (int64_t i = run.begin; i < run.end; ++i) class_of[members[i]] = run;
      positive_pairs += run.size() * (run.size() - 1);
    }
  }

  int64_t size() const { return input_rows.size(); }
  bool have_triplets() const { return positive_pairs > 0 && class_of[0].size() < size(); }

  std::vector<int64_t> input_rows;  // of each sample
  std::vector<int64_t> members;     // the samples, class by class
  std::vector<Range> class_of;      // each sample's own class, as a part of `members`
  int64_t positive_pairs = 0;       // in both orders
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_MINING_CLASSES_H_
