// A warpgroup's weights times the values of 16 * STEPS keys. Its scores have the layout of a warp tile's.
namespace kiln {

template <int STEPS, class Multiply>
KILN_INLINE void blend_as_warpgroup(Multiply multiply, float *results, const float *weights, int values) {
  Word left[STEPS][4];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; i++) {
    left[i / 4][i % 4] = Multiply::Operands::pair(weights[2 * i], weights[2 * i + 1]);
    pin_register(left[i / 4][i % 4]);
  }
  pin<Multiply::COLUMNS / 2>(results);
  open_multiplies();
  start_transposed(multiply, results, left, values);
  commit_multiplies();
  await_multiplies<0>();
  pin<Multiply::COLUMNS / 2>(results);
}

}  // namespace kiln
