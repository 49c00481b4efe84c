import multiprocessing
import pickle
import threading

import pytest

from trajkit._util.locks import Lock


def take(lock):
    with lock, lock:
        pass


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_held_lock_stops_other_threads_but_not_a_copy_or_a_forked_child():
    lock, held, done = Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    held.wait()
    try:
        take(pickle.loads(pickle.dumps(lock)))
        child = multiprocessing.get_context("fork").Process(target=take, args=[lock], daemon=True)
        child.start()
        child.join(30)
        assert child.exitcode == 0
        waiting = threading.Thread(target=take, args=[lock])
        waiting.start()
        waiting.join(0.05)
        assert waiting.is_alive()
    finally:
        done.set()
    waiting.join()
