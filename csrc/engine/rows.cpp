#include "rows.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "../ops/all.h"
#include "tensor.h"

namespace corehooks {
namespace {

struct Signature {
  std::string_view op;
  std::vector<int32_t> dtypes;
  std::vector<Access> accesses;
  void (*fill)(Arguments&, AnyScalars&);
  std::vector<const char*> row_scalars;
  bool bitwise;
};

int32_t dtype_of(float) { return aoti_torch_dtype_float32(); }
int32_t dtype_of(BFloat16) { return aoti_torch_dtype_bfloat16(); }
int32_t dtype_of(Half) { return aoti_torch_dtype_float16(); }

template <class Kernel, class... C>
Signature signature_of(List<C...>) {
  using Scalars = typename Kernel::Scalars;
  static_assert(sizeof(Scalars) <= sizeof(AnyScalars) && std::is_trivially_copyable_v<Scalars>);
  std::vector<const char*> row_scalars;
  if constexpr (kRowScalarCount<Kernel> > 0) {
    row_scalars.assign(std::begin(Kernel::kRowScalars), std::end(Kernel::kRowScalars));
  }
  return {Kernel::kName,
          {dtype_of(typename C::Type{})...},
          {C::kAccess...},
          [](Arguments& arguments, AnyScalars& out) {
            new (out.bytes) Scalars(Scalars::from(arguments));
          },
          row_scalars,
          std::is_base_of_v<Bitwise, Kernel>};
}

template <class... Kernel>
const std::vector<Signature>& signatures(List<Kernel...>) {
  static const std::vector<Signature> all{signature_of<Kernel>(typename Kernel::Columns{})...};
  return all;
}

std::vector<int> kernels_of(std::string_view op, size_t columns, int first_written) {
  const auto& all = signatures(Kernels{});
  std::vector<int> found;
  for (size_t kernel = 0; kernel < all.size(); ++kernel) {
    if (all[kernel].op != op || all[kernel].dtypes.size() != columns) continue;
    for (int column = 0; column < static_cast<int>(columns); ++column) {
      const Access access = all[kernel].accesses[column];
      if ((access == Access::kRead || access == Access::kPerRow) != (column < first_written)) {
        throw std::logic_error("corehooks: the op writes other columns than its caller expects");
      }
    }
    found.push_back(static_cast<int>(kernel));
  }
  if (found.empty()) throw std::logic_error("corehooks: no op has that name and those columns");
  return found;
}

bool walks_with(const TensorView& first, const TensorView& other) {
  if (other.dimensions != first.dimensions) return false;
  for (int64_t d = 0; d < first.dimensions; ++d) {
    if (other.shape[d] != first.shape[d]) return false;
    if (first.size && first.shape[d] > 1 && other.strides[d] != first.strides[d]) return false;
  }
  return true;
}

// Makes a row of one dtype look like the words that a Bitwise kernel moves.
void view_as_words(TensorView* views, size_t columns) {
  static const struct {
    int32_t dtype, word, words;
  } all[] = {{aoti_torch_dtype_float16(), dtype_of(BFloat16{}), 1},
             {aoti_torch_dtype_int16(), dtype_of(BFloat16{}), 1},
             {aoti_torch_dtype_int32(), dtype_of(float{}), 1},
             {aoti_torch_dtype_int64(), dtype_of(float{}), 2},
             {aoti_torch_dtype_float64(), dtype_of(float{}), 2}};
  for (const auto& [dtype, word, words] : all) {
    const auto has_it = [dtype = dtype](const TensorView& view) { return view.dtype == dtype; };
    if (!std::all_of(views, views + columns, has_it)) continue;
    for (size_t i = 0; i < columns; ++i) views[i].dtype = word, views[i].size *= words;
  }
}

bool fits(const Signature& signature, const TensorView* views) {
  const TensorView& first = views[0];
  for (size_t column = 0; column < signature.dtypes.size(); ++column) {
    const TensorView& view = views[column];
    if (view.dtype != signature.dtypes[column] || view.negated || view.freed ||
        view.device_type != first.device_type || view.device_index != first.device_index ||
        !(signature.accesses[column] == Access::kPerRow ? view.size == 1
                                                        : walks_with(first, view))) {
      return false;
    }
  }
  return first.dense || !first.size;
}

Batch& batch_for(Reading& reading, int kernel, const TensorView& view, size_t rows,
                 size_t columns) {
  for (Batch& batch : reading.batches) {
    if (batch.kernel == kernel && batch.device_type == view.device_type &&
        batch.device_index == view.device_index) {
      return batch;
    }
  }
  reading.batches.push_back({kernel, view.device_type, view.device_index, {}, {}, {}, {}, {}});
  Batch& batch = reading.batches.back();
  batch.sizes.reserve(rows), batch.indices.reserve(rows);
  batch.cells.reserve(rows * columns), batch.written.reserve(rows * columns);
  return batch;
}

// By radix, as comparing unordered addresses would take longer than reading their tensors did.
void sort_by_address(std::vector<Extent>& extents) {
  if (extents.size() < 64) {
    return std::sort(extents.begin(), extents.end(),
                     [](const Extent& a, const Extent& b) { return a.begin < b.begin; });
  }
  uintptr_t differing = 0;
  for (const Extent& extent : extents) differing |= extent.begin ^ extents[0].begin;
  std::vector<Extent> sorted(extents.size());
  for (size_t shift = 0; shift < 8 * sizeof(uintptr_t) && differing >> shift; shift += 8) {
    while (!(differing >> shift & 1)) ++shift;
    size_t starts[257] = {};
    for (const Extent& extent : extents) ++starts[(extent.begin >> shift & 255) + 1];
    std::partial_sum(starts, starts + 257, starts);
    for (const Extent& extent : extents) sorted[starts[extent.begin >> shift & 255]++] = extent;
    extents.swap(sorted);
  }
}

bool any_collide(std::vector<Extent>& extents) {
  sort_by_address(extents);
  uintptr_t reach = 0, written_reach = 0;
  for (const Extent& extent : extents) {
    if (extent.begin < (extent.written ? reach : written_reach)) return true;
    reach = std::max(reach, extent.end);
    if (extent.written) written_reach = std::max(written_reach, extent.end);
  }
  return false;
}

bool touches_any(const std::vector<Extent>& sorted, const TensorView& view) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(view.data);
  const auto next = std::partition_point(sorted.begin(), sorted.end(),
                                         [&](const Extent& each) { return each.end <= begin; });
  return next != sorted.end() && next->begin < begin + view.extent;
}

bool reread_batch(Batch& batch, const std::vector<Tensors>& columns, Py_ssize_t rows) {
  const Signature& signature = signatures(Kernels{})[batch.kernel];
  const size_t width = columns.size();
  const size_t first_written = width - batch.written.size() / batch.sizes.size();
  if (width != signature.dtypes.size() || !first_written || !batch.all_written) return false;
  auto written = batch.written.begin();
  TensorView views[kMostColumns];
  for (size_t row = 0; row < batch.sizes.size(); ++row) {
    const Py_ssize_t index = batch.indices[row];
    void** cells = &batch.cells[row * width];
    if (index >= rows) return false;
    for (size_t column = 0; column < width; ++column) {
      prefetch_tensors(columns[column], index);
      PyObject* tensor = columns[column][index];
      if (!read_tensor(tensor, views[column])) return false;
      if (column && views[column].data != cells[column]) return false;
      if (column >= first_written) *written++ = tensor;
    }
    if (signature.bitwise) view_as_words(views, width);
    const TensorView& first = views[0];
    if (!fits(signature, views) || first.size != batch.sizes[row] ||
        first.device_type != batch.device_type || first.device_index != batch.device_index) {
      return false;
    }
    if (first.data != cells[0] && touches_any(*batch.all_written, first)) return false;
    cells[0] = first.data;
  }
  return true;
}

}  // namespace

