"""Computing results ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future


def prefetch_results[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Iterator[Result]:
    """Map a function over items in order, with bounded memory. `Executor.map` would submit all items at once.

    Args:
        executor: runs the calls.
        function: receives one item.
        items: consumed lazily, on the caller's thread.
        depth: the number of further calls that are pending while the caller uses a result.

    Yields:
        The result for each item.
    """
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(executor.submit(function, item))
        if len(pending) > depth:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
