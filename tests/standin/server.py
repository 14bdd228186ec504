"""The HTTP face of the stand-in, and the faults that it can be told to show."""

import json
import re
import threading
import time
from base64 import urlsafe_b64encode
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qs, urlsplit

from tests.standin.devices import chip
from tests.standin.ledger import TOKEN, Ledger, Refusal

API = "/experimental/api/v1"  # the word "experimental" stops the client from rewriting the host
ROUTES = {
    "token": "POST /identity/token",
    "search": "POST /search/v3/resources/search",
    "plan": r"GET /catalog/(\w+)",
    "devices": f"GET {API}/backends",
    "configuration": rf"GET {API}/backends/(\w+)/configuration",
    "properties": rf"GET {API}/backends/(\w+)/properties",
    "device_status": rf"GET {API}/backends/(\w+)/status",
    "usage": f"GET {API}/instances/usage",
    "open": f"POST {API}/sessions",
    "session": rf"GET {API}/sessions/(\w+)",
    "close": rf"PATCH {API}/sessions/(\w+)",
    "abort": rf"DELETE {API}/sessions/(\w+)/close",
    "submit": f"POST {API}/jobs",
    "list": f"GET {API}/jobs",
    "status": rf"GET {API}/jobs/(\w+)",
    "results": rf"GET {API}/jobs/(\w+)/results",
    "metrics": rf"GET {API}/jobs/(\w+)/metrics",
    "cancel": rf"POST {API}/jobs/(\w+)/cancel",
}


