// Work splitting, the same on both devices: tensors are cut into chunks, numbered across the
// rows. A CUDA block takes one chunk, a CPU thread a range of them.
#pragma once

#include "prelude.h"

namespace corehooks {

struct Span {
  int64_t row;
  int64_t begin;
  int64_t end;
};

// Size is a multiple of every vector width, so each chunk is aligned as its tensor is.
template <int64_t Size>
struct Chunks {
  static constexpr int64_t in(int64_t elements) { return (elements + Size - 1) / Size; }

  static COREHOOKS_INLINE Span span(int64_t row, int64_t chunk_of_row, int64_t size) {
    const int64_t begin = chunk_of_row * Size;
    return {row, begin, begin + Size < size ? begin + Size : size};
  }

  // first_chunks[row] is the number of chunks in all earlier rows.
  template <class Index>
  static COREHOOKS_INLINE Span locate(const Index* first_chunks, const int64_t* sizes, Index rows,
                                      Index chunk) {
    // The last row that starts at or before the chunk, which passes over empty rows.
    Index row = 0;
    while (rows > 1) {
      const Index half = rows / 2;
      row += first_chunks[row + half] <= chunk ? half : 0;
      rows -= half;
    }
    return span(row, chunk - first_chunks[row], sizes[row]);
  }
};

}  // namespace corehooks
