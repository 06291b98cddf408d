// The lifted structured loss: the mean over positive pairs of max(J, 0)^2 / 2, where
//
//   J = d_ij + log(exp(log_sum_i) + exp(log_sum_j)),
//   log_sum_i = log of the sum over i's negatives of exp(margin - d).
//
// A pass over the pairs finds those logsumexps, and one over the positive pairs the loss. Every
// distance has a gradient, so a second pass makes the rows again and pulls with them. Their weights
// are symmetric, so that one pull is all of it.
#if defined(NORMOPS_CPU_MINING_LIFTED_LOSS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_LIFTED_LOSS_INL_H_
#undef NORMOPS_CPU_MINING_LIFTED_LOSS_INL_H_
#else
#define NORMOPS_CPU_MINING_LIFTED_LOSS_INL_H_
#endif

#include <cmath>
#include <memory>
#include <vector>

#include "cc/cpu/base/exp-inl.h"
#include "cc/cpu/mining/anchors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F>
class LiftedLoss {
  using Metric = DistanceMetric<F, Euclidean>;
  using V = Vec<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;

 public:
  explicit LiftedLoss(MiningBatch<Metric>& batch)
      : batch_(batch),
        classes_(batch.classes),
        count_(2.0 * classes_.positive_pairs),
        nearest_(batch.size + L),
        exp_sums_(batch.size),
        repulsion_(batch.size + L),
        member_log_sums_(batch.size + L),
        member_weights_(batch.size + L) {}

  void Run() {
    const Range all{0, batch_.size};
    ForEachAnchorBlock(batch_, all, [&]() HWY_ATTR { return LogSumWorker{*this}; });
    for (int64_t i = 0; i < batch_.size; ++i) {
      member_log_sums_[i] = LogSum(classes_.members[i]);
      member_weights_[i] = batch_.weight(classes_.members[i]);
    }
    ForEachAnchorBlock(batch_, all, [&]() HWY_ATTR { return TermWorker{*this}; });
    if (batch_.args.dx) {
      ForEachAnchorBlock(batch_, all, [&]() HWY_ATTR { return PullWorker{*this}; });
    }
  }

 private:
  F LogSum(int64_t sample) const {
    return batch_.margin - nearest_[sample] + std::log(exp_sums_[sample]);
  }

  // For a SIMD vector of the anchor's class.
  struct Pairs {
    V excess;  // max(J, 0), and 0 in a lane that holds no positive
    V slope;   // of the loss by J, for the pair in both orders
    V share;   // of J by the anchor's logsumexp
  };

  // Calls visit(i, pairs) for the members of the anchor's class from the i-th on. `distances` has
  // one for each member, negative for the anchor itself, and room for a vector more.
  template <class Visitor>
  HWY_INLINE void ForEachPositives(int64_t anchor, const F* distances, Visitor visit) const {
    const Range own = classes_.class_of[anchor];
    const V log_sum = hn::Set(d, LogSum(anchor)), one = hn::Set(d, 1);
    for (int64_t i = 0; i < own.size(); i += L) {
      const V other = Load(&member_log_sums_[own.begin + i]), distance = Load(distances + i);
      // Relative to the larger of the two, so that nothing overflows.
      const V ratio = Exp<F>(hn::Neg(hn::Abs(hn::Sub(log_sum, other))));
      const V j = hn::Add(distance, hn::Add(hn::Max(log_sum, other), Log1pOfFraction<F>(ratio)));
      const auto positive =
          hn::And(hn::FirstN(d, std::min(L, own.size() - i)), hn::Ge(distance, hn::Zero(d)));
      const auto counts = hn::AndNot(hn::Le(j, hn::Zero(d)), positive);
      const V weights =
          hn::Add(hn::Set(d, batch_.weight(anchor)), Load(&member_weights_[own.begin + i]));
      const V share =
          hn::Div(hn::IfThenElse(hn::Ge(log_sum, other), one, ratio), hn::Add(one, ratio));
      visit(i,
            Pairs{hn::IfThenElseZero(counts, j),
                  hn::IfThenElseZero(counts, hn::Mul(hn::Mul(j, weights), hn::Set(d, 2 / count_))),
                  hn::IfThenElseZero(counts, share)});
    }
  }

  struct LogSumWorker {
    HWY_NOINLINE void Run(Range anchors) {
      rows.Measure(anchors);
      for (int64_t anchor = anchors.begin; anchor < anchors.end; ++anchor) {
        const Negatives<F> negatives = rows.Split(anchor, [](int64_t, F) {});
        const V nearest = hn::Set(d, loss.nearest_[anchor] = negatives.Nearest());
        DoubleSum<F> total;
        total.Clear();
        for (int64_t i = 0; i < negatives.padded_size; i += negatives.kStep) {
          V sum = hn::Zero(d);
          HWY_UNROLL(4)
          for (int64_t k = 0; k < negatives.kStep; k += L) {
            const V distance = hn::Load(d, negatives.distances + i + k);
            sum = hn::Add(
                sum, hn::IfThenZeroElse(hn::IsNaN(distance), Exp<F>(hn::Sub(nearest, distance))));
          }
          total.Add(sum);
        }
        loss.exp_sums_[anchor] = total.Total();
      }
    }

