"""A worker's members of one job: one for the first server, and one for each with a fragment."""

import re
import threading
from typing import Any

from fanfold._calls.dispatcher import Dispatcher
from fanfold._protocol import pb
from fanfold._rounds.job_member import JobMember, JobNews
from fanfold._transport.service_thread import check_may_wait


def server_of(fragment: str, servers: int) -> int:
    """Contribution.fragment in rounds.proto gives the rule."""
    stem = re.sub(r"[0-9]*\Z", "", fragment)
    return (sum(stem.encode()) + int(fragment[len(stem) :] or 0)) % servers


class FragmentMembers:
    """Any thread may use it. A server is joined at the first call for one of its fragments."""

    def __init__(self, client: object, dispatcher: Dispatcher, join: Any, timeout: float) -> None:
        self.news = JobNews()
        self.server_count = len(dispatcher.endpoints)
        self.first = JobMember(client, dispatcher, join, timeout, self.news)
        self._client, self._dispatcher = client, dispatcher
        self._join, self._timeout = join, timeout
        self._lock = threading.Lock()  # Held while joining.
        self._by_server = {0: self.first}  # Replaced, never changed.

    def all(self) -> list[JobMember]:
        return list(self._by_server.values())

    def epochs(self) -> list[int]:
        return [member.epoch for member in self.all()]

    def on_server(self, server: int) -> JobMember:
        """Raises if that server has to be joined, and cannot be."""
        if member := self._by_server.get(server):
            return member
        check_may_wait("call init or latest for this fragment first")
        with self._lock:
            if server not in self._by_server:
                if self.first.is_ending():
                    return self.first  # It fails the call, and says why.
                join = pb.JoinRequest(any_rank=not self._join.HasField("rank"))
                join.MergeFrom(self._join)
                join.rank = self.first.rank
                member = JobMember(
                    self._client, self._dispatcher, join, self._timeout, self.news, server
                )
                self._by_server = self._by_server | {server: member}
            return self._by_server[server]

    def request_leave(self) -> None:
        for member in self.all():
            member.request_leave()
