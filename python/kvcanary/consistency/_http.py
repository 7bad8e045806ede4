"""JSON over HTTP, with a deadline, bounded retries and an API key that stays out of every message."""

import contextlib
import ipaddress
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from kvcanary._text import printable

from ._errors import NonFinite, ServerError, require_amount, require_count

API_KEY_VARIABLE = "KVCANARY_API_KEY"
ADMIN_KEY_VARIABLE = "KVCANARY_ADMIN_API_KEY"
FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 8.0
_LONGEST_TIMEOUT = 1_000_000
_CONNECT_TIMEOUT = 10.0
_MAX_REPLY_BYTES = 256 << 20
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# What Python's JSON encoder says of a NaN. vLLM passes it on with HTTP 400.
_NAN_REFUSAL = "Out of range float values are not JSON compliant"


@dataclass(frozen=True)
class Reply:
    body: Any
    retried: bool


class _Transient(ServerError):
    """A failure that another attempt may not have."""


def _is_plain_loopback(url: httpx.URL) -> bool:
    try:
        return url.scheme == "http" and (
            url.host == "localhost" or ipaddress.ip_address(url.host).is_loopback
        )
    except ValueError:
        return False


def _key(name: str, given: str | None, variable: str) -> str:
    key = (os.environ.get(variable, "") if given is None else given).strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{name}: expected printable ASCII, got other characters")
    return key


