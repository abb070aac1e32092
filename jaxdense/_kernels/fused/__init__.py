"""A chain of blocks on one GPU: one launch for each layer and direction, and one for all updates.

Nothing here runs while a user's function is traced. The ops `Inference` and `TrainStep` expand to
it when they are lowered, once the device is known. Then `plans` chooses the tiles, `layers` and
`update` describe each kernel, and `call` has `compiler` build it from ``ffi/fused``.
"""
