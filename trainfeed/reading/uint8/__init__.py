"""Implements `light_batches`: Qwen-VL pixels stay in uint8 until they reach the device.

Read `tensor` first, then `processors`, which creates those tensors. `shared_memory` saves a copy in loader workers.
"""
