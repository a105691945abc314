"""Sorting, top-k and non-maximum suppression, all on a binary heap."""

from tvm import tirx

from tilery.dsl.filters.detection import Suppression
from tilery.dsl.filters.sorting import Order, sort_key
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Buffer, Variable
from tilery.schedules.cpu.kernel import Kernel

Entry = tuple[Expr, Expr]
"""A key, and the position that it came from, which breaks ties."""

COMPARISON_WORK = 20
"""The operations that one value costs on the heap, roughly."""


class _Heap:
    """Entries in `memory` from `start` on. The root is the greatest or, with `least_first`, the least."""

    def __init__(self, memory: Buffer, start: Expr, least_first: bool) -> None:
        self._memory, self._start, self._least_first = memory, loops.bind(start), least_first

    def __getitem__(self, at: Expr) -> Entry:
        key, position = (loops.bind(loops.load(self._memory, self._start + 2 * at + n)) for n in range(2))
        return key, position

    def __setitem__(self, at: Expr, entry: Entry) -> None:
        for number, value in enumerate(entry):
            loops.store(self._memory, self._start + 2 * at + number, value)

    def is_above(self, a: Entry, b: Entry) -> Expr:
        a, b = (a, b) if self._least_first else (b, a)
        return tirx.any(a[0] < b[0], tirx.all(tirx.EQ(a[0], b[0]), a[1] < b[1]))

    def sink(self, entry: Entry, at: Expr, length: Expr) -> None:
        """Put `entry` in the place of the one at `at`, or as far below that as it belongs."""
        hole, end = Variable(at), Variable(length)
        with loops.as_long_as(2 * hole.now + 1 < end.now):
            left = loops.bind(2 * hole.get() + 1)
            right = loops.bind(tirx.min(left + 1, length - 1))
            child = loops.bind(tensors.select(self.is_above(self[right], self[left]), right, left))
            below = self[child]

            def descend() -> None:
                self[hole.get()] = below
                hole.set(child)

            loops.branch(self.is_above(below, entry), descend, lambda: end.set(tensors.size(0)))
        self[hole.get()] = entry

    def build(self, length: Expr) -> None:
        parents = loops.bind(tirx.truncdiv(length, tensors.size(2)))
        with loops.sequential(parents, "parent") as k:
            self.sink(self[parents - 1 - k], parents - 1 - k, length)

    def pop(self, length: Expr) -> Entry:
        root = self[tensors.size(0)]
        self.sink(self[length - 1], tensors.size(0), length - 1)
        return root


def order(op: Order, kernel: Kernel) -> None:
    """The heap holds the best so far with the worst on top, so most values take one comparison."""
    (x,), axis = kernel.source_operands(), op.axis
    shape, kept = x.storage.shape, kernel.output.storage.shape[axis]
    rows, count = (*shape[:axis], *shape[axis + 1 :]), tensors.size(kept)
    memory = kernel.shared(2 * dims.volume(rows) * kept, "heap", "int64")
    with kernel.parallel_loop(rows, COMPARISON_WORK * dims.volume(shape)) as row, loops.only_if(count > 0):
        heap = _Heap(memory, 2 * count * tensors.ravel(row, rows), least_first=False)

        def entry(k: Expr) -> Entry:
            return loops.bind(sort_key(loops.bind(x.load((*row[:axis], k, *row[axis:]))), op.descending)), k

        with loops.sequential(count, "k") as k:
            heap[k] = entry(k)
        heap.build(count)
        with loops.sequential(shape[axis] - kept, "k") as k:
            new = entry(count + k)
            with loops.only_if(new[0] < heap[tensors.size(0)][0]):
                heap.sink(new, tensors.size(0), count)
        with loops.sequential(count, "k") as k:
            kernel.output.store((*row[:axis], count - 1 - k, *row[axis:]), heap.pop(count - k)[1])


def suppression(op: Suppression, kernel: Kernel) -> None:
    """Only candidates above the threshold enter the heap, and only as many as are needed leave it."""
    boxes, scores, most_overlap, least_score = kernel.source_operands()
    *rows, length = scores.storage.shape
    room, tasks = kernel.output.storage.shape[-1], dims.volume(tuple(rows))
    memory = kernel.shared(2 * tasks * length, "heap", "int64")
    corners = kernel.shared(4 * tasks * room, "kept")
    with kernel.parallel_loop(rows, COMPARISON_WORK * tasks * length) as row:
        task = tensors.ravel(row, rows)
        heap, waiting = _Heap(memory, 2 * tensors.size(length) * task, True), Variable(tensors.size(0))
        with loops.sequential(length, "k") as k:
            score = loops.bind(scores.load((*row, k)))
            with loops.only_if(score > least_score.load(())):
                heap[waiting.get()] = sort_key(score, descending=True), k
                waiting.set(waiting.now + 1)
        heap.build(waiting.get())
        with loops.sequential(room, "k") as k:
            kernel.output.store((*row, k), tensors.size(-1))
        kept = _Kept(corners, 4 * tensors.size(room) * task, room, kernel.machine.lanes)
        with loops.as_long_as(tirx.all(waiting.now > 0, kept.count.now < tensors.size(room))):
            position = heap.pop(waiting.get())[1]
            waiting.set(waiting.now - 1)
            box = [*map(loops.bind, op.corners([boxes.load((row[0], position, n)) for n in range(4)]))]
            with loops.only_if(tirx.Not(kept.overlaps(box, loops.bind(most_overlap.load(()))))):
                kernel.output.store((*row, kept.count.get()), position)
                kept.add(box)


class _Kept:
    """The boxes that have been chosen, with each coordinate in a row of its own."""

    def __init__(self, memory: Buffer, start: Expr, room: Size, lanes: int) -> None:
        self._memory, self._block, self.count = memory, 4 * lanes, Variable(tensors.size(0))
        self._rows = [loops.bind(start + n * tensors.size(room)) for n in range(4)]

    def add(self, box: list[Expr]) -> None:
        for row, value in zip(self._rows, box, strict=True):
            loops.store(self._memory, row + self.count.now, value)
        self.count.set(self.count.now + 1)

    def overlaps(self, a: list[Expr], most: Expr) -> Expr:
        """A block at a time, which LLVM vectorizes."""
        first, hits = Variable(tensors.size(0)), Variable(tensors.constant(0, "int32"))
        area = loops.bind((a[2] - a[0]) * (a[3] - a[1]))
        with loops.as_long_as(tirx.all(first.now < self.count.now, hits.now < 1)):
            start = first.get()
            with loops.sequential(loops.bind(tirx.min(self.count.now - start, self._block)), "k") as k:
                b = [loops.bind(loops.load(self._memory, row + start + k)) for row in self._rows]
                sides = (tirx.Min(a[n + 2], b[n + 2]) - tirx.Max(a[n], b[n]) for n in range(2))
                common = loops.bind(tensors.at_least(next(sides), 0) * tensors.at_least(next(sides), 0))
                share = tensors.ratio(common, area + (b[2] - b[0]) * (b[3] - b[1]) - common)
                hits.set(hits.now + tensors.converted(tirx.all(common > 0, share > most), "int32"))
            first.set(start + self._block)
        return hits.now > 0