class StandIn(Ledger):
    """The service, listening for the length of a ``with`` block.

    Attributes:
        faults: By ``(route, number of the call from 0)``. An HTTP status refuses the request, and
            "drop" hangs up on it. "late 502" and "late drop" do so after carrying it out. "stall"
            never answers. A function is called before the answer goes out.
        calls: Requests so far, by route.
        recalibrated: Properties by device, which replace its snapshot's from now on.
    """

    def __enter__(self):
        self.faults, self.calls, self.recalibrated = {}, Counter(), {}
        self.lock, self.stopped = threading.RLock(), threading.Event()
        self.hidden = {}  # by their body, the jobs that were accepted and answered with a 502
        self.server = ThreadingTCPServer(("127.0.0.1", 0), _Handler)
        self.server.daemon_threads, self.server.standin = True, self
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self.server.shutdown()
        self.server.server_close()

    @property
    def environment(self):
        """The variables under which a bare ``QiskitRuntimeService()`` comes here."""
        url = f"http://127.0.0.1:{self.server.server_address[1]}"
        return {
            "IAM_URL": url,
            "GLOBAL_SEARCH_URL": f"{url}/search",
            "GLOBAL_CATALOG_URL": f"{url}/catalog",
            "QISKIT_IBM_URL": url + API,
            "QISKIT_IBM_TOKEN": TOKEN,
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.standin = standin = self.server.standin
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            return
        matches = {k: re.fullmatch(v, f"{self.command} {url.path}") for k, v in ROUTES.items()}
        route, match = next((route, match) for route, match in matches.items() if match)
        with standin.lock:
            self.fault = fault = standin.faults.get((route, standin.calls[route]))
            standin.calls[route] += 1
        if fault == "stall":
            standin.stopped.wait()
        if fault in ("stall", "drop"):
            return
        try:
            if isinstance(fault, int):
                # Repeats the key, as a careless proxy might, for the tests that look for leaks.
                raise Refusal(fault, 1000, f"Refused a request with apikey {TOKEN}.")
            with standin.lock:
                status, answer = 200, getattr(self, f"_{route}")(*match.groups())
        except Refusal as refusal:
            status = refusal.status
            answer = {"errors": [{"code": refusal.code, "message": str(refusal)}]}
        if callable(fault):
            fault()
        if fault != "late drop":
            self._answer(*((502, "Bad gateway") if fault == "late 502" else (status, answer)))

    do_POST = do_PATCH = do_DELETE = do_GET

    def _answer(self, status, answer):
        text = answer if isinstance(answer, str) else json.dumps(answer, separators=(",", ":"))
        content = text.encode()
        with suppress(ConnectionError):  # the client may have been killed
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    @property
    def instance(self):
        return _find(self.standin.instances, "crn", self.headers["Service-CRN"])

    def _token(self):
        if parse_qs(self.body.decode())["apikey"] != [TOKEN]:
            raise Refusal(400, "BXNIM0415E", "Provided API key could not be found.")
        now = int(time.time())
        parts = {"alg": "HS256", "typ": "JWT"}, {"iat": now, "exp": now + 3600}, "unsigned"
        encoded = (urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
        return {"access_token": b".".join(encoded).decode()}

    def _search(self):
        common = {"tags": [], "doc": {"extensions": {"allocated": True}}}
        return {
            "items": [
                {"crn": i.crn, "name": i.name, "service_plan_unique_id": i.pricing, **common}
                for i in self.standin.instances
            ]
        }

    def _plan(self, pricing):
        name = "Open" if pricing == "free" else "Pay-As-You-Go"
        return {
            "overview_ui": {"en": {"display_name": name}},
            "metadata": {"pricing": {"type": pricing}},
        }

    def _devices(self):
        return {
            "devices": [
                {
                    "name": name,
                    "status": {"name": "online"},
                    "qubits": chip(name).configuration["n_qubits"],
                    "queue_length": self.standin.queues.get(name, 0),
                }
                for name in self.instance.devices
            ]
        }

    def _configuration(self, name):
        return chip(name).configuration

    def _properties(self, name):
        if "updated_before" in self.query:
            return chip(name).properties
        return self.standin.recalibrated.get(name, chip(name).properties)

    def _device_status(self, _):
        return {"state": True, "status": "active"}

    def _usage(self):
        limits = {
            "usage_limit_seconds": self.instance.limit_seconds,
            "usage_allocation_seconds": self.instance.allocation_seconds,
        }
        return {
            **{name: seconds for name, seconds in limits.items() if seconds is not None},
            "usage_consumed_seconds": self.standin.billed,
            "usage_limit_reached": self.standin.exhausted(self.instance),
        }

    def _open(self):
        session = self.standin.open_session(self.instance, json.loads(self.body))
        session.disclosed = self.fault not in ("late 502", "late drop")
        return self._session(session.id)

    def _session(self, name):
        session = _find(self.standin.sessions, "id", name)
        session.idle()
        running = session.accepting or session.last_tick is not None
        return {
            "id": session.id,
            "backend_name": session.device,
            "mode": session.mode,
            "state": "active" if running else "closed",
            "accepting_jobs": session.accepting,
            "elapsed_time": session.elapsed if self.standin.reports_usage else None,
        }

    def _close(self, name):
        self.standin.close_session(_find(self.standin.sessions, "id", name))
        return {}

    def _abort(self, name):
        for job in self.standin.jobs:
            if job.status == "Queued" and job.session and job.session.id == name:
                self.standin.cancel(job)
        return self._close(name)

    def _submit(self):
        job = self.standin.accept(self.instance, json.loads(self.body))
        job.twin = self.standin.hidden.pop(self.body, None)
        if self.fault == "late 502":
            self.standin.hidden[self.body] = job
        return {"id": job.id, "backend": job.device}

    def _list(self):
        wanted = set(self.query.get("tags", ()))
        jobs = [j for j in self.standin.jobs if j.instance is self.instance and wanted <= {*j.tags}]
        jobs = jobs if self.query.get("sort") == ["ASC"] else jobs[::-1]
        page = jobs[int(self.query.get("offset", [0])[0]) :][: int(self.query["limit"][0])]
        return {"jobs": [_describe(job) for job in page], "count": len(jobs)}

    def _status(self, name):
        job = _find(self.standin.jobs, "id", name)
        self.standin.poll(job)
        return _describe(job)

    def _results(self, name):
        job = _find(self.standin.jobs, "id", name)
        job.fetched |= not isinstance(self.fault, str)
        return job.result

    def _metrics(self, name):
        job = _find(self.standin.jobs, "id", name)
        job.bill_requests += not job.pending
        is_late = job.pending or job.bill_requests <= self.standin.late_bills
        says_so = job.pending or (is_late and not self.standin.late_bills_read_zero)
        seconds = 0 if is_late else job.seconds
        usage = {"status": "pending" if says_so else "complete", "value": seconds / 60}
        if self.standin.reports_usage:
            usage["qpu_charge_time_seconds"] = seconds
        return {"usage": usage}

    def _cancel(self, name):
        self.standin.cancel(_find(self.standin.jobs, "id", name))
        return {}


def _find(items, attribute, value):
    for item in items:
        if getattr(item, attribute) == value:
            return item
    raise Refusal(404, 1291, f"{value} was not found.")


def _describe(job):
    code, reason = job.reason
    return {
        "id": job.id,
        "backend": job.device,
        "program": {"id": "executor"},
        "state": {"status": job.status, "reason": reason, "reason_code": code},
        "tags": job.tags,
        "session_id": job.session and job.session.id,
    }
