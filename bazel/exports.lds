/* TensorFlow finds the ops through static initialisers, so only cc/kernels/exports.cc needs symbols. */
{
  global: tf_normops_*;
  local: *;
};
