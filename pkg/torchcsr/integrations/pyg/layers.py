"""GCNConv, SAGEConv, GATConv and TransformerConv. Pickled layers look for them in this module."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import EdgeIndex, utils
from torch_geometric import nn as stock

from torchcsr.integrations.pyg import stock_code
from torchcsr.integrations.pyg.features import Attended, Features, dense, pair
from torchcsr.integrations.pyg.graph import (
    Edges,
    Graph,
    NodeCounts,
    check_per_edge,
    edge_list,
    edges_of,
    graph_of,
    incidence_of,
)
from torchcsr.integrations.pyg.heads import (
    check_attributes,
    join_heads,
    per_head,
    project_edges,
    split_heads,
)
from torchcsr.integrations.pyg.loops import check_stock_loops, with_loops
from torchcsr.integrations.pyg.routing import FusedLayer
from torchcsr.pattern import Pattern, ops
from torchcsr.pattern.attention import attention
from torchcsr.tensor.sparse_tensor import SparseCSRTensor


class GCNConv(FusedLayer, stock.GCNConv):
    """PyG's GCNConv. The values of a sparse `edge_index` are the default `edge_weight`.

    Example:
        >>> GCNConv(3, 4)
        GCNConv(3, 4)
    """

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    _cached_edge_index: tuple[Tensor, Tensor] | None

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        """The nodes' new features, `[..., nodes, out_channels]`.

        Args:
            x: `[..., nodes, in_channels]`.
            edge_index: `[2, edges]`, or a Pattern or SparseCSRTensor that is targets x sources.
            edge_weight: `[edges]`.

        Raises:
            ValueError: A shape does not fit the graph.
            IndexError: An edge names a node that is not there.

        Example:
            >>> GCNConv(3, 4)(torch.ones(2, 3), torch.tensor([[0], [1]])).shape
            torch.Size([2, 4])
        """
        edges = edges_of(edge_index)
        if edge_weight is None and isinstance(edge_index, SparseCSRTensor):
            edge_weight = edge_index.values()
        if not isinstance(x, Tensor):
            return super().forward(x, edge_list(edges), edge_weight)  # PyG raises its own error.
        cache = self._cached_edge_index if self.normalize else None
        if not (self._can_fuse(x, edges) and (cache is None or cache[0].layout == torch.strided)):
            return super().forward(x, self._for_stock(x, x, edges)[0], edge_weight)

        if cache is None:
            graph, weights = self._adjacency(x, edges, edge_weight, self.normalize)
            if self.cached and self.normalize:  # Fills PyG's cache, which its path may read later.
                listed = graph.to_edges(edge_list(graph.pattern).T).T
                self._cached_edge_index = listed, graph.to_edges(weights)
        else:
            graph, weights = self._adjacency(x, *cache, normalize=False)
        messages = self.lin(x)
        out = ops.spmm(graph.pattern, weights.to(messages.dtype), messages, self._reduction())
        return out if self.bias is None else out + self.bias

    def _adjacency(
        self, x: Tensor, edges: Edges, weights: Tensor | None, normalize: bool
    ) -> tuple[Graph, Tensor]:
        """The graph, and its weights in the order of the entries."""
        self_loops = normalize and self.add_self_loops
        graph = graph_of(edges, self._shape(x, x, edges), self_loops)
        if weights is None:  # PyG then gives the loops 1 too, even if `improved`.
            weights = torch.ones(graph.pattern.nnz, dtype=x.dtype, device=x.device)
        else:
            weights = weights.squeeze(1) if getattr(weights, "ndim", 0) == 2 else weights
            check_per_edge("edge_weight", weights, edges, ranks=(1,))
            weights = weights.to(torch.promote_types(weights.dtype, x.dtype))
            if self_loops:
                _, weights = utils.add_remaining_self_loops(
                    edge_list(edges), weights, 2.0 if self.improved else 1.0, x.shape[-2]
                )
            weights = graph.to_entries(weights)
        return graph, _normalized(graph.pattern, weights) if normalize else weights


class SAGEConv(FusedLayer, stock.SAGEConv):
    """PyG's SAGEConv, with no tensor of edges x channels.

    Example:
        >>> SAGEConv(3, 4)
        SAGEConv(3, 4, aggr=mean)
    """

    # propagate_type: (x: OptPairTensor)

    def forward(self, x: Features, edge_index: Edges, size: NodeCounts | None = None) -> Tensor:
        """The targets' new features, `[..., targets, out_channels]`.

        Args:
            x: `[..., nodes, in_channels]`, or a pair for the sources and the targets.
            edge_index: `[2, edges]`, or a Pattern or SparseCSRTensor that is targets x sources.
            size: The numbers of sources and of targets.

        Raises:
            ValueError: A shape does not fit the graph.
            IndexError: An edge names a node that is not there.

        Example:
            >>> SAGEConv(3, 4)(torch.ones(2, 3), torch.tensor([[0], [1]])).shape
            torch.Size([2, 4])
        """
        sources, targets = pair(x)
        edges = edges_of(edge_index)
        projects = self.project and hasattr(self, "lin")
        # Unless projected, the features are the messages, and `lin_l` takes their dense reduction.
        messages = sources if projects or utils.is_sparse(edges) else dense(sources)
        if not self._can_fuse(sources, edges):
            edges, size = self._for_stock(sources, targets, edges, size)
            return super().forward(x if messages is sources else (messages, targets), edges, size)

        pattern = graph_of(edges, self._shape(sources, targets, edges, size)).pattern
        if projects:
            messages = self.lin(sources).relu()
        ones = torch.ones(pattern.nnz, dtype=messages.dtype, device=messages.device)
        if self._can_narrow_first(messages, targets):
            out = ops.spmm(pattern, ones, F.linear(messages, self.lin_l.weight), self._reduction())
            out = out if self.lin_l.bias is None else out + self.lin_l.bias
        else:
            out = self.lin_l(ops.spmm(pattern, ones, messages, self._reduction()))
        if self.root_weight and targets is not None:
            out = out + self.lin_r(targets)
        return F.normalize(out, dim=-1) if self.normalize else out

    def _can_narrow_first(self, x: Tensor, targets: Tensor | None) -> bool:
        """Whether `lin_l` may go before the reduction, which then gathers narrower rows."""
        return (
            self.out_channels < x.shape[-1]
            and self._reduction() in ("sum", "mean")
            # Without these two, a NaN in a node that sends nothing would newly reach the gradients.
            and x is targets
            and self.root_weight
            # In 16 bits, rounding in another order would show.
            and x.dtype in (torch.float32, torch.float64)
            and not torch.is_autocast_enabled(x.device.type)
            and stock_code.is_linear(self.lin_l)
        )


class GATConv(FusedLayer, stock.GATConv):
    """PyG's GATConv, with no tensor of edges x heads x channels.

    Example:
        >>> GATConv(3, 4, heads=2)
        GATConv(3, 4, heads=2)
    """

    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        size: NodeCounts | None = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        """The targets' new features, `[targets, heads * out_channels]` if `concat`.

        Args:
            x: `[nodes, in_channels]`, or a pair for the sources and the targets.
            edge_index: `[2, edges]`, or a Pattern or SparseCSRTensor that is targets x sources.
            edge_attr: `[edges, edge_dim]`.
            size: The numbers of sources and of targets.
            return_attention_weights: If True, the edges and their `[edges, heads]` weights come
                too.

        Raises:
            ValueError: A shape does not fit the graph.
            IndexError: An edge names a node that is not there.

        Example:
            >>> GATConv(3, 4)(torch.ones(2, 3), torch.tensor([[0], [1]])).shape
            torch.Size([2, 4])
        """
        sources, targets = pair(x)
        edges = edges_of(edge_index)
        edge_attr = dense(edge_attr)
        if not (self._can_fuse(sources, edges) and self._reduction() == "sum"):
            edges, size = self._for_stock(sources, targets, edges, size)
            if edge_attr is not None:
                check_stock_loops(self, sources, targets, edges, size)
            return super().forward(x, edges, edge_attr, size, return_attention_weights)

        shape = self._shape(sources, targets, edges, size)
        if self.add_self_loops and isinstance(edges, EdgeIndex) and not size and targets is None:
            shape = max(shape), shape[1]  # PyG then gives each source a loop, and so a target.
        graph = graph_of(edges, shape, self.add_self_loops)
        # Submodules are called in PyG's order, and as often, since they may draw random numbers.
        residual = None if self.res is None or targets is None else self.res(targets)
        messages, as_source, as_target = self._project(x, shape[0])
        scores = ops.sddmm_add(graph.pattern, as_target, as_source)
        if edge_attr is not None and self.lin_edge is not None:
            check_attributes(self, edge_attr, edges, ranks=(1, 2))
            scores = scores + self._edge_scores(graph, with_loops(self, edges, edge_attr, shape)[1])
        weights = ops.softmax(graph.pattern, F.leaky_relu(scores, self.negative_slope))
        weights = F.dropout(weights, self.dropout, self.training)

        out = join_heads(ops.spmm(graph.pattern, weights, messages), self.concat)
        if residual is not None:
            out = out + residual
        if self.bias is not None:
            out = out + self.bias
        if return_attention_weights:
            return out, (with_loops(self, edges, None, shape)[0], graph.to_edges(weights.T))
        return out

    def _project(self, x: Features, target_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The sources' messages, and the sources' and the targets' terms of the scores."""
        sources, targets = pair(x)
        is_shared = self.lin is not None
        messages = split_heads((self.lin if is_shared else self.lin_src)(sources), self)
        if is_shared and isinstance(x, Tensor):
            vectors = [per_head(each, self) for each in (self.att_src, self.att_dst)]
            both = torch.cat(vectors, 1) @ messages.mT
            return messages, both[:, 0], both[:, 1]
        if targets is None:
            as_source = self._along(self.att_src, messages)
            return messages, as_source, as_source.new_zeros(target_count)
        projected = split_heads((self.lin if is_shared else self.lin_dst)(targets), self)
        return messages, self._along(self.att_src, messages), self._along(self.att_dst, projected)

    def _edge_scores(self, graph: Graph, edge_attr: Tensor) -> Tensor:
        """The attributes' term of the scores, `[heads, entries]`."""
        edge_attr = edge_attr.unsqueeze(1) if edge_attr.ndim == 1 else edge_attr
        features, matrix = project_edges(self, graph, edge_attr)
        if matrix is None:
            return self._along(self.att_edge, features)
        return self._along(self.att_edge, matrix) @ features.T

    def _along(self, vectors: Tensor, x: Tensor) -> Tensor:
        """The products `[heads, rows]` of each head's vector with its rows of x."""
        return (per_head(vectors, self) @ x.mT).squeeze(1)