Reading read_rows(std::string_view op, const std::vector<Tensors>& columns, int first_written) {
  const std::vector<int> candidates = kernels_of(op, columns.size(), first_written);
  const auto& all = signatures(Kernels{});
  const Py_ssize_t rows = columns[0].size();
  const bool any_is_bitwise = std::any_of(candidates.begin(), candidates.end(),
                                          [&](int each) { return all[each].bitwise; });
  Reading reading;
  std::vector<Extent> extents;
  extents.reserve(rows * columns.size());
  for (Py_ssize_t index = 0; index < rows; ++index) {
    PyObject* tensors[kMostColumns];
    TensorView views[kMostColumns];
    const size_t row_start = extents.size();
    bool readable = true;
    for (size_t column = 0; column < columns.size(); ++column) {
      prefetch_tensors(columns[column], index);
      TensorView& view = views[column];
      if (!read_tensor(tensors[column] = columns[column][index], view)) {
        readable = false;
      } else if (view.size) {
        reading.may_overlap |= view.freed;
        const uintptr_t begin = reinterpret_cast<uintptr_t>(view.data);
        extents.push_back({begin, begin + view.extent, static_cast<int>(column) >= first_written});
      }
    }
    if (readable && any_is_bitwise) view_as_words(views, columns.size());
    const auto kernel = std::find_if(candidates.begin(), candidates.end(),
                                     [&](int each) { return readable && fits(all[each], views); });
    if (kernel == candidates.end()) {
      reading.fallback_rows.push_back(index);
    } else if (views->size) {
      Batch& batch = batch_for(reading, *kernel, views[0], rows - index, columns.size());
      batch.sizes.push_back(views->size);
      for (size_t column = 0; column < columns.size(); ++column) {
        batch.cells.push_back(views[column].data);
        if (static_cast<int>(column) >= first_written) batch.written.push_back(tensors[column]);
      }
      batch.indices.push_back(index);
      if (first_written == 1 && columns.size() > 1 && views[1].data == views[0].data &&
          views[1].dtype == views[0].dtype) {
        // A tensor that is its own source does no harm.
        extents.erase(extents.begin() + row_start);
      }
    }
  }
  if (first_written < static_cast<int>(columns.size())) reading.may_overlap |= any_collide(extents);
  if (!reading.may_overlap) {
    const auto is_only_read = [](const Extent& extent) { return !extent.written; };
    extents.erase(std::remove_if(extents.begin(), extents.end(), is_only_read), extents.end());
    const auto written = std::make_shared<const std::vector<Extent>>(std::move(extents));
    for (Batch& batch : reading.batches) batch.all_written = written;
  }
  return reading;
}

bool reread_rows(const std::vector<Batch*>& batches, const std::vector<Tensors>& columns) {
  const Py_ssize_t rows = columns[0].size();
  std::vector<bool> is_in_a_batch(rows);
  for (Batch* batch : batches) {
    if (!reread_batch(*batch, columns, rows)) return false;
    for (const Py_ssize_t index : batch->indices) is_in_a_batch[index] = true;
  }
  for (Py_ssize_t index = 0; index < rows; ++index) {
    TensorView view;
    if (!is_in_a_batch[index] && (!read_tensor(columns[0][index], view) || view.size)) {
      return false;
    }
  }
  return true;
}

AnyScalars scalars_for(int kernel, Arguments& arguments) {
  AnyScalars scalars{};
  signatures(Kernels{})[kernel].fill(arguments, scalars);
  return scalars;
}

const std::vector<const char*>& row_scalar_names(int kernel) {
  return signatures(Kernels{})[kernel].row_scalars;
}

}  // namespace corehooks
