// Converting copies between tiles and rows of floats, vectorised along whichever axis is dense.
#include "platform/cpu/tile.h"

#include "platform/cpu/simd.h"

namespace dk::cpu::DK_ISA {
namespace {

// Up to this many rows may be interleaved in memory, as a convolution's taps and states are.
constexpr int64_t kMostInterleaved = 4;

// The compiler turns the fixed strides of these two into shuffles.
template <int kRows>
DK_INLINE void deinterleave(const float* __restrict from, float* __restrict to) {
  for (int lane = 0; lane < kLanes; ++lane) {
    DK_UNROLL for (int row = 0; row < kRows; ++row) {
      to[row * kLanes + lane] = from[lane * kRows + row];
    }
  }
}

template <int kRows>
DK_INLINE void interleave(const float* __restrict from, float* __restrict to) {
  for (int lane = 0; lane < kLanes; ++lane) {
    DK_UNROLL for (int row = 0; row < kRows; ++row) {
      to[lane * kRows + row] = from[row * kLanes + lane];
    }
  }
}

enum class Direction { kLoad, kStore };

template <Direction kDirection, class T>
struct Copy {
  static constexpr bool kLoads = kDirection == Direction::kLoad;
  Tile tile;
  float* floats;
  int64_t stride;

  DK_INLINE T* element(int64_t row, int64_t column) const { return tile.pointer<T>(row, column); }
  DK_INLINE float* staged(int64_t row, int64_t column) const {
    return floats + row * stride + column;
  }

  // The corner from [first_row, first_column] to [end_row, the last column].
  void by_element(int64_t first_row, int64_t end_row, int64_t first_column) const {
    const int64_t columns = tile.columns.size;
    for (int64_t row = first_row; row < end_row; ++row) {
      if (kLoads && columns % kLanes != 0) store(staged(row, columns / kLanes * kLanes), Floats{});
      for (int64_t column = first_column; column < columns; ++column) {
        T& outer = *element(row, column);
        float& inner = *staged(row, column);
        if constexpr (sizeof(T) == sizeof(double)) {
          kLoads ? inner = static_cast<float>(outer) : outer = inner;
        } else if constexpr (kLoads) {
          inner = to_float(outer);
        } else {
          outer = from_float<T>(inner);
        }
      }
    }
  }

  void by_row() const {
    const int64_t whole = tile.columns.size / kLanes * kLanes;
    const int64_t rest = tile.columns.size - whole;
    for (int64_t row = 0; row < tile.rows.size; ++row) {
      T* outer = static_cast<T*>(tile.data) + row * tile.rows.stride;
      float* inner = staged(row, 0);
      if constexpr (kLoads) {
        for (int64_t i = 0; i < whole; i += kLanes) store(inner + i, load(outer + i));
        if (rest > 0) store(inner + whole, load_first(outer + whole, rest));
      } else {
        for (int64_t i = 0; i < whole; i += kLanes) store(outer + i, load(inner + i));
        if (rest > 0) store_first(outer + whole, load(inner + whole), rest);
      }
    }
  }

  template <int kRows>
  void by_interleaving() const {
    const Copy copy = *this;  // Local, so that stores cannot alias it.
    const int64_t whole = tile.columns.size / kLanes * kLanes;
    for (int64_t column = 0; column < whole; column += kLanes) {
      T* outer = copy.element(0, column);
      Floats mixed[kRows];
      Floats rows[kRows];
      if constexpr (kLoads) {
        DK_UNROLL for (int i = 0; i < kRows; ++i) mixed[i] = load(outer + i * kLanes);
        deinterleave<kRows>(reinterpret_cast<float*>(mixed), reinterpret_cast<float*>(rows));
        DK_UNROLL for (int i = 0; i < kRows; ++i) store(copy.staged(i, column), rows[i]);
      } else {
        DK_UNROLL for (int i = 0; i < kRows; ++i) rows[i] = load(copy.staged(i, column));
        interleave<kRows>(reinterpret_cast<float*>(rows), reinterpret_cast<float*>(mixed));
        DK_UNROLL for (int i = 0; i < kRows; ++i) store(outer + i * kLanes, mixed[i]);
      }
    }
    by_element(0, kRows, whole);
  }

  void by_transposing() const {
    const Copy copy = *this;
    const int64_t rows = tile.rows.size / kLanes * kLanes;
    const int64_t columns = tile.columns.size / kLanes * kLanes;
    for (int64_t column = 0; column < columns; column += kLanes) {
      for (int64_t row = 0; row < rows; row += kLanes) {
        Floats block[kLanes];
        DK_UNROLL for (int i = 0; i < kLanes; ++i) {
          block[i] =
              kLoads ? load(copy.element(row, column + i)) : load(copy.staged(row + i, column));
        }
        transpose(block);
        DK_UNROLL for (int i = 0; i < kLanes; ++i) {
          kLoads ? store(copy.staged(row + i, column), block[i])
                 : store(copy.element(row, column + i), block[i]);
        }
      }
    }
    by_element(0, rows, columns);
    by_element(rows, tile.rows.size, 0);
  }

  void by_best_method() const {
    const int64_t rows = tile.rows.size;
    const bool interleaved = tile.columns.stride == rows && rows <= kMostInterleaved;
    if (tile.columns.stride == 1) {
      by_row();
    } else if (tile.rows.stride != 1) {
      by_element(0, rows, 0);
    } else if (!interleaved) {
      by_transposing();
    } else if (rows == 2) {
      by_interleaving<2>();
    } else if (rows == 3) {
      by_interleaving<3>();
    } else {
      by_interleaving<4>();
    }
  }
};

template <Direction kDirection>
void copy(const Tile& tile, float* floats, int64_t stride) {
  if (tile.rows.size == 0) return;
  if (tile.dtype == DK_FLOAT32) {
    Copy<kDirection, float>{tile, floats, stride}.by_best_method();
  } else if (tile.dtype == DK_BFLOAT16) {
    Copy<kDirection, BFloat16>{tile, floats, stride}.by_best_method();
  } else if (tile.dtype == DK_FLOAT16) {
    Copy<kDirection, Float16>{tile, floats, stride}.by_best_method();
  } else {
    Copy<kDirection, double>{tile, floats, stride}.by_element(0, tile.rows.size, 0);
  }
}

}  // namespace

void load_tile(const Tile& from, float* to, int64_t stride) {
  copy<Direction::kLoad>(from, to, stride);
}

void store_tile(const Tile& to, const float* from, int64_t stride) {
  copy<Direction::kStore>(to, const_cast<float*>(from), stride);
}

}  // namespace dk::cpu::DK_ISA
