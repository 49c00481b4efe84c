"""How the tests start Ray."""

NODE = {
    "include_dashboard": False,
    "object_store_memory": 200 * 2**20,
    # Stated, so that Ray does not look for accelerators.
    "num_gpus": 0,
    "resources": {"TPU": 0},
}
