"""The `sparkcf` logger, progress messages for long loops, and timing of a job's phases."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("sparkcf")

PROGRESS_INTERVAL_SECONDS = 3.0


def iterate_with_progress(label: str, count: int) -> Iterator[int]:
    """Yield `range(count)`, and log the progress and the estimated remaining time under `label` every few seconds."""
    start_time = time.monotonic()
    last_log_time = start_time
    for step in range(count):
        yield step
        now = time.monotonic()
        completed_count = step + 1
        if now - last_log_time > PROGRESS_INTERVAL_SECONDS and completed_count < count:
            remaining_seconds = (now - start_time) / completed_count * (count - completed_count)
            logger.info("%s: %d of %d, about %.0f s left", label, completed_count, count, remaining_seconds)
            last_log_time = now


@contextmanager
def measure_seconds(seconds: dict[str, float], phase: str) -> Iterator[None]:
    """Add the time spent inside the `with` block to `seconds[phase]`, rounded to milliseconds."""
    start_time = time.perf_counter()
    try:
        yield
    finally:
        seconds[phase] = round(seconds.get(phase, 0.0) + time.perf_counter() - start_time, 3)
