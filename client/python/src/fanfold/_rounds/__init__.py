"""Rounds: reduction across the workers of a job.

A call goes from `job` to `strict` or `elastic`, which give one `ServerShard` to each server's `stream`.
"""
