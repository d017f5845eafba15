"""Rounds: reduction across the workers of a job.

A `JobMember` does a worker's I/O, and its `MemberState` decides what each event means. Each `Round`
is cut into one `ServerShard` for each server, which that server's `JobStream` carries.
"""
