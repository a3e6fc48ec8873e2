// transpose: a counting sort of the entries by column, in which each carries its row.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/support/counting_sort.h"

TORCHCSR_TARGET_BEGIN

void transpose(const Context& context, const TransposeArgs& args) {
  const Csr& csr = args.csr;
  const auto row_of = [&](EntryIndex entry) {
    const EntryIndex* next = std::upper_bound(csr.offsets, csr.offsets + csr.rows, entry);
    return static_cast<RowIndex>(next - csr.offsets - 1);
  };
  counting_sort(context,
                {csr.nnz, csr.columns, csr.indices, args.offsets, args.permutation, args.indices},
                [&](EntryIndex begin, EntryIndex end, SpanBuffer<RowIndex>& rows) {
                  const Span span{row_of(begin), row_of(end - 1) + 1, begin, end};
                  spread_rows(csr, span, rows, [](RowIndex row) { return row; });
                  return rows.data;
                });
}

TORCHCSR_TARGET_END
