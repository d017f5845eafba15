"""Calls of the Runtime service.

The `Dispatcher` gives a `Call` to the `CallStream` of one `Endpoint`, as a `CallAttempt`.
"""