def _client(url: str, timeout: float) -> httpx.Client:
    try:
        return httpx.Client(
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
            # The batch size bounds the connections. None is kept: a server that closes an idle one just
            # as we reuse it would cost a retry, and a retried request's cached count cannot be judged.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # A proxy cannot reach this machine's loopback, and would be sent the key.
            trust_env=not _is_plain_loopback(httpx.URL(url)),
        )
    except (httpx.InvalidURL, ValueError, ImportError):
        # Neither the value nor httpx's message is repeated: a proxy's URL may hold a password.
        names = sorted(
            name for name, value in os.environ.items() if value and name.lower().endswith("_proxy")
        )
        raise ValueError(
            f"cannot use the proxy settings ({', '.join(names)}): expected http://HOST:PORT for a proxy, and "
            "hosts separated by commas in no_proxy; a SOCKS proxy needs the package socksio"
        ) from None
    except OSError as error:
        raise ValueError(f"cannot load the certificates of SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[dict[str, Any]]:
    """Yields extensions for one request, which is cut off after `seconds` and then raises TimeoutError.

    httpx times each read alone, so it would wait for ever on a trickling body or on HTTP 102 after 102.
    """
    connections: list[socket.socket] = []
    expired = threading.Event()

    def cut_off() -> None:
        expired.set()
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            # A duplicate, because TLS takes the descriptor away from the original.
            connections.append(details["return_value"].get_extra_info("socket").dup())
            if expired.is_set():
                cut_off()

    timer = threading.Timer(seconds, cut_off)
    timer.daemon = True
    timer.start()
    try:
        yield {"trace": trace}
    except httpx.RequestError:
        if not expired.is_set():
            raise
    finally:
        timer.cancel()
        timer.join()
        for connection in connections:
            connection.close()
    if expired.is_set():
        raise TimeoutError


class Http:
    def __init__(self, url: str, api_key: str | None, timeout: float, retries: int) -> None:
        require_amount("timeout", timeout, 0.001)
        if timeout > _LONGEST_TIMEOUT:
            raise ValueError(f"timeout: expected at most {_LONGEST_TIMEOUT} seconds, got {timeout:g}")
        require_count("retries", retries, 0)
        self._key = _key("API key", api_key, API_KEY_VARIABLE)
        self._admin_key = _key("admin API key", None, ADMIN_KEY_VARIABLE)
        self.url = base_url(url)
        self.timeout = timeout
        self.retries = retries
        self._client = _client(self.url, timeout)

    def close(self) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        return self._request("GET", path, None, parse=True, admin=False).body

    def post(self, path: str, body: object = None, *, parse: bool = True, admin: bool = False) -> Reply:
        """`admin` marks a route that the server may keep behind a second key."""
        return self._request("POST", path, body, parse=parse, admin=admin)

    def pause(self, attempt: int) -> None:
        time.sleep(min(FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE))

    def quote(self, text: object) -> str:
        """Text from the server, made safe to show. Some servers echo the key that they were sent."""
        shown = str(text)
        # The longer first, in case it holds the other.
        for key in sorted(filter(None, (self._key, self._admin_key)), key=len, reverse=True):
            for spelling in (key, json.dumps(key)[1:-1], repr(key)[1:-1]):
                shown = shown.replace(spelling, "[API key]")
        shown = " ".join(shown.split())
        return printable(shown[:300]) + ("..." if len(shown) > 300 else "")

    def _request(self, method: str, path: str, body: object, *, parse: bool, admin: bool) -> Reply:
        attempt = 0
        while True:
            try:
                return Reply(self._attempt(method, path, body, parse=parse, admin=admin), retried=attempt > 0)
            except _Transient as error:
                if attempt == self.retries:
                    tries = f" (tried {attempt + 1} times)" if attempt else ""
                    raise ServerError(f"{error}{tries}", error.status) from None
            self.pause(attempt)
            attempt += 1

    def _attempt(self, method: str, path: str, body: object, *, parse: bool, admin: bool) -> Any:
        where = f"{method} {self.url}{path}"
        key = self._admin_key if admin and self._admin_key else self._key
        try:
            status, content = self._exchange(method, path, body, key)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _Transient(f"cannot connect to {self.url}: {self.quote(error)}") from None
        except (httpx.TimeoutException, TimeoutError):
            raise _Transient(f"{where}: no complete reply within the timeout of {self.timeout:g} s") from None
        except httpx.ProxyError as error:
            raise _Transient(f"the proxy did not connect to {self.url}: {self.quote(error)}") from None
        except httpx.RequestError as error:
            raise _Transient(f"{where}: the reply was cut off: {self.quote(error)}") from None
        text = content.decode(errors="replace")
        if status in (401, 403):
            advice = "the server refused the API key" if key else f"put the key in {API_KEY_VARIABLE}"
            if admin:
                advice = f"this route needs the server's admin key in {ADMIN_KEY_VARIABLE}"
            raise ServerError(f"{where}: HTTP {status}: {advice}", status)
        if status in (400, 500) and _NAN_REFUSAL in text:
            raise NonFinite(f"{where}: HTTP {status}: {self.quote(text)}", status)
        if not 200 <= status < 300:
            kind = _Transient if status in _TRANSIENT_STATUSES else ServerError
            raise kind(f"{where}: HTTP {status}: {self.quote(text)}", status)
        try:
            return json.loads(text) if parse else text
        except (ValueError, RecursionError):
            # The body is not quoted: SGLang's /server_info holds its admin key.
            raise _Transient(f"{where}: the reply is cut off or not JSON ({len(content)} bytes)") from None

    def _exchange(self, method: str, path: str, body: object, key: str) -> tuple[int, bytearray]:
        content = bytearray()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with (
            _deadline(self.timeout) as timed,
            self._client.stream(
                method, self.url + path, json=body, headers=headers, extensions=timed
            ) as response,
        ):
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _MAX_REPLY_BYTES:
                    raise ServerError(f"{self.url}{path}: the reply exceeds {_MAX_REPLY_BYTES >> 20} MiB")
        return response.status_code, content


def base_url(url: str) -> str:
    # A URL with these parts may hold a secret, so it is not repeated.
    if any(mark in url for mark in "@?#"):
        raise ValueError(f"URL: expected no user, password or query; an API key goes in {API_KEY_VARIABLE}")
    try:
        parsed = httpx.URL(url.strip())
        valid = parsed.scheme in ("http", "https") and parsed.host and 0 < (parsed.port or 80) < 65536
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"URL: expected http://HOST:PORT or https://HOST, got {url!r}")
    # People paste the base URL of their OpenAI client.
    return str(parsed).rstrip("/").removesuffix("/v1")
