"""`fanfold dashboard`, in headless Chromium."""

import collections
import contextlib
import html.parser
import http.client
import json
import re
import socket
import subprocess
import urllib.parse

import numpy as np
import pytest

import fanfold
from harness import tools
from harness.checks import invalid
from harness.rounds import together
from harness.server import BIN_DIR, PATIENCE, environment

MARKUP = (
    "<img src=x onerror=\"document.title='ran'\"></h2><script>document.title='ran'</script>&lt;"
)


class Page(html.parser.HTMLParser):
    """The elements of a rendered page by tag, as dicts of their attributes and their `text`."""

    def __init__(self, source):
        super().__init__()
        self.elements, self._last = collections.defaultdict(list), {"text": ""}
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self._last = dict(attributes, text="")
        self.elements[tag].append(self._last)

    def handle_data(self, text):
        self._last["text"] += text

    def texts(self, tag):
        return [element["text"].strip() for element in self.elements[tag]]


@pytest.fixture
def dashboard():
    """Starts the tool, and gives its address."""
    with contextlib.ExitStack() as running:

        def start(*flags):
            command = [BIN_DIR / "fanfold", "dashboard", "--json", *flags]
            tool = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment())
            running.enter_context(tool)
            running.callback(tool.terminate)
            return json.loads(tool.stdout.readline())["url"]

        yield start


@pytest.fixture
def render(tmp_path):
    def render(url):
        # The browser itself may resolve no name, so nothing leaves this machine.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        flags += ["--disable-background-networking", "--no-sandbox", "--disable-gpu"]
        flags += [f"--user-data-dir={tmp_path / 'profile'}", "--enable-logging=stderr"]
        command = [
            "chromium",
            "--headless",
            *flags,
            "--virtual-time-budget=1000",
            "--dump-dom",
            url,
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
        assert "CONSOLE" not in done.stderr, "the page logged an error"
        return Page(done.stdout)

    return render


def ask(url, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)) as web:
        web.request(method, path, headers=headers)
        response = web.getresponse()
        return response.status, response.read().decode(), response.headers


def test_the_page_shows_who_made_which_round_and_names_stay_text(
    start_server, connect, dashboard, render, tmp_path
):
    (tmp_path / "token").write_text("s3cret namespace=team role=worker")
    server = start_server(f"--token-file={tmp_path / 'token'}")
    client = connect(server.tcp, token="s3cret", namespace="team")
    jobs = [client.join(MARKUP, world_size=5, min_workers=3) for _ in range(5)]
    jobs[0].init(np.zeros(4), fragment=MARKUP)
    for key in range(3):
        step = {"key": key, "update": fanfold.SGD(), "fragment": MARKUP, "clip_norm": 10}
        with invalid("not finite"):
            jobs[3].step(np.full(4, np.nan), **step)
        together(jobs[:3], lambda j, step=step: j.step(np.full(4, [1.0, 2.0, 1e3][j.rank]), **step))
    jobs[4].leave()
    strict = client.join("strict", rank=0, world_size=2)
    strict.barrier(wait=False)

    flags = f"--target={server.tcp}", "--namespace=team", f"--token-file={tmp_path / 'token'}"
    url = dashboard(*flags)
    page = render(url)
    assert page.texts("title")[0] == "Fanfold jobs" and page.texts("h2") == [MARKUP, "strict"]
    assert "img" not in page.elements and len(page.elements["script"]) == 1
    assert page.texts("p")[0].startswith("step 3 · 4 of 5 workers connected")
    assert "barrier 0 has been open" in page.texts("p")[-1]

    outcomes = ["counted", "counted", "clipped", "refused", "late"]
    assert [mark["class"] for mark in page.elements["rect"]][:15] == outcomes * 3
    assert f'step 2 of "{MARKUP}": rank 3 refused' in page.texts("title")
    assert "2000 (500 times the median)" in page.texts("td")
    lines = [path for path in page.elements["path"] if path["d"]]
    assert [path["class"].split()[-1] for path in lines] == ["faint", "faint", "outlier", "series"]
    assert all(path["d"].count("L") == 2 and "NaN" not in path["d"] for path in lines)

    elements = [element for each in page.elements.values() for element in each]
    assert {e.get("src") or e.get("href") for e in elements} == {None, "page.css", "page.js"}
    assert "s3cret" not in ask(url, "/jobs.json")[1]

    server.kill()
    assert server.tcp in render(url).texts("li")[0]


def test_each_fragments_norms_are_a_line_of_their_own(start_server, connect, dashboard, render):
    server = start_server()
    job = connect(server.tcp).join("job", world_size=1, min_workers=1)
    for key in range(3):
        for fragment, norm in {"a": 1.0, "b": 10.0}.items():
            job.init(np.zeros(1), fragment=fragment)
            job.step(np.full(1, norm), key=key, update=fanfold.SGD(), fragment=fragment)
    paths = render(dashboard(f"--target={server.tcp}")).elements["path"]
    heights = [re.findall(r",(\d+)h0", path["d"]) for path in paths if "faint" in path["class"]]
    assert heights == [["170"] * 3, ["8"] * 3]


def test_it_is_read_only_and_only_for_this_machine(server, dashboard):
    url = dashboard(f"--target={server.tcp}")
    port = urllib.parse.urlsplit(url).port
    status, _, headers = ask(url, "/", Host="localhost:8000")
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    assert ask(url, "/jobs.json", Host=f"rebound.example:{port}")[0] == 403
    assert ask(url, "/jobs.json", "POST")[0] == 405
    assert ask(url, "/../../etc/passwd")[0] == 404
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))

    taken = tools.run("fanfold", "dashboard", f"--target={server.tcp}", f"--port={port}")
    assert taken.returncode == 1 and "--port" in taken.stderr


def test_a_token_that_is_refused_stops_it(start_server, tmp_path):
    (tmp_path / "token").write_text("s3cret")
    server = start_server(f"--token-file={tmp_path / 'token'}")
    done = tools.run("fanfold", "dashboard", f"--target={server.tcp}")
    assert done.returncode == 1 and "UNAUTHENTICATED" in done.stderr
