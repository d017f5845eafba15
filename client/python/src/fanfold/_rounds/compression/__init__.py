"""Compression of a round's float tensors, in the formats of compression.proto.

A `Codec` does the arithmetic of one format. An `Encoder` and a `PieceQueue` apply it piece by
piece, as a shard's bytes leave and arrive. `Remainders` and `HeldWeights` last from round to round.
"""
