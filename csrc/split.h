// Work splitting, the same on both devices: tensors are cut into chunks, numbered across the
// table. A CUDA block takes one chunk, a CPU thread a range of them.
#pragma once

#include "job.h"

namespace corehooks {

// A multiple of every vector width, so each chunk is aligned as its tensor is.
constexpr int64_t kChunk = 8192;

constexpr int64_t chunks_in(int64_t size) { return (size + kChunk - 1) / kChunk; }

struct Span {
  int64_t row;
  int64_t begin;
  int64_t end;
};

// first_chunks[row] is the number of chunks in all earlier rows.
template <class Index>
COREHOOKS_INLINE Span locate(const Index* first_chunks, const int64_t* sizes, Index rows,
                             Index chunk) {
  // The last row that starts at or before the chunk, which passes over empty rows.
  Index row = 0;
  while (rows > 1) {
    const Index half = rows / 2;
    row += first_chunks[row + half] <= chunk ? half : 0;
    rows -= half;
  }
  const int64_t begin = static_cast<int64_t>(chunk - first_chunks[row]) * kChunk;
  const int64_t end = begin + kChunk < sizes[row] ? begin + kChunk : sizes[row];
  return {row, begin, end};
}

}  // namespace corehooks
