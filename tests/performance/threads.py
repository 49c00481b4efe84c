"""Running functions at once, with threads switched as often as Python will."""

import sys
from concurrent.futures import ThreadPoolExecutor


def in_threads(*functions):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return [future.result() for future in list(map(pool.submit, functions))]
    finally:
        sys.setswitchinterval(interval)
