"""Asking the Hub: patiently, and with its own reason for any refusal."""

import json
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from hf_vit.console import say
from hf_vit.errors import HfVitError
from hf_vit.weights.load import NETWORK_ERRORS

T = TypeVar("T")

WAITS = (1, 3)  # seconds before each further try
# The Hub counts requests in windows of five minutes.
LONGEST_WAIT = 330
LONGEST_REASON = 300


class HubTrouble(HfVitError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status is None or self.status == 429 or self.status >= 500


def _with_reason(what: str, reason: str) -> str:
    reason = " ".join(reason.split())[:LONGEST_REASON].rstrip(".")
    return f"{what}: {reason}." if reason and not reason.startswith("<") else f"{what}."


def _trouble(error: Exception) -> HubTrouble:
    if isinstance(error, json.JSONDecodeError):  # The client has read a proxy's error page.
        return HubTrouble("The Hub sent a page in place of an answer.", None)
    if not isinstance(error, HfHubHTTPError):
        return HubTrouble(_with_reason("The connection to the Hub failed", str(error)), None)
    status, reason = error.response.status_code, error.server_message or ""
    message = _with_reason(f"The Hub answered {status}", reason)
    if status in (401, 403) and not re.search("storage|quota|limit", reason, re.IGNORECASE):
        message += " Run `hf auth login` with a token that may write."
    return HubTrouble(message, status)


def _wait_asked(error: Exception) -> int:
    if not isinstance(error, HfHubHTTPError) or error.response.status_code not in (429, 503):
        return 0
    headers = error.response.headers
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds + 1 if limit and limit.remaining == 0 else 0


def ask(request: Callable[[], T], fine: int = 0) -> T | None:
    """Tries again after trouble that may pass. The status `fine` gives None."""
    for usual_wait in (*WAITS, None):
        try:
            return request()
        except RuntimeError as error:  # Xet raises a plain one. LFS wraps the real error in one.
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            trouble, asked = _trouble(cause), _wait_asked(cause)
        except (*NETWORK_ERRORS, json.JSONDecodeError) as error:
            trouble, asked = _trouble(error), _wait_asked(error)
        if trouble.status == fine:
            break
        if asked > LONGEST_WAIT:
            raise HubTrouble(f"{trouble} It asks for {asked // 60} minutes' rest.", trouble.status)
        if usual_wait is None or not trouble.may_pass:
            raise trouble
        say(f"{trouble} Trying again in {max(usual_wait, asked)} s.")
        time.sleep(max(usual_wait, asked))
    return None


def may_write(account: dict[str, Any], repo: str, exists: bool) -> bool:
    """Whether the token that `whoami` describes may. A new repository takes its owner's rights."""
    token = account.get("auth", {}).get("accessToken", {})
    if "fineGrained" not in token:
        return token.get("role") != "read"
    names = {repo.partition("/")[0].lower(), *[repo.lower()] * exists}
    permissions = list(token["fineGrained"].get("global", []))
    for scope in token["fineGrained"].get("scoped", []):
        name = scope["entity"].get("name")
        if name is None or name.lower() in names:
            permissions += scope["permissions"]
    return any(each.startswith("repo.") and each.endswith(".write") for each in permissions)