class TransformerConv(FusedLayer, stock.TransformerConv):
    """PyG's TransformerConv, with no tensor of edges x heads x channels.

    Example:
        >>> TransformerConv(3, 4, heads=2)
        TransformerConv(3, 4, heads=2)
    """

    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        """The targets' new features, `[targets, heads * out_channels]` if `concat`.

        Args:
            x: `[nodes, in_channels]`, or a pair for the sources and the targets.
            edge_index: `[2, edges]`, or a Pattern or SparseCSRTensor that is targets x sources.
            edge_attr: `[edges, edge_dim]`.
            return_attention_weights: Unless None, the edges and their `[edges, heads]` weights come
                too.

        Raises:
            ValueError: A shape does not fit the graph.
            IndexError: An edge names a node that is not there.

        Example:
            >>> TransformerConv(3, 4)(torch.ones(2, 3), torch.tensor([[0], [1]])).shape
            torch.Size([2, 4])
        """
        sources, targets = pair(x)
        edges = edges_of(edge_index)
        if targets is None:
            raise ValueError("x[1] is None, but the queries need the targets' features")
        if self.lin_edge is not None and edge_attr is None:
            raise ValueError(f"edge_attr is None, but the layer has edge_dim={self.edge_dim}")
        edge_attr = dense(edge_attr)
        adds_raw_attr = self.lin_edge is None and edge_attr is not None
        if adds_raw_attr or not (self._can_fuse(sources, edges) and self._reduction() == "sum"):
            edges, _ = self._for_stock(sources, targets, edges)
            return super().forward(x, edges, edge_attr, return_attention_weights)

        graph = graph_of(edges, self._shape(sources, targets, edges))
        if edge_attr is not None:
            check_attributes(self, edge_attr, edges, ranks=(2,))
        q = split_heads(self.lin_query(targets), self)
        k = split_heads(self.lin_key(sources), self)
        v = split_heads(self.lin_value(sources), self)
        if edge_attr is None and return_attention_weights is None:
            out = attention(q, k, v, graph.pattern, dropout_p=self.dropout if self.training else 0)
            return self._add_root(out, targets)
        out, weights = self._attend_in_steps(q, k, v, graph, edge_attr)
        out = self._add_root(out, targets)
        if return_attention_weights is None:  # PyG returns the weights for False too.
            return out
        return out, (edge_list(edges), graph.to_edges(weights.T))

    def _attend_in_steps(
        self, q: Tensor, k: Tensor, v: Tensor, graph: Graph, edge_attr: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Unfused attention: its output, and its weights from before dropout.

        An edge's projected attributes are added to its key and its value. Where the projection is a
        matrix, it is applied to each node's query and weighted sum instead of to each edge.
        """
        scores = ops.sddmm(graph.pattern, q, k)
        if edge_attr is not None:
            incidence = incidence_of(graph.pattern)
            features, matrix = project_edges(self, graph, edge_attr)
            scores = scores + ops.sddmm(incidence, q if matrix is None else q @ matrix.mT, features)
        weights = ops.softmax(graph.pattern, scores * self.out_channels**-0.5)
        kept = F.dropout(weights, self.dropout, self.training)
        out = ops.spmm(graph.pattern, kept, v)
        if edge_attr is not None:
            sums = ops.spmm(incidence, kept, features)
            out = out + sums if matrix is None else out.baddbmm(sums, matrix)
        return out, weights

    def _add_root(self, heads: Tensor, targets: Tensor) -> Tensor:
        out = join_heads(heads, self.concat)
        if not self.root_weight:
            return out
        root = self.lin_skip(targets)
        if self.lin_beta is None:
            return out + root
        beta = self.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
        return out + beta * (root - out)


def _normalized(pattern: Pattern, weights: Tensor) -> Tensor:
    """Each weight over the root of its two nodes' degrees, or 0 where one of these is 0."""
    wide = weights.to(torch.promote_types(weights.dtype, torch.float32))
    degrees = ops.reduce(pattern, wide, "sum")
    scale = degrees.masked_fill(degrees == 0, torch.inf).rsqrt().unsqueeze(1)
    return (wide * ops.sddmm(pattern, scale, scale)).to(weights.dtype)
