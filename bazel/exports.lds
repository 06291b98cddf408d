/* TensorFlow finds the ops through static initialisers, so only build_info() needs symbols. */
{
  global: tf_normops_*;
  local: *;
};
