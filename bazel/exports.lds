/* TensorFlow finds the ops through static initialisers. Python calls the tf_normops_ functions, and
   the thin library calls Run in the back ends. Nothing else may meet TensorFlow's own symbols. */
{
  global:
    tf_normops_*;
    _ZN7normops3cpu3RunI*;
    _ZN7normops4cuda3RunI*;
  local: *;
};
