// sort_edges: a counting sort of the edges by row, in which each carries its column.
#include "cpu/kernels.h"
#include "cpu/support/counting_sort.h"

TORCHCSR_TARGET_BEGIN

void sort_edges(const Context& context, const SortEdgesArgs& args) {
  counting_sort(context,
                {args.nnz, args.rows, args.edge_rows, args.offsets, args.sources, args.indices},
                [&](EntryIndex begin, EntryIndex, auto&) { return args.edge_columns + begin; });
}

TORCHCSR_TARGET_END
