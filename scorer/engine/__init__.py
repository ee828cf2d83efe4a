"""Spans in, scores out: the prefix cache, the scheduler and the batches, on any `Decoder`."""
