"""Sends a layer's hidden states and gradients to their experts' hosts, one call to each host."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from edgefl.job import Job
from edgefl.methods.pooled_experts.asking import Exchange, ask
from edgefl.methods.pooled_experts.host import wire_bits
from edgefl.methods.pooled_experts.records import (
    Apply,
    Backward,
    Begin,
    ExpertPlacement,
    Forward,
    Question,
)
from edgefl.wire.tensors import Matrix, encode_matrix

# The rows that go to each host.
Routes = dict[str, NDArray[np.intp]]


class RemoteExperts:
    """The pool's experts as one device calls them, after `begin`. Its methods raise Unanswered."""

    def __init__(self, job: Job, name: str, placement: ExpertPlacement, exchange: Exchange) -> None:
        self.hosts: set[str] = set()
        self._job, self._name, self._placement, self._exchange = job, name, placement, exchange
        self._tickets = itertools.count()
        self._routes: dict[int, Routes] = {}

    def begin(self, round_number: int, hosts: set[str]) -> None:
        self.hosts, self._routes = hosts, {}
        ask(self._exchange, dict.fromkeys(sorted(hosts), Begin(round_number)))

    def apply(self) -> None:
        self._routes = {}
        ask(self._exchange, dict.fromkeys(sorted(self.hosts), Apply()))

    def reachable(self, layer: int) -> list[bool]:
        return [host in self.hosts for host in self._placement[layer]]

    def forward(self, layer: int, counts: list[int], rows: Matrix) -> tuple[int, Matrix]:
        by_host: dict[str, dict[int, int]] = {}
        for number, count in enumerate(counts):
            if count:
                by_host.setdefault(self._placement[layer][number], {})[number] = count
        ticket, experts = next(self._tickets), np.repeat(np.arange(len(counts)), counts)
        self._routes[ticket] = routes = {
            host: np.flatnonzero(np.isin(experts, [*own])) for host, own in by_host.items()
        }
        return ticket, self._scatter(
            routes, rows, lambda host, matrix: Forward(ticket, layer, by_host[host], matrix)
        )

    def backward(self, ticket: int, gradient: Matrix) -> Matrix:
        routes = self._routes.pop(ticket)
        return self._scatter(routes, gradient, lambda _, matrix: Backward(ticket, matrix))

    def _scatter(
        self, routes: Routes, rows: Matrix, question: Callable[[str, bytes], Question]
    ) -> Matrix:
        questions: Mapping[str, Question] = {
            host: question(host, encode_matrix(rows[own], wire_bits(self._job, self._name, host)))
            for host, own in routes.items()
        }
        shapes = {host: [(len(own), rows.shape[1])] for host, own in routes.items()}
        gathered = np.empty(rows.shape, np.float32)
        for host, (matrix,) in ask(self._exchange, questions, shapes).items():
            gathered[routes[host]] = matrix
        return gathered
