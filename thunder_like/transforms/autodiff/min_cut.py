"""The cheapest set of vertices that separates a graph's sources from its sinks."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)
_SOURCE, _SINK = 0, 1


def minimum_cut(
    costs: Mapping[Vertex, float],
    edges: Iterable[tuple[Vertex, Vertex]],
    sources: Iterable[Vertex],
    sinks: Iterable[Vertex],
) -> list[Vertex]:
    """Of the cheapest cuts, return the one nearest the sinks. A finite one must exist."""
    entry = {vertex: 2 + 2 * index for index, vertex in enumerate(costs)}
    network = _Network(2 + 2 * len(costs))
    for vertex, cost in costs.items():
        network.connect(entry[vertex], entry[vertex] + 1, cost)
    for start, end in edges:
        network.connect(entry[start] + 1, entry[end], math.inf)
    for vertex in sources:
        network.connect(_SOURCE, entry[vertex], math.inf)
    for vertex in sinks:
        network.connect(entry[vertex] + 1, _SINK, math.inf)
    while (distances := network.distances_to_sink())[_SOURCE] >= 0:
        network.saturate_shortest_paths(distances)
    return [vertex for vertex, at in entry.items() if distances[at] < 0 <= distances[at + 1]]


class _Network:
    """Dinic's algorithm. Arc `a ^ 1` is the reverse of arc `a`."""

    def __init__(self, size: int) -> None:
        self.arcs: list[list[int]] = [[] for _ in range(size)]
        self.ends: list[int] = []
        self.room: list[float] = []

    def connect(self, start: int, end: int, capacity: float) -> None:
        self.arcs[start].append(len(self.ends))
        self.arcs[end].append(len(self.ends) + 1)
        self.ends += end, start
        self.room += capacity, 0

    def distances_to_sink(self) -> list[int]:
        distances = [-1] * len(self.arcs)
        distances[_SINK] = 0
        queue = [_SINK]
        for vertex in queue:
            for arc in self.arcs[vertex]:
                if self.room[arc ^ 1] and distances[self.ends[arc]] < 0:
                    distances[self.ends[arc]] = distances[vertex] + 1
                    queue.append(self.ends[arc])
        return distances

    def saturate_shortest_paths(self, distances: list[int]) -> None:
        untried = [list(arcs) for arcs in self.arcs]
        path: list[int] = []
        while True:
            vertex = self.ends[path[-1]] if path else _SOURCE
            if vertex == _SINK:
                flow = min(self.room[arc] for arc in path)
                if flow == math.inf:
                    raise ValueError("no finite cut separates the sources from the sinks")
                for arc in path:
                    self.room[arc] -= flow
                    self.room[arc ^ 1] += flow
                path.clear()
            elif untried[vertex]:
                arc = untried[vertex][-1]
                if self.room[arc] and distances[self.ends[arc]] == distances[vertex] - 1 >= 0:
                    path.append(arc)
                else:
                    untried[vertex].pop()
            elif path:
                untried[self.ends[path.pop() ^ 1]].pop()
            else:
                return