    LiftedLoss& loss;
    AnchorRows<Metric> rows{loss.batch_};
  };

  struct TermWorker {
    // A block of `members`, so that its anchors share their classes' rows.
    HWY_NOINLINE void Run(Range members) {
      MiningBatch<Metric>& batch = loss.batch_;
      batch.pool.ThrowIfCancelled();
      for (int64_t member = members.begin; member < members.end; ++member) {
        const int64_t anchor = batch.classes.members[member];
        const Range own = batch.classes.class_of[anchor];
        distances.resize(own.size() + L);
        for (int64_t i = 0; i < own.size(); ++i) {
          const int64_t other = batch.classes.members[own.begin + i];
          const F square = batch.metric.Entry(batch.points.row(anchor), batch.points.row(other));
          distances[i] = other == anchor ? -1
                                         : batch.metric.Distance(square, batch.points, anchor,
                                                                 batch.points, other);
        }
        DoubleSum<F> squares, slope;
        squares.Clear();
        slope.Clear();
        loss.ForEachPositives(anchor, distances.data(), [&](int64_t, const Pairs& pairs) HWY_ATTR {
          squares.Add(hn::Mul(pairs.excess, pairs.excess));
          slope.Add(hn::Mul(pairs.slope, pairs.share));
        });
        batch.terms[anchor] = squares.Total() / loss.count_;
        batch.margin_slopes[anchor] = slope.Total();
        loss.repulsion_[anchor] = slope.Total() / loss.exp_sums_[anchor];
      }
    }

    LiftedLoss& loss;
    std::vector<F> distances = {};
  };

  struct PullWorker {
    HWY_NOINLINE void Run(Range anchors) {
      const MiningBatch<Metric>& batch = loss.batch_;
      const int64_t length = batch.args.length;
      rows.Measure(anchors);
      for (int64_t anchor = anchors.begin; anchor < anchors.end; ++anchor) ToWeights(anchor);
      pulls.resize(anchors.size() * length);
      const PullBlock<F> block{batch.points.row(anchors.begin),
                               batch.points.row(0),
                               {rows.row(anchors.begin), rows.stride(), 1},
                               anchors.size(),
                               batch.size,
                               length,
                               pulls.data()};
      for (int64_t column = 0; column < length; column += kPullColumns) puller->Run(block, column);
      for (int64_t i = 0; i < anchors.size(); ++i) {
        std::copy_n(pulls.data() + i * length, length, batch.dx(anchors.begin + i));
      }
    }

    HWY_INLINE void ToWeights(int64_t anchor) {
      own.clear();
      F* const row =
          rows.Split(anchor, [&](int64_t sample,
                                 F distance) { own.push_back(sample == anchor ? -1 : distance); })
              .distances;
      const auto over = [](V slope, V distance) HWY_ATTR {
        return hn::IfThenElseZero(hn::Gt(distance, hn::Zero(d)), hn::Div(slope, distance));
      };
      const V nearest = hn::Set(d, loss.nearest_[anchor]),
              repulsion = hn::Set(d, -loss.repulsion_[anchor]);
      for (int64_t i = 0; i < loss.batch_.size; i += L) {
        const V distance = hn::Load(d, row + i);
        const V as_anchor = hn::Mul(repulsion, Exp<F>(hn::Sub(nearest, distance)));
        const V as_negative = Exp<F>(hn::Sub(Load(&loss.nearest_[i]), distance));
        hn::Store(over(hn::NegMulAdd(Load(&loss.repulsion_[i]), as_negative, as_anchor), distance),
                  d, row + i);
      }
      const Range members = loss.classes_.class_of[anchor];
      own.resize(members.size() + L);
      loss.ForEachPositives(anchor, own.data(), [&](int64_t i, const Pairs& pairs) HWY_ATTR {
        Store(over(pairs.slope, Load(&own[i])), &own[i]);
      });
      for (int64_t i = 0; i < members.size(); ++i) {
        row[loss.classes_.members[members.begin + i]] = own[i];
      }
    }

    LiftedLoss& loss;
    AnchorRows<Metric> rows{loss.batch_};
    std::unique_ptr<Puller<F>> puller{new Puller<F>};
    std::vector<F> own = {}, pulls = {};
  };

  MiningBatch<Metric>& batch_;
  const Classes& classes_;
  const double count_;
  // For each sample: its nearest negative, the sum of exp(nearest - d) over all of them, and the
  // loss's derivative by its logsumexp over that sum.
  std::vector<F> nearest_, exp_sums_, repulsion_;
  std::vector<F> member_log_sums_, member_weights_;  // in the order of Classes::members
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_LIFTED_LOSS_INL_H_
