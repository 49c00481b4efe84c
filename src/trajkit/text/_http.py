"""Posting JSON with retries, so that the key shows nowhere."""

import asyncio
from collections.abc import Mapping
from urllib.parse import urlsplit

from trajkit._util.extras import require

_WAITS = (0.5, 1, 2, 4, 8)  # seconds before each retry
_LONGEST_WAIT = 60  # that a server may ask for


class Hidden(str):
    """Text that stays out of reprs, and so out of tracebacks that show variables."""

    def __repr__(self) -> str:
        return "<hidden>"


def completions_url(url: Hidden) -> str:
    parts = urlsplit(url)
    if "@" in url or parts.query or parts.scheme not in ("http", "https") or not parts.hostname:
        del parts
        raise ValueError(
            'url must be like "http://localhost:8000", with no password or query. A key goes in '
            "api_key."
        )
    return url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1/completions"


def quote(text: str, key: Hidden) -> str:
    """The start of what a server said, for an error."""
    return " ".join((text.replace(key, "<hidden>") if key else text).split())[:400]


async def post(url: str, body: Mapping[str, object], key: Hidden, jitter: float) -> Hidden:
    """The reply's text. `jitter`, from 0 to 1, spreads the retries of calls that failed together.

    Each request has its own connection, so nothing outlives it or belongs to an event loop.
    """
    aiohttp = require("aiohttp", "text")
    headers = {"Authorization": Hidden(f"Bearer {key}")} if key else {}
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)  # a long reply may take any time
    for wait in (*_WAITS, None):
        asked = ""
        try:
            async with aiohttp.request(
                "POST", url, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                status, text = response.status, Hidden(await response.text(errors="replace"))
                asked = response.headers.get("Retry-After", "")
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            # Not chained, since the client's errors hold the request's headers.
            problem = f"{type(error).__name__}: {quote(str(error), key)}"
        else:
            del response
            if status == 200:
                return text
            if status in (401, 403):  # their text may quote a part of the key
                advice = "Check api_key." if key else "Give api_key, which no pickle or copy keeps."
                raise PermissionError(f"{url} answered with status {status}. {advice}")
            problem = f"status {status}: {quote(text, key)}"
            if status < 500 and status not in (408, 429):
                raise ValueError(f"{url} refused the request, with {problem}")
        if wait is not None:
            least = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0
            await asyncio.sleep(max(wait, least) * (1 + jitter / 2))
    raise ConnectionError(
        f"{url} failed {len(_WAITS) + 1} times. Check that the server is up. The last was {problem}"
    )
