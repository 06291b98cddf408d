// Rules keys out before the screen does, from a fraction of the bytes.
//
// Note [The sketches' bound]
//
// Let A hold orthonormal axes, and for a vector x let
//
//   S(x) = (A x, |x - A' A x|):  its projections on them, and the length of the rest.
//
// The two parts of x are orthogonal. So |q - k|^2 is |A q - A k|^2 plus the squared distance of the
// two rests, which by the triangle inequality is at least the squared difference of their lengths.
// Likewise, by Cauchy and Schwarz, the product of the rests is at most that of their lengths. Hence
//
//   |S(q) - S(k)| <= |q - k|   and   S(q) . S(k) >= q . k,
//
// and a key whose S is too far from the query's is itself too far. That holds for any such axes.
// Those that hold most of the keys' length only make it tight.
//
// So Note [The screen's bound] applies, with S(q) and S(k) as the vectors. Their last coordinate is
// often the largest, and so stays a float. That adds rest_q * rest_k to s_q s_k P.
//
// The residual also covers the error in S. With u the unit roundoff, n roundings in a projection
// and r axes, the projections are within (n + 2) u sqrt(r) |x| of the truth, where the 2 is for the
// rounding of the axes. Another 2e-5 |x| is for centring or normalising x, and for the float
// distance that the test stands in for. Call the sum delta |x|. The rest's square is |x|^2 less
// that of the projections, and so is within e = (2 delta + 1e-5) |x|^2 of its own. Its root is then
// within e / max(root, sqrt(e)).
#ifndef NORMOPS_CPU_SEARCH_SKETCHES_H_
#define NORMOPS_CPU_SEARCH_SKETCHES_H_

#include <cstdint>
#include <vector>

#include "cc/core/search_args.h"
#include "cc/cpu/search/nominees.h"
#include "cc/cpu/search/screen.h"

namespace normops::cpu {

// As rows, and not yet in panels.
void SketchKeys(const CodeSpace& space, const Axes& axes, const float* keys, int64_t count,
                uint8_t* rows);

// The sketches of a block of queries.
struct SketchScreen : QueryBounds {
  void Load(const float* queries, int64_t query_count);
  // As Screen::Run. `panels` holds all keys, and the range begins at a whole SIMD vector of them.
  // The signatures are those of the range, up to a whole vector.
  bool Run(const uint8_t* panels, const int32_t* signatures, Range keys, int64_t limit,
           std::vector<Survivor>& survivors) const;
  // Offers whole panels of keys to each query's nominees. Its bounds must have been set.
  void Nominate(const uint8_t* panels, const int32_t* signatures, Range keys,
                Nominees& nominees) const;
  // Beyond this share of the pairs, Screen::Thin on the survivors costs more than the stage saves.
  double MaxSurvivingShare() const;

  Axes axes;
  std::vector<float> rests = {};  // in each query's steps
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SEARCH_SKETCHES_H_
